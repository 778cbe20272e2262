"""Temporary-file caches of decoded chunks, for inputs that are costly to decode twice and too large for memory."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.storage.sources.boxes import Box, Shape, get_box_shape, iter_chunk_overlaps, read_box

_MAX_CACHED_BANDS = 2
_band_cache: dict[tuple[Hashable, int], ChunkCache] = {}
_band_cache_lock = threading.RLock()


class SpillFile:
    """A thread-safe temporary file of arrays. It is unlinked, so a killed process leaves nothing behind."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(4 << 20, prefix="patchfold-")  # noqa: SIM115
        self.lock = threading.RLock()
        weakref.finalize(self, self.file.close)

    def write_array(self, values: np.ndarray) -> SpilledArray:
        """Append `values` to the file and return a handle that reads them back."""
        values = np.ascontiguousarray(values)
        with self.lock:
            try:
                if values.nbytes > 4 << 20:
                    self.file.rollover()
                offset = self.file.seek(0, 2)
                self.file.write(values.view(np.uint8).data)
                self.file.flush()
            except OSError as error:
                raise PatchfoldError(
                    f"Cannot write a working copy of the input in {tempfile.gettempdir()}: "
                    f"{error.strerror or error}. Set TMPDIR to a directory with more free space."
                ) from error
        return SpilledArray(self, offset, values.shape, values.dtype)


@dataclass(frozen=True)
class SpilledArray:
    """An array in a SpillFile."""

    spill_file: SpillFile
    offset: int
    shape: Shape
    dtype: np.dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        with self.spill_file.lock:
            return read_box(self.spill_file.file, self.offset, self.shape, self.dtype, box)


class ChunkCache:
    """A chunked array whose chunks are decoded on first access, one at a time, into a SpillFile."""

    def __init__(self, array: Any, chunks: Shape, streamed: bool) -> None:
        """Wrap `array`. If `streamed`, `array.stream(index)` yields a chunk's bytes in blocks, to bound memory."""
        self._streamed = streamed
        self.shape, self.dtype = array.shape, array.dtype
        self._array, self._chunks, self._spill_file = array, chunks, SpillFile()
        self._spilled_chunks: dict[Shape, SpilledArray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached chunks."""
        return ChunkCache, (self._array, self._chunks, self._streamed)

    def __getitem__(self, box: Box) -> np.ndarray:
        values = np.empty(get_box_shape(box), self.dtype)
        for index, chunk_slices, box_slices in iter_chunk_overlaps(box, self._chunks):
            values[box_slices] = self._get_chunk(index)[chunk_slices]
        return values

    def _get_chunk(self, index: Shape) -> SpilledArray:
        with self._spill_file.lock:
            if index not in self._spilled_chunks and self._streamed:
                offsets = [self._spill_file.write_array(block).offset for block in self._array.stream(index)]
                self._spilled_chunks[index] = SpilledArray(
                    self._spill_file, offsets[0], self._chunks, self.dtype
                )
            elif index not in self._spilled_chunks:
                axes = zip(index, self._chunks, self.shape, strict=True)
                box = tuple(slice(i * size, min((i + 1) * size, length)) for i, size, length in axes)
                self._spilled_chunks[index] = self._spill_file.write_array(
                    np.asarray(self._array[box], self.dtype)
                )
            return self._spilled_chunks[index]


def get_shared_cache(owner: Hashable, band: int, create_cache: Callable[[], ChunkCache]) -> ChunkCache:
    """Return the process-wide cache of one `band` of `owner`'s chunks, evicting the least recently used."""
    with _band_cache_lock:
        key = owner, band
        cache = _band_cache[key] = _band_cache.pop(key) if key in _band_cache else create_cache()
        for evicted_key in list(_band_cache)[:-_MAX_CACHED_BANDS]:
            _band_cache.pop(evicted_key, None)
        return cache


def evict_shared_caches(owner: Hashable) -> None:
    """Drop every cached band of `owner`."""
    with _band_cache_lock:
        for key in [key for key in _band_cache if key[0] == owner]:
            _band_cache.pop(key, None)
