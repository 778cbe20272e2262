"""A rerun accepts a large input whose fingerprint changed while its rows did not."""

import os

import anndata
import numpy as np
import pytest

import patchfold as pf
from patchfold.storage.fs import location
from patchfold.storage.sources.arrays import hdf5

ROWS = np.random.default_rng(0).normal(size=(200, 4))


@pytest.fixture(autouse=True)
def fingerprint_by_stat(monkeypatch):
    for module in (location, hdf5):
        monkeypatch.setattr(module, "HASHED_BYTES", 0)


def test_rerun_accepts_exported_input_but_not_renamed_cells(tmp_path):
    cells, output = tmp_path / "c.h5ad", tmp_path / "out.zarr"
    anndata.AnnData(ROWS).write_h5ad(cells)
    pf.embed(cells, output, method="pca").export(cells)
    assert len(pf.embed(cells, output, method="pca")) == 200
    renamed = anndata.read_h5ad(cells)
    renamed.obs_names = ["another", *renamed.obs_names[1:]]
    renamed.write_h5ad(cells)
    with pytest.raises(pf.PatchfoldError, match="has changed"):
        pf.embed(cells, output, method="pca")


def test_rerun_accepts_new_mtime_but_not_changed_value(tmp_path):
    path, output = tmp_path / "rows.npy", tmp_path / "out.zarr"
    np.save(path, ROWS)
    pf.embed(path, output, method="pca")
    os.utime(path, (1, 1))
    assert len(pf.embed(path, output, method="pca")) == 200
    np.save(path, np.where(ROWS[150, 2] == ROWS, 0, ROWS))
    with pytest.raises(pf.PatchfoldError, match="has changed"):
        pf.embed(path, output, method="pca")
