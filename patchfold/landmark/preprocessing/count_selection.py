"""Selection of a count normalization by cross-validation over the columns of a few sampled rows."""

from collections.abc import Sequence

import numpy as np

from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.preprocessing.counts import CountNormalization
from patchfold.landmark.preprocessing.denoising import (
    MIN_DENOISED_FEATURES,
    find_neighbors,
    is_significant_gain,
    normalize_lengths,
    select_signal_axes,
)
from patchfold.landmark.preprocessing.input_validation import to_float_array
from patchfold.landmark.preprocessing.unit_detection import MIN_BAND_CORRELATION

_MIN_FEATURES = 32
_PROBE_ROWS, _PROBE_COLUMNS, _PROBE_AXES = 256, 2048, 16
#: Rows share a size factor if the median column is this many times larger in the half with the larger totals.
_MIN_DEPTH_RATIO = 1.4
_MIN_AGREEMENT_GAIN = 0.03


def select_normalization(rows: np.ndarray) -> tuple[str, str]:
    """Return one of `NORMALIZATIONS` for the raw `rows`, and the reason.

    `rows` has shape (n_rows, n_features), with NaN for missing values. The result does not depend on their order.
    """
    if rows.shape[1] < _MIN_FEATURES:
        return "none", f"there are fewer than {_MIN_FEATURES} features"
    if len(find_signed_columns(rows)):
        return "none", "some features are negative"
    rows = _select_probe_rows(rows)
    if _has_unit_length(rows):
        return "none", "the rows already have unit length"
    values = _select_probe_columns(rows)
    if min(values.shape) < _MIN_FEATURES // 2:
        return "none", "too few rows and features are nonzero"
    positive_values, is_wide = values[values > 0], values.shape[1] >= MIN_DENOISED_FEATURES
    is_binary = np.mean(positive_values == positive_values.max()) > 0.99
    is_integer = not is_binary and np.mean(positive_values == np.rint(positive_values)) > 0.99
    if (not is_wide) if is_binary else _has_common_maximum(values):
        return "none", "the features share a maximum, as pixels, ratings and flags do"
    zero_fraction = 1 - len(positive_values) / np.count_nonzero(~np.isnan(values))
    is_dense = zero_fraction < 0.05
    if is_dense and np.median(positive_values) >= positive_values.mean() / 2:
        return "none", "the values are neither sparse nor skewed"
    if is_dense and _is_smooth_curve(rows):
        return "none", "the features are bands of one curve"

    values = _impute_and_sort_by_total(values)
    total_ratio, depth_ratio = _compute_depth_ratios(values)
    if total_ratio > max(_MIN_DEPTH_RATIO, depth_ratio**2) or (
        not is_binary and _has_underdispersed_columns(values, depth_ratio, is_integer)
    ):
        return "none", "the features do not scale with the row total"
    has_size_factor = depth_ratio >= _MIN_DEPTH_RATIO
    if not has_size_factor and zero_fraction < 0.5:
        return "none", "the rows share no size factor"

    # The column weights of "counts" need many columns to estimate the noise.
    methods = ["residuals"] if is_binary else ["counts", "hellinger"] if is_wide else ["hellinger", "counts"]
    scores = _measure_agreement(values, methods)
    # Of two candidates that the measurement cannot separate, the earlier is selected.
    expects_counts = has_size_factor or (is_integer and is_wide)
    selected, *alternatives = (*methods, "none") if expects_counts else ("none", *methods)
    for method in alternatives:
        if is_significant_gain(scores[method] - scores[selected] - _MIN_AGREEMENT_GAIN):
            selected = method
    # Wide counts can have structure that is too weak to detect in so few of them. Flags need not be counts.
    if (is_binary or not is_wide) and not is_significant_gain(scores[selected] - _MIN_AGREEMENT_GAIN):
        return "none", "the rows show no structure apart from their totals"
    measurements = ", ".join(f"{method} {score.mean():.2f}" for method, score in scores.items())
    return selected, f"split-half neighbor agreement is {measurements}"


def find_signed_columns(rows: np.ndarray) -> np.ndarray:
    """Return the indices of the columns with more than one negative value, and more than 1% of them."""
    return np.flatnonzero(np.count_nonzero(rows < 0, axis=0) > max(1, len(rows) // 100))


def _select_probe_rows(rows: np.ndarray) -> np.ndarray:
    """Return the distinct rows with the smallest content hashes, so that one changed cell replaces at most one."""
    hashes = np.empty(len(rows), np.uint64)
    _hash_rows(to_float_array(rows), hashes)
    return rows[np.unique(hashes, return_index=True)[1][:_PROBE_ROWS]]


def _select_probe_columns(rows: np.ndarray) -> np.ndarray:
    """Return the columns that are most often positive, in that order, as non-negative float32 with NaN if missing.

    Each is clipped at its second largest value, so that no single cell decides a statistic.
    """
    positive_counts = np.count_nonzero((rows > 0) & (rows < np.inf), axis=0)
    column_indices = np.argsort(-positive_counts, kind="stable")[:_PROBE_COLUMNS]
    rows = rows.take(column_indices[positive_counts[column_indices] > 1], axis=1)
    if rows.size == 0:
        return rows
    is_finite = np.isfinite(rows)
    values = np.where(is_finite & (rows > 0), rows, 0)
    values = np.minimum(values, np.partition(values, -2, axis=0)[-2]).astype(np.float32)
    return np.where(is_finite, values, np.nan)[values.any(axis=1)]


def _has_unit_length(rows: np.ndarray) -> bool:
    """Return True if most `rows` have a Euclidean norm of 1, as TF-IDF vectors do."""
    values = np.clip(np.nan_to_num(rows), 0, 2, dtype=np.float32)
    return bool(np.mean(np.abs(np.vecdot(values, values) - 1) < 0.01) > 0.5)


def _is_smooth_curve(rows: np.ndarray) -> bool:
    """Return True if, at equal row lengths, most columns correlate with the next. Counts have independent noise."""
    shapes = normalize_lengths(np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0))
    scores = normalize_lengths((shapes - shapes.mean(axis=0)).T)
    return bool(np.median(np.vecdot(scores[1:], scores[:-1])) > MIN_BAND_CORRELATION)


def _has_common_maximum(values: np.ndarray) -> bool:
    """Return True if in most leading columns values accumulate at a maximum that a fifth of those columns share."""
    values = values[:, : 2 * _MIN_FEATURES]
    maxima = np.nanmax(values, axis=0)
    is_shared = np.mean(np.abs(maxima - maxima[:, None]) < 0.1 * maxima, axis=0) > 0.2
    # Clipping put two values at each maximum.
    accumulates = np.sum(values > 0.9 * maxima, axis=0) - 2 > 0.01 * np.sum(values > 0, axis=0)
    return bool(np.mean(is_shared & accumulates) > 0.5)


def _has_underdispersed_columns(values: np.ndarray, depth_ratio: float, is_integer: bool) -> bool:
    """Return True if over 5% of the columns, or of the total, vary far less than counts would, as ages and years do.

    A count's variance is at least that due to the size factor plus, for integers, the Poisson variance.
    """
    mean, variance = values.mean(axis=0, dtype=np.float64), values.var(axis=0, dtype=np.float64)
    log_depth_std = np.log(np.clip(depth_ratio, 1, 10)) / 1.6  # a normal variable's halves differ by 1.6 σ
    is_underdispersed = 4 * variance < (mean * log_depth_std) ** 2 + mean * is_integer
    return bool(max(is_underdispersed.mean(), mean[is_underdispersed].sum() / mean.sum()) > 0.05)


def _impute_and_sort_by_total(values: np.ndarray) -> np.ndarray:
    """Return the rows in order of their totals, with each NaN replaced by its expected fraction of the total."""
    if (is_missing := np.isnan(values)).any():
        counts = CountNormalization.fit(values)
        expected = np.outer(counts.compute_totals(values), counts.column_fractions)
        values = np.where(is_missing, expected.astype(np.float32), values)
    return values[np.argsort(values.sum(axis=1), kind="stable")]


def _compute_depth_ratios(values: np.ndarray) -> tuple[float, float]:
    """Return the ratio of the upper to the lower half of the sorted rows: of all values, and of the median column."""
    lower, upper = (half.mean(axis=0, dtype=np.float64) for half in np.array_split(values, 2))
    with np.errstate(divide="ignore"):
        return upper.sum() / lower.sum(), float(np.median((upper / lower)[: len(lower) // 2]))


def _measure_agreement(values: np.ndarray, methods: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each row's split-half neighbor agreement under "none" and each of `methods`.

    Neighbors are found in one half of the columns, and scored by their cosine similarity in the other half, whose
    noise is independent. That similarity is averaged over `methods`, so that all candidates get the same test. The
    similarity to rows with a similar total is subtracted, so that matching totals earns nothing. The rows of `values`
    must be sorted by total.
    """
    from scipy.ndimage import uniform_filter1d

    halves: tuple[dict[str, np.ndarray], ...] = {}, {}
    for method in ("none", *methods):
        scaled_values = _normalize_and_scale(values, method)
        for start, half in enumerate(halves):
            columns = np.ascontiguousarray(scaled_values[:, start::2])
            half[method] = columns @ select_signal_axes(columns, _PROBE_AXES, 1, 2).astype(np.float32)
    scores = {method: np.zeros(len(values)) for method in halves[0]}
    for train_half, test_half in (halves, halves[::-1]):
        directions = np.hstack([normalize_lengths(test_half[method]) for method in methods])
        similarities = directions @ directions.T / len(methods)
        np.fill_diagonal(similarities, 0)
        similarities -= uniform_filter1d(similarities, max(len(values) // 8, _PROBE_AXES), axis=1)
        for method, points in train_half.items():
            scores[method] += np.take_along_axis(similarities, find_neighbors(points), 1).mean(axis=1) / 2
    return scores


def _normalize_and_scale(values: np.ndarray, method: str) -> np.ndarray:
    """Return the centered `values` after the normalization `method` and its column scaling."""
    if method == "none":
        return values - values.mean(axis=0)
    counts = CountNormalization.fit(values, method)
    values = counts.apply(values)
    mean = values.mean(axis=0)
    values -= mean
    std = np.sqrt(np.einsum("ij,ij->j", values, values) / len(values)) + np.finfo(np.float32).eps
    np.minimum(values, counts.max_deviations * std, out=values)
    return values / counts.compute_divisors(mean, std)


@kernel
def _hash_rows(rows: np.ndarray, hashes: np.ndarray) -> None:
    """Write a hash of each row's float32 values to `hashes`. All non-finite values hash as 0."""
    values, weights = np.empty(rows.shape[1], np.float32), np.empty(rows.shape[1], np.uint64)
    bits, state = values.view(np.uint32), np.uint64(1)
    for j in range(len(weights)):
        state = (state ^ (state >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
        weights[j] = state | np.uint64(1)
    for i in range(len(rows)):
        for j in range(len(weights)):
            values[j] = rows[i, j] + 0.0 if rows[i, j] - rows[i, j] == 0 else 0.0
        total = np.uint64(0)
        for j in range(len(weights)):
            total += np.uint64(bits[j]) * weights[j]
        hashes[i] = total
