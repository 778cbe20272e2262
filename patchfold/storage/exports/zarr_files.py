"""Zarr arrays as files. Zarr writes the metadata, and `zarr_codecs` encodes the chunks and shards."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import Zstd

from patchfold.errors import PatchfoldError
from patchfold.storage.exports.selection import MEMORY_OVERHEAD_FACTOR, Selection
from patchfold.storage.sources.arrays.zarr_codecs import (
    ZSTD_LEVEL,
    ShardCodec,
    encode_chunk,
    get_chunk_index,
    get_chunk_key,
    get_fill_value,
)
from patchfold.storage.sources.boxes import Box, iter_tiles

FileEntry = tuple[str, bytes]

_MAX_TILES_PER_TASK = 4096


def create_array(
    files: dict[str, Any],
    name: str,
    zarr_format: int,
    dtype: np.dtype,
    dims: list[str] | None,
    attributes: Mapping[str, Any],
    **shapes: Any,
) -> Any:
    """Create a Zarr array that uses the dictionary `files` as its store, with `dims` recorded for xarray."""
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    array_options: dict[str, Any]
    if zarr_format == 2:
        # xarray reads a version 2 fill value as no data, so a type that has no NaN gets none.
        array_options = {"compressors": Zstd(ZSTD_LEVEL), "fill_value": np.nan if dtype.kind == "f" else None}
        attributes = attributes if dims is None else {**attributes, "_ARRAY_DIMENSIONS": dims}
    else:
        codecs = [ZstdCodec(level=ZSTD_LEVEL), Crc32cCodec()]
        array_options = {"compressors": codecs, "fill_value": get_fill_value(dtype), "dimension_names": dims}
    array_options |= {
        "zarr_format": zarr_format,
        "attributes": dict(attributes),
        "config": {"write_empty_chunks": True},
    }
    return zarr.create_array(files, name=name, dtype=dtype, **array_options, **shapes)


def iter_file_entries(files: Mapping[str, Any]) -> Iterator[FileEntry]:
    """Iterate over the (key, bytes) pairs of a dictionary that Zarr has used as a store."""
    return ((key, content.to_bytes()) for key, content in files.items())


def write_directory(path: Path, files: Iterable[FileEntry]) -> None:
    for key, content in files:
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        (path / key).write_bytes(content)


def encode_tiles(
    selection: Selection,
    name: str,
    array: Any,
    is_required: Callable[[int, int], bool] = lambda start, stop: True,
) -> Iterator[FileEntry]:
    """Yield column `name` as the files of `array`, from `create_array`. A tile is a shard if sharded, else a chunk.

    A tile is skipped unless `is_required(start, stop)` for the store's rows that it spans.
    """
    if not selection.rows:
        return
    tile_shape, chunk_shape, n_dims = array.shards or array.chunks, array.chunks, len(selection.shape)
    tile_bytes = math.prod(tile_shape[:n_dims]) * selection.get_row_bytes(name)
    if tile_bytes > max(selection.memory // (MEMORY_OVERHEAD_FACTOR // 2), 1 << 20):
        raise PatchfoldError(
            f"A chunk or shard of {name} takes {tile_bytes / 1e6:,.0f} MB, more than a quarter of the memory. "
            "Choose smaller ones, or raise `memory`."
        )
    shard_codec = ShardCodec.from_array(array) if array.shards else None
    checksum = array.metadata.zarr_format == 3

    def encode_box(box: Box, values: np.ndarray) -> list[FileEntry]:
        files = []
        first_tile_index = get_chunk_index(box, tile_shape[:n_dims]) + (0,) * (values.ndim - n_dims)
        for tile_box in iter_tiles(values.shape, tile_shape):
            leading_slice = slice(box[0].start + tile_box[0].start, box[0].start + tile_box[0].stop)
            if not is_required(*selection.get_row_bounds(leading_slice)):
                continue
            tile_index = tuple(map(add, first_tile_index, get_chunk_index(tile_box, tile_shape), strict=True))
            tile_values = values[tile_box]
            content = (
                shard_codec.encode_shard(tile_values)
                if shard_codec
                else encode_chunk(tile_values, chunk_shape, checksum)
            )
            files.append((get_chunk_key(array, tile_index), content))
        return files

    for files in selection.map_boxes(name, tile_shape[:n_dims], encode_box, _MAX_TILES_PER_TASK, is_required):
        yield from files
