"""Labels from a table of one column, or from a text file with one label on each line."""

import re

import numpy as np
import pyarrow as pa

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.input_validation import format_names
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.base import TEXT_DTYPE, ReadOptions, TableInput
from patchfold.storage.sources.tables import value_parsing
from patchfold.storage.sources.tables.arrow_conversion import to_numpy
from patchfold.storage.sources.tables.csv_records import Dialect, iter_fields, parse_records, trim_columns
from patchfold.storage.sources.tables.opening import open_table
from patchfold.storage.sources.tables.table import ColumnLayout
from patchfold.storage.sources.tables.text_chunks import normalize_newlines, read_chunks

_HEADER_NAMES = ("label", "labels", "class", "y", "target")


def read_table_labels(table_input: TableInput, options: ReadOptions, n_rows: int) -> np.ndarray:
    """Return the only column of `table_input` other than a saved index. Labels are matched by position."""
    location = table_input.location_or_frame
    if table_input.table_format == "text":
        with translate_read_errors(str(location)):
            return _read_text_labels(location, options.encoding, n_rows)
    table = open_table(table_input, options)
    indices = [index for index in range(len(table.names)) if index not in table.index_columns]
    if len(indices) != 1:
        raise _make_column_count_error(location, table.names)
    table.prepare(ColumnLayout({}, {"": indices[0]}))
    return table.read_metadata_columns(0, table.n_rows)[""]


def _make_column_count_error(location: Location, names: list[str]) -> PatchfoldError:
    return PatchfoldError(
        f"Expected one column of labels in {location}, but found {format_names(names)}. "
        "Give the file as `metadata`, and the column's name as `y`."
    )


def _read_text_labels(location: Location, encoding: str | None, n_rows: int) -> np.ndarray:
    """Return the labels at `location`, of which `n_rows` are expected. A blank line is a missing label."""
    data = normalize_newlines(b"".join(text for _, text in read_chunks(location, encoding)))
    # Only a saved row index, whose name is empty, puts a delimiter in a file of labels.
    index_match = re.match(rb'(?:"")?([,;\t])', data)
    delimiter = index_match[1].decode() if index_match else "\t" if "tsv" in location.suffixes else ","
    column_count = 2 if index_match else 1
    records = parse_records(
        data, Dialect(delimiter, column_count, has_comments=False), 1, str(location), keep_empty_rows=True
    )
    for error in records.errors:
        fields = next(iter_fields(data.split(b"\n")[error.line_number - 1 :], delimiter))[1]
        if len(fields) > column_count:
            raise _make_column_count_error(location, fields)
        raise PatchfoldError(error.message)
    labels = _drop_trailing_blanks(trim_columns(records.batch, [column_count - 1])[0], n_rows + 1)
    labels = _drop_trailing_blanks(labels[1:] if _has_header(labels, n_rows) else labels, n_rows)
    if (data_type := value_parsing.infer_type(labels, value_parsing.POINT)) in (pa.int64(), pa.float64()):
        return value_parsing.parse_as(labels, data_type, value_parsing.POINT).to_numpy(zero_copy_only=False)
    return to_numpy(value_parsing.to_labels(labels), TEXT_DTYPE)


def _drop_trailing_blanks(labels: pa.Array, min_length: int) -> pa.Array:
    while len(labels) > min_length and not labels[-1].as_py():
        labels = labels[:-1]
    return labels


def _has_header(labels: pa.Array, n_rows: int) -> bool:
    """Return True if the first of `labels` is unique, and is a column name, the only word, or one too many."""
    first = labels[0].as_py()
    if not first or labels[1:].index(first).as_py() >= 0:
        return False
    is_only_word = value_parsing.is_word(first) and not any(
        map(value_parsing.is_word, labels[1:100].to_pylist())
    )
    is_extra = len(labels) == n_rows + 1 and not value_parsing.is_number(first)
    return is_only_word or is_extra or first.lower() in _HEADER_NAMES
