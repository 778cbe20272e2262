"""HDF5 files."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError, require
from patchfold.storage.fs.location import HASHED_BYTES, Location
from patchfold.storage.sources.arrays.cf_metadata import GEOREFERENCE_KEYS
from patchfold.storage.sources.base import TEXT_DTYPE
from patchfold.storage.sources.boxes import ArrayInfo, Box, read_box
from patchfold.storage.sources.cf_decoding import get_default_fill_attrs, to_python_value

h5py = require("h5py", "cubes")

_INTERNAL_ATTR_PREFIXES = (
    "CLASS",
    "NAME",
    "DIMENSION_LIST",
    "DIMENSION_LABELS",
    "REFERENCE_LIST",
    "_Netcdf4",
    "_nc3",
)
#: How NetCDF 4 marks a dimension without a coordinate, and a variable that only shares a dimension's name.
_DIMENSION_ONLY_MARKER, _NON_COORDINATE_PREFIX = "not a netCDF variable", "_nc4_non_coord_"


@contextlib.contextmanager
def open_hdf5(location: Location) -> Iterator[Any]:
    """Open the local or remote HDF5 file at `location` for reading."""
    with contextlib.ExitStack() as stack:
        file = location.url if location.is_local else stack.enter_context(location.open())
        yield stack.enter_context(h5py.File(file, "r"))


class Hdf5Array:
    """An HDF5 dataset. The file is reopened for each read, so this pickles and holds no lock against a writer."""

    def __init__(self, location: Location | None, dataset: Any) -> None:
        self._location, self._path, self.shape = location, dataset.name, dataset.shape
        self._dataset = None if location else dataset
        self.dtype = _get_dataset_dtype(dataset)
        # Contiguous numeric data is read directly, since h5py has a global lock.
        is_raw_numeric = (
            self.dtype.kind in "iuf"
            and self.shape
            and dataset.id.get_type() == h5py.h5t.py_create(self.dtype)
        )
        is_in_file = location and (not location.is_local or dataset.file.filename == location.url)
        self._offset = (
            dataset.id.get_offset()
            if is_raw_numeric and is_in_file and dataset.id.get_storage_size()
            else None
        )
        self._are_sources_checked = False

    def __getitem__(self, box: Box) -> np.ndarray:
        if self._location is None:
            return self._read(self._dataset, box)
        if self._offset is not None:
            with self._location.open() as file:
                return read_box(file, self._offset, self.shape, self.dtype, box)
        with open_hdf5(self._location) as root:
            return self._read(root[self._path], box)

    def _read(self, dataset: Any, box: Box) -> np.ndarray:
        name = f"{self._path} in {self._location or 'the input'}"
        _load_filters(dataset, name)
        if dataset.is_virtual and not self._are_sources_checked:
            _check_virtual_sources(dataset, name)
            self._are_sources_checked = True
        return np.asarray((dataset.asstr("utf-8") if self.dtype == TEXT_DTYPE else dataset)[box], self.dtype)


def _get_dataset_dtype(dataset: Any) -> np.dtype:
    """Return TEXT for strings. A character array stays bytes, since an element may be part of a UTF-8 sequence."""
    is_characters = dataset.dtype == "S1" and dataset.ndim == 2
    return TEXT_DTYPE if h5py.check_string_dtype(dataset.dtype) and not is_characters else dataset.dtype


def _load_filters(dataset: Any, name: str) -> None:
    """Ensure that the filters of `dataset` are available. Importing hdf5plugin registers Blosc, LZ4 and others."""
    creation_properties = dataset.id.get_create_plist()
    for filter_id, _, _, filter_name in map(
        creation_properties.get_filter, range(creation_properties.get_nfilters())
    ):
        if not h5py.h5z.filter_avail(filter_id) and find_spec("hdf5plugin"):
            import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(filter_id):
            remedy = "Set HDF5_PLUGIN_PATH to the directory of its plugin."
            if not find_spec("hdf5plugin"):
                remedy = "For the common ones, run: pip install hdf5plugin"
            filter_name = filter_name.decode(errors="replace").partition(";")[0][:40] or "unnamed"
            raise PatchfoldError(
                f"{name} needs HDF5 filter {filter_id} ({filter_name}), which is missing. {remedy}"
            )


def _check_virtual_sources(dataset: Any, name: str) -> None:
    """Raise if a source of the virtual `dataset` is not on HDF5's search path: HDF5 would return fill values."""
    origin = os.path.dirname(dataset.file.filename)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", origin).split(os.pathsep)
    for file, member in {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}:
        relative_path = os.path.basename(file) if os.path.isabs(file) else file
        paths = [file, *(os.path.join(directory, relative_path) for directory in (*prefixes, origin))]
        if file == ".":
            exists = member in dataset.file
        else:  # %b is a pattern for any number of files
            exists = "%b" in file + member or any(_has_member(path, member) for path in paths)
        if not exists:
            raise PatchfoldError(
                f"{name} is virtual, and its source {member} in {file} is missing. "
                "Put both files in one local directory."
            )


def _has_member(path: str, member: str) -> bool:
    with contextlib.suppress(OSError), h5py.File(path, "r") as root:
        return member in root
    return False


def describe_hdf5_array(location: Location | None, dataset: Any) -> ArrayInfo:
    """Return `dataset` with its metadata. If `location` is None, it is read through the caller's handle."""
    stored_attrs = {
        key: dataset.attrs[key] for key in dataset.attrs if not key.startswith(_INTERNAL_ATTR_PREFIXES)
    }
    attrs = {
        key: to_python_value(value)
        for key, value in stored_attrs.items()
        if not isinstance(value, h5py.Empty)
    }
    dims = tuple(dim.label or (dim[0].name.rpartition("/")[2] if len(dim) else "") for dim in dataset.dims)
    if dataset.is_scale and dataset.ndim == 1:
        dims = (dataset.name.rpartition("/")[2],)
    if "DIMENSION_LIST" in dataset.attrs:  # a NetCDF variable
        attrs |= get_default_fill_attrs(dataset.dtype)
    fingerprint = None
    # A small array is fingerprinted by value, so that writing results to its file does not change its identity.
    # So is a virtual array, whose values are in other files.
    if location and dataset.nbytes > HASHED_BYTES and not dataset.is_virtual:
        fingerprint = partial(location.fingerprint, dataset.name)
    return ArrayInfo(
        Hdf5Array(location, dataset), dims if all(dims) else None, attrs, dataset.chunks, fingerprint
    )


def list_hdf5_arrays(location: Location | None, group: Any) -> dict[str, ArrayInfo]:
    """Return every array under `group`, by path. This also reads NetCDF 4."""
    if isinstance(group, h5py.Dataset):
        return {"": describe_hdf5_array(location, group)}
    paths: list[str] = []
    group.visit(paths.append)
    array_infos, attrs_by_group = {}, {"": _read_georeference_attrs(group)}
    for path in paths:  # a group comes before its members
        node, parent_attrs = group[path], attrs_by_group[path.rpartition("/")[0]]
        if isinstance(node, h5py.Group):
            attrs_by_group[path] = parent_attrs | _read_georeference_attrs(node)
        elif getattr(node, "shape", None) is not None and _DIMENSION_ONLY_MARKER not in str(
            node.attrs.get("NAME")
        ):
            array_infos[path.replace(_NON_COORDINATE_PREFIX, "")] = replace(
                describe_hdf5_array(location, node), group_attrs=parent_attrs
            )
    return array_infos


def _read_georeference_attrs(group: Any) -> dict[str, Any]:
    return {key: to_python_value(group.attrs[key]) for key in GEOREFERENCE_KEYS if key in group.attrs}
