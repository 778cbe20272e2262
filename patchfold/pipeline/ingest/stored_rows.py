"""Finding the features of a store's rows in its input files, which may have been edited, renamed or moved."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.pipeline.execution.inputs import open_as_recorded
from patchfold.pipeline.ingest.batch_input import list_text_columns
from patchfold.pipeline.ingest.digest import BLOCK_BYTES, compute_prefix_digests, hash_features, hash_readings
from patchfold.pipeline.ingest.row_hashes import ROW_INDEX, IdentityColumns, find_first_matches
from patchfold.pipeline.ingest.row_selection import NO_SOURCE, RowSelection, encode_segments
from patchfold.pipeline.ingest.stat_cache import read_stat_cache
from patchfold.storage.sources import ReadOptions, Source
from patchfold.storage.store.array_layout import DELETED
from patchfold.storage.store.batch_log import get_file_name
from patchfold.storage.store.file_checkpoints import FileCheckpoint
from patchfold.storage.store.hash_index import HashIndex
from patchfold.storage.store.store import StoreGroup


class LocatedRows(NamedTuple):
    """The features of every store row, NaN where a row is deleted or in no file. None if no file is readable."""

    source: RowSelection | None
    missing_count: int  #: the number of rows, other than deleted ones, that are in no file


def locate_stored_rows(store: StoreGroup, checkpoints: Sequence[FileCheckpoint]) -> LocatedRows:
    """Find the rows of `store` by position in the files that match `checkpoints`, and then by their hashes."""
    files, columns = _InputFiles(store, checkpoints), IdentityColumns.from_store(store)
    source_indices, file_rows = np.full(store.n_rows, NO_SOURCE, np.int32), np.arange(store.n_rows)
    is_live = store.read("status") != DELETED
    # A checkpoint's positions do not reflect later updates by key.
    for checkpoint in () if columns.key_arrays else checkpoints:
        for source_index in files.iter_candidates(checkpoint) if checkpoint.stored_ranges else ():
            if row_count := files.count_matching_rows(source_index, checkpoint):
                for file_row, store_row, count in checkpoint.stored_ranges:
                    count = max(min(count, row_count - file_row), 0)
                    source_indices[store_row : store_row + count] = source_index
                    file_rows[store_row : store_row + count] = np.arange(file_row, file_row + count)
                break
    is_missing = is_live & (source_indices == NO_SOURCE)
    if is_missing.any() and ROW_INDEX in store.attrs.hash_indexes:
        store_rows, expected_hashes = _compute_feature_hashes(store, columns, is_missing)
        candidates = (
            index for checkpoint in checkpoints[::-1] for index in files.iter_candidates(checkpoint)
        )
        searched_indices = set[int]()
        while len(store_rows) and (source_index := next(candidates, NO_SOURCE)) != NO_SOURCE:
            if source_index not in searched_indices:
                searched_indices.add(source_index)
                hashes, first_rows = np.unique(
                    files.hash_rows(source_index, hash_features), return_index=True
                )
                match_indices = find_first_matches(hashes, expected_hashes)
                is_found = match_indices >= 0
                source_indices[store_rows[is_found]] = source_index
                file_rows[store_rows[is_found]] = first_rows[match_indices[is_found]]
                store_rows, expected_hashes = store_rows[~is_found], expected_hashes[~is_found]
    source_indices[~is_live] = NO_SOURCE
    source = (
        RowSelection(files.sources, encode_segments(file_rows, source_indices)) if files.sources else None
    )
    return LocatedRows(source, int(np.count_nonzero(is_live & (source_indices == NO_SOURCE))))


def _compute_feature_hashes(
    store: StoreGroup, columns: IdentityColumns, is_selected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indexed rows among `is_selected`, and `hash_features` of each, derived from its content hash."""
    contents, is_indexed = np.zeros(store.n_rows, np.uint64), np.zeros(store.n_rows, bool)
    for entries in HashIndex(store, ROW_INDEX).iter_entries():
        contents[entries["row"]] = entries["value" if columns.key_arrays else "hash"]
        is_indexed[entries["row"]] = True
    store_rows = np.flatnonzero(is_indexed & is_selected)
    return store_rows, (contents - columns.hash_stored_rows(store, 0, store.n_rows))[store_rows]


class _InputFiles:
    """The files that may hold rows of a store, each opened once per set of read options."""

    def __init__(self, store: StoreGroup, checkpoints: Sequence[FileCheckpoint]) -> None:
        self._store, self.sources = store, list[Source]()
        self._source_indices: dict[tuple[str, str], int] = {}
        self._locations_by_name: dict[str, list[str]] = {}
        for location in dict.fromkeys([*(item.location for item in checkpoints), *read_stat_cache(store)]):
            self._locations_by_name.setdefault(get_file_name(location), []).append(location)
        self._locations_by_digest: dict[int | None, dict[str, None]] = {}
        for checkpoint in checkpoints:
            self._locations_by_digest.setdefault(checkpoint.digest, {})[checkpoint.location] = None
        self._get_prefix_digests = lru_cache(16)(
            lambda source_index: compute_prefix_digests(self.hash_rows(source_index, hash_readings))
        )

    def iter_candidates(self, checkpoint: FileCheckpoint) -> Iterator[int]:
        """Yield the source indices of the readable files that can be a version of the file of `checkpoint`."""
        for location in self._iter_locations(checkpoint):
            if (source_index := self._open_file(location, checkpoint.read_options)) != NO_SOURCE:
                yield source_index

    def count_matching_rows(self, source_index: int, checkpoint: FileCheckpoint) -> int:
        """Return the row count of `checkpoint` if the source starts with its features, and otherwise 0."""
        source, line = self.sources[source_index], checkpoint.unterminated_line
        if checkpoint.digest is None:
            return checkpoint.row_count * (source.fingerprint() == checkpoint.fingerprint)
        digests = self._get_prefix_digests(source_index)[checkpoint.row_count :][:2].tolist()
        if line is not None and digests[1:] == [line["digest"]]:
            return checkpoint.row_count + 1
        return checkpoint.row_count * (digests[:1] == [checkpoint.digest])

    def hash_rows(self, source_index: int, hash_block: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        source = self.sources[source_index]
        return np.concatenate(
            [hash_block(block) for block in source.iter_blocks(0, source.n_rows, BLOCK_BYTES)]
        )

    def _iter_locations(self, checkpoint: FileCheckpoint) -> Iterator[str]:
        """Yield the recorded location, known files with its content or name, and its rotated or moved versions."""
        location, name = checkpoint.location, get_file_name(checkpoint.location)
        yield location
        yield from self._locations_by_digest[checkpoint.digest]
        yield from self._locations_by_name[name]
        if "://" not in location:
            store_parent, components = os.path.dirname(self._store.location.url), location.split(os.sep)
            moved_paths = (
                os.path.join(store_parent, *components[-depth:]) for depth in range(1, len(components))
            )
            stem = re.split(r"(?<=.)\.", name)[0]
            for directory in filter(os.path.isdir, map(os.path.dirname, [location, *moved_paths])):
                yield from sorted(glob.glob(glob.escape(os.path.join(directory, stem)) + "*"))

    def _open_file(self, location: str, read_options: Mapping[str, Any]) -> int:
        """Return the index in `sources` of the file at `location`, or NO_SOURCE if it is unreadable."""
        if (key := (location, repr(read_options))) not in self._source_indices:
            store, self._source_indices[key] = self._store, NO_SOURCE
            with suppress(PatchfoldError):
                recorded = store.attrs.with_values(read_options=read_options)
                options = ReadOptions(as_text=list_text_columns(store), skip_malformed=True)
                source = open_as_recorded(location, store.load_model(), recorded, options)[0]
                if source.n_rows:
                    self._source_indices[key] = len(self.sources)
                    self.sources.append(source)
        return self._source_indices[key]
