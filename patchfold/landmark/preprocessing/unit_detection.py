"""Inference for `scale="auto"`: whether the columns share one unit, judged from their values alone.

Standardizing suits mixed units. In one unit it inflates rare words, edge pixels and the last principal components.
Variances do not distinguish the two cases, but ranges do.
"""

from typing import NamedTuple

import numpy as np

from patchfold.landmark.preprocessing.sorted_columns import SortedColumns

#: A column is in another unit if its range is this multiple of the widest typical range, or 1/16 of the narrowest.
_RANGE_RATIO = 4
_MIN_SPARSE_COLUMNS = 32
MIN_BAND_CORRELATION = 0.8  # between adjacent bands of a spectrum
_MAX_CORRELATED_COLUMNS = 128
_NORMAL_RANGE = 4.65  # of the central 98%, in standard deviations


class UnitDecision(NamedTuple):
    scale: str
    reason: str
    #: The mask of the columns that are not in the shared unit, or False if there are none.
    has_other_unit: np.ndarray | bool = False


def infer_units(
    rows: np.ndarray, std: np.ndarray, value_range: np.ndarray, is_complete: bool
) -> UnitDecision:
    """Select the scaling of varying columns from a subsample `rows`, and the `std` and `value_range` of all rows.

    If `is_complete`, `rows` is the whole input, and one cell could dominate `std`, so it is winsorized.
    """
    columns, n_columns = SortedColumns.from_rows(rows), rows.shape[1]
    if is_complete:
        minimum, maximum = columns.get_at_rank(1), columns.get_at_rank(columns.finite_counts - 2)
        is_varying = maximum > minimum
        std = np.where(
            is_varying, np.minimum(std, np.nanstd(np.clip(columns.values, minimum, maximum), axis=0)), std
        )
        value_range = np.where(is_varying, np.minimum(value_range, maximum - minimum), value_range)
    lower, median, upper = map(columns.get_quantile, (0.01, 0.5, 0.99))
    is_sparse = ~(upper > lower) | (columns.median_fraction > 0.5)
    ranges = np.where(is_sparse, value_range, np.maximum(upper - lower, 4 * std))  # a heavy tail counts too
    if is_sparse.sum() >= max(_MIN_SPARSE_COLUMNS, n_columns / 2):
        has_other_unit = _find_other_units(ranges, std, is_sparse, is_sparse)
        return UnitDecision("sparse", "the columns are sparse, and share one unit", has_other_unit)
    scores = np.nan_to_num(np.clip(rows, lower, upper) - median)
    scores -= scores.mean(axis=0)
    scores /= np.maximum(np.linalg.norm(scores, axis=0), 1e-300)
    is_centered = np.abs(median) < std
    if _are_principal_components(scores, std, is_centered):
        return UnitDecision("shared-unit", "the columns are principal components")
    is_normal = is_centered & (np.abs((upper - lower) / std / _NORMAL_RANGE - 1) < 0.15)
    is_noise = _find_white_noise(scores, std, is_normal)
    if is_noise.any() and (is_noise.all() or _are_ranges_similar(ranges[~is_noise])):
        return UnitDecision("shared-unit", "the columns share one unit")
    is_band = _find_spectral_bands(scores, ranges)
    if is_band.any() or _are_ranges_similar(ranges):
        reason = "the columns are bands of one curve" if is_band.any() else "the columns share one unit"
        has_other_unit = _find_other_units(ranges, std, np.ones(n_columns, bool), is_sparse)
        return UnitDecision("shared-unit", reason, has_other_unit & ~is_band)
    return UnitDecision("mixed-units", "the columns are in mixed units")


def _get_typical_ranges(ranges: np.ndarray) -> tuple[float, float]:
    return np.quantile(ranges, 0.1, method="lower"), np.quantile(ranges, 0.9, method="higher")


def _are_ranges_similar(ranges: np.ndarray) -> bool:
    """Compare the typical `ranges`. The tolerance grows with their number, as does their chance variation."""
    narrowest, widest = _get_typical_ranges(ranges)
    return bool(widest <= narrowest * np.clip(1.5 * np.sqrt(len(ranges)), 4, 12))


def _find_other_units(
    ranges: np.ndarray, std: np.ndarray, is_peer: np.ndarray, is_sparse: np.ndarray
) -> np.ndarray:
    """Return the mask of columns whose range is far from those where `is_peer`, and whose `std` is outside theirs."""
    narrowest, widest = _get_typical_ranges(ranges[is_peer])
    is_atypical = (ranges > _RANGE_RATIO * widest) | ((ranges < narrowest / _RANGE_RATIO**2) & ~is_sparse)
    return (std < std[~is_atypical].min()) | (std > std[~is_atypical].max())


def _are_uncorrelated(scores: np.ndarray, tolerance: float) -> bool:
    """Return True if the largest correlation eigenvalue is within `tolerance` times the Marchenko–Pastur edge."""
    scores = scores[:, :: -(-scores.shape[1] // _MAX_CORRELATED_COLUMNS)]
    edge = (1 + np.sqrt(scores.shape[1] / len(scores))) ** 2
    return bool(np.linalg.eigvalsh(scores.T @ scores)[-1] <= tolerance * edge)


def _are_principal_components(scores: np.ndarray, std: np.ndarray, is_centered: np.ndarray) -> bool:
    """Test for centered, uncorrelated columns of decreasing `std`; loosely, as the rows may be a subset."""
    is_decreasing = np.all(std[1:] <= 1.25 * std[:-1]) and np.all(std[1:] >= std[:-1] / 100)
    is_decreasing &= std[0] > 1.5 * std[-1]
    return bool(len(std) >= 8 and is_decreasing and is_centered.mean() > 0.8 and _are_uncorrelated(scores, 2))


def _find_white_noise(scores: np.ndarray, std: np.ndarray, is_normal: np.ndarray) -> np.ndarray:
    """Return the mask of the lowest-variance columns, if they are a majority and hold white noise."""
    is_noise = is_normal & (std < 1.2 * std.min())
    return is_noise & (is_noise.sum() >= max(5, len(std) / 2) and _are_uncorrelated(scores[:, is_noise], 1.1))


def _find_spectral_bands(scores: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Return the mask of columns that form a spectrum: most correlate with the next, and have a similar range."""
    is_correlated = np.einsum("ij,ij->j", scores[:, 1:], scores[:, :-1]) > MIN_BAND_CORRELATION
    log_steps = np.abs(np.diff(np.log(ranges)))
    if len(ranges) < 16 or np.mean(is_correlated & (log_steps < np.log(1.5))) < 0.5:
        return np.zeros(len(ranges), bool)
    # A noisy band or an absorption line between two linked bands is in their unit too.
    linked_indices = np.flatnonzero(is_correlated & (log_steps < np.log(_RANGE_RATIO)))
    return (np.arange(len(ranges)) >= linked_indices[0]) & (np.arange(len(ranges)) <= linked_indices[-1] + 1)
