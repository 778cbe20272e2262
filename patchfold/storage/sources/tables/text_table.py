"""The base of the table readers that parse a text file chunk by chunk."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from patchfold.errors import PatchfoldError, warn
from patchfold.storage.fs.location import Location
from patchfold.storage.sources.base import ReadOptions
from patchfold.storage.sources.chunk_cache import SpilledArray, SpillFile
from patchfold.storage.sources.tables.table import Table
from patchfold.storage.sources.tables.text_chunks import Chunk, MalformedRecord, reread_chunks

#: More threads would wait for the one that reads the file.
_MAX_THREADS = 8
UNFINISHED_LINE = "is unfinished, so it is left out. Is the file truncated?"


class TextTable(Table):
    """A text file with an index of its chunks, and a binary copy of each one's content in a temporary file.

    The copies are not pickled, so another process parses the byte ranges that it needs.
    """

    file: Location

    def __init__(self, file: Location, options: ReadOptions, spill_file: SpillFile) -> None:
        self.file, self.location, self._spill_file = file, str(file), spill_file
        self._encoding, self._threads = options.encoding, min(options.threads or 1, _MAX_THREADS)
        self._skip_malformed = bool(options.skip_malformed)
        self._clear_index()

    def _clear_index(self) -> None:
        self._chunks: list[Chunk] = []
        self._copies: list[tuple[SpilledArray, ...]] = []
        self._row_offsets, self.n_rows = [0], 0

    def _add_chunk(self, chunk: Chunk, batch: pa.RecordBatch, *arrays: np.ndarray) -> None:
        """Index `chunk`, and copy its parsed rows: a `batch`, and any `arrays`."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        serialized = np.frombuffer(sink.getvalue(), np.uint8)
        self._chunks.append(chunk)
        self._copies.append(tuple(map(self._spill_file.write_array, (serialized, *arrays))))
        self.n_rows += len(batch)
        self._row_offsets.append(self.n_rows)

    def _map_chunks[T](
        self, parse: Callable[[Chunk, bytes], T], chunks: Iterator[tuple[Chunk, bytes]]
    ) -> Iterator[tuple[Chunk, T]]:
        """Yield each of `chunks` with the result of `parse`, in order, with one in progress for each thread."""
        if self._threads <= 1:  # the calling thread reuses its own heap, which another thread could not
            yield from ((chunk, parse(chunk, data)) for chunk, data in chunks)
            return
        with ThreadPoolExecutor(self._threads) as pool:
            yield from pool.map(lambda item: (item[0], parse(*item)), chunks, buffersize=self._threads)

    def _iter_chunks[T](
        self, start: int, stop: int, parse: Callable[[Chunk, bytes], T], load: Callable[..., T]
    ) -> Iterator[tuple[T, slice]]:
        """Yield the content of each chunk with rows from `start` to `stop`, and the slice of those rows in it.

        The content is `load(*copy)`, or `parse(chunk, data)` in a process that has no copy.
        """
        offsets = self._row_offsets
        low, high = bisect_right(offsets, start) - 1, bisect_left(offsets, stop)
        if self._copies:
            contents = (load(*copy) for copy in self._copies[low:high])
        else:
            contents = (
                parse(*item) for item in reread_chunks(self.file, self._encoding, self._chunks[low:high])
            )
        for index in range(low, high):
            content, (offset, end) = next(contents), offsets[index : index + 2]
            if end > offset:
                yield content, slice(max(start, offset) - offset, min(stop, end) - offset)

    def _check_records(self, errors: list[MalformedRecord]) -> None:
        """Raise the first of `errors`, unless malformed records are skipped."""
        if errors and not self._skip_malformed:
            raise PatchfoldError(errors[0].message)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_spill_file": None, "_copies": []}


def load_batch(spilled: SpilledArray, *_arrays: SpilledArray) -> pa.RecordBatch:
    """Return the batch of a chunk's copy."""
    return pa.ipc.open_stream(pa.py_buffer(spilled[(slice(0, *spilled.shape),)])).read_next_batch()


def report_skipped(errors: list[MalformedRecord]) -> None:
    """Warn that the records of `errors` are skipped."""
    for error in sorted(errors):
        warn(f"{error.message} The line is skipped.")
