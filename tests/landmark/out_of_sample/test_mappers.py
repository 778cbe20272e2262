"""Out-of-sample mappers, and landmark embeddings from other libraries."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.manifold import Isomap
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.svm import SVR

from patchfold import PatchfoldError
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.settings import Settings
from tests.datasets import compute_r2, make_overlapping_classes, make_swiss_roll
from tests.landmark.methods.reference import (
    argsort_nearest,
    compute_class_separation,
    fit_exact,
    reconstruct_coordinates,
)

ROLL = make_swiss_roll()[0]
NEW_ROWS, NEW_LATENT_COORDINATES = make_swiss_roll(200, seed=7)


def test_eigenfunction_mapper_scales_reconstruction():
    model = fit_exact(ROLL, "lle", out_of_sample="eigenfunctions", mu=1e-6)
    unscaled = reconstruct_coordinates(
        NEW_ROWS, ROLL, argsort_nearest(cdist(NEW_ROWS, ROLL), exclude_self=False), model.coordinates
    )
    axis_scales = 1e-6 / (1e-6 - np.array(model.fit_metadata["eigenvalues"]))
    assert axis_scales[1] > 1.2
    np.testing.assert_allclose(model.transform(NEW_ROWS), unscaled * axis_scales, atol=1e-3)
    np.testing.assert_allclose(fit_exact(ROLL, "nystrom").transform(NEW_ROWS), unscaled, atol=1e-3)
    with pytest.raises(PatchfoldError, match="mu must exceed"):
        fit_exact(ROLL, "nystrom", mu=1e-9)


@pytest.mark.parametrize("method", ["eigenmaps", "kernel-pca", "lpp", "pca"])
def test_spectral_method_defaults_to_eigenfunction_mapper(method):
    explicit_model, default_model = (
        fit_exact(ROLL, method, out_of_sample=name) for name in ("eigenfunctions", None)
    )
    np.testing.assert_array_equal(explicit_model.transform(NEW_ROWS), default_model.transform(NEW_ROWS))


def test_kernel_mapper_matches_definition():
    model = fit_exact(ROLL, "ltsa", out_of_sample="kernel")
    squared_distances = cdist(ROLL, ROLL, "sqeuclidean")
    variances = np.sort(squared_distances)[:, 1]
    coefficients = np.linalg.pinv(softmax(-squared_distances / (2 * variances), axis=1)) @ model.coordinates
    expected = softmax(-cdist(NEW_ROWS, ROLL, "sqeuclidean") / (2 * variances), axis=1) @ coefficients
    np.testing.assert_allclose(model.transform(NEW_ROWS), expected, atol=1e-3)
    np.testing.assert_allclose(model.transform(ROLL), model.coordinates, atol=1e-5)


@pytest.mark.parametrize(
    ("regressor", "min_r2"),
    [("regressor", 0.999), (KNeighborsRegressor(3), 0.97), (SVR(gamma=0.05), 0.97)],
    ids=str,
)
def test_regressor_mapper_embeds_new_rows(regressor, min_r2):
    assert (
        compute_r2(
            fit_exact(ROLL, "ltsa", out_of_sample=regressor).transform(NEW_ROWS), NEW_LATENT_COORDINATES
        ).min()
        > min_r2
    )


def test_linear_mapper_preserves_midpoints():
    model = fit_exact(ROLL, "ltsa", out_of_sample="projection")
    endpoint_sums = model.transform(NEW_ROWS[:100]) + model.transform(NEW_ROWS[100:])
    np.testing.assert_allclose(
        model.transform((NEW_ROWS[:100] + NEW_ROWS[100:]) / 2), endpoint_sums / 2, atol=1e-5
    )


def test_inverse_transform_round_trips():
    model = fit_exact(ROLL, "lle")
    errors = np.linalg.norm(model.inverse_transform(model.transform(NEW_ROWS)) - NEW_ROWS, axis=1)
    assert np.median(errors) == pytest.approx(0.15, abs=0.02)


@pytest.mark.parametrize("method", ["tsne", "umap"])
def test_neighbor_embeddings_keep_new_rows_in_their_cluster(method):
    rng, labels = np.random.default_rng(0), np.arange(4000) % 8
    rows = rng.standard_normal((4000, 10)) + 9 * np.eye(10)[labels]
    embedding = fit_rows(rows[:3000], Settings(method=method, n_landmarks=300, scale="none")).transform(rows)
    classifier = KNeighborsClassifier().fit(embedding[:3000], labels[:3000])
    assert classifier.score(embedding[3000:], labels[3000:]) > 0.995
    assert compute_class_separation(embedding, labels) > 0.9


def test_external_estimator_embeds_landmarks_without_being_mutated():
    rows, latent_coordinates = make_swiss_roll(20_000, height=21)
    estimator = Isomap(n_neighbors=8)
    assert (
        compute_r2(
            fit_rows(rows, Settings(method=estimator, n_landmarks=500, scale="none")).transform(rows),
            latent_coordinates,
        ).min()
        > 0.97
    )
    assert not hasattr(estimator, "embedding_")


@pytest.mark.parametrize(
    ("estimator_components", "requested_components", "expected"), [(None, 2, 2), (3, 2, 3), (2, 1, 1)]
)
def test_external_estimator_component_count(estimator_components, requested_components, expected):
    assert fit_exact(ROLL, PCA(estimator_components), d=requested_components).transform(NEW_ROWS).shape == (
        200,
        expected,
    )


def test_supervised_estimator_receives_labels():
    rows, labels = make_overlapping_classes()
    expected = LinearDiscriminantAnalysis().fit_transform(rows, labels)
    embedding = fit_exact(rows, LinearDiscriminantAnalysis(), labels).transform(rows)
    np.testing.assert_allclose(embedding, expected, atol=1e-5)
