"""Predicates that tell streams, records and empty batches from other inputs, without importing a reader."""

import os
from collections.abc import Iterable
from typing import Any

#: An input with one of these attributes is an array, a table or a group of arrays, although it may be iterable.
_CONTAINER_ATTRIBUTES = ("shape", "columns", "keys", "__array__")


def is_standard_input(rows: Any) -> bool:
    return isinstance(rows, str) and rows == "-"


def is_stream(rows: Any) -> bool:
    """Return True if `rows` is an Arrow reader, or an iterable of batches other than a list or tuple."""
    if isinstance(rows, str | bytes | os.PathLike | list | tuple):
        return False
    if any(hasattr(rows, name) for name in _CONTAINER_ATTRIBUTES):
        return False
    return isinstance(rows, Iterable) or is_arrow_stream(rows)


def is_arrow_stream(rows: Any) -> bool:
    return hasattr(rows, "__arrow_c_stream__")


def is_record(item: Any) -> bool:
    """Return True if `item` is one record: a dict, or the JSON text of one."""
    return isinstance(item, dict | bytes) or (isinstance(item, str) and item.lstrip().startswith('{"'))


def is_record_list(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(map(is_record, item))


def is_empty_batch(item: Any) -> bool:
    """Return True if `item` is an in-memory list, array or table without rows."""
    if isinstance(item, list | tuple):
        return all(map(is_empty_batch, item)) and not any(isinstance(row, list | tuple) for row in item)
    row_count = next(iter(getattr(item, "shape", ())), None)
    return isinstance(row_count, int) and row_count == 0
