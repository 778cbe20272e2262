"""Arrays of other libraries: xarray objects, and any other sliceable array."""

from typing import Any

import numpy as np

from patchfold.storage.sources.boxes import ArrayInfo, Box, Shape
from patchfold.storage.sources.cf_decoding import ENCODING_KEYS, CfDecoder, get_default_fill_attrs


class LazyArray:
    """An array that is computed one box at a time, synchronously, since the caller is already a parallel task."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, tuple(array.shape), array.dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        values = self._array[box]
        if hasattr(values, "compute"):
            values = values.compute(scheduler="synchronous")
        return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


def describe_lazy_array(array: Any) -> ArrayInfo:
    """Wrap any sliceable `array`, with its chunk shape if it has one."""
    return ArrayInfo(
        LazyArray(array), chunks=getattr(array, "chunksize", None) or getattr(array, "chunks", None)
    )


def list_xarray_arrays(xarray_object: Any) -> dict[str, ArrayInfo]:
    """Return a Dataset's variables by name, or a DataArray under "", and their coordinates."""
    import xarray

    arrays = {"": xarray_object} if isinstance(xarray_object, xarray.DataArray) else xarray_object.data_vars
    array_infos = {}
    for name, coordinate in xarray_object.coords.items():
        if (
            not hasattr(xarray_object.indexes.get(name), "levels") or name not in xarray_object.dims
        ):  # not a stacked index
            variable = coordinate.variable.to_base_variable().copy(deep=False)
            variable.encoding = {}
            if variable.dtype.kind in "MmO":  # times become numbers with units, as in a file
                variable = xarray.conventions.encode_cf_variable(variable)
            array_infos[str(name)] = ArrayInfo(
                LazyArray(variable), tuple(map(str, variable.dims)), dict(variable.attrs)
            )
    for name, array in arrays.items():
        coordinates = [*map(str, array.coords), array.attrs.get("coordinates", "")]
        attrs = {**_get_unpacked_attrs(array), "coordinates": " ".join(coordinates)}
        if mapping := array.encoding.get("grid_mapping"):
            attrs.setdefault("grid_mapping", mapping)
        dims = tuple(map(str, array.dims))
        array_infos[str(name)] = ArrayInfo(
            LazyArray(array.variable),
            dims,
            attrs,
            _get_chunk_shape(array.variable),
            group_attrs=dict(xarray_object.attrs),
        )
    return array_infos


def _get_chunk_shape(variable: Any) -> Shape | None:
    """Return the Dask chunk shape of `variable`, or the file's if its values are not loaded."""
    if variable.chunks:
        return tuple(map(max, variable.chunks))
    if not (file_chunks := variable.encoding.get("preferred_chunks")):
        return None
    first_element = (slice(0, 1),) * variable.ndim
    is_loaded = np.shares_memory(
        variable[first_element].values, variable[first_element].values
    )  # each read from a file is a copy
    return (
        None
        if is_loaded
        else tuple(min(size, int(np.max(file_chunks.get(dim, size)))) for dim, size in variable.sizes.items())
    )


def _get_unpacked_attrs(array: Any) -> dict[str, Any]:
    """Return the masking attributes that xarray ignores: the valid range, unpacked, and NetCDF's default fill."""
    attrs, encoding = dict(array.attrs), array.encoding
    stored_dtype = np.dtype(encoding.get("dtype", array.dtype))
    if "source" in encoding and "_FillValue" not in encoding:
        attrs |= get_default_fill_attrs(stored_dtype)
    if stored_dtype.kind not in "iuf" or not {"scale_factor", "add_offset", "_Unsigned"} & set(encoding):
        return attrs
    decoder = CfDecoder.from_attrs(stored_dtype, {**attrs, **encoding}, "the input")
    attrs = {key: value for key, value in attrs.items() if key not in ENCODING_KEYS}
    valid_min, valid_max = -np.inf, np.inf
    rounding_margin = 0.5 * (stored_dtype.kind != "f")  # xarray rounds as it unpacks
    for compare, value in decoder.mask_rules:
        if compare is np.less:
            valid_min = max(valid_min, float(value) - rounding_margin)
        elif compare is np.greater:
            valid_max = min(valid_max, float(value) + rounding_margin)
    limits = np.sort(np.multiply([valid_min, valid_max], decoder.scale) + decoder.offset)
    return (
        attrs | {"valid_range": limits.astype(array.dtype).tolist()} if np.isfinite(limits).any() else attrs
    )
