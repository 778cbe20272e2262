"""Acquiring the output location of a run: start, resume or replace a store without losing existing data."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from patchfold.errors import PatchfoldError, UsageError
from patchfold.storage.fs.backend import PARTIAL_SUFFIX, ROOT_KEY
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.staging import UPLOADING_KEY, discard_replaced, install_output, restore_replaced
from patchfold.storage.fs.storage_errors import StorageError
from patchfold.storage.store.attributes import to_json_value
from patchfold.storage.store.migration import FORMAT_VERSION, is_obsolete_file
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.transaction import recover_if_interrupted

_STAGING_SUFFIX = ".new"
_FILE_SUFFIXES = (".zip", ".csv", ".parquet", ".npy", ".h5ad", ".nc")


@contextmanager
def acquire_output(location: Location, run: Mapping[str, Any], overwrite: bool) -> Iterator[StoreGroup]:
    """Lock `location`, and yield a new store or the one that an identical run began.

    `run` holds the attributes that determine the result, such as `command`, `settings` and `sources`. The caller
    publishes the store as finished. With `overwrite`, the replacement is built in a sibling directory and installed
    when the block exits.
    """
    run, staging_location = to_json_value(run), location.append_suffix(_STAGING_SUFFIX)
    _complete_replacement(location)
    check_existing_output(location, run, overwrite)  # locking would create a file in an unrelated directory
    with location.lock(wait=False) as fenced_location:
        existing_store = check_existing_output(fenced_location, run, overwrite)
        is_resumed = False
        with ExitStack() as exit_stack:
            if existing_store is None:
                store = StoreGroup.create_empty(fenced_location, **run).publish()
            elif overwrite and (existing_store.finished or find_run_difference(existing_store, run)):
                store = exit_stack.enter_context(_open_staged_store(staging_location, run))
            else:
                store, is_resumed = recover_if_interrupted(existing_store), True
            try:
                yield _prepare_resume(store)
            except PatchfoldError as error:
                if not is_resumed and not isinstance(error, StorageError):
                    _remove_if_empty(store.location)
                raise
        if existing_store is not None and store.location == staging_location:
            _install_replacement(existing_store, staging_location)
    _complete_replacement(location)


def _prepare_resume(store: StoreGroup) -> StoreGroup:
    """Delete the temporary files of an older format's run. A store with no data yet takes the current format."""
    stored_format, location = store.attrs.patchfold_format, store.location
    if stored_format == FORMAT_VERSION:
        return store
    location.delete(*(key for key in location.list_keys() if is_obsolete_file(key, stored_format)))
    return store if store.nodes else store.with_current_format().publish()


def check_existing_output(location: Location, run: Mapping[str, Any], overwrite: bool) -> StoreGroup | None:
    """Return the store at `location`, or None. Raise if `run` may neither resume nor replace what is there."""
    existing_store = _find_store_or_empty(location)
    if existing_store is None:
        if location.url.lower().endswith(_FILE_SUFFIXES):
            raise UsageError(
                f"A store is a Zarr directory, and {location} names a file. Choose a name like out.zarr; "
                "`patchfold export` then writes other formats."
            )
        return None
    if overwrite and existing_store.finished and (foreign_name := _find_foreign_file(existing_store)):
        raise PatchfoldError(
            f"{location} also holds {foreign_name}, which patchfold did not put there, so `overwrite=True` will "
            "not replace it. Move that out, or choose another output."
        )
    if (
        overwrite
        and (appended_row_count := count_appended_rows(existing_store))
        and not _is_superseded(existing_store, run)
    ):
        raise PatchfoldError(
            f"{location} holds {appended_row_count:,} appended rows, which may exist nowhere else, so "
            "`overwrite=True` will not replace it. Choose another output, or delete it yourself."
        )
    if overwrite:
        _reject_reverting_run(existing_store, run)
    if not overwrite and (reason := find_run_difference(existing_store, to_json_value(run))):
        raise make_run_mismatch_error(location, reason)
    return existing_store


def make_run_mismatch_error(location: Location, reason: str) -> PatchfoldError:
    """Return the error for an output that a different run created; `reason` names the difference."""
    return PatchfoldError(
        f"{location} was made by another run: {reason}. Choose another output, or pass `overwrite=True`."
    )


def _find_foreign_file(store: StoreGroup) -> str | None:
    """Return the name of a top-level entry that patchfold did not write, or None. Hidden files are ignored."""
    names = {key.partition("/")[0] for key in store.location.list_keys()} - {
        *store.nodes,
        "models",
        "batches",
    }
    return min((name for name in names if not name.startswith((".", ROOT_KEY))), default=None)


def _reject_reverting_run(store: StoreGroup, run: Mapping[str, Any]) -> None:
    """Raise if replacing `store` with the output of `run` would restore its deleted rows or revert its updates."""
    attrs = store.attrs
    fingerprints = {part["fingerprint"] for part in attrs.sources}
    is_unchanged = [part["fingerprint"] in fingerprints for part in run["sources"]]
    # A refit repeats the deletions of its original store, but not those that were made in its output.
    has_own_deletions = attrs.deleted_rows and (attrs.rewritten_chunks or run["command"] != "update")
    if has_own_deletions and any(is_unchanged):
        raise PatchfoldError(
            f"Rows were deleted from {store.location}, and its unchanged input would restore them, so "
            "`overwrite=True` will not replace it. Remove those rows from the input, choose another output, or "
            "delete the store."
        )
    if store.primary_key and attrs.rewritten_chunks and all(is_unchanged):
        raise PatchfoldError(
            f"Rows of {store.location} were updated by key, and its unchanged input would revert them, so "
            "`overwrite=True` will not replace it. Choose another output, or delete the store."
        )


def _is_superseded(store: StoreGroup, run: Mapping[str, Any]) -> bool:
    """Return True if a refit created `store`, and `run` recomputes the same initial input and at least as many rows."""
    attrs = store.attrs
    is_same_stream = attrs.command == run["command"] == "update" and attrs.sources == run["sources"]
    return is_same_stream and store.n_rows == attrs.rows <= run["rows"]


def count_initial_rows(store: StoreGroup) -> int:
    """Return the number of rows that the run which created `store` wrote."""
    if store.has_windows:  # `sources` count the input's rows, not its windows
        return store.attrs.rows or 0
    return sum(part["rows"] for part in store.attrs.sources)


def count_appended_rows(store: StoreGroup) -> int:
    return store.n_rows - count_initial_rows(store) if store.finished else 0


def find_run_difference(store: StoreGroup, run: Mapping[str, Any]) -> str | None:
    """Describe the first difference between `run` and the run that created `store`, or return None."""
    for name, requested in run.items():
        recorded = getattr(store.attrs, name)
        if name == "sources":
            reason = _find_source_difference(store.attrs.sources, requested)
        elif isinstance(recorded, dict) and isinstance(requested, dict):
            reason = ", ".join(
                filter(None, (_describe_change(key, recorded.get(key), requested[key]) for key in requested))
            )
        else:
            reason = _describe_change(name, recorded, requested)
        if reason:
            return reason
    return None


def _describe_change(name: str, recorded: Any, requested: Any) -> str | None:
    if recorded == requested:
        return None
    if name.endswith("fingerprint"):
        return f"its {name.removesuffix('_fingerprint').replace('_', ' ')} differed"
    return f"{name} was {recorded!r:.80} and is now {requested!r:.80}"


def _find_source_difference(recorded: list[dict[str, Any]], requested: list[dict[str, Any]]) -> str | None:
    for old_source, new_source in zip(recorded, requested, strict=False):
        old_name, new_name = (part["location"] or "an array in memory" for part in (old_source, new_source))
        if old_name != new_name:
            return f"its input was {old_name} and is now {new_name}"
        if old_source["rows"] != new_source["rows"]:
            return f"its input, {old_name}, has changed from {old_source['rows']:,} rows to {new_source['rows']:,}"
        if old_source["fingerprint"] != new_source["fingerprint"]:
            return f"its input, {old_name}, has changed"
    return _describe_change("the number of input files", len(recorded), len(requested))


def _find_store_or_empty(location: Location) -> StoreGroup | None:
    """Return the store at `location`, or None if it holds at most a partial root document. Raise otherwise."""
    store = StoreGroup.open_if_exists(location)
    if store is None and not all(
        key.startswith(ROOT_KEY) and key.endswith(PARTIAL_SUFFIX) for key in location.list_keys()
    ):
        raise PatchfoldError(
            f"{location} exists and is not a patchfold store, so it is not modified. Choose another output."
        )
    return store


@contextmanager
def _open_staged_store(location: Location, run: Mapping[str, Any]) -> Iterator[StoreGroup]:
    """Yield the replacement store at `location`. Its `replaces` attribute distinguishes it from a user's store."""
    staged_store = _find_store_or_empty(location)
    if staged_store is not None and not staged_store.attrs.replaces:
        raise PatchfoldError(
            f"`overwrite=True` builds the new store at {location}, which is taken. Move that store."
        )
    if staged_store is not None and find_run_difference(staged_store, run):
        location.remove()
    with location.acquire_fencing_token() as fenced_location:
        yield (
            _find_store_or_empty(fenced_location)
            or StoreGroup.create_empty(fenced_location, **run, replaces=True).publish()
        )


def _remove_if_empty(location: Location) -> None:
    """Remove a new store that has no model or arrays, so that a corrected command can use `location`."""
    store = StoreGroup.open_if_exists(location)
    if store is not None and not store.nodes:
        location.remove()


def _install_replacement(old_store: StoreGroup, staging_location: Location) -> None:
    """Replace `old_store` with the finished store at `staging_location`. A rerun completes an interrupted call."""
    old_store.location.check_fencing_token()
    if not old_store.location.is_local:  # readers must not treat it as finished while its files are replaced
        old_store.with_attributes(finished=False, command="overwrite").publish()
    install_output(staging_location, old_store.location, keep=[ROOT_KEY])


def _complete_replacement(location: Location) -> None:
    """Recover from an interrupted replacement at `location`, and delete the remains of the replaced store."""
    staging_location = location.append_suffix(_STAGING_SUFFIX)
    restore_replaced(staging_location, location)
    store = StoreGroup.open_if_exists(location)
    if store is not None and store.finished and store.attrs.replaces:
        with location.lock(wait=True) as fenced_location:
            if (store := _find_store_or_empty(fenced_location)) and store.attrs.replaces:
                staging_location.remove()
                fenced_location.delete(UPLOADING_KEY)
                replace(store, attrs=store.attrs.without_key("replaces")).publish()
    discard_replaced(staging_location)
