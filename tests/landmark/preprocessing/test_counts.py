"""The count normalizations, and their selection by measurement."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits, load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsRegressor

import patchfold as pf
from patchfold.landmark.preprocessing.count_selection import select_normalization
from patchfold.landmark.preprocessing.counts import CountNormalization
from tests.landmark.preprocessing.helpers import (
    add_missing_values,
    compute_knn_accuracy,
    fit_test_scaling,
    make_cell_counts,
)

N_ROWS = 500
LABELS = np.arange(N_ROWS) % 5


def make_profiles(rng, n_features, sigma=1.5):
    """Return each row's expected proportions, which depend on its label."""
    rates = rng.lognormal(0, sigma, n_features) * np.where(rng.random((5, n_features)) < 0.15, 5, 1)
    return (rates / rates.sum(axis=1, keepdims=True))[LABELS]


def make_counts(rng, n_features=600, log_depth=6.5):
    return rng.poisson(make_profiles(rng, n_features) * rng.lognormal(log_depth, 0.7, (N_ROWS, 1)))


def make_corrected_counts(rng):
    counts = make_counts(rng)
    return np.maximum(
        counts - 0.05 * counts.sum(axis=1, keepdims=True) * counts.mean(axis=0) / counts.mean() / 600, 0
    )


def make_bulk_counts(rng):
    return rng.poisson((make_counts(rng, 300, 14) + 50) * rng.gamma(5, 0.2, (N_ROWS, 300)))


def make_fractional_bulk_counts(rng):
    return make_bulk_counts(rng) * rng.uniform(0.9, 1, 300)


def make_density_only_flags(rng):
    return rng.random((N_ROWS, 300)) < 0.1 * (1 + LABELS[:, None] % 2)


def make_event_counters(rng):
    return make_counts(rng, 48, 4.5)


def make_microbiome_counts(rng):
    background = rng.dirichlet(30 * rng.dirichlet(np.full(300, 0.5)) + 0.01, N_ROWS)
    background[:, :5] += rng.gamma(1, 0.03, (N_ROWS, 5))
    dominance = rng.uniform(0.4, 0.9, (N_ROWS, 1))
    proportions = (1 - dominance) * background + dominance * np.eye(300)[LABELS]
    return rng.poisson(rng.lognormal(9, 0.6, (N_ROWS, 1)) * proportions)


def make_binary_peaks(rng):
    return rng.poisson(make_profiles(rng, 2500, 1) * rng.lognormal(5.8, 0.6, (N_ROWS, 1))) > 0


def make_ratings(rng, maxima=(4,)):
    """Return skewed ratings with a general factor, which resembles a size factor."""
    logits = rng.normal(-1.5, 0.6, (5, 60))[LABELS] + rng.normal(size=(N_ROWS, 1))
    return rng.binomial(np.resize(maxima, 60), 1 / (1 + np.exp(-logits)))


def make_mixed_ratings(rng):
    return make_ratings(rng, (2, 3, 6))


def make_survey(rng):
    return np.column_stack(
        [make_ratings(rng), rng.integers(18, 80, N_ROWS), rng.lognormal(10, 0.6, N_ROWS) // 1]
    )


def make_company_table(rng):
    """Return amounts that grow with a company's size, beside ratios and a year that do not."""
    amounts = (
        1e4 * make_profiles(rng, 36) * rng.lognormal(0, 1, (N_ROWS, 1)) * (rng.random((N_ROWS, 36)) < 0.8)
    )
    return np.column_stack([amounts, rng.uniform(0.3, 0.7, (N_ROWS, 6)), rng.integers(1990, 2020, N_ROWS)])


def make_constant_rate_counters(rng):
    return rng.poisson(rng.gamma(0.8, 2, 48), (N_ROWS, 48))


def make_volume_only_counters(rng):
    return rng.poisson(rng.gamma(0.8, 2, 48) * 2.0 ** LABELS[:, None])


def make_genotypes(rng):
    return add_missing_values(rng.binomial(2, rng.beta(1, 4, (5, 500))[LABELS]), 0.2)


def make_digit_pixels(rng):
    return rng.permutation(load_digits().data)[:N_ROWS]


def make_dark_patches(rng):
    image = np.maximum(load_sample_image("china.jpg").astype(int) - 50, 0)
    return extract_patches_2d(image, (4, 4), max_patches=N_ROWS, random_state=rng.integers(99)).reshape(
        N_ROWS, -1
    )


def make_spectra(rng):
    reflectances = 3000 + np.cumsum(rng.normal(0, 60, (5, 100)), axis=1)
    return np.rint(reflectances[LABELS] * rng.lognormal(0, 0.4, (N_ROWS, 1)))


def make_logged_counts(rng):
    counts = make_counts(rng)
    return np.log1p(1e3 * counts / counts.sum(axis=1, keepdims=True))


def make_tfidf(rng):
    return TfidfTransformer().fit_transform(make_counts(rng, log_depth=4)).toarray()


EXPECTED_METHODS = {
    **dict.fromkeys(
        [make_counts, make_corrected_counts, make_bulk_counts, make_fractional_bulk_counts], "counts"
    ),
    **dict.fromkeys([make_microbiome_counts, make_event_counters], "hellinger"),
    make_binary_peaks: "residuals",
    **dict.fromkeys(
        [
            make_ratings,
            make_mixed_ratings,
            make_survey,
            make_company_table,
            make_constant_rate_counters,
            make_volume_only_counters,
            make_density_only_flags,
            make_genotypes,
            make_digit_pixels,
            make_dark_patches,
            make_spectra,
            make_logged_counts,
            make_tfidf,
        ],
        "none",
    ),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("make_rows", EXPECTED_METHODS)
def test_selection_is_correct_and_invariant_to_row_order_dtype_and_one_cell(make_rows, seed):
    rng = np.random.default_rng(seed)
    rows = make_rows(rng)
    selection = select_normalization(rows)
    assert selection[0] == EXPECTED_METHODS[make_rows], selection
    assert select_normalization(rng.permutation(rows).astype(np.float64)) == selection
    for value in (0.5, -3, 1e9, np.nan):
        changed_rows = rows[:256].astype(np.float32)  # few enough that the changed row is measured
        changed_rows[rng.integers(256), rng.integers(rows.shape[1])] = value
        assert select_normalization(changed_rows)[0] == selection[0], value


@pytest.mark.parametrize("make_rows", [make_counts, make_microbiome_counts, make_binary_peaks])
def test_missing_values_do_not_change_the_selection(make_rows):
    rows = add_missing_values(make_rows(np.random.default_rng(0)))
    assert select_normalization(rows)[0] == EXPECTED_METHODS[make_rows]


@pytest.mark.parametrize(
    "rows",
    [np.zeros((50, 40)), np.full((50, 40), np.nan), np.eye(200), np.ones((1, 40)), np.ones((300, 200))],
)
def test_degenerate_input_is_not_normalized(rows):
    assert select_normalization(rows)[0] == "none"


@pytest.mark.parametrize("make_rows", [make_corrected_counts, make_microbiome_counts, make_event_counters])
def test_default_embedding_separates_labels(make_rows):
    rows = make_rows(np.random.default_rng(3))
    estimator = pf.LandmarkEmbedding()
    assert compute_knn_accuracy(estimator.fit_transform(rows), LABELS) > 0.9
    assert estimator.model_.preprocessing_summary["normalized_total"] > 0


def test_embedding_of_binary_peaks_shows_labels_and_not_depth():
    rows = make_binary_peaks(np.random.default_rng(3))
    embedding = pf.LandmarkEmbedding().fit_transform(rows)
    assert compute_knn_accuracy(embedding, LABELS) > 0.95
    assert cross_val_score(KNeighborsRegressor(10), embedding, np.log(rows.sum(axis=1))).mean() < 0.3


def test_embedding_of_counts_is_invariant_to_container_and_depth(tmp_path):
    rows, labels = make_cell_counts()
    store = pf.embed(sparse.csr_matrix(rows.astype(np.float32)), tmp_path / "store.zarr")
    assert compute_knn_accuracy(store.embedding[:], labels) > 0.97
    assert {"normalized_total", "pca_components"} <= set(store.model.summary)
    np.testing.assert_allclose(pf.LandmarkEmbedding().fit_transform(rows), store.embedding[:], atol=1e-4)
    np.testing.assert_allclose(
        pf.open(tmp_path / "store.zarr").model.transform(3 * rows), store.embedding[:], atol=1e-3
    )


@pytest.mark.parametrize(("method", "function"), [("counts", np.log1p), ("hellinger", np.sqrt)])
def test_rows_are_scaled_to_the_median_total_and_transformed(method, function):
    rows = make_cell_counts(100, 50)[0]
    totals = rows.sum(axis=1, keepdims=True)
    scaled_counts = rows / totals * np.median(totals)
    scaling = fit_test_scaling(rows, normalize=method, scale="center")
    expected = function(scaled_counts)
    np.testing.assert_allclose(scaling.apply(rows).rows, expected - expected.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(scaling.invert(scaling.apply(rows).rows), scaled_counts, rtol=1e-4, atol=1e-4)


def test_residuals_are_uncorrelated_with_log_depth():
    rows = make_binary_peaks(np.random.default_rng(0))
    depths = np.log(rows.sum(axis=1))
    hellinger_slope, residual_slope = (
        np.polyfit(depths, CountNormalization.fit(rows, method).apply(rows).sum(axis=1), 1)[0]
        for method in ("hellinger", "residuals")
    )
    assert abs(residual_slope) < 0.02 * hellinger_slope


@pytest.mark.parametrize("method", ["counts", "hellinger", "residuals"])
def test_complete_row_embedding_is_finite_and_reproducible(method, tmp_path):
    rows = make_counts(np.random.default_rng(0), 60)
    model = pf.embed(rows, tmp_path / "store.zarr", normalize=method, method="pca").model
    queries = np.vstack([rows[:3], -rows[0], 0 * rows[0], 1e30 * rows[0]])
    embedding, reopened_model = model.transform(queries), pf.open(tmp_path / "store.zarr").model
    assert np.isfinite(embedding).all()
    np.testing.assert_array_equal(
        np.vstack([reopened_model.transform(row[None]) for row in queries]), embedding
    )


def test_totals_are_extrapolated_over_missing_values():
    counts = CountNormalization(10, np.array([0.5, 0.3, 0.2]))
    totals = counts.compute_totals(np.array([[1, 2, 3], [np.nan, 3, 2], [np.nan] * 3, [0, 0, 0]]))
    np.testing.assert_allclose(totals, [6, 10, np.nan, 0])


def test_stored_record_without_a_method_applies_log_and_reads_negatives_as_missing():
    counts = CountNormalization.from_state(
        {"shares": np.array([0.5, 0.3, 0.2])}, {"kind": "counts", "total": 20}
    )
    np.testing.assert_allclose(counts.apply(np.array([[-1, 3, 2]])), np.log1p([[np.nan, 6, 4]]), rtol=1e-6)


def test_explicit_normalization_of_signed_values_raises():
    with pytest.raises(pf.PatchfoldError, match="Counts cannot be negative, but column 1"):
        fit_test_scaling(np.random.default_rng(0).random((50, 3)) * [1, -1, 1], normalize="counts")


@pytest.mark.parametrize("seed", range(4))
def test_selected_normalization_never_rejects_its_input(seed):
    rows = make_cell_counts(2000, 200, seed)[0]
    rows[:22, np.argmax(rows.sum(axis=0))] = -1  # over 1% of the rows, but often not of the measured ones
    assert fit_test_scaling(rows).apply(rows).is_valid.all()
