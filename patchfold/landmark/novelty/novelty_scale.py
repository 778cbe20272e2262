"""Novelty: a row's distance from its nearest landmark, scaled so that 1% of new baseline rows exceed 1."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from patchfold.landmark.neighbors import Neighborhoods, NeighborIndex
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.novelty import holdout, removed_values
from patchfold.landmark.novelty.calibration import CalibrationRows
from patchfold.landmark.novelty.column_profile import ColumnProfile
from patchfold.landmark.novelty.low_variance import (
    add_projections,
    compute_squared_norms,
    fit_low_variance_axes,
)
from patchfold.landmark.numerics.hashing import hash_rows
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.serialization import Stored
from patchfold.landmark.numerics.simd import LANES
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.landmark.training.training_set import TrainingSet

FALSE_ALARM_RATE = 0.01
_SMALL_SAMPLE_SIZE = 300


@dataclass(frozen=True)
class NoveltyScale(Stored, kind="yardstick"):
    """The calibration that converts a row's offset from its nearest landmark into its novelty."""

    #: (landmark,): the distance whose novelty is 1. Landmarks that an update added may lie further apart.
    thresholds: np.ndarray = field(metadata={"stored": "units"})
    #: The 90th percentile of the novelty of baseline rows.
    upper_decile: float
    #: The median unweighted distance from a baseline row to its nearest landmark.
    spacing: float
    columns: ColumnProfile
    #: The Theiler window in rows; 0 unless the training rows were in time order.
    theiler_window: int = field(metadata={"stored": "memory"})
    #: (feature, direction): low-variance directions, weighted so that a change along one is detected.
    low_variance_axes: np.ndarray | None = field(default=None, metadata={"stored": "quiet"})
    #: The fraction of the training rows that were novel, such as those with a spike.
    baseline_novel_fraction: float = field(default=FALSE_ALARM_RATE, metadata={"stored": "usual_share"})
    #: In sparse data, the number of constant columns that a baseline row may change: rare genes or words.
    max_changed_constants: int = field(default=0, metadata={"stored": "unseen"})
    #: (landmark,): whether it is a row that occurred once. That row skips it, so training outliers are detected.
    is_singleton: np.ndarray | None = field(default=None, metadata={"stored": "singles"})
    #: (landmark, axis, feature), for the last landmarks: where an update spaced them widely on a manifold, offsets
    #: along these weighted tangents are discounted, which preserves the sensitivity normal to the manifold.
    tangents: np.ndarray | None = None
    #: (3, value): the lower bound, median and upper bound of each value that preprocessing removes from a row.
    removed_value_bounds: np.ndarray | None = None
    #: The baseline distribution of the row totals, if rows are normalized.
    row_totals: ColumnProfile | None = None

    @classmethod
    def fit(
        cls,
        training: TrainingSet,
        index: NeighborIndex,
        metric: str,
        landmarks_are_rows: bool = False,
    ) -> NoveltyScale:
        """Calibrate on `training`. With `landmarks_are_rows`, every search must return at least two neighbors."""
        sample, scaling = training.sample, training.scaling
        columns = ColumnProfile.from_sample(sample, scaling)

        if training.has_holdout:
            sample_indices = np.searchsorted(sample.row_numbers, training.validation_row_indices)
            random_holdout = CalibrationRows.from_offsets(
                holdout.compute_holdout_offsets(training.validation_rows, index),
                sample_indices,
                training,
                columns,
            )
        else:
            random_holdout = CalibrationRows.from_offsets(
                holdout.compute_leave_one_out_offsets(training.rows, index),
                training.sample_indices,
                training,
                columns,
            )
        block_holdout = holdout.compute_block_holdout_offsets(training.rows, index, metric)
        calibration_rows = (
            CalibrationRows.from_offsets(block_holdout, training.sample_indices, training, columns)
            if block_holdout
            else random_holdout
        )
        # Flags and constants have low variance anyway, and would mask the correlations of the other features.
        feature_mask = ~columns.is_flag if scaling.axes is None else np.ones(scaling.n_scaled_features, bool)
        squared_distances, low_variance_axes = fit_low_variance_axes(
            calibration_rows.offsets, feature_mask, block_holdout is not None
        )
        # The 99th percentile of a few hundred rows is often the 97th of all, so use a higher quantile.
        tail_probability = FALSE_ALARM_RATE * (
            1 if block_holdout else len(squared_distances) / (len(squared_distances) + _SMALL_SAMPLE_SIZE)
        )
        decile, threshold = _compute_distance_quantiles(
            squared_distances + calibration_rows.pca_residual, tail_probability
        )
        if block_holdout and training.has_holdout:
            # Training rows can be closer to the landmarks than new rows.
            holdout_threshold = compute_novelty_threshold(
                random_holdout.offsets, low_variance_axes, random_holdout.pca_residual
            )
            threshold = max(threshold, holdout_threshold)
        return cls(
            np.full(len(index.points), threshold, np.float32),
            decile / threshold,
            float(np.sqrt(np.median(compute_squared_norms(random_holdout.offsets)))),
            columns,
            holdout.estimate_theiler_window(
                training.rows, sample.row_numbers[training.sample_indices], block_holdout is not None
            ),
            low_variance_axes,
            FALSE_ALARM_RATE + random_holdout.compute_outlier_fraction(min_distance=threshold),
            _estimate_max_changed_constants(sample.rows, sample.n_valid, scaling, columns),
            _find_singletons(training) if landmarks_are_rows else None,
            removed_value_bounds=removed_values.fit_bounds(scaling, sample.rows),
            row_totals=removed_values.profile_row_totals(scaling, sample),
        )

    @property
    def max_baseline_rate(self) -> float:
        """The largest fraction of novel rows that does not indicate a change."""
        return self.baseline_novel_fraction + 2 * FALSE_ALARM_RATE

    def score_raw_values(self, scaling: Scaling, block: np.ndarray) -> np.ndarray | int:
        """Return the novelty that each raw row of `block` gains from values that the scaled rows do not contain."""
        scores = self.score_constant_columns(scaling, block)
        if self.removed_value_bounds is None:
            return scores
        return scores + self.score_removed_values(scaling, block).max(axis=1)

    def score_removed_values(self, scaling: Scaling, block: np.ndarray) -> np.ndarray:
        """Return the (row, value) scores of `removed_values.extract_values`: 0 within its bounds, else above 1."""
        if self.removed_value_bounds is None:
            return np.zeros((len(block), 0), np.float32)
        scores = removed_values.score_values(
            removed_values.extract_values(scaling, block), self.removed_value_bounds
        )
        return np.where(scores > 1, scores, 0).astype(np.float32)

    def score_constant_columns(self, scaling: Scaling, block: np.ndarray) -> np.ndarray | int:
        """Return the novelty that each raw row of `block` gains by changing columns that were constant in the fit."""
        has_changed = scaling.has_changed_constants(block)
        if has_changed is None:
            return 0
        if self.max_changed_constants:
            is_changed = scaling.find_changed_constants(block[has_changed])
            medians = self.columns.get_quantile(0.5)
            # If most columns have median 0, a nonzero constant is a setting rather than a rare gene.
            is_setting = (medians != 0) & (np.mean(medians == 0) > 0.5)
            is_setting |= self.columns.is_indicator  # an unseen category is always novel
            has_changed[has_changed] = is_changed[:, is_setting].any(axis=1) | (
                is_changed.sum(axis=1) > self.max_changed_constants
            )
        return np.float32(2) * has_changed

    def find_novel_constants(self, scaling: Scaling, block: np.ndarray) -> np.ndarray:
        """Return a (row, feature) mask of the changed constant columns, in the rows of `block` that they make novel."""
        is_novel = np.reshape(self.score_constant_columns(scaling, block) > 0, (-1, 1))
        return scaling.find_changed_constants(block) & is_novel

    def score_rows(
        self, rows: np.ndarray, neighborhoods: Neighborhoods, pca_residual: np.ndarray | None
    ) -> np.ndarray:
        """Return the novelty of scaled `rows`. `pca_residual` is the squared norm that a PCA step dropped from each."""
        squared_distances = neighborhoods.squared_distances[:, 0]
        neighbor_indices: Any = None
        if self.is_singleton is not None and not squared_distances.all():
            first_neighbors, second_neighbors = neighborhoods.truncate(2).neighbor_indices.swapaxes(0, 1)
            # Unused lanes hold arbitrary indices.
            is_self = (squared_distances == 0) & self.is_singleton.take(first_neighbors, mode="clip")
            squared_distances = np.where(is_self, neighborhoods.squared_distances[:, 1], squared_distances)
            neighbor_indices = np.where(is_self, second_neighbors, first_neighbors)
        squared_distances = neighborhoods.to_row_order(squared_distances) + (
            0 if pca_residual is None else pca_residual
        )
        if self.low_variance_axes is None and self.tangents is None and self._has_uniform_threshold:
            return np.sqrt(squared_distances) / self.thresholds[0]
        nearest = neighborhoods.to_row_order(
            neighborhoods.truncate(1).neighbor_indices[:, 0] if neighbor_indices is None else neighbor_indices
        )
        if self.low_variance_axes is not None:
            add_projections(rows, neighborhoods.index.points, nearest, self._padded_axes, squared_distances)
        if self.tangents is not None:
            _discount_tangents(rows, neighborhoods.index.points, nearest, self.tangents, squared_distances)
        return np.sqrt(squared_distances) / self.thresholds[nearest]

    @cached_property
    def _has_uniform_threshold(self) -> bool:
        return bool(np.all(self.thresholds == self.thresholds[0]))

    @cached_property
    def _padded_axes(self) -> np.ndarray:
        assert self.low_variance_axes is not None
        return as_kernel_array(
            np.pad(self.low_variance_axes, ((0, 0), (0, -self.low_variance_axes.shape[1] % LANES)))
        )


def _estimate_max_changed_constants(
    raw_rows: np.ndarray, n_rows: int, scaling: Scaling, columns: ColumnProfile
) -> int:
    """Return the Good-Turing estimate: a new row fills as many empty columns as a training row fills uniquely."""
    is_numeric = ~columns.is_indicator
    is_varying = (scaling.factor != 0) & is_numeric
    if (
        np.array_equal(is_varying, is_numeric)
        or not is_varying.any()
        or columns.is_sparse[is_varying].mean() < 0.5
    ):
        return 0
    is_filled = raw_rows != columns.get_quantile(0.5)
    singleton_counts = is_filled[:, np.count_nonzero(is_filled, axis=0) == 1].sum(axis=1)
    rank = int(n_rows * FALSE_ALARM_RATE / 4)
    return max(int(np.sort(singleton_counts)[::-1][rank]) if rank < len(singleton_counts) else 0, 1)


def _find_singletons(training: TrainingSet) -> np.ndarray:
    """Return a mask of the training rows that occur once in the sample."""
    if len(training.sample.rows) == len(training.rows) + training.has_holdout * len(training.validation_rows):
        return np.ones(len(training.rows), bool)
    hashes = hash_rows(as_kernel_array(training.sample.rows))
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[inverse[training.sample_indices]] == 1


def compute_novelty_threshold(
    offsets: np.ndarray, low_variance_axes: np.ndarray | None, squared_adjustment: np.ndarray
) -> float:
    """Return the 99th percentile of the norms of `offsets`, with `squared_adjustment` added to their squares."""
    return _compute_distance_quantiles(
        np.maximum(compute_squared_norms(offsets, low_variance_axes) + squared_adjustment, 0)
    )[1]


def _compute_distance_quantiles(
    squared_distances: np.ndarray, tail_probability: float = FALSE_ALARM_RATE
) -> tuple[float, float]:
    # A new row exceeds a Weibull plotting position with exactly the stated probability.
    decile, threshold = np.quantile(np.sqrt(squared_distances), [0.9, 1 - tail_probability], method="weibull")
    return float(decile), max(float(threshold), 1e-30)


@kernel
def _discount_tangents(
    rows: np.ndarray,
    points: np.ndarray,
    nearest: np.ndarray,
    tangents: np.ndarray,
    squared_distances: np.ndarray,
) -> None:
    """Subtract ‖(row − nearest point) · tangents‖². `tangents` belong to the last `len(tangents)` points."""
    for i in range(len(rows)):
        tangent_index = nearest[i] - len(points) + len(tangents)
        for axis in range(tangents.shape[1] if tangent_index >= 0 else 0):
            projection = 0.0
            for j in range(rows.shape[1]):
                projection += (rows[i, j] - points[nearest[i], j]) * tangents[tangent_index, axis, j]
            squared_distances[i] = max(squared_distances[i] - projection * projection, 0)
