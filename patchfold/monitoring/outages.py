"""Sensor outages: features that are missing far more often than in the fit, or are stuck at one value."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from patchfold.landmark.model import Model
from patchfold.landmark.novelty.column_profile import ColumnProfile
from patchfold.landmark.preprocessing.missing_codes import (
    detect_codes,
    is_conventional_code,
    match_codes,
    to_float32,
)
from patchfold.landmark.preprocessing.sample import Sample, ScanOptions

_MAX_SENSOR_COLUMNS = 256  # sparse data with more columns than this holds genes or words
#: A run spans at least this many rows (or the whole batch), and this fraction of the batch.
_MIN_OUTAGE_ROWS, _MIN_OUTAGE_FRACTION = 20, 0.02
_MAX_SPORADIC_FRACTION = 0.25  # fewer missing values than this are an outage only if they form a run
_MIN_SHARED_CODE_COUNT = 6  # twice in each of three columns
_SIGNIFICANCE_LEVEL = 1e-6  # per feature and batch; a stream can commit 100,000 batches a day


class Outage(NamedTuple):
    """A feature that is missing or stuck at one value in part of a batch."""

    column: int
    value: float  #: the value that a frozen sensor repeats; NaN for a dead one
    is_affected: np.ndarray  #: whether each row is affected

    @property
    def kind(self) -> str:
        return "dead" if np.isnan(self.value) else "frozen"


def find_outages(columns: ColumnProfile, rows: np.ndarray, row_indices: np.ndarray) -> list[Outage]:
    """Return the outages in the time-ordered raw `rows`, in which NaN denotes a missing value."""
    min_length = max(min(_MIN_OUTAGE_ROWS, len(rows)), _MIN_OUTAGE_FRACTION * len(rows))
    return [
        *_iter_dead_sensors(columns, np.isnan(rows), row_indices, min_length),
        *_iter_frozen_sensors(columns, rows, row_indices, min_length),
    ]


def find_continued_outages(
    columns: ColumnProfile, rows: np.ndarray, run_lengths: Mapping[int, int]
) -> list[Outage]:
    """Return the outages that show only across batches, each of which is too short for `find_outages`.

    `run_lengths` holds, by column index, the number of consecutive rows with the one value, or NaN, that fills `rows`.
    """
    outages = []
    for column, run_length in run_lengths.items():
        if np.isnan(value := rows[0, column]):
            is_outage = _compute_null_rates(columns)[column] ** run_length < _SIGNIFICANCE_LEVEL
        else:
            is_outage = (
                run_length > max(_MIN_OUTAGE_ROWS, columns.max_run_lengths[column])
                and value not in columns.extremes[:, column]
            )
        if is_outage:
            outages.append(Outage(column, float(value), np.ones(len(rows), bool)))
    return outages


def find_new_codes(model: Model, rows: np.ndarray) -> np.ndarray:
    """Return a mask of the values of the raw `rows` that are missing-value codes which the fit did not contain.

    Such a value lies far outside its column's baseline, is a conventional code or is shared by unlike columns, and is
    more frequent than all the other values near it. A level shift that merely passes through 999 therefore has none.
    """
    columns = model.novelty_scale.columns
    is_spike = columns.find_spikes(rows)
    # Inference gives a reason for its codes. Declared codes have none, and turn detection off.
    if not is_spike.any() or (model.schema and "missing_values" not in model.schema.reasons):
        return np.zeros(rows.shape, bool)
    is_code = _find_shared_codes(rows, is_spike & ~columns.is_sparse)
    spike_values = rows[is_spike]
    is_code[is_spike] |= is_conventional_code(spike_values) & ((spike_values < 0) | (spike_values >= 10))
    medians, is_sparse = columns.get_quantile(0.5), columns.is_sparse
    # A sparse column shows too little of its own range, so it is compared with that of all sparse columns.
    sparse_extremes = columns.extremes[:, is_sparse]
    lower_limit = np.fmin.reduce(sparse_extremes[0], initial=np.inf)
    upper_limit = 10 * np.fmax.reduce(sparse_extremes[1], initial=0)
    is_code[:, is_sparse] &= (rows[:, is_sparse] < lower_limit) | (rows[:, is_sparse] > upper_limit)
    for column in np.flatnonzero(is_code.any(axis=0)):
        values = rows[:, column]
        for code in np.unique(values[is_code[:, column]]):
            is_equal = values == code
            nearby_count = np.sum(np.abs(values - code) <= abs(code - medians[column]) / 10)
            is_code[is_equal, column] = 2 * is_equal.sum() > nearby_count
    return is_code


def _find_shared_codes(rows: np.ndarray, is_spike: np.ndarray) -> np.ndarray:
    """Return a mask of the spikes of `rows` that schema inference would take for codes."""
    is_code = np.zeros(rows.shape, bool)
    if np.unique_counts(rows[is_spike]).counts.max(initial=0) >= _MIN_SHARED_CODE_COUNT:
        sample = Sample.from_block(rows, 0, 1, ScanOptions())
        for code, columns, _ in detect_codes(rows, sample, is_spike.any(axis=0)):
            is_code[:, columns] |= match_codes(rows[:, columns], to_float32([code]))
    return is_code & is_spike


def _compute_null_rates(columns: ColumnProfile) -> np.ndarray:
    """Return the missing rates with twice the fitted odds, so that a large batch does not alarm on a small excess."""
    return 2 * columns.missing_fraction / (1 + columns.missing_fraction)


def _iter_dead_sensors(
    columns: ColumnProfile, is_missing: np.ndarray, row_indices: np.ndarray, min_length: float
) -> Iterator[Outage]:
    """Yield the features whose count of missing values, or longest run of them, the fitted rate cannot explain."""
    n_rows, n_features = is_missing.shape
    missing_counts = is_missing.sum(axis=0)
    candidates = np.flatnonzero(missing_counts)
    if not len(candidates):
        return
    null_rates = _compute_null_rates(columns)
    has_excess = bdtrc(missing_counts - 1, n_rows, null_rates) < _SIGNIFICANCE_LEVEL
    if n_features > _MAX_SENSOR_COLUMNS and columns.is_sparse.mean() > 0.5 and has_excess.mean() < 0.1:
        return  # a sample that lacks a few genes or words
    for column in candidates:
        starts, stops = _find_runs(is_missing[:, column])
        longest = np.argmax(stops - starts)
        start, stop = starts[longest], stops[longest]
        if has_excess[column]:
            is_dead = missing_counts[column] > _MAX_SPORADIC_FRACTION * n_rows or stop - start >= min_length
        else:
            is_dead = (
                columns.max_missing_runs is not None
                and stop - start >= min_length
                and row_indices[stop - 1] - row_indices[start] >= 3 * columns.max_missing_runs[column]
                and n_rows * null_rates[column] ** (stop - start) < _SIGNIFICANCE_LEVEL
            )
        if is_dead:
            yield Outage(int(column), np.nan, is_missing[:, column])


def _iter_frozen_sensors(
    columns: ColumnProfile, rows: np.ndarray, row_indices: np.ndarray, min_length: float
) -> Iterator[Outage]:
    """Yield the continuous features that repeat one value for far longer than in the fit."""
    is_repeat = rows[1:] == rows[:-1]
    for column in np.flatnonzero(
        (is_repeat.sum(axis=0) >= min_length - 1) & np.isfinite(columns.max_run_lengths)
    ):
        starts, last_indices = _find_runs(is_repeat[:, column])
        is_stuck = last_indices - starts + 1 >= min_length
        is_stuck &= ~np.isin(rows[starts, column], columns.extremes[:, column])
        is_stuck &= row_indices[last_indices] - row_indices[starts] >= columns.max_run_lengths[column]
        if is_stuck.any():
            is_affected = np.zeros(len(rows), bool)
            for start, last in zip(starts[is_stuck], last_indices[is_stuck], strict=True):
                is_affected[start : last + 1] = True
            yield Outage(int(column), float(rows[starts[is_stuck][-1], column]), is_affected)


def _find_runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop indices of each run of True in `mask`."""
    boundaries = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return boundaries[::2], boundaries[1::2]
