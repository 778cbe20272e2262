"""Conversion of user input to numeric arrays, and matching of its columns by name."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from patchfold.errors import DataWarning, PatchfoldError, warn
from patchfold.landmark.preprocessing.categories import encode_categories
from patchfold.schema import ColumnSchema, Schema

#: Takes a boolean mask over a model's features, and returns True if rows that lack them can be embedded.
type ImputabilityCheck = Callable[[np.ndarray], bool]


def to_numeric_array(data: Any) -> np.ndarray:
    """Convert an array, list, data frame or sparse matrix to real numbers. Masked and null entries become NaN."""
    try:
        if hasattr(data, "toarray"):
            data = data.toarray()
        values = np.asarray(data)
        if values.dtype == object:
            values = data.to_numpy(float, na_value=np.nan) if hasattr(data, "iloc") else values.astype(float)
    except (TypeError, ValueError) as error:
        raise PatchfoldError(f"Expected rows of numbers, all of one length: {error}") from error
    check_real_dtype(values.dtype, "the input")
    if isinstance(data, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(data), np.float32(np.nan), values)
    return values


def check_real_dtype(dtype: np.dtype, name: str) -> None:
    """Raise PatchfoldError unless `dtype`, of the input called `name`, is boolean, integer or floating."""
    if dtype.kind == "c":
        raise PatchfoldError(
            f"Complex data not supported: {name} holds {dtype}. "
            "Give the real and imaginary parts, or the magnitudes, as columns."
        )
    if dtype.kind not in "biuf":
        raise PatchfoldError(f"Expected numbers, but {name} holds {dtype}. Convert it to a numeric array.")


def to_feature_matrix(
    rows: Any,
    n_features: int,
    feature_names: Sequence[str] | None,
    can_impute: ImputabilityCheck | None = None,
    schema: Schema | None = None,
) -> np.ndarray:
    """Convert `rows` to a numeric (row, feature) array.

    A table's columns are matched to `feature_names`, and those that are categorical in `schema` are one-hot encoded.
    """
    categorical_columns = {
        name: column
        for name, column in (schema or Schema()).columns.items()
        if column.role == "categorical" and not column.window
    }
    if feature_names is not None and any(
        isinstance(label, str) or categorical_columns for label in get_column_labels(rows)
    ):
        return _extract_table_features(rows, feature_names, can_impute, categorical_columns)
    matrix = to_numeric_array(rows)
    if matrix.ndim != 2:
        raise PatchfoldError(
            f"The rows must form a 2-D array, not one of shape {matrix.shape}. For one, pass [row]."
        )
    if matrix.shape[1] != n_features:
        raise PatchfoldError(f"The input has {matrix.shape[1]} columns, but the model expects {n_features}.")
    return matrix


def get_column_labels(table: Any) -> list[Any]:
    """Return the column labels of a data frame or an Arrow `table`; none for any other input."""
    return list(getattr(table, "column_names" if hasattr(type(table), "column_names") else "columns", ()))


def _extract_table_features(
    table: Any,
    feature_names: Sequence[str],
    can_impute: ImputabilityCheck | None,
    categorical_columns: Mapping[str, ColumnSchema],
) -> np.ndarray:
    """Return `feature_names` of a data frame or Arrow `table`, whose columns may hold vectors or categories."""
    labels = get_column_labels(table)
    expanded_columns = {}  # the feature names and the matrix of each column that yields several features
    first_element_names = [get_element_names(str(label), 1)[0] for label in labels]
    for label, index in zip(labels, match_names(first_element_names, feature_names), strict=True):
        if index >= 0:
            values = _stack_vector_column(table[label], label)
            expanded_columns[label] = get_element_names(str(label), values.shape[1]), values
    label_indices = match_names(list(categorical_columns), list(map(str, labels)))
    for (name, column), index in zip(categorical_columns.items(), label_indices, strict=True):
        if index >= 0:
            values = encode_categories(np.asarray(table[labels[index]]), column.categories or ())
            expanded_columns[labels[index]] = column.list_feature_names(name), values
    scalar_labels = [label for label in labels if label not in expanded_columns]
    expanded_names = [name for names, _ in expanded_columns.values() for name in names]
    column_indices = np.array(
        match_features(feature_names, [*expanded_names, *map(str, scalar_labels)], "the input", can_impute)
    )
    parts = [values for _, values in expanded_columns.values()]
    is_scalar = column_indices >= len(expanded_names)
    if used_labels := [scalar_labels[index] for index in column_indices[is_scalar] - len(expanded_names)]:
        parts.append(
            to_numeric_array(
                table.select(used_labels) if hasattr(table, "num_columns") else table[used_labels]
            )
        )
    if is_scalar.all():
        return parts[-1]
    column_indices[is_scalar] = len(expanded_names) + np.arange(len(used_labels))
    return take_features(np.hstack(parts), column_indices)


def _stack_vector_column(column: Any, label: Any) -> np.ndarray:
    """Convert a column of vectors to a matrix. A null entry becomes a row of NaN."""
    vectors = [np.ravel(vector) if np.ndim(vector) else None for vector in np.asarray(column)]
    lengths = {len(vector) for vector in vectors if vector is not None}
    if len(lengths) != 1:
        raise PatchfoldError(f"The column {label!r} must hold vectors, all of one length. Check the input.")
    fill_row = np.full(lengths.pop(), np.nan, np.float32)
    return to_numeric_array([fill_row if vector is None else vector for vector in vectors])


def get_element_names(column: str, length: int) -> list[str]:
    """Return the feature names of a column of vectors."""
    return [f"{column}[{index}]" for index in range(length)]


def to_float_array(block: np.ndarray) -> np.ndarray:
    """Return `block` as a read-only contiguous float32 or float64 array, as the compiled kernels require."""
    dtype = np.float32 if np.can_cast(block.dtype, np.float32) else np.float64
    values = np.require(block, dtype, ["C", "E", "A"]).view()
    values.flags.writeable = False
    return values


def match_names(requested_names: Sequence[str], available_names: Sequence[str]) -> list[int]:
    """Return the index of each requested name, or -1. Case and padding are ignored unless that is ambiguous."""
    exact_indices = {name: index for index, name in enumerate(available_names)}
    if all(name in exact_indices for name in requested_names):
        return [exact_indices[name] for name in requested_names]

    def normalize_name(name: str) -> str:
        return unicodedata.normalize("NFKC", name).strip().casefold()

    counts, requested_set = Counter(map(normalize_name, available_names)), set(requested_names)
    unmatched_counts = Counter(normalize_name(name) for name in requested_set if name not in exact_indices)
    normalized_indices = {
        normalize_name(name): column_index
        for name, column_index in exact_indices.items()
        if name not in requested_set
    }
    normalized_indices = {
        name: column_index
        for name, column_index in normalized_indices.items()
        if counts[name] == unmatched_counts[name] == 1
    }
    return [
        exact_indices[name] if name in exact_indices else normalized_indices.get(normalize_name(name), -1)
        for name in requested_names
    ]


def find_names(
    requested_names: Sequence[str], available_names: Sequence[str], name: str, kind: str = "column"
) -> list[int]:
    """Return the index of each requested name in the input called `name`. Raise if one is duplicated or missing."""
    column_indices = _match_unique_names(requested_names, available_names, name, kind)
    if missing_names := _list_missing_names(requested_names, column_indices):
        raise PatchfoldError(
            f"Missing {kind} {format_names(missing_names)} in {name}, which has {format_names(available_names)}. "
            "Check the spelling, or add it."
        )
    return column_indices


def match_features(
    requested_names: Sequence[str],
    available_names: Sequence[str],
    name: str,
    can_impute: ImputabilityCheck | None,
) -> list[int]:
    """Return each feature's column index. Missing features get -1 and a warning, if `can_impute` accepts them."""
    if can_impute is None:
        return find_names(requested_names, available_names, name, "feature")
    column_indices = _match_unique_names(requested_names, available_names, name, "feature")
    if missing_names := _list_missing_names(requested_names, column_indices):
        message = f"Missing feature {format_names(missing_names)} in {name}"
        if not can_impute(np.array(column_indices) < 0):
            raise PatchfoldError(
                f"{message}, which has {format_names(available_names)}. The remaining features hold too little "
                "information to embed its rows. Check the spelling, or fit a model on the shared features."
            )
        warn(f"{message}: its values are treated as missing.", DataWarning)
    return column_indices


def _match_unique_names(
    requested_names: Sequence[str], available_names: Sequence[str], name: str, kind: str
) -> list[int]:
    """Return the result of `match_names`. Raise if a requested name occurs twice in either sequence."""
    counts = Counter(available_names)
    if duplicates := [
        requested_name
        for requested_name, count in Counter(requested_names).items()
        if max(count, counts[requested_name]) > 1
    ]:
        raise PatchfoldError(
            f"More than one {kind} is called {format_names(duplicates)}, so {name} cannot be matched by name. "
            "Make the names unique."
        )
    return match_names(requested_names, available_names)


def _list_missing_names(requested_names: Sequence[str], column_indices: Sequence[int]) -> list[str]:
    return [name for name, index in zip(requested_names, column_indices, strict=True) if index < 0]


def take_features(block: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
    """Return the columns at `column_indices`. Index -1 gives a column of NaN, and makes the result floating."""
    selected = block.take(column_indices, axis=1)
    return (
        selected if column_indices.min() >= 0 else np.where(column_indices < 0, np.float32(np.nan), selected)
    )


def format_names(names: Iterable[object], limit: int = 8) -> str:
    """Return up to `limit` quoted `names` for a message, and the count of the rest."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")
