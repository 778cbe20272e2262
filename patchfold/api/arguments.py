"""Conversion of a public function's arguments to the records that the pipeline takes."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from patchfold.api.signatures import PathOrUrl, select_explicit_arguments
from patchfold.pipeline.execution.job import Job
from patchfold.pipeline.execution.resources import Resources
from patchfold.schema import Schema, load_schema
from patchfold.storage.fs.location import resolve_location
from patchfold.storage.sources import ReadOptions
from patchfold.storage.store.store import INITIAL_MODEL_VERSION, StoreGroup

if TYPE_CHECKING:
    from patchfold.landmark.settings import Settings


def select_explicit_fields(record_type: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that the caller set and that are fields of the dataclass `record_type`."""
    return select_explicit_arguments({field.name: arguments.get(field.name) for field in fields(record_type)})


def select_read_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the read options that the caller set, normalized to the types of `ReadOptions`."""
    read_options = select_explicit_fields(ReadOptions, arguments)
    read_options.pop("schema", None)  # the readers get it from the settings, which a resumed run inherits
    for name in read_options.keys() & {"columns", "keep", "primary_key"}:
        read_options[name] = (
            (read_options[name],) if isinstance(read_options[name], str) else tuple(read_options[name])
        )
    if isinstance(read_options.get("var"), list | tuple):
        read_options["var"] = ",".join(read_options["var"])
    return read_options


def make_resources(arguments: Mapping[str, Any]) -> Resources:
    return Resources(**select_explicit_fields(Resources, arguments))


def make_job(source: Any, output: PathOrUrl, arguments: Mapping[str, Any]) -> Job:
    job_resources = make_resources(arguments)
    options = ReadOptions(**select_read_options(arguments), threads=job_resources.thread_count)
    return Job(
        source,
        resolve_location(output),
        options,
        arguments.get("y"),
        job_resources,
        arguments.get("overwrite", False),
    )


def select_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Settings` that the caller set. `schema` and `missing_values` become one JSON value."""
    from patchfold.landmark.settings import Settings

    schema = load_schema(arguments.get("schema"), arguments.get("missing_values"))
    return select_explicit_fields(
        Settings, {**arguments, "schema": schema and schema.to_json(with_reasons=False)}
    )


def resolve_settings(job: Job, arguments: Mapping[str, Any]) -> "Settings":
    """Return the explicit settings in `arguments`, completed by those of the resumed run or by the defaults."""
    from patchfold.landmark.settings import Settings
    from patchfold.pipeline.ingest.resume import resolve_resumed_settings

    settings = Settings(**(explicit_settings := select_settings(arguments)))
    if job.overwrite:
        return settings
    if settings.schema is not None and (store := StoreGroup.open_if_exists(job.output)):
        model = store.load_model_if_intact(INITIAL_MODEL_VERSION)
        if model and model.schema == Schema.from_json(
            settings.schema
        ):  # it only spells out the run's decisions
            del explicit_settings["schema"]
    return resolve_resumed_settings(job.output, settings, explicit_settings)
