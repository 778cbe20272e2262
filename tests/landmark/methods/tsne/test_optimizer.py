"""The optimizer against a dense NumPy implementation of the t-SNE gradient."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from patchfold.landmark.methods.tsne.optimizer import TsneOptimizer, compute_affinities, optimize_embedding
from patchfold.landmark.neighbors import compute_euclidean_knn_graph
from patchfold.landmark.numerics.threads import use_threads


def make_optimizer_inputs(n_points, n_components, seed=0):
    rng = np.random.default_rng(seed)
    initial_coordinates = rng.normal(0, 20, (8, n_components))[rng.integers(8, size=n_points)] + rng.normal(
        0, 2, (n_points, n_components)
    )
    return compute_affinities(
        *compute_euclidean_knn_graph(rng.normal(size=(n_points, 5)), min(10, n_points - 1))
    ), initial_coordinates.astype(np.float32)


@pytest.mark.parametrize("n_components", [1, 2, 3, 6])
@pytest.mark.parametrize("n_points", [5, 75, 1500])
def test_first_step_matches_dense_gradient(n_points, n_components, monkeypatch):
    affinity_matrix, initial_coordinates = make_optimizer_inputs(n_points, n_components)
    differences = initial_coordinates[:, None].astype(float) - initial_coordinates
    kernel_values = 1 / (1 + np.sum(differences**2, axis=2))
    q = (kernel_values if n_components <= 2 else kernel_values**2) - np.eye(n_points)
    attraction, repulsion = (
        np.einsum("ij,ija->ia", w * kernel_values, differences)
        for w in (affinity_matrix.toarray(), n_points * q / q.sum())
    )
    approximate_step = (
        optimize_embedding(affinity_matrix, initial_coordinates, n_steps=1) - initial_coordinates
    ) / 0.8  # the gain of the first step
    # Open every tree node, which makes the repulsion exact.
    monkeypatch.setattr("patchfold.landmark.methods.tsne.optimizer._OPENING_THRESHOLD", np.float32(1e30))
    exact_step = (
        optimize_embedding(affinity_matrix, initial_coordinates, n_steps=1) - initial_coordinates
    ) / 0.8
    np.testing.assert_allclose(exact_step, repulsion - attraction, atol=1e-4)
    assert np.linalg.norm(approximate_step - exact_step) < (
        0.25 if n_components == 1 else 0.1
    ) * np.linalg.norm(repulsion)


def test_affinities_are_symmetric_and_sum_to_n_points():
    affinity_matrix = make_optimizer_inputs(200, 2)[0].toarray()
    np.testing.assert_allclose(affinity_matrix, affinity_matrix.T)
    assert affinity_matrix.sum() == pytest.approx(200) and not affinity_matrix.diagonal().any()


def test_only_free_points_move_towards_their_neighbors():
    rows = np.random.default_rng(0).normal(size=(600, 5)) + 30 * (np.arange(600) % 2)[:, None]
    initial_coordinates = np.random.default_rng(1).normal(size=(600, 2)).astype(np.float32)
    initial_coordinates[:500, 0] += np.where(np.arange(500) % 2, 12, -12)
    optimized = optimize_embedding(
        compute_affinities(*compute_euclidean_knn_graph(rows, 10)), initial_coordinates, n_fixed=500
    )
    assert np.array_equal(optimized[:500], initial_coordinates[:500])
    assert np.array_equal(
        cdist(optimized[500:], initial_coordinates[:500]).argmin(axis=1) % 2, np.arange(100) % 2
    )


def test_optimizer_is_independent_of_thread_count():
    affinity_matrix, initial_coordinates = make_optimizer_inputs(7000, 2)
    with use_threads(3):
        optimizer = TsneOptimizer(affinity_matrix, initial_coordinates)
        for _ in range(12):
            optimizer.step()
    assert np.array_equal(
        optimizer.coordinates, optimize_embedding(affinity_matrix, initial_coordinates, n_steps=12)
    )
