"""Incremental Zarr exports: which chunks of an earlier export are outdated, and how they are replaced."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xxhash

from patchfold.storage.exports.selection import Selection
from patchfold.storage.fs.location import Location, resolve_location
from patchfold.storage.fs.staging import install_output, write_in_upload_order
from patchfold.storage.store.row_rewrites import list_rewritten_chunks
from patchfold.storage.store.store import StoreGroup

_CHECKED_ROW_COUNT = 256


@dataclass(frozen=True)
class ExportState:
    """What a Zarr export holds. It is stored in the export's root attributes, which are written last."""

    #: The options of `export` that decide the content, as JSON.
    options: Mapping[str, Any]
    #: A hash of the run that created the store.
    store_digest: str
    revision: int
    start: int
    stop: int
    #: A hash of the last coordinates, which tells the store from a rebuilt one with other appended rows.
    tail_digest: str
    #: For each column, a hash of all but its values and row count that decides its files.
    layouts: Mapping[str, str]
    model_versions: list[int]

    @classmethod
    def from_selection(cls, selection: Selection, options: Mapping[str, Any]) -> Self:
        """Return the state of an export of `selection` with `options`."""
        store, rows = selection.store, selection.rows
        # The default chunk length is at most the row count, and a computed column can change with any append.
        default_chunk_rows = None if options.get("chunks") else min(store.chunk_rows, len(rows))
        layouts = {
            name: _hash_json(
                {**store.nodes.get(name, {}), "shape": None},
                selection.is_full_store,
                default_chunk_rows,
                (store.n_rows, store.attrs.revision, store.attrs.group_min_size)
                if name in selection.recomputed_names
                else None,
            )
            for name in selection.names
        }
        return cls(
            json.loads(json.dumps(options)),
            hash_store_origin(store),
            store.attrs.revision,
            rows.start,
            rows.stop,
            _hash_tail(store, rows.stop),
            layouts,
            store.attrs.models if options.get("with_model") else [],
        )

    @classmethod
    def from_json(cls, document: Mapping[str, Any] | None) -> Self | None:
        """Return the state in `document`, or None if it is absent or has other fields."""
        return cls(**document) if document and document.keys() == {f.name for f in fields(cls)} else None

    def is_from(self, store: StoreGroup) -> bool:
        """Return True if the export was made from an earlier or the present state of `store`."""
        if self.store_digest != hash_store_origin(store):
            return False
        if self.revision > store.attrs.revision or self.stop > store.n_rows:
            return False
        first_tail_chunk = max(self.stop - _CHECKED_ROW_COUNT, 0) // store.chunk_rows
        rewritten_chunks = list_rewritten_chunks(store, self.revision)
        is_tail_rewritten = any(index >= first_tail_chunk for index in rewritten_chunks)
        return is_tail_rewritten or self.tail_digest == _hash_tail(store, self.stop)


@dataclass(frozen=True)
class ExportDelta:
    """The difference between the export to write and the `previous` one at its target, if that can be reused."""

    store: StoreGroup
    state: ExportState
    previous: ExportState | None = None

    @cached_property
    def retained_names(self) -> set[str]:
        """The columns whose files remain valid for unchanged rows."""
        if (
            self.previous is None
            or self.previous.start != self.state.start
            or self.previous.stop > self.state.stop
        ):
            return set()
        return {name for name, _ in self.state.layouts.items() & self.previous.layouts.items()}

    @cached_property
    def retained_model_versions(self) -> list[int]:
        """The models that need no new copy. A delete rewrites rows, and erases them from every model."""
        return self.previous.model_versions if self.previous and not self._rewritten_chunks else []

    @property
    def is_append_only(self) -> bool:
        """Whether everything that readers of the previous export see stays as it is."""
        return (
            self.previous is not None
            and self.retained_names == self.previous.layouts.keys()
            and not self._has_rewritten_rows(self.previous.start, self.previous.stop)
            and self.retained_model_versions == self.previous.model_versions
        )

    def is_outdated(self, name: str, start: int, stop: int) -> bool:
        """Return True if the files of column `name` for the store's rows `start` to `stop` must be written."""
        return name not in self.retained_names or self._has_changed_rows(start, stop)

    def filter_outdated_chunks(self, chunk_indices: range) -> list[int]:
        """Return those of the store's `chunk_indices` that are read for any column."""
        chunk_rows = self.store.chunk_rows
        return [
            index
            for index in chunk_indices
            if self.retained_names != self.state.layouts.keys()
            or self._has_changed_rows(index * chunk_rows, min((index + 1) * chunk_rows, self.state.stop))
        ]

    def publish(self, new_directory: Path, target: Location) -> None:
        """Combine the files in `new_directory` with the retained ones of `target`, which stays consistent."""
        if self.previous is None:
            install_output(new_directory, target)
            return
        source = resolve_location(new_directory)
        new_keys = list(source.list_keys())
        if self.is_append_only:  # new rows are invisible until the metadata is replaced
            write_in_upload_order(source, target)
            return
        prefixes = (
            *(f"{name}/" for name in self.retained_names),
            *(f"models/{version}/" for version in self.retained_model_versions),
        )
        retained_keys = {key for key in target.list_keys() if key.startswith(prefixes)}.difference(new_keys)
        for key in retained_keys if target.is_local else ():
            _link_file(target.path(key), source.path(key))
        install_output(new_directory, target, retained_keys)

    @cached_property
    def _rewritten_chunks(self) -> set[int]:
        return set(list_rewritten_chunks(self.store, self.previous.revision) if self.previous else ())

    def _has_changed_rows(self, start: int, stop: int) -> bool:
        return self.previous is None or stop > self.previous.stop or self._has_rewritten_rows(start, stop)

    def _has_rewritten_rows(self, start: int, stop: int) -> bool:
        chunk_rows = self.store.chunk_rows
        return not self._rewritten_chunks.isdisjoint(range(start // chunk_rows, -(-stop // chunk_rows)))


def hash_store_origin(store: StoreGroup) -> str:
    """Return a hash of the inputs and settings of the run that created `store`."""
    inputs = [
        [record.get(key) for key in ("location", "rows", "fingerprint")] for record in store.attrs.sources
    ]
    return _hash_json(inputs, store.attrs.settings, store.attrs.model_fingerprint)


def _hash_tail(store: StoreGroup, stop: int) -> str:
    coordinates = store.read("embedding", max(stop - _CHECKED_ROW_COUNT, 0), stop)
    return xxhash.xxh3_64_hexdigest(coordinates.tobytes())


def _hash_json(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


def _link_file(source: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, link)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, link)
