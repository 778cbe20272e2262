"""Nearest-neighbor kernels. A tile is LANES rows, transposed so that each feature is one SIMD vector.

A tag packs a point's index with its slot in a candidate list, and a key packs a squared distance with a tag.
Distances are sums of squared differences. The cheaper |x|² + |y|² − 2x·y suffers cancellation in float32, and would
lose exact matches and tight clusters.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from patchfold.landmark.numerics import simd as simd
from patchfold.landmark.numerics.jit import helper, kernel
from patchfold.landmark.numerics.simd import LANES, REGISTER_WIDTH

#: The low bits of a tag, which hold the slot. Ties go to the lower tag.
SLOT_BITS = 10
#: Points compared with a tile per iteration: their accumulators fill twelve registers.
UNROLL_FACTOR = 6
INFINITE_KEY = 0x7F800000 << 32  # the key of an infinite distance
_LANE_INDICES = np.arange(LANES, dtype=np.int32)
_TAIL_MASKS = np.repeat(np.array([0, 1], np.float32), LANES)  # from offset n, a mask of the last n lanes


@partial(helper, allocates=True)
def allocate_vectors(n_vectors: int, dtype: type) -> np.ndarray:
    """Allocate a flat buffer of at least `n_vectors` vectors, on a cache-line boundary."""
    buffer: np.ndarray = np.empty(n_vectors * LANES + 16, dtype)
    return buffer[np.int64(-np.int64(buffer.ctypes.data) & 63) // buffer.itemsize :]


@helper
def load_tile(rows: np.ndarray, row_offsets: np.ndarray, tile: np.ndarray) -> None:
    """Transpose the rows that begin at the flat `row_offsets` into `tile`."""
    n_features = rows.shape[1]
    if n_features >= REGISTER_WIDTH:  # narrower rows use 32-bit offsets, which the batch size keeps in range
        for first_lane in range(0, LANES, REGISTER_WIDTH):
            for column in range(0, n_features, REGISTER_WIDTH):
                simd.transpose(rows, row_offsets, first_lane, min(column, n_features - REGISTER_WIDTH), tile)
    else:
        offsets = simd.unpack_tags(simd.load(row_offsets, 0))
        for column in range(n_features):
            simd.store(tile, column * LANES, simd.gather(rows, offsets + simd.splat(np.int32(column))))


@helper
def load_consecutive_rows(rows: np.ndarray, start: int, row_offsets: np.ndarray, tile: np.ndarray) -> None:
    """Transpose LANES rows from `start` into `tile`, repeating the last row as padding. `row_offsets` is scratch."""
    for lane in range(LANES):
        row_offsets[lane] = min(start + lane, len(rows) - 1) * rows.shape[1]
    load_tile(rows, row_offsets, tile)


@helper
def _add_squared_difference(values: Any, other: Any, sums: Any) -> Any:
    return simd.multiply_add(values - other, values - other, sums)


def _make_tile_reduction(accumulate: Callable[..., Any]) -> Callable[..., None]:
    """Return a helper that folds `accumulate(row_values, point_value, sums)` over the features."""

    def sum_over_features(
        tile: np.ndarray, points: np.ndarray, tags: np.ndarray, start: int, stop: int, out: np.ndarray
    ) -> None:
        """Compare `tile` with the points `tags[start:stop]`. `tags` and `out` need UNROLL_FACTOR entries of padding."""
        n_features = points.shape[1]
        for position in range(start, stop, UNROLL_FACTOR):
            offset0 = (tags[position] >> SLOT_BITS) * n_features
            offset1 = (tags[position + 1] >> SLOT_BITS) * n_features
            offset2 = (tags[position + 2] >> SLOT_BITS) * n_features
            offset3 = (tags[position + 3] >> SLOT_BITS) * n_features
            offset4 = (tags[position + 4] >> SLOT_BITS) * n_features
            offset5 = (tags[position + 5] >> SLOT_BITS) * n_features
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = simd.splat(np.float32(0))
            for column in range(n_features):
                values = simd.load(tile, column * LANES)
                sum0 = accumulate(values, simd.broadcast(points, offset0 + column), sum0)
                sum1 = accumulate(values, simd.broadcast(points, offset1 + column), sum1)
                sum2 = accumulate(values, simd.broadcast(points, offset2 + column), sum2)
                sum3 = accumulate(values, simd.broadcast(points, offset3 + column), sum3)
                sum4 = accumulate(values, simd.broadcast(points, offset4 + column), sum4)
                sum5 = accumulate(values, simd.broadcast(points, offset5 + column), sum5)
            out_offset = (position - start) * LANES
            simd.store(out, out_offset, sum0)
            simd.store(out, out_offset + LANES, sum1)
            simd.store(out, out_offset + 2 * LANES, sum2)
            simd.store(out, out_offset + 3 * LANES, sum3)
            simd.store(out, out_offset + 4 * LANES, sum4)
            simd.store(out, out_offset + 5 * LANES, sum5)

    # Cached code is linked by name, so the two versions must not share one.
    sum_over_features.__qualname__ += f".{accumulate.__name__}"
    return helper(sum_over_features)


compute_tile_distances = _make_tile_reduction(_add_squared_difference)
_compute_tile_products = _make_tile_reduction(simd.multiply_add)


@helper
def _finish_sum(
    sums: Any, rows: np.ndarray, row_offset: int, points: np.ndarray, point_offset: int
) -> np.float32:
    """Return the squared distance, given `sums` over the full vectors. The tail is an overlapping, masked load."""
    n_features = rows.shape[1]
    if n_features % LANES:
        tail = n_features - LANES
        difference = simd.load(rows, row_offset + tail) - simd.load(points, point_offset + tail)
        sums = simd.multiply_add(difference, difference * simd.load(_TAIL_MASKS, n_features % LANES), sums)
    return simd.reduce_sum(sums)


@helper
def compute_pair_distance(rows: np.ndarray, row: int, points: np.ndarray, point: int) -> np.float32:
    """Return the squared distance between `rows[row]` and `points[point]`, vectorized over the features."""
    n_features, distance_sq = rows.shape[1], np.float32(0)
    if n_features >= LANES:
        sums = simd.splat(distance_sq)
        for column in range(0, n_features - LANES + 1, LANES):
            sums = _add_squared_difference(
                simd.load(rows, row * n_features + column),
                simd.load(points, point * n_features + column),
                sums,
            )
        return _finish_sum(sums, rows, row * n_features, points, point * n_features)
    for column in range(n_features):
        difference = rows[row, column] - points[point, column]
        distance_sq += difference * difference
    return distance_sq


@helper
def _reset_top_keys(top_keys: np.ndarray, k: int) -> None:
    for rank in range(k):
        simd.store(top_keys, rank * LANES, simd.splat(np.int64(INFINITE_KEY)))


@helper
def _insert_keys(top_keys: np.ndarray, k: int, key: Any, next_key: Any) -> None:
    """Merge two keys into each lane's `k` sorted `top_keys`, without a branch."""
    for rank in range(k):
        current = simd.load(top_keys, rank * LANES)
        current, key = simd.minimum(current, key), simd.maximum(current, key)
        current, next_key = simd.minimum(current, next_key), simd.maximum(current, next_key)
        simd.store(top_keys, rank * LANES, current)


@helper
def update_top_keys(
    distances_sq: np.ndarray, tags: np.ndarray, start: int, stop: int, top_keys: np.ndarray, k: int
) -> None:
    """Merge the points `tags[start:stop]` at `distances_sq` into `top_keys`, skipping pairs that improve no lane."""
    simd.store(distances_sq, (stop - start) * LANES, simd.splat(np.float32(np.inf)))
    for position in range(start, stop, 2):
        distance_sq = simd.load(distances_sq, (position - start) * LANES)
        next_distance_sq = simd.load(distances_sq, (position - start + 1) * LANES)
        if not simd.all_less(
            simd.unpack_squared_distances(simd.load(top_keys, (k - 1) * LANES)),
            simd.minimum(distance_sq, next_distance_sq),
        ):
            _insert_keys(
                top_keys,
                k,
                simd.pack_keys(distance_sq, simd.broadcast(tags, position)),
                simd.pack_keys(next_distance_sq, simd.broadcast(tags, position + 1)),
            )


@helper
def _select_top_keys_32bit(
    distance_bits: np.ndarray, n_candidates: int, top_keys: np.ndarray, k: int
) -> None:
    """Select the top `k` on 32-bit keys: a squared distance's bits, with the lowest replaced by its slot.

    Values within 1 part in 8,000 count as tied, which is negligible beside a candidate list's own error.
    """
    mask = simd.splat(np.int32(-1 << SLOT_BITS))
    infinite_key = simd.splat(np.int32(INFINITE_KEY >> 32))
    simd.store(distance_bits, n_candidates * LANES, infinite_key)
    for rank in range(k):
        simd.store(top_keys, rank * LANES, infinite_key)
    for slot in range(0, n_candidates, 2):
        key = (simd.load(distance_bits, slot * LANES) & mask) + simd.splat(np.int32(slot))
        next_key = (simd.load(distance_bits, (slot + 1) * LANES) & mask) + simd.splat(np.int32(slot + 1))
        if not simd.all_less(simd.load(top_keys, (k - 1) * LANES), simd.minimum(key, next_key)):
            _insert_keys(top_keys, min(k, slot + 2), key, next_key)


@helper
def store_top_keys(top_keys: np.ndarray, tile_index: int, tags: np.ndarray, distances_sq: np.ndarray) -> None:
    """Unpack `top_keys` into `tags[tile_index]` and `distances_sq[tile_index]`."""
    k = tags.shape[1]
    for rank in range(k):
        keys = simd.load(top_keys, rank * LANES)
        simd.store(tags, (tile_index * k + rank) * LANES, simd.unpack_tags(keys))
        simd.store(distances_sq, (tile_index * k + rank) * LANES, simd.unpack_squared_distances(keys))


@kernel
def project_rows(rows: np.ndarray, axes: np.ndarray, out: np.ndarray) -> None:
    """Fill `out[row, axis]` with inner products. Here the lanes hold the axes."""
    n_features, n_tiles = rows.shape[1], -(-len(axes) // LANES)
    axis_tiles = allocate_vectors(n_tiles * n_features, np.float32)
    row_offsets = np.empty(LANES, np.int64)
    for tile_index in range(n_tiles):
        load_consecutive_rows(
            axes, tile_index * LANES, row_offsets, axis_tiles[tile_index * n_features * LANES :]
        )
    tags = np.empty(UNROLL_FACTOR, np.int32)
    products = allocate_vectors(np.int64(UNROLL_FACTOR), np.float32)
    for start in range(0, len(rows), UNROLL_FACTOR):
        n_block_rows = min(UNROLL_FACTOR, len(rows) - start)
        for i in range(UNROLL_FACTOR):
            tags[i] = min(i, n_block_rows - 1) << SLOT_BITS
        for tile_index in range(n_tiles):
            _compute_tile_products(
                axis_tiles[tile_index * n_features * LANES :],
                rows[start:],
                tags,
                np.int64(0),
                n_block_rows,
                products,
            )
            for i in range(n_block_rows):
                for lane in range(min(LANES, len(axes) - tile_index * LANES)):
                    out[start + i, tile_index * LANES + lane] = products[i * LANES + lane]


@kernel
def rerank_candidates(
    rows: np.ndarray,
    row_indices: np.ndarray,
    points: np.ndarray,
    candidates: np.ndarray,
    out_tags: np.ndarray,
    out_distances_sq: np.ndarray,
) -> None:
    """Select the k nearest of each lane's `candidates` (n_tiles, n_candidates, LANES). Needs n_features >= LANES."""
    n_candidates, k, n_features = candidates.shape[1], out_tags.shape[1], rows.shape[1]
    last_rank = n_candidates - 1
    distances_sq = allocate_vectors(n_candidates + 3, np.float32)
    top_keys = allocate_vectors(k, np.int64)
    for tile_index in range(len(row_indices)):
        for lane in range(LANES):
            # The hardware prefetcher cannot predict the order of the rows.
            prefetch_position = min(tile_index * LANES + lane + 2, row_indices.size - 1)
            row = np.int64(row_indices[tile_index, lane])
            prefetch_row = row_indices[prefetch_position // LANES, prefetch_position % LANES]
            for column in range(0, min(n_features, 1024) * (prefetch_row >= 0), 16):
                simd.prefetch(rows, prefetch_row * n_features + column)
            if row < 0:
                for rank in range(n_candidates):
                    distances_sq[rank * LANES + lane] = 1
                continue
            for rank in range(0, n_candidates, 4):  # four independent sums share each load of the row
                offset0 = (candidates[tile_index, rank, lane] >> SLOT_BITS) * n_features
                offset1 = (candidates[tile_index, min(rank + 1, last_rank), lane] >> SLOT_BITS) * n_features
                offset2 = (candidates[tile_index, min(rank + 2, last_rank), lane] >> SLOT_BITS) * n_features
                offset3 = (candidates[tile_index, min(rank + 3, last_rank), lane] >> SLOT_BITS) * n_features
                sum0 = sum1 = sum2 = sum3 = simd.splat(np.float32(0))
                for column in range(0, n_features - LANES + 1, LANES):
                    values = simd.load(rows, row * n_features + column)
                    sum0 = _add_squared_difference(values, simd.load(points, offset0 + column), sum0)
                    sum1 = _add_squared_difference(values, simd.load(points, offset1 + column), sum1)
                    sum2 = _add_squared_difference(values, simd.load(points, offset2 + column), sum2)
                    sum3 = _add_squared_difference(values, simd.load(points, offset3 + column), sum3)
                out_offset = rank * LANES + lane
                distances_sq[out_offset] = _finish_sum(sum0, rows, row * n_features, points, offset0)
                distances_sq[out_offset + LANES] = _finish_sum(sum1, rows, row * n_features, points, offset1)
                distances_sq[out_offset + 2 * LANES] = _finish_sum(
                    sum2, rows, row * n_features, points, offset2
                )
                distances_sq[out_offset + 3 * LANES] = _finish_sum(
                    sum3, rows, row * n_features, points, offset3
                )
        _reset_top_keys(top_keys, k)
        for rank in range(0, n_candidates, 2):
            key = simd.pack_keys(
                simd.load(distances_sq, rank * LANES),
                simd.load(candidates, (tile_index * n_candidates + rank) * LANES),
            )
            next_key = simd.splat(np.int64(INFINITE_KEY))
            if rank + 1 < n_candidates:
                next_tags = simd.load(candidates, (tile_index * n_candidates + rank + 1) * LANES)
                next_key = simd.pack_keys(simd.load(distances_sq, (rank + 1) * LANES), next_tags)
            _insert_keys(top_keys, min(k, rank + 2), key, next_key)  # the later ranks are still empty
        store_top_keys(top_keys, tile_index, out_tags, out_distances_sq)


@kernel
def compute_all_distances(rows: np.ndarray, points: np.ndarray, tags: np.ndarray, out: np.ndarray) -> None:
    """Fill `out[point, row]` with squared distances."""
    tile = allocate_vectors(rows.shape[1], np.float32)
    row_offsets = np.empty(LANES, np.int64)
    distances_sq = allocate_vectors(len(points) + UNROLL_FACTOR, np.float32)
    for start in range(0, len(rows), LANES):
        load_consecutive_rows(rows, start, row_offsets, tile)
        compute_tile_distances(tile, points, tags, np.int64(0), len(points), distances_sq)
        for point in range(len(points)):
            for lane in range(min(LANES, len(rows) - start)):
                out[point, start + lane] = distances_sq[point * LANES + lane]


@kernel
def search_all_points(rows: np.ndarray, points: np.ndarray, tags: np.ndarray, keys: np.ndarray) -> None:
    """Fill `keys[tile, rank, lane]` with the keys of each row's nearest `points`, by brute force."""
    tile = allocate_vectors(rows.shape[1], np.float32)
    row_offsets = np.empty(LANES, np.int64)
    distances_sq = allocate_vectors(len(points) + UNROLL_FACTOR, np.float32)
    k = keys.shape[1]
    top_keys = allocate_vectors(k, np.int64)
    for tile_index in range(len(keys)):
        load_consecutive_rows(rows, tile_index * LANES, row_offsets, tile)
        compute_tile_distances(tile, points, tags, np.int64(0), len(points), distances_sq)
        _reset_top_keys(top_keys, k)
        update_top_keys(distances_sq, tags, np.int64(0), len(points), top_keys, k)
        for rank in range(k):
            simd.store(keys, (tile_index * k + rank) * LANES, simd.load(top_keys, rank * LANES))


@kernel
def assign_cells(
    rows: np.ndarray,
    centroids: np.ndarray,
    tags: np.ndarray,
    cells: np.ndarray,
    centroid_distances_sq: np.ndarray,
) -> None:
    """Fill `cells` and `centroid_distances_sq`, both padded to whole tiles, with each row's nearest centroid."""
    tile = allocate_vectors(rows.shape[1], np.float32)
    row_offsets = np.empty(LANES, np.int64)
    distances_sq = allocate_vectors(len(centroids) + UNROLL_FACTOR, np.float32)
    for start in range(0, len(rows), LANES):
        load_consecutive_rows(rows, start, row_offsets, tile)
        compute_tile_distances(tile, centroids, tags, np.int64(0), len(centroids), distances_sq)
        min_distance_sq = simd.load(distances_sq, 0)
        cell = simd.splat(np.int32(0))
        for centroid in range(1, len(centroids)):
            distance_sq = simd.load(distances_sq, centroid * LANES)
            cell = simd.where_less(distance_sq, min_distance_sq, simd.splat(np.int32(centroid)), cell)
            min_distance_sq = simd.minimum(distance_sq, min_distance_sq)
        simd.store(cells, start, cell)
        simd.store(centroid_distances_sq, start, min_distance_sq)


@kernel
def sort_rows_into_tiles(
    cells: np.ndarray,
    centroid_distances_sq: np.ndarray,
    thresholds: np.ndarray,
    bucket_offsets: np.ndarray,
    row_indices: np.ndarray,
    tile_cells: np.ndarray,
) -> int:
    """Counting-sort the rows into tiles by cell, and return the number of tiles.

    Rows within their cell's threshold get tiles of that cell alone. The others share tiles, which are marked with
    ~cell. On entry `bucket_offsets` holds 2 * n_cells zeros, and `row_indices` is filled with -1.
    """
    n_cells = len(thresholds)
    for row in range(len(cells)):
        bucket_offsets[cells[row] + n_cells * (centroid_distances_sq[row] > thresholds[cells[row]])] += 1
    end = 0
    for bucket in range(2 * n_cells):
        start, end = end, end + bucket_offsets[bucket]
        bucket_offsets[bucket] = start
        for tile in range(-(-start // LANES), -(-end // LANES)):
            tile_cells[tile] = bucket if bucket < n_cells else ~(bucket - n_cells)
        if bucket < n_cells:
            end += -end % LANES
    for row in range(len(cells)):
        bucket = cells[row] + n_cells * (centroid_distances_sq[row] > thresholds[cells[row]])
        row_indices[bucket_offsets[bucket]] = row
        bucket_offsets[bucket] += 1
    return -(-end // LANES)


@kernel
def search_cells(
    rows: np.ndarray,
    row_indices: np.ndarray,
    tile_cells: np.ndarray,
    points: np.ndarray,
    list_tags: np.ndarray,
    list_offsets: np.ndarray,
    centroids: np.ndarray,
    centroid_tags: np.ndarray,
    radii: np.ndarray,
    cell_order: np.ndarray,
    out_tags: np.ndarray,
    out_distances_sq: np.ndarray,
) -> None:
    """Find the k nearest points for every lane of every tile.

    `list_offsets` splits `list_tags`: list c is cell c's candidate list, and list n_cells + c holds its own points.
    A single-cell tile scans the candidate list. A shared tile is searched exactly: it visits, in `cell_order`, every
    cell that the triangle inequality cannot prune.
    """
    k, n_cells = out_tags.shape[1], len(centroids)
    max_list_length = 0
    for i in range(2 * n_cells):
        max_list_length = max(max_list_length, list_offsets[i + 1] - list_offsets[i])
    tile = allocate_vectors(rows.shape[1], np.float32)
    row_offsets = np.empty(LANES, np.int64)
    distances_sq = allocate_vectors(max_list_length + UNROLL_FACTOR, np.float32)
    centroid_distances_sq = allocate_vectors(n_cells + UNROLL_FACTOR, np.float32)
    top_keys = allocate_vectors(k, np.int64)
    top_keys_32bit = allocate_vectors(k, np.int32)
    distance_bits = distances_sq.view(np.int32)
    half = simd.splat(np.float32(0.5))
    rounding_factor = simd.splat(np.float32(0.9999))
    for tile_index in range(len(tile_cells)):
        for lane in range(LANES):
            row_offsets[lane] = (
                row_indices[tile_index, lane if row_indices[tile_index, lane] >= 0 else 0] * rows.shape[1]
            )
        load_tile(rows, row_offsets, tile)
        cell = tile_cells[tile_index]
        if cell >= 0:
            compute_tile_distances(
                tile, points, list_tags, list_offsets[cell], list_offsets[cell + 1], distances_sq
            )
        if cell >= 0 and n_cells > 1:
            _select_top_keys_32bit(
                distance_bits, list_offsets[cell + 1] - list_offsets[cell], top_keys_32bit, k
            )
            for rank in range(k):
                slots = simd.load(top_keys_32bit, rank * LANES) & simd.splat(np.int32((1 << SLOT_BITS) - 1))
                distance_offsets = slots * simd.splat(np.int32(LANES)) + simd.load(_LANE_INDICES, 0)
                tags = simd.gather(list_tags, slots + simd.splat(np.int32(list_offsets[cell])))
                simd.store(out_tags, (tile_index * k + rank) * LANES, tags)
                simd.store(
                    out_distances_sq,
                    (tile_index * k + rank) * LANES,
                    simd.gather(distances_sq, distance_offsets),
                )
            continue
        _reset_top_keys(top_keys, k)
        if cell >= 0:
            update_top_keys(distances_sq, list_tags, list_offsets[cell], list_offsets[cell + 1], top_keys, k)
        else:
            compute_tile_distances(
                tile, centroids, centroid_tags, np.int64(0), n_cells, centroid_distances_sq
            )
            min_centroid_distance = simd.load(centroid_distances_sq, 0)
            for other_cell in range(1, n_cells):
                min_centroid_distance = simd.minimum(
                    min_centroid_distance, simd.load(centroid_distances_sq, other_cell * LANES)
                )
            min_centroid_distance = simd.sqrt(min_centroid_distance)
            for visit in range(n_cells):
                other_cell = cell_order[~cell, visit]
                centroid_distance = (
                    simd.sqrt(simd.load(centroid_distances_sq, other_cell * LANES)) * rounding_factor
                )
                lower_bound = simd.maximum(
                    centroid_distance - simd.splat(radii[other_cell]),
                    (centroid_distance - min_centroid_distance) * half,
                )
                if not simd.all_less(
                    simd.sqrt(simd.unpack_squared_distances(simd.load(top_keys, (k - 1) * LANES))),
                    lower_bound,
                ):
                    start, stop = list_offsets[n_cells + other_cell], list_offsets[n_cells + other_cell + 1]
                    compute_tile_distances(tile, points, list_tags, start, stop, distances_sq)
                    update_top_keys(distances_sq, list_tags, start, stop, top_keys, k)
        store_top_keys(top_keys, tile_index, out_tags, out_distances_sq)
