"""A cube's CF metadata: coordinates, horizontal axes, band names and CRS."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from patchfold.errors import UsageError
from patchfold.landmark.preprocessing.input_validation import format_names
from patchfold.storage.sources.base import TEXT_DTYPE, Grid, Variable
from patchfold.storage.sources.boxes import ArrayInfo
from patchfold.storage.sources.cf_decoding import DEFAULT_FILL_KEY, VALID_RANGE_KEYS

#: The name of a grid mapping that is built from other metadata. It is rioxarray's default.
GRID_MAPPING_NAME = "spatial_ref"
#: These patterns match a dimension's name, or its coordinate's `standard_name` or `units`.
LONGITUDE_PATTERN = r"lon|long|longitude|degrees?_?e(ast)?"
_HORIZONTAL_PATTERNS = {
    "X": rf"n?x(c|dim)?|{LONGITUDE_PATTERN}|[nr]lon|grid_longitude|easting|west_east|projection_x_\w+",
    "Y": r"n?y(c|dim)?|[nr]?lat|(grid_)?latitude|northing|south_north|projection_y_\w+|degrees?_?n(orth)?",
}
#: Dimension names that denote (y, x) only if both are present.
_IMAGE_DIM_PAIRS = (
    *(("row", "col"), ("row", "column"), ("line", "sample"), ("height", "width")),
    *(("j", "i"), ("nj", "ni")),
)
#: CF's spelling of PROJ's unit names.
_CF_UNITS = {"metre": "m", "degree": "degrees"}
_BAND_DIM_PATTERN = r"c|(band|channel|wavelength|variable|feature)s?"
#: Attributes in which GDAL's Zarr driver and GeoZarr give the CRS, and the affine transform.
_CRS_KEYS = ("_CRS", "proj:wkt2", "proj:projjson", "proj:code", "proj:epsg")
_TRANSFORM_KEYS = ("spatial:transform", "proj:transform")
_REGISTRATION_KEY = "spatial:registration"
GEOREFERENCE_KEYS = (*_CRS_KEYS, *_TRANSFORM_KEYS, _REGISTRATION_KEY)


def get_referenced_names(array_info: ArrayInfo) -> list[str]:
    """Return the names of the arrays that `array_info` declares as its coordinates, bounds or grid mapping."""
    keys = ("coordinates", "bounds", "grid_mapping")
    return " ".join(str(array_info.attrs.get(key, "")) for key in keys).replace(":", " ").split()


def find_coordinates(cube: ArrayInfo, path: str, arrays: Mapping[str, ArrayInfo]) -> dict[str, ArrayInfo]:
    """Return the coordinates and grid mapping of `cube`, the array at `path`, from any group of `arrays` (CF 2.7)."""
    coordinates, dims = {}, cube.dims or get_default_dims(len(cube.array.shape) - 1)
    for name in (*dims, *get_referenced_names(cube)):
        if array_info := _resolve_reference(name, path, arrays):
            # Masking would turn ids into floats, and a coordinate has no missing values.
            attrs = {
                key: array_info.attrs[key]
                for key in array_info.attrs
                if key not in (DEFAULT_FILL_KEY, *VALID_RANGE_KEYS)
            }
            coordinates[posixpath.basename(name)] = _decode_char_array(
                replace(array_info, attrs=attrs), posixpath.basename(name)
            )
    return {**cube.coordinates, **coordinates}


def _resolve_reference(name: str, path: str, arrays: Mapping[str, ArrayInfo]) -> ArrayInfo | None:
    """Look up `name` in the group of `path`, then in its ancestors, then anywhere if the name is unique."""
    path_parts = path.split("/")
    for depth in reversed(range(len(path_parts))):
        key = posixpath.normpath(posixpath.join("/", *path_parts[:depth], name)).lstrip("/")
        if key in arrays:
            return arrays[key]
    matching_paths = [key for key in arrays if posixpath.basename(key) == posixpath.basename(name)]
    return arrays[matching_paths[0]] if len(matching_paths) == 1 else None


def _decode_char_array(array_info: ArrayInfo, name: str) -> ArrayInfo:
    """Convert a (n, strlen) character array to n strings (CF 2.2). Return any other array unchanged."""
    if array_info.array.dtype != "S1" or len(array_info.array.shape) != 2:
        return array_info
    strings = [
        b"".join(characters).decode(errors="replace").strip()
        for characters in array_info.read_values().tolist()
    ]
    return ArrayInfo(np.array(strings, TEXT_DTYPE), (array_info.dims or (name,))[:1], array_info.attrs)


def _infer_axis_letter(name: str, attrs: Mapping[str, Any]) -> str | None:
    """Return a coordinate's declared `axis`, else "X" or "Y" if its name or attributes are horizontal, else None."""
    identifiers = [str(identifier) for identifier in (attrs.get("standard_name"), attrs.get("units"), name)]
    matches = (
        axis
        for identifier in identifiers
        for axis, pattern in _HORIZONTAL_PATTERNS.items()
        if re.fullmatch(pattern, identifier, re.I)
    )
    return str(attrs.get("axis", "")).upper() or next(matches, None)


def find_horizontal_dims(
    dims: Sequence[str], coordinates: Mapping[str, ArrayInfo | Variable]
) -> dict[str, str]:
    """Map each horizontal dimension among `dims` to "X" or "Y"."""
    dims_by_singular_name = {dim.lower().removesuffix("s"): dim for dim in dims}
    pairs = [pair for pair in _IMAGE_DIM_PAIRS if set(pair) <= set(dims_by_singular_name)]
    axes = {
        dims_by_singular_name[name]: axis for pair in pairs for name, axis in zip(pair, "YX", strict=True)
    }
    for dim in dims:
        axes[dim] = _infer_axis_letter(dim, coordinates[dim].attrs if dim in coordinates else {}) or axes.get(
            dim, ""
        )
    return {dim: axis for dim, axis in axes.items() if axis in _HORIZONTAL_PATTERNS}


def resolve_feature_axis(
    cube: ArrayInfo, coordinates: Mapping[str, ArrayInfo], feature_dim: str | int | None, name: str
) -> int:
    """Return the axis of `feature_dim`. The default is the last axis or, if that is horizontal, the best other one."""
    dims, shape, ndim = cube.dims, cube.array.shape, len(cube.array.shape)
    if feature_dim is not None:
        if dims and feature_dim in dims:
            return dims.index(str(feature_dim))
        if str(feature_dim).removeprefix("-").isdecimal() and -ndim <= int(feature_dim) < ndim:
            return int(feature_dim) % ndim
        choices = f"{format_names(dims)}, or a number" if dims else "a number"
        raise UsageError(
            f"No dimension {feature_dim!r} in {name}. Set `feature_dim` to {choices} from 0 to {ndim - 1}."
        )
    if not dims or ndim < 3:
        return ndim - 1
    horizontal = find_horizontal_dims(dims, coordinates)
    # In a swath or a curvilinear grid, the horizontal dimensions are those of the latitude and longitude arrays.
    horizontal_coordinates = [
        array_info
        for key, array_info in coordinates.items()
        if _infer_axis_letter(key, array_info.attrs) in _HORIZONTAL_PATTERNS
    ]
    swath_dims = {dim for array_info in horizontal_coordinates for dim in array_info.dims or ()}
    if dims[-1] not in {*horizontal, *swath_dims}:
        return ndim - 1

    def rank_axis(axis: int) -> tuple[int, ...]:
        dim = dims[axis]
        is_band_dim = bool(re.fullmatch(_BAND_DIM_PATTERN, dim, re.I)) or (
            dim in coordinates and coordinates[dim].attrs.get("type") == "channel"
        )
        return dim not in horizontal, dim not in swath_dims, shape[axis] > 1, is_band_dim, axis

    return max(range(ndim), key=rank_axis)


def read_band_names(
    cube: ArrayInfo, axis: int, coordinates: Mapping[str, ArrayInfo]
) -> tuple[str, ...] | None:
    """Return the unique strings of a text coordinate along `axis`, or None. Dates or wavelengths may vary by file."""
    dim, size = cube.dims[axis] if cube.dims else None, cube.array.shape[axis]
    for key, array_info in coordinates.items():
        if (array_info.dims or (key,)) == (dim,) and array_info.array.dtype.kind in "OSUT":
            names = tuple(
                name.decode() if isinstance(name, bytes) else str(name) for name in array_info.read_values()
            )
            if len(set(names)) == len(names) == size:
                return names
    return None


def get_default_dims(ndim: int) -> tuple[str, ...]:
    """Return default names for `ndim` non-feature dimensions."""
    return ("y", "x") if ndim == 2 else tuple(f"dim_{index}" for index in range(ndim))


def build_grid(cube: ArrayInfo, axis: int, coordinates: Mapping[str, ArrayInfo]) -> Grid:
    """Return the grid of `cube` without its feature `axis`, with its coordinates and grid mapping."""
    shape = cube.array.shape[:axis] + cube.array.shape[axis + 1 :]
    dims = cube.dims[:axis] + cube.dims[axis + 1 :] if cube.dims else get_default_dims(len(shape))
    sizes = dict(zip(dims, shape, strict=True))
    variables = {}
    for key, array_info in coordinates.items():
        coordinate_dims = array_info.dims or ((key,) if array_info.array.shape else ())
        if tuple(sizes.get(dim) for dim in coordinate_dims) == array_info.array.shape:
            attrs = {
                name: value for name, value in array_info.attrs.items() if name not in ("bounds", "_CRS")
            }
            variables[key] = Variable(coordinate_dims, array_info.read_values(), attrs)
    mapping_name = posixpath.basename(
        str(cube.attrs.get("grid_mapping", GRID_MAPPING_NAME)).partition(":")[0]
    )
    if mapping_name in variables:
        return Grid(dims, shape, variables, mapping_name)
    if mapping := _build_grid_mapping({**cube.group_attrs, **cube.attrs}):
        return Grid(
            dims,
            shape,
            {**variables, GRID_MAPPING_NAME: Variable((), np.array(0), mapping)},
            GRID_MAPPING_NAME,
        )
    return Grid(dims, shape, variables)


def _build_grid_mapping(attrs: Mapping[str, Any]) -> dict[str, str]:
    """Convert Zarr's georeferencing conventions in `attrs` to grid mapping attributes that GDAL and rioxarray read."""
    crs = next((attrs[key] for key in _CRS_KEYS if attrs.get(key)), None)
    if isinstance(crs, Mapping):
        crs = crs.get("wkt") or crs.get("url") or json.dumps(crs.get("projjson", crs))
    mapping = {}
    if crs:
        crs_text = f"EPSG:{crs}" if isinstance(crs, int) else str(crs)
        mapping["crs_wkt" if re.match(r"\w+\[", crs_text) else "spatial_ref"] = crs_text
    if transforms := [attrs[key] for key in _TRANSFORM_KEYS if np.size(attrs.get(key, ())) >= 6]:
        affine = np.array(tuple(transforms[0])[:6], float).reshape(2, 3)
        if attrs.get(_REGISTRATION_KEY) == "node":  # indices map to pixel centers, and GDAL's to corners
            affine[:, 2] = affine @ [-0.5, -0.5, 1]
        mapping["GeoTransform"] = format_geotransform(affine.ravel())
    return mapping


def format_geotransform(affine: Any) -> str:
    """Format the transform (column, row) → (a·column + b·row + c, d·column + e·row + f) as GDAL's GeoTransform."""
    a, b, c, d, e, f = map(float, tuple(affine)[:6])
    return " ".join(map(repr, (c, a, b, f, d, e)))


def build_xy_attrs(crs: Any, unit: str | None) -> tuple[dict[str, str], dict[str, str]]:
    """Return the CF attributes by which GDAL recognizes x and y. `crs` is rasterio's or pyproj's, or None."""
    names = "projection_x_coordinate", "projection_y_coordinate"
    units = (unit and _CF_UNITS.get(unit, unit),) * 2
    if crs and crs.is_geographic and "DERIVINGCONVERSION" in crs.to_wkt():  # a rotated pole
        names = "grid_longitude", "grid_latitude"
    elif crs and crs.is_geographic:
        names = "longitude", "latitude"
        units = ("degrees_east", "degrees_north") if str(unit).lower() == "degree" else units
    x_attrs, y_attrs = (
        {"axis": axis, "standard_name": name, **({"units": axis_unit} if axis_unit else {})}
        for axis, name, axis_unit in zip("XY", names, units, strict=True)
    )
    return x_attrs, y_attrs
