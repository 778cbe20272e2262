"""Counting, sampling and gathering a store's rows, one chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchfold.storage.exports.column_reader import read_rows
from patchfold.storage.store.array_layout import DELETED, EMBEDDED
from patchfold.storage.store.store import StoreGroup

#: Returns one value for each row in [start, stop).
RowReader = Callable[[int, int], np.ndarray]
#: Sample size for choosing a viewport or the limits of a colormap.
SAMPLE_ROWS = 100_000
MAX_TEXT_LENGTH = 2000  #: characters


def create_reader(store: StoreGroup, array_name: str) -> RowReader:
    """Return a reader for `array_name`. It truncates text to `MAX_TEXT_LENGTH`, which bounds a sample's memory."""

    def read(start: int, stop: int) -> np.ndarray:
        values = read_rows(store, array_name, start, stop)
        if values.dtype == object and max(map(len, values), default=0) > MAX_TEXT_LENGTH:
            values[:] = [
                text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…" for text in values
            ]
        return values

    return read


def iter_chunk_ranges(store: StoreGroup) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) row range of each chunk."""
    for start in range(0, store.n_rows, store.chunk_rows):
        yield start, min(start + store.chunk_rows, store.n_rows)


def gather_rows(store: StoreGroup, read: RowReader, row_indices: np.ndarray) -> np.ndarray:
    """Return the values that `read` gives for the sorted `row_indices`."""
    parts = [read(0, 0)] if not len(row_indices) else []
    for start, stop in iter_chunk_ranges(store):
        if len(chunk_indices := row_indices[slice(*np.searchsorted(row_indices, [start, stop]))]):
            parts.append(read(start, stop)[chunk_indices - start])
    return np.concatenate(parts)


def sample_uniformly(n_rows: int, size: int = SAMPLE_ROWS) -> np.ndarray:
    """Return up to `size` distinct indices below `n_rows`, sorted. The seed is fixed."""
    if n_rows <= size:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False, shuffle=False))


def sample_remaining_rows(store: StoreGroup) -> np.ndarray:
    """Return the indices of a uniform sample of the rows that are not deleted, sorted."""
    row_indices = sample_uniformly(store.n_rows)
    return row_indices[store.take_rows("status", row_indices) != DELETED]


class Strata(NamedTuple):
    """A partition of the embedded rows, with the row count of each stratum."""

    read: RowReader  #: returns each row's stratum index; -1 denotes the last
    counts: np.ndarray

    @classmethod
    def from_reader(cls, store: StoreGroup, read: RowReader, n_strata: int) -> Strata:
        counts = np.zeros(n_strata, np.int64)
        for row_range in iter_chunk_ranges(store):
            codes = read(*row_range)[store.read("status", *row_range) == EMBEDDED]
            counts += np.bincount(codes.astype(np.intp) + 1, minlength=n_strata + 1)[1:]
            counts[-1] += np.count_nonzero(codes < 0)
        return cls(read, counts)


def sample_stratified(store: StoreGroup, stratifications: Sequence[Strata], size: int) -> np.ndarray:
    """Return the indices of up to `size` embedded rows, ordered so that every prefix is also such a sample.

    Each of `stratifications` has equal weight, as has each stratum within one, so rare strata are kept in full. This
    is sequential Poisson sampling: it selects the rows with the smallest u / weight, for uniform u.
    """
    weights = [
        1 / (np.maximum(strata.counts, 1) * max(np.count_nonzero(strata.counts), 1))
        for strata in stratifications
    ]
    rng, key_threshold = np.random.default_rng(0), np.inf
    row_indices, keys = [np.empty(0, np.int64)], [np.empty(0)]
    for start, stop in iter_chunk_ranges(store):
        row_weights = sum(
            stratum_weights[strata.read(start, stop)]
            for stratum_weights, strata in zip(weights, stratifications, strict=True)
        )
        chunk_keys = rng.random(stop - start) / row_weights
        selected_indices = np.flatnonzero(
            (chunk_keys < key_threshold) & (store.read("status", start, stop) == EMBEDDED)
        )
        row_indices.append(start + selected_indices)
        keys.append(chunk_keys[selected_indices])
        if sum(map(len, keys)) > 2 * size:
            all_keys = np.concatenate(keys)
            key_threshold = np.partition(all_keys, size)[size]
            row_indices = [np.concatenate(row_indices)[all_keys < key_threshold]]
            keys = [all_keys[all_keys < key_threshold]]
    return np.concatenate(row_indices)[np.argsort(np.concatenate(keys))[:size]]
