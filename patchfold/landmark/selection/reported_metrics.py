"""The quality metrics that a model reports, computed on a few thousand rows regardless of the input size."""

import numpy as np

from patchfold.landmark.graph.adjacency import build_knn_graph
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout, OutOfSampleMapper
from patchfold.landmark.graph.patches import estimate_dimension_from_distances
from patchfold.landmark.neighbors import NeighborIndex, compute_euclidean_knn_graph, compute_exact_knn_graph
from patchfold.landmark.neighbors.index import search_brute_force
from patchfold.landmark.neighbors.metrics import compute_squared_metric_distances, is_euclidean
from patchfold.landmark.numerics.threads import parallel_map
from patchfold.landmark.selection import quality

_MAX_FINE_QUERIES = 320
_MAX_PAIRWISE_ROWS = 1000
_N_GEODESIC_SOURCES = 100


def get_metric_n_neighbors(n_rows: int) -> int:
    """Return the neighborhood size of the quality metrics, which must be below n_rows / 2."""
    return min(quality.DEFAULT_N_NEIGHBORS, (n_rows - 1) // 2)


def compute_summary_metrics(
    rows: np.ndarray,
    embedding: np.ndarray,
    pca_embedding: np.ndarray,
    metric: str,
    test_indices: np.ndarray | None = None,
) -> dict[str, float]:
    """Return the k-NN recall and trustworthiness of `embedding` and `pca_embedding`, and the intrinsic dimension.

    The first two are averaged over `rows[test_indices]`, by default over all rows.
    """
    n_neighbors, selection = (
        get_metric_n_neighbors(len(rows)),
        slice(None) if test_indices is None else test_indices,
    )
    neighbor_indices, neighbor_distances = compute_exact_knn_graph(rows, n_neighbors, metric)
    squared_distances = compute_squared_metric_distances(metric, rows[selection], rows)
    metrics = {
        "rows": len(rows),
        "neighbors": n_neighbors,
        "intrinsic_dimension": estimate_dimension_from_distances(neighbor_distances),
    }
    for prefix, coordinates in (("", embedding), ("pca_", pca_embedding)):
        embedding_neighbors = compute_euclidean_knn_graph(coordinates, n_neighbors)[0][selection]
        metrics[f"{prefix}keep_ratio"] = quality.compute_neighbor_overlap(
            neighbor_indices[selection], embedding_neighbors
        )
        metrics[f"{prefix}trustworthiness"] = quality.compute_trustworthiness_from_distances(
            squared_distances, embedding_neighbors
        )
    return metrics


def compute_fine_metrics(
    graph: LandmarkGraph,
    layout: Layout,
    index: NeighborIndex,
    mapper: OutOfSampleMapper,
    test_indices: np.ndarray,
) -> dict[str, float]:
    """Return the k-NN recall of some test rows among all training rows, the finest scale that the sample resolves."""
    training_set, holdout, n_neighbors = graph.training_set, layout.holdout, quality.DEFAULT_N_NEIGHBORS
    rows, test_indices = training_set.rows, test_indices[:: -(-len(test_indices) // _MAX_FINE_QUERIES)]
    if len(rows) <= len(training_set.validation_rows) or not is_euclidean(graph.search.metric):
        return {}

    def transform(batch: np.ndarray) -> np.ndarray:
        neighborhoods = mapper.n_required_neighbors and index.query_tiles(batch, mapper.n_required_neighbors)
        return mapper.transform(batch, neighborhoods)  # type: ignore[arg-type]

    queries = training_set.validation_rows[test_indices]
    if holdout is not None:
        embedding = holdout.coordinates
        query_embedding = holdout.select_rows(training_set.validation_row_indices[test_indices]).coordinates
    elif layout.index is not None:  # the rows are the first landmarks
        embedding, query_embedding = layout.coordinates[: len(rows)], transform(queries)
    else:
        batches = np.array_split(rows, 1 + len(rows) // index.get_batch_size(mapper.n_required_neighbors))
        embedding, query_embedding = np.vstack(parallel_map(transform, batches)), transform(queries)
    n_self_matches = int(holdout is not None)  # the queries are then among the rows, and match themselves
    input_neighbors = search_brute_force(queries, rows, n_neighbors + n_self_matches)[0]
    embedding_neighbors = search_brute_force(query_embedding, embedding, n_neighbors + n_self_matches)[0]
    return {
        "fine_rows": len(rows),
        "fine_keep_ratio": (
            quality.compute_neighbor_overlap(input_neighbors, embedding_neighbors)
            * (n_neighbors + n_self_matches)
            - n_self_matches
        )
        / n_neighbors,
    }


def compute_extended_metrics(
    rows: np.ndarray, embedding: np.ndarray, reconstructed: np.ndarray
) -> dict[str, float]:
    """Return the remaining metrics. `reconstructed` is the inverse transform of `embedding`, shaped like `rows`."""
    stride = -(-len(rows) // _MAX_PAIRWISE_ROWS)
    rows, embedding, reconstructed = (
        values[::stride].astype(np.float64) for values in (rows, embedding, reconstructed)
    )
    n_neighbors = get_metric_n_neighbors(len(rows))
    neighbor_indices = compute_euclidean_knn_graph(rows, n_neighbors)[0]
    return {
        "continuity": quality.compute_continuity(rows, embedding, n_neighbors),
        "stress": quality.compute_stress(rows, embedding),
        "residual_variance": quality.compute_residual_variance(rows, embedding),
        "geodesic_residual_variance": quality.compute_residual_variance(
            rows, embedding, build_knn_graph(rows, neighbor_indices), _N_GEODESIC_SOURCES
        ),
        "weight_residual": quality.compute_weight_residual(rows, neighbor_indices),
        "embedding_cost": quality.compute_embedding_cost(rows, embedding, neighbor_indices),
        "tangent_error": quality.compute_tangent_error(rows, neighbor_indices, embedding.shape[1]),
        "round_trip_error": float(np.mean(np.sum((rows - reconstructed) ** 2, axis=1))),
    }
