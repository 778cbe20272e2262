"""Atomic changes to a finished store: a reader, or a run after a crash, sees either the old or the new state.

New data is written where the root document does not yet refer to it: past the last row, or under a new key.
Replacing that document commits. Each array's own document is written afterwards, for readers that open it directly.

A committed file is changed through a redo journal. Its new content is written under JOURNAL_PREFIX, and the root
document lists its key, which redirects readers. After the commit, each such file is copied to its key, the root
document is replaced by one without the list, and the journal is deleted.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from patchfold.errors import PatchfoldError, StoreWarning, warn
from patchfold.storage.fs.backend import ROOT_KEY
from patchfold.storage.fs.location import Location
from patchfold.storage.store.hash_index import list_unused_shards
from patchfold.storage.store.migration import is_obsolete_file
from patchfold.storage.store.state_files import STATE_PREFIX, list_state_file_keys
from patchfold.storage.store.store import JOURNAL_PREFIX, StoreGroup
from patchfold.storage.store.update_sample import list_unused_pages

#: Exists while a transaction is open, so that the next writer can detect an interrupted one.
MARKER_KEY = "status/.changing"


@contextmanager
def open_transaction(location: Location) -> Iterator[Transaction]:
    """Acquire the store's lock, recover from any interrupted transaction, and yield a new one."""
    with location.lock(wait=True) as fenced_location:
        store = recover_if_interrupted(StoreGroup.open(location).with_location(fenced_location))
        try:
            with fenced_location.write_in_background() as background:
                yield Transaction(store.with_location(location), fenced_location, background)
        except BaseException:
            with suppress(PatchfoldError):  # the marker remains, and the next writer retries the recovery
                if location.is_local and location.read(MARKER_KEY) is not None:
                    fenced_location.check_fencing_token()
                    with location.acquire_fencing_token() as recovery_location:  # fences off running tasks
                        recover_if_interrupted(StoreGroup.open(recovery_location))
            raise


class Transaction:
    """One locked change: read `store`, call `begin`, write through the snapshot that it returns, and `commit`."""

    def __init__(self, store: StoreGroup, fenced_location: Location, background_location: Location) -> None:
        self.store = store
        self._fenced_location, self._background_location = fenced_location, background_location

    def begin(self, is_small: bool = False) -> StoreGroup:
        """Write the marker and return a writable snapshot of the next revision.

        If `is_small`, only this process writes and the data fits in memory, so writes run in the background.
        """
        self._fenced_location.write(MARKER_KEY, b"")
        store = self.store.with_location(self._background_location if is_small else self._fenced_location)
        return store.with_current_format().with_attributes(revision=store.attrs.revision + 1)

    def commit(self, new_store: StoreGroup, deletes_orphans: bool = False) -> StoreGroup:
        """Make `new_store` the store's state. Every file that it refers to must have been written durably.

        If `deletes_orphans`, the store is also searched for files that earlier writers failed to delete.
        """
        old_store, documents = self.store, new_store.serialize_metadata()

        def write_documents(node_names: list[str], durable: bool) -> None:
            keys = (f"{name}/{ROOT_KEY}" for name in node_names)
            self._background_location.write_all({key: documents[key] for key in keys}, durable)
            self._background_location.wait_for_writes()

        write_documents([name for name in new_store.nodes if name not in old_store.nodes], durable=True)
        self._fenced_location.write(ROOT_KEY, documents[ROOT_KEY], durable=True)
        self.store = new_store.with_location(old_store.location)
        try:
            self.store = _replay_journal(self.store, self._fenced_location)
            write_documents(
                [name for name in old_store.nodes if old_store.nodes[name] != new_store.nodes[name]], False
            )
            if deletes_orphans:
                delete_orphan_files(self.store.with_location(self._fenced_location))
            self._fenced_location.delete(
                *list_unused_pages(self.store, old_store),
                *list_unused_shards(self.store, old_store),
                *sorted(list_state_file_keys(old_store) - list_state_file_keys(new_store)),
                MARKER_KEY,
            )
        except PatchfoldError as error:  # raising would make the caller retry a committed change
            warn(
                f"The change is committed, but cleanup is left to the next append, update or delete. {error}",
                StoreWarning,
            )
        return self.store


def recover_if_interrupted(store: StoreGroup) -> StoreGroup:
    """Complete the last commit of `store`, delete uncommitted files, and return it. The caller holds the lock."""
    if not store.attrs.journal and store.location.read(MARKER_KEY) is None:
        return store
    store = _replay_journal(store, replace(store.location, redirects={}))
    location = store.location
    for key, content in store.serialize_metadata().items():
        if key != ROOT_KEY and location.read(key) != content:
            location.write(key, content)
    delete_orphan_files(store)
    location.delete(MARKER_KEY)
    return store


def delete_orphan_files(store: StoreGroup) -> None:
    """Delete the files that the committed snapshot `store` does not refer to. The caller holds the lock.

    Remote deletions are not fenced, and a late one could hit the next writer's file. There, only keys that no later
    revision can use are deleted.
    """
    state_keys, is_local = list_state_file_keys(store), store.location.is_local

    def is_orphan(key: str) -> bool:
        if key.startswith(JOURNAL_PREFIX):
            return key not in store.attrs.journal.values()
        if key.startswith(STATE_PREFIX) and key not in state_keys:
            revision = key.removeprefix(STATE_PREFIX).partition(".")[0]
            return revision.isdigit() and (is_local or int(revision) <= store.attrs.revision)
        return is_local and (is_obsolete_file(key) or _is_uncommitted_chunk(store, key))

    orphan_keys = [*list_unused_pages(store), *list_unused_shards(store)]
    orphan_keys += filter(is_orphan, store.location.list_keys())
    store.location.check_fencing_token()  # otherwise the listing may include a later writer's journal
    store.location.delete(*orphan_keys)


def _is_uncommitted_chunk(store: StoreGroup, key: str) -> bool:
    """Return True if `key` is a chunk past the last committed row."""
    name, *key_parts = key.split("/")
    if name in store.columns and key_parts[0] == "c" and len(store.shape) == 1:
        return key_parts[1].isdigit() and int(key_parts[1]) >= store.columns[name].n_chunks
    return False


def _replay_journal(store: StoreGroup, fenced_location: Location) -> StoreGroup:
    """Copy the journal of the committed `store` to its keys, delete it, and return the snapshot without it."""
    if not store.attrs.journal:
        return store
    journal_keys = store.attrs.journal
    for key, journal_key in journal_keys.items():
        if (content := fenced_location.read(journal_key)) is not None:  # an unchanged chunk is not written
            fenced_location.write(key, content, durable=True)
    store = replace(store, attrs=store.attrs.without_key("journal")).with_location(store.location)
    fenced_location.write(ROOT_KEY, store.serialize_metadata()[ROOT_KEY], durable=True)
    fenced_location.delete(*journal_keys.values())
    return store
