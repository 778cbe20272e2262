"""Mappers that regress the landmarks' coordinates on the landmarks."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout, OutOfSampleMapper
from patchfold.landmark.neighbors import Neighborhoods, compute_euclidean_knn_graph
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.out_of_sample.kernel_functions import KernelExpansionMapper, KernelFunction
from patchfold.landmark.training.landmark_sampling import sample_farthest_points

_MAX_BASIS_FUNCTIONS, _MAX_TRAINING_ROWS = 512, 8192
_BANDWIDTHS = (1, 2, 4, 8)  # in units of the median distance between adjacent centers
_RELATIVE_RIDGES = 10.0 ** np.arange(-11, 0)


@dataclass(frozen=True)
class RbfNetworkMapper(KernelExpansionMapper, kind="regressor"):
    """A radial basis function network: ridge regression on Gaussians."""


def build_rbf_network_mapper(graph: LandmarkGraph, layout: Layout) -> RbfNetworkMapper:
    """Fit an RBF network with the bandwidth and ridge that minimize the leave-one-out error."""
    stride = -(-len(graph.landmarks) // _MAX_TRAINING_ROWS)
    rows = as_kernel_array(graph.landmarks[::stride])
    targets = layout.coordinates[::stride]
    n_centers = min(_MAX_BASIS_FUNCTIONS, len(rows))
    centers = rows[sample_farthest_points(rows, n_centers, graph.training_set.create_rng())]
    spacing_sq = float(np.median(compute_euclidean_knn_graph(centers, 1)[1]))
    target_mean = targets.mean(axis=0)
    candidates = []
    for bandwidth in _BANDWIDTHS:
        kernel = KernelFunction("rbf", 0.5 / (bandwidth**2 * spacing_sq), 1, 0.0, np.zeros(rows.shape[1]))
        features = kernel(rows, centers).astype(np.float64)
        feature_mean = features.mean(axis=0)
        features -= feature_mean
        eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
        scores = features @ eigenvectors
        for ridge in _RELATIVE_RIDGES * eigenvalues[-1]:
            coefficients = scores.T @ (targets - target_mean) / (eigenvalues + ridge)[:, None]
            leverage = scores**2 @ (1 / (eigenvalues + ridge)) + 1 / len(rows)
            residuals = targets - target_mean - scores @ coefficients
            error = np.sum((residuals / np.maximum(1 - leverage, 1e-12)[:, None]) ** 2)
            offset = target_mean - feature_mean @ eigenvectors @ coefficients
            candidates.append((error, RbfNetworkMapper(kernel, centers, eigenvectors @ coefficients, offset)))
    return min(candidates, key=lambda candidate: candidate[0])[1]


@dataclass(frozen=True)
class RegressorMapper(OutOfSampleMapper, kind="regressor-object"):
    """A fitted scikit-learn regressor. It cannot be saved in a store."""

    regressor: Any
    n_components: int = field(metadata={"stored": "d"})

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods | None = None) -> np.ndarray:
        predicted = self.regressor.predict(rows.astype(np.float64)) if len(rows) else []
        return as_kernel_array(np.reshape(predicted, (len(rows), self.n_components)))


def build_regressor_mapper(regressor: Any, graph: LandmarkGraph, layout: Layout) -> RegressorMapper:
    """Fit a clone of `regressor`, with one model per component unless it supports multiple outputs."""
    from sklearn.multioutput import MultiOutputRegressor
    from sklearn.utils import get_tags

    regressor = clone_with_seed(regressor, graph)
    targets = layout.coordinates
    if graph.n_components == 1:
        targets = targets[:, 0]
    elif not (hasattr(regressor, "__sklearn_tags__") and get_tags(regressor).target_tags.multi_output):
        regressor = MultiOutputRegressor(regressor)
    regressor.fit(graph.landmarks, targets)
    return RegressorMapper(regressor, graph.n_components)


def clone_with_seed(estimator: Any, graph: LandmarkGraph) -> Any:
    """Return an unfitted clone of `estimator`, with each unset `random_state` set to the fit's seed."""
    from sklearn.base import clone

    cloned = clone(estimator)
    unseeded_parameters = [
        name for name, value in cloned.get_params().items() if name.endswith("random_state") and value is None
    ]
    return cloned.set_params(**dict.fromkeys(unseeded_parameters, graph.training_set.seed))
