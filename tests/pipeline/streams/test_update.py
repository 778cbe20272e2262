"""Updates create model versions, and a refit can recompute all rows."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

import patchfold as pf
from patchfold.errors import StoreWarning
from tests.datasets import compute_r2
from tests.pipeline.helpers import assert_same_embedding, flip_bit, read_files, run_cli
from tests.pipeline.streams.helpers import (
    FAST_SETTINGS,
    INNER_ROWS,
    INNER_TRUTH,
    OUTER_ROWS,
    OUTER_TRUTH,
    compute_novel_fraction,
    make_sensor_table,
)


def test_update_extends_embedding_and_preserves_stored_rows(store):
    first_result = store.append(OUTER_ROWS[:1000])
    initial_embedding = store.embedding[:]
    assert (store.update().model_version, store.update().changed) == (1, False)
    second_result = store.append(OUTER_ROWS[1000:2000])
    assert first_result.novel_fraction > 0.9 and second_result.novel_fraction < 0.03
    np.testing.assert_array_equal(store.embedding[:2000], initial_embedding)
    assert store["model_version"][:].tolist() == [0] * 2000 + [1] * 1000
    combined_embedding = np.vstack([initial_embedding[:1000], second_result.embedding])
    assert (
        compute_r2(combined_embedding, np.vstack([INNER_TRUTH[:1000], OUTER_TRUTH[1000:2000]])).min() > 0.99
    )
    assert_same_embedding(store.load_model(0).transform(OUTER_ROWS[:1000]), first_result.embedding)
    assert store.verify() == []


def test_update_without_novel_rows_creates_no_version(store):
    store.append(INNER_ROWS[1000:3000])
    expected_files = read_files(store.path)
    assert "Nothing to learn" in run_cli("update", store.path).stdout
    assert read_files(store.path) == expected_files


@pytest.mark.parametrize("batch_rows", [300, 20])
def test_update_names_resolved_batches_and_can_include_them_later(store, batch_rows):
    fault_rows = INNER_ROWS[1000:1600] + 100
    rows = np.vstack([fault_rows[:300], INNER_ROWS[2000:2300], OUTER_ROWS[:300]])
    for start in range(0, 900, batch_rows):
        store.append(rows[start : start + batch_rows], batch_id=f"b{start}")
    result = store.update()
    assert [(batch["id"], batch["start"]) for batch in result.to_json()["resolved_batches"]] == [
        (f"b{start}", 1000 + start) for start in range(0, 300, batch_rows)
    ]
    assert compute_novel_fraction(store.model, OUTER_ROWS[300:1000]) < 0.05
    assert compute_novel_fraction(store.model, fault_rows[300:]) == 1
    output = run_cli("update", store.path).stdout
    assert "Nothing to learn" in output and "rows 1,000 to 1,299" in output and "--include-resolved" in output
    result = store.update(include_resolved=True)
    assert (result.changed, result.resolved_batches, store.verify()) == (True, [], [])
    assert compute_novel_fraction(store.model, fault_rows[300:]) < 0.1


@pytest.mark.parametrize("has_times", [False, True])
def test_order_within_batch_counts_only_with_times(tmp_path, has_times):
    table = make_sensor_table(
        0, 2000, np.vstack([INNER_ROWS[:1000], OUTER_ROWS[:400], INNER_ROWS[1000:1600]])
    )
    table = table if has_times else table.drop(columns="time")
    store = pf.embed(table[:1000], tmp_path / "plant", **FAST_SETTINGS)
    store.append(table[1000:])
    result = store.update()
    assert (result.changed, len(result.resolved_batches)) == (not has_times, has_times)


def test_unseen_category_is_attributed_to_its_column_and_stays_novel(tmp_path):
    table = make_sensor_table(0, 3000).assign(
        valve=np.random.default_rng(0).choice(list("abcdefgh"), 3000, p=[0.49, 0.45, *[0.01] * 6])
    )
    store = pf.embed(
        table[:2000], tmp_path / "plant", columns=["flow", "level", "heat", "valve"], **FAST_SETTINGS
    )
    assert store.append(table[2000:2500].assign(valve="a")).verdict == "usual"
    table.loc[2700:, "valve"] = "z"
    result = store.append(table[2500:])
    assert (result.verdict, list(result.features), result.outage) == ("drift", ["valve"], {})
    assert result.novelty[200:].min() > 1 and result.since["row"] == 2700
    assert result.changes["valve"] == result.since | {"kind": "level", "ongoing": True}
    store.update()
    assert store.model.novelty(table[2700:]).min() > 1
    assert store.append(table[2000:2100].assign(valve=None)).outage == {"valve": "dead"}


def test_outage_alarm_reports_feature_and_onset(tmp_path):
    store, batch = (
        pf.embed(make_sensor_table(0, 1500), tmp_path / "plant", **FAST_SETTINGS),
        make_sensor_table(1500, 2000),
    )
    batch.loc[100:, "level"] = np.nan
    batch.to_csv(tmp_path / "day.csv", index=False)
    result = run_cli("append", store.path, tmp_path / "day.csv", "--fail-if-novel", "50%")
    assert (result.exit_code, len(pf.open(store.path))) == (3, 2000)
    assert "Dead: level" in result.stdout and "Since: row 1,600, 2027-01-02T02:40" in result.stdout


def test_zoned_times_are_marked_as_utc_in_alarm_and_report(tmp_path):
    table = make_sensor_table(0, 2000)
    table["time"] = table["time"].dt.tz_localize("Europe/Paris")
    table.loc[1600:, "level"] = np.nan
    store = pf.embed(table[:1500], tmp_path / "plant", **FAST_SETTINGS)
    result = store.append(table[1500:])
    assert result.since["time"] == result.changes["level"]["time"] == "2027-01-02T01:40:00Z"
    store.report(tmp_path / "report.html")
    assert "row 1,600 (2027-01-02T01:40:00Z)" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_update_reports_knn_recall(store):
    store.append(OUTER_ROWS[:1000])
    assert re.search(r"Keep ratio: 0\.9\d in the new region", run_cli("update", store.path).stdout)
    assert not store.update().refit_due


def test_update_skips_damaged_sample_page_with_warning(store):
    store.append(OUTER_ROWS[:50])
    Path(store.path, "batches/sample/0.npz").write_bytes(b"broken")
    store.append(OUTER_ROWS[50:500])
    with pytest.warns(StoreWarning, match=r"sample/0\.npz is damaged"):
        assert store.update().added > 0


def test_update_of_linear_model_recommends_refit(tmp_path):
    store = pf.embed(INNER_ROWS[:300], tmp_path / "linear", method="pca")
    store.append(OUTER_ROWS[:300])
    result = run_cli("update", store.path)
    assert (result.exit_code, "--refit" in result.stderr) == (1, True)
    assert "Shift" in run_cli("update", store.path, "--refit").stdout
    assert store.info()["model_versions"] == [0, 1]


@pytest.mark.parametrize("method", ["slle", "slle-projection"])
def test_supervised_refit_learns_new_classes(tmp_path, method):
    classes = np.arange(1200) % 4
    rows = np.random.default_rng(0).normal(size=(1200, 8)) + 9 * np.eye(8)[classes]
    labels, is_old = np.array(list("abcd"))[classes], classes < 2
    store = pf.embed(rows[is_old], tmp_path / "s", y=labels[is_old], method=method, n_components=3)
    store.append(rows[~is_old][:400], y=labels[~is_old][:400])
    store.update(refit=True)
    assert set(store.model.labels) == set("abcd")
    embedding = store.model.transform(rows)
    assert (
        KNeighborsClassifier().fit(embedding[:800], labels[:800]).score(embedding[800:], labels[800:]) > 0.98
    )


@pytest.fixture
def appended_store(tmp_path, monkeypatch):
    """Return a store of a.csv, to which b.csv and further rows of a.csv were appended."""
    monkeypatch.chdir(tmp_path)
    make_sensor_table(0, 900).to_csv("a.csv", index=False)
    store = pf.embed("a.csv", "old", **FAST_SETTINGS)
    make_sensor_table(0, 400, OUTER_ROWS).to_csv("b.csv", index=False)
    store.append("b.csv", batch_id="b")
    make_sensor_table(0, 950).to_csv("a.csv", index=False)
    store.append("a.csv")
    return store


def test_refit_recomputes_all_rows_into_appendable_store(appended_store):
    initial_embedding = appended_store.embedding[:]
    result = appended_store.update(refit=True, output="new")
    new_store, rows = pf.open("new"), np.vstack([INNER_ROWS[:900], OUTER_ROWS[:400], INNER_ROWS[900:950]])
    assert result.shift < 0.05
    assert_same_embedding(new_store.embedding, appended_store.model.transform(rows))
    assert (
        compute_r2(new_store.embedding[:1300], np.vstack([INNER_TRUTH[:900], OUTER_TRUTH[:400]])).min() > 0.99
    )
    np.testing.assert_array_equal(appended_store.embedding, initial_embedding)
    np.testing.assert_array_equal(new_store["tag"], appended_store["tag"])
    assert set(new_store["model_version"][:]) == {1} and new_store.verify() == []
    assert not appended_store.update(refit=True, output="new").changed
    assert new_store.append("*.csv").n_appended == new_store.append("b.csv", batch_id="b").n_appended == 0
    assert new_store.append(make_sensor_table(400, 500, OUTER_ROWS)).novel_fraction < 0.05


def test_repeated_refit_repairs_output(appended_store):
    appended_store.update(refit=True, output="new")
    expected_files = read_files("new")
    flip_bit("new/embedding/c/0/0")
    appended_store.update(refit=True, output="new")
    assert read_files("new") == expected_files


def test_refit_overwrites_output_unless_it_has_appended_rows(appended_store):
    appended_store.update(refit=True, output="new")
    make_sensor_table(400, 500, OUTER_ROWS).to_csv("c.csv", index=False)
    appended_store.append("c.csv")
    appended_store.update(refit=True, output="new", overwrite=True)
    assert pf.open("new").append(make_sensor_table(500, 510, OUTER_ROWS)).start == len(appended_store) == 1450
    with pytest.raises(pf.PatchfoldError, match="appended rows"):
        appended_store.update(refit=True, output="new", overwrite=True)


def test_refit_into_foreign_file_leaves_files_unchanged(appended_store):
    Path("new").write_text("mine")
    expected_files = read_files(".")
    with pytest.raises(pf.PatchfoldError, match="not a patchfold store"):
        appended_store.update(refit=True, output="new")
    assert read_files(".") == expected_files


def test_invalid_update_output_is_usage_error(store, tmp_path):
    assert run_cli("update", store.path, "-o", tmp_path / "new").exit_code == 2
    assert run_cli("update", store.path, "--refit", "-o", store.path).exit_code == 2


def test_streaming_documentation_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/streaming.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("readings").mkdir()
    daily_tables = [
        make_sensor_table(0, 1500),
        make_sensor_table(1500, 2000),
        make_sensor_table(2000, 2500, OUTER_ROWS),
        make_sensor_table(2500, 3000, OUTER_ROWS),
    ]
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    exit_codes = []
    for command in commands:
        _, name, *arguments = shlex.split(command)
        if name in ("embed", "append"):  # each of these commands reads a new daily file
            daily_tables.pop(0).to_csv(f"readings/2027-01-0{4 - len(daily_tables)}.csv", index=False)
        exit_codes.append((name, run_cli(name, *arguments).exit_code))
    assert exit_codes == [
        ("embed", 0),
        ("append", 0),
        ("append", 3),
        ("update", 0),
        ("append", 0),
        ("update", 0),
    ]
    namespace = {"rows": INNER_ROWS[:10]}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    assert (len(pf.open("plant.zarr")), len(pf.open("plant-2.zarr"))) == (3010, 3000)


def test_deleted_rows_count_in_no_update_or_report(store, tmp_path):
    store.append(np.vstack([INNER_ROWS[1000:1300] + 100, INNER_ROWS[2000:2300]]))
    store.delete(rows=range(1000, 1300))
    result = store.update(include_resolved=True)
    assert (result.changed, result.resolved_batches) == (False, [])
    novel_count = np.sum(store.novelty[:] > 1)
    store.report(tmp_path / "report.html")
    assert f"Novel rows: {novel_count} of 1,300" in (tmp_path / "report.html").read_text(encoding="utf-8")
