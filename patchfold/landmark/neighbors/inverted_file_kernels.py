"""Kernels of the inverted file: selecting the cells that each row probes, and scanning their lists."""

import numpy as np

from patchfold.landmark.neighbors.distance_kernels import (
    INFINITE_KEY,
    UNROLL_FACTOR,
    allocate_vectors,
    compute_tile_distances,
    load_consecutive_rows,
    load_tile,
    store_top_keys,
    update_top_keys,
)
from patchfold.landmark.numerics import simd as simd
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.simd import LANES


@kernel
def select_probes(
    rows: np.ndarray,
    centroids: np.ndarray,
    centroid_tags: np.ndarray,
    margins: np.ndarray,
    probe_masks: np.ndarray,
) -> None:
    """Set a row's bit in `probe_masks[cell, tile]` if that centroid is within the margin of the row's nearest."""
    tile = allocate_vectors(rows.shape[1], np.float32)
    row_offsets = np.empty(LANES, np.int64)
    distances_sq = allocate_vectors(len(centroids) + UNROLL_FACTOR, np.float32)
    for tile_index in range(probe_masks.shape[1]):
        load_consecutive_rows(rows, tile_index * LANES, row_offsets, tile)
        compute_tile_distances(tile, centroids, centroid_tags, np.int64(0), len(centroids), distances_sq)
        min_distance_sq = simd.load(distances_sq, 0)
        margin = simd.broadcast(margins, 0)
        for cell in range(1, len(centroids)):
            distance_sq = simd.load(distances_sq, cell * LANES)
            margin = simd.where_less(distance_sq, min_distance_sq, simd.broadcast(margins, cell), margin)
            min_distance_sq = simd.minimum(distance_sq, min_distance_sq)
        bound = simd.sqrt(min_distance_sq) + margin
        bound = bound * bound * simd.splat(np.float32(1.000001))  # tolerate rounding
        valid_lanes = (1 << min(LANES, len(rows) - tile_index * LANES)) - 1
        for cell in range(len(centroids)):
            probe_masks[cell, tile_index] = (
                ~simd.compute_less_mask(bound, simd.load(distances_sq, cell * LANES)) & valid_lanes
            )


@kernel
def scan_lists(
    rows: np.ndarray,
    probe_masks: np.ndarray,
    points: np.ndarray,
    list_tags: np.ndarray,
    list_offsets: np.ndarray,
    out_tags: np.ndarray,
    out_distances_sq: np.ndarray,
) -> None:
    """Find the k nearest `points` in the cells that each row probes.

    Cell c's points are `list_tags[list_offsets[c]:list_offsets[c + 1]]`. The outputs are (n_tiles, k, LANES).
    """
    k, n_features, max_list_length = out_tags.shape[1], rows.shape[1], 0
    for cell in range(len(probe_masks)):
        max_list_length = max(max_list_length, list_offsets[cell + 1] - list_offsets[cell])
    tile = allocate_vectors(n_features, np.float32)
    row_offsets = np.empty(LANES, np.int64)
    distances_sq = allocate_vectors(max_list_length + UNROLL_FACTOR, np.float32)
    top_keys = allocate_vectors(k, np.int64)
    row_keys = np.empty((len(rows), k), np.int64)
    probing_rows = np.empty(len(rows), np.int64)
    for i in range(len(row_keys)):
        for rank in range(k):
            row_keys[i, rank] = INFINITE_KEY
    for cell in range(len(probe_masks)):
        n_probing = 0
        for tile_index in range(probe_masks.shape[1]):
            bits = np.int64(probe_masks[cell, tile_index])
            while bits:
                probing_rows[n_probing] = tile_index * LANES + simd.count_trailing_zeros(bits)
                bits = bits & (bits - 1)
                n_probing += 1
        for batch_start in range(0, n_probing, LANES):
            for lane in range(LANES):
                row = np.uint64(probing_rows[min(batch_start + lane, n_probing - 1)])
                row_offsets[lane] = row * n_features
                for rank in range(k):
                    top_keys[rank * LANES + lane] = row_keys[row, rank]
            load_tile(rows, row_offsets, tile)
            for next_position in range(batch_start + LANES, min(batch_start + 2 * LANES, n_probing)):
                simd.prefetch(row_keys, probing_rows[next_position] * k)
                for column in range(0, n_features, 16):
                    simd.prefetch(rows, probing_rows[next_position] * n_features + column)
            compute_tile_distances(
                tile, points, list_tags, list_offsets[cell], list_offsets[cell + 1], distances_sq
            )
            update_top_keys(distances_sq, list_tags, list_offsets[cell], list_offsets[cell + 1], top_keys, k)
            for lane in range(min(LANES, n_probing - batch_start)):
                row = np.uint64(probing_rows[batch_start + lane])
                for rank in range(k):
                    row_keys[row, rank] = top_keys[rank * LANES + lane]
    for tile_index in range(len(out_tags)):
        for lane in range(LANES):
            for rank in range(k):
                top_keys[rank * LANES + lane] = row_keys[min(tile_index * LANES + lane, len(rows) - 1), rank]
        store_top_keys(top_keys, tile_index, out_tags, out_distances_sq)
