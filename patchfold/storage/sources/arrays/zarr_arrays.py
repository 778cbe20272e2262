"""Zarr arrays and groups, v2 and v3: on disk, zipped, at a URL or already open."""

import base64
import contextlib
import struct
import threading
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product, takewhile
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, LocalStore, ZipStore

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.location import ZARR_METADATA_NAMES, Location
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.arrays.ome import apply_ome_metadata
from patchfold.storage.sources.arrays.zarr_codecs import get_chunk_key
from patchfold.storage.sources.arrays.zarr_local_reader import LocalChunkReader, has_regular_grid
from patchfold.storage.sources.boxes import ArrayInfo, Box


class _RectilinearChunksEnabled(contextlib.ContextDecorator):
    """Enables Zarr's opt-in for rectilinear chunk grids while any thread parses an input's metadata.

    Without it, one such array makes its whole group unreadable. Zarr's configuration is global, hence the count.
    """

    def __init__(self) -> None:
        self._lock, self._user_count, self._exit_stack = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._exit_stack.enter_context(zarr.config.set({"array.rectilinear_chunks": True}))
            self._user_count += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._exit_stack.close()


allow_rectilinear_chunks = _RectilinearChunksEnabled()


class ZarrArray:
    """A Zarr array whose read errors name the chunk that failed."""

    def __init__(self, array: zarr.Array, name: str) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._array, self._name = array, name
        self._reader: Any = array
        with contextlib.suppress(LookupError):
            self._reader = LocalChunkReader(array)

    def __getitem__(self, box: Box) -> Any:
        try:
            return self._reader[box]
        except Exception:
            self._probe_chunks(box)
            raise

    def _probe_chunks(self, box: Box) -> None:
        """Read one element of each chunk that `box` overlaps, and raise an error naming the first that fails."""
        axis_probes = []
        for axis_slice, chunk_sizes, file_sizes in zip(
            box, self._array.read_chunk_sizes, self._array.write_chunk_sizes, strict=True
        ):
            edges = np.cumsum(chunk_sizes)
            starts = [
                axis_slice.start,
                *edges[(axis_slice.start < edges) & (edges < axis_slice.stop)].tolist(),
            ]
            file_indices = np.searchsorted(np.cumsum(file_sizes), starts, "right").tolist()
            axis_probes.append(list(zip(starts, file_indices, strict=True)))
        for probe in product(*axis_probes):
            with self._explain_chunk_errors(tuple(file_index for _, file_index in probe)):
                self._reader[tuple(slice(start, start + 1) for start, _ in probe)]

    @property
    def can_stream(self) -> bool:
        return isinstance(self._reader, LocalChunkReader) and self._reader.can_stream

    def stream(self, index: tuple[int, ...]) -> Iterator[np.ndarray]:
        with self._explain_chunk_errors(index):
            yield from self._reader.stream(index)

    def _explain_chunk_errors(self, index: tuple[int, ...]) -> contextlib.AbstractContextManager[None]:
        key = get_chunk_key(self._array, index)
        return translate_read_errors(
            f"chunk {key} of {self._name}", "If it is damaged, restore it and run again."
        )


@allow_rectilinear_chunks
def open_zarr_node(location: Location) -> zarr.Array | zarr.Group:
    """Open the array or group at `location`. Consolidated metadata may be stale, so it is used only over HTTP."""
    path = ""
    if location.suffixes[-1:] == ["zip"] and location.is_local:
        store: Any = ZipStore(location.url, mode="r")
        path = _find_root_in_zip(location)
    elif location.suffixes[-1:] == ["zip"]:
        store = FsspecStore.from_url(f"zip::{location.url}", read_only=True)
    else:
        store = LocalStore(location.url, read_only=True) if location.is_local else location.url
    if _is_http(location):
        with contextlib.suppress(
            ValueError
        ):  # consolidated metadata fails to parse if any array has an unknown dtype
            return zarr.open(store, path=path, mode="r")
    return zarr.open(store, path=path, mode="r", use_consolidated=False)


def _is_http(location: Location) -> bool:
    """Return True for an HTTP URL, whose server may not support listing."""
    return location.url.startswith("http")


def _find_root_in_zip(location: Location) -> str:
    """Return the store's path within the archive: zipping a directory adds one level."""
    with zipfile.ZipFile(location.url) as archive:
        entries = [name.rpartition("/") for name in archive.namelist()]
    directories = [directory for directory, _, name in entries if name in ZARR_METADATA_NAMES]
    if not directories:
        raise PatchfoldError(f"{location} holds no Zarr store. Unpack it first.")
    return min(directories, key=len)


def get_node_location(node: zarr.Array | zarr.Group) -> Location | None:
    """Return the location of an open `node`, with its filesystem's endpoint and credentials; None if it has no URL."""
    store = node.store
    if isinstance(store, LocalStore):
        return Location.from_path(store.root) / node.path
    if not isinstance(store, FsspecStore):
        return None
    filesystem = getattr(store.fs, "sync_fs", store.fs)
    if "fo" in filesystem.storage_options or hasattr(
        filesystem, "fo"
    ):  # a path in an archive or a reference set is no URL
        return None
    sync_filesystem = type(filesystem)(
        *filesystem.storage_args, **{**filesystem.storage_options, "asynchronous": False}
    )
    return (
        Location(Location.from_path(filesystem.unstrip_protocol(store.path)).url, sync_filesystem) / node.path
    )


@allow_rectilinear_chunks
def list_zarr_arrays(node: zarr.Array | zarr.Group, location: Location | None) -> dict[str, ArrayInfo]:
    """Return the arrays under `node` by path ("" if it is an array itself), and those of its ancestor groups."""
    members = {"": node, **dict(node.members(max_depth=None) if isinstance(node, zarr.Group) else ())}
    array_infos = {}
    for path, member in members.items():
        if isinstance(member, zarr.Array):
            array_info, path_parts = describe_zarr_array(location, node, member), path.split("/")
            for depth in reversed(range(len(path_parts) if path else 0)):
                array_info = _apply_group_attrs(
                    array_info, "/".join(path_parts[depth:]), members["/".join(path_parts[:depth])]
                )
            array_infos[path] = array_info
    return _add_ancestor_arrays(array_infos, location) if location and location.is_local else array_infos


def _apply_group_attrs(array_info: ArrayInfo, path: str, group: zarr.Array | zarr.Group) -> ArrayInfo:
    """Add the attributes of `group`, and its OME metadata, to the array at `path` within it."""
    attrs = dict(group.attrs)
    return replace(
        apply_ome_metadata(array_info, path, attrs), group_attrs={**attrs, **array_info.group_attrs}
    )


def _add_ancestor_arrays(node_arrays: dict[str, ArrayInfo], location: Location) -> dict[str, ArrayInfo]:
    """Add the attributes and sibling arrays of the groups above `location`, which may hold coordinates and labels."""
    ancestor_arrays: dict[str, ArrayInfo] = {}
    for group_location in takewhile(Location.is_zarr, map(Location.from_path, location.path().parents)):
        group, prefix = open_zarr_node(group_location), location.path().relative_to(group_location.url)
        node_arrays = {
            path: _apply_group_attrs(array_info, (prefix / path).as_posix(), group)
            for path, array_info in node_arrays.items()
        }
        if isinstance(group, zarr.Group) and any(array_info.dims for array_info in node_arrays.values()):
            # For a group, add only arrays that cannot be mistaken for its data.
            arrays = [(name, array) for name, array in group.arrays() if "" in node_arrays or array.ndim < 2]
            ancestor_arrays = {
                name: describe_zarr_array(group_location, group, array) for name, array in arrays
            } | ancestor_arrays
    return ancestor_arrays | node_arrays


def describe_zarr_array(
    location: Location | None, root: zarr.Array | zarr.Group, array: zarr.Array
) -> ArrayInfo:
    """Return `array` with its metadata. It is `root`, which was opened at `location`, or a descendant."""
    path = array.path.removeprefix(root.path).strip("/")
    fingerprint = None
    if location and not _is_http(location):
        fingerprint = partial(
            (location if location.suffixes[-1:] == ["zip"] else location / path).fingerprint, path
        )
    attrs: dict[str, Any] = dict(array.attrs)
    dims = attrs.pop("_ARRAY_DIMENSIONS", None)
    if array.metadata.zarr_format == 3:
        dims = getattr(array.metadata, "dimension_names", None) or dims
    elif dims is not None and array.fill_value is not None and array.dtype.kind in "iuf":
        attrs.setdefault("_FillValue", array.fill_value.item())  # where xarray keeps it in format 2
    fill_value = attrs.get("_FillValue")
    if isinstance(fill_value, str) and fill_value.endswith("="):  # how xarray writes a float in format 3
        (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill_value))
    dim_names = tuple(dims) if dims and all(dims) else None
    # Reads of a rectilinear grid are planned for its largest chunk.
    chunks = (
        array.chunks
        if has_regular_grid(array)
        else tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)
    )
    return ArrayInfo(ZarrArray(array, str(location or "the input")), dim_names, attrs, chunks, fingerprint)
