"""Conversion of Arrow arrays of numbers, vectors and text to NumPy."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from patchfold.storage.sources.base import TEXT_DTYPE
from patchfold.storage.sources.tables import value_parsing


def is_text(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type)


def is_numeric(data_type: pa.DataType) -> bool:
    predicates = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal
    return any(predicate(data_type) for predicate in predicates)


def is_list(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of any layout, or a tensor."""
    data_type = getattr(data_type, "storage_type", data_type)
    return pa.types.is_nested(data_type) and hasattr(data_type, "value_type")


def get_element_type(data_type: pa.DataType) -> pa.DataType:
    if not is_list(data_type):
        return data_type
    return get_element_type(getattr(data_type, "storage_type", data_type).value_type)


def is_vector_type(data_type: pa.DataType) -> bool:
    return is_list(data_type) and is_numeric(get_element_type(data_type))


def decode_dictionary(values: pa.Array) -> pa.Array:
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def drop_missing(values: pa.Array) -> pa.Array:
    """Return `values` without nulls, NaN, empty lists and text such as `NA`. Text is trimmed."""
    if is_vector_type(values.type):
        is_present = flatten_vectors(values)[1] > 0
        return values if is_present.all() else values.filter(is_present)
    if pa.types.is_nested(values.type):  # `filter` lacks kernels for some child types
        return values if values.null_count < len(values) else pa.nulls(0)
    values = value_parsing.mask_missing(values) if is_text(values.type) else values
    is_missing = values.is_null(nan_is_null=True)
    return values.filter(pc.invert(is_missing)) if is_missing.true_count else values


def is_blank(values: pa.Array) -> bool:
    return not len(drop_missing(values))


def flatten_vectors(vectors: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the elements of lists, tensors or text such as `[0.1, 0.2]`, and each row's length (0 for a null)."""
    if is_text(vectors.type):
        vectors = value_parsing.split_vectors(vectors)
    if not is_list(vectors.type):  # a column of nulls has no list type
        return vectors.drop_null(), vectors.is_valid().to_numpy(zero_copy_only=False).astype(int)
    offsets = np.arange(len(vectors) + 1)
    while is_list(vectors.type):
        vectors = getattr(vectors, "storage", vectors)
        lengths = np.nan_to_num(to_numpy(pc.list_value_length(vectors), np.dtype(float))).astype(int)
        offsets, vectors = np.r_[0, lengths.cumsum()][offsets], vectors.flatten()
    return vectors, np.diff(offsets)


def to_numpy(values: pa.Array, dtype: np.dtype) -> np.ndarray:
    """Convert `values` to `dtype`, with NaN, NaT or empty text for nulls."""
    values = decode_dictionary(values)
    if dtype == TEXT_DTYPE:
        # Convert in chunks, since millions of Python strings would exhaust the memory.
        chunks = (values[start : start + 65_536].to_pylist() for start in range(0, len(values) + 1, 65_536))
        return np.concatenate(
            [np.array(["" if value is None else str(value) for value in chunk], dtype) for chunk in chunks]
        )
    values = values.cast(pa.from_numpy_dtype(dtype), safe=False)
    if values.null_count or dtype.kind == "b" or not len(values):
        return values.to_numpy(zero_copy_only=False)
    # Arrow's own conversion would spend a third of a second importing pandas.
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize)


def to_text(values: pa.Array | list[Any]) -> pa.Array:
    """Return `values` as JSON text, except that strings and nulls are unchanged."""
    texts = [
        value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)
        for value in (values if isinstance(values, list) else values.to_pylist())
    ]
    return pa.array(texts, pa.string())


def make_batch(columns: list[pa.Array]) -> pa.RecordBatch:
    return pa.record_batch(columns, names=list(map(str, range(len(columns)))))


def compute_batch_rows(values_per_row: float) -> int:
    """Return the number of rows in a batch of a few megabytes."""
    return int(min(60_000, max(250, 500_000 // max(values_per_row, 1))))


def split_batch(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield slices of `batch` of a few megabytes each."""
    row_count = compute_batch_rows(batch.nbytes / 8 / len(batch))
    return (batch[start : start + row_count] for start in range(0, len(batch), row_count))
