"""Export to another store: the original's chunks are verified and copied without re-encoding."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import xxhash

from patchfold.storage.exports.incremental import ExportDelta
from patchfold.storage.exports.selection import Selection, strip_directories
from patchfold.storage.exports.zarr_files import FileEntry
from patchfold.storage.store.attributes import Attributes
from patchfold.storage.store.bundles import read_bundle
from patchfold.storage.store.model_versions import get_model_key
from patchfold.storage.store.store import StoreGroup

#: Other attributes, such as the batch log, describe only the original store.
_COPIED_ATTRIBUTES = (
    *("settings", "read_options", "label_column", "n_features", "feature_names", "outputs", "columns"),
    *("summary", "novelty", "group_min_size", "no_data_rows", "deleted_rows", "alignment"),
)


def iter_store_files(
    selection: Selection, delta: ExportDelta, extra_attributes: Mapping[str, Any]
) -> Iterator[FileEntry]:
    """Yield the chunks that `delta` finds outdated, then the metadata, of a copy of the store."""
    store, versions = selection.store, delta.state.model_versions

    def copy_chunk(chunk: tuple[str, int]) -> FileEntry:
        name, index = chunk
        column = store.arrays[name]
        if index < column.n_chunks - 1:
            return column.get_chunk_key(index), store.read_chunk_bytes(name, index)
        # The last chunk may hold rows of an append that is not, or was never, committed.
        return column.get_chunk_key(index), column.encode_rows(store.read_chunk(name, index))

    chunks = (
        (name, index)
        for name, column in store.arrays.items()
        for index, start in enumerate(range(0, column.n_rows, column.chunk_rows))
        if delta.is_outdated(name, start, min(start + column.chunk_rows, column.n_rows))
    )
    yield from selection.map_in_threads(copy_chunk, chunks, selection.block_bytes)
    groups = ["models", *(f"models/{version}" for version in versions)] if versions else []
    new_store = StoreGroup.create_empty(
        store.location,
        **strip_directories(store.attrs.select_recorded(*_COPIED_ATTRIBUTES)),
        command="export",
        sources=[make_source_record(store) | {"location": None}],
        models=versions,
        finished=True,
    )
    yield from (
        replace(
            new_store,
            attrs=Attributes.from_document({**new_store.attrs.document, **extra_attributes}),
            nodes={name: store.nodes[name] for name in (*store.arrays, *groups)},
        )
        .serialize_metadata()
        .items()
    )


def make_source_record(store: StoreGroup) -> dict[str, Any]:
    """Return the entry for `store` in the `sources` attribute of a store that is derived from it."""
    fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(store.attrs.document, sort_keys=True).encode())
    return {"location": str(store.location), "rows": store.n_rows, "fingerprint": fingerprint}


def iter_model_files(store: StoreGroup, versions: list[int]) -> Iterator[FileEntry]:
    """Yield the key and content of each of the model `versions` in `store`."""
    for key in map(get_model_key, versions):
        read_bundle(store.location, key)  # raises for a file that is missing or damaged
        yield key, store.location.read(key) or b""
