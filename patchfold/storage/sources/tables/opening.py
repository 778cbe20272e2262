"""Opening the tables of one run, which share a schema."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from patchfold.errors import NoRowsError
from patchfold.landmark.preprocessing.input_validation import ImputabilityCheck, get_element_names
from patchfold.schema import FEATURE_ROLES, ColumnSchema, Schema
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.base import ReadOptions, Source, TableInput
from patchfold.storage.sources.chunk_cache import SpillFile
from patchfold.storage.sources.tables.columnar import ArrowTable, ParquetTable, open_arrow
from patchfold.storage.sources.tables.delimited import DelimitedTable
from patchfold.storage.sources.tables.frames import FrameTable, PartitionedTable
from patchfold.storage.sources.tables.json_lines import JsonLinesTable
from patchfold.storage.sources.tables.roles import EXAMINED_VALUE_COUNT
from patchfold.storage.sources.tables.table import Table
from patchfold.storage.sources.tables.table_group import SMALL_SAMPLE_ROWS, Columns, TableGroup, list_features

#: The sample size until a table has `SMALL_SAMPLE_ROWS` rows. Later ones get the small sample: there may be thousands.
_LARGE_SAMPLE_ROWS = 60_000


def open_table(
    table_input: TableInput,
    options: ReadOptions,
    sample_rows: int = EXAMINED_VALUE_COUNT,
    expected_names: Sequence[str] = (),
    spill_file: SpillFile | None = None,
) -> Table:
    """Return the reader of `table_input`, with a sample of up to `sample_rows` rows."""
    data = table_input.location_or_frame
    if table_input.table_format == "frame":
        with translate_read_errors("the table", "Give a pandas or Dask data frame, or an Arrow table."):
            if not len(data.columns):
                raise NoRowsError("The table has no columns.")
            if not hasattr(data, "iloc"):
                return ArrowTable(data, sample_rows)
            if hasattr(data, "partitions"):
                return PartitionedTable(data, sample_rows)
            names = [*(options.keep or ()), *options.key_columns, *(options.schema or Schema()).columns]
            return FrameTable(data, sample_rows, "index" in names and "index" not in data.columns)
    with translate_read_errors(str(data), "Check that it is complete, not truncated, and readable."):
        if table_input.table_format == "jsonl":
            return JsonLinesTable(data, sample_rows, options, spill_file or SpillFile())
        if table_input.table_format == "text":
            return DelimitedTable(data, sample_rows, options, expected_names, spill_file or SpillFile())
        return (ParquetTable if table_input.table_format == "parquet" else open_arrow)(data, sample_rows)


def open_tables(
    inputs: Sequence[TableInput],
    options: ReadOptions,
    label: str | None,
    features: Sequence[str] | None,
    can_impute: ImputabilityCheck | None = None,
) -> list[Source | None]:
    """Return a source for each of `inputs`, or None if it has no rows.

    `features` are a fitted model's feature names. If they are empty, every column is metadata.
    """
    model_columns = find_model_columns(features or (), options.schema)
    expected_names = list(model_columns or options.columns or ())
    is_inferred = features is None and options.columns is None
    sample_rows = _LARGE_SAMPLE_ROWS if features is None else EXAMINED_VALUE_COUNT
    spill_file, tables = SpillFile(), dict[int, Table]()
    for input_index, table_input in enumerate(inputs):
        with suppress(NoRowsError):
            table = open_table(table_input, options, sample_rows, expected_names, spill_file)
            row_count = len(table.sample[0]) if table.sample else 0
            if row_count or (table.sample and not table.is_typed and (tables or not is_inferred)):
                tables[input_index] = table
                expected_names = expected_names or (table.names if table.has_header else [])
                sample_rows = SMALL_SAMPLE_ROWS if row_count >= SMALL_SAMPLE_ROWS else sample_rows
    if not tables:
        return [None] * len(inputs)
    sources = TableGroup(list(tables.values()), options, label, features, model_columns).open(can_impute)
    return list(map(dict(zip(tables, sources, strict=True)).get, range(len(inputs))))


def find_model_columns(features: Sequence[str], schema: Schema | None) -> Columns:
    """Return the columns that yield `features`: those of `schema`, or else numbers and vectors as the names imply."""
    if schema and list_features(schema.columns) == tuple(features):
        return {name: column for name, column in schema.columns.items() if column.role in FEATURE_ROLES}
    columns: Columns = {}
    for stem, group in groupby(features, lambda name: re.sub(r"\[\d+\]$", "", name)):
        if (names := list(group)) == get_element_names(stem, len(names)):
            columns[stem] = ColumnSchema("vector", length=len(names))
        else:
            columns |= dict.fromkeys(names, ColumnSchema("numeric"))
    return columns
