"""Dense symmetric eigenproblems and principal component analysis."""

from contextlib import suppress

import numpy as np
from scipy import linalg

_MAX_EXACT_PCA_SIZE = 1024


def fix_signs(vectors: np.ndarray) -> np.ndarray:
    """Make the largest entry of each column positive, since an eigenvector's sign is arbitrary."""
    return vectors * np.where(vectors.max(axis=0) >= -vectors.min(axis=0), 1, -1)


def compute_eigenpair_range(
    matrix: np.ndarray, first_index: int, n_eigenpairs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvectors (as columns) and eigenvalues of a symmetric `matrix`, ascending from `first_index`."""
    with suppress(linalg.LinAlgError):
        eigenvalues, eigenvectors = linalg.eigh(
            matrix, subset_by_index=(first_index, first_index + n_eigenpairs - 1), driver="evx"
        )
        if len(eigenvalues) == n_eigenpairs:
            return eigenvectors, eigenvalues
    # LAPACK's bisection loses eigenvalues when many are equal, as with one-hot rows.
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    selection = slice(first_index, first_index + n_eigenpairs)
    return eigenvectors[:, selection], eigenvalues[selection]


def compute_top_eigenpairs(matrix: np.ndarray, n_eigenpairs: int) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvectors (as columns) and eigenvalues of a symmetric `matrix`, largest first and clipped at 0."""
    eigenvectors, eigenvalues = compute_eigenpair_range(matrix, len(matrix) - n_eigenpairs, n_eigenpairs)
    return fix_signs(eigenvectors[:, ::-1]), np.maximum(eigenvalues[::-1], 0)


def compute_principal_axes(centered: np.ndarray, n_axes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal axes (n_features, n_axes) of `centered` rows, and the sum of squares along each.

    They are exact unless both dimensions are large, when subspace iteration runs from a fixed random start.
    """
    if centered.shape[1] <= max(_MAX_EXACT_PCA_SIZE, 2 * n_axes):
        scatter = np.zeros((centered.shape[1],) * 2)
        for start in range(0, len(centered), 4096):
            scatter += centered[start : start + 4096].T @ centered[start : start + 4096]
        return compute_top_eigenpairs(scatter, n_axes)
    if len(centered) <= _MAX_EXACT_PCA_SIZE:
        left_vectors = compute_top_eigenpairs(centered @ centered.T, min(n_axes, len(centered)))[0]
        basis = np.linalg.qr(centered.T @ left_vectors)[0]
    else:
        basis = (
            np.random.default_rng(0).standard_normal((centered.shape[1], n_axes + 16)).astype(centered.dtype)
        )
        for _ in range(4):
            basis = np.linalg.qr(centered.T @ (centered @ basis))[0]
    scores = (centered @ basis).astype(np.float64)
    axes, sums_of_squares = compute_top_eigenpairs(scores.T @ scores, min(n_axes, basis.shape[1]))
    return fix_signs(basis @ axes), sums_of_squares


def approximate_principal_axes(centered: np.ndarray, n_axes: int) -> np.ndarray:
    """Return orthonormal axes (n_features, n_axes) with nearly the principal axes' variance, at a much lower cost."""
    n_axes, n_oversampled = min(n_axes, *centered.shape), min(n_axes + 8, *centered.shape)
    basis = centered[np.linspace(0, len(centered) - 1, n_oversampled).astype(int)].T
    for _ in range(2):
        basis = linalg.qr(centered.T @ (centered @ basis), mode="economic", check_finite=False)[0]
    scores = (centered @ basis).astype(np.float64)
    return basis @ compute_top_eigenpairs(scores.T @ scores, n_axes)[0]


def compute_pca_scores(points: np.ndarray, n_components: int) -> np.ndarray:
    """Project `points` on their first `n_components` principal axes, padding with zeros if they have fewer."""
    centered = points - points.mean(axis=0)
    scores = centered @ compute_principal_axes(centered, min(n_components, *centered.shape))[0]
    return np.pad(scores, ((0, 0), (0, n_components - scores.shape[1])))
