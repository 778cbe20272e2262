"""Imputation of missing values, and the rows and inputs that lack too much information for it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.datasets import load_digits, load_wine
from sklearn.neighbors import KNeighborsClassifier

import patchfold as pf
from patchfold.errors import DataWarning
from patchfold.landmark.preprocessing.imputation import Imputer
from tests.datasets import compute_r2, make_s_curve, make_swiss_roll
from tests.landmark.preprocessing.helpers import (
    add_missing_values,
    compute_knn_accuracy,
    fit_test_scaling,
    make_cell_counts,
    make_clusters,
)


@given(st.integers(0, 2**16), st.sampled_from([(6, 6), (12, 3), (40, 8)]), st.floats(0.05, 0.8))
@settings(max_examples=30, deadline=None)
def test_imputed_values_equal_the_gaussian_conditional_mean(seed, shape, missing_fraction):
    rng = np.random.default_rng(seed)
    axes, variances, mean = (
        np.linalg.qr(rng.normal(size=shape))[0],
        rng.uniform(1, 9, shape[1]),
        rng.normal(size=shape[0]),
    )
    covariance = axes * (variances - 0.5) @ axes.T + 0.5 * np.eye(shape[0])
    rows, is_missing = (
        rng.normal(size=(5, shape[0])).astype(np.float32),
        rng.random((5, shape[0])) < missing_fraction,
    )
    is_missing[:, 0], is_missing[1] = False, is_missing[0] & (np.arange(shape[0]) > 0)
    imputed_rows = np.where(is_missing, np.float32(np.nan), rows)
    imputer = Imputer(mean, axes * np.sqrt(1 - 0.5 / variances), 0.5, 1e9)
    assert imputer.fill(imputed_rows, is_missing.sum(axis=1).astype(np.uint32)).all()
    for row, imputed_row, mask in zip(rows, imputed_rows, is_missing, strict=True):
        slopes = np.linalg.solve(covariance[~mask][:, ~mask], covariance[~mask][:, mask])
        np.testing.assert_allclose(imputed_row[mask], mean[mask] + (row - mean)[~mask] @ slopes, atol=1e-5)


@pytest.mark.parametrize(
    "load_dataset",
    [lambda: load_digits(return_X_y=True), lambda: load_wine(return_X_y=True), make_cell_counts],
)
def test_five_percent_missing_preserves_accuracy(load_dataset):
    rows, labels = (values[:900] for values in load_dataset())
    complete, incomplete = (
        pf.LandmarkEmbedding().fit_transform(data) for data in (rows, add_missing_values(rows))
    )
    assert compute_knn_accuracy(incomplete, labels) > compute_knn_accuracy(complete, labels) - 0.02


def test_high_dimensional_roll_is_unrolled_without_complete_rows(tmp_path):
    rows, truth = make_swiss_roll(900)
    incomplete = add_missing_values(
        rows @ np.linalg.qr(np.random.default_rng(0).normal(size=(80, 3)))[0].T, 0.2
    )
    store = pf.embed(incomplete, tmp_path / "store.zarr")
    assert compute_r2(store.embedding[:], truth).min() > 0.99
    np.testing.assert_array_equal(store["missing"][:], np.isnan(incomplete).sum(axis=1))


@pytest.mark.parametrize("scale", ["auto", "standard"])
@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize(
    ("shape", "n_rows"), [(make_swiss_roll, 150), (make_swiss_roll, 2000), (make_s_curve, 300)]
)
def test_surface_row_without_one_of_three_coordinates_is_invalid(shape, n_rows, column, scale):
    rows = shape(n_rows)[0]
    rows[::4, column] = np.nan
    np.testing.assert_array_equal(
        fit_test_scaling(rows, scale=scale).apply(rows).is_valid, np.arange(n_rows) % 4 > 0
    )


def test_noisy_surface_row_without_one_coordinate_is_invalid():
    rows = datasets.make_swiss_roll(3000, noise=0.5, random_state=0)[0]
    rows[::10, 2] = np.nan
    assert fit_test_scaling(rows).apply(rows).is_valid[::10].mean() < 0.05


def test_nonlinear_dependency_imputes_a_sensor_after_a_fit_to_complete_rows():
    def make_sensors(n_rows, seed):
        u, v = np.random.default_rng(seed).uniform(-1, 1, (2, n_rows))
        return np.column_stack([u, v, u + v, u - v, np.cos(3 * u) * v])

    model, queries = (
        pf.LandmarkEmbedding(method="pca").fit(make_sensors(4000, 0)).model_,
        make_sensors(500, 1),
    )
    incomplete = np.where(np.arange(5) == 4, np.nan, queries)
    errors = (model.scaling.scale_and_impute(incomplete) - model.scaling.scale_and_impute(queries))[:, 4]
    assert np.isnan(errors).mean() < 0.05 and np.nanstd(errors) < queries[:, 4].std() / 5
    assert np.mean(model.novelty(incomplete) > 1) < 0.1
    assert np.mean(model.novelty(incomplete + 30 * np.eye(5)[3]) > 1) > 0.9


@pytest.mark.parametrize(
    "load_dataset", [make_clusters, make_cell_counts, lambda: make_clusters(n_features=5, separation=6)]
)
def test_coordinates_do_not_depend_on_the_batch(load_dataset):
    rows = add_missing_values(load_dataset()[0], 0.1)
    model = pf.LandmarkEmbedding(method="lle").fit(rows).model_
    single_row_embedding = np.vstack([model.transform(row[None]) for row in rows[:60]])
    np.testing.assert_array_equal(single_row_embedding, model.transform(rows)[:60])


def test_mostly_missing_columns_are_reported_and_ignored():
    table = pd.DataFrame(make_clusters()[0]).add_prefix("s")
    incomplete = table.assign(s3=np.nan, s7=table["s7"].where(table.index < 20)).to_numpy()
    model = replace(pf.LandmarkEmbedding(method="pca").fit(incomplete).model_, feature_names=list(table))
    assert model.preprocessing_summary["dead_columns"] == ["s3", "s7"]
    sparse_result, complete_result = (
        model.transform_block(incomplete),
        model.transform_block(table.to_numpy()),
    )
    assert not sparse_result.missing.any()
    np.testing.assert_array_equal(sparse_result.embedding, complete_result.embedding)
    np.testing.assert_array_equal(sparse_result.novelty, complete_result.novelty)


def test_absent_features_equal_missing_values():
    rows, labels = make_clusters()
    table = pd.DataFrame(rows).add_prefix("s")
    model = pf.LandmarkEmbedding(method="pca").fit(table).model_
    with pytest.warns(DataWarning, match="'s2', 's9'"):
        embedding = model.transform(table.drop(columns=["s2", "s9"]))
    np.testing.assert_array_equal(embedding, model.transform(table.assign(s2=np.nan, s9=np.nan)))
    assert (
        compute_knn_accuracy(embedding, labels) > compute_knn_accuracy(model.transform(table), labels) - 0.02
    )
    with pytest.raises(pf.PatchfoldError, match="Missing feature 's0'"):
        model.transform(table.add_prefix("other_"))


def test_absent_features_are_judged_by_information_and_not_by_number():
    signal, labels = make_clusters(n_features=30)
    table = pd.DataFrame(np.hstack([signal, np.random.default_rng(1).normal(size=(600, 270))])).add_prefix(
        "s"
    )
    model = pf.LandmarkEmbedding(scale="center").fit(table).model_
    with pytest.warns(DataWarning, match="and 262 more"):
        assert compute_knn_accuracy(model.transform(table.iloc[:, :30]), labels) > 0.97
    with pytest.raises(pf.PatchfoldError, match="too little information"):
        model.transform(table.iloc[:, 30:])


def test_query_without_the_rare_half_of_the_genes_is_classified():
    rows, labels = make_cell_counts()
    table = pd.DataFrame(rows[:, np.argsort(rows.sum(axis=0))]).add_prefix("gene")
    model = pf.LandmarkEmbedding().fit(table[:400], labels[:400]).model_
    with pytest.warns(DataWarning, match="Missing feature 'gene0'"):
        assert np.mean(model.predict(table.iloc[400:, 300:]) == labels[400:]) > 0.95


@pytest.mark.parametrize("missing_fraction", [0.7, 0.85])
def test_low_coverage_genotypes_join_their_population(missing_fraction):
    rng = np.random.default_rng(0)
    labels, is_low_coverage = np.arange(400) % 4, np.arange(400) % 5 == 0
    rows = rng.binomial(2, rng.beta(9, 9, (4, 1500))[labels]).astype(np.float32)
    rows[is_low_coverage] = add_missing_values(rows[is_low_coverage], missing_fraction)
    embedding = pf.LandmarkEmbedding().fit_transform(rows)
    classifier = KNeighborsClassifier(10).fit(embedding[~is_low_coverage], labels[~is_low_coverage])
    assert classifier.score(embedding[is_low_coverage], labels[is_low_coverage]) > 0.9


@pytest.mark.parametrize("n_features", [2, 3, 4, 6, 12])
@pytest.mark.parametrize("seed", range(4))
def test_table_row_with_half_of_its_features_is_valid(n_features, seed):
    rng = np.random.default_rng(seed)
    columns = [rng.normal(size=800), rng.integers(0, 2, 800), rng.lognormal(size=800), rng.poisson(2, 800)]
    columns += list(rng.normal(size=(8, 800)))
    rows = rng.permutation(columns)[:n_features].T * 30.0 ** np.arange(n_features)
    rows = add_missing_values(rows, 0.2)
    is_valid = fit_test_scaling(rows).apply(rows).is_valid
    assert is_valid[np.isfinite(rows).mean(axis=1) >= 0.5].all()


def test_row_with_one_of_many_independent_features_is_invalid():
    rows = np.random.default_rng(0).normal(size=(800, 12))
    queries = np.where(np.arange(12) < np.array([[0], [1], [6]]), rows[:3], np.nan)
    assert fit_test_scaling(rows).apply(queries).is_valid.tolist() == [False, False, True]


def test_missing_category_is_imputed_as_probabilities():
    rows, labels = make_clusters(n_features=4, separation=6)
    rows = np.hstack([rows, np.eye(5)[labels]]).astype(np.float32)
    rows[::3, 4:] = np.nan
    assert Imputer.fit(rows).fill(rows, np.isnan(rows).sum(axis=1).astype(np.uint32)).all()
    np.testing.assert_allclose(rows[:, 4:].sum(axis=1), 1, atol=1e-3)
    assert np.mean(rows[::3, 4:].argmax(axis=1) == labels[::3]) > 0.97


def test_stored_record_without_a_validity_rule_requires_a_precise_position():
    rows = np.random.default_rng(0).normal(size=(2000, 4)).astype(np.float32)
    arrays, attributes = Imputer.fit(rows).to_state()
    assert not attributes.pop("requires_precise_position")
    assert not Imputer.from_state(arrays, attributes).can_impute(np.arange(4) < 2)


def test_input_without_valid_rows_raises():
    with pytest.raises(pf.PatchfoldError, match="Only 0 rows have enough non-missing features"):
        pf.LandmarkEmbedding().fit(
            np.where(np.arange(600)[:, None] % 3 == np.arange(3), np.nan, make_swiss_roll()[0])
        )


def test_set_metric_imputes_values_that_occur():
    rows = load_digits().data[:400] > 8
    scaled = fit_test_scaling(add_missing_values(rows), metric="jaccard").apply(add_missing_values(rows))
    assert scaled.is_valid.all() and np.mean(scaled.rows == rows) > 0.99


def test_model_without_an_imputer_accepts_complete_rows_only():
    rows = make_clusters()[0]
    scaled = replace(fit_test_scaling(rows), imputer=None).apply(add_missing_values(rows))
    np.testing.assert_array_equal(scaled.is_valid, np.isfinite(add_missing_values(rows)).all(axis=1))
