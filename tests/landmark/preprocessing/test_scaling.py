"""The decisions of `scale="auto"` and of the automatic PCA step, and their effect on accuracy."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.preprocessing import scale

import patchfold as pf
from tests.datasets import compute_r2, make_swiss_roll
from tests.landmark.preprocessing.helpers import (
    compute_knn_accuracy,
    fit_test_scaling,
    make_cell_counts,
    make_clusters,
)


def make_patches(side):
    image = datasets.load_sample_image("flower.jpg")
    return extract_patches_2d(image, (side, side), max_patches=800, random_state=0).reshape(800, -1)


def make_spectra():
    rng, bands = np.random.default_rng(0), np.linspace(0, 1, 150)
    peaks = np.exp(-(((bands - rng.random((6, 1))) / 0.15) ** 2))
    return (rng.random((500, 6)) @ peaks + 0.003 * rng.normal(size=(500, 150))) * np.exp(-6 * bands)


def make_padded_roll():
    return np.hstack([make_swiss_roll()[0], 0.05 * np.random.default_rng(0).normal(size=(600, 20))])


SHARED_UNIT_INPUTS = {
    "roll": lambda: make_swiss_roll()[0],
    "rotated roll": lambda: make_swiss_roll()[0] @ np.random.default_rng(0).normal(size=(3, 128)),
    "roll among columns of noise": make_padded_roll,
    "digits": lambda: datasets.load_digits().data,
    "patches": lambda: make_patches(8),
    "spectra": make_spectra,
    "principal components": lambda: PCA(30, random_state=0).fit_transform(make_patches(5)),
}


@pytest.mark.parametrize("name", SHARED_UNIT_INPUTS)
def test_shared_unit_columns_are_only_centered(name):
    rows = SHARED_UNIT_INPUTS[name]()
    np.testing.assert_allclose(fit_test_scaling(rows).apply(rows).rows, rows - rows.mean(axis=0), atol=1e-4)


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_mixed_units_are_standardized(load):
    rows = load().data
    np.testing.assert_allclose(fit_test_scaling(rows).apply(rows).rows, scale(rows), atol=1e-5)


@pytest.mark.parametrize("factor", [1e-20, 1e-3, 1e20])
def test_embedding_is_invariant_to_unit(factor):
    rows, true_coordinates = make_swiss_roll()
    assert compute_r2(pf.LandmarkEmbedding().fit_transform(rows * factor), true_coordinates).min() > 0.99


def test_large_range_columns_are_rescaled_to_peers():
    rows, labels = make_clusters(n_features=40, separation=0.8)
    rows[:, :2] = np.random.default_rng(1).uniform(0, [1e4, 300], (600, 2))
    scaling = fit_test_scaling(rows)
    assert scaling.summarize(None)["rescaled_columns"] == [0, 1]
    assert (
        compute_knn_accuracy(scaling.apply(rows).rows, labels)
        > compute_knn_accuracy(rows[:, 2:], labels) - 0.02
    )


def test_rare_flag_weight_is_bounded():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=(20_000, 3)) * [1, 50, 1000], rng.random((20_000, 4)) < 0.0005])
    scaled = fit_test_scaling(rows).apply(rows).rows
    np.testing.assert_allclose(scaled[:, :3].std(axis=0), 1, atol=1e-4)
    assert 2 < np.ptp(scaled[:, 3:], axis=0).min() <= np.ptp(scaled[:, 3:], axis=0).max() < 8


@pytest.mark.parametrize("units", [[1, 1, 1, 1, 1], [1, 30, 1000, 1, 0.01]])
def test_outliers_do_not_change_factors(units):
    rng = np.random.default_rng(0)
    clean = rng.normal(size=(20_000, 5))
    contaminated = np.where(rng.random(clean.shape) < 0.003, 300 * rng.normal(size=clean.shape), clean)
    np.testing.assert_allclose(
        fit_test_scaling(contaminated * units).factor, fit_test_scaling(clean * units).factor, rtol=0.25
    )


@pytest.mark.parametrize("scale", ["auto", "standard"])
@pytest.mark.parametrize("variant", ["float32", "as text", "float64", "around zero"])
def test_rounding_noise_is_constant_and_not_novel(variant, scale):
    fractions = (
        np.random.default_rng(0).random((600, 7)).astype(np.float64 if variant == "float64" else np.float32)
    )
    total = (fractions / fractions.sum(axis=1, keepdims=True)).sum(axis=1) - (variant == "around zero")
    rows = np.column_stack(
        [
            make_swiss_roll()[0] * [1, 1, 100],
            total.astype(str).astype(float) if variant == "as text" else total,
        ]
    )
    scaling = fit_test_scaling(rows, scale=scale)
    assert np.ptp(total) > 0 and scaling.summarize(None)["constant_columns"] == [3]
    assert (
        not scaling.find_changed_constants(rows).any()
        and scaling.find_changed_constants(rows + 0.01)[:, 3].all()
    )


def test_small_steps_at_large_offset_are_not_rounding_noise():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=500), 1e9 + rng.integers(0, 3, 500), 1e9 + rng.random(500)])
    assert fit_test_scaling(rows).factor.all()


@pytest.mark.parametrize("metric", ["cosine", "jaccard"])
def test_origin_dependent_metric_gets_unscaled_rows(metric):
    rows = datasets.load_digits().data[:300] + 1
    expected = fit_test_scaling(rows, metric=metric, scale="none").apply(rows).rows
    np.testing.assert_array_equal(fit_test_scaling(rows, metric=metric).apply(rows).rows, expected)


@pytest.mark.parametrize("settings", [{"normalize": "none", "pca": 0}, {"scale": "center"}])
def test_automatic_steps_can_be_disabled(settings):
    scaling = fit_test_scaling(make_cell_counts()[0], **settings)
    assert scaling.counts is None and scaling.axes is None


def test_pca_step_improves_accuracy_on_noisy_rows():
    rows, labels = make_clusters(800, 500, separation=0.2)
    scaling = fit_test_scaling(rows)
    assert (
        scaling.n_scaled_features < 20
        and compute_knn_accuracy(scaling.apply(rows).rows, labels) > compute_knn_accuracy(rows, labels) + 0.05
    )


def test_pca_step_is_skipped_for_full_rank_signal():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 300))[rng.integers(0, 200, 1500)] + 0.5 * rng.normal(size=(1500, 300))
    assert fit_test_scaling(rows).axes is None and fit_test_scaling(rng.random((500, 200))).axes is None
