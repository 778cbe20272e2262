"""The mapping from member names to storage keys in AnnData's data frames and dictionaries.

In the encodings up to AnnData 0.13 a member's name is its key. AnnData's own reader resolves every other encoding,
such as the indexed layout of 0.14, so an unknown one raises an error instead of being misread.
"""

from typing import Any, NamedTuple

from patchfold.errors import require
from patchfold.storage.fs.storage_errors import translate_read_errors

#: (encoding-type, encoding-version) pairs that are resolved without AnnData, whose reader for the 0.1.0 data frame
#: loads every column. Groups from before AnnData 0.8 may declare no encoding.
_NAME_KEYED_ENCODINGS = {("", ""), ("dict", "0.1.0"), ("dataframe", "0.1.0"), ("dataframe", "0.2.0")}


class Members(NamedTuple):
    """The storage keys of a group's members."""

    keys: dict[str, str]  #: by column name or dictionary key
    index_key: str | None = None  #: of a data frame's index, if it stores one
    range_index_length: int = 0  #: the row count of a data frame that stores no index


def is_keyed_by_name(group: Any) -> bool:
    encoding = tuple(group.attrs.get(name, "") for name in ("encoding-type", "encoding-version"))
    return encoding in _NAME_KEYED_ENCODINGS


def is_data_frame(group: Any) -> bool:
    return group.attrs.get("encoding-type") == "dataframe" or "_index" in group.attrs


def find_member_key(group: Any, name: str) -> str | None:
    """Return the storage key of member `name` of `group`, or None if there is no such member."""
    if is_keyed_by_name(group):
        return name if name in group else None
    return resolve_members(group).keys.get(name)


def resolve_members(group: Any) -> Members:
    """Return the storage keys of an HDF5 or Zarr `group`, without reading any member's values."""
    if not is_keyed_by_name(group):
        return _resolve_with_anndata(group)
    names = group.attrs.get("column-order", ()) if is_data_frame(group) else group
    return Members({str(name): str(name) for name in names}, group.attrs.get("_index"))


def _resolve_with_anndata(group: Any) -> Members:
    """Let AnnData assemble `group` from placeholders: empty categoricals whose one category is the storage key."""
    anndata, pandas = require("anndata", "cells"), require("pandas", "cells")

    def read_placeholder(read: Any, path: str, node: Any, iospec: Any) -> Any:
        if path == group.name:
            return read(node)
        return pandas.Series(pandas.Categorical([], [path.removeprefix(f"{group.name}/")]))

    encoding = " ".join(str(group.attrs.get(name)) for name in ("encoding-type", "encoding-version"))
    with translate_read_errors(
        f"{group.name}, encoded as {encoding}", "If a newer AnnData wrote it, upgrade anndata."
    ):
        placeholders = anndata.experimental.read_dispatched(group, read_placeholder)
    keys = {name: placeholder.dtype.categories[0] for name, placeholder in placeholders.items()}
    if not is_data_frame(group):
        return Members(keys)
    if isinstance(placeholders.index, pandas.CategoricalIndex):
        return Members(keys, placeholders.index.categories[0])
    return Members(keys, range_index_length=len(placeholders))
