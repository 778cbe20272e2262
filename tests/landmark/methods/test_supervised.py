"""The supervised LLE variants against their definitions."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.neighbors import KNeighborsClassifier

from patchfold import PatchfoldError
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.methods.lle import supervised
from patchfold.landmark.settings import METHODS, Settings
from tests.datasets import compute_r2, make_overlapping_classes
from tests.landmark.methods.reference import (
    argsort_nearest,
    build_dense_lle_matrix,
    build_exact_graph,
    compute_class_separation,
    compute_dense_eigenpairs,
    compute_equal_set_fraction,
    compute_subspace_angle,
    find_neighbors,
    fit_exact,
)

ROWS, LABELS = make_overlapping_classes()
DISTANCES, IS_DIFFERENT_CLASS = cdist(ROWS, ROWS), LABELS[:, None] != LABELS
SUPERVISED_METHOD_NAMES = [name for name, method in METHODS.items() if method.is_supervised]


def make_classes(n_rows, seed, offset=1.5, n_classes=3):
    labels = np.arange(n_rows) % n_classes
    return np.random.default_rng(seed).standard_normal((n_rows, 6)) + offset * np.eye(6)[labels], labels


def compute_neighbor_purity(neighbor_indices):
    return np.mean(LABELS[neighbor_indices] == LABELS[:, None])


def test_slle_separates_classes_better_than_lle():
    neighbor_indices = supervised.find_slle_neighbors(build_exact_graph(ROWS, "slle", LABELS))
    assert (
        compute_equal_set_fraction(
            neighbor_indices, argsort_nearest(DISTANCES + 0.2 * DISTANCES.max() * IS_DIFFERENT_CLASS)
        )
        == 1
    )
    assert (
        compute_neighbor_purity(find_neighbors(ROWS)),
        compute_neighbor_purity(neighbor_indices),
    ) == pytest.approx((0.64, 0.99), abs=0.01)
    actual = [
        compute_class_separation(fit_exact(ROWS, method, LABELS).transform(ROWS), LABELS)
        for method in ("lle", "slle")
    ]
    assert actual == pytest.approx([0.23, 0.49], abs=0.01)


@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_slle_collapses_each_class_at_alpha_one(n_components):
    coordinates = fit_exact(ROWS, "slle", LABELS, d=n_components, alpha=1).coordinates
    assert compute_class_separation(coordinates[:, :2], LABELS) == pytest.approx(1)
    np.testing.assert_allclose(coordinates.T @ coordinates / 180, np.eye(n_components), atol=1e-8)


@pytest.mark.parametrize(("alpha", "expected"), [(0, 1.0), (0.5, 0.96), (0.9, 0.14)])
def test_enhanced_slle_neighbors_match_definition(alpha, expected):
    neighbor_indices = supervised.find_enhanced_slle_neighbors(
        build_exact_graph(ROWS, "enhanced-slle", LABELS, alpha=alpha)
    )
    exponential = np.exp(DISTANCES**2 / np.mean(pdist(ROWS) ** 2))
    distances = np.where(IS_DIFFERENT_CLASS, np.sqrt(exponential) - alpha, np.sqrt(1 - 1 / exponential))
    assert compute_equal_set_fraction(neighbor_indices, argsort_nearest(distances)) > 0.9
    assert compute_neighbor_purity(neighbor_indices) == pytest.approx(expected, abs=0.01)


def test_probabilistic_slle_transforms_new_rows_by_predicted_class():
    slle_model, probabilistic_model = (
        fit_exact(ROWS, method, LABELS, alpha=1) for method in ("slle", "probabilistic-slle")
    )
    np.testing.assert_allclose(slle_model.coordinates, probabilistic_model.coordinates, atol=1e-8)
    new_rows = np.random.default_rng(1).standard_normal((600, 5)) + 1.5 * np.eye(5)[np.arange(600) % 3]
    ranking = probabilistic_model.mapper.scorer
    odds = np.exp(
        probabilistic_model.scaling.apply(new_rows).rows @ ranking.coefficients.T + ranking.intercepts
    )
    is_mixed = np.ptp(LABELS[argsort_nearest(cdist(new_rows, ROWS), exclude_self=False)], axis=1) > 0
    is_selected = is_mixed & (odds.max(axis=1) > 0.9 * odds.sum(axis=1))
    assert is_selected.sum() > 50
    class_coordinates = slle_model.coordinates[60 * odds[is_selected].argmax(axis=1)]
    np.testing.assert_allclose(
        probabilistic_model.transform(new_rows[is_selected]), class_coordinates, atol=1e-4
    )
    assert np.abs(slle_model.transform(new_rows[is_selected]) - class_coordinates).max() > 0.1


@pytest.mark.parametrize(("alpha", "expected"), [(0, 0.23), (0.1, 0.67), (1, 1)])
def test_guided_lle_separation_increases_with_alpha(alpha, expected):
    actual = compute_class_separation(fit_exact(ROWS, "guided-lle", LABELS, alpha=alpha).coordinates, LABELS)
    assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("n_classes", "n_components", "alpha"), [(3, 2, 0.1), (2, 3, 0.1), (5, 2, 0.5), (3, 3, 1e-5), (3, 2, 0)]
)
def test_guided_lle_matches_dense_eigenproblem(n_classes, n_components, alpha):
    rows, labels = make_classes(300, 0, n_classes=n_classes)
    averaging = (labels[:, None] == labels) / (300 / n_classes)
    matrix = (1 - alpha) * build_dense_lle_matrix(rows, find_neighbors(rows)) + alpha * (
        np.eye(300) - averaging
    )
    vectors, values = compute_dense_eigenpairs(matrix, n_components)
    model = fit_exact(rows, "guided-lle", labels, d=n_components, alpha=alpha)
    np.testing.assert_allclose(model.fit_metadata["eigenvalues"], values, rtol=1e-6)
    assert compute_subspace_angle(model.coordinates, vectors) < 1e-3


def test_slle_projection_equals_linear_regression_of_slle():
    model, target = fit_exact(ROWS, "slle-projection", LABELS), fit_exact(ROWS, "slle", LABELS).coordinates
    centered = ROWS - ROWS.mean(axis=0)
    np.testing.assert_allclose(
        model.transform(ROWS), centered @ np.linalg.lstsq(centered, target)[0], atol=1e-5
    )
    assert compute_r2(ROWS, target).max() < 0.9


@pytest.mark.parametrize("method", SUPERVISED_METHOD_NAMES)
@pytest.mark.parametrize("labeled_fraction", [1, 0.3])
def test_supervised_method_recovers_low_variance_class_direction(method, labeled_fraction):
    (rows, labels), (new_rows, new_labels) = (
        make_classes(n_rows, seed, offset=4, n_classes=2) for n_rows, seed in ((6000, 0), (500, 1))
    )
    rows[:, 2:], new_rows[:, 2:] = 3.5 * rows[:, 2:], 3.5 * new_rows[:, 2:]
    partial_labels = np.where(np.random.default_rng(2).random(6000) < labeled_fraction, labels, -1)

    def compute_accuracy(name):
        model = fit_rows(rows, Settings(method=name, scale="none"), partial_labels)
        return (
            KNeighborsClassifier(15)
            .fit(model.transform(rows), labels)
            .score(model.transform(new_rows), new_labels)
        )

    assert compute_accuracy(method) > 0.95 > 0.8 > compute_accuracy("pca")


@pytest.mark.parametrize("method", SUPERVISED_METHOD_NAMES)
def test_supervised_method_raises_without_two_classes(method):
    with pytest.raises(PatchfoldError, match="needs labels"):
        fit_exact(ROWS, method)
    with pytest.raises(PatchfoldError, match="1 class"):
        fit_exact(ROWS, method, np.zeros(180))
