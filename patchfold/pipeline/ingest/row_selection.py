"""Sources that select rows of other sources."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import xxhash

from patchfold.pipeline.ingest.digest import BLOCK_BYTES
from patchfold.storage.sources import Source
from patchfold.storage.sources.composite import SourceWrapper

#: The source index of a segment whose rows are in no source. They are read as NaN.
NO_SOURCE = -1


class RowRange(SourceWrapper):
    """Rows `start` to `stop` of `inner`."""

    def __init__(self, inner: Source, start: int, stop: int) -> None:
        super().__init__(inner)
        self._start, self.n_rows, self.grid = start, stop - start, None

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._inner.read(self._start + start, self._start + stop)

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        return self._inner.iter_blocks(self._start + start, self._start + stop, max_bytes)

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        return self._inner.read_metadata_columns(self._start + start, self._start + stop)

    def fingerprint(self) -> str:
        return f"{self._inner.fingerprint()}:{self._start}:{self.n_rows}"


class RowSelection(SourceWrapper):
    """Rows of `sources` in any order. Metadata columns can be read only if they are alike in all `sources`.

    `segments` has shape (n_segments, 3): the index of a source, its first selected row, and the row count.
    """

    def __init__(self, sources: Sequence[Source], segments: np.ndarray) -> None:
        super().__init__(sources[0])
        self._sources, self._segments = sources, segments
        self._offsets = np.append(0, segments[:, 2].cumsum())
        self.n_rows, self.grid = int(self._offsets[-1]), None
        locations = [part.location for source in sources for part in source.parts]
        self.location = locations[0] if all(locations) else None  # workers can read files themselves
        needs_nan = (segments[:, 0] == NO_SOURCE).any()
        self.dtype = np.result_type(*{source.dtype for source in sources}, np.float32 if needs_nan else bool)
        self.read_bytes = max(source.read_bytes for source in sources)

    def locate_rows(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the source index, and the row index in that source, of each of the rows `start` to `stop`."""
        row_indices = np.arange(start, stop)
        segment_indices = self._offsets.searchsorted(row_indices, "right") - 1
        source_indices, first_rows, _ = self._segments[segment_indices].T
        return source_indices, first_rows + row_indices - self._offsets[segment_indices]

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - start, self.n_features), self.dtype)
        for source, block_start, block_stop, block_indices, output_indices in self._iter_reads(start, stop):
            rows[output_indices] = (
                np.nan if source is None else source.read(block_start, block_stop)[block_indices]
            )
        return rows

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        return Source.iter_blocks(self, start, stop, max_bytes)

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        columns = {name: np.empty(stop - start, dtype) for name, dtype in self.metadata_dtypes.items()}
        for source, block_start, block_stop, block_indices, output_indices in self._iter_reads(start, stop):
            assert source is not None
            for name, values in source.read_metadata_columns(block_start, block_stop).items():
                columns[name][output_indices] = values[block_indices]
        return columns

    def fingerprint(self) -> str:
        fingerprints = " ".join(source.fingerprint() for source in self._sources)
        return xxhash.xxh3_128_hexdigest(fingerprints.encode() + self._segments.tobytes())

    def _iter_reads(
        self, start: int, stop: int
    ) -> Iterator[tuple[Source | None, int, int, np.ndarray, np.ndarray]]:
        """Yield each block to read: its source and bounds, the selected rows in it, and their output indices."""
        source_indices, row_indices = self.locate_rows(start, stop)
        block_indices = row_indices // max(BLOCK_BYTES // (8 * self.n_features), 1)
        order = np.lexsort([block_indices, source_indices])
        is_boundary = (np.diff(block_indices[order]) != 0) | (np.diff(source_indices[order]) != 0)
        for output_indices in np.split(order, np.flatnonzero(is_boundary) + 1) if len(order) else ():
            source_index, selected_rows = source_indices[output_indices[0]], row_indices[output_indices]
            source = None if source_index == NO_SOURCE else self._sources[source_index]
            first_row = int(selected_rows.min())
            yield source, first_row, int(selected_rows.max()) + 1, selected_rows - first_row, output_indices


def encode_segments(row_indices: np.ndarray, source_indices: np.ndarray | int = 0) -> np.ndarray:
    """Run-length encode the rows at `row_indices` of the sources at `source_indices`, for `RowSelection`."""
    source_indices = np.broadcast_to(source_indices, row_indices.shape)
    is_start = np.ones(len(row_indices), bool)
    is_start[1:] = (np.diff(row_indices) != 1) | (np.diff(source_indices) != 0)
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(row_indices))
    return np.column_stack([source_indices[starts], row_indices[starts], lengths]).astype(np.int64)


def iter_parts(source: Source) -> Iterator[tuple[Source, int, Source]]:
    """Yield each part of `source`, its first row, and its rows with the labels and metadata that `source` adds."""
    offsets = np.cumsum([0, *(part.n_rows for part in source.parts)]).tolist()
    for part, (start, stop) in zip(source.parts, pairwise(offsets), strict=True):
        yield part, start, RowRange(source, start, stop)
