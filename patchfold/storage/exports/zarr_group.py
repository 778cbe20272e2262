"""Export to a Zarr group, version 2 or 3, in a directory or a zip file."""

import json
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from patchfold.errors import PatchfoldError, UsageError
from patchfold.storage.exports.incremental import ExportDelta, ExportState
from patchfold.storage.exports.selection import Selection
from patchfold.storage.exports.store_copy import iter_model_files, iter_store_files
from patchfold.storage.exports.zarr_files import (
    FileEntry,
    create_array,
    encode_tiles,
    iter_file_entries,
    write_directory,
)
from patchfold.storage.fs.backend import ROOT_KEY
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.staging import output_exists
from patchfold.storage.store.acquisition import count_appended_rows
from patchfold.storage.store.store import StoreGroup

#: The attribute, or zip file comment, that identifies an export, which a later export may replace.
EXPORT_MARKER = "patchfold_export"
_STATE_ATTRIBUTE = "patchfold_export_state"


@dataclass(frozen=True)
class ZarrOptions:
    """The layout of a Zarr export. `chunks` and `shards` cover the leading dimensions; the others are not split."""

    zarr_format: int = 3
    chunks: Sequence[int] | None = None
    shards: Sequence[int] | None = None
    with_model: bool = False

    def __post_init__(self) -> None:
        if self.zarr_format not in (2, 3):
            raise UsageError(f"`zarr_format` must be 2 or 3, not {self.zarr_format!r}.")
        if self.shards and self.zarr_format == 2:
            raise UsageError("Zarr format 2 has no shards. Omit `shards`, or pass `zarr_format=3`.")

    def resolve_chunks_and_shards(
        self, store: StoreGroup, shape: tuple[int, ...]
    ) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        """Return the chunk shape, and the shard shape or None, for an array of `shape`."""
        if max(len(self.chunks or ()), len(self.shards or ())) > len(store.dims) + 1:
            raise UsageError(f"Give at most one size for each of {', '.join(store.dims)} and component.")

        def pad_to_ndim(sizes: Sequence[int]) -> tuple[int, ...]:
            return (*sizes, *shape[len(sizes) :])[: len(shape)]

        shape = tuple(max(size, 1) for size in shape)  # an empty export has chunks too
        default_chunks = tuple(map(min, pad_to_ndim(store.arrays["status"].chunk_shape), shape, strict=True))
        chunks = pad_to_ndim(self.chunks) if self.chunks else default_chunks
        if not self.shards:
            return chunks, None
        padded_shape = [
            -(-size // chunk_size) * chunk_size for size, chunk_size in zip(shape, chunks, strict=True)
        ]
        shards = (*self.shards, *padded_shape[len(self.shards) :])[: len(shape)]
        if not self.chunks:
            chunks = tuple(map(_find_smallest_divisor, shards, default_chunks, strict=True))
        if any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
            raise UsageError(f"`shards` {shards} must be a multiple of `chunks` {chunks} in every dimension.")
        return chunks, shards


def _find_smallest_divisor(number: int, minimum: int) -> int:
    """Return the smallest divisor of `number` that is at least `minimum`, or `number` if there is none."""
    return next(
        number // quotient for quotient in range(max(number // minimum, 1), 0, -1) if number % quotient == 0
    )


def write_zarr_group(selection: Selection, path: Path, options: ZarrOptions, delta: ExportDelta) -> None:
    """Write the metadata of `selection`, and the chunks that `delta` finds outdated, to the directory `path`."""
    write_directory(path, _iter_export_files(selection, options, delta))


def write_zarr_zip(selection: Selection, path: Path, options: ZarrOptions, delta: ExportDelta) -> None:
    """Write `selection` as a zipped Zarr group. Members are not deflated, since chunks are already compressed."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = EXPORT_MARKER.encode()
        for key, content in _iter_export_files(selection, options, delta):
            archive.writestr(key, content)


def read_export_state(target: Location) -> ExportState | None:
    """Return the state of the Zarr export at `target`, or None if it has none or was modified as a store."""
    attributes = read_root_attributes(target)
    return None if attributes.get("revision") else ExportState.from_json(attributes.get(_STATE_ATTRIBUTE))


def _iter_export_files(selection: Selection, options: ZarrOptions, delta: ExportDelta) -> Iterator[FileEntry]:
    """Yield the files of a copy of the store if all of it is selected with default options, else of a plain group."""
    attributes = {_STATE_ATTRIBUTE: asdict(delta.state)}
    if selection.is_full_store and options == ZarrOptions(with_model=options.with_model):
        yield from iter_store_files(selection, delta, attributes)
    else:
        yield from _iter_group_files(selection, options, delta, attributes)
    new_versions = [
        version for version in delta.state.model_versions if version not in delta.retained_model_versions
    ]
    yield from iter_model_files(selection.store, new_versions)


def _iter_group_files(
    selection: Selection, options: ZarrOptions, delta: ExportDelta, attributes: Mapping[str, Any]
) -> Iterator[FileEntry]:
    import zarr

    store, files = selection.store, dict[str, Any]()
    zarr_format: Any = options.zarr_format
    root = zarr.create_group(
        files, zarr_format=zarr_format, attributes={EXPORT_MARKER: selection.get_provenance(), **attributes}
    )
    for version in delta.state.model_versions:
        root.create_group(f"models/{version}")
    for name, variable in selection.grid.variables.items():
        array_arguments = variable.values.dtype, list(variable.dims), variable.attrs
        create_array(files, name, zarr_format, *array_arguments, shape=variable.values.shape)[...] = (
            variable.values
        )
    # A table's row and batch numbers may be selected. A cube's dimensions are already coordinates, or need none.
    names = [
        name
        for name in selection.names
        if name in store.columns or (name not in store.arrays and len(store.dims) == 1)
    ]
    arrays = {name: _create_column_array(selection, files, name, options) for name in names}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")  # not yet in the version 3 specification
        zarr.consolidate_metadata(files, zarr_format=zarr_format)
    for name, array in arrays.items():
        yield from encode_tiles(selection, name, array, partial(delta.is_outdated, name))
    yield from sorted(iter_file_entries(files))


def check_group_replaceable(target: Location) -> None:
    """Raise unless `target` is absent, or is an earlier export to which no rows were appended."""
    store = StoreGroup.from_root_document(target, target.read(ROOT_KEY))
    if store is not None:
        if store.attrs.command != "export" or count_appended_rows(store):
            raise PatchfoldError(
                f"{target} is a store with rows of its own, so it is left alone. Choose another output."
            )
    elif EXPORT_MARKER not in read_root_attributes(target) and output_exists(target):
        raise _create_not_an_export_error(target)


def check_zip_replaceable(target: Location) -> None:
    """Raise unless `target` is absent or is an earlier zipped export."""
    if output_exists(target):
        with target.translate_errors("read", Exception), target.open() as file:
            file.seek(max(file.seek(0, 2) - len(EXPORT_MARKER), 0))
            if file.read() != EXPORT_MARKER.encode():
                raise _create_not_an_export_error(target)


def _create_not_an_export_error(target: Location) -> PatchfoldError:
    return PatchfoldError(
        f"{target} exists and is not a patchfold export, so it is left alone. Choose another output."
    )


def read_root_attributes(location: Location) -> Mapping[str, Any]:
    """Return the attributes of the Zarr node at `location`, in either format, or {} if there is no such node."""
    try:
        if (content := location.read(ROOT_KEY)) is not None:
            return dict(json.loads(content)["attributes"])
        return dict(json.loads(location.read(".zattrs") or b"{}"))
    except json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError:
        return {}


def _create_column_array(selection: Selection, files: dict[str, Any], name: str, options: ZarrOptions) -> Any:
    store, empty_column = selection.store, selection.read_empty(name)
    node = store.nodes.get(name, {"dimension_names": list(store.dims), "attributes": {}})
    shape = (*selection.shape, *empty_column.shape[1:])
    chunks, shards = options.resolve_chunks_and_shards(store, shape)
    array_arguments = empty_column.dtype, node["dimension_names"], node["attributes"]
    return create_array(
        files, name, options.zarr_format, *array_arguments, shape=shape, chunks=chunks, shards=shards
    )
