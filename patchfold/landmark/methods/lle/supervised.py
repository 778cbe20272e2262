"""Supervised variants of LLE. In the formulas, r is the Euclidean distance."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.sparse import csgraph

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.methods.lle.local_alignment import build_lle_matrix, solve_whitened_embedding
from patchfold.landmark.neighbors import find_exact_neighbors
from patchfold.landmark.neighbors.index import (
    as_kernel_array,
    compute_cluster_means,
    compute_squared_distances,
)
from patchfold.landmark.neighbors.metric_index import compute_neighbor_squared_distances
from patchfold.landmark.numerics.dense_linalg import compute_top_eigenpairs
from patchfold.landmark.numerics.eigen import (
    AlignmentMatrix,
    compute_lowest_eigenpairs,
    compute_lowest_eigenpairs_downdated,
    to_explicit_matrix,
)
from patchfold.landmark.out_of_sample.linear import build_linear_mapper
from patchfold.landmark.out_of_sample.reranking import ClassProbabilityScorer, RerankingMapper

#: Maps query indices (n,), candidate indices (n, c) and Euclidean distances (n, c) to distances (n, c).
DistanceFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _find_neighbors_by_distance(
    graph: LandmarkGraph, classes: np.ndarray, compute_distances: DistanceFunction
) -> np.ndarray:
    """Return neighbor indices of shape (n_landmarks, n_neighbors) under `compute_distances`.

    That function must increase with r both within a class and between classes, since each is searched by r.
    """
    points, n_neighbors, metric = graph.landmarks, graph.n_neighbors, graph.search.metric
    neighbor_indices = np.empty((len(points), n_neighbors), np.int32)
    for label in np.unique(classes):
        member_indices = np.flatnonzero(classes == label)
        other_indices = np.flatnonzero(classes != label)
        queries = points[member_indices]
        candidate_lists = [
            pool[find_exact_neighbors(metric, queries, points[pool], min(n_neighbors + 1, len(pool)))[0]]
            for pool in (member_indices, other_indices)
            if len(pool)
        ]
        candidate_indices = np.hstack(candidate_lists)
        squared_distances = compute_neighbor_squared_distances(queries, points, candidate_indices)
        scores = compute_distances(
            member_indices, candidate_indices, np.sqrt(squared_distances, dtype=np.float64)
        )
        scores[candidate_indices == member_indices[:, None]] = np.inf
        neighbor_indices[member_indices] = np.take_along_axis(
            candidate_indices, np.argsort(scores, axis=1, kind="stable")[:, :n_neighbors], 1
        )
    return neighbor_indices


def _get_classes(graph: LandmarkGraph) -> np.ndarray:
    assert graph.classes is not None
    return graph.classes


def _impute_classes(graph: LandmarkGraph) -> np.ndarray:
    """Return the classes, with each unlabeled landmark assigned that of the nearest labeled one.

    Without a class, unlabeled landmarks would reconnect the classes.
    """
    points, classes = graph.landmarks, _get_classes(graph).copy()
    if not (is_labeled := classes >= 0).all():
        nearest_indices, _ = find_exact_neighbors(
            graph.search.metric, points[~is_labeled], points[is_labeled], 1
        )
        classes[~is_labeled] = classes[is_labeled][nearest_indices[:, 0]]
    return classes


def _compute_class_penalty(graph: LandmarkGraph) -> float:
    """Return alpha·max(r). With many landmarks, one end of that pair is sought among those farthest from the mean."""
    points = graph.landmarks
    outermost = np.argsort(-np.linalg.norm(points - points.mean(axis=0), axis=1))[: (1 << 22) // len(points)]
    return float(graph.options["alpha"] * np.sqrt(compute_squared_distances(points[outermost], points).max()))


def find_slle_neighbors(graph: LandmarkGraph) -> np.ndarray:
    """Return the neighbors of supervised LLE (de Ridder et al., 2003), by r + alpha·max(r)·[the classes differ]."""
    classes, penalty = _impute_classes(graph), _compute_class_penalty(graph)
    return _find_neighbors_by_distance(
        graph,
        classes,
        lambda query_indices, candidate_indices, r: (
            r + penalty * (classes[query_indices, None] != classes[candidate_indices])
        ),
    )


def find_enhanced_slle_neighbors(graph: LandmarkGraph) -> np.ndarray:
    """Return the neighbors of enhanced supervised LLE (Zhang, 2009), by a distance that is bounded within a class.

    It is √(1 − exp(−r²/β)) within a class, and √exp(r²/β) − alpha between classes. Here β is the mean of r².
    """
    classes = _impute_classes(graph)
    beta = 2 * graph.landmarks.var(axis=0).sum()

    def compute_distances(
        query_indices: np.ndarray, candidate_indices: np.ndarray, r: np.ndarray
    ) -> np.ndarray:
        exponent = np.minimum(r**2 / beta, 100)
        between_class = np.exp(exponent / 2) - graph.options["alpha"]
        return np.where(
            classes[query_indices, None] != classes[candidate_indices],
            between_class,
            np.sqrt(-np.expm1(-exponent)),
        )

    return _find_neighbors_by_distance(graph, classes, compute_distances)


def _fit_class_probabilities(graph: LandmarkGraph) -> ClassProbabilityScorer:
    """Return a scorer of class probabilities: one-hot for labeled landmarks, or else from a logistic regression."""
    from scipy.special import softmax
    from sklearn.linear_model import LogisticRegression

    points, classes = graph.landmarks, _get_classes(graph)
    is_labeled, std = classes >= 0, np.sqrt(points.var(axis=0).mean())
    with warnings.catch_warnings():
        # It warns of slow convergence and of small classes, but approximate probabilities suffice to rank.
        warnings.simplefilter("ignore", UserWarning)
        classifier = LogisticRegression().fit(points[is_labeled] / std, classes[is_labeled])
    padding = len(classifier.classes_) - len(classifier.coef_)  # a binary model has one row of coefficients
    coefficients = np.pad(classifier.coef_ / std, ((padding, 0), (0, 0)))
    intercepts = np.pad(classifier.intercept_, (padding, 0))
    probabilities = softmax(points @ coefficients.T + intercepts, axis=1)
    probabilities[is_labeled] = classes[is_labeled, None] == classifier.classes_
    return ClassProbabilityScorer(
        as_kernel_array(coefficients),
        as_kernel_array(intercepts),
        as_kernel_array(probabilities),
        _compute_class_penalty(graph),
    )


def embed_probabilistic_slle(graph: LandmarkGraph) -> Layout:
    """Embed by probability-based SLLE (Zhao and Zhang, 2009), with neighbors by r + alpha·max(r)·(1 − q·q').

    q holds a point's class probabilities.
    """
    scorer = _fit_class_probabilities(graph)
    q = scorer.probabilities

    def compute_distances(
        query_indices: np.ndarray, candidate_indices: np.ndarray, r: np.ndarray
    ) -> np.ndarray:
        agreement = np.stack(
            [np.vecdot(q[query_indices], q[column]) for column in candidate_indices.T], axis=1
        )
        return r + scorer.penalty * (1 - agreement)

    neighbor_indices = _find_neighbors_by_distance(graph, q.argmax(axis=1), compute_distances)
    layout = solve_supervised_embedding(graph, build_lle_matrix(graph, neighbor_indices))
    return replace(layout, mapper=RerankingMapper.from_scorer(scorer, graph, layout))


def solve_supervised_embedding(graph: LandmarkGraph, matrix: AlignmentMatrix) -> Layout:
    """Solve as `solve_whitened_embedding` does, for a graph that the labels may have disconnected.

    Every embedding that collapses each connected component to a point then has zero cost. Of those, return the
    one along the principal axes of the component means.
    """
    matrix = to_explicit_matrix(matrix)
    component_count, component_labels = csgraph.connected_components(matrix, directed=False)
    if component_count == 1:
        return solve_whitened_embedding(graph, matrix)
    n_landmarks, n_components = len(component_labels), graph.n_components
    means, sizes = compute_cluster_means(
        graph.landmarks - graph.landmarks.mean(axis=0), component_labels, component_count
    )
    sqrt_sizes = np.sqrt(sizes)[:, None]
    scatter = (means * sqrt_sizes) @ (means * sqrt_sizes).T
    axes = compute_top_eigenpairs(
        scatter - (np.trace(scatter) or 1) * sqrt_sizes @ sqrt_sizes.T / n_landmarks,
        min(n_components, component_count - 1),
    )[0]
    eigenvectors = (axes / sqrt_sizes)[component_labels]
    eigenvalues = np.zeros(axes.shape[1])
    if component_count <= n_components:
        within_vectors, within_eigenvalues = compute_lowest_eigenpairs(
            matrix, n_components - len(eigenvalues), np.eye(component_count)[component_labels]
        )
        eigenvectors = np.hstack([eigenvectors, within_vectors])
        eigenvalues = np.append(eigenvalues, within_eigenvalues)
    return Layout(
        eigenvectors * np.sqrt(n_landmarks),
        eigenvalues,
        metadata={"embedding_cost": float(eigenvalues.sum())},
        n_connected_components=component_count,
    )


def solve_slle_projection(graph: LandmarkGraph, matrix: AlignmentMatrix) -> Layout:
    """Fit SLLE projection (Li and Zhang, 2011): the B that minimizes |(X − mean) B − Y|² for SLLE's embedding Y."""
    mapper = build_linear_mapper(graph, solve_supervised_embedding(graph, matrix))
    return Layout((graph.landmarks - mapper.origin) @ mapper.matrix, mapper=mapper)


def solve_guided_embedding(graph: LandmarkGraph, matrix: AlignmentMatrix) -> Layout:
    """Solve guided LLE, after Alipanahi and Ghodsi (2011), which rewards dependence on the labels as measured by HSIC.

    The matrix is (1 − alpha)·M + alpha·(I − P), where P replaces each labeled entry by its class mean.
    """
    alpha, classes = graph.options["alpha"], _get_classes(graph)
    one_hot = (classes[:, None] == np.unique(classes[classes >= 0])).astype(float)
    sqrt_sizes = np.sqrt(one_hot.sum(axis=0))
    centered = one_hot - np.outer(classes >= 0, sqrt_sizes**2 / np.sum(sqrt_sizes**2))
    cost = max(1 - alpha, 1e-4) * to_explicit_matrix(matrix)
    eigenvectors, eigenvalues = compute_lowest_eigenpairs_downdated(
        cost, np.sqrt(alpha) * centered / sqrt_sizes, graph.n_components
    )
    return Layout(eigenvectors * np.sqrt(len(eigenvectors)), eigenvalues + alpha)
