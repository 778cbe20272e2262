"""The checkpoints of input files: one record for each version of a file that a store has read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patchfold.storage.store.batch_log import get_file_name
from patchfold.storage.store.hash_index import HashIndex, hash_text, make_entries
from patchfold.storage.store.paged_log import CHECKPOINT_LOG
from patchfold.storage.store.store import StoreGroup

#: An entry's value is a checkpoint's index. Its row is that index too, or 0 if only the latest is needed.
_FILE_INDEX = "files"


@dataclass(frozen=True)
class FileCheckpoint:
    """One version of a file. A last line without a line ending is *unterminated*, and its writer may extend it."""

    location: str
    read_options: dict[str, Any]
    #: The number of rows before any unterminated line, and the digests of their features and metadata.
    row_count: int
    digest: int | None
    metadata_digest: int | None = None  #: None if converted from format 1 or 2
    #: The rows that were stored from this version, as [first row in the file, first row in the store, count].
    stored_ranges: list[list[int]] = field(default_factory=list)
    #: With an unterminated line: the `digest` and `metadata_digest` that include it, its store `row`, and the
    #: `size` and `hash` of its bytes. Any but the first may be None.
    unterminated_line: dict[str, Any] | None = None
    #: The hashes of the features of the first and the last of those rows.
    end_readings: list[int] = field(default_factory=list)
    inode_and_mtime: list[int] | None = None
    fingerprint: str | None = None  #: identifies the file if format 1 recorded no digest
    previous: int | None = None  #: the index of the last checkpoint before this one at `location`


class CheckpointCatalog:
    """The checkpoints of a store, with those added since it was read. The caller holds the lock."""

    def __init__(self, store: StoreGroup) -> None:
        self._store, self._index = store, HashIndex(store, _FILE_INDEX)
        self._stored_count = CHECKPOINT_LOG.count_entries(store)
        self._added: list[FileCheckpoint] = []

    @property
    def has_additions(self) -> bool:
        return bool(self._added)

    def get_checkpoint(self, index: int) -> FileCheckpoint:
        if index >= self._stored_count:
            return self._added[index - self._stored_count]
        return FileCheckpoint(**CHECKPOINT_LOG.read_entry(self._store, index))

    def find_latest_index(self, location: str) -> int | None:
        """Return the index of the latest checkpoint at `location`, or None."""
        return next(
            iter(self.find_entries(np.array([hash_text(location)], np.uint64))["value"].tolist()), None
        )

    def find_by_name(self, location: str) -> list[int]:
        """Return the indices of the converted checkpoints whose file has the name of `location`."""
        return self.find_entries(np.array([hash_text(get_file_name(location))], np.uint64))["value"].tolist()

    def find_entries(self, hashes: np.ndarray) -> np.ndarray:
        """Return the index entries with one of `hashes`, sorted by hash. Their values are checkpoint indices."""
        return self._index.find_entries(hashes)

    def iter_history(self, index: int | None) -> Iterator[FileCheckpoint]:
        """Yield the checkpoint at `index` and the earlier ones at its location, newest first."""
        while index is not None:
            yield (checkpoint := self.get_checkpoint(index))
            index = checkpoint.previous

    def add_checkpoint(self, checkpoint: FileCheckpoint, edge_hashes: Iterable[int] = ()) -> None:
        """Add `checkpoint`, to be found by its location, by the sum of its digests, and by `edge_hashes`."""
        index = self._stored_count + len(self._added)
        self._added.append(checkpoint)
        latest_hashes, shared_hashes = [hash_text(checkpoint.location), *edge_hashes], []
        if checkpoint.digest is not None and checkpoint.row_count:
            shared_hashes.append((checkpoint.digest + (checkpoint.metadata_digest or 0)) % 2**64)
        if checkpoint.metadata_digest is None:
            shared_hashes.append(hash_text(get_file_name(checkpoint.location)))
        rows = [0] * len(latest_hashes) + [index] * len(shared_hashes)
        self._index.add_entries(
            make_entries(np.array(latest_hashes + shared_hashes, np.uint64), np.array(rows), index)
        )

    def flush(self, store: StoreGroup) -> StoreGroup:
        """Write the added checkpoints through the writable snapshot `store`, and return the one that lists them."""
        return self._index.flush(CHECKPOINT_LOG.append_entries(store, [vars(added) for added in self._added]))


def read_checkpoints(store: StoreGroup) -> Sequence[FileCheckpoint]:
    """Return all checkpoints of `store`, oldest first."""
    return [FileCheckpoint(**entry) for entry in CHECKPOINT_LOG.iter_entries(store)]
