"""The root attributes of a store as a typed record. docs/store.md describes each attribute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from patchfold.storage.store.migration import FORMAT_VERSION, migrate_attributes

#: The output arrays that every store has.
CORE_OUTPUTS = ("embedding", "novelty", "status", "model_version")


@dataclass(frozen=True)
class Attributes:
    """Each field's name is its key in the root document, and its default applies when the key is absent."""

    patchfold_format: int = FORMAT_VERSION  #: the format of `document`; the other fields have the current one
    finished: bool = False

    # The run that created the store
    command: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    sources: list[dict[str, Any]] = field(default_factory=list)
    read_options: dict[str, Any] = field(default_factory=dict)
    #: The feature dimension of the input if `read_options` names none. None means that it is inferred.
    default_feature_dim: int | None = None
    label_column: str | None = None
    labels_file: str | None = None
    n_features: int = 0
    feature_names: list[str] | None = None
    grid_fingerprint: str | None = None
    model_fingerprint: str | None = None
    with_model: bool = False
    #: The number of rows that a refit transformed into this store, or of its initial windows.
    rows: int | None = None
    #: From a refit: the last revision of the original store that updated or deleted rows, if any did.
    source_revision: int | None = None
    alignment: dict[str, Any] | None = None
    pairs_fingerprint: str | None = None

    # Contents
    #: Array names by output name, and by the input name of each metadata column.
    outputs: dict[str, str] = field(default_factory=lambda: {name: name for name in CORE_OUTPUTS})
    columns: dict[str, str] = field(default_factory=dict)
    no_data_rows: int = 0
    deleted_rows: int = 0
    #: The revision that wrote each state file, by name.
    state_files: dict[str, int] = field(default_factory=dict)
    models: list[int] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    novelty: dict[str, Any] | None = None  #: novelty statistics of the rows that `apply` transformed
    group_min_size: int | None = None  #: the size that `groups --min-size` last set

    # Appended rows
    batches: int = 0
    #: The manifest of each hash index, by name. hash_index.py defines it.
    hash_indexes: dict[str, Any] = field(default_factory=dict)
    #: The number of file checkpoints. None until the file records of format 1 or 2 are converted.
    checkpoints: int | None = None
    sample_pages: list[list[int]] = field(default_factory=list)
    sample_threshold: float = 1.0

    # Writers
    revision: int = 0  #: the number of transactions committed since the store has had format 3
    #: Sorted, disjoint [first chunk, stop chunk, revision]: no chunk was rewritten later than its range's revision.
    rewritten_chunks: list[list[int]] = field(default_factory=list)
    #: The journal file that holds the committed content of each key, until it is copied there.
    journal: dict[str, str] = field(default_factory=dict)
    replaces: bool = False  #: True while this store is staged to replace another

    #: The stored JSON object, including keys that users have added.
    document: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        """Return the attributes of the stored JSON object `document`, migrated to the current format."""
        migrated = migrate_attributes(document)
        return cls(
            **{name: migrated[name] for name in _ATTRIBUTE_NAMES if name in migrated}, document=document
        )

    def with_current_format(self) -> Self:
        """Return a copy whose `document` is in the current format too."""
        return self.from_document({**migrate_attributes(self.document), "patchfold_format": FORMAT_VERSION})

    def with_values(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied to both the fields and `document`."""
        if unknown_names := changes.keys() - _ATTRIBUTE_NAMES:
            raise TypeError(f"A store has no attribute {min(unknown_names)!r}.")
        return self.from_document({**self.document, **to_json_value(changes)})

    def without_key(self, name: str) -> Self:
        """Return a copy whose `document` lacks the key `name`."""
        return self.from_document({key: value for key, value in self.document.items() if key != name})

    def select_recorded(self, *names: str) -> dict[str, Any]:
        """Return the values of those `names` that are present in `document`."""
        return {name: getattr(self, name) for name in names if name in self.document}


_ATTRIBUTE_NAMES = frozenset(attribute.name for attribute in fields(Attributes)) - {"document"}


def to_json_value(value: Any) -> Any:
    """Convert `value` to strict JSON types: NumPy values to Python ones, NaN and infinity to None."""
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist())
    if isinstance(value, Mapping):
        return {str(name): to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
