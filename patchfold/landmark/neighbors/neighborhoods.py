"""The result of a neighbor search, in the kernels' tile layout."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from patchfold.landmark.neighbors import weight_kernels as kernels
from patchfold.landmark.neighbors.distance_kernels import SLOT_BITS, rerank_candidates
from patchfold.landmark.numerics.simd import LANES, aligned_empty

_PAIR_BLOCK_BYTES = 1 << 19  # a block of pairwise distances fits in the CPU cache
_MIN_REGULARIZATION = 1e-6  # float32 cannot resolve a smaller ridge


class IndexedPoints(Protocol):
    """The points that were searched, and the precomputed tables of their pairwise distances."""

    @property
    def points(self) -> np.ndarray: ...

    @property
    def distance_tables(self) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class Neighborhoods:
    """Each row's k nearest points, nearest first.

    Arrays have the shape (n_tiles, k, LANES), so NumPy is fast along axis 1. `to_row_order` restores the row order.
    """

    index: IndexedPoints
    n_rows: int
    row_indices: np.ndarray  #: (n_tiles, LANES): the row in each lane, or -1
    tile_cells: np.ndarray  #: (n_tiles,): the cell whose candidate list was searched, or a negative number
    tags: np.ndarray
    squared_distances: np.ndarray

    @classmethod
    def allocate(cls, index: IndexedPoints, n_rows: int, k: int) -> Neighborhoods:
        """Allocate an uninitialized result for `n_rows` rows that fill the tiles in row order."""
        row_indices = np.arange(n_rows + -n_rows % LANES, dtype=np.int32).reshape(-1, LANES)
        row_indices[row_indices >= n_rows] = -1
        shape = (len(row_indices), k, LANES)
        tile_cells = np.full(len(row_indices), -1, np.int32)
        return cls(
            index, n_rows, row_indices, tile_cells, np.empty(shape, np.int32), np.empty(shape, np.float32)
        )

    @classmethod
    def from_rows(
        cls, index: IndexedPoints, neighbor_indices: np.ndarray, squared_distances: np.ndarray
    ) -> Neighborhoods:
        """Convert `neighbor_indices` and `squared_distances` of shape (n_rows, k) to the tile layout."""
        neighborhoods = cls.allocate(index, *neighbor_indices.shape)
        neighborhoods.tags[:] = neighbor_indices[neighborhoods.row_indices].swapaxes(1, 2) << SLOT_BITS
        neighborhoods.squared_distances[:] = squared_distances[neighborhoods.row_indices].swapaxes(1, 2)
        return neighborhoods

    @property
    def neighbor_indices(self) -> np.ndarray:
        return self.tags >> SLOT_BITS

    def to_row_order(self, values: np.ndarray) -> np.ndarray:
        """Convert `values` of shape (n_tiles, ..., LANES) to (n_rows, ...)."""
        # Unused lanes write to the last row.
        out = np.empty((self.n_rows + 1, *values.shape[1:-1]), values.dtype)
        out[self.row_indices] = np.moveaxis(values, -1, 1)
        return out[:-1]

    def truncate(self, k: int) -> Neighborhoods:
        """Keep the `k` nearest neighbors."""
        if k >= self.tags.shape[1]:
            return self
        return replace(
            self, tags=self.tags[:, :k].copy(), squared_distances=self.squared_distances[:, :k].copy()
        )

    def take(self, ranks: np.ndarray) -> Neighborhoods:
        """Select the neighbors at `ranks`, of shape (n_tiles, n_selected, LANES)."""
        tags, squared_distances = (
            np.take_along_axis(values, ranks, 1) for values in (self.tags, self.squared_distances)
        )
        return replace(
            self, tags=np.ascontiguousarray(tags), squared_distances=np.ascontiguousarray(squared_distances)
        )

    def rerank(self, rows: np.ndarray, points: np.ndarray, k: int) -> Neighborhoods:
        """Keep the `k` candidates with the smallest distance between the unprojected `rows` and `points`."""
        shape = (len(self.tile_cells), k, LANES)
        tags = np.empty(shape, np.int32)
        squared_distances = np.empty(shape, np.float32)
        rerank_candidates(rows, self.row_indices, points, self.tags, tags, squared_distances)
        return replace(self, tags=tags, squared_distances=squared_distances)

    def compute_pairwise_distances(self, tile_slice: slice = slice(None)) -> np.ndarray:
        """Return squared distances between the neighbors in `tile_slice`, in the order of `np.tril_indices(k, -1)`."""
        tags = self.tags[tile_slice]
        k = tags.shape[1]
        out = aligned_empty((len(tags), k * (k - 1) // 2, LANES))
        kernels.compute_pairwise_distances(
            tags, self.tile_cells[tile_slice], self.index.points, *self.index.distance_tables, out
        )
        return out

    def mask_distant_neighbors(
        self, coordinates: np.ndarray, max_squared_distances: np.ndarray
    ) -> np.ndarray:
        """Return 1 for neighbors whose `coordinates` are within the nearest one's `max_squared_distances`, else 0."""
        mask = np.empty_like(self.squared_distances)
        kernels.mask_distant_neighbors(self.tags, coordinates, max_squared_distances, mask)
        return mask

    def compute_weights(
        self,
        reg: float,
        mask: np.ndarray | None = None,
        min_weight: float = -np.inf,
        transform_distances: Callable[[np.ndarray], np.ndarray] = lambda squared: squared,
    ) -> np.ndarray:
        """Return the weights that best reconstruct each row from its neighbors in `mask`, which they overwrite.

        `transform_distances` converts squared distances to those of another Euclidean space, such as a kernel's.
        """
        weights = np.ones_like(self.squared_distances) if mask is None else mask
        ridge = np.float32(max(reg, _MIN_REGULARIZATION))
        lower_bound = np.float32(min_weight)
        block_size = max(1, _PAIR_BLOCK_BYTES // (2 * LANES * self.tags.shape[1] ** 2))
        for start in range(0, len(weights), block_size):
            tile_slice = slice(start, start + block_size)
            kernels.solve_weights(
                transform_distances(self.squared_distances[tile_slice]),
                transform_distances(self.compute_pairwise_distances(tile_slice)),
                ridge,
                lower_bound,
                weights[tile_slice],
            )
        return weights

    def interpolate(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return each row's weighted sum of its neighbors' rows of `values`, of shape (n_rows, values.shape[1])."""
        out = np.empty((self.n_rows, values.shape[1]), np.float32)
        weights, values = (np.ascontiguousarray(array, np.float32) for array in (weights, values))
        kernels.interpolate(self.tags, self.row_indices, weights, values, out)
        return out
