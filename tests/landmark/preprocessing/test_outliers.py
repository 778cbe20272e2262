"""Outliers must not flatten their column, and heavy tails must keep the plain scaling."""

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import scale

import patchfold as pf
from patchfold.landmark.fit import sample_rows
from patchfold.landmark.settings import Settings
from patchfold.visualization.model_summary import format_summary
from tests.datasets import compute_r2, make_s_curve
from tests.landmark.preprocessing.helpers import fit_test_scaling


def test_outlier_outside_sample_is_found_by_scan():
    rows = np.random.default_rng(0).normal([5, 300], [1, 20], (300_000, 2))
    unsampled_index = np.setdiff1d(np.arange(100), sample_rows(rows, Settings()).row_numbers)[0]
    rows[unsampled_index, 1] = 1e9
    scaled = np.delete(fit_test_scaling(rows, scale="standard").apply(rows).rows, unsampled_index, 0)
    np.testing.assert_allclose(scaled.std(axis=0), 1, atol=0.03)


def test_pca_axes_ignore_outlier():
    rng = np.random.default_rng(0)
    true_coordinates = rng.normal(size=(20_000, 2))
    rows = true_coordinates @ rng.normal(size=(2, 6))
    rows[5, 3] = 1e30
    assert (
        compute_r2(pf.LandmarkEmbedding(method="pca").fit_transform(rows)[6:], true_coordinates[6:]).min()
        > 0.999
    )


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_and_sparse_counts_are_not_clipped(seed):
    rng, size = np.random.default_rng(seed), (20_000, 8)
    rare = rng.poisson(0.02, size) * rng.choice([1, 5000], size, p=[0.98, 0.02])
    rows = np.hstack([rng.lognormal(0, 2, size), rng.standard_t(3, size), rng.exponential(1, size), rare])
    np.testing.assert_allclose(
        fit_test_scaling(rows, scale="standard").apply(rows).rows, scale(rows), rtol=1e-5, atol=1e-5
    )


def test_store_keeps_clip_limits_and_reports_column(tmp_path):
    table = pd.DataFrame(make_s_curve(400)[0], columns=["flow", "level", "heat"])
    table.loc[9, "heat"] = -9999
    pf.embed(table, tmp_path / "map.zarr")
    store = pf.open(tmp_path / "map.zarr")
    np.testing.assert_allclose(store.model.transform(table), store.embedding[:], atol=1e-5)
    store.append(table.assign(level=table["level"] + 1)[10:].reset_index(drop=True))
    store.update(refit=True)
    assert "outliers clipped in: heat" in format_summary(store.model.summary)
