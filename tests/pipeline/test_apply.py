import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from tests.pipeline.helpers import (
    FAST_SETTINGS,
    assert_same_embedding,
    make_swiss_roll_rows,
    read_files,
    run_cli,
)

pytestmark = pytest.mark.usefixtures("small_chunks")

ROWS = make_swiss_roll_rows(900)


def make_anndata(rows, **columns):
    obs = pd.DataFrame(columns, index=[f"cell{index}" for index in range(len(rows))])
    return anndata.AnnData(np.zeros_like(rows), obs, layers={"logged": rows})


def test_apply_reuses_recorded_anndata_options(tmp_path):
    training_data = make_anndata(ROWS, kind=np.repeat(["a", "b"], 450), donor="d1", day=3)
    store = pf.embed(
        training_data, tmp_path / "s", layer="logged", y="kind", keep=["donor", "day"], **FAST_SETTINGS
    )
    applied = store.apply(make_anndata(ROWS[:100], kind="a", day=4), tmp_path / "a")
    assert_same_embedding(applied.embedding, store.embedding[:100])
    assert applied["day"][0] == 4 and applied["kind"][0] == "a" and applied.info()["label_column"] == "kind"
    expected_files = read_files(applied)
    assert (
        read_files(store.apply(make_anndata(ROWS[:100], kind="a", day=4), tmp_path / "a")) == expected_files
    )
    assert_same_embedding(store.apply(ROWS[:100], tmp_path / "plain").embedding, store.embedding[:100])
    with pytest.raises(pf.PatchfoldError, match="logged"):
        store.apply(anndata.AnnData(ROWS), tmp_path / "without")


def test_apply_reports_novelty_of_new_rows(tmp_path):
    store = pf.embed(ROWS, tmp_path / "s", **FAST_SETTINGS)
    np.save(tmp_path / "new.npy", np.vstack([ROWS[:600], ROWS[:200] + 100, ROWS[:50] * np.nan]))
    result = run_cli("apply", store.path, tmp_path / "new.npy", "-o", tmp_path / "a")
    info, novelty = pf.open(tmp_path / "a").info(), pf.open(tmp_path / "a").novelty[:800]
    assert (
        result.exit_code == 0
        and "novel" in result.stdout
        and "quality" not in {*info, *result.stdout.split()}
    )
    assert info["novel_fraction"] == np.mean(novelty > 1) == pytest.approx(0.25, abs=0.02)
    assert info["median_novelty"] == pytest.approx(np.median(novelty), abs=1e-4)


def test_apply_imputes_counts_and_labels_rows_with_missing_feature(tmp_path):
    rng, labels = np.random.default_rng(0), np.tile(["a", "b", "c"], 300)
    rows = np.tile(rng.normal(size=(3, 30)) * 3, (300, 1)) + rng.normal(size=(900, 30))
    table = pd.DataFrame(rows).add_prefix("f").assign(missing="a column of the user's")
    store = pf.embed(
        table[:600], tmp_path / "s", y=np.where(np.arange(600) < 100, "", labels[:600]), **FAST_SETTINGS
    )
    assert store["predicted_label"][:].tolist() == labels[:600].tolist()
    applied = store.apply(table[600:].drop(columns="f3"), tmp_path / "a")
    assert (applied.status[:] == 1).all() and (applied["patchfold_missing"][:] == 1).all()
    assert applied["missing"][0] == "a column of the user's"
    assert applied["predicted_label"][:].tolist() == labels[600:].tolist()
    assert np.median(applied["label_confidence"]) > 0.9


def test_embed_of_dask_array_preserves_mask_and_metadata(tmp_path):
    masked = da.ma.masked_greater(da.from_array(ROWS, chunks=(200, 2)), 20)
    store = pf.embed(masked, tmp_path / "s", metadata=pd.DataFrame({"tag": np.arange(900)}), **FAST_SETTINGS)
    np.testing.assert_array_equal(store["missing"], (ROWS > 20).sum(axis=1))
    np.testing.assert_array_equal(store["tag"], np.arange(900))
