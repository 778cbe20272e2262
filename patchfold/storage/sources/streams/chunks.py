"""The unit in which a stream's rows are buffered, and the conversion of Python objects to it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from itertools import groupby
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from patchfold.storage.sources.streams.classification import is_arrow_stream, is_record, is_record_list


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a stream."""

    #: An Arrow table, a pandas DataFrame, a 2-D array, or a list of unparsed JSON lines.
    rows: Any
    #: The line or row number of each row in the stream, from 1.
    positions: np.ndarray | range
    byte_count: int
    #: What `positions` count, as messages spell it.
    unit: Literal["Line", "Row"] = "Row"

    def __len__(self) -> int:
        return len(self.positions)

    def slice_rows(self, start: int, stop: int) -> Chunk:
        """Return rows `start` to `stop`, which must be within the chunk."""
        rows = getattr(self.rows, "iloc", self.rows)[start:stop]
        return Chunk(
            rows, self.positions[start:stop], self.byte_count * (stop - start) // len(self), self.unit
        )

    def drop_rows(self, indices: Sequence[int]) -> Chunk:
        """Return the chunk without the rows at `indices`."""
        remaining = np.delete(np.arange(len(self)), list(indices))
        rows = self.rows[remaining] if isinstance(self.rows, np.ndarray) else self.rows.take(remaining)
        return replace(self, rows=rows, positions=np.asarray(self.positions)[remaining])

    def make_null_row(self) -> Any:
        """Return a table with the columns of this chunk and one row of nulls, or an array's first row."""
        if isinstance(self.rows, pa.Table):
            return self.rows.take(pa.nulls(1, pa.int64()))
        return self.rows[:1] if isinstance(self.rows, np.ndarray) else self.rows.iloc[:0].reindex([0])


def iter_items(stream: Any) -> Iterator[Any]:
    """Return an iterator over the batches or records of `stream`."""
    return iter(pa.RecordBatchReader.from_stream(stream) if is_arrow_stream(stream) else stream)


def make_chunk(item: Any, first_position: int) -> Chunk | None:
    """Return the rows of `item` as a chunk that the producer cannot modify, or None if it is no in-memory batch."""
    if is_record(item) or is_record_list(item):
        return make_record_chunk([item] if is_record(item) else item, first_position)
    if isinstance(item, pa.RecordBatch | pa.Table):
        rows, byte_count = pa.table(item), item.nbytes
    elif isinstance(item, np.ndarray) and item.ndim == 2:
        rows, byte_count = item.copy(), item.nbytes
    elif hasattr(item, "iloc") and item.ndim == 2 and not hasattr(item, "partitions"):
        rows, byte_count = item.copy(), int(item.memory_usage(deep=True).sum())
    else:
        return None
    return Chunk(rows, range(first_position, first_position + len(rows)), byte_count)


def make_record_chunk(records: Sequence[Any], first_position: int) -> Chunk:
    """Return `records` as a chunk of unparsed JSON lines."""
    lines = list(map(_to_json_line, records))
    return Chunk(lines, range(first_position, first_position + len(lines)), sum(map(len, lines)))


def _to_json_line(record: Any) -> bytes:
    """Return `record` as one terminated line. One that cannot be serialized becomes a line that is no JSON object."""
    if not isinstance(record, bytes | str):
        try:
            record = json.dumps(record, default=_to_json_value)
        except TypeError, ValueError:
            record = ascii(record)
    line = record.encode(errors="surrogatepass") if isinstance(record, str) else record
    return line.replace(b"\n", b" ").replace(b"\r", b" ") + b"\n"


def _to_json_value(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    is_number_like = hasattr(value, "tolist") and not isinstance(value, np.datetime64)
    return value.tolist() if is_number_like else str(value)


def merge_chunks(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield `chunks` with each run of JSON lines, and each run of Arrow tables of one schema, concatenated."""

    def get_merge_key(chunk: Chunk) -> object:
        if isinstance(chunk.rows, pa.Table):
            return chunk.rows.schema.names, chunk.rows.schema.types
        return list if isinstance(chunk.rows, list) else id(chunk)

    for _, group in groupby(chunks, get_merge_key):
        run = list(group)
        if len(run) == 1:
            yield run[0]
            continue
        if isinstance(run[0].rows, list):
            rows: Any = [line for chunk in run for line in chunk.rows]
        else:
            rows = pa.concat_tables([chunk.rows for chunk in run], promote_options="default").combine_chunks()
        positions = np.concatenate([chunk.positions for chunk in run])
        yield Chunk(rows, positions, sum(chunk.byte_count for chunk in run), run[0].unit)
