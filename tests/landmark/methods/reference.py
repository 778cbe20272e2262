"""Fits with every row as a landmark, and dense reference implementations written from the definitions."""

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

from patchfold.landmark.fit import build_landmark_graph, fit_rows, resolve_hyperparameters, sample_rows
from patchfold.landmark.settings import Settings


def _make_settings(rows, method, k, d, overrides):
    keywords = {"n_landmarks": len(rows), "scale": "none", "search": "exact", **overrides}
    return Settings(method=method, n_neighbors=k, n_components=d, **keywords)


def fit_exact(rows, method, labels=None, k=10, d=2, out_of_sample=None, **options):
    """Return the model with every unscaled row as a landmark."""
    return fit_rows(
        rows, _make_settings(rows, method, k, d, {"options": options, "out_of_sample": out_of_sample}), labels
    )


def build_exact_graph(rows, method, labels=None, k=10, d=2, **options):
    """Return the landmark graph with every unscaled row as a landmark."""
    settings = _make_settings(rows, method, k, d, {"options": options})
    graph = resolve_hyperparameters(
        build_landmark_graph(sample_rows(rows, settings, labels), settings), settings
    )
    assert len(graph.landmarks) == len(rows)
    return graph


def argsort_nearest(distances, k=10, exclude_self=True):
    return np.argsort(distances + (np.diag(np.full(len(distances), np.inf)) if exclude_self else 0), axis=1)[
        :, :k
    ]


def find_neighbors(rows, k=10):
    return argsort_nearest(cdist(rows, rows), k)


def solve_weights(gram, reg=1e-3):
    weights = np.linalg.solve(gram + reg * np.trace(gram) * np.eye(len(gram)), np.ones(len(gram)))
    return weights / weights.sum()


def compute_weights(rows, points, neighbor_indices, reg=1e-3):
    offsets = points[neighbor_indices] - rows[:, None]
    return np.array([solve_weights(patch @ patch.T, reg) for patch in offsets])


def reconstruct_coordinates(rows, points, neighbor_indices, coordinates):
    return np.einsum(
        "ia,iad->id", compute_weights(rows, points, neighbor_indices), coordinates[neighbor_indices]
    )


def build_dense_lle_matrix(rows, neighbor_indices):
    residual = np.eye(len(rows))
    np.put_along_axis(residual, neighbor_indices, -compute_weights(rows, rows, neighbor_indices), 1)
    return residual.T @ residual


def compute_dense_eigenpairs(matrix, d=2):
    """Return the `d` lowest eigenvectors orthogonal to the constant vector, and their eigenvalues."""
    basis = linalg.null_space(np.ones((1, len(matrix))))
    values, vectors = linalg.eigh(basis.T @ matrix @ basis, subset_by_index=(0, d - 1))
    return basis @ vectors, values


def compute_subspace_angle(first, second):
    return linalg.subspace_angles(
        *(np.float64(embedding - embedding.mean(axis=0)) for embedding in (first, second))
    ).max()


def compute_equal_set_fraction(first, second):
    """Return the fraction of rows in which `first` and `second` hold the same set of indices."""
    return np.all(np.sort(first) == np.sort(second), axis=1).mean()


def compute_close_fraction(first, second, tolerance):
    return np.mean(np.abs(first - second).max(axis=1) < tolerance)


def compute_class_separation(embedding, labels):
    """Return the between-class fraction of the variance of `embedding`."""
    means = np.array([embedding[labels == label].mean(axis=0) for label in range(labels.max() + 1)])
    return means[labels].var(axis=0).sum() / embedding.var(axis=0).sum()
