"""Dataclasses that serialize to arrays and JSON, so that loading a store never unpickles."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np

from patchfold.errors import PatchfoldError


class Stored:
    """A dataclass of arrays, JSON values and other such records. Its `kind` and field names are the store format.

    A field whose metadata has the key "stored" is saved under that name.
    """

    kind: ClassVar[str]
    #: The record types that it may contain, at any depth.
    nested_types: ClassVar[tuple[type[Stored], ...]] = ()

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind = kind

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fields only: a cached attribute may be specific to this CPU, such as padded to its SIMD width."""
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def to_state(self, prefix: str = "") -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the arrays by dotted name, and the other fields as JSON values."""
        arrays: dict[str, np.ndarray] = {}
        attributes: dict[str, Any] = {"kind": self.kind}
        for field in fields(self):  # type: ignore[arg-type]
            name = field.metadata.get("stored", field.name)
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                arrays[prefix + name] = value
            elif isinstance(value, Stored):
                nested_arrays, attributes[name] = value.to_state(f"{prefix}{name}.")
                arrays.update(nested_arrays)
            else:
                attributes[name] = value.item() if isinstance(value, np.generic) else value
        return arrays, attributes

    @classmethod
    def from_state(cls, arrays: Mapping[str, np.ndarray], attributes: Mapping[str, Any]) -> Any:
        """Rebuild a record from the result of `to_state`."""
        return _restore_record(
            {record_type.kind: record_type for record_type in (cls, *cls.nested_types)},
            arrays,
            attributes,
            "",
        )


def _restore_record(
    types_by_kind: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    attributes: Mapping[str, Any],
    prefix: str,
) -> Any:
    record_type = types_by_kind.get(attributes["kind"])
    if record_type is None:
        raise PatchfoldError(
            f"The model has a part of unknown kind {attributes['kind']!r}. Upgrade patchfold."
        )
    values: dict[str, Any] = {}
    for field in fields(record_type):
        name = field.metadata.get("stored", field.name)
        if prefix + name in arrays:
            values[field.name] = arrays[prefix + name]
        elif isinstance(attributes.get(name), Mapping) and "kind" in attributes[name]:
            values[field.name] = _restore_record(types_by_kind, arrays, attributes[name], f"{prefix}{name}.")
        elif name in attributes:
            values[field.name] = attributes[name]
    return record_type(**values)
