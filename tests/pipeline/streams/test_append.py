"""Appends store every row once, in order, with its metadata columns."""

import json
import os
from pathlib import Path

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import patchfold as pf
from patchfold.errors import DataWarning
from patchfold.storage.store.batch_log import read_batches
from patchfold.storage.store.update_sample import read_sample
from tests.pipeline.helpers import assert_same_embedding, read_files, run_cli
from tests.pipeline.streams.helpers import FAST_SETTINGS, INNER_ROWS, OUTER_ROWS, make_sensor_table


@pytest.fixture
def csv_store(tmp_path, monkeypatch):
    """Return a store of first.csv, which is in the working directory."""
    monkeypatch.chdir(tmp_path)
    make_sensor_table(0, 300).to_csv("first.csv", index=False)
    return pf.embed("first.csv", "table", method="pca")


def test_appended_batches_are_readable_with_zarr_and_xarray(store):
    stop, initial_embedding = 1000, store.embedding[:]
    for batch_size in (1, 23, 256, 700, 5):
        result = store.append(INNER_ROWS[stop : stop + batch_size])
        assert (result.start, result.n_appended) == (stop, batch_size)
        assert_same_embedding(
            result.embedding[None], store.model.transform(INNER_ROWS[stop : stop + batch_size])[None]
        )
        stop += batch_size
    dataset = xr.open_zarr(store.path)
    assert_same_embedding(dataset.embedding, store.model.transform(INNER_ROWS[:stop]))
    np.testing.assert_allclose(dataset.novelty, store.model.novelty(INNER_ROWS[:stop]), rtol=1e-5)
    np.testing.assert_array_equal(zarr.open_array(f"{store.path}/embedding")[:1000], initial_embedding)
    assert zarr.open_array(f"{store.path}/status")[:].tolist() == [1] * stop
    assert store.verify() == []


@pytest.mark.parametrize("use_dask", [False, True])
def test_multi_task_append_matches_transform(store, small_chunks, monkeypatch, use_dask):
    monkeypatch.setattr("patchfold.pipeline.append._SMALL_BYTES", 1000)
    rows = np.vstack([INNER_ROWS[1000:4000], OUTER_ROWS[:1000]])
    rows[100:900] = np.nan
    result = store.append(da.from_array(rows, chunks=(700, 2)) if use_dask else rows, workers=2)
    assert_same_embedding(store.embedding[1000:], store.model.transform(rows))
    assert result.novel_fraction == pytest.approx(np.mean(result.novelty[np.isfinite(result.novelty)] > 1))
    assert (result.no_data, store.info()["no_data_rows"], len(store)) == (800, 800, 5000)
    np.testing.assert_array_equal(read_sample(store.group).rows, np.delete(rows, range(100, 900), 0))


def test_append_is_idempotent_only_with_batch_id(store):
    results = [store.append(INNER_ROWS[day : day + 3], batch_id=f"day/{day}") for day in range(70)]
    expected_files = read_files(store.path)
    for day in (0, 31, 32, 69):
        repeated_result = store.append(INNER_ROWS[day : day + 3].tolist(), batch_id=f"day/{day}")
        assert (repeated_result.n_appended, repeated_result.skipped) == (0, [f"batch 'day/{day}'"])
        np.testing.assert_array_equal(repeated_result.embedding, results[day].embedding)
    for different_rows in (INNER_ROWS[:3] + 1e-12, INNER_ROWS[:4], INNER_ROWS[2::-1]):
        with pytest.raises(pf.PatchfoldError, match="'day/0' with different rows"):
            store.append(different_rows, batch_id="day/0")
    assert read_files(store.path) == expected_files
    assert [store.append(INNER_ROWS[:3]).n_appended for _ in range(2)] == [3, 3]
    assert [entry["start"] for entry in read_batches(store.group)] == list(range(1000, 1216, 3))


def test_zarr_array_is_deduplicated_only_by_path(store, tmp_path):
    array = zarr.create_array(tmp_path / "rows.zarr", data=INNER_ROWS[1000:1009])
    assert [store.append(rows).n_appended for rows in (array, array, tmp_path / "rows.zarr")] == [9, 9, 0]


@pytest.mark.parametrize("directory", ["log", "index"])
def test_verify_reports_missing_batch_log_file(store, directory):
    store.append(INNER_ROWS[:3], batch_id="first")
    (path,) = Path(store.path, "batches", directory).iterdir()
    path.unlink()
    assert store.verify() == [f"batches/{directory}/{path.name} is missing"]


@pytest.mark.filterwarnings("error")
def test_zarr_and_xarray_traverse_store_without_warnings(store):
    store.append(INNER_ROWS[:3], batch_id="first")
    assert {"models/0", "batches"} < dict(zarr.open_group(store.path).members(max_depth=None)).keys()
    assert xr.open_datatree(store.path, engine="zarr").embedding.shape == (1003, 2)
    np.testing.assert_array_equal(store.embedding.mean(axis=0), store.embedding[:].mean(axis=0))


def test_update_sample_size_is_bounded(store, monkeypatch):
    monkeypatch.setattr("patchfold.incremental.priority_sample._MAX_ROWS", 200)
    monkeypatch.setattr("patchfold.storage.store.update_sample._PAGE_BYTES", 1500)
    for start in range(1000, 2000, 25):
        store.append(INNER_ROWS[start : start + 25])
    sample = read_sample(store.group)
    assert 100 <= len(sample.rows) <= 200
    np.testing.assert_array_equal(sample.rows, INNER_ROWS[sample.numbers])
    assert len(os.listdir(f"{store.path}/batches/sample")) == len(store.group.attrs.sample_pages)


def test_append_reads_only_new_rows_of_known_files(csv_store):
    def append_files(*names):
        return csv_store.append(list(names)).n_appended

    assert csv_store.append("first.csv").skipped == [os.path.realpath("first.csv")]
    make_sensor_table(0, 320).to_csv("first.csv", index=False)
    make_sensor_table(320, 400).to_csv("second.csv", index=False)
    assert append_files("*.csv", "second.csv") == 100
    for stop in (410, 450):
        make_sensor_table(320, stop).to_csv("second.csv", index=False)
        assert append_files("*.csv") > 0
    make_sensor_table(320, 450).to_csv("copy.csv", index=False, sep=";")
    assert append_files("*.csv") == 0
    make_sensor_table(450, 600).to_csv(
        "second.csv", index=False
    )  # the file name is reused for different rows
    assert [append_files("*.csv") for _ in range(2)] == [150, 0]
    dataset, expected = xr.open_zarr(csv_store.path), make_sensor_table(0, 600)
    for name in ("time", "tag", "machine_id"):
        assert pd.Series(dataset[name].values).tolist() == expected[name].tolist()
    assert_same_embedding(dataset.embedding, csv_store.model.transform(expected))


def test_rotated_log_is_not_duplicated(csv_store):
    for day, (start, stop) in enumerate([(0, 350), (350, 420), (420, 500)]):
        make_sensor_table(start, stop).to_csv(
            f"day{day}.csv", index=False
        )  # first.csv grew, and was then renamed
        make_sensor_table(stop, stop + 30).to_csv("first.csv", index=False)
        csv_store.append("*.csv")
    assert xr.open_zarr(csv_store.path).tag.values.tolist() == make_sensor_table(0, 530)["tag"].tolist()


def test_equal_values_with_different_timestamps_are_appended(csv_store):
    for day in range(2):
        constant_table = make_sensor_table(300 + 5 * day, 305 + 5 * day).assign(flow=0.5, level=1.5, heat=2.5)
        constant_table.to_csv("today.csv", index=False)
        assert csv_store.append("today.csv").n_appended == 5


def test_edited_file_is_rejected_without_batch_id(csv_store):
    edited = make_sensor_table(0, 310)
    edited.loc[5, "flow"] += 1
    edited.to_csv("first.csv", index=False)
    with pytest.raises(pf.PatchfoldError, match=r"first\.csv was edited"):
        csv_store.append("first.csv")
    assert csv_store.append("first.csv", batch_id="corrected").n_appended == 310


def test_append_matches_columns_by_name_and_fills_missing_metadata(csv_store):
    new_table = make_sensor_table(300, 310)
    with pytest.warns(DataWarning, match="'time', 'machine_id'"), pytest.warns(DataWarning, match="'note'"):
        result = csv_store.append(new_table[["heat", "tag", "flow", "level"]].assign(note="x"))
    assert_same_embedding(result.embedding, csv_store.model.transform(INNER_ROWS[300:310]))
    assert (csv_store["tag"][-1], csv_store["machine_id"][-1], np.isnat(csv_store["time"][-1])) == (
        "r309",
        -1,
        True,
    )
    with pytest.raises(pf.PatchfoldError, match=r"'machine_id' as int.*'B7'"):
        csv_store.append(new_table.assign(machine_id="B7"))
    with pytest.raises(pf.PatchfoldError, match="'heat'"):
        csv_store.append(new_table.drop(columns="heat"))
    assert len(csv_store) == 310


def test_append_stores_labels(tmp_path):
    store = pf.embed(INNER_ROWS[:200], tmp_path / "s", y=np.arange(200) % 2, method="pca")
    store.append(INNER_ROWS[200:203], y=[5, 6, 7])
    assert store["label"][199:].tolist() == [1, 5, 6, 7]


def test_append_stores_anndata_labels_when_present(tmp_path):
    def make_anndata(start, stop, **columns):
        return anndata.AnnData(
            INNER_ROWS[start:stop], pd.DataFrame(columns, [f"c{n}" for n in range(start, stop)])
        )

    store = pf.embed(make_anndata(0, 200, kind="old"), tmp_path / "s", y="kind", method="pca")
    store.append(make_anndata(200, 201, kind="new"))
    store.append(make_anndata(201, 202))
    assert store["kind"][199:].tolist() == ["old", "new", ""]
    assert store["obs_names"][199:].tolist() == ["c199", "c200", "c201"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (INNER_ROWS[:5, :2], "fitted on 3 features"),
        ([["a", "b", "c"]], "numbers"),
        ("nowhere.csv", "does not exist"),
    ],
)
def test_invalid_rows_leave_store_unchanged(store, rows, message):
    expected_files = read_files(store.path)
    with pytest.raises(pf.PatchfoldError, match=message):
        store.append(rows)
    assert read_files(store.path) == expected_files


@pytest.mark.parametrize(
    ("attribute_changes", "message"),
    [
        ({"finished": False}, "unfinished"),
        ({"patchfold_format": 99}, "Upgrade"),
        ({"models": []}, "no model"),
    ],
)
def test_append_and_update_reject_unusable_store(store, tmp_path, attribute_changes, message):
    root_path = Path(store.path, "zarr.json")
    document = json.loads(root_path.read_text())
    root_path.write_text(json.dumps(document | {"attributes": document["attributes"] | attribute_changes}))
    np.save(tmp_path / "rows.npy", INNER_ROWS[:5])
    expected_files = read_files(store.path)
    for arguments in (["append", store.path, tmp_path / "rows.npy"], ["update", store.path]):
        result = run_cli(*arguments)
        assert (result.exit_code, message in result.stderr) == (1, True)
    assert read_files(store.path) == expected_files


def test_append_rejects_damaged_last_chunk(store):
    Path(store.path, "novelty/c/3").write_bytes(b"broken")
    with pytest.raises(pf.PatchfoldError, match="novelty/c/3"):
        store.append(INNER_ROWS[:5])
    assert len(store) == 1000


def test_append_to_cube_recommends_apply(tmp_path):
    cube = pf.embed(INNER_ROWS[:400].reshape(20, 20, 3), tmp_path / "cube", **FAST_SETTINGS)
    with pytest.raises(pf.PatchfoldError, match="apply"):
        cube.append(INNER_ROWS[:5])


def test_fail_if_novel_stores_rows_and_fails_only_first_append(store, tmp_path):
    np.save(baseline_path := tmp_path / "usual.npy", INNER_ROWS[1000:1500])
    np.save(novel_path := tmp_path / "novel.npy", OUTER_ROWS[:100])
    assert run_cli("append", store.path, baseline_path, "--fail-if-novel", "5%").exit_code == 0
    result = run_cli("append", store.path, novel_path, "--fail-if-novel", "0.05", "--json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"], len(store)) == (3, "drift", 1600)
    repeated_result = run_cli("append", store.path, novel_path, "--fail-if-novel", "5%")
    assert (repeated_result.exit_code, "Skipped" in repeated_result.stdout) == (0, True)
    for invalid_threshold in ("5", "many", "-1%", "nan"):
        assert run_cli("append", store.path, novel_path, "--fail-if-novel", invalid_threshold).exit_code == 2


def test_outage_is_stored_with_feature_and_onset(csv_store):
    batch = make_sensor_table(300, 500)
    batch.loc[80:, "heat"] = np.nan
    result = csv_store.append(batch, batch_id="monday")
    assert (result.verdict, result.outage, len(csv_store)) == ("outage", {"heat": "dead"}, 500)
    assert result.since == {"row": 380, "time": "2027-01-01T06:20:00"}
    assert csv_store.append(batch, batch_id="monday").since == result.since
    assert csv_store.append(np.full((5, 3), np.nan)).alarm_fraction == 1


def test_append_predicts_labels(tmp_path):
    labels = np.where(INNER_ROWS[:, 0] > 0, "right", "left")
    store = pf.embed(INNER_ROWS[:1000], tmp_path / "s", y=labels[:1000], **FAST_SETTINGS)
    result = store.append(INNER_ROWS[1000:1200])
    assert np.mean(result.predicted_label == labels[1000:1200]) > 0.95
    assert np.median(result.label_confidence) > 0.9 and not result.in_new_group.any()
    np.testing.assert_array_equal(store["predicted_label"][1000:], result.predicted_label)
