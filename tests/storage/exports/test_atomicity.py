"""Exports are atomic and never destroy existing data."""

import os
import shutil
import signal
import subprocess
import sys
from io import BytesIO
from pathlib import Path

import anndata
import fsspec
import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import patchfold as pf
from patchfold.cli import main
from patchfold.pipeline.export import export
from patchfold.storage.fs import staging
from patchfold.storage.fs.location import resolve_location
from scripts import nightly_export

OUTPUT_NAMES = ["out.zarr", "out.zarr.zip", "out.parquet", "out.csv", "out.npy", "out.nc"]


def read_all_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_existing_export_requires_overwrite(table, tmp_path, name):
    table.export(tmp_path / name, rows=(0, 10))
    before = read_all_files(tmp_path)
    with pytest.raises(pf.PatchfoldError, match="`overwrite=True`"):
        table.export(tmp_path / name)
    assert read_all_files(tmp_path) == before
    table.export(tmp_path / name, overwrite=True)
    assert read_all_files(tmp_path) != before and os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", OUTPUT_NAMES)
@pytest.mark.parametrize(("chunk", "problem"), [("embedding/c/2/0", "damaged"), ("novelty/c/1", "missing")])
def test_corrupt_chunk_is_reported_and_existing_export_kept(mutable_table, tmp_path, name, chunk, problem):
    mutable_table.export(tmp_path / "to" / name)
    before, file = read_all_files(tmp_path / "to"), Path(mutable_table.path, chunk)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content) if problem == "damaged" else file.unlink()
    with pytest.raises(pf.PatchfoldError, match=f"{chunk} .* is {problem}"):
        mutable_table.export(tmp_path / "to" / name, overwrite=True)
    assert read_all_files(tmp_path / "to") == before


def test_unfinished_store_is_rejected(mutable_table, tmp_path):
    mutable_table.group.with_attributes(finished=False).publish()
    result = CliRunner().invoke(main, ["export", mutable_table.path, str(tmp_path / "out.csv")])
    assert result.exit_code == 1 and "unfinished" in result.stderr and not (tmp_path / "out.csv").exists()


def test_store_replaced_during_export_is_rejected(mutable_table, embed, frame, tmp_path):
    snapshot = mutable_table.group
    embed(frame.assign(a=frame["a"] ** 2), mutable_table.path, y="status", overwrite=True)
    with pytest.raises(pf.PatchfoldError, match="during the export"):
        export(snapshot, tmp_path / "out.npy")
    assert not (tmp_path / "out.npy").exists()


def test_overwrite_rejects_targets_that_are_not_exports(embed, table, tmp_path):
    np.save(tmp_path / "input.npy", np.random.default_rng(0).normal(size=(50, 3)))
    store = embed(tmp_path / "input.npy", tmp_path / "outer.zarr/store.zarr")
    np.save(tmp_path / "later.npy", np.ones((2, 3)))
    store.append(tmp_path / "later.npy")
    (tmp_path / "link.zarr").symlink_to(store.path)
    (tmp_path / "folder.csv").mkdir()
    zarr.create_array(tmp_path / "theirs.zarr", data=np.arange(3))
    shutil.make_archive(tmp_path / "theirs.zarr", "zip", tmp_path / "theirs.zarr")
    shutil.copytree(table.path, tmp_path / "fitted.zarr")
    before = read_all_files(tmp_path)
    overlapping_names = ["outer.zarr/store.zarr", "outer.zarr/store.zarr/out.csv", "outer.zarr", "link.zarr"]
    for name in [
        *overlapping_names,
        "input.npy",
        "later.npy",
        "folder.csv",
        "theirs.zarr",
        "theirs.zarr.zip",
        "fitted.zarr",
    ]:
        with pytest.raises(
            pf.PatchfoldError, match="the store itself" if name in overlapping_names else "left alone"
        ):
            store.export(tmp_path / name, overwrite=True)
    assert read_all_files(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_text"),
    [
        ("out.xlsx", 2, ".parquet"),
        ("out.csv --chunks 5", 2, "--chunks does not apply"),
        ("out.parquet --with-model", 2, "--with-model does not apply"),
        ("out.zarr --key X", 2, "--key does not apply"),
        ("out.zarr --zarr-format 2 --shards 10", 2, "no shards"),
        ("out.zarr --zarr-format 4", 2, "2 or 3"),
        ("out.zarr --chunks 7 --shards 10", 2, "multiple"),
        ("out.zarr --chunks 0", 2, "above 0"),
        ("out.zarr --chunks 1,1,1", 2, "at most one size"),
        ("out.zarr --chunks 1000000000", 1, "--memory"),
        ("out.npy --dtype int8", 2, "float32"),
        ("out.npy --columns novelty,status", 2, "one column"),
        ("out.csv --columns nothing", 1, "'novelty'"),
        ("out.csv --rows 5", 2, "START:STOP"),
        ("out.csv --rows 1001:", 1, "1,000 rows"),
        ("out.h5ad", 1, "does not exist"),
    ],
)
def test_invalid_arguments_print_one_line_error(
    table, tmp_path, monkeypatch, arguments, exit_code, expected_text
):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["export", table.path, *arguments.split()])
    assert (result.exit_code, result.stderr.count("\n")) == (exit_code, 1) and expected_text in result.stderr
    assert os.listdir() == []


def test_float16_overflow_is_rejected(embed, tmp_path):
    store = embed(np.random.default_rng(0).normal(size=(50, 3)) * 1e6, tmp_path / "far.zarr", scale="none")
    with pytest.raises(pf.PatchfoldError, match="too large for float16"):
        store.export(tmp_path / "out.npy", dtype="float16")


def test_cube_row_range_must_align_with_slices(cube, tmp_path):
    with pytest.raises(pf.PatchfoldError, match="multiples of 600"):
        cube.export(tmp_path / "out.npy", rows=(0, 100))


def test_concurrent_export_to_same_output_is_rejected(table, tmp_path):
    with (
        staging.open_workspace(resolve_location(tmp_path / "out.csv")),
        pytest.raises(pf.PatchfoldError, match="Another run"),
    ):
        table.export(tmp_path / "out.csv")


def test_directory_is_replaced_without_atomic_exchange(table, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_exchange_directories", lambda *_: False)
    for stop in (10, 20):
        table.export(tmp_path / "out.zarr", rows=(0, stop), overwrite=True)
    assert zarr.open(tmp_path / "out.zarr")["status"].shape == (20,) and os.listdir(tmp_path) == ["out.zarr"]


# Each run is a forked child that is killed before its nth step that touches the output, until one completes.
KILL_SCRIPT = """
import itertools, os, shutil, signal, sys
import anndata, h5py, zarr
import patchfold.pipeline.export
import patchfold as pf

store, original = sys.argv[1:]
for fatal in itertools.count():
    out = os.path.join(shutil.copytree(os.path.dirname(original), f"run-{fatal}"), os.path.basename(original))
    if not (child := os.fork()):
        steps = itertools.count()
        def watch(event, arguments):
            if event in ("os.rename", "os.chmod", "shutil.rmtree") and "work/new/" not in str(arguments[0]):
                if next(steps) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(watch)
        pf.open(store).export(out, columns=["embedding", "novelty"], dtype="float64", overwrite=True)
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(code)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["plain.zarr", "cells.h5ad", "cells.zarr"])
def test_output_is_readable_after_kill_at_any_step(embed, tmp_path, name):
    cells = anndata.AnnData(np.random.default_rng(0).normal(size=(40, 4)))
    store, original = embed(cells, tmp_path / "store.zarr"), tmp_path / "original" / name
    original.parent.mkdir()
    if name != "plain.zarr":
        getattr(cells, f"write_{original.suffix[1:]}")(original)
    store.export(original)
    subprocess.run([sys.executable, "-c", KILL_SCRIPT, store.path, original], cwd=tmp_path, check=True)
    runs = sorted(tmp_path.glob("run-*"))
    assert len(runs) > 3

    def read(path):
        if name == "plain.zarr":
            return zarr.open(path)["embedding"][:]
        read = getattr(anndata, f"read_{path.suffix[1:]}")(path)
        assert_array_equal(read.X, cells.X)
        return read.obsm.get("X_patchfold")

    for run in runs:
        if (embedding := read(run / name)) is not None or name != "cells.zarr":
            assert_array_equal(embedding, store.embedding[:])
        store.export(run / name, dtype="float64", overwrite=True)
        assert read(run / name).dtype == np.float64 and os.listdir(run) == [name]


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_remote_export_equals_local_export(table, tmp_path, bucket, name):
    table.export(f"{bucket}/{name}", rows=(0, 5))
    with pytest.raises(pf.PatchfoldError, match="`overwrite=True`"):
        table.export(f"{bucket}/{name}")
    table.export(f"{bucket}/{name}", overwrite=True)
    table.export(tmp_path / name)
    remote, local = (
        dict(fsspec.get_mapper(bucket)),
        {str(key): value for key, value in read_all_files(tmp_path).items()},
    )
    assert remote.keys() == local.keys() and (remote == local or name.endswith(".zip"))


def test_interrupted_upload_has_no_metadata_and_can_be_retried(table, bucket, monkeypatch):
    filesystem_class = type(fsspec.filesystem("memory"))
    pipe_file = filesystem_class.pipe_file

    def fail_on_metadata(self, path, *rest):
        if path.endswith("zarr.json"):
            raise ConnectionError("the line went dead")
        pipe_file(self, path, *rest)

    with monkeypatch.context() as patch, pytest.raises(pf.PatchfoldError, match="the line went dead"):
        patch.setattr(filesystem_class, "pipe_file", fail_on_metadata)
        table.export(f"{bucket}/out.zarr")
    assert not any(key.endswith("zarr.json") for key in fsspec.get_mapper(bucket))
    table.export(f"{bucket}/out.zarr")
    assert pf.open(f"{bucket}/out.zarr").verify() == []


def test_nightly_script_is_idempotent(table, bucket, tmp_path):
    for _ in range(2):
        nightly_export.main([table.path, bucket, "--day", "2027-01-02", "--format", "npy"])
    files = fsspec.get_mapper(bucket)
    assert {key.partition("/")[0] for key in files} == {"2027-01-02.html", "2027-01-02.npy", "latest.zarr"}
    assert_array_equal(pf.open(f"{bucket}/latest.zarr").embedding[:], table.embedding[:])
    assert_array_equal(np.load(BytesIO(files["2027-01-02.npy"])), table.embedding[:])
    with pytest.raises(SystemExit, match="no patchfold store"):
        nightly_export.main([str(tmp_path / "none.zarr"), bucket])
