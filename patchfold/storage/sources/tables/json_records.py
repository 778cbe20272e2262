"""Parsing of JSON Lines into Arrow columns, with the line number of each row."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from patchfold.storage.sources.base import FLOAT64_INTEGER_LIMIT
from patchfold.storage.sources.tables.arrow_conversion import get_element_type, is_numeric, to_text
from patchfold.storage.sources.tables.text_chunks import MalformedRecord, normalize_newlines
from patchfold.storage.sources.tables.value_parsing import MISSING

#: The types that Arrow infers for JSON strings.
_STRING_TYPES = (pa.string(), pa.timestamp("s"))


def parse_json_lines(
    data: bytes, first_line: int, input_name: str
) -> tuple[dict[str, pa.Array], np.ndarray, list[MalformedRecord]]:
    """Return the columns of `data`, which starts at `first_line`, each row's line number, and the malformed lines.

    A column is null, boolean, int64, float64, a list of those, or text. Any other content is JSON text.
    """
    data = normalize_newlines(data)
    lines = data.split(b"\n")[:-1]
    line_indices = [index for index, line in enumerate(lines) if line and not line.isspace()]
    with suppress(pa.ArrowInvalid):
        if len(table := _read_json(data)) == len(line_indices):
            columns = {name: table[name].combine_chunks() for name in table.column_names}
            return columns, first_line + np.array(line_indices, int), []
    # Arrow rejects NaN and mixed types, and does not report the line of a syntax error.
    records, line_numbers, errors = [], [], []
    for index in line_indices:
        try:
            record = json.loads(lines[index].decode())
            reason = "" if isinstance(record, dict) else "it is not an object"
            if b"\\ud" in lines[index].lower():
                json.dumps(record, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        except (ValueError, RecursionError) as error:
            reason = str(error)
        if reason:
            message = (
                f"Line {first_line + index} of {input_name} is not a JSON record: {reason}. "
                'Write one complete object on each line, such as {"x": 1.5}.'
            )
            errors.append(MalformedRecord(first_line + index, message))
        else:
            records.append(record)
            line_numbers.append(first_line + index)
    keys = dict.fromkeys(chain.from_iterable(records))
    columns = {key: _to_array([record.get(key) for record in records]) for key in keys}
    return columns, np.array(line_numbers, int), errors


def _is_supported(data_type: pa.DataType) -> bool:
    element_type = get_element_type(data_type)
    return data_type == pa.string() or element_type == pa.null() or is_numeric(element_type)


def _read_json(data: bytes) -> pa.Table:
    """Parse `data` with Arrow. Raise ArrowInvalid if that fails or would change a value."""

    def read_records(records: bytes, known_fields: Sequence[pa.Field] = ()) -> pa.Table:
        """Read the strings among `known_fields` as text. Arrow would infer timestamps, and lose their zone."""
        text_fields = [field.with_type(pa.string()) for field in known_fields if field.type in _STRING_TYPES]
        table = pyarrow.json.read_json(
            pa.BufferReader(records),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(records) + 1),
            pyarrow.json.ParseOptions(explicit_schema=pa.schema(text_fields)),
        )
        return table.select(
            list(dict.fromkeys([*(field.name for field in known_fields), *table.column_names]))
        )

    # The first record usually reveals the string columns, which saves parsing `data` twice.
    first_record = data[: data.index(b"\n") + 1]
    table = read_records(data, read_records(first_record).schema if first_record.strip() else ())
    if any(map(pa.types.is_timestamp, table.schema.types)):
        table = read_records(data, table.schema)
    floats = (column for column in table.columns if column.type == pa.float64())
    if any((pc.max(pc.abs(column)).as_py() or 0) >= FLOAT64_INTEGER_LIMIT for column in floats):
        raise pa.ArrowInvalid("Arrow rounds integers beyond int64")
    if not all(map(_is_supported, table.schema.types)):
        raise pa.ArrowInvalid("Arrow adds absent keys to nested objects, and reformats the times in them")
    return table


def _to_array(values: list[Any]) -> pa.Array:
    value_types = set(map(type, values))
    if str in value_types and not value_types.isdisjoint((int, float, list)):
        values = [None if isinstance(value, str) and value.strip() in MISSING else value for value in values]
    if bool in value_types and not value_types.isdisjoint((int, float)):
        values = [int(value) if isinstance(value, bool) else value for value in values]
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        if _is_supported((array := pa.array(values)).type):
            return array
    return to_text(values)
