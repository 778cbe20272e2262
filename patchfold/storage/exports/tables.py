"""Export to Parquet and CSV, with one column per embedding component."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from patchfold.errors import require
from patchfold.storage.exports.selection import Selection

pa = require("pyarrow", "tables")

#: A spreadsheet evaluates text with this prefix as a formula, unless it is escaped by an apostrophe.
_FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r])"
_ROW_GROUP_BYTES = 16 << 20


def write_parquet(selection: Selection, path: Path) -> None:
    """Write `selection` to `path`, with its provenance under the schema metadata key `patchfold`."""
    from pyarrow import parquet

    headers = _make_headers(selection)
    schema = _to_arrow_table(
        selection, {name: selection.read_empty(name) for name in selection.names}, headers
    ).schema
    scalars = {
        name: node["attributes"] for name, node in selection.store.nodes.items() if node.get("shape") == []
    }
    provenance = selection.get_provenance() | {"grid_mappings": scalars}
    # Dictionary encoding of floats, which seldom repeat, would dominate the run time.
    dictionary_columns = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with parquet.ParquetWriter(
        path, schema.with_metadata({"patchfold": json.dumps(provenance)}), use_dictionary=dictionary_columns
    ) as writer:
        tables = selection.map_blocks(
            lambda block: _to_arrow_table(selection, block, headers), drop_deleted=True
        )
        for row_group in _iter_row_groups(tables, min(_ROW_GROUP_BYTES, 4 * selection.block_bytes)):
            writer.write_table(row_group)


def write_csv(selection: Selection, path: Path) -> None:
    """Write `selection` to `path`, escaping text that a spreadsheet would evaluate as a formula."""
    from pyarrow import csv

    headers = _escape_formulas(pa.array(_make_headers(selection))).to_pylist()

    def encode_block(block: dict[str, np.ndarray], header: bool = False) -> Any:
        table, buffer = _to_arrow_table(selection, block, headers), pa.BufferOutputStream()
        table = pa.table([_prepare_csv_column(column) for column in table.columns], headers)
        csv.write_csv(table, buffer, csv.WriteOptions(include_header=header, batch_size=4096))
        return buffer.getvalue()

    with path.open("wb") as file:
        file.write(encode_block({name: selection.read_empty(name) for name in selection.names}, header=True))
        file.writelines(selection.map_blocks(encode_block, drop_deleted=True))


def _make_headers(selection: Selection) -> list[str]:
    """Return the column headers. A metadata column keeps its input name, prefixed by `input_` if that is reserved."""
    store = selection.store
    input_names = {array: name for name, array in store.metadata_arrays.items()}
    components = [f"embedding_{axis}" for axis in range(store.n_components)]
    reserved_names = {
        name.casefold() for name in (*components, *store.dims, *store.arrays.keys() - input_names.keys())
    }
    headers = []
    for name in selection.names:
        if name in input_names:
            header = input_names[name]
            while header.casefold() in reserved_names or header in headers:
                header = f"input_{header}"
            headers.append(header)
        else:
            headers += components if name == "embedding" else [name]
    return headers


def _to_arrow_table(selection: Selection, block: dict[str, np.ndarray], headers: list[str]) -> Any:
    arrays: list[Any] = []
    for name, values in block.items():
        arrays += map(_to_arrow_array, values.T if values.ndim > 1 else [values])
        if name in selection.store.columns and selection.store.is_utc(name):
            arrays[-1] = arrays[-1].cast(pa.timestamp(arrays[-1].type.unit, "UTC"))
    return pa.table(arrays, headers)


def _to_arrow_array(values: np.ndarray) -> Any:
    """Convert `values` to Arrow. Numbers are wrapped as a buffer: `pa.array` imports pandas, which is slow."""
    if values.dtype.kind in "iuf":
        buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
        return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
    if values.dtype.kind in "OTU":
        return pa.array(values.astype(object, copy=False), pa.string())
    if values.dtype.kind in "Mm":  # Arrow has no unit coarser than a second, but for dates
        values = values.astype(np.promote_types(values.dtype, f"{values.dtype.kind}8[s]"), copy=False)
    return pa.array(values)


def _iter_row_groups(tables: Iterator[Any], target_bytes: int) -> Iterator[Any]:
    """Concatenate consecutive `tables` into row groups of about `target_bytes`."""
    pending = []
    for table in tables:
        pending.append(table)
        if sum(part.nbytes for part in pending) >= target_bytes:
            yield pa.concat_tables(pending)
            pending = []
    if pending:
        yield pa.concat_tables(pending)


def _prepare_csv_column(column: Any) -> Any:
    if pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    return _escape_formulas(column) if pa.types.is_string(column.type) else column


def _escape_formulas(text: Any) -> Any:
    from pyarrow import compute

    return compute.replace_substring_regex(text, _FORMULA_PATTERN, r"'\1", max_replacements=1)
