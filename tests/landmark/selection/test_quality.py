"""Quality metrics and graph functions, against scikit-learn, SciPy and golden values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness

from patchfold import PatchfoldError
from patchfold.landmark.graph.adjacency import (
    build_graph_from_edges,
    build_knn_graph,
    connect_components,
    find_geodesic_neighbors,
)
from patchfold.landmark.graph.shortcuts import remove_shortcuts
from patchfold.landmark.neighbors import compute_euclidean_knn_graph
from patchfold.landmark.selection import quality
from patchfold.landmark.training.landmark_sampling import find_distinct_indices, sample_farthest_points
from tests.datasets import make_swiss_roll


def test_swiss_roll_metrics_match_golden_values():
    rows, true_coordinates = make_swiss_roll()
    pca_embedding = PCA(2).fit_transform(rows)
    adjacency = build_knn_graph(rows, compute_euclidean_knn_graph(rows, 10)[0])
    assert quality.compute_knn_recall(rows, pca_embedding) == pytest.approx(0.4030, abs=1e-4)
    assert quality.compute_stress(rows, pca_embedding) == pytest.approx(0.10293, abs=1e-5)
    assert quality.compute_stress(rows, true_coordinates) == pytest.approx(0.708, abs=1e-3)
    assert quality.compute_trustworthiness(rows, pca_embedding) == pytest.approx(0.96289, abs=1e-5)
    assert quality.compute_continuity(rows, pca_embedding) == pytest.approx(0.98897, abs=1e-5)
    assert quality.compute_residual_variance(rows, pca_embedding) == pytest.approx(0.0349, abs=1e-4)
    assert quality.compute_residual_variance(rows, pca_embedding, adjacency) == pytest.approx(
        0.9101, abs=1e-4
    )


@given(st.integers(0, 2**16), st.integers(5, 120), st.integers(1, 12))
def test_trustworthiness_matches_scikit_learn(seed, n_rows, n_neighbors):
    rows, embedding = np.hsplit(np.random.default_rng(seed).normal(size=(n_rows, 7)), [5])
    n_neighbors = min(n_neighbors, (n_rows - 1) // 2)
    assert quality.compute_trustworthiness(rows, embedding, n_neighbors) == pytest.approx(
        trustworthiness(rows, embedding, n_neighbors=n_neighbors)
    )


def test_trustworthiness_error_names_max_n_neighbors():
    with pytest.raises(PatchfoldError, match="at most 3 for 7"):
        quality.compute_trustworthiness(np.eye(7), np.eye(7), 5)


def test_reconstruction_errors_are_zero_only_on_plane():
    true_coordinates = np.random.default_rng(0).random((300, 2))
    planar_rows = np.column_stack([true_coordinates, true_coordinates.sum(axis=1)])
    curved_rows = np.column_stack([true_coordinates, np.sin(9 * true_coordinates[:, 0])])
    planar_neighbors = compute_euclidean_knn_graph(planar_rows, 10)[0]
    curved_neighbors = compute_euclidean_knn_graph(curved_rows, 10)[0]
    assert (
        quality.compute_tangent_error(planar_rows, planar_neighbors, 2)
        < 1e-12
        < 1e-5
        < quality.compute_tangent_error(curved_rows, curved_neighbors, 2)
    )
    assert (
        quality.compute_weight_residual(planar_rows, planar_neighbors, 1e-9)
        < 1e-12
        < quality.compute_weight_residual(curved_rows, curved_neighbors, 0.1)
    )
    assert (
        quality.compute_embedding_cost(planar_rows, true_coordinates, planar_neighbors, 1e-9)
        < 1e-12
        < quality.compute_embedding_cost(planar_rows, curved_rows, planar_neighbors)
    )


@given(st.integers(0, 2**16), st.integers(1, 25))
def test_geodesic_neighbors_match_scipy_dijkstra(seed, n_neighbors):
    points = np.random.default_rng(seed).normal(size=(80, 3))
    adjacency = connect_components(points, build_knn_graph(points, compute_euclidean_knn_graph(points, 2)[0]))
    nodes, lengths = find_geodesic_neighbors(adjacency, n_neighbors)
    geodesic_distances = csgraph.dijkstra(adjacency)
    np.testing.assert_allclose(lengths, np.sort(geodesic_distances, axis=1)[:, 1 : n_neighbors + 1])
    np.testing.assert_allclose(lengths, np.take_along_axis(geodesic_distances, nodes, 1))


def test_shortcut_removal_removes_only_shortcuts():
    rows, true_coordinates = make_swiss_roll(1500)
    sources = np.argsort(true_coordinates[:, 0])[[100, 300, 1400]]
    clean_graph = build_knn_graph(rows, compute_euclidean_knn_graph(rows, 8)[0])
    targets = np.where(
        cdist(true_coordinates[sources], true_coordinates) > 30, cdist(rows[sources], rows), np.inf
    ).argmin(axis=1)
    graph_with_shortcuts = clean_graph.maximum(build_graph_from_edges(rows, sources, targets))
    assert (remove_shortcuts(graph_with_shortcuts, np.random.default_rng(0)) != clean_graph).nnz == 0


def test_farthest_point_sampling_matches_naive_loop():
    rows = np.random.default_rng(0).normal(size=(500, 4)).astype(np.float32)
    expected_indices = [0]
    while len(expected_indices) < 40:
        expected_indices.append(cdist(rows, rows[expected_indices]).min(axis=1).argmax())
    assert sample_farthest_points(rows, 40, np.random.default_rng(0)).tolist() == expected_indices


def test_rows_that_differ_only_in_sign_or_order_are_distinct():
    rows = np.array([[1, 2], [2, 1], [-1, -2], [1, 2], [-1, 2], [2, 1]], np.float32)
    assert find_distinct_indices(rows).tolist() == [0, 1, 2, 4]
