"""Clusters too rare for a uniform sample, found by an additional pass over all rows.

The pass keeps the rows that are farthest from the region that the sample covers. Those that are much closer to each
other than to that region form clusters; the rest are outliers.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.landmark.neighbors import NeighborIndex, NeighborSearch, compute_euclidean_knn_graph
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.landmark.training.landmark_sampling import find_distinct_indices

#: Calls a function on each block of raw rows and its first row's index, and returns the results in order.
BlockMapper = Callable[[Callable[[np.ndarray, int], Any]], Iterable[Any]]

_MAX_CANDIDATE_ROWS, _MAX_CANDIDATE_VALUES = 8192, 1 << 22
_MAX_UNCOVERED_ROWS = 4096
_SUFFICIENT_SAMPLE_COUNT = 12  # a cluster with this many sampled rows is covered
_MIN_CLUSTER_SIZE, _MAX_LANDMARKS_PER_CLUSTER = 4, 32
_MIN_SQUARED_RATIO = 2.0  # a ratio of squared distances


class OutlierCandidates(NamedTuple):
    """Scaled rows in descending order of `ratios`. Merging is associative."""

    rows: np.ndarray
    row_indices: np.ndarray
    squared_distances: np.ndarray  #: to the nearest point of the coverage index
    ratios: np.ndarray  #: the squared distance divided by that point's baseline

    def select_farthest(self) -> OutlierCandidates:
        order = np.lexsort((self.row_indices, -self.ratios))
        max_rows = min(_MAX_CANDIDATE_ROWS, _MAX_CANDIDATE_VALUES // self.rows.shape[1])
        order = order[find_distinct_indices(self.rows[order])][:max_rows]
        return OutlierCandidates._make(values[order] for values in self)

    def merge(self, other: OutlierCandidates) -> OutlierCandidates:
        if len(other.rows):
            return OutlierCandidates._make(
                map(np.concatenate, zip(self, other, strict=True))
            ).select_farthest()
        return self


@dataclass(frozen=True)
class CoverageIndex:
    """An index of a few thousand points that cover all well-sampled rows."""

    scaling: Scaling
    index: NeighborIndex
    baseline_squared: np.ndarray  #: the squared distance of a typical row from each
    #: The ratio above which a row is a candidate. About 4 * _MAX_CANDIDATE_ROWS rows exceed it.
    ratio_threshold: float

    @classmethod
    def from_centroids(
        cls, scaling: Scaling, rows: np.ndarray, centroids: np.ndarray, n_rows: int
    ) -> CoverageIndex:
        """Index `centroids` and the `rows` of small clusters that have none. `n_rows` is the input's row count."""
        centroid_index = NeighborSearch().build_low_recall_index(centroids, 1)
        nearest, squared_distances = (values[:, 0] for values in centroid_index.query(rows, 1))
        n_far = min(_MAX_UNCOVERED_ROWS, len(rows) // 4)
        far_indices = np.argsort(-squared_distances, kind="stable")[:n_far]
        n_neighbors = min(_SUFFICIENT_SAMPLE_COUNT, len(far_indices) - 1)
        squared_to_neighbor = compute_euclidean_knn_graph(rows[far_indices], n_neighbors)[1][:, -1]
        is_dense = _MIN_SQUARED_RATIO * squared_to_neighbor < squared_distances[far_indices]
        near_indices = np.delete(np.arange(len(rows)), far_indices)
        sizes = np.maximum(np.bincount(nearest[near_indices], minlength=len(centroids)), 1)
        means = np.bincount(nearest[near_indices], squared_distances[near_indices], len(centroids)) / sizes
        baseline_squared = np.maximum(
            np.append(means, squared_to_neighbor[is_dense]), max(np.median(squared_distances), 1e-30)
        )
        ratios = np.delete(squared_distances / baseline_squared[nearest], far_indices[is_dense])
        ratio_threshold = np.quantile(
            ratios, 1 - min(max(4 * _MAX_CANDIDATE_ROWS / n_rows, 20 / len(ratios)), 1)
        )
        points = np.concatenate([as_kernel_array(centroids), rows[far_indices[is_dense]]])
        return cls(
            scaling,
            NeighborSearch().build_low_recall_index(points, 1),
            baseline_squared.astype(np.float32),
            max(float(ratio_threshold), _MIN_SQUARED_RATIO),
        )

    def __call__(self, block: np.ndarray, first_row: int) -> OutlierCandidates:
        rows, is_valid, _ = self.scaling.apply(block)
        row_indices = first_row + np.flatnonzero(is_valid)
        rows = rows if is_valid.all() else rows[is_valid]
        nearest, squared_distances = (search_result[:, 0] for search_result in self.index.query(rows, 1))
        ratios = squared_distances / self.baseline_squared[nearest]
        is_far = ratios > self.ratio_threshold
        return OutlierCandidates(
            rows[is_far], row_indices[is_far], squared_distances[is_far], ratios[is_far]
        ).select_farthest()


def find_rare_cluster_rows(
    map_all_blocks: BlockMapper, coverage_index: CoverageIndex, sampled_indices: np.ndarray
) -> np.ndarray:
    """Return some scaled rows of each cluster that `coverage_index` misses, excluding `sampled_indices`."""
    candidates = reduce(OutlierCandidates.merge, map_all_blocks(coverage_index))
    if len(candidates.rows) <= _MIN_CLUSTER_SIZE:
        return candidates.rows[:0]
    neighbor_indices, squared_distances = compute_euclidean_knn_graph(candidates.rows, _MIN_CLUSTER_SIZE)
    is_clustered = _MIN_SQUARED_RATIO**2 * squared_distances[:, -1] < candidates.squared_distances
    starts = np.repeat(np.flatnonzero(is_clustered), _MIN_CLUSTER_SIZE)
    ends = neighbor_indices[is_clustered].ravel()
    adjacency = sparse.coo_array((np.ones(len(starts)), (starts, ends)), (len(candidates.rows),) * 2)
    clusters = csgraph.connected_components(adjacency, directed=False)[1]
    selected_indices = np.flatnonzero(is_clustered & ~np.isin(candidates.row_indices, sampled_indices))
    order = np.lexsort((candidates.row_indices[selected_indices], clusters[selected_indices]))
    selected_indices = selected_indices[order]
    labels = clusters[selected_indices]
    ranks = np.arange(len(labels)) - np.searchsorted(labels, labels)
    strides = -(-np.bincount(labels)[labels] // _MAX_LANDMARKS_PER_CLUSTER)
    return candidates.rows[selected_indices[ranks % strides == 0]]
