"""Approximate search through an inverted file (Sivic and Zisserman 2003; Jégou, Douze and Schmid 2011).

Each point is in the list of its nearest k-means centroid, and a query scans the lists of all centroids within a margin
of its nearest. High-dimensional data is scanned on its principal axes, and the candidates are re-ranked by true
distance. The margin, axis count and candidate count are the smallest that reach a target recall on sampled points.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from patchfold.landmark.neighbors import inverted_file_kernels
from patchfold.landmark.neighbors.index import (
    NeighborIndex,
    as_kernel_array,
    assign_cells,
    compute_cluster_means,
    compute_squared_distances,
    drop_self_neighbors,
    encode_tags,
    search_brute_force,
)
from patchfold.landmark.neighbors.metric_index import compute_neighbor_squared_distances
from patchfold.landmark.neighbors.neighborhoods import Neighborhoods
from patchfold.landmark.neighbors.projected_index import project_rows
from patchfold.landmark.numerics.dense_linalg import approximate_principal_axes
from patchfold.landmark.numerics.hashing import hash_rows
from patchfold.landmark.numerics.threads import parallel_map

_CALIBRATION_QUERIES, _PROJECTION_QUERIES = 128, 64
_CELLS_PER_SQRT_POINTS = 2.0
_MIN_MARGIN = 0.1
_HASH_FILTER_BITS = 20
_AXIS_COUNTS = (16, 32, 64, 96, 128)


@dataclass(frozen=True)
class InvertedFile(NeighborIndex, kind="inverted"):
    """An index whose `candidate_lists` hold each cell's own points, and whose `cell_thresholds` are the margins."""

    axes: np.ndarray | None = None  #: (n_axes, n_features): the projection in which the centroids lie, if any
    #: Candidates re-ranked beyond the k requested.
    n_extra_candidates: int = field(default=0, metadata={"stored": "spare"})
    #: The k-NN graph and hashes of the first points. A query that equals one of them needs no search.
    graph_indices: np.ndarray | None = field(default=None, metadata={"stored": "graph"})
    graph_squared_distances: np.ndarray | None = field(default=None, metadata={"stored": "graph_squared"})
    point_hashes: np.ndarray | None = field(default=None, metadata={"stored": "hashes"})

    @classmethod
    def build(
        cls, points: np.ndarray, k: int, target_recall: float, max_scanned_points: float = np.inf
    ) -> InvertedFile:
        """Build an index that finds the fraction `target_recall` of the `k` nearest points of rows like `points`.

        The recall is lower if a query would have to scan more than `max_scanned_points` on average.
        """
        points, rng = as_kernel_array(points), np.random.default_rng(0)
        query_indices = rng.choice(len(points), _CALIBRATION_QUERIES, replace=False)
        true_neighbors = _find_exact_neighbors(points, query_indices, k)
        axes, projected, n_extra_candidates = _select_projection(
            points, query_indices, true_neighbors, (1 + target_recall) / 2, max_scanned_points < np.inf
        )
        centroids, point_cells = _fit_cells(projected, k + n_extra_candidates + 1, rng)
        list_lengths = np.bincount(point_cells)
        margins = np.zeros(len(centroids), np.float32)
        lists = np.argsort(point_cells, kind="stable")
        index = cls(points, centroids, lists, list_lengths, margins, axes, n_extra_candidates)
        vars(index)["_projected_points"] = projected
        # The projection and the scan each get half of the permitted misses.
        scan_recall = target_recall if axes is None else (1 + target_recall) / 2
        margins[:] = index._calibrate_margins(
            point_cells, query_indices, true_neighbors, scan_recall, max_scanned_points
        )
        return index

    def _calibrate_margins(
        self,
        point_cells: np.ndarray,
        query_indices: np.ndarray,
        true_neighbors: np.ndarray,
        target_recall: float,
        max_scanned_points: float,
    ) -> np.ndarray:
        """Return the smallest margins at which the points `query_indices` probe `target_recall` of `true_neighbors`.

        Each cell's margin is the same multiple of its spacing: the median k-th neighbor distance of its points.
        """
        projected, list_lengths = self._projected_points, self.list_lengths
        list_offsets = np.cumsum(list_lengths) - list_lengths
        samples = self.candidate_lists[list_offsets[:, None] + list_lengths[:, None] * np.arange(8) // 8]
        neighborhoods = self._scan_lists(projected[samples.ravel()], true_neighbors.shape[1] + 1)
        kth_distances = np.sqrt(neighborhoods.to_row_order(neighborhoods.squared_distances[:, -1]))
        spacing = np.median(kth_distances.reshape(samples.shape), axis=1) + 1e-30

        # multiples[query, cell] is the smallest multiple of the spacing at which the query probes the cell.
        centroid_distances = np.sqrt(compute_squared_distances(projected[query_indices], self.centroids))
        excess = centroid_distances - centroid_distances.min(axis=1, keepdims=True)
        multiples = excess / spacing[point_cells[query_indices], None]
        neighbor_multiples = np.take_along_axis(multiples, point_cells[true_neighbors], 1)
        required_multiple = max(np.quantile(neighbor_multiples, target_recall), _MIN_MARGIN)

        order = np.argsort(multiples, axis=None)
        n_scanned = np.cumsum(list_lengths[order % len(list_lengths)])
        budget_position = int(np.searchsorted(n_scanned, max_scanned_points * len(query_indices)))
        max_multiple = multiples.flat[order[min(budget_position, len(order) - 1)]]
        return spacing * min(required_multiple, max_multiple)

    def query_tiles(self, rows: np.ndarray, k: int) -> Neighborhoods:
        self._validate_query(rows, k)
        matched_rows, matched_points = self._match_graph_points(rows, k)
        if not len(matched_rows):
            return self._scan_and_rerank(rows, self._project(rows), k)
        assert self.graph_indices is not None and self.graph_squared_distances is not None
        indices = np.empty((len(rows), k), np.int32)
        distances_sq = np.empty((len(rows), k), np.float32)
        indices[matched_rows] = self.graph_indices[matched_points, :k]
        distances_sq[matched_rows] = self.graph_squared_distances[matched_points, :k]
        if len(unmatched := np.delete(np.arange(len(rows)), matched_rows)):
            unmatched_rows = rows[unmatched]
            neighborhoods = self._scan_and_rerank(unmatched_rows, self._project(unmatched_rows), k)
            indices[unmatched] = neighborhoods.to_row_order(neighborhoods.neighbor_indices)
            distances_sq[unmatched] = neighborhoods.to_row_order(neighborhoods.squared_distances)
        return Neighborhoods.from_rows(self, indices, distances_sq)

    def query_self(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `query(points, k)`. Querying in cell order fills the tiles and improves cache locality."""
        indices = np.empty((len(self.points), k), np.int32)
        distances_sq = np.empty((len(self.points), k), np.float32)

        def query_block(block: np.ndarray) -> None:
            neighborhoods = self._scan_and_rerank(self.points[block], self._projected_points[block], k)
            indices[block] = neighborhoods.to_row_order(neighborhoods.neighbor_indices)
            distances_sq[block] = neighborhoods.to_row_order(neighborhoods.squared_distances)

        parallel_map(
            query_block,
            np.array_split(self.candidate_lists, max(8, len(self.points) // self.get_batch_size(k))),
        )
        return indices, distances_sq

    def with_graph(self, indices: np.ndarray, distances_sq: np.ndarray) -> InvertedFile:
        """Return a copy that answers a query equal to one of the points from this k-NN graph."""
        index = replace(
            self,
            graph_indices=indices,
            graph_squared_distances=distances_sq,
            point_hashes=hash_rows(self.points),
        )
        vars(index)["_projected_points"] = self._projected_points
        return index

    def with_added_points(self, new_points: np.ndarray) -> InvertedFile:
        """Return a copy with `new_points` appended to the lists of their nearest centroids."""
        new_points = as_kernel_array(new_points)
        point_cells = assign_cells(self._project(new_points), self.centroids)[0]
        order = np.argsort(point_cells, kind="stable")
        return replace(
            self,
            points=np.concatenate([self.points, new_points]),
            candidate_lists=np.insert(
                self.candidate_lists,
                np.cumsum(self.list_lengths)[point_cells[order]],
                len(self.points) + order,
            ),
            list_lengths=self.list_lengths + np.bincount(point_cells, minlength=len(self.list_lengths)),
        )

    @cached_property
    def distance_tables(self) -> tuple[np.ndarray, np.ndarray]:
        return np.empty(0, np.float32), np.empty((0, 2), np.int32)

    def _match_graph_points(self, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the `rows` that equal a point with `k` neighbors in the graph, and of those points."""
        if self.point_hashes is None or self.graph_indices is None or k > self.graph_indices.shape[1]:
            return np.empty(0, int), np.empty(0, int)
        sorted_hashes, point_indices, prefix_filter = self._hash_table
        hashes = hash_rows(rows)
        candidate_rows = np.flatnonzero(prefix_filter[hashes >> np.uint64(64 - _HASH_FILTER_BITS)])
        positions = np.searchsorted(sorted_hashes, hashes[candidate_rows])
        point_indices = point_indices[np.minimum(positions, len(sorted_hashes) - 1)]
        distances_sq = compute_neighbor_squared_distances(
            rows[candidate_rows], self.points, point_indices[:, None]
        )
        is_equal = distances_sq[:, 0] == 0
        return candidate_rows[is_equal], point_indices[is_equal]

    @cached_property
    def _hash_table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sorted hashes, their point indices, and a bitmap of hash prefixes that saves most rows the lookup."""
        assert self.point_hashes is not None
        order = np.argsort(self.point_hashes, kind="stable")
        prefix_filter = np.zeros(1 << _HASH_FILTER_BITS, bool)
        prefix_filter[self.point_hashes >> np.uint64(64 - _HASH_FILTER_BITS)] = True
        return self.point_hashes[order], order, prefix_filter

    def _project(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.axes is None else project_rows(rows, self.axes)

    def _scan_and_rerank(self, rows: np.ndarray, projected: np.ndarray, k: int) -> Neighborhoods:
        neighborhoods = self._scan_lists(projected, min(k + self.n_extra_candidates, len(self.points)))
        return neighborhoods if self.axes is None else neighborhoods.rerank(rows, self.points, k)

    def _scan_lists(self, projected: np.ndarray, k: int) -> Neighborhoods:
        neighborhoods = Neighborhoods.allocate(self, len(projected), k)
        probe_masks = np.empty((len(self.centroids), len(neighborhoods.tile_cells)), np.uint32)
        inverted_file_kernels.select_probes(
            projected, self.centroids, self._centroid_tags, self._compute_margins(k), probe_masks
        )
        inverted_file_kernels.scan_lists(
            projected,
            probe_masks,
            self._projected_points,
            *self._inverted_lists,
            neighborhoods.tags,
            neighborhoods.squared_distances,
        )
        return neighborhoods

    def _compute_margins(self, k: int) -> np.ndarray:
        """Return the margins, widened for each cell of fewer than `k` points so that its probes cover at least k."""
        margins = self.cell_thresholds.copy()
        if len(small_cells := np.flatnonzero(self.list_lengths < k)):
            centroid_distances = np.sqrt(
                compute_squared_distances(self.centroids[small_cells], self.centroids)
            )
            order = np.argsort(centroid_distances, axis=1)
            covers_k = np.cumsum(self.list_lengths[order], axis=1) >= k
            required_margins = np.take_along_axis(centroid_distances, order, 1).min(
                axis=1, where=covers_k, initial=np.inf
            )
            margins[small_cells] = np.maximum(margins[small_cells], 1.01 * required_margins)
        return margins

    @cached_property
    def _projected_points(self) -> np.ndarray:
        return self._project(self.points)

    @cached_property
    def _inverted_lists(self) -> tuple[np.ndarray, np.ndarray]:
        return encode_tags(self.candidate_lists), np.append(0, np.cumsum(self.list_lengths))


def _find_exact_neighbors(points: np.ndarray, query_indices: np.ndarray, k: int) -> np.ndarray:
    return drop_self_neighbors(*search_brute_force(points[query_indices], points, k + 1), query_indices)[0]


def _select_projection(
    points: np.ndarray,
    query_indices: np.ndarray,
    true_neighbors: np.ndarray,
    target_recall: float,
    allow_lower_recall: bool,
) -> tuple[np.ndarray | None, np.ndarray, int]:
    """Select the fewest principal axes on which a few candidates hold `target_recall` of `true_neighbors`.

    Return the axes (None for no projection), the projected points, and the number of candidates needed beyond k.
    """
    k = true_neighbors.shape[1]
    axis_counts = [n_axes for n_axes in _AXIS_COUNTS if 3 * n_axes <= points.shape[1]]
    if not axis_counts:
        return None, points, 0
    subsample = points[:: -(-len(points) // 2048)]
    axes = as_kernel_array(approximate_principal_axes(subsample - subsample.mean(axis=0), axis_counts[-1]).T)
    projected = np.vstack(parallel_map(lambda block: project_rows(block, axes), np.array_split(points, 8)))
    query_indices, true_neighbors = query_indices[:_PROJECTION_QUERIES], true_neighbors[:_PROJECTION_QUERIES]
    for n_axes in axis_counts:
        truncated = as_kernel_array(projected[:, :n_axes])
        candidates = _find_exact_neighbors(
            truncated, query_indices, 2 * k + 4 if allow_lower_recall else 4 * k + 8
        )
        cumulative_recall = np.cumsum(np.mean(candidates[:, :, None] == true_neighbors[:, None], axis=(0, 2)))
        if cumulative_recall[-1] >= target_recall or (allow_lower_recall and n_axes == _AXIS_COUNTS[-1]):
            n_candidates = min(
                int(np.searchsorted(cumulative_recall, target_recall)) + 1, len(cumulative_recall)
            )
            return axes[:n_axes].copy(), truncated, n_candidates - k
    return None, points, 0


def _fit_cells(
    points: np.ndarray, min_cell_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return k-means centroids with at least `min_cell_size` points each, and each point's cell index."""
    n_cells = (
        min(round(_CELLS_PER_SQRT_POINTS * np.sqrt(len(points))), len(points) // (2 * min_cell_size)) or 1
    )
    subsample = points[rng.permutation(len(points))[: 24 * n_cells]]
    centroids = subsample[:n_cells]
    for _ in range(3):
        means, sizes = compute_cluster_means(
            subsample, _assign_cells_in_parallel(subsample, centroids), len(centroids)
        )
        centroids = means[sizes > 0]
    point_cells = _assign_cells_in_parallel(points, centroids)
    keep_mask = np.bincount(point_cells, minlength=len(centroids)) >= min_cell_size
    centroids, is_reassigned = centroids[keep_mask], ~keep_mask[point_cells]
    point_cells = (np.cumsum(keep_mask) - 1)[point_cells]
    point_cells[is_reassigned] = assign_cells(points[is_reassigned], centroids)[0]
    return centroids, point_cells


def _assign_cells_in_parallel(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return np.concatenate(
        parallel_map(lambda block: assign_cells(block, centroids)[0], np.array_split(points, 8))
    )
