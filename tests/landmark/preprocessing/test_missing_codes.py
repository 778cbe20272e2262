"""Detection of missing-value codes, and the repeated extremes that are data."""

import numpy as np
import pytest

import patchfold as pf
from patchfold.landmark.fit import sample_rows
from patchfold.landmark.settings import Settings
from tests.datasets import compute_r2, make_s_curve
from tests.landmark.preprocessing.helpers import (
    compute_knn_accuracy,
    fit_test_scaling,
    make_cell_counts,
    make_clusters,
)


def detect_codes(rows):
    """Return the columns of each code that a default fit detects in `rows`."""
    sentinels = fit_test_scaling(rows, scale="center").summarize(None).get("sentinels", ())
    return {sentinel["value"]: sentinel["columns"] for sentinel in sentinels}


@pytest.mark.parametrize("code", [-200, -999.9, 65535])
@pytest.mark.parametrize("fraction", [0.004, 0.3, 0.8])
def test_code_is_missing_at_any_frequency(code, fraction):
    rows = make_clusters()[0].astype(np.float32) + 20
    is_code = (np.arange(600) < 600 * fraction)[:, None] & np.isin(np.arange(20), [2, 5])
    coded_rows, masked_rows = np.where(is_code, np.float32(code), rows), np.where(is_code, np.nan, rows)
    scaling = fit_test_scaling(coded_rows)
    assert detect_codes(coded_rows) == {code: [2, 5]}
    np.testing.assert_allclose(
        scaling.apply(coded_rows).rows, fit_test_scaling(masked_rows).apply(masked_rows).rows, atol=1e-4
    )
    np.testing.assert_array_equal(
        scaling.find_missing_values(np.where(is_code, code, rows.astype(float))), is_code
    )


def test_code_applies_only_to_columns_with_evidence():
    rng = np.random.default_rng(0)
    rain = rng.exponential(5, 900) * (rng.random(900) < 0.2)
    rows = np.column_stack([rng.normal(15, 8, 900), rng.uniform(2, 1500, 900), rain, rng.integers(1, 6, 900)])
    rows = np.column_stack([rows, rng.normal(0, 900, 900).round(), rng.normal(size=900)])
    rows[:30, [0, 1, 2, 4]], rows[30:40, 0], rows[40:60, 3] = -200, -9999, 99
    assert detect_codes(rows) == {-9999: [0], -200: [0, 1, 2], 99: [3]}
    is_missing = fit_test_scaling(rows).find_missing_values(np.full((1, 6), -200))
    assert np.flatnonzero(is_missing).tolist() == [0, 1, 2]


@pytest.mark.parametrize("code", [-1, -77.7, 8888])
def test_unconventional_value_is_code_only_if_unlike_columns_share_it(code):
    rows = np.random.default_rng(0).uniform([0, 20, 900], [1, 35, 1100], (500, 3))
    assert detect_codes(np.where((np.arange(500) < 40)[:, None], code, rows)) == {code: [0, 1, 2]}
    rows[:40, 0] = code
    assert not detect_codes(rows)


def test_code_outside_sample_is_found_by_scan():
    rows = np.random.default_rng(0).normal(size=(300_000, 2))
    rows[np.setdiff1d(np.arange(100), sample_rows(rows, Settings()).row_numbers)[:2], 1] = -999
    assert detect_codes(rows) == {-999: [1]}


@pytest.mark.parametrize("seed", range(3))
def test_repeated_extremes_are_data(seed):
    rng, shape = np.random.default_rng(seed), (1000, 4)
    is_extreme = rng.random((1000, 1)) < 0.1
    cases = {
        "stuck at zero": np.where(is_extreme, 0, rng.normal(1000, 5, shape)),
        "flags": rng.choice([-1, 500], shape),
        "valves": np.where(is_extreme, 100, rng.uniform(0, [3, 20, 40, 45], shape)),
        "idle speed": np.where(is_extreme, 620, rng.uniform(1400, 1600, shape)),
        "8-bit saturation": np.where(is_extreme, 255, rng.integers(20, [50, 80, 100, 120], shape)),
        "16-bit saturation": np.where(is_extreme, 65535, rng.integers(200, [2000, 3000, 5000, 9000], shape)),
        "years": rng.choice([92, 95, 99], shape),
        "round maximum": np.where(is_extreme, 1e7, rng.uniform(0, 2e6, shape)),
        "signs": rng.integers(-1, 2, shape),
        "design levels": rng.choice([-100, 0, 100], shape),
        "doses": np.column_stack([rng.choice([1, 3, 9], 1000), rng.normal(size=shape)]),
        "counts": make_cell_counts(n_genes=3000, seed=seed)[0],
        "duplicate rows": np.repeat(rng.lognormal(0, 1.5, (300, 10)), 2, axis=0),
    }
    assert not [name for name, rows in cases.items() if detect_codes(rows)]


@pytest.mark.parametrize("code", [9, -9])
@pytest.mark.parametrize("missing_fraction", [0.004, 0.1])
def test_genotype_code_is_detected(code, missing_fraction):
    rng = np.random.default_rng(0)
    labels, frequencies = rng.integers(0, 3, 300), rng.uniform(0.05, 0.95, 600)
    dosages = rng.binomial(2, rng.beta(9 * frequencies, 9 * (1 - frequencies), (3, 600))[labels])
    is_missing = rng.random(dosages.shape) < missing_fraction
    rows = np.where(is_missing, code, dosages)
    scaling = fit_test_scaling(rows)
    np.testing.assert_array_equal(scaling.find_missing_values(rows), is_missing)
    assert compute_knn_accuracy(scaling.apply(rows).rows, labels) > 0.95


def test_spike_equal_to_code_of_other_column_is_novel():
    rows = make_clusters()[0]
    rows[:100, 0] = 999
    estimator = pf.LandmarkEmbedding(method="pca").fit(rows)
    assert estimator.novelty(np.where(np.arange(20) == 1, 999, rows[100:])).min() > 1


@pytest.mark.parametrize("method", ["auto", "ltsa"])
@pytest.mark.parametrize("code", [-9999, 9.97e36])
def test_code_does_not_flatten_column(method, code):
    rows, true_coordinates = make_s_curve(600)
    rows[:2, 1] = code
    estimator = pf.LandmarkEmbedding(method=method).fit(rows)
    assert compute_r2(estimator.embedding_[2:], true_coordinates[2:]).min() > 0.95
    assert estimator.summary_["sentinels"] == [{"value": code, "columns": [1]}]
    assert np.isfinite(estimator.embedding_).all()


def test_rows_with_codes_do_not_distort_manifold():
    rows, true_coordinates = make_s_curve(6000)
    rows[:600, 1] = -9999
    embedding = pf.LandmarkEmbedding().fit_transform(rows)
    assert compute_r2(embedding[600:], true_coordinates[600:]).min() > 0.98


@pytest.mark.parametrize("fraction", [0.3, 0.8])
def test_rows_of_codes_get_coordinates_and_affect_neither_clusters_nor_alarms(fraction, tmp_path):
    rows = make_clusters(2000, 6, 4, separation=10)[0]
    has_no_data = np.random.default_rng(1).random(2000) < fraction
    rows[has_no_data] = -9999
    store = pf.embed(rows[:1500], tmp_path / "store.zarr")
    assert np.isfinite(store.embedding[:]).all()
    np.testing.assert_array_equal(np.isnan(store.novelty[:]), has_no_data[:1500])
    clusters = store.groups()
    assert len(clusters) == 4 and sum(cluster.size for cluster in clusters) <= np.sum(~has_no_data[:1500])
    assert store.append(rows[1500:]).verdict == "usual"
    assert store.append(np.full((100, 6), -9999.0)).verdict == "outage"
    assert store.update().added == 0


def test_rows_of_codes_do_not_affect_the_fitted_scaling():
    rows = make_clusters(3000, 400)[0]
    rows[400:] = -9999
    actual, expected = fit_test_scaling(rows), fit_test_scaling(rows[:400])
    np.testing.assert_allclose(actual.apply(rows[:400]).rows, expected.apply(rows[:400]).rows, atol=1e-3)
    assert actual.imputer.variance == pytest.approx(expected.imputer.variance)
