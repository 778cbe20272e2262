"""Sliding windows over the rows of a time series, as a source that builds them on each read.

The input's rows are called samples here, to distinguish them from the windows, which become the store's rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

from patchfold.errors import PatchfoldError, UsageError
from patchfold.schema import FEATURE_ROLES, Schema
from patchfold.storage.sources.base import TEXT_DTYPE, ReadOptions, Source
from patchfold.storage.sources.composite import cast_column

#: Samples are read in blocks of at most this many bytes, and at most this many rows.
_BLOCK_BYTES, _MAX_BLOCK_ROWS = 8 << 20, 1 << 16


@dataclass(frozen=True)
class WindowTails:
    """The state that the next batch's windows depend on: each series' length and its last `window - 1` samples."""

    series_ids: np.ndarray  #: text of shape (n_series,)
    sample_counts: np.ndarray  #: shape (n_series,)
    #: Shape (sum(min(sample_counts, window - 1)), n_sample_features), grouped by series, oldest first.
    samples: np.ndarray

    @classmethod
    def create_empty(cls, source: Source) -> Self:
        """Return the state before the first sample of `source`."""
        return cls(
            np.empty(0, TEXT_DTYPE), np.empty(0, np.int64), np.empty((0, source.n_features), source.dtype)
        )


def get_sample_options(options: ReadOptions) -> ReadOptions:
    """Validate the window options, and return the `options` with which readers open the samples."""
    for name in ("window", "stride"):
        value = getattr(options, name)
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or value < 1):
            raise UsageError(f"`{name}` must be a positive integer, not {value!r}.")
    if options.window is None:
        for name in ("stride", "series"):
            if getattr(options, name) is not None:
                raise UsageError(f"`{name}` applies to sliding windows. Pass `window` too, or leave it out.")
        return options
    if options.primary_key:
        raise UsageError(
            "`primary_key` cannot be combined with `window`, because updating a row would change every window "
            "that contains it. Leave out `primary_key`: replayed files are still skipped."
        )
    keep = options.keep or ()
    if options.series is not None and options.series not in keep and options.metadata is None:
        options = replace(options, keep=(*keep, options.series))
    return replace(options, schema=_set_window(options.schema, None))


def get_sample_features(
    feature_names: Sequence[str] | None, n_features: int, window: int | None
) -> tuple[Sequence[str] | None, int]:
    """Return the feature names and the feature count of the samples, given those of their windows."""
    if window is None:
        return feature_names, n_features
    names = feature_names and tuple(name.removesuffix("@0") for name in feature_names[window - 1 :: window])
    return names, n_features // window


def get_samples(source: Source) -> Source:
    """Return the samples of a windowed `source`, and any other source unchanged."""
    return source.samples if isinstance(source, WindowedSource) else source


def open_windows(samples: Source, options: ReadOptions) -> Source:
    """Return the windows that `options` define over a whole input, or `samples` if they define none."""
    get_sample_options(options)
    if options.window is None:
        return samples
    windows = WindowedSource(samples, options, WindowTails.create_empty(samples))
    if not windows.n_rows:
        raise PatchfoldError(
            f"`window={options.window}` needs that many consecutive rows, but the longest series of "
            f"{samples.name} has {windows.compute_tails().sample_counts.max():,}. Use a longer input, or embed "
            "with a smaller `window`."
        )
    return windows


def _set_window(schema: Schema | None, window: int | None) -> Schema | None:
    """Return `schema` with `window` set on each feature column, and cleared on the others."""
    if schema is None:
        return None
    columns = {
        name: replace(column, window=window if column.role in FEATURE_ROLES else None)
        for name, column in schema.columns.items()
    }
    return replace(schema, columns=columns)


class WindowedSource(Source):
    """The windows that end in `samples`, ordered by their last sample, whose metadata they carry.

    `tails` hold the samples that precede the input. Feature `i * window + j` is feature `i` of a window's sample `j`.

    A *sample index* addresses `samples`, or `tails.samples` from the end if it is negative. A *rank* is a position
    in the sequence of all samples sorted by series, in which each window is a contiguous range. With one series
    the two differ by a constant, and no index is built.
    """

    def __init__(self, samples: Source, options: ReadOptions, tails: WindowTails) -> None:
        assert options.window is not None
        if samples.grid is not None:
            raise UsageError(
                f"`window` slides over the rows of a table or a 2-D array, but {samples.name} is a cube with "
                f"dimensions {samples.grid.dims}. Reshape it to (time, features), or leave out `window`."
            )
        self.samples, self._tails = samples, tails
        self._window, self._stride, self._series = options.window, options.stride or 1, options.series
        self.n_features = samples.n_features * self._window
        self.dtype = np.result_type(samples.dtype, tails.samples.dtype)
        self.metadata_dtypes, self.label_column = samples.metadata_dtypes, samples.label_column
        self.utc_columns = samples.utc_columns
        self.schema = _set_window(samples.schema, self._window)
        self.feature_names = samples.feature_names and self._name_features(samples.feature_names)
        self.missing_features = self._name_features(samples.missing_features)
        if all(part.location for part in samples.parts):
            self.location = samples.parts[0].location
        sample_bytes = samples.n_features * samples.dtype.itemsize
        self._block_rows = min(max(_BLOCK_BYTES // sample_bytes, 1), _MAX_BLOCK_ROWS)
        self.read_bytes = samples.read_bytes + self._block_rows * sample_bytes
        self._indices_by_rank: np.ndarray | None = None
        self._end_ranks: np.ndarray | range
        if self._series is None:
            self._index_single_series()
        else:
            self._index_series(self._series)
        self.n_rows = len(self._end_ranks)

    @property
    def is_initial(self) -> bool:
        """True if no samples precede the input."""
        return not len(self._tails.series_ids)

    def _name_features(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(f"{name}@{lag}" for name in names for lag in range(1 - self._window, 1))

    def _index_single_series(self) -> None:
        """Set the window ends and the series table when all samples form one series."""
        previous_count, tail_length = int(self._tails.sample_counts.sum()), len(self._tails.samples)
        first_end = self._window - 1 - previous_count
        first_end = first_end if first_end >= 0 else first_end % self._stride
        rank_count = tail_length + self.samples.n_rows
        self._end_ranks = range(tail_length + first_end, rank_count, self._stride)
        self._series_ids = np.array([""], TEXT_DTYPE)
        self._sample_counts = np.array([previous_count + self.samples.n_rows])
        self._stop_ranks = np.array([rank_count])

    def _index_series(self, column: str) -> None:
        """Sort the samples by the id in `column`, and set the window ends and the series table."""
        if column not in self.samples.metadata_dtypes:
            raise PatchfoldError(
                f"`series` names the column {column!r}, which {self.samples.name} lacks. Add it to the input."
            )
        tails, n_samples = self._tails, self.samples.n_rows
        tail_length, index_dtype = len(tails.samples), np.min_scalar_type(-len(tails.samples) - n_samples - 1)
        code_by_id = {series_id: code for code, series_id in enumerate(tails.series_ids.tolist())}
        codes = np.empty(tail_length + n_samples, np.uint32)
        tail_lengths = np.minimum(tails.sample_counts, self._window - 1)
        codes[:tail_length] = np.repeat(np.arange(len(code_by_id)), tail_lengths)
        for start in range(0, n_samples, _MAX_BLOCK_ROWS):
            values = self.samples.read_metadata_columns(start, min(start + _MAX_BLOCK_ROWS, n_samples))[
                column
            ]
            # Ids are compared as text, so that 7 and 7.0 in two batches are one series.
            codes[tail_length + start :][: len(values)] = [
                code_by_id.setdefault(series_id, len(code_by_id))
                for series_id in cast_column(values, TEXT_DTYPE).tolist()
            ]
        lengths = np.bincount(codes, minlength=len(code_by_id))
        self._series_ids, self._stop_ranks = np.array(list(code_by_id), TEXT_DTYPE), lengths.cumsum()
        self._sample_counts = lengths.copy()
        self._sample_counts[: len(tail_lengths)] += tails.sample_counts - tail_lengths
        self._indices_by_rank = np.argsort(codes, kind="stable").astype(index_dtype)
        ranks = np.empty(len(codes), index_dtype)
        ranks[self._indices_by_rank] = np.arange(len(codes), dtype=index_dtype)
        self._indices_by_rank -= tail_length
        # The rank at which each series' first window would end, if the ranks included its whole history.
        first_end_ranks = self._stop_ranks - self._sample_counts + self._window - 1
        end_ranks = [ranks[:0]]
        for start in range(tail_length, len(codes), _MAX_BLOCK_ROWS):
            block = slice(start, start + _MAX_BLOCK_ROWS)
            offsets = ranks[block] - first_end_ranks[codes[block]]
            end_ranks.append(ranks[block][(offsets >= 0) & (offsets % self._stride == 0)])
        self._end_ranks = np.concatenate(end_ranks)

    def _get_end_ranks(self, start: int, stop: int) -> np.ndarray:
        ranks = self._end_ranks[start:stop]
        return (
            np.arange(ranks.start, ranks.stop, ranks.step) if isinstance(ranks, range) else ranks.astype(int)
        )

    def _get_sample_indices(self, ranks: np.ndarray) -> np.ndarray:
        if self._indices_by_rank is None:
            return ranks - len(self._tails.samples)
        return self._indices_by_rank[ranks].astype(int)

    def _map_blocks[T](self, read: Callable[[int, int, slice], T], sorted_indices: np.ndarray) -> list[T]:
        """Call `read(start, stop, positions)` for each block of samples that holds `sorted_indices[positions]`."""
        results, position = [], int(sorted_indices.searchsorted(0))
        while position < len(sorted_indices):
            start = int(sorted_indices[position])
            next_position = int(sorted_indices.searchsorted(start + self._block_rows))
            stop = int(sorted_indices[next_position - 1]) + 1
            results.append(read(start, stop, slice(position, next_position)))
            position = next_position
        return results

    def _read_ranks(self, ranks: np.ndarray) -> np.ndarray:
        """Return the samples at `ranks`, with shape (len(ranks), n_sample_features)."""
        indices = self._get_sample_indices(ranks)
        values = np.empty((len(indices), self.samples.n_features), self.dtype)
        values[indices < 0] = self._tails.samples[indices[indices < 0]]
        order = np.argsort(indices, kind="stable")
        indices = indices[order]

        def copy_block(start: int, stop: int, positions: slice) -> None:
            values[order[positions]] = self.samples.read(start, stop)[indices[positions] - start]

        self._map_blocks(copy_block, indices)
        return values

    def read(self, start: int, stop: int) -> np.ndarray:
        end_ranks = self._get_end_ranks(start, stop)
        if not len(end_ranks):
            return np.empty((0, self.n_features), self.dtype)
        # Overlapping windows share samples, so each window adds only the ranks after the previous window's end.
        sorted_ends = np.sort(end_ranks)
        added_counts = np.minimum(np.diff(sorted_ends, prepend=sorted_ends[0] - self._window), self._window)
        ranks = _concatenate_ranges(sorted_ends + 1, added_counts)
        windows = sliding_window_view(self._read_ranks(ranks), self._window, axis=0)
        return windows[ranks.searchsorted(end_ranks) - self._window + 1].reshape(len(end_ranks), -1)

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        if not self.metadata_dtypes:
            return {}
        indices = self._get_sample_indices(self._get_end_ranks(start, stop))

        def select_block(block_start: int, block_stop: int, positions: slice) -> dict[str, np.ndarray]:
            columns = self.samples.read_metadata_columns(block_start, block_stop)
            return {name: values[indices[positions] - block_start] for name, values in columns.items()}

        blocks = self._map_blocks(select_block, indices)
        return {
            name: np.concatenate([np.empty(0, dtype), *(block[name] for block in blocks)])
            for name, dtype in self.metadata_dtypes.items()
        }

    def compute_tails(self) -> WindowTails:
        """Return the state after the last sample."""
        ranks = _concatenate_ranges(self._stop_ranks, np.minimum(self._sample_counts, self._window - 1))
        return WindowTails(self._series_ids, self._sample_counts, self._read_ranks(ranks))

    def fingerprint(self) -> str:
        description = (self.samples.fingerprint(), self._window, self._stride, self._series)
        digest = xxhash.xxh3_128(repr(description).encode())
        digest.update(self._tails.sample_counts.tobytes() + self._tails.samples.tobytes())
        return digest.hexdigest()


def _concatenate_ranges(stops: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(stop - length, stop)` for each pair of `stops` and `lengths`."""
    return np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)
