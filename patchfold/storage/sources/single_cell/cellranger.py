"""Cell Ranger's feature-barcode matrices: the HDF5 file, and the directory in Matrix Market format."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any

import numpy as np
import scipy.io

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.input_validation import find_names, format_names
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.attached_columns import SourceWithColumns
from patchfold.storage.sources.base import TEXT_DTYPE, Source
from patchfold.storage.sources.boxes import ArrayInfo, Sliceable
from patchfold.storage.sources.detection import find_cellranger_matrix
from patchfold.storage.sources.single_cell import CELL_NAMES, sparse

_GENE_FEATURE_TYPE = "Gene Expression"
#: Half the size of the type to which Cell Ranger's 32-bit integers would be widened, and exact up to 16 million.
_COUNT_DTYPE = np.dtype(np.float32)


def open_cellranger_h5(
    root: Any,
    groups: Sequence[str],
    open_field: Callable[[Any], ArrayInfo],
    location: str | None,
    layer: str | None,
) -> Source:
    """Open the matrix in `groups` of `root`. Version 3 has one group, and version 2 one per genome."""
    source_name = location or "the input"
    if "features" in root[groups[0]]:
        group = root[groups[0]]
        symbols = open_field(group["features/name"]).read_values().tolist()
        has_feature_types = "feature_type" in group["features"]
        feature_types = (
            open_field(group["features/feature_type"]).read_values().tolist()
            if has_feature_types
            else [_GENE_FEATURE_TYPE] * len(symbols)
        )
    else:
        layer = _select_feature_type(groups, layer, source_name)
        group = root[layer]
        symbols = open_field(group["gene_names"]).read_values().tolist()
        feature_types = [layer] * len(symbols)
    # A CSC matrix of genes by cells is a CSR matrix of cells by genes.
    gene_count, cell_count = open_field(group["shape"]).read_values().tolist()
    data, indices, indptr = (open_field(group[component]) for component in sparse.CSR_COMPONENTS)
    storage = sparse.CsrArrays(data.array, indices.array, indptr.array, gene_count)
    fingerprints = [component.fingerprint for component in (data, indices, indptr) if component.fingerprint]
    dtype = _COUNT_DTYPE if data.array.dtype.kind in "iu" else data.array.dtype
    matrix = sparse.SparseSource(storage, (cell_count, gene_count), dtype, location, fingerprints)
    return _select_named_features(matrix, open_field(group["barcodes"]).array, symbols, feature_types, layer)


def open_cellranger_directory(location: Location, layer: str | None) -> Source:
    """Open a directory or its matrix file. As in GEO's downloads, the three file names may share a prefix."""
    file = (location.is_directory() and find_cellranger_matrix(location)) or location
    prefix = file.url.rpartition("matrix.mtx")[0]
    barcodes_file, features_file = (
        _find_sibling_file(prefix, "barcodes"),
        _find_sibling_file(prefix, "features", "genes"),
    )
    if not (barcodes_file and features_file):
        raise PatchfoldError(
            f"{file} has no barcodes.tsv and features.tsv beside it. Put them there, or convert the matrix, with "
            "a row for each point, in Python: "
            "scipy.sparse.save_npz('rows.npz', scipy.io.mmread(IN, spmatrix=False).tocsr())"
        )
    barcodes, features = (
        [line.partition("\t")[0] for line in _read_lines(barcodes_file)],
        _read_lines(features_file),
    )
    with file.open(decompress=True) as text:
        banner, (gene_count, cell_count, _) = _read_header(text)
    if (gene_count, cell_count) != (len(features), len(barcodes)):
        raise PatchfoldError(
            f"{file} has {gene_count:,} features and {cell_count:,} cells, but {len(features):,} features and "
            f"{len(barcodes):,} barcodes are listed beside it. Pass the three files of one sample."
        )
    dtype, shape = np.dtype(np.float64) if b"real" in banner else _COUNT_DTYPE, (cell_count, gene_count)
    storage = sparse.RowSortedMatrix(partial(_read_coo_chunks, file), shape, dtype)
    matrix = sparse.SparseSource(storage, shape, dtype, str(location), [file.fingerprint])
    feature_records = [line.split("\t") for line in features]  # id, symbol and, since version 3, type
    symbols, feature_types = (
        [record[:2][-1] for record in feature_records],
        [[*record[2:], _GENE_FEATURE_TYPE][0] for record in feature_records],
    )
    return _select_named_features(matrix, np.array(barcodes, TEXT_DTYPE), symbols, feature_types, layer)


def _find_sibling_file(prefix: str, *stems: str) -> Location | None:
    files = (Location(f"{prefix}{stem}{suffix}") for stem in stems for suffix in (".tsv.gz", ".tsv"))
    return next((file for file in files if prefix and file.exists()), None)


def _read_lines(file: Location) -> list[str]:
    with translate_read_errors(str(file)), file.open(decompress=True) as stream:
        return stream.read().decode("utf-8-sig").strip().splitlines()


def _read_header(stream: IO[bytes]) -> tuple[bytes, list[int]]:
    """Return the Matrix Market banner line, and the counts of rows, columns and entries."""
    banner = stream.readline()
    while (line := stream.readline()).startswith(b"%") or line.isspace():
        pass
    return banner, list(map(int, line.split()))


def _read_coo_chunks(file: Location) -> Iterator[Any]:
    """Yield the entries as COO arrays of cells by genes. SciPy reads only files, so each chunk gets a header."""
    with file.open(decompress=True) as stream:
        banner, (gene_count, cell_count, remaining_count) = _read_header(stream)
        while lines := (stream.read(8 * sparse.SLAB_VALUES) + stream.readline()).strip():
            remaining_count -= (entry_count := lines.count(b"\n") + 1)
            content = b"%b%d %d %d\n%b\n" % (banner, gene_count, cell_count, entry_count, lines)
            yield scipy.io.mmread(io.BytesIO(content), spmatrix=False).T
    if remaining_count:
        raise ValueError(
            "it is truncated" if remaining_count > 0 else "it has more entries than its header says"
        )


def _select_feature_type(feature_types: Sequence[str], layer: str | None, source_name: str) -> str:
    available_types = list(dict.fromkeys(feature_types))
    if layer is not None:
        return available_types[find_names([layer], available_types, source_name, "layer")[0]]
    if _GENE_FEATURE_TYPE not in available_types and len(available_types) > 1:
        raise PatchfoldError(
            f"Found several matrices in {source_name}. Choose with `layer` among {format_names(available_types)}."
        )
    return _GENE_FEATURE_TYPE if _GENE_FEATURE_TYPE in available_types else available_types[0]


def _select_named_features(
    matrix: sparse.SparseSource,
    barcodes: Sliceable,
    symbols: list[str],
    feature_types: list[str],
    layer: str | None,
) -> Source:
    """Select the features of type `layer`. A repeated symbol gets -1, -2…, as from AnnData's var_names_make_unique."""
    selected_type, suffix_counts, names = (
        _select_feature_type(feature_types, layer, matrix.name),
        Counter[str](),
        [],
    )
    column_indices = [
        index for index, feature_type in enumerate(feature_types) if feature_type == selected_type
    ]
    existing_symbols = {symbols[index] for index in column_indices}
    for symbol in map(symbols.__getitem__, column_indices):
        while suffix_counts[symbol] and f"{symbol}-{suffix_counts[symbol]}" in existing_symbols:
            suffix_counts[symbol] += 1
        names.append(f"{symbol}-{suffix_counts[symbol]}" if suffix_counts[symbol] else symbol)
        suffix_counts[symbol] += 1
    matrix.select_features(column_indices, names)
    return SourceWithColumns(matrix, {CELL_NAMES: barcodes}, None)
