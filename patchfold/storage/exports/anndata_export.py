"""Export into an existing AnnData of the same cells: the embedding to `obsm`, and other columns to `obs`.

AnnData registers each new key in the file's own layout, for an empty placeholder. The values are then streamed to the
placeholder's storage key. A killed export leaves the AnnData readable.
"""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError, UsageError, require
from patchfold.storage.exports.cell_validation import check_same_cells
from patchfold.storage.exports.selection import Selection
from patchfold.storage.exports.zarr_files import (
    FileEntry,
    create_array,
    encode_tiles,
    iter_file_entries,
    write_directory,
)
from patchfold.storage.exports.zarr_group import EXPORT_MARKER, read_root_attributes
from patchfold.storage.fs.backend import ROOT_KEY
from patchfold.storage.fs.local import fsync_path
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.staging import install_output, open_workspace, output_exists
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.single_cell import is_record_array
from patchfold.storage.sources.single_cell.anndata_members import (
    find_member_key,
    is_keyed_by_name,
    resolve_members,
)

DEFAULT_KEY = "X_patchfold"
_DICT_ENCODING = {"encoding-type": "dict", "encoding-version": "0.1.0"}
_MIN_CHUNK_VALUES = 1 << 18


def is_anndata_zarr(target: Location) -> bool:
    """Return True if `target` is an AnnData in Zarr. Before AnnData 0.8 the root declared no encoding."""
    return read_root_attributes(target).get("encoding-type") == "anndata" or "_index" in read_root_attributes(
        target / "obs"
    )


def get_column_paths(selection: Selection, key: str) -> dict[str, str]:
    """Return each column's path in the AnnData. With `key` X_patchfold, `group` goes to obs/patchfold_group."""
    if time_columns := [name for name in selection.names if selection.read_empty(name).dtype.kind in "Mm"]:
        raise UsageError(f"An AnnData cannot hold the times in {time_columns[0]!r}. Omit it from `columns`.")
    return {
        name: f"obsm/{key}" if name == "embedding" else f"obs/{key.removeprefix('X_')}_{name}"
        for name in selection.names
    }


def _get_array_encoding(dtype: np.dtype) -> dict[str, str]:
    return {"encoding-type": "string-array" if dtype.kind in "OTU" else "array", "encoding-version": "0.2.0"}


def _write_placeholder(root: Any, path: str) -> None:
    """Let AnnData add or replace the member at `path`, "obs/NAME" or "obsm/NAME", as an array of no rows."""
    anndata, accessor = require("anndata", "cells"), require("anndata.acc", "cells").A
    group_name, _, name = path.partition("/")
    adata = anndata.AnnData(shape=(0, 0))
    getattr(adata, group_name)[name] = np.empty((0,) if group_name == "obs" else (0, 1))
    # check_cells compares the cell names in batches; AnnData's validation would load them all.
    anndata.io.update(root, adata, getattr(accessor, group_name)[name], validate_toplevel=False)


def write_h5ad(
    selection: Selection, target: Location, paths: dict[str, str], overwrite: bool, check: Callable[[], None]
) -> None:
    """Write each column to its entry of `paths`, calling `check` before the commit.

    HDF5 cannot be modified in place safely, so a modified copy replaces `target`.
    """
    h5py = require("h5py", "cells")
    if not output_exists(target):
        raise PatchfoldError(f"{target} does not exist. Name the AnnData file that holds the store's cells.")
    with open_workspace(target) as directory, _open_h5ad(target) as original:
        stat_signature, copy_path = target.get_stat_signature(""), directory / "new"
        check_same_cells(
            selection, original, target, max_cell_count=1000
        )  # rejects most wrong files before the copy
        has_record_layout = is_record_array(original["obs"])
        for group_name, _, name in (path.partition("/") for path in paths.values()):
            if group_name in original and _has_member(original[group_name], name) and not overwrite:
                raise _make_exists_error(target, f"{group_name}/{name}")
            if has_record_layout and group_name == "obs":
                raise PatchfoldError(
                    f"{target} has the layout of AnnData before 0.7, whose obs takes no columns. "
                    "Save it again in Python: anndata.read_h5ad(IN).write_h5ad(IN)"
                )
        with ThreadPoolExecutor(1) as executor:
            copy_future = executor.submit(_copy_to_disk, target, copy_path)
            if not target.is_local:
                copy_future.result()  # some file systems share one handle and offset among a file's readers
            check_same_cells(selection, original, target)
            copy_future.result()
        with h5py.File(copy_path, "r+") as root:
            for column, path in paths.items():
                (_add_record_field if has_record_layout else _add_dataset)(root, path, selection, column)
        check()
        if target.get_stat_signature("") != stat_signature:
            raise PatchfoldError(
                f"{target} changed during the export, so it is left alone. Run the export again."
            )
        original.close()
        install_output(copy_path, target)


def _has_member(node: Any, name: str) -> bool:
    return name in node.dtype.names if is_record_array(node) else find_member_key(node, name) is not None


def _add_dataset(root: Any, path: str, selection: Selection, column: str) -> None:
    import h5py

    has_encodings = "encoding-type" in root.attrs  # False before AnnData 0.8
    (group_name, _, name), empty_rows = path.partition("/"), selection.read_empty(column)
    if group_name not in root:
        root.create_group(group_name).attrs.update(_DICT_ENCODING if has_encodings else {})
    _write_placeholder(root, path)
    group = root[group_name]
    key = find_member_key(group, name)
    del group[key]
    dtype = h5py.string_dtype() if empty_rows.dtype.kind in "OTU" else empty_rows.dtype
    dataset = group.create_dataset(key, (len(selection.rows), *empty_rows.shape[1:]), dtype)
    dataset.attrs.update(_get_array_encoding(empty_rows.dtype) if has_encodings else {})
    for box, values in selection.map_boxes(column, (1,)):
        dataset[box] = values


def _add_record_field(root: Any, path: str, selection: Selection, column: str) -> None:
    """Add the embedding to an `obsm` that is one record array, as in files from before AnnData 0.7."""
    name = path.removeprefix("obsm/")
    old_obsm = root.pop("obsm", None)  # unlinked, but readable while it is open
    other_names = [] if old_obsm is None else [field for field in old_obsm.dtype.names if field != name]
    fields = [
        *((field, old_obsm.dtype[field]) for field in other_names),
        (name, selection.dtype, (selection.store.n_components,)),
    ]
    dataset = root.create_dataset("obsm", (len(selection.rows),), np.dtype(fields))
    dataset.attrs.update({} if old_obsm is None else old_obsm.attrs)
    for box, rows in selection.map_boxes(column, (1,)):
        records = np.empty(len(rows), dataset.dtype)
        records[name] = rows
        if other_names:
            records[other_names] = old_obsm[box][other_names]
        dataset[box] = records


@contextmanager
def _open_h5ad(target: Location) -> Iterator[Any]:
    """Open `target` for reading. HDF5's file lock excludes writers while it is open."""
    from patchfold.storage.sources.arrays.hdf5 import open_hdf5

    if target.is_local and not os.access(target.url, os.W_OK):
        raise PatchfoldError(f"{target} is read-only. Allow writing to it, or export into a copy.")
    with ExitStack() as stack:
        with translate_read_errors(
            str(target), "Check that it is a complete AnnData file, and that no program is writing to it."
        ):
            root = stack.enter_context(open_hdf5(target))
        yield root


def _copy_to_disk(source: Location, path: Path) -> None:
    if source.is_local:
        shutil.copyfile(source.url, path)
        fsync_path(path)
    else:
        with source.translate_errors("read", Exception):
            filesystem, source_path = source.get_filesystem()
            filesystem.get_file(source_path, str(path))


def write_zarr(
    selection: Selection, target: Location, paths: dict[str, str], overwrite: bool, check: Callable[[], None]
) -> None:
    """Write each column to its entry of `paths`, calling `check` before the commit.

    Each array is staged outside `target`, moved in complete, and only then listed in the metadata.
    """
    import zarr

    with open_workspace(target) as directory:
        with translate_read_errors(str(target)):
            root = zarr.open_group(target.url, mode="r", use_consolidated=False)
        check_same_cells(selection, root, target)
        zarr_format, staging = root.metadata.zarr_format, directory / "new"
        metadata = _ZarrMetadata(target, zarr_format)
        for column, path in paths.items():
            group_name, _, name = path.partition("/")
            if not overwrite and group_name in root and (key := find_member_key(root[group_name], name)):
                is_ours = EXPORT_MARKER in read_root_attributes(target / group_name / key)
                if not (
                    is_ours and metadata.omits_path(f"{group_name}/{key}")
                ):  # else an export was interrupted
                    raise _make_exists_error(target, path)
            write_directory(staging / path, _encode_array(selection, column, zarr_format))
        check()
        if "obsm" not in root:
            zarr.create_group(directory / "obsm", zarr_format=zarr_format, attributes=_DICT_ENCODING)
            install_output(directory / "obsm", target / "obsm")
        for path in paths.values():
            _install_array(root, target, staging, path, metadata)


def _encode_array(selection: Selection, column: str, zarr_format: int) -> Iterator[FileEntry]:
    empty_rows, files = selection.read_empty(column), dict[str, Any]()
    shape = (len(selection.rows), *empty_rows.shape[1:])
    chunk_rows = max(selection.store.chunk_rows, _MIN_CHUNK_VALUES // math.prod(shape[1:]))
    chunks = (min(shape[0], chunk_rows), *shape[1:])
    attributes = _get_array_encoding(empty_rows.dtype) | {EXPORT_MARKER: True}
    array = create_array(
        files, "", zarr_format, empty_rows.dtype, None, attributes, shape=shape, chunks=chunks
    )
    return chain(encode_tiles(selection, column, array), iter_file_entries(files))


class _Registration(NamedTuple):
    """What a Zarr group must store for AnnData to list a member."""

    key: str  #: the member's storage key
    attributes: dict[str, Any]  #: of the group
    name_arrays: dict[
        str, list[FileEntry]
    ]  #: by key, the arrays that list the members' names; obsolete ones are empty


def _plan_registration(group: Any, path: str) -> _Registration:
    """Let AnnData add the member at `path` to an in-memory copy of `group` that has no members' values."""
    import zarr

    anndata, files, group_name = require("anndata", "cells"), dict[str, Any](), path.partition("/")[0]
    root: Any = zarr.create_group(files, zarr_format=group.metadata.zarr_format)
    root.create_group(group_name, attributes=dict(group.attrs))
    name_arrays: dict[str, list[FileEntry]] = {}
    if not is_keyed_by_name(group):
        members = resolve_members(group)
        for key in set(group.array_keys()) - {*members.keys.values(), members.index_key}:
            if EXPORT_MARKER not in group[key].attrs:  # else an interrupted export left it
                anndata.io.write_elem(root[group_name], key, anndata.io.read_elem(group[key]))
                name_arrays[key] = []
    _write_placeholder(root, path)
    row_counts = {key: array.shape[0] for key, array in root[group_name].arrays()}
    (member_key,) = (key for key, row_count in row_counts.items() if row_count == 0)
    for key in row_counts.keys() - {member_key}:
        prefix = f"{group_name}/{key}/"
        name_arrays[key] = [
            (file.removeprefix(prefix), content)
            for file, content in iter_file_entries(files)
            if file.startswith(prefix)
        ]
    return _Registration(member_key, dict(root[group_name].attrs), name_arrays)


def _install_array(root: Any, target: Location, staging: Path, path: str, metadata: _ZarrMetadata) -> None:
    """Move the array at `staging / path` into the AnnData at `target`, and then list it."""
    group_name = path.partition("/")[0]
    with translate_read_errors(str(target)):
        group = root[group_name]
        key, attributes, name_arrays = _plan_registration(group, path)
    staged, destination = Location(str(staging / path)), target / group_name / key
    if output_exists(destination) and any(
        destination.read(file) != staged.read(file) for file in (ROOT_KEY, ".zarray")
    ):
        # No metadata may describe the old dtype or shape while the chunks are the new ones.
        if is_keyed_by_name(group):
            metadata.unlist_member(group_name, key)
        else:  # removing a name would shift the later members' keys
            metadata.suspend_consolidation()
    install_output(staged, destination)
    for names_key, files in name_arrays.items():
        if files:
            write_directory(staged_names := staging / "names" / path / names_key, files)
            install_output(staged_names, target / group_name / names_key)
        else:
            (target / group_name / names_key).remove()
    metadata.write_attributes(group_name, attributes)
    metadata.update_consolidated(group_name, [key, *name_arrays])


class _ZarrMetadata:
    """The group attributes and the optional consolidated metadata of an AnnData in Zarr.

    They are edited as JSON, so that entries which this version of Zarr cannot parse are preserved.
    """

    def __init__(self, location: Location, zarr_format: int) -> None:
        self._location, self._is_v2 = location, zarr_format == 2
        self._key = ".zmetadata" if self._is_v2 else ROOT_KEY
        self._document = self._read_json(self._key)
        consolidated = self._document if self._is_v2 else self._document.get("consolidated_metadata") or {}
        self._entries: dict[str, Any] | None = consolidated.get("metadata")

    def omits_path(self, path: str) -> bool:
        """Return True if there is consolidated metadata, and it has no entry for `path`."""
        return self._entries is not None and not self._list_entries(path)

    def write_attributes(self, group_name: str, attributes: dict[str, Any]) -> None:
        """Replace the attributes of a group, unless they are equal to `attributes`."""
        if read_root_attributes(self._location / group_name) != attributes:
            key = f"{group_name}/{'.zattrs' if self._is_v2 else ROOT_KEY}"
            self._write_json(
                key, attributes if self._is_v2 else self._read_json(key) | {"attributes": attributes}
            )

    def unlist_member(self, group_name: str, key: str) -> None:
        """Remove member `key` of a name-keyed group from its column order and from the consolidated metadata."""
        attributes = dict(read_root_attributes(self._location / group_name))
        if "column-order" in attributes:
            attributes["column-order"] = [name for name in attributes["column-order"] if name != key]
            self.write_attributes(group_name, attributes)
        if self._entries is not None:
            for name in self._list_entries(f"{group_name}/{key}"):
                del self._entries[name]
        self.update_consolidated(group_name, [])

    def suspend_consolidation(self) -> None:
        """Remove the consolidated metadata from the store until the next call of `update_consolidated`."""
        if self._entries is None:
            return
        if self._is_v2:
            self._location.delete(self._key)
        else:
            self._write_json(self._key, self._document | {"consolidated_metadata": None})

    def update_consolidated(self, group_name: str, keys: list[str]) -> None:
        """Copy the current metadata of a group, and of its members `keys`, into the consolidated metadata."""
        if (entries := self._entries) is None:
            return
        member_paths = [f"{group_name}/{key}" for key in keys]
        for name in [name for path in member_paths for name in self._list_entries(path)]:
            del entries[name]
        for path in (group_name, *member_paths):
            for file in (".zgroup", ".zarray", ".zattrs") if self._is_v2 else (ROOT_KEY,):
                if (content := self._location.read(f"{path}/{file}")) is not None:
                    name = f"{path}/{file}" if self._is_v2 else path
                    entries[name] = (
                        json.loads(content) if self._is_v2 else entries.get(name, {}) | json.loads(content)
                    )
        # Zarr drops the members of a group unless their entries are adjacent.
        for name in sorted(entries, key=lambda name: (name.count("/"), name.split("/"))):
            entries[name] = entries.pop(name)
        self._write_json(self._key, self._document)

    def _list_entries(self, path: str) -> list[str]:
        return [name for name in self._entries or () if f"{name}/".startswith(f"{path}/")]

    def _read_json(self, key: str) -> dict[str, Any]:
        content = self._location.read(key)
        with translate_read_errors(f"{self._location}/{key}"):
            return json.loads(content or b"{}")

    def _write_json(self, key: str, document: dict[str, Any]) -> None:
        self._location.write(key, json.dumps(document, indent=2).encode(), durable=True)


def _make_exists_error(target: Location, path: str) -> PatchfoldError:
    group_name, _, name = path.partition("/")
    return PatchfoldError(
        f"{target} has {group_name}[{name!r}] already. Choose another `key`, or pass `overwrite=True`."
    )
