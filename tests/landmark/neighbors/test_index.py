"""The SIMD kernels against plain float64 references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from patchfold.landmark.neighbors import NeighborIndex, NeighborSearch, compute_euclidean_knn_graph
from patchfold.landmark.neighbors.projected_index import ProjectedIndex, project_rows, train_fastest_index
from tests.datasets import make_swiss_roll

SEEDS = st.integers(0, 2**16)


def find_reference_neighbors(rows, points, k):
    return np.argsort(cdist(rows, points, "sqeuclidean"), axis=1, kind="stable")[:, :k]


def compute_reference_weights(rows, neighbors, reg):
    offsets = neighbors.astype(float) - rows[:, None]
    gram = offsets @ offsets.swapaxes(1, 2)
    gram += reg * np.trace(gram, axis1=1, axis2=2)[:, None, None] * np.eye(gram.shape[1])
    weights = np.linalg.solve(gram, np.ones((*gram.shape[:2], 1)))[..., 0]
    return weights / weights.sum(axis=1, keepdims=True)


def make_high_dimensional_roll(n_rows, n_features, seed):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(n_features, 3)))[0].T
    noise = 0.03 * np.random.default_rng(seed).normal(size=(n_rows, n_features))
    return (make_swiss_roll(n_rows, seed)[0] @ rotation + noise).astype(np.float32)


def train_index(points, training_queries, k=12):
    exact_index = NeighborIndex.from_points(points)
    return train_fastest_index(
        exact_index, training_queries, exact_index.query(training_queries, 3 * k + 8)[0], k
    )


@given(SEEDS, st.integers(1, 70), st.integers(1, 700), st.integers(1, 100), st.integers(1, 40))
def test_exact_search_breaks_ties_by_index(seed, n_features, n_points, n_rows, k):
    rng = np.random.default_rng(seed)
    points, rows = (
        rng.integers(0, 5, (count, n_features)).astype(np.float32) for count in (n_points, n_rows)
    )
    indices, squared_distances = NeighborIndex.from_points(points).query(rows, min(k, n_points))
    np.testing.assert_array_equal(indices, find_reference_neighbors(rows, points, k))
    np.testing.assert_array_equal(
        squared_distances, np.take_along_axis(cdist(rows, points, "sqeuclidean"), indices, 1)
    )


@given(
    SEEDS, st.integers(1, 70), st.sampled_from([40, 400]), st.integers(1, 30), st.sampled_from([1e-3, 0.1])
)
def test_weights_and_interpolation_match_float64(seed, n_features, n_points, k, reg):
    rng = np.random.default_rng(seed)
    points, rows, values = (
        rng.normal(size=shape).astype(np.float32)
        for shape in ((n_points, n_features), (50, n_features), (n_points, 3))
    )
    neighborhoods = NeighborIndex.from_points(points).query_tiles(rows, k)
    indices, weights = (
        neighborhoods.to_row_order(neighborhoods.neighbor_indices),
        neighborhoods.compute_weights(reg),
    )
    expected = compute_reference_weights(rows, points[indices], reg)
    np.testing.assert_allclose(neighborhoods.to_row_order(weights), expected, atol=5e-4)
    np.testing.assert_allclose(
        neighborhoods.interpolate(weights, values),
        np.einsum("ik,ikd->id", expected, values[indices]),
        atol=2e-3,
    )


def test_masked_neighbors_get_zero_weight():
    rng = np.random.default_rng(0)
    points, rows = rng.normal(size=(100, 5)).astype(np.float32), rng.normal(size=(40, 5)).astype(np.float32)
    neighborhoods = NeighborIndex.from_points(points).query_tiles(rows, 8)
    mask = np.ones_like(neighborhoods.squared_distances)
    mask[:, [2, 5]] = 0
    weights = neighborhoods.to_row_order(neighborhoods.compute_weights(1e-2, mask))
    unmasked_ranks = [0, 1, 3, 4, 6, 7]
    np.testing.assert_array_equal(weights[:, [2, 5]], 0)
    expected = compute_reference_weights(
        rows, points[neighborhoods.to_row_order(neighborhoods.neighbor_indices)[:, unmasked_ranks]], 1e-2
    )
    np.testing.assert_allclose(weights[:, unmasked_ranks], expected, atol=1e-4)


@pytest.mark.parametrize("n_features", [3, 20, 100])
def test_trained_index_finds_neighbors_independently_of_batch(n_features):
    points, rows = (
        make_high_dimensional_roll(1500, n_features, 1),
        make_high_dimensional_roll(2000, n_features, 2),
    )
    index = train_index(points, make_high_dimensional_roll(9000, n_features, 3))
    assert isinstance(index, ProjectedIndex) == (n_features == 100)
    assert 0 < index.list_lengths.mean() < len(points) / 5
    neighborhoods = index.query_tiles(rows, 12)
    indices = neighborhoods.to_row_order(neighborhoods.neighbor_indices)
    assert (indices[:, :, None] == find_reference_neighbors(rows, points, 12)[:, None]).any(
        axis=2
    ).mean() > 0.985
    np.testing.assert_allclose(
        neighborhoods.to_row_order(neighborhoods.compute_weights(1e-3)),
        compute_reference_weights(rows, points[indices], 1e-3),
        atol=1e-3,
    )
    order = np.random.default_rng(0).permutation(len(rows))[:77]
    np.testing.assert_array_equal(
        index.query(rows[order], 12)[1], neighborhoods.to_row_order(neighborhoods.squared_distances)[order]
    )
    np.testing.assert_array_equal(index.query(points, 12)[0][:, 0], np.arange(len(points)))


def test_rows_far_from_every_cell_are_searched_exactly():
    points = make_high_dimensional_roll(1500, 3, 1)
    rows = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32) * 300
    squared_distances = train_index(points, make_high_dimensional_roll(9000, 3, 3)).query(rows, 5)[1]
    np.testing.assert_allclose(
        squared_distances, np.sort(cdist(rows, points, "sqeuclidean"))[:, :5], rtol=1e-5
    )


def test_index_trained_on_landmarks_generalizes_to_new_rows():
    points, rows = np.split(np.random.default_rng(0).normal(size=(2500, 50)).astype(np.float32), [2000])
    indices = NeighborSearch().build_index(points, points, 1).query(rows, 1)[0]
    assert np.mean(indices == find_reference_neighbors(rows, points, 1)) > 0.98


def test_recall_holds_on_isotropic_noise():
    points, training_queries, rows = np.split(
        np.random.default_rng(0).normal(size=(6000, 60)).astype(np.float32), [1500, 5500]
    )
    indices = train_index(points, training_queries).query(rows, 12)[0]
    assert (indices[:, :, None] == find_reference_neighbors(rows, points, 12)[:, None]).any(
        axis=2
    ).mean() > 0.98


@given(SEEDS, st.integers(1, 90), st.integers(1, 70), st.integers(1, 20))
def test_projection_matches_matrix_product(seed, n_features, n_axes, n_rows):
    rng = np.random.default_rng(seed)
    rows, axes = (rng.normal(size=(count, n_features)).astype(np.float32) for count in (n_rows, n_axes))
    np.testing.assert_allclose(project_rows(rows, axes), rows.astype(float) @ axes.T, atol=1e-4)


def test_knn_graph_excludes_self_among_duplicates():
    points = np.repeat(np.random.default_rng(0).normal(size=(60, 3)), 5, axis=0)
    for k in (2, 4):
        indices, squared_distances = compute_euclidean_knn_graph(points, k)
        assert not (indices == np.arange(300)[:, None]).any()
        assert not squared_distances.any()
