"""Conversion of feature columns of any Arrow type to floats, with a record of each invalid row."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from patchfold.errors import PatchfoldError
from patchfold.storage.sources.tables.arrow_conversion import (
    decode_dictionary,
    flatten_vectors,
    is_list,
    is_text,
    to_numpy,
    to_text,
)
from patchfold.storage.sources.tables.text_chunks import MalformedRecord
from patchfold.storage.sources.tables.value_parsing import POINT, DecimalMark, convert_numbers, is_number

#: What a field holds, why that is invalid, and the remedy.
type _Fault = tuple[str, str, str]


class InvalidField(NamedTuple):
    row_index: int
    column_name: str
    content: str
    reason: str
    remedy: str

    def to_record(self, line_number: int, input_name: str) -> MalformedRecord:
        """Return the report for a reader that skips the line."""
        message = f"Line {line_number} of {input_name} holds {self.content} in column {self.column_name!r}"
        return MalformedRecord(int(line_number), f"{message}, {self.reason}.")

    def to_error(self, position: str, input_name: str, suggest_keep: bool) -> PatchfoldError:
        """Return the error for a reader that refuses the input. `position` is a row or line number, as text."""
        return PatchfoldError(
            f"Column {self.column_name!r} of {input_name} holds {self.content} in {position}, {self.reason}. "
            f"{self.remedy}{', or make the column metadata with `keep`' if suggest_keep else ''}."
        )


def convert_features(
    columns: Mapping[str, pa.Array],
    vector_lengths: Mapping[str, int],
    decimal: DecimalMark,
    words_are_missing: bool,
    dtype: np.dtype,
) -> tuple[np.ndarray, list[InvalidField]]:
    """Return `columns` as an array of shape (n_rows, n_features), and the first invalid field of each row."""
    row_count = len(next(iter(columns.values()), ()))
    if not row_count:
        return np.empty((0, sum(vector_lengths.get(name, 1) for name in columns)), dtype), []
    blocks, invalid_fields = [], dict[int, InvalidField]()
    # Adjacent scalar columns of one type are converted in one call, so that a wide table is as fast as a long one.
    for _, group in groupby(columns, lambda name: name if name in vector_lengths else columns[name].type):
        names = list(group)
        arrays = [decode_dictionary(columns[name]) for name in names]
        values = pa.concat_arrays(arrays) if len(arrays) > 1 else arrays[0]
        if names[0] in vector_lengths:
            numbers, faults = _convert_vectors(values, vector_lengths[names[0]], dtype)
            blocks.append(numbers.T)
        else:
            values = to_text(values) if is_list(values.type) else values
            numbers, faults = _convert_scalars(values, decimal, words_are_missing, dtype)
            blocks.append(numbers.reshape(len(names), row_count))
        for index, fault in faults.items():
            name_index, row_index = divmod(index, row_count)
            invalid_fields.setdefault(row_index, InvalidField(row_index, names[name_index], *fault))
    return (np.concatenate(blocks) if len(blocks) > 1 else blocks[0]).T, sorted(invalid_fields.values())


def _convert_scalars(
    values: pa.Array, decimal: DecimalMark, words_are_missing: bool, dtype: np.dtype
) -> tuple[np.ndarray, dict[int, _Fault]]:
    """Return numbers or their text as floats, and the fault of each invalid element by its index."""
    if not is_text(values.type):
        return to_numpy(values, dtype), {}
    numbers, invalid_indices = convert_numbers(values, decimal, words_are_missing)
    faults = {index: _describe_invalid_number(values[index].as_py().strip()) for index in invalid_indices}
    return to_numpy(numbers, dtype), faults


def _convert_vectors(vectors: pa.Array, length: int, dtype: np.dtype) -> tuple[np.ndarray, dict[int, _Fault]]:
    """Return `vectors` in shape (n_rows, length), and the fault of each invalid row by its index."""
    elements, counts = flatten_vectors(vectors)
    numbers, element_faults = _convert_scalars(elements, POINT, False, dtype)
    is_complete, row_ends = counts == length, counts.cumsum()
    faults = {
        row_index: (
            f"{counts[row_index]} values",
            f"where {length} are expected",
            "Give every vector that length",
        )
        for row_index in np.flatnonzero(~is_complete & (counts > 0)).tolist()
    }
    faults |= {int(row_ends.searchsorted(index, "right")): fault for index, fault in element_faults.items()}
    if is_complete.all():
        return numbers.reshape(-1, length), faults
    rows = np.full((len(counts), length), np.nan, dtype)
    rows[is_complete] = numbers[is_complete.repeat(counts)].reshape(-1, length)
    return rows, faults


def _describe_invalid_number(text: str) -> _Fault:
    reason = "which is not a number"
    if is_number(text):
        reason = "whose mark may be for decimals or thousands"
        remedy = "Save it with commas between fields, and as 1234.5"
    elif text == "...":
        reason, remedy = "as NumPy shortens long arrays", "Save their tolist()"
    elif any(map(str.isdigit, text)):
        remedy = "Write it as a plain number like the others"
    else:
        remedy = "Blank the cell, or name the features with `columns` to take words as no data"
    return f"{text!r:.60}", reason, remedy
