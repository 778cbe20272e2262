"""Local geometry of neighborhoods, in float64. A patch is a row of point indices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from patchfold.landmark.neighbors import compute_euclidean_knn_graph
from patchfold.landmark.numerics.threads import parallel_map

_VALUES_PER_BATCH = 1 << 17


def map_patch_batches(function: Callable[[slice], Any], patches: np.ndarray) -> Any:
    """Call `function` on cache-sized slices of `patches`, in threads, and concatenate its array or tuple of arrays."""
    batch_size = max(1, _VALUES_PER_BATCH // patches.shape[1] ** 2)
    results = parallel_map(
        function, [slice(start, start + batch_size) for start in range(0, len(patches), batch_size)]
    )
    if isinstance(results[0], tuple):
        return tuple(np.concatenate(arrays) for arrays in zip(*results, strict=True))
    return np.concatenate(results)


def build_patches(neighbor_indices: np.ndarray) -> np.ndarray:
    """Return patches of shape (n_points, n_neighbors + 1): each point's index, followed by its neighbors'."""
    return np.column_stack([np.arange(len(neighbor_indices)), neighbor_indices])


def compute_local_gram(centers: np.ndarray, points: np.ndarray, neighbor_indices: np.ndarray) -> np.ndarray:
    """Return the Gram matrices of `points[neighbor_indices] - centers`, shape (n_centers, n_neighbors, n_neighbors)."""
    gram_matrices = np.empty((*neighbor_indices.shape, neighbor_indices.shape[1]))
    batch_size = max(1, (1 << 17) // (neighbor_indices.shape[1] * points.shape[1]))
    for start in range(0, len(gram_matrices), batch_size):
        batch = slice(start, start + batch_size)
        offsets = points[neighbor_indices[batch]] - centers[batch, None]
        np.matmul(offsets, offsets.swapaxes(1, 2), out=gram_matrices[batch])
    return gram_matrices


def solve_barycenter_weights(gram_matrices: np.ndarray, reg: float) -> np.ndarray:
    """Solve (G + reg·trace(G)·I) w = 1 for each G, and return w normalized to sum 1, shape (n_points, n_neighbors)."""
    trace = np.trace(gram_matrices, axis1=1, axis2=2)
    ridge = max(reg, 1e-14) * np.eye(gram_matrices.shape[1])
    regularized = gram_matrices / np.where(trace > 0, trace, 1)[:, None, None] + ridge
    weights = np.linalg.solve(regularized, np.ones((*gram_matrices.shape[:2], 1)))[..., 0]
    return weights / weights.sum(axis=1, keepdims=True)


def compute_local_pca(
    points: np.ndarray, patches: np.ndarray, n_components: int, centers: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each patch's unit-norm PCA scores, shape (n_patches, patch_size, n_components), and scatter eigenvalues.

    All eigenvalues (squared singular values) are returned, in descending order. A patch is centered on its row of
    `centers`, or by default on its mean.
    """
    patch_size, n_features = patches.shape[1], points.shape[1]
    if n_components <= n_features < patch_size:  # the smaller of the two scatter matrices
        offsets = np.take(points, patches, axis=0)
        offsets -= offsets.mean(axis=1, keepdims=True) if centers is None else centers[:, None]
        eigenvalues, axes = compute_batched_eigenpairs(offsets.swapaxes(1, 2) @ offsets, n_components)
        if np.all(eigenvalues[:, n_components - 1] > 1e-10 * eigenvalues[:, 0]):
            return offsets @ (axes / np.sqrt(eigenvalues[:, None, :n_components])), np.maximum(eigenvalues, 0)
    if centers is not None:
        eigenvalues, scores = compute_batched_eigenpairs(
            compute_local_gram(centers, points, patches), n_components
        )
        return scores, np.maximum(eigenvalues, 0)
    gram_matrices = compute_local_gram(points[patches[:, 0]], points, patches)
    gram_matrices -= gram_matrices.mean(axis=1, keepdims=True)
    gram_matrices -= gram_matrices.mean(axis=2, keepdims=True)
    # Give the constant vector the lowest eigenvalue, so that it is no score of a rank-deficient patch.
    eigenvalues, scores = compute_batched_eigenpairs(
        gram_matrices - np.trace(gram_matrices, axis1=1, axis2=2)[:, None, None] / patch_size, n_components
    )
    return scores, np.maximum(eigenvalues[:, :-1], 0)


def compute_batched_eigenpairs(matrices: np.ndarray, n_vectors: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each symmetric matrix's eigenvalues, descending, and the first `n_vectors` eigenvectors as columns."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    return eigenvalues[:, ::-1], eigenvectors[:, :, : -n_vectors - 1 : -1]


def estimate_dimension_from_distances(squared_distances: np.ndarray) -> float:
    """Return Levina and Bickel's maximum-likelihood estimate of the intrinsic dimension, pooled over rows.

    `squared_distances` has shape (n_rows, n_neighbors), ascending in each row.
    """
    squared_distances = squared_distances[squared_distances[:, 0] > 0].astype(np.float64)
    log_ratios = np.log(squared_distances[:, -1:] / squared_distances[:, :-1]) / 2
    return float(log_ratios.size / log_ratios.sum()) if log_ratios.sum() > 0 else 0.0


def estimate_intrinsic_dimension(points: np.ndarray) -> float:
    """Return the intrinsic dimension of `points` at the scale of their 12 nearest neighbors."""
    return estimate_dimension_from_distances(compute_euclidean_knn_graph(points, 12)[1])
