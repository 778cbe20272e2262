"""The coordinates that rows had before they were updated, by which `delete` finds their old values in the models.

There is one file for each chunk with updated rows. It holds a row's first coordinates under each model version.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchfold.storage.store.array_layout import DELETED
from patchfold.storage.store.bundles import Bundle, read_bundle, write_bundle
from patchfold.storage.store.store import StoreGroup


class EmbeddedRows(NamedTuple):
    """Rows with the results of their transform. The field names are also the keys in a file."""

    row_indices: np.ndarray
    model_versions: np.ndarray
    coordinates: np.ndarray  #: (n_rows, n_components); NaN for a row with no data
    missing_counts: np.ndarray

    @classmethod
    def from_store(cls, store: StoreGroup, row_indices: np.ndarray) -> EmbeddedRows:
        """Read the current results of the rows at `row_indices`."""
        missing_array = store.outputs.get("missing")
        return cls(
            row_indices,
            store.take_rows("model_version", row_indices),
            store.take_rows("embedding", row_indices),
            store.take_rows(missing_array, row_indices)
            if missing_array
            else np.zeros(len(row_indices), np.uint32),
        )

    @staticmethod
    def concatenate(parts: Sequence[EmbeddedRows]) -> EmbeddedRows:
        return EmbeddedRows._make(map(np.concatenate, zip(*parts, strict=True)))

    def take(self, selection: np.ndarray) -> EmbeddedRows:
        return EmbeddedRows._make(values[selection] for values in self)


def read_row_history(store: StoreGroup, row_indices: np.ndarray) -> EmbeddedRows:
    """Return the current and the superseded results of the rows at `row_indices`."""
    parts = [EmbeddedRows.from_store(store, row_indices)]
    for chunk_index in np.unique(row_indices // store.chunk_rows).tolist():
        parts += [
            rows.take(np.isin(rows.row_indices, row_indices)) for rows in _read_file(store, chunk_index)
        ]
    return EmbeddedRows.concatenate(parts)


def record_superseded_rows(
    store: StoreGroup, row_indices: np.ndarray, new_status: np.ndarray | None
) -> StoreGroup:
    """Journal the results of `row_indices`, which lie in one chunk, or drop those whose `new_status` is DELETED."""
    chunk_index = int(row_indices[0]) // store.chunk_rows
    deleted_indices = row_indices[:0] if new_status is None else row_indices[new_status == DELETED]
    parts = _read_file(store, chunk_index)
    if not parts and len(deleted_indices) == len(row_indices):
        return store
    rows = EmbeddedRows.concatenate([*parts, EmbeddedRows.from_store(store, row_indices)])
    rows = rows.take(~np.isin(rows.row_indices, deleted_indices))
    keys = (rows.row_indices % store.chunk_rows) << 32 | rows.model_versions
    bundle = Bundle(rows.take(np.unique(keys, return_index=True)[1])._asdict(), {})
    store = store.with_subgroups("batches").with_journaled_keys([_get_file_key(chunk_index)])
    write_bundle(store.location, _get_file_key(chunk_index), bundle, durable=True)
    return store


def _read_file(store: StoreGroup, chunk_index: int) -> list[EmbeddedRows]:
    """Return the superseded rows of a chunk as a list of one part, or of none if it has no file."""
    key = _get_file_key(chunk_index)
    if store.location.get_stat_signature(key) is None:
        return []
    return [EmbeddedRows(**read_bundle(store.location, key).arrays)]


def _get_file_key(chunk_index: int) -> str:
    return f"batches/superseded/{chunk_index}.npz"
