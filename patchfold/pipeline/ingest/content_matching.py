"""Finding, in a store without a primary key, the rows of a file whose whole content is stored."""

from typing import NamedTuple

import numpy as np

from patchfold.pipeline.ingest.batch_input import InputFile
from patchfold.pipeline.ingest.checkpoint_matching import CheckpointMatch
from patchfold.pipeline.ingest.digest import hash_readings
from patchfold.pipeline.ingest.row_hashes import REPEATED_READING, IdentityColumns, find_unique, hash_origin
from patchfold.storage.store.file_checkpoints import CheckpointCatalog
from patchfold.storage.store.hash_index import HashIndex
from patchfold.storage.store.metadata_columns import MetadataColumnMap
from patchfold.storage.store.store import StoreGroup

#: Consecutive stored rows with repeated readings are distinctive if the readings change this often.
_MIN_READING_CHANGES = 16


class ContentMatch(NamedTuple):
    """Masks of shape (n_rows,). Rows that a checkpoint covers are not looked up."""

    is_identified: np.ndarray  #: whether the row has a time, or metadata that is unique in its file
    has_equal_row: np.ndarray  #: whether a stored row has the same content
    is_stored: np.ndarray  #: whether that row is proven to be this one


def match_contents(
    store: StoreGroup, index: HashIndex, file: InputFile, is_checkpointed: np.ndarray
) -> ContentMatch:
    """Look up the identified rows of `file` that are not `is_checkpointed` in `index`.

    Two idle machines log equal rows, so an equal row counts only if it came from the location of `file`, or from an
    input that shares a distinctive row with it.
    """
    column_roles, contents = _get_column_roles(store, file), file.hashes.contents
    is_identified = np.full(file.n_rows, "time" in column_roles)
    if column_roles and "time" not in column_roles:
        is_identified = find_unique(file.hashes.metadata)
    is_queried = is_identified & ~is_checkpointed
    entries = index.find_entries(contents[is_queried])
    if not len(entries):
        return ContentMatch(is_identified, np.zeros(file.n_rows, bool), np.zeros(file.n_rows, bool))
    # The k-th occurrence of a content in the file corresponds to the k-th stored row with it.
    occurrences, entry_counts = _count_predecessors(contents), _count_entries(entries, contents)
    has_equal_row = is_queried & (occurrences < entry_counts)
    is_distinctive = _find_distinctive_readings(file, entries, has_equal_row) | ("text id" in column_roles)
    is_distinctive |= (entry_counts == 1) & _find_varying_runs(file.hashes.readings, has_equal_row)
    origins = entries["value"] & ~REPEATED_READING
    shared_origins = origins[np.isin(entries["hash"], contents[has_equal_row & is_distinctive])]
    is_proven = np.isin(origins, shared_origins) | (origins == hash_origin(file.part.name))
    proven_counts = _count_entries(entries[is_proven], contents)
    return ContentMatch(is_identified, has_equal_row, is_queried & (occurrences < proven_counts))


def _find_distinctive_readings(file: InputFile, entries: np.ndarray, has_equal_row: np.ndarray) -> np.ndarray:
    """Return a mask of the `has_equal_row` rows whose features occur once in `file` and are no idle reading.

    Any machine logs all zeros or all missing values when it is switched off. A sole row in common is taken for an
    idle reading too, if its features repeat in the input of the stored row.
    """
    blank_readings = hash_readings(np.repeat([[0], [np.nan]], file.rows.n_features, axis=1))
    is_distinctive = has_equal_row & file.has_unique_reading & ~np.isin(file.hashes.readings, blank_readings)
    if np.count_nonzero(is_distinctive) == 1:
        unique_contents = entries["hash"][(entries["value"] & REPEATED_READING) == 0]
        is_distinctive &= np.isin(file.hashes.contents, unique_contents) & (file.n_rows > 1)
    return is_distinctive


def _count_entries(entries: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    return entries["hash"].searchsorted(hashes, "right") - entries["hash"].searchsorted(hashes)


def _find_varying_runs(readings: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Return a mask of the changes of `readings` in each run of `is_member` rows that has _MIN_READING_CHANGES."""
    run_indices = np.cumsum(np.diff(is_member, prepend=False))
    is_change = np.append(False, (np.diff(readings) != 0) & is_member[:-1] & is_member[1:])
    return is_change & (np.bincount(run_indices, is_change) >= _MIN_READING_CHANGES)[run_indices]


def find_edited_rows(
    store: StoreGroup, catalog: CheckpointCatalog, file: InputFile, match: CheckpointMatch, is_new: np.ndarray
) -> np.ndarray:
    """Return the `is_new` rows whose metadata is unique in `file`, and was stored from its previous version."""
    columns = IdentityColumns.from_store(store)
    if match.latest is None or match.is_latest_prefix or not columns.content_arrays:
        return np.empty(0, np.int64)
    # Ids without times may restart in each version, so they count only if the versions share rows.
    if "time" not in _get_column_roles(store, file) and is_new.all():
        return np.empty(0, np.int64)
    stored_hashes, remaining_count = [np.empty(0, np.uint64)], match.latest.row_count
    for checkpoint in catalog.iter_history(match.latest_index):
        if ranges := [stored for stored in checkpoint.stored_ranges if stored[1] < store.n_rows]:
            stored_hashes += [_hash_ranges(store, columns, ranges)]
        if (remaining_count := remaining_count - sum(count for *_, count in ranges)) <= 0:
            break
    is_known = np.isin(file.hashes.metadata, np.concatenate(stored_hashes))
    return np.flatnonzero(is_new & is_known & find_unique(file.hashes.metadata))


def _hash_ranges(store: StoreGroup, columns: IdentityColumns, ranges: list[list[int]]) -> np.ndarray:
    """Return the metadata hashes of the stored rows in `ranges`, reading adjacent ranges together."""
    bounds: list[list[int]] = []
    for _, start, count in ranges:
        if bounds and bounds[-1][1] == start:
            bounds[-1][1] += count
        else:
            bounds.append([start, start + count])
    return np.concatenate([columns.hash_stored_rows(store, start, stop) for start, stop in bounds])


def _get_column_roles(store: StoreGroup, file: InputFile) -> set[str]:
    """Return which of "time", "text id" and "other" describe the content columns that `file` has."""
    schema_columns = file.part.schema.columns if file.part.schema else {}
    column_map, roles = MetadataColumnMap.from_source(store, file.rows), set()
    for array in IdentityColumns.from_store(store).content_arrays:
        dtype, name = column_map.arrays[array]
        if name is not None:
            role = schema_columns[name].role if name in schema_columns else None
            is_time, is_text_id = dtype.kind == "M" or role == "time", dtype.kind == "T" and role == "id"
            roles.add("time" if is_time else "text id" if is_text_id else "other")
    return roles


def _count_predecessors(hashes: np.ndarray) -> np.ndarray:
    """Return, for each of `hashes`, the number of equal ones before it."""
    order, counts = np.argsort(hashes, kind="stable"), np.empty(len(hashes), np.int64)
    counts[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    return counts
