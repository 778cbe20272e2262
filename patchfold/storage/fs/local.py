"""The storage backend for local and network disks, where a rename is atomic."""

import errno
import logging
import os
import shutil
import uuid
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from patchfold.storage.fs.backend import FENCING_TOKENS_KEY, LOCK_KEY, PARTIAL_SUFFIX, StorageBackend
from patchfold.storage.fs.storage_errors import make_locked_error, translate_storage_errors

logger = logging.getLogger("patchfold")


class LocalBackend(StorageBackend):
    def _get_path(self, key: str) -> str:
        """Return the path of `key` as a string: constructing a Path per file would add 10% to a small append."""
        return f"{self.url}/{key}" if key else self.url

    def read(self, key: str) -> bytes | None:
        if (file := self.open_reader(key)) is None:
            return None
        with file, translate_storage_errors("read", self.url):
            return file.read()

    def open_reader(self, key: str) -> IO[bytes] | None:
        with translate_storage_errors("read", self.url), suppress(FileNotFoundError, NotADirectoryError):
            return open(self._get_path(key), "rb")
        return None

    def get_stat_signature(self, key: str) -> Hashable:
        with suppress(OSError):
            file_stat = os.stat(self._get_path(key))
            return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns
        return None

    def write(self, files: Mapping[str, bytes], durable: bool) -> None:
        for key, content in files.items():
            with self.open_writer(key, durable) as file:
                file.write(content)

    @contextmanager
    def open_writer(self, key: str, durable: bool) -> Iterator[IO[bytes]]:
        path = self._get_path(key)
        temporary_path = self._make_temporary_path(path)
        with self._translate_write_errors():
            changed_directories = [os.path.dirname(path)]
            while not os.path.exists(changed_directories[-1]):
                changed_directories.append(os.path.dirname(changed_directories[-1]))
            if len(changed_directories) > 1:
                self.check_fencing_token()
                os.makedirs(changed_directories[0], exist_ok=True)
            try:
                with open(temporary_path, "wb") as file:
                    yield file
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                os.replace(temporary_path, path)
            except BaseException:
                Path(temporary_path).unlink(missing_ok=True)
                raise
            if durable:
                for directory in changed_directories:
                    fsync_path(directory)

    def list_all_keys(self) -> Iterator[str]:
        if os.path.isfile(self.url):
            yield ""
        for directory, _, names in os.walk(self.url):
            prefix = Path(directory).relative_to(self.url)
            yield from ((prefix / name).as_posix() for name in names)

    def delete(self, *keys: str) -> None:
        """Delete `keys`. With a fencing token, each is first moved to its directory, which fences the deletion."""
        for path in map(self._get_path, keys):
            with self._translate_write_errors():
                if self.fencing_token is None:
                    Path(path).unlink(missing_ok=True)
                elif os.path.exists(path):
                    os.rename(path, temporary_path := self._make_temporary_path(path))
                    os.unlink(temporary_path)

    def remove(self) -> None:
        super().remove()
        shutil.rmtree(self.url, ignore_errors=True)

    @contextmanager
    def lock(self, wait: bool) -> Iterator[None]:
        import filelock

        lock = filelock.FileLock(self._get_path(LOCK_KEY), fallback_to_soft=False)
        with translate_storage_errors("write to", self.url):
            try:
                lock.acquire(timeout=1 if wait else 0, poll_interval=0.005)
            except filelock.Timeout:
                if not wait:
                    raise make_locked_error(self.url) from None
                logger.info(f"Waiting for another run that is writing {self.url}.")
                lock.acquire(poll_interval=0.005)
        try:
            yield
        finally:
            lock.release()

    @property
    def token_directory(self) -> str:
        return self._get_path(f"{FENCING_TOKENS_KEY}/{self.fencing_token}")

    def create_token(self) -> None:
        with translate_storage_errors("write to", self.url):
            os.makedirs(self.token_directory)

    def is_token_valid(self) -> bool:
        return os.path.isdir(self.token_directory)

    def release_token(self) -> None:
        with suppress(OSError):
            _revoke_token_directory(self.token_directory)

    def revoke_other_tokens(self) -> None:
        with translate_storage_errors("write to", self.url), suppress(FileNotFoundError):
            for token in os.listdir(self._get_path(FENCING_TOKENS_KEY)):
                if token != self.fencing_token:
                    _revoke_token_directory(self._get_path(f"{FENCING_TOKENS_KEY}/{token}"))

    def _make_temporary_path(self, path: str) -> str:
        stem = f"{path}." if self.fencing_token is None else f"{self.token_directory}/"
        return f"{stem}{uuid.uuid4().hex}{PARTIAL_SUFFIX}"

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        """Convert an OSError to StorageError, reporting a revoked fencing token if that is the cause."""
        with translate_storage_errors("write to", self.url):
            try:
                yield
            except OSError:
                self.check_fencing_token()
                raise


def _revoke_token_directory(directory: str) -> None:
    """Rename `directory`, so that tasks cannot add files, and remove it, for NFS clients that still hold its handle."""
    revoked_path = f"{os.path.dirname(directory)}/{uuid.uuid4().hex}"
    with suppress(FileNotFoundError):
        os.rename(directory, revoked_path)
    shutil.rmtree(revoked_path, ignore_errors=True)


def fsync_path(path: str | Path) -> None:
    """Flush the file or directory at `path` to disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:  # CIFS and some FUSE systems cannot fsync a directory
            if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not os.path.isdir(path):
                raise
        finally:
            os.close(descriptor)
