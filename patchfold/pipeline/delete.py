"""The `delete` command: mark rows as deleted and erase their values from the store, in one transaction."""

from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from numbers import Integral
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError, UsageError
from patchfold.pipeline.erasure.batch_entries import erase_from_entry
from patchfold.pipeline.erasure.columns import (
    erase_from_columns,
    erase_predicted_labels,
    find_vanished_labels,
)
from patchfold.pipeline.erasure.identity import erase_row_identity, find_rows_by_key
from patchfold.pipeline.erasure.models import erase_from_models, list_affected_versions
from patchfold.pipeline.ingest.legacy_records import ensure_indexes
from patchfold.storage.key_tables import RowSelection, read_row_selection, to_list
from patchfold.storage.store.array_layout import DELETED
from patchfold.storage.store.batch_log import rewrite_batch_entries
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.superseded_rows import read_row_history
from patchfold.storage.store.transaction import open_transaction
from patchfold.storage.store.update_sample import read_sample, remove_from_sample


@dataclass(frozen=True)
class DeleteResult:
    """The result of a deletion."""

    store: str
    n_deleted: int  #: the number of rows that this call deleted
    rows: list[int] = field(repr=False)  #: their row numbers, sorted
    #: The keys that no row has, which includes those deleted earlier. A composite key is a tuple.
    unknown: list[Any]

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


def delete(store: StoreGroup, keys: Any = None, rows: Any = None) -> DeleteResult:
    """Atomically delete the rows of `store` that have the primary `keys`, or the row numbers `rows`."""
    if (keys is None) == (rows is None):
        raise UsageError("Pass either the keys to delete or `rows`, but not both.")
    if store.has_windows:
        raise UsageError(
            f"{store.location} holds sliding windows, whose values overlap, so one cannot be erased. "
            "Embed the input again without those rows."
        )
    key_columns = store.primary_key
    if keys is None:
        selection = RowSelection([(row,) for row in to_list(rows)], False)
    elif (selection := read_row_selection(keys, key_columns)).is_by_key and not key_columns:
        raise UsageError(
            f"{store.location} has no primary key. Pass row numbers as `rows`, or embed with `primary_key`."
        )
    row_numbers = (
        [] if selection.is_by_key else [_parse_row_number(row, store) for (row,) in selection.values]
    )
    row_indices, unknown_keys = np.array(row_numbers, np.int64), []
    with open_transaction(store.location) as transaction:
        if selection.values:
            ensure_indexes(transaction)
        store = transaction.store
        if selection.is_by_key:
            row_indices, is_known = find_rows_by_key(store, selection.values)
            unknown_keys = list(compress(selection.values, ~is_known))
        row_indices = np.unique(row_indices)
        row_indices = row_indices[store.take_rows("status", row_indices) != DELETED]
        if len(row_indices):
            transaction.commit(_erase_rows(transaction.begin(), store, row_indices), deletes_orphans=True)
    unknown = [key if len(key) > 1 else key[0] for key in dict.fromkeys(unknown_keys)]
    return DeleteResult(str(store.location), len(row_indices), row_indices.tolist(), unknown)


def _parse_row_number(value: Any, store: StoreGroup) -> int:
    """Return the integer or decimal text `value` as a row index of `store`."""
    is_text = isinstance(value, str) and value.strip().isdecimal()
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not ((is_text or is_integer) and 0 <= int(value) < store.n_rows):
        raise PatchfoldError(
            f"{str(value)!r:.60} is not a row number of {store.location}, so nothing was deleted. "
            f"Pass integers from 0 to {store.n_rows - 1}."
        )
    return int(value)


def _erase_rows(store: StoreGroup, old_store: StoreGroup, row_indices: np.ndarray) -> StoreGroup:
    """Return the writable snapshot `store` without the sorted `row_indices`. `old_store` is the committed one."""
    history = read_row_history(old_store, row_indices)
    store = erase_from_columns(erase_row_identity(store, row_indices), row_indices)
    vanished_labels = find_vanished_labels(store, old_store, row_indices)
    store = remove_from_sample(erase_predicted_labels(store, vanished_labels), row_indices)
    is_baseline_affected = bool(list_affected_versions(store, history))
    store = rewrite_batch_entries(
        store, partial(erase_from_entry, row_indices=row_indices, is_baseline_affected=is_baseline_affected)
    )
    return erase_from_models(store, old_store, history, read_sample(store), vanished_labels)
