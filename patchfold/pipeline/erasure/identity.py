"""The part of a deletion that concerns row identity: key lookup, and removal of keys from the index."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.pipeline.ingest.digest import hash_columns
from patchfold.pipeline.ingest.row_hashes import ROW_INDEX, TOMBSTONE_INDEX, IdentityColumns
from patchfold.storage.sources.base import TEXT_DTYPE
from patchfold.storage.store.hash_index import HashIndex, make_entries
from patchfold.storage.store.metadata_columns import cast_losslessly, find_missing_values
from patchfold.storage.store.store import StoreGroup


def find_rows_by_key(store: StoreGroup, keys: Sequence[Sequence[Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the store rows that have one of `keys`, and a mask of the `keys` that a row has.

    A key has one value per column of the primary key. Values are converted to the column's dtype, also from text.
    In the output of `apply`, several rows can share a key.
    """
    key_arrays = IdentityColumns.from_store(store).key_arrays
    columns, is_valid = [], np.ones(len(keys), bool)
    for position, array in enumerate(key_arrays):
        values, is_converted = _convert_values([key[position] for key in keys], store.arrays[array].dtype)
        columns.append(values)
        is_valid &= is_converted
    hashes = hash_columns(columns, len(keys))
    entries = HashIndex(store, ROW_INDEX).find_entries(hashes[is_valid])
    return entries["row"], is_valid & np.isin(hashes, entries["hash"])


def erase_row_identity(store: StoreGroup, row_indices: np.ndarray) -> StoreGroup:
    """Remove the keys of the rows at `row_indices` from the writable snapshot `store`, which still has their values.

    The 64-bit hash of each row's whole content remains, so that no file inserts the same row again.
    """
    columns = IdentityColumns.from_store(store)
    if not columns.key_arrays:
        return store
    index, tombstones = HashIndex(store, ROW_INDEX), HashIndex(store, TOMBSTONE_INDEX)
    entries = index.find_entries(columns.hash_stored_keys(store, row_indices))
    entries = entries[np.isin(entries["row"], row_indices)]
    tombstones.add_entries(make_entries(entries["value"], 0, 0))
    return tombstones.flush(index.remove_entries(store, entries["hash"], entries["row"]))


def _convert_values(values: Sequence[Any], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` as `dtype`, and a mask of those that are present and that `dtype` can hold."""
    if len(set(map(type, values))) == 1:
        with suppress(PatchfoldError):
            array = np.array([value.isoformat() if isinstance(value, date) else value for value in values])
            if array.dtype.kind in "OSU":
                array = np.array(["" if item is None else str(item) for item in array.tolist()], TEXT_DTYPE)
            return cast_losslessly(array, dtype, "", is_key=True), ~find_missing_values(array)
    if len(values) <= 1:
        return np.zeros(len(values), dtype), np.zeros(len(values), bool)
    halves = [
        _convert_values(half, dtype) for half in (values[: len(values) // 2], values[len(values) // 2 :])
    ]
    converted, is_converted = map(np.concatenate, zip(*halves, strict=True))
    return converted, is_converted
