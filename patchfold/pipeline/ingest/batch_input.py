"""Opening and hashing the input of an append, file by file."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from patchfold.errors import NoRowsError, PatchfoldError, UsageError, warn
from patchfold.pipeline.execution.inputs import open_as_recorded
from patchfold.pipeline.ingest.digest import compute_prefix_digests, compute_prefix_metadata_digests
from patchfold.pipeline.ingest.row_hashes import IdentityColumns, RowHashes, find_unique, hash_rows
from patchfold.pipeline.ingest.row_selection import RowRange, iter_parts
from patchfold.pipeline.ingest.stat_cache import (
    get_stat_signatures,
    is_being_written,
    read_stat_cache,
    write_stat_cache,
)
from patchfold.storage.fs.location import Location
from patchfold.storage.sources import ReadOptions, Source, list_inputs
from patchfold.storage.store.store import StoreGroup


@dataclass
class InputFile:
    """A file or object of a batch, without a last line that is left for a later append."""

    part: Source
    rows: Source  #: `part` with the labels and metadata that the batch adds
    first_row: int  #: its offset in the batch's source
    hashes: RowHashes
    is_unterminated: bool
    file: Location | None  #: with the credentials that `part.location` lacks

    @property
    def n_rows(self) -> int:
        return len(self.hashes.readings)

    @property
    def terminated_row_count(self) -> int:
        return self.n_rows - self.is_unterminated

    @cached_property
    def prefix_digests(self) -> np.ndarray:
        """The digest of the features of each prefix, with shape (n_rows + 1,)."""
        return compute_prefix_digests(self.hashes.readings)

    @cached_property
    def prefix_metadata_digests(self) -> np.ndarray:
        return compute_prefix_metadata_digests(self.hashes.metadata)

    @cached_property
    def has_unique_reading(self) -> np.ndarray:
        """A mask of the rows whose features no other row of the file has."""
        return find_unique(self.hashes.readings)


@dataclass
class Batch:
    """The input of an append, without the files that are unchanged since the store read them, or that are invalid."""

    #: Whether the input was given as paths. An object is not compared with checkpoints, even if a file backs it.
    has_paths: bool
    source: Source | None = None
    options: ReadOptions = field(default_factory=ReadOptions)
    #: The parts of `source`. Empty if none has a location or is indexed, since all rows are new then.
    files: list[InputFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  #: the error message of each rejected file
    #: The stat signatures of the files in `source`, from before they were read, and those in the store's cache.
    signatures: dict[str, str] = field(default_factory=dict)
    cached_signatures: dict[str, str] = field(default_factory=dict)

    def update_stat_cache(self, store: StoreGroup) -> None:
        """Cache the signatures of the files whose rows are all committed."""
        locations = {file.part.location for file in self.files if file.n_rows == file.part.n_rows}
        locations -= self.refused.keys()
        if signatures := {
            name: signature for name, signature in self.signatures.items() if name in locations
        }:
            write_stat_cache(store, self.cached_signatures | signatures)


def open_batch(
    store: StoreGroup,
    rows: Any,
    read_options: Mapping[str, Any],
    labels: Any,
    has_batch_id: bool = False,
    is_growing: bool = False,
) -> Batch:
    """Open and hash `rows`. An invalid file among several is recorded as refused, unless labels span all files."""
    items = rows if isinstance(rows, list | tuple) else [rows]
    paths = [item for item in items if isinstance(item, str | os.PathLike)]
    batch, files = Batch(has_paths=bool(paths)), _list_files(rows, paths) if paths else []
    locations = {str(file): file for file in files if isinstance(file, Location)}

    def load_input(inputs: Any) -> tuple[Source, ReadOptions, list[InputFile]]:
        explicit_options = ReadOptions(**read_options, as_text=list_text_columns(store))
        source, options = open_as_recorded(inputs, store.load_model(), store.attrs, explicit_options, labels)
        if not source.n_rows:
            raise NoRowsError(f"Nothing to append: {source.name} is empty.")
        columns = IdentityColumns.from_store(store)
        if not any(part.location or columns.is_indexed(part) for part in source.parts):
            return source, options, []
        input_files = []
        for part, first_row, part_rows in iter_parts(source):
            is_deferred = part.last_line_unterminated and (
                is_growing or (not has_batch_id and _warn_if_half_written(store, part))
            )
            hashes = hash_rows(
                store, RowRange(part_rows, 0, part.n_rows - is_deferred), part.name, is_growing
            )
            is_unterminated = part.last_line_unterminated and not is_deferred
            file = locations.get(part.location or "")
            input_files.append(
                InputFile(part, part_rows, first_row, hashes, is_unterminated and file is not None, file)
            )
        return source, options, input_files

    spans_all_files = "metadata" in read_options or (labels is not None and not _is_column_name(labels))
    is_single_path = len(files) == 1 and list(locations) == [str(Location.from_path(paths[0]))]
    if spans_all_files or is_single_path or not files:
        batch.source, batch.options, batch.files = load_input(rows)
        return batch
    if not has_batch_id:  # the digest of a batch id covers every file
        recorded_options = ReadOptions(**{**store.attrs.read_options, **read_options}).to_json()
        signatures = get_stat_signatures(locations.values(), recorded_options)
        batch.cached_signatures = read_stat_cache(store)
        batch.signatures = dict(signatures.items() - batch.cached_signatures.items())
        batch.skipped = [name for name in signatures if name not in batch.signatures]
        unchanged_names = set(batch.skipped)
        files = [file for file in files if not (isinstance(file, Location) and str(file) in unchanged_names)]
    try:
        if files:
            batch.source, batch.options, batch.files = load_input(files)
    except UsageError:
        raise
    except PatchfoldError:
        valid_files = []
        for file in files:
            try:
                with suppress(NoRowsError):
                    load_input([file])
                    valid_files.append(file)
            except PatchfoldError as error:
                batch.refused[str(file) if isinstance(file, Location) else "the input"] = str(error)
        if valid_files:
            batch.source, batch.options, batch.files = load_input(valid_files)
    return batch


def list_text_columns(store: StoreGroup) -> tuple[str, ...]:
    """Return the metadata columns that must be read verbatim, even if their fields parse as numbers or times."""
    return tuple(
        name for name, array in store.metadata_arrays.items() if store.arrays[array].dtype.kind == "T"
    )


def warn_of_deferred_line(part: Source) -> None:
    warn(f"The last line of {part.name} may be half written, so it is left for a later append.")


def _warn_if_half_written(store: StoreGroup, part: Source) -> bool:
    """Warn and return True if the unterminated last line of `part` must wait for its writer.

    A truncated key in the last field could equal another row's key, and that update could not be undone.
    """
    last_columns = list(part.schema.columns)[-1:] if part.schema else []
    ends_in_key = not set(last_columns).isdisjoint(store.primary_key)
    if is_deferred := (part.last_field_truncated or ends_in_key) and is_being_written(part.name):
        warn_of_deferred_line(part)
    return is_deferred


def _is_column_name(labels: Any) -> bool:
    return isinstance(labels, str) and "://" not in labels and not os.path.exists(labels)


def _list_files(rows: Any, paths: Sequence[Any]) -> list[Any]:
    for location in map(Location.from_path, paths):
        if not location.is_local:  # a long-running process must see new files and new versions
            location.get_filesystem()[0].invalidate_cache()
    return list_inputs(rows)
