"""AnnData as a source: .h5ad files, Zarr stores and objects. Stored values are read one block at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.input_validation import (
    find_names,
    format_names,
    match_names,
    to_numeric_array,
)
from patchfold.storage.sources.arrays.array_source import ArraySource, MemorySource, check_shape
from patchfold.storage.sources.arrays.band_stack import BandStack, StackLayer
from patchfold.storage.sources.arrays.lazy_arrays import describe_lazy_array
from patchfold.storage.sources.attached_columns import SourceWithColumns, to_metadata_column
from patchfold.storage.sources.base import TEXT_DTYPE, ReadOptions, Source
from patchfold.storage.sources.boxes import ArrayInfo, Box, Sliceable, get_full_box
from patchfold.storage.sources.single_cell import CELL_NAMES, is_record_array
from patchfold.storage.sources.single_cell.anndata_members import (
    find_member_key,
    is_data_frame,
    resolve_members,
)
from patchfold.storage.sources.single_cell.sparse import CSR_COMPONENTS, open_sparse, open_sparse_fields

FieldOpener = Callable[[Any], ArrayInfo]
ColumnOpeners = Mapping[str, Callable[[], Sliceable]]

_MATRIX_PATHS = ("X", "raw/X", "raw.X")
_MATRIX_GROUPS = ("layers", "obsm")


class _CategoricalColumn:
    """A categorical column, in which code -1 is a missing value."""

    def __init__(self, codes: Sliceable, categories: Sliceable) -> None:
        names = np.asarray(categories[get_full_box(categories.shape)])
        self._codes, self.shape = codes, codes.shape
        self._values = to_metadata_column([*names.tolist(), None])
        self.dtype = self._values.dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        return self._values[self._codes[box]]


class _NullableColumn:
    """A column with a mask. Masked values are read as NaN or as empty strings."""

    def __init__(self, values: Sliceable, mask: Sliceable) -> None:
        self._values, self._mask, self.shape = values, mask, values.shape
        self.dtype = np.dtype(np.float64) if values.dtype.kind in "biuf" else TEXT_DTYPE

    def __getitem__(self, box: Box) -> np.ndarray:
        values = np.array(self._values[box], self.dtype)
        values[self._mask[box]] = "" if self.dtype == TEXT_DTYPE else np.nan
        return values


class _RangeIndex:
    """The names "0", "1"… that AnnData gives to the rows of a data frame that stores no index."""

    def __init__(self, row_count: int) -> None:
        self.shape, self.dtype = (row_count,), TEXT_DTYPE

    def __getitem__(self, box: Box) -> np.ndarray:
        return np.arange(*box[0].indices(self.shape[0])).astype(TEXT_DTYPE)


def _open_column(node: Any, open_field: FieldOpener) -> Sliceable:
    if not hasattr(node, "keys"):
        return open_field(node).array
    if "codes" in node:
        return _CategoricalColumn(
            open_field(node["codes"]).array, _open_column(node["categories"], open_field)
        )
    return _NullableColumn(open_field(node["values"]).array, open_field(node["mask"]).array)


def _open_data_frame(root: Any, frame: Any, open_field: FieldOpener) -> tuple[Sliceable, ColumnOpeners]:
    """Return the index of the stored data frame `frame`, and for each column a function that opens it.

    Published files are often old. Before AnnData 0.8 the categories were stored apart from their codes, and before
    0.7 a data frame was one record array, with its categories in `uns`.
    """

    def decode_categories(values: Sliceable, parent: Any, path: str) -> Sliceable:
        return _CategoricalColumn(values, open_field(parent[path]).array) if path in parent else values

    def open_record_field(name: str) -> Sliceable:
        return decode_categories(to_metadata_column(records[name].tolist()), root, f"uns/{name}_categories")

    def open_member(key: str) -> Sliceable:
        return decode_categories(_open_column(frame[key], open_field), frame, f"__categories/{key}")

    if is_record_array(frame):
        records = frame[...]
        index_name, *names = records.dtype.names
        return open_record_field(index_name), {name: partial(open_record_field, name) for name in names}
    keys, index_key, range_index_length = resolve_members(frame)
    index = _RangeIndex(range_index_length) if index_key is None else open_member(index_key)
    return index, {name: partial(open_member, key) for name, key in keys.items()}


def _select_matrix_path(
    is_matrix: Callable[[str], bool], paths: Iterable[str], layer: str | None, source_name: str
) -> str:
    """Return the path of the matrix that `layer` names. `paths` is consumed only to list the choices in an error."""
    requested = layer or "X"
    raw_paths = ("raw/X", "raw.X") if requested in ("raw", "raw.X") else ()
    candidates = (requested, f"layers/{requested}", *raw_paths, f"obsm/{requested}")
    if path := next(filter(is_matrix, candidates), None):
        return path
    choices = [
        "raw" if path.startswith("raw") else path.split("/", 1)[-1] for path in filter(is_matrix, paths)
    ]
    raise PatchfoldError(
        f"No matrix {requested!r} in {source_name}. Choose with `layer` among {format_names(choices, 20)}."
    )


def _attach_obs_columns(
    matrix: Source, cell_names: Sliceable, obs: ColumnOpeners, options: ReadOptions, label: str | None
) -> Source:
    """Return `matrix` with metadata columns: the cell names, and those of `obs` in `options.keep` or `label`."""
    obs_columns = list(obs)
    label = label if label and match_names([label], obs_columns) != [-1] else None
    keys = [name for name in options.key_columns if match_names([name], obs_columns) != [-1]]
    requested = list(dict.fromkeys([*(options.keep or ()), *keys, *([label] if label else [])]))
    indices = find_names(requested, obs_columns, f"the obs of {matrix.name}")
    columns = {name: obs[obs_columns[index]]() for name, index in zip(requested, indices, strict=True)}
    return SourceWithColumns(matrix, {CELL_NAMES: cell_names, **columns}, label)


def open_anndata_group(
    root: Any, open_field: FieldOpener, location: str | None, options: ReadOptions, label: str | None
) -> Source:
    """Open the AnnData in the HDF5 or Zarr group `root`."""
    path = _select_matrix_path(
        lambda path: _find_matrix_node(root, path) is not None,
        _iter_matrix_paths(root),
        options.layer,
        location or "the input",
    )
    node = _find_matrix_node(root, path)
    matrix: Source
    if is_data_frame(node):
        matrix = _stack_numeric_columns(*_open_data_frame(root, node, open_field), path, location)
    elif hasattr(node, "keys"):
        shape = node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
        is_csc = "csc" in str(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format")))
        matrix = open_sparse_fields(
            [open_field(node[name]) for name in CSR_COMPONENTS], shape, is_csc, location
        )
    else:
        matrix = ArraySource(open_field(node), location=location)
    if not path.startswith("obsm/"):
        var = root[path.replace("X", "var") if path.startswith("raw") else "var"]
        gene_names, _ = _open_data_frame(root, var, open_field)
        matrix.feature_names = tuple(map(str, gene_names[get_full_box(gene_names.shape)]))
    return _attach_obs_columns(matrix, *_open_data_frame(root, root["obs"], open_field), options, label)


def _has_group(root: Any, name: str) -> bool:
    return name in root and hasattr(root[name], "keys")


def _iter_matrix_paths(root: Any) -> Iterator[str]:
    yield from _MATRIX_PATHS
    for group in _MATRIX_GROUPS:
        if _has_group(root, group):
            yield from (f"{group}/{name}" for name in resolve_members(root[group]).keys)


def _find_matrix_node(root: Any, path: str) -> Any:
    """Return the 2-D array, sparse matrix or data frame at `path`, such as "X" or "obsm/X_pca", or else None."""
    group, _, name = path.partition("/")
    if path in _MATRIX_PATHS and path in root:
        node = root[path]
    elif group in _MATRIX_GROUPS and _has_group(root, group) and (key := find_member_key(root[group], name)):
        node = root[group][key]
    else:
        return None
    is_matrix = (
        is_data_frame(node) or "indptr" in node if hasattr(node, "keys") else len(node.shape or ()) == 2
    )
    return node if is_matrix else None


def _stack_numeric_columns(
    index: Sliceable, openers: ColumnOpeners, path: str, location: str | None
) -> Source:
    """Return the numeric columns of the data frame at `path` as a source."""
    columns = {name: open_column() for name, open_column in openers.items()}
    layers = {
        name: StackLayer(ArrayInfo(column), (0,))
        for name, column in columns.items()
        if column.dtype.kind in "biuf" and not isinstance(column, _CategoricalColumn)
    }
    check_shape((*index.shape, len(layers)), f"the numeric part of {path}")
    matrix = ArraySource(ArrayInfo(BandStack(list(layers.values()), index.shape, path)), 0, location)
    matrix.feature_names = tuple(layers)
    return matrix


def open_anndata(adata: Any, options: ReadOptions, label: str | None) -> Source:
    """Open an AnnData object, in memory or backed."""
    getters = {
        f"{group}/{key}": partial(getattr(adata, group).get, key)
        for group in _MATRIX_GROUPS
        for key in getattr(adata, group)
        if key is not None  # layers[None] is X
    }
    if adata.raw is not None:
        getters["raw/X"] = partial(getattr, adata.raw, "X")
    if adata.isbacked or adata.X is not None:
        getters["X"] = partial(getattr, adata, "X")
    path = _select_matrix_path(getters.__contains__, getters, options.layer, "the AnnData")
    values = getters[path]()
    matrix: Source
    if hasattr(values, "tocsr"):
        matrix = open_sparse(values)
    elif hasattr(values, "select_dtypes"):
        numeric = values.select_dtypes(["number", "bool", "boolean"])
        matrix = MemorySource(to_numeric_array(numeric))
        matrix.feature_names = tuple(map(str, numeric.columns))
    elif isinstance(values, np.ndarray):
        matrix = MemorySource(to_numeric_array(values))
    else:
        matrix = ArraySource(describe_lazy_array(values))
    if not path.startswith("obsm/"):
        matrix.feature_names = tuple(map(str, (adata.raw if path == "raw/X" else adata).var_names))
    columns = {str(key): partial(to_metadata_column, adata.obs[key]) for key in adata.obs}
    return _attach_obs_columns(matrix, to_metadata_column(adata.obs_names), columns, options, label)
