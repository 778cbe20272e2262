"""The interface between a store and the directory that holds it, on a disk or a remote file system.

Writes are fenced. A writer creates a fencing token, which is a subdirectory, and revokes every other token by deleting
its subdirectory. Each file is written to that subdirectory and then moved to its key. A move fails once its source is
deleted, so no write under a revoked token takes effect, however long its task was stalled. This holds even where the
lock fails to exclude a second writer.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from io import BytesIO
from typing import IO

from patchfold.storage.fs.storage_errors import make_revoked_error

ROOT_KEY = "zarr.json"
#: These are in an array's directory, because Zarr warns about unknown files in a group's directory.
LOCK_KEY, FENCING_TOKENS_KEY = "status/.lock", "status/.turns"
PARTIAL_SUFFIX = ".partial"


@dataclass(frozen=True)
class StorageBackend(ABC):
    """Files addressed by keys such as `status/c/0`. A key is never expanded as a glob pattern."""

    url: str = field(repr=False)
    #: The token that authorizes changes; None for unfenced changes.
    fencing_token: str | None = None

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if it does not exist."""

    def open_reader(self, key: str) -> IO[bytes] | None:
        """Open `key` for reading, or return None if it does not exist."""
        return None if (content := self.read(key)) is None else BytesIO(content)

    @abstractmethod
    def get_stat_signature(self, key: str) -> Hashable:
        """Return a value that changes when the file at `key` does, without reading it where possible."""

    @abstractmethod
    def write(self, files: Mapping[str, bytes], durable: bool) -> None:
        """Write each of `files` atomically, the last one after all others. If `durable`, also flush them to disk."""

    @contextmanager
    def open_writer(self, key: str, durable: bool) -> Iterator[IO[bytes]]:
        """Yield a file object whose content replaces `key` atomically when the block ends."""
        buffer = BytesIO()
        yield buffer
        self.write({key: buffer.getvalue()}, durable)

    @abstractmethod
    def list_all_keys(self) -> Iterator[str]:
        """Yield the key of every file. If the URL is itself a file, its key is empty."""

    def list_keys(self) -> Iterator[str]:
        """Yield the key of every file except the lock and the files of fencing tokens."""
        return (
            key for key in self.list_all_keys() if key != LOCK_KEY and not key.startswith(FENCING_TOKENS_KEY)
        )

    @abstractmethod
    def delete(self, *keys: str) -> None:
        """Delete `keys`, ignoring those that do not exist."""

    def remove(self) -> None:
        """Delete every file, the root metadata last, so that an interrupted removal is still recognized as a store."""
        self.check_fencing_token()
        unfenced = replace(self, fencing_token=None)
        unfenced.revoke_other_tokens()
        unfenced.delete(*(key for key in self.list_keys() if key != ROOT_KEY))
        unfenced.delete(*self.list_keys())

    @abstractmethod
    def lock(self, wait: bool) -> AbstractContextManager[object]:
        """Hold the writer lock. Unless `wait`, raise PatchfoldError if another process holds it."""

    @contextmanager
    def acquire_fencing_token(self) -> Iterator[str]:
        """Yield a new fencing token after revoking all others.

        Each writer creates its token before it lists the others, so of two concurrent writers at least one is revoked.
        """
        fenced = replace(self, fencing_token=uuid.uuid4().hex)
        fenced.create_token()
        fenced.revoke_other_tokens()
        try:
            yield str(fenced.fencing_token)
        finally:
            fenced.release_token()

    def check_fencing_token(self) -> None:
        """Raise StorageError if another writer has revoked this backend's fencing token."""
        if self.fencing_token is not None and not self.is_token_valid():
            raise make_revoked_error(self.url)

    @abstractmethod
    def create_token(self) -> None: ...

    @abstractmethod
    def is_token_valid(self) -> bool: ...

    @abstractmethod
    def release_token(self) -> None:
        """Revoke this backend's token. Errors are ignored, since the next writer revokes it too."""

    @abstractmethod
    def revoke_other_tokens(self) -> None: ...
