"""Gradient descent on the t-SNE objective (van der Maaten and Hinton, 2008), with a penalty towards anchor points.

    C = KL(P ‖ Q) + Σᵢ strength·√(|yᵢ − anchorᵢ|² + smoothing²),    qᵢⱼ ∝ (1 + |yᵢ − yⱼ|²)^−ν

ν is 1 in up to two dimensions, and 2 in more, which have less need of a heavy tail (van der Maaten, 2009).
Exaggeration multiplies P. In the units of the objective, neighbors are about 0.4 apart.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from patchfold.landmark.methods.tsne import forces
from patchfold.landmark.numerics.simd import LANES
from patchfold.landmark.numerics.threads import get_thread_count, parallel_map

#: The number of neighbors with a nonzero affinity to each point.
N_AFFINITY_NEIGHBORS = 10
_OPENING_THRESHOLD = np.float32(6)  # a tree node is opened within √6 of its standard deviations
_MOMENTUM, _MAX_STEP = 0.8, 5
_SORT_INTERVAL = 10
_MIN_TILES_PER_THREAD = 96  # with fewer, dispatching to a thread costs more than it saves


class AnchorPenalty(NamedTuple):
    """The parameters of the smoothed L1 penalty on each point's distance from its anchor."""

    strength: float = 0
    smoothing: float = 1
    anchor_scale: float = 1  #: multiplies the anchor coordinates


def compute_affinities(neighbor_indices: np.ndarray, squared_distances: np.ndarray) -> sparse.csr_array:
    """Return the symmetric P for neighbor arrays of shape (n_points, n_neighbors).

    Each point's Gaussian falls from 1 at its first neighbor to 1/e at its last.
    """
    (n_points, n_neighbors) = neighbor_indices.shape
    shifted_distances = squared_distances - squared_distances[:, :1]
    weights = np.exp(-shifted_distances / np.maximum(shifted_distances.max(axis=1, keepdims=True), 1e-30))
    return symmetrize_affinities(
        sparse.csr_array(
            (weights.ravel(), neighbor_indices.ravel(), np.arange(n_points + 1) * n_neighbors),
            (n_points, n_points),
        )
    )


def symmetrize_affinities(weights: sparse.csr_array) -> sparse.csr_array:
    """Return the mean of the row-normalized `weights` and its transpose, whose rows sum to 1 on average."""
    half_transitions = weights.copy()
    half_transitions.data *= np.repeat(0.5 / np.maximum(weights.sum(axis=1), 1e-30), np.diff(weights.indptr))
    return (half_transitions + half_transitions.T).tocsr()


class TsneOptimizer:
    """Gradient descent with momentum. The first `n_fixed` points do not move. The thread count affects no result."""

    def __init__(
        self, affinity_matrix: sparse.csr_array, initial_coordinates: np.ndarray, n_fixed: int = 0
    ) -> None:
        self._n_points, self._n_components = n_points, n_components = initial_coordinates.shape
        padded_size = n_points + -n_points % LANES
        # Unsigned indices avoid Numba's check for negative indices.
        self._affinity_arrays = (
            affinity_matrix.indptr.astype(np.uint32),
            affinity_matrix.indices.astype(np.uint32),
            affinity_matrix.data.astype(np.float32, copy=False),
        )
        state = np.zeros((7, max(n_components, 2), padded_size), np.float32)
        (
            self._positions,
            self._anchors,
            self._velocity,
            self._gains,
            self._attraction,
            self._repulsion,
            self._sorted_positions,
        ) = state
        self._positions[:n_components, :n_points] = initial_coordinates.T
        self._gains[:] = 1
        self._sorted_positions[:] = forces.PADDING_COORDINATE
        self._movable_mask = np.zeros(padded_size, np.float32)
        self._movable_mask[n_fixed:n_points] = 1

        level_sizes = [-(-n_points // forces.LEAF_SIZE)]
        while level_sizes[-1] > forces.BRANCHING_FACTOR:
            level_sizes.append(-(-level_sizes[-1] // forces.BRANCHING_FACTOR))
        self._level_offsets = np.cumsum([0, *level_sizes])
        self._nodes = np.empty((self._level_offsets[-1], len(self._positions) + 2), np.float32)
        self._tile_kernel_sums, self._step_count = np.zeros(padded_size // LANES), 0
        n_threads = min(get_thread_count(), 1 + len(self._tile_kernel_sums) // _MIN_TILES_PER_THREAD)
        tiles = np.arange(len(self._tile_kernel_sums))
        self._thread_tiles = [
            tiles[tiles // 8 % n_threads == thread_index] for thread_index in range(n_threads)
        ]

    @property
    def coordinates(self) -> np.ndarray:
        """A copy of the current embedding, shape (n_points, n_components)."""
        return np.ascontiguousarray(self._positions[: self._n_components, : self._n_points].T)

    def set_anchors(self, anchors: np.ndarray) -> None:
        self._anchors[: self._n_components, : self._n_points] = anchors.T

    def scale_coordinates(self, factor: float) -> None:
        self._positions *= factor

    def step(self, exaggeration: float = 1, penalty: AnchorPenalty = AnchorPenalty()) -> None:  # noqa: B008
        """Take one step, with a learning rate of n_points / `exaggeration` (Belkina et al., 2019)."""
        if self._step_count % _SORT_INTERVAL == 0:
            self._order = _argsort_by_hilbert_curve(self._positions[:, : self._n_points])
        self._step_count += 1
        forces.build_tree(
            self._positions, self._order, self._level_offsets, self._sorted_positions, self._nodes
        )
        parallel_map(self._compute_forces, self._thread_tiles)
        repulsion_scale = self._n_points / max(self._tile_kernel_sums.sum(), 1e-6)
        constants = [
            repulsion_scale / exaggeration,
            penalty.strength / exaggeration,
            *penalty[1:],
            _MOMENTUM,
            _MAX_STEP,
        ]
        arrays = (
            self._positions,
            self._velocity,
            self._gains,
            self._movable_mask,
            self._attraction,
            self._repulsion,
            self._anchors,
        )
        forces.apply_gradient_step(*arrays, np.array(constants, np.float32))

    def _compute_forces(self, tiles: np.ndarray) -> None:
        tree = self._sorted_positions, self._order, self._level_offsets, self._nodes
        forces.compute_repulsion(*tree, _OPENING_THRESHOLD, tiles, self._repulsion, self._tile_kernel_sums)
        forces.compute_attraction(self._positions, *self._affinity_arrays, tiles, self._attraction)


def optimize_embedding(
    affinity_matrix: sparse.csr_array, initial_coordinates: np.ndarray, n_fixed: int = 0, n_steps: int = 100
) -> np.ndarray:
    """Return the embedding after `n_steps` without exaggeration. `initial_coordinates` is in the objective's units."""
    optimizer = TsneOptimizer(affinity_matrix, initial_coordinates, n_fixed)
    for _ in range(n_steps):
        optimizer.step()
    return optimizer.coordinates


def _argsort_by_hilbert_curve(positions: np.ndarray) -> np.ndarray:
    """Return the order of `positions`, shape (n_axes, n_points), along a Hilbert curve through their bounding cube."""
    n_bits, offsets = min(14, 40 // len(positions)), positions - positions.min(axis=1, keepdims=True)
    grid_coordinates = (offsets * ((2**n_bits - 1) / max(offsets.max(), 1e-20))).astype(np.int32)
    keys = np.zeros(positions.shape[1], np.int64)
    forces.compute_hilbert_keys(grid_coordinates, n_bits, keys)
    keys.sort()
    return (keys & (1 << forces.INDEX_BITS) - 1).astype(np.int32)
