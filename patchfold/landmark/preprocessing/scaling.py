"""Preprocessing of raw rows into the space in which neighbors are searched."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.serialization import Stored
from patchfold.landmark.numerics.simd import aligned_empty
from patchfold.landmark.preprocessing.counts import CountNormalization
from patchfold.landmark.preprocessing.imputation import Imputer
from patchfold.landmark.preprocessing.input_validation import to_float_array
from patchfold.landmark.preprocessing.missing_codes import mask_codes, match_codes
from patchfold.landmark.preprocessing.sample import Sample

_MAX_SCALED_VALUE = 1e15  # scaled values are clipped here, so that squared distances fit float32


class ScaledRows(NamedTuple):
    #: (row, feature) float32. An invalid row holds NaN, unless detected codes alone make it invalid.
    rows: np.ndarray
    is_valid: np.ndarray  #: False for a row with no data, or with too many missing values to impute
    pca_residual: np.ndarray | None  #: the squared norm that the PCA step discarded from each row


@dataclass(frozen=True)
class Scaling(Stored, kind="scaling"):
    """The fitted preprocessing steps.

    In order: sentinels become NaN; counts are normalized; (x − shift) · factor is clipped to ± `limits`; missing
    values are imputed; rows are projected on `axes`, if any; and rows are normalized for the cosine metric.
    """

    shift: np.ndarray
    factor: np.ndarray  #: 0 for a constant or mostly missing column, which the embedding ignores
    mean: np.ndarray
    axes: np.ndarray | None = None
    unit_length: bool = False
    #: correlation is the cosine of mean-centered rows
    center_rows: bool = field(default=False, metadata={"stored": "centre_rows"})
    limits: np.ndarray | None = None  #: finite for counts and for columns that had outliers
    scale: str | None = None  #: the closest value of the `scale` setting; None for centering only
    sentinels: np.ndarray | None = None  #: (sentinel, feature), padded with NaN
    #: The indices of the columns whose `sentinels` were detected rather than declared.
    detected_code_columns: np.ndarray | None = None
    indicator_columns: np.ndarray | None = None  #: the indices of the one-hot features of categorical columns
    counts: CountNormalization | None = None
    #: indices of the mostly missing columns, whose values are ignored
    mostly_missing_columns: np.ndarray | None = field(default=None, metadata={"stored": "dead"})
    #: the variation of each constant column that is due to rounding
    rounding_noise: np.ndarray | None = field(default=None, metadata={"stored": "jitter"})
    imputer: Imputer | None = None  #: if None, a row with a missing value is invalid
    #: for the summary, with columns by index
    fit_metadata: dict[str, Any] = field(default_factory=dict, metadata={"stored": "decided"})
    #: The JSON of the schema that this was fitted from; None in a model from a store of format 1 or 2.
    schema_json: dict[str, Any] | None = None

    def apply(self, block: np.ndarray) -> ScaledRows:
        """Apply all steps to `block`, of shape (n_rows, n_features)."""
        return self.apply_and_count_missing(block)[0]

    def apply_and_count_missing(self, block: np.ndarray) -> tuple[ScaledRows, np.ndarray]:
        """Return the result of `apply`, and the number of missing values in each row."""
        rows, is_valid, missing_counts = self._scale_and_impute(block)
        if self.is_affine_by_column:
            return ScaledRows(rows, is_valid, None), missing_counts
        projected_rows = np.empty((len(rows), self.n_scaled_features), np.float32)
        pca_residual = np.empty(len(rows), np.float32)
        batch_rows = max(1, (1 << 19) // rows.shape[1])
        with np.errstate(invalid="ignore"):
            for start in range(0, len(rows), batch_rows):
                batch = slice(start, start + batch_rows)
                projected_rows[batch], pca_residual[batch] = self._project_and_normalize(
                    rows[batch].astype(np.float64)
                )
        scaled_rows = ScaledRows(projected_rows, is_valid, None if self.axes is None else pca_residual)
        return scaled_rows, missing_counts

    def apply_float64(self, block: np.ndarray) -> np.ndarray:
        """Return the scaled rows of a `block` of valid rows in float64. Rounded to float32 they equal `apply`'s."""
        if not self.is_affine_by_column:
            return self.apply(block).rows.astype(np.float64)
        values = self._mask_and_normalize(block)
        with np.errstate(invalid="ignore"):
            rows = np.clip((values - self.shift) * self.factor, -self._clip_limits, self._clip_limits)
        is_finite = np.isfinite(values)
        return rows if is_finite.all() else np.where(is_finite, rows, self.scale_and_impute(block))

    def scale_and_impute(self, block: np.ndarray) -> np.ndarray:
        """Return scaled and imputed rows, before the PCA step and row normalization."""
        return self._scale_and_impute(block)[0]

    def scale_features(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return scaled rows with NaN for missing values, and the number of those in each row."""
        rows, missing_counts = aligned_empty(block.shape), np.empty(len(block), np.uint32)
        values, limits = self._mask_and_normalize(block), self._clip_limits
        _scale_rows(values, self.shift, self.factor, limits, self._fill_values, rows, missing_counts)
        return rows, missing_counts

    def find_missing_values(self, block: np.ndarray) -> np.ndarray:
        """Return a mask of the NaN, infinite and sentinel values of `block`, outside mostly missing columns."""
        return ~np.isfinite(self._mask_and_normalize(block)) & np.isnan(self._fill_values)

    def select_valid_rows(self, sample: Sample) -> tuple[Sample, np.ndarray]:
        """Return `sample` without the rows that cannot be imputed reliably, and the remaining rows scaled."""
        rows, is_valid, _ = self.apply(sample.rows)
        if self.sentinels is not None or self.counts is not None:
            sample = replace(sample, scatter=None)  # the scatter matrix was computed from raw values
        return (sample, rows) if is_valid.all() else (sample.select_rows(is_valid), rows[is_valid])

    def invert(self, rows: np.ndarray) -> np.ndarray:
        """Convert scaled `rows` back to raw units. Discarded components are lost, and counts have the common total."""
        rows = rows if self.axes is None else rows @ self.axes.T
        rows = self.shift + rows / np.where(self.factor > 0, self.factor, np.inf)
        if self.mostly_missing_columns is not None:
            rows[..., self.mostly_missing_columns] = np.nan
        return rows if self.counts is None else self.counts.invert(rows)

    def find_changed_constants(self, block: np.ndarray) -> np.ndarray:
        """Return a mask of the values of `block` that differ from their column's constant training value."""
        is_changed = np.zeros(block.shape, bool)
        is_changed[:, self._constant_columns] = self._compare_with_constants(block)
        return is_changed

    def has_changed_constants(self, block: np.ndarray) -> np.ndarray | None:
        """Return for each row whether it differs in a constant column, or None if no column is constant."""
        return np.any(self._compare_with_constants(block), axis=1) if len(self._constant_columns) else None

    def with_varying_columns(self, block: np.ndarray) -> Scaling:
        """Return a copy with a nonzero factor for each constant column that varies in `block`."""
        is_changed = self.find_changed_constants(block)
        is_varying, factor = is_changed.any(axis=0), self.factor.copy()
        squared_deviations = (self._mask_and_normalize(block)[:, is_varying] - self.mean[is_varying]) ** 2
        rms_deviations = np.sqrt(np.mean(squared_deviations, axis=0, where=is_changed[:, is_varying]))
        factor[is_varying] = 1 / rms_deviations if self.scale == "standard" else 1
        return replace(self, factor=factor)

    def summarize(self, feature_names: Sequence[str] | None) -> dict[str, Any]:
        """Return the non-empty preprocessing entries of the summary. Columns are indices if `feature_names` is None."""

        def get_column_names(indices: Any) -> list[Any]:
            indices = () if indices is None else indices
            return [feature_names[index] if feature_names else int(index) for index in indices]

        constant_columns = self._constant_columns
        if self.indicator_columns is not None:
            constant_columns = np.setdiff1d(constant_columns, self.indicator_columns)
        entries = {
            "scale": self.scale,
            "scale_reason": self.fit_metadata.get("scale_reason"),
            "rescaled_columns": get_column_names(self.fit_metadata.get("rescaled_columns", ())),
            "normalized_total": self.counts and self.counts.total,
            "pca_components": self.axes is not None and self.n_scaled_features,
            "dead_columns": get_column_names(self.mostly_missing_columns),
            "constant_columns": self.scale and get_column_names(constant_columns),
            "sentinels": [
                sentinel | {"columns": get_column_names(sentinel["columns"])}
                for sentinel in self.fit_metadata.get("sentinels", ())
            ],
            "clipped_columns": get_column_names(
                () if self.counts else np.flatnonzero(self._clip_limits < _MAX_SCALED_VALUE)
            ),
            "rows_with_gaps": self.fit_metadata.get("rows_with_gaps"),
        }
        return {key: value for key, value in entries.items() if value}

    @property
    def is_affine_by_column(self) -> bool:
        return self.axes is None and not self.unit_length and not self.center_rows

    @property
    def origin(self) -> np.ndarray:
        """The origin of the requested `scale` in the scaled space, which may be centered differently."""
        center = self.mean * (self.scale != "none")
        return replace(self, counts=None, sentinels=None).apply_float64(center[None])[0]

    @property
    def n_scaled_features(self) -> int:
        return len(self.shift) if self.axes is None else self.axes.shape[1]

    @cached_property
    def _clip_limits(self) -> np.ndarray:
        return np.minimum(
            np.full(len(self.shift), _MAX_SCALED_VALUE), np.inf if self.limits is None else self.limits
        )

    @cached_property
    def _fill_values(self) -> np.ndarray:
        """The replacement of a missing value per column: 0 in a mostly missing column, else NaN."""
        fill_values = np.full(len(self.shift), np.nan)
        if self.mostly_missing_columns is not None:
            fill_values[self.mostly_missing_columns] = 0
        return fill_values

    @cached_property
    def _constant_columns(self) -> np.ndarray:
        return np.flatnonzero((self.factor == 0) & np.isnan(self._fill_values))

    def _mask_and_normalize(self, block: np.ndarray) -> np.ndarray:
        values = mask_codes(block, self.sentinels)
        return values if self.counts is None else to_float_array(self.counts.apply(values))

    def _scale_and_impute(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the imputed scaled rows, their validity mask and their missing value counts."""
        rows, missing_counts = self.scale_features(block)
        if self.imputer is None or not missing_counts.any():
            return rows, missing_counts == 0, missing_counts
        is_valid = self.imputer.fill(rows, missing_counts)
        if self.detected_code_columns is not None and not is_valid.all():
            # Detection is a guess, so it must not cost a row its coordinates: its codes become column means.
            assert self.sentinels is not None
            invalid_rows, columns = rows[~is_valid], self.detected_code_columns
            is_code = match_codes(block[np.ix_(~is_valid, columns)], self.sentinels[:, columns])
            invalid_rows[:, columns] = np.where(is_code, self.imputer.mean[columns], invalid_rows[:, columns])
            self.imputer.fill(invalid_rows, np.isnan(invalid_rows).sum(axis=1, dtype=np.uint32))
            rows[~is_valid] = invalid_rows
        return rows, is_valid, missing_counts

    def _compare_with_constants(self, block: np.ndarray) -> np.ndarray:
        """Return the mask of changed values, with shape (n_rows, n_constant_columns)."""
        constants = self.mean[self._constant_columns]
        tolerance = 1e-6 * np.abs(constants) + (
            0 if self.rounding_noise is None else 4 * self.rounding_noise[self._constant_columns]
        )
        if self.counts is None:
            sentinels = None if self.sentinels is None else self.sentinels[:, self._constant_columns]
            values = mask_codes(block[:, self._constant_columns], sentinels)
        else:
            values = self._mask_and_normalize(block)[:, self._constant_columns]
        return np.isfinite(values) & (np.abs(values - constants) > tolerance)

    def _project_and_normalize(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Center, project and normalize float64 `rows` as configured. Return them with their PCA residuals."""
        if self.center_rows:
            rows = rows - rows.mean(axis=1, keepdims=True)
        input_squared_norms = output_squared_norms = np.einsum("ij,ij->i", rows, rows)
        if self.axes is not None:
            # BLAS rounding depends on the batch, and float32 would preserve that error where the exact value
            # is 0. Adding and subtracting a large offset rounds to nine digits of the row's norm.
            rounding_offset = np.ldexp(1.0, np.frexp(np.sqrt(input_squared_norms))[1] + 22)[:, None]
            rows = rows @ self.axes + rounding_offset - rounding_offset
            output_squared_norms = np.einsum("ij,ij->i", rows, rows)
        pca_residual = np.maximum(input_squared_norms - output_squared_norms * (1 + 1e-6), 0)
        if not self.unit_length:
            return rows, pca_residual
        norms = np.sqrt(np.where(output_squared_norms > 0, output_squared_norms, 1))
        return rows / norms[:, None], pca_residual / np.where(input_squared_norms > 0, input_squared_norms, 1)


@kernel
def _scale_rows(
    rows: np.ndarray,
    shift: np.ndarray,
    factor: np.ndarray,
    limits: np.ndarray,
    fill_values: np.ndarray,
    out: np.ndarray,
    missing_counts: np.ndarray,
) -> None:
    """Write clipped (rows − shift) · factor to `out`, with `fill_values` for non-finite inputs, and count the NaNs."""
    for i in range(len(rows)):
        is_finite = True
        for j in range(rows.shape[1]):
            is_finite &= rows[i, j] - rows[i, j] == 0
            out[i, j] = min(max((rows[i, j] - shift[j]) * factor[j], -limits[j]), limits[j]) + 0.0
        missing_count = 0
        if not is_finite:
            for j in range(rows.shape[1]):
                is_missing = rows[i, j] - rows[i, j] != 0
                out[i, j] = fill_values[j] if is_missing else out[i, j]
                missing_count += is_missing & (fill_values[j] != 0)
        missing_counts[i] = missing_count
