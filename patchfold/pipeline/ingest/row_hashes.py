"""The hashes that identify the rows of an input, computed from its values in the store's dtypes."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.pipeline.ingest.digest import BLOCK_BYTES, hash_columns, hash_features, hash_readings, mix_bits
from patchfold.storage.sources import Source
from patchfold.storage.store.hash_index import hash_text, make_entries
from patchfold.storage.store.metadata_columns import MetadataColumnMap, find_missing_values
from patchfold.storage.store.store import StoreGroup

#: The index of rows. With a primary key an entry is (key hash, row, content hash), and otherwise
#: (content hash, row, origin): see `make_content_entries`.
ROW_INDEX = "rows"
#: With a primary key: the content hashes of deleted rows, and those that rows had before they were updated.
TOMBSTONE_INDEX = "deleted"
#: The bit of an origin that is set if another row of that input has the same features.
REPEATED_READING = np.uint64(1)
#: In place of the hash of a key that has a missing value. It is not 0, which is the hash of the key -1.
MISSING_KEY = np.uint64(2**64 - 1)
MAX_BLOCK_ROWS = 1 << 16
#: The hashes of a longer input are mapped from a temporary file.
_MAX_ROWS_IN_MEMORY = 1 << 20


@dataclass(frozen=True)
class IdentityColumns:
    """The metadata arrays of a store that identify its rows."""

    key_arrays: tuple[str, ...]
    #: The arrays that belong to a row's content, besides its features.
    content_arrays: tuple[str, ...]

    @classmethod
    def from_store(cls, store: StoreGroup) -> Self:
        primary_key = store.primary_key
        # Each export renumbers a saved index. A label may be filled in later, which only a key can apply.
        ignored_names = {"index", None if primary_key else store.attrs.label_column} - set(primary_key)
        return cls(
            tuple(store.metadata_arrays[name] for name in primary_key),
            tuple(array for name, array in store.metadata_arrays.items() if name not in ignored_names),
        )

    def is_indexed(self, part: Source) -> bool:
        """Return True if the rows of `part` get entries in ROW_INDEX."""
        return bool(self.key_arrays or (self.content_arrays and (part.location or part.metadata_dtypes)))

    def hash_stored_rows(self, store: StoreGroup, start: int, stop: int) -> np.ndarray:
        """Return `RowHashes.metadata` of the stored rows `start` to `stop`."""
        blocks = [
            hash_columns(block.values(), len(block[self.content_arrays[0]]))
            for block in (store.iter_blocks(self.content_arrays, start, stop) if self.content_arrays else ())
        ]
        return np.concatenate(blocks) if blocks else np.zeros(stop - start, np.uint64)

    def hash_stored_keys(self, store: StoreGroup, row_indices: np.ndarray) -> np.ndarray:
        """Return `RowHashes.keys` of the stored rows at `row_indices`."""
        return hash_columns(
            (store.take_rows(array, row_indices) for array in self.key_arrays), len(row_indices)
        )


class RowHashes(NamedTuple):
    """Arrays of shape (n_rows,) and dtype uint64."""

    readings: np.ndarray  #: `hash_readings` of the features
    metadata: np.ndarray  #: of the content arrays; 0 if the store has none
    #: `hash_features` plus `metadata`; equal to `readings` if the store has no content arrays.
    contents: np.ndarray
    keys: np.ndarray  #: of the primary key; 0 if the store has none

    def select_rows(self, selection: np.ndarray | slice) -> RowHashes:
        return RowHashes._make(hashes[selection] for hashes in self)

    def make_key_entries(self, rows: np.ndarray) -> np.ndarray:
        """Return the ROW_INDEX entries, in a store with a primary key, of these rows, which are stored at `rows`."""
        return make_entries(self.keys, rows, self.contents)


def make_content_entries(
    contents: np.ndarray, rows: np.ndarray, origin: int, has_unique_reading: np.ndarray
) -> np.ndarray:
    """Return the ROW_INDEX entries, in a store without a primary key, of the `contents` that are stored at `rows`.

    An entry's value is `origin`, from `hash_origin`, plus REPEATED_READING unless the row `has_unique_reading`.
    """
    return make_entries(contents, rows, np.uint64(origin) + REPEATED_READING * ~has_unique_reading)


def hash_origin(location: str | None, first_row: int = 0) -> int:
    """Return an even hash of the file at `location`, or of the object whose rows are stored from `first_row` on."""
    return hash_text(location or str(first_row)) >> 1 << 1


def hash_rows(store: StoreGroup, source: Source, name: str, allows_missing_keys: bool = False) -> RowHashes:
    """Return the hashes of all rows of `source`, which messages call `name`."""
    shape, start = (len(RowHashes._fields), source.n_rows), 0
    if source.n_rows <= _MAX_ROWS_IN_MEMORY:
        hashes = np.empty(shape, np.uint64)
    else:
        with tempfile.TemporaryFile(prefix="patchfold-") as file:
            hashes = np.asarray(np.memmap(file, np.uint64, "w+", shape=shape))
    for block_hashes in iter_row_hashes(store, source, name, allows_missing_keys=allows_missing_keys):
        hashes[:, start : (start := start + len(block_hashes.keys))] = block_hashes
    return RowHashes._make(hashes)


def iter_row_hashes(
    store: StoreGroup,
    source: Source,
    name: str,
    block_bytes: int = BLOCK_BYTES,
    allows_missing_keys: bool = False,
) -> Iterator[RowHashes]:
    """Yield the hashes of `source` by block. Raise if a metadata value does not fit the store.

    A missing key is an error too, unless `allows_missing_keys`.
    """
    columns, column_map = IdentityColumns.from_store(store), MetadataColumnMap.from_source(store, source)
    block_bytes, start = min(block_bytes, MAX_BLOCK_ROWS * source.n_features * source.dtype.itemsize), 0
    for block in source.iter_blocks(0, source.n_rows, block_bytes):
        values = column_map.read_columns(source, start, start + len(block))
        keys = hash_columns((values[array] for array in columns.key_arrays), len(block))
        # Converting integers replaces missing values, so the check needs the input's own.
        if columns.key_arrays:
            input_names = {array: column_map.arrays[array][1] for array in columns.key_arrays}
            input_values = source.read_metadata_columns(start, start + len(block))
            key_values = {
                input_name or array: input_values.get(input_name or "")
                for array, input_name in input_names.items()
            }
            for key_name, key_column in key_values.items():
                if allows_missing_keys and key_column is not None:
                    keys[find_missing_values(key_column)] = MISSING_KEY
                else:
                    require_key_values({key_name: key_column}, start, name)
        readings = hash_readings(block)
        metadata = hash_columns((values[array] for array in columns.content_arrays), len(block))
        yield RowHashes(
            readings,
            metadata,
            hash_features(block) + metadata if columns.content_arrays else readings,
            keys,
        )
        start += len(block)


def require_key_values(key_columns: Mapping[str, np.ndarray | None], first_row: int, input_name: str) -> None:
    """Raise if one of `key_columns`, which start at `first_row` of the input, is None or has a missing value."""
    for name, values in key_columns.items():
        if values is None:
            raise PatchfoldError(
                f"`primary_key` names the column {name!r}, which {input_name} lacks. Add that column to the input."
            )
        if len(missing_indices := np.flatnonzero(find_missing_values(values))):
            raise PatchfoldError(
                f"The primary key column {name!r} has a missing value in row {first_row + missing_indices[0]:,} "
                f"(from 0) of {input_name}. Give every row a key, or remove that row."
            )


def hash_row_pairs(readings: np.ndarray) -> np.ndarray:
    """Return a hash of each two consecutive `readings`, with shape (len(readings) - 1,)."""
    return mix_bits(readings[:-1]) + readings[1:]


def find_unique(hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the `hashes` that occur once."""
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[inverse] == 1


def find_first_matches(sorted_hashes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the first index of each of `hashes` in `sorted_hashes`, or -1."""
    if not len(sorted_hashes):
        return np.full(len(hashes), -1)
    indices = np.minimum(sorted_hashes.searchsorted(hashes), len(sorted_hashes) - 1)
    return np.where(sorted_hashes[indices] == hashes, indices, -1)
