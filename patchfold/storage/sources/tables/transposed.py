"""A features-by-samples table, such as a gene expression matrix, as a source with one row for each sample."""

import logging
import re
import threading
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from patchfold.errors import NoRowsError, PatchfoldError
from patchfold.landmark.preprocessing.input_validation import find_names, format_names
from patchfold.storage.sources.base import TEXT_DTYPE, ReadOptions, Source, TableInput
from patchfold.storage.sources.chunk_cache import SpilledArray, SpillFile
from patchfold.storage.sources.tables import value_parsing
from patchfold.storage.sources.tables.arrow_conversion import is_blank, is_numeric, is_text, to_numpy
from patchfold.storage.sources.tables.opening import open_table
from patchfold.storage.sources.tables.table import ColumnLayout, Table

logger = logging.getLogger("patchfold")

_BLOCK_BYTES = 16 << 20
#: Fewer measurements could be in order by chance.
_MIN_AXIS_LENGTH = 8
_ID_NAME = re.compile(r"(^|[\W_])(?i:id)$|[a-z]I[Dd]$|^(?i:geneid)$")


class TransposedTable(Source):
    """The numeric columns of a table as rows. Their names become the metadata column `index`."""

    def __init__(self, table_input: TableInput, options: ReadOptions) -> None:
        self.table_format = table_input.table_format
        self._table = table = open_table(table_input, options)
        if not (table.sample and len(table.sample[0])):
            raise NoRowsError(f"{table.name} is empty.")
        name_index, sample_indices = _find_columns(table, options.keep or ())
        samples = {table.names[index]: index for index in sample_indices}
        name_columns = {} if name_index is None else {"": name_index}
        table.prepare(ColumnLayout(samples, name_columns, text_columns=frozenset(name_columns.values())))
        if name_columns:
            self.feature_names = _make_unique(table.read_metadata_columns(0, table.n_rows)[""].tolist())
        self.n_rows, self.n_features, self.dtype = len(samples), table.n_rows, table.dtype
        self.location, self.metadata_dtypes = table.location, {"index": TEXT_DTYPE}
        self._sample_names = list(samples)
        self._blocks: list[SpilledArray] = []
        self._lock = threading.Lock()
        table.sample, table.sample_fields = [], []

    def read(self, start: int, stop: int) -> np.ndarray:
        with self._lock:
            if not self._blocks:  # each process transposes the table once, into a temporary file
                spill_file, blocks = SpillFile(), self._table.iter_blocks(0, self.n_features, _BLOCK_BYTES)
                self._blocks = [spill_file.write_array(np.ascontiguousarray(block.T)) for block in blocks]
        return np.hstack([block[slice(start, stop), slice(0, block.shape[1])] for block in self._blocks])

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        return {"index": np.array(self._sample_names[start:stop], TEXT_DTYPE)}

    def fingerprint(self) -> str:
        return f"{self._table.fingerprint()}T"

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_blocks": [], "_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def _find_columns(table: Table, excluded_names: Iterable[str]) -> tuple[int | None, list[int]]:
    """Return the index of the column of feature names, if there is one, and the indices of the samples."""
    excluded_indices = {*find_names(list(excluded_names), table.names, table.name), *table.index_columns}
    text_indices = [index for index in range(len(table.names)) if not _holds_numbers(table, index)]
    if 0 not in text_indices and _has_numeric_names(table):
        excluded_indices.add(0)
    # A delimiter at the end of every line yields a column with no name and no values.
    is_padding = table.names[-1] == f"column_{len(table.names)}" and is_blank(table.sample[-1])
    name_index = next(iter(text_indices or sorted(excluded_indices)), None)
    other_indices = {*text_indices, *excluded_indices}
    if unused_names := [table.names[index] for index in sorted(other_indices - {name_index})]:
        logger.info(f"Not read, as they describe the features: {format_names(unused_names)}.")
    sample_indices = [index for index in range(len(table.names) - is_padding) if index not in other_indices]
    if not sample_indices:
        raise PatchfoldError(
            f"With `feature_dim=0` each numeric column is a sample, but {table.name} has none. Its columns are "
            f"{format_names(table.names)}."
        )
    return name_index, sample_indices


def _holds_numbers(table: Table, column_index: int) -> bool:
    data_type, fields = table.sample[column_index].type, table.sample_fields[column_index]
    if is_text(data_type):
        return 2 * sum(map(value_parsing.is_value, fields)) >= len(fields)
    return is_numeric(data_type) or data_type == pa.null()


def _has_numeric_names(table: Table) -> bool:
    """Return True if the first column is named as an id, or is an axis: strictly ordered, unlike the second."""

    def is_ordered(values: pa.Array) -> bool:
        if is_text(values.type):
            values = value_parsing.convert_numbers(values, table.decimal_mark, True)[0]
        steps = np.diff(to_numpy(values, np.dtype(np.float64)))
        return len(values) >= _MIN_AXIS_LENGTH and bool((steps > 0).all() or (steps < 0).all())

    if _ID_NAME.search(table.names[0]):
        return True
    has_second_sample = len(table.names) > 1 and _holds_numbers(table, 1)
    return is_ordered(table.sample[0]) and not (has_second_sample and is_ordered(table.sample[1]))


def _make_unique(names: Iterable[object]) -> tuple[str, ...]:
    """Return `names` as text. As in AnnData, repetitions of `name` become `name-1`, `name-2` and so on."""
    counts, unique_names = Counter[str](), dict[str, None]()
    for row_number, value in enumerate(names, 1):
        unique_name = name = str(value).strip() or f"row_{row_number}"
        while unique_name in unique_names:
            counts[name] += 1
            unique_name = f"{name}-{counts[name]}"
        unique_names[unique_name] = None
    return tuple(unique_names)
