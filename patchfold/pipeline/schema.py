"""The `schema` command: the schema that `embed` would infer for an input, or the one that a store keeps."""

import os
from contextlib import suppress

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing import schema_inference
from patchfold.landmark.settings import Settings
from patchfold.pipeline.execution.engine import start_engine
from patchfold.pipeline.execution.inputs import open_input
from patchfold.pipeline.execution.job import Job, get_source_schema
from patchfold.pipeline.passes.scan import scan
from patchfold.schema import Schema
from patchfold.storage.fs.location import resolve_location
from patchfold.storage.sources.windows import open_windows
from patchfold.storage.store.store import StoreGroup


def infer_schema(job: Job, settings: Settings) -> Schema:
    """Scan the input of `job` and return its complete schema. If the input is a store, return its model's."""
    if store := _open_if_store(job.inputs):
        if (schema := store.load_model().schema) is None:
            raise PatchfoldError(
                f"{store.location} was fitted by a version without schemas. "
                '"patchfold info STORE" lists its decisions.'
            )
        return schema
    job = job.with_schema(settings.schema)
    source = open_windows(open_input(job.inputs, job.options, labels=job.labels), job.options)
    with start_engine(job.resources) as engine:
        sample = scan(source, settings, engine).sample
    if not sample.n_valid:
        raise PatchfoldError(f"No row of {source.name} holds more than NaN and fill values. Check the input.")
    return schema_inference.infer_schema(
        sample,
        settings.preprocessing.with_source(get_source_schema(source, job.options), source.feature_names),
    )


def _open_if_store(inputs: object) -> StoreGroup | None:
    path = inputs[0] if isinstance(inputs, list | tuple) and len(inputs) == 1 else inputs
    if isinstance(path, str | os.PathLike):
        with suppress(PatchfoldError):  # the reader reports why the path cannot be read
            return StoreGroup.open_if_exists(resolve_location(path))
    return None
