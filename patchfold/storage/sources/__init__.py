"""Readers for every input format, behind the `Source` interface."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from patchfold.errors import NoRowsError, PatchfoldError, UsageError
from patchfold.landmark.preprocessing.input_validation import ImputabilityCheck, format_names
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import redact_credentials, translate_read_errors
from patchfold.storage.sources.attached_columns import attach_labels, attach_metadata, to_metadata_column
from patchfold.storage.sources.base import Grid, ReadOptions, Source, TableInput, Variable
from patchfold.storage.sources.composite import concatenate_sources, select_features
from patchfold.storage.sources.detection import detect_format
from patchfold.storage.sources.dispatch import TABLE_FORMATS, InputOpener, read_labels
from patchfold.storage.sources.listing import list_inputs
from patchfold.storage.sources.windows import get_sample_options

__all__ = ["Grid", "ReadOptions", "Source", "Variable", "list_inputs", "open_source"]

logger = logging.getLogger("patchfold")

_DEFAULT_OPTIONS = ReadOptions()


def open_source(
    inputs: Any,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    labels: Any = None,
    features: Sequence[str] | None = None,
    can_impute: ImputabilityCheck | None = None,
    order: Sequence[str | None] = (),
) -> Source:
    """Open a path, glob, URL or object, or a list of those, as one source with their rows concatenated.

    `labels` is a column name, a file or an array. `features` are a fitted model's feature names: columns are matched to
    them by name, and a table's other columns become metadata. Absent features that `can_impute` accepts are
    read as NaN. `order` is as in `list_inputs`.
    """
    options = get_sample_options(options)
    opener = InputOpener(options, labels if isinstance(labels, str) else None)
    input_items = list_inputs(inputs, order)
    opened = [_open_unless_empty(opener, item) for item in input_items]
    metadata = [] if options.metadata is None else _list_table_inputs(options.metadata)
    if any(item is None or isinstance(item, TableInput) for item in opened):
        opener.used_options.add("keep")
    opener.check_options_used()
    _check_text_options(options, [*input_items, *opened, *metadata], labels)
    parts = _drop_empty_sources(
        input_items, _read_tables(opened, options, opener.label, features, can_impute)
    )
    if features is None and options.columns and any(part.feature_names is None for part in parts):
        raise UsageError("`columns` chooses features by name, but this input's have no names. Leave it out.")
    if features is not None:
        parts = [select_features(part, features, can_impute) for part in parts]
    elif options.columns and any(isinstance(item, Source) for item in opened):
        parts = [select_features(part, options.columns) for part in parts]
    source = concatenate_sources(parts)
    if metadata:
        label = None if source.label_column else opener.label
        tables = _read_tables(
            metadata, replace(options, columns=None, keep=None, schema=None), label, (), None
        )
        source = attach_metadata(
            source,
            concatenate_sources(_drop_empty_sources([item.location_or_frame for item in metadata], tables)),
        )
    if labels is None or (opener.label and source.label_column):
        return source
    if isinstance(labels, str | os.PathLike):
        return _attach_label_file(source, labels, options)
    return attach_labels(source, to_metadata_column(labels), "the label array")


def _open_unless_empty(opener: InputOpener, item: Any) -> Source | TableInput | None:
    try:
        return opener.open(item)
    except NoRowsError:
        return None


def _read_tables(
    opened: Sequence[Source | TableInput | None],
    options: ReadOptions,
    label: str | None,
    features: Sequence[str] | None,
    can_impute: ImputabilityCheck | None,
) -> list[Source | None]:
    """Return `opened` with each TableInput replaced by its source, or by None if it has no rows."""
    if tables := [item for item in opened if isinstance(item, TableInput)]:
        from patchfold.storage.sources.tables.opening import open_tables

        table_sources = iter(open_tables(tables, options, label, features, can_impute))
    return [next(table_sources) if isinstance(item, TableInput) else item for item in opened]


def _drop_empty_sources(input_items: list[Any], sources: list[Source | None]) -> list[Source]:
    """Return the `sources` that have rows, skipping for example a log that was just created. Raise if none has."""
    empty_names = [
        str(item) if isinstance(item, Location) else "the table"
        for item, source in zip(input_items, sources, strict=True)
        if not source
    ]
    if not (parts := [source for source in sources if source]):
        raise NoRowsError(f"Nothing to read: {empty_names[0]} is empty, with no rows. Give it at least one.")
    if empty_names:
        logger.info(f"Skipped inputs with no rows: {format_names(empty_names, 3)}.")
    return [part for part in parts if part.n_rows] or parts


def _check_text_options(options: ReadOptions, inputs: list[Any], labels: Any) -> None:
    """Reject text options if no input is delimited text. An open Source or an empty file may have been text."""
    formats = {
        getattr(item, "table_format", None) for item in inputs if isinstance(item, TableInput | Source)
    }
    if "text" in formats or any(item is None for item in inputs) or isinstance(inputs[0], Source):
        return
    uses_encoding = "jsonl" in formats or isinstance(labels, str | os.PathLike)
    for option in ("delimiter", "header") if uses_encoding else ("delimiter", "header", "encoding"):
        if getattr(options, option) is not None:
            raise UsageError(f"`{option}` is for delimited text, which this input is not. Leave it out.")


def _list_table_inputs(metadata: Any) -> list[TableInput]:
    input_items = list_inputs(metadata)
    opened = [
        _open_unless_empty(InputOpener(_DEFAULT_OPTIONS), item)
        if isinstance(item, Location) or hasattr(item, "columns")
        else None
        for item in input_items
    ]
    if len(tables := [item for item in opened if isinstance(item, TableInput)]) < len(opened):
        raise PatchfoldError(
            "The metadata is not a table with rows. Give a CSV or Parquet file, or a data frame."
        )
    return tables


def _attach_label_file(source: Source, labels: str | os.PathLike[str], options: ReadOptions) -> Source:
    location = Location.from_path(labels)
    with translate_read_errors(str(location)):
        if not location.exists():
            names = [*source.metadata_dtypes, *(source.feature_names or ())]
            raise PatchfoldError(
                f"The labels {redact_credentials(os.fspath(labels))!r} are neither a file nor a column of the input"
                f"{f' ({format_names(names)})' if names else ''}. Check the spelling."
            )
        is_table = detect_format(location) in TABLE_FORMATS
    if not is_table:
        return attach_labels(source, read_labels(location), str(location))
    from patchfold.storage.sources.tables.labels import read_table_labels

    return attach_labels(
        source, read_table_labels(_list_table_inputs(location)[0], options, source.n_rows), str(location)
    )
