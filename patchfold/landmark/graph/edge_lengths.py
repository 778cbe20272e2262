"""Recovery of the metric of a whitened embedding, and its stress against geodesic distances."""

import numpy as np
from scipy import sparse

from patchfold.landmark.graph.adjacency import get_edges
from patchfold.landmark.numerics.dense_linalg import compute_pca_scores, compute_top_eigenpairs


def restore_edge_lengths(
    coordinates: np.ndarray, adjacency: sparse.csr_array, n_components: int
) -> np.ndarray:
    """Return the linear image of `coordinates` (n_landmarks, n_axes) that best fits the squared edge lengths.

    The result has `n_components` columns. With more axes than that, the fit selects among them: on an elongated
    manifold the second eigenvector is often a harmonic of the first.
    """
    sources, targets, lengths = get_edges(adjacency)
    coordinates = coordinates / np.maximum(coordinates.std(axis=0), 1e-300)
    # Dividing by the length, clipped below at the median, keeps long edges from dominating the fit.
    clipped_lengths = np.maximum(lengths, max(np.median(lengths), 1e-30))
    edge_vectors = (coordinates[sources] - coordinates[targets]) / clipped_lengths[:, None]
    target_squared_lengths = (lengths / clipped_lengths) ** 2
    if coordinates.shape[1] > 12:  # a full metric would have too many unknowns
        return coordinates[:, :n_components] * np.sqrt(
            target_squared_lengths.sum() / np.sum(edge_vectors[:, :n_components] ** 2)
        )
    if coordinates.shape[1] > n_components:
        # Keep the n_components directions with the largest sum of squared edge lengths.
        metric_root = _fit_metric_root(edge_vectors, target_squared_lengths)
        scatter = metric_root.T @ edge_vectors.T @ edge_vectors @ metric_root
        projection = metric_root @ compute_top_eigenpairs(scatter, n_components)[0]
        coordinates, edge_vectors = coordinates @ projection, edge_vectors @ projection
    return compute_pca_scores(
        coordinates @ _fit_metric_root(edge_vectors, target_squared_lengths), n_components
    )


def _fit_metric_root(edge_vectors: np.ndarray, target_squared_lengths: np.ndarray) -> np.ndarray:
    """Return the R of shape (n_axes, n_axes) whose |edge_vectors R|² fit `target_squared_lengths` by least squares."""
    rows, columns = np.triu_indices(edge_vectors.shape[1])
    axis_scales = np.maximum(np.sqrt(np.mean(edge_vectors**2, axis=0)), 1e-300)
    normalized = edge_vectors / axis_scales
    products = normalized[:, rows] * normalized[:, columns]
    metric = np.zeros((edge_vectors.shape[1],) * 2)
    metric[rows, columns] = (
        np.linalg.lstsq(products.T @ products, products.T @ target_squared_lengths, rcond=1e-12)[0] / 2
    )
    eigenvalues, eigenvectors = np.linalg.eigh(metric + metric.T)
    return eigenvectors * np.sqrt(np.maximum(eigenvalues, 1e-6 * eigenvalues.max())) / axis_scales[:, None]


def compute_geodesic_stress(
    coordinates: np.ndarray, pivots: np.ndarray, geodesic_distances: np.ndarray
) -> tuple[float, float]:
    """Return the normalized stress of `coordinates`, and the scale factor that minimizes it.

    `geodesic_distances` has shape (n_pivots, n_landmarks), and `pivots` holds the landmark index of each of its rows.
    """
    distances = np.sqrt(sum((axis[pivots, None] - axis) ** 2 for axis in coordinates.T))
    inner_product = np.vdot(distances, geodesic_distances)
    squared_norm = np.vdot(distances, distances)
    geodesic_squared_norm = np.vdot(geodesic_distances, geodesic_distances)
    if not inner_product > 0:
        return 1.0, 1.0
    stress = np.sqrt(max(1 - inner_product**2 / (squared_norm * geodesic_squared_norm), 0))
    return float(stress), float(inner_product / squared_norm)
