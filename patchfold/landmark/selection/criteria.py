"""Criteria for selecting n_neighbors, for which lower is better, and the selection of a k for each point."""

import numpy as np
from scipy import sparse

from patchfold.landmark.graph.adjacency import find_geodesic_neighbors
from patchfold.landmark.graph.patches import build_patches
from patchfold.landmark.neighbors import compute_euclidean_knn_graph
from patchfold.landmark.neighbors.index import compute_squared_distances
from patchfold.landmark.neighbors.metric_index import compute_neighbor_squared_distances

_MAX_LOCAL_NEIGHBORS = 100
_MAX_SCORED_ROWS = 3000


def compute_procrustes_statistic(
    rows: np.ndarray, embedding: np.ndarray, neighbor_indices: np.ndarray
) -> float:
    """Return the mean fraction of a patch's variance that no similarity transform of its embedding explains.

    See Goldberg and Ritov (2009). `neighbor_indices` has shape (n_rows, n_neighbors).
    """
    patches = build_patches(neighbor_indices)[:: -(-len(rows) // _MAX_SCORED_ROWS)]
    batch_size, total_residual = max(1, (1 << 20) // patches.shape[1] // rows.shape[1]), 0.0
    for start in range(0, len(patches), batch_size):
        input_patches, embedded_patches = (
            values[patches[start : start + batch_size]] for values in (rows, embedding)
        )
        input_patches, embedded_patches = (
            patch - patch.mean(axis=1, keepdims=True) for patch in (input_patches, embedded_patches)
        )
        explained = (
            np.linalg.svd(input_patches.swapaxes(1, 2) @ embedded_patches, compute_uv=False).sum(axis=1) ** 2
        )
        norm_products = np.sum(input_patches**2, axis=(1, 2)) * np.sum(embedded_patches**2, axis=(1, 2))
        total_residual += np.sum(1 - explained / np.maximum(norm_products, 1e-300))
    return float(total_residual / len(patches))


def compute_preservation_error(
    rows: np.ndarray, embedding: np.ndarray, neighbor_indices: np.ndarray
) -> float:
    """Return the preservation neighborhood error (Valencia-Aguirre et al.).

    It is the squared error of the normalized distances to the true neighbors and to intruders, which are neighbors
    in `embedding` only.
    """
    subsample = slice(None, None, -(-len(rows) // _MAX_SCORED_ROWS))
    spaces = [
        (values, compute_squared_distances(values[subsample], values[subsample]).max() or 1)
        for values in (rows, embedding)
    ]

    def compute_errors(indices: np.ndarray) -> np.ndarray:
        input_distances, embedded_distances = (
            np.sqrt(compute_neighbor_squared_distances(values, values, indices) / squared_diameter)
            for values, squared_diameter in spaces
        )
        return (input_distances - embedded_distances) ** 2

    embedding_neighbors = compute_euclidean_knn_graph(embedding, neighbor_indices.shape[1])[0]
    is_intruder = ~(embedding_neighbors[:, :, None] == neighbor_indices[:, None, :]).any(axis=2)
    intruder_errors = (compute_errors(embedding_neighbors) * is_intruder).sum(axis=1) / np.maximum(
        is_intruder.sum(axis=1), 1
    )
    return float(np.mean(compute_errors(neighbor_indices).mean(axis=1) + intruder_errors) / 2)


def get_max_local_neighbors(n_points: int, min_neighbors: int, adjacency: sparse.csr_array) -> int:
    """Return the largest k for local selection, given the smallest connected k-NN graph and its k, `min_neighbors`."""
    return min(
        max(n_points**2 // (min_neighbors * adjacency.nnz), min_neighbors + 1),
        n_points - 1,
        _MAX_LOCAL_NEIGHBORS,
    )


def select_local_neighbor_counts(
    neighbor_indices: np.ndarray, adjacency: sparse.csr_array, min_neighbors: int
) -> np.ndarray:
    """Return for each point the k above `min_neighbors` at which its Euclidean and geodesic neighbors overlap most.

    Ties go to the largest k (Álvarez-Meza et al., without their smoothing). The result has shape (n_points,).
    """
    n_points, max_neighbors = neighbor_indices.shape
    geodesic_neighbors = find_geodesic_neighbors(adjacency, max_neighbors)[0]
    joint_ranks = np.full(
        (n_points, max_neighbors), max_neighbors
    )  # the rank from which a Euclidean neighbor is in both lists
    for rank in range(max_neighbors):
        joint_ranks[neighbor_indices == geodesic_neighbors[:, rank, None]] = rank
    joint_ranks = np.maximum(joint_ranks, np.arange(max_neighbors))
    candidate_counts = np.arange(max_neighbors, min(min_neighbors, max_neighbors - 1), -1)
    agreement = np.column_stack([np.count_nonzero(joint_ranks < k, axis=1) / k for k in candidate_counts])
    return candidate_counts[np.argmax(agreement, axis=1)]
