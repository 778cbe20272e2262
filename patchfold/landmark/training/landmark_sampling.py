"""Landmark selection from the sample."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from patchfold.landmark.limits import DEFAULT_MAX_LANDMARKS
from patchfold.landmark.neighbors import NeighborIndex, NeighborSearch, compute_euclidean_knn_graph
from patchfold.landmark.neighbors.index import compute_cluster_means, compute_squared_distances
from patchfold.landmark.numerics.dense_linalg import compute_principal_axes
from patchfold.landmark.numerics.hashing import hash_rows
from patchfold.landmark.numerics.threads import parallel_map

_KMEANS_ITERATIONS = 5
_MAX_PROJECTION_AXES = 48
_MIN_CLUSTER_SIZE = 4  # fewer rows than this are outliers


class LandmarkRule(NamedTuple):
    """The number of landmarks of a method, and how they are sampled."""

    explicit_count: int | None = None  #: the explicit `n_landmarks`
    sampling: str = "kmeans"
    max_count: int = DEFAULT_MAX_LANDMARKS
    #: The rows that each landmark averages, when the sample is too small for the maximum count.
    rows_per_landmark: int = 12
    #: Whether the method uses the landmark graph, in which case outlier landmarks are excluded.
    excludes_outliers: bool = True


def find_distinct_indices(rows: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence of each distinct float32 row, in ascending order."""
    return np.sort(np.unique(hash_rows(rows), return_index=True)[1])


class PcaProjection(NamedTuple):
    """A projection on the leading principal axes, for fast clustering. It is the identity for few features."""

    axes: np.ndarray | None = None
    #: The axes above the noise floor, if the spectrum has one.
    signal_axes: np.ndarray | None = None

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> PcaProjection:
        if rows.shape[1] <= 4 * _MAX_PROJECTION_AXES // 3:
            return cls()
        subsample = rows[:: max(-(-len(rows) // 8192), -(-rows.size // (1 << 23)))]
        axes, sums_of_squares = compute_principal_axes(
            subsample - subsample.mean(axis=0), min(_MAX_PROJECTION_AXES, len(subsample))
        )
        # Axes with about the variance of the last are noise. If only a few exceed it, keep fewer axes.
        n_signal_axes = np.count_nonzero(sums_of_squares > 1.5 * sums_of_squares[-1])
        signal_axes = (
            axes[:, :n_signal_axes].copy() if 1 < n_signal_axes <= len(sums_of_squares) // 2 else None
        )
        return cls(axes[:, : 16 if 1 < n_signal_axes <= 12 else None].astype(np.float32), signal_axes)

    def transform(self, rows: np.ndarray) -> np.ndarray:
        if self.axes is None:
            return rows
        return np.concatenate(
            parallel_map(lambda start: rows[start : start + 4096] @ self.axes, range(0, len(rows) or 1, 4096))
        )


def project_on_leading_axes(rows: np.ndarray) -> np.ndarray:
    return PcaProjection.from_rows(rows).transform(rows)


def is_outlier(points: np.ndarray, nearest: tuple[np.ndarray, np.ndarray] | None = None) -> np.ndarray:
    """Return a mask of the points that are many times farther from their neighbors than those are from theirs.

    `nearest`, a precomputed k-NN graph as (indices, squared distances), is used if it has enough neighbors.
    """
    if len(points) < 8 * _MIN_CLUSTER_SIZE:
        return np.zeros(len(points), bool)
    if nearest is None or nearest[0].shape[1] < 2 * _MIN_CLUSTER_SIZE:
        nearest = NeighborSearch().compute_knn_graph(points, 2 * _MIN_CLUSTER_SIZE)
    neighbor_indices, squared_distances = (values[:, : 2 * _MIN_CLUSTER_SIZE] for values in nearest)
    local_scales = np.median(squared_distances[:, -1][neighbor_indices], axis=1)
    return squared_distances[:, _MIN_CLUSTER_SIZE - 2] > 5**2 * local_scales


def is_inlier(squared_distances: np.ndarray, clusters: np.ndarray, factor: float) -> np.ndarray:
    """Return a mask of the rows whose distance is within `factor` times the median of their cluster."""
    order = np.argsort(
        clusters.astype(np.int64) << 32 | np.ascontiguousarray(squared_distances).view(np.int32)
    )
    sizes = np.bincount(clusters)
    medians = squared_distances[order[np.minimum(np.cumsum(sizes) - (sizes + 1) // 2, len(order) - 1)]]
    return squared_distances <= factor**2 * medians[clusters]


def cluster_by_kmeans(rows: np.ndarray, n_landmarks: int, rng: np.random.Generator) -> np.ndarray:
    """Return each row's cluster, or -1 for an outlier. Very small clusters are dropped unless they are isolated."""
    centroids = rows[rng.choice(len(rows), n_landmarks, replace=False)]
    is_rare = np.zeros(n_landmarks, bool)
    baseline_squared = np.inf
    for iteration in range(_KMEANS_ITERATIONS):
        clusters, squared_distances = (
            search_result[:, 0] for search_result in NeighborSearch().find_neighbors(rows, centroids, 1)
        )
        # Outliers can outnumber the few rows of a rare centroid, so its median is unreliable.
        is_counted = is_inlier(squared_distances, clusters, 4) & ~(
            is_rare[clusters] & (squared_distances > 32 * baseline_squared)
        )
        clusters = np.where(is_counted, clusters, len(centroids))
        centroids, sizes = (
            values[:-1] for values in compute_cluster_means(rows, clusters, len(centroids) + 1)
        )
        keep_mask = (sizes >= np.median(sizes) / 4) | (is_rare & (sizes > 1))
        if iteration >= 2:  # an isolated centroid holds outliers, or a cluster that needs several centroids
            keep_mask[keep_mask] = is_rare[keep_mask] | ~is_outlier(centroids[keep_mask])
        if iteration == _KMEANS_ITERATIONS - 1:
            break
        seeds = rows[:0]
        if iteration == 2:
            baseline_squared = float(np.quantile(squared_distances, 0.95))
            is_far = (squared_distances > 1.5 * baseline_squared) | ~np.append(keep_mask, False)[clusters]
            seeds = _find_rare_cluster_seeds(rows[is_far], centroids[keep_mask], baseline_squared)
            seeds = seeds[: n_landmarks // 8]
            n_surplus = max(0, keep_mask.sum() + len(seeds) - n_landmarks)
            smallest_indices = np.flatnonzero(keep_mask)[np.argsort(sizes[keep_mask], kind="stable")]
            keep_mask[smallest_indices[:n_surplus]] = False
        # Replace dropped centroids from the cores of large clusters, while enough iterations remain to converge.
        is_large = np.append(keep_mask & (sizes >= np.median(sizes)), False)
        core_indices = np.flatnonzero(
            is_large[clusters] & (squared_distances <= np.median(squared_distances)) & (squared_distances > 0)
        )
        n_replacements = (
            min(n_landmarks - keep_mask.sum() - len(seeds), len(core_indices)) if iteration <= 2 else 0
        )
        centroids = np.concatenate(
            [centroids[keep_mask], seeds, rows[rng.choice(core_indices, n_replacements, replace=False)]]
        )
        is_rare = np.concatenate(
            [is_rare[keep_mask], np.ones(len(seeds), bool), np.zeros(n_replacements, bool)]
        )
    return np.append(np.where(keep_mask, np.cumsum(keep_mask) - 1, -1), -1)[clusters]


def _find_rare_cluster_seeds(
    candidates: np.ndarray, centroids: np.ndarray, baseline_squared: float
) -> np.ndarray:
    """Return seeds among the `candidates` that are far from all `centroids` but close to each other, farthest first.

    `baseline_squared` is the 95th percentile of the rows' squared distances to their centroids.
    """
    if len(candidates) <= _MIN_CLUSTER_SIZE:
        return candidates[:0]
    candidates = candidates[:: -(-len(candidates) // 8192)]
    squared_to_centroid = NeighborIndex.from_points(centroids).query(candidates, 1)[1][:, 0]
    squared_to_neighbor = compute_euclidean_knn_graph(candidates, _MIN_CLUSTER_SIZE)[1][:, -1]
    is_dense = (squared_to_neighbor <= 2 * baseline_squared) & (
        squared_to_centroid > 2 * np.maximum(squared_to_neighbor, baseline_squared)
    )
    is_remote = (squared_to_neighbor <= 16 * baseline_squared) & (
        squared_to_centroid > 16 * np.maximum(squared_to_neighbor, baseline_squared)
    )
    seed_indices = np.flatnonzero(is_dense | is_remote)
    seed_indices = seed_indices[np.argsort(-squared_to_centroid[seed_indices], kind="stable")]
    return candidates[seed_indices[::_MIN_CLUSTER_SIZE]]


def sample_uniformly(rows: np.ndarray, n_landmarks: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(len(rows), n_landmarks, replace=False))


def sample_farthest_points(rows: np.ndarray, n_landmarks: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of a farthest-point sample (Gonzalez 1985) that starts at row 0."""
    selected_indices = np.zeros(n_landmarks, np.int64)
    min_squared = np.full(len(rows), np.inf, np.float32)
    nearest = np.zeros(len(rows), np.int64)
    for step in range(1, n_landmarks):
        newest = rows[selected_indices[step - 1 : step]]
        # Triangle inequality: a row can only move if the newest point is within twice its distance of its nearest.
        movable = np.flatnonzero(
            compute_squared_distances(newest, rows[selected_indices[:step]])[0][nearest] <= 4 * min_squared
        )
        squared_to_newest = compute_squared_distances(newest, rows[movable])[0]
        is_closer = squared_to_newest < min_squared[movable]
        min_squared[movable[is_closer]], nearest[movable[is_closer]] = squared_to_newest[is_closer], step - 1
        selected_indices[step] = np.argmax(min_squared)
    return selected_indices


_ROW_SAMPLERS: dict[str, Callable[[np.ndarray, int, np.random.Generator], np.ndarray]] = {
    "random": sample_uniformly,
    "farthest": sample_farthest_points,
}


def assign_landmarks(
    rows: np.ndarray, n_landmarks: int, sampling: str, classes: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the landmark that each row is averaged into, or -1. Each of `classes` is sampled separately."""
    assignments = np.full(len(rows), -1)
    for label in [None] if classes is None else np.unique(classes):
        class_rows = np.arange(len(rows)) if classes is None else np.flatnonzero(classes == label)
        min_count = 1 if classes is None else _MIN_CLUSTER_SIZE
        class_count = min(len(class_rows), max(round(n_landmarks * len(class_rows) / len(rows)), min_count))
        if sampling == "kmeans":
            clusters = cluster_by_kmeans(rows if classes is None else rows[class_rows], class_count, rng)
            assignments[class_rows] = np.where(clusters < 0, -1, clusters + assignments.max() + 1)
        else:
            if sampling == "farthest":
                class_rows = class_rows[:: -(-len(class_rows) // (16 * class_count))]
            selected_indices = class_rows[_ROW_SAMPLERS[sampling](rows[class_rows], class_count, rng)]
            assignments[selected_indices] = np.arange(class_count) + assignments.max() + 1
    return assignments
