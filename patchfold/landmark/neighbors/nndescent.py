"""The pynndescent back end, whose results are validated before use."""

import logging
import sys
import threading
import warnings

import numba
import numpy as np

from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.neighbors.metric_index import find_exact_neighbors
from patchfold.landmark.neighbors.metrics import is_euclidean

_MIN_GRAPH_DEGREE = 24  # with a lower degree, NN-descent converges before it finds the true neighbors
_RECALL_SAMPLE_SIZE, _MIN_RECALL = 128, 0.97
_nndescent_lock = threading.Lock()  # its parallel kernels abort or give wrong results in concurrent calls


def search_nndescent(
    queries: np.ndarray | None, points: np.ndarray, k: int, *, metric: str, seed: int, n_threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Search with pynndescent. The result depends on `seed` and `n_threads`.

    If the recall on a sample of the queries is too low, retry with twice the graph degree, then search exactly.
    """
    points = as_kernel_array(points)
    is_self_join = queries is None
    queries = points if queries is None else as_kernel_array(queries)
    degree = max(k, _MIN_GRAPH_DEGREE) if is_self_join else _MIN_GRAPH_DEGREE
    if len(points) <= 2 * max(k, degree):
        return find_exact_neighbors(metric, queries, points, k)
    sample = slice(None, None, -(-len(queries) // _RECALL_SAMPLE_SIZE))
    true_squared_distances = find_exact_neighbors(metric, queries[sample], points, k)[1]
    for degree_factor in (1, 2):
        with _nndescent_lock, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to correctly find")  # such rows are searched again
            index = _import_nndescent()(
                points,
                metric="euclidean" if is_euclidean(metric) else metric,
                n_neighbors=degree_factor * degree,
                random_state=seed,
                n_jobs=min(n_threads, numba.config.NUMBA_NUM_THREADS),  # Numba's pool cannot grow
                progressive_build=False,
            )
            indices, distances = index.neighbor_graph if is_self_join else index.query(queries, k)
            del index
        indices, squared_distances = repair_neighbors(
            metric, queries, points, indices[:, :k], distances[:, :k] ** 2
        )
        if compute_recall(squared_distances[sample], true_squared_distances) >= _MIN_RECALL:
            return indices, squared_distances
    return find_exact_neighbors(metric, queries, points, k)


def repair_neighbors(
    metric: str, queries: np.ndarray, points: np.ndarray, indices: np.ndarray, squared_distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sort an approximate result by distance, and redo exactly each query with a missing or repeated neighbor."""
    order = np.lexsort((indices, squared_distances))
    indices = np.take_along_axis(indices, order, 1)
    squared_distances = np.take_along_axis(squared_distances, order, 1)
    sorted_indices = np.sort(indices, axis=1)
    is_invalid = (
        (sorted_indices[:, 0] < 0)
        | (sorted_indices[:, -1] >= len(points))
        | ~np.isfinite(squared_distances).all(axis=1)
    )
    is_invalid |= (np.diff(sorted_indices, axis=1) == 0).any(axis=1)
    if is_invalid.any():
        indices[is_invalid], squared_distances[is_invalid] = find_exact_neighbors(
            metric, queries[is_invalid], points, indices.shape[1]
        )
    return indices.astype(np.int32, copy=False), squared_distances.astype(np.float32, copy=False)


def compute_recall(squared_distances: np.ndarray, true_squared_distances: np.ndarray) -> float:
    """Return the fraction of neighbors no farther than the true k-th one, so that ties count as correct."""
    return float(np.mean(squared_distances <= true_squared_distances[:, -1:] * (1 + 1e-4) + 1e-12))


def _import_nndescent() -> type:
    if "pynndescent" not in sys.modules:
        logging.getLogger("patchfold").info(
            "Loading pynndescent. Its first use compiles for a minute or two."
        )
    from pynndescent import NNDescent

    return NNDescent
