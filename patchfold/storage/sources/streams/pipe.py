"""Reading JSON Lines, delimited text or Arrow IPC streams from a pipe, as the rows arrive."""

import io
import math
import os
import select
import time
from collections.abc import Callable, Iterator
from typing import IO

import pyarrow as pa

from patchfold.errors import PatchfoldError, warn
from patchfold.storage.sources.streams.chunks import Chunk

STANDARD_INPUT_NAME = "standard input"
_ARROW_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
#: Formats that need random access or decompression, by their first bytes.
_FILE_SIGNATURES = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\x93NUMPY": "a .npy file",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_SIGNATURE_BYTES = max(map(len, _FILE_SIGNATURES))
#: Text is collected for this long, up to this size, before it is parsed: each call of the parser has a fixed cost.
_TEXT_BLOCK_SECONDS, _TEXT_BLOCK_BYTES = 0.05, 4 << 20
_STOP_POLL_SECONDS = 0.1
#: The largest pipe capacity that Linux grants by default. So much is still read after a stop request.
_DRAIN_BYTES = 1 << 20


class PipeReader(io.RawIOBase):
    """A binary `file` that ends early once `should_stop` returns True and the bytes already in the pipe are read."""

    def __init__(self, file: IO[bytes], should_stop: Callable[[], bool]) -> None:
        self._file, self.should_stop = file, should_stop
        self._peeked, self._drain_bytes = b"", _DRAIN_BYTES
        try:
            self._descriptor: int | None = file.fileno()
        except io.UnsupportedOperation:  # an in-memory file, which never blocks
            self._descriptor = None

    def readable(self) -> bool:
        return True

    def _read_available(self, size: int, deadline: float = math.inf) -> bytes:
        """Return up to `size` bytes as soon as there are any; none at the end or after the monotonic `deadline`."""
        if self._peeked:
            data, self._peeked = self._peeked[:size], self._peeked[size:]
            return data
        if self._descriptor is None:
            return self._file.read(size)
        while self._drain_bytes > 0:
            is_stopping, remaining_seconds = self.should_stop(), max(deadline - time.monotonic(), 0)
            timeout = 0 if is_stopping else min(remaining_seconds, _STOP_POLL_SECONDS)
            if select.select([self._descriptor], [], [], timeout)[0]:
                data = os.read(self._descriptor, min(size, _DRAIN_BYTES))
                self._drain_bytes -= len(data) if is_stopping else 0
                return data
            if is_stopping:
                self._drain_bytes = 0
            elif not remaining_seconds:
                break
        return b""

    def read(self, size: int = -1, deadline: float = math.inf) -> bytes:
        """Return `size` bytes, or fewer at the end of the input or after the monotonic `deadline`."""
        blocks = []
        while size > 0 and (block := self._read_available(size, deadline)):
            blocks.append(block)
            size -= len(block)
            if time.monotonic() > deadline:
                break
        return b"".join(blocks)

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes without consuming them, or fewer if they end a line or the input."""
        data = b""
        while (
            len(data) < size
            and not data.endswith(b"\n")
            and (block := self._read_available(size - len(data)))
        ):
            data += block
        self._peeked = data + self._peeked
        return data


def iter_pipe_chunks(pipe: PipeReader, parse_text: Callable[[bytes, bool], Chunk]) -> Iterator[Chunk]:
    """Yield the rows of `pipe`. `parse_text(data, is_final)` parses the next bytes if the format is text."""
    signature = pipe.peek(_SIGNATURE_BYTES)
    for file_signature, description in _FILE_SIGNATURES.items():
        if signature.startswith(file_signature):
            raise PatchfoldError(
                f"Standard input is {description}, but a pipe must carry uncompressed JSON Lines, CSV or an Arrow "
                "IPC stream. Pass the file's path instead."
            )
    if signature.startswith(_ARROW_STREAM_SIGNATURE):
        return _iter_arrow_chunks(pipe)
    return _iter_text_chunks(pipe, parse_text)


def _iter_text_chunks(pipe: PipeReader, parse_text: Callable[[bytes, bool], Chunk]) -> Iterator[Chunk]:
    data = b"\n"
    while pipe.peek(1):
        data = pipe.read(_TEXT_BLOCK_BYTES, time.monotonic() + _TEXT_BLOCK_SECONDS)
        yield parse_text(data, False)
    if not pipe.should_stop():
        yield parse_text(b"", True)
    elif not data.endswith(b"\n"):  # its last value may be cut short, and still parse
        warn(
            f"The last line of {STANDARD_INPUT_NAME} was incomplete when reading stopped, and is not stored."
        )


def _iter_arrow_chunks(pipe: PipeReader) -> Iterator[Chunk]:
    """Yield the record batches of each of the concatenated IPC streams in `pipe`."""
    row_count = 0
    try:
        while pipe.peek(1):
            for batch in pa.ipc.open_stream(pipe):
                yield Chunk(pa.table(batch), range(row_count + 1, row_count + len(batch) + 1), batch.nbytes)
                row_count += len(batch)
    except (pa.ArrowException, OSError) as error:
        message = f"The Arrow stream on {STANDARD_INPUT_NAME} is truncated or damaged after row {row_count:,}"
        if not pipe.should_stop():
            raise PatchfoldError(f"{message} ({error}). Send the remaining rows again.") from error
        warn(f"{message}, where reading stopped.")
