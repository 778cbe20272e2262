"""The `apply` command: transform rows with a fitted model into a new store."""

import time
from functools import partial
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.model import Model
from patchfold.pipeline.execution.engine import Engine, start_engine
from patchfold.pipeline.execution.inputs import describe_input, open_as_recorded
from patchfold.pipeline.execution.job import Job
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.ingest.initial_input import record_initial_input
from patchfold.pipeline.ingest.primary_key import validate_primary_key
from patchfold.pipeline.passes.completion import complete_store
from patchfold.pipeline.passes.transform import SharedModel, infer_output_dtypes
from patchfold.storage.sources import Source
from patchfold.storage.sources.windows import open_windows
from patchfold.storage.store.acquisition import acquire_output
from patchfold.storage.store.array_layout import ArrayLayout
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.window_tails import save_window_tails

#: The median novelty is estimated from about this many evenly spaced rows.
_MEDIAN_SAMPLE_SIZE = 100_000


def apply(
    job: Job, model_store: StoreGroup, version: int | None = None, with_model: bool = False
) -> StoreGroup:
    """Transform the input of `job` with model `version` of `model_store`, and copy that model if `with_model`."""
    if job.output == model_store.location:
        raise PatchfoldError(f"{job.output} holds the model, so it cannot be the output. Choose another.")
    version = model_store.resolve_model_version(version)
    model = model_store.load_model(version)
    open_time_ns = time.time_ns()
    source, run = _open_input(job, model_store, model)
    if with_model:  # the output takes appends
        validate_primary_key(source, run["read_options"].get("primary_key"), job.resources.memory_bytes)
    run |= {"model_fingerprint": model_store.hash_model_file(version), "with_model": with_model}
    with start_engine(job.resources) as engine, acquire_output(job.output, run, job.overwrite) as store:
        engine.require_store_access(store)
        is_resumed = bool(store.nodes)
        if not is_resumed:
            store = store.with_attributes(summary=model.summary)
        if with_model and store.load_model_if_intact(version) is None:
            store = store.save_model(version, model)
        store = store.initialize_arrays(
            ArrayLayout.from_source(source, model.n_components), infer_output_dtypes(model)
        )
        if with_model:
            store = record_initial_input(store, source, open_time_ns, engine)
        store = save_window_tails(store, source).publish()
        shared_model = SharedModel(store if with_model else model_store, version, model)
        complete_store(
            store,
            source,
            shared_model,
            engine,
            is_resumed,
            lambda: {"novelty": _summarize_novelty(store, engine)},
        )
    return StoreGroup.open(job.output)


def _open_input(job: Job, model_store: StoreGroup, model: Model) -> tuple[Source, dict[str, Any]]:
    """Return the source and the run attributes. Read options default to the resumed run's, else `model_store`'s."""
    existing_store = None if job.overwrite else StoreGroup.open_if_exists(job.output)
    recorded = (
        existing_store if existing_store and existing_store.attrs.command == "apply" else model_store
    ).attrs
    source, options = open_as_recorded(job.inputs, model, recorded, job.options, job.labels)
    source = open_windows(source, options)
    run = {
        "command": "apply",
        "settings": model.settings.to_json(),
        **describe_input(source, options, job.labels),
    }
    if job.labels is None and recorded.label_column in source.metadata_dtypes:
        run["label_column"] = recorded.label_column
    return source, run


def _summarize_novelty(store: StoreGroup, engine: Engine) -> dict[str, Any]:
    """Return the novel fraction and the median novelty. They are read from `store` to include resumed rows."""
    counts, samples = np.zeros(2), []
    for chunk_counts, chunk_sample in engine.map_store_chunks(
        partial(_count_novel_rows, store), store.n_rows, store.chunk_rows, name="novelty"
    ):
        counts += chunk_counts
        samples.append(chunk_sample)
    (novel_count, embedded_count), sample = counts, np.concatenate(samples)
    return {
        "novel_fraction": novel_count / embedded_count if embedded_count else None,
        "median_novelty": round(float(np.median(sample)), 4) if len(sample) else None,
    }


def _count_novel_rows(store: StoreGroup, span: Span) -> tuple[list[int], np.ndarray]:
    """Return the counts of novel and of embedded rows in `span`, and an evenly spaced sample of their novelty."""
    novelty, step = store.read("novelty", *span), -(-store.n_rows // _MEDIAN_SAMPLE_SIZE)
    sample = novelty[-span.start % step :: step]
    return [int(np.count_nonzero(novelty > 1)), int(np.count_nonzero(novelty >= 0))], sample[sample >= 0]
