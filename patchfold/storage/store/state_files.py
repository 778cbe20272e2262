"""Named bundles that are committed with a transaction, such as an index or the tail of a series.

The root document maps each name to the revision that wrote it, and that revision is part of the file's key. A
committed file is therefore never overwritten: the transaction deletes it once a commit has replaced or removed it.
Read these files under the writer lock, since an older snapshot's files may be gone.
"""

from collections.abc import Iterable

from patchfold.storage.store.bundles import Bundle, read_bundle, write_bundle
from patchfold.storage.store.store import StoreGroup

STATE_PREFIX = "batches/state/"


def get_state_file_key(store: StoreGroup, name: str) -> str:
    """Return the key of the state file `name`, which `store` must list."""
    return f"{STATE_PREFIX}{store.attrs.state_files[name]}.{name}.npz"


def list_state_file_keys(store: StoreGroup) -> set[str]:
    """Return the key of every state file that `store` lists."""
    return {get_state_file_key(store, name) for name in store.attrs.state_files}


def read_state_file(store: StoreGroup, name: str) -> Bundle | None:
    """Return the state file `name`, or None if `store` does not list it. Raise DamagedFileError if it is corrupt."""
    if name not in store.attrs.state_files:
        return None
    return read_bundle(store.location, get_state_file_key(store, name))


def write_state_file(store: StoreGroup, name: str, bundle: Bundle) -> StoreGroup:
    """Write `bundle` as `name`, and return the snapshot that lists it.

    `store` is the snapshot of an open transaction, or an unfinished store.
    """
    state_files = store.attrs.state_files | {name: store.attrs.revision}
    store = store.with_subgroups("batches").with_attributes(state_files=state_files)
    write_bundle(store.location, get_state_file_key(store, name), bundle, durable=True)
    return store


def without_state_files(store: StoreGroup, names: Iterable[str]) -> StoreGroup:
    """Return a snapshot that does not list `names`. Committing it deletes their files."""
    removed_names = set(names)
    return store.with_attributes(
        state_files={
            name: revision for name, revision in store.attrs.state_files.items() if name not in removed_names
        }
    )
