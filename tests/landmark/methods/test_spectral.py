"""PCA, kernel PCA, LPP and Laplacian eigenmaps, with their golden values."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles
from sklearn.decomposition import PCA, KernelPCA

from patchfold.landmark.fit import fit_rows
from patchfold.landmark.methods.laplacian import build_affinity_matrix
from patchfold.landmark.selection import quality
from patchfold.landmark.settings import Settings
from tests.datasets import compute_knn_recall, compute_r2, make_swiss_roll
from tests.landmark.methods.reference import (
    argsort_nearest,
    build_exact_graph,
    compute_subspace_angle,
    fit_exact,
)

ROLL = make_swiss_roll()[0]
NEW_ROWS = make_swiss_roll(200, seed=7)[0]
CENTERED_OPTIONS = {"sigma": 1, "unit_directions": True}
UNCENTERED_OPTIONS = {**CENTERED_OPTIONS, "center": False}


def assert_allclose_up_to_sign(actual, expected, tolerance):
    np.testing.assert_allclose(actual * np.sign(np.sum(actual * expected, axis=0)), expected, atol=tolerance)


def test_pca_of_four_points_matches_golden_values():
    rows = np.array([[1, 1], [2, 1], [3, 3], [4, 4.0]])
    model = fit_exact(rows, "pca", k=None)
    np.testing.assert_allclose(model.fit_metadata["explained_variance"], [3.8147225, 0.1019442], rtol=1e-6)
    assert model.fit_metadata["explained_variance_ratio"][0] == pytest.approx(0.9739717)
    np.testing.assert_allclose(
        model.transform(rows)[:, 0], [-1.924566, -1.275380, 0.895065, 2.304881], atol=1e-5
    )


def test_pca_with_variance_fraction_matches_scikit_learn_on_all_rows():
    rows = np.random.default_rng(0).standard_normal((150_000, 12)) * 0.6 ** np.arange(12)
    model = fit_rows(rows, Settings(method="pca", n_components=0.95, scale="none"))
    reference = PCA(0.95).fit(rows)
    assert model.n_components == reference.n_components_ == 3
    np.testing.assert_allclose(
        model.fit_metadata["explained_variance_ratio"], reference.explained_variance_ratio_, rtol=1e-6
    )
    assert_allclose_up_to_sign(model.transform(rows[:100]), reference.transform(rows[:100]), 1e-5)


@pytest.mark.parametrize(
    ("method", "options", "recall", "stress", "correlation", "eigenvalues"),
    [
        ("pca", {}, 0.4030, 0.10293, 0.1693, None),
        ("lpp", UNCENTERED_OPTIONS, 0.5440, 0.11146, 0.2437, [0.0043205, 0.0044869, 0.0128304]),
        ("lpp", CENTERED_OPTIONS, 0.4137, None, 0.0040, [0.0044857, 0.0050978, 0.0482872]),
        ("eigenmaps", {"sigma": 1}, 0.5340, 0.50140, 0.9595, [0.00028800, 0.00125264]),
    ],
)
def test_swiss_roll_metrics_match_golden_values(method, options, recall, stress, correlation, eigenvalues):
    embedding = fit_exact(ROLL, method, **options).transform(ROLL)
    assert compute_knn_recall(ROLL, embedding) == pytest.approx(recall, abs=4e-4)
    assert abs(np.corrcoef(embedding[:, 0], np.hypot(*ROLL.T[::2]))[0, 1]) == pytest.approx(
        correlation, abs=1e-4
    )
    if stress:
        assert quality.compute_stress(ROLL, embedding) == pytest.approx(stress, abs=2e-5)
    if eigenvalues:
        actual = fit_exact(ROLL, method, d=len(eigenvalues), **options).fit_metadata["eigenvalues"]
        np.testing.assert_allclose(actual, eigenvalues, rtol=3e-5)


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("pca", {}, [0.3953, 0.3900, 0.3958, 0.3997]),
        ("lpp", UNCENTERED_OPTIONS, [0.5095, 0.4863, 0.4645, 0.4593]),
        ("lpp", CENTERED_OPTIONS, [0.3940, 0.3935, 0.3978, 0.3995]),
    ],
)
def test_knn_recall_matches_golden_values_for_other_seeds(method, options, expected):
    rolls = [make_swiss_roll(seed=seed)[0] for seed in range(2, 6)]
    actual = [compute_knn_recall(rows, fit_exact(rows, method, **options).transform(rows)) for rows in rolls]
    assert actual == pytest.approx(expected, abs=4e-4)


def test_only_uncentered_lpp_depends_on_origin():
    actual = [
        compute_knn_recall(ROLL, fit_exact(ROLL + 100, "lpp", **options).coordinates)
        for options in (UNCENTERED_OPTIONS, CENTERED_OPTIONS)
    ]
    assert actual == pytest.approx([0.5990, 0.4137], abs=4e-4)
    degree_normalized = fit_exact(ROLL, "lpp", sigma=1, center=False).coordinates
    assert compute_knn_recall(ROLL, degree_normalized) == pytest.approx(0.5388, abs=4e-4)
    first_column = fit_exact(ROLL, "lpp", **UNCENTERED_OPTIONS).coordinates[:, 0]
    matrix = build_affinity_matrix(build_exact_graph(ROLL, "lpp", sigma=1))
    assert first_column**2 @ matrix.sum(axis=1) - first_column @ matrix @ first_column == pytest.approx(
        474.76505
    )


def test_lpp_ignores_linearly_dependent_features():
    augmented_rows = np.column_stack([ROLL, ROLL @ [1, 2, 3], np.ones(600)])
    assert compute_r2(ROLL, fit_exact(augmented_rows, "lpp").transform(augmented_rows)).min() > 0.99999


@pytest.mark.parametrize("options", [{"sigma": 1}, {"weights": "binary"}])
def test_eigenmaps_is_degree_normalized_and_extends_by_nystrom_formula(options):
    model = fit_exact(ROLL, "eigenmaps", **options)
    matrix = build_affinity_matrix(build_exact_graph(ROLL, "eigenmaps", **options))
    coordinates, degrees = model.coordinates, matrix.sum(axis=1)
    np.testing.assert_allclose(coordinates.T * degrees @ coordinates, np.eye(2), atol=1e-8)
    np.testing.assert_allclose(degrees @ coordinates, 0, atol=1e-8)
    squared_distances = cdist(NEW_ROWS, ROLL, "sqeuclidean")
    neighbor_indices = argsort_nearest(squared_distances, exclude_self=False)
    weights = np.exp(-np.take_along_axis(squared_distances, neighbor_indices, 1) / 2 * ("sigma" in options))
    means = np.einsum(
        "ia,iad->id", weights / weights.sum(axis=1, keepdims=True), coordinates[neighbor_indices]
    )
    np.testing.assert_allclose(
        model.transform(NEW_ROWS), means / np.subtract(1, model.fit_metadata["eigenvalues"]), atol=1e-7
    )


@pytest.mark.parametrize("n_rows", [300, 700])
@pytest.mark.parametrize("kernel_name", ["rbf", "polynomial", "linear"])
def test_kernel_pca_matches_scikit_learn(n_rows, kernel_name):
    rows = make_swiss_roll(n_rows)[0]
    rows = np.vstack([rows, rows[:40]])
    reference = KernelPCA(2, kernel=kernel_name.removesuffix("nomial"), gamma=0.01, eigen_solver="dense").fit(
        rows
    )
    expected = reference.transform(NEW_ROWS)
    actual = fit_exact(rows, "kernel-pca", kernel=kernel_name, gamma=0.01).transform(NEW_ROWS)
    assert_allclose_up_to_sign(actual, expected, 1e-4 * expected.std())


def test_kernel_pca_separates_concentric_circles_unlike_pca():
    rows, labels = make_circles(200, factor=0.3, noise=0.03, random_state=0)
    assert compute_r2(fit_exact(rows, "kernel-pca", gamma=5).transform(rows), labels) > 0.98
    assert compute_r2(fit_exact(rows, "pca").transform(rows), labels) < 0.01


def test_landmark_kernel_pca_approximates_full_kernel_pca():
    rows = np.random.default_rng(0).exponential([3, 2, 1], (2000, 3))
    model = fit_rows(
        rows, Settings(method="kernel-pca", n_landmarks=150, scale="none", options={"gamma": 0.05})
    )
    assert (
        compute_subspace_angle(
            model.transform(rows), KernelPCA(2, kernel="rbf", gamma=0.05).fit_transform(rows)
        )
        < 0.05
    )
