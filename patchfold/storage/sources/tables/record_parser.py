"""Incremental parsing of JSON Lines or delimited text from a pipe. A malformed record is reported and skipped."""

import codecs
import json
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.input_validation import format_names, match_names
from patchfold.storage.sources.base import ReadOptions
from patchfold.storage.sources.tables import value_parsing
from patchfold.storage.sources.tables.csv_records import (
    Dialect,
    find_open_record,
    parse_records,
    trim_columns,
)
from patchfold.storage.sources.tables.dialect import MIN_SAMPLE_LINES, infer_dialect
from patchfold.storage.sources.tables.feature_columns import convert_features
from patchfold.storage.sources.tables.json_records import parse_json_lines
from patchfold.storage.sources.tables.opening import find_model_columns
from patchfold.storage.sources.tables.table import normalize_names
from patchfold.storage.sources.tables.text_chunks import MalformedRecord, normalize_newlines
from patchfold.storage.sources.tables.value_parsing import DecimalMark

#: A longer record is malformed, so that a producer that never ends its line cannot exhaust the memory.
MAX_RECORD_BYTES = 64 << 20
_JSON_OBJECT = re.compile(rb'^\s*\{\s*"', re.MULTILINE)


class ParsedRecords(NamedTuple):
    #: The well-formed records. Numeric features are float64, and vectors are lists of float64.
    table: pa.Table
    line_numbers: np.ndarray
    errors: list[MalformedRecord]


class RecordParser:
    """A parser of a stream that is fed in blocks, which may end at any byte."""

    def __init__(
        self,
        input_name: str,
        options: ReadOptions,
        features: Sequence[str] | None,
        is_json: bool | None = None,
    ) -> None:
        """Parse records with a model's `features`. Unless `is_json` is set, the first lines decide the format."""
        self._input_name, self._options, self._is_json = input_name, options, is_json
        columns = find_model_columns(features or (), options.schema).items()
        #: The length of each vector feature, and None for each numeric one.
        self._lengths = {name: column.length for name, column in columns if column.role != "categorical"}
        self._categorical_names = [name for name, column in columns if column.role == "categorical"]
        self._feature_names = [*self._lengths, *self._categorical_names]
        self._decoder = codecs.getincrementaldecoder(options.encoding or "utf-8")("surrogateescape")
        self._pending, self._line_number = b"", 1
        self._ends_in_carriage_return = self._is_discarding = False
        self._dialect: Dialect | None = None
        self._decimal = DecimalMark(None, False)

    def feed(self, data: bytes, is_final: bool = False) -> ParsedRecords:
        """Parse the records that `data` completes. `is_final` marks the end of the stream."""
        lines, errors = self._read_lines(self._transcode_block(data, is_final), is_final)
        end, first_line = self._find_parsable_end(lines, is_final), self._line_number
        lines, self._pending = lines[:end], lines[end:] + self._pending
        self._line_number += lines.count(b"\n")
        if not lines.strip():
            return ParsedRecords(pa.table({}), np.empty(0, int), errors)
        parse = self._parse_json if self._is_json else self._parse_delimited
        parsed = self._convert_columns(*parse(lines, first_line))
        return parsed._replace(errors=sorted(errors + parsed.errors))

    def _transcode_block(self, data: bytes, is_final: bool) -> bytes:
        """Return the next block `data` in UTF-8 with LF line endings. Undecodable bytes are unchanged."""
        try:
            data = self._decoder.decode(data, is_final).encode(errors="surrogateescape")
        except UnicodeError as error:
            raise PatchfoldError(
                f"{self._input_name} is not {self._options.encoding} text: {error}. Check `encoding`."
            ) from error
        if data:
            data = data.removeprefix(b"\n") if self._ends_in_carriage_return else data
            self._ends_in_carriage_return = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data

    def _read_lines(self, data: bytes, is_final: bool) -> tuple[bytes, list[MalformedRecord]]:
        """Return the complete lines of the pending bytes and `data`. Blank and report those that are not text."""
        if self._is_discarding:
            _, newline, rest = data.partition(b"\n")
            data, self._is_discarding = newline + rest, not newline
        data = self._pending + data
        data = (normalize_newlines(data) if is_final else data).removeprefix(codecs.BOM_UTF8)
        end, reasons = data.rfind(b"\n") + 1, dict[int, str]()
        data, self._pending = data[:end], data[end:]
        if not _is_text(data):
            lines, encoding = data.split(b"\n"), self._options.encoding or "UTF-8"
            reason = f"is not {encoding} text. Name its encoding with `encoding`, such as cp1252 or utf-16."
            reasons = {index: reason for index, line in enumerate(lines) if not _is_text(line)}
            data = b"\n".join(b"" if index in reasons else line for index, line in enumerate(lines))
        if len(self._pending) > MAX_RECORD_BYTES:
            reasons[data.count(b"\n")] = f"is longer than {MAX_RECORD_BYTES:,} bytes."
            self._pending, self._is_discarding = b"", True
        return data, [
            self._make_error(self._line_number + index, reason) for index, reason in reasons.items()
        ]

    def _make_error(self, line_number: int, reason: str) -> MalformedRecord:
        return MalformedRecord(line_number, f"Line {line_number} of {self._input_name} {reason}")

    def _find_parsable_end(self, lines: bytes, is_final: bool) -> int:
        """Return the length of the prefix of `lines` that can be parsed now, and infer the format if possible."""
        if not lines.strip():
            return len(lines) if self._is_json or self._dialect or is_final else 0
        if self._is_json is None and _JSON_OBJECT.search(lines, 0, 1 << 16):
            self._is_json = True
        if self._is_json:
            return len(lines)
        if self._dialect is None and not self._infer_dialect(lines, is_final):
            return 0
        assert self._dialect is not None
        end = len(lines) if is_final else find_open_record(lines, self._dialect.delimiter)
        # A quoted field may continue in the next block, unless the lines after it are complete records.
        later_lines = lines[end:].split(b"\n")[1:-1]
        field_counts = (line.count(self._dialect.delimiter.encode()) + 1 for line in later_lines)
        is_unclosed = self._dialect.column_count in field_counts or len(lines) - end > MAX_RECORD_BYTES
        return len(lines) if is_unclosed else end

    def _infer_dialect(self, lines: bytes, is_final: bool) -> bool:
        """Infer the dialect and the column names from `lines`. Return False if that needs more lines."""
        expected_names = self._feature_names
        line_count = lines.count(b"\n") - (self._options.header or 0)
        is_conclusive = is_final or line_count >= MIN_SAMPLE_LINES
        if line_count <= 0 and not is_final:
            return False
        # A stream has no footnotes: a line of words is a malformed record.
        dialect = infer_dialect(lines, self._input_name, self._options, expected_names)._replace(
            numeric_indices=()
        )
        header = dialect.header or [""] * dialect.column_count
        names = normalize_names(header, bool(dialect.header), self._input_name)
        batch = parse_records(lines, dialect, 1, self._input_name).batch
        if not dialect.header and -1 in match_names(expected_names, names):
            first_fields = [
                value_parsing.list_present_values(values[:MIN_SAMPLE_LINES]) for values in batch.columns
            ]
            indices = [
                index for index, fields in enumerate(first_fields) if any(map(value_parsing.is_value, fields))
            ]
            indices = list(range(len(names))) if len(names) == len(expected_names) else indices
            if len(indices) == len(expected_names):
                for index, name in zip(indices, expected_names, strict=True):
                    names[index] = name
        has_features = not expected_names or max(match_names(expected_names, names)) >= 0
        # Without a header, the lines so far may be titles.
        feature_indices = [index for index in match_names(list(self._lengths), names) if index >= 0]
        has_row = len(batch) and (
            dialect.header
            or not any(
                value_parsing.is_word((batch[index][-1].as_py() or "").strip()) for index in feature_indices
            )
        )
        if not is_conclusive and not (has_features and has_row):
            return False
        if not has_features:
            raise PatchfoldError(
                f"The columns of {self._input_name} ({format_names(names)}) include none of the features "
                f"({format_names(expected_names)}). Start with a line of column names, or set `header` or `delimiter`."
            )
        self._dialect, self._names, self._is_json = dialect, names, False
        return True

    def _parse_json(
        self, data: bytes, first_line: int
    ) -> tuple[dict[str, pa.Array], np.ndarray, list[MalformedRecord]]:
        columns, line_numbers, errors = parse_json_lines(data, first_line, self._input_name)
        names, feature_names = list(columns), self._feature_names
        has_feature = np.full(len(line_numbers), not feature_names)
        for name, index in zip(feature_names, match_names(feature_names, names), strict=True):
            if index < 0:
                columns[name] = pa.nulls(len(line_numbers), pa.string())
            elif not has_feature.all():
                has_feature |= columns[names[index]].is_valid().to_numpy(False)
        lines = [] if has_feature.all() else data.split(b"\n")
        for line_number in line_numbers[~has_feature].tolist():
            # A record whose features are all null is a row of missing values.
            keys = list(json.loads(lines[line_number - first_line]))
            if max(match_names(feature_names, keys)) < 0:
                reason = f"has none of the features ({format_names(feature_names, 4)})."
                errors.append(self._make_error(line_number, reason))
        self._decimal = value_parsing.POINT
        return columns, line_numbers, errors

    def _parse_delimited(
        self, data: bytes, first_line: int
    ) -> tuple[dict[str, pa.Array], np.ndarray, list[MalformedRecord]]:
        assert self._dialect is not None
        dialect, names = self._dialect, self._names
        scalar_names = [name for name, length in self._lengths.items() if length is None]
        numeric_indices = [index for index in match_names(scalar_names, names) if index >= 0]
        mark = self._decimal.mark if self._decimal.proven else None
        batch, line_numbers, errors, _ = parse_records(
            data, dialect, first_line, self._input_name, numeric_indices, mark
        )
        if not self._decimal.proven:
            text_columns = (batch[index] for index in numeric_indices if batch[index].type == pa.string())
            fields = [value_parsing.list_present_values(values[:MIN_SAMPLE_LINES]) for values in text_columns]
            self._decimal = DecimalMark.from_columns(fields, dialect.delimiter == ";")
        # A trailing delimiter adds a column without a name, which a row may lack.
        if dialect.header is None or dialect.header[-1]:
            short_lines = line_numbers[np.asarray(batch[len(names) - 1].is_null())].tolist()
            errors += [
                self._make_error(number, f"has fewer than {len(names)} cells.") for number in short_lines
            ]
        columns = dict(zip(names, batch.columns, strict=True))
        other_indices = sorted(set(range(len(names))).difference(numeric_indices))
        columns |= zip(
            (names[index] for index in other_indices), trim_columns(batch, other_indices), strict=True
        )
        return columns, line_numbers, errors

    def _convert_columns(
        self, columns: dict[str, pa.Array], line_numbers: np.ndarray, errors: list[MalformedRecord]
    ) -> ParsedRecords:
        """Convert the features among `columns`, drop the malformed rows, and infer the types of the other columns."""
        names = list(columns)
        matches = zip(match_names(list(self._lengths), names), self._lengths.values(), strict=True)
        lengths = {names[index]: length for index, length in matches if index >= 0}
        features, invalid_fields = convert_features(
            {name: columns[name] for name in lengths},
            {name: length for name, length in lengths.items() if length},
            self._decimal,
            self._options.columns is not None,
            np.dtype(np.float64),
        )
        errors += [
            field.to_record(line_numbers[field.row_index], self._input_name) for field in invalid_fields
        ]
        offsets = accumulate((length or 1 for length in lengths.values()), initial=0)
        for (name, length), offset in zip(lengths.items(), offsets, strict=False):
            values = pa.array(features[:, offset : offset + (length or 1)].ravel())
            columns[name] = pa.FixedSizeListArray.from_arrays(values, length) if length else values
        if errors:
            errors = list({error.line_number: error for error in reversed(errors)}.values())
            keep_mask = ~np.isin(line_numbers, [error.line_number for error in errors])
            columns = {name: values.filter(keep_mask) for name, values in columns.items()}
            line_numbers = line_numbers[keep_mask]
        text_indices = match_names([*(self._options.as_text or ()), *self._categorical_names], names)
        for index, name in enumerate(() if self._is_json else names):
            is_inferred = index not in text_indices and columns[name].type == pa.string()
            if is_inferred and (data_type := value_parsing.infer_type(columns[name], self._decimal)):
                columns[name] = value_parsing.parse_as(columns[name], data_type, self._decimal)
        return ParsedRecords(pa.table(columns), line_numbers, errors)


def _is_text(data: bytes) -> bool:
    """Return whether `data` is valid UTF-8 without NUL."""
    return 0 not in data and (data.isascii() or data.decode(errors="ignore").encode() == data)
