"""Erasure of deleted rows from the arrays of a store."""

from dataclasses import replace
from typing import Any

import numpy as np

from patchfold.landmark.training.classifier import find_classes
from patchfold.storage.store.array_layout import DELETED, STATUS_ATTRIBUTES
from patchfold.storage.store.metadata_columns import get_missing_value
from patchfold.storage.store.row_rewrites import rewrite_rows
from patchfold.storage.store.store import StoreGroup


def erase_from_columns(store: StoreGroup, row_indices: np.ndarray) -> StoreGroup:
    """Give the rows at `row_indices` the status DELETED, and a missing value in every array but `model_version`."""
    blank_rows = {name: column.make_fill_rows(1) for name, column in store.columns.items()}
    for name in filter(None, (*store.metadata_arrays.values(), store.outputs.get("predicted_label"))):
        blank_rows[name][:] = get_missing_value(blank_rows[name].dtype)
    blank_rows["status"][:] = DELETED
    del blank_rows["model_version"]
    store = rewrite_rows(
        store, row_indices, {name: _repeat_row(row, len(row_indices)) for name, row in blank_rows.items()}
    )
    status_node = store.nodes["status"]  # that of an older store does not describe DELETED
    return replace(
        store,
        nodes={
            **store.nodes,
            "status": {**status_node, "attributes": status_node["attributes"] | STATUS_ATTRIBUTES},
        },
    )


def find_vanished_labels(store: StoreGroup, old_store: StoreGroup, row_indices: np.ndarray) -> set[Any]:
    """Return the labels that the rows at `row_indices` have in `old_store`, and that no row of `store` has."""
    if (array_name := store.metadata_arrays.get(store.attrs.label_column or "")) is None:
        return set()
    labels = set(find_classes(old_store.take_rows(array_name, row_indices))[0].tolist())
    for block in store.iter_blocks([array_name, "status"]):
        labels -= set(find_classes(block[array_name][block["status"] != DELETED])[0].tolist())
        if not labels:
            break
    return labels


def erase_predicted_labels(store: StoreGroup, labels: set[Any]) -> StoreGroup:
    """Replace each prediction of one of `labels` with a missing value, at a confidence of 0."""
    if not labels or (array_name := store.outputs.get("predicted_label")) is None:
        return store
    dtype = store.arrays[array_name].dtype
    label_array = np.array(list(labels)).astype(dtype)
    row_indices = np.concatenate(
        [
            chunk_index * store.chunk_rows + np.flatnonzero(np.isin(block[array_name], label_array))
            for chunk_index, block in enumerate(store.iter_blocks([array_name]))
        ]
    )
    values = {
        array_name: np.full(len(row_indices), get_missing_value(dtype), dtype),
        store.outputs["label_confidence"]: np.zeros(len(row_indices), np.float32),
    }
    return rewrite_rows(store, row_indices, values)


def _repeat_row(row: np.ndarray, row_count: int) -> np.ndarray:
    """Return a view that repeats `row`, of shape (1, ...), `row_count` times."""
    return np.broadcast_to(row, (row_count, *row.shape[1:]))
