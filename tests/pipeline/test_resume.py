"""Rerunning a command after a kill, after corruption, with other settings, and with `overwrite=True`."""

import itertools
import logging
import os
import shutil
import threading

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import patchfold as pf
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.model import Model
from patchfold.landmark.settings import Settings
from patchfold.pipeline import embed as run
from patchfold.storage.fs.location import resolve_location
from patchfold.storage.store.bundles import Bundle, write_bundle
from patchfold.storage.store.store import StoreGroup
from tests.pipeline.helpers import FAST_SETTINGS, flip_bit, make_swiss_roll_rows, read_files, save_zarr

pytestmark = pytest.mark.usefixtures("small_chunks")

ROWS = make_swiss_roll_rows(1200)


@pytest.fixture
def source(tmp_path):
    return save_zarr(tmp_path / "in.zarr", ROWS, (256, 3))


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "outputs" / "out.zarr"


def capture_snapshots(monkeypatch, directory, command):
    """Run `command`, and return a copy of `directory` from before each change, as a kill would leave it."""
    copies, copy_lock = [], threading.RLock()

    def wrap_operation(original):
        def snapshot_and_call(path, *arguments, **keywords):
            with copy_lock:
                if str(path).startswith(str(directory)):
                    copies.append(shutil.copytree(directory, directory.with_name(f"kill{len(copies)}")))
                return original(path, *arguments, **keywords)

        return snapshot_and_call

    with monkeypatch.context() as patch:
        for module, name in ((os, "replace"), (os, "rename"), (shutil, "rmtree")):
            patch.setattr(module, name, wrap_operation(getattr(module, name)))
        command()
    return copies


def test_kill_before_any_write_resumes_to_same_store(monkeypatch, source, output_path):
    copies = capture_snapshots(
        monkeypatch, output_path.parent, lambda: pf.embed(source, output_path, method="pca", workers=1)
    )
    assert len(copies) > 25
    for copy in copies:
        if read_files(copy) != read_files(output_path.parent):
            with pytest.raises(pf.PatchfoldError, match=r"unfinished|no patchfold store"):
                pf.open(copy / output_path.name)
        pf.embed(source, copy / output_path.name, method="pca")
        assert read_files(copy) == read_files(output_path.parent)


def test_kill_during_overwrite_keeps_complete_store_and_resumes(monkeypatch, output_path):
    def overwrite_store(output):
        pf.embed(ROWS[:300], output, method="pca", n_components=1, workers=1, overwrite=True)

    old = pf.embed(ROWS[:300], output_path, method="pca").embedding[:]
    copies = capture_snapshots(monkeypatch, output_path.parent, lambda: overwrite_store(output_path))
    new = pf.open(output_path).embedding[:]
    assert [path.name for path in output_path.parent.iterdir()] == [output_path.name]
    for copy in copies:
        actual = pf.open(min(copy.iterdir())).embedding[:]
        assert np.array_equal(actual, old) or np.array_equal(actual, new)
        overwrite_store(copy / output_path.name)
        assert read_files(copy) == read_files(output_path.parent)


def record_transformed_row_counts(monkeypatch, fail_after=np.inf):
    row_counts, transform_block = [], Model.transform_block

    def count_and_transform(self, block, *arguments, **keywords):
        if sum(row_counts) >= fail_after:
            raise KeyboardInterrupt
        row_counts.append(len(block))
        return transform_block(self, block, *arguments, **keywords)

    monkeypatch.setattr(Model, transform_block.__name__, count_and_transform)
    return row_counts


def test_resume_skips_scan_fit_and_finished_chunks(monkeypatch, source, output_path):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        first = record_transformed_row_counts(patch, fail_after=700)
        pf.embed(source, output_path, **FAST_SETTINGS, workers=1)
    assert (zarr.open(output_path)["status"][:] == 0).any()
    monkeypatch.setattr(run, "scan", None)
    monkeypatch.setattr(run, "fit_model", None)
    second = record_transformed_row_counts(monkeypatch)
    assert pf.embed(source, output_path, **FAST_SETTINGS).verify() == []
    assert sum(first) + sum(second) == len(ROWS)


def test_resume_reuses_scan_checkpoint(monkeypatch, source, output_path, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(run, "fit_model", None)
        pf.embed(source, output_path, **FAST_SETTINGS)
    pf.embed(source, tmp_path / "undisturbed", **FAST_SETTINGS)
    monkeypatch.setattr(run, "scan", None)
    assert read_files(pf.embed(source, output_path, **FAST_SETTINGS)) == read_files(tmp_path / "undisturbed")


def test_format_1_run_resumes_with_recorded_settings_and_new_scan(monkeypatch, source, output_path, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(run, "fit_model", None)
        pf.embed(source, output_path, **FAST_SETTINGS, scale="standard", normalize="none")
    unfinished_store = StoreGroup.open(output_path, unfinished=True)
    settings = {name: value for name, value in unfinished_store.attrs.settings.items() if name != "normalize"}
    unfinished_store.with_attributes(patchfold_format=1, settings=settings).publish()
    write_bundle(unfinished_store.location, "models/scan.npz", Bundle({"rows": ROWS}, {"digests": []}))
    with pytest.raises(pf.PatchfoldError, match="normalize was 'none'"):
        pf.embed(source, output_path, **FAST_SETTINGS, normalize="counts")
    resumed = pf.embed(source, output_path, **FAST_SETTINGS)
    assert resumed.group.attrs.patchfold_format == 3
    expected = pf.embed(source, tmp_path / "whole", **FAST_SETTINGS, scale="standard")
    np.testing.assert_array_equal(resumed.embedding, expected.embedding)


def test_finished_run_logs_and_modifies_nothing(source, output_path, caplog):
    def get_mtimes():
        return {
            path: path.stat().st_mtime_ns
            for path in output_path.rglob("*")
            if path.is_file() and path.name != ".lock"
        }

    pf.embed(source, output_path, **FAST_SETTINGS)
    original_mtimes = get_mtimes()
    with caplog.at_level(logging.INFO, "patchfold"):
        pf.embed(source, output_path, **FAST_SETTINGS, workers=1)
    assert "already finished" in caplog.text
    assert get_mtimes() == original_mtimes


@pytest.mark.parametrize("has_stable_name", [True, False])
def test_lazy_input_is_identified_by_content(tmp_path, output_path, has_stable_name):
    def build_lazy_array():
        load = dask.delayed(np.load, pure=has_stable_name)
        return da.vstack([da.from_delayed(load(f"{tmp_path}/{n}.npy"), (120, 3), "f4") for n in range(10)])

    for n, part in enumerate(np.split(ROWS, 10)):
        np.save(tmp_path / f"{n}.npy", part)
    expected_files = read_files(pf.embed(build_lazy_array(), output_path, **FAST_SETTINGS))
    pf.embed(build_lazy_array(), output_path, **FAST_SETTINGS)
    np.save(tmp_path / "1.npy", ROWS[:120])
    with pytest.raises(pf.PatchfoldError, match="has changed"):
        pf.embed(build_lazy_array(), output_path, **FAST_SETTINGS)
    assert read_files(output_path) == expected_files


def test_same_rows_on_different_grid_are_rejected(output_path):
    cube = xr.DataArray(ROWS.reshape(10, 120, 3), {"y": np.arange(10)}, ("y", "x", "band"))
    pf.embed(cube, output_path, method="pca")
    for other in (ROWS, cube.assign_coords(y=cube.y + 1)):
        with pytest.raises(pf.PatchfoldError, match="another run"):
            pf.embed(other, output_path, method="pca")


def test_overwrite_rejects_store_containing_user_file(source, output_path):
    pf.embed(source, output_path, **FAST_SETTINGS)
    (output_path / "notes.txt").write_text("mine")
    with pytest.raises(pf.PatchfoldError, match=r"notes\.txt"):
        pf.embed(source, output_path, **FAST_SETTINGS, overwrite=True)
    (output_path / "notes.txt").rename(output_path / ".DS_Store")
    assert pf.embed(source, output_path, method="pca", overwrite=True).info()["method"] == "pca"


def test_output_with_file_suffix_suggests_export(source, tmp_path):
    with pytest.raises(pf.PatchfoldError, match="export"):
        pf.embed(source, tmp_path / "map.csv")
    assert not (tmp_path / "map.csv").exists()


STORE_KEYS = ("embedding/c/2/0", "novelty/c/4", "status/c/0", "status/zarr.json", "models/0/model.npz")


@pytest.mark.parametrize(("key", "corrupt"), list(itertools.product(STORE_KEYS, [os.remove, flip_bit])))
def test_damaged_file_is_reported_and_recomputed(source, output_path, key, corrupt):
    store = pf.embed(source, output_path, **FAST_SETTINGS)
    expected_files = read_files(output_path)
    corrupt(output_path / key)
    (fault,) = store.verify()
    assert key in fault and ("missing" if corrupt is os.remove else "damaged") in fault
    if "/c/" in key:
        with pytest.raises(pf.PatchfoldError, match=key):
            store[key.partition("/")[0]][:]
    pf.embed(source, output_path, **FAST_SETTINGS)
    assert read_files(output_path) == expected_files


def test_refitted_model_with_different_embedding_is_rejected(monkeypatch, source, output_path):
    pf.embed(source, output_path, **FAST_SETTINGS)
    os.remove(output_path / "models/0/model.npz")
    monkeypatch.setattr(run, "fit_model", lambda *_: fit_rows(ROWS, Settings(method="pca")))
    with pytest.raises(pf.PatchfoldError, match="gives another embedding"):
        pf.embed(source, output_path, **FAST_SETTINGS)


def append_duplicate_rows(out):
    store = StoreGroup.open(out)
    last_chunk = store.n_rows // store.chunk_rows
    tail = {name: store.read_chunk(name, last_chunk) for name in store.columns}
    store.write_chunk(last_chunk, {name: np.concatenate([rows, rows[:5]]) for name, rows in tail.items()})
    return store.with_row_count(store.n_rows + 5).publish(), last_chunk


def test_appended_rows_are_never_overwritten(source, output_path):
    pf.embed(source, output_path, **FAST_SETTINGS)
    _, last = append_duplicate_rows(output_path)
    expected_files = read_files(output_path)
    with pytest.raises(pf.PatchfoldError, match="5 appended rows"):
        pf.embed(source, output_path, **FAST_SETTINGS, overwrite=True)
    for index in (0, last):
        os.remove(output_path / f"novelty/c/{index}")
    with pytest.raises(pf.PatchfoldError, match=f"novelty/c/{last} .* appended rows"):
        pf.embed(source, output_path, **FAST_SETTINGS)
    del expected_files[f"novelty/c/{last}"]
    assert read_files(output_path) == expected_files


def test_different_run_error_names_the_difference(source, output_path, tmp_path):
    pf.embed(source, output_path, **FAST_SETTINGS)
    original_files = read_files(output_path)
    with pytest.raises(pf.PatchfoldError, match=r"n_components was 2 and is now 1.*`overwrite=True`"):
        pf.embed(source, output_path, **FAST_SETTINGS, n_components=1)
    with pytest.raises(pf.PatchfoldError, match=r"input was .*in.zarr and is now .*other"):
        pf.embed(save_zarr(tmp_path / "other", ROWS, (256, 3)), output_path, **FAST_SETTINGS)
    zarr.open(source)[600, 0] += 1
    with pytest.raises(pf.PatchfoldError, match=r"in.zarr, has changed"):
        pf.embed(source, output_path, **FAST_SETTINGS)
    assert read_files(output_path) == original_files


def test_modified_zarr_input_of_dask_array_is_detected(output_path, tmp_path):
    source = save_zarr(tmp_path / "in", ROWS, (50, 3))
    for _ in range(2):
        pf.embed(da.from_zarr(source) * 2, output_path, **FAST_SETTINGS)
    zarr.open(source)[60, 0] += 1
    with pytest.raises(pf.PatchfoldError, match="has changed"):
        pf.embed(da.from_zarr(source) * 2, output_path, **FAST_SETTINGS)


def test_failed_overwrite_keeps_old_store(source, output_path):
    pf.embed(source, output_path, **FAST_SETTINGS)
    original_files = read_files(output_path.parent)
    with pytest.raises(pf.PatchfoldError):
        pf.embed(ROWS * np.nan, output_path, overwrite=True)
    assert read_files(output_path.parent) == original_files


@pytest.mark.parametrize("existing_path", ["in.zarr", "notes", "notes/todo.txt", "."])
def test_foreign_output_path_is_never_modified(source, tmp_path, existing_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("keep")
    original_files = read_files(tmp_path)
    with pytest.raises(pf.PatchfoldError, match="not a patchfold store"):
        pf.embed(source, tmp_path / existing_path, **FAST_SETTINGS, overwrite=True)
    assert read_files(tmp_path) == original_files


def test_overwrite_preserves_store_at_staging_path(source, output_path):
    for output in (output_path, f"{output_path}.new"):
        pf.embed(source, output, **FAST_SETTINGS)
    original_files = read_files(output_path.parent)
    with pytest.raises(pf.PatchfoldError, match="is taken"):
        pf.embed(source, output_path, **FAST_SETTINGS, overwrite=True)
    assert read_files(output_path.parent) == original_files


def test_concurrent_run_on_same_output_raises(source, output_path):
    with (
        resolve_location(output_path).lock(wait=False),
        pytest.raises(pf.PatchfoldError, match="Another run is writing"),
    ):
        pf.embed(source, output_path, **FAST_SETTINGS)


def test_full_disk_raises_and_keeps_finished_chunks(monkeypatch, source, output_path, tmp_path):
    replace = os.replace

    def replace_until_full(partial, path):
        if str(path).endswith("embedding/c/3/0"):
            raise OSError(28, os.strerror(28))
        replace(partial, path)

    with monkeypatch.context() as patch, pytest.raises(pf.PatchfoldError, match="No space left"):
        patch.setattr(os, "replace", replace_until_full)
        pf.embed(source, output_path, **FAST_SETTINGS, workers=1)
    assert (zarr.open(output_path)["status"][:768] == 1).all()
    assert read_files(pf.embed(source, output_path, **FAST_SETTINGS)) == read_files(
        pf.embed(source, tmp_path / "whole", **FAST_SETTINGS)
    )


def test_corrupt_input_chunk_error_names_input(source, output_path):
    with open(f"{source}/c/2/0", "r+b") as chunk:
        chunk.truncate(40)
    with pytest.raises(pf.PatchfoldError, match=r"Cannot read .*in.zarr"):
        pf.embed(source, output_path, **FAST_SETTINGS)
