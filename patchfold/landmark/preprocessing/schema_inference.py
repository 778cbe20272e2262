"""Inference of a schema's value decisions from the sample: missing-value codes, normalization and scaling."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.neighbors.metrics import METRICS
from patchfold.landmark.preprocessing.column_statistics import ColumnStatistics
from patchfold.landmark.preprocessing.count_selection import find_signed_columns, select_normalization
from patchfold.landmark.preprocessing.feature_schema import FeatureSchema
from patchfold.landmark.preprocessing.missing_codes import detect_codes, mask_codes
from patchfold.landmark.preprocessing.sample import Sample, select_rows_by_content
from patchfold.landmark.preprocessing.unit_detection import infer_units
from patchfold.schema import AUTO_SCALES, ColumnSchema, Schema

#: The maximum numbers of rows and of values that inference sorts.
_SUBSAMPLE_LIMITS = 4096, 1 << 19


class Preprocessing(NamedTuple):
    """The settings and the partial schema from which a `Scaling` is fitted."""

    scale: str = "auto"
    metric: str = "euclidean"
    pca: int | None = None  #: None selects the PCA step from the data, and 0 disables it
    normalize: str = "auto"
    min_pca_components: int = 4  #: of a PCA step that was selected from the data
    schema: Schema = Schema()
    feature_names: Sequence[str] | None = None

    def with_source(self, source_schema: Schema | None, feature_names: Sequence[str] | None) -> Preprocessing:
        """Return a copy with the roles that a table's reader decided. An array's declared columns are features."""
        source_schema = source_schema or Schema()
        schema = replace(self.schema, feature_dim=source_schema.feature_dim, reasons=source_schema.reasons)
        if not source_schema.columns:
            for name, column in schema.columns.items():
                if column.role not in (None, "numeric"):
                    raise PatchfoldError(
                        f"The schema gives {name!r} the role {column.role}, but only a table's columns have roles. "
                        "Remove the role, or pass a table such as a DataFrame."
                    )
            features = {
                name: replace(column, role=None, length=None) for name, column in schema.columns.items()
            }
            schema = replace(schema, columns={}, features={**features, **schema.features})
        else:
            schema = replace(schema, columns=source_schema.columns)
        return self._replace(schema=schema, feature_names=feature_names)


def infer_schema(sample: Sample, preprocessing: Preprocessing) -> Schema:
    """Return `preprocessing.schema` with every undecided value decision made from `sample`."""
    schema, metric = preprocessing.schema, METRICS[preprocessing.metric]
    if preprocessing.scale != "auto":
        schema = replace(schema, scale=preprocessing.scale)
    if preprocessing.normalize != "auto":
        schema = replace(schema, normalize=preprocessing.normalize)
    if schema.scale == "none":
        schema = _set_if_undecided(schema, "missing_values", (), "the scale none changes no value")

    def expand_schema(schema: Schema) -> FeatureSchema:
        return FeatureSchema(schema, preprocessing.feature_names, len(sample.origin))

    features = expand_schema(_infer_codes(sample, expand_schema(schema)))
    schema, rows = features.schema, mask_codes(sample.rows, features.codes)
    if metric.needs_origin or metric.discrete:
        schema = _set_if_undecided(
            schema, "scale", "none", f"the metric {preprocessing.metric} reads the values as they are"
        )
    if schema.scale not in (None, *AUTO_SCALES):
        schema = _set_if_undecided(schema, "normalize", "none", f"the scale is {schema.scale}")
    elif features.is_indicator.any():
        schema = _set_if_undecided(schema, "normalize", "none", "the table has categorical features")
    elif schema.normalize is None:
        schema = _set_if_undecided(schema, "normalize", *select_normalization(rows))
    if schema.normalize != "none":
        schema = _set_if_undecided(
            schema, "scale", "normalized", f"the column weights of the normalization {schema.normalize}"
        )
    schema = _infer_scales(sample, rows, expand_schema(schema)) if schema.scale is None else schema
    _validate_decisions(schema, features, rows, preprocessing.metric)
    return schema


def _set_if_undecided(schema: Schema, name: str, value: Any, reason: str) -> Schema:
    """Return `schema` with the field `name` set to `value` for `reason`, unless it is decided already."""
    if getattr(schema, name) is not None:
        return schema
    return replace(schema, **{name: value}, reasons={**schema.reasons, name: reason})


def _infer_codes(sample: Sample, features: FeatureSchema) -> Schema:
    """Return the schema of `features` with the codes that `sample` shows in the undecided features."""
    if features.has_decided_codes.all():
        return _set_if_undecided(features.schema, "missing_values", (), "every feature has its own")
    reasons_by_index: dict[int, dict[float, str]] = defaultdict(dict)
    rows = select_rows_by_content(sample.rows, *_SUBSAMPLE_LIMITS)
    for code, indices, reason in detect_codes(rows, sample, ~features.has_decided_codes):
        for index in indices.tolist():
            reasons_by_index[index][code] = reason
    schema = features.with_decisions(
        {
            index: ColumnSchema(
                missing_values=tuple(sorted(reasons)),
                detected=True,
                reasons={
                    "missing_values": "; ".join(f"{code:g} is {text}" for code, text in reasons.items())
                },
            )
            for index, reasons in reasons_by_index.items()
        }
    )
    return _set_if_undecided(
        schema, "missing_values", (), f"no {'other ' * bool(reasons_by_index)}feature shows a code"
    )


def _infer_scales(sample: Sample, rows: np.ndarray, features: FeatureSchema) -> Schema:
    """Return the schema of `features` with the scaling of the masked `rows` of `sample`."""
    statistics = ColumnStatistics.from_sample(sample, rows, features.find_coded_features(sample), True)
    is_undecided = statistics.is_varying & ~features.is_indicator & (features.scales == "")
    if not is_undecided.any():
        return _set_if_undecided(features.schema, "scale", "mixed-units", "no numeric feature needs a scale")
    subsample = select_rows_by_content(rows, *_SUBSAMPLE_LIMITS).compress(is_undecided, axis=1)
    ranges = np.minimum(statistics.value_range, 2 * statistics.clip_distance)
    units = infer_units(
        subsample, statistics.std[is_undecided], ranges[is_undecided], len(subsample) == sample.n_valid
    )
    decision = ColumnSchema(
        scale="peers", reasons={"scale": "its range is far from those of the other features"}
    )
    indices = np.flatnonzero(is_undecided)[np.flatnonzero(units.has_other_unit)]
    schema = features.with_decisions(dict.fromkeys(indices.tolist(), decision))
    return _set_if_undecided(schema, "scale", units.scale, units.reason)


def _validate_decisions(schema: Schema, features: FeatureSchema, rows: np.ndarray, metric: str) -> None:
    """Raise PatchfoldError if the declared decisions of `schema` contradict each other, `rows` or `metric`."""
    if schema.normalize != "none" and features.is_indicator.any():
        raise PatchfoldError(
            f"The normalization {schema.normalize} cannot apply to categorical features. "
            'Pass `normalize="none"`, or leave those columns out.'
        )
    if schema.normalize != "none" and len(signed_columns := find_signed_columns(rows)):
        raise PatchfoldError(
            f"Counts cannot be negative, but column {signed_columns[0]} holds "
            f'{np.nanmin(rows[:, signed_columns[0]]):g}. Give the raw counts, or pass `normalize="none"`.'
        )
    if schema.scale == "normalized" and schema.normalize == "none":
        raise PatchfoldError(
            'The schema\'s scale "normalized" needs a normalization. Remove the scale to have it inferred again.'
        )
    if METRICS[metric].needs_origin and schema.scale != "none":
        raise PatchfoldError(
            f'The metric {metric} depends on the origin, which the schema\'s scale "{schema.scale}" shifts. '
            'Pass `scale="none"`.'
        )
