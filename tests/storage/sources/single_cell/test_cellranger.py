"""Cell Ranger's matrices."""

import pickle
import re

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import patchfold as pf
from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.single_cell import sparse
from tests.single_cell_files import write_cellranger_directory, write_cellranger_h5

COUNTS = np.random.default_rng(0).poisson(0.6, (60, 8))
COUNTS[[0, 1, 30, 59]] = 0
SYMBOLS = ["CD4", "TBCE", "TBCE", "TBCE-1", "LYZ", "TBCE", "CD4", "CD8"]
FEATURE_TYPES = ["Gene Expression"] * 6 + ["Antibody Capture"] * 2


@pytest.fixture(params=["h5", "folder", "by gene", "prefixed"])
def sample_path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(sparse, "SLAB_VALUES", 30)
    if request.param == "h5":
        return write_cellranger_h5(tmp_path / "cells.h5", COUNTS, SYMBOLS, FEATURE_TYPES)
    prefix = "GSM1_" * (request.param == "prefixed")
    write_cellranger_directory(
        tmp_path, COUNTS, SYMBOLS, FEATURE_TYPES, prefix, by_gene=request.param == "by gene"
    )
    return tmp_path / "GSM1_matrix.mtx.gz" if prefix else tmp_path


@pytest.mark.filterwarnings("ignore:Suffix used")
def test_source_reads_genes_barcodes_and_feature_types(sample_path):
    source = pickle.loads(pickle.dumps(open_source(sample_path)))
    np.testing.assert_array_equal(np.vstack(list(source.iter_blocks(0, 60, 100))), COUNTS[:, :6])
    np.testing.assert_array_equal(source.read(0, 2), COUNTS[:2, :6])
    unique = anndata.utils.make_index_unique(pd.Index(SYMBOLS[:6]))
    assert source.feature_names == tuple(unique)
    assert source.read_metadata_columns(58, 60)["obs_names"].tolist() == ["CELL58-1", "CELL59-1"]
    antibodies = open_source(sample_path, ReadOptions(layer="Antibody Capture"))
    np.testing.assert_array_equal(antibodies.read(5, 50), COUNTS[5:50, 6:])
    assert antibodies.feature_names == ("CD4", "CD8") and antibodies.fingerprint() != source.fingerprint()
    with pytest.raises(pf.PatchfoldError, match=r"'Peaks'.* 'Antibody Capture'"):
        open_source(sample_path, ReadOptions(layer="Peaks"))


def test_version_2_layouts_are_read(tmp_path):
    directory = write_cellranger_directory(tmp_path / "hg19", COUNTS, is_version_2=True)
    for path in (directory, write_cellranger_h5(tmp_path / "a.h5", COUNTS, genome="hg19")):
        source = open_source(path, features=["G7", "G0"])
        np.testing.assert_array_equal(source.read(0, 60), COUNTS[:, [7, 0]])
    two_genome_path = write_cellranger_h5(tmp_path / "a.h5", 2 * COUNTS, genome="mm10")
    with pytest.raises(pf.PatchfoldError, match="`layer` among 'hg19', 'mm10'"):
        open_source(two_genome_path)
    np.testing.assert_array_equal(
        open_source(two_genome_path, ReadOptions(layer="mm10")).read(0, 60), 2 * COUNTS
    )


def test_h5_and_directory_give_equal_embeddings(tmp_path):
    paths = write_cellranger_h5(tmp_path / "a.h5", COUNTS), write_cellranger_directory(tmp_path / "a", COUNTS)
    first, second = (pf.embed(path, f"{path}.zarr", method="pca") for path in paths)
    np.testing.assert_array_equal(first.embedding[:], second.embedding[:])


def test_inconsistent_files_are_rejected(tmp_path):
    write_cellranger_directory(tmp_path, COUNTS, is_version_2=True)
    matrix, barcodes = tmp_path / "matrix.mtx", tmp_path / "barcodes.tsv"
    matrix.write_text("".join(matrix.read_text().splitlines(keepends=True)[:-3]))
    with pytest.raises(pf.PatchfoldError, match="truncated"):
        open_source(tmp_path).read(0, 1)
    barcodes.write_text("CELL0-1\n")
    with pytest.raises(pf.PatchfoldError, match=r"60 cells, but .* 1 barcodes"):
        open_source(tmp_path)


def test_suggested_conversion_of_plain_mtx_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("a.mtx", scipy.sparse.coo_array(COUNTS))
    with pytest.raises(pf.PatchfoldError, match=r"no barcodes\.tsv") as error_info:
        open_source("a.mtx")
    exec(re.split("in Python: ", str(error_info.value))[1], {"scipy": scipy, "IN": "a.mtx"})
    np.testing.assert_array_equal(open_source("rows.npz").read(0, 60), COUNTS)
