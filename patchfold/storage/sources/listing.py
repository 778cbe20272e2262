"""Expansion of paths, globs and Parquet directories to files, in row order."""

import glob
import os
import re
from collections.abc import Sequence
from typing import Any

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.base import Source
from patchfold.storage.sources.table_formats import reject_table_formats

_PARQUET_SUFFIXES = {"parquet", "parq", "pq"}


def list_inputs(inputs: Any, order: Sequence[str | None] = ()) -> list[Any]:
    """Return a Location for each file in `inputs`, and each object unchanged. No match of a glob is opened.

    `order` lists the locations that an earlier run read; a Parquet directory returns those parts first, in that order.
    """
    if isinstance(inputs, list | tuple) and inputs and _is_input(inputs[0]):
        return [expanded for item in inputs for expanded in list_inputs(item, order)]
    if not isinstance(inputs, str | os.PathLike):
        return [inputs]
    location = Location.from_path(inputs)
    with translate_read_errors(str(location), "Check the path or URL and your access to it."):
        if location.exists():
            matches = [location]
        elif glob.has_magic(str(location)):
            matches = location.glob()
        elif location.is_zarr():
            return [location]
        else:
            raise PatchfoldError(f"The input {location} does not exist. Check the path.")
        if not matches:
            raise PatchfoldError(f"No file matches {location}. Check the pattern.")
        if matches[0].is_directory() and not matches[0].is_zarr():
            reject_table_formats(matches)
            matches = [
                part for directory in matches for part in _list_parquet_parts(directory, order) or [directory]
            ]
        parents = (match.parent for match in matches if _has_parquet_suffix(match))
        reject_table_formats(dict.fromkeys(filter(None, parents)))
        return list(matches)


def _is_input(item: Any) -> bool:
    """Return True if the list element `item` is a separate input rather than a row."""
    return (
        isinstance(item, str | os.PathLike | Location | Source)
        or hasattr(item, "data_vars")
        or len(getattr(item, "shape", ())) > 1
    )


def _list_parquet_parts(directory: Location, order: Sequence[str | None]) -> list[Location]:
    """Return the files that pyarrow would read, in Dask's order, or none unless `directory` is mostly Parquet."""
    filesystem, root = directory.get_filesystem()
    keys = [path[len(root) :].lstrip("/") for path in filesystem.find(root)]
    visible_keys = [key for key in keys if key and not re.search(r"(^|/)[_.]", key)]
    parts = [
        directory / key for key in sorted(visible_keys, key=_natural_sort_key) if _is_parquet(directory / key)
    ]
    if 2 * len(parts) <= len(visible_keys) and not _has_parquet_suffix(directory):
        return []
    files_by_name = {str(directory / key): directory / key for key in keys}
    earlier_parts = [files_by_name[name] for name in order if name in files_by_name]
    return list(dict.fromkeys([*earlier_parts, *parts]))


def _natural_sort_key(key: str) -> list[str | int]:
    """Return a sort key that orders `part.2` before `part.10`."""
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", key))]


def _has_parquet_suffix(location: Location) -> bool:
    return not _PARQUET_SUFFIXES.isdisjoint(location.suffixes[-1:])


def _is_parquet(location: Location) -> bool:
    if _has_parquet_suffix(location):
        return True
    with location.open() as file:
        return file.read(4) == b"PAR1"
