"""Automatic PCA denoising of high-dimensional rows: whether it helps, and how many axes exceed the noise floor."""

import numpy as np

from patchfold.landmark.numerics.dense_linalg import compute_top_eigenpairs, fix_signs
from patchfold.landmark.preprocessing.sample import subsample_rows

MIN_DENOISED_FEATURES = 128
_MAX_AXES, _MIN_AXES, _MIN_ROWS = 64, 4, 100
_NOISE_FLOOR_RATIO = 1.5  # relative to the variance along the last computed axis
_MIN_GAIN = 0.03
_N_NEIGHBORS = 10


def compute_randomized_pca(
    centered_rows: np.ndarray, n_axes: int, n_iterations: int = 2
) -> tuple[np.ndarray, np.ndarray]:
    """Return approximate principal axes of shape (feature, n_axes), and the variance along each.

    Uses subspace iteration (Halko, Martinsson and Tropp 2011), which costs a fraction of an exact decomposition.
    """
    n_features = centered_rows.shape[1]
    if n_features <= 2 * n_axes:
        basis, scores = np.eye(n_features), centered_rows.astype(np.float64)
    else:
        basis = np.random.default_rng(0).standard_normal((n_features, n_axes + 8))
        for _ in range(n_iterations):
            basis = np.linalg.qr(
                (centered_rows.T @ (centered_rows @ basis.astype(centered_rows.dtype))).astype(np.float64)
            )[0]
        scores = (centered_rows @ basis.astype(centered_rows.dtype)).astype(np.float64)
    axes, sums_of_squares = compute_top_eigenpairs(scores.T @ scores, n_axes)
    return fix_signs(basis @ axes), sums_of_squares / len(centered_rows)


def fit_denoising_axes(rows: np.ndarray, min_axes: int, is_noisy: bool) -> np.ndarray | None:
    """Return at least `min_axes` axes above the noise floor, or None if PCA does not improve the neighbors.

    With `is_noisy`, as for counts, the improvement is assumed rather than tested.
    """
    max_axes = min(_MAX_AXES, len(rows) // 4)
    if (
        len(rows) < _MIN_ROWS
        or min_axes > max_axes
        or not (is_noisy or _does_pca_improve_neighbors(rows, max_axes, min_axes))
    ):
        return None
    return select_signal_axes(rows - rows.mean(axis=0), max_axes, min_axes, n_iterations=4)


def _does_pca_improve_neighbors(rows: np.ndarray, max_axes: int, min_axes: int) -> bool:
    """Cross-validate PCA over the columns (Batson, Royer and Webber 2019).

    Neighbors are found in one half of the columns, with and without PCA, and scored by their cosine similarity in the
    other half, whose noise is independent.
    """
    subsample = subsample_rows(rows, 1500, 1 << 23, 512)
    subsample = subsample - subsample.mean(axis=0)
    is_test_column = np.random.default_rng(0).random(subsample.shape[1]) < 0.5
    train_half, test_half = (subsample.compress(mask, axis=1) for mask in (~is_test_column, is_test_column))
    axes = select_signal_axes(train_half, max_axes, min_axes)
    test_half = normalize_lengths(test_half)
    cosines = test_half @ test_half.T
    full_similarity, reduced_similarity = (
        np.take_along_axis(cosines, find_neighbors(points), 1).mean(axis=1)
        for points in (train_half, train_half @ axes.astype(np.float32))
    )
    return is_significant_gain(reduced_similarity - full_similarity - _MIN_GAIN * abs(full_similarity.mean()))


def is_significant_gain(gains: np.ndarray) -> bool:
    """Return True if the mean of the per-row `gains` exceeds three standard errors."""
    return bool(gains.mean() > 3 * gains.std() / np.sqrt(len(gains)))


def select_signal_axes(
    centered_rows: np.ndarray, max_axes: int, min_axes: int, n_iterations: int = 3
) -> np.ndarray:
    """Return the principal axes, of shape (n_features, n_axes), whose variance exceeds that of the last computed."""
    axes, variances = compute_randomized_pca(
        centered_rows, min(max_axes, centered_rows.shape[1]), n_iterations
    )
    signal_axis_count = np.count_nonzero(variances > _NOISE_FLOOR_RATIO * variances[-1])
    return axes[:, : max(signal_axis_count, _MIN_AXES, min_axes)].copy()


def find_neighbors(points: np.ndarray) -> np.ndarray:
    """Return the indices of each point's nearest neighbors, excluding itself, in no particular order."""
    products = points @ points.T
    distances = np.diag(products) - 2 * products
    np.fill_diagonal(distances, np.inf)
    return np.argpartition(distances, _N_NEIGHBORS, axis=1)[:, :_N_NEIGHBORS]


def normalize_lengths(points: np.ndarray) -> np.ndarray:
    """Return `points` with each nonzero row scaled to unit length."""
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)
