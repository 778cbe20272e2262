"""A cache of file system metadata, with which an append skips unchanged files without opening them."""

import json
import os
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import xxhash

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.location import Location
from patchfold.storage.store.store import StoreGroup

#: Its entries never become false. Without it, files are opened and compared with their checkpoints.
_CACHE_KEY = "batches/stamps.json"
_REMOTE_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "mtime", "LastModified", "Last-Modified", "updated")
#: A second change within one timestamp resolution is undetectable. It is coarse if timestamps are whole seconds.
_FINE_RESOLUTION_NS, _COARSE_RESOLUTION_NS = 20_000_000, 2_000_000_000
#: A file that changed more recently than this may still have a writer.
_WRITER_TIMEOUT_SECONDS = 600


def get_stat_signatures(
    files: Iterable[Location], options: Mapping[str, Any], read_time_ns: int | None = None
) -> dict[str, str]:
    """Return a signature of the metadata and read `options` of each file that last changed before `read_time_ns`.

    `read_time_ns` defaults to now. If it is given, remote files are omitted, because their clock is another.
    """
    set_options = sorted((name, json.dumps(value)) for name, value in options.items() if value is not None)
    suffix, limit_ns = xxhash.xxh32_hexdigest(repr(set_options).encode()), read_time_ns or time.time_ns()
    signatures = {}
    for file in files:
        with suppress(OSError):  # opening the file reports the error
            if file.is_local:
                status = os.stat(file.url)
                resolution = _FINE_RESOLUTION_NS if status.st_ctime_ns % 10**9 else _COARSE_RESOLUTION_NS
                if stat.S_ISREG(status.st_mode) and status.st_ctime_ns < limit_ns - resolution:
                    signatures[file.url] = (
                        f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{suffix}"
                    )
            elif read_time_ns is None:
                filesystem, path = file.get_filesystem()
                info = filesystem.info(path)
                version = next(filter(None, map(info.get, _REMOTE_VERSION_FIELDS)), None)
                if info["type"] == "file" and version:
                    signatures[str(file)] = f"{info['size']}:{version}:{suffix}"
    return signatures


def get_inode_and_mtime(location: str) -> list[int] | None:
    """Return the two values that renaming the file at `location` preserves, or None if it is not a local file."""
    with suppress(OSError):
        status = os.stat(location)
        return [status.st_ino, status.st_mtime_ns]
    return None


def is_being_written(location: str) -> bool:
    """Return True if `location` is a local file that changed within _WRITER_TIMEOUT_SECONDS."""
    with suppress(OSError):
        return time.time() - os.stat(location).st_mtime < _WRITER_TIMEOUT_SECONDS
    return False


def read_stat_cache(store: StoreGroup) -> dict[str, str]:
    """Return, by location, the signatures of the files whose rows `store` holds in full."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(store.location.read(_CACHE_KEY) or "{}"))
    return {}


def write_stat_cache(store: StoreGroup, signatures: Mapping[str, str]) -> None:
    with suppress(PatchfoldError):  # the rows are committed, and the cache is optional
        store.location.write(_CACHE_KEY, json.dumps(signatures).encode())
