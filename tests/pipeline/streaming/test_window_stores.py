"""Stores of sliding windows: embed, append and apply."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from patchfold.errors import PatchfoldError, UsageError
from tests.pipeline.helpers import run_cli
from tests.pipeline.streaming.helpers import FEATURES, make_readings
from tests.storage.sources.test_windows import build_reference_windows

WINDOW, STRIDE = 6, 2
FRAME = make_readings(0, 900).assign(unit=np.random.default_rng(1).choice([3, 5, 8], 900))
FRAME.loc[800::2, "unit"] = 13  # a series that starts in a later batch


def embed_windows(source, path, **keywords):
    return pf.embed(source, path, method="pca", window=WINDOW, stride=STRIDE, series="unit", **keywords)


def assert_has_all_windows(store, model, frame=FRAME):
    rows, last_indices = build_reference_windows(frame[FEATURES].to_numpy(), frame["unit"], WINDOW, STRIDE)
    for name in ("id", "time", "unit"):
        np.testing.assert_array_equal(store[name][:], frame[name].iloc[last_indices])
    np.testing.assert_allclose(store.embedding[:], model.transform(rows), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_appending_in_any_split_equals_one_apply(tmp_path, seed):
    store = embed_windows(FRAME[:500], tmp_path / "store")
    bounds = sorted({500, 501, 502, 503, 900, *np.random.default_rng(seed).integers(500, 900, 5).tolist()})
    for start, stop in pairwise(bounds):
        batch = FRAME[start:stop]
        store.append(batch.to_dict("records") if seed else batch.reset_index(drop=True))
    assert_has_all_windows(store, store.model)
    assert_has_all_windows(store.apply(FRAME, tmp_path / "applied"), store.model)


def test_windows_span_files_and_replayed_files_add_nothing(tmp_path):
    def write_files(*bounds):
        for start, stop in pairwise(bounds):
            FRAME[start:stop].to_csv(tmp_path / f"{start:03}.csv", index=False)

    pattern, path = str(tmp_path / "*.csv"), tmp_path / "store"
    write_files(0, 250, 252, 500)
    options = ["--method", "pca", "--window", WINDOW, "--stride", STRIDE, "--series", "unit"]
    result = run_cli("embed", pattern, "-o", path, *options)
    assert result.exit_code == 0, result.output
    store = pf.open(path)
    for bounds in [(), (500, 501), (501, 502), (), (502, 700, 900), ()]:
        write_files(*bounds)
        store.append(pattern)
    FRAME[100:800].to_csv(tmp_path / "extract.txt", index=False)
    assert store.append(tmp_path / "extract.txt").n_appended == 0
    assert_has_all_windows(store, store.model)
    assert store.verify() == []


def test_array_batch_without_a_window_is_committed_once(tmp_path):
    signal = np.sin(np.arange(410) / 7)[:, None] + np.random.default_rng(0).normal(0, 0.1, (410, 1))
    store = pf.embed(signal[:400], tmp_path / "store", method="pca", window=10, stride=10)
    counts = [store.append(signal[400:405], batch_id="a").n_appended for _ in range(2)]
    assert [*counts, store.append(signal[405:]).n_appended] == [0, 0, 1]
    assert store.info()["appended_rows"] == 1
    np.testing.assert_allclose(store.embedding[:], store.model.transform(signal.reshape(-1, 10)), atol=1e-4)


def test_repeated_embed_keeps_the_tails_of_later_appends(tmp_path):
    store = embed_windows(FRAME[:500], tmp_path / "store")
    store.append(FRAME[500:700].reset_index(drop=True))
    embed_windows(FRAME[:500], tmp_path / "store")
    store.append(FRAME[700:].reset_index(drop=True))
    assert_has_all_windows(store, store.model)


def test_failed_commit_leaves_the_tails_unchanged(tmp_path, monkeypatch):
    store, batch = embed_windows(FRAME[:500], tmp_path / "store"), FRAME[500:].reset_index(drop=True)

    def fail_commit(*_):
        raise PatchfoldError("The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(PatchfoldError, match="disk is full"):
        patch.setattr("patchfold.storage.store.transaction.Transaction.commit", fail_commit)
        store.append(batch)
    store.append(batch)
    assert_has_all_windows(store, store.model)


def test_categorical_and_vector_columns_are_windowed(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"state": rng.choice(["on", "off"], 300), "axis": rng.normal(size=(300, 2)).tolist()}
    )
    store = pf.embed(frame[:200], tmp_path / "store", method="pca", window=3, columns=["state", "axis"])
    assert store.append(frame[200:].to_dict("records")).n_appended == 100
    np.testing.assert_allclose(
        store.embedding[:], store.apply(frame, tmp_path / "all").embedding[:], atol=1e-4
    )


def test_unsupported_operations_are_rejected(tmp_path):
    with pytest.raises(UsageError, match="`primary_key` cannot be combined"):
        embed_windows(FRAME, tmp_path / "store", primary_key="id")
    store = embed_windows(FRAME[:500], tmp_path / "store")
    with pytest.raises(PatchfoldError, match="sliding windows"):
        store.delete(rows=[0])
    with pytest.raises(PatchfoldError, match="unit"):
        store.append(FRAME[500:].drop(columns="unit"))


def test_rerun_of_embed_keeps_samples_that_completed_no_window(tmp_path):
    options = {"method": "pca", "window": 10, "stride": 10}
    rows = FRAME[FEATURES].to_numpy()
    store = pf.embed(rows[:500], tmp_path / "store", **options)
    assert store.append(rows[500:505]).n_appended == 0
    pf.embed(rows[:500], tmp_path / "store", **options)
    assert store.append(rows[505:510]).n_appended == 1


def test_append_to_export_of_windows_is_refused(tmp_path):
    embed_windows(FRAME[:500], tmp_path / "store").export(tmp_path / "copy.zarr", with_model=True)
    with pytest.raises(PatchfoldError, match="Append to the original store"):
        pf.open(tmp_path / "copy.zarr").append(FRAME[500:])


def test_output_of_apply_skips_its_file_and_continues_its_series(tmp_path):
    store = embed_windows(FRAME[:500], tmp_path / "store")
    FRAME[:600].to_parquet(tmp_path / "log.parquet")
    applied = store.apply(tmp_path / "log.parquet", tmp_path / "applied", with_model=True)
    FRAME.to_parquet(tmp_path / "log.parquet")
    applied.append(tmp_path / "log.parquet")
    assert_has_all_windows(applied, store.model)
