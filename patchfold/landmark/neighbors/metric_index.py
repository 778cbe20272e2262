"""Exact and indexed search in non-Euclidean metrics."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from patchfold.landmark.neighbors.index import NeighborIndex, as_kernel_array
from patchfold.landmark.neighbors.metrics import compute_squared_metric_distances, is_euclidean
from patchfold.landmark.neighbors.neighborhoods import Neighborhoods
from patchfold.landmark.numerics.threads import parallel_map

_MAX_BLOCK_DISTANCES = 1 << 20


def find_exact_neighbors(
    metric: str, rows: np.ndarray, points: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and squared `metric` distances of each row's `k` nearest `points`, breaking ties by index."""
    if is_euclidean(metric):
        return NeighborIndex.from_points(points).query(rows, k)
    rows, points = as_kernel_array(rows), as_kernel_array(points)
    keys = np.empty((len(rows), k), np.int64)
    block_size = max(32, _MAX_BLOCK_DISTANCES // len(points))

    def search_block(start: int) -> None:
        # The bit patterns of non-negative floats sort in the same order as their values.
        distances_sq = compute_squared_metric_distances(metric, rows[start : start + block_size], points)
        bits = distances_sq.view(np.int32)
        packed = bits.astype(np.int64) << 32 | np.arange(len(points))
        keys[start : start + block_size] = np.sort(np.partition(packed, k - 1)[:, :k])

    parallel_map(search_block, range(0, len(rows), block_size))
    return keys.astype(np.int32), (keys >> 32).astype(np.int32).view(np.float32)


def compute_neighbor_squared_distances(
    rows: np.ndarray, points: np.ndarray, neighbor_indices: np.ndarray
) -> np.ndarray:
    """Return the squared Euclidean distance from each row to each of `points[neighbor_indices]`, as (n_rows, k)."""
    squared_distances = np.empty(neighbor_indices.shape, np.float32)
    block_size = max(1, _MAX_BLOCK_DISTANCES // 8 // neighbor_indices.shape[1] // rows.shape[1])
    for start in range(0, len(rows), block_size):
        differences = (
            points[neighbor_indices[start : start + block_size]] - rows[start : start + block_size, None]
        )
        squared_distances[start : start + block_size] = np.einsum("ijk,ijk->ij", differences, differences)
    return squared_distances


def build_exact_index(points: np.ndarray, metric: str) -> NeighborIndex:
    """Return an index of `points` that searches exactly in `metric`."""
    if is_euclidean(metric):
        return NeighborIndex.from_points(points)
    return MetricIndex(**vars(NeighborIndex.from_points(points)), metric=metric)


@dataclass(frozen=True)
class MetricIndex(NeighborIndex, kind="metric"):
    """An index that ranks by `metric`: within the cell's candidate list, or among all points beyond its threshold.

    The squared distances that it returns are Euclidean, because the reconstruction weights need those.
    """

    metric: str = "euclidean"

    def query_tiles(self, rows: np.ndarray, k: int) -> Neighborhoods:
        cells, centroid_distances_sq = (result[:, 0] for result in self._centroid_index.query(rows, 1))
        cells[(centroid_distances_sq > self.cell_thresholds[cells]) | (self.list_lengths[cells] < k)] = -1
        indices = np.empty((len(rows), k), np.int32)
        for cell in np.unique(cells):
            cell_rows = np.flatnonzero(cells == cell)
            candidates = self._sorted_candidates[cell]
            nearest = find_exact_neighbors(self.metric, rows[cell_rows], self.points[candidates], k)[0]
            indices[cell_rows] = candidates[nearest]
        return Neighborhoods.from_rows(
            self, indices, compute_neighbor_squared_distances(rows, self.points, indices)
        )

    def with_added_points(self, new_points: np.ndarray) -> NeighborIndex:
        return build_exact_index(np.concatenate([self.points, as_kernel_array(new_points)]), self.metric)

    @cached_property
    def _centroid_index(self) -> NeighborIndex:
        return NeighborIndex.from_points(self.centroids)

    @cached_property
    def _sorted_candidates(self) -> list[np.ndarray]:
        """Each cell's candidate list sorted by index, and a last entry with all points."""
        candidate_lists = np.split(self.candidate_lists, np.cumsum(self.list_lengths)[:-1])
        return [*map(np.sort, candidate_lists), np.arange(len(self.points))]
