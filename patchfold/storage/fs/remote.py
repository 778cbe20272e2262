"""The storage backend for remote file systems. In an object store a put is atomic and durable, and a move is a copy.

A fencing token is valid while its marker file exists. A task puts its files in the token's directory, checks the
marker, and has the service copy or rename them to their keys. Revocation deletes the marker and then the files, so the
revoker finds the files of any task that passed the check, and that task's copy fails. Where the service supports it,
the root metadata is put conditionally on its ETag, which revocation changes.
"""

import os
import time
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any

from patchfold.errors import PatchfoldError, require
from patchfold.storage.fs import conditional_put
from patchfold.storage.fs.backend import FENCING_TOKENS_KEY, LOCK_KEY, ROOT_KEY, StorageBackend
from patchfold.storage.fs.file_server import FileServer, has_server_side_copy
from patchfold.storage.fs.lease import hold_lease
from patchfold.storage.fs.storage_errors import translate_storage_errors

_MARKER_NAME = "open"
_MAX_CONCURRENT_REQUESTS = 16
_COPY_TIMEOUT_SECONDS, _COPY_POLL_SECONDS = 300.0, 0.1


def open_url(url: str, **options: Any) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, created with `options`, and the path on it."""
    import fsspec

    if url.startswith("s3://"):
        require("s3fs", "s3")
    return fsspec.url_to_fs(url, **options)


def run_concurrently(request: Callable[[str], object], keys: Iterable[str]) -> None:
    """Call `request` on each of `keys` in a thread pool, and raise the first error."""
    keys = list(keys)
    if len(keys) == 1:
        request(keys[0])
        return
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        # An error cancels the queued requests.
        for _ in pool.map(request, keys, buffersize=16 * _MAX_CONCURRENT_REQUESTS):
            pass


class RemoteBackend(StorageBackend):
    @cached_property
    def _filesystem_and_root(self) -> tuple[Any, str]:
        # SFTP has no listings cache and rejects the option. Any option gives stores a connection apart from inputs'.
        is_sftp = self.url.startswith(("sftp://", "ssh://"))
        filesystem, root = open_url(
            self.url, **{"temppath": "/tmp"} if is_sftp else {"use_listings_cache": False}
        )
        return filesystem if has_server_side_copy(filesystem) else FileServer(filesystem, root), root

    @property
    def _filesystem(self) -> Any:
        return self._filesystem_and_root[0]

    def _get_path(self, key: str) -> str:
        return f"{self._filesystem_and_root[1]}/{key}".rstrip("/")

    def _translate_errors(self, action: str) -> AbstractContextManager[None]:
        return translate_storage_errors(action, self.url, Exception)

    def read(self, key: str) -> bytes | None:
        with self._translate_errors("read"), suppress(FileNotFoundError):
            return self._filesystem.cat_file(self._get_path(key))
        return None

    def get_stat_signature(self, key: str) -> Hashable:
        with self._translate_errors("read"), suppress(FileNotFoundError):
            return self._filesystem.ukey(self._get_path(key))
        return None

    def write(self, files: Mapping[str, bytes], durable: bool) -> None:
        *leading_keys, last_key = files
        with self._translate_errors("write to"):
            if self.fencing_token is None:
                for keys in (leading_keys, [last_key]):
                    run_concurrently(
                        lambda key: self._filesystem.pipe_file(self._get_path(key), files[key]), keys
                    )
            elif list(files) == [ROOT_KEY] and self._has_conditional_put():
                self._put_root(lambda: files[ROOT_KEY])
            else:
                self._write_fenced(files)

    def _write_fenced(self, files: Mapping[str, bytes]) -> None:
        staged_keys = {key: self._get_token_key(uuid.uuid4().hex) for key in files}
        *leading_keys, last_key = files
        try:
            run_concurrently(
                lambda key: self._filesystem.pipe_file(self._get_path(staged_keys[key]), files[key]), files
            )
            self.check_fencing_token()
            for keys in (leading_keys, [last_key]):
                run_concurrently(lambda key: self._publish_file(staged_keys[key], key, len(files[key])), keys)
        except OSError:
            self.check_fencing_token()
            raise
        finally:
            with suppress(Exception):  # releasing the token deletes them too
                self._delete_unfenced(staged_keys.values())

    def _publish_file(self, staged_key: str, key: str, size: int) -> None:
        """Rename or copy `staged_key` to `key`, and return once all `size` bytes have arrived."""
        source, destination = self._get_path(staged_key), self._get_path(key)
        if isinstance(self._filesystem, FileServer):
            self._filesystem.move_file(source, destination)
            return
        self._filesystem.cp_file(source, destination)
        # Azure copies asynchronously: the destination is empty until the copy ends, and it fails without its source.
        deadline = time.monotonic() + _COPY_TIMEOUT_SECONDS
        while self._filesystem.size(destination) != size:
            self.check_fencing_token()
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"the server-side copy to {key} did not finish in {_COPY_TIMEOUT_SECONDS:g} s"
                )
            time.sleep(_COPY_POLL_SECONDS)

    def _put_root(self, get_content: Callable[[], bytes | None]) -> None:
        """Put the result of `get_content` as the root metadata, conditionally on its ETag.

        The ETag is read before the token is checked, so a revocation either fails the check or changes the ETag.
        """
        path = self._get_path(ROOT_KEY)
        while True:
            etag = conditional_put.get_etag(self._filesystem, path)
            new_content = get_content()
            self.check_fencing_token()
            try:
                if new_content is None or conditional_put.put_if_match(
                    self._filesystem, path, new_content, etag
                ):
                    return
            except BaseException:  # the put may still arrive, so leave a token for the next writer to revoke
                self._filesystem.pipe_file(
                    self._get_path(f"{FENCING_TOKENS_KEY}/{uuid.uuid4().hex}/{_MARKER_NAME}"), b""
                )
                raise

    def _has_conditional_put(self) -> bool:
        return conditional_put.has_conditional_put(self._filesystem, self._get_path(LOCK_KEY))

    def list_all_keys(self, prefix: str = "") -> Iterator[str]:
        with self._translate_errors("list"), suppress(FileNotFoundError):
            paths = self._filesystem.find(self._get_path(prefix))
            return (path.removeprefix(self._get_path("")).lstrip("/") for path in paths)
        return iter(())

    def delete(self, *keys: str) -> None:
        if keys:
            self.check_fencing_token()
            self._delete_unfenced(keys)

    def _delete_unfenced(self, keys: Iterable[str]) -> None:
        def delete_key(key: str) -> None:
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(self._get_path(key))  # `rm` would expand the path as a glob

        with self._translate_errors("write to"):
            run_concurrently(delete_key, keys)

    def lock(self, wait: bool) -> AbstractContextManager[object]:
        with self._translate_errors("write to"):
            return hold_lease(self._filesystem, self._get_path(LOCK_KEY), self.url, wait)

    def _get_token_key(self, name: str = "") -> str:
        return f"{FENCING_TOKENS_KEY}/{self.fencing_token}/{name}"

    def create_token(self) -> None:
        with self._translate_errors("write to"):
            self._filesystem.pipe_file(self._get_path(self._get_token_key(_MARKER_NAME)), b"")

    def is_token_valid(self) -> bool:
        return self.read(self._get_token_key(_MARKER_NAME)) is not None

    def release_token(self) -> None:
        with suppress(PatchfoldError):
            self._delete_unfenced([self._get_token_key(_MARKER_NAME)])
            self._delete_unfenced(self.list_all_keys(self._get_token_key()))

    def revoke_other_tokens(self) -> None:
        def list_other_token_keys() -> list[str]:
            return [
                key
                for key in self.list_all_keys(FENCING_TOKENS_KEY)
                if not key.startswith(self._get_token_key())
            ]

        if other_keys := list_other_token_keys():
            token_directories = {key.rpartition("/")[0] for key in other_keys}
            self._delete_unfenced(f"{directory}/{_MARKER_NAME}" for directory in token_directories)
            self._delete_unfenced(
                key for key in list_other_token_keys() if key.rpartition("/")[0] in token_directories
            )
            with self._translate_errors("write to"):
                if self._has_conditional_put():
                    self._put_root(lambda: _randomize_etag(self.read(ROOT_KEY)))


def _randomize_etag(document: bytes | None) -> bytes | None:
    """Return the JSON `document` with random trailing whitespace, which changes its ETag but not its value."""
    return document and document.rstrip() + bytes(b" \t"[byte & 1] for byte in os.urandom(64))
