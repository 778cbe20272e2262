"""Robust moments of the columns whose standard deviation a few outliers would set, which would flatten them."""

import numpy as np

from patchfold.landmark.preprocessing.sample import select_rows_by_content
from patchfold.landmark.preprocessing.sorted_columns import SortedColumns

_CLIP_RATIO = 10  # times the range of the central 98%: about 47 standard deviations of a normal column
_NORMAL_TAIL_RATIO = 3.45  # that range over the interquartile range, in a normal column
_MIN_ROWS, _SCREENING_ROWS = 20, 256


def compute_robust_moments(rows: np.ndarray, std: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Find the columns of `rows` whose `std`, over all rows, is over twice that of their inliers.

    Return their indices, and the (3, n_indices) inlier means, inlier standard deviations and clip distances.
    The threshold rises for a heavy-tailed column. A column that is mostly one value never has outliers.
    """
    if len(rows) < _MIN_ROWS:
        return None
    screened_columns = SortedColumns.from_rows(select_rows_by_content(rows, _SCREENING_ROWS))
    lower, median, upper = map(screened_columns.get_quantile, (0.25, 0.5, 0.75))
    candidates = np.flatnonzero((lower < median) & (median < upper) & (std > upper - lower))
    if not len(candidates):
        return None
    columns = SortedColumns.from_rows(
        select_rows_by_content(rows[:, candidates], 8192, 4 << 20).astype(np.float64)
    )
    values, finite_counts = columns
    # Trim 1% of each end, or all repeats of its extreme: a sensor may be stuck at one value.
    lower_trim, upper_trim = (
        np.clip(columns.count_equal(columns.get_quantile(end)), -(-finite_counts // 100), finite_counts // 4)
        for end in (0, 1)
    )
    central_range = columns.get_at_rank(finite_counts - 1 - upper_trim) - columns.get_at_rank(lower_trim)
    clip_distance = _CLIP_RATIO * central_range
    tail_ratio = np.maximum(central_range / (_NORMAL_TAIL_RATIO * (upper - lower)[candidates]), 1)
    is_inlier = np.abs(values - median[candidates]) <= clip_distance
    inlier_mean, inlier_std = values.mean(axis=0, where=is_inlier), values.std(axis=0, where=is_inlier)
    has_outliers = (inlier_std > 0) & (std[candidates] > 2 * tail_ratio * inlier_std)
    return candidates[has_outliers], np.array([inlier_mean, inlier_std, clip_distance])[:, has_outliers]
