"""One array of a store, viewed as flat rows in equal chunks.

Chunks are encoded with Zarr's codecs directly. Zarr's array API would read a missing chunk as the fill value,
write without flushing, and add about a millisecond per chunk.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numcodecs import CRC32C

from patchfold.storage.sources.arrays.zarr_codecs import decode_chunk, encode_chunk, get_fill_value
from patchfold.storage.sources.base import TEXT_DTYPE

#: The names of dimensions that index within one row.
ROW_DIMENSIONS = ("component", "neighbor")


@dataclass(frozen=True)
class Column:
    """Array metadata. Chunk i starts at row i × chunk_rows, for both tables and cubes."""

    name: str
    dtype: np.dtype
    #: The shape of one row: (components,) for the embedding, else ().
    row_shape: tuple[int, ...]
    #: The array's shape and chunk shape, both excluding `row_shape`.
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]

    @classmethod
    def from_metadata(cls, name: str, metadata: Mapping[str, Any]) -> Self:
        """Return the column that the Zarr array document `metadata` describes."""
        shape = tuple(metadata["shape"])
        chunk_shape = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
        n_outer_dims = len(shape) - ((metadata.get("dimension_names") or [""])[-1] in ROW_DIMENSIONS)
        return cls(
            name,
            _parse_data_type(metadata["data_type"]),
            shape[n_outer_dims:],
            shape[:n_outer_dims],
            chunk_shape[:n_outer_dims],
        )

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape)

    @property
    def chunk_rows(self) -> int:
        return math.prod(self.chunk_shape)

    @property
    def n_chunks(self) -> int:
        return -(-self.n_rows // self.chunk_rows)

    def get_chunk_key(self, chunk_index: int) -> str:
        """Return the key of a chunk. The first dimension is unbounded, so an append can write past the end."""
        grid_position = [0] * len(self.row_shape)
        for size, chunk_size in zip(self.shape[:0:-1], self.chunk_shape[:0:-1], strict=True):
            chunk_index, axis_index = divmod(chunk_index, size // chunk_size)
            grid_position.insert(0, axis_index)
        return "/".join(map(str, [self.name, "c", *([chunk_index] if self.shape else []), *grid_position]))

    def make_fill_rows(self, n_rows: int) -> np.ndarray:
        """Return an array of shape (n_rows, *row_shape) that holds the fill value."""
        return np.full((n_rows, *self.row_shape), get_fill_value(self.dtype), self.dtype)

    def encode_rows(self, rows: np.ndarray) -> bytes:
        """Encode `rows` as one chunk, padded with the fill value."""
        return encode_chunk(rows.astype(self.dtype, copy=False), (self.chunk_rows, *self.row_shape))

    def decode_rows(self, content: bytes) -> np.ndarray:
        """Decode a validated chunk to shape (chunk_rows, *row_shape), including its padding."""
        values = decode_chunk(content, self.dtype).astype(self.dtype, copy=False)
        return values.reshape(self.chunk_rows, *self.row_shape)


def find_chunk_fault(content: bytes | None) -> str | None:
    """Return "missing" or "damaged" if `content` is None or fails its checksum, else None."""
    if content is None:
        return "missing"
    try:
        CRC32C().decode(content)
    except RuntimeError, ValueError:
        return "damaged"
    return None if len(content) > 4 else "damaged"  # four zero bytes are the checksum of empty input


def get_storage_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which values of `dtype` are stored: TEXT for strings, else little-endian."""
    return TEXT_DTYPE if dtype.kind in "OSTU" else dtype.newbyteorder("<")


def _parse_data_type(data_type: str | Mapping[str, Any]) -> np.dtype:
    if isinstance(data_type, str):
        return TEXT_DTYPE if data_type == "string" else np.dtype(data_type)
    time_configuration = data_type["configuration"]
    return np.dtype(
        f"{data_type['name'].removeprefix('numpy.')}[{time_configuration['scale_factor']}{time_configuration['unit']}]"
    )
