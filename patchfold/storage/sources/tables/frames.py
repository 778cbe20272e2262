"""pandas and Dask data frames."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from patchfold.landmark.preprocessing.input_validation import check_real_dtype
from patchfold.storage.sources.tables.arrow_conversion import compute_batch_rows, is_list, make_batch
from patchfold.storage.sources.tables.arrow_layouts import normalize_array
from patchfold.storage.sources.tables.columnar import RowGroupTable
from patchfold.storage.sources.tables.table import Table


class FrameTable(Table):
    """A pandas data frame. NumPy columns and vectors are converted to Arrow one batch at a time."""

    def __init__(self, frame: Any, sample_rows: int, with_index: bool = False) -> None:
        names, series = _list_series(frame, with_index or not _is_default_index(frame.index))
        self.index_columns = frozenset(range(len(frame.columns), len(names)))
        self.set_names(names)
        self.n_rows, self._columns = len(frame), list(map(_convert_series, series, names, strict=True))
        self.read_sample(sample_rows)

    def has_nulls(self, column_index: int) -> bool:
        return bool(getattr(self._columns[column_index], "null_count", 0))

    def iter_batches(self, start: int, stop: int, column_indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        selected = [self._columns[column] for column in column_indices]
        batch_rows = compute_batch_rows(
            sum(values.length if isinstance(values, _VectorColumn) else 1 for values in selected)
        )
        for batch_start in range(start, stop, batch_rows):
            yield make_batch(
                [_to_arrow(values[batch_start : min(batch_start + batch_rows, stop)]) for values in selected]
            )


class PartitionedTable(RowGroupTable):
    """A Dask data frame. One pass counts its rows; then each read computes the partitions that it needs."""

    def __init__(self, frame: Any, sample_rows: int) -> None:
        self._frame, sizes = frame, frame.map_partitions(len).compute().tolist()
        super().__init__(sizes)
        first = self._compute_partition(
            next((index for index, size in enumerate(sizes) if size), 0), sample_rows
        )
        self.names, self.sample, self.index_columns = first.names, first.sample, first.index_columns
        self.read_bytes = self.chunk_rows * sum(
            max(8, values.nbytes // len(values)) for values in self.sample
        )

    def _compute_partition(self, index: int, sample_rows: int = 0) -> FrameTable:
        return FrameTable(
            self._frame.partitions[index].compute(scheduler="synchronous"), sample_rows, with_index=True
        )

    def has_nulls(self, column_index: int) -> bool:
        """Return whether the dtype is nullable, which avoids a pass. NumPy integers are not."""
        dtypes = [*self._frame.dtypes, *[self._frame.index.dtype] * len(self.index_columns)]
        return not isinstance(dtypes[column_index], np.dtype) or dtypes[column_index] == np.object_

    def _decode_group(self, group: int, column_indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        partition = self._compute_partition(group)
        return partition.iter_batches(0, partition.n_rows, column_indices)


class _VectorColumn:
    """A column of Python lists or NumPy arrays, which is too large to convert at once."""

    def __init__(self, vectors: np.ndarray, first: np.ndarray) -> None:
        self._vectors, self._empty, self.length = vectors, first.ravel()[:0], first.size

    def __getitem__(self, rows: slice) -> pa.Array:
        is_missing = np.array([not _is_sequence(value) for value in self._vectors[rows]])
        vectors = [np.ravel(value) if _is_sequence(value) else () for value in self._vectors[rows]]
        values = pa.array(np.concatenate([self._empty, *filter(len, vectors)]))
        return pa.LargeListArray.from_arrays(
            np.cumsum([0, *map(len, vectors)]), values, mask=pa.array(is_missing)
        )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))


def _to_arrow(values: Any) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    return values if isinstance(values, pa.Array) else pa.array(values)


def _is_default_index(index: Any) -> bool:
    """Return whether `index` is pandas' default index, or a slice of it."""
    return type(index).__name__ == "RangeIndex" and index.name is None


def _list_series(frame: Any, with_index: bool) -> tuple[list[str], list[Any]]:
    """Return the names and values of the columns of `frame`, followed by its index levels if `with_index`."""
    names = [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
    series = [values for _, values in frame.items()]
    for level in map(frame.index.get_level_values, range(frame.index.nlevels if with_index else 0)):
        name = "index" if level.name is None else str(level.name)
        while name in names:
            name += "_"
        names.append(name)
        series.append(level)
    return names, series


def _convert_series(series: Any, name: str) -> Any:
    if hasattr(series, "sparse"):
        series = series.sparse.to_dense()
    if series.dtype.kind in "biufc" and isinstance(series.dtype, np.dtype):
        check_real_dtype(series.dtype, f"column {name!r}")
        return series.to_numpy().astype(series.dtype.newbyteorder("="), copy=False)
    if series.dtype == object:
        present_values = (
            value for value in series if (len(value) if _is_sequence(value) else isinstance(value, str))
        )
        with suppress(ValueError):  # lists within lists may be ragged
            if (first := np.asarray(next(present_values, ""))).dtype.kind in "biuf":
                return _VectorColumn(series.to_numpy(), first)
    try:
        values = normalize_array(pa.array(series, from_pandas=True))
        if not isinstance(values.type, pa.BaseExtensionType) or is_list(values.type):
            return values
    except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:  # mixed types
        pass
    return pa.array([str(value) for value in series], mask=series.array.isna())
