"""Search in high-dimensional data: candidates are found on a few principal axes, then re-ranked by true distance."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from patchfold.landmark.neighbors import distance_kernels
from patchfold.landmark.neighbors.index import NeighborIndex, as_kernel_array
from patchfold.landmark.neighbors.neighborhoods import Neighborhoods
from patchfold.landmark.numerics.dense_linalg import compute_principal_axes
from patchfold.landmark.numerics.simd import LANES, aligned_empty

_AXIS_COUNTS = (4, 8, 16, 32, 64, 96, 128)
_PROJECTION_RECALL = 0.99
_MAX_CALIBRATION_QUERIES = 1024
_TRANSPOSE_BLOCK_SIZE = 1 << 16  # values; a block fits in the CPU cache


def project_rows(rows: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return `rows @ axes.T` with rounding that is independent of the batch, which BLAS does not guarantee."""
    out = np.empty((len(rows), len(axes)), np.float32)
    rows = as_kernel_array(rows)
    if len(axes) > LANES // 2 or len(rows) < LANES:
        distance_kernels.project_rows(rows, axes, out)
        return out
    # So few axes would leave most lanes empty, so put the rows in the lanes. The sums are identical.
    block_size = LANES * max(_TRANSPOSE_BLOCK_SIZE // (LANES * rows.shape[1]), 1)
    for start in range(0, len(rows), block_size):
        block = rows[start : start + block_size]
        transposed = np.empty((len(axes), len(block)), np.float32)
        distance_kernels.project_rows(axes, block, transposed)
        out[start : start + block_size] = transposed.T
    return out


@dataclass(frozen=True)
class ProjectedIndex(NeighborIndex, kind="sketched"):
    """An index whose cells lie in the space of `axes`."""

    axes: np.ndarray  #: (n_axes, n_features) float32
    #: Candidates re-ranked beyond the k requested.
    n_extra_candidates: int = field(metadata={"stored": "spare"})

    def query_tiles(self, rows: np.ndarray, k: int) -> Neighborhoods:
        candidates = self._projected_index.query_tiles(
            project_rows(rows, self.axes), min(k + self.n_extra_candidates, len(self.points))
        )
        return replace(candidates.rerank(rows, self._aligned_points, k), index=self)

    @cached_property
    def _aligned_points(self) -> np.ndarray:
        points = aligned_empty(self.points.shape)
        points[:] = self.points
        return points

    @cached_property
    def _projected_index(self) -> NeighborIndex:
        return NeighborIndex(
            project_rows(self.points, self.axes),
            self.centroids,
            self.candidate_lists,
            self.list_lengths,
            self.cell_thresholds,
        )


def train_fastest_index(
    exact_index: NeighborIndex, queries: np.ndarray, neighbor_indices: np.ndarray, k: int
) -> NeighborIndex:
    """Return the cheapest index, projected or not, for rows like `queries`. See `train_candidate_lists`."""
    unprojected_index = exact_index.train_candidate_lists(queries, neighbor_indices, k)
    points = exact_index.points
    n_features = points.shape[1]
    axis_counts = [n_axes for n_axes in _AXIS_COUNTS if 3 * n_axes <= n_features]
    if n_features < 48 or len(exact_index.centroids) == 1:
        return unprojected_index
    subsample = points[:: -(-len(points) // 4096)]
    axes = as_kernel_array(
        compute_principal_axes(subsample - subsample.mean(axis=0), min(axis_counts[-1], len(subsample)))[0].T
    )
    calibration_slice = slice(None, None, -(-len(queries) // _MAX_CALIBRATION_QUERIES))
    projected_points = project_rows(points, axes)
    projected_queries = project_rows(queries[calibration_slice], axes)

    # Costs are multiply-adds per row. One in re-ranking, or a selection step, takes several times as long.
    n_scanned = len(unprojected_index.centroids) + np.mean(
        np.where(unprojected_index.cell_thresholds < 0, len(points) / 2, unprojected_index.list_lengths)
    )
    best_cost, best_projection = n_scanned * n_features, None
    for n_axes in axis_counts:
        index = NeighborIndex.from_points(projected_points[:, :n_axes])
        candidates = index.query(projected_queries[:, :n_axes], min(2 * k + 4, len(points)))[0]
        cumulative_recall = np.cumsum(
            np.mean(candidates[:, :, None] == neighbor_indices[calibration_slice, None, :k], axis=(0, 2))
        )
        n_candidates = max(k, int(np.searchsorted(cumulative_recall, _PROJECTION_RECALL)) + 1)
        projection_and_rerank_cost = (max(n_axes, 32) + 4 * n_candidates) * n_features
        cost = projection_and_rerank_cost + n_scanned * (n_axes + 4 * (n_candidates - k))
        if n_candidates <= len(cumulative_recall) and cost < best_cost:
            best_cost = cost
            best_projection = (axes[:n_axes].copy(), n_candidates - k)
    if best_projection is None:
        return unprojected_index
    axes, n_extra_candidates = best_projection
    projected_index = NeighborIndex.from_points(project_rows(points, axes))
    projected_index = projected_index.train_candidate_lists(project_rows(queries, axes), neighbor_indices, k)
    return ProjectedIndex(
        points,
        projected_index.centroids,
        projected_index.candidate_lists,
        projected_index.list_lengths,
        projected_index.cell_thresholds,
        axes,
        n_extra_candidates,
    )
