"""Inference of a delimited file's layout from its first lines: delimiter, titles, header and further header lines."""

import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from patchfold.errors import NoRowsError, PatchfoldError, warn
from patchfold.landmark.preprocessing.input_validation import match_names
from patchfold.storage.sources.base import ReadOptions
from patchfold.storage.sources.tables.csv_records import Dialect, iter_fields
from patchfold.storage.sources.tables.text_chunks import normalize_newlines
from patchfold.storage.sources.tables.value_parsing import MISSING, is_date, is_number, is_value, is_word

logger = logging.getLogger("patchfold")

#: The number of lines below `header` that inference needs, if the input has them.
MIN_SAMPLE_LINES = 32
#: Limits of the sample: its lines, the fields of each line that are examined, and about how many in total.
_MAX_LINES, _MAX_LINE_FIELDS, _MAX_FIELDS = 300, 200, 1500
#: The lines that are examined first if the column names are known.
_KNOWN_HEADER_LINES = 10
#: The maximum number of header lines below the column names.
_MAX_SUBHEADER_LINES = 4
#: With fewer columns or rows, a row of data could pass for a numeric header line by chance.
_MIN_AXIS_COLUMNS, _MIN_AXIS_ROWS = 8, 3
_RULE = re.compile(r"[-=\u2013\u2014]{2,}")
_UNIT_CAPTION = re.compile(r".+[(\[].+[)\]]")


class _Line(NamedTuple):
    number: int
    field_count: int
    #: The first _MAX_LINE_FIELDS of `all_fields`.
    fields: list[str]
    all_fields: list[str]


def infer_dialect(
    data: bytes, input_name: str, options: ReadOptions, expected_names: Sequence[str]
) -> Dialect:
    """Infer from the leading `data` what `options` leave unset. The header probably holds `expected_names`."""
    delimiter, lines = _infer_delimiter(normalize_newlines(data), options, expected_names)
    if not lines:
        raise NoRowsError(f"{input_name} is empty.")
    known_header = next((line for line in lines if options.header or _has_names(line, expected_names)), None)
    body = _Body(lines[lines.index(known_header) + 1 :] or [known_header] if known_header else lines)
    header = None if options.header == 0 else known_header or body.find_header(lines, delimiter)
    dialect = Dialect(
        delimiter,
        body.column_count,
        numeric_indices=body.numeric_indices,
        has_leading_words=sum(is_word(row.fields[0]) for row in body.rows) > len(body.rows) / 2,
    )
    if header is None:
        full_lines = [line for line in lines if line.field_count == body.column_count]
        untitled = (line for line in full_lines if any(line.fields[1:]) or not is_word(line.fields[0]))
        return dialect._replace(first_line=next(untitled, full_lines[0]).number)

    axis_lines = body.find_axis_lines(header.number)
    if axis_lines and options.header:
        warn(
            f"Line {axis_lines[0].number} of {input_name} looks like a header line of numbers, but is read as a "
            "row. To skip it, leave out `header`."
        )
        axis_lines = []
    subheaders = list(
        takewhile(
            lambda line: line in axis_lines or body.is_unit_line(line, bool(expected_names)),
            lines[lines.index(header) + 1 :],
        )
    )
    last_number = subheaders[-1].number if 0 < len(subheaders) <= _MAX_SUBHEADER_LINES else header.number
    if last_number > header.number or (body.numeric_indices and header is body.rows[0] and not known_header):
        content = "header lines of numbers" if axis_lines else "units"
        skipped = f", and the lines up to {last_number} as {content}, which are skipped"
        (logger.info if known_header else warn)(
            f"Line {header.number} of {input_name} is taken as its header"
            f"{skipped if last_number > header.number else ''}. If it is not, set `header`."
        )

    first_name, *names = header.all_fields
    if not (first_name == "#" and delimiter == " " and names):  # NumPy writes its header as a comment
        names = [first_name.removeprefix("# "), *names]
    rows = [line for line in body.rows if line.number > last_number]
    if rows and len(names) == body.column_count - 1 and _has_row_names(rows, data, delimiter):
        names = ["", *names]
    if any(any(line.all_fields[len(names) :]) for line in rows):
        raise PatchfoldError(
            f"Line {header.number} of {input_name} names {len(names)} columns, but the rows have "
            f"{body.column_count} cells. Name every column, and quote numbers that have decimal commas; or set "
            "`header` or `delimiter`."
        )
    names += [""] * (body.column_count - len(names) if rows else 0)
    # Among rows of integers, one that equals a header such as `0,1,2` is data and not a repetition of it.
    has_integer_rows = any(map(_is_integer_line, rows))
    preamble = frozenset(
        tuple(line.all_fields)
        for line in lines
        if line.number <= last_number
        and not (_is_rule(line) or (has_integer_rows and _is_integer_line(line)))
    )
    return dialect._replace(
        column_count=len(names),
        header=names,
        first_line=last_number + 1,
        preamble=preamble,
        numeric_indices=body.numeric_indices if rows else (),
    )


def _infer_delimiter(
    data: bytes, options: ReadOptions, expected_names: Sequence[str]
) -> tuple[str, list[_Line]]:
    """Return the delimiter that splits `data` best, and the first lines split by it."""
    for line_count in (_KNOWN_HEADER_LINES, _MAX_LINES) if expected_names else (_MAX_LINES,):
        sample = list(islice(io.BytesIO(data), (options.header or 0) + line_count))
        delimiters = options.delimiter or [
            delimiter
            for delimiter in "\t;|, "
            if delimiter == "," or any(delimiter.encode() in line for line in sample)
        ]
        trials = {delimiter: _split_lines(sample, delimiter, options.header or 1) for delimiter in delimiters}
        matching = [
            delimiter
            for delimiter, lines in trials.items()
            if any(_has_names(line, expected_names) for line in lines[:3])
        ]
        if matching:
            break
    best = max(
        matching or trials,
        key=lambda delimiter: (
            _Body(trials[delimiter]).score_delimiter(delimiter) if trials[delimiter] else (1, 0)
        ),
    )
    return best, trials[best]


def _split_lines(sample: list[bytes], delimiter: str, first_number: int) -> list[_Line]:
    """Return the first non-empty lines of `sample` from the line number `first_number` on."""
    lines, field_count, value_line_count = [], 0, 0
    for line_index, all_fields in iter_fields(sample, delimiter):
        if line_index + 1 >= first_number and any(fields := all_fields[:_MAX_LINE_FIELDS]):
            lines.append(_Line(line_index + 1, len(all_fields), fields, all_fields))
            field_count += len(fields)
            value_line_count += any(map(is_value, fields))
            if field_count >= _MAX_FIELDS * (4 if value_line_count < 8 else 1):
                break
    return lines


class _Body:
    """The lines that are probably rows: they hold a value and have the most common field count."""

    def __init__(self, lines: list[_Line]) -> None:
        self._lines = lines
        lines = [line for line in lines if not line.fields[0].startswith("#")] or lines
        value_lines = [line for line in lines if any(map(is_value, line.fields))]
        if not value_lines or 5 * len(value_lines) < len(lines) - 30:
            value_lines = lines
        self.column_count = Counter(line.field_count for line in reversed(value_lines)).most_common(1)[0][0]
        self.rows = [line for line in value_lines if line.field_count == self.column_count]
        columns = list(zip(*(line.fields for line in self.rows), strict=True))
        self._value_counts = [sum(map(is_value, column)) for column in columns]
        self.numeric_indices = [
            index
            for index, column in enumerate(columns)
            if self._value_counts[index] >= max(1, sum(map(is_word, column[1:])))
        ]

    def score_delimiter(self, delimiter: str) -> tuple[float, float]:
        """Return the fraction of lines with `column_count` fields, and the fraction of fields that are values."""
        if self.column_count == 1 or (delimiter == " " and 2 * sum(self._value_counts) < len(self.rows)):
            return 0, delimiter == ","
        regular_count = sum(line.field_count == self.column_count for line in self._lines)
        return regular_count / len(self._lines), sum(self._value_counts) / len(self._value_counts) / len(
            self.rows
        )

    def _count_matches(self, predicate: Callable[[str], bool], line: _Line) -> int:
        """Count the fields of `line` in numeric columns that satisfy `predicate`."""
        return sum(
            predicate(line.fields[index]) for index in self.numeric_indices if index < len(line.fields)
        )

    def _is_row(self, line: _Line) -> bool:
        name_count = self._count_matches(_is_name, line)
        return line.field_count == self.column_count and self._count_matches(is_value, line) >= max(
            1, name_count
        )

    def is_unit_line(self, line: _Line, expects_numbers: bool) -> bool:
        """Return True if `line` has names in the numeric columns, no date, and no word in common with the rows."""
        has_names = self._count_matches(_is_name, line) > self._count_matches(is_value, line)
        if expects_numbers and not self.numeric_indices:  # a log that has no rows yet
            has_names = 2 * sum(map(_is_name, line.fields)) > sum(map(bool, line.fields))
        shares_word = any(
            field == row_field and is_word(field)
            for row in self.rows
            if row.fields != line.fields
            for field, row_field in zip(line.fields, row.fields, strict=False)
        )
        return _is_rule(line) or (has_names and not shares_word and not any(map(is_date, line.fields)))

    def find_axis_lines(self, header_number: int) -> list[_Line]:
        """Return the first rows after line `header_number` if they describe the columns, as wavelengths do."""
        rows = [line for line in self.rows if line.number > header_number]
        if len(self.numeric_indices) < _MIN_AXIS_COLUMNS:
            return []
        values = np.array([[_to_float(row.fields[index]) for index in self.numeric_indices] for row in rows])
        for count in range(min(_MAX_SUBHEADER_LINES, len(rows) - _MIN_AXIS_ROWS), 0, -1):
            captions = [row.fields[0] for row in rows[count:]]
            if all(
                _is_axis(values[index], values[count:], _is_caption(rows[index].fields[0], captions))
                for index in range(count)
            ):
                return rows[:count]
        return []

    def find_header(self, lines: list[_Line], delimiter: str) -> _Line | None:
        def rank_line(line: _Line) -> tuple[bool, int]:
            """Rank titles low for their field count, and units for their repeated or empty fields."""
            extra_fields = line.fields[self.column_count + (delimiter == " ") :]
            has_column_count = self.column_count - 1 <= line.field_count and not any(extra_fields)
            names = set(filter(_is_name, line.fields[line.field_count >= self.column_count :]))
            return has_column_count, len(names) if self.column_count > 1 else line.number

        candidates = [
            line
            for line in takewhile(lambda line: not self._is_row(line), lines)
            if not _is_rule(line)
            and self._count_matches(_is_name, line)
            and (self.column_count == 1 or any(line.fields[1:]))
        ]
        if candidates:
            return max(candidates, key=rank_line)
        is_header = (
            not self.numeric_indices
            or _has_numeric_names([line.fields for line in self.rows], self.numeric_indices)
            or self.find_axis_lines(0)
        )
        return self.rows[0] if is_header else None


def _to_float(field: str) -> float:
    try:
        return float(field.replace(",", "."))
    except ValueError:
        return np.nan


def _is_caption(field: str, row_labels: list[str]) -> bool:
    """Return True if `field` is empty or ends in a bracketed unit, and none of `row_labels` is."""
    is_caption, *is_label_caption = (
        not text or _UNIT_CAPTION.fullmatch(text) for text in (field, *row_labels)
    )
    return bool(is_caption) and not any(is_label_caption)


def _is_axis(values: np.ndarray, rows: np.ndarray, has_caption: bool) -> bool:
    """Return True if two independent signs show that `values`, of shape (n_columns,), are not one of `rows`.

    The signs are a caption, values outside the range of `rows`, a strict order that no row has, and even spacing.
    """
    is_present = np.isfinite(values)
    values, rows = values[is_present], rows[:, is_present]
    if len(values) < _MIN_AXIS_COLUMNS:
        return False
    steps, row_steps = np.diff(values), np.diff(rows)
    low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
    is_outside = np.mean(np.maximum(low - values, values - high) > high - low) > 0.5
    is_ordered = any(
        (sign * steps > 0).all() and (np.mean(sign * row_steps > 0, axis=1) < 0.9).all() for sign in (1, -1)
    )
    is_even = is_ordered and np.allclose(steps, np.median(steps), rtol=0.25, atol=0)
    return sum(map(bool, (has_caption, is_outside, is_ordered, is_even))) >= 2


def _has_names(line: _Line, expected_names: Sequence[str]) -> bool:
    """Return True if `line` holds most of the first _MAX_LINE_FIELDS `expected_names`."""
    indices = match_names(expected_names[:_MAX_LINE_FIELDS], line.fields)
    return sum(index >= 0 and _is_name(line.fields[index]) for index in indices) > len(indices) // 2


def _is_name(field: str) -> bool:
    return field not in MISSING and not is_value(field)


def _is_integer_line(line: _Line) -> bool:
    return all(map(str.isdigit, line.fields))


def _is_rule(line: _Line) -> bool:
    """Return True if `line` holds only dashes, as an underline or in place of units."""
    return bool(_RULE.fullmatch("".join(line.fields)))


def _has_row_names(rows: list[_Line], data: bytes, delimiter: str) -> bool:
    """Return True if `rows` start with unique names that the header omits, as R's `write.table` writes them."""
    names = [line.fields[0] for line in rows]
    is_quoted = all(f'"{name}"{delimiter}'.encode() in data for name in names)
    steps = {high - low for low, high in pairwise(map(int, names))} if all(map(str.isdecimal, names)) else {0}
    # Between commas, an increasing number could be the integer part of one with a decimal comma.
    is_counter = steps == {1} if delimiter == "," else min(steps, default=1) > 0
    is_name = is_quoted or is_counter or all(map(_is_name, names))
    return is_name and len(set(names)) == len(names) and any(line.fields[-1] for line in rows)


def _has_numeric_names(rows: list[list[str]], numeric_indices: list[int]) -> bool:
    """Return True if the first of `rows` is a header of numbers: 0, 1, 2..., wavelengths, or `id,2023,2024`."""
    first, *later = (
        [row[index].replace(",", ".") for index in numeric_indices if is_number(row[index])] for row in rows
    )
    try:
        is_increasing = [
            all(low < high for low, high in pairwise(map(float, row))) for row in (first, *later)
        ]
    except ValueError:
        return False
    if not (first and any(later) and is_increasing[0]):
        return False
    is_integer, only_first_increases = all(map(str.isdigit, first)), not any(is_increasing[1:])
    decimal_fraction = sum("." in field for row in later for field in row) / sum(map(len, later))
    columns = zip(*rows, strict=True)
    if is_integer and any(is_word(name) and not any(map(is_word, fields)) for name, *fields in columns):
        return True
    if first == list(map(str, range(len(first)))):  # pandas' default column names
        return decimal_fraction > 0 or not rows[0][0] or (len(first) > 3 and only_first_increases)
    if is_integer and len(rows[0]) > 2 and len(first) > 1 and decimal_fraction > 0.9:
        return True
    return len(first) >= 10 and only_first_increases
