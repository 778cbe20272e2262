"""The keys or row numbers that select rows of a store, from a list, a data frame or a table file."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError, UsageError
from patchfold.landmark.preprocessing.input_validation import format_names, match_names
from patchfold.storage.fs.location import Location
from patchfold.storage.sources import ReadOptions, Source
from patchfold.storage.sources.dispatch import InputOpener

#: The column of row numbers, as exports name it.
ROW_COLUMN = "row"


class RowSelection(NamedTuple):
    """Rows that are given by key, or by row number if `is_by_key` is False."""

    #: A tuple for each row: a value for each key column, or its row number.
    values: list[tuple[Any, ...]]
    is_by_key: bool


def read_row_selection(keys: Any, key_columns: Sequence[str]) -> RowSelection:
    """Return the rows that `keys` lists. A table has the `key_columns`, or else a column `row`."""
    if isinstance(keys, str | os.PathLike):
        if not (location := Location.from_path(keys)).exists():
            raise PatchfoldError(
                f"The file {location} does not exist. Check the path, or pass a list if it is a single key."
            )
        return _read_table(location, str(location), key_columns)
    if hasattr(keys, "columns"):
        return _read_table(keys, "the table of keys", key_columns)
    values = [tuple(key) if isinstance(key, tuple | list | np.ndarray) else (key,) for key in to_list(keys)]
    if key_columns and (invalid_keys := [key for key in values if len(key) != len(key_columns)]):
        raise UsageError(
            f"The primary key is {format_names(key_columns)}, so each key needs {len(key_columns)} values, "
            f"but {invalid_keys[0]!r:.60} has {len(invalid_keys[0])}."
        )
    return RowSelection(values, True)


def to_list(values: Any) -> list[Any]:
    """Return the elements of the iterable or Arrow array `values`, or a list of the one scalar."""
    if hasattr(values, "to_pylist"):
        return values.to_pylist()
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]


def _read_table(location_or_frame: Any, name: str, key_columns: Sequence[str]) -> RowSelection:
    from patchfold.storage.sources.tables.opening import open_table
    from patchfold.storage.sources.tables.table import ColumnLayout

    if isinstance(table_input := InputOpener(ReadOptions()).open(location_or_frame), Source):
        raise PatchfoldError(f"{name} is an array. Pass a table, such as a CSV or Parquet file.")
    table = open_table(table_input, ReadOptions())
    column_indices, header = list(match_names(list(key_columns), table.names)), []
    is_by_key = bool(key_columns) and min(column_indices) >= 0
    if not is_by_key and ROW_COLUMN in table.names:
        column_indices = [table.names.index(ROW_COLUMN)]
    elif not is_by_key and not table.is_typed and len(table.names) == len(key_columns):
        # A list of keys has no header, although its first line can look like one.
        column_indices, is_by_key = list(range(len(key_columns))), True
        header = [tuple(table.names)] if table.has_header else []
    elif not is_by_key:
        expected = f"the key columns {format_names(key_columns)}, or " if key_columns else ""
        raise PatchfoldError(
            f"The columns of {name} are {format_names(table.names)}. "
            f"It needs {expected}a column {ROW_COLUMN!r} of row numbers."
        )
    text_columns = frozenset(() if table.is_typed else column_indices)  # as a number, the key 007 would be 7
    table.prepare(
        ColumnLayout({}, {str(index): index for index in column_indices}, text_columns=text_columns)
    )
    columns = table.read_metadata_columns(0, table.n_rows)
    rows = zip(*(columns[str(index)] for index in column_indices), strict=True)
    return RowSelection([*header, *rows], is_by_key)
