"""`Location`: the path or URL of an input, a store or an export."""

import glob
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import urlsplit

import xxhash

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.backend import StorageBackend
from patchfold.storage.fs.local import LocalBackend
from patchfold.storage.fs.remote import RemoteBackend, open_url
from patchfold.storage.fs.storage_errors import (
    redact_credentials,
    translate_read_errors,
    translate_storage_errors,
)

#: Local inputs up to this size are fingerprinted by content, so that a copy has the same fingerprint.
HASHED_BYTES = 64 << 20
#: The files that identify a Zarr array or group.
ZARR_METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup", ".zmetadata")
_STAT_FIELDS = ("size", "mtime", "ETag", "etag", "md5Hash", "LastModified", "Last-Modified", "updated")
_BACKGROUND_THREAD_COUNT = 4


def resolve_location(path_or_url: str | os.PathLike[str] | Location) -> Location:
    """Return the location of a store or other output, with symlinks resolved so that its name is canonical."""
    if isinstance(path_or_url, Location):
        return path_or_url
    if not isinstance(path_or_url, str | os.PathLike) or not os.fspath(path_or_url):
        raise PatchfoldError(f"The location of a store must be a path or a URL, not {path_or_url!r:.60}.")
    return Location.from_path(path_or_url).resolve_symlinks()


@dataclass
class _BackgroundWrites:
    """A thread pool and its pending writes, by key."""

    pool: ThreadPoolExecutor
    pending: dict[str, Future[None]] = field(default_factory=dict)


@dataclass(frozen=True)
class Location:
    """A file or directory on any fsspec file system. It can be pickled, and prints without credentials."""

    url: str = field(repr=False)
    #: The file system through which an input is read, where the URL alone would not give it.
    filesystem: Any = field(default=None, repr=False, compare=False)
    #: Set by `lock`. Changes through this location succeed only while the token is valid, in any process.
    fencing_token: str | None = field(default=None, repr=False, compare=False)
    #: Maps a key to the key that is written in its place. A read uses that file while it exists.
    redirects: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    _background: _BackgroundWrites | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_path(cls, path_or_url: str | os.PathLike[str]) -> Self:
        text = os.fspath(path_or_url).removeprefix("file://").removeprefix("local://")
        return cls(text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text)))

    # Names

    def __str__(self) -> str:
        return redact_credentials(self.url)

    def __truediv__(self, name: str) -> Location:
        return self.append_suffix(f"/{name}") if name else self

    def append_suffix(self, suffix: str) -> Location:
        return Location(self.url + suffix, self.filesystem)

    @property
    def parent(self) -> Location | None:
        """The enclosing directory, or None at the root of the file system, bucket or host."""
        url = os.path.dirname(self.url)
        if url == self.url or ("://" not in url) != self.is_local:
            return None
        return Location(url, self.filesystem)

    def resolve_symlinks(self) -> Location:
        return Location(os.path.realpath(self.url)) if self.is_local else self

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def suffixes(self) -> list[str]:
        return str(self).rpartition("/")[2].lower().split(".")[1:]

    def path(self, key: str = "") -> Path:
        """Return the path of `key` under this location, which must be local."""
        return Path(self.url, key)

    def get_filesystem(self) -> tuple[Any, str]:
        """Return the fsspec file system and this location's path on it."""
        import fsspec

        if self.filesystem is not None:
            return self.filesystem, fsspec.core.strip_protocol(self.url)
        return (fsspec.filesystem("file"), self.url) if self.is_local else open_url(self.url)

    def translate_errors(
        self, action: str, errors: type[Exception] = OSError
    ) -> AbstractContextManager[None]:
        """Convert `errors` to a one-line StorageError that names `action` and this location."""
        return translate_storage_errors(action, self.url, errors)

    # As an input

    def exists(self) -> bool:
        if self.is_local:
            return os.path.exists(self.url)
        filesystem, path = self.get_filesystem()
        return filesystem.exists(path)

    def is_directory(self) -> bool:
        if self.is_local:
            return os.path.isdir(self.url)
        if self.url.startswith("http"):
            return False
        filesystem, path = self.get_filesystem()
        return filesystem.isdir(path)

    def is_zarr(self) -> bool:
        """Return True if a Zarr metadata file exists under this location.

        Files are probed because a web server need not list directories. A key cannot be appended to a URL with a query.
        """
        can_append_key = self.is_local or "?" not in self.url
        return can_append_key and any((self / name).exists() for name in ZARR_METADATA_NAMES)

    @contextmanager
    def open(self, decompress: bool = False) -> Iterator[IO[bytes]]:
        """Open the file for binary reading. If `decompress`, infer the compression from its suffix."""
        with self.open_raw() as file:
            if not decompress:
                yield file
                return
            from fsspec.compression import compr
            from fsspec.utils import infer_compression

            yield compr[infer_compression(str(self).lower())](file, mode="rb")

    def open_raw(self) -> IO[bytes]:
        """Return a binary file object, which the caller must close."""
        if self.is_local:
            return open(self.url, "rb")
        filesystem, path = self.get_filesystem()
        return filesystem.open(path, "rb")

    def glob(self) -> list[Location]:
        """Return the matches of this location as a glob pattern, sorted by name."""
        if self.is_local:
            return [Location(path) for path in sorted(glob.glob(self.url, recursive=True))]
        filesystem, pattern = self.get_filesystem()
        paths = sorted(filesystem.glob(pattern))
        if urlsplit(self.url).path == pattern:  # the URL has a host, which `paths` lack
            return [Location(self.url.removesuffix(pattern) + path, self.filesystem) for path in paths]
        return [Location(filesystem.unstrip_protocol(path), self.filesystem) for path in paths]

    def fingerprint(self, member: str = "") -> str:
        """Return a digest of `member` and of every file at or under this location.

        It covers the content of local inputs up to HASHED_BYTES, and otherwise each file's size and mtime or ETag.
        """
        with translate_read_errors(str(self)):
            filesystem, root = self.get_filesystem()
            root = os.path.realpath(root) if self.is_local else root
            filesystem.invalidate_cache()
            files = filesystem.find(root, detail=True) or {root: filesystem.info(root)}
            hash_content = self.is_local and sum(info["size"] for info in files.values()) <= HASHED_BYTES
            digest = xxhash.xxh3_128(member.encode())
            for path, info in sorted(files.items()):
                signature = [info["size"]] if hash_content else [info.get(key) for key in _STAT_FIELDS]
                digest.update(repr((path.removeprefix(root), signature)).encode())
                if hash_content or not any(signature[1:]):
                    with filesystem.open(path, "rb") as file:
                        while block := file.read(1 << 22):
                            digest.update(block)
        return digest.hexdigest()

    # As a directory of files, addressed by keys such as `status/c/0`

    @property
    def _backend(self) -> StorageBackend:
        return (LocalBackend if self.is_local else RemoteBackend)(self.url, self.fencing_token)

    def read(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if it does not exist."""
        return self._access_file(self._backend.read, key)

    def open_reader(self, key: str) -> IO[bytes] | None:
        """Open `key` for reading, or return None if it does not exist. A local file is not loaded into memory."""
        return self._access_file(self._backend.open_reader, key)

    def get_stat_signature(self, key: str) -> Hashable:
        """Return a value that changes when the file at `key` does, without reading it where possible."""
        return self._access_file(self._backend.get_stat_signature, key)

    def _access_file[T](self, access: Callable[[str], T | None], key: str) -> T | None:
        """Return `access` of the redirect target of `key`, or of `key` itself if that gives None."""
        for candidate_key in (self.redirects[key], key) if key in self.redirects else (key,):
            self.wait_for_writes(candidate_key)
            if (result := access(candidate_key)) is not None:
                return result
        return None

    def list_keys(self) -> Iterator[str]:
        """Yield every key except the lock's and the fencing tokens'. If the location is a file, its key is empty."""
        return self._backend.list_keys()

    def write(self, key: str, content: bytes, durable: bool = False) -> None:
        """Write `content` to `key` atomically. If `durable`, also flush it to disk."""
        self.write_all({key: content}, durable)

    def write_all(self, files: Mapping[str, bytes], durable: bool = False) -> None:
        """Write each of `files` atomically. Except in the background, the last one is written after all others."""
        files = {self.redirects.get(key, key): content for key, content in files.items()}
        if self._background is not None:
            for key, content in files.items():
                self.wait_for_writes(key)
                future = self._background.pool.submit(self._backend.write, {key: content}, durable)
                self._background.pending[key] = future
        elif files:
            self._backend.write(files, durable)

    @contextmanager
    def open_writer(self, key: str, durable: bool = False) -> Iterator[IO[bytes]]:
        """Yield a file object whose content replaces `key` atomically. Local foreground writes are streamed."""
        if self._background is None:
            with self._backend.open_writer(self.redirects.get(key, key), durable) as file:
                yield file
        else:
            yield (buffer := BytesIO())
            self.write(key, buffer.getvalue(), durable)

    def delete(self, *keys: str) -> None:
        """Delete `keys`, ignoring those that do not exist."""
        self._backend.delete(*keys)

    def remove(self) -> None:
        """Remove the directory recursively."""
        self._backend.remove()

    @contextmanager
    def lock(self, wait: bool) -> Iterator[Location]:
        """Hold the writer lock and yield a location with a new fencing token. Unless `wait`, raise if it is held."""
        with self._backend.lock(wait), self.acquire_fencing_token() as fenced:
            yield fenced

    @contextmanager
    def acquire_fencing_token(self) -> Iterator[Location]:
        """Yield the only location whose writes succeed, until the block ends or another writer acquires a token."""
        with self._backend.acquire_fencing_token() as token:
            yield Location(self.url, fencing_token=token)

    def check_fencing_token(self) -> None:
        """Raise StorageError if another writer has revoked this location's fencing token."""
        self._backend.check_fencing_token()

    @contextmanager
    def write_in_background(self) -> Iterator[Location]:
        """Yield a location whose writes are asynchronous. A small append writes a dozen files and is latency-bound."""
        with ThreadPoolExecutor(_BACKGROUND_THREAD_COUNT) as pool:
            yield replace(self, _background=_BackgroundWrites(pool))

    def wait_for_writes(self, key: str | None = None) -> None:
        """Wait for the background write of `key`, or for all if it is None, and raise the first error."""
        if self._background is not None:
            pending = self._background.pending
            for pending_key in list(pending) if key is None else pending.keys() & {key}:
                pending[pending_key].result()
