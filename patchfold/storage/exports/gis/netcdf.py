"""Export to CF NetCDF 4. GDAL interprets a variable's last two dimensions as y and x, so they are moved last."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError, require
from patchfold.storage.exports.gis.georeference import Georeference, flip_rows
from patchfold.storage.exports.selection import Selection
from patchfold.storage.sources.arrays.cf_metadata import (
    GRID_MAPPING_NAME,
    build_xy_attrs,
    format_geotransform,
)
from patchfold.storage.sources.base import Grid, Variable
from patchfold.storage.sources.boxes import get_full_box
from patchfold.storage.sources.cf_decoding import ENCODING_KEYS

netcdf4 = require("netCDF4", "cubes")

_TIME_UNITS = {"D": "days", "h": "hours", "m": "minutes", "s": "seconds"}
_TIME_UNITS |= {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
#: CF gives these attributes the type of their variable.
_TYPED_ATTRS = ("missing_value", "flag_values")


def write_netcdf(selection: Selection, path: Path) -> None:
    """Write the columns and coordinates of `selection` to `path`."""
    grid, image_dims = selection.grid, list[str]()
    if len(grid.dims) > 1:
        georeference = Georeference.from_selection(selection)
        grid, image_dims = (
            _add_georeference(grid, georeference),
            [grid.dims[georeference.y_axis], grid.dims[georeference.x_axis]],
        )
    shared_attrs = {
        "coordinates": " ".join(_sanitize_name(name) for name in grid.variables if name not in grid.dims)
    }
    shared_attrs["grid_mapping"] = _sanitize_name(grid.grid_mapping or "")
    try:
        with netcdf4.Dataset(path, "w") as file:
            file.set_fill_off()
            file.setncatts({"Conventions": "CF-1.8", "patchfold": json.dumps(selection.get_provenance())})
            for dim, size in zip(grid.dims, grid.shape, strict=True):
                file.createDimension(_sanitize_name(dim), size)
            for name, coordinate in grid.variables.items():
                axis_order = _get_axis_order(coordinate.dims, image_dims)
                variable = _create_variable(
                    file,
                    name,
                    [coordinate.dims[axis] for axis in axis_order],
                    coordinate.values.dtype,
                    coordinate.attrs,
                )
                variable[...] = _to_netcdf_dtype(coordinate.values).transpose(axis_order)
            for name in (name for name in selection.names if name not in grid.variables):
                _write_column(file, selection, name, image_dims, shared_attrs)
    except RuntimeError as error:  # how netCDF4 reports a failed write
        raise OSError(str(error)) from error


def _add_georeference(grid: Grid, georeference: Georeference) -> Grid:
    """Return `grid` with what GDAL needs: x and y in CRS units with CF attributes, and a grid mapping with WKT."""
    affine, crs, variables = georeference.affine, georeference.crs, dict(grid.variables)
    if affine is not None and (affine[0, 1] or affine[1, 0]):
        raise PatchfoldError(
            "The scene's grid is rotated, which NetCDF's coordinates cannot represent. Export to .tif."
        )
    xy_attrs = build_xy_attrs(crs, crs and crs.axis_info[0].unit_name)
    for affine_row, (axis, attrs) in enumerate(
        zip((georeference.x_axis, georeference.y_axis), xy_attrs, strict=True)
    ):
        dim = grid.dims[axis]
        if dim in variables:
            # GDAL prefers `actual_range` to the values, and a row range or a unit conversion makes it stale.
            is_converted = dim in georeference.converted_coordinates
            stale_keys = ("actual_range", *(ENCODING_KEYS if is_converted else ()))
            input_attrs = {key: value for key, value in variables[dim].attrs.items() if key not in stale_keys}
            values = georeference.converted_coordinates.get(dim, variables[dim].values)
            variables[dim] = Variable((dim,), values, input_attrs | attrs if crs else attrs | input_attrs)
        elif affine is not None and not any(
            len(variable.dims) > 1 for variable in variables.values()
        ):  # a swath has 2-D coordinates instead
            centers = affine[affine_row, 2] + affine[affine_row, affine_row] * (
                np.arange(grid.shape[axis]) + 0.5
            )
            variables[dim] = Variable((dim,), centers, attrs)
    if not (crs or grid.grid_mapping):
        return replace(grid, variables=variables)
    name = grid.grid_mapping or GRID_MAPPING_NAME
    mapping_attrs = variables[name].attrs if name in variables else {}
    attrs = {key: value for key, value in mapping_attrs.items() if key not in ("GeoTransform", "spatial_ref")}
    attrs |= crs.to_cf() if crs else {}
    if crs and affine is not None:
        attrs |= _build_geotransform_attrs(
            affine, grid.shape[georeference.y_axis], grid.shape[georeference.x_axis], crs.is_geographic
        )
    return replace(
        grid, variables={**variables, name: Variable((), np.array(0, np.int32), attrs)}, grid_mapping=name
    )


def _build_geotransform_attrs(
    affine: np.ndarray, height: int, width: int, is_geographic: bool
) -> dict[str, str]:
    """Return the GeoTransform attribute, or nothing if readers would disagree on it and none needs it.

    Where y ascends, GDAL flips the rows before it applies the attribute, and readers built on xarray do not.
    """
    if affine[1, 1] > 0 and min(height, width) > 1:  # GDAL ignores the coordinates of a single row or column
        # Without the attribute, GDAL subtracts 360 from any x in (180, 540], even from a projected one.
        x_min, x_max = sorted(affine[0, 2] + affine[0, 0] * np.array([0.5, width - 0.5]))
        if is_geographic or x_min <= 180 or x_max > 540:
            return {}
        affine = flip_rows(affine, height)
    return {"GeoTransform": format_geotransform(affine.ravel())}


def _get_axis_order(dims: tuple[str, ...], trailing_dims: list[str]) -> list[int]:
    """Return the permutation of `dims` that moves `trailing_dims` to the end."""
    return sorted(
        range(len(dims)),
        key=lambda axis: trailing_dims.index(dims[axis]) if dims[axis] in trailing_dims else -1,
    )


def _write_column(
    file: Any, selection: Selection, name: str, image_dims: list[str], shared_attrs: dict[str, str]
) -> None:
    store, empty_column = selection.store, selection.read_empty(name)
    dims = (*store.dims, *["component"] * (empty_column.ndim > 1))
    if empty_column.ndim > 1:
        file.createDimension("component", empty_column.shape[1])
    axis_order = _get_axis_order(dims, image_dims)
    attrs = {**store.nodes.get(name, {}).get("attributes", {}), **shared_attrs}
    variable = _create_variable(
        file, name, [dims[axis] for axis in axis_order], empty_column.dtype, attrs, is_column=True
    )
    tile_shape = (1,) * len(store.dims)
    for box, values in selection.map_boxes(name, tile_shape):
        full_box = (*box, *get_full_box(empty_column.shape[1:]))
        variable[tuple(full_box[axis] for axis in axis_order)] = _to_netcdf_dtype(values).transpose(
            axis_order
        )


def _create_variable(
    file: Any, name: str, dims: list[str], dtype: np.dtype, attrs: Mapping[str, Any], is_column: bool = False
) -> Any:
    stored_dtype = _to_netcdf_dtype(np.empty(0, dtype)).dtype
    fill_value: Any = np.nan if is_column and dtype.kind == "f" else None
    if dtype.kind in "Mm":
        unit = _TIME_UNITS[np.datetime_data(dtype)[0]]
        attrs = {**attrs, "units": f"{unit} since 1970-01-01" if dtype.kind == "M" else unit}
        fill_value = np.iinfo(np.int64).min  # NaT
    variable = file.createVariable(
        _sanitize_name(name),
        str if stored_dtype.hasobject else stored_dtype,
        list(map(_sanitize_name, dims)),
        fill_value=fill_value,
    )
    variable.set_auto_maskandscale(False)
    for key, value in attrs.items():
        if key in _TYPED_ATTRS and not stored_dtype.hasobject:
            variable.setncattr(key, np.array(value).astype(stored_dtype))
        elif value != "":
            items = value if isinstance(value, list | tuple) else [value]
            is_native_type = isinstance(value, str) or all(type(item) in (int, float) for item in items)
            variable.setncattr(_sanitize_name(key), value if is_native_type else json.dumps(value))
    return variable


def _to_netcdf_dtype(values: np.ndarray) -> np.ndarray:
    """Cast booleans, times, float16 and text to dtypes that NetCDF supports."""
    dtypes_by_kind = {"b": np.int8, "M": np.int64, "m": np.int64, "T": object, "U": object}
    return values.astype(
        np.float32 if values.dtype == np.float16 else dtypes_by_kind.get(values.dtype.kind, values.dtype),
        copy=False,
    )


def _sanitize_name(name: str) -> str:
    """Return a valid NetCDF name: it starts with a letter, a digit or an underscore, and has no slash."""
    return re.sub(r"^(?=\W)|/", "_", name)
