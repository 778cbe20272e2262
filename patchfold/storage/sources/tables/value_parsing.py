"""Parsing of numbers, vectors, timestamps and missing values from text fields."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

_DASHES = ("-", "--", "---", "\u2013", "\u2014")
_WORDS = ("NA", "N/A", "n.a.", "NaN", "-nan", "NaT", "null", "None", "nil", "missing", "<NA>", "(null)")
_SPREADSHEET_ERRORS = ("#N/A", "#NV", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!")
#: The fields that denote a missing value among numbers or timestamps.
MISSING = frozenset(
    variant
    for word in ("", "?", ".", "\\N", *_DASHES, *_WORDS, *_SPREADSHEET_ERRORS)
    for variant in (word, word.lower(), word.upper(), word.title())
)
#: The fields that denote a missing label. "-", "None" and "Na" are valid class names.
_MISSING_LABELS = ("NA", "N/A", "n/a", "NaN", "nan", "<NA>", "#N/A", "NULL", "null")
_GROUP_SEPARATORS = " '\u2019\u00a0\u202f"


def _build_number_pattern(decimal_mark: str, thousands_separator: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{thousands_separator}{_GROUP_SEPARATORS}][0-9]{{3}})+"
    digits = f"(?:(?:[0-9]+|{grouped})(?:[{decimal_mark}][0-9]+)?|[0-9]+[.]|[{decimal_mark}][0-9]+)"
    return f"^[-+\u2212]?(?:{digits}(?:[eE][-+]?[0-9]+)?|(?i:inf|infinity))$"


_NUMBER_PATTERN_BY_MARK = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}
_POINT_NUMBER, _COMMA_NUMBER = map(re.compile, _NUMBER_PATTERN_BY_MARK.values())
_IP_ADDRESS = re.compile(r"(?:\d{1,3}\.){3}\d{1,3}")
_DATE_FORMATS = (
    *("%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y"),
    *("%b %d, %Y", "%d %B %Y", "%B %d, %Y", "%Y-%m-%d"),
)
_TIME_FORMATS = ("", " %H:%M:%S", " %H:%M", "T%H:%M:%S", " %I:%M:%S %p", " %I:%M %p")
_DATE_PREFIX = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}(\b|T\d)|\d{1,2}:\d\d")
DAY_OR_MONTH_FIRST = re.compile(r"\d\d?([-/])\d\d?\1\d{2,4}\b")
_BOOLEANS = {"1": ("true", "True", "TRUE"), "0": ("false", "False", "FALSE")}
_ELEMENT = r"(?:(?:np|numpy)\.\w+\()?(?:[-+]?(?:\.?\d[\d.]*(?:[eE][-+]?\d+)?|inf)|nan|NaN|None|null)\)?"
_LIST = rf"\[[\[\s]*{_ELEMENT}[,\s]+{_ELEMENT}(?:[,\s\]].*)?\]"
#: A tuple needs Python's space after the comma, since (1,234) is a negative amount.
_VECTOR = re.compile(
    rf"{_LIST}|(?:array|tensor)\({_LIST}.*\)|\{{\s*{_ELEMENT}[,\s]+{_ELEMENT}(?:[,\s].*)?\}}"
    rf"|\({_ELEMENT},\s+{_ELEMENT}(?:,.*)?\)",
    re.DOTALL,
)
#: The constructor calls and keyword arguments of a repr.
_REPR_SYNTAX = r"(?s)[a-z][\w.]*\(|,\s*[a-z_]+=.*$"
#: Arrow's cast fails only after it has tried every element, so a prefix of this length is cast first.
_PROBE_LENGTH = 200


def is_number(field: str) -> bool:
    return bool(
        _POINT_NUMBER.match(field) or (_COMMA_NUMBER.match(field) and not _IP_ADDRESS.fullmatch(field))
    )


def is_boolean(field: str) -> bool:
    return field in _BOOLEANS["1"] or field in _BOOLEANS["0"]


def is_vector(field: str) -> bool:
    """Return True if `field` is a sequence of numbers as JSON, Python, NumPy, PyTorch or PostgreSQL writes one."""
    return bool(_VECTOR.fullmatch(field))


def is_value(field: str) -> bool:
    """Return True if `field` is a number, a boolean or a vector."""
    return is_number(field) or is_boolean(field) or is_vector(field)


def is_date(field: str) -> bool:
    return bool(_DATE_PREFIX.match(field))


def is_word(field: str) -> bool:
    return field not in MISSING and not is_value(field) and not is_date(field)


class DecimalMark(NamedTuple):
    """A table's decimal mark. It applies only to ambiguous fields, such as 1,234."""

    mark: str | None
    #: Whether unambiguous fields confirm the mark. If not, no ambiguous field is read as grouped in thousands.
    proven: bool

    @classmethod
    def from_columns(cls, columns: Sequence[Sequence[str]], comma_locale: bool) -> DecimalMark:
        """Infer the mark from the fields of `columns`. `comma_locale` means that a comma is as likely as a point."""
        marked = [field for fields in columns for field in fields if "." in field or "," in field]
        has_point = any(_POINT_NUMBER.match(field) and not _COMMA_NUMBER.match(field) for field in marked)
        has_comma = any(
            _COMMA_NUMBER.match(field) and not _POINT_NUMBER.match(field) and is_number(field)
            for field in marked
            if "," in field or field.count(".") > 1
        )
        if has_point != has_comma or not comma_locale:
            return cls("," if has_comma and not has_point else ".", has_point != has_comma)
        # A mark is decimal if every number of its column has it. Beside a 999, it may group thousands.
        column_marks = [{field[-4:-3] for field in fields if is_number(field)} for fields in columns]
        candidates = {
            mark if len(marks) == 1 else None for marks in column_marks for mark in marks & set(".,")
        }
        return cls(candidates.pop() if len(candidates) == 1 else None, False)


POINT = DecimalMark(".", proven=True)


def list_present_values(text: pa.Array) -> list[str]:
    """Return the trimmed fields of `text` that are not missing."""
    trimmed = (field.strip() for field in text.to_pylist() if field)
    return [field for field in trimmed if field not in MISSING]


@cache
def _get_missing_array() -> pa.Array:
    return pa.array(MISSING)


def mask_missing(text: pa.Array) -> pa.Array:
    """Return `text` trimmed, with null for each field in MISSING."""
    trimmed = pc.utf8_trim_whitespace(text.cast(pa.string()))
    return pc.if_else(pc.is_in(trimmed, _get_missing_array()), None, trimmed)


def to_labels(text: pa.Array) -> pa.Array:
    """Return `text` with an empty string wherever R, pandas or a spreadsheet wrote a missing label."""
    return pc.if_else(pc.is_in(text, pa.array(_MISSING_LABELS, text.type)), "", text)


def split_vectors(text: pa.Array) -> pa.Array:
    """Split fields such as `[0.1, 0.2]` into lists of text, null if missing or empty. Nested lists are flattened."""
    elements = pc.utf8_trim(mask_missing(text), "[]{}() \n")
    data = b"".join(elements.buffers()[2:])
    if b"(" in data:
        elements = pc.replace_substring_regex(elements, _REPR_SYNTAX, "")
    for separator in ",[]()":
        if separator.encode() in data:
            elements = pc.replace_substring(elements, separator, " ")
    elements = pc.ascii_trim_whitespace(elements)
    return pc.ascii_split_whitespace(pc.if_else(pc.equal(elements, ""), None, elements))


def cast_plain_numbers(fields: pa.Array, mark: str | None) -> pa.Array:
    """Cast `fields` to float64. Raise ArrowInvalid unless each is a number without thousands separators."""
    if mark != ".":
        fields = pc.replace_substring(pc.replace_substring(fields, ".", "x"), ",", "." if mark else "x")
    if len(fields) > _PROBE_LENGTH:
        fields[:_PROBE_LENGTH].cast(pa.float64())
    return fields.cast(pa.float64())


def convert_numbers(
    text: pa.Array, decimal: DecimalMark, words_are_missing: bool
) -> tuple[pa.Array, list[int]]:
    """Return `text` as float64, null where it holds no number, and the indices of the invalid fields."""
    with suppress(pa.ArrowInvalid):
        return cast_plain_numbers(text, decimal.mark), []
    fields = mask_missing(text)
    for digit, words in _BOOLEANS.items():
        if (matches := pc.is_in(fields, pa.array(words))).true_count:
            fields = pc.if_else(matches, digit, fields)
    with suppress(pa.ArrowInvalid):
        return cast_plain_numbers(fields, decimal.mark), []
    numbers = pa.nulls(len(fields), pa.float64())
    is_valid = {mark: pc.match_substring_regex(fields, _NUMBER_PATTERN_BY_MARK[mark]) for mark in ".,"}
    for mark, separator in (".,", ",."):
        is_grouped = pc.match_substring(fields, separator)
        is_ambiguous = is_valid[separator]
        if mark == decimal.mark:
            is_ambiguous = pc.and_(pc.and_(is_ambiguous, is_grouped), not decimal.proven)
        is_unmarked = pc.invert(pc.or_(is_grouped, pc.match_substring(fields, mark)))
        accepted = pc.if_else(
            pc.and_(is_valid[mark], pc.or_(is_unmarked, pc.invert(is_ambiguous))), fields, None
        )
        plain = pc.replace_substring_regex(accepted, f"[{separator}{_GROUP_SEPARATORS}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, mark, "."), "\u2212", "-")
        numbers = pc.coalesce(numbers, plain.cast(pa.float64()))
    is_content = pc.match_substring_regex(fields, "[0-9]" if words_are_missing else ".")
    return numbers, pc.indices_nonzero(pc.and_(numbers.is_null(), is_content)).to_pylist()


def parse_times(text: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Return `text` as timestamps, in UTC if they have a zone. Raise ArrowInvalid unless all are unambiguous.

    01/02/2024 is never parsed, even beside 13/02/2024, so that a column's type does not depend on its dates.
    """
    fields = mask_missing(text)
    first = next(iter(fields.drop_null()[:1].to_pylist()), None)
    if first is None:
        return pa.nulls(len(fields), data_type)
    if re.match(r"\d{4}-\d\d-\d\d", first):
        has_zone = re.search(r":\d\d.*(Z|[-+]\d\d(:?\d\d)?)$", first)
        for unit in ("us", "ns"):
            with suppress(pa.ArrowInvalid):
                return fields.cast(pa.timestamp(unit, "UTC" if has_zone else None)).cast(data_type)
    if re.search(r"\d{4}[-/]\d|[-. ]\d{4}\b", first) and not is_number(first):  # trying every format is slow
        for time_format in (date + time for date in _DATE_FORMATS for time in _TIME_FORMATS):
            try:
                datetime.strptime(first, time_format)
            except ValueError:
                continue
            return pc.strptime(fields, time_format, data_type.unit)
    raise pa.ArrowInvalid(f"{first!r} is not a time")


def parse_as(text: pa.Array, data_type: pa.DataType, decimal: DecimalMark) -> pa.Array:
    """Convert metadata `text` to integers, floats or timestamps. Raise ArrowInvalid if a value would change."""
    if pa.types.is_timestamp(data_type):
        return parse_times(text, data_type)
    fields = mask_missing(text)
    max_digits = 19 if data_type == pa.int64() else 15
    if pc.any(pc.match_substring_regex(fields, f"^(0[0-9x]|[+]|-?[0-9]{{{max_digits + 1},}}$)")).as_py():
        raise pa.ArrowInvalid(f"a field has a leading zero, a plus sign or more than {max_digits} digits")
    if data_type == pa.int64():
        if fields.null_count:
            raise pa.ArrowInvalid("int64 cannot hold a missing value")
        return fields.cast(data_type)
    return cast_plain_numbers(fields, decimal.mark)


def can_parse_as(text: pa.Array, data_type: pa.DataType, decimal: DecimalMark) -> bool:
    try:
        for fields in (text[:4], text):
            parse_as(fields, data_type, decimal)
    except pa.ArrowInvalid:
        return False
    return True


#: The types that a metadata column of text may take, in order of preference.
METADATA_TYPES = {
    pa.int64(): "i8",
    pa.float64(): "f8",
    pa.timestamp("us"): "M8[us]",
    pa.timestamp("ns"): "M8[ns]",
}


def infer_type(text: pa.Array, decimal: DecimalMark) -> pa.DataType | None:
    """Return the first of `METADATA_TYPES` that can hold `text`. Return None if none can, or it has no value."""
    if mask_missing(text).null_count == len(text):
        return None
    return next((data_type for data_type in METADATA_TYPES if can_parse_as(text, data_type, decimal)), None)
