"""Several arrays on one grid, read as the bands of one cube."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash

from patchfold.errors import PatchfoldError
from patchfold.storage.sources.arrays.cf_metadata import (
    find_horizontal_dims,
    read_band_names,
    resolve_feature_axis,
)
from patchfold.storage.sources.boxes import ArrayInfo, Box, get_box_shape
from patchfold.storage.sources.cf_decoding import ENCODING_KEYS, CfDecoder


class StackLayer(NamedTuple):
    """One array of a stack."""

    array_info: ArrayInfo
    #: Its axes in the stack's order: its band axis, if it has one, then the grid's.
    axes: tuple[int, ...]
    band_count: int = 1


class BandStack:
    """Decoded values of shape (band, *grid_shape). Each layer has its own dtype, fill values and packing."""

    def __init__(self, layers: Sequence[StackLayer], grid_shape: tuple[int, ...], name: str) -> None:
        self._layers, self._band_offsets = layers, [0, *accumulate(layer.band_count for layer in layers)]
        self._decoders = [
            CfDecoder.from_attrs(layer.array_info.array.dtype, layer.array_info.attrs, name)
            for layer in layers
        ]
        self.shape = (self._band_offsets[-1], *grid_shape)
        self.dtype = np.result_type(*(decoder.dtype for decoder in self._decoders))

    def __getitem__(self, box: Box) -> np.ndarray:
        values, first_band = np.empty(get_box_shape(box), self.dtype), box[0].start
        for layer, decode, band_offset in zip(self._layers, self._decoders, self._band_offsets, strict=False):
            start, stop = max(first_band, band_offset), min(box[0].stop, band_offset + layer.band_count)
            if start < stop:
                layer_box = (slice(start - band_offset, stop - band_offset), *box[1:])[-len(layer.axes) :]
                stored_values = layer.array_info.array[
                    tuple(layer_box[axis] for axis in np.argsort(layer.axes))
                ]
                values[start - first_band : stop - first_band] = decode(np.asarray(stored_values)).transpose(
                    layer.axes
                )
        return values

    def get_chunk_shape(self) -> tuple[int, ...] | None:
        """Return the elementwise maximum of the layers' chunk shapes, or None if no layer is chunked."""
        chunk_shapes = [
            (1, *(layer.array_info.chunks[axis] for axis in layer.axes))[-len(self.shape) :]
            for layer in self._layers
            if layer.array_info.chunks
        ]
        return tuple(map(max, zip(*chunk_shapes, strict=True))) or None

    def compute_fingerprint(self) -> str:
        fingerprints = [
            layer.array_info.fingerprint() for layer in self._layers if layer.array_info.fingerprint
        ]
        return xxhash.xxh3_128_hexdigest(
            repr((fingerprints, [layer.axes for layer in self._layers])).encode()
        )


def stack_bands(
    arrays: Mapping[str, ArrayInfo],
    coordinates: Mapping[str, ArrayInfo],
    feature_dim: str | int | None,
    name: str,
) -> tuple[ArrayInfo, tuple[str, ...]]:
    """Stack `arrays` into a (band, *grid) cube over the dimensions that all share. Return it and the band names."""
    first_array = next(iter(arrays.values()))
    dimensions_by_array = {
        key: list(
            zip(array_info.dims or range(len(array_info.array.shape)), array_info.array.shape, strict=True)
        )
        for key, array_info in arrays.items()
    }
    shared_dimensions = list(next(iter(dimensions_by_array.values())))
    if feature_dim is not None:
        del shared_dimensions[resolve_feature_axis(first_array, coordinates, feature_dim, name)]
    shared_dimensions = [
        dimension
        for dimension in shared_dimensions
        if all(dimension in dimensions for dimensions in dimensions_by_array.values())
    ]
    layers, feature_names = [], []
    for key, array_info in arrays.items():
        axes = tuple(map(dimensions_by_array[key].index, shared_dimensions))
        extra_axes = [axis for axis in range(len(dimensions_by_array[key])) if axis not in axes]
        horizontal = find_horizontal_dims(array_info.dims or (), coordinates) if feature_dim is None else {}
        is_band_axis = (
            extra_axes == [resolve_feature_axis(array_info, coordinates, feature_dim, name)]
            if extra_axes
            else True
        )
        if not (shared_dimensions and is_band_axis) or any(
            dimensions_by_array[key][axis][0] in horizontal for axis in extra_axes
        ):
            shapes = ", ".join(f"{key!r} is {array_info.array.shape}" for key, array_info in arrays.items())
            raise PatchfoldError(f"In {name}, {shapes}. `var` must name arrays on one grid.")
        if extra_axes:
            band_count = array_info.array.shape[extra_axes[0]]
            feature_names += [
                f"{key}_{band}"
                for band in read_band_names(array_info, extra_axes[0], coordinates) or range(band_count)
            ]
            layers.append(StackLayer(array_info, (*extra_axes, *axes), band_count))
        else:
            feature_names.append(key)
            layers.append(StackLayer(array_info, axes))
    cube = BandStack(layers, tuple(size for _, size in shared_dimensions), name)
    return replace(
        first_array,
        array=cube,
        dims=first_array.dims and ("", *(str(dim) for dim, _ in shared_dimensions)),
        attrs={key: value for key, value in first_array.attrs.items() if key not in ENCODING_KEYS},
        chunks=cube.get_chunk_shape(),
        fingerprint=cube.compute_fingerprint
        if all(array_info.fingerprint for array_info in arrays.values())
        else None,
    ), tuple(feature_names)
