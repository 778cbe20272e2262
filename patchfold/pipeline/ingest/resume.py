"""Identification of a repeated run: its settings, and its input even after that was copied or rebuilt."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from patchfold.errors import PatchfoldError, UsageError
from patchfold.landmark.settings import Settings
from patchfold.pipeline.execution.inputs import DaskSource, open_input
from patchfold.pipeline.execution.job import Job
from patchfold.pipeline.ingest.digest import digest_source
from patchfold.storage.fs.location import Location
from patchfold.storage.sources import Source
from patchfold.storage.sources.windows import get_samples
from patchfold.storage.store.store import StoreGroup


def resolve_resumed_settings(
    output: Location, settings: Settings, explicit_names: Collection[str]
) -> Settings:
    """Return `settings` with the values that the run at `output` recorded, except for `explicit_names`."""
    store = StoreGroup.open_if_exists(output)
    if store is None or store.attrs.command not in ("embed", "graph"):
        return settings
    recorded = store.attrs.settings
    inherited_names = (vars(settings).keys() & recorded) - set(explicit_names)
    try:
        return replace(settings, **{name: recorded[name] for name in inherited_names})
    except UsageError:  # the recorded values conflict with the explicit ones, so this is another run
        return settings


def open_resumed_input(job: Job) -> Source:
    """Open the input of `embed` or `graph`. A resumed run reads it as at first, even if the defaults have changed."""
    store = None if job.overwrite else StoreGroup.open_if_exists(job.output)
    if store is not None and store.attrs.command in ("embed", "graph"):
        options, order = job.options, [part["location"] for part in store.attrs.sources]
        if options.feature_dim is None:
            options = replace(options, feature_dim=store.attrs.default_feature_dim)
        with suppress(PatchfoldError):  # a different input, which the comparison of the runs reports
            features = store.attrs.feature_names
            return open_input(job.inputs, options, labels=job.labels, features=features, order=order)
    return open_input(job.inputs, job.options, labels=job.labels)


def reuse_fingerprints(run: dict[str, Any], source: Source, output: Location) -> dict[str, Any]:
    """Return `run` with the recorded fingerprint of each part of `source` whose rows equal those that were scanned.

    A large file's fingerprint depends on its size and mtime, and a Dask array's on a name that may be random.
    A part is read only if its fingerprint differs.
    """
    store = StoreGroup.open_if_exists(output)
    if (
        store is None
        or get_samples(source) is not source  # the scan took the digests of windows
        or len(store.attrs.sources) != len(source.parts)
        or store.metadata_arrays.keys() - source.metadata_dtypes.keys()
    ):
        return run
    records = []
    for part, recorded, current in zip(source.parts, store.attrs.sources, run["sources"], strict=True):
        has_same_rows = (
            "digest" in recorded
            and (part.location is not None or isinstance(source, DaskSource))
            and (recorded["location"], recorded["rows"]) == (current["location"], current["rows"])
            and recorded["fingerprint"] != current["fingerprint"]
            # The digest covers the features, and the end of the fingerprint covers the metadata columns.
            and recorded["fingerprint"].endswith(part.hash_metadata_columns())
            and recorded["digest"] == digest_source(part)
        )
        records.append(current | {"fingerprint": recorded["fingerprint"]} if has_same_rows else current)
    return run | {"sources": records}
