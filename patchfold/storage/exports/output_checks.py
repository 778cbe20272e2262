"""Validation of an export's output location and suffix."""

import os
from collections.abc import Collection
from itertools import chain

from patchfold.errors import PatchfoldError, UsageError
from patchfold.storage.fs.location import Location, resolve_location
from patchfold.storage.store.batch_log import read_batches
from patchfold.storage.store.store import StoreGroup


def match_suffix(out: str | os.PathLike[str], suffixes: Collection[str]) -> str:
    """Return the first of `suffixes` that `out` ends with, or raise UsageError."""
    if not isinstance(out, str | os.PathLike):
        raise UsageError(f"The output must be a path or a URL, not of type {type(out).__name__}.")
    location = Location.from_path(out)
    for suffix in suffixes:
        if str(location).lower().endswith(suffix):
            return suffix
    raise UsageError(
        f"Cannot infer a format from the name {location}. End it in one of {', '.join(suffixes)}."
    )


def reject_store_overlap(store: StoreGroup, target: Location) -> None:
    """Raise PatchfoldError if `target` is inside `store` or contains it."""
    if _is_within(store.location, target) or _is_within(target, store.location):
        raise PatchfoldError(f"Writing {target} would change the store itself. Choose an output outside it.")


def reject_input_overlap(store: StoreGroup, target: Location) -> None:
    """Raise PatchfoldError if `target` is, or contains, an input that `store` records."""
    appended_sources = (part for batch in read_batches(store) for part in batch["sources"])
    input_locations = (part["location"] for part in chain(store.attrs.sources, appended_sources))
    for location in filter(None, chain(input_locations, [store.attrs.labels_file])):
        if _is_within(resolve_location(location), target):
            raise PatchfoldError(
                f"{target} is an input of the store, so it is left alone. Choose another output."
            )


def _is_within(inner: Location, outer: Location) -> bool:
    return f"{inner}/".replace(os.sep, "/").startswith(f"{outer}/".replace(os.sep, "/"))
