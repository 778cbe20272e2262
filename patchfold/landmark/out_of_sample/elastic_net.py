"""Sparse reconstruction weights under an elastic-net penalty."""

from dataclasses import dataclass

import numpy as np

from patchfold.landmark.neighbors import Neighborhoods
from patchfold.landmark.numerics import simd as simd
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.simd import LANES
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper

_TRANSFORM_ITERATIONS = 24  # coordinates then converge to about 1e-3 of their standard deviation
_OVER_RELAXATION = 1.8


@dataclass(frozen=True)
class ElasticNetMapper(ReconstructionMapper, kind="elastic"):
    """Reconstruction in which `reg` is the strength of the whole penalty, and `rho` the fraction of its L1 term."""

    rho: float = 0.9

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        mask = self._compute_neighbor_mask(neighborhoods)
        weights = compute_elastic_net_weights(neighborhoods, self.reg, self.rho, _TRANSFORM_ITERATIONS, mask)
        return neighborhoods.interpolate(weights, self.coordinates)


def compute_elastic_net_weights(
    neighborhoods: Neighborhoods, gamma: float, rho: float, n_iterations: int, mask: np.ndarray | None = None
) -> np.ndarray:
    """Minimize w'Gw/trace(G) + gamma·((1 − rho)·|w|² + rho·|w|₁) subject to sum(w) = 1, overwriting `mask`."""
    weights = np.ones_like(neighborhoods.squared_distances) if mask is None else mask
    gamma = max(gamma, 1e-5)  # float32 cannot resolve less
    admm_penalty = gamma * (1 + rho)
    constants = np.array([gamma * (1 - rho), admm_penalty, gamma * rho / (2 * admm_penalty)], np.float32)
    for start in range(0, len(weights), 32):
        tile_slice = slice(start, start + 32)
        _solve_admm(
            neighborhoods.squared_distances[tile_slice],
            neighborhoods.compute_pairwise_distances(tile_slice),
            *constants,
            n_iterations,
            weights[tile_slice],
        )
    return weights


@kernel
def _solve_admm(
    distances_sq: np.ndarray,
    pairwise_sq: np.ndarray,
    ridge: np.float32,
    admm_penalty: np.float32,
    soft_threshold: np.float32,
    n_iterations: int,
    weights: np.ndarray,
) -> None:
    """Run ADMM: a constrained least-squares step toward z − u, then z = soft_threshold(w + u).

    On entry `weights` is a mask, 1 for the neighbors to use. On exit it holds z, normalized to sum to 1.
    """
    k = distances_sq.shape[1]
    matrix = np.empty(k * k * LANES, np.float32)
    intercept = np.empty(k * LANES, np.float32)
    state = np.empty(k * LANES, np.float32)
    target = np.empty(k * LANES, np.float32)
    zero = simd.splat(np.float32(0))
    one = simd.splat(np.float32(1))
    half = simd.splat(np.float32(0.5))
    upper_bound = simd.splat(soft_threshold)
    lower_bound = simd.splat(-soft_threshold)
    relaxation = simd.splat(np.float32(_OVER_RELAXATION))
    for tile_index in range(len(distances_sq)):
        tile_offset = tile_index * k * LANES
        pair_offset = tile_index * pairwise_sq.shape[1] * LANES
        trace = simd.splat(np.float32(1e-35))
        for a in range(k):
            trace = simd.multiply_add(
                simd.load(distances_sq, tile_offset + a * LANES),
                simd.load(weights, tile_offset + a * LANES),
                trace,
            )
        inverse_trace = one / trace
        for a in range(k):
            distance_sq_a = simd.load(distances_sq, tile_offset + a * LANES)
            mask_a = simd.load(weights, tile_offset + a * LANES)
            barrier = (one - mask_a) * simd.splat(np.float32(1e12))
            simd.store(
                matrix,
                (a * k + a) * LANES,
                distance_sq_a * mask_a * inverse_trace + simd.splat(ridge + admm_penalty) + barrier,
            )
            for b in range(a):
                entry = (
                    distance_sq_a
                    + simd.load(distances_sq, tile_offset + b * LANES)
                    - simd.load(pairwise_sq, pair_offset)
                )
                entry = entry * (mask_a * simd.load(weights, tile_offset + b * LANES) * inverse_trace * half)
                simd.store(matrix, (a * k + b) * LANES, entry)
                simd.store(matrix, (b * k + a) * LANES, entry)
                pair_offset += LANES
        for c in range(k):  # invert in place
            inverse_pivot = one / simd.maximum(
                simd.load(matrix, (c * k + c) * LANES), simd.splat(admm_penalty)
            )
            simd.store(matrix, (c * k + c) * LANES, one)
            for b in range(k):
                simd.store(
                    matrix, (c * k + b) * LANES, simd.load(matrix, (c * k + b) * LANES) * inverse_pivot
                )
            for a in range(k):
                if a != c:
                    factor = zero - simd.load(matrix, (a * k + c) * LANES)
                    simd.store(matrix, (a * k + c) * LANES, zero)
                    for b in range(k):
                        entry = simd.load(matrix, (a * k + b) * LANES)
                        entry = simd.multiply_add(factor, simd.load(matrix, (c * k + b) * LANES), entry)
                        simd.store(matrix, (a * k + b) * LANES, entry)
        # With that inverse H, w = intercept + matrix·(z − u), for intercept = H1/1'H1 and
        # matrix = admm_penalty·(H − intercept·1'H).
        total = zero
        for a in range(k):
            row_sum = zero
            for b in range(k):
                row_sum = row_sum + simd.load(matrix, (a * k + b) * LANES)
            simd.store(target, a * LANES, row_sum)
            total = total + row_sum
        for a in range(k):
            intercept_a = simd.load(target, a * LANES) / total
            simd.store(intercept, a * LANES, intercept_a)
            simd.store(state, a * LANES, intercept_a)
            for b in range(k):
                entry = simd.load(matrix, (a * k + b) * LANES) - intercept_a * simd.load(target, b * LANES)
                simd.store(matrix, (a * k + b) * LANES, entry * simd.splat(admm_penalty))
        for _ in range(n_iterations):  # `state` is z + u, and u is `state` clipped to ±soft_threshold
            for a in range(k):
                state_a = simd.load(state, a * LANES)
                dual = simd.minimum(simd.maximum(state_a, lower_bound), upper_bound)
                simd.store(target, a * LANES, state_a - dual - dual)
            for a in range(k):
                value = simd.load(intercept, a * LANES)
                state_a = simd.load(state, a * LANES)
                for b in range(k):
                    value = simd.multiply_add(
                        simd.load(matrix, (a * k + b) * LANES), simd.load(target, b * LANES), value
                    )
                primal = state_a - simd.minimum(simd.maximum(state_a, lower_bound), upper_bound)
                simd.store(state, a * LANES, simd.multiply_add(relaxation, value - primal, state_a))
        total = zero
        for a in range(k):
            state_a = simd.load(state, a * LANES)
            simd.store(
                state, a * LANES, state_a - simd.minimum(simd.maximum(state_a, lower_bound), upper_bound)
            )
            total = total + simd.load(state, a * LANES)
        nearest_distance_sq = simd.load(distances_sq, tile_offset)
        for a in range(k):
            value = simd.load(state, a * LANES) / total
            simd.store(
                weights,
                tile_offset + a * LANES,
                simd.where_less(zero, nearest_distance_sq, value, one if a == 0 else zero),
            )
