"""The interface of a table reader, and the conversion of its Arrow batches to features and metadata."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.input_validation import get_element_names
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.base import TEXT_DTYPE, Source
from patchfold.storage.sources.tables import value_parsing
from patchfold.storage.sources.tables.arrow_conversion import (
    decode_dictionary,
    get_element_type,
    is_blank,
    is_numeric,
    is_text,
    to_numpy,
)
from patchfold.storage.sources.tables.feature_columns import InvalidField, convert_features

SAMPLE_BYTES = 8 << 20
#: Most text columns are recognized within this many rows, and their other rows are not read for a type.
_TYPE_PROBE_ROWS = 1000


@dataclass(frozen=True)
class ColumnLayout:
    """A schema, resolved for one table. Each mapping is from an output name to a column index."""

    #: The numeric and vector columns.
    features: Mapping[str, int]
    #: The other columns that are read, including those of `categorical`.
    metadata: Mapping[str, int]
    label: str | None = None
    #: The length of each vector column, by output name.
    vector_lengths: Mapping[str, int] = field(default_factory=dict)
    categorical: Mapping[str, int] = field(default_factory=dict)
    #: The indices of the metadata columns whose text is not parsed.
    text_columns: frozenset[int] = frozenset()
    #: The user selected the features, so a word among their numbers is a missing value and not an error.
    words_are_missing: bool = False
    #: Inference selected the features, so `keep` can exclude one.
    is_inferred: bool = False
    #: Rows are matched to another input's by position, so an empty row counts.
    keep_empty_rows: bool = False


class Table(Source):
    """Named columns that a subclass reads as Arrow batches. After `prepare`, a table is a source."""

    names: list[str]
    #: The first values of each column, up to about `SAMPLE_BYTES` in total. It is not pickled.
    sample: list[pa.Array]
    file: Location | None = None
    n_rows = 0
    #: False if `names` are generated.
    has_header = True
    #: False if the format stores every value as text.
    is_typed = True
    #: The indices of the columns that hold a saved row index or a partition key.
    index_columns: frozenset[int] = frozenset()
    #: The table was probably saved in a locale with decimal commas.
    prefers_decimal_comma = False

    @abstractmethod
    def iter_batches(self, start: int, stop: int, column_indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield rows `start` to `stop` of `column_indices`, in batches of a few megabytes."""

    def read_sample(self, row_count: int) -> None:
        """Set `sample` from the first `row_count` rows."""
        batches, byte_count = [], 0
        for batch in self.iter_batches(0, min(row_count, self.n_rows), range(len(self.names))):
            batches.append(pa.Table.from_batches([batch]))
            if (byte_count := byte_count + batch.nbytes) > SAMPLE_BYTES:
                break
        columns = pa.concat_tables(batches, promote_options="permissive").columns if batches else []
        self.sample = [column.combine_chunks() for column in columns]

    def has_nulls(self, column_index: int) -> bool:
        return any(values.null_count for values in self._iter_column(column_index))

    def get_column_type(self, column_index: int) -> pa.DataType:
        """Return the type that `iter_batches` yields for `column_index`."""
        return self.sample[column_index].type

    def describe_row(self, row_index: int) -> str:
        """Return the position of `row_index` for a message."""
        return f"row {row_index + 1}"

    def load_rows(self) -> None:
        """Do the work that a format needs after `layout` is set, and before rows are read."""

    def prepare(self, layout: ColumnLayout) -> None:
        """Set the attributes of `Source` according to `layout`."""
        self.layout, self.label_column, lengths = layout, layout.label, layout.vector_lengths
        self.feature_names = tuple(
            feature
            for name in layout.features
            for feature in (get_element_names(name, lengths[name]) if name in lengths else [name])
        )
        self.n_features = len(self.feature_names)
        data_types = {get_element_type(self.get_column_type(index)) for index in layout.features.values()}
        fits_float32 = all(
            is_numeric(data_type) and (data_type == pa.float32() or data_type.bit_width <= 16)
            for data_type in data_types
        )
        self.dtype = np.dtype(np.float32 if fits_float32 else np.float64)
        fields = [self.sample_fields[index] for name, index in layout.features.items() if name not in lengths]
        self.feature_decimal_mark = value_parsing.DecimalMark.from_columns(fields, self.prefers_decimal_comma)
        metadata = {name: index for name, index in layout.metadata.items() if name not in layout.categorical}
        with translate_read_errors(self.name, "Check that it is not truncated."):
            self.load_rows()
            parsed_dtypes = self._infer_parsed_dtypes(set(metadata.values()) - layout.text_columns)
            self.metadata_dtypes = {
                name: parsed_dtypes[index] if index in parsed_dtypes else self._find_metadata_dtype(index)
                for name, index in metadata.items()
            }
        self.utc_columns = frozenset(
            name
            for name, dtype in self.metadata_dtypes.items()
            if dtype.kind == "M" and self._has_time_zone(layout.metadata[name])
        )

    def _has_time_zone(self, column_index: int) -> bool:
        if getattr(self.get_column_type(column_index), "tz", None):
            return True
        return any(re.search(r":\d\d.*[-+Z]", text) for text in self.sample_fields[column_index][:1])

    def _iter_column(self, column_index: int) -> Iterator[pa.Array]:
        batches = self.iter_batches(0, self.n_rows, [column_index])
        return (decode_dictionary(batch.column(0)) for batch in batches)

    def _find_metadata_dtype(self, column_index: int) -> np.dtype:
        """Return the NumPy dtype of a metadata column, widened where the usual one would change a value."""
        data_type = self.get_column_type(column_index)
        data_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
        chunks = (values.cast(data_type).drop_null() for values in self._iter_column(column_index))
        if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
            nanoseconds = (to_numpy(values, np.dtype(np.int64)) % 1000 for values in chunks)
            needs_nanoseconds = getattr(data_type, "unit", "") == "ns" and any(map(np.any, nanoseconds))
            return np.dtype("M8[ns]" if needs_nanoseconds else "M8[us]")
        if pa.types.is_floating(data_type):
            return np.dtype(np.float32 if data_type.bit_width <= 32 else np.float64)
        if not (pa.types.is_integer(data_type) or pa.types.is_boolean(data_type)):
            return TEXT_DTYPE
        if not self.has_nulls(column_index):
            return np.dtype(data_type.to_pandas_dtype())
        extremes = (value for values in chunks for value in pc.min_max(values).as_py().values() if value)
        return TEXT_DTYPE if any(abs(value) >= 1e15 for value in extremes) else np.dtype(np.float64)

    def _infer_parsed_dtypes(self, column_indices: set[int]) -> dict[int, np.dtype]:
        """Return the dtype of each text column among `column_indices` whose fields are all numbers or all times.

        In a typed format, numbers are parsed only if the features are text too.
        """
        parses_numbers = not self.is_typed or (self.layout.features and self.is_all_text)
        data_types = list(
            filter(None if parses_numbers else pa.types.is_timestamp, value_parsing.METADATA_TYPES)
        )
        candidates = {index: data_types for index in column_indices if is_text(self.get_column_type(index))}
        blank_indices = set(candidates)
        for start, stop in pairwise([0, min(_TYPE_PROBE_ROWS, self.n_rows), self.n_rows]):
            indices = [index for index in candidates if candidates[index]]
            for batch in self.iter_batches(start, stop, indices) if indices and start < stop else ():
                for index, text in zip(indices, batch.columns, strict=True):
                    candidates[index] = [
                        data_type
                        for data_type in candidates[index]
                        if is_text(text.type)
                        and value_parsing.can_parse_as(text, data_type, self.decimal_mark)
                    ]
                    if index in blank_indices and not is_blank(text):
                        blank_indices.remove(index)
        return {
            index: np.dtype(value_parsing.METADATA_TYPES[remaining[0]])
            for index, remaining in candidates.items()
            if remaining and index not in blank_indices
        }

    def fingerprint(self) -> str:
        if self.file is None:
            return self.hash_rows()
        return self.file.fingerprint(repr((self.feature_names, self.label_column)))

    def _to_hash_bytes(self, values: np.ndarray) -> bytes:
        """Hash times at microsecond precision, as recorded fingerprints do."""
        return (values.astype("M8[us]") if values.dtype.kind == "M" else values).tobytes()

    def read(self, start: int, stop: int) -> np.ndarray:
        rows, row_index = np.empty((stop - start, self.n_features), self.dtype), 0
        if not self.n_features:
            return rows
        with translate_read_errors(f"rows {start} to {stop} of {self.name}"):
            for block in self.iter_feature_blocks(start, stop):
                rows[row_index : (row_index := row_index + len(block))] = block
            if row_index != len(rows):
                raise EOFError("it has changed since it was opened")
        return rows

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        blocks = {name: [np.empty(0, dtype)] for name, dtype in self.metadata_dtypes.items()}
        column_indices = [self.layout.metadata[name] for name in blocks]
        with translate_read_errors(f"rows {start} to {stop} of {self.name}"):
            for batch in self.iter_batches(start, stop, column_indices) if blocks else ():
                for (name, dtype), values in zip(self.metadata_dtypes.items(), batch.columns, strict=True):
                    if is_text(values.type) and dtype != TEXT_DTYPE:
                        values = value_parsing.parse_as(values, pa.from_numpy_dtype(dtype), self.decimal_mark)
                    blocks[name].append(to_numpy(values, dtype))
        return {name: np.concatenate(column_blocks) for name, column_blocks in blocks.items()}

    def iter_feature_blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield the features of rows `start` to `stop`, in arrays of shape (n_block_rows, n_features)."""
        layout = self.layout
        for batch in self.iter_batches(start, stop, list(layout.features.values())):
            if set(batch.schema.types) == {pa.from_numpy_dtype(self.dtype)} and not layout.vector_lengths:
                features = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
            else:
                features, invalid_fields = self.convert_features(
                    dict(zip(layout.features, batch.columns, strict=True))
                )
                for invalid in invalid_fields:
                    raise invalid.to_error(
                        self.describe_row(start + invalid.row_index), self.name, layout.is_inferred
                    )
            yield features
            start += len(batch)

    def convert_features(self, columns: Mapping[str, pa.Array]) -> tuple[np.ndarray, list[InvalidField]]:
        """Return the feature `columns`, by output name, in shape (n_rows, n_features), and their invalid fields."""
        layout = self.layout
        return convert_features(
            columns, layout.vector_lengths, self.feature_decimal_mark, layout.words_are_missing, self.dtype
        )

    @cached_property
    def is_all_text(self) -> bool:
        """Whether every column is text or null, so that their types say nothing about their content."""
        return all(is_text(values.type) or values.type == pa.null() for values in self.sample)

    @cached_property
    def sample_fields(self) -> list[list[str]]:
        """The first values of each text column, trimmed and without missing values."""
        row_count = min(1000, max(20, 30_000 // len(self.sample)))
        return [
            value_parsing.list_present_values(values[:row_count]) if is_text(values.type) else []
            for values in self.sample
        ]

    @cached_property
    def decimal_mark(self) -> value_parsing.DecimalMark:
        """The decimal mark of all columns. `feature_decimal_mark` considers only the features."""
        return value_parsing.DecimalMark.from_columns(self.sample_fields, self.prefers_decimal_comma)

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key not in ("sample", "sample_fields")}

    def set_names(self, names: Sequence[object]) -> None:
        self.names = normalize_names(names, self.has_header, self.name)


def normalize_names(names: Sequence[object], has_header: bool, input_name: str) -> list[str]:
    """Return `names` trimmed. An empty one is replaced by its position, or by `index` at the start of a header."""
    trimmed_names = [str(name).strip() for name in names]
    filled_names = [name or f"column_{position}" for position, name in enumerate(trimmed_names, 1)]
    if has_header and not trimmed_names[0] and "index" not in trimmed_names:
        filled_names[0] = "index"
    if duplicates := [name for name, count in Counter(filled_names).items() if count > 1]:
        raise PatchfoldError(
            f"More than one column of {input_name} is called {duplicates[0]!r}. Make the names unique."
        )
    return filled_names
