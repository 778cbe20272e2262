"""The object-store operations of `remote`, on file systems that rename but have no server-side copy: SFTP, FTP, SMB."""

import errno
import posixpath
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import xxhash

#: These clients multiplex one connection and are not thread-safe, and fsspec shares them through its instance cache.
_connection_lock = threading.RLock()


def has_server_side_copy(filesystem: Any) -> bool:
    """Return True if the fsspec `filesystem` implements `cp_file`."""
    from fsspec import AbstractFileSystem

    return getattr(filesystem.cp_file, "__func__", None) is not AbstractFileSystem.cp_file


class FileServer:
    """A thread-safe adapter for `filesystem` in which directories under `root` exist only while they hold files."""

    def __init__(self, filesystem: Any, root: str) -> None:
        self._filesystem, self._root = filesystem, root

    def cat_file(self, path: str) -> bytes:
        with self._access_file(path):
            if self._filesystem.isdir(path):
                raise FileNotFoundError(path)
            return self._filesystem.cat_file(path)

    def pipe_file(self, path: str, content: bytes) -> None:
        with _connection_lock:
            self._make_parent_directory(path)
            self._filesystem.pipe_file(path, content)

    def ukey(self, path: str) -> str:
        """Return a hash of the content: modification times have a resolution of one second or worse."""
        return xxhash.xxh3_128_hexdigest(self.cat_file(path))

    def find(self, path: str) -> list[str]:
        with self._access_file(path):
            return self._filesystem.find(path)

    def rm_file(self, path: str) -> None:
        with self._access_file(path):
            self._filesystem.rm_file(path)
            with suppress(Exception):  # rmdir fails at the first directory that is not empty
                while (path := posixpath.dirname(path)).startswith(self._root):
                    self._filesystem.rmdir(path)

    def move_file(self, source: str, destination: str) -> None:
        """Replace `destination` with `source`, atomically except on SMB. Fail if `source` does not exist."""
        with self._access_file(source):
            self._make_parent_directory(destination)
            try:
                self._filesystem.mv(source, destination)
            except OSError as error:
                if error.errno != errno.EEXIST:
                    raise
                # SMB's rename does not replace a file. Deleting `destination` first would bypass the fencing.
                self._filesystem.copy(source, destination)

    def _make_parent_directory(self, path: str) -> None:
        if not self._filesystem.isdir(directory := posixpath.dirname(path)):
            try:
                self._filesystem.makedirs(directory, exist_ok=True)
            except Exception:
                # `makedirs` checks and then creates, so it can lose a race with another process.
                self._filesystem.makedirs(directory, exist_ok=True)

    @contextmanager
    def _access_file(self, path: str) -> Iterator[None]:
        """Hold the connection, and raise FileNotFoundError for a missing `path`, which ftplib does not."""
        with _connection_lock:
            try:
                yield
            except FileNotFoundError:
                raise
            except Exception:
                self._filesystem.info(path)  # raises FileNotFoundError
                raise
