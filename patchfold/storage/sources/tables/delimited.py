"""CSV and other delimited text. It is parsed once, chunk by chunk, into a binary temporary file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from patchfold.errors import PatchfoldError, warn
from patchfold.storage.fs.location import Location
from patchfold.storage.sources.base import ReadOptions
from patchfold.storage.sources.chunk_cache import SpillFile
from patchfold.storage.sources.tables import value_parsing
from patchfold.storage.sources.tables.arrow_conversion import make_batch
from patchfold.storage.sources.tables.csv_records import parse_records, trim_columns
from patchfold.storage.sources.tables.dialect import MIN_SAMPLE_LINES, infer_dialect
from patchfold.storage.sources.tables.table import SAMPLE_BYTES
from patchfold.storage.sources.tables.text_chunks import Chunk, MalformedRecord, read_chunks
from patchfold.storage.sources.tables.text_table import UNFINISHED_LINE, TextTable, load_batch, report_skipped

#: Arrow's time and memory for a chunk grow with the column count, so wide tables get larger chunks and fewer threads.
_CHUNK_BYTES_PER_COLUMN, _MAX_CHUNK_BYTES, _MAX_CONCURRENT_COLUMNS = 400, 32 << 20, 60_000
#: A last field counts as truncated if it is shorter than those of at least this many preceding rows.
_MIN_COMPARED_ROWS = 10
_SUMMARY_LABEL = re.compile(r"(grand |sub)?(totals?|sum|summe|mean|average):?", re.IGNORECASE)
_SHORT_LINE = "has too few cells, so its row has missing values. Is the file truncated?"


class _ParsedChunk(NamedTuple):
    features: np.ndarray
    metadata: pa.RecordBatch
    last_fields: pa.Array
    #: The first line that each warning applies to.
    warning_lines: dict[str, int]
    errors: list[MalformedRecord]


class DelimitedTable(TextTable):
    """A delimited file. Its rows are parsed by `load_rows`, once the column roles are known."""

    is_typed = False

    def __init__(
        self,
        file: Location,
        sample_rows: int,
        options: ReadOptions,
        expected_names: Sequence[str],
        spill_file: SpillFile,
    ) -> None:
        super().__init__(file, options, spill_file)
        data, last_line = self._read_leading_lines(sample_rows, options.header or 0)
        self._dialect = dialect = infer_dialect(data or last_line, self.name, options, expected_names)
        self.has_header, self.prefers_decimal_comma = dialect.header is not None, dialect.delimiter == ";"
        self.set_names(dialect.header or [""] * dialect.column_count)
        self.index_columns = frozenset([0] if dialect.header and not dialect.header[0] else [])
        self._threads = min(self._threads, _MAX_CONCURRENT_COLUMNS // dialect.column_count)
        batch, _, errors, _ = parse_records(data, dialect, 1, self.name)
        self._check_records(errors)
        if not len(batch):  # an unterminated line is sampled only if it is the only row, and looks complete
            batch = parse_records(data + last_line, dialect, 1, self.name).batch
            fields = [field for values in batch.columns for field in values.to_pylist()]
            if None in fields or not any(value_parsing.is_value(field.strip()) for field in fields):
                batch = batch[:0]
        self.sample = trim_columns(batch[:sample_rows], range(dialect.column_count))

    def _read_leading_lines(self, sample_rows: int, header_line: int) -> tuple[bytes, bytes]:
        """Return the terminated lines of the sample, and the file's unterminated last line if it follows them."""
        data = b""
        for chunk, chunk_data in read_chunks(self.file, self._encoding):
            if not chunk.is_terminated:
                return data, chunk_data.decode(errors="ignore").encode()
            data += chunk_data
            spare_lines = (data.count(b"\n") or data.count(b"\r")) - header_line - MIN_SAMPLE_LINES
            if spare_lines > (0 if len(data) >= SAMPLE_BYTES else sample_rows):
                break
        return data, b""

    def _parse_chunk(self, chunk: Chunk, data: bytes) -> _ParsedChunk:
        layout, indices = self.layout, list(self.layout.features.values())
        batch, line_numbers, errors, warning_lines = parse_records(
            data,
            self._dialect,
            chunk.first_line,
            self.name,
            [index for name, index in layout.features.items() if name not in layout.vector_lengths],
            self.feature_decimal_mark.mark,
            layout.keep_empty_rows,
        )
        self._check_records(errors)
        is_short = batch[len(self.names) - 1].is_null()
        if indices and (is_short := pc.and_(is_short, batch[max(indices)].is_null())).true_count:
            warning_lines[_SHORT_LINE] = line_numbers[pc.index(is_short, True).as_py()]
        columns = dict(zip(layout.features, batch.select(indices).columns, strict=True))
        features, invalid_fields = self.convert_features(columns)
        for field in invalid_fields:
            if not self._skip_malformed:
                raise field.to_error(f"line {line_numbers[field.row_index]}", self.name, layout.is_inferred)
            errors.append(field.to_record(line_numbers[field.row_index], self.name))
        if invalid_fields:
            valid_rows = np.delete(np.arange(len(batch)), [field.row_index for field in invalid_fields])
            features, batch = features[valid_rows], batch.take(valid_rows)
        # A batch without columns keeps the row count of the one that it is selected from.
        text = trim_columns(batch, list(layout.metadata.values()))
        metadata = make_batch(text) if text else batch.select([])
        return _ParsedChunk(features, metadata, batch[len(self.names) - 1], warning_lines, errors)

    def _parse_unless_unfinished(self, chunk: Chunk, data: bytes) -> _ParsedChunk | None:
        """Return None for an unterminated last line that is short or malformed."""
        if chunk.is_terminated:
            return self._parse_chunk(chunk, data)
        with suppress(PatchfoldError, UnicodeError):
            data.decode()
            parsed = self._parse_chunk(chunk, data)
            if self._skip_malformed:  # the start of a row can look like a footnote
                parsed.warning_lines.clear()
            return None if parsed.errors or parsed.last_fields.null_count else parsed
        return None

    def _changes_last_type(self, last_field: pa.Array, previous_fields: pa.Array) -> bool:
        """Return whether `last_field` would turn a metadata column of numbers or times into text."""
        index = len(self.names) - 1
        if index not in self.layout.metadata.values() or index in self.layout.text_columns:
            return False
        earlier = pa.concat_arrays([self.sample[index], previous_fields])
        data_type, extended_type = (
            value_parsing.infer_type(fields, self.decimal_mark)
            for fields in (earlier, pa.concat_arrays([earlier, last_field]))
        )
        return data_type is not None and extended_type is None

    def load_rows(self) -> None:
        self._fingerprint = super().fingerprint()  # before reading, so that rows added meanwhile change it
        self._clear_index()
        chunk_bytes = min(_CHUNK_BYTES_PER_COLUMN * len(self.names), _MAX_CHUNK_BYTES)
        chunks = read_chunks(self.file, self._encoding, chunk_bytes)
        warning_lines, previous_fields = dict[str, int](), self.sample[-1][:0]
        for chunk, parsed in self._map_chunks(self._parse_unless_unfinished, chunks):
            if parsed is None or (
                not chunk.is_terminated and self._changes_last_type(parsed.last_fields, previous_fields)
            ):
                if not self._skip_malformed:
                    warning_lines[UNFINISHED_LINE] = chunk.first_line
                continue
            self._add_chunk(chunk, parsed.metadata, parsed.features)
            warning_lines = parsed.warning_lines | warning_lines
            report_skipped(parsed.errors)
            if len(parsed.last_fields) and not chunk.is_terminated:
                lengths = np.asarray(pc.binary_length(previous_fields.fill_null("")))
                self.last_line_unterminated = True
                self.last_field_truncated = len(lengths) >= _MIN_COMPARED_ROWS and bool(
                    len(parsed.last_fields[-1].as_buffer()) < lengths.min()
                )
            previous_fields = parsed.last_fields if len(parsed.last_fields) else previous_fields
        for message, line_number in warning_lines.items() if self.n_rows else ():
            warn(f"Line {line_number} of {self.name} {message}")
        self._reject_summary_row()

    def _reject_summary_row(self) -> None:
        """Raise if the last row's first metadata field is a word such as `Total` that no sampled row has."""
        if self.n_rows < 2 or (index := next(iter(self.layout.metadata.values()), None)) is None:
            return
        label = next(self.iter_batches(self.n_rows - 1, self.n_rows, [index]))[0][0].as_py()
        if _SUMMARY_LABEL.fullmatch(label) and self.sample[index][: self.n_rows - 1].index(label).as_py() < 0:
            raise PatchfoldError(
                f"The last row of {self.name} is a summary ({label!r}), not data. Remove it."
            )

    def fingerprint(self) -> str:
        return self._fingerprint

    def iter_feature_blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for features, rows in self._iter_chunks(
            start, stop, lambda *item: self._parse_chunk(*item).features, lambda _, features: features
        ):
            yield features[rows, slice(0, self.n_features)]

    def iter_batches(self, start: int, stop: int, column_indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield rows `start` to `stop` of the metadata columns at `column_indices`, as text."""
        for metadata, rows in self._iter_chunks(
            start, stop, lambda *item: self._parse_chunk(*item).metadata, load_batch
        ):
            columns = dict(zip(self.layout.metadata.values(), metadata[rows].columns, strict=True))
            if self.label_column:
                label_index = self.layout.metadata[self.label_column]
                columns[label_index] = value_parsing.to_labels(columns[label_index])
            yield make_batch([columns[index] for index in column_indices])
