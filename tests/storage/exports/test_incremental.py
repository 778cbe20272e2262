"""Incremental Zarr exports, with a full export as the reference and Zarr and xarray as the readers."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import patchfold as pf
from patchfold.pipeline import export as export_pipeline
from patchfold.storage.fs.location import Location
from tests.pipeline.helpers import run_cli

LAYOUTS = [
    {},
    {"with_model": True},
    {"zarr_format": 2},
    {"chunks": 50, "shards": 200, "dtype": "float16"},
    {"columns": ["embedding", "batch", "tag"], "rows": (130, None)},
    {"columns": ["embedding", "group"]},
    {"rows": (-300, None)},
]


def make_rows(start, stop, seed=0):
    rng = np.random.default_rng([start, seed])
    rows = pd.DataFrame(rng.normal(size=(stop - start, 4)) * [5, 3, 1, 0.5], columns=list("abcd"))
    return rows.assign(tag=[f"tag-{index}-" for index in range(start, stop)])


@pytest.fixture
def store(embed, tmp_path):
    return embed(make_rows(0, 1000), tmp_path / "store.zarr")


def load_dataset(path):
    return xr.open_zarr(path, chunks=None).load()


def get_inodes(path):
    return {str(file.relative_to(path)): file.stat().st_ino for file in path.rglob("*") if file.is_file()}


def assert_equals_full_export(store, path, tmp_path, **options):
    store.export(tmp_path / "full.zarr", overwrite=True, **options)
    xr.testing.assert_equal(load_dataset(path), load_dataset(tmp_path / "full.zarr"))


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_incremental_export_equals_full_export_after_each_change(store, tmp_path, options):
    path = tmp_path / "out.zarr"
    changes = [
        lambda: None,
        lambda: store.append(make_rows(1000, 1010)),
        lambda: store.delete(rows=[5, 700]),
        lambda: store.append(make_rows(1010, 1600)),
        lambda: (store.delete(rows=[1599]), store.append(make_rows(1600, 1601))),
    ]
    for change in changes:
        change()
        store.export(path, incremental=True, **options)
        assert_equals_full_export(store, path, tmp_path, **options)
        assert get_inodes(path).keys() == get_inodes(tmp_path / "full.zarr").keys()
    if options.get("with_model"):
        assert pf.open(path).verify() == []
        assert (path / "models/0/model.npz").read_bytes() == Path(
            store.path, "models/0/model.npz"
        ).read_bytes()


def test_only_new_and_changed_chunks_are_written(store, tmp_path):
    path, chunk_rows = tmp_path / "out.zarr", store.group.chunk_rows
    store.append(make_rows(1000, 1001))
    store.export(path, incremental=True)

    def list_written_chunks():
        previous_inodes = get_inodes(shutil.copytree(path, tmp_path / "links", copy_function=link_file))
        assert run_cli("export", store.path, path, "--incremental").exit_code == 0
        keys = [key for key, inode in get_inodes(path).items() if previous_inodes.get(key) != inode]
        shutil.rmtree(tmp_path / "links")
        return {int(key.split("/")[2]) for key in keys if "/c/" in key} if keys else None

    def link_file(source, link):
        Path(link).hardlink_to(source)

    assert list_written_chunks() is None
    store.append(make_rows(1001, 1100))
    assert list_written_chunks() == set(range(1001 // chunk_rows, 1099 // chunk_rows + 1))
    store.delete(rows=[chunk_rows + 1])
    assert list_written_chunks() == {1}


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_failure_at_each_write_leaves_old_or_new_export(store, tmp_path, monkeypatch, zarr_format):
    original, path = tmp_path / "original.zarr", tmp_path / "out.zarr"
    store.export(original, zarr_format=zarr_format)
    store.append(make_rows(1000, 1300))
    store.export(tmp_path / "new.zarr", zarr_format=zarr_format)
    old_dataset, new_dataset = load_dataset(original), load_dataset(tmp_path / "new.zarr")
    write = Location.write

    def write_or_fail(*arguments, **keywords):
        if next(remaining_writes, None) is None:
            raise KeyboardInterrupt
        write(*arguments, **keywords)

    for write_count in range(1000):
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(original, path)
        remaining_writes = iter(range(write_count))
        with monkeypatch.context() as patch:
            patch.setattr(Location, "write", write_or_fail)
            try:
                store.export(path, incremental=True)
                break
            except KeyboardInterrupt:
                pass
        dataset = load_dataset(path)
        assert dataset.equals(old_dataset) or dataset.equals(new_dataset)
        store.export(path, incremental=True)
        assert load_dataset(path).equals(new_dataset)
    assert 10 < write_count < 999


def test_incremental_export_to_object_store(store, tmp_path, bucket):
    for change in (lambda: None, lambda: store.append(make_rows(1000, 1300)), lambda: store.delete(rows=[2])):
        change()
        store.export(f"{bucket}/out.zarr", incremental=True)
        exported = pf.open(f"{bucket}/out.zarr")
        assert_array_equal(exported.embedding[:], store.embedding[:])
        assert_array_equal(exported["tag"][:], store["tag"][:])
    assert exported.verify() == []


def test_omitted_options_are_inherited_and_changed_options_require_overwrite(store, tmp_path):
    path = tmp_path / "out.zarr"
    store.export(path, dtype="float16", columns="embedding")
    store.append(make_rows(1000, 1010))
    store.export(path, incremental=True)
    assert_equals_full_export(store, path, tmp_path, dtype="float16", columns="embedding")
    with pytest.raises(pf.PatchfoldError, match=r"another value of `dtype`.*`overwrite=True`"):
        store.export(path, incremental=True, dtype="float32")
    store.export(path, incremental=True, dtype="float32", overwrite=True)
    assert zarr.open_group(path)["embedding"].dtype == np.float32
    with pytest.raises(pf.PatchfoldError, match="`incremental` does not apply"):
        store.export(tmp_path / "out.csv", incremental=True)


def test_export_of_rebuilt_store_is_rejected(embed, store, tmp_path):
    store.append(make_rows(1000, 1010))
    store.export(tmp_path / "out.zarr")
    shutil.rmtree(store.path)
    embed(make_rows(0, 1000), store.path).append(make_rows(1000, 1020, seed=1))
    with pytest.raises(pf.PatchfoldError, match="not an export of"):
        store.export(tmp_path / "out.zarr", incremental=True)


def test_delete_during_export_restarts_it(store, tmp_path, monkeypatch):
    verify, pending_deletes = export_pipeline._verify_store_unchanged, [3]

    def delete_then_verify(*arguments):
        if pending_deletes:
            store.delete(rows=[pending_deletes.pop()])
        verify(*arguments)

    monkeypatch.setattr(export_pipeline, "_verify_store_unchanged", delete_then_verify)
    assert store.export(tmp_path / "out.csv").rows == 999
    assert "tag-3-" not in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize(("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_table_export_omits_deleted_rows_and_has_row_numbers(store, tmp_path, suffix, read):
    store.delete(rows=[0, 500])
    store.export(tmp_path / f"out.{suffix}")
    table, expected_rows = read(tmp_path / f"out.{suffix}"), np.delete(np.arange(1000), [0, 500])
    assert_array_equal(table["row"], expected_rows)
    assert list(table["tag"]) == [f"tag-{row}-" for row in expected_rows]


@pytest.mark.parametrize("start", [990, 1030])
@pytest.mark.parametrize("suffix", ["zarr", "csv", "parquet"])
def test_partial_export_has_row_and_batch_numbers(store, tmp_path, suffix, start):
    store.append(make_rows(1000, 1010))
    store.append(make_rows(1010, 1030))
    read = {"zarr": load_dataset, "csv": pd.read_csv, "parquet": pd.read_parquet}[suffix]
    store.export(tmp_path / f"default.{suffix}", rows=(start, None))
    assert_array_equal(read(tmp_path / f"default.{suffix}")["row"], np.arange(start, 1030))
    store.export(tmp_path / f"batch.{suffix}", rows=(start, None), columns="batch")
    assert_array_equal(
        read(tmp_path / f"batch.{suffix}")["batch"], np.repeat([0, 1, 2], [1000, 10, 20])[start:]
    )


@pytest.mark.parametrize("name", ["out.zarr", "out.parquet", "out.nc", "out.zarr.zip"])
def test_export_holds_no_absolute_path(tmp_path, name):
    np.save(tmp_path / "rows.npy", make_rows(0, 400)[list("abcd")])
    pf.graph(tmp_path / "rows.npy", tmp_path / "graph.zarr")
    options = {"graph": str(tmp_path / "graph.zarr")}
    store = pf.embed(tmp_path / "rows.npy", tmp_path / "store.zarr", method="lll", options=options)
    store.export(tmp_path / "shared" / name)
    for file in filter(Path.is_file, (tmp_path / "shared").rglob("*")):
        assert tmp_path.name.encode() not in file.read_bytes(), file
