"""Rewriting committed rows within a transaction, and the record of which chunks each revision rewrote."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np

from patchfold.storage.store.array_layout import DELETED, NO_DATA
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.superseded_rows import record_superseded_rows

#: Limit on the length of `rewritten_chunks`, which every commit writes as part of the root document.
MAX_REWRITTEN_RANGES = 64
#: The attribute that counts the rows of each status.
_STATUS_COUNTERS = {"no_data_rows": NO_DATA, "deleted_rows": DELETED}


def rewrite_rows(store: StoreGroup, row_indices: np.ndarray, values: Mapping[str, np.ndarray]) -> StoreGroup:
    """Journal new `values` for the rows at `row_indices`, and return the snapshot that reads them.

    `store` is the snapshot of an open transaction. `row_indices` are distinct, in any order. `values` holds, by array
    name, one row for each index; other arrays are unchanged. The status counts are updated.
    """
    order = np.argsort(row_indices)
    chunk_indices, starts = np.unique(row_indices[order] // store.chunk_rows, return_index=True)
    if not len(chunk_indices):
        return store
    if "status" in values:
        old_status = store.take_rows("status", row_indices)
        store = store.with_attributes(
            **{
                name: getattr(store.attrs, name)
                + (values["status"] == status).sum()
                - (old_status == status).sum()
                for name, status in _STATUS_COUNTERS.items()
            }
        )
    store = store.with_journaled_keys(
        store.arrays[name].get_chunk_key(index) for index in chunk_indices.tolist() for name in values
    )
    for chunk_index, value_indices in zip(chunk_indices.tolist(), np.split(order, starts[1:]), strict=True):
        if "embedding" in values and store.attrs.models:
            new_status = values["status"][value_indices] if "status" in values else None
            store = record_superseded_rows(store, row_indices[value_indices], new_status)
        chunk = {name: store.read_chunk(name, chunk_index).copy() for name in values}
        for name, rows in chunk.items():
            rows[row_indices[value_indices] % store.chunk_rows] = values[name][value_indices]
        store.write_chunk(chunk_index, chunk, durable=True)
    return store.with_attributes(
        rewritten_chunks=add_rewritten_chunks(
            store.attrs.rewritten_chunks, chunk_indices, store.attrs.revision
        )
    )


def list_rewritten_chunks(store: StoreGroup, since_revision: int) -> list[int]:
    """Return the sorted indices of all chunks with rows that were rewritten after revision `since_revision`.

    The list can include unchanged chunks, because the record is bounded. Appending rows is not a rewrite.
    """
    return [
        chunk_index
        for start, stop, revision in store.attrs.rewritten_chunks
        if revision > since_revision
        for chunk_index in range(start, stop)
    ]


def add_rewritten_chunks(
    ranges: list[list[int]], chunk_indices: np.ndarray, revision: int
) -> list[list[int]]:
    """Return the [start, stop, revision] `ranges` with `chunk_indices` set to `revision`.

    Beyond MAX_REWRITTEN_RANGES, neighboring ranges are merged under the later of their revisions. The oldest are
    merged first, since a consumer that is up to date never asks about them, and then the closest.
    """
    revisions = np.zeros(max(chunk_indices.max() + 1, ranges[-1][1] if ranges else 0), np.int64)
    for start, stop, range_revision in ranges:
        revisions[start:stop] = range_revision
    revisions[chunk_indices] = revision
    ranges, start = [], 0
    for range_revision, run in groupby(revisions.tolist()):
        stop = start + len(list(run))
        if range_revision:
            ranges.append([start, stop, range_revision])
        start = stop
    starts, stops, revisions = np.array(ranges).T
    merge_order = np.lexsort([starts[1:] - stops[:-1], np.maximum(revisions[1:], revisions[:-1])])
    first_indices = np.append(0, np.sort(merge_order[max(len(ranges) - MAX_REWRITTEN_RANGES, 0) :]) + 1)
    return np.column_stack(
        [
            starts[first_indices],
            *(np.maximum.reduceat(column, first_indices) for column in (stops, revisions)),
        ]
    ).tolist()
