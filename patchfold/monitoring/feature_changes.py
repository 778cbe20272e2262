"""The change in one attributed feature: its kind, the rows in which it occurs, and its trace over a batch."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from patchfold.landmark.model import Model
from patchfold.landmark.novelty.column_profile import ColumnProfile
from patchfold.landmark.novelty.removed_values import compute_row_totals
from patchfold.monitoring.outages import Outage

ROW_TOTAL_NAME = "(row total)"
_TRACE_SLICES = 48
_MAX_Z_SCORE = 4  # larger deviations are clipped, so that one spike cannot outweigh a lasting change
_MIN_VARIANCE = 0.1
#: Log likelihood ratios: the evidence for a change, and the difference at which two boundaries are distinguishable.
_MIN_EVIDENCE, _BOUNDARY_MARGIN = 12, 6

#: Maps values to their log likelihood ratios: positive where they fit the change better than the baseline.
type ValueScorer = Callable[[np.ndarray], np.ndarray]


class MonitoredFeature(NamedTuple):
    """A feature of `model`, or the row total if `column` is `model.n_features`."""

    model: Model
    column: int

    @property
    def name(self) -> str:
        """The name in reports. A one-hot indicator has that of its categorical column."""
        if self.column == self.model.n_features:
            return ROW_TOTAL_NAME
        names = self.model.feature_names
        categorical_name = self.model.novelty_scale.columns.get_categorical_column(self.column)
        return categorical_name or (names[self.column] if names else str(self.column))

    @property
    def is_indicator(self) -> bool:
        return self.model.novelty_scale.columns.get_categorical_column(self.column) is not None

    @property
    def profile(self) -> ColumnProfile:
        scale = self.model.novelty_scale
        if self.column < self.model.n_features:
            return scale.columns.select_feature(self.column)
        assert scale.row_totals is not None
        return scale.row_totals

    def extract_values(self, raw_rows: np.ndarray) -> np.ndarray:
        if self.column < self.model.n_features:
            return raw_rows[:, self.column].astype(np.float64)
        return compute_row_totals(self.model.scaling, raw_rows)


class FeatureChange(NamedTuple):
    """A change in the values [start, stop) of a sequence."""

    kind: Literal["level", "variance", "missing", "stuck"]
    start: int
    stop: int
    #: None if the feature's own values do not locate the change, as when only a correlation broke.
    score_values: ValueScorer | None


def locate_outage(feature: MonitoredFeature, values: np.ndarray, outage: Outage) -> FeatureChange:
    """Return the interval of `values` in which `outage` occurs, by a likelihood ratio against the fitted rate."""
    is_dead = outage.kind == "dead"
    baseline_rate = np.clip(feature.profile.missing_fraction[0] * is_dead, 1e-3, 0.99)
    start, stop = np.flatnonzero(outage.is_affected)[[0, -1]] + [0, 1]
    for _ in range(3):  # the interval and its rate are estimated alternately
        rate = np.clip(outage.is_affected[start:stop].mean(), 2 * baseline_rate / (1 + baseline_rate), 0.999)
        affected_score = np.log(rate / baseline_rate)
        unaffected_score = np.log((1 - rate) / (1 - baseline_rate))
        start, stop = _find_best_interval(np.where(outage.is_affected, affected_score, unaffected_score))

    def score_values(values: np.ndarray) -> np.ndarray:
        return np.where(
            np.isnan(values) if is_dead else values == outage.value, affected_score, unaffected_score
        )

    start, stop = _extend_interval(score_values(values), start, stop, 0)
    return FeatureChange("missing" if is_dead else "stuck", start, stop, score_values)


def locate_change(
    feature: MonitoredFeature, values: np.ndarray, novel_interval: tuple[int, int]
) -> FeatureChange:
    """Return the maximum-likelihood interval in which the mean or variance of `values` differs from the baseline.

    `novel_interval` holds the batch's novel rows. It is located with all features, so its start is preferred
    wherever `values` do not contradict it.
    """
    profile = feature.profile
    median = profile.get_quantile(0.5)[0]
    std = profile.compute_robust_std(np.fmax.reduce(np.abs(values - median), keepdims=True))[0]

    def compute_z_scores(values: np.ndarray) -> np.ndarray:
        return np.clip((values - median) / std, -_MAX_Z_SCORE, _MAX_Z_SCORE)

    z_scores = compute_z_scores(values)
    baseline_z_scores = compute_z_scores(profile.quantiles[3:-3, 0])
    baseline_mean = float(np.nan_to_num(baseline_z_scores.mean()))
    # A discrete or sparse feature is often constant for a while, so a fall in its variance is no evidence.
    min_variance = (
        _MIN_VARIANCE if np.isfinite(profile.max_run_lengths[0]) and not profile.is_sparse[0] else 1
    )
    start, stop = _find_changed_interval(z_scores - baseline_mean, min_variance)
    changed_z_scores = z_scores[start:stop][~np.isnan(z_scores[start:stop])]
    if not len(changed_z_scores):
        return FeatureChange("level", *novel_interval, None)
    mean = changed_z_scores.mean()
    variance = max(changed_z_scores.var(), min_variance)

    def score_values(values: np.ndarray) -> np.ndarray:
        z_scores = compute_z_scores(values)
        scores = ((z_scores - baseline_mean) ** 2 - (z_scores - mean) ** 2 / variance - np.log(variance)) / 2
        return np.clip(np.nan_to_num(scores), -_BOUNDARY_MARGIN / 2, None)

    scores = score_values(values)
    is_located = scores[start:stop].sum() >= _MIN_EVIDENCE
    start, stop = _extend_interval(scores, start, stop, novel_interval[0]) if is_located else novel_interval
    (shift,), (distance,) = profile.compute_shifts(values[start:stop, None])
    # A change of level moves the quantiles in one direction, and a change of variance in both.
    is_level = feature.is_indicator or abs(shift) > distance / 2
    return FeatureChange(
        "level" if is_level else "variance", start, stop, score_values if is_located else None
    )


def build_trace(feature: MonitoredFeature, values: np.ndarray) -> dict[str, Any]:
    """Return the baseline range of `feature`, and the mean, minimum and maximum of equal slices of `values`."""
    n_slices, profile = min(_TRACE_SLICES, len(values)), feature.profile
    starts = np.arange(n_slices) * len(values) // n_slices
    counts = np.add.reduceat(~np.isnan(values), starts, dtype=np.int64)
    return {
        "band": round_values(np.append(profile.get_quantile(0.01), profile.get_quantile(0.99))),
        "values": round_values(
            np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
        ),
        "min": round_values(np.fmin.reduceat(values, starts)),
        "max": round_values(np.fmax.reduceat(values, starts)),
    }


def round_values(values: np.ndarray) -> list[float | None]:
    """Return `values` as JSON numbers of seven digits, with None for those that are not finite."""
    return [float(f"{value:.7g}") if abs(value) < np.inf else None for value in values.tolist()]


def _find_changed_interval(z_scores: np.ndarray, min_variance: float) -> tuple[int, int]:
    """Return the interval whose normal fit has the highest likelihood ratio against a standard normal."""
    counts, sums, squares = (
        np.append(0, np.nancumsum(terms)) for terms in (~np.isnan(z_scores), z_scores, z_scores**2)
    )

    def score_intervals(starts: Any, stops: Any) -> np.ndarray:
        count, square_sum = counts[stops] - counts[starts], squares[stops] - squares[starts]
        residual = square_sum - (sums[stops] - sums[starts]) ** 2 / np.maximum(count, 1)
        variance = np.maximum(residual / np.maximum(count, 1), min_variance)
        return square_sum - residual / variance - count * np.log(variance)

    # A coarse grid gives the interval, whose ends are then optimized in turn.
    grid = np.unique(np.linspace(0, len(z_scores), 33).astype(np.int64))
    starts, stops = grid[np.array(np.triu_indices(len(grid), 1))]
    stop = stops[np.argmax(score_intervals(starts, stops))]
    for _ in range(2):
        start = np.argmax(score_intervals(np.arange(stop), stop))
        stop = start + 1 + np.argmax(score_intervals(start, np.arange(start, len(z_scores)) + 1))
    return int(start), int(stop)


def _find_best_interval(scores: np.ndarray) -> tuple[int, int]:
    """Return the non-empty interval of `scores` with the largest sum."""
    sums = np.append(0, np.cumsum(scores))
    stop = 1 + int(np.argmax(sums[1:] - np.minimum.accumulate(sums[:-1])))
    return int(np.argmin(sums[:stop])), stop


def _extend_interval(scores: np.ndarray, start: int, stop: int, preferred_start: int) -> tuple[int, int]:
    """Move `start` to `preferred_start`, and `stop` to the end, unless `scores` distinguish them."""
    sums = np.append(0, np.cumsum(scores))
    if preferred_start < stop and sums[preferred_start] - sums[start] < _BOUNDARY_MARGIN:
        start = preferred_start
    return start, len(scores) if sums[stop] - sums[-1] < _BOUNDARY_MARGIN else stop
