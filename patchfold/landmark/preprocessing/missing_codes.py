"""Missing-value codes (sentinels) such as -9999: detection in a sample, and replacement by NaN."""

import numpy as np

from patchfold.landmark.preprocessing.input_validation import to_float_array
from patchfold.landmark.preprocessing.sample import Sample
from patchfold.landmark.preprocessing.sorted_columns import SortedColumns

_MIN_ROWS = 20
#: The number of distinct values examined at each end of a column: two codes, a stray value and the next.
_TAIL_LENGTH = 4
#: A value is shared if it is isolated in this many columns, which are unlike if their ranges differ by this ratio.
_MIN_SHARING_COLUMNS, _UNLIKE_RANGE_RATIO = 3, 10
_NINES = (10.0 ** np.arange(1, 10)[:, None] - [1, 0.75, 0.1, 0.01, 0.001]).ravel()
_INTEGER_MAXIMA = np.array([2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1, 2**63 - 1], np.float32)


def mask_codes(block: np.ndarray, codes: np.ndarray | None) -> np.ndarray:
    """Return `block` as floats, with NaN in place of `codes`, of shape (n_codes, n_features)."""
    values = to_float_array(block)
    return values if codes is None else to_float_array(np.where(match_codes(values, codes), np.nan, values))


def match_codes(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the mask of `values` that equal one of their column's `codes` in float32, so in either precision."""
    rounded_values = to_float32(values)
    is_code = rounded_values == codes[0]
    for code_row in codes[1:]:
        is_code |= rounded_values == code_row
    return is_code


def to_float32(values: object) -> np.ndarray:
    """Round `values` to float32; those beyond its range become infinite."""
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)


def to_shortest_float(code: float) -> float:
    """Return the shortest decimal that equals `code` in float32, or the largest float if `code` overflows that."""
    number = float(np.nan_to_num(float(str(to_float32(code)[()]))))
    return int(number) if number.is_integer() and abs(number) < 1e15 else number


def is_conventional_code(values: np.ndarray) -> np.ndarray:
    """Return the mask of all-nines numbers, negative hundreds, 16- to 64-bit integer limits and huge `values`."""
    is_nines, values = _is_nines(values), to_float32(values)
    magnitudes = np.minimum(np.abs(values), np.float32(1e20))
    return (
        is_nines
        | ((values < 0) & (magnitudes < 1e6) & (magnitudes % 100 == 0))
        | np.isin(magnitudes, _INTEGER_MAXIMA)
        | np.isin(-values - 1, _INTEGER_MAXIMA)
        | (magnitudes == np.float32(1e20))
    )


def _is_nines(values: np.ndarray) -> np.ndarray:
    """Return the mask of `values` such as 99 or -999.9 in either precision, but not rounded to a power of 10."""
    rounded_nines = to_float32(_NINES)
    return np.isin(np.abs(values), [*_NINES, *rounded_nines[rounded_nines % 10 != 0]])


def detect_codes(
    rows: np.ndarray, sample: Sample, is_candidate: np.ndarray
) -> list[tuple[float, np.ndarray, str]]:
    """Return (code, column indices, reason) for each code in the columns that the mask `is_candidate` selects.

    `rows` is a subsample of `sample`. A value is isolated in a column if it lies outside the other values by at least
    their range, or is negative where they are not. Isolation alone is no evidence, since a valve at 100% has it too.
    """
    if len(rows) < _MIN_ROWS:
        return []
    values, counts = _get_tails(rows, sample)
    is_conventional = is_conventional_code(values)
    lower, upper = _get_other_bounds(values, np.where(is_conventional & (counts > 1), 0, counts))
    ranges, distances = upper - lower, np.maximum(lower - values, values - upper)
    # The year 99 is not outside the years 92 to 95.
    is_outside = (3 * distances > np.abs(values)) & (counts > 0) & (values != 0) & is_candidate
    is_isolated = is_outside & ((distances >= ranges) | ((values < 0) & (lower >= 0)))

    # From here on, each array has one element per isolated value and column.
    column_indices = np.nonzero(is_isolated)[-1]
    values, counts, is_conventional, lower, upper, ranges, distances = (
        array[is_isolated] for array in (values, counts, is_conventional, lower, upper, ranges, distances)
    )
    is_repeated = (counts > 1) & (ranges > 0)  # a column with two values is a flag
    codes, code_indices, column_counts = np.unique(values, return_inverse=True, return_counts=True)
    is_ordinary = ~is_conventional_code(codes)
    detections = []
    for code_index in np.flatnonzero(~is_ordinary | (column_counts >= _MIN_SHARING_COLUMNS)):
        code, is_code = codes[code_index], code_indices == code_index
        is_evidence, is_nines = is_code & is_repeated, _is_nines(code)
        is_shared = is_evidence.sum() >= _MIN_SHARING_COLUMNS
        # In sparse counts 9 is isolated by chance, but then 8 and 10 are too.
        chance_count = column_counts[is_ordinary & (np.abs(codes - code) < abs(code) / 2)].max(initial=1)
        if is_nines and is_code.sum() >= _MIN_SHARING_COLUMNS * chance_count:
            is_evidence, reason = is_code, "a conventional code, isolated in many columns"
        elif (
            is_shared
            and ranges[is_evidence].max() > _UNLIKE_RANGE_RATIO * ranges[is_evidence].min()
            and (code < 0 or lower[is_evidence].max() > upper[is_evidence].min())
        ):
            reason = "one isolated value, shared by unlike columns"
        else:
            # 9 is too common a number to judge from one column, and a maximum that like columns share is saturation.
            is_ambiguous = 0 < code < 10 or (is_shared and to_float32(code) in _INTEGER_MAXIMA)
            is_evidence &= is_conventional & (is_nines | (distances > ranges)) & (not is_ambiguous)
            reason = "a conventional code, far outside the other values"
        if is_evidence.any():
            detections.append((to_shortest_float(code), np.unique(column_indices[is_evidence]), reason))
    return detections


def _get_tails(rows: np.ndarray, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and highest distinct values of each column, outermost first, and their counts.

    Both have shape (2, _TAIL_LENGTH, n_features). The extremes are those of all scanned rows, and the other values
    those of `rows`. The count is 0 where a column has no more values.
    """
    columns = SortedColumns.from_rows(rows)
    values = np.empty((2, _TAIL_LENGTH, rows.shape[1]))
    counts = np.empty(values.shape, np.int64)
    values[:, 0], counts[:, 0] = np.where(sample.present > 0, sample.extremes, np.nan), sample.repeats
    for end in (0, 1):
        rank = columns.count_equal(values[end, 0])
        for depth in range(1, _TAIL_LENGTH):
            values[end, depth] = columns.get_at_rank(columns.finite_counts - 1 - rank if end else rank)
            counts[end, depth] = columns.count_equal(values[end, depth]) * (rank < columns.finite_counts)
            rank += counts[end, depth]
    return values, counts


def _get_other_bounds(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return, for each of the tail `values`, the lower and upper bounds of its column's other values, or NaN.

    The bounds skip one cell at each end, so that no single cell decides. `counts` is 0 for a value to ignore.
    """
    bounds = np.full((2, *values.shape), np.nan)
    for end in (0, 1):
        cell_counts = np.zeros(values.shape, np.int64)
        for tail_values, tail_counts in zip(values[end], counts[end], strict=True):
            cell_counts += tail_counts * (values != tail_values)
            bounds[end] = np.where(np.isnan(bounds[end]) & (cell_counts > 1), tail_values, bounds[end])
    return bounds
