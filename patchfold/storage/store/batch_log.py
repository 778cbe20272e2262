"""The log of appended batches, with lookup by batch id at a cost independent of its length.

A hash-partitioned index maps ids to batch indices. A batch that inserted no rows is logged only to record its id.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from patchfold.storage.store.bundles import (
    Bundle,
    DamagedFileError,
    make_damaged_file_error,
    read_bundle,
    write_bundle,
)
from patchfold.storage.store.hash_index import hash_text, list_shard_keys
from patchfold.storage.store.migration import INITIAL_RECORDS_KEY, migrate_batch_entry
from patchfold.storage.store.paged_log import BATCH_LOG, CHECKPOINT_LOG, ENTRIES_PER_PAGE
from patchfold.storage.store.store import StoreGroup

_BUCKET_COUNT = 4096

BatchEntry = dict[str, Any]


def count_batches(store: StoreGroup) -> int:
    return BATCH_LOG.count_entries(store)


def read_batches(store: StoreGroup) -> Iterator[BatchEntry]:
    """Yield the entry of every batch that inserted rows, oldest first."""
    return (dict(migrate_batch_entry(entry)) for entry in BATCH_LOG.iter_entries(store) if entry["rows"])


def read_last_batch(store: StoreGroup) -> BatchEntry | None:
    """Return the latest entry that inserted rows among the last ENTRIES_PER_PAGE, or None."""
    batch_indices = range(count_batches(store))[-ENTRIES_PER_PAGE:]
    entries = (_read_entry(store, batch_index) for batch_index in reversed(batch_indices))
    return next((entry for entry in entries if entry["rows"]), None)


def find_batch(store: StoreGroup, batch_id: str) -> BatchEntry | None:
    """Return the entry whose id is `batch_id`, or None."""
    id_hash = _hash_batch_id(batch_id)
    pairs = _read_bucket(store, _get_bucket_key(id_hash))
    # False candidates come from hash collisions and from the index entries of an interrupted append.
    candidate_indices = pairs[pairs[:, 0] == np.uint64(id_hash), 1].tolist()
    entries = (_read_entry(store, batch_index) for batch_index in reversed(candidate_indices))
    return next((entry for entry in entries if entry["id"] == batch_id), None)


def get_file_name(location: str) -> str:
    """Return the last component of a path or URL."""
    return location.replace(os.sep, "/").rpartition("/")[2]


def append_batch_entry(store: StoreGroup, entry: Mapping[str, Any]) -> StoreGroup:
    """Write `entry` and index its id, and return the snapshot that counts it."""
    if entry["id"] is not None:
        id_hash = _hash_batch_id(entry["id"])
        key, new_pair = _get_bucket_key(id_hash), np.array([[id_hash, count_batches(store)]], np.uint64)
        pairs = np.concatenate([_read_bucket(store, key), new_pair])
        write_bundle(store.location, key, Bundle({"pairs": pairs}, {}), durable=True)
    return BATCH_LOG.append_entries(store, [dict(entry)])


def rewrite_batch_entries(store: StoreGroup, function: Callable[[BatchEntry], BatchEntry]) -> StoreGroup:
    """Replace each entry that inserted rows by `function(entry)`, and return the snapshot that journals the changes."""
    for page_index, key in enumerate(BATCH_LOG.list_page_keys(store)):
        entries = [dict(migrate_batch_entry(entry)) for entry in BATCH_LOG.read_page(store, page_index)]
        new_entries = [function(dict(entry)) if entry["rows"] else entry for entry in entries]
        if new_entries != entries:
            store = store.with_journaled_keys([key])
            BATCH_LOG.write_page(store, page_index, new_entries)
    return store


def list_batch_log_keys(store: StoreGroup) -> set[str]:
    """Return the keys of the committed pages of both logs, and of the index buckets of the readable batch ids."""
    keys = set(BATCH_LOG.list_page_keys(store))
    for page_index in range(len(keys)):
        with suppress(DamagedFileError):
            batch_ids = [entry["id"] for entry in BATCH_LOG.read_page(store, page_index)]
            keys |= {
                _get_bucket_key(_hash_batch_id(batch_id)) for batch_id in batch_ids if batch_id is not None
            }
    return keys | set(CHECKPOINT_LOG.list_page_keys(store))


def copy_batch_files(origin: StoreGroup, target: StoreGroup) -> StoreGroup:
    """Copy the logs and indexes from `origin` to `target`, which holds the same rows."""
    # Formats 1 and 2 keep their file records until an append converts them.
    legacy_keys = [INITIAL_RECORDS_KEY] * (origin.attrs.checkpoints is None)
    for key in (*sorted(list_batch_log_keys(origin) | list_shard_keys(origin)), *legacy_keys):
        if (content := origin.location.read(key)) is not None:
            target.location.write(key, content, durable=True)
        elif key not in legacy_keys:
            raise make_damaged_file_error(origin.location, f"{key} is missing")
    names = ("batches", "checkpoints", "hash_indexes")
    return target.with_subgroups("batches").with_attributes(**origin.attrs.select_recorded(*names))


def _read_entry(store: StoreGroup, batch_index: int) -> BatchEntry:
    return dict(migrate_batch_entry(BATCH_LOG.read_entry(store, batch_index)))


def _read_bucket(store: StoreGroup, key: str) -> np.ndarray:
    """Return the committed (id hash, batch index) pairs of bucket `key`, with shape (n_pairs, 2)."""
    if not count_batches(store) or store.location.read(key) is None:
        return np.empty((0, 2), np.uint64)
    pairs = read_bundle(store.location, key).arrays["pairs"]
    return pairs[pairs[:, 1] < count_batches(store)]


def _hash_batch_id(batch_id: str) -> int:
    return hash_text(f"id:{batch_id}")


def _get_bucket_key(id_hash: int) -> str:
    return f"batches/index/{id_hash % _BUCKET_COUNT:03x}.npz"
