"""Writers of single-cell test files: AnnData's formats and Cell Ranger's."""

import gzip
from functools import partial

import anndata
import h5py
import numpy as np
import scipy.io
import scipy.sparse
import zarr


def write_anndata(adata, directory, storage_format):
    """Write an AnnData as h5ad, zarr2 or zarr3. A suffix such as "-0.14" selects that `compat` layout."""
    storage_format, _, compat = storage_format.partition("-")
    options = {"compat": compat} if compat else {}
    path = directory / f"cells.{storage_format[:4]}"
    if storage_format == "h5ad":
        adata.copy().write_h5ad(path, **options)
    else:
        group = zarr.open_group(path, mode="w", zarr_format=int(storage_format[-1]))
        anndata.io.write_elem(group, "/", adata.copy(), **options)
        zarr.consolidate_metadata(path)
    return path


def _make_features(counts, symbols, feature_types):
    ids = [f"ENSG{index:05}" for index in range(counts.shape[1])]
    return (
        ids,
        symbols or [f"G{index}" for index in range(len(ids))],
        feature_types or ["Gene Expression"] * len(ids),
    )


def _make_barcodes(counts):
    return [f"CELL{index}-1" for index in range(counts.shape[0])]


def write_cellranger_h5(path, counts, symbols=None, feature_types=None, genome=None):
    """Write `counts`, of shape (cells, genes). With `genome`, add a group in the layout of Cell Ranger 2."""
    matrix = scipy.sparse.csc_array(counts.T.astype(np.int32))
    ids, symbols, feature_types = _make_features(counts, symbols, feature_types)
    string_arrays = {"features/id": ids, "features/name": symbols, "features/feature_type": feature_types}
    string_arrays = {"genes": ids, "gene_names": symbols} if genome else string_arrays
    with h5py.File(path, "a") as file:
        group = file.create_group(genome or "matrix")
        group["shape"] = np.array(matrix.shape, np.int32)
        for name, dtype in (("data", "i4"), ("indices", "i8"), ("indptr", "i8")):
            group.create_dataset(name, data=getattr(matrix, name), dtype=dtype, compression="gzip")
        for name, values in (string_arrays | {"barcodes": _make_barcodes(counts)}).items():
            group[name] = np.array(values, "S")
    return path


def write_cellranger_directory(
    directory, counts, symbols=None, feature_types=None, prefix="", is_version_2=False, by_gene=False
):
    """Write `counts`, of shape (cells, genes). `is_version_2` selects the uncompressed files of Cell Ranger 2."""
    directory.mkdir(exist_ok=True)
    features = _make_features(counts, symbols, feature_types)[: 2 if is_version_2 else 3]
    lines = {"genes" if is_version_2 else "features": map("\t".join, zip(*features, strict=True))}
    opener, suffix = (open, "") if is_version_2 else (partial(gzip.open, compresslevel=1), ".gz")
    for name, file_lines in (lines | {"barcodes": _make_barcodes(counts)}).items():
        with opener(directory / f"{prefix}{name}.tsv{suffix}", "wt") as file:
            file.writelines(f"{line}\n" for line in file_lines)
    with opener(directory / f"{prefix}matrix.mtx{suffix}", "wb") as file:
        matrix = (scipy.sparse.csr_array if by_gene else scipy.sparse.csc_array)(counts.T)
        scipy.io.mmwrite(file, matrix.tocoo(), comment="metadata_json: {}", symmetry="general")
    return directory
