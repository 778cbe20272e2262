"""Range checks on the values that preprocessing removes from a row: its total, and its mostly missing columns."""

import numpy as np

from patchfold.landmark.novelty.column_profile import ColumnProfile, mask_missing_values, select_profile_rows
from patchfold.landmark.preprocessing.sample import Sample
from patchfold.landmark.preprocessing.scaling import Scaling

#: A bound lies two standard deviations beyond this tail of its values: 4.6 from the mean, if they are normal.
_TAIL_PROBABILITY = 0.005
_NORMAL_IQR = 1.349
_MIN_VALUE_COUNT = 20  # fewer values give no bounds
_MIN_RELATIVE_STD = 0.01  # replaces a standard deviation of 0, so that constant totals may vary by rounding


def extract_values(scaling: Scaling, block: np.ndarray) -> np.ndarray:
    """Return the (row, value) removed values of `block`: its mostly missing columns, then log(1 + row total)."""
    values = np.empty((len(block), 0))
    if scaling.mostly_missing_columns is not None:
        values = mask_missing_values(scaling, block)[:, scaling.mostly_missing_columns]
    return values if scaling.counts is None else np.c_[values, np.log1p(compute_row_totals(scaling, block))]


def compute_row_totals(scaling: Scaling, block: np.ndarray) -> np.ndarray:
    """Return the total of each raw row of `block`, for a `scaling` that normalizes counts."""
    assert scaling.counts is not None
    return scaling.counts.compute_totals(
        block if scaling.sentinels is None else mask_missing_values(scaling, block)
    )


def profile_row_totals(scaling: Scaling, sample: Sample) -> ColumnProfile | None:
    """Return the one-feature profile of the row totals of `sample`, or None if `scaling` does not remove them."""
    if scaling.counts is None:
        return None
    sample_indices = select_profile_rows(*sample.rows.shape)
    totals = compute_row_totals(scaling, sample.rows[sample_indices])
    return ColumnProfile.from_rows(totals[:, None], sample.row_numbers[sample_indices])


def fit_bounds(scaling: Scaling, raw_rows: np.ndarray) -> np.ndarray | None:
    """Return the (3, value) lower bounds, medians and upper bounds of the removed values, or None without any."""
    values = extract_values(scaling, raw_rows)
    if not values.shape[1]:
        return None
    bounds = _compute_bounds(values)
    # False alarms add up over many long-tailed columns, so one half of the rows calibrates the other's bounds.
    held_out_scores = score_values(values[1::2], _compute_bounds(values[::2])).max(axis=1)
    inflation = max(float(np.quantile(held_out_scores, 1 - _TAIL_PROBABILITY, method="lower")), 1)
    return bounds[1] + inflation * (bounds - bounds[1])


def widen_bounds(bounds: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `bounds` extended to the range of the (row, value) `values`."""
    lower, _, upper = _compute_bounds(values)
    return np.array([np.fmin(bounds[0], lower), bounds[1], np.fmax(bounds[2], upper)])


def score_values(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the distances of `values` from the median, scaled to 1 at `bounds`. A missing value scores 0."""
    lower, median, upper = bounds
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        scores = (values - median) / np.where(values > median, upper - median, lower - median)
    return np.minimum(np.nan_to_num(scores), 1e15)


def _compute_bounds(values: np.ndarray) -> np.ndarray:
    """Return the (3, value) bounds and medians of `values`; NaN where a column has too few."""
    bounds = np.full((3, values.shape[1]), np.nan)
    for index in np.flatnonzero(np.sum(~np.isnan(values), axis=0) >= _MIN_VALUE_COUNT):
        lower, first_quartile, median, third_quartile, upper = np.nanquantile(
            values[:, index], [_TAIL_PROBABILITY, 0.25, 0.5, 0.75, 1 - _TAIL_PROBABILITY]
        )
        std = (third_quartile - first_quartile) / _NORMAL_IQR or _MIN_RELATIVE_STD * (abs(median) or 1)
        bounds[:, index] = lower - 2 * std, median, upper + 2 * std
    return bounds
