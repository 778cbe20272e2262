"""Finding the rows of a file that its checkpoints, or those of other files, prove to be stored."""

import os
from dataclasses import dataclass

import numpy as np

from patchfold.pipeline.ingest.batch_input import InputFile
from patchfold.pipeline.ingest.digest import MODULUS, digest_hashes, digest_metadata
from patchfold.pipeline.ingest.row_hashes import IdentityColumns, find_first_matches, hash_row_pairs
from patchfold.pipeline.ingest.stat_cache import get_inode_and_mtime
from patchfold.pipeline.ingest.text_lines import has_line_prefix
from patchfold.storage.store.array_layout import DELETED
from patchfold.storage.store.batch_log import get_file_name
from patchfold.storage.store.file_checkpoints import CheckpointCatalog, FileCheckpoint
from patchfold.storage.store.store import StoreGroup

#: The checkpoint of another file counts only if its readings change this often. Idle machines log equal files.
_MIN_READING_CHANGES = 3


@dataclass
class CheckpointMatch:
    """What checkpoints establish about one file."""

    is_stored: np.ndarray  #: shape (n_rows,)
    latest_index: int | None  #: of the latest checkpoint at the file's location
    latest: FileCheckpoint | None
    is_latest_prefix: bool = False  #: whether the file starts with the rows of `latest`
    #: Whether it has rows of a stored file that it does not contain in full.
    has_partial_overlap: bool = False
    #: Whether it starts with the readings of `latest` but other metadata.
    has_rewritten_metadata: bool = False
    #: Whether it starts with all rows of another stored file, which are too uniform to prove anything.
    has_ambiguous_prefix: bool = False
    #: The file row that continues a stored unterminated line, that line's store row, and whether they differ.
    continued_row: int | None = None
    line_store_row: int | None = None
    is_line_changed: bool = False


def match_checkpoints(store: StoreGroup, catalog: CheckpointCatalog, file: InputFile) -> CheckpointMatch:
    """Compare `file` with the checkpoints in `catalog` that can describe rows of it."""
    latest_index = catalog.find_latest_index(file.part.name)
    latest = None if latest_index is None else catalog.get_checkpoint(latest_index)
    match = CheckpointMatch(np.zeros(file.n_rows, bool), latest_index, latest)
    has_key = bool(store.primary_key)
    if latest is not None and _starts_with(store, file, latest):
        match.is_latest_prefix = True
        _mark_prefix(match, file, latest)
    if not match.is_stored.all():
        for checkpoint in _find_prefix_candidates(catalog, file, int(match.is_stored.sum())):
            # With a key, a copy of an old file, or its old content at the same path, reverts the updates since.
            is_renamed = checkpoint.location != file.part.name and _is_renamed(file, checkpoint)
            if (has_key and not is_renamed) or not _starts_with(store, file, checkpoint):
                continue
            if (
                is_renamed
                or checkpoint.location == file.part.name
                or _has_varying_readings(file, 0, checkpoint.row_count)
            ):
                _mark_prefix(match, file, checkpoint)
                break
            match.has_ambiguous_prefix = True
    if not has_key and not match.is_stored.all():
        _match_edges(match, catalog, file)
    if not has_key and not match.is_stored.all() and latest is not None and not match.is_latest_prefix:
        end_readings = np.array(latest.end_readings, np.uint64)
        has_end_reading = np.isin(file.hashes.readings[~match.is_stored], end_readings).any()
        match.has_partial_overlap |= bool(has_end_reading and file.has_unique_reading.all())
        if latest.row_count <= file.n_rows:
            has_same_readings = int(file.prefix_digests[latest.row_count]) == latest.digest
            is_distinct = latest.row_count > 1 and file.has_unique_reading[: latest.row_count].all()
            match.has_rewritten_metadata = bool(has_same_readings and is_distinct)
    return match


def get_edge_hashes(first_readings: np.ndarray, last_readings: np.ndarray) -> list[int]:
    """Return the hashes of the first two of `first_readings` and of the last two of `last_readings`."""
    return [*hash_row_pairs(first_readings[:2]).tolist(), *hash_row_pairs(last_readings[-2:]).tolist()]


def mark_continued_line(
    match: CheckpointMatch,
    file: InputFile,
    checkpoint: FileCheckpoint,
    row: int,
    must_be_unchanged: bool = False,
) -> None:
    """Mark `row` as stored if it is the unterminated line of `checkpoint`, or unless `must_be_unchanged` extends it."""
    line = checkpoint.unterminated_line
    if line is None or row >= file.n_rows:
        return
    line_digests = {
        "digest": digest_hashes(file.hashes.readings[row : row + 1], checkpoint.row_count),
        "metadata_digest": digest_metadata(file.hashes.metadata[row : row + 1], checkpoint.row_count),
    }
    is_unchanged = all(
        line[name] is None or (getattr(checkpoint, name) + digest) % MODULUS == line[name]
        for name, digest in line_digests.items()
    )
    if is_unchanged:
        is_continued = True
    elif must_be_unchanged or line["row"] is None or file.file is None:
        is_continued = False
    elif line["hash"] is None:  # format 2 kept no hash of the line, so only the preceding rows are evidence
        is_continued = checkpoint.row_count > 0
    else:
        is_continued = has_line_prefix(file.file, line)
    if is_continued:
        # A copy in progress can hold less of the line than a later checkpoint has stored.
        is_current = row < file.terminated_row_count or checkpoint is match.latest
        match.is_stored[row], match.continued_row = True, row
        match.line_store_row = line["row"] if is_current else None
        match.is_line_changed = is_current and not is_unchanged


def _find_prefix_candidates(
    catalog: CheckpointCatalog, file: InputFile, known_row_count: int
) -> list[FileCheckpoint]:
    """Return the checkpoints that may equal a prefix of `file` longer than `known_row_count`, longest first."""
    feature_digests = file.prefix_digests[known_row_count + 1 :]
    digests = feature_digests + file.prefix_metadata_digests[known_row_count + 1 :]
    indices = {
        *catalog.find_entries(digests)["value"].tolist(),
        *catalog.find_entries(feature_digests)["value"].tolist(),  # formats 1 and 2 have no metadata digest
        *catalog.find_by_name(file.part.name),
    }
    checkpoints = [catalog.get_checkpoint(index) for index in sorted(indices)]
    longer_checkpoints = (checkpoint for checkpoint in checkpoints if checkpoint.row_count > known_row_count)
    return sorted(longer_checkpoints, key=lambda checkpoint: checkpoint.row_count)[::-1]


def _starts_with(store: StoreGroup, file: InputFile, checkpoint: FileCheckpoint) -> bool:
    """Return True if the first rows of `file` are those of `checkpoint`."""
    if checkpoint.digest is None:
        return checkpoint.fingerprint == file.part.fingerprint()
    if (
        checkpoint.row_count > file.n_rows
        or int(file.prefix_digests[checkpoint.row_count]) != checkpoint.digest
    ):
        return False
    if checkpoint.metadata_digest is not None:
        return int(file.prefix_metadata_digests[checkpoint.row_count]) == checkpoint.metadata_digest
    file_row, store_row, row_count = checkpoint.stored_ranges[0]
    row_count = max(min(row_count, checkpoint.row_count - file_row), 0)
    stored_hashes = IdentityColumns.from_store(store).hash_stored_rows(
        store, store_row, store_row + row_count
    )
    is_equal = stored_hashes == file.hashes.metadata[file_row : file_row + row_count]
    return bool((is_equal | (store.read("status", store_row, store_row + row_count) == DELETED)).all())


def _mark_prefix(match: CheckpointMatch, file: InputFile, checkpoint: FileCheckpoint) -> None:
    match.is_stored[: checkpoint.row_count] = True
    match.continued_row, match.line_store_row, match.is_line_changed = None, None, False
    mark_continued_line(match, file, checkpoint, checkpoint.row_count)


def _match_edges(match: CheckpointMatch, catalog: CheckpointCatalog, file: InputFile) -> None:
    """Mark each stored file that `file` contains in full at any offset, found by its first or last two rows."""
    pair_hashes = hash_row_pairs(file.hashes.readings)
    pair_rows = np.flatnonzero(~match.is_stored[:-1])
    entries = catalog.find_entries(pair_hashes[pair_rows])
    entry_indices = find_first_matches(entries["hash"], pair_hashes[pair_rows])
    is_edge = entry_indices >= 0
    if not is_edge.any():
        return
    # Repeated readings would yield a candidate offset for each repetition.
    is_edge &= file.has_unique_reading[pair_rows] & file.has_unique_reading[pair_rows + 1]
    edge_rows = pair_rows[is_edge]
    for row, index in zip(edge_rows.tolist(), entries["value"][entry_indices[is_edge]].tolist(), strict=True):
        checkpoint = catalog.get_checkpoint(index)
        for start in () if match.is_stored[row] else (row, row + 2 - checkpoint.row_count):
            rows = slice(start, start + checkpoint.row_count)
            if (
                0 <= start <= file.n_rows - checkpoint.row_count
                and digest_hashes(file.hashes.readings[rows]) == checkpoint.digest
                and digest_metadata(file.hashes.metadata[rows]) == (checkpoint.metadata_digest or 0)
                and _has_varying_readings(file, rows.start, rows.stop)
            ):
                match.is_stored[rows] = True
                if rows.stop < file.n_rows and not match.is_stored[rows.stop] and match.continued_row is None:
                    mark_continued_line(match, file, checkpoint, rows.stop)
    match.has_partial_overlap = not match.is_stored[edge_rows].all()


def _has_varying_readings(file: InputFile, start: int, stop: int) -> bool:
    return int(np.count_nonzero(np.diff(file.hashes.readings[start:stop]))) >= _MIN_READING_CHANGES


def _is_renamed(file: InputFile, checkpoint: FileCheckpoint) -> bool:
    """Return True if `file` is the file of `checkpoint`, renamed or moved to another directory."""
    current = get_inode_and_mtime(file.part.name)
    if current is None or checkpoint.inode_and_mtime is None or current[1] != checkpoint.inode_and_mtime[1]:
        return False
    has_same_name = get_file_name(file.part.name) == get_file_name(checkpoint.location)
    return current == checkpoint.inode_and_mtime or (
        has_same_name and not os.path.exists(checkpoint.location)
    )
