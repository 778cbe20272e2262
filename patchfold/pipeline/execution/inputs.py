"""Opening inputs, including Dask arrays, and describing them for a store's attributes."""

import os
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xxhash

from patchfold.errors import PatchfoldError, UsageError
from patchfold.landmark.preprocessing.input_validation import ImputabilityCheck, to_numeric_array
from patchfold.pipeline.execution.plan import Span
from patchfold.storage.fs.location import Location
from patchfold.storage.sources import ReadOptions, Source, open_source
from patchfold.storage.sources.arrays.array_selection import open_arrays
from patchfold.storage.sources.base import Grid
from patchfold.storage.sources.boxes import ArrayInfo
from patchfold.storage.sources.composite import SourceWrapper
from patchfold.storage.sources.windows import get_sample_features, get_samples
from patchfold.storage.store.attributes import Attributes

if TYPE_CHECKING:
    from patchfold.landmark.model import Model

_DEFAULT_READ_OPTIONS = ReadOptions()
#: The number of chunks hashed into a Dask array's fingerprint. Hashing all would take an extra pass.
_FINGERPRINT_CHUNK_COUNT = 4
_FORMAT_INDEPENDENT_OPTIONS = ("primary_key", "window", "stride", "series")


def open_input(
    inputs: Any,
    options: ReadOptions = _DEFAULT_READ_OPTIONS,
    *,
    labels: Any = None,
    features: Sequence[str] | None = None,
    can_impute: ImputabilityCheck | None = None,
    order: Sequence[str | None] = (),
) -> Source:
    """Open `inputs` as `open_source` does, but keep Dask arrays lazy."""
    if isinstance(inputs, list | tuple) and len(inputs) == 1 and is_dask_array(inputs[0]):
        inputs = inputs[0]
    if is_dask_array(inputs):
        return DaskSource(inputs, options, labels, features)
    if isinstance(inputs, list | tuple) and any(map(is_dask_array, inputs[:1000])):
        item_options = ReadOptions(feature_dim=options.feature_dim)
        inputs = [DaskSource(item, item_options) if is_dask_array(item) else item for item in inputs]
    return open_source(inputs, options, labels=labels, features=features, can_impute=can_impute, order=order)


def open_for_model(
    inputs: Any, model: Model, options: ReadOptions = _DEFAULT_READ_OPTIONS, labels: Any = None
) -> Source:
    """Open `inputs` with the features of `model`, in the model's order."""
    features, n_features = get_sample_features(model.feature_names, model.n_features, options.window)
    source = open_input(
        inputs,
        replace(options, schema=options.schema or model.schema),
        labels=labels,
        features=features,
        can_impute=lambda is_missing: model.can_impute(is_missing.repeat(options.window or 1)),
    )
    if source.n_features != n_features:
        raise PatchfoldError(
            f"The model was fitted on {n_features} features, but {source.name} has "
            f"{source.n_features}. Give rows with the same features."
        )
    return source


def open_as_recorded(
    inputs: Any, model: Model, recorded: Attributes, explicit_options: ReadOptions, labels: Any = None
) -> tuple[Source, ReadOptions]:
    """Open `inputs` with a store's `recorded` read options as defaults; return the source and the options used."""
    recorded_options = {
        name: value
        for name, value in recorded.read_options.items()
        if getattr(explicit_options, name) is None
    }
    try:
        options = replace(
            explicit_options, **{name: value for name, value in recorded_options.items() if name != "keep"}
        )
        source = open_for_model(inputs, model, options, labels)
    except UsageError:  # the recorded options apply to another input format
        options = replace(
            explicit_options,
            **{
                name: value for name, value in recorded_options.items() if name in _FORMAT_INDEPENDENT_OPTIONS
            },
        )
        source = open_for_model(inputs, model, options, labels)
    # AnnData's obs and a data frame's default index are read only on request, and a new input may lack them.
    recorded_columns = recorded_options.get("keep") or ()
    label_column = recorded.label_column if labels is None else None
    index_column = "index" if "index" in recorded.columns else None
    for name in filter(None, dict.fromkeys([*recorded_columns, label_column, index_column])):
        extended_options = replace(options, keep=(*(options.keep or ()), name))
        if name not in source.metadata_dtypes:
            with suppress(PatchfoldError):
                source, options = open_for_model(inputs, model, extended_options, labels), extended_options
        elif name in recorded_columns:
            options = extended_options
    return source, options


def describe_input(source: Source, options: ReadOptions, labels: Any = None) -> dict[str, Any]:
    """Return the store attributes that identify `source`, used to resume a run and to reopen the input."""
    has_labels_file = isinstance(labels, str | os.PathLike) and labels != source.label_column
    return {
        "read_options": options.to_json(),
        "labels_file": str(Location.from_path(labels)) if has_labels_file else None,
        "label_column": source.label_column,
        "sources": [
            {"location": part.location, "rows": part.n_rows, "fingerprint": part.fingerprint()}
            for part in get_samples(source).parts
        ],
        "grid_fingerprint": source.grid and _compute_grid_fingerprint(source.grid),
        "n_features": source.n_features,
        "feature_names": source.feature_names,
    }


def _compute_grid_fingerprint(grid: Grid) -> str:
    variables = {name: variable.values.tolist() for name, variable in sorted(grid.variables.items())}
    return xxhash.xxh3_64_hexdigest(repr((grid.dims, [*map(int, grid.shape)], variables)).encode())


def is_dask_array(candidate: Any) -> bool:
    """Return whether `candidate` is a Dask array, without importing Dask."""
    return "dask.array" in sys.modules and isinstance(candidate, sys.modules["dask.array"].Array)


def fill_masked_values(array: Any) -> Any:
    """Return the Dask `array` with dense chunks and NaN for masked values: concatenating chunks can drop masks.

    Every chunk is converted, because the array's meta need not reveal masked or sparse chunks.
    """
    from dask.array.utils import meta_from_array

    is_masked = np.ma.isMaskedArray(meta_from_array(array))
    dtype = np.promote_types(array.dtype, np.float32) if is_masked else array.dtype
    return array.map_blocks(to_numeric_array, meta=np.empty((0,) * array.ndim, dtype))


class DaskSource(SourceWrapper):
    """A Dask array as a source. Its chunks become dependencies of a pass's tasks, so workers compute them."""

    def __init__(
        self, array: Any, options: ReadOptions, labels: Any = None, features: Sequence[str] | None = None
    ) -> None:
        import dask.array as da

        self._name, array = array.name, fill_masked_values(array)
        if np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
        field_source = open_arrays(
            {"": ArrayInfo(array, fingerprint=self._compute_fingerprint)}, options, None, ""
        )
        super().__init__(open_source(field_source, options, labels=labels, features=features))
        array = da.moveaxis(array, int(-1 if options.feature_dim is None else options.feature_dim), -1)
        self._rows = array if array.ndim == 2 else array.reshape(-1, self.n_features)
        self.chunk_rows = max(self._rows.chunks[0])
        self.read_bytes = 2 * self.chunk_rows * self.n_features * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        return SpanSource(0, self._rows[start:stop].compute(), {}).read(0, stop - start)

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        for rows in Source.iter_blocks(self, start, stop, max(max_bytes, self.read_bytes // 2)):
            yield from SpanSource(0, rows, {}).iter_blocks(0, len(rows), max_bytes)

    def build_task_batch(self, spans: Sequence[Span]) -> list[tuple[Span, Any]]:
        """Return each of `spans` paired with a `Delayed` that evaluates to its `SpanSource`."""
        import dask

        chunks = []
        row_offsets = np.cumsum([0, *(stop - start for start, stop in spans)])
        for _, group in groupby(enumerate(spans), lambda item: item[1].start - row_offsets[item[0]]):
            contiguous_spans = [span for _, span in group]
            rows = self._rows[contiguous_spans[0].start : contiguous_spans[-1].stop]
            chunks += list(
                rows.rechunk((tuple(stop - start for start, stop in contiguous_spans), -1))
                .to_delayed()
                .ravel()
            )
        build_source = dask.delayed(SpanSource)
        return [
            (
                span,
                build_source(
                    span.start,
                    chunk,
                    self.read_metadata_columns(*span),
                    self.label_column,
                    dask_key_name=f"patchfold-read-{uuid.uuid4().hex}",
                ),
            )
            for span, chunk in zip(spans, chunks, strict=True)
        ]

    def _compute_fingerprint(self) -> str:
        """Hash the array's Dask name, which identifies the computation, with its Zarr inputs and a few chunks."""
        import dask

        chunk_offsets = np.cumsum([0, *self._rows.chunks[0]])
        chunk_indices = np.linspace(0, len(chunk_offsets) - 2, _FINGERPRINT_CHUNK_COUNT).astype(int)
        row_chunks = [
            self._rows[chunk_offsets[index] : chunk_offsets[index + 1]].rechunk(-1)
            for index in sorted(set(chunk_indices))
        ]
        digests = dask.compute(
            *(dask.delayed(_hash_block)(chunk.to_delayed().item()) for chunk in row_chunks)
        )
        layers = sorted(self._rows.dask.layers.items())
        input_arrays = [
            value for name, layer in layers if name.startswith("original-") for value in layer.values()
        ]
        zarr_fingerprints = [
            open_source(input_array).fingerprint()
            for input_array in input_arrays
            if type(input_array).__module__.startswith("zarr") and len(getattr(input_array, "shape", ())) > 1
        ]
        return xxhash.xxh3_128_hexdigest(repr((self._name, digests, zarr_fingerprints)).encode())


def _hash_block(block: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(block).data)


class SpanSource(SourceWrapper):
    """The rows of one task, held in memory and addressed by their row indices in the full input."""

    def __init__(
        self, first_row: int, rows: Any, metadata: Mapping[str, np.ndarray], label_column: str | None = None
    ) -> None:
        super().__init__(open_source(rows))
        self._first_row, self._metadata, self.label_column = first_row, metadata, label_column
        self.metadata_dtypes = {name: values.dtype for name, values in metadata.items()}

    @classmethod
    def from_source(cls, source: Source, span: Span) -> Self:
        return cls(span.start, source.read(*span), source.read_metadata_columns(*span), source.label_column)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._inner.read(start - self._first_row, stop - self._first_row)

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        return self._inner.iter_blocks(start - self._first_row, stop - self._first_row, max_bytes)

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        rows = slice(start - self._first_row, stop - self._first_row)
        return {name: values[rows] for name, values in self._metadata.items()}
