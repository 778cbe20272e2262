"""`delete`: selecting rows, what readers see afterwards, and crash recovery."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

import patchfold as pf
from patchfold.errors import UsageError
from tests.pipeline.erasure.helpers import (
    encode_number,
    encode_scaled_rows,
    encode_text,
    encode_vector,
    find_files_containing,
)
from tests.pipeline.helpers import flip_bit, read_files, run_cli
from tests.pipeline.streams.helpers import INNER_ROWS, OUTER_ROWS

FEATURES = ["flow", "level", "heat"]
ROWS = np.concatenate([INNER_ROWS[:600], OUTER_ROWS[:200]]).astype(np.float64)
TABLE = pd.DataFrame(ROWS, columns=FEATURES).assign(
    user=[f"user-{index:04}" for index in range(len(ROWS))],
    note=[f"note of person {index:04}" for index in range(len(ROWS))],
    time=pd.Timestamp("2027-01-01") + pd.to_timedelta(np.arange(len(ROWS)) * 61, "s"),
    label=np.where(np.arange(len(ROWS)) == 5, "rare disease", np.where(ROWS[:, 0] > 0, "east", "west")),
)
EMBED_COMMAND = [
    "embed",
    "first.csv",
    "-o",
    "store",
    "--primary-key",
    "user",
    "--keep",
    "note,time",
    "--labels",
    "label",
]


@pytest.fixture
def store(tmp_path, monkeypatch, small_chunks):
    """Return a keyed store of two files, with two model versions and 20 rows in its update sample."""
    monkeypatch.chdir(tmp_path)
    TABLE[:600].to_csv("first.csv", index=False)
    TABLE[600:780].to_csv("second.csv", index=False)
    assert run_cli(*EMBED_COMMAND).exit_code == 0
    store = pf.open("store")
    store.append("second.csv")
    assert store.update().changed
    store.append(TABLE[780:])
    return store


def encode_rows(model, row_indices):
    """Return the byte strings that show any value of the rows of TABLE at `row_indices`."""
    table = TABLE.iloc[row_indices]
    return [
        *encode_scaled_rows(model, ROWS[row_indices]),
        *(pattern for row in ROWS[row_indices] for pattern in encode_vector(row)),
        *(pattern for value in ROWS[row_indices].ravel() for pattern in encode_number(value)),
        *(pattern for text in (*table.user, *table.note) for pattern in encode_text(text)),
        *(time.isoformat().encode() for time in table.time),
    ]


def test_deleted_rows_are_erased_and_never_restored(store):
    row_indices = sorted({5, ROWS[:600, 1].argmax(), 600, 700, 790})
    patterns = [*encode_rows(store.model, row_indices), *encode_text("rare disease")]
    expected_embedding, keys = store.embedding[:], TABLE.user[row_indices].tolist()
    assert len(find_files_containing(store.path, patterns)) > 8
    result = store.delete([*keys, "nobody"])
    assert (result.n_deleted, result.rows, result.unknown) == (5, row_indices, ["nobody"])
    expected_embedding[row_indices] = np.nan

    def assert_deleted(store):
        assert find_files_containing(store.path, patterns) == []
        assert np.flatnonzero(store.status[:] == 3).tolist() == row_indices and len(store) == len(ROWS)
        assert store.info()["deleted_rows"] == 5 and run_cli("verify", store.path).exit_code == 0

    assert_deleted(store)
    files = read_files(store.path)
    assert store.delete(keys).unknown == keys and store.delete(rows=row_indices).n_deleted == 0
    assert run_cli(*EMBED_COMMAND).exit_code == 0
    assert read_files(store.path) == files
    TABLE.to_csv("all.csv", index=False)
    assert [store.append(path).n_appended for path in ("first.csv", "second.csv", "all.csv")] == [0, 0, 0]
    store.update(refit=True, output="refitted")
    assert_deleted(store)
    assert_deleted(pf.open("refitted"))
    np.testing.assert_array_equal(zarr.open_group(store.path)["embedding"][:], expected_embedding)
    assert store.model.classes.tolist() == ["east", "west"]


def test_deleting_updated_row_erases_its_old_values(store):
    old_model, new_rows = store.model, TABLE.iloc[[7, 640]].assign(flow=[1.2345678, 2.3456789])
    store.append(new_rows)
    store.delete(new_rows)
    patterns = [
        *encode_rows(old_model, [7, 640]),
        *encode_scaled_rows(old_model, new_rows[FEATURES].to_numpy()),
    ]
    assert find_files_containing(store.path, patterns) == []


def test_rerun_does_not_repair_damage_from_input_with_deleted_rows(store):
    store.delete(rows=[3])
    for key in ("embedding/c/0/0", "models/0/model.npz"):
        content = Path(store.path, key).read_bytes()
        flip_bit(Path(store.path, key))
        assert "Restore it from a copy" in run_cli(*EMBED_COMMAND).stderr
        Path(store.path, key).write_bytes(content)
    assert store.status[3] == 3


def test_rerun_with_array_in_memory_keeps_row_deleted(tmp_path):
    pf.embed(ROWS, tmp_path / "store", method="lle").delete(rows=3)
    assert pf.embed(ROWS, tmp_path / "store", method="lle").status[3] == 3
    with pytest.raises(pf.PatchfoldError, match="would restore them"):
        pf.embed(ROWS, tmp_path / "store", method="lle", overwrite=True)
    assert len(pf.embed(ROWS[4:], tmp_path / "store", method="lle", overwrite=True)) == len(ROWS) - 4


def test_pages_and_clusters_omit_deleted_rows(store):
    store.delete(rows=range(0, 800, 8))
    groups = store.groups()
    assert (store["group"][::8] == -1).all() and sum(group.size for group in groups) <= 700
    assert store.explore().rows == 700
    store.report("report.html")
    assert "All 700 embedded rows" in Path("report.html").read_text()


@pytest.mark.parametrize(
    "content",
    [
        "user\nuser-0002\nuser-0009\n",
        "user-0002\nuser-0009\n",
        "row\n9\n2\n",
        "a,user\n1,user-0002\n2,user-0009\n",
    ],
)
def test_command_reads_keys_or_row_numbers_from_file(content, store):
    Path("keys.csv").write_text(content)
    result = json.loads(run_cli("delete", "store", "--from", "keys.csv", "--json").stdout)
    assert (result["rows"], result["unknown"]) == ([2, 9], [])


def test_command_deletes_composite_keys_and_names_unknown_ones(tmp_path):
    table = TABLE[FEATURES].assign(site=["007", "a,b"] * 400, visit=np.arange(800) // 2)
    store = pf.embed(table, tmp_path / "store", method="pca", primary_key=["site", "visit"])
    output = run_cli("delete", store.path, "007,1", '"a,b",1', "7,2").stdout
    assert "Deleted 2 rows" in output and "('7', '2')" in output
    (tmp_path / "keys.csv").write_text("visit,site\n2,007\n")
    assert store.delete(tmp_path / "keys.csv").rows == [4]
    assert store.delete(pa.table({"site": ["007"], "visit": [3]})).rows == [6]
    assert store.delete([("007", 4)]).rows == [8]
    assert run_cli("delete", store.path, "--rows", "10,11").exit_code == 0
    assert np.flatnonzero(store.status[:] == 3).tolist() == [2, 3, 4, 6, 8, 10, 11]
    with pytest.raises(UsageError, match="needs 2 values"):
        store.delete(["007"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "either"),
        ({"keys": ["a"], "rows": [1]}, "either"),
        ({"keys": ["a"]}, "no primary key"),
        ({"keys": "absent.csv"}, "does not exist"),
        ({"keys": pd.DataFrame({"a": [1]})}, "a column 'row'"),
        *(({"rows": [1, row]}, "not a row number") for row in (-1, 800, 1.5, True, "x")),
    ],
)
def test_invalid_selection_deletes_nothing(keywords, message, tmp_path):
    store = pf.embed(ROWS, tmp_path / "store", method="pca")
    with pytest.raises(pf.PatchfoldError, match=message):
        store.delete(**keywords)
    assert store.delete(rows=[]).n_deleted == 0 and (store.status[:] == 1).all()


@pytest.mark.filterwarnings("ignore:.*has an older format")
@pytest.mark.parametrize("name", ["format-1.zarr", "format-2.zarr"])
def test_rows_are_erased_from_released_formats(name, tmp_path):
    store = pf.open(shutil.copytree(Path(__file__).parents[2] / "fixtures" / name, tmp_path / name))
    model = store.load_model(0)
    store.delete(rows=[model.validation_row_indices[0], len(store) - 1])
    assert find_files_containing(store.path, encode_vector(model.validation_rows[0])) == []
    assert run_cli("verify", store.path).exit_code == 0
    assert zarr.open_group(store.path)["status"].attrs["flag_values"] == [0, 1, 2, 3]
    store.update(refit=True)


def test_rows_are_erased_from_object_store(bucket):
    store = pf.embed(ROWS[:300], f"{bucket}/store", method="lle")
    store.delete(rows=[3])
    assert store.status[3] == 3 and len(store.model.landmarks) == 299
    assert not any("journal" in key for key in store.group.location.list_keys())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("fault", ["kill", "full"])
def test_interrupted_delete_is_atomic_and_rerun_completes_it(fault, tmp_path, monkeypatch):
    directory, command = tmp_path / "run", ["delete", "store", "user-0003", "user-0610", "user-0690"]
    table = TABLE[[*FEATURES, "user"]]
    store = pf.embed(table[:150], directory / "store", method="rigid", primary_key="user")
    store.append(table[600:680])
    store.update()
    store.append(table[680:700])
    subprocess.run(
        [sys.executable, "-m", "tests.pipeline.streams.fault_injection", fault, directory, *command],
        cwd=Path(__file__).parents[3],
        check=True,
    )

    def read_state(directory):
        store = pf.open(f"{directory}/store")
        landmarks = [store.load_model(version).landmarks.tobytes() for version in (0, 1)]
        return (
            store.embedding[:].tobytes(),
            store["user"][:].tolist(),
            landmarks,
            store.info()["deleted_rows"],
        )

    states, expected_files = (
        [read_state(directory), read_state(f"{directory}-complete")],
        read_files(f"{directory}-complete"),
    )
    state_indices = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for interrupted_directory in sorted(tmp_path.glob("run-[0-9]*")):
        state_indices.append(states.index(read_state(interrupted_directory)))
        monkeypatch.chdir(interrupted_directory)
        assert run_cli("verify", "store").exit_code == 0, interrupted_directory.name
        assert run_cli(*command).exit_code == 0
        assert read_files(interrupted_directory) == expected_files, interrupted_directory.name
    assert min(state_indices.count(0), state_indices.count(1)) > 8


def test_documented_examples_delete_their_rows(store):
    page = (Path(__file__).parents[3] / "docs" / "deleting.md").read_text()
    shutil.copytree("store", "out.zarr")
    Path("keys.csv").write_text("user\nuser-0050\n")
    for line in re.search(r"```sh\n(.*?)\n```", page, re.DOTALL)[1].splitlines():
        assert run_cli(*shlex.split(line, comments=True)[1:]).exit_code == 0
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert np.flatnonzero(pf.open("out.zarr").status[:] == 3).tolist() == [3, 7, 17, 42, 50, 99]
