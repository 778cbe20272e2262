"""Euclidean search over k-means cells: exact, or through a candidate list per cell trained on sample queries."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from patchfold.errors import PatchfoldError
from patchfold.landmark.neighbors import distance_kernels
from patchfold.landmark.neighbors.distance_kernels import SLOT_BITS, UNROLL_FACTOR
from patchfold.landmark.neighbors.neighborhoods import Neighborhoods
from patchfold.landmark.numerics.serialization import Stored
from patchfold.landmark.numerics.simd import LANES
from patchfold.landmark.numerics.threads import parallel_map

#: The number of point indices that fit in a tag.
MAX_POINTS = 1 << (31 - SLOT_BITS)
_MAX_SINGLE_CELL_POINTS = 192  # up to this many points, routing costs more than it saves
_MAX_TABLE_ENTRIES = 24 << 20
_DISTANCE_BLOCK_ROWS = 4096
_CANDIDATE_RECALL = 0.995


def as_kernel_array(values: np.ndarray) -> np.ndarray:
    """Return `values` as a writable C-contiguous float32 ndarray, the one type that the kernels are compiled for."""
    return np.require(values, np.float32, ["C", "W", "E"])


def compute_squared_distances(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return all squared Euclidean distances, as float32 of shape (n_rows, n_points)."""
    out = np.empty((len(rows), len(points)), np.float32)
    points = as_kernel_array(points)
    for start in range(0, len(rows), _DISTANCE_BLOCK_ROWS):
        block = as_kernel_array(rows[start : start + _DISTANCE_BLOCK_ROWS])
        distance_kernels.compute_all_distances(
            points, block, encode_tags(np.arange(len(block))), out[start : start + len(block)]
        )
    return out


def compute_cluster_means(
    rows: np.ndarray, labels: np.ndarray, n_clusters: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the size of each cluster of `rows`. An empty cluster has the mean 0."""
    sizes = np.bincount(labels, minlength=n_clusters)
    weights = (1 / sizes[labels]).astype(rows.dtype)
    averaging_matrix = sparse.csc_array(
        (weights, labels, np.arange(len(rows) + 1)), shape=(n_clusters, len(rows))
    )
    return averaging_matrix @ rows, sizes


def encode_tags(point_indices: np.ndarray, slots: np.ndarray | int = 0) -> np.ndarray:
    """Pack `point_indices` and their candidate-list `slots` into int32 tags, padded for the kernels' unrolled loop."""
    return np.append(point_indices << SLOT_BITS | slots, [0] * UNROLL_FACTOR).astype(np.int32)


def assign_cells(rows: np.ndarray, centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each row's nearest centroid, and its squared distance."""
    cells = np.empty(len(rows) + LANES, np.int32)
    centroid_distances_sq = np.empty(len(rows) + LANES, np.float32)
    distance_kernels.assign_cells(
        rows, centroids, encode_tags(np.arange(len(centroids))), cells, centroid_distances_sq
    )
    return cells[: len(rows)], centroid_distances_sq[: len(rows)]


def search_brute_force(rows: np.ndarray, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the same as `NeighborIndex.query` by computing every distance, for too few `rows` to repay an index."""
    rows = as_kernel_array(rows)
    block_size = min(max((1 << 18) // points.shape[1], 1024), 8192)

    def search_block(start: int) -> np.ndarray:
        block = as_kernel_array(points[start : start + block_size])
        keys = np.empty((-(-len(rows) // LANES), k, LANES), np.int64)
        distance_kernels.search_all_points(rows, block, encode_tags(np.arange(len(block))), keys)
        keys = keys.swapaxes(1, 2).reshape(-1, k)[: len(rows)]
        return keys >> 32 << 32 | ((keys & 0xFFFFFFFF) >> SLOT_BITS) + start

    keys = np.sort(np.hstack(parallel_map(search_block, range(0, len(points), block_size))))[:, :k]
    return keys.astype(np.int32), (keys >> 32).astype(np.int32).view(np.float32)


def drop_self_neighbors(
    indices: np.ndarray, distances_sq: np.ndarray, self_indices: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Reduce the k + 1 neighbors of each point, or of the points `self_indices`, to the k other than itself.

    The point is removed by index, because its duplicates can rank before it.
    """
    keep_mask = indices != (np.arange(len(indices)) if self_indices is None else self_indices)[:, None]
    keep_mask[keep_mask.all(axis=1), -1] = False
    return indices[keep_mask].reshape(len(indices), -1), distances_sq[keep_mask].reshape(len(indices), -1)


@dataclass(frozen=True)
class NeighborIndex(Stored, kind="cells"):
    """Points partitioned into cells. A row's neighbors depend on that row alone, and ties go to the lower index."""

    points: np.ndarray  #: (n_points, n_features) float32
    centroids: np.ndarray = field(metadata={"stored": "centres"})  #: (n_cells, n_features) float32
    #: Every cell's candidate point indices, concatenated, most likely first.
    candidate_lists: np.ndarray = field(metadata={"stored": "shortlists"})
    list_lengths: np.ndarray = field(metadata={"stored": "lengths"})  #: (n_cells,)
    #: (n_cells,): a row at a greater squared distance from the centroid is searched exactly.
    cell_thresholds: np.ndarray = field(metadata={"stored": "reach"})

    @classmethod
    def from_points(cls, points: np.ndarray) -> NeighborIndex:
        """Build an exact index of `points`: one without candidate lists."""
        points = as_kernel_array(points)
        n_points = len(points)
        if n_points > MAX_POINTS:
            raise PatchfoldError(
                f"A neighbor index holds at most {MAX_POINTS:,} points, not {n_points:,}. Pass fewer rows."
            )
        if n_points <= _MAX_SINGLE_CELL_POINTS:
            return cls(
                points, points[:1], np.arange(n_points), np.array([n_points]), np.full(1, np.inf, np.float32)
            )
        n_cells = round(1.5 * np.sqrt(n_points))
        centroids = points[np.random.default_rng(0).choice(n_points, n_cells, replace=False)]
        for _ in range(2):
            means, sizes = compute_cluster_means(points, assign_cells(points, centroids)[0], len(centroids))
            centroids = means[sizes > 0]
        zero_lengths = np.zeros(len(centroids), np.int64)
        return cls(points, centroids, zero_lengths[:0], zero_lengths, np.full(len(centroids), -1, np.float32))

    def train_candidate_lists(
        self, queries: np.ndarray, neighbor_indices: np.ndarray, k: int
    ) -> NeighborIndex:
        """Return an index whose candidate lists hold 99.5% of the `k` nearest points of rows like `queries`.

        `neighbor_indices` has more than k points per query, nearest first. Each votes for its inclusion in the list of
        the query's cell, the first k with full weight. The vote threshold is the highest that reaches the recall with
        each query's own votes left out. If none does, the index stays exact.
        """
        n_cells, n_points = len(self.centroids), len(self.points)
        if n_cells == 1:
            return self
        cells, centroid_distances_sq = assign_cells(as_kernel_array(queries), self.centroids)
        vote_weights = np.minimum(1, (k / np.arange(1, neighbor_indices.shape[1] + 1)) ** 3)
        pairs, pair_indices = np.unique(
            cells[:, None] * np.int64(n_points) + neighbor_indices, return_inverse=True
        )
        votes = np.bincount(pair_indices.ravel(), np.tile(vote_weights, len(queries)))
        vote_threshold = np.quantile(votes[pair_indices[:, :k]] - 1, 1 - _CANDIDATE_RECALL)
        if vote_threshold < vote_weights[-1] / 2:
            return self
        # A cell always lists its own points, so that exact matches are found, and at least k points.
        centroid_neighbors = self.query(self.centroids, min(2 * k + 4, n_points))[0]
        required_pairs = np.append(
            self._point_assignments[0] * np.int64(n_points) + np.arange(n_points),
            np.arange(n_cells)[:, None] * n_points + centroid_neighbors,
        )
        selected_pairs = np.union1d(pairs[votes >= min(vote_threshold, 1)], required_pairs)
        position = np.minimum(np.searchsorted(pairs, selected_pairs), len(pairs) - 1)
        selected_votes = votes[position] * (pairs[position] == selected_pairs)
        selected_pairs = selected_pairs[np.lexsort((-selected_votes, selected_pairs // n_points))]
        lengths = np.bincount(selected_pairs // n_points, minlength=n_cells)
        thresholds = np.zeros(n_cells, np.float32)
        np.maximum.at(thresholds, cells, 1.2 * centroid_distances_sq)
        is_usable = (lengths <= 1 << SLOT_BITS) & (thresholds > 0)
        thresholds[~is_usable] = -1
        return replace(
            self,
            candidate_lists=selected_pairs[is_usable[selected_pairs // n_points]] % n_points,
            list_lengths=lengths * is_usable,
            cell_thresholds=thresholds,
        )

    def query_tiles(self, rows: np.ndarray, k: int) -> Neighborhoods:
        """Return the `k` nearest points of at most `get_batch_size(k)` finite float32 `rows`, in tile layout."""
        n_cells = len(self.centroids)
        self._validate_query(rows, k)
        cells, distances_sq = assign_cells(rows, self.centroids)
        max_tiles = len(rows) // LANES + min(n_cells, len(rows)) + 1
        row_indices = np.full(max_tiles * LANES, -1, np.int32)
        tile_cells = np.empty(max_tiles, np.int32)
        thresholds = (
            self.cell_thresholds if k <= self._min_list_length else np.full_like(self.cell_thresholds, -1)
        )
        n_tiles = distance_kernels.sort_rows_into_tiles(
            cells, distances_sq, thresholds, np.zeros(2 * n_cells, np.int64), row_indices, tile_cells
        )
        row_indices = row_indices.reshape(-1, LANES)[:n_tiles]
        tile_cells = tile_cells[:n_tiles]
        tags = np.empty((n_tiles, k, LANES), np.int32)
        distances_sq = np.empty((n_tiles, k, LANES), np.float32)
        distance_kernels.search_cells(
            rows, row_indices, tile_cells, self.points, *self._kernel_arguments, tags, distances_sq
        )
        return Neighborhoods(self, len(rows), row_indices, tile_cells, tags, distances_sq)

    def query(self, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and squared distances (n_rows, k) of the `k` nearest points of any number of `rows`."""
        indices = np.empty((len(rows), k), np.int32)
        distances_sq = np.empty((len(rows), k), np.float32)
        block_size = min(self.get_batch_size(k), max(1024, -(-len(rows) // 4)))

        def query_block(start: int) -> None:
            block = slice(start, start + block_size)
            neighborhoods = self.query_tiles(as_kernel_array(rows[block]), k)
            indices[block] = neighborhoods.to_row_order(neighborhoods.neighbor_indices)
            distances_sq[block] = neighborhoods.to_row_order(neighborhoods.squared_distances)

        parallel_map(query_block, range(0, len(rows), block_size))
        return indices, distances_sq

    def with_added_points(self, new_points: np.ndarray) -> NeighborIndex:
        """Return an exact index of the current points followed by `new_points`."""
        return NeighborIndex.from_points(np.concatenate([self.points, as_kernel_array(new_points)]))

    def get_batch_size(self, k: int, n_raw_features: int = 0) -> int:
        """Return a row count large enough to fill the tiles, and small enough that the allocator reuses memory."""
        return max(1, min((24 << 20) // (4 * max(self.points.shape[1], n_raw_features) + 24 * k), 1 << 15))

    @cached_property
    def distance_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The concatenated squared-distance matrices of the candidate lists, and each one's offset and size."""
        table_sizes = np.where(np.cumsum(self.list_lengths**2) <= _MAX_TABLE_ENTRIES, self.list_lengths, 0)
        offsets = np.cumsum(table_sizes**2) - table_sizes**2
        tables = np.empty(np.sum(table_sizes**2), np.float32)
        candidate_lists = np.split(self.candidate_lists, np.cumsum(self.list_lengths)[:-1])
        for offset, size, candidates in zip(offsets, table_sizes, candidate_lists, strict=True):
            if size:
                points = self.points[candidates]
                tables[offset : offset + size**2] = compute_squared_distances(points, points).ravel()
        return tables, np.column_stack([offsets, table_sizes]).astype(np.int32)

    def _validate_query(self, rows: np.ndarray, k: int) -> None:
        """Check `k` and the feature count, because the kernels do no bounds checking."""
        if not 0 < k <= len(self.points) or rows.shape[1] != self.points.shape[1]:
            raise ValueError(
                f"Invalid neighbor query: k={k}, rows.shape={rows.shape}, points.shape={self.points.shape}."
            )

    @cached_property
    def _min_list_length(self) -> int:
        return int(self.list_lengths[self.cell_thresholds >= 0].min(initial=len(self.points)))

    @cached_property
    def _centroid_tags(self) -> np.ndarray:
        return encode_tags(np.arange(len(self.centroids)))

    @cached_property
    def _point_assignments(self) -> tuple[np.ndarray, np.ndarray]:
        return assign_cells(self.points, self.centroids)

    @cached_property
    def _kernel_arguments(self) -> tuple[np.ndarray, ...]:
        """The arguments of `distance_kernels.search_cells` that describe the cells."""
        point_cells, centroid_distances_sq = self._point_assignments
        radii = np.zeros(len(self.centroids), np.float32)
        np.maximum.at(radii, point_cells, np.sqrt(centroid_distances_sq))
        list_offsets = np.cumsum(
            [0, *self.list_lengths, *np.bincount(point_cells, minlength=len(self.centroids))]
        )
        slots = np.arange(len(self.candidate_lists)) - np.repeat(
            list_offsets[: len(self.list_lengths)], self.list_lengths
        )
        list_tags = np.append(
            encode_tags(self.candidate_lists, slots)[:-UNROLL_FACTOR],
            encode_tags(np.argsort(point_cells, kind="stable")),
        )
        squared_distances = compute_squared_distances(self.centroids, self.centroids)
        cell_order = np.argsort(squared_distances, axis=1).astype(np.int32)
        return list_tags, list_offsets, self.centroids, self._centroid_tags, radii, cell_order
