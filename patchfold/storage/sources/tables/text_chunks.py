"""Text files as chunks of whole records in UTF-8, for parsing in parallel and by byte range."""

import codecs
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import pyarrow as pa

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.location import Location

CHUNK_BYTES = 2 << 20


class MalformedRecord(NamedTuple):
    line_number: int
    message: str


class Chunk(NamedTuple):
    """A range of whole records. `offset` and `size` count bytes of UTF-8."""

    offset: int
    size: int
    first_line: int
    #: False for a last line that has no line ending, which is always a chunk of its own.
    is_terminated: bool


def read_chunks(
    location: Location, encoding: str | None, min_bytes: int = 0, has_quoted_newlines: bool = True
) -> Iterator[tuple[Chunk, bytes]]:
    """Yield each chunk with its bytes. Raise PatchfoldError if the file is not text in `encoding`."""
    offset, line_number = 0, 1
    with location.open(decompress=True) as file:
        try:
            blocks = _split_file(
                _transcode_file(file, encoding), max(CHUNK_BYTES, min_bytes), has_quoted_newlines
            )
            for data in blocks:
                is_terminated = data.endswith((b"\n", b"\r"))
                if not data.isascii():  # an unterminated line may end within a character
                    codecs.utf_8_decode(data, None, is_terminated)
                if 0 in data:
                    raise PatchfoldError(
                        f"Line {line_number + data.count(b'\n', 0, data.index(0))} of {location} holds a NUL, as "
                        'UTF-8 text does not. Remove it; or if the file is UTF-16, pass `encoding="utf-16"`.'
                    )
                yield Chunk(offset, len(data), line_number, is_terminated), data
                offset += len(data)
                line_number += data.count(b"\n") or data.count(b"\r")
        except UnicodeError as error:
            line_number += getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0))
            raise PatchfoldError(
                f"Line {line_number} of {location} is not {encoding or 'UTF-8'} text. Name the file's encoding "
                "with `encoding`, such as cp1252 or utf-16, or save it as UTF-8."
            ) from error


def normalize_newlines(data: bytes) -> bytes:
    """Return `data` without a byte-order mark, and with every line terminated by LF."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data if data.endswith(b"\n") else data + b"\n"


def reread_chunks(
    location: Location, encoding: str | None, chunks: Sequence[Chunk]
) -> Iterator[tuple[Chunk, bytes]]:
    """Yield consecutive `chunks` as they were first read, even if the file has grown."""
    with location.open(decompress=True) as encoded_file:
        file, offset = _transcode_file(encoded_file, encoding), chunks[0].offset
        if encoding:  # a transcoding stream cannot seek
            for position in range(0, offset, CHUNK_BYTES):
                file.read(min(CHUNK_BYTES, offset - position))
        else:
            file.seek(offset)
        yield from ((chunk, file.read(chunk.size)) for chunk in chunks)


def _transcode_file(file: IO[bytes], encoding: str | None) -> IO[bytes]:
    return pa.transcoding_input_stream(pa.PythonFile(file, "r"), encoding, "utf-8") if encoding else file


def _split_file(file: IO[bytes], block_bytes: int, has_quoted_newlines: bool) -> Iterator[bytes]:
    """Yield blocks that end with a record, and then any unterminated last record."""
    remainder, has_more = b"", True
    while has_more:
        block = file.read(block_bytes)
        data, has_more = remainder + block, len(block) == block_bytes
        newline = b"\n" if b"\n" in data else b"\r"
        end = last_line_end = data.rfind(newline) + 1
        if has_quoted_newlines and b'"' in data and (has_more or data.count(b'"') % 2 == 0):
            # Move back to a line ending outside quotes. With an unpaired quote there may be none.
            quote_count = data.count(b'"', 0, end)
            while quote_count % 2 and end:
                line_start = data.rfind(newline, 0, data.rfind(b'"', 0, end)) + 1
                quote_count, end = quote_count - data.count(b'"', line_start, end), line_start
            end = end or last_line_end
        remainder = data[end:]
        if end:
            yield data[:end]
    if remainder:
        yield remainder
