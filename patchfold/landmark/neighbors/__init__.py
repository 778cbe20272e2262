"""k-nearest-neighbor search: the choice of a back end for the fit, and of an index for new rows."""

from dataclasses import dataclass, replace

import numpy as np

from patchfold.landmark.neighbors.backends import BACKENDS, MAX_EXACT_POINTS, TARGET_RECALL
from patchfold.landmark.neighbors.index import (
    NeighborIndex,
    compute_squared_distances,
    drop_self_neighbors,
    search_brute_force,
)
from patchfold.landmark.neighbors.inverted_file import InvertedFile
from patchfold.landmark.neighbors.metric_index import build_exact_index, find_exact_neighbors
from patchfold.landmark.neighbors.metrics import is_euclidean
from patchfold.landmark.neighbors.neighborhoods import Neighborhoods
from patchfold.landmark.neighbors.projected_index import train_fastest_index

__all__ = [
    "NeighborIndex",
    "NeighborSearch",
    "Neighborhoods",
    "build_exact_index",
    "compute_euclidean_knn_graph",
    "compute_exact_knn_graph",
    "drop_self_neighbors",
    "find_exact_neighbors",
]

_TRAINING_QUERIES_PER_CELL = 160
#: Up to this many landmarks, learned candidate lists are faster than an inverted file.
_MAX_CANDIDATE_LIST_POINTS = 8192
#: An exact search of fewer multiply-adds is preferred to a low-recall k-NN graph.
_MAX_EXACT_GRAPH_COST = 4e9
#: An exact search of this many multiply-adds takes about a second.
_MAX_EXACT_COST = 1e11
#: The target recall of a low-recall index, and its limit on the mean number of points that a query scans.
_LOW_RECALL, _MAX_SCANNED_POINTS = 0.9, 3000


def compute_exact_knn_graph(points: np.ndarray, k: int, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and squared `metric` distances (n_points, k) of each point's neighbors, excluding itself."""
    return drop_self_neighbors(*find_exact_neighbors(metric, points, points, k + 1))


def compute_euclidean_knn_graph(points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `compute_exact_knn_graph` in the Euclidean metric."""
    return compute_exact_knn_graph(points, k, "euclidean")


@dataclass(frozen=True)
class NeighborSearch:
    """The settings of a neighbor search, and the one place where a back end or an index type is chosen."""

    metric: str = "euclidean"
    backend: str = "auto"  #: or a key of BACKENDS
    seed: int = 0

    def compute_knn_graph(self, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and squared distances (n_points, k) of each point's neighbors, excluding itself."""
        return drop_self_neighbors(*self.find_neighbors(None, points, k + 1))

    def find_neighbors(
        self, queries: np.ndarray | None, points: np.ndarray, k: int, n_threads: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `k` nearest `points` of each query, or of each point if `queries` is None. See `SearchBackend`."""
        backend = self.resolve_backend(len(points if queries is None else queries), points, k).backend
        return BACKENDS[backend](queries, points, k, metric=self.metric, seed=self.seed, n_threads=n_threads)

    def resolve_backend(self, n_queries: int, points: np.ndarray, k: int) -> NeighborSearch:
        """Replace "auto" with the fastest back end for `n_queries` queries among `points`, compile time included."""
        if self.backend != "auto":
            return self
        if (exact_cost := n_queries * points.size) <= _MAX_EXACT_COST:
            return replace(self, backend="exact")
        if not is_euclidean(self.metric):
            return replace(self, backend="nndescent")
        pruned_cost = exact_cost * _estimate_scanned_fraction(points, k)
        return replace(self, backend="inverted" if pruned_cost > _MAX_EXACT_COST else "exact")

    def build_index_and_graph(
        self, points: np.ndarray, k: int
    ) -> tuple[NeighborIndex, np.ndarray, np.ndarray]:
        """Return `build_low_recall_index(points)`, and the indices and squared distances of its k-NN graph."""
        index = self.build_low_recall_index(points, min(k, 10))
        if not isinstance(index, InvertedFile):
            return index, *self.compute_knn_graph(points, k)
        n_stored_neighbors = max(k, 11) + 1
        if self.backend == "nndescent" or len(points) * points.size < _MAX_EXACT_GRAPH_COST:
            indices, squared_distances = self.find_neighbors(None, points, n_stored_neighbors)
        else:
            indices, squared_distances = index.query_self(n_stored_neighbors)
        graph = drop_self_neighbors(indices[:, : k + 1], squared_distances[:, : k + 1])
        return index.with_graph(indices, squared_distances), *graph

    def build_low_recall_index(self, points: np.ndarray, k: int) -> NeighborIndex:
        """Return an index that finds about 90% of the `k` nearest `points`, at a bounded cost per query."""
        if self.backend == "exact" or not is_euclidean(self.metric) or len(points) <= MAX_EXACT_POINTS:
            return build_exact_index(points, self.metric)
        return InvertedFile.build(points, k, _LOW_RECALL, _MAX_SCANNED_POINTS)

    def build_index(self, landmarks: np.ndarray, rows: np.ndarray, k: int) -> NeighborIndex:
        """Return an index of `landmarks` for the `k` nearest neighbors of queries distributed like `rows`.

        pynndescent only trains the candidate lists: its own results depend on the batch when distances tie.
        """
        if (
            self.backend == "auto"
            and is_euclidean(self.metric)
            and len(landmarks) > _MAX_CANDIDATE_LIST_POINTS
        ):
            return InvertedFile.build(landmarks, k, TARGET_RECALL)
        index = build_exact_index(landmarks, self.metric)
        if self.backend == "exact" or len(index.centroids) == 1:
            return index
        training_queries = rows[:: max(1, len(rows) // (_TRAINING_QUERIES_PER_CELL * len(index.centroids)))]
        # With few rows per landmark, a row's nearest is itself or its own centroid, unlike a new row's: skip it.
        n_skipped = int(len(rows) < 4 * len(landmarks))
        k = max(k, 12 * n_skipped)
        n_candidates = min(3 * k + 8, len(landmarks))
        if n_candidates <= k + n_skipped:
            return index
        train_index = train_fastest_index if is_euclidean(self.metric) else type(index).train_candidate_lists
        neighbor_indices = self.find_neighbors(training_queries, landmarks, n_candidates)[0][:, n_skipped:]
        return train_index(index, training_queries, neighbor_indices, k)


def _estimate_scanned_fraction(points: np.ndarray, k: int) -> float:
    """Estimate the fraction of `points` that the exact search cannot prune by the triangle inequality."""
    index = NeighborIndex.from_points(points)
    queries = points[:: -(-len(points) // 128)]
    centroid_distances = np.sqrt(compute_squared_distances(queries, index.centroids))
    kth_distances = np.sqrt(search_brute_force(queries, points, min(k + 1, len(points)))[1][:, -1:])
    return float(
        np.mean(centroid_distances - centroid_distances.min(axis=1, keepdims=True) < 2 * kth_distances)
    )
