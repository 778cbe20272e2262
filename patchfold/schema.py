"""The schema of an input: every decision about how its values are read, as one record that users can edit.

A field that is None is undecided. Inference fills in such fields and never changes the others.
"""

import json
import math
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self, get_args

from patchfold.errors import UsageError

#: The first three are embedded. The next four are copied to the output, and `ignored` is not read.
type Role = Literal["numeric", "categorical", "vector", "id", "time", "label", "metadata", "ignored"]

FEATURE_ROLES = ("numeric", "categorical", "vector")
NORMALIZATIONS = ("none", "counts", "hellinger", "residuals")
#: The scales among which `scale="auto"` selects.
AUTO_SCALES = ("mixed-units", "shared-unit", "sparse", "normalized")
SCALES = ("standard", "center", "none", *AUTO_SCALES)
COLUMN_SCALES = ("standard", "center", "peers")
_SECTIONS = ("columns", "features")


@dataclass(frozen=True)
class ColumnSchema:
    """The decisions about one column."""

    role: Role | None = None
    #: The number of elements of a vector column.
    length: int | None = None
    #: The values of a categorical column, as text.
    categories: tuple[str, ...] | None = None
    #: The numbers that denote a missing value in this column, in place of the schema's.
    missing_values: tuple[float, ...] | None = None
    #: Whether inference found `missing_values`. Such a code is imputed, and never leaves a row without coordinates.
    detected: bool | None = None
    #: One of `COLUMN_SCALES`, in place of the schema's `scale`.
    scale: str | None = None
    #: The number of consecutive rows in a sliding window. Each feature is repeated for each, oldest first.
    window: int | None = None
    #: Why inference decided as it did, by field name.
    reasons: Mapping[str, str] = field(default_factory=dict, compare=False)

    def list_feature_names(self, name: str) -> list[str]:
        """Return the names of the features that this column yields when it is called `name`.

        A categorical column is one-hot encoded, with a last indicator for any value outside `categories`.
        """
        if self.role == "vector":
            names = [f"{name}[{index}]" for index in range(self.length or 0)]
        elif self.role == "categorical":
            names = [*(f"{name}={category}" for category in self.categories or ()), f"{name} (unseen)"]
        else:
            names = [name] if self.role == "numeric" else []
        if not self.window:
            return names
        return [f"{feature}@{lag}" for feature in names for lag in range(1 - self.window, 1)]


@dataclass(frozen=True)
class Schema:
    """The decisions about an input. `str(schema)` is TOML that `schema=` reads back.

    Attributes
    ----------
    columns : mapping of str to ColumnSchema
        A table's columns. The features are those of `columns`, in order.
    feature_dim : str or int
        The dimension that holds the features.
    missing_values : tuple of float
        The missing-value codes of the features that have none of their own.
    normalize : str
        The row normalization.
    scale : str
        The scaling of the features that have none of their own.
    features : mapping of str to ColumnSchema
        Decisions about single features of an array or a vector column, by name or by indices such as `0-9,12`.
    reasons : mapping of str to str
        Why inference decided as it did, by field name.

    Examples
    --------
    >>> print(pf.Schema.from_json({"missing_values": [-999], "columns": {"site": {"role": "categorical"}}}))
    missing_values = [-999]
    <BLANKLINE>
    [columns]
    site = { role = "categorical" }
    """

    columns: Mapping[str, ColumnSchema] = field(default_factory=dict)
    feature_dim: str | int | None = None
    missing_values: tuple[float, ...] | None = None
    normalize: str | None = None
    scale: str | None = None
    features: Mapping[str, ColumnSchema] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def from_json(cls, document: Any) -> Self:
        """Return the schema that the mapping `document` describes, or raise UsageError for an invalid entry."""
        values = _parse_fields(cls, document, "the schema", SCALES)
        for section in values.keys() & _SECTIONS:
            values[section] = {
                str(name): _parse_column(entry, f"{section}.{name}")
                for name, entry in values[section].items()
            }
        return cls(**values)

    def to_json(self, with_reasons: bool = True) -> dict[str, Any]:
        """Return the decided fields as JSON values."""
        return _to_json(self, with_reasons)

    def __str__(self) -> str:
        return "\n".join(_format_toml(self.to_json())).lstrip()


def load_schema(schema: Any = None, missing_values: Any = None) -> Schema | None:
    """Return the schema that the public parameters `schema` and `missing_values` declare, or None if both are None."""
    if isinstance(schema, str | os.PathLike):
        try:
            text = Path(schema).expanduser().read_text(encoding="utf-8-sig")
            schema = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"Cannot read the schema {os.fspath(schema)}: {error}. "
                'Pass a TOML or JSON file such as "patchfold schema INPUT" prints.'
            ) from error
    if schema is not None:
        schema = Schema.from_json(schema.to_json() if isinstance(schema, Schema) else schema)
    if missing_values is None:
        return schema
    schema = schema or Schema()
    sections: dict[str, Any] = {
        section: {
            name: replace(column, missing_values=None, detected=None) if column.detected else column
            for name, column in getattr(schema, section).items()
        }
        for section in _SECTIONS
    }
    return replace(schema, missing_values=_parse_codes(missing_values, "`missing_values`"), **sections)


def _parse_column(entry: Any, path: str) -> ColumnSchema:
    """Return the validated column that `entry` describes: a record, a mapping, or a role alone."""
    if isinstance(entry, ColumnSchema):
        entry = _to_json(entry, with_reasons=True)
    entry = {"role": entry} if isinstance(entry, str) else entry
    column = ColumnSchema(**_parse_fields(ColumnSchema, entry, f"{path} of the schema", COLUMN_SCALES))
    if path.startswith("features") and column.role:
        raise UsageError(f"{path} of the schema has a role, which only a table's columns have. Remove it.")
    if column.role == "categorical" and (column.missing_values or column.scale):
        raise UsageError(
            f"{path} of the schema is categorical, so it takes neither missing_values nor scale. Remove them."
        )
    return column


def _parse_fields(record_type: type, document: Any, path: str, scales: Collection[str]) -> dict[str, Any]:
    """Return the validated entries of `document` as keyword arguments of `record_type`. `path` names it in errors."""
    if not isinstance(document, Mapping):
        raise UsageError(f"Expected a mapping of keys to values as {path}, not {document!r:.80}.")
    names = [record_field.name for record_field in fields(record_type)]
    choices = {"role": get_args(Role.__value__), "normalize": NORMALIZATIONS, "scale": scales}
    values = {}
    for name, value in document.items():
        expected = None
        match name:
            case _ if name not in names:
                raise UsageError(f"Unknown key {name!r} in {path}. The keys are {', '.join(names)}.")
            case _ if value is None:
                continue
            case "role" | "normalize" | "scale" if not isinstance(value, str) or value not in choices[name]:
                expected = f"one of {', '.join(choices[name])}"
            case "length" | "window" if type(value) is not int or value < 1:
                expected = "a positive integer"
            case "feature_dim" if type(value) not in (str, int):
                expected = "a dimension's name or index"
            case "detected" if not isinstance(value, bool):
                expected = "true or false"
            case "columns" | "features" | "reasons" if not isinstance(value, Mapping):
                expected = "a mapping by name"
            case "categories":
                if isinstance(value, list | tuple) and all(type(item) in (str, int) for item in value):
                    value = tuple(dict.fromkeys(map(str, value)))
                else:
                    expected = "a list of strings"
            case "missing_values":
                value = _parse_codes(value, f"missing_values in {path}")
        if expected:
            raise UsageError(f"{name} in {path} must be {expected}, not {value!r:.80}.")
        values[name] = value
    return values


def _parse_codes(codes: Any, name: str) -> tuple[float, ...]:
    """Return the sorted finite numbers of `codes`, a number or a collection. NaN and infinity are always missing."""
    codes = codes.tolist() if hasattr(codes, "tolist") else codes
    items = codes if isinstance(codes, Collection) and not isinstance(codes, str) else [codes]
    if not all(isinstance(code, Real) and not isinstance(code, bool) for code in items):
        raise UsageError(f"{name} must be a list of numbers, such as [-999], not {codes!r:.80}.")
    return tuple(
        sorted(
            {
                int(code) if isinstance(code, Integral) else float(code)
                for code in items
                if math.isfinite(code)
            }
        )
    )


def _to_json(record: Schema | ColumnSchema, with_reasons: bool) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for name, value in vars(record).items():
        if value is None or value == {} or (name == "reasons" and not with_reasons):
            continue
        if name in _SECTIONS:
            value = {
                key: _to_json(entry, with_reasons) if isinstance(entry, ColumnSchema) else entry
                for key, entry in value.items()
            }
        document[name] = list(value) if isinstance(value, tuple) else value
    return document


def _format_toml(document: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines of the JSON `document` of a schema as TOML, with the reasons as comments."""

    def format_value(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")

    def format_comment(*reasons: str) -> str:
        text = "".join(char if char.isprintable() else " " for char in "; ".join(reasons))
        return f"  # {text}" if text else ""

    for name, value in document.items():
        if name not in (*_SECTIONS, "reasons"):
            yield f"{name} = {format_value(value)}{format_comment(document.get('reasons', {}).get(name, ''))}"
    for section in filter(document.__contains__, _SECTIONS):
        yield f"\n[{section}]"
        for name, entry in document[section].items():
            key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else format_value(name)
            pairs = ", ".join(f"{item} = {format_value(entry[item])}" for item in entry if item != "reasons")
            yield f"{key} = {{ {pairs} }}{format_comment(*entry.get('reasons', {}).values())}"
