"""The mean-shift mapper of a neighbor embedding, whose landmarks are data rows."""

from dataclasses import dataclass, field

import numpy as np

from patchfold.landmark.graph.layout import OutOfSampleMapper
from patchfold.landmark.neighbors import Neighborhoods
from patchfold.landmark.neighbors.distance_kernels import SLOT_BITS
from patchfold.landmark.numerics import simd as simd
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.simd import LANES

#: The number of landmarks that a row is interpolated from.
MEAN_SHIFT_NEIGHBORS = 8
_N_START_CANDIDATES = 3
_WEIGHT_DECAY = 1.7  # the last neighbor's weight is (1 + 1.7)⁻³, a twentieth of the first's
#: A multiple of the nearest squared distance, so that a row converges to a landmark that it approaches.
_MAX_BANDWIDTH_RATIO = 4


@dataclass(frozen=True)
class MeanShiftMapper(OutOfSampleMapper, kind="mean-shift"):
    """A partial mean-shift step from the densest of the three nearest landmarks' coordinates.

    A neighbor's weight decays with its input distance, and as 1/(1 + r²) with its embedding distance from the start,
    so no row lies between clusters. A row that is a landmark keeps its coordinates.
    """

    coordinates: np.ndarray  #: (n_landmarks, n_components) float32
    #: The embedding distance that equals 1 in t-SNE's objective.
    length_scale: float = field(metadata={"stored": "unit"})
    #: The fraction of the step. A small one keeps each landmark's rows together, and avoids shrinkage.
    step_size: float = field(metadata={"stored": "stride"})

    @classmethod
    def from_embedding(cls, coordinates: np.ndarray, length_scale: float, n_rows: int = 0) -> MeanShiftMapper:
        """Choose the step size for `n_rows` rows in total: many rows per landmark would clump after a short step."""
        n_landmarks = len(coordinates)
        step_size = float(np.clip(np.sqrt(8000 / n_landmarks) * (n_rows > 2 * n_landmarks), 0.3, 1))
        return cls(np.ascontiguousarray(coordinates, np.float32), length_scale, step_size)

    @property
    def n_required_neighbors(self) -> int:
        return min(MEAN_SHIFT_NEIGHBORS, len(self.coordinates))

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        weights = np.empty_like(neighborhoods.squared_distances)
        _compute_mean_shift_weights(
            neighborhoods.tags,
            neighborhoods.squared_distances,
            self.coordinates,
            np.float32(1 / self.length_scale),
            np.float32(self.step_size),
            weights,
        )
        return neighborhoods.interpolate(weights, self.coordinates)


@kernel
def _compute_mean_shift_weights(
    tags: np.ndarray,
    distances_sq: np.ndarray,
    coordinates: np.ndarray,
    scale: np.float32,
    step_size: np.float32,
    out: np.ndarray,
) -> None:
    """Fill `out` (n_tiles, k, LANES) with the interpolation weights of `MeanShiftMapper`."""
    k, n_components = tags.shape[1], coordinates.shape[1]
    neighbor_coordinates = np.empty(k * n_components * LANES, np.float32)
    input_weights = np.empty(k * LANES, np.float32)
    weights = np.empty(k * LANES, np.float32)
    zero = simd.splat(np.float32(0))
    one = simd.splat(np.float32(1))
    step_fraction = simd.splat(step_size)
    for tile_index in range(len(tags)):
        tile_offset = tile_index * k * LANES
        nearest_distance_sq = simd.load(distances_sq, tile_offset)
        bandwidth = simd.minimum(
            simd.load(distances_sq, tile_offset + (k - 1) * LANES) - nearest_distance_sq,
            nearest_distance_sq * simd.splat(np.float32(_MAX_BANDWIDTH_RATIO)),
        )
        bandwidth = simd.maximum(bandwidth, simd.splat(np.float32(1e-37)))
        for a in range(k):
            decay = (
                simd.maximum(simd.load(distances_sq, tile_offset + a * LANES) - nearest_distance_sq, zero)
                / bandwidth
            )
            decay = one / simd.multiply_add(decay, simd.splat(np.float32(_WEIGHT_DECAY)), one)
            simd.store(input_weights, a * LANES, decay * decay * decay)
            neighbors = simd.load(tags, tile_offset + a * LANES) >> simd.splat(np.int32(SLOT_BITS))
            coordinate_offsets = neighbors * simd.splat(np.int32(n_components))
            for axis in range(n_components):
                coordinate = simd.gather(coordinates, coordinate_offsets + simd.splat(np.int32(axis)))
                simd.store(
                    neighbor_coordinates, (a * n_components + axis) * LANES, coordinate * simd.splat(scale)
                )
        max_density = zero
        for anchor in range(min(_N_START_CANDIDATES, k)):
            density = zero
            for a in range(k):
                denominator = one
                for axis in range(n_components):
                    coordinate = simd.load(neighbor_coordinates, (a * n_components + axis) * LANES)
                    origin = simd.load(neighbor_coordinates, (anchor * n_components + axis) * LANES)
                    difference = coordinate - origin
                    denominator = simd.multiply_add(difference, difference, denominator)
                weight = simd.load(input_weights, a * LANES) / denominator
                simd.store(weights, a * LANES, weight)
                density = density + weight
            for a in range(k):
                weight = simd.load(weights, a * LANES) / simd.maximum(density, simd.splat(np.float32(1e-37)))
                weight = weight * step_fraction + (one - step_fraction if a == anchor else zero)
                offset = tile_offset + a * LANES
                simd.store(out, offset, simd.where_less(max_density, density, weight, simd.load(out, offset)))
            max_density = simd.maximum(max_density, density)
