"""Categorical features of tables."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.categories import encode_categories, format_category
from patchfold.schema import ColumnSchema
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.base import Source
from patchfold.storage.sources.composite import SourceWrapper
from patchfold.storage.sources.tables.arrow_conversion import decode_dictionary
from patchfold.storage.sources.tables.table import Table

#: Each category is a dense feature. A column with more is probably an id or free text.
MAX_CATEGORIES = 256


def add_categories(categories: set[str], values: pa.Array, name: str) -> None:
    """Add the distinct `values` of the column `name` to `categories`. Raise beyond `MAX_CATEGORIES`."""
    for value in decode_dictionary(values).unique():
        if (category := format_category(value.as_py())) is not None:
            categories.add(category)
        if len(categories) > MAX_CATEGORIES:
            raise PatchfoldError(
                f"Column {name!r} has more than {MAX_CATEGORIES} distinct values, too many for a categorical "
                "feature. Leave it out of the features, or list its main `categories` in `schema`."
            )


def scan_categories(tables: Sequence[Table], name: str) -> tuple[str, ...]:
    """Return the sorted categories of the column `name`, over all rows of the prepared `tables`."""
    categories: set[str] = set()
    for table in tables:
        with translate_read_errors(table.name):
            for batch in table.iter_batches(0, table.n_rows, [table.layout.categorical[name]]):
                add_categories(categories, batch.column(0), name)
    return tuple(sorted(categories))


class OneHotSource(SourceWrapper):
    """The numeric features of `table`, followed by the indicators of its categorical columns."""

    def __init__(self, table: Table, columns: Mapping[str, ColumnSchema]) -> None:
        super().__init__(table)
        self._table = table
        self._categories = [columns[name].categories or () for name in table.layout.categorical]
        self.feature_names = (
            *(table.feature_names or ()),
            *(
                feature
                for name in table.layout.categorical
                for feature in columns[name].list_feature_names(name)
            ),
        )
        self.n_features = len(self.feature_names)

    def read(self, start: int, stop: int) -> np.ndarray:
        rows, row_index = np.empty((stop - start, self.n_features), self.dtype), 0
        rows[:, : self._table.n_features] = self._table.read(start, stop)
        with translate_read_errors(f"rows {start} to {stop} of {self.name}"):
            for batch in self._table.iter_batches(start, stop, list(self._table.layout.categorical.values())):
                indicators = np.hstack(
                    list(map(_encode_column, batch.columns, self._categories, strict=True))
                )
                rows[row_index : (row_index := row_index + len(batch)), self._table.n_features :] = indicators
        return rows

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        return Source.iter_blocks(self, start, stop, max_bytes)

    def fingerprint(self) -> str:
        if self.location is None:
            return self.hash_rows()
        return xxhash.xxh3_128_hexdigest(repr((self._table.fingerprint(), self.feature_names)).encode())


def _encode_column(values: pa.Array, categories: Sequence[str]) -> np.ndarray:
    encoded = decode_dictionary(values).dictionary_encode(null_encoding="encode")
    return encode_categories(encoded.dictionary.to_pylist(), categories)[np.asarray(encoded.indices)]
