"""Normalization of count data, such as a cell's reads per gene: the transforms and their column weights."""

from dataclasses import dataclass, field, replace

import numpy as np

from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.serialization import Stored
from patchfold.landmark.preprocessing.input_validation import to_float_array
from patchfold.landmark.preprocessing.sample import subsample_rows

_TREND_COLUMNS = 201  # the window of the running median of dispersion against mean
_MIN_SIGNAL_FRACTION = 0.01  # nonzero, so that a gene with no signal can still show a new cell type


@dataclass(frozen=True)
class CountNormalization(Stored, kind="counts"):
    """f(x · total / Σx), where f is log1p for the method "counts" and the square root for the others.

    "residuals" also subtracts each column's quadratic trend in log Σx, which division cannot remove from binary data.
    """

    total: float  #: the median of the fitted rows' totals
    #: (n_features,): each column's fraction of all counts, which replaces it in the total of a row that lacks it.
    column_fractions: np.ndarray = field(metadata={"stored": "shares"})
    method: str = "counts"
    clips_negatives: bool = False  #: whether a negative value is read as 0 rather than as missing
    #: (2, n_features), for "residuals": the coefficients of d and d², where d = log(Σx / total).
    trend: np.ndarray | None = None
    max_log_depth: float = 0.0  #: the bound on |d|, beyond which `trend` is not extrapolated

    @classmethod
    def fit(cls, rows: np.ndarray, method: str = "counts") -> CountNormalization:
        """Fit the normalization `method` to raw `rows` of shape (n_rows, n_features), with NaN for missing values."""
        rows = subsample_rows(rows, 1 << 14, 1 << 23)
        is_finite = np.isfinite(rows)
        values = np.fmax(rows if is_finite.all() else np.where(is_finite, rows, 0), 0)
        means = values.sum(axis=0, dtype=np.float64) / np.maximum(np.count_nonzero(is_finite, axis=0), 1)
        totals = values.sum(axis=1, dtype=np.float64)
        total = float(np.median(totals[totals > 0])) if totals.any() else 1.0
        counts = cls(total, means / max(means.sum(), 1e-300), method, clips_negatives=True)
        return counts._with_trend(rows) if method == "residuals" else counts

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """Return the normalized float32 `rows`, with NaN for missing values."""
        totals, normalized_rows = self.compute_totals(rows), np.empty(rows.shape, np.float32)
        factors = np.divide(self.total, totals, out=np.zeros_like(totals), where=totals > 0)
        _scale_counts(
            to_float_array(rows), factors, self._lower_bound, self.method == "counts", normalized_rows
        )
        if self.trend is not None:
            depths = np.clip(self._compute_log_depths(totals), -self.max_log_depth, self.max_log_depth)
            depths = depths.astype(np.float32)[:, None]
            normalized_rows -= depths * (self.trend[0] + depths * self.trend[1])
        return normalized_rows

    def invert(self, normalized_rows: np.ndarray) -> np.ndarray:
        """Convert `normalized_rows` back to counts at the common `total`."""
        values = np.maximum(normalized_rows, 0)
        return np.expm1(values) if self.method == "counts" else values**2

    def compute_totals(self, rows: np.ndarray) -> np.ndarray:
        """Return the total of each raw row, extrapolated over its missing values; NaN if all are missing."""
        totals = np.empty(len(rows))
        _sum_counts(to_float_array(rows), self.column_fractions, self._lower_bound, totals)
        return totals

    def compute_divisors(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """Return the divisor of each normalized column, given the `mean` and `std` of those that vary.

        For "counts", a column's variance becomes the fraction of it that is not noise, where the noise is the median
        variance of columns with a similar mean. This is the selection of highly variable genes (Satija et al. 2015)
        with Wiener filter weights instead of a cutoff. The other methods leave the columns unweighted.
        """
        if self.method != "counts":
            return np.ones_like(mean)
        from scipy.ndimage import median_filter

        order, dispersion = np.argsort(mean, kind="stable"), std**2 / mean
        trend = np.empty_like(mean)
        trend[order] = median_filter(dispersion[order], min(_TREND_COLUMNS, len(mean)), mode="reflect")
        # In a small panel every gene was selected for its variance, so the trend overestimates the noise.
        min_signal_fraction = max(_MIN_SIGNAL_FRACTION, min(1, (_TREND_COLUMNS / len(mean)) ** 2))
        return std / np.sqrt(np.maximum(1 - trend / dispersion, min_signal_fraction))

    @property
    def max_deviations(self) -> float:
        """The number of standard deviations at which a column is clipped, so that no rare gene dominates a row."""
        return 4.0 if self.method == "counts" else np.inf

    @property
    def _lower_bound(self) -> float:
        """The value below which a nonzero count is missing."""
        return -np.inf if self.clips_negatives else 0.0

    def _compute_log_depths(self, totals: np.ndarray) -> np.ndarray:
        """Return log(`totals` / total), or 0 for an empty row."""
        return np.log(np.where(totals > 0, totals / self.total, 1))

    def _with_trend(self, rows: np.ndarray) -> CountNormalization:
        """Return a copy with `trend` fitted to the raw `rows` by least squares."""
        depths, normalized_rows = self._compute_log_depths(self.compute_totals(rows)), self.apply(rows)
        max_log_depth = float(np.quantile(np.abs(depths), 0.99))
        if (is_missing := np.isnan(normalized_rows)).any():
            means = np.nansum(normalized_rows, axis=0) / np.maximum((~is_missing).sum(axis=0), 1)
            normalized_rows = np.where(is_missing, means, normalized_rows)
        design = np.vander(np.clip(depths, -max_log_depth, max_log_depth), 3, increasing=True)
        trend = np.linalg.pinv(design, rtol=1e-3)[1:].astype(np.float32) @ normalized_rows
        return replace(self, trend=trend.astype(np.float32), max_log_depth=max_log_depth)


@kernel
def _sum_counts(
    rows: np.ndarray, column_fractions: np.ndarray, lower_bound: float, totals: np.ndarray
) -> None:
    """Write each row's sum, divided by the usual fraction of its observed columns, to `totals`."""
    for i in range(len(rows)):
        observed_sum, missing_fraction, missing_count = 0.0, 0.0, 0
        for j in range(rows.shape[1]):
            if rows[i, j] == 0:
                continue
            if lower_bound < rows[i, j] < np.inf:
                observed_sum += max(rows[i, j], 0)
            else:
                missing_fraction += column_fractions[j]
                missing_count += 1
        is_defined = missing_fraction < 1 and missing_count < rows.shape[1]
        totals[i] = observed_sum / (1 - missing_fraction) if is_defined else np.nan


@kernel
def _scale_counts(
    rows: np.ndarray, factors: np.ndarray, lower_bound: float, applies_log: bool, out: np.ndarray
) -> None:
    """Write the log1p of `rows` · `factors` to `out` if `applies_log`, else the square root."""
    for i in range(len(rows)):
        for j in range(rows.shape[1]):
            if rows[i, j] == 0:
                out[i, j] = 0
            elif lower_bound < rows[i, j] < np.inf:
                value = max(rows[i, j], 0) * factors[i]
                out[i, j] = np.log1p(value) if applies_log else np.sqrt(value)
            else:
                out[i, j] = np.nan
