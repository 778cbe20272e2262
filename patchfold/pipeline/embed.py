"""The `embed` command: scan, fit, transform. Each step saves its result in the store, so a rerun skips it."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.fit import fit_model
from patchfold.landmark.model import Model
from patchfold.landmark.preprocessing.sample import Sample
from patchfold.landmark.settings import Settings
from patchfold.pipeline.execution.engine import Engine, start_engine
from patchfold.pipeline.execution.inputs import describe_input
from patchfold.pipeline.execution.job import Job, get_source_schema
from patchfold.pipeline.ingest.coordinates import matches_embedding
from patchfold.pipeline.ingest.initial_input import record_initial_input
from patchfold.pipeline.ingest.primary_key import validate_primary_key
from patchfold.pipeline.ingest.resume import open_resumed_input, reuse_fingerprints
from patchfold.pipeline.passes import lll
from patchfold.pipeline.passes.completion import complete_store
from patchfold.pipeline.passes.map_blocks import create_rare_cluster_pass
from patchfold.pipeline.passes.scan import ScanResult, scan
from patchfold.pipeline.passes.transform import SharedModel, infer_output_dtypes
from patchfold.schema import Schema
from patchfold.storage.sources import Source
from patchfold.storage.sources.windows import get_samples, open_windows
from patchfold.storage.store.acquisition import acquire_output
from patchfold.storage.store.array_layout import ArrayLayout
from patchfold.storage.store.bundles import Bundle, DamagedFileError, read_bundle, write_bundle
from patchfold.storage.store.store import INITIAL_MODEL_VERSION, StoreGroup
from patchfold.storage.store.window_tails import save_window_tails

logger = logging.getLogger("patchfold")

#: The scan's checkpoint, deleted once the model is saved.
_SCAN_KEY = "models/scan.npz"


def embed(job: Job, settings: Settings) -> StoreGroup:
    """Fit a model to the input of `job`, write every row's embedding, and return the finished store."""
    job, open_time_ns = job.with_schema(settings.schema), time.time_ns()
    source, run_attributes = open_validated_input(job, settings)
    validate_primary_key(source, job.options.primary_key, job.resources.memory_bytes)
    with (
        start_engine(job.resources) as engine,
        acquire_output(job.output, run_attributes, job.overwrite) as store,
    ):
        engine.require_store_access(store)
        is_resumed, model = bool(store.nodes), store.load_model_if_intact(INITIAL_MODEL_VERSION)
        if model is None and store.attrs.deleted_rows:
            raise DamagedFileError(
                f"The model of {store.location} is damaged, and fitting it again would restore deleted rows. "
                "Restore it from a copy, or embed the remaining rows into a new store."
            )
        if model is None:
            source_schema = get_source_schema(source, job.options)
            store, model = _scan_and_fit(store, source, source_schema, settings, engine)
        store = store.initialize_arrays(
            ArrayLayout.from_source(source, model.n_components), infer_output_dtypes(model)
        )
        store = save_window_tails(record_initial_input(store, source, open_time_ns, engine), source).publish()
        store.location.delete(_SCAN_KEY)
        complete_store(store, source, SharedModel(store, INITIAL_MODEL_VERSION, model), engine, is_resumed)
    return StoreGroup.open(job.output)


def open_validated_input(job: Job, settings: Settings) -> tuple[Source, dict[str, Any]]:
    """Open and validate the input without scanning it. Return it with the attributes that identify the run."""
    job, recorded_settings = job.with_schema(settings.schema), settings.to_json()
    source = open_windows(open_resumed_input(job), job.options)
    settings.validate_input(source.n_rows, source.n_features, source.label_column is not None)
    lll.validate_graph(source, settings)
    run_attributes = {
        "command": "embed",
        "settings": recorded_settings,
        **describe_input(source, job.options, job.labels),
    }
    return source, run_attributes if job.overwrite else reuse_fingerprints(run_attributes, source, job.output)


def _scan_and_fit(
    store: StoreGroup, source: Source, source_schema: Schema, settings: Settings, engine: Engine
) -> tuple[StoreGroup, Model]:
    """Fit a model, scanning `source` unless a checkpoint exists. Return the updated store and the model."""
    with ThreadPoolExecutor(1) as writer:  # the sample is saved while the fit runs
        scan_result, save_future = _load_scan_checkpoint(store), None
        if scan_result is None:
            scan_result = scan(source, settings, engine, digests=get_samples(source) is source)
            bundle = Bundle(scan_result.sample.to_arrays(), {"digests": scan_result.digests})
            save_future = writer.submit(write_bundle, store.location, _SCAN_KEY, bundle)
        logger.info(f"Fitting on a sample of {len(scan_result.sample.rows):,} rows.")
        solve = lll.create_solver(source, settings, engine)
        model = fit_model(
            scan_result.sample,
            settings,
            source.feature_names,
            engine.resources.thread_count,
            solve,
            create_rare_cluster_pass(source, engine),
            source_schema,
        )
        if save_future is not None:
            save_future.result()
    if store.arrays:
        _require_same_embedding(store, source, model)
    if get_samples(source) is source:  # a digest of windows does not describe a file
        parts = zip(store.attrs.sources, scan_result.digests, strict=True)
        store = store.with_attributes(sources=[part | {"digest": digest} for part, digest in parts])
    return store.save_model(INITIAL_MODEL_VERSION, model), model


def _require_same_embedding(store: StoreGroup, source: Source, model: Model) -> None:
    """Raise unless the refitted `model` reproduces the stored embedding: another version or CPU may fit another."""
    for start in range(0, source.n_rows, store.chunk_rows):
        stop = min(start + 256, source.n_rows)
        try:
            stored_embedding = store.read("embedding", start, stop)
        except DamagedFileError:
            continue
        if np.isfinite(stored_embedding).any():
            if matches_embedding(model, source.read(start, stop), stored_embedding).all():
                return
            raise PatchfoldError(
                f"The model of {store.location} is damaged, and fitting it again here gives another embedding. "
                "Restore it from a copy, or pass `overwrite=True`."
            )


def _load_scan_checkpoint(store: StoreGroup) -> ScanResult | None:
    with suppress(DamagedFileError):
        arrays, attributes = read_bundle(store.location, _SCAN_KEY)
        logger.info("Resuming after the scan.")
        return ScanResult(Sample.from_arrays(dict(arrays)), attributes["digests"])
    return None
