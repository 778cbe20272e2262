"""Conversion between a schema, which describes columns, and arrays with one element per feature."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.input_validation import format_names
from patchfold.landmark.preprocessing.missing_codes import match_codes, to_float32, to_shortest_float
from patchfold.landmark.preprocessing.sample import Sample
from patchfold.schema import ColumnSchema, Schema

#: More features than this with one decision are recorded as index ranges, in one entry.
_MAX_NAMED_FEATURES = 8


class FeatureSchema:
    """The decisions of `schema` for each feature. `features` overrides `columns`, which overrides the top level."""

    def __init__(self, schema: Schema, feature_names: Sequence[str] | None, n_features: int) -> None:
        self.schema, self.feature_names, self.n_features = schema, feature_names, n_features
        #: The feature indices of each table column that has any.
        self.column_indices: dict[str, np.ndarray] = {}
        stop = 0
        for name, column in schema.columns.items():
            start, stop = stop, stop + len(column.list_feature_names(name))
            if stop > start:
                self.column_indices[name] = np.arange(start, stop)
        self.is_indicator = np.zeros(n_features, bool)
        for _, indices in self.iter_categorical_columns():
            self.is_indicator[indices] = True
        #: Each feature's own scale, or "" for the schema's.
        self.scales = np.full(n_features, "", object)
        self.is_detected = np.zeros(n_features, bool)
        self.has_decided_codes = self.is_indicator | (schema.missing_values is not None)
        entries = [
            (ColumnSchema(missing_values=schema.missing_values), np.arange(n_features)),
            *((schema.columns[name], indices) for name, indices in self.column_indices.items()),
            *((entry, self._resolve_key(key)) for key, entry in schema.features.items()),
        ]
        codes = np.full((max(len(entry.missing_values or ()) for entry, _ in entries), n_features), np.nan)
        for entry, indices in entries:
            if entry.scale:
                self.scales[indices] = entry.scale
            if entry.missing_values is not None:
                codes[:, indices] = np.nan
                codes[: len(entry.missing_values), indices] = np.reshape(entry.missing_values, (-1, 1))
                self.is_detected[indices], self.has_decided_codes[indices] = bool(entry.detected), True
        codes[:, self.is_indicator] = np.nan
        #: float32 (n_codes, n_features), padded with NaN; None if there are none.
        self.codes = None if np.isnan(codes).all() else to_float32(codes)

    def iter_categorical_columns(self) -> Iterator[tuple[ColumnSchema, np.ndarray]]:
        """Yield each categorical column with the indices of its indicators."""
        for name, indices in self.column_indices.items():
            if self.schema.columns[name].role == "categorical":
                yield self.schema.columns[name], indices

    def iter_found_codes(self, sample: Sample) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each code that occurs in `sample`, with the indices of the features in which it does."""
        if self.codes is None:
            return
        is_found = np.array(
            [
                match_codes(sample.rows, codes).any(axis=0) | match_codes(sample.extremes, codes).any(axis=0)
                for codes in self.codes[:, None]
            ]
        )
        for code in np.unique(self.codes[is_found]):
            yield to_shortest_float(code), np.flatnonzero((is_found & (self.codes == code)).any(axis=0))

    def find_coded_features(self, sample: Sample) -> np.ndarray:
        """Return the mask of the features in which a code occurs in `sample`."""
        has_codes = np.zeros(self.n_features, bool)
        for _, indices in self.iter_found_codes(sample):
            has_codes[indices] = True
        return has_codes

    def with_decisions(self, decisions: Mapping[int, ColumnSchema]) -> Schema:
        """Return the schema with `decisions`, by feature index, added to their columns or else to `features`."""
        columns, features = dict(self.schema.columns), dict(self.schema.features)
        scalar_names = {
            int(indices[0]): name for name, indices in self.column_indices.items() if len(indices) == 1
        }
        indices_by_decision = defaultdict(list)
        for index, decision in sorted(decisions.items()):
            if index in scalar_names:
                columns[scalar_names[index]] = merge_columns(columns[scalar_names[index]], decision)
            else:
                indices_by_decision[decision].append(index)
        for decision, indices in indices_by_decision.items():
            names = [self.feature_names[index] for index in indices] if self.feature_names else []
            is_named = 0 < len(names) <= _MAX_NAMED_FEATURES and all(
                len(self._indices_by_name[name]) == 1 for name in names
            )
            for key in names if is_named else [self._format_ranges(indices)]:
                features[key] = merge_columns(features.get(key, ColumnSchema()), decision)
        return replace(self.schema, columns=columns, features=features)

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.feature_names or ()):
            indices_by_name.setdefault(name, []).append(index)
        return indices_by_name

    def _format_ranges(self, indices: Sequence[int]) -> str:
        """Return the ascending `indices` as a key such as "0-9,12". A trailing comma distinguishes it from a name."""
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        key = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        return f"{key}," if key in self._indices_by_name else key

    def _resolve_key(self, key: str) -> np.ndarray:
        """Return the feature indices that `key` selects: a feature's name, or inclusive ranges of indices."""
        if key in self._indices_by_name:
            return np.array(self._indices_by_name[key])
        if re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*,?", key):
            bounds = [
                (int(first), int(last or first)) for first, last in re.findall(r"(\d+)(?:-(\d+))?", key)
            ]
            if all(first <= last < self.n_features for first, last in bounds):
                return np.concatenate([np.arange(first, last + 1) for first, last in bounds])
        names_text = f", or one of {format_names(self.feature_names)}" if self.feature_names else ""
        raise PatchfoldError(
            f"The schema names {key!r:.80}, which is not a feature of the input. "
            f"Give indices from 0 to {self.n_features - 1}{names_text}."
        )


def merge_columns(base: ColumnSchema, update: ColumnSchema) -> ColumnSchema:
    """Return `base` with the decided fields and the reasons of `update`."""
    decided_fields = {name: value for name, value in vars(update).items() if value is not None}
    return replace(replace(base, **decided_fields), reasons={**base.reasons, **update.reasons})
