"""Quality metrics of an `embedding` (n_rows, n_components) of `rows` (n_rows, n_features).

`neighbor_indices` has shape (n_rows, n_neighbors), and excludes the row itself.
"""

import numpy as np
from scipy import sparse

from patchfold.errors import PatchfoldError
from patchfold.landmark.graph.adjacency import compute_geodesic_distances
from patchfold.landmark.graph.patches import (
    build_patches,
    compute_local_gram,
    compute_local_pca,
    solve_barycenter_weights,
)
from patchfold.landmark.neighbors import compute_euclidean_knn_graph
from patchfold.landmark.neighbors.index import compute_squared_distances
from patchfold.landmark.numerics.jit import kernel

#: The neighborhood size of the reported metrics.
DEFAULT_N_NEIGHBORS = 10


def compute_neighbor_overlap(true_neighbors: np.ndarray, other_neighbors: np.ndarray) -> float:
    """Return the mean fraction of each row of `true_neighbors` that is in the same row of `other_neighbors`."""
    return (
        int(np.count_nonzero(true_neighbors[:, :, None] == other_neighbors[:, None, :])) / true_neighbors.size
    )


def compute_knn_recall(
    rows: np.ndarray, embedding: np.ndarray, n_neighbors: int = DEFAULT_N_NEIGHBORS
) -> float:
    """Return the mean fraction of a row's nearest neighbors that are also its nearest in `embedding` (`keep_ratio`)."""
    return compute_neighbor_overlap(
        compute_euclidean_knn_graph(rows, n_neighbors)[0],
        compute_euclidean_knn_graph(embedding, n_neighbors)[0],
    )


def compute_trustworthiness(
    rows: np.ndarray, embedding: np.ndarray, n_neighbors: int = DEFAULT_N_NEIGHBORS
) -> float:
    """Return 1 minus the normalized sum of the ranks beyond `n_neighbors`, in `rows`, of the embedding's neighbors."""
    if not 1 <= n_neighbors < len(rows) / 2:
        raise PatchfoldError(
            "Trustworthiness needs fewer neighbors than half the rows: "
            f"at most {(len(rows) - 1) // 2} for {len(rows)} rows, not {n_neighbors}."
        )
    return compute_trustworthiness_from_distances(
        compute_squared_distances(rows, rows), compute_euclidean_knn_graph(embedding, n_neighbors)[0]
    )


def compute_continuity(
    rows: np.ndarray, embedding: np.ndarray, n_neighbors: int = DEFAULT_N_NEIGHBORS
) -> float:
    """Return the trustworthiness with the input and the embedding swapped."""
    return compute_trustworthiness(embedding, rows, n_neighbors)


def compute_trustworthiness_from_distances(
    input_distances: np.ndarray, embedding_neighbors: np.ndarray
) -> float:
    """Return the trustworthiness of a subset of query rows.

    `input_distances` is squared, with shape (n_queries, n_rows). `embedding_neighbors` is (n_queries, n_neighbors).
    """
    n_rows, n_neighbors = input_distances.shape[1], embedding_neighbors.shape[1]
    return 1 - 2 * _sum_excess_ranks(input_distances, embedding_neighbors) / (
        embedding_neighbors.size * (2 * n_rows - 3 * n_neighbors - 1)
    )


def compute_stress(rows: np.ndarray, embedding: np.ndarray) -> float:
    """Return the RMS difference of the pairwise distances, after dividing those of each space by their mean."""
    input_distances, embedded_distances = (
        _compute_condensed_distances(rows),
        _compute_condensed_distances(embedding),
    )
    return float(
        np.sqrt(
            np.mean(
                (
                    input_distances / input_distances.mean()
                    - embedded_distances / (embedded_distances.mean() or 1)
                )
                ** 2
            )
        )
    )


def compute_residual_variance(
    rows: np.ndarray, embedding: np.ndarray, adjacency: sparse.csr_array | None = None, n_sources: int = 600
) -> float:
    """Return 1 − corr² of the embedded and the input distances: Euclidean, or geodesic in `adjacency` if given."""
    if adjacency is None:
        input_distances, embedded_distances = (
            _compute_condensed_distances(rows),
            _compute_condensed_distances(embedding),
        )
    else:
        sources = np.arange(0, len(rows), -(-len(rows) // n_sources))
        geodesic_distances = compute_geodesic_distances(adjacency, sources)
        is_connected = np.isfinite(geodesic_distances) & (geodesic_distances > 0)
        input_distances = geodesic_distances[is_connected]
        embedded_distances = np.sqrt(compute_squared_distances(embedding[sources], embedding)[is_connected])
    return (
        1 - float(np.corrcoef(input_distances, embedded_distances)[0, 1] ** 2)
        if input_distances.std() and embedded_distances.std()
        else 1.0
    )


def compute_weight_residual(rows: np.ndarray, neighbor_indices: np.ndarray, reg: float = 1e-3) -> float:
    """Return the mean squared error of reconstructing each row from its neighbors with LLE's weights."""
    gram_matrices = compute_local_gram(rows, rows, neighbor_indices)
    weights = solve_barycenter_weights(gram_matrices, reg)
    return float(np.einsum("ia,iab,ib->", weights, gram_matrices, weights) / len(rows))


def compute_embedding_cost(
    rows: np.ndarray, embedding: np.ndarray, neighbor_indices: np.ndarray, reg: float = 1e-3
) -> float:
    """Return trace(Y'MY) / n_rows for the embedding Y and LLE's alignment matrix M."""
    weights = solve_barycenter_weights(compute_local_gram(rows, rows, neighbor_indices), reg)
    return float(
        np.sum((embedding - np.einsum("ia,iad->id", weights, embedding[neighbor_indices])) ** 2) / len(rows)
    )


def compute_tangent_error(rows: np.ndarray, neighbor_indices: np.ndarray, n_components: int) -> float:
    """Return the mean squared distance of a patch's rows from its tangent space of dimension `n_components`."""
    patches = build_patches(neighbor_indices)
    return float(compute_local_pca(rows, patches, 1)[1][:, n_components:].sum() / patches.size)


def _compute_condensed_distances(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(
        compute_squared_distances(rows, rows)[np.tri(len(rows), k=-1, dtype=bool)], dtype=np.float64
    )


@kernel
def _sum_excess_ranks(squared_distances: np.ndarray, neighbor_indices: np.ndarray) -> int:
    excess = 0
    for i in range(len(squared_distances)):
        for a in range(neighbor_indices.shape[1]):
            neighbor_distance, rank = (
                squared_distances[i, neighbor_indices[i, a]],
                np.int32(0),
            )  # the row itself makes ranks start at 1
            for j in range(squared_distances.shape[1]):
                rank = np.int32(rank + (squared_distances[i, j] < neighbor_distance))
            excess += max(0, rank - neighbor_indices.shape[1])
    return excess
