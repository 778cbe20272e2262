"""Tables stored in row groups, with an Arrow schema: Parquet files, Arrow files, and Arrow tables in memory."""

import re
import threading
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, takewhile
from typing import Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from patchfold.storage.fs.location import Location
from patchfold.storage.sources.tables.arrow_conversion import compute_batch_rows, is_list, split_batch
from patchfold.storage.sources.tables.arrow_layouts import normalize_batch
from patchfold.storage.sources.tables.table import Table

#: A Parquet column's reader holds a page, compressed and decompressed, and a dictionary.
_COLUMN_BYTES = 2_500_000
_UNNAMED_INDEX = ("__index_level_0__", "__null_dask_index__")
_thread_state = threading.local()


class RowGroupTable(Table):
    """A table whose row groups decode only from their start. Each thread caches its readers to continue them."""

    def __init__(self, row_counts: Sequence[int]) -> None:
        self._row_offsets = [0, *accumulate(row_counts)]
        self.n_rows, self.chunk_rows = self._row_offsets[-1], max([1, *row_counts])

    @abstractmethod
    def _decode_group(self, group: int, column_indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Iterate over `column_indices` of the row group `group`. The iterator must not reference the table."""

    def iter_batches(self, start: int, stop: int, column_indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        if self not in getattr(_thread_state, "readers", ()):
            _thread_state.readers = WeakKeyDictionary({self: {}})
        readers, key = _thread_state.readers[self], tuple(column_indices)
        while start < stop:
            group = bisect_right(self._row_offsets, start) - 1
            row, batch, remaining_batches = readers.pop(key, (-1, None, None))
            if not self._row_offsets[group] <= row <= start:
                remaining_batches = self._decode_group(group, column_indices)
                row, batch = self._row_offsets[group], next(remaining_batches)
            while row + len(batch) <= start:
                row, batch = row + len(batch), next(remaining_batches)
            selection = batch[start - row : stop - row]
            if (start := start + len(selection)) < self._row_offsets[group + 1]:
                readers[key] = row, batch, remaining_batches
            yield selection


class ColumnarTable(RowGroupTable):
    """A table with an Arrow schema. Implied columns follow the stored ones: partition keys and a named RangeIndex."""

    def __init__(self, schema: pa.Schema, row_counts: Sequence[int], sample_rows: int) -> None:
        super().__init__(row_counts)
        self._stored, pandas_metadata = schema.names, schema.pandas_metadata or {}
        index = pandas_metadata.get("index_columns", [])
        implied: dict[str, Any] = _parse_partition_keys(self.location or "")
        for level in index:
            if isinstance(level, dict) and level["name"] is not None:
                rows = range(level["start"], level["stop"], level["step"])
                implied |= {str(level["name"]): rows} if len(rows) == self.n_rows else {}
        self._implied = {name: values for name, values in implied.items() if name not in self._stored}
        self._fields = [*self._stored, *self._implied]
        self.set_names(
            ["index" if n in _UNNAMED_INDEX and "index" not in self._fields else n for n in self._fields]
        )
        self.index_columns = frozenset(
            position for position, name in enumerate(self._fields) if name in index or name in self._implied
        )
        self.read_sample(sample_rows)
        _thread_state.readers.clear()
        # Parquet does not say which numbers are categories, but pandas does.
        categorical_names = {
            column.get("field_name")
            for column in pandas_metadata.get("columns", [])
            if column["pandas_type"] == "categorical"
        }
        pairs = zip(self._fields, self.sample, strict=False)
        self.sample = [
            values.dictionary_encode() if name in categorical_names else values for name, values in pairs
        ]

    @abstractmethod
    def _read_group(self, group: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Iterate over the stored columns `names` of the row group `group`."""

    def _decode_group(self, group: int, column_indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        names = [self._fields[column] for column in column_indices]
        stored = [name for name in names if name not in self._implied]
        batches = map(normalize_batch, self._read_group(group, stored or self._stored[:1]))
        return _append_implied_columns(
            batches, names, {} if stored == names else self._implied, self._row_offsets[group]
        )


def _append_implied_columns(
    batches: Iterator[pa.RecordBatch], names: list[str], implied: dict[str, Any], row: int
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        rows = np.arange(row, row := row + len(batch))
        for name, value in implied.items():
            values = (
                value.start + value.step * rows if isinstance(value, range) else pa.repeat(value, len(rows))
            )
            batch = batch.append_column(name, pa.array(values))
        yield batch.select(names)


def _parse_partition_keys(location: str) -> dict[str, int | str]:
    """Return the `key=value` directories directly above `location`, except those whose value is null."""
    directories = list(takewhile(lambda name: "=" in name, location.split("/")[-2::-1]))[::-1]
    pairs = (
        map(unquote, name.split("=", 1)) for name in directories if "=__HIVE_DEFAULT_PARTITION__" not in name
    )
    return {key: int(text) if re.fullmatch(r"0|-?[1-9]\d{0,17}", text) else text for key, text in pairs}


class ParquetTable(ColumnarTable):
    file: Location
    _footer: Any = None

    def __init__(self, file: Location, sample_rows: int) -> None:
        self.file, self.location = file, str(file)
        reader = self._open_reader()
        self._footer = reader.metadata
        self._leaves = {reader.schema.column(leaf).path: leaf for leaf in range(len(reader.schema))}
        groups = list(map(self._footer.row_group, range(reader.num_row_groups)))
        self._max_group_bytes = max((group.total_byte_size for group in groups), default=0)
        super().__init__(reader.schema_arrow, [group.num_rows for group in groups], sample_rows)

    def _open_reader(self) -> pq.ParquetFile:
        stream = self.file.url if self.file.is_local else self.file.open_raw()
        return pq.ParquetFile(
            stream,
            metadata=self._footer,
            buffer_size=1 << 16,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # Spark's unit; nanoseconds overflow outside 1677 to 2262
        )

    def _list_column_chunks(self, group: int, name: str) -> list[Any]:
        """Return the footer metadata of the column `name` in `group`, for each of its leaves."""
        paths = (
            [name] if name in self._leaves else [path for path in self._leaves if path.startswith(f"{name}.")]
        )
        return [self._footer.row_group(group).column(self._leaves[path]) for path in paths]

    def _read_group(self, group: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        chunks = chain.from_iterable(self._list_column_chunks(group, name) for name in names)
        values = sum(max(chunk.num_values, chunk.total_uncompressed_size / 8) for chunk in chunks)
        size = compute_batch_rows(values / (self._row_offsets[group + 1] - self._row_offsets[group]))
        return self._open_reader().iter_batches(size, [group], names, use_threads=False)

    def load_rows(self) -> None:
        columns = len(self.layout.features) + 10 * len(self.layout.vector_lengths)
        self.read_bytes = min(columns * _COLUMN_BYTES, 2 * self._max_group_bytes)

    def has_nulls(self, column_index: int) -> bool:
        groups = range(len(self._row_offsets) - 1)
        column_statistics = [
            chunk.statistics
            for group in groups
            for chunk in self._list_column_chunks(group, self._fields[column_index])
        ]
        if all(statistics is not None and statistics.has_null_count for statistics in column_statistics):
            return any(statistics.null_count for statistics in column_statistics)
        return super().has_nulls(column_index)


class ArrowFile(ColumnarTable):
    """Arrow's IPC file format, which Feather is."""

    file: Location

    def __init__(self, file: Location, sample_rows: int) -> None:
        self.file, self.location = file, str(file)
        with file.open() as stream:
            schema = pa.ipc.open_file(stream).schema
            reader = _open_ipc(
                stream, [min(range(len(schema)), key=lambda index: is_list(schema[index].type))]
            )
            row_counts = [len(reader.get_batch(group)) for group in range(reader.num_record_batches)]
        super().__init__(schema, row_counts, sample_rows)
        self.read_bytes = 2 * self.chunk_rows * sum(values.nbytes // len(values) for values in self.sample)

    def _read_group(self, group: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        with self.file.open() as stream:
            return split_batch(_open_ipc(stream, sorted(map(self._stored.index, names))).get_batch(group))


def _open_ipc(stream: Any, columns: list[int], open_reader: Any = pa.ipc.open_file) -> Any:
    return open_reader(stream, options=pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False))


class ArrowStream(ColumnarTable):
    """Arrow's IPC stream format, which Hugging Face datasets use. It has no footer, so one pass indexes it."""

    file: Location

    def __init__(self, file: Location, sample_rows: int) -> None:
        self.file, self.location = file, str(file)
        #: Byte ranges of each record batch, and of the dictionary messages directly before it, by batch index.
        self._batch_ranges: list[tuple[int, int]] = []
        self._dictionary_ranges: dict[int, tuple[int, int]] = {}
        row_counts, dictionary_count, max_batch_bytes = [], 0, 0
        with file.open() as stream:
            reader = _open_ipc(stream, [], pa.ipc.open_stream)
            self._schema_bytes = start = stream.tell()
            for index, batch in enumerate(reader):
                stop = stream.tell()
                if new_dictionary_count := reader.stats.num_dictionary_batches - dictionary_count:
                    stream.seek(start)
                    for _ in range(new_dictionary_count):
                        pa.ipc.read_message(stream)
                    self._dictionary_ranges[index] = start, (start := stream.tell())
                    dictionary_count += new_dictionary_count
                    stream.seek(stop)
                self._batch_ranges.append((start, start := stop))
                row_counts.append(len(batch))
                max_batch_bytes = max(max_batch_bytes, batch.get_total_buffer_size())
        super().__init__(reader.schema, row_counts, sample_rows)
        self.read_bytes = 3 * max_batch_bytes

    def _read_group(self, group: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Decode a stream of the schema, every earlier dictionary (a later one may be a delta) and one batch."""
        dictionary_ranges = (span for index, span in self._dictionary_ranges.items() if index <= group)
        messages = []
        with self.file.open() as stream:
            for start, stop in ((0, self._schema_bytes), *dictionary_ranges, self._batch_ranges[group]):
                stream.seek(start)
                messages.append(stream.read(stop - start))
        columns = sorted(map(self._stored.index, names))
        return split_batch(_open_ipc(b"".join(messages), columns, pa.ipc.open_stream).read_next_batch())


def open_arrow(file: Location, sample_rows: int) -> ArrowFile | ArrowStream:
    """Open an Arrow IPC file or stream. Both use the suffix `.arrow`, and only a file has a magic number."""
    with file.open() as stream:
        is_file_format = stream.read(6) == b"ARROW1"
    return (ArrowFile if is_file_format else ArrowStream)(file, sample_rows)


class ArrowTable(ColumnarTable):
    """An in-memory table that supports the Arrow C stream interface."""

    def __init__(self, data: Any, sample_rows: int) -> None:
        table = pa.table(data)
        self._groups = table.to_batches()
        super().__init__(table.schema, list(map(len, self._groups)), sample_rows)
        self.chunk_rows = 1

    def _read_group(self, group: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        return split_batch(self._groups[group].select(names))
