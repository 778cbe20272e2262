"""Indexing the input of `embed` or `apply`, so that later appends identify its rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from patchfold.pipeline.execution.engine import Engine
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.ingest.checkpoint_matching import get_edge_hashes
from patchfold.pipeline.ingest.digest import (
    BLOCK_BYTES,
    MODULUS,
    digest_hashes,
    digest_metadata,
    digest_source,
)
from patchfold.pipeline.ingest.row_hashes import (
    ROW_INDEX,
    IdentityColumns,
    find_unique,
    hash_origin,
    hash_rows,
    iter_row_hashes,
    make_content_entries,
)
from patchfold.pipeline.ingest.row_selection import RowRange, iter_parts
from patchfold.pipeline.ingest.stat_cache import get_inode_and_mtime, get_stat_signatures, write_stat_cache
from patchfold.pipeline.ingest.text_lines import hash_last_line
from patchfold.storage.fs.location import Location
from patchfold.storage.sources import Source
from patchfold.storage.sources.windows import get_samples
from patchfold.storage.store.file_checkpoints import CheckpointCatalog, FileCheckpoint
from patchfold.storage.store.hash_index import ENTRY_DTYPE, HashIndex, find_index_faults
from patchfold.storage.store.store import StoreGroup


def record_initial_input(store: StoreGroup, source: Source, open_time_ns: int, engine: Engine) -> StoreGroup:
    """Write the checkpoints and row hashes of `source`, opened at `open_time_ns`, and return the snapshot with them.

    `store` has its arrays. A rerun writes them again only to repair a store that no transaction has changed.
    """
    is_recorded = store.finished or store.attrs.checkpoints is not None
    if len(store.shape) > 1 or (is_recorded and (store.attrs.revision or not any(find_index_faults(store)))):
        return store
    store = store.with_current_format().with_attributes(checkpoints=0, hash_indexes={})
    samples, columns = get_samples(source), IdentityColumns.from_store(store)
    catalog, index = CheckpointCatalog(store), HashIndex(store, ROW_INDEX)
    digests, metadata_digests = Counter[int](), Counter[int]()
    if columns.content_arrays and any(map(columns.is_indexed, samples.parts)):
        for block in _hash_input(store, samples, engine):
            digests[block.part_index] += block.digest
            metadata_digests[block.part_index] += block.metadata_digest
            store = index.load_entries(store, block.entries, engine.resources.memory_bytes)
    for part_index, (part, first_row, rows) in enumerate(iter_parts(samples)):
        if part.location and part.n_rows:
            if (
                not columns.content_arrays
            ):  # a plain array, whose digest the scan of `embed` may have recorded
                digest = store.attrs.sources[part_index].get("digest") or digest_source(rows)
                digests[part_index] = int(digest, 16)
            checkpoint = FileCheckpoint(
                part.location,
                store.attrs.read_options,
                part.n_rows,
                digests[part_index] % MODULUS,
                metadata_digests[part_index] % MODULUS,
                [[0, first_row, part.n_rows]],
                inode_and_mtime=get_inode_and_mtime(part.location),
                previous=catalog.find_latest_index(part.location),
            )
            _add_checkpoint(store, catalog, checkpoint, part, rows)
    if len(samples.parts) > 1:
        files = (Location.from_path(part.location) for part in samples.parts if part.location)
        if signatures := get_stat_signatures(files, store.attrs.read_options, open_time_ns):
            write_stat_cache(store, signatures)
    return catalog.flush(index.flush(store))


class _HashedBlock(NamedTuple):
    """Consecutive rows of one part of the input: their terms of its digests, and their ROW_INDEX entries."""

    part_index: int
    digest: int
    metadata_digest: int
    entries: np.ndarray


def _hash_input(store: StoreGroup, source: Source, engine: Engine) -> Iterator[_HashedBlock]:
    """Hash all rows of `source` in one pass on `engine`, and yield the blocks in row order."""
    plan, buffer_bytes = engine.plan_pass(source), engine.resources.memory_bytes // 16
    # The entries of all tasks of one graph are in memory at the same time.
    max_task_count = max(buffer_bytes // (plan.task_rows * ENTRY_DTYPE.itemsize), engine.total_threads)
    task = _HashTask(
        store,
        np.cumsum([0, *(part.n_rows for part in source.parts)]),
        [part.location for part in source.parts],
        min(plan.block_bytes, BLOCK_BYTES, buffer_bytes),
    )
    plan = replace(plan, batch_size=min(plan.batch_size, max_task_count))
    return chain.from_iterable(engine.map_rows(task, source, plan, "Indexing", name="index"))


@dataclass(frozen=True)
class _HashTask:
    """Hashes one span of an input whose parts have `locations`, and start at the rows `offsets`."""

    store: StoreGroup
    offsets: np.ndarray  #: shape (n_parts + 1,)
    locations: list[str | None]
    block_bytes: int

    def __call__(self, span: Span, source: Source) -> list[_HashedBlock]:
        bounds = self.offsets.clip(*span)
        return [
            block
            for part_index in np.flatnonzero(np.diff(bounds)).tolist()
            for block in self._iter_blocks(source, part_index, *bounds[part_index : part_index + 2].tolist())
        ]

    def _iter_blocks(self, source: Source, part_index: int, start: int, stop: int) -> Iterator[_HashedBlock]:
        first_row, location = int(self.offsets[part_index]), self.locations[part_index]
        rows = RowRange(source, start, stop)
        for hashes in iter_row_hashes(self.store, rows, location or "the input", self.block_bytes):
            store_rows = np.arange(start, start + len(hashes.keys))
            if self.store.primary_key:
                entries = hashes.make_key_entries(store_rows)
            else:
                origin, has_unique_reading = hash_origin(location, first_row), find_unique(hashes.readings)
                entries = make_content_entries(hashes.contents, store_rows, origin, has_unique_reading)
            digest = digest_hashes(hashes.readings, start - first_row)
            yield _HashedBlock(
                part_index, digest, digest_metadata(hashes.metadata, start - first_row), entries
            )
            start += len(store_rows)


def _add_checkpoint(
    store: StoreGroup, catalog: CheckpointCatalog, checkpoint: FileCheckpoint, part: Source, rows: Source
) -> None:
    """Add `checkpoint`, which covers all `rows` of `part`, after separating an unterminated last line from it."""
    row_count = part.n_rows - part.last_line_unterminated
    first_hashes = hash_rows(store, RowRange(rows, 0, min(row_count, 2)), part.name)
    last_hashes = hash_rows(store, RowRange(rows, max(row_count - 2, 0), part.n_rows), part.name)
    if part.last_line_unterminated:
        digests = {"digest": checkpoint.digest or 0, "metadata_digest": checkpoint.metadata_digest or 0}
        line_row = None if store.primary_key else checkpoint.stored_ranges[0][1] + row_count
        checkpoint = replace(
            checkpoint,
            row_count=row_count,
            digest=(digests["digest"] - digest_hashes(last_hashes.readings[-1:], row_count)) % MODULUS,
            metadata_digest=(
                digests["metadata_digest"] - digest_metadata(last_hashes.metadata[-1:], row_count)
            )
            % MODULUS,
            unterminated_line=digests | {"row": line_row} | hash_last_line(Location.from_path(part.name)),
        )
        last_hashes = last_hashes.select_rows(slice(-1))
    end_readings = [*first_hashes.readings[:1].tolist(), *last_hashes.readings[-1:].tolist()]
    checkpoint = replace(checkpoint, end_readings=end_readings)
    catalog.add_checkpoint(checkpoint, get_edge_hashes(first_hashes.readings, last_hashes.readings))
