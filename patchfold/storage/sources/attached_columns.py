"""Metadata columns that are stored apart from the features: labels, metadata tables and cell names."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.base import FLOAT64_INTEGER_LIMIT, TEXT_DTYPE, Source
from patchfold.storage.sources.boxes import ArrayInfo, Box, Sliceable, iter_range_boxes
from patchfold.storage.sources.cf_decoding import CfDecoder
from patchfold.storage.sources.composite import SourceWrapper, concatenate_sources


class SourceWithColumns(SourceWrapper):
    """A source with additional metadata `columns`, in which its rows start at `row_offset`."""

    def __init__(
        self, inner: Source, columns: Mapping[str, Sliceable], label: str | None, row_offset: int = 0
    ) -> None:
        super().__init__(inner)
        self._columns, self._row_offset, self.label_column = columns, row_offset, label
        added_dtypes = {
            name: TEXT_DTYPE if column.dtype.kind in "OSUT" else column.dtype.newbyteorder("=")
            for name, column in columns.items()
        }
        self.metadata_dtypes = {**inner.metadata_dtypes, **added_dtypes}

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        columns = self._inner.read_metadata_columns(start, stop)
        for name, column in self._columns.items():
            dtype = self.metadata_dtypes[name]
            with translate_read_errors(f"column {name!r} of {self.name}"):
                boxes = iter_range_boxes(column.shape, self._row_offset + start, self._row_offset + stop)
                blocks = [np.asarray(column[box]).astype(dtype).ravel() for box in boxes]
            columns[name] = np.concatenate([np.empty(0, dtype), *blocks])
        return columns

    def fingerprint(self) -> str:
        return self._inner.fingerprint() + self.hash_metadata_columns()


class _DecodedArray:
    def __init__(self, field: ArrayInfo) -> None:
        self._array = field.array
        self._decoding = CfDecoder.from_attrs(field.array.dtype, field.attrs, "the labels")
        self.shape, self.dtype = field.array.shape, self._decoding.dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        return self._decoding(np.asarray(self._array[box]))


def decode_labels(field: ArrayInfo) -> Sliceable:
    """Return the labels in `field`, with NaN for a declared fill value."""
    return _DecodedArray(field) if field.array.dtype.kind in "iuf" else field.array


def check_labels(source: Source, labels: Sliceable, name: str) -> None:
    """Raise PatchfoldError unless `labels` has one number, string or time per row of `source`."""
    shape = tuple(size for size in labels.shape if size != 1)
    allowed_shapes = [(source.n_rows,), source.grid.shape] if source.grid else [(source.n_rows,)]
    if not labels.shape or shape not in [
        tuple(size for size in allowed_shape if size != 1) for allowed_shape in allowed_shapes
    ]:
        raise PatchfoldError(
            f"The labels do not line up with the rows: {name} has {math.prod(labels.shape):,} values, in shape "
            f"{labels.shape}, and the input needs {allowed_shapes[-1]}. Give one label a row, blank or NaN for none."
        )
    if labels.dtype.kind not in "biufOSUTM":
        raise PatchfoldError(f"Labels must be numbers or text, but {name} holds {labels.dtype}.")


def attach_labels(source: Source, labels: Sliceable, name: str) -> Source:
    """Return `source` with `labels` as its label column. An unlabeled row holds NaN or an empty string."""
    check_labels(source, labels, name)
    column = _make_unique_name("label", source)
    return concatenate_sources(
        [
            SourceWithColumns(part, {column: labels}, column, row_offset)
            for part, row_offset in _iter_parts_with_offsets(source)
        ]
    )


def attach_metadata(source: Source, table: Source) -> Source:
    """Return `source` with the metadata columns of `table`, matched by row position."""
    if table.n_rows != source.n_rows:
        raise PatchfoldError(
            f"The metadata does not line up with the rows: {table.name} has {table.n_rows:,} rows, and the input "
            f"{source.n_rows:,}. Give a line of column names and then one row for each, in the same order."
        )
    names = {name: _make_unique_name(name, source) for name in table.metadata_dtypes}
    return concatenate_sources(
        [
            _SourceWithTable(part, table, names, row_offset)
            for part, row_offset in _iter_parts_with_offsets(source)
        ]
    )


class _SourceWithTable(SourceWithColumns):
    """A source with the metadata columns of `table`, renamed by `names`. Its rows there start at `row_offset`."""

    def __init__(self, inner: Source, table: Source, names: Mapping[str, str], row_offset: int) -> None:
        super().__init__(
            inner, {}, names[table.label_column] if table.label_column else inner.label_column, row_offset
        )
        self._table, self._names = table, names
        self.utc_columns = inner.utc_columns.union(names[name] for name in table.utc_columns)
        self.metadata_dtypes = {
            **inner.metadata_dtypes,
            **{names[name]: dtype for name, dtype in table.metadata_dtypes.items()},
        }

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        columns = self._table.read_metadata_columns(self._row_offset + start, self._row_offset + stop)
        return self._inner.read_metadata_columns(start, stop) | {
            self._names[name]: columns[name] for name in columns
        }


def _make_unique_name(name: str, source: Source) -> str:
    while name in source.metadata_dtypes:
        name += "_"
    return name


def _iter_parts_with_offsets(source: Source) -> Iterator[tuple[Source, int]]:
    return zip(source.parts, accumulate((part.n_rows for part in source.parts), initial=0), strict=False)


def to_metadata_column(column: Any) -> np.ndarray:
    """Convert an in-memory `column` to numbers with NaN for missing values, or else to text with empty strings."""
    if np.ma.isMaskedArray(column):
        column = column.tolist()
    elif hasattr(column, "isna") and np.any(column.isna()):
        column = column.to_numpy(object, na_value=None)
    # Use dtype object, or NumPy would convert a NaN among strings to "nan".
    values = np.asarray(column, object if isinstance(column, list | tuple) else None)
    if values.dtype != object:
        return values
    items = [None if label is None or label != label else label for label in values.ravel()]
    if all(label is None or isinstance(label, int | float | np.number) for label in items):
        numbers = np.array([np.nan if label is None else label for label in items]).reshape(values.shape)
        exceeds_float64 = (
            abs(int(label)) >= FLOAT64_INTEGER_LIMIT for label in items if isinstance(label, int | np.integer)
        )
        if numbers.dtype.kind in "biu" or not any(exceeds_float64):
            return numbers
    strings = [
        label.decode() if isinstance(label, bytes) else "" if label is None else str(label) for label in items
    ]
    return np.array(strings, TEXT_DTYPE).reshape(values.shape)
