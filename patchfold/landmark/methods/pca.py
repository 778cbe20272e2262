"""Principal component analysis, of all rows if the scan accumulated their covariance, or else of the sample."""

import numpy as np

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.limits import MAX_COMPONENTS
from patchfold.landmark.numerics.dense_linalg import compute_principal_axes, compute_top_eigenpairs
from patchfold.landmark.out_of_sample.linear import LinearMapper
from patchfold.landmark.training.training_set import TrainingSet


def get_pca_projection(
    training_set: TrainingSet, n_components: int
) -> tuple[LinearMapper, np.ndarray, float]:
    """Return the cached PCA projection, its explained variances of shape (n_components,), and the total variance."""
    if n_components not in training_set.projections:
        training_set.projections[n_components] = _fit_pca_projection(training_set, n_components)
    return training_set.projections[n_components]


def _fit_pca_projection(
    training_set: TrainingSet, n_components: int
) -> tuple[LinearMapper, np.ndarray, float]:
    sample, scaling = training_set.sample, training_set.scaling
    if sample.scatter is not None and not scaling.unit_length and scaling.limits is None:
        covariance = sample.scatter * np.outer(scaling.factor, scaling.factor) / (sample.n_valid - 1)
        if scaling.axes is not None:
            covariance = scaling.axes.T @ covariance @ scaling.axes
        axes, variances = compute_top_eigenpairs(covariance, n_components)
        mean = scaling.apply_float64((sample.origin + sample.offset)[None])[0]
        return LinearMapper(mean, axes), variances, float(np.trace(covariance))
    # As a baseline for another method, a few thousand rows are enough.
    stride = 1 if training_set.exact_pca else -(-len(sample.rows) // 8192)
    rows = scaling.apply(sample.rows[::stride]).rows
    mean = rows.mean(axis=0, dtype=np.float64)
    rows -= mean
    cached_axes = None if training_set.exact_pca or n_components > 8 else training_set.sketch.axes
    if cached_axes is not None and cached_axes.shape[1] >= n_components:
        axes = cached_axes[:, :n_components].astype(np.float64)
        sums_of_squares = np.sum((rows @ cached_axes[:, :n_components]) ** 2, axis=0, dtype=np.float64)
    else:
        axes, sums_of_squares = compute_principal_axes(rows, n_components)
    total_variance = float(np.einsum("ij,ij->", rows, rows, dtype=np.float64))
    return (
        LinearMapper(mean, axes),
        np.asarray(sums_of_squares) / (len(rows) - 1),
        total_variance / (len(rows) - 1),
    )


def count_components_for_variance(training_set: TrainingSet, variance_ratio: float) -> int:
    """Return the smallest number of principal components that explain `variance_ratio` of the variance."""
    _, variances, total_variance = get_pca_projection(
        training_set, min(*training_set.rows.shape, MAX_COMPONENTS)
    )
    return min(
        int(np.searchsorted(np.cumsum(variances), variance_ratio * total_variance)) + 1, len(variances)
    )


def embed_pca(graph: LandmarkGraph) -> Layout:
    """Embed by PCA (Pearson, 1901): y = (x − mean) V, where V holds the top eigenvectors of the covariance."""
    projection, variances, total_variance = get_pca_projection(graph.training_set, graph.n_components)
    metadata = {
        "explained_variance": variances.tolist(),
        "explained_variance_ratio": (variances / total_variance).tolist(),
    }
    coordinates = (graph.landmarks - projection.origin) @ projection.matrix
    return Layout(coordinates, mapper=projection, metadata=metadata)
