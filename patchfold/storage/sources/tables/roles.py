"""Inference of column roles: a pure function from a sample of each column to a schema.

Each rule reads the multiset of a column's values, so it does not depend on row order or on the file format.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.input_validation import format_names
from patchfold.schema import FEATURE_ROLES, ColumnSchema, Role
from patchfold.storage.sources.tables import value_parsing
from patchfold.storage.sources.tables.arrow_conversion import (
    flatten_vectors,
    is_numeric,
    is_text,
    is_vector_type,
    to_numpy,
)
from patchfold.storage.sources.tables.identifiers import (
    MIN_DISTINCT_VALUES,
    TOLERANCE,
    classify_numbers,
    is_typical,
)

#: The number of values of a text or list column that are examined one by one.
EXAMINED_VALUE_COUNT = 1000
#: The number of distinct words, such as `off`, that a sensor may write in place of a number.
_MAX_STATUS_WORDS = 3
#: A list of up to this length, such as coordinates, is an attribute of its row and not a representation of it.
_MAX_SHORT_LENGTH = 16
_NUMBER = r"[-+]?\d[\d,]*(?:\.\d+)?"
#: A number with a currency sign, a bound or a unit.
_QUANTITY = re.compile(
    rf"[-+]?[$€£¥<>~=(']\s?\"?{_NUMBER}[\")]?|{_NUMBER}(?:\s?[%‰°$€£-]\D?|\s[^\d\s]{{1,6}})"
    r"|[-+]?\d+[.,]\d+(?:[^\d\s]{1,6}|[dD][-+]\d+)"
)
#: The reasons that users are warned of.
EMPTY = "no values"
MIXED = "numbers mixed with words or codes"
DIGITS = "digits stored as text"
AMBIGUOUS_DATES = "dates in which the day or month may come first"


@dataclass(frozen=True)
class ColumnSample:
    """Values of one column, none of them missing."""

    values: pa.Array
    decimal_mark: value_parsing.DecimalMark = value_parsing.POINT
    #: The table has columns that are not text, unlike CSV, so text of digits is a code.
    is_typed: bool = True

    @property
    def is_inconclusive(self) -> bool:
        """Whether these could be the values of a sensor that has not started: none, or a word such as `off`."""
        if not is_text(self.values.type):
            return not len(self.values)
        if not all(map(value_parsing.is_word, self.values[:1].to_pylist())):
            return False
        words = self.values.unique()
        return len(words) <= _MAX_STATUS_WORDS and all(map(value_parsing.is_word, words.to_pylist()))


def decide_role(column: ColumnSchema, role: Role, reason: str) -> ColumnSchema:
    """Return `column` with `role`, and `reason` recorded for it."""
    return replace(column, role=role, reasons={**column.reasons, "role": reason})


def infer_roles(
    samples: Mapping[str, ColumnSample],
    declared: Mapping[str, ColumnSchema],
    feature_columns: Collection[str] | None = None,
) -> dict[str, ColumnSchema]:
    """Return the schema of each column in `samples`, deciding the roles and lengths that `declared` does not.

    If `feature_columns` is not None, only those of the undecided columns become features. Times and structs
    never do.
    """
    columns = {name: declared.get(name, ColumnSchema()) for name in samples}
    undecided = [name for name, column in columns.items() if column.role is None]
    requested = set(feature_columns or ())
    for name, column in columns.items():
        if column.role is None:
            column = decide_role(column, *_classify_column(name, samples[name], name in requested))
        if column.role == "vector" and column.length is None:
            column = replace(column, length=int(np.bincount(_list_lengths(samples[name].values)).argmax()))
        columns[name] = column
    candidates = {name: columns[name] for name in undecided if columns[name].role in FEATURE_ROLES}
    if feature_columns is None:
        selected, reason = _select_features(candidates, samples), "other columns are the features"
    else:
        selected, reason = requested, "not among the selected features"
    has_vector_features = any(
        column.role == "vector" and (name in selected or name not in candidates)
        for name, column in columns.items()
    )
    for name in candidates.keys() - selected:
        is_bulky = has_vector_features and (columns[name].length or 0) > _MAX_SHORT_LENGTH
        columns[name] = decide_role(
            replace(columns[name], length=None), "ignored" if is_bulky else "metadata", reason
        )
    return columns


def _select_features(candidates: Mapping[str, ColumnSchema], samples: Mapping[str, ColumnSample]) -> set[str]:
    """Return all `candidates` but lists of varying length, or else one long vector that outweighs the rest."""
    lengths = {name: column.length for name, column in candidates.items() if column.length}
    ragged = {
        name for name in lengths if not is_typical(_list_lengths(samples[name].values) == lengths[name])
    }
    long_names = [name for name, length in lengths.items() if length > _MAX_SHORT_LENGTH]
    # A long ragged column with no alternative is selected, so that reading it reports the first wrong length.
    long_names = [name for name in long_names if name not in ragged] or long_names[:1]
    if len(long_names) > 1:
        raise PatchfoldError(
            f"The table has several vector columns: {format_names(long_names)}. Choose with `columns`."
        )
    selected = (candidates.keys() - ragged).union(long_names) or set(list(lengths)[:1])
    if long_names and 2 * lengths[long_names[0]] > sum(lengths.get(name, 1) for name in selected):
        return set(long_names)
    return selected


def _list_lengths(values: pa.Array) -> np.ndarray:
    """Return the nonzero lengths of the vectors in `values`, or [0] if there is none."""
    if is_text(values.type):
        values = pa.array(_select_quantiles(values), values.type)
    lengths = flatten_vectors(values)[1]
    return lengths[lengths > 0] if lengths.any() else np.zeros(1, int)


def _select_quantiles(text: pa.Array) -> list[str]:
    """Return up to `EXAMINED_VALUE_COUNT` evenly spaced elements of the sorted `text`."""
    if len(text) > EXAMINED_VALUE_COUNT:
        text = text.take(
            pc.sort_indices(text).take(np.linspace(0, len(text) - 1, EXAMINED_VALUE_COUNT, dtype=int))
        )
    return sorted(text.to_pylist())


def _classify_column(name: str, sample: ColumnSample, is_requested: bool) -> tuple[Role, str]:
    """Return the role that the content of a column implies, and the reason. Requested text is categorical."""
    values, data_type = sample.values, sample.values.type
    role: Role
    if not len(values):
        return ("numeric" if is_requested else "metadata"), EMPTY
    if is_vector_type(data_type):
        return "vector", "lists of numbers"
    if is_numeric(data_type):
        return _classify_array(name, values, pa.types.is_integer(data_type), is_requested)
    if is_text(data_type):
        role, reason = _classify_text(name, sample, is_requested)
    elif pa.types.is_temporal(data_type):
        role, reason = "time", "dates or times"
    else:
        role, reason = (
            "metadata",
            "categories" if pa.types.is_dictionary(data_type) else f"{data_type} values",
        )
    if not is_requested or role in (*FEATURE_ROLES, "time") or pa.types.is_nested(data_type):
        return role, reason
    return "categorical", f"{reason}, selected as a feature"


def _classify_array(
    name: str, values: pa.Array, has_integer_type: bool, is_requested: bool
) -> tuple[Role, str]:
    if is_requested:
        return "numeric", "selected as a feature"
    numbers = to_numpy(values, np.dtype(np.float64))
    return classify_numbers(name, numbers[np.isfinite(numbers)], has_integer_type)


def _classify_text(name: str, sample: ColumnSample, is_requested: bool) -> tuple[Role, str]:
    fields = _select_quantiles(sample.values)
    is_digits = is_typical([field.lstrip("-").isdigit() for field in fields])
    if is_digits and not is_requested:
        padded_lengths = [
            len(field) for field in fields if len(field) > 2 and field[0] == "0" and field.isdigit()
        ]
        if len(padded_lengths) > 1 and is_typical([len(field) == padded_lengths[0] for field in fields]):
            return "id", "codes with leading zeros"
        if sample.is_typed and all(map(value_parsing.is_number, fields)):
            return "metadata", DIGITS
    with suppress(pa.ArrowInvalid):
        numbers = value_parsing.cast_plain_numbers(sample.values, sample.decimal_mark.mark)
        return _classify_array(name, numbers, is_digits, is_requested)
    non_numbers = [
        field for field in fields if not (value_parsing.is_number(field) or value_parsing.is_boolean(field))
    ]
    if 2 * sum(map(value_parsing.is_vector, non_numbers)) > len(fields):
        return "vector", "lists of numbers"
    is_time = value_parsing.can_parse_as(pa.array(fields), pa.timestamp("ns"), sample.decimal_mark)
    if is_time or is_typical([value_parsing.is_date(field) for field in fields]):
        is_ambiguous = is_typical([bool(value_parsing.DAY_OR_MONTH_FIRST.match(field)) for field in fields])
        return "time", AMBIGUOUS_DATES if is_ambiguous else "dates or times"
    if not _is_intended_as_numbers(fields, non_numbers, is_requested):
        return "metadata", MIXED if 2 * len(non_numbers) <= len(fields) else "text"
    numbers = value_parsing.convert_numbers(sample.values, sample.decimal_mark, True)[0]
    return _classify_array(name, numbers, is_digits, is_requested)


def _is_intended_as_numbers(fields: Sequence[str], non_numbers: Sequence[str], is_requested: bool) -> bool:
    """Return whether `fields` are measurements, although `non_numbers` among them are not plain numbers.

    Measurements have many distinct values, and few kinds of stray word. Levels (`1`, `2`, `3+`), ranges (`18-64`)
    and integers among codes (`136A`) are text.
    """
    if len(non_numbers) < min(2, len(fields)):
        return True
    words = Counter(field for field in non_numbers if not _QUANTITY.fullmatch(field))
    quantities = Counter(field for field in fields if field not in words)
    has_codes = sum(count for word, count in words.items() if re.search(r"\d", word)) > 1
    if is_requested and not has_codes and 2 * len(non_numbers) < len(fields):
        return True
    if is_typical([text.isdigit() for text in quantities]):
        # A word that recurs as often as each integer does is one more level.
        level_count = np.median(list(quantities.values()))
        is_level = [
            max(level_count / 2, MIN_DISTINCT_VALUES) <= count < 2 * level_count for count in words.values()
        ]
        if has_codes or any(is_level):
            return False
    has_few_words = len(words) <= _MAX_STATUS_WORDS or (
        not has_codes and words.total() <= TOLERANCE * len(fields)
    )
    fractions = [text for text in quantities.keys() - set(non_numbers) if not text.isdigit()]
    is_diverse = (
        len(quantities) > min(MIN_DISTINCT_VALUES, len(fields) / 2) or len(fractions) > _MAX_STATUS_WORDS
    )
    return has_few_words and is_diverse
