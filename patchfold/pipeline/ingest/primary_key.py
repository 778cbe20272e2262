"""Validation of a primary key, and the classification of keyed rows as inserted, updated or skipped."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError, UsageError, warn
from patchfold.pipeline.ingest.digest import hash_columns
from patchfold.pipeline.ingest.row_hashes import (
    MAX_BLOCK_ROWS,
    RowHashes,
    find_first_matches,
    require_key_values,
)
from patchfold.storage.sources import Source
from patchfold.storage.store.hash_index import HashIndex, make_entries

#: The peak memory per key while a partition of the keys is sorted, with a margin for the blocks that are read.
_SORT_BYTES_PER_KEY = 64


class KeyMatch(NamedTuple):
    inserted_indices: np.ndarray
    updated_indices: np.ndarray
    updated_store_rows: np.ndarray


def validate_primary_key(source: Source, primary_key: Sequence[str] | None, memory_bytes: int) -> None:
    """Raise unless the columns `primary_key` of `source` exist, have no missing value and identify each row."""
    if not primary_key:
        return
    if len(set(primary_key)) < len(primary_key):
        raise UsageError(f"`primary_key` must name each column once, not {list(primary_key)!r}.")
    if source.grid is not None and len(source.grid.dims) > 1:
        raise UsageError(f"`primary_key` applies to tables, but {source.name} is a cube. Leave it out.")

    def iter_key_hashes() -> Iterator[np.ndarray]:
        for start in range(0, source.n_rows, MAX_BLOCK_ROWS):
            stop = min(start + MAX_BLOCK_ROWS, source.n_rows)
            columns = source.read_metadata_columns(start, stop)
            require_key_values({name: columns.get(name) for name in primary_key}, start, source.name)
            yield hash_columns((columns[name] for name in primary_key), stop - start)

    partition_count = -(-source.n_rows * _SORT_BYTES_PER_KEY // memory_bytes)
    for partition in range(partition_count):
        hashes = np.concatenate([block[block % partition_count == partition] for block in iter_key_hashes()])
        hashes.sort()
        for duplicate_hash in hashes[1:][hashes[1:] == hashes[:-1]][:1]:
            first_row, second_row, *_ = (
                block_index * MAX_BLOCK_ROWS + int(row)
                for block_index, block in enumerate(iter_key_hashes())
                for row in np.flatnonzero(block == duplicate_hash)[:2]
            )
            values = source.read_metadata_columns(first_row, first_row + 1)
            key_text = ", ".join(f"{name}={values[name][0]}" for name in primary_key)
            raise PatchfoldError(
                f"Rows {first_row:,} and {second_row:,} (from 0) of {source.name} have the duplicate primary key "
                f"{key_text}. Remove one of them, or add a column to `primary_key`."
            )


def match_keys(index: HashIndex, tombstones: HashIndex, hashes: RowHashes, is_from_files: bool) -> KeyMatch:
    """Classify the rows with `hashes` by their keys in `index`, and record the updates in both indexes.

    Of rows that share a key, only the last counts. A row from a file is not inserted if `tombstones` has its content.
    """
    _, reversed_indices = np.unique(hashes.keys[::-1], return_index=True)
    row_indices = np.sort(len(hashes.keys) - 1 - reversed_indices)
    if (superseded_count := len(np.unique(hashes.contents)) - len(row_indices)) > 0:
        warn(
            f"{superseded_count:,} rows have a duplicate primary key with other values later in the batch. "
            "The last row of each key is stored."
        )
    entries = index.find_entries(hashes.keys[row_indices])
    entry_indices = find_first_matches(entries["hash"], hashes.keys[row_indices])
    inserted_indices, known_indices = row_indices[entry_indices < 0], row_indices[entry_indices >= 0]
    entries = entries[entry_indices[entry_indices >= 0]]
    is_updated = entries["value"] != hashes.contents[known_indices]
    if is_from_files:
        inserted_contents = hashes.contents[inserted_indices]
        is_deleted = np.isin(inserted_contents, tombstones.find_entries(inserted_contents)["hash"])
        inserted_indices = inserted_indices[~is_deleted]
    updated_indices, entries = known_indices[is_updated], entries[is_updated]
    index.add_entries(hashes.select_rows(updated_indices).make_key_entries(entries["row"]))
    # The old content includes the key, so it can match an unknown key only after the row was deleted.
    tombstones.add_entries(make_entries(entries["value"], 0, 0))
    return KeyMatch(inserted_indices, updated_indices, entries["row"])
