"""Density-peak clustering of an embedding. Landmarks are clustered, and each row takes its nearest one's label.

The method is ToMATo (Chazal, Guibas, Oudot and Skraba 2013). Each landmark follows the density gradient along a
neighbor graph to a peak, and a peak of low prominence is merged into the higher peak across its saddle. HDBSCAN
cuts the same tree by cluster size, which on an embedding either fragments uniform regions or leaves most rows in
one cluster.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

NO_CLUSTER = -1
MAX_CLUSTERED_COMPONENTS = 10  #: further components of the embedding are ignored

_N_NEIGHBORS = 10  #: degree of the graph, and the landmark count of the smallest cluster
_KERNEL_NEIGHBOR_FACTOR = 3.2  #: the density kernel covers this multiple of n_neighbors
_MAX_LANDMARKS = 100_000
#: Minimum log-density difference from peak to saddle; three standard errors are added in quadrature.
_MIN_PROMINENCE = 0.6
#: Dense landmarks resolve artifacts of the layout, so the density is smoothed once per this many landmarks.
_LANDMARKS_PER_SMOOTHING_PASS = 1800
_NOT_CACHED, _NEEDS_SEARCH = -2, -3


def compute_default_min_size(n_rows: float) -> int:
    """Return the default minimum cluster size: 0.4 * sqrt(n_rows), with a lower bound for small inputs."""
    return round(max(math.sqrt(n_rows) / 2.5, min(n_rows / 10, _N_NEIGHBORS), 5))


def compute_sample_size(n_rows: int, min_size: int) -> int:
    """Return the number of rows to sample for the density estimate."""
    return max(10 * _compute_landmark_count(n_rows, min_size), 100_000)


def _compute_landmark_count(n_rows: float, min_size: int) -> int:
    """Return the landmark count, which rises as `min_size` falls below its default and is constant above it."""
    return int(min(n_rows * _N_NEIGHBORS / min(min_size, compute_default_min_size(n_rows)), _MAX_LANDMARKS))


class LandmarkIndex:
    """A nearest-landmark index. A landmark's `max_distances` entry is twice its longest graph edge."""

    def __init__(self, points: np.ndarray, n_neighbors: int, rng: np.random.Generator) -> None:
        from scipy.spatial import KDTree

        self._grid_origin, high = np.quantile(points.astype(np.float64), [0.005, 0.995], axis=0)
        extent = float(np.max(high - self._grid_origin)) or 1.0
        points = points + 1e-7 * extent * rng.standard_normal(points.shape)  # jitter separates duplicates
        self._tree = KDTree(points)
        ranks = range(1, min(round(_KERNEL_NEIGHBOR_FACTOR * n_neighbors), len(points)) + 1)
        self.distances, self.neighbors = self._tree.query(points, ranks)
        self.max_distances = 2 * self.distances[:, :n_neighbors][:, -1]
        # In 1 or 2 dimensions, a grid caches each cell's landmark, which avoids most tree queries.
        self._grid_size = int(5 * math.sqrt(len(points))) if points.shape[1] <= 2 else 0
        self._cell_size = extent / max(self._grid_size - 1, 1)
        self._cell_landmarks = np.full((self._grid_size,) * min(points.shape[1], 2), _NOT_CACHED, np.int32)

    def find_nearest(self, points: np.ndarray) -> np.ndarray:
        """Return the landmark index of each of `points`, or -1 beyond its maximum distance, regardless of batching."""
        landmark_indices = np.full(len(points), _NEEDS_SEARCH, np.int32)
        if self._grid_size:
            grid_coordinates = [
                (values - low) / self._cell_size
                for values, low in zip(points.T, self._grid_origin, strict=True)
            ]
            is_on_grid = [(values >= 0) & (values < self._grid_size) for values in grid_coordinates]
            grid_rows = np.flatnonzero(np.logical_and.reduce(is_on_grid))
            cells = np.ravel_multi_index(
                [coordinates[grid_rows].astype(np.intp) for coordinates in grid_coordinates],
                self._cell_landmarks.shape,
            )
            self._cache_cells(np.unique(cells[self._cell_landmarks.take(cells) == _NOT_CACHED]))
            landmark_indices[grid_rows] = self._cell_landmarks.take(cells)
        remaining_rows = np.flatnonzero(landmark_indices == _NEEDS_SEARCH)
        landmark_indices[remaining_rows] = -1
        remaining_rows = remaining_rows[np.isfinite(points[remaining_rows]).all(axis=1)]
        distances, nearest = self._tree.query(points[remaining_rows])
        landmark_indices[remaining_rows] = np.where(distances <= self.max_distances[nearest], nearest, -1)
        return landmark_indices

    def _cache_cells(self, cells: np.ndarray) -> None:
        """Cache the nearest landmark of each of `cells`, or mark the cell as requiring a search for each point."""
        grid_indices = np.transpose(np.unravel_index(cells, self._cell_landmarks.shape))
        centers = self._grid_origin + self._cell_size * (grid_indices + 0.5)
        distances, nearest = self._tree.query(centers)
        is_within_range = (
            np.maximum(distances, 2 * self._cell_size) < self.max_distances[nearest] - self._cell_size
        )
        self._cell_landmarks.put(cells, np.where(is_within_range, nearest, _NEEDS_SEARCH))


@dataclass(frozen=True)
class Clustering:
    """A fitted clustering: the landmarks and their cluster labels."""

    landmarks: LandmarkIndex
    labels: np.ndarray  #: each landmark's cluster, by descending size; NO_CLUSTER if below min_size

    @classmethod
    def fit(cls, sample: np.ndarray, n_rows: float, min_size: int) -> Self:
        """Fit clusters of about `min_size` rows or more to a uniform `sample` of the coordinates of `n_rows` rows."""
        rng = np.random.default_rng(0)
        points = sample[rng.permutation(len(sample))[: _compute_landmark_count(n_rows, min_size)]]
        default_min_size = compute_default_min_size(n_rows)
        dimension = min(sample.shape[1], 2)
        # Doubled in one dimension, where random gaps would disconnect a sparser graph.
        n_neighbors = int(np.clip(min(min_size, default_min_size), 5, _N_NEIGHBORS)) * 2 // dimension
        landmarks = LandmarkIndex(points, n_neighbors, rng)
        counts = np.bincount(landmarks.find_nearest(sample) + 1, minlength=len(points) + 1)[1:]
        standard_error = (landmarks.neighbors.shape[1] * len(sample) / len(points)) ** -0.5

        neighbor_indices = landmarks.neighbors[:, :n_neighbors]
        neighbor_indices = np.where(
            landmarks.distances[:, :n_neighbors] <= landmarks.max_distances[neighbor_indices],
            neighbor_indices,
            neighbor_indices[:, :1],
        )
        density = _estimate_log_density(landmarks, np.maximum(counts, 1), dimension)
        for _ in range(_compute_landmark_count(n_rows, default_min_size) // _LANDMARKS_PER_SMOOTHING_PASS):
            density = density[neighbor_indices].mean(axis=1)
        row_counts = counts * n_rows / len(sample)
        peaks = merge_peaks(
            neighbor_indices, density, math.hypot(_MIN_PROMINENCE, 3 * standard_error), row_counts, min_size
        )
        sizes = np.bincount(peaks, row_counts)
        ranks = np.argsort(np.argsort(-sizes, kind="stable"))
        return cls(landmarks, np.where(sizes >= min_size, ranks, NO_CLUSTER)[peaks].astype(np.int32))

    @property
    def n_clusters(self) -> int:
        return int(self.labels.max()) + 1

    def predict(self, points: np.ndarray) -> np.ndarray:
        """Return the cluster of each of `points`, or NO_CLUSTER."""
        nearest = self.landmarks.find_nearest(points)
        return np.where(nearest < 0, NO_CLUSTER, self.labels[nearest])


def _estimate_log_density(landmarks: LandmarkIndex, counts: np.ndarray, dimension: int) -> np.ndarray:
    """Estimate log density with an Epanechnikov kernel over each landmark's neighbors, weighted by row `counts`."""
    radius = np.maximum(landmarks.distances[:, -1:], 1e-300)
    kernel_sums = (counts[landmarks.neighbors] * (1 - (landmarks.distances / radius) ** 2)).sum(axis=1)
    return np.log(kernel_sums) - dimension * np.log(radius[:, 0])


def merge_peaks(
    neighbor_indices: np.ndarray,
    densities: np.ndarray,
    min_prominence: float,
    row_counts: np.ndarray,
    min_size: float,
) -> np.ndarray:
    """Return each point's peak. Each row of `neighbor_indices` lists a point and then its neighbors.

    Peaks are merged across their highest saddle: first those below `min_prominence`, then those whose `row_counts`
    sum to less than `min_size`.
    """
    points = np.arange(len(neighbor_indices))
    basins = neighbor_indices[points, densities[neighbor_indices].argmax(axis=1)]
    while not np.array_equal(basins, next_basins := basins[basins]):
        basins = next_basins
    sources, neighbor_ranks = np.nonzero(basins[neighbor_indices] != basins[:, None])
    targets = neighbor_indices[sources, neighbor_ranks]
    saddles = np.minimum(densities[sources], densities[targets])
    pairs = np.sort([basins[sources], basins[targets]], axis=0)
    order = np.argsort(-saddles, kind="stable")
    pair_keys = pairs[0] * len(neighbor_indices) + pairs[1]
    order = order[np.sort(np.unique(pair_keys[order], return_index=True)[1])]
    parents = points.copy()
    sizes = np.bincount(basins, row_counts, len(neighbor_indices))

    def find_root(peak: int) -> int:
        while parents[peak] != peak:
            parents[peak] = parents[parents[peak]]  # path halving
            peak = parents[peak]
        return peak

    for size_threshold in (0, min_size):
        for pair, saddle in zip(pairs.T[order].tolist(), saddles[order].tolist(), strict=True):
            lower, upper = sorted(map(find_root, pair), key=densities.__getitem__)
            if lower != upper and (
                densities[lower] - saddle < min_prominence or sizes[[lower, upper]].min() < size_threshold
            ):
                parents[lower] = upper
                sizes[upper] += sizes[lower]
    basin_peaks, inverse = np.unique(basins, return_inverse=True)
    return np.array([find_root(basin_peak) for basin_peak in basin_peaks.tolist()])[inverse]
