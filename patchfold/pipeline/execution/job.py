"""The arguments shared by the commands that read an input."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from patchfold.pipeline.execution.resources import Resources
from patchfold.schema import Schema
from patchfold.storage.fs.location import Location
from patchfold.storage.sources import ReadOptions, Source


class Job(NamedTuple):
    """A command's input, output, read options and resources."""

    inputs: Any
    output: Location
    options: ReadOptions = ReadOptions()
    labels: Any = None
    resources: Resources = Resources()
    overwrite: bool = False

    def with_schema(self, schema_json: Mapping[str, Any] | None) -> Job:
        return self._replace(options=add_schema(self.options, schema_json))


def get_source_schema(source: Source, options: ReadOptions) -> Schema:
    """Return the roles that the reader of `source` decided, with the `feature_dim` of `options`."""
    return replace(source.schema or Schema(), feature_dim=options.feature_dim)


def add_schema(options: ReadOptions, schema_json: Mapping[str, Any] | None) -> ReadOptions:
    """Return `options` with the declared schema, whose `feature_dim` and `window` are those options' defaults."""
    if schema_json is None:
        return options
    schema = Schema.from_json(schema_json)
    feature_dim = schema.feature_dim if options.feature_dim is None else options.feature_dim
    window = options.window or next(
        (column.window for column in schema.columns.values() if column.window), None
    )
    return replace(options, schema=schema, feature_dim=feature_dim, window=window)
