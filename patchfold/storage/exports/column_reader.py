"""Column reads for exports and figures, which skip the conversion of text to StringDType."""

import numpy as np

from patchfold.storage.sources.arrays.zarr_codecs import decode_chunk
from patchfold.storage.store.store import StoreGroup


def read_rows(store: StoreGroup, name: str, start: int, stop: int) -> np.ndarray:
    """Return rows `start` to `stop` of column `name`, with text as Python strings, which Arrow, Zarr and dicts need."""
    if (dtype := store.arrays[name].dtype).kind != "T" or start == stop:
        return store.read(name, start, stop)
    chunk_rows = store.chunk_rows
    chunk_indices = range(start // chunk_rows, -(-stop // chunk_rows))
    chunks = [decode_chunk(store.read_chunk_bytes(name, index), dtype) for index in chunk_indices]
    return np.concatenate(chunks)[start % chunk_rows :][: stop - start]
