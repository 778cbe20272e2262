"""With a primary key, an append inserts unknown keys, updates changed rows and skips the rest."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from patchfold.errors import DataWarning
from patchfold.pipeline.erasure.identity import find_rows_by_key
from patchfold.pipeline.ingest.primary_key import validate_primary_key
from patchfold.storage.sources import ReadOptions, open_source
from tests.pipeline.helpers import assert_same_embedding, flip_bit
from tests.pipeline.streams.helpers import make_sensor_table

KEY = ["machine_id", "time"]
TABLE = make_sensor_table(0, 400).round({"flow": 4, "level": 4, "heat": 4})


@pytest.fixture
def keyed_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE[:300].to_csv("first.csv", index=False)
    return pf.embed("first.csv", "keyed", method="pca", primary_key=KEY)


@pytest.mark.parametrize("container", ["rows.csv", "rows.parquet", "rows.jsonl", "frame", "text frame"])
def test_upsert_compares_keys_across_formats(keyed_store, container):
    expected = TABLE[:320].copy()
    expected.loc[[5, 299], "flow"] += 1
    expected.loc[7, "tag"] = "edited"
    rows = expected[::-1].reset_index(drop=True)
    rows.to_csv("rows.csv", index=False)
    rows.astype({"machine_id": float}).to_parquet("rows.parquet")
    rows.to_json("rows.jsonl", orient="records", lines=True, date_format="iso")
    inputs = {"frame": rows, "text frame": rows.astype(dict.fromkeys(KEY, str))}
    result = keyed_store.append(inputs.get(container, container))
    assert (result.inserted, result.updated, result.skipped_rows) == (20, 3, 297)
    expected = pd.concat([expected[:300], expected[300:][::-1]])
    assert_same_embedding(keyed_store.embedding, keyed_store.model.transform(expected))
    assert (keyed_store["tag"][:].tolist(), keyed_store.verify()) == (expected.tag.tolist(), [])


def test_replay_does_not_revert_update_but_new_file_does(keyed_store):
    keyed_store.append(TABLE[:1].assign(tag="first"), batch_id="edit")
    keyed_store.append(TABLE[:1].assign(tag="second"))
    assert keyed_store.append(TABLE[:1].assign(tag="first"), batch_id="edit").updated == 0
    TABLE[:310].to_csv("first.csv", index=False)
    assert (keyed_store.append("first.csv").inserted, keyed_store["tag"][0]) == (10, "second")
    TABLE[:310].to_csv("snapshot.csv", index=False)
    assert (keyed_store.append("snapshot.csv").updated, keyed_store["tag"][0]) == (1, "r0")


def test_last_duplicate_key_in_batch_is_stored(keyed_store):
    with pytest.warns(DataWarning, match="duplicate primary key"):
        result = keyed_store.append(pd.concat([TABLE[300:302], TABLE[300:301].assign(tag="last")]))
    assert (result.skipped_rows, keyed_store["tag"][300:].tolist()) == (1, ["r301", "last"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (TABLE.drop(columns="machine_id"), "'machine_id', which"),
        (TABLE.assign(machine_id=TABLE.machine_id.where(TABLE.index != 350)), "missing value in row 350"),
    ],
)
def test_missing_key_is_rejected(keyed_store, rows, message):
    with pytest.raises(pf.PatchfoldError, match=message):
        keyed_store.append(rows)
    with pytest.raises(pf.PatchfoldError, match=message):
        pf.embed(rows, "other", method="pca", primary_key=KEY)
    assert len(keyed_store) == 300


def test_duplicate_key_is_rejected_before_fit(tmp_path):
    rows = pd.concat([TABLE, TABLE[17:18]], ignore_index=True)
    with pytest.raises(pf.PatchfoldError, match=r"Rows 17 and 400 .* tag=r17"):
        validate_primary_key(open_source(rows, ReadOptions(primary_key=("tag",))), ["tag"], memory_bytes=5000)
    with pytest.raises(pf.PatchfoldError, match="duplicate primary key"):
        pf.embed(rows, tmp_path / "store", method="pca", primary_key="tag")
    assert not (tmp_path / "store").exists()


def test_key_lookup_converts_text(keyed_store):
    keys = [
        ("1", "2027-01-01T00:04"),
        (2, TABLE.time[5]),
        ("x", "2027-01-01T00:04"),
        (0.5, None),
        (1, TABLE.time[5]),
    ]
    row_indices, is_known = find_rows_by_key(keyed_store.group, keys)
    assert sorted(row_indices) == [4, 5] and is_known.tolist() == [True, True, False, False, False]


def test_refit_keeps_updated_and_deleted_rows(keyed_store):
    expected = TABLE[:300].copy()
    expected.loc[[5, 6], "flow"] += 1
    expected[5:6].to_csv("edit.csv", index=False)
    keyed_store.append("edit.csv")
    keyed_store.append(expected[6:7])
    keyed_store.delete(rows=[9])
    with pytest.warns(DataWarning, match="1 rows are in none"):
        keyed_store.update(refit=True, output="refitted")
    refitted, embedding = pf.open("refitted"), keyed_store.model.transform(expected)
    embedding[9] = np.nan
    np.testing.assert_allclose(refitted.embedding[:], embedding, atol=1e-3)
    assert (refitted.status[9], refitted.verify()) == (3, [])
    expected.to_csv("snapshot.csv", index=False)
    assert refitted.append("snapshot.csv").skipped_rows == 300


def test_damaged_index_is_reported_and_rebuilt_by_embed(keyed_store):
    flip_bit("keyed/batches/hashes/rows/0")
    assert keyed_store.verify() == ["batches/hashes/rows/0 is damaged"]
    with pytest.raises(pf.PatchfoldError, match="hashes/rows/0 is damaged"):
        keyed_store.append(TABLE)
    assert pf.embed("first.csv", "keyed", method="pca", primary_key=KEY).verify() == []


def test_keyed_append_does_not_import_dask(keyed_store):
    TABLE.to_csv("all.csv", index=False)
    script = (
        "import sys, patchfold; patchfold.open('keyed').append('all.csv'); sys.exit('dask' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(keyed_store) == 400


def test_file_with_values_from_before_update_does_not_restore_deleted_row(keyed_store):
    assert keyed_store.append(TABLE[7:8].assign(flow=0.5)).updated == 1
    keyed_store.delete(TABLE[7:8])
    TABLE[:300].to_csv("copy.csv", index=False)
    assert keyed_store.append("copy.csv").skipped_rows == 300


def test_time_key_is_not_truncated(tmp_path):
    rows = TABLE.astype({"time": "datetime64[s]"})
    store = pf.embed(rows, tmp_path / "store", method="pca", primary_key="time")
    later_rows = rows[:1].assign(time=rows.time[0] + pd.Timedelta(1, "ns"), flow=0.5)
    with pytest.raises(pf.PatchfoldError, match="cannot hold"):
        store.append(later_rows)
    assert store.delete(later_rows).n_deleted == 0


def test_overwrite_does_not_revert_updates(keyed_store):
    edited_rows = TABLE[:300].assign(flow=TABLE.flow + 1)
    keyed_store.append(edited_rows)
    with pytest.raises(pf.PatchfoldError, match="updated by key"):
        pf.embed("first.csv", "keyed", method="pca", primary_key=KEY, overwrite=True)
    edited_rows.to_csv("first.csv", index=False)
    assert len(pf.embed("first.csv", "keyed", method="pca", primary_key=KEY, overwrite=True)) == 300


def test_repeated_refit_neither_misses_nor_reverts_changes(keyed_store):
    keyed_store.update(refit=True, output="refitted")
    keyed_store.append(TABLE[7:8].assign(tag="edited"))
    with pytest.raises(pf.PatchfoldError, match="another run"):
        keyed_store.update(refit=True, output="refitted")
    keyed_store.update(refit=True, output="refitted", overwrite=True)
    assert pf.open("refitted")["tag"][7] == "edited"
    pf.open("refitted").delete(rows=[8])
    with pytest.raises(pf.PatchfoldError, match="Rows were deleted"):
        keyed_store.update(refit=True, output="refitted", overwrite=True)
