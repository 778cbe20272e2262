"""Zarr's chunk and shard encodings, on numcodecs alone: shared by inputs, stores and exports.

Zarr's arrays send every chunk through one event loop and copy it several times. The benchmarks
`formats:zarr_decoding` and `exports:tiles` measure the difference. This module does not import Zarr.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numcodecs
import numpy as np
from numcodecs import CRC32C, VLenUTF8, Zstd

from patchfold.storage.sources.boxes import Shape, iter_tiles

ZSTD_LEVEL = 1
#: Entropy coding saves a twelfth of measured floats, and would take most of the time of a small append.
_FLOAT_ZSTD_LEVEL = -1
_CHECKSUM_BYTES = 4
_V3_CODEC_OPTIONS = {"zstd": {}, "blosc": {}, "gzip": {}, "crc32c": {"location": "end"}}
_IN_PLACE_CODEC_IDS = ("zstd", "blosc")
#: The offset and length, in a shard index, of a chunk that was not written.
_MISSING_CHUNK = 2**64 - 1
#: Written to the end of an output buffer before decoding. It survives if the chunk decodes to too few bytes.
_CANARY = np.frombuffer(os.urandom(16), np.uint8)


def get_fill_value(dtype: np.dtype) -> Any:
    """Return the value that pads the chunks that patchfold writes: NaN, NaT, "" or 0."""
    return np.array({"f": np.nan, "M": "NaT", "m": "NaT", "T": "", "O": ""}.get(dtype.kind, 0), dtype)[()]


def encode_chunk(values: np.ndarray, chunk_shape: Shape, checksum: bool = True) -> bytes:
    """Pad `values` to `chunk_shape`, compress them with zstd and, if `checksum`, append a CRC32C."""
    if values.shape != chunk_shape:
        padded = np.full(chunk_shape, get_fill_value(values.dtype), values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        values = padded
    flat = values.ravel()
    raw = VLenUTF8().encode(flat.astype(object)) if flat.dtype.kind in "OT" else flat.view(np.uint8)
    compressed = Zstd(_FLOAT_ZSTD_LEVEL if flat.dtype.kind == "f" else ZSTD_LEVEL).encode(raw)
    return bytes(CRC32C().encode(compressed) if checksum else compressed)


def decode_chunk(content: bytes, dtype: np.dtype) -> np.ndarray:
    """Invert `encode_chunk` without verifying the checksum. The result is flat; text has dtype object."""
    raw = Zstd().decode(content[:-_CHECKSUM_BYTES])
    return VLenUTF8().decode(raw) if dtype.kind == "T" else np.frombuffer(raw, dtype)


def decode_bytes(codecs: Sequence[Any], data: Any, byte_count: int) -> np.ndarray:
    """Decode `data` to exactly `byte_count` bytes, through any numcodecs `codecs` listed in encoding order."""
    for codec in codecs[:0:-1]:
        data = codec.decode(data)
    if codecs and codecs[0].codec_id in _IN_PLACE_CODEC_IDS and byte_count >= len(_CANARY):
        buffer = np.empty(byte_count, np.uint8)  # NumPy requests huge pages, which avoids most page faults
        buffer[-len(_CANARY) :] = _CANARY
        codecs[0].decode(data, buffer)
        if np.array_equal(buffer[-len(_CANARY) :], _CANARY):
            raise ValueError(f"the chunk decodes to fewer than {byte_count:,} bytes")
        return buffer
    return np.frombuffer(codecs[0].decode(data) if codecs else data, np.uint8).reshape(byte_count)


def parse_v3_codecs(specs: Sequence[Mapping[str, Any]]) -> tuple[list[Any], Literal["<", ">"]]:
    """Return the codecs that follow the `bytes` codec, and its byte order. Raise LookupError for other chains."""
    serializer, *compressors = specs
    if serializer["name"] != "bytes":
        raise LookupError(serializer["name"])
    codecs = [
        numcodecs.get_codec({"id": spec["name"], **_V3_CODEC_OPTIONS[spec["name"]]}) for spec in compressors
    ]
    return codecs, ">" if serializer.get("configuration", {}).get("endian") == "big" else "<"


@dataclass(frozen=True)
class ShardCodec:
    """Zarr's sharding codec: concatenated chunks, and an index of their offsets and lengths."""

    chunk_shape: Shape
    chunks_per_shard: Shape
    index_codecs: list[Any]
    index_dtype: np.dtype
    is_index_at_end: bool

    @classmethod
    def from_array(cls, array: Any) -> Self:
        """Read the configuration of a sharded `zarr.Array`. Raise LookupError for unsupported index codecs."""
        configuration = array.metadata.codecs[0].to_dict()["configuration"]
        index_codecs, byte_order = parse_v3_codecs(configuration["index_codecs"])
        counts = tuple(shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True))
        is_index_at_end = configuration["index_location"] == "end"
        return cls(array.chunks, counts, index_codecs, np.dtype(f"{byte_order}u8"), is_index_at_end)

    @property
    def _index_bytes(self) -> int:
        """The index's encoded size. It must be fixed, so each index codec is a checksum."""
        return 16 * math.prod(self.chunks_per_shard) + _CHECKSUM_BYTES * len(self.index_codecs)

    def encode_shard(self, values: np.ndarray) -> bytes:
        """Encode `values`, which may be smaller than a shard, with `encode_chunk` for each chunk."""
        index = np.full((*self.chunks_per_shard, 2), _MISSING_CHUNK, self.index_dtype)
        chunks, offset = [], 0 if self.is_index_at_end else self._index_bytes
        for box in iter_tiles(values.shape, self.chunk_shape):
            chunks.append(encode_chunk(values[box], self.chunk_shape))
            index[get_chunk_index(box, self.chunk_shape)] = offset, len(chunks[-1])
            offset += len(chunks[-1])
        encoded_index = index.tobytes()
        for codec in self.index_codecs:
            encoded_index = codec.encode(encoded_index)
        return b"".join([*chunks, encoded_index] if self.is_index_at_end else [encoded_index, *chunks])

    def read_index(self, path: str) -> np.ndarray:
        """Return the offsets and lengths in the shard at `path`, of shape (*chunks_per_shard, 2)."""
        offset = os.path.getsize(path) - self._index_bytes if self.is_index_at_end else 0
        data = np.fromfile(path, np.uint8, self._index_bytes, offset=offset)
        index = decode_bytes(self.index_codecs, data, 16 * math.prod(self.chunks_per_shard))
        return index.view(self.index_dtype).reshape(*self.chunks_per_shard, 2)

    @staticmethod
    def read_encoded_chunk(path: str, index_entry: np.ndarray) -> np.ndarray | None:
        """Return the bytes that an entry of `read_index(path)` points to, or None for an unwritten chunk."""
        offset, length = index_entry.tolist()
        return None if offset == _MISSING_CHUNK else np.fromfile(path, np.uint8, length, offset=offset)


def get_chunk_index(box: Sequence[slice], chunk_shape: Sequence[int]) -> Shape:
    """Return the grid index of the chunk in which `box` starts."""
    return tuple(axis_slice.start // size for axis_slice, size in zip(box, chunk_shape, strict=True))


def get_chunk_key(array: Any, index: Shape) -> str:
    """Return the store key of the chunk or shard at grid `index` of a `zarr.Array`."""
    return f"{array.path}/{array.metadata.encode_chunk_key(index)}".lstrip("/")
