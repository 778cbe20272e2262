"""The moments of each column, and whether it is mostly missing, constant or has outliers."""

from typing import NamedTuple, Self

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.outliers import compute_robust_moments
from patchfold.landmark.preprocessing.sample import Sample, ScanOptions, subsample_rows
from patchfold.landmark.preprocessing.sorted_columns import SortedColumns

#: A column is mostly missing if it has under this fraction of the values of the most complete column.
_MIN_PRESENT_FRACTION = 0.1
_MAX_ROUNDING_LEVELS = 16


class ColumnStatistics(NamedTuple):
    """Arrays of shape (n_features,)."""

    mean: np.ndarray
    std: np.ndarray
    value_range: np.ndarray
    is_mostly_missing: np.ndarray
    is_varying: np.ndarray
    rounding_noise: np.ndarray  #: the range of a column that varies by rounding alone, else 0
    clip_distance: np.ndarray  #: the maximum distance from the mean; infinite unless the column has outliers

    @classmethod
    def from_sample(
        cls, sample: Sample, rows: np.ndarray, is_modified: np.ndarray, clips_outliers: bool
    ) -> Self:
        """Return the statistics of the scan in `sample`, or of the preprocessed `rows` where `is_modified`."""
        moments = _get_rounded_moments(sample)
        if is_modified.any():
            moments[3] *= len(rows) / sample.n_valid
            row_moments = _get_rounded_moments(Sample.from_block(rows, 0, 0, ScanOptions()))
            moments = np.where(is_modified, row_moments, moments)
        mean, std, value_range, finite_counts = moments
        is_mostly_missing = finite_counts < max(_MIN_PRESENT_FRACTION * finite_counts.max(), 1)
        mean[is_mostly_missing] = std[is_mostly_missing] = value_range[is_mostly_missing] = 0
        if not np.isfinite(std).all():
            raise PatchfoldError(
                f"Column {np.argmin(np.isfinite(std))} holds values too large to square. "
                "If they denote missing data, replace them with NaN or list them in `missing_values`."
            )
        clip_distance = np.full(len(mean), np.inf)
        if clips_outliers and (robust := compute_robust_moments(rows, std)):
            indices, robust_moments = robust
            mean[indices], std[indices], clip_distance[indices] = robust_moments
        is_varying = std > 4 * np.finfo(float).eps * np.abs(mean)
        if not is_varying.any():
            raise PatchfoldError("All rows are equal, so there is no structure to embed. Check the input.")
        is_noise = _is_rounding_noise(rows, mean, std * is_varying)
        is_noise &= (is_varying & ~is_noise).any()
        is_varying &= ~is_noise
        rounding_noise = value_range * is_noise
        return cls(mean, std, value_range, is_mostly_missing, is_varying, rounding_noise, clip_distance)


def _get_rounded_moments(sample: Sample) -> np.ndarray:
    """Return the means, standard deviations, ranges and finite counts of `sample`, with shape (4, n_features).

    The merge order affects about the 15th digit, so rounding to 7 digits of the standard deviation makes the result
    independent of the chunking.
    """
    mantissa, exponent = np.frexp(np.sqrt(sample.squares / np.maximum(sample.present, 1)))
    std = np.ldexp(np.round(mantissa * 2**24), exponent - 24)
    step = np.where(np.isfinite(std) & (std > 0), std, 1) * 1e-7
    with np.errstate(over="ignore", invalid="ignore"):
        mean = sample.origin + np.round(sample.offset / step) * step
        return np.array([mean, std, sample.extremes[1] - sample.extremes[0], sample.present])


def _is_rounding_noise(rows: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return the mask of columns with a few non-integer values, all within float32 rounding error of one number.

    The test ignores the dtype, since text and float64 preserve the error of the float32 values that they came from.
    Around 0, the cancellation error of a subtraction is a small multiple of a power of two.
    """
    tolerance = 2 * np.finfo(np.float32).eps
    is_noise = (std > 0) & (std <= tolerance * np.maximum(np.abs(mean), 1))
    if is_noise.any():
        sorted_values = SortedColumns.from_rows(subsample_rows(rows, 1024, 1 << 22)[:, is_noise]).values
        level_counts = 1 + np.sum(sorted_values[1:] > sorted_values[:-1], axis=0)
        values = np.nan_to_num(sorted_values)
        is_cancellation = np.all(np.frexp(values)[0] * _MAX_ROUNDING_LEVELS % 1 == 0, axis=0)
        is_relative = std[is_noise] <= tolerance * np.abs(mean[is_noise])
        is_noise[is_noise] = (
            (level_counts <= _MAX_ROUNDING_LEVELS)
            & np.any(values % 1 != 0, axis=0)
            & (is_relative | is_cancellation)
        )
    return is_noise
