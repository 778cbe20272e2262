"""Mergeable scan statistics: the moments of every column, and a sample selected by a hash of the row index."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from patchfold.landmark.limits import DEFAULT_MAX_LANDMARKS
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.preprocessing.input_validation import to_float_array

#: The target number of sampled rows per landmark.
ROWS_PER_LANDMARK = 50
_MAX_SAMPLE_VALUES = 32 << 20  # independent of `memory`, so that the model is too
#: A neighbor embedding samples this many rows of up to 1,024 features, even if that exceeds the limit on values.
_NEIGHBOR_EMBEDDING_SAMPLE_ROWS = 72_000
_MAX_SCATTER_FEATURES = 4096
_STRING_DTYPE = np.dtypes.StringDType()
_LABEL_FIELDS = ("labels", "extra_labels")


@dataclass(frozen=True)
class ScanOptions:
    """The statistics and the sample size that the scan collects."""

    seed: int = 0
    max_landmarks: int = DEFAULT_MAX_LANDMARKS
    min_rows: int = 0  #: the minimum sample size, for any number of features
    needs_scatter: bool = False
    is_supervised: bool = False  #: whether labels affect the embedding
    uses_neighbor_embedding: bool = False  #: whether every sampled row may become a landmark

    def compute_sample_size(self, n_features: int) -> int:
        """Return the target number of sampled rows for an input with `n_features` columns."""
        target_rows = min(
            ROWS_PER_LANDMARK * max(self.max_landmarks, DEFAULT_MAX_LANDMARKS),
            1 << 20,
            max(
                _MAX_SAMPLE_VALUES // n_features,
                _NEIGHBOR_EMBEDDING_SAMPLE_ROWS * (n_features <= 1024) * self.uses_neighbor_embedding,
            ),
        )
        return max(target_rows, self.min_rows, 64)


class SamplingFractions(NamedTuple):
    """The sampling fraction for all rows, and a larger one for labeled rows."""

    all_rows: float
    labeled_rows: float = 0


@dataclass(frozen=True)
class Sample:
    """The statistics and sampled rows of a row range. Column statistics cover finite values only.

    The field names are the keys of a stored scan checkpoint.
    """

    n_rows: int
    n_valid: int  #: the number of rows with at least one finite value
    #: Each column's first finite value. Moments are taken about it, which avoids cancellation at large offsets.
    origin: np.ndarray
    offset: np.ndarray  #: the mean minus `origin`
    squares: np.ndarray  #: summed squared deviations from the mean
    present: np.ndarray  #: the number of finite values
    extremes: np.ndarray  #: (2, n_features): the minimum and the maximum
    repeats: np.ndarray  #: (2, n_features): the number of occurrences of each extreme
    rows: np.ndarray  #: the sampled rows, unscaled and with their missing values
    row_numbers: np.ndarray
    labels: np.ndarray | None = None
    #: The scatter matrix (n_features, n_features), if requested and no valid row has a missing value.
    scatter: np.ndarray | None = None
    n_labelled: int = 0
    #: Additional labeled rows, sampled when labels are rare. They do not affect the embedding.
    extra_rows: np.ndarray | None = None
    extra_labels: np.ndarray | None = None

    @classmethod
    def from_block(
        cls,
        block: np.ndarray,
        first_row: int,
        fraction: float | SamplingFractions,
        options: ScanOptions,
        labels: np.ndarray | None = None,
    ) -> Sample:
        """Scan `block` (n_rows, n_features), which starts at `first_row`, sampling `fraction` of its valid rows."""
        values, n_features = to_float_array(block), block.shape[1]
        origin, sums, squares = np.zeros((3, n_features))
        finite_counts, extreme_counts = np.zeros(n_features, np.int64), np.zeros((2, n_features), np.int64)
        extremes = np.repeat(np.array([[np.inf], [-np.inf]], values.dtype), n_features, axis=1)
        valid_mask = np.empty(len(values), np.bool_)
        n_valid = _accumulate_moments(
            values, origin, sums, squares, finite_counts, *extremes, *extreme_counts, valid_mask
        )
        fractions = fraction if isinstance(fraction, SamplingFractions) else SamplingFractions(fraction)
        sampled_indices = _select_row_indices(valid_mask, first_row, options.seed, fractions.all_rows)
        label_fields: dict[str, Any] = {}
        if labels is not None:
            labels = np.asarray(labels)
            has_label = valid_mask & _get_labeled_mask(labels)
            label_fields = {"labels": labels[sampled_indices], "n_labelled": int(has_label.sum())}
            if fractions.labeled_rows:
                has_label[sampled_indices] = False
                extra_indices = _select_row_indices(
                    has_label, first_row, options.seed, fractions.labeled_rows
                )
                label_fields |= {"extra_rows": block[extra_indices], "extra_labels": labels[extra_indices]}
        offset = sums / np.maximum(finite_counts, 1)
        scatter = None
        if options.needs_scatter and n_features <= _MAX_SCATTER_FEATURES and finite_counts.min() == n_valid:
            scatter = np.zeros((n_features, n_features))
            for start in range(0, len(values), 2048):
                deviations = values[start : start + 2048][valid_mask[start : start + 2048]] - origin - offset
                scatter += deviations.T @ deviations
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.maximum(squares - sums * offset, 0)
        return cls(
            *(len(values), n_valid, origin, offset, squares, finite_counts),
            extremes=extremes.astype(np.float64),
            repeats=extreme_counts,
            rows=block[sampled_indices],
            row_numbers=first_row + sampled_indices,
            scatter=scatter,
            **label_fields,
        )

    @staticmethod
    def merge(samples: Sequence[Sample]) -> Sample:
        """Merge the `samples` of consecutive row ranges, given in row order. The operation is associative."""
        if len(samples) == 1:
            return samples[0]

        def stack_field(name: str) -> np.ndarray:
            return np.array([getattr(sample, name) for sample in samples])

        def concatenate_field(name: str) -> Any:
            arrays = [values for sample in samples if (values := getattr(sample, name)) is not None]
            return np.concatenate(arrays) if arrays else None

        counts, origins, extremes = stack_field("present"), stack_field("origin"), stack_field("extremes")
        origin = np.take_along_axis(origins, np.argmax(counts > 0, axis=0)[None], 0)[0]
        means = (origins - origin + stack_field("offset")) * (counts > 0)
        offset = np.einsum("ij,ij->j", counts, means) / np.maximum(counts.sum(axis=0), 1)
        weighted_deviations = (means - offset) * np.sqrt(counts)
        merged_extremes = np.array([extremes[:, 0].min(axis=0), extremes[:, 1].max(axis=0)])
        scatters = [sample.scatter for sample in samples if sample.scatter is not None]
        return Sample(
            n_rows=sum(sample.n_rows for sample in samples),
            n_valid=sum(sample.n_valid for sample in samples),
            origin=origin,
            offset=offset,
            squares=sum(sample.squares for sample in samples)
            + np.einsum("ij,ij->j", weighted_deviations, weighted_deviations),
            present=counts.sum(axis=0),
            extremes=merged_extremes,
            repeats=np.sum(stack_field("repeats"), axis=0, where=extremes == merged_extremes),
            n_labelled=sum(sample.n_labelled for sample in samples),
            **{
                name: concatenate_field(name)
                for name in ("rows", "row_numbers", "labels", "extra_rows", "extra_labels")
            },
            scatter=sum(scatters) + weighted_deviations.T @ weighted_deviations
            if len(scatters) == len(samples)
            else None,
        )

    def select_rows(self, keep_mask: np.ndarray) -> Sample:
        """Return the sample restricted to `keep_mask`, with `n_valid` scaled in proportion."""
        return replace(
            self,
            n_valid=self.n_valid * int(keep_mask.sum()) // len(keep_mask),
            rows=self.rows[keep_mask],
            row_numbers=self.row_numbers[keep_mask],
            labels=None if self.labels is None else self.labels[keep_mask],
        )

    @property
    def is_complete(self) -> bool:
        """Whether the sample holds every valid row."""
        return self.n_valid == len(self.rows)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields as arrays for storage. String labels are encoded as JSON."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in _LABEL_FIELDS:
            # A fixed-width array would pad every label to the longest.
            if values[name] is not None and values[name].dtype.kind in "OT":
                text = json.dumps(values.pop(name).astype(_STRING_DTYPE).tolist())
                values[f"{name}_json"] = np.frombuffer(text.encode(), np.uint8)
        return {name: np.atleast_1d(value) for name, value in values.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Sample:
        """Restore a sample from the result of `to_arrays`."""
        values: dict[str, Any] = {
            name: int(array[0]) if name[:2] == "n_" else array for name, array in arrays.items()
        }
        for name in _LABEL_FIELDS:
            if f"{name}_json" in values:
                values[name] = np.array(json.loads(values.pop(f"{name}_json").tobytes()), _STRING_DTYPE)
        return cls(**values)


def draw_sample(
    scan: Callable[[Any], Sample],
    n_rows: int,
    n_features: int,
    options: ScanOptions,
    max_rows: int | None = None,
) -> Sample:
    """Return `scan(fraction)`, scanning again at a higher fraction if too few valid or labeled rows were sampled."""
    target_rows = options.compute_sample_size(n_features)
    target_rows = min(target_rows, max_rows or target_rows)
    sample = scan(target_rows / n_rows)
    is_too_small = len(sample.rows) < min(sample.n_valid, max(target_rows // 5, options.min_rows * 2 // 3))
    fraction = target_rows / (sample.n_valid if is_too_small else n_rows)
    if fraction < 1 and 0 < fraction * sample.n_labelled < target_rows // 5:
        return scan(SamplingFractions(fraction, target_rows / 2 / sample.n_labelled))
    return scan(fraction) if is_too_small else sample


def _get_labeled_mask(labels: np.ndarray) -> np.ndarray:
    """Return False where `labels` holds its dtype's missing value. Class detection handles the other markers."""
    if labels.dtype.kind in "if":
        return (labels == labels) & (labels != -1)
    return labels != "" if labels.dtype.kind in "TU" else np.ones(len(labels), bool)


def _select_row_indices(valid_mask: np.ndarray, first_row: int, seed: int, fraction: float) -> np.ndarray:
    indices = np.empty(len(valid_mask), np.int64)
    return indices[: _select_by_hash(valid_mask, first_row, seed, float(fraction), indices)]


def subsample_rows(rows: np.ndarray, max_rows: int, max_values: int, min_rows: int = 256) -> np.ndarray:
    """Return up to `max_rows` random rows in order; fewer, down to `min_rows`, to stay within `max_values`."""
    row_count = min(max_rows, max(max_values // rows.shape[1], min_rows))
    if row_count >= len(rows):
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), row_count, replace=False))]


def select_rows_by_content(rows: np.ndarray, max_rows: int, max_values: int = 0) -> np.ndarray:
    """Return as many rows as `subsample_rows` does, evenly spaced along a projection, so regardless of row order."""
    row_count = min(max_rows, max(max_values // rows.shape[1], 256))
    if row_count >= len(rows):
        return rows
    key_columns = np.nan_to_num(rows[:, :: -(-rows.shape[1] // 32)].astype(np.float64), posinf=0, neginf=0)
    order = np.argsort(
        np.einsum("ij,j->i", key_columns, np.random.default_rng(0).random(key_columns.shape[1]))
    )
    return rows[order[(2 * np.arange(row_count) + 1) * len(rows) // (2 * row_count)]]


@kernel
def _accumulate_moments(
    rows: np.ndarray,
    origin: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
    finite_counts: np.ndarray,
    minima: np.ndarray,
    maxima: np.ndarray,
    minimum_counts: np.ndarray,
    maximum_counts: np.ndarray,
    valid_mask: np.ndarray,
) -> int:
    """Accumulate the column statistics of `rows` in place, fill `valid_mask`, and return the valid row count."""
    n_features = rows.shape[1]
    for j in range(n_features):
        for i in range(len(rows)):
            if rows[i, j] - rows[i, j] == 0:
                origin[j] = rows[i, j]
                break
    n_valid = n_complete = 0
    for i in range(len(rows)):
        is_complete, is_within_extremes = True, True
        for j in range(n_features):
            is_within_extremes &= (rows[i, j] > minima[j]) & (rows[i, j] < maxima[j])
        if not is_within_extremes:  # rare, unless values repeat or are missing
            for j in range(n_features):
                value = rows[i, j] + (rows[i, j] - rows[i, j])  # infinity becomes NaN, which compares false
                is_complete &= value == value
                minimum_counts[j] = 1 if value < minima[j] else minimum_counts[j] + (value == minima[j])
                minima[j] = value if value < minima[j] else minima[j]
            for j in range(n_features):
                value = rows[i, j] + (rows[i, j] - rows[i, j])
                maximum_counts[j] = 1 if value > maxima[j] else maximum_counts[j] + (value == maxima[j])
                maxima[j] = value if value > maxima[j] else maxima[j]
        has_data = is_complete
        if is_complete:
            for j in range(n_features):
                deviation = rows[i, j] - origin[j]
                sums[j] += deviation
                squares[j] += deviation * deviation
        else:
            for j in range(n_features):
                is_finite = rows[i, j] - rows[i, j] == 0
                deviation = rows[i, j] - origin[j] if is_finite else 0.0
                sums[j] += deviation
                squares[j] += deviation * deviation
                finite_counts[j] += is_finite
                has_data |= is_finite
        valid_mask[i] = has_data
        n_valid += has_data
        n_complete += is_complete
    for j in range(n_features):
        finite_counts[j] += n_complete
    return n_valid


@kernel
def _select_by_hash(
    valid_mask: np.ndarray, first_row: int, seed: int, fraction: float, indices: np.ndarray
) -> int:
    """Write to `indices` the valid rows whose SplitMix64 hash in [0, 1) is below `fraction`; return their count."""
    count = 0
    for i in range(len(valid_mask)):
        bits = np.uint64(first_row + i + 1) * np.uint64(0x9E3779B97F4A7C15)
        bits += np.uint64(seed) * np.uint64(0xD1B54A32D192ED03)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        if valid_mask[i] and np.int64(bits >> np.uint64(11)) * 2.0**-53 < fraction:
            indices[count] = i
            count += 1
    return count
