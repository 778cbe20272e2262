"""An N-D array as a source of rows: one axis holds the features, and the others are flattened in C order."""

import math
import os
import weakref
from collections.abc import Iterator
from functools import partial

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources import chunk_cache
from patchfold.storage.sources.base import Source
from patchfold.storage.sources.boxes import ArrayInfo, Shape, Sliceable, iter_range_boxes
from patchfold.storage.sources.cf_decoding import CfDecoder, get_working_dtype, to_c_contiguous

#: A slab (all chunks that share a range of rows) up to this size is decoded in memory, even for a smaller block.
MAX_IN_MEMORY_SLAB_BYTES = 64 << 20


def check_shape(shape: Shape, name: str) -> None:
    """Raise unless `shape` is non-empty and has at least two dimensions."""
    if len(shape) < 2 and 0 not in shape:
        raise PatchfoldError(
            f"Expected a 2-D array of rows and features, but {name} is {len(shape)}-D, of shape {shape}. "
            "Reshape your data: (1, -1) for a single row, (-1, 1) for a single feature."
        )
    if 0 in shape:
        raise PatchfoldError(f"Nothing to read: {name} is empty, of shape {shape}. Give it at least one row.")


def check_file_size(file: object, size: int, expected_size: int) -> None:
    """Raise if `file`, of `size` bytes, is shorter than `expected_size`."""
    if size < expected_size:
        raise PatchfoldError(
            f"{file} is truncated: it has {size:,} of {expected_size:,} bytes. Copy or save it again."
        )


class MemorySource(Source):
    """A 2-D NumPy array."""

    def __init__(self, rows: np.ndarray) -> None:
        check_shape(rows.shape, self.name)
        self.n_rows, self.n_features = rows.shape
        self.dtype = get_working_dtype(rows.dtype, self.name)
        self._rows = rows

    def read(self, start: int, stop: int) -> np.ndarray:
        return to_c_contiguous(self._rows[start:stop], self.dtype)

    def fingerprint(self) -> str:
        return self.hash_rows()


class ArraySource(Source):
    """An array in any format, read box by box."""

    def __init__(self, array_info: ArrayInfo, feature_axis: int = -1, location: str | None = None) -> None:
        self.location = location
        shape, itemsize = array_info.array.shape, array_info.array.dtype.itemsize
        check_shape(shape, self.name)
        self._array_info, self._feature_axis = array_info, feature_axis % len(shape)
        self._row_shape = shape[: self._feature_axis] + shape[self._feature_axis + 1 :]
        self._decoder = CfDecoder.from_attrs(array_info.array.dtype, array_info.attrs, self.name)
        self.n_rows, self.n_features = math.prod(self._row_shape), shape[self._feature_axis]
        self.dtype = self._decoder.dtype
        self._slab_bytes = self._chunk_bytes = 0
        if array_info.chunks:
            row_chunks = array_info.chunks[: self._feature_axis] + array_info.chunks[self._feature_axis + 1 :]
            outer_axis = next((axis for axis, size in enumerate(row_chunks) if size > 1), len(row_chunks) - 1)
            self.chunk_rows = min(
                self.n_rows, row_chunks[outer_axis] * math.prod(self._row_shape[outer_axis + 1 :])
            )
            self._chunk_bytes = math.prod(array_info.chunks) * itemsize
            self._slab_bytes = self.chunk_rows * self.n_features * itemsize
            # Decoding needs two copies of a chunk, plus the slab if it has several chunks and stays in memory.
            is_slab_in_memory = self._chunk_bytes != self._slab_bytes <= MAX_IN_MEMORY_SLAB_BYTES
            self.read_bytes = 2 * self._chunk_bytes + is_slab_in_memory * self._slab_bytes
        # A chunk is streamed only above 128 MiB, Dask's default chunk size.
        can_stream = getattr(array_info.array, "can_stream", False)
        self._is_streamed = can_stream and self._chunk_bytes > 2 * MAX_IN_MEMORY_SLAB_BYTES
        if self._is_streamed:
            self.read_bytes = MAX_IN_MEMORY_SLAB_BYTES // 2
        self._cache_key = os.urandom(16)
        weakref.finalize(self, chunk_cache.evict_shared_caches, self._cache_key)

    def fingerprint(self) -> str:
        compute_fingerprint = self._array_info.fingerprint
        return f"{compute_fingerprint()}-{self._feature_axis}" if compute_fingerprint else self.hash_rows()

    def read(self, start: int, stop: int) -> np.ndarray:
        array = self._get_cached_slab(start) if self._is_streamed else self._array_info.array
        return self._decoder(self._read_stored_rows(array, start, stop))

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        max_block_rows = max(1, max_bytes // (self.n_features * self.dtype.itemsize))
        if max_block_rows >= self.chunk_rows:
            yield from super().iter_blocks(start, stop, max_bytes)
            return
        for slab_start in range(start - start % self.chunk_rows, stop, self.chunk_rows):
            overlap_start, overlap_stop = max(slab_start, start), min(slab_start + self.chunk_rows, stop)
            # Blocks are of equal size: a short last one would be inefficient to transform.
            block_rows = math.ceil(
                (overlap_stop - overlap_start) / math.ceil((overlap_stop - overlap_start) / max_block_rows)
            )
            block_ranges = [
                (block_start, min(block_start + block_rows, overlap_stop))
                for block_start in range(overlap_start, overlap_stop, block_rows)
            ]
            is_single_chunk = (
                self._slab_bytes <= self._chunk_bytes and 2 * (overlap_stop - overlap_start) > self.chunk_rows
            )
            if (is_single_chunk and not self._is_streamed) or self._slab_bytes <= MAX_IN_MEMORY_SLAB_BYTES:
                slab = self._read_stored_rows(self._array_info.array, overlap_start, overlap_stop)
                for block_start, block_stop in block_ranges:
                    block = self._decoder(slab[block_start - overlap_start : block_stop - overlap_start])
                    # A view would keep this slab alive while the next one is read.
                    must_copy = block_stop == overlap_stop and self._slab_bytes > MAX_IN_MEMORY_SLAB_BYTES
                    yield block.copy() if must_copy else block
                del slab, block
            else:
                cached_slab = self._get_cached_slab(slab_start)
                for block_start, block_stop in block_ranges:
                    yield self._decoder(self._read_stored_rows(cached_slab, block_start, block_stop))

    def _get_cached_slab(self, row: int) -> chunk_cache.ChunkCache:
        """Return the temporary-file cache of the slab that contains `row`."""
        array, chunks = self._array_info.array, self._array_info.chunks
        create_cache = partial(chunk_cache.ChunkCache, array, chunks or array.shape, self._is_streamed)
        return chunk_cache.get_shared_cache(self._cache_key, row // self.chunk_rows, create_cache)

    def _read_stored_rows(self, array: Sliceable, start: int, stop: int) -> np.ndarray:
        """Read undecoded values of shape (stop - start, n_features) from `array`."""
        blocks = []
        with translate_read_errors(f"rows {start} to {stop} of {self.name}"):
            for box in iter_range_boxes(self._row_shape, start, stop):
                values = array[
                    (*box[: self._feature_axis], slice(0, self.n_features), *box[self._feature_axis :])
                ]
                blocks.append(
                    np.moveaxis(np.asarray(values), self._feature_axis, -1).reshape(-1, self.n_features)
                )
        if len(blocks) == 1:
            return blocks[0]
        return np.concatenate(blocks) if blocks else np.empty((0, self.n_features), array.dtype)
