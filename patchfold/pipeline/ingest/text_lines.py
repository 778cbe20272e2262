"""The bytes of an unterminated last line, which prove whether a later version of the file extends that line."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import translate_read_errors


def hash_last_line(file: Location) -> dict[str, int]:
    """Return the `size` and `hash` of the bytes of the last line of `file`."""
    line = b"".join(deque(_iter_lines(file), maxlen=1))
    return {"size": len(line), "hash": xxhash.xxh3_64_intdigest(line)}


def has_line_prefix(file: Location, prefix: Mapping[str, Any]) -> bool:
    """Return True if a line of `file` starts with the bytes that `prefix`, from `hash_last_line`, describes."""
    size, expected_hash = prefix["size"], prefix["hash"]
    return any(xxhash.xxh3_64_intdigest(line[:size]) == expected_hash for line in _iter_lines(file))


def _iter_lines(file: Location) -> Iterator[bytes]:
    with translate_read_errors(str(file)), file.open(decompress=True) as stream:
        yield from stream
