"""Indexing a store that has no checkpoints: one of format 1 or 2, or the output of `apply`, `align` or `export`."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, repeat
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError, StoreWarning, warn
from patchfold.pipeline.execution.resources import DEFAULT_MEMORY_BYTES
from patchfold.pipeline.ingest.batch_input import InputFile, open_batch
from patchfold.pipeline.ingest.checkpoint_matching import CheckpointMatch, get_edge_hashes
from patchfold.pipeline.ingest.coordinates import matches_embedding
from patchfold.pipeline.ingest.digest import BLOCK_BYTES, hash_columns, hash_features, hash_readings
from patchfold.pipeline.ingest.row_hashes import (
    ROW_INDEX,
    IdentityColumns,
    find_first_matches,
    find_unique,
    hash_origin,
    make_content_entries,
)
from patchfold.pipeline.ingest.row_selection import NO_SOURCE, RowSelection, encode_segments
from patchfold.pipeline.ingest.stored_rows import locate_stored_rows
from patchfold.storage.store.array_layout import DELETED
from patchfold.storage.store.batch_log import BatchEntry, read_batches, rewrite_batch_entries
from patchfold.storage.store.bundles import Bundle, DamagedFileError, read_bundle, write_bundle
from patchfold.storage.store.file_checkpoints import CheckpointCatalog, FileCheckpoint, read_checkpoints
from patchfold.storage.store.hash_index import HashIndex, make_entries
from patchfold.storage.store.migration import INITIAL_RECORDS_KEY
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.transaction import Transaction


def read_any_checkpoints(store: StoreGroup) -> list[FileCheckpoint]:
    """Return the checkpoints of `store`, converting its file records in memory if it has none."""
    if store.attrs.checkpoints is not None:
        return list(read_checkpoints(store))
    return [_convert_record(*item) for item in _iter_records(store) if item[0]["location"]]


def ensure_indexes(transaction: Transaction) -> None:
    """Commit the checkpoints and row hashes of the store of `transaction`, unless it has them."""
    if transaction.store.attrs.checkpoints is None:
        transaction.commit(_convert_records(transaction.begin()))


def _convert_records(store: StoreGroup) -> StoreGroup:
    """Convert the file records of the writable snapshot `store`, and index the rows that are still in their files.

    The records are removed, because those of format 2 hold values of rows.
    """
    checkpoints, catalog = read_any_checkpoints(store), CheckpointCatalog(store)
    columns, index = IdentityColumns.from_store(store), HashIndex(store, ROW_INDEX)
    takes_appends = bool(store.attrs.models) and len(store.shape) == 1
    source = locate_stored_rows(store, checkpoints).source if checkpoints and takes_appends else None
    if columns.key_arrays:
        store = _index_stored_keys(store, index, columns)
    unindexed_count, unlocated_rows = 0, defaultdict[str, list[np.ndarray]](list)
    for checkpoint in checkpoints:
        _, first_row, row_count = checkpoint.stored_ranges[0]
        stop = first_row + row_count
        edge_hashes = [] if source is None else _hash_edges(source, first_row, stop)
        catalog.add_checkpoint(
            replace(checkpoint, previous=catalog.find_latest_index(checkpoint.location)), edge_hashes
        )
        if columns.key_arrays or not (columns.content_arrays and takes_appends):
            continue
        unindexed_count += row_count
        if source is None:
            continue
        for block in source.iter_blocks(first_row, stop, BLOCK_BYTES):
            start, first_row = first_row, first_row + len(block)
            contents = hash_features(block) + columns.hash_stored_rows(store, start, first_row)
            located_rows = np.flatnonzero(source.locate_rows(start, first_row)[0] != NO_SOURCE)
            origin, has_unique_reading = hash_origin(checkpoint.location), find_unique(hash_readings(block))
            entries = make_content_entries(contents, np.arange(start, first_row), origin, has_unique_reading)
            entries = entries[located_rows]
            store = index.load_entries(store, entries, DEFAULT_MEMORY_BYTES)
            unindexed_count -= len(entries)
            if len(entries) < len(block):
                unlocated_rows[checkpoint.location].append(
                    np.delete(np.arange(start, first_row), located_rows)
                )
    for location, row_blocks in unlocated_rows.items():
        with suppress(PatchfoldError):  # the file is gone or invalid
            entries = _match_changed_file(store, location, np.concatenate(row_blocks))
            store = index.load_entries(store, entries, DEFAULT_MEMORY_BYTES)
            unindexed_count -= len(entries)
    if unindexed_count:
        warn(
            f"{store.location} has an older format, and {unindexed_count:,} of its rows are no longer in their "
            "files, so they cannot be indexed. They are recognized only in a file that starts with a whole stored one.",
            StoreWarning,
        )
    store = rewrite_batch_entries(catalog.flush(index.flush(store)), _drop_record_fields)
    if store.location.read(INITIAL_RECORDS_KEY) is not None:
        store = store.with_journaled_keys([INITIAL_RECORDS_KEY])
        write_bundle(store.location, INITIAL_RECORDS_KEY, Bundle({}, {"sources": []}), durable=True)
    return store


def overlaps_unindexed_rows(
    store: StoreGroup, catalog: CheckpointCatalog, file: InputFile, match: CheckpointMatch, is_new: np.ndarray
) -> bool:
    """Return True if two `is_new` rows of `file` look like the last two of a converted checkpoint with its name.

    They are compared by metadata and coordinates. That cannot prove equality, so it may only refuse the file.
    """
    if match.latest is not None and (match.is_latest_prefix or match.latest.metadata_digest is not None):
        return False
    indices = (
        [match.latest_index] if match.latest_index is not None else catalog.find_by_name(file.part.name)[-1:]
    )
    for checkpoint in map(catalog.get_checkpoint, indices):
        _, first_row, row_count = checkpoint.stored_ranges[0]
        stop = first_row + row_count
        embedding = store.read("embedding", max(stop - 2, first_row), stop)
        if len(np.unique(embedding, axis=0)) < 2:
            continue
        model = store.load_model(int(store.read("model_version", stop - 1, stop)[0]))
        metadata = IdentityColumns.from_store(store).hash_stored_rows(store, stop - 2, stop)
        is_equal, start = is_new & (file.hashes.metadata == metadata[:, None]), 0
        for block in file.rows.iter_blocks(0, file.n_rows, BLOCK_BYTES):
            block_masks = is_equal[:, start : (start := start + len(block))]
            for mask, coordinates in zip(block_masks, embedding, strict=True):
                mask[mask] = matches_embedding(model, block[mask], coordinates)
        if (is_equal[0, :-1] & is_equal[1, 1:]).any():
            return True
    return False


def _match_changed_file(store: StoreGroup, location: str, store_rows: np.ndarray) -> np.ndarray:
    """Return index entries for those `store_rows` that are still in their file, whose digest no longer matches.

    A rolling log is such a file. The row must have the stored ids and times, as no other row of the file does, and
    transform to the stored coordinates.
    """
    if len(files := open_batch(store, location, {}, None).files) != 1:
        raise PatchfoldError(f"{location} is no longer one table.")
    file = files[0]
    content_arrays = IdentityColumns.from_store(store).content_arrays
    metadata = hash_columns((store.take_rows(array, store_rows) for array in content_arrays), len(store_rows))
    hashes, first_rows, counts = np.unique(file.hashes.metadata, return_index=True, return_counts=True)
    matches = find_first_matches(hashes[counts == 1], metadata)
    store_rows, file_rows = store_rows[matches >= 0], first_rows[counts == 1][matches[matches >= 0]]
    versions, embedding = (store.take_rows(name, store_rows) for name in ("model_version", "embedding"))
    is_equal = np.zeros(len(store_rows), bool)
    for version in np.unique(versions).tolist():
        indices = np.flatnonzero(versions == version)
        rows = RowSelection([file.rows], encode_segments(file_rows[indices]))
        for block in rows.iter_blocks(0, rows.n_rows, BLOCK_BYTES):
            block_indices, indices = np.split(indices, [len(block)])
            is_equal[block_indices] = matches_embedding(
                store.load_model(version), block, embedding[block_indices]
            )
    contents, has_unique_reading = file.hashes.contents[file_rows], file.has_unique_reading[file_rows]
    return make_content_entries(contents, store_rows, hash_origin(location), has_unique_reading)[is_equal]


def _index_stored_keys(store: StoreGroup, index: HashIndex, columns: IdentityColumns) -> StoreGroup:
    """Load the keys of `store` into `index`. The contents are unknown, so each key's next delivery is an update."""
    for start in range(0, store.n_rows, store.chunk_rows):
        row_indices = start + np.flatnonzero(store.read("status", start, start + store.chunk_rows) != DELETED)
        entries = make_entries(columns.hash_stored_keys(store, row_indices), row_indices, 0)
        store = index.load_entries(store, entries, DEFAULT_MEMORY_BYTES)
    return store


def _hash_edges(source: RowSelection, start: int, stop: int) -> list[int]:
    edge_rows = source.read(start, min(start + 2, stop)), source.read(max(stop - 2, start), stop)
    return get_edge_hashes(*map(hash_readings, edge_rows))


def _iter_records(store: StoreGroup) -> Iterator[tuple[Mapping[str, Any], int, Mapping[str, Any]]]:
    """Yield each file record of `store`, with its first store row and its read options."""
    extra_fields: list[dict[str, Any]] = []
    with suppress(DamagedFileError):  # format 1 lacks the file
        extra_fields = read_bundle(store.location, INITIAL_RECORDS_KEY).attributes["sources"]
    initial_records = [
        record | fields
        for record, fields in zip(store.attrs.sources, extra_fields or repeat(dict[str, Any]()), strict=False)
    ]
    if store.attrs.command == "align":  # its sources are stores
        initial_records = []
    initial_entry = {"sources": initial_records, "start": 0, "read_options": store.attrs.read_options}
    for entry in (initial_entry, *read_batches(store)):
        starts = accumulate((record["rows"] for record in entry["sources"]), initial=entry["start"])
        yield from zip(entry["sources"], starts, repeat(entry["read_options"]), strict=False)


def _convert_record(
    record: Mapping[str, Any], store_row: int, read_options: Mapping[str, Any]
) -> FileCheckpoint:
    first_row, digest, line = record.get("first", 0), record.get("digest"), None
    row_count = first_row + record["rows"]
    if "bookmark" in record:  # its first eight bytes are the number of terminated rows
        row_count = int.from_bytes(base64.b64decode(record["bookmark"])[:8], "little")
        digest = record["closed_digest"]
        if record["open_row"] is not None:
            line = dict.fromkeys(["metadata_digest", "size", "hash"])
            line |= {"digest": int(record["digest"], 16), "row": record["open_row"]}
    return FileCheckpoint(
        record["location"],
        dict(read_options),
        row_count,
        None if digest is None else int(digest, 16),
        stored_ranges=[[first_row, store_row, record["rows"]]],
        unterminated_line=line,
        fingerprint=record.get("fingerprint"),
    )


def _drop_record_fields(entry: BatchEntry) -> BatchEntry:
    return entry | {
        "sources": [{"location": item["location"], "rows": item["rows"]} for item in entry["sources"]]
    }
