"""The baseline distribution of each raw feature, against which spikes, shifts and outages are measured."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from patchfold.landmark.numerics.serialization import Stored
from patchfold.landmark.preprocessing.input_validation import to_float_array
from patchfold.landmark.preprocessing.sample import Sample
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.schema import Schema

QUANTILE_LEVELS = (0.01, 0.03, 0.05, 0.12, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.95, 0.97, 0.99)
_ROBUST_LEVELS = slice(2, -2)  # the levels that a few outliers cannot move
_PROFILE_VALUES, _PROFILE_ROW_RANGE = 1 << 18, (256, 4096)
_NORMAL_TAIL_RATIO = 1.6  # a normal column's 97th percentile over its 88th
_NORMAL_RANGES = 3.29, 4.65  # and the widths of its central 90% and 98%, in standard deviations
_CONSTANT_COLUMN_Z_SCORE = 4  # the z-score assigned to a change in a column with zero variance
_MIN_DISTINCT_VALUES = 10  # a column with fewer distinct values is categorical, and may stay constant


@dataclass(frozen=True)
class ColumnProfile(Stored, kind="column-profile"):
    """Per-feature baseline statistics. Every method takes raw rows with NaN for missing values."""

    quantiles: np.ndarray  #: (level, feature), at `QUANTILE_LEVELS`
    extremes: np.ndarray  #: (2, feature): the minimum and maximum, at which counts and pixels saturate
    #: (feature,): the longest run of one value that is not an outage; infinite for a discrete feature.
    max_run_lengths: np.ndarray = field(metadata={"stored": "hold"})
    missing_fraction: np.ndarray = field(metadata={"stored": "gap_share"})  #: (feature,)
    #: (feature,): the most rows from one observed value to the next. None if the fit did not record it.
    max_missing_runs: np.ndarray | None = None
    #: The name of each categorical column, and the start and stop index of its one-hot features.
    categorical_columns: list[tuple[str, int, int]] = field(default_factory=list)

    @classmethod
    def from_sample(cls, sample: Sample, scaling: Scaling) -> ColumnProfile:
        """Profile the features of `sample`, which may lack the rows that had too many missing values."""
        sample_indices = select_profile_rows(*sample.rows.shape)
        rows = mask_missing_values(scaling, sample.rows[sample_indices])
        row_indices = sample.row_numbers[sample_indices]
        profile = cls.from_rows(rows, row_indices)
        # The scan's counts cover every row. A missing-value code is an extreme of its column.
        code_counts = np.sum(sample.repeats * np.isnan(mask_missing_values(scaling, sample.extremes)), axis=0)
        observed_indices = np.where(np.isnan(rows), row_indices[0], row_indices[:, None])
        latest_observed_indices = np.maximum.accumulate(observed_indices, axis=0)
        return replace(
            profile,
            missing_fraction=np.maximum(
                profile.missing_fraction, 1 - (sample.present - code_counts) / sample.n_rows
            ),
            max_missing_runs=np.max(row_indices[1:, None] - latest_observed_indices[:-1], axis=0),
            categorical_columns=_list_categorical_columns(scaling),
        )

    @classmethod
    def from_rows(cls, rows: np.ndarray, row_indices: np.ndarray) -> ColumnProfile:
        """Profile the `rows` that `select_profile_rows` chose. `row_indices` are their indices in the input."""
        sorted_columns = np.sort(rows, axis=0)
        is_sensor = np.sum(sorted_columns[1:] > sorted_columns[:-1], axis=0) >= _MIN_DISTINCT_VALUES - 1
        max_run_lengths = np.where(is_sensor, _estimate_max_run_lengths(rows, row_indices), np.inf)
        extremes = np.array([sorted_columns[0], np.fmax.reduce(sorted_columns)], np.float64)
        return cls(_compute_quantiles(sorted_columns), extremes, max_run_lengths, np.isnan(rows).mean(axis=0))

    def with_quantiles_from(self, rows: np.ndarray) -> ColumnProfile:
        """Return a copy with the quantiles of `rows`, in the features that `rows` has values for."""
        quantiles = _compute_quantiles(np.sort(rows, axis=0))
        return replace(self, quantiles=np.where(np.isnan(quantiles), self.quantiles, quantiles))

    def select_feature(self, feature_index: int) -> ColumnProfile:
        """Return the profile of the feature at `feature_index` alone."""
        arrays = self.quantiles, self.extremes, self.max_run_lengths, self.missing_fraction
        quantiles, extremes, max_run_lengths, missing_fraction = (
            array[..., [feature_index]] for array in arrays
        )
        return ColumnProfile(quantiles, extremes, max_run_lengths, missing_fraction)

    def get_categorical_column(self, feature_index: int) -> str | None:
        """Return the name of the categorical column that yields the feature at `feature_index`, or None."""
        return next(
            (name for name, start, stop in self.categorical_columns if start <= feature_index < stop), None
        )

    def get_quantile(self, level: float) -> np.ndarray:
        return self.quantiles[QUANTILE_LEVELS.index(level)]

    def find_spikes(self, rows: np.ndarray) -> np.ndarray:
        """Return a (row, feature) mask of the values that are extreme even for a power-law tail of their column."""
        lower_fence, upper_fence = self._spike_fences
        return (rows > upper_fence) | (rows < lower_fence)

    @cached_property
    def _spike_fences(self) -> tuple[np.ndarray, np.ndarray]:
        median = self.get_quantile(0.5)
        upper_fence = median + compute_tail_fence(
            self.get_quantile(0.88) - median, self.get_quantile(0.97) - median
        )
        lower_fence = median - compute_tail_fence(
            median - self.get_quantile(0.12), median - self.get_quantile(0.03)
        )
        return lower_fence, upper_fence

    @cached_property
    def is_indicator(self) -> np.ndarray:
        """(feature,): whether it is a one-hot indicator of a categorical column."""
        is_indicator = np.zeros(len(self.missing_fraction), bool)
        for _, start, stop in self.categorical_columns:
            is_indicator[start:stop] = True
        return is_indicator

    @property
    def is_flag(self) -> np.ndarray:
        """(feature,): whether nearly all rows have one value."""
        return self.get_quantile(0.03) == self.get_quantile(0.97)

    @property
    def is_sparse(self) -> np.ndarray:
        """(feature,): whether over half of the rows have one value."""
        median = self.get_quantile(0.5)
        return (self.get_quantile(0.01) == median) | (median == self.get_quantile(0.99))

    def compute_shifts(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how far each feature's mean and distribution in `rows` are from the baseline, in standard deviations.

        Both compare the central 90% of the two distributions, so they ignore a few spikes. The second is the
        Wasserstein distance, which also detects a change of variance.
        """
        quantiles = _compute_quantiles(np.sort(rows, axis=0))
        differences = np.nan_to_num(quantiles - self.quantiles)[_ROBUST_LEVELS]
        std = self.compute_robust_std(np.abs(differences).max(axis=0))
        return differences.mean(axis=0) / std, np.abs(differences).mean(axis=0) / std

    def compute_robust_std(self, changes: np.ndarray) -> np.ndarray:
        """Return a quantile-based standard deviation per feature. Where it is 0, derive one from `changes`."""
        range_90 = self.get_quantile(0.95) - self.get_quantile(0.05)
        range_98 = self.get_quantile(0.99) - self.get_quantile(0.01)
        std = np.maximum(range_90 / _NORMAL_RANGES[0], range_98 / _NORMAL_RANGES[1])
        return np.where(std > 0, std, np.where(changes > 0, changes / _CONSTANT_COLUMN_Z_SCORE, 1))


def mask_missing_values(scaling: Scaling, block: np.ndarray) -> np.ndarray:
    """Return the raw `block` as floats, with NaN for infinities and missing-value codes, in every column."""
    if scaling.mostly_missing_columns is not None:
        scaling = replace(scaling, mostly_missing_columns=None)
    return np.where(scaling.find_missing_values(block), np.nan, to_float_array(block))


def select_profile_rows(n_rows: int, n_features: int) -> np.ndarray:
    """Return the indices of the rows to profile, in runs of adjacent rows so that run lengths can be estimated."""
    row_count = int(np.clip(_PROFILE_VALUES // n_features, *_PROFILE_ROW_RANGE))
    if n_rows <= 2 * row_count:
        return np.arange(n_rows)
    return np.unique(np.linspace(0, n_rows - 8, row_count // 8).astype(np.int64)[:, None] + np.arange(8))


def compute_tail_fence(percentile_88: np.ndarray, percentile_97: np.ndarray) -> np.ndarray:
    """Return the 99.8th percentile of a power law through `percentile_88` and `percentile_97`."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(
            percentile_97 > 0,
            percentile_97 * np.maximum(percentile_97 / percentile_88, _NORMAL_TAIL_RATIO) ** 2,
            0,
        )


def _compute_quantiles(sorted_columns: np.ndarray) -> np.ndarray:
    """Return the (level, feature) quantiles of `sorted_columns`, in which NaN sorts last."""
    last = np.maximum(np.sum(~np.isnan(sorted_columns), axis=0) - 1, 0)
    ranks = np.rint(np.outer(QUANTILE_LEVELS, last)).astype(np.int64)
    return np.take_along_axis(sorted_columns, ranks, 0).astype(np.float64)


def _list_categorical_columns(scaling: Scaling) -> list[tuple[str, int, int]]:
    """Return the name of each categorical column of `scaling`, and the start and stop index of its features."""
    if scaling.indicator_columns is None or scaling.schema_json is None:
        return []
    schema, entries, stop = Schema.from_json(scaling.schema_json), [], 0
    for name, column in schema.columns.items():
        start, stop = stop, stop + len(column.list_feature_names(name))
        if column.role == "categorical":
            entries.append((name, start, stop))
    return entries


def _estimate_max_run_lengths(rows: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return 3 times the longest run of one value, or 8 times the mean run if larger (sampling hides short runs)."""
    is_repeat, steps = rows[1:] == rows[:-1], np.diff(row_indices)
    is_closest_pair = steps <= np.sort(steps)[min(len(steps) - 1, 127)]
    mean_run_length = (
        steps[is_closest_pair].mean()
        * (is_closest_pair.sum() + 1)
        / (np.sum(~is_repeat[is_closest_pair], axis=0) + 1)
    )
    indices = np.arange(1, len(rows))[:, None]
    starts = np.maximum.accumulate(np.where(is_repeat, 0, indices), axis=0)
    # Runs of fewer than 8 rows arise by chance in a sparse sample.
    run_lengths = np.where(indices - starts >= 7, row_indices[indices] - row_indices[starts], 0)
    return np.maximum(8 * mean_run_length, 3 * run_lengths.max(axis=0))
