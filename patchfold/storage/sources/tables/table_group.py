"""Resolution of one schema for the tables of a run, and of each table's layout under it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from patchfold.errors import PatchfoldError, UsageError, warn
from patchfold.landmark.preprocessing.input_validation import (
    ImputabilityCheck,
    find_names,
    format_names,
    get_element_names,
    match_features,
    match_names,
)
from patchfold.schema import FEATURE_ROLES, ColumnSchema, Role, Schema
from patchfold.storage.sources.base import ReadOptions, Source
from patchfold.storage.sources.composite import FeatureSelection
from patchfold.storage.sources.tables import roles, value_parsing
from patchfold.storage.sources.tables.arrow_conversion import drop_missing, is_text
from patchfold.storage.sources.tables.categorical import OneHotSource, add_categories, scan_categories
from patchfold.storage.sources.tables.roles import (
    EXAMINED_VALUE_COUNT,
    ColumnSample,
    decide_role,
    infer_roles,
)
from patchfold.storage.sources.tables.table import ColumnLayout, Table

logger = logging.getLogger("patchfold")

#: A column with this many values in one table is not sampled in later tables.
SMALL_SAMPLE_ROWS = 40

type Columns = dict[str, ColumnSchema]


class TableGroup:
    """Tables that are read with one schema: the decisions of the options, completed by inference."""

    def __init__(
        self,
        tables: list[Table],
        options: ReadOptions,
        label: str | None,
        features: Sequence[str] | None,
        model_columns: Columns,
    ) -> None:
        self.tables, self.options, self.features = tables, options, features
        self._names = {name for table in tables for name in table.names}
        self.declared = dict((options.schema or Schema()).columns)
        self.requested = None if options.columns is None else list(options.columns)
        if features is not None:
            elements = [
                get_element_names(name, 1)[0] for name, column in model_columns.items() if column.length
            ]
            if any(map(self._has_column, elements)):  # the table has a column for each vector element
                model_columns = dict.fromkeys(features, ColumnSchema("numeric"))
            self.requested = list(model_columns)
            self.declared = model_columns | {
                name: column
                for name, column in self.declared.items()
                if column.role not in FEATURE_ROLES and name not in model_columns and self._has_column(name)
            }
        else:
            label = label or next(
                (name for name, column in self.declared.items() if column.role == "label"), None
            )
        self.label = label if label and self._has_column(label) else None
        self._declare_options()
        for table in tables:
            if not table.has_header:
                _assign_names(table, tables[0], self.requested or ())
        required = [
            *(options.keep or ()),
            *([*self.declared, *(self.requested or ())] if features is None else ()),
        ]
        if len(tables[0].sample[0]):
            absent_names = [name for name in dict.fromkeys(required) if not self._has_column(name)]
            find_names(absent_names, tables[0].names, tables[0].name)
        # A column is spelled as the options spell it, or else as the first table that has it does.
        spellings = dict.fromkeys([*self.declared, *(self.requested or ())])
        #: For each table, the index of each column by its output name.
        self.indices: list[dict[str, int]] = []
        for table in tables:
            names = dict(zip(match_names(list(spellings), table.names), spellings, strict=True))
            if len(table.sample[0]) or not self.indices:  # a header without rows may be truncated
                names = dict(enumerate(table.names)) | names
            self.indices.append({name: index for index, name in names.items() if index >= 0})
            spellings |= dict.fromkeys(self.indices[-1])

    def _has_column(self, name: str) -> bool:
        return name in self._names or any(match_names([name], table.names) != [-1] for table in self.tables)

    def _declare_options(self) -> None:
        """Add the roles that `keep`, `primary_key`, `series`, `y` and `columns` imply. They override `schema`."""
        overrides: dict[str, tuple[Role, str]] = {
            **dict.fromkeys(self.options.keep or (), ("metadata", "named in `keep`")),
            **dict.fromkeys(filter(self._has_column, self.options.key_columns), ("id", "a key column")),
            **({self.label: ("label", "holds the labels")} if self.label else {}),
        }
        requested = set(self.requested or ())
        if conflicts := [name for name in overrides if name in requested]:
            raise UsageError(
                f"{format_names(conflicts)} cannot be both a feature and a label, key or kept column. Choose one role."
            )
        override_indices = match_names(list(self.declared), list(overrides))
        for (name, column), index in zip(list(self.declared.items()), override_indices, strict=True):
            is_respelled = index >= 0 and name not in overrides and name not in requested
            if is_respelled or (self.label and column.role == "label"):
                del self.declared[name]
            elif self.requested is not None and (name in requested) != (column.role in FEATURE_ROLES):
                self.declared[name] = replace(column, role=None)
        for name, (role, reason) in overrides.items():
            self.declared[name] = decide_role(self.declared.get(name, ColumnSchema()), role, reason)

    def open(self, can_impute: ImputabilityCheck | None) -> list[Source | None]:
        """Infer the schema, and return a source for each table, or None if it has no rows."""
        samples = self._collect_samples()
        columns = self._infer_columns(samples)
        if self.features is None:
            # Loading may parse whole files, so it is repeated only if later rows change the features.
            pending = [name for name in samples if name not in self.declared or not self.declared[name].role]
            pending = [name for name in pending if samples[name].is_inconclusive]
            provisional = columns | {
                name: ColumnSchema("metadata") for name in pending if columns[name].role == "numeric"
            }
            self._prepare_tables(provisional, can_impute)
            if late_samples := self._scan_late_values({name: samples[name] for name in pending}):
                columns = self._infer_columns(samples | late_samples)
            if list_features(columns) != list_features(provisional):
                self._prepare_tables(columns, can_impute)
            self._report(columns)
        else:
            self._prepare_tables(columns, can_impute)
        tables = [table for table in self.tables if table.n_rows]
        for name, column in columns.items():
            if column.role == "categorical" and column.categories is None:
                columns[name] = replace(column, categories=scan_categories(tables, name))
        schema, features = replace(self.options.schema or Schema(), columns=columns), list_features(columns)
        sources: dict[Table, Source] = {}
        for table in tables:
            table.sample, table.sample_fields, table.schema = [], [], schema
            source: Source = OneHotSource(table, columns) if table.layout.categorical else table
            if source.feature_names != features:
                source = FeatureSelection(source, features, match_names(features, source.feature_names or ()))
            sources[table] = source
        return list(map(sources.get, self.tables))

    def _collect_samples(self) -> dict[str, ColumnSample]:
        """Sample each column from the first table with enough of its values. Declare the saved indices."""
        samples: dict[str, ColumnSample] = {}
        for table, indices in zip(self.tables, self.indices, strict=True):
            for name, index in indices.items():
                value_count = len(samples[name].values) if name in samples else -1
                if value_count >= SMALL_SAMPLE_ROWS:
                    continue
                is_needed = name not in self.declared or self.declared[name].role != "numeric"
                values = drop_missing(table.sample[index]) if is_needed else pa.nulls(0)
                if len(values) > value_count:
                    samples[name] = _make_sample(values, table)
                if index in table.index_columns and name not in (self.requested or ()):
                    self.declared.setdefault(
                        name, decide_role(ColumnSchema(), "id", "an index or partition key")
                    )
        return samples

    def _infer_columns(self, samples: Mapping[str, ColumnSample]) -> Columns:
        """Return the schema of every column. Features are in the requested order, or else in the table's."""
        requested = list(samples) if self.options.all_features else self.requested
        columns = self.declared | infer_roles(samples, self.declared, requested)
        requested_names = set(self.requested or ())
        for position, name in enumerate(samples, 1):
            # A delimiter at the end of every line yields a column with no name and no values.
            if (
                name == f"column_{position}"
                and columns[name].reasons.get("role") == roles.EMPTY
                and name not in (self.requested or ())
            ):
                columns[name] = decide_role(columns[name], "ignored", "no name and no values")
            if name in requested_names and columns[name].role not in FEATURE_ROLES:
                raise PatchfoldError(
                    f"Column {name!r} holds {columns[name].reasons['role']}, not numbers or categories. "
                    "Convert it, or leave it out of `columns`."
                )
            if columns[name].role == "categorical" and columns[name].categories is None:
                try:
                    add_categories(set(), samples[name].values, name)  # refuse before any file is parsed
                except PatchfoldError:
                    if name in requested_names or name in self.declared:
                        raise
                    columns[name] = decide_role(
                        columns[name], "metadata", "too many distinct values for categories"
                    )
        feature_columns = [name for name, column in columns.items() if column.role in FEATURE_ROLES]
        is_declared = all(name in self.declared for name in feature_columns)
        order = self.requested or (feature_columns if is_declared else [])
        return {name: columns.get(name, ColumnSchema("numeric")) for name in [*order, *samples]}

    def _prepare_tables(self, columns: Columns, can_impute: ImputabilityCheck | None) -> None:
        for table, indices in zip(self.tables, self.indices, strict=True):
            # A file with no complete row may have a truncated header.
            with suppress(*() if len(table.sample[0]) else [PatchfoldError]):
                self._check_features(table, indices, columns, can_impute)
                table.prepare(self._make_layout(table, indices, columns))

    def _check_features(
        self, table: Table, indices: dict[str, int], columns: Columns, can_impute: ImputabilityCheck | None
    ) -> None:
        """Raise if `table` lacks a feature column, or warn if `can_impute` accepts that."""
        absent = {name: column for name, column in columns.items() if name not in indices}
        if not (absent_features := list_features(absent)):
            return
        if table is self.tables[0] and self.requested is None:
            raise PatchfoldError(
                f"The files' columns differ: {table.name} lacks {format_names(absent_features)}, which a later "
                "file has. Choose the features with `columns`, or make that column metadata with `keep`."
            )
        names = [feature for name in indices for feature in columns[name].list_feature_names(name) or [name]]
        match_features(list_features(columns), names, table.name, can_impute)

    def _make_layout(self, table: Table, indices: dict[str, int], columns: Columns) -> ColumnLayout:
        def select_columns(*selected_roles: Role) -> dict[str, int]:
            return {
                name: indices[name]
                for name in columns
                if name in indices and columns[name].role in selected_roles
            }

        features, categorical = select_columns("numeric", "vector"), select_columns("categorical")
        metadata = {
            name: index
            for name, index in indices.items()
            if name not in features and columns[name].role != "ignored"
        }
        text_columns = {*categorical.values(), *match_names(self.options.as_text or (), table.names)}
        for name in self.options.key_columns if not self.features else ():
            if name in metadata and not _parses_exactly(table.sample[metadata[name]]):
                text_columns.add(metadata[name])
        return ColumnLayout(
            features,
            metadata,
            label=self.label if self.label in metadata else None,
            vector_lengths={name: columns[name].length or 1 for name in select_columns("vector")},
            categorical=categorical,
            text_columns=frozenset(text_columns),
            words_are_missing=self.options.columns is not None,
            is_inferred=self.requested is None and not self.options.all_features,
            keep_empty_rows=self.features == (),
        )

    def _scan_late_values(self, samples: dict[str, ColumnSample]) -> dict[str, ColumnSample]:
        """Return those of the inconclusive `samples` that other rows have new values for, with those values."""
        extended: dict[str, ColumnSample] = {}
        for table in self.tables:
            if table.n_rows <= len(table.sample[0]) and len(self.tables) == 1:
                break
            names = [name for name in samples if table.n_rows and name in table.layout.metadata]
            column_indices = [table.layout.metadata[name] for name in names]
            for batch in table.iter_batches(0, table.n_rows, column_indices) if names else ():
                for name, values in zip(names, batch.columns, strict=True):
                    initial, sample = samples[name].values, extended.get(name, samples[name])
                    if name in extended and len(sample.values) >= EXAMINED_VALUE_COUNT:
                        continue
                    values = drop_missing(values)
                    if len(initial):
                        values = values.cast(initial.type)
                        values = values.filter(pc.invert(pc.is_in(values, initial.unique())))
                    if len(values):
                        earlier = sample.values if name in extended else initial[:SMALL_SAMPLE_ROWS]
                        if len(earlier) and earlier.type == values.type:
                            values = pa.concat_arrays([earlier, values])
                        extended[name] = _make_sample(values, table)
        return extended

    def _report(self, columns: Columns) -> None:
        """Raise if `columns` has no feature. Otherwise report the columns that users may expect to be features."""
        first = self.tables[0]
        if not list_features(columns):
            raise PatchfoldError(
                f"Nothing to embed: {first.name} has no numeric column other than ids and times. Its columns are "
                f"{format_names(first.names)}. Name numeric or categorical features with `columns`."
            )
        names_by_reason: dict[str, list[str]] = {}
        for name, column in columns.items():
            if column.role not in FEATURE_ROLES and name not in self.declared:
                names_by_reason.setdefault(column.reasons["role"], []).append(name)
        for reason, names in names_by_reason.items():
            if self.options.all_features:
                warn(f"Not embedded: {format_names(names)} ({reason}). Convert it to numbers, or drop it.")
            elif reason == roles.AMBIGUOUS_DATES:
                warn(f"Kept as text: {format_names(names)} ({reason}). Write dates as YYYY-MM-DD.")
            elif reason in (roles.EMPTY, roles.MIXED, roles.DIGITS) and self.requested is None:
                warn(f"Not embedded: {format_names(names)} ({reason}). Select the features with `columns`.")
            elif self.requested is None or columns[names[0]].role == "ignored":
                logger.info(f"Not embedded: {format_names(names)} ({reason}).")


def list_features(columns: Mapping[str, ColumnSchema]) -> tuple[str, ...]:
    """Return the names of the features that `columns` yield, in order."""
    return tuple(feature for name, column in columns.items() for feature in column.list_feature_names(name))


def _make_sample(values: pa.Array, table: Table) -> ColumnSample:
    return ColumnSample(values, table.decimal_mark, is_typed=not table.is_all_text)


def _parses_exactly(values: pa.Array) -> bool:
    """Return whether `values` are typed, or text that parsing preserves. As floats, 1.1 and 1.10 would be one key."""
    if not is_text(values.type):
        return True
    data_type = value_parsing.infer_type(values, value_parsing.POINT)
    if data_type == pa.float64():
        return all(repr(float(field)) == field for field in value_parsing.list_present_values(values))
    return data_type is not None or not len(values)


def _assign_names(table: Table, first: Table, feature_columns: Sequence[str]) -> None:
    """Name the columns of a headerless `table` as those of `first`, or else its numeric ones as `feature_columns`."""
    if first.has_header and len(first.names) == len(table.names):
        table.names = list(first.names)
    if -1 not in match_names(feature_columns, table.names) or not len(table.sample[0]):
        return
    column_indices = list(range(len(table.names)))
    if len(column_indices) != len(feature_columns):
        samples = [_make_sample(drop_missing(values), table) for values in table.sample]
        columns = infer_roles(dict(zip(table.names, samples, strict=True)), {})
        column_indices = [
            index for index, column in enumerate(columns.values()) if column.role in FEATURE_ROLES
        ]
    if len(column_indices) != len(feature_columns):
        raise PatchfoldError(
            f"{table.name} has no header, and {len(column_indices)} numeric columns where {len(feature_columns)} "
            f"are needed ({format_names(feature_columns, 4)}). Add a line of column names, or give its number with "
            "`header`."
        )
    for column_index, name in zip(column_indices, feature_columns, strict=True):
        table.names[column_index] = name
