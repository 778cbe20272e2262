"""A cube's georeference: its image axes, CRS and affine transform."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from patchfold.errors import require, warn
from patchfold.storage.exports.gis.coordinate_units import compute_unit_factor
from patchfold.storage.exports.selection import Selection
from patchfold.storage.sources.arrays.cf_metadata import LONGITUDE_PATTERN, find_horizontal_dims
from patchfold.storage.sources.base import Grid, Variable
from patchfold.storage.sources.cf_decoding import decode_coordinate

#: The maximum deviation of a coordinate from a regular grid, in pixels. float32 coordinates need this much.
_MAX_SPACING_ERROR = 0.25
#: The transform of an image without a georeference: the first row is on top.
_DEFAULT_AFFINE = np.array([[1.0, 0, 0], [0, -1, 0]])


@dataclass(frozen=True)
class Georeference:
    #: The indices of the image's dimensions among the cube's.
    y_axis: int
    x_axis: int
    #: A pyproj CRS, if one is known.
    crs: Any
    #: Shape (2, 3). Maps (column, row, 1) to a pixel's corner (x, y) in CRS units. None for an irregular grid.
    affine: np.ndarray | None
    #: By dimension, the coordinates that the cube has in another unit, converted to the CRS's.
    converted_coordinates: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_selection(cls, selection: Selection) -> Self:
        """Evenly spaced coordinates override a declared transform, which slicing or concatenation leaves stale."""
        grid = selection.grid
        axes_by_letter = {
            letter: grid.dims.index(dim)
            for dim, letter in find_horizontal_dims(grid.dims, grid.variables).items()
        }
        y_axis, x_axis = (
            (axes_by_letter["Y"], axes_by_letter["X"])
            if len(axes_by_letter) == 2
            else range(len(grid.dims))[-2:]
        )
        mapping = dict(grid.variables[grid.grid_mapping].attrs) if grid.grid_mapping else {}
        affine = _DEFAULT_AFFINE
        if "GeoTransform" in mapping:
            coefficients = mapping["GeoTransform"]
            affine = np.array(
                coefficients.split() if isinstance(coefficients, str) else coefficients, float
            ).reshape(2, 3)[:, [1, 2, 0]]
            first_index = selection.first_index
            affine[:, 2] = affine @ [first_index * (x_axis == 0), first_index * (y_axis == 0), 1]
        crs, axis_dims = _resolve_crs(grid, x_axis, mapping), (grid.dims[x_axis], grid.dims[y_axis])
        if not all(
            dim in grid.variables and grid.variables[dim].values.dtype.kind in "iuf" for dim in axis_dims
        ):
            return cls(y_axis, x_axis, crs if affine is not _DEFAULT_AFFINE else None, affine)
        factors = {dim: _get_unit_factor(dim, grid.variables[dim], crs) for dim in axis_dims}
        centers = {dim: _unpack_coordinate(grid.variables[dim]) * factors[dim] for dim in axis_dims}
        converted = {dim: centers[dim] for dim in axis_dims if factors[dim] != 1}
        return cls(y_axis, x_axis, crs, _fit_affine(list(centers.values()), affine), converted)


def flip_rows(affine: np.ndarray, height: int) -> np.ndarray:
    """Return the (2, 3) transform of the same image with its `height` rows in reverse order."""
    return affine @ [[1, 0, 0], [0, -1, height], [0, 0, 1]]


def _resolve_crs(grid: Grid, x_axis: int, mapping: dict[str, Any]) -> Any:
    """Return the pyproj CRS of the grid `mapping`, WGS 84 for longitudes without a mapping, or None."""
    pyproj = require("pyproj", "scenes")
    if mapping.keys() & {"crs_wkt", "spatial_ref", "grid_mapping_name"}:
        try:
            return pyproj.CRS.from_cf(mapping)
        except pyproj.exceptions.CRSError, KeyError:
            return None
    attrs = grid.variables[grid.dims[x_axis]].attrs if grid.dims[x_axis] in grid.variables else {}
    identifiers = grid.dims[x_axis], attrs.get("standard_name"), attrs.get("units")
    return (
        pyproj.CRS("EPSG:4326")
        if any(re.fullmatch(LONGITUDE_PATTERN, str(identifier), re.I) for identifier in identifiers)
        else None
    )


def _unpack_coordinate(coordinate: Variable) -> np.ndarray:
    attrs = {key: value for key, value in coordinate.attrs.items() if key != "units"}
    return decode_coordinate(coordinate.values, attrs).astype(float)


def _get_unit_factor(dim: str, coordinate: Variable, crs: Any) -> float:
    """Return the factor that converts `coordinate` to the unit of `crs`. Warn and return 1 if there is none."""
    units = str(coordinate.attrs.get("units", ""))
    factor = compute_unit_factor(units, crs) if crs else 1.0
    if factor is None:
        warn(
            f"The coordinate {dim!r} has units {units!r}, which cannot be converted to the unit of its CRS "
            f"({crs.axis_info[0].unit_name}), so its values are used unchanged. Check the export's position."
        )
    return factor or 1.0


def _fit_affine(centers: list[np.ndarray], declared_affine: np.ndarray) -> np.ndarray | None:
    """Return the transform that yields `centers` (x, y), or None. `declared_affine` is exact, so it is preferred."""
    affine = np.zeros((2, 3))
    for axis, values in enumerate(centers):
        pixel_centers = np.arange(len(values)) + 0.5
        step = (
            (values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else declared_affine[axis, axis]
        )
        candidates = [
            (declared_affine[axis, axis], declared_affine[axis, 2], 1e-3),
            (step, values[0] - step / 2, _MAX_SPACING_ERROR),
        ]
        for pixel_size, origin, tolerance in candidates:
            if np.abs(origin + pixel_size * pixel_centers - values).max() < tolerance * abs(pixel_size):
                affine[axis, [axis, 2]] = pixel_size, origin
                break
        else:
            return None
    return affine
