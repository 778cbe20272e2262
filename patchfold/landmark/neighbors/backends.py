"""The back ends of the k-nearest-neighbor search, behind one interface. `NeighborSearch` chooses among them."""

from typing import Protocol

import numpy as np

from patchfold.landmark.neighbors.inverted_file import InvertedFile
from patchfold.landmark.neighbors.metric_index import find_exact_neighbors
from patchfold.landmark.neighbors.metrics import is_euclidean
from patchfold.landmark.neighbors.nndescent import search_nndescent

#: Up to this many points, an inverted file does not repay its construction.
MAX_EXACT_POINTS = 1024
#: The recall that an inverted file is calibrated to.
TARGET_RECALL = 0.985


class SearchBackend(Protocol):
    def __call__(
        self,
        queries: np.ndarray | None,
        points: np.ndarray,
        k: int,
        *,
        metric: str,
        seed: int,
        n_threads: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the `k` nearest `points` of each query or, if `queries` is None, of each point (itself included).

        Return int32 indices and float32 squared distances in `metric`, both of shape (n_queries, k). Each row holds
        distinct indices in order of distance. An approximate back end may miss neighbors, but reports true distances.
        `seed` and `n_threads` are for third-party libraries: the others are deterministic and use `parallel_map`.
        """


def search_exact(
    queries: np.ndarray | None, points: np.ndarray, k: int, *, metric: str, seed: int, n_threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Search exactly, breaking ties by index."""
    return find_exact_neighbors(metric, points if queries is None else queries, points, k)


def search_inverted_file(
    queries: np.ndarray | None, points: np.ndarray, k: int, *, metric: str, seed: int, n_threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Search an inverted file calibrated to TARGET_RECALL, or exactly if `points` or `metric` do not suit one."""
    if len(points) <= max(MAX_EXACT_POINTS, 16 * k) or not is_euclidean(metric):
        return search_exact(queries, points, k, metric=metric, seed=seed, n_threads=n_threads)
    index = InvertedFile.build(points, k, TARGET_RECALL)
    return index.query_self(k) if queries is None else index.query(queries, k)


BACKENDS: dict[str, SearchBackend] = {
    "exact": search_exact,
    "inverted": search_inverted_file,
    "nndescent": search_nndescent,
}
