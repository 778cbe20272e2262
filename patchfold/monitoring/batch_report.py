"""The report of a batch: its verdict, sensor outages, attributed features and change points."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from patchfold.landmark.model import Model
from patchfold.landmark.novelty.column_profile import mask_missing_values
from patchfold.landmark.novelty.novelty_scale import FALSE_ALARM_RATE
from patchfold.monitoring import feature_attribution, feature_changes
from patchfold.monitoring.batch_statistics import BatchStatistics
from patchfold.monitoring.change_point import find_change_point
from patchfold.monitoring.feature_attribution import FeatureAttribution
from patchfold.monitoring.feature_changes import FeatureChange, MonitoredFeature
from patchfold.monitoring.outages import Outage, find_continued_outages, find_new_codes, find_outages
from patchfold.monitoring.scored_rows import RowReader

_MAX_REREAD_VALUES = 1 << 22
_MAX_FEATURES_WITH_MEANS = 64
_MIN_ROWS_FOR_KIND = 20  # fewer rows cannot tell a change of level from one of variance


def build_batch_report(
    statistics: BatchStatistics,
    model: Model,
    read_rows: RowReader | None = None,
    start: int = 0,
    previous: Mapping[str, Any] | None = None,
    time_at: Callable[[int], str | None] | None = None,
) -> dict[str, Any]:
    """Return the JSON report of a batch that begins at store row `start` and follows the report `previous`."""
    return BatchAnalysis(statistics, model, read_rows, start, previous, time_at).to_json()


@dataclass(frozen=True)
class BatchAnalysis:
    """The analysis of a batch that begins at store row `first_row`. Its indices refer to the uniform sample."""

    statistics: BatchStatistics
    model: Model
    read_rows: RowReader | None
    first_row: int
    previous_report: Mapping[str, Any] | None
    read_time: Callable[[int], str | None] | None

    def to_json(self) -> dict[str, Any]:
        sample = self.statistics.uniform_sample
        fractions, shifts = self._attribute_features()
        no_data_count = self.statistics.n_rows - self.statistics.n_valid
        valid_novelty = sample.novelty[sample.novelty >= 0]
        unflagged_outage_fraction = np.mean(self._in_outage & (sample.novelty <= 1) & ~sample.in_new_group)
        features = {
            column: MonitoredFeature(self.model, column)
            for column in (*(outage.column for outage in self._outages), *fractions)
        }
        changes = self._locate_changes(features)
        outage_columns = {features[outage.column].name: outage.column for outage in self._outages}
        traced_columns = [
            *list(outage_columns.values())[: feature_attribution.MAX_REPORTED_FEATURES],
            *fractions,
        ]
        return {
            "no_data": no_data_count,
            "novel_fraction": self.statistics.n_novel / max(self.statistics.n_valid, 1),
            "alarm_fraction": min(
                float(
                    (self.statistics.n_novel + no_data_count) / self.statistics.n_rows
                    + unflagged_outage_fraction
                ),
                1,
            ),
            "new_group_rows": self.statistics.n_in_new_group,
            "median_novelty": round(float(np.median(valid_novelty)), 4) if len(valid_novelty) else None,
            "verdict": self._verdict,
            "outage": {features[outage.column].name: outage.kind for outage in self._outages},
            "features": {features[column].name: round(fraction, 3) for column, fraction in fractions.items()},
            "shifts": {
                features[column].name: round(
                    self._measure_shift(features[column], changes[column], shifts[column]), 2
                )
                for column in fractions
            },
            "since": self._describe_batch_onset(),
            "changes": {
                features[column].name: self._describe_change(features[column], change)
                for column, change in changes.items()
            },
            "traces": {
                features[column].name: feature_changes.build_trace(
                    features[column], features[column].extract_values(self._raw_rows)
                )
                for column in traced_columns
            },
            "means": self._means,
            "runs": {
                str(column): run_length for column, run_length in self._run_lengths.items() if run_length > 1
            },
        }

    @cached_property
    def _means(self) -> list[float | None] | None:
        return _compute_means(self._raw_rows) if self.model.n_features <= _MAX_FEATURES_WITH_MEANS else None

    @cached_property
    def _run_lengths(self) -> dict[int, int]:
        """By index, for each column that is all missing or constant: the rows of this and earlier such batches."""
        if self._means is None:
            return {}
        rows, previous = self._raw_rows, self.previous_report or {}
        is_continuous = np.isfinite(self.model.novelty_scale.columns.max_run_lengths)
        is_run = np.isnan(rows).all(axis=0) | ((rows == rows[0]).all(axis=0) & is_continuous)
        run_lengths = dict.fromkeys(np.flatnonzero(is_run).tolist(), self.statistics.n_rows)
        for column in run_lengths if previous.get("means") else ():
            if previous["means"][column] == self._means[column]:
                run_lengths[column] += previous.get("runs", {}).get(str(column), 1)
        return run_lengths

    @cached_property
    def _raw_rows(self) -> np.ndarray:
        return self._mask_rows(self.statistics.uniform_sample.raw_rows)

    @cached_property
    def _outages(self) -> list[Outage]:
        columns = self.model.novelty_scale.columns
        outages = find_outages(columns, self._raw_rows, self.statistics.uniform_sample.row_indices)
        outage_columns = {outage.column for outage in outages}
        run_lengths = {
            column: length for column, length in self._run_lengths.items() if column not in outage_columns
        }
        return outages + find_continued_outages(columns, self._raw_rows, run_lengths)

    @cached_property
    def _in_outage(self) -> np.ndarray:
        return np.any(
            [np.zeros(len(self._raw_rows), bool), *(outage.is_affected for outage in self._outages)], axis=0
        )

    @cached_property
    def _verdict(self) -> str:
        scale = self.model.novelty_scale
        if self._outages or not self.statistics.n_valid:
            return "outage"
        has_excess_novelty = self._exceeds_baseline_rate(self.statistics.n_novel, self.statistics.n_valid)
        if has_excess_novelty and (
            self.statistics.n_novel > self.statistics.n_valid / 4
            or self.statistics.n_above_decile > self.statistics.n_valid / 2
        ):
            return "drift"
        max_extreme_fraction = FALSE_ALARM_RATE / 10 + 2 * (scale.baseline_novel_fraction - FALSE_ALARM_RATE)
        is_spiked = self.statistics.n_extreme > self.statistics.n_valid * max_extreme_fraction
        return "outliers" if has_excess_novelty or is_spiked or self.statistics.n_in_new_group else "usual"

    @cached_property
    def _change_index(self) -> int | None:
        """The index at which a change began that lasts to the end of the batch, or None."""
        if self._verdict == "usual":
            return None
        is_anomalous = self.statistics.uniform_sample.is_novel.copy()
        for outage in self._outages:  # values that are missing at the fitted rate precede the outage
            start = self._outage_changes[outage.column].start
            is_anomalous[start:] |= outage.is_affected[start:]
        return find_change_point(is_anomalous, self.model.novelty_scale.max_baseline_rate)

    @cached_property
    def _outage_changes(self) -> dict[int, FeatureChange]:
        return {
            outage.column: feature_changes.locate_outage(
                MonitoredFeature(self.model, outage.column), self._raw_rows[:, outage.column], outage
            )
            for outage in self._outages
        }

    def _mask_rows(self, block: np.ndarray) -> np.ndarray:
        """Return the raw `block` with NaN for every missing-value code, known to the model or not."""
        raw_rows = mask_missing_values(self.model.scaling, block)
        if self.statistics.n_novel:
            raw_rows[find_new_codes(self.model, raw_rows)] = np.nan
        return raw_rows

    def _exceeds_baseline_rate(self, n_novel: int, n_rows: int) -> bool:
        scale = self.model.novelty_scale
        margin = 3 * np.sqrt(scale.baseline_novel_fraction * n_rows)
        return bool(n_novel > scale.max_baseline_rate * n_rows + margin + 1)

    def _attribute_features(self) -> FeatureAttribution:
        columns = self.model.novelty_scale.columns
        change_index = self._change_index
        if self._verdict == "usual":
            return {}, np.zeros(0)
        if attribution := feature_attribution.attribute_to_row_total(
            self.model, self.statistics.most_novel.raw_rows
        ):
            return attribution
        if self._verdict == "outage":
            return self._attribute_working_sensors()
        if change_index is not None or self._verdict == "drift" or self.statistics.n_in_new_group:
            is_novel = self.statistics.uniform_sample.is_novel
            is_mostly_novel = change_index is not None and is_novel[change_index:].mean() > 0.5
            uses_all_rows = is_mostly_novel or (
                self._verdict == "drift" and not self.statistics.n_in_new_group
            )
            shifted_rows = self._raw_rows[slice(change_index, None) if uses_all_rows else is_novel]
            attribution = feature_attribution.attribute_by_shift(
                columns, shifted_rows, feature_attribution.MIN_SHIFT_IF_NOVEL
            )
            if attribution[0]:
                return attribution
        return feature_attribution.attribute_by_distance(
            self.model, self.statistics.most_novel.raw_rows, self.statistics.most_novel.novelty
        )

    def _attribute_working_sensors(self) -> FeatureAttribution:
        """Attribute to the sensors that have no outage, measured without those that have one."""
        selection = self._in_outage if self._change_index is None else slice(self._change_index, None)
        raw_rows = self._raw_rows[selection].copy()
        raw_rows[:, [outage.column for outage in self._outages]] = np.nan
        novelty = self.model.transform_block(raw_rows).novelty
        n_scored = int(np.sum(novelty >= 0))
        if self._exceeds_baseline_rate(int(np.sum(novelty > 1)), n_scored):
            min_shift = feature_attribution.MIN_SHIFT_IF_NOVEL
        elif n_scored > len(raw_rows) / 2:
            min_shift = feature_attribution.MIN_SHIFT_IF_NORMAL
        else:
            min_shift = feature_attribution.MIN_SHIFT_IF_UNSCORED
        return feature_attribution.attribute_by_shift(self.model.novelty_scale.columns, raw_rows, min_shift)

    def _locate_changes(self, features: Mapping[int, MonitoredFeature]) -> dict[int, FeatureChange]:
        """Return the change in each of `features`, by column index."""
        novel_interval = self._change_index or 0, len(self._raw_rows)
        if self._change_index is None and len(
            novel_indices := np.flatnonzero(self.statistics.uniform_sample.is_novel)
        ):
            novel_interval = int(novel_indices[0]), int(novel_indices[-1]) + 1
        return {
            column: self._outage_changes.get(column)
            or feature_changes.locate_change(feature, feature.extract_values(self._raw_rows), novel_interval)
            for column, feature in features.items()
        }

    def _measure_shift(
        self, feature: MonitoredFeature, change: FeatureChange, attributed_shift: float
    ) -> float:
        """Return the shift within `change` if all of its rows changed, and otherwise `attributed_shift`."""
        interval = slice(change.start, change.stop)
        if change.score_values is None or self.statistics.uniform_sample.is_novel[interval].mean() <= 0.5:
            return float(attributed_shift)
        return float(
            feature.profile.compute_shifts(feature.extract_values(self._raw_rows[interval])[:, None])[0][0]
        )

    def _describe_change(self, feature: MonitoredFeature, change: FeatureChange) -> dict[str, Any]:
        """Return the JSON record of `change`. One that continues from the previous batch keeps its start."""
        kind, is_ongoing = change.kind, change.stop == len(self._raw_rows)
        previous = (self.previous_report or {}).get("changes", {}).get(feature.name)
        if previous and previous["ongoing"] and change.start == 0:
            if len(self._raw_rows) < _MIN_ROWS_FOR_KIND and {kind, previous["kind"]} == {"level", "variance"}:
                kind = previous["kind"]
            if previous["kind"] == kind:
                return {**previous, "ongoing": is_ongoing}
        if (score_values := change.score_values) is None:
            row = self._refine_onset(change.start, self._score_anomalous_rows)
        else:
            row = self._refine_onset(
                change.start, lambda raw_rows: score_values(feature.extract_values(raw_rows))
            )
        return {"kind": kind, **self._describe_row(row), "ongoing": is_ongoing}

    def _describe_batch_onset(self) -> dict[str, Any] | None:
        if self._change_index is None:
            return None
        row = self._refine_onset(self._change_index, self._score_anomalous_rows)
        if row == 0 and self.previous_report and self.previous_report["since"]:
            return self.previous_report["since"]
        return self._describe_row(row)

    def _describe_row(self, row: int) -> dict[str, Any]:
        if row not in self._times:
            self._times[row] = self.read_time and self.read_time(row)
        return {"row": self.first_row + row, "time": self._times[row]}

    def _score_anomalous_rows(self, raw_rows: np.ndarray) -> np.ndarray:
        is_anomalous = self.model.transform_block(raw_rows).novelty > 1
        for outage in self._outages:
            values = raw_rows[:, outage.column]
            is_anomalous |= np.isnan(values) if outage.kind == "dead" else values == outage.value
        return np.where(is_anomalous, 1, -0.5)

    def _refine_onset(self, sample_index: int, score_rows: Callable[[np.ndarray], np.ndarray]) -> int:
        """Return the batch row near `sample_index` from which the sum of `score_rows` is largest."""
        row_indices = self.statistics.uniform_sample.row_indices
        start = int(row_indices[max(sample_index - 2, 0)])
        stop = int(row_indices[min(sample_index + 2, len(row_indices) - 1)]) + 1
        is_complete = row_indices[-1] < len(row_indices)
        if (
            self.read_rows is None
            or not sample_index
            or is_complete
            or (stop - start) * self.model.n_features > _MAX_REREAD_VALUES
        ):
            return int(row_indices[sample_index])
        if start not in self._reread_rows:  # the sensors of one outage share their onset
            self._reread_rows.clear()
            self._reread_rows[start] = self._mask_rows(self.read_rows(start, stop))
        suffix_sums = np.cumsum(score_rows(self._reread_rows[start])[::-1])[::-1]
        if suffix_sums.max() > 0:
            return start + int(np.argmax(suffix_sums))
        return int(row_indices[sample_index])

    @cached_property
    def _times(self) -> dict[int, str | None]:
        return {}

    @cached_property
    def _reread_rows(self) -> dict[int, np.ndarray]:
        return {}


def _compute_means(raw_rows: np.ndarray) -> list[float | None]:
    counts = np.sum(~np.isnan(raw_rows), axis=0)
    return feature_changes.round_values(
        np.where(counts, np.nansum(raw_rows / np.maximum(counts, 1), axis=0), np.nan)
    )
