"""Parsing of delimited text into Arrow columns, with the line number of each row."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from patchfold.storage.sources.tables.text_chunks import MalformedRecord, normalize_newlines
from patchfold.storage.sources.tables.value_parsing import MISSING, is_word

csv.field_size_limit(2**31 - 1)

#: Arrow builds a trie of these for every column. Other spellings are handled when the column is parsed as text.
_NULL_VALUES = ["", "NA"]
_QUOTED_CONTENT = rb'[^"]*+(?:""[^"]*+)*+'
_EMPTY_LINE = "has only empty cells. Such lines are skipped, and get no row in the output."
_NOTE_LINE = "holds only words, as a footnote does. Such lines are skipped, and get no row in the output."


class Dialect(NamedTuple):
    """The layout of a delimited file."""

    delimiter: str
    column_count: int
    header: list[str] | None = None
    #: The line number at which the rows start.
    first_line: int = 1
    #: The fields of the lines before `first_line`, which a logger writes again when it restarts.
    preamble: frozenset[tuple[str, ...]] = frozenset()
    has_comments: bool = True
    #: Columns in which rows have numbers. Without any, no line is taken for a footnote.
    numeric_indices: Sequence[int] = ()
    #: The first field of a row is a word, so a footnote that is padded with delimiters looks like a row.
    has_leading_words: bool = True


class Records(NamedTuple):
    """The rows of some text. A field that a short row lacks is null."""

    batch: pa.RecordBatch
    line_numbers: np.ndarray
    errors: list[MalformedRecord]
    #: The warnings about skipped lines, each with the first line number that it applies to.
    warning_lines: dict[str, int]


def iter_fields(lines: Iterable[bytes], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the 0-based line index and the trimmed fields of each record in `lines`, whatever their count."""
    padding = " \n" if delimiter == " " else "\n"
    texts = (line.decode(errors="replace").strip(padding) + "\n" for line in lines)
    reader, line_index = csv.reader(texts, delimiter=delimiter, skipinitialspace=True), 0
    for fields in reader:
        yield line_index, [field.strip() for field in fields]
        line_index = reader.line_num


def parse_records(
    data: bytes,
    dialect: Dialect,
    first_line: int,
    input_name: str,
    numeric_indices: Sequence[int] = (),
    decimal_mark: str | None = None,
    keep_empty_rows: bool = False,
) -> Records:
    """Parse `data`, which starts at `first_line`, skipping the preamble, comments, footnotes and blank lines.

    A column is text, unless it is in `numeric_indices` and Arrow can parse it with `decimal_mark` as float64.
    """
    data = normalize_newlines(data)
    if (preamble_count := dialect.first_line - first_line) > 0:
        data, first_line = data.split(b"\n", preamble_count)[-1], dialect.first_line
    data = _remove_padding(data, dialect.delimiter)
    batch, long_rows = _read_csv(data, dialect, numeric_indices, decimal_mark)
    starts, errors = np.arange(data.count(b"\n") + 1), []
    last_line = data[data.rfind(b"\n", 0, -1) + 1 :]
    open_quote_lines: list[int] = []
    if len(batch) + len(long_rows) != len(starts) - 1 or last_line.count(b'"') % 2:
        starts, open_quote_lines = _find_record_starts(data, dialect.delimiter)
    if open_quote_lines or long_rows:
        lines = data.split(b"\n")
        for line_index in open_quote_lines:
            lines[line_index] = b""
            message = (
                f"A quote in line {first_line + line_index} of {input_name} is never closed. "
                "Close or double it, and check that the file is not truncated."
            )
            errors.append(MalformedRecord(first_line + line_index, message))
        for row_index in () if open_quote_lines else long_rows:
            start, stop = starts[row_index : row_index + 2].tolist()
            errors += _truncate_record(lines, start, stop, dialect, first_line, input_name)
        records = parse_records(
            b"\n".join(lines), dialect, first_line, input_name, numeric_indices, decimal_mark, keep_empty_rows
        )
        return records._replace(errors=sorted(errors + records.errors))
    keep_mask, warning_lines = _find_data_rows(batch, data, starts, dialect, keep_empty_rows)
    return Records(
        batch if keep_mask.all() else batch.filter(keep_mask),
        first_line + starts[:-1][keep_mask],
        [],
        {message: first_line + line_index for message, line_index in warning_lines.items()},
    )


def trim_columns(batch: pa.RecordBatch, indices: Sequence[int]) -> list[pa.Array]:
    """Return the text columns at `indices`, trimmed, with an empty string for each absent field."""
    if not indices:
        return []
    text = pc.utf8_trim_whitespace(pa.concat_arrays(batch.select(indices).columns).fill_null(""))
    return [text.slice(index * len(batch), len(batch)) for index in range(len(indices))]


def find_open_record(data: bytes, delimiter: str) -> int:
    """Return the offset of the line whose quoted field is still open at the end of `data`, or else `len(data)`."""
    for match in _compile_quoted_field(delimiter).finditer(data) if data.count(b'"') % 2 else ():
        if not match[1]:
            return data.rfind(b"\n", 0, match.start()) + 1
    return len(data)


def _read_csv(
    data: bytes, dialect: Dialect, numeric_indices: Sequence[int], decimal_mark: str | None
) -> tuple[pa.RecordBatch, list[int]]:
    """Return one row for each record of `data`, except the records with too many fields, and their indices."""
    names, long_rows = list(map(str, range(dialect.column_count))), []
    if not data:
        return pa.record_batch([pa.array([], pa.string())] * len(names), names=names), []

    def skip_long_row(row: pyarrow.csv.InvalidRow) -> str:
        long_rows.append(row.number - 1)
        return "skip"

    # The first and last columns stay text, to reveal comments, repeated headers and short rows.
    float_names = [names[index] for index in numeric_indices if decimal_mark and 0 < index < len(names) - 1]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                pad_short_rows=True,
                invalid_row_handler=skip_long_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(float_names, pa.float64()),
                default_column_type=pa.string(),
                decimal_point=decimal_mark or ".",
                null_values=_NULL_VALUES,
                true_values=[],  # Arrow would copy the defaults for every column
                false_values=[],
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        if not float_names:
            raise
        return _read_csv(data, dialect, (), None)
    batches = table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches), long_rows


def _compile_quoted_field(delimiter: str) -> re.Pattern[bytes]:
    """Return a pattern for a quoted field, whose group is the closing quote or else empty."""
    return re.compile(rb'"(?<![^%b\n]")%b("?)' % (re.escape(delimiter.encode()), _QUOTED_CONTENT))


def _remove_padding(data: bytes, delimiter: str) -> bytes:
    """Remove the spaces that Arrow would misread: those before an opening quote, and repeated delimiters."""
    if delimiter != " ":
        escaped = re.escape(delimiter.encode())
        if b'"' not in data or not re.search(rb'"(?<= ")(?<![^ %b\n] ")' % escaped, data):
            return data
        return re.sub(rb'(?<![^%b\n]) *+("%b"?)' % (escaped, _QUOTED_CONTENT), rb"\1", data)
    if not (data.startswith(b" ") or any(padding in data for padding in (b"  ", b" \n", b"\n "))):
        return data
    parts = re.split(rb'("(?<![^ \n]")%b")' % _QUOTED_CONTENT, data)
    unquoted = b"\0".join(parts[::2])
    while b"  " in unquoted:
        unquoted = unquoted.replace(b"  ", b" ")
    parts[::2] = unquoted.replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ").split(b"\0")
    return b"".join(parts)


def _find_record_starts(data: bytes, delimiter: str) -> tuple[np.ndarray, list[int]]:
    """Return the line index of each record and then the line count, and the lines whose quote is never closed.

    A quote that is closed on a later line and within a field there counts as never closed.
    """
    line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    is_start, open_quote_lines = np.ones(len(line_ends) + 1, bool), []
    pattern, position = _compile_quoted_field(delimiter), 0
    field_end = re.compile(rb" *[%b\n]" % re.escape(delimiter.encode()))
    while match := pattern.search(data, position):
        position = match.end()
        if b"\n" in match[0]:
            first, last = line_ends.searchsorted(match.span()).tolist()
            if match[1] and field_end.match(data, position):
                is_start[first + 1 : last + 1] = False
            else:
                open_quote_lines.append(first)
                position = int(line_ends[first]) + 1
    return np.flatnonzero(is_start), open_quote_lines


def _is_comment(fields: list[str], dialect: Dialect) -> bool:
    """Return True for a line that starts with #, unless it is a full row such as `#1,0.5`."""
    has_mark = dialect.has_comments and fields[0].startswith("#") and fields[0] not in MISSING
    return has_mark and (len(fields) != dialect.column_count or not any(fields[1:]))


def _truncate_record(
    lines: list[bytes], start: int, stop: int, dialect: Dialect, first_line: int, input_name: str
) -> list[MalformedRecord]:
    """Remove the empty extra fields of the record `lines[start:stop]`, or else blank it and return any error."""
    fields = next(iter_fields(lines[start:stop], dialect.delimiter))[1]
    extra_fields = fields[dialect.column_count :]
    is_skipped = tuple(fields) in dialect.preamble or _is_comment(fields, dialect)
    if extra_fields and not any(extra_fields) and not is_skipped:
        lines[stop - 1] = lines[stop - 1].rsplit(dialect.delimiter.encode(), len(extra_fields))[0]
        return []
    lines[start:stop] = [b""] * (stop - start)
    message = (
        f"Line {first_line + start} of {input_name} has {len(fields)} cells, but the table has "
        f"{dialect.column_count} columns. Put quotes around any cell that holds {dialect.delimiter!r}."
    )
    return [] if is_skipped else [MalformedRecord(first_line + start, message)]


def _is_footnote(fields: list[str], dialect: Dialect) -> bool:
    """Return True for a line of only words that is shorter than a row, or has a word where rows start otherwise."""
    is_irregular = len(fields) < dialect.column_count or not dialect.has_leading_words
    return is_irregular and all(map(is_word, filter(None, fields)))


def _find_rows_without_numbers(batch: pa.RecordBatch, first_fields: pa.Array, dialect: Dialect) -> np.ndarray:
    """Return a mask of the rows that start with no number or time, and whose last and numeric fields are empty."""
    mask = np.full(len(batch), bool(dialect.numeric_indices))
    for index in (dialect.column_count - 1, *filter(None, dialect.numeric_indices)):
        values = batch[index]
        mask &= np.asarray(
            pc.equal(values.fill_null(""), "") if values.type == pa.string() else values.is_null()
        )
        if not mask.any():
            return mask
    return mask & ~np.asarray(pc.match_substring_regex(first_fields, r"^\d[-+\d.:/ TZ]*$"))


def _find_data_rows(
    batch: pa.RecordBatch, data: bytes, starts: np.ndarray, dialect: Dialect, keep_empty_rows: bool
) -> tuple[np.ndarray, dict[str, int]]:
    """Return a mask of the rows of `batch` that are data, and the first line index of each warning."""
    first, last = trim_columns(batch, [0, dialect.column_count - 1])
    first_fields, last_fields = (pa.array({"", *(row[end] for row in dialect.preamble)}) for end in (0, -1))
    matches_preamble = pc.and_(pc.is_in(first, first_fields), pc.is_in(last, last_fields))
    lacks_numbers = _find_rows_without_numbers(batch, first, dialect)
    is_candidate = np.asarray(pc.or_(matches_preamble, pc.starts_with(first, "#"))) | lacks_numbers
    keep_mask, warning_lines = np.ones(len(batch), bool), dict[str, int]()
    lines = data.split(b"\n") if is_candidate.any() else []
    for row_index in np.flatnonzero(is_candidate):
        start, stop = starts[row_index : row_index + 2].tolist()
        fields = next(iter_fields(lines[start:stop], dialect.delimiter))[1]
        if not any(fields):
            keep_mask[row_index] = keep_empty_rows and max(1, len(fields)) == dialect.column_count
            if len(fields) > 1 and not keep_empty_rows:
                warning_lines.setdefault(_EMPTY_LINE, start)
        elif tuple(fields) in dialect.preamble or _is_comment(fields, dialect):
            keep_mask[row_index] = False
        elif lacks_numbers[row_index] and _is_footnote(fields, dialect):
            keep_mask[row_index] = False
            warning_lines.setdefault(_NOTE_LINE, start)
    return keep_mask, warning_lines
