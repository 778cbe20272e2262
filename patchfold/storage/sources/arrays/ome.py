"""OME-Zarr, which describes an image in the attributes of its group."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from patchfold.storage.sources.base import TEXT_DTYPE
from patchfold.storage.sources.boxes import ArrayInfo

#: Before version 0.3, every image had these axes.
_DEFAULT_AXES = ("t", "c", "z", "y", "x")


def apply_ome_metadata(array_info: ArrayInfo, path: str, group_attrs: Mapping[str, Any]) -> ArrayInfo:
    """Add axes and coordinates to `array_info` if `path` is a resolution level of an image in `group_attrs`."""
    ome = group_attrs.get("ome", group_attrs)
    images = ome.get("multiscales") if isinstance(ome, Mapping) else None
    for image in images if isinstance(images, list) else ():
        level_paths = [level.get("path") for level in image.get("datasets", ())]
        axes = [
            {"name": axis} if isinstance(axis, str) else axis for axis in image.get("axes", _DEFAULT_AXES)
        ]
        if path in level_paths and len(axes) == len(array_info.array.shape):
            metadata_levels = image["datasets"][level_paths.index(path)], image
            transformations = [
                transformation
                for metadata in metadata_levels
                for transformation in metadata.get("coordinateTransformations", ())
            ]
            channel_names = [channel.get("label") for channel in ome.get("omero", {}).get("channels", ())]
            return replace(
                array_info,
                dims=tuple(axis["name"] for axis in axes),
                coordinates=_build_coordinates(axes, array_info.array.shape, transformations, channel_names),
                is_primary=path == level_paths[0] and "image-label" not in ome,
            )
    return array_info


def _build_coordinates(
    axes: list[dict[str, Any]],
    shape: tuple[int, ...],
    transformations: list[dict[str, Any]],
    channel_names: list[str | None],
) -> dict[str, ArrayInfo]:
    """Return a coordinate with CF attributes for each of `axes`. The spatial axes are ordered z, y, x."""
    spatial_dims = [axis["name"] for axis in axes if axis.get("type") == "space"]
    axis_letters = dict(zip(reversed(spatial_dims), "XYZ", strict=False))
    coordinates = {}
    for axis_index, axis in enumerate(axes):
        name, values = axis["name"], np.arange(shape[axis_index], dtype=float)
        for transformation in transformations:
            values = values * transformation["scale"][axis_index] if "scale" in transformation else values
            values = (
                values + transformation["translation"][axis_index]
                if "translation" in transformation
                else values
            )
        if (
            axis.get("type", name) in ("channel", "c")
            and len(channel_names) == shape[axis_index]
            and all(channel_names)
        ):
            values = np.array(channel_names, TEXT_DTYPE)
        attrs = {"type": axis.get("type"), "units": axis.get("unit"), "axis": axis_letters.get(name)}
        coordinates[name] = ArrayInfo(values, (name,), {key: value for key, value in attrs.items() if value})
    return coordinates
