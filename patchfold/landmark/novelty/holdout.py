"""Cross-validated estimates of the distance from a new row to its nearest landmark.

In autocorrelated rows, a random holdout underestimates that distance. Such input is held out in contiguous blocks,
each measured against the landmarks of the other blocks. Sorted input is not: there a block is a region of the
feature space, and holding it out would measure the size of that region.
"""

from typing import NamedTuple

import numpy as np

from patchfold.landmark.neighbors import NeighborIndex
from patchfold.landmark.neighbors.index import compute_squared_distances
from patchfold.landmark.neighbors.metrics import compute_squared_metric_distances
from patchfold.landmark.numerics.hashing import hash_rows

N_HOLDOUT_BLOCKS = 10
_MAX_QUERY_ROWS = 3000
_MAX_QUERY_VALUES = 1 << 20
_N_NEIGHBORS, _MAX_SEARCHED_LANDMARKS = 10, 4096
#: A held-out row beyond this multiple of the median distance is in a region that no other block covers.
_MAX_DISTANCE_RATIO = 5


class HoldoutOffsets(NamedTuple):
    """Held-out rows in input order, and the offset of each from its nearest landmark."""

    row_indices: np.ndarray  #: indices into the input rows
    offsets: np.ndarray  #: (row, feature)

    @property
    def distances(self) -> np.ndarray:
        return np.linalg.norm(self.offsets, axis=1)


def select_query_indices(n_rows: int, n_features: int = 1) -> np.ndarray:
    """Return evenly spaced row indices; fewer when `n_features` is large."""
    count = np.clip(_MAX_QUERY_VALUES // n_features, _MAX_QUERY_ROWS // 4, _MAX_QUERY_ROWS)
    return np.unique(np.linspace(0, n_rows - 1, count).astype(np.int64))


def compute_holdout_offsets(rows: np.ndarray, index: NeighborIndex) -> HoldoutOffsets:
    """Return the offsets of `rows` that were not averaged into landmarks. A row that is a landmark skips itself."""
    query_indices = select_query_indices(len(rows))
    nearest, distances_sq = index.query(rows[query_indices], min(2, len(index.points)))
    return HoldoutOffsets(
        query_indices,
        rows[query_indices] - index.points[np.where(distances_sq[:, 0] == 0, nearest[:, -1], nearest[:, 0])],
    )


def compute_leave_one_out_offsets(rows: np.ndarray, index: NeighborIndex) -> HoldoutOffsets:
    """Return the offsets of training `rows`, each as if its landmark had been computed without it."""
    if _are_rows_landmarks(index, rows):
        return compute_holdout_offsets(rows, index)
    query_indices = select_query_indices(len(rows))
    nearest, distances_sq = index.query(rows, min(2, len(index.points)))
    assignments = nearest[query_indices, 0]
    cluster_sizes = np.bincount(nearest[:, 0])
    is_sample_row = np.bincount(nearest[:, 0], distances_sq[:, 0] == 0) > 0
    corrections = np.where(is_sample_row, 1, cluster_sizes / np.maximum(cluster_sizes - 1, 1))
    correction = corrections[assignments].astype(np.float32)
    nearest_squared, second_squared = distances_sq[query_indices, 0], distances_sq[query_indices, -1]
    is_reassigned = (
        (nearest_squared == 0)
        | (cluster_sizes[assignments] == 1)
        | (nearest_squared * correction**2 > second_squared)
    )
    offsets = (
        rows[query_indices] - index.points[np.where(is_reassigned, nearest[query_indices, -1], assignments)]
    )
    return HoldoutOffsets(query_indices, offsets * np.where(is_reassigned, 1, correction)[:, None])


def compute_block_holdout_offsets(
    rows: np.ndarray, index: NeighborIndex, metric: str
) -> HoldoutOffsets | None:
    """Return the offsets of time-ordered training `rows`, or None if they are uncorrelated or sorted."""
    if len(rows) < 8 * N_HOLDOUT_BLOCKS or not _is_autocorrelated(rows):
        return None
    query_indices = select_query_indices(len(rows), rows.shape[1])
    assignments = _assign_landmarks(rows, index)
    long_holdout = _hold_out_blocks(rows, assignments, index, metric, query_indices, N_HOLDOUT_BLOCKS)
    query_indices = query_indices[query_indices * 4 * N_HOLDOUT_BLOCKS // len(rows) % 3 == 1]
    short_holdout = _hold_out_blocks(rows, assignments, index, metric, query_indices, 4 * N_HOLDOUT_BLOCKS)
    median_distance = np.median(long_holdout.distances)
    median_step = np.median(np.linalg.norm(rows[query_indices] - rows[query_indices - 1], axis=1))
    # A 4 times longer block gives 4 times the distance along a sorted column, and twice along a random walk.
    # With few rows that ratio is noisy, so a smooth trend or a few level shifts also indicate sorted input.
    if median_step > median_distance and _has_smooth_trend(rows):
        max_ratio = 1.35
    elif _is_piecewise_constant(rows):
        max_ratio = 1.1
    else:
        max_ratio = 2.8
    if median_distance > max_ratio * np.median(short_holdout.distances):
        return None
    is_covered = long_holdout.distances <= _MAX_DISTANCE_RATIO * median_distance
    return HoldoutOffsets(long_holdout.row_indices[is_covered], long_holdout.offsets[is_covered])


def estimate_theiler_window(rows: np.ndarray, row_indices: np.ndarray, is_serial: bool = False) -> int:
    """Return the lag, in input rows, up to which two rows are typically among each other's nearest neighbors.

    It is 0 for shuffled or sorted rows. With `is_serial`, a small fraction of such pairs suffices.
    """
    reference_indices = select_query_indices(len(rows), rows.shape[1])
    query_indices = reference_indices[:: -(-len(reference_indices) // 32)]
    distances_sq = compute_squared_distances(rows[query_indices], rows[reference_indices])
    lags = np.abs(row_indices[query_indices, None] - row_indices[reference_indices])
    quantile = 0.05 if is_serial else 0.3
    rank, window, lag = min(_N_NEIGHBORS, len(reference_indices) // 4), 0, 1
    while lag < row_indices[-1] - row_indices[0]:
        # A sample of many rows has few pairs at a short lag, so all of its rows are tried.
        earlier = (
            np.arange(len(rows)) if lag * len(rows) < row_indices[-1] - row_indices[0] else reference_indices
        )
        later = np.minimum(np.searchsorted(row_indices, row_indices[earlier] + lag), len(row_indices) - 1)
        pairs = np.flatnonzero((row_indices[later] - row_indices[earlier]) // lag == 1)
        if len(pairs := pairs[:: 1 + len(pairs) // 128]) >= 8:
            radius = np.median(np.partition(np.where(lags < 2 * lag, np.inf, distances_sq), rank)[:, rank])
            squared_steps = np.sum((rows[later[pairs]] - rows[earlier[pairs]]) ** 2, axis=1)
            if np.quantile(squared_steps, quantile) > radius:
                break
            window = 8 * lag
        lag *= 2
    return window


def _is_autocorrelated(rows: np.ndarray) -> bool:
    """Return True if any column has a significant lag-1 autocorrelation."""
    later = (
        select_query_indices(len(rows) - 1)[:: 1 + rows.shape[1] * _MAX_QUERY_ROWS // _MAX_QUERY_VALUES] + 1
    )
    # Clipped, since a few spikes would outweigh all other rows.
    low, high = np.quantile(rows[later[:: -(-len(later) // 128)]], [0.02, 0.98], axis=0).astype(rows.dtype)
    pairs = (np.clip(rows[indices], low, high) for indices in (later - 1, later))
    before, after = (part - part.mean(axis=0, dtype=np.float64).astype(rows.dtype) for part in pairs)
    products = before * after
    standard_error = np.sqrt(np.einsum("ij,ij->j", products, products, dtype=np.float64))
    correlated_columns = np.flatnonzero(products.sum(axis=0) > 4 * standard_error)
    if len(correlated_columns) == 1:  # perhaps the one that the rows are sorted by
        return bool(abs(np.corrcoef(later, after[:, correlated_columns[0]])[0, 1]) < 0.95)
    return len(correlated_columns) > 0


def _has_smooth_trend(rows: np.ndarray) -> bool:
    """Return True if successive block means follow a smooth curve, unlike those of a random walk."""
    means, noise_variance = _compute_block_means(rows, 2 * N_HOLDOUT_BLOCKS)
    first_differences, second_differences = (
        np.sum(np.diff(means, order, axis=0) ** 2, axis=1).mean() for order in (1, 2)
    )
    return bool(second_differences - 6 * noise_variance < 0.6 * (first_differences - 2 * noise_variance))


def _is_piecewise_constant(rows: np.ndarray) -> bool:
    """Return True if most successive block means differ by noise alone, as in rows sorted by class."""
    means, noise_variance = _compute_block_means(rows, 6 * N_HOLDOUT_BLOCKS)
    return bool(np.median(np.sum(np.diff(means, axis=0) ** 2, axis=1)) < 1.3 * 2 * noise_variance)


def _compute_block_means(rows: np.ndarray, n_blocks: int) -> tuple[np.ndarray, float]:
    """Return the means of `n_blocks` blocks, and the variance of a mean that is due to row-to-row noise."""
    earlier = select_query_indices(len(rows) - 1, rows.shape[1])
    noise_variance = (
        np.sum((rows[earlier + 1] - rows[earlier]) ** 2) / (2 * len(earlier)) * n_blocks / len(rows)
    )
    return np.array([block.mean(axis=0) for block in np.array_split(rows, n_blocks)]), float(noise_variance)


def _are_rows_landmarks(index: NeighborIndex, rows: np.ndarray) -> bool:
    """Return True if over 90% of a subsample of `rows` are points of `index`."""
    return bool(np.mean(index.query(rows[:: -(-len(rows) // 64)], 1)[1] == 0) > 0.9)


def _assign_landmarks(rows: np.ndarray, index: NeighborIndex) -> np.ndarray:
    """Return each row's landmark index. If the rows are the landmarks, match hashes, which is faster than a search."""
    if not _are_rows_landmarks(index, rows):
        return index.query(rows, 1)[0][:, 0]
    hashes = hash_rows(index.points)
    order = np.argsort(hashes)
    return order[np.minimum(np.searchsorted(hashes[order], hash_rows(rows)), len(order) - 1)]


def _hold_out_blocks(
    rows: np.ndarray,
    assignments: np.ndarray,
    index: NeighborIndex,
    metric: str,
    query_indices: np.ndarray,
    n_blocks: int,
) -> HoldoutOffsets:
    """Return the offsets of the rows at `query_indices` from the nearest landmark that belongs to another block."""
    blocks = np.arange(len(rows)) * n_blocks // len(rows)
    landmarks = index.points
    cluster_sizes = np.bincount(assignments, minlength=len(landmarks))
    # A landmark belongs to a block that contributed all of its rows, or significantly more than expected.
    ownership_threshold = np.minimum(
        cluster_sizes / n_blocks + 3 * np.sqrt(cluster_sizes / n_blocks), np.maximum(cluster_sizes, 1)
    )
    offsets = rows[query_indices]
    candidates = index.query(offsets, min(_N_NEIGHBORS, len(landmarks)))[0]
    for block in np.unique(blocks[query_indices]):
        is_other = np.bincount(assignments[blocks == block], minlength=len(landmarks)) < ownership_threshold
        block_queries = np.flatnonzero(blocks[query_indices] == block)
        nearest = candidates[block_queries, np.argmax(is_other[candidates[block_queries]], axis=1)]
        if is_other.any() and (is_unmatched := ~is_other[nearest]).any():
            # These rows have many near duplicates in time, as do those of the other blocks: a subsample suffices.
            stride = -(-np.count_nonzero(is_other) // _MAX_SEARCHED_LANDMARKS)
            other_landmarks = np.flatnonzero(is_other)[::stride]
            distances_sq = compute_squared_metric_distances(
                metric, offsets[block_queries[is_unmatched]], landmarks[other_landmarks]
            )
            nearest[is_unmatched] = other_landmarks[np.argmin(distances_sq, axis=1)]
        offsets[block_queries] -= landmarks[nearest]
    return HoldoutOffsets(query_indices, offsets)
