"""JSON Lines. The file is parsed once, when it is opened, since any line may introduce a key."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import xxhash

from patchfold.errors import NoRowsError, warn
from patchfold.storage.fs.location import Location
from patchfold.storage.sources.base import ReadOptions
from patchfold.storage.sources.chunk_cache import SpillFile
from patchfold.storage.sources.tables.arrow_conversion import is_numeric, make_batch, to_text
from patchfold.storage.sources.tables.json_records import parse_json_lines
from patchfold.storage.sources.tables.text_chunks import Chunk, MalformedRecord, read_chunks
from patchfold.storage.sources.tables.text_table import UNFINISHED_LINE, TextTable, load_batch, report_skipped


class JsonLinesTable(TextTable):
    """A file of JSON objects, one to a line, with a column for each key. An absent key is null."""

    def __init__(self, file: Location, sample_rows: int, options: ReadOptions, spill_file: SpillFile) -> None:
        super().__init__(file, options, spill_file)
        self._file_digest = file.fingerprint()  # before reading, so that rows added meanwhile change it
        #: The lines that `load_rows` has found to hold an invalid feature value.
        self._skipped_lines: list[int] = []
        self._types: dict[str, pa.DataType] = {}
        sample_types = self._scan_file(sample_rows)
        if not self._types:
            raise NoRowsError(f"{self.name} is empty.")
        self._keys = list(self._types)
        self.set_names(self._keys)
        # A string far below numbers must not make their column text in the sample, or it would not be a feature.
        file_types = self._types
        self._types = file_types | {key: value for key, value in sample_types.items() if value != pa.null()}
        self.read_sample(sample_rows)
        self._types = file_types

    def _parse_chunk(self, chunk: Chunk, data: bytes) -> tuple[pa.RecordBatch, list[MalformedRecord]]:
        """Return the records of `chunk`, with their line numbers as an additional first column, and its errors."""
        columns, line_numbers, errors = parse_json_lines(data, chunk.first_line, self.name)
        return pa.record_batch([pa.array(line_numbers), *columns.values()], names=["", *columns]), errors

    def _scan_file(self, sample_rows: int) -> dict[str, pa.DataType]:
        """Index the file and infer its column types. Return those of the first `sample_rows`."""
        sample_types = dict[str, pa.DataType]()
        chunks = read_chunks(self.file, self._encoding, has_quoted_newlines=False)
        for chunk, (batch, errors) in self._map_chunks(self._parse_chunk, chunks):
            if errors and not chunk.is_terminated:
                if self.n_rows and not self._skip_malformed:
                    warn(f"Line {chunk.first_line} of {self.name} {UNFINISHED_LINE}")
                continue
            self._check_records(errors)
            report_skipped(errors)
            for key, values in zip(batch.schema.names[1:], batch.columns[1:], strict=True):
                self._types[key] = _unify_types(self._types.get(key, pa.null()), values.type)
            if self.n_rows < sample_rows:
                sample_types = dict(self._types)
            self._add_chunk(chunk, batch)
        return sample_types

    def _iter_records(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        for batch, rows in self._iter_chunks(
            start, stop, lambda *item: self._parse_chunk(*item)[0], load_batch
        ):
            yield (batch.filter(~np.isin(batch[0], self._skipped_lines)) if self._skipped_lines else batch)[
                rows
            ]

    def load_rows(self) -> None:
        """If malformed lines are skipped, drop those with an invalid feature value. Otherwise reading them raises."""
        features = {
            name: index
            for name, index in self.layout.features.items()
            if name in self.layout.vector_lengths or not is_numeric(self.get_column_type(index))
        }
        errors = []
        for batch in self._iter_records(0, self.n_rows) if features and self._skip_malformed else ():
            columns = dict(zip(features, self._select_columns(batch, list(features.values())), strict=True))
            invalid_fields = self.convert_features(columns)[1]
            errors += [
                field.to_record(batch[0][field.row_index].as_py(), self.name) for field in invalid_fields
            ]
        report_skipped(errors)
        line_numbers = [error.line_number for error in errors]
        skipped_counts = np.searchsorted(
            line_numbers, [*(chunk.first_line for chunk in self._chunks), np.inf]
        )
        self._row_offsets = np.subtract(self._row_offsets, skipped_counts).tolist()
        self.n_rows = self._row_offsets[-1]
        self._skipped_lines += line_numbers

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(
            repr((self._file_digest, self.feature_names, self.label_column)).encode()
        )

    def describe_row(self, row_index: int) -> str:
        return f"line {next(self._iter_records(row_index, row_index + 1))[0][0]}"

    def get_column_type(self, column_index: int) -> pa.DataType:
        return self._types[self._keys[column_index]]

    def iter_batches(self, start: int, stop: int, column_indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        for batch in self._iter_records(start, stop):
            yield make_batch(self._select_columns(batch, column_indices))

    def _select_columns(self, batch: pa.RecordBatch, indices: Sequence[int]) -> list[pa.Array]:
        """Return the columns at `indices` from the records `batch`, in the types that they have in the whole file."""
        values_by_key = dict(zip(batch.schema.names[1:], batch.columns[1:], strict=True))
        columns = []
        for index in indices:
            values, data_type = values_by_key.get(self._keys[index]), self.get_column_type(index)
            if values is None or values.type == pa.null():
                values = pa.nulls(len(batch), data_type)
            elif values.type != data_type:
                values = to_text(values) if data_type == pa.string() else values.cast(data_type, safe=False)
            columns.append(values)
        return columns


def _unify_types(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Return a type that holds the values of both types, which is text if no other does."""
    if first == second:
        return first
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError):
        schemas = [pa.schema({"": data_type}) for data_type in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return pa.string()
