"""Coarsening of the order statistics of a model. Each is the value of one row, which is not recorded."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from patchfold.landmark.novelty.column_profile import ColumnProfile
from patchfold.landmark.novelty.novelty_scale import NoveltyScale

#: A quantile is rounded to at most this fraction of its distance from the nearest other one.
_RESOLUTION = 1 / 16
#: With at least `_MIN_SHARED_ROWS` rows, a value at this many quantile levels belongs to several rows.
_MIN_SHARED_LEVELS, _MIN_SHARED_ROWS = 3, 100


def round_to_step(values: np.ndarray, max_steps: np.ndarray) -> np.ndarray:
    """Round `values` to multiples of the largest powers of two up to `max_steps`, if those are finite and positive."""
    is_rounded = np.isfinite(max_steps) & (max_steps > 0)
    steps = np.ldexp(0.5, np.frexp(np.where(is_rounded, max_steps, 1))[1])
    return np.where(is_rounded, np.rint(values / steps) * steps, values)


def coarsen_order_statistics(
    scale: NoveltyScale, remaining_blocks: Iterable[np.ndarray], row_count: int
) -> NoveltyScale:
    """Return `scale` with its medians rounded, and with `_coarsen_profile` applied to its profiles."""
    if (bounds := scale.removed_value_bounds) is not None:
        medians = round_to_step(bounds[1], _RESOLUTION * np.diff(bounds, axis=0).min(axis=0))
        bounds = np.array([bounds[0], medians, bounds[2]], bounds.dtype)
    return replace(
        scale,
        columns=_coarsen_profile(scale.columns, remaining_blocks, row_count),
        row_totals=scale.row_totals and _coarsen_profile(scale.row_totals, (), row_count),
        removed_value_bounds=bounds,
    )


def _coarsen_profile(
    profile: ColumnProfile, remaining_blocks: Iterable[np.ndarray], row_count: int
) -> ColumnProfile:
    """Return `profile`, fitted to `row_count` rows, without the values that may belong to one erased row.

    Quantiles are rounded. An extreme becomes the outermost quantile, unless one of the raw rows in
    `remaining_blocks` has its value.
    """
    distances = np.abs(profile.quantiles[:, None] - profile.quantiles)
    is_shared = (np.sum(distances == 0, axis=1) >= _MIN_SHARED_LEVELS) & (row_count >= _MIN_SHARED_ROWS)
    gaps = distances.min(axis=1, where=distances > 0, initial=np.inf)
    quantiles = round_to_step(profile.quantiles, np.where(is_shared, 0, _RESOLUTION * gaps))
    # Rows are stored scaled and as float32, so their inverse is exact only to that precision.
    tolerances = 2 * np.finfo(np.float32).eps * np.abs(profile.extremes - profile.get_quantile(0.5))
    is_attained = np.zeros(profile.extremes.shape, bool)
    for block in remaining_blocks:
        is_attained |= (np.abs(block[:, None] - profile.extremes) <= tolerances).any(axis=0)
    return replace(
        profile, quantiles=quantiles, extremes=np.where(is_attained, profile.extremes, quantiles[[0, -1]])
    )
