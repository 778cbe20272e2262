"""The synthetic input of `patchfold demo`."""

import numpy as np

from patchfold.storage.fs.location import resolve_location
from patchfold.storage.sources import Source
from patchfold.storage.store.store import StoreGroup

_FINGERPRINT = "demo swiss roll"


class SwissRoll(Source):
    """A noisy Swiss roll, generated chunk by chunk, with each row's true angle as a metadata column."""

    n_features, dtype, chunk_rows = 3, np.dtype(np.float32), 1 << 16

    def __init__(self, n_rows: int) -> None:
        self.n_rows, self.metadata_dtypes = n_rows, {"angle": self.dtype}

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(self._generate_rows(start, stop)[:, :3])

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        return {"angle": self._generate_rows(start, stop)[:, 3]}

    def fingerprint(self) -> str:
        return _FINGERPRINT

    def _generate_rows(self, start: int, stop: int) -> np.ndarray:
        chunks = [
            self._generate_chunk(index)
            for index in range(start // self.chunk_rows, stop // self.chunk_rows + 1)
        ]
        return np.concatenate(chunks, dtype=self.dtype)[start % self.chunk_rows :][: stop - start]

    def _generate_chunk(self, index: int) -> np.ndarray:
        rng = np.random.default_rng(index)
        angle, height = rng.uniform((1.5 * np.pi, 0), (4.5 * np.pi, 21), (self.chunk_rows, 2)).T
        points = np.column_stack([angle * np.cos(angle), height, angle * np.sin(angle)])
        return np.column_stack([points + rng.normal(0, 0.1, points.shape), angle])


def is_demo_store(url: str) -> bool:
    """Return whether a demo wrote the store at `url`, in which case another demo may replace it."""
    location = resolve_location(url)
    store = StoreGroup.open_if_exists(location)
    return store is not None and store.attrs.sources[0]["fingerprint"] == _FINGERPRINT
