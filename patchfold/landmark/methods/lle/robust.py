"""Variants of LLE that are robust to outliers and noise."""

from dataclasses import replace

import numpy as np

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.graph.patches import compute_batched_eigenpairs, compute_local_pca, map_patch_batches
from patchfold.landmark.methods.lle.local_alignment import (
    build_matrix_from_weights,
    compute_lle_weights,
    solve_whitened_embedding,
)
from patchfold.landmark.methods.lle.neighbor_selection import rerank_neighbors, to_neighborhoods
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.numerics.eigen import FactoredGramMatrix
from patchfold.landmark.out_of_sample.elastic_net import ElasticNetMapper, compute_elastic_net_weights
from patchfold.landmark.out_of_sample.reconstruction import build_reconstruction_mapper
from patchfold.landmark.out_of_sample.reranking import ReliabilityScorer, RerankingMapper

_MAX_IRLS_ITERATIONS, _TOLERANCE = 20, 1e-3
_ADMM_ITERATIONS = 400


def compute_reliability_scores(graph: LandmarkGraph) -> np.ndarray:
    """Return each landmark's robust PCA weight summed over all neighborhoods, shape (n_landmarks,), with mean 1."""
    neighbor_indices = graph.neighbor_indices
    weights = map_patch_batches(
        lambda batch: _compute_robust_pca_weights(
            graph.landmarks, neighbor_indices[batch], graph.n_components
        ),
        neighbor_indices,
    )
    return np.bincount(neighbor_indices.ravel(), weights.ravel(), len(neighbor_indices))


def _compute_robust_pca_weights(points: np.ndarray, patches: np.ndarray, n_components: int) -> np.ndarray:
    """Return the Huber weights of each patch's iteratively reweighted PCA, shaped like `patches`, with row sums 1."""
    rank = min(patches.shape[1] - 1, points.shape[1])
    scores, eigenvalues = compute_local_pca(points, patches, rank)
    local_coordinates = scores * np.sqrt(eigenvalues[:, None, :rank])
    epsilon = 1e-12 * eigenvalues[:, :1] + 1e-300
    weights = np.ones(patches.shape)
    active_indices = np.arange(len(patches))
    for _ in range(_MAX_IRLS_ITERATIONS):
        previous_weights = weights[active_indices]
        normalized_weights = (previous_weights / previous_weights.sum(axis=1, keepdims=True))[:, None]
        offsets = local_coordinates[active_indices] - normalized_weights @ local_coordinates[active_indices]
        scatter = (offsets.swapaxes(1, 2) * normalized_weights) @ offsets
        axes = compute_batched_eigenpairs(scatter, min(n_components, rank))[1]
        offsets -= offsets @ axes @ axes.swapaxes(1, 2)
        squared_residuals = np.einsum("iaj,iaj->ia", offsets, offsets)
        huber_threshold = squared_residuals.mean(axis=1, keepdims=True) / 2 + epsilon[active_indices]
        weights[active_indices] = huber_threshold / np.maximum(squared_residuals, huber_threshold)
        changes = np.abs(weights[active_indices] - previous_weights).max(axis=1)
        active_indices = active_indices[changes >= _TOLERANCE]
    return weights / weights.sum(axis=1, keepdims=True)


def _build_reliability_scorer(graph: LandmarkGraph, scores: np.ndarray) -> ReliabilityScorer:
    return ReliabilityScorer(as_kernel_array(np.where(scores >= graph.options["threshold"], 1, 1e4)))


def embed_robust_lle(graph: LandmarkGraph) -> Layout:
    """Embed by robust LLE (Chang and Yeung, 2006): M = (I − W)' S (I − W), with S = diag(reliability scores).

    Neighbors are selected again, among the landmarks whose score is at least the option `threshold`.
    """
    scores = compute_reliability_scores(graph)
    scorer = _build_reliability_scorer(graph, scores)
    neighbor_indices = rerank_neighbors(graph, scorer)
    weights = compute_lle_weights(graph, neighbor_indices)
    matrix = build_matrix_from_weights(neighbor_indices, weights, np.maximum(scores, 1e-3))
    layout = solve_whitened_embedding(graph, matrix)
    return replace(layout, mapper=RerankingMapper.from_scorer(scorer, graph, layout))


def build_robust_lle_mapper(graph: LandmarkGraph, layout: Layout) -> RerankingMapper:
    return RerankingMapper.from_scorer(
        _build_reliability_scorer(graph, compute_reliability_scores(graph)), graph, layout
    )


def compute_penalized_weights(graph: LandmarkGraph, neighbor_indices: np.ndarray) -> np.ndarray:
    """Return the elastic-net reconstruction weights, shape (n_landmarks, n_neighbors), with row sums 1."""
    neighborhoods = to_neighborhoods(graph, neighbor_indices)
    options = graph.options
    tiled_weights = compute_elastic_net_weights(
        neighborhoods, options["gamma"], options["rho"], _ADMM_ITERATIONS
    )
    weights = neighborhoods.to_row_order(tiled_weights).astype(np.float64)
    return weights / weights.sum(axis=1, keepdims=True)


def build_penalized_matrix(graph: LandmarkGraph, neighbor_indices: np.ndarray) -> FactoredGramMatrix:
    """Return M of LLE with an elastic-net penalty (Winlaw et al., 2011).

    The weights minimize w'Gw/trace(G) + gamma·((1 − rho)·|w|² + rho·|w|₁) subject to Σw = 1.
    """
    return build_matrix_from_weights(neighbor_indices, compute_penalized_weights(graph, neighbor_indices))


def build_penalized_mapper(graph: LandmarkGraph, layout: Layout) -> ElasticNetMapper:
    base_mapper = replace(build_reconstruction_mapper(graph, layout), reg=float(graph.options["gamma"]))
    return ElasticNetMapper(**vars(base_mapper), rho=float(graph.options["rho"]))
