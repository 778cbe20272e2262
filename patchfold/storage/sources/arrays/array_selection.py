"""Selection of a file's arrays, and their conversion to a source with coordinates."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from patchfold.errors import PatchfoldError, UsageError
from patchfold.landmark.preprocessing.input_validation import format_names
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.arrays import cf_metadata
from patchfold.storage.sources.arrays.array_source import ArraySource, check_shape
from patchfold.storage.sources.arrays.band_stack import stack_bands
from patchfold.storage.sources.attached_columns import SourceWithColumns, decode_labels
from patchfold.storage.sources.base import ReadOptions, Source
from patchfold.storage.sources.boxes import ArrayInfo, Sliceable, iter_range_boxes
from patchfold.storage.sources.cf_decoding import DEFAULT_FILL_KEY, decode_coordinate

logger = logging.getLogger("patchfold")

_LABELS_PER_READ = 1 << 22


def open_arrays(
    array_infos: Mapping[str, ArrayInfo],
    options: ReadOptions,
    location: str | None,
    selected_path: str | None = None,
) -> Source:
    """Open the array at `selected_path`, or those in `options.var` as bands. The other arrays may be coordinates."""
    name = location or "the input"
    paths = _select_array_paths(array_infos, options.var, name) if selected_path is None else [selected_path]
    with translate_read_errors(f"the coordinates of {name}"):
        coordinates = {
            key: array_info
            for path in paths
            for key, array_info in cf_metadata.find_coordinates(array_infos[path], path, array_infos).items()
        }
        if len(paths) == 1:
            cube = array_infos[paths[0]]
            check_shape(cube.array.shape, name)
            axis = cf_metadata.resolve_feature_axis(cube, coordinates, options.feature_dim, name)
            feature_names = cf_metadata.read_band_names(cube, axis, coordinates)
            if cube.dims and options.feature_dim is None and axis < len(cube.dims) - 1:
                logger.info(f"The features of {name} lie along {cube.dims[axis]!r}.")
        else:
            arrays = {path: array_infos[path] for path in paths}
            (cube, feature_names), axis = stack_bands(arrays, coordinates, options.feature_dim, name), 0
        source = ArraySource(cube, axis, location)
        source.feature_names = feature_names
        if len(cube.array.shape) > 2:
            source.grid = cf_metadata.build_grid(cube, axis, coordinates)
        elif cube.dims:  # a table: its row coordinates become metadata columns
            row_dims = (cube.dims[1 - axis],)
            columns = {
                key: _to_metadata_column(array_info)
                for key, array_info in coordinates.items()
                if array_info.dims == row_dims
            }
            return SourceWithColumns(source, columns, None) if columns else source
    return source


def _to_metadata_column(array_info: ArrayInfo) -> Sliceable:
    """Decode a row coordinate. Times are decoded eagerly, since their dtype depends on all values."""
    is_time = " since " in str(array_info.attrs.get("units"))
    return (
        decode_coordinate(array_info.read_values(), array_info.attrs)
        if is_time
        else decode_labels(array_info)
    )


def open_label_array(array_info: ArrayInfo) -> Sliceable:
    """Open an array of labels. Integers stay integers unless a fill value is declared or the default one occurs."""
    array, size = array_info.array, int(np.prod(array_info.array.shape))
    index_ranges = (
        (start, min(start + _LABELS_PER_READ, size)) for start in range(0, size, _LABELS_PER_READ)
    )
    boxes = (box for index_range in index_ranges for box in iter_range_boxes(array.shape, *index_range))
    if DEFAULT_FILL_KEY in array_info.attrs and not any(
        array_info.attrs[DEFAULT_FILL_KEY] in array[box] for box in boxes
    ):
        array_info = replace(array_info, attrs={**array_info.attrs, DEFAULT_FILL_KEY: None})
    return decode_labels(array_info)


def _select_array_paths(array_infos: Mapping[str, ArrayInfo], var: str | None, name: str) -> list[str]:
    """Return the paths of the arrays that `var` names or, if it is None, of the only candidate."""
    if var is not None:
        paths = [path.strip().strip("/") for path in var.split(",")]
        if var.strip("/") in array_infos:
            return [var.strip("/")]
        if len(set(paths)) < len(paths):
            raise UsageError(f'`var="{var}"` names an array twice. Name each once.')
        if not (missing_paths := [path for path in paths if path not in array_infos]):
            return paths
    auxiliary_names = {
        reference.rpartition("/")[2]
        for array_info in array_infos.values()
        for reference in cf_metadata.get_referenced_names(array_info)
    }
    numeric_arrays = {
        key: array_info
        for key, array_info in sorted(array_infos.items())
        if array_info.array.dtype.kind not in "OST" and key.rpartition("/")[2] not in auxiliary_names
    }
    candidates = [key for key, array_info in numeric_arrays.items() if len(array_info.array.shape) > 1]
    if (
        var is None
        and len(default_paths := [key for key in candidates if array_infos[key].is_primary] or candidates)
        == 1
    ):
        return default_paths
    series_paths = [
        key
        for key, array_info in numeric_arrays.items()
        if array_info.array.shape and array_info.dims != (key,)
    ]
    if not candidates and len(series_paths) < 2:
        contents = f"only {format_names(array_infos)}" if array_infos else "no arrays"
        raise PatchfoldError(f"Expected an array of two or more dimensions, but {name} holds {contents}.")
    problem = "several arrays" if var is None else f"no array {format_names(missing_paths)}"
    raise PatchfoldError(
        f"Found {problem} in {name}. Choose with `var` among {format_names(candidates or series_paths, 20)}; "
        "several on one grid, separated by commas, are read as bands."
    )
