"""Detection of missing and damaged files in a store."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from patchfold.storage.store.array_layout import NO_DATA
from patchfold.storage.store.batch_log import list_batch_log_keys
from patchfold.storage.store.bundles import DamagedFileError, read_bundle
from patchfold.storage.store.chunked_array import find_chunk_fault
from patchfold.storage.store.hash_index import find_index_faults
from patchfold.storage.store.model_versions import get_model_key
from patchfold.storage.store.state_files import list_state_file_keys
from patchfold.storage.store.store import StoreGroup


class ChunkFault(NamedTuple):
    array: str
    chunk: int
    problem: str


class ChunkInspection(NamedTuple):
    faults: list[ChunkFault]
    #: The number of rows with status NO_DATA in the intact chunks.
    n_no_data: int


def inspect_chunks(store: StoreGroup, chunk_indices: range) -> ChunkInspection:
    """Validate the checksums of the chunks at `chunk_indices` in every column."""
    faults, n_no_data = [], 0
    for index in chunk_indices:
        chunk_faults = [
            ChunkFault(name, index, problem)
            for name, column in store.columns.items()
            if (problem := find_chunk_fault(store.location.read(column.get_chunk_key(index))))
        ]
        faults += chunk_faults
        if not chunk_faults:
            n_no_data += int(np.count_nonzero(store.read_chunk("status", index) == NO_DATA))
    return ChunkInspection(faults, n_no_data)


def find_auxiliary_faults(store: StoreGroup) -> Iterator[str]:
    """Yield a message for each fault in the metadata, coordinates, models, logs, indexes and state files."""
    for name, node in store.nodes.items():
        key = f"{name}/zarr.json"
        content = store.location.read(key)
        if content is None:
            yield f"{key} is missing"
        elif not _matches_node(content, dict(node)):
            yield f"{key} is damaged"
    for name in store.arrays.keys() - store.columns.keys():
        key = store.arrays[name].get_chunk_key(0)
        if problem := find_chunk_fault(store.location.read(key)):
            yield f"{key} is {problem}"
    yield from find_index_faults(store)
    keys = {get_model_key(version) for version in store.attrs.models} | list_batch_log_keys(store)
    keys |= list_state_file_keys(store)
    for key in sorted(keys | {key for key in store.location.list_keys() if key.endswith(".npz")}):
        try:
            read_bundle(store.location, key)
        except DamagedFileError:
            yield f"{key} is {'missing' if store.location.read(key) is None else 'damaged'}"


def _matches_node(content: bytes, node: dict) -> bool:
    """Return True if `content` equals `node` except for the shape, which an append updates after the root's."""
    try:
        return json.loads(content) | {"shape": None} == node | {"shape": None}
    except ValueError, TypeError:
        return False
