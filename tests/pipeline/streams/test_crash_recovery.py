"""Crash recovery, full disks and concurrent writers, in real processes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import patchfold as pf
from tests.pipeline.helpers import assert_same_embedding, read_files, run_cli
from tests.pipeline.streams.helpers import INNER_ROWS, OUTER_ROWS

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PROJECT_ROOT = Path(__file__).parents[3]


def read_with_zarr(path):
    """Return the model versions, embedding and status that Zarr reads without patchfold."""
    group = zarr.open_group(path, mode="r")
    return group.attrs["models"], [group[name][:].tobytes() for name in ("embedding", "status")]


@pytest.mark.parametrize(
    ("fault", "command"),
    [
        ("kill", "append store ../more.npy"),
        ("full", "append store ../more.npy"),
        ("full", "update store"),
        ("kill", "update store --refit -o new"),
    ],
)
def test_interrupted_command_is_atomic_and_rerun_completes_it(
    fault, command, tmp_path, monkeypatch, small_chunks
):
    for name, rows in {
        "first": INNER_ROWS[:150],
        "novel": OUTER_ROWS[:80],
        "more": INNER_ROWS[150:200],
    }.items():
        np.save(tmp_path / name, rows)
    directory, command = tmp_path / "run", [*command.split(), "--workers", "1"]
    pf.embed(tmp_path / "first.npy", directory / "store", method="rigid").append(tmp_path / "novel.npy")
    subprocess.run(
        [sys.executable, "-m", "tests.pipeline.streams.fault_injection", fault, directory, *command],
        cwd=PROJECT_ROOT,
        check=True,
    )
    old_state, new_state, expected_files = (
        read_with_zarr(directory / "store"),
        read_with_zarr(f"{directory}-complete/store"),
        read_files(f"{directory}-complete"),
    )
    state_indices = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for interrupted_directory in sorted(tmp_path.glob("run-[0-9]*")):
        state_indices.append([old_state, new_state].index(read_with_zarr(interrupted_directory / "store")))
        monkeypatch.chdir(interrupted_directory)
        assert run_cli(*command).exit_code == 0
        assert read_files(interrupted_directory) == expected_files, interrupted_directory.name
    assert len(state_indices) > 8 and 0 in state_indices and (1 in state_indices or fault == "full")


CONCURRENT_WRITERS_SCRIPT = """
import os, sys
import patchfold as pf
import numpy as np
store, rows = pf.open(sys.argv[1]), np.load(sys.argv[2])
store.append(rows[1000:1030], batch_id="warm")
for worker in range(4):
    if os.fork() == 0:
        for start in range(1030 + 300 * worker, 1330 + 300 * worker, 30):
            store.append(rows[start : start + 30])
            store.append(rows[2230:2260], batch_id="shared")
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(4)]))
"""


def test_concurrent_appends_store_each_row_once_and_commit_atomically(store, tmp_path):
    np.save(rows_path := tmp_path / "rows.npy", INNER_ROWS)
    with subprocess.Popen(
        [sys.executable, "-c", CONCURRENT_WRITERS_SCRIPT, store.path, rows_path], cwd=PROJECT_ROOT
    ) as writers:
        while True:
            try:
                writers.wait(0.05)
                break
            except subprocess.TimeoutExpired:
                group = zarr.open_group(store.path, mode="r")
                assert group["status"].shape[0] % 30 == 10
                assert np.isfinite(group["embedding"][:]).all() and group["status"][:].all()
    assert writers.returncode == 0
    assert_same_embedding(
        np.sort(store.embedding[:], axis=0), np.sort(store.model.transform(INNER_ROWS[:2260]), axis=0)
    )


@pytest.mark.skipif(os.name == "posix" and os.geteuid() == 0, reason="root may write anywhere")
def test_append_to_read_only_store_fails_without_changes(store):
    expected_files, paths = read_files(store.path), [Path(store.path), *Path(store.path).rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        with pytest.raises(pf.PatchfoldError, match="Permission denied"):
            store.append(INNER_ROWS[:5])
    finally:
        for path in paths:
            path.chmod(0o755)
    assert read_files(store.path) == expected_files
