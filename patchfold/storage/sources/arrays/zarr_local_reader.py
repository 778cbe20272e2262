"""Reading the chunks of a local Zarr array in the calling thread, for the codecs in `zarr_codecs`."""

import gzip
import math
import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from patchfold.storage.sources.arrays.zarr_codecs import ShardCodec, decode_bytes, parse_v3_codecs
from patchfold.storage.sources.boxes import Box, Shape, get_box_shape, iter_chunk_overlaps

_STREAM_BUFFER_BYTES = 4 << 20


def has_regular_grid(array: zarr.Array) -> bool:
    """Return False if the chunks or shards of `array` vary in size (a rectilinear chunk grid)."""
    try:
        return (array.shards or array.chunks) is not None
    except NotImplementedError:
        return False


class LocalChunkReader:
    """A reader of a local numeric Zarr array. The constructor raises LookupError for an unsupported array."""

    def __init__(self, array: zarr.Array) -> None:
        if not isinstance(array.store, LocalStore) or array.dtype.kind not in "biuf" or not array.shape:
            raise LookupError("not a local numeric array")
        if not has_regular_grid(array):
            raise LookupError("rectilinear chunk grid")
        metadata: Any = array.metadata
        self._directory = os.path.join(os.path.abspath(array.store.root), array.path)
        self._encode_key = metadata.encode_chunk_key
        self._chunk_shape, self._dtype, self._fill_value = array.chunks, array.dtype, array.fill_value or 0
        self._shard_codec, self._order = None, "C"
        if metadata.zarr_format == 2:
            if metadata.filters:
                raise LookupError("filters")
            self._codecs, self._order = [metadata.compressor] if metadata.compressor else [], metadata.order
            return
        codec_specs = [codec.to_dict() for codec in metadata.codecs]
        if array.shards and len(codec_specs) == 1:
            self._shard_codec = ShardCodec.from_array(array)
            codec_specs = codec_specs[0]["configuration"]["codecs"]
        self._codecs, byte_order = parse_v3_codecs(codec_specs)
        self._dtype = array.dtype.newbyteorder(byte_order)

    def __getitem__(self, box: Box) -> np.ndarray:
        overlaps = list(iter_chunk_overlaps(box, self._chunk_shape))
        shard_indexes: dict[str, np.ndarray] = {}
        if len(overlaps) == 1 and 2 * math.prod(get_box_shape(box)) > math.prod(self._chunk_shape):
            index, box_in_chunk, _ = overlaps[0]
            return self._read_chunk(index, shard_indexes)[box_in_chunk]
        values = np.empty(get_box_shape(box), self._dtype)
        for index, box_in_chunk, box_in_output in overlaps:
            values[box_in_output] = self._read_chunk(index, shard_indexes)[box_in_chunk]
        return values

    @property
    def can_stream(self) -> bool:
        """Whether `stream` is supported. numcodecs cannot stream, but gzip and, for zstd, pyarrow can."""
        codec_ids = [codec.codec_id for codec in self._codecs]
        is_streamable_codec = codec_ids in ([], ["gzip"]) or (
            codec_ids == ["zstd"] and find_spec("pyarrow") is not None
        )
        return (
            is_streamable_codec and self._shard_codec is None and self._order == "C" and self._dtype.isnative
        )

    def stream(self, index: Shape) -> Iterator[np.ndarray]:
        """Yield the decoded bytes of the chunk at grid `index`, a few megabytes at a time."""
        path = os.path.join(self._directory, self._encode_key(index))
        remaining_bytes = math.prod(self._chunk_shape) * self._dtype.itemsize
        os.stat(self._directory)
        if not os.path.exists(path):
            fill_buffer = np.full(
                _STREAM_BUFFER_BYTES // self._dtype.itemsize, self._fill_value, self._dtype
            ).view(np.uint8)
            yield from (
                fill_buffer[: remaining_bytes - offset]
                for offset in range(0, remaining_bytes, _STREAM_BUFFER_BYTES)
            )
            return
        with self._open_stream(path) as file:
            while buffer := file.read(_STREAM_BUFFER_BYTES):
                remaining_bytes -= len(buffer)
                yield np.frombuffer(buffer, np.uint8)
        if remaining_bytes:
            raise ValueError("the chunk has the wrong size")

    def _open_stream(self, path: str) -> Any:
        if not self._codecs:
            return open(path, "rb")
        if self._codecs[0].codec_id == "gzip":
            return gzip.open(path)
        import pyarrow

        return pyarrow.input_stream(path, compression="zstd")

    def _read_chunk(self, index: Shape, shard_indexes: dict[str, np.ndarray]) -> np.ndarray:
        try:
            data = self._read_encoded_chunk(index, shard_indexes)
        except FileNotFoundError:
            os.stat(
                self._directory
            )  # an unwritten chunk reads as the fill value, but a deleted array must raise
            data = None
        if data is None:
            return np.broadcast_to(np.array(self._fill_value, self._dtype), self._chunk_shape)
        values = decode_bytes(self._codecs, data, math.prod(self._chunk_shape) * self._dtype.itemsize).view(
            self._dtype
        )
        return (
            values.reshape(self._chunk_shape[::-1]).T
            if self._order == "F"
            else values.reshape(self._chunk_shape)
        )

    def _read_encoded_chunk(self, index: Shape, shard_indexes: dict[str, np.ndarray]) -> np.ndarray | None:
        if self._shard_codec is None:
            return np.fromfile(os.path.join(self._directory, self._encode_key(index)), np.uint8)
        shard_index, index_in_shard = zip(
            *map(divmod, index, self._shard_codec.chunks_per_shard, strict=True), strict=True
        )
        path = os.path.join(self._directory, self._encode_key(shard_index))
        if path not in shard_indexes:
            shard_indexes[path] = self._shard_codec.read_index(path)
        return self._shard_codec.read_encoded_chunk(path, shard_indexes[path][index_in_shard])
