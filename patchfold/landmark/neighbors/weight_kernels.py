"""Kernels for reconstruction weights and interpolation, on arrays of shape (n_tiles, k, LANES)."""

from typing import Any

import numpy as np

from patchfold.landmark.neighbors.distance_kernels import SLOT_BITS, allocate_vectors, compute_pair_distance
from patchfold.landmark.numerics import simd as simd
from patchfold.landmark.numerics.jit import helper, kernel
from patchfold.landmark.numerics.simd import LANES


@kernel
def compute_pairwise_distances(
    tags: np.ndarray,
    tile_cells: np.ndarray,
    points: np.ndarray,
    tables: np.ndarray,
    table_layout: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with squared distances between each row's neighbors a > b, in the order of `np.tril_indices(k, -1)`.

    They are read from the cell's table, whose offset and size are `table_layout[cell]`, so their cost is independent
    of the feature count. Shared tiles and cells without a table compute them from `points`.
    """
    k, pair = tags.shape[1], 0
    slot_mask = simd.splat(np.int32((1 << SLOT_BITS) - 1))
    slots = allocate_vectors(k, np.int32)
    for tile_index in range(len(tile_cells)):
        if tile_cells[tile_index] >= 0 and table_layout[tile_cells[tile_index], 1]:
            table_offset = table_layout[tile_cells[tile_index], 0]
            table_size = table_layout[tile_cells[tile_index], 1]
            for a in range(k):
                slot = simd.load(tags, (tile_index * k + a) * LANES) & slot_mask
                simd.store(slots, a * LANES, slot)
                row_offsets = slot * simd.splat(table_size) + simd.splat(table_offset)
                for b in range(a):
                    simd.store(
                        out, pair * LANES, simd.gather(tables, row_offsets + simd.load(slots, b * LANES))
                    )
                    pair += 1
            continue
        for a in range(k):
            for b in range(a):
                for lane in range(LANES):
                    point_a = tags[tile_index, a, lane] >> SLOT_BITS
                    point_b = tags[tile_index, b, lane] >> SLOT_BITS
                    out[tile_index, a * (a - 1) // 2 + b, lane] = compute_pair_distance(
                        points, point_a, points, point_b
                    )
                pair += 1


@helper
def _add_product(array: np.ndarray, offset: int, left: Any, right: Any) -> None:
    simd.store(array, offset, simd.multiply_add(left, right, simd.load(array, offset)))


@kernel
def solve_weights(
    distances_sq: np.ndarray,
    pairwise_sq: np.ndarray,
    reg: np.float32,
    min_weight: np.float32,
    weights: np.ndarray,
) -> None:
    """Solve (G + reg·trace(G)·I) w = 1 by LDL', with G_ab = (d_a² + d_b² − D_ab²)/2.

    On entry `weights` is a mask, 1 for the neighbors to use. On exit it holds w, clipped below at `min_weight` and
    normalized to sum to 1. A row that equals its nearest neighbor gives that one the weight 1.
    """
    k = distances_sq.shape[1]
    matrix = allocate_vectors(k * k, np.float32)
    solution = allocate_vectors(k, np.float32)
    zero = simd.splat(np.float32(0))
    one = simd.splat(np.float32(1))
    ridge = simd.splat(reg)
    half, tiny = simd.splat(np.float32(0.5)), simd.splat(np.float32(1e-35))
    for tile_index in range(len(distances_sq)):
        tile_offset = tile_index * k * LANES
        pair_offset = tile_index * pairwise_sq.shape[1] * LANES
        trace = zero
        for a in range(k):
            offset = tile_offset + a * LANES
            trace = trace + simd.load(distances_sq, offset) * simd.load(weights, offset)
        inverse_trace = one / simd.maximum(trace, tiny)
        for a in range(k):
            distance_sq_a = simd.load(distances_sq, tile_offset + a * LANES)
            mask_a = simd.load(weights, tile_offset + a * LANES)
            factor = mask_a * inverse_trace * half
            for b in range(a):
                entry = (
                    distance_sq_a
                    + simd.load(distances_sq, tile_offset + b * LANES)
                    - simd.load(pairwise_sq, pair_offset)
                )
                simd.store(
                    matrix, (b * k + a) * LANES, entry * factor * simd.load(weights, tile_offset + b * LANES)
                )
                pair_offset += LANES
            simd.store(
                matrix, (a * k + a) * LANES, simd.multiply_add(distance_sq_a * mask_a, inverse_trace, ridge)
            )
            simd.store(solution, a * LANES, mask_a)
        # Blocked LDL': a panel of four columns updates the rest of the matrix at once, which is then read and
        # written a quarter as often. The multipliers go to the other side of the diagonal.
        for panel in range(0, k, 4):
            panel_end = min(panel + 4, k)
            for c in range(panel, panel_end):
                inverse_pivot = one / simd.maximum(simd.load(matrix, (c * k + c) * LANES), ridge)
                rhs = simd.load(solution, c * LANES)
                simd.store(solution, c * LANES, rhs * inverse_pivot)
                for b in range(c + 1, k):
                    factor = zero - simd.load(matrix, (c * k + b) * LANES) * inverse_pivot
                    for a in range(b, k if b < panel_end else b):
                        _add_product(
                            matrix, (b * k + a) * LANES, factor, simd.load(matrix, (c * k + a) * LANES)
                        )
                    _add_product(solution, b * LANES, factor, rhs)
                    simd.store(matrix, (b * k + c) * LANES, factor)
            row_stride = k * LANES
            for b in range(panel_end, k):
                offset = (b * k + panel) * LANES
                factor0 = simd.load(matrix, offset)
                factor1 = simd.load(matrix, offset + LANES)
                factor2 = simd.load(matrix, offset + 2 * LANES)
                factor3 = simd.load(matrix, offset + 3 * LANES)
                for a in range(b, k):
                    offset = (panel * k + a) * LANES
                    entry = simd.multiply_add(
                        factor0, simd.load(matrix, offset), simd.load(matrix, (b * k + a) * LANES)
                    )
                    entry = simd.multiply_add(factor1, simd.load(matrix, offset + row_stride), entry)
                    entry = simd.multiply_add(factor2, simd.load(matrix, offset + 2 * row_stride), entry)
                    entry = simd.multiply_add(factor3, simd.load(matrix, offset + 3 * row_stride), entry)
                    simd.store(matrix, (b * k + a) * LANES, entry)
        unclipped_sum = zero
        for a in range(k - 1, -1, -1):
            value = simd.load(solution, a * LANES)
            for c in range(a):
                _add_product(solution, c * LANES, simd.load(matrix, (a * k + c) * LANES), value)
            unclipped_sum = unclipped_sum + value
        lower_bound, weight_sum = simd.splat(min_weight) * unclipped_sum, zero
        for a in range(k):
            weight_sum = weight_sum + simd.maximum(simd.load(solution, a * LANES), lower_bound)
        nearest_distance_sq = simd.load(distances_sq, tile_offset)
        normalizer = one / weight_sum
        for a in range(k):
            value = simd.maximum(simd.load(solution, a * LANES), lower_bound) * normalizer
            simd.store(
                weights,
                tile_offset + a * LANES,
                simd.where_less(zero, nearest_distance_sq, value, one if a == 0 else zero),
            )


@kernel
def mask_distant_neighbors(
    tags: np.ndarray, coordinates: np.ndarray, max_distances_sq: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with 1 for neighbors whose `coordinates` are within the nearest one's `max_distances_sq`, else 0."""
    k, n_components = tags.shape[1], coordinates.shape[1]
    shift = simd.splat(np.int32(SLOT_BITS))
    stride = simd.splat(np.int32(n_components))
    zero, one = simd.splat(np.float32(0)), simd.splat(np.float32(1))
    nearest_coordinates = allocate_vectors(n_components, np.float32)
    for tile_index in range(len(tags)):
        nearest = simd.load(tags, tile_index * k * LANES) >> shift
        max_distance_sq = simd.gather(max_distances_sq, nearest)
        for axis in range(n_components):
            simd.store(
                nearest_coordinates,
                axis * LANES,
                simd.gather(coordinates, nearest * stride + simd.splat(np.int32(axis))),
            )
        simd.store(out, tile_index * k * LANES, one)
        for a in range(1, k):
            offsets = (simd.load(tags, (tile_index * k + a) * LANES) >> shift) * stride
            distance_sq = zero
            for axis in range(n_components):
                coordinate = simd.gather(coordinates, offsets + simd.splat(np.int32(axis)))
                difference = coordinate - simd.load(nearest_coordinates, axis * LANES)
                distance_sq = simd.multiply_add(difference, difference, distance_sq)
            simd.store(
                out, (tile_index * k + a) * LANES, simd.where_less(max_distance_sq, distance_sq, zero, one)
            )


@kernel
def interpolate(
    tags: np.ndarray, row_indices: np.ndarray, weights: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out[row]` with the weighted sum of the row's neighbors' `values`."""
    k, n_components = weights.shape[1], values.shape[1]
    shift = simd.splat(np.int32(SLOT_BITS))
    stride = simd.splat(np.int32(n_components))
    sums = allocate_vectors(n_components, np.float32)
    for tile_index in range(len(tags)):
        for axis in range(n_components):
            value = simd.splat(np.float32(0))
            for a in range(k):
                neighbors = simd.load(tags, (tile_index * k + a) * LANES) >> shift
                offsets = neighbors * stride + simd.splat(np.int32(axis))
                value = simd.multiply_add(
                    simd.load(weights, (tile_index * k + a) * LANES), simd.gather(values, offsets), value
                )
            simd.store(sums, axis * LANES, value)
        for lane in range(LANES):
            if row_indices[tile_index, lane] >= 0:
                for axis in range(n_components):
                    out[row_indices[tile_index, lane], axis] = sums[axis * LANES + lane]
