"""Exports into an AnnData."""

import contextlib
import itertools
import os
import stat
import uuid
from functools import partial
from pathlib import Path

import anndata
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import patchfold as pf
from tests.single_cell_files import write_anndata

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore:Element")
STORAGE_FORMATS = ["h5ad", "zarr2", "zarr3", "h5ad-0.14", "zarr2-0.14", "zarr3-0.14"]


@pytest.fixture(scope="module")
def source_adata():
    counts = scipy.sparse.random(600, 12, 0.5, "csr", np.float32, random_state=0)
    obs = pd.DataFrame({"type": pd.Categorical(["B", "T"] * 300)}, [f"zelle-ä{n}" for n in range(600)])
    return anndata.AnnData(counts, obs, obsm={"X_pca": np.ones((600, 3))}, uns={"note": "kept"})


@pytest.fixture(scope="module")
def store(source_adata, embed, tmp_path_factory):
    return embed(source_adata, tmp_path_factory.mktemp("cells") / "store.zarr")


def read_anndata(path):
    return getattr(anndata, f"read_{path.suffix[1:]}")(path)


def read_files(path):
    return {
        str(file.relative_to(path)): file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()
    }


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
def test_export_adds_key_and_preserves_other_elements(store, source_adata, tmp_path, storage_format):
    path = write_anndata(source_adata, tmp_path, storage_format)
    path.chmod(0o750)
    original_files = read_files(path)
    store.export(path)
    actual = read_anndata(path)
    assert_array_equal(actual.obsm["X_patchfold"], store.embedding[:], strict=True)
    assert (
        (actual.X != source_adata.X).nnz == 0
        and actual.obs.equals(source_adata.obs)
        and actual.uns == {"note": "kept"}
    )
    assert_array_equal(actual.obsm["X_pca"], source_adata.obsm["X_pca"])
    assert stat.S_IMODE(path.stat().st_mode) == 0o750 and list(tmp_path.iterdir()) == [path]
    if storage_format in ("zarr2", "zarr3"):
        changed = {name for name, content in read_files(path).items() if original_files.get(name) != content}
        consolidated_key = ".zmetadata" if storage_format == "zarr2" else "zarr.json"
        assert {name for name in changed if not name.startswith("obsm/X_patchfold/")} == {consolidated_key}
        for is_consolidated in (True, False):
            array = zarr.open_group(path, mode="r", use_consolidated=is_consolidated)["obsm/X_patchfold"]
            assert array.metadata.zarr_format == int(storage_format[-1])


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
def test_existing_key_requires_overwrite(store, source_adata, tmp_path, storage_format):
    path = write_anndata(source_adata, tmp_path, storage_format)
    store.export(path)
    original_files = read_files(path)
    for key in (None, "X_pca"):
        with pytest.raises(pf.PatchfoldError, match="`overwrite=True`"):
            store.export(path, key=key)
    with pytest.raises(pf.PatchfoldError, match="plain name"):
        store.export(path, key="../X", overwrite=True)
    assert read_files(path) == original_files
    store.export(path, key="X_pca", overwrite=True)
    assert_array_equal(read_anndata(path).obsm["X_pca"], store.embedding[:])


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
@pytest.mark.parametrize(
    ("order", "expected_message"),
    [([*range(598), 599, 598], "cell 598 is 'zelle-ä599'"), (range(599), "599 cells")],
)
def test_mismatched_cells_are_rejected(
    store, source_adata, tmp_path, storage_format, order, expected_message
):
    path = write_anndata(source_adata[list(order)], tmp_path, storage_format)
    original_files = read_files(path)
    with pytest.raises(pf.PatchfoldError, match=expected_message):
        store.export(path, overwrite=True)
    assert read_files(path) == original_files


def test_mismatch_in_last_cell_is_rejected(embed, tmp_path):
    adata = anndata.AnnData(np.random.default_rng(0).normal(size=(1500, 3)))
    store = embed(adata, tmp_path / "many.zarr")
    adata.obs_names = [*adata.obs_names[:-1], "stranger"]
    with pytest.raises(pf.PatchfoldError, match="cell 1,499 is 'stranger'"):
        store.export(write_anndata(adata, tmp_path, "h5ad"))


def test_row_range_exports_into_matching_file(store, source_adata, tmp_path):
    path = write_anndata(source_adata[250:], tmp_path, "h5ad")
    store.export(path, rows=(250, None))
    assert_array_equal(read_anndata(path).obsm["X_patchfold"], store.embedding[250:])


def test_store_without_cell_names_is_matched_by_values(source_adata, embed, tmp_path):
    unnamed_store, path = (
        embed(source_adata.X, tmp_path / "bare.zarr"),
        write_anndata(source_adata[::-1], tmp_path, "h5ad"),
    )
    with pytest.raises(pf.PatchfoldError, match="not those of X"):
        unnamed_store.export(path)
    unnamed_store.export(write_anndata(source_adata, tmp_path, "h5ad"))
    assert_array_equal(read_anndata(path).obsm["X_patchfold"], unnamed_store.embedding[:])


def test_file_without_encodings_gets_none(store, source_adata, tmp_path):
    path = write_anndata(source_adata, tmp_path, "h5ad")
    with h5py.File(path, "r+") as root:
        del root["obsm"]
        root.attrs.clear()
    store.export(path)
    with h5py.File(path) as root:
        assert not root.attrs and not root["obsm/X_patchfold"].attrs
    assert_array_equal(read_anndata(path).obsm["X_patchfold"], store.embedding[:])


def test_record_array_layout_is_preserved(store, source_adata, tmp_path):
    with h5py.File(path := tmp_path / "old.h5ad", "w") as root:
        root["X"] = source_adata.X.toarray()
        for name, index in (("obs", source_adata.obs_names), ("var", source_adata.var_names)):
            root[name] = np.array([(text.encode(),) for text in index], [("index", "S20")])
        root["obsm"] = np.array([([n, -n],) for n in range(600)], [("X_pca", "f8", (2,))])
    store.export(path)
    with pytest.raises(pf.PatchfoldError, match="`overwrite=True`"):
        store.export(path)
    store.export(path, overwrite=True, memory="1MB")
    with h5py.File(path) as root:
        obsm = root["obsm"][:]
    assert obsm.dtype.names == ("X_pca", "X_patchfold")
    assert_array_equal(obsm["X_patchfold"], store.embedding[:])
    assert_array_equal(obsm["X_pca"], np.arange(600)[:, None] * [1, -1])


def test_export_creates_obsm_without_consolidating(store, source_adata, tmp_path):
    path = write_anndata(source_adata, tmp_path, "zarr2")
    (path / ".zmetadata").unlink()
    del zarr.open_group(path)["obsm"]
    store.export(path)
    assert_array_equal(read_anndata(path).obsm["X_patchfold"], store.embedding[:])
    assert not (path / ".zmetadata").exists()


def test_nullable_string_index_is_matched(store, source_adata, tmp_path):
    path = write_anndata(source_adata, tmp_path, "h5ad")
    with h5py.File(path, "r+") as root, anndata.settings.override(allow_write_nullable_strings=True):
        anndata.io.write_elem(root["obs"], "_index", pd.array(source_adata.obs_names, "string"))
    assert store.export(path).rows == 600


def test_non_anndata_file_is_unchanged(store, tmp_path):
    h5py.File(tmp_path / "empty.h5ad", "w").close()
    (tmp_path / "text.h5ad").write_text("not HDF5")
    original_files = read_files(tmp_path)
    for name in original_files:
        with pytest.raises(pf.PatchfoldError, match="AnnData"):
            store.export(tmp_path / name, overwrite=True)
    assert read_files(tmp_path) == original_files


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
def test_export_updates_remote_anndata(store, source_adata, tmp_path, storage_format):
    path, filesystem = write_anndata(source_adata, tmp_path, storage_format), fsspec.filesystem("memory")
    url = f"memory://{uuid.uuid4().hex}{path.suffix}"
    filesystem.put(str(path), url, recursive=True)
    store.export(url)
    filesystem.get(url, downloaded_path := str(tmp_path / f"back{path.suffix}"), recursive=True)
    filesystem.rm(url, recursive=True)
    assert_array_equal(read_anndata(Path(downloaded_path)).obsm["X_patchfold"], store.embedding[:])


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
def test_other_columns_export_to_obs(store, source_adata, tmp_path, storage_format):
    path = write_anndata(source_adata, tmp_path, storage_format)
    columns = ["embedding", "novelty", "group", "obs_names"]
    assert store.export(path, columns=columns).columns[:2] == ["obsm/X_patchfold", "obs/patchfold_novelty"]
    with pytest.raises(pf.PatchfoldError, match=r"obs\['patchfold_group'\] already"):
        store.export(path, columns="group")
    store.export(path, columns="novelty", overwrite=True)
    obs = read_anndata(path).obs
    assert sorted(obs) == [*sorted(f"patchfold_{name}" for name in columns[1:]), "type"]
    assert_array_equal(obs["patchfold_novelty"], store["novelty"][:], strict=True)
    assert obs["patchfold_obs_names"].tolist() == source_adata.obs_names.tolist() and obs["type"].equals(
        source_adata.obs["type"]
    )


@pytest.mark.parametrize("storage_format", ["h5ad-0.14", "zarr2-0.14", "zarr3-0.14"])
@pytest.mark.parametrize(
    "name_length", [10, 4050, 5000]
)  # in Zarr, over 4,096 bytes of names move to an array
def test_indexed_layout_keeps_other_members(store, source_adata, tmp_path, storage_format, name_length):
    adata, long_name = source_adata.copy(), "a/" + "b" * name_length
    adata.obs[long_name], adata.obsm[long_name] = np.arange(600), np.ones((600, 1))
    path = write_anndata(adata, tmp_path, storage_format)
    for dtype in ("float32", "float64"):
        store.export(path, columns=["embedding", "novelty", "status"], dtype=dtype, overwrite=True)
        actual = read_anndata(path)
        assert_array_equal(actual.obsm["X_patchfold"], store.embedding[:].astype(dtype), strict=True)
        assert_array_equal(actual.obs["patchfold_novelty"], store.novelty[:])
        assert list(actual.obs) == ["type", long_name, "patchfold_novelty", "patchfold_status"]
        assert actual.obs[list(adata.obs)].equals(adata.obs) and set(actual.obsm) == {
            *adata.obsm,
            "X_patchfold",
        }
    if path.suffix == ".zarr":
        for is_consolidated in (True, False):
            root = zarr.open_group(path, mode="r", use_consolidated=is_consolidated)
            assert anndata.io.read_elem(root["obs"]).equals(actual.obs)
            assert root["obs"].attrs["encoding-version"] == "0.3.0"


@pytest.mark.parametrize("storage_format", ["zarr2-0.14", "zarr3-0.14"])
def test_interrupted_export_leaves_indexed_layout_readable(store, source_adata, tmp_path, storage_format):
    replace_file = os.replace

    def replace_until_interrupt(is_interrupted, *paths):
        if next(is_interrupted):
            raise KeyboardInterrupt
        replace_file(*paths)

    options = {"columns": ["embedding", "novelty"], "dtype": "float64", "overwrite": True}
    for interrupt_index in itertools.count():
        is_interrupted = map(interrupt_index.__eq__, itertools.count())
        path = write_anndata(source_adata, tmp_path, storage_format)
        store.export(path)
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", partial(replace_until_interrupt, is_interrupted))
            store.export(path, **options)
            break
        assert_array_equal(read_anndata(path).obsm["X_patchfold"], store.embedding[:])
        store.export(path, **options)
        assert list(read_anndata(path).obs) == ["type", "patchfold_novelty"]
    assert interrupt_index > 2
