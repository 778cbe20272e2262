"""The plan of an append: which rows of a batch are inserted, which update stored rows, and which are skipped."""

from dataclasses import replace
from typing import Any

import numpy as np

from patchfold.errors import warn
from patchfold.pipeline.ingest.batch_input import Batch, InputFile, warn_of_deferred_line
from patchfold.pipeline.ingest.checkpoint_matching import (
    CheckpointMatch,
    get_edge_hashes,
    mark_continued_line,
    match_checkpoints,
)
from patchfold.pipeline.ingest.content_matching import find_edited_rows, match_contents
from patchfold.pipeline.ingest.legacy_records import overlaps_unindexed_rows
from patchfold.pipeline.ingest.primary_key import match_keys
from patchfold.pipeline.ingest.row_hashes import (
    MISSING_KEY,
    ROW_INDEX,
    TOMBSTONE_INDEX,
    IdentityColumns,
    RowHashes,
    hash_origin,
    make_content_entries,
)
from patchfold.pipeline.ingest.row_selection import RowSelection, encode_segments
from patchfold.pipeline.ingest.stat_cache import get_inode_and_mtime, is_being_written
from patchfold.pipeline.ingest.text_lines import hash_last_line
from patchfold.storage.sources import Source
from patchfold.storage.store.array_layout import DELETED
from patchfold.storage.store.file_checkpoints import CheckpointCatalog, FileCheckpoint
from patchfold.storage.store.hash_index import HashIndex
from patchfold.storage.store.store import StoreGroup


class AppendPlan:
    """The changes that `batch` makes to `store`. Creating it adds to the batch's `skipped` and `refused`.

    With `has_batch_id`, a file whose new rows cannot be determined is inserted in full instead of being refused.
    """

    def __init__(self, store: StoreGroup, batch: Batch, has_batch_id: bool) -> None:
        self._store, self._batch, self._columns = store, batch, IdentityColumns.from_store(store)
        self._catalog, self._index = CheckpointCatalog(store), HashIndex(store, ROW_INDEX)
        self._tombstones = HashIndex(store, TOMBSTONE_INDEX)
        self._segments: list[np.ndarray] = []
        self.inserted_count = self.skipped_count = self.updated_count = self.corrected_count = 0
        #: The `location` and inserted `rows` of each part of the batch that has any.
        self.sources: list[dict[str, Any]] = []
        #: Ascending rows of the batch's source, and the store rows that they replace.
        self.replacing_rows = self.replaced_rows = np.empty(0, np.int64)
        if batch.source is None:
            return
        if not batch.files:
            self.inserted_count = batch.source.n_rows
            self.sources = [{"location": None, "rows": part.n_rows} for part in batch.source.parts]
        elif self._columns.key_arrays:
            self._add_keyed_files()
        else:
            for file in batch.files:
                self._add_file(file, has_batch_id)

    @property
    def has_changes(self) -> bool:
        return bool(self.inserted_count or len(self.replaced_rows) or self._catalog.has_additions)

    def select_inserted_rows(self) -> Source | None:
        """Return the rows to insert after the store's last, or None if there are none."""
        source = self._batch.source
        if source is None or not self.inserted_count:
            return None
        if self.inserted_count == source.n_rows:
            return source
        return RowSelection([source], np.concatenate(self._segments))

    def select_replacing_rows(self) -> Source | None:
        """Return the new values of `replaced_rows`, or None if there are none."""
        if self._batch.source is None or not len(self.replaced_rows):
            return None
        return RowSelection([self._batch.source], encode_segments(self.replacing_rows))

    def write_indexes(self, store: StoreGroup) -> StoreGroup:
        """Write the new hashes and checkpoints through the writable `store`, and return the snapshot with them."""
        store = self._tombstones.flush(self._index.flush(store))
        return self._catalog.flush(store) if self._catalog.has_additions else store

    def _add_keyed_files(self) -> None:
        files = self._batch.files
        matches = [self._match_checkpoints(file) for file in files]
        candidates = list(map(_select_keyed_rows, files, matches, strict=True))
        candidate_hashes = (
            file.hashes.select_rows(rows) for file, rows in zip(files, candidates, strict=True)
        )
        hashes = RowHashes._make(map(np.concatenate, zip(*candidate_hashes, strict=True)))
        batch_rows = np.concatenate(
            [file.first_row + rows for file, rows in zip(files, candidates, strict=True)]
        )
        inserted_indices, updated_indices, self.replaced_rows = match_keys(
            self._index, self._tombstones, hashes, self._batch.has_paths
        )
        inserted_rows, self.replacing_rows = batch_rows[inserted_indices], batch_rows[updated_indices]
        for file, match in zip(files, matches, strict=True):
            bounds = [file.first_row, file.first_row + file.n_rows]
            file_rows = inserted_rows[slice(*inserted_rows.searchsorted(bounds))] - file.first_row
            updated_count = int(np.diff(self.replacing_rows.searchsorted(bounds))[0])
            self.updated_count += updated_count
            self._insert_rows(file, match, file_rows, updated_count)

    def _add_file(self, file: InputFile, has_batch_id: bool) -> None:
        match = self._match_checkpoints(file)
        if not self._batch.has_paths or file.file is None:
            self._insert_rows(file, match, np.arange(file.n_rows))
            return
        is_new, ambiguous_count, conflict = ~match.is_stored, 0, None
        if is_new.any():
            contents = match_contents(self._store, self._index, file, match.is_stored)
            is_new &= ~contents.is_stored
            if match.latest is not None and match.continued_row is None and not is_new.all():
                # After rows were removed from the start, an unterminated line follows the last stored row.
                # If the line is unchanged, it is that row itself.
                last_row = int(np.flatnonzero(~is_new)[-1])
                mark_continued_line(match, file, match.latest, last_row, must_be_unchanged=True)
                if match.continued_row is None:
                    mark_continued_line(match, file, match.latest, last_row + 1)
                is_new &= ~match.is_stored
            if self._is_copy_in_progress(file, match, is_new):
                warn_of_deferred_line(file.part)
                file.hashes, file.is_unterminated = file.hashes.select_rows(slice(-1)), False
                self._batch.skipped.append(file.part.name)
                self.skipped_count += file.n_rows
                return
            ambiguous_count = int(np.count_nonzero(is_new & contents.has_equal_row))
            conflict = self._find_conflict(file, match, is_new, contents.is_identified)
            is_replaced = match.latest is not None and not match.is_latest_prefix and is_new.all()
            if is_replaced and not conflict and not contents.is_identified.any():
                warn(
                    f"{file.part.name} no longer starts with its stored rows, and its rows have no id or time to "
                    "compare, so all of them are stored as new."
                )
        if conflict and not has_batch_id:
            self._batch.refused[file.part.name] = (
                f"{file.part.name} {conflict} Put the new rows in another file and move this one away, or pass a "
                "new `batch_id` to append all of it. A store with a `primary_key` updates edited rows."
            )
            return
        if conflict:
            is_new[:], match.continued_row, match.is_line_changed = True, None, False
        elif ambiguous_count or (match.has_ambiguous_prefix and is_new[0]):
            warn(
                f"{ambiguous_count or 'The first'} rows of {file.part.name} equal stored rows of another file, but "
                "have repeated readings, as an idle machine does, so they are stored too. A `primary_key` or an id "
                "column identifies such rows."
            )
        self._insert_rows(file, match, np.flatnonzero(is_new), self._correct_line(file, match))

    def _match_checkpoints(self, file: InputFile) -> CheckpointMatch:
        if self._batch.has_paths and file.file is not None:
            return match_checkpoints(self._store, self._catalog, file)
        latest_index = self._catalog.find_latest_index(file.part.location) if file.part.location else None
        return CheckpointMatch(np.zeros(file.n_rows, bool), latest_index, None)

    def _is_copy_in_progress(self, file: InputFile, match: CheckpointMatch, is_new: np.ndarray) -> bool:
        """Return True if `file` is shorter than it was, and only its unterminated line is unlike the stored rows."""
        is_shorter = match.latest is not None and file.n_rows <= match.latest.row_count
        is_only_line_new = file.is_unterminated and is_new[-1] and not is_new[:-1].any()
        return bool(is_shorter and is_only_line_new and is_being_written(file.part.name))

    def _find_conflict(
        self, file: InputFile, match: CheckpointMatch, is_new: np.ndarray, is_identified: np.ndarray
    ) -> str | None:
        """Return why inserting the `is_new` rows of `file` would duplicate stored rows, or None."""
        if not is_new.any():
            return None
        if overlaps_unindexed_rows(self._store, self._catalog, file, match, is_new):
            return "was edited, and has rows that an older format stored without hashes."
        if not self._store.has_windows:
            edited_rows = find_edited_rows(self._store, self._catalog, file, match, is_new)
            if len(edited_rows):
                return (
                    f"was edited after its rows were stored: {len(edited_rows):,} rows, from row "
                    f"{edited_rows[0]:,} (from 0), have stored ids and times with other values."
                )
        if match.has_rewritten_metadata:
            return "was edited after its rows were stored: it has the same readings with other ids or times."
        if match.has_partial_overlap and not is_identified[is_new].all():
            return (
                "was edited, or overlaps a stored file in part, and its rows have no id or time that would tell "
                "which are new."
            )
        return None

    def _correct_line(self, file: InputFile, match: CheckpointMatch) -> int:
        """Replace the stored row of a line that `file` has extended. Return the number of replaced rows."""
        file_row, store_row = match.continued_row, match.line_store_row
        if not match.is_line_changed or file_row is None or store_row is None:
            return 0
        if self._store.has_windows:
            warn(
                f"A line of {file.part.name} was half written when it was stored. Its windows are unchanged."
            )
            return 0
        if (
            store_row < self._store.n_rows
            and self._store.read("status", store_row, store_row + 1)[0] == DELETED
        ):
            return 0
        if store_row in self.replaced_rows:
            return 0
        self.replacing_rows = np.append(self.replacing_rows, file.first_row + file_row)
        self.replaced_rows = np.append(self.replaced_rows, store_row)
        self.corrected_count += 1
        self._index_rows(file, np.array([file_row]), np.array([store_row]))
        return 1

    def _index_rows(self, file: InputFile, file_rows: np.ndarray, store_rows: np.ndarray) -> None:
        if self._columns.key_arrays:
            self._index.add_entries(file.hashes.select_rows(file_rows).make_key_entries(store_rows))
        elif len(file_rows) and self._columns.is_indexed(file.part):
            origin = hash_origin(file.part.location, store_rows[0])
            contents, has_unique_reading = file.hashes.contents[file_rows], file.has_unique_reading[file_rows]
            self._index.add_entries(make_content_entries(contents, store_rows, origin, has_unique_reading))

    def _insert_rows(
        self, file: InputFile, match: CheckpointMatch, file_rows: np.ndarray, replaced_count: int = 0
    ) -> None:
        """Insert the ascending `file_rows` of `file`, and record its checkpoint."""
        first_store_row = self._store.n_rows + self.inserted_count
        self._index_rows(file, file_rows, first_store_row + np.arange(len(file_rows)))
        segments = encode_segments(file_rows)
        self._segments.append(segments + np.array([0, file.first_row, 0]))
        self.inserted_count += len(file_rows)
        self.skipped_count += file.n_rows - len(file_rows) - replaced_count
        if len(file_rows):
            self.sources.append({"location": file.part.location, "rows": len(file_rows)})
        elif not replaced_count and file.part.location:
            self._batch.skipped.append(file.part.name)
        if file.part.location is None or not file.n_rows or _is_unchanged(file, match):
            return
        is_truncated = match.latest is not None and file.n_rows < match.latest.row_count
        if is_truncated and not (len(file_rows) or replaced_count or self._columns.key_arrays):
            return  # a copy in progress will reach the latest checkpoint again
        _, first_rows, counts = segments.T
        stored_ranges = np.column_stack(
            [first_rows, first_store_row + counts.cumsum() - counts, counts]
        ).tolist()
        line_store_row = None
        if match.continued_row is not None and match.line_store_row is not None:
            stored_ranges += [[match.continued_row, match.line_store_row, 1]] * match.is_line_changed
            line_store_row = match.line_store_row if match.continued_row == file.n_rows - 1 else None
        if len(file_rows) and file_rows[-1] == file.n_rows - 1 and not self._columns.key_arrays:
            line_store_row = first_store_row + len(file_rows) - 1
        checkpoint = replace(
            _make_checkpoint(file, self._batch.options.to_json(), line_store_row),
            stored_ranges=stored_ranges,
            previous=match.latest_index,
        )
        readings = file.hashes.readings[: file.terminated_row_count]
        self._catalog.add_checkpoint(checkpoint, get_edge_hashes(readings, readings))


def _select_keyed_rows(file: InputFile, match: CheckpointMatch) -> np.ndarray:
    """Return the rows of `file` that no checkpoint covers, and warn of those that are left out for lack of a key."""
    has_key = file.hashes.keys != MISSING_KEY
    if len(keyless_rows := np.flatnonzero(~has_key & ~match.is_stored)):
        warn(
            f"{len(keyless_rows):,} rows of {file.part.name}, from row {keyless_rows[0]:,} (from 0), have a missing "
            "value in the primary key, so they are left out."
        )
    return np.flatnonzero(has_key & ~match.is_stored)


def _is_unchanged(file: InputFile, match: CheckpointMatch) -> bool:
    """Return True if the latest checkpoint at the location of `file` describes all of it."""
    if match.latest is None or not match.is_latest_prefix or match.is_line_changed:
        return False
    has_same_line = match.continued_row is not None if file.is_unterminated else True
    return has_same_line and match.latest.row_count == file.terminated_row_count


def _make_checkpoint(
    file: InputFile, read_options: dict[str, Any], line_store_row: int | None
) -> FileCheckpoint:
    row_count, line = file.terminated_row_count, None
    if file.is_unterminated and file.file is not None:
        digests = {
            "digest": int(file.prefix_digests[-1]),
            "metadata_digest": int(file.prefix_metadata_digests[-1]),
        }
        line = digests | {"row": line_store_row} | hash_last_line(file.file)
    return FileCheckpoint(
        file.part.name,
        read_options,
        row_count,
        int(file.prefix_digests[row_count]),
        int(file.prefix_metadata_digests[row_count]),
        unterminated_line=line,
        end_readings=file.hashes.readings[[0, row_count - 1]].tolist() if row_count else [],
        inode_and_mtime=get_inode_and_mtime(file.part.name),
    )
