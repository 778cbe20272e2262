"""Variants of LLE that select neighbors by a non-Euclidean distance."""

from dataclasses import replace
from math import lgamma

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.landmark.graph.adjacency import build_knn_graph, find_geodesic_neighbors
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.neighbors import Neighborhoods, NeighborIndex
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.neighbors.metric_index import compute_neighbor_squared_distances
from patchfold.landmark.out_of_sample.reranking import (
    CandidateScorer,
    DeformedDistanceScorer,
    GeodesicScorer,
    RerankingMapper,
)

_MAX_SKEW_RATIO = 0.3  # estimated from few neighbors, b often exceeds a, giving negative distances


def find_candidate_neighbors(graph: LandmarkGraph, factor: int) -> np.ndarray:
    """Return the indices of each landmark's `factor` * n_neighbors nearest other landmarks."""
    n_candidates = min(factor * graph.n_neighbors, len(graph.landmarks) - 1)
    return replace(graph, n_neighbors=n_candidates).neighbor_indices


def to_neighborhoods(graph: LandmarkGraph, neighbor_indices: np.ndarray) -> Neighborhoods:
    """Convert the landmarks' `neighbor_indices` to the tiled form that mappers take."""
    points = graph.landmarks
    return Neighborhoods.from_rows(
        NeighborIndex.from_points(points),
        neighbor_indices,
        compute_neighbor_squared_distances(points, points, neighbor_indices),
    )


def rerank_neighbors(graph: LandmarkGraph, scorer: CandidateScorer) -> np.ndarray:
    """Return each landmark's best neighbors, shape (n_landmarks, n_neighbors), by the `scorer` that new rows use."""
    candidate_indices = find_candidate_neighbors(graph, 4)
    neighborhoods = to_neighborhoods(graph, candidate_indices)
    scores = neighborhoods.to_row_order(scorer.compute_scores(neighborhoods.index.points, neighborhoods))
    return np.take_along_axis(
        candidate_indices, np.argsort(scores, axis=1, kind="stable")[:, : graph.n_neighbors], 1
    )


def _build_sparse_graph(graph: LandmarkGraph) -> tuple[sparse.csr_array, int]:
    """Return a k-NN graph and its k: the option `graph_neighbors` or n_neighbors / 2, raised until it is connected."""
    n_connected_components = csgraph.connected_components(graph.adjacency, directed=False)[0]
    min_neighbors = graph.options["graph_neighbors"] or -(-graph.n_neighbors // 2)
    for graph_neighbors in range(min_neighbors, graph.n_neighbors):
        adjacency = build_knn_graph(graph.landmarks, graph.neighbor_indices[:, :graph_neighbors])
        if csgraph.connected_components(adjacency, directed=False)[0] <= n_connected_components:
            return adjacency, graph_neighbors
    return graph.adjacency, graph.n_neighbors


def find_isolle_neighbors(graph: LandmarkGraph) -> np.ndarray:
    """Return the neighbors of ISOLLE (Varini, Degenhard and Nattkemper, 2006): nearest by path in a sparser graph."""
    return find_geodesic_neighbors(_build_sparse_graph(graph)[0], graph.n_neighbors)[0]


def build_isolle_mapper(graph: LandmarkGraph, layout: Layout) -> RerankingMapper:
    """Return a mapper whose distance to landmark j is the minimum of r(x, a) + path(a, j) over nearby landmarks a."""
    adjacency, graph_neighbors = _build_sparse_graph(graph)
    nodes, lengths = find_geodesic_neighbors(adjacency, graph.n_neighbors)
    nodes = np.column_stack([np.arange(len(nodes), dtype=np.int32), nodes])
    return RerankingMapper.from_scorer(
        GeodesicScorer(graph_neighbors, nodes, as_kernel_array(np.pad(lengths, ((0, 0), (1, 0))))),
        graph,
        layout,
    )


def _fit_deformed_distributions(graph: LandmarkGraph) -> DeformedDistanceScorer:
    """Fit each landmark's deformed Gaussian to the mean offset and mean distance of its 2k neighbors."""
    points = graph.landmarks
    n_features = graph.landmarks.shape[1]
    neighbor_indices = find_candidate_neighbors(graph, 2)
    chi_mean = np.sqrt(2) * np.exp(lgamma((n_features + 1) / 2) - lgamma(n_features / 2))
    radius = (
        np.sqrt(compute_neighbor_squared_distances(points, points, neighbor_indices)).mean(axis=1) / chi_mean
    )
    mean_offset = sum(points[column] for column in neighbor_indices.T) / neighbor_indices.shape[1] - points
    skew = mean_offset * (n_features / chi_mean)
    excess = np.linalg.norm(skew, axis=1) / np.maximum(_MAX_SKEW_RATIO * radius, 1e-30)
    return DeformedDistanceScorer(
        as_kernel_array(radius), as_kernel_array(skew / np.maximum(excess, 1)[:, None])
    )


def find_weighted_lle_neighbors(graph: LandmarkGraph) -> np.ndarray:
    """Return the neighbors of weighted LLE (Pan, Ge and Al Mamun, 2009): nearest by r / (a + b·cos θ).

    The radius a and the skew b belong to the candidate, and θ is the angle to its neighbors' mean offset.
    """
    return rerank_neighbors(graph, _fit_deformed_distributions(graph))


def build_weighted_lle_mapper(graph: LandmarkGraph, layout: Layout) -> RerankingMapper:
    return RerankingMapper.from_scorer(_fit_deformed_distributions(graph), graph, layout)
