"""Dispatch from an input to its format's reader. Readers are imported lazily."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from patchfold.errors import PatchfoldError, UsageError
from patchfold.landmark.preprocessing.input_validation import format_names, to_numeric_array
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.arrays.array_selection import open_arrays, open_label_array
from patchfold.storage.sources.arrays.array_source import MemorySource
from patchfold.storage.sources.arrays.lazy_arrays import describe_lazy_array, list_xarray_arrays
from patchfold.storage.sources.arrays.npy import describe_npy_array, list_npz_arrays
from patchfold.storage.sources.attached_columns import SourceWithColumns, check_labels
from patchfold.storage.sources.base import ReadOptions, Source, TableInput
from patchfold.storage.sources.boxes import ArrayInfo, Sliceable
from patchfold.storage.sources.detection import detect_format
from patchfold.storage.sources.single_cell import is_anndata_group

TABLE_FORMATS = ("text", "jsonl", "parquet", "arrow")
_RASTER_FORMATS = ("geotiff", "envi", "jpeg2000", "vrt")


@contextlib.contextmanager
def _open_root(location: Location, file_format: str) -> Iterator[Any]:
    """Yield the root node of an HDF5 file or a Zarr store."""
    if file_format == "zarr":
        from patchfold.storage.sources.arrays.zarr_arrays import open_zarr_node

        yield open_zarr_node(location)
    else:
        from patchfold.storage.sources.arrays.hdf5 import open_hdf5

        with open_hdf5(location) as root:
            yield root


def _list_node_fields(node: Any, location: Location | None) -> dict[str, ArrayInfo]:
    if _get_library_name(node) == "zarr":
        from patchfold.storage.sources.arrays.zarr_arrays import list_zarr_arrays

        return list_zarr_arrays(node, location)
    from patchfold.storage.sources.arrays.hdf5 import list_hdf5_arrays

    return list_hdf5_arrays(location, node)


def _make_field_reader(root: Any, location: Location | None) -> Callable[[Any], ArrayInfo]:
    """Return a function that converts an array under `root` to its field."""
    if _get_library_name(root) == "zarr":
        from patchfold.storage.sources.arrays.zarr_arrays import describe_zarr_array

        return partial(describe_zarr_array, location, root)
    from patchfold.storage.sources.arrays.hdf5 import describe_hdf5_array

    return partial(describe_hdf5_array, location)


def _get_node_location(node: Any) -> Location | None:
    """Return the location of a Zarr `node`, or None for an HDF5 node, which is read through the caller's handle."""
    if _get_library_name(node) == "h5py":
        return None
    from patchfold.storage.sources.arrays.zarr_arrays import get_node_location

    return get_node_location(node)


def _list_file_fields(location: Location, file_format: str, var: str | None = None) -> dict[str, ArrayInfo]:
    if file_format == "npy":
        return {"": describe_npy_array(location)}
    if file_format == "npz":
        return list_npz_arrays(location)
    if file_format == "netcdf3":
        from patchfold.storage.sources.arrays.netcdf3 import list_netcdf3_arrays

        return list_netcdf3_arrays(location)
    if file_format in _RASTER_FORMATS:
        from patchfold.storage.sources.arrays.rasters import list_raster_arrays

        return list_raster_arrays(location, file_format, var)
    with _open_root(location, file_format) as root:
        return _list_node_fields(root, location)


def _get_library_name(data: object) -> str:
    return type(data).__module__.partition(".")[0]


def read_labels(location: Location) -> Sliceable:
    """Return the only array in the file at `location`, ignoring coordinates and scalars."""
    with translate_read_errors(str(location)):
        fields = _list_file_fields(location, detect_format(location))
    arrays = {name: entry for name, entry in fields.items() if entry.dims != (name,) and entry.array.shape}
    arrays = {name: entry for name, entry in arrays.items() if not name or entry.is_primary} or arrays
    if len(arrays) != 1:
        raise PatchfoldError(
            f"Expected one array of labels in {location}, but found {format_names(arrays)}. Save one alone."
        )
    with translate_read_errors(str(location)):
        return open_label_array(*arrays.values())


@dataclass
class InputOpener:
    """Opener of one run's inputs. A table is returned unopened, since its column roles depend on the other tables."""

    options: ReadOptions
    #: The name of a column or variable that may hold the labels.
    label: str | None = None
    #: The options that apply to at least one opened input.
    used_options: set[str] = field(default_factory=set)

    def open(self, data: Any) -> Source | TableInput:
        """Return the source for `data`, a Location or an in-memory object, or a TableInput if it is a table."""
        if isinstance(data, Source):
            self.used_options.update(vars(self.options))
            return data
        if isinstance(data, Location):
            with translate_read_errors(str(data), "Check that it is complete, not truncated, and readable."):
                return self._open_file(data)
        library = _get_library_name(data)
        if library in ("zarr", "h5py"):
            return self._open_tree(data, _get_node_location(data))
        if library == "xarray":
            return self._open_fields(list_xarray_arrays(data), None)
        if hasattr(data, "obs_names"):
            from patchfold.storage.sources.single_cell.anndata_source import open_anndata

            self.used_options.update(("layer", "keep"))
            return open_anndata(data, self.options, self.label)
        if hasattr(data, "tocsr"):
            from patchfold.storage.sources.single_cell.sparse import open_sparse

            return open_sparse(data)
        if hasattr(data, "columns"):
            return self._open_table(TableInput(data, "frame"))
        if hasattr(data, "compute"):
            return self._open_fields({"": describe_lazy_array(data)}, None)
        is_variable = library == "netCDF4" and hasattr(data, "shape")  # which is masked only when sliced
        rows = to_numeric_array(data[...] if is_variable else data)
        if rows.ndim == 2 and self.options.feature_dim is None:
            return MemorySource(rows)
        return self._open_fields({"": ArrayInfo(rows)}, None)

    def _open_table(self, table: TableInput) -> Source | TableInput:
        """Return `table` unopened, unless its rows are the features."""
        feature_dim = self.options.feature_dim
        self.used_options.add("feature_dim")
        if feature_dim in (None, 1, -1):
            return table
        if feature_dim not in (0, -2):
            raise UsageError(
                f"`feature_dim` of a table must be 0 (a feature in each row) or 1, not {feature_dim!r}."
            )
        from patchfold.storage.sources.tables.transposed import TransposedTable

        self.used_options.add("keep")
        return TransposedTable(table, self.options)

    def _open_file(self, location: Location) -> Source | TableInput:
        file_format = detect_format(location)
        if file_format in TABLE_FORMATS:
            return self._open_table(TableInput(location, cast(Any, file_format)))
        if file_format in ("zarr", "hdf5"):
            with _open_root(location, file_format) as root:
                return self._open_tree(root, location)
        if file_format == "mtx":
            from patchfold.storage.sources.single_cell.cellranger import open_cellranger_directory

            self.used_options.add("layer")
            return open_cellranger_directory(location, self.options.layer)
        fields = _list_file_fields(location, file_format, self.options.var)
        if file_format in _RASTER_FORMATS:
            self.used_options.add("var")
            if fields[""].array.shape[0] == 1 and self.options.feature_dim is None:
                raise PatchfoldError(
                    f"A pixel needs several features, and {location} gives one band. If each band has a file, "
                    "join them first: rio stack B1.tif B2.tif B3.tif scene.tif"
                )
        if file_format == "npz" and {"format", "shape", "data"} <= set(fields):
            from patchfold.storage.sources.single_cell.sparse import open_sparse_npz

            return open_sparse_npz(fields, str(location))
        return self._open_fields(fields, location)

    def _open_tree(self, root: Any, location: Location | None) -> Source:
        location_name = str(location) if location else None
        if hasattr(root, "keys") and self.options.var is None:
            if is_anndata_group(root):
                from patchfold.storage.sources.single_cell.anndata_source import open_anndata_group

                self.used_options.update(("layer", "keep"))
                return open_anndata_group(
                    root, _make_field_reader(root, location), location_name, self.options, self.label
                )
            if _get_library_name(root) == "h5py" and (
                groups := [key for key in root if f"{key}/barcodes" in root]
            ):
                from patchfold.storage.sources.single_cell.cellranger import open_cellranger_h5

                self.used_options.add("layer")
                return open_cellranger_h5(
                    root, groups, _make_field_reader(root, location), location_name, self.options.layer
                )
        return self._open_fields(_list_node_fields(root, location), location)

    def _open_fields(self, fields: Mapping[str, ArrayInfo], location: Location | None) -> Source:
        self.used_options.update(["feature_dim"] if "" in fields else ["feature_dim", "var"])
        options, label = self.options, self.label if self.label in fields else None
        feature_fields = {name: entry for name, entry in fields.items() if name != label}
        source = open_arrays(
            feature_fields, options, str(location) if location else None, "" if "" in fields else None
        )
        if label is None:
            return source
        labels = fields[label]
        if labels.dims and source.grid:
            dims = [dim for dim, size in zip(labels.dims, labels.array.shape, strict=True) if size > 1]
            if dims != [
                dim for dim, size in zip(source.grid.dims, source.grid.shape, strict=True) if size > 1
            ]:
                raise PatchfoldError(
                    f"The labels {label!r} must have the dimensions {source.grid.dims}, in that order."
                )
        check_labels(source, labels.array, repr(label))
        return SourceWithColumns(source, {label: open_label_array(labels)}, label)

    def check_options_used(self) -> None:
        """Raise UsageError if an option is set that applies to none of the opened inputs."""
        if self.options.series in (self.options.keep or ()) and "keep" not in self.used_options:
            raise UsageError(
                f"`series` names the column {self.options.series!r}, but this input has no named columns. "
                "Pass a table with that column as `metadata`."
            )
        applicable_inputs = {
            "var": "a group of arrays or a scene",
            "feature_dim": "an array or a table",
            "layer": "AnnData or Cell Ranger's matrices",
            "keep": "a table or AnnData",
        }
        for option, description in applicable_inputs.items():
            if getattr(self.options, option) not in (None, ()) and option not in self.used_options:
                raise UsageError(f"`{option}` is for {description}, which this input is not. Leave it out.")
