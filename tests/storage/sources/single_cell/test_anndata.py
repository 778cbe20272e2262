"""AnnData and sparse matrices."""

import json
import os
import pickle

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr

from patchfold.errors import PatchfoldError
from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.single_cell import sparse
from tests.single_cell_files import write_anndata

pytestmark = pytest.mark.filterwarnings("ignore:.*[zZ]arr")

COUNTS = np.random.default_rng(0).poisson(0.4, (50, 12)).astype(np.float32)
GENES = [f"g{number}" for number in range(12)]
CELL_TYPES = ["T", "B", None, "T", "NK"] * 10


def make_anndata(layout=scipy.sparse.csr_matrix):
    obs = pd.DataFrame({"kind": pd.Categorical(CELL_TYPES), "depth": pd.array([1, None] * 25, "Int32")})
    obs.index = [f"cell-{index}" for index in range(50)]
    adata = anndata.AnnData(
        layout(COUNTS), obs, pd.DataFrame(index=GENES), layers={"twice": layout(2 * COUNTS)}
    )
    adata.raw = adata[:, :5].copy()
    adata.obsm["X_pca"] = COUNTS[:, :3]
    return adata


@pytest.fixture(
    params=["h5ad", "gzip", "zarr2", "zarr3", "h5ad-0.14", "zarr2-0.14", "zarr3-0.14", "object", "backed"]
)
def save_anndata(request, tmp_path):
    def saved(adata):
        if request.param.startswith(("zarr", "h5ad")):
            return write_anndata(adata, tmp_path, request.param)
        adata.write_h5ad(tmp_path / "c.h5ad", compression="gzip" if request.param == "gzip" else None)
        if request.param == "backed":
            return anndata.read_h5ad(tmp_path / "c.h5ad", backed="r")
        return adata if request.param == "object" else tmp_path / "c.h5ad"

    return saved


@pytest.mark.parametrize("layout", [np.array, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_source_reads_every_layer_and_cell_names(save_anndata, layout, monkeypatch):
    monkeypatch.setattr(sparse, "SLAB_VALUES", 40)
    stored_input = save_anndata(make_anndata(layout))
    expected = {None: COUNTS, "twice": 2 * COUNTS, "raw": COUNTS[:, :5], "X_pca": COUNTS[:, :3]}
    for layer, rows in expected.items():
        source = open_source(stored_input, ReadOptions(layer=layer))
        np.testing.assert_array_equal(np.vstack(list(source.iter_blocks(3, 50, 400))), rows[3:])
        assert source.feature_names == (None if layer == "X_pca" else tuple(GENES[: rows.shape[1]]))
    assert source.read_metadata_columns(48, 50)["obs_names"].tolist() == ["cell-48", "cell-49"]


def test_source_selects_obs_columns_and_genes_by_name(save_anndata):
    stored_input = save_anndata(make_anndata())
    source = open_source(stored_input, ReadOptions(keep=("depth",)), labels="kind", features=["g7", "g2"])
    np.testing.assert_array_equal(source.read(0, 50), COUNTS[:, [7, 2]])
    metadata = source.read_metadata_columns(1, 4)
    assert metadata[source.label_column].tolist() == ["B", "", "T"]
    np.testing.assert_array_equal(metadata["depth"], [np.nan, 1, np.nan])
    with pytest.raises(PatchfoldError, match="Missing feature 'g99'"):
        open_source(stored_input, features=["g1", "g99"])
    with pytest.raises(PatchfoldError, match=r"No matrix 'counts'.* 'twice'"):
        open_source(stored_input, ReadOptions(layer="counts"))


def test_file_source_pickles_and_fingerprints_each_layer(tmp_path):
    make_anndata(scipy.sparse.csc_matrix).write_h5ad(tmp_path / "c.h5ad")
    source = open_source(tmp_path / "c.h5ad")
    source.read(0, 1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(source)).read(0, 50), COUNTS)
    assert source.fingerprint() != open_source(tmp_path / "c.h5ad", ReadOptions(layer="twice")).fingerprint()


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil"])
def test_scipy_source_reads_any_sparse_format(layout):
    source = open_source(scipy.sparse.csr_array(COUNTS).asformat(layout))
    np.testing.assert_array_equal(source.read(5, 20), COUNTS[5:20])
    assert source.fingerprint() != open_source(scipy.sparse.csr_array(2 * COUNTS)).fingerprint()


def test_sparse_source_densifies_one_block():
    source = open_source(scipy.sparse.eye_array(1_000_000, format="csr"))
    block = next(source.iter_blocks(999_000, 1_000_000, 16 << 20))
    assert block.shape == (2, 1_000_000) and block[1, 999_001] == block[1].sum() == 1


def test_corrupt_file_error_names_file(tmp_path):
    make_anndata().write_h5ad(tmp_path / "c.h5ad")
    with h5py.File(tmp_path / "c.h5ad", "r+") as file:
        file["X/indices"][3] = 10**6
    with pytest.raises(PatchfoldError, match=r"rows 0 to 50 of .*c\.h5ad"):
        open_source(tmp_path / "c.h5ad").read(0, 50)
    os.truncate(tmp_path / "c.h5ad", 3000)
    with pytest.raises(PatchfoldError, match=r"c\.h5ad.*truncated"):
        open_source(tmp_path / "c.h5ad")


def test_record_array_layout_is_read(tmp_path):
    matrix = scipy.sparse.csr_matrix(COUNTS[:3, :2])
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        file["X"] = COUNTS[:3, :1]
        file["obs"] = np.array([(b"a", 1), (b"b", 0), (b"c", -1)], [("index", "S1"), ("kind", "i1")])
        file["uns/kind_categories"] = np.array([b"B", b"T"])
        file["var"] = np.array([(b"g0",)], [("index", "S2")])
        file["raw.var"] = np.array([(b"g0",), (b"g1",)], [("index", "S2")])
        for part in ("data", "indices", "indptr"):
            file[f"raw.X/{part}"] = getattr(matrix, part)
        file["raw.X"].attrs.update(h5sparse_format="csr", h5sparse_shape=(3, 2))
    source = open_source(tmp_path / "old.h5ad", ReadOptions(layer="raw"), labels="kind")
    assert source.feature_names == ("g0", "g1")
    np.testing.assert_array_equal(source.read(0, 3), COUNTS[:3, :2])
    metadata = {name: values.tolist() for name, values in source.read_metadata_columns(0, 3).items()}
    assert metadata == {"obs_names": ["a", "b", "c"], "kind": ["T", "B", ""]}


def test_obsm_data_frame_yields_numeric_columns(save_anndata):
    adata = make_anndata()
    columns = {
        "CD3": COUNTS[:, 0],
        "note": "x",
        "cluster": pd.Categorical([1, 2] * 25),
        "CD8": adata.obs["depth"],
    }
    adata.obsm["protein"] = pd.DataFrame(columns, adata.obs_names)
    stored_input = save_anndata(adata)
    source = open_source(stored_input, ReadOptions(layer="protein"))
    assert source.feature_names == ("CD3", "CD8")
    np.testing.assert_array_equal(source.read(0, 50), np.column_stack([COUNTS[:, 0], [1, np.nan] * 25]))
    with pytest.raises(PatchfoldError, match=r"No matrix 'obs'.* 'protein'"):
        open_source(stored_input, ReadOptions(layer="obs"))


@pytest.mark.parametrize("path", ["uns/scores", "obsm/X_pca"])
def test_unknown_dtype_in_other_array_is_ignored(tmp_path, path):
    adata = make_anndata()
    adata.uns["scores"] = np.zeros(4)
    store = write_anndata(adata, tmp_path, "zarr3")
    for file in (store / "zarr.json", store / path / "zarr.json"):
        document = json.loads(file.read_text())
        entry = document["consolidated_metadata"]["metadata"][path] if file.parent == store else document
        entry["data_type"] = {"name": "not invented yet"}
        file.write_text(json.dumps(document))
    np.testing.assert_array_equal(open_source(store).read(0, 50), COUNTS)


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_obs_and_var_dimensions_are_not_detected_as_anndata(tmp_path, name):
    dataset = xr.Dataset({"values": (("obs", "var"), COUNTS)}, {"obs": np.arange(50), "var": GENES})
    dataset.to_netcdf(tmp_path / name) if name == "a.nc" else dataset.to_zarr(tmp_path / name)
    source = open_source(tmp_path / name)
    np.testing.assert_array_equal(source.read(0, 50), COUNTS)
    assert source.feature_names == tuple(GENES)


@pytest.mark.parametrize("storage_format", ["h5ad-0.14", "zarr3-0.14"])
def test_indexed_layout_resolves_arbitrary_names(tmp_path, storage_format):
    adata = make_anndata()
    adata.obs["CD4/CD8"], adata.obs["column_0"] = np.arange(50.0), -np.arange(50.0)
    adata.layers["spliced/total"], adata.layers["item_0"] = 3 * COUNTS, 4 * COUNTS
    path = write_anndata(adata, tmp_path, storage_format)
    for layer in ("spliced/total", "item_0"):
        source = open_source(path, ReadOptions(layer=layer, keep=("CD4/CD8", "column_0")))
        np.testing.assert_array_equal(source.read(0, 50), adata.layers[layer])
    for name in ("CD4/CD8", "column_0"):
        np.testing.assert_array_equal(source.read_metadata_columns(0, 50)[name], adata.obs[name])
    with pytest.raises(PatchfoldError, match="'spliced/total'"):
        open_source(path, ReadOptions(layer="item_1"))


def test_data_frame_without_index_gets_range_index(tmp_path):
    path = write_anndata(make_anndata(), tmp_path, "zarr3-0.14")
    del zarr.open_group(path, use_consolidated=False)["obs"].attrs["df:index"]
    expected = anndata.io.read_elem(zarr.open_group(path, use_consolidated=False)["obs"])
    metadata = open_source(path, ReadOptions(keep=("depth",))).read_metadata_columns(0, 50)
    assert metadata["obs_names"].tolist() == expected.index.astype(str).tolist()
    np.testing.assert_array_equal(metadata["depth"], expected["depth"].to_numpy(float, na_value=np.nan))


@pytest.mark.parametrize("group", ["obs", "var"])
def test_unknown_encoding_version_is_rejected(tmp_path, group):
    path = write_anndata(make_anndata(), tmp_path, "h5ad-0.14")
    with h5py.File(path, "r+") as root:
        root[group].attrs["encoding-version"] = "99.0.0"
    with pytest.raises(PatchfoldError, match=r"99\.0\.0.* [Uu]pgrade anndata"):
        open_source(path)


def test_indexed_layout_reads_no_values_on_opening(tmp_path):
    path = write_anndata(make_anndata(), tmp_path, "zarr3-0.14")
    for group in ("obs", "obsm"):
        for chunk in (path / group).rglob("*"):
            if chunk.is_file() and chunk.name != "zarr.json":
                chunk.write_bytes(b"corrupt")
    assert open_source(path, ReadOptions(layer="X_pca", keep=("depth",))).n_rows == 50
