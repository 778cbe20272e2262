"""Matched pairs of rows in two stores, specified by row index or by the ids in a metadata column."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError, UsageError
from patchfold.landmark.preprocessing.input_validation import find_names, format_names
from patchfold.storage.exports.column_reader import read_rows
from patchfold.storage.fs.location import Location
from patchfold.storage.sources import ReadOptions, Source
from patchfold.storage.sources.attached_columns import to_metadata_column
from patchfold.storage.sources.base import TEXT_DTYPE, TableInput
from patchfold.storage.sources.composite import cast_column
from patchfold.storage.sources.dispatch import InputOpener
from patchfold.storage.store.store import StoreGroup

logger = logging.getLogger("patchfold")

#: As the value of `on`: the pairs are row indices, regardless of their header.
ROW_INDEX_KEY = "row"
_PLAIN_CSV_REMEDY = "Save it as UTF-8, with commas between the cells and at most one line of names."
_SHAPE_REMEDY = "Give two columns: a row number or id in the first store, and its partner's in the second."


class _PairColumn(NamedTuple):
    """One column of the pairs."""

    header: str  #: empty if it is absent or numeric
    values: np.ndarray


def read_pairs(pairs: Any, stores: Sequence[StoreGroup], on: str | Sequence[str] | None = None) -> np.ndarray:
    """Return the distinct `pairs` as row indices into the two `stores`, of shape (n_pairs, 2).

    `on` names the id column, or one for each store.
    """
    keys: list[Any] = [on] if on is None or isinstance(on, str) else list(on)
    if len(keys) not in (1, 2):
        raise UsageError(f"`on` takes one column, or one for each store, not {on!r:.60}.")
    pairs_name = "the pairs"
    if isinstance(pairs, str | os.PathLike):
        pairs_name = str(pairs := Location.from_path(pairs))
        if not pairs.exists():
            raise PatchfoldError(f"The pairs file {pairs_name} does not exist. Check the path.")
    row_indices = []
    for pair_column, store, key in zip(
        _read_pair_columns(pairs, pairs_name), stores, (keys[0], keys[-1]), strict=True
    ):
        key = key or _infer_id_column(pair_column, store)
        by_index = key == ROW_INDEX_KEY and ROW_INDEX_KEY not in store.metadata_arrays
        row_indices.append(
            _validate_row_indices(pair_column.values, store, pairs_name)
            if by_index
            else _look_up_ids(pair_column, store, key, pairs_name)
        )
    pair_count = min(map(len, row_indices))  # the headers count as a pair only if both are ids
    return np.unique(
        np.column_stack([indices[len(indices) - pair_count :] for indices in row_indices]), axis=0
    )


def _read_pair_columns(pairs: Any, pairs_name: str) -> list[_PairColumn]:
    if isinstance(pairs, list | tuple | np.ndarray):
        values = np.asarray(pairs, None if isinstance(pairs, np.ndarray) else object)
    elif isinstance(opened := InputOpener(ReadOptions()).open(pairs), Source):
        values = opened.read(0, opened.n_rows)
    else:
        try:
            return _read_table_pair_columns(opened, pairs_name)
        except PatchfoldError as error:  # a remedy may name a read option, and `align` has none
            raise PatchfoldError(re.sub(r"(?<=\. )(?!.*\. ).*`.*", _PLAIN_CSV_REMEDY, str(error))) from error
    if values.ndim != 2 or values.shape[1] != 2:
        raise PatchfoldError(f"The shape of {pairs_name} is {values.shape}. {_SHAPE_REMEDY}")
    return [_PairColumn("", to_metadata_column(column)) for column in values.T]


def _read_table_pair_columns(table_input: TableInput, pairs_name: str) -> list[_PairColumn]:
    """Read the two columns of a table, ignoring a saved row index and text columns next to two numeric ones."""
    from patchfold.storage.sources.tables.opening import open_table
    from patchfold.storage.sources.tables.table import ColumnLayout
    from patchfold.storage.sources.tables.value_parsing import is_number

    table = open_table(table_input, ReadOptions())
    head_values = {
        column: [str(value).strip() for value in values.to_pylist() if value not in (None, "")]
        for column, values in enumerate(table.sample)
        if column not in table.index_columns
    }
    columns = [column for column, fields in head_values.items() if fields]
    if len(columns) > 2:
        columns = [column for column in columns if any(map(is_number, head_values[column]))]
    headers = [table.names[column] for column in columns]
    if len(columns) != 2:
        raise PatchfoldError(f"The columns of {pairs_name} are {format_names(table.names)}. {_SHAPE_REMEDY}")
    if is_number(headers[0]) != is_number(headers[1]):
        raise PatchfoldError(
            f"{pairs_name} starts with {format_names(headers)}, which is neither a header nor a pair. "
            "Correct that line."
        )
    table.prepare(ColumnLayout({}, dict(zip(headers, columns, strict=True))))
    return [
        _PairColumn(header if table.has_header and not is_number(header) else "", values)
        for header, values in table.read_metadata_columns(0, table.n_rows).items()
    ]


def _infer_id_column(pair_column: _PairColumn, store: StoreGroup) -> str:
    """Return the metadata column that the header names (`id`, `id_left`), or else one that holds the first ids."""
    header = f"_{_normalize_name(pair_column.header)}_"
    if named_columns := [
        column_name
        for column_name in store.metadata_arrays
        if _normalize_name(column_name) and f"_{_normalize_name(column_name)}_" in header
    ]:
        return max(named_columns, key=len)
    if pair_column.values.dtype.kind in "iuf":
        return ROW_INDEX_KEY
    first_ids = set(pair_column.values[:10].tolist())
    text_columns = (
        column_name
        for column_name, array in store.metadata_arrays.items()
        if store.arrays[array].dtype.kind in "TM"
    )
    return next(
        (column_name for column_name in text_columns if _find_rows_by_id(first_ids, store, column_name)),
        ROW_INDEX_KEY,
    )


def _normalize_name(column_name: str) -> str:
    return "_".join(re.findall(r"[^\W\d_]+|\d+", column_name.casefold()))


def _validate_row_indices(values: np.ndarray, store: StoreGroup, pairs_name: str) -> np.ndarray:
    if values.dtype.kind in "iuf":
        with np.errstate(invalid="ignore"):
            is_valid = (values % 1 == 0) & (values >= 0) & (values < store.n_rows)
    else:
        is_valid = np.array(
            [text.isdecimal() and int(text) < store.n_rows for text in map(str, values)], bool
        )
    if not is_valid.all():
        raise PatchfoldError(
            f"Pair {np.argmin(is_valid) + 1} of {pairs_name} has {values.tolist()[np.argmin(is_valid)]!r:.60}, "
            f"which is no row of {store.location}. Give row numbers from 0 to {store.n_rows - 1}, "
            "or ids and their column with `on`."
        )
    return values.astype(np.int64)


def _look_up_ids(pair_column: _PairColumn, store: StoreGroup, key: str, pairs_name: str) -> np.ndarray:
    """Return the row index of each id in column `key` of `store`, preceded by the header's if it is an id too."""
    column_names = list(store.metadata_arrays)
    key = column_names[find_names([key], column_names, str(store.location))[0]]
    is_text = store.arrays[store.metadata_arrays[key]].dtype == TEXT_DTYPE
    ids = (cast_column(pair_column.values, TEXT_DTYPE) if is_text else pair_column.values).tolist()
    rows_by_id = _find_rows_by_id({*ids, pair_column.header}, store, key)
    for pair_number, row_id in enumerate(ids, 1):
        if (match_count := len(rows_by_id.get(row_id, ()))) != 1:
            subject = (
                f"several rows of {store.location} have" if match_count else f"no row of {store.location} has"
            )
            raise PatchfoldError(
                f"Pair {pair_number} of {pairs_name} has {row_id!r:.60}, and {subject} that {key!r}. "
                f"Name a column of unique ids with `on`, or pass `on={ROW_INDEX_KEY!r}` for row numbers."
            )
    logger.info(f"The pairs name the rows of {store.location} by {key!r}.")
    ids = (
        [pair_column.header, *ids]
        if pair_column.header and len(rows_by_id.get(pair_column.header, ())) == 1
        else ids
    )
    return np.array([rows_by_id[row_id][0] for row_id in ids], np.int64)


def _find_rows_by_id(ids: set[Any], store: StoreGroup, key: str) -> dict[Any, list[int]]:
    """Map each of `ids` that occurs in column `key` of `store` to its first two row indices."""
    rows_by_id: dict[Any, list[int]] = {}
    for start in range(0, store.n_rows, store.chunk_rows):
        values = read_rows(
            store, store.metadata_arrays[key], start, min(start + store.chunk_rows, store.n_rows)
        )
        for row, value in enumerate(values.tolist(), start):
            if value in ids and len(row_indices := rows_by_id.setdefault(value, [])) < 2:
                row_indices.append(row)
    return rows_by_id
