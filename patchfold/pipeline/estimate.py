"""The dry run of `embed`: its plan, and estimates of its time, memory and output size."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.numerics.threads import use_threads
from patchfold.landmark.settings import Settings
from patchfold.pipeline.embed import open_validated_input
from patchfold.pipeline.execution.engine import start_engine
from patchfold.pipeline.execution.job import Job
from patchfold.pipeline.execution.plan import Plan
from patchfold.pipeline.execution.progress import format_duration
from patchfold.pipeline.execution.resources import format_bytes
from patchfold.storage.sources import Source
from patchfold.storage.store.acquisition import check_existing_output
from patchfold.storage.store.array_layout import ArrayLayout

_STARTUP_SECONDS, _LIBRARY_BYTES = 1.0, 250e6
_SCAN_SECONDS_PER_VALUE = 1.2e-9
#: The fit's memory: copies of the sample, and bytes per edge of the landmark graph.
_SAMPLE_COPIES, _BYTES_PER_EDGE = 3, 300
_PILOT_ROWS, _PILOT_VALUES, _PILOT_LANDMARKS = 6000, 8 << 20, 2500
_WARM_UP_ROWS = 300
#: Methods that hold no dense matrix, but whose eigensolver needs more steps as the landmarks grow.
_QUADRATIC_METHODS = ("guided-lle",)


class Pilot(NamedTuple):
    """Measurements from a fit on a subsample. The defaults apply if that fit fails."""

    n_rows: int = _PILOT_ROWS
    n_landmarks: int = 500
    n_scaled_features: int | None = None
    n_neighbors: int = 12
    model_bytes: int = 0
    uses_neighbor_embedding: bool = False
    fit_seconds: float = 0.4
    transform_seconds_per_row: float = 2e-6


def estimate_embed(job: Job, settings: Settings) -> dict[str, Any]:
    """Validate `job` as `embed` does before its first pass, and return cost estimates. Nothing is written.

    Reading is timed on the input. The fit and the transform are timed on a pilot fit, and extrapolated with the
    cost model in docs/dask.md.
    """
    source, run_attributes = open_validated_input(job, settings)
    existing_store = check_existing_output(job.output, run_attributes, job.overwrite)
    n_rows, n_features, n_components = source.n_rows, source.n_features, settings.fixed_n_components or 2
    schema = ArrayLayout.from_source(source, n_components)
    with start_engine(job.resources) as engine:
        plan = engine.plan_pass(source, schema.chunk_rows)
        thread_count = min(engine.total_threads, plan.n_tasks) if engine.is_remote else plan.thread_count
    sample_rows = min(n_rows, settings.scan_settings.compute_sample_size(n_features))
    read_seconds, pilot = _measure_read_seconds_per_row(source, plan), _run_pilot_fit(source, settings)
    max_landmarks = (
        sample_rows
        if pilot.uses_neighbor_embedding
        else max(settings.method_spec.default_n_landmarks, pilot.n_landmarks)
    )
    n_landmarks = min(
        sample_rows,
        settings.n_landmarks or min(max_landmarks, pilot.n_landmarks * sample_rows // pilot.n_rows),
    )
    landmark_ratio = max(n_landmarks / pilot.n_landmarks, 1)
    is_quadratic = settings.estimate_dense_bytes(n_rows) or settings.method_spec.name in _QUADRATIC_METHODS
    scan_count = 1 + (
        pilot.uses_neighbor_embedding and n_rows > sample_rows
    )  # the second finds rare clusters
    step_seconds = {
        "scan": scan_count * n_rows * (read_seconds + n_features * _SCAN_SECONDS_PER_VALUE) / thread_count,
        "fit": _STARTUP_SECONDS + pilot.fit_seconds * landmark_ratio ** (2 if is_quadratic else 1),
        "place": n_rows
        * (read_seconds + pilot.transform_seconds_per_row * landmark_ratio**0.5)
        / thread_count,
    }
    sample_bytes = sample_rows * n_features * max(4, source.dtype.itemsize)
    landmark_bytes = 4 * ((pilot.n_scaled_features or n_features) + 2 * n_components + pilot.n_neighbors)
    model_bytes = pilot.model_bytes + max(n_landmarks - pilot.n_landmarks, 0) * landmark_bytes
    graph_bytes = n_landmarks * pilot.n_neighbors * _BYTES_PER_EDGE + settings.estimate_dense_bytes(n_rows)
    working_bytes = max(_SAMPLE_COPIES * sample_bytes + graph_bytes, sample_bytes + plan.working_bytes)
    row_bytes = 4 * (n_components + 1) + sum(dtype.itemsize for dtype in source.metadata_dtypes.values())
    return {
        "store": str(job.output),
        "action": "start" if existing_store is None else "replace" if job.overwrite else "resume",
        "rows": n_rows,
        "features": n_features,
        "files": len(source.parts),
        "sample_rows": sample_rows,
        "tasks": plan.n_tasks,
        "task_rows": plan.task_rows,
        "threads": thread_count,
        "chunk_rows": schema.chunk_rows,
        "memory_bytes": int(_LIBRARY_BYTES + model_bytes + working_bytes),
        "output_bytes": n_rows * row_bytes + model_bytes,
        "seconds": sum(step_seconds.values()),
        "step_seconds": step_seconds,
    }


def _run_pilot_fit(source: Source, settings: Settings) -> Pilot:
    """Time a fit and a transform on row ranges from the start, the middle and the end of `source`."""
    row_count = min(source.n_rows, _PILOT_ROWS, max(_PILOT_VALUES // source.n_features, _WARM_UP_ROWS))
    starts = np.arange(3) * (source.n_rows - row_count) // 2 + np.arange(3) * row_count // 3
    spans = list(
        zip(starts.tolist(), (starts + np.diff(np.arange(4) * row_count // 3)).tolist(), strict=True)
    )
    rows = np.concatenate([source.read(*span) for span in spans])
    label_column = source.label_column
    labels = (
        None
        if label_column is None
        else np.concatenate([source.read_metadata_columns(*span)[label_column] for span in spans])
    )
    max_landmarks = _PILOT_LANDMARKS // (3 if settings.estimate_dense_bytes(source.n_rows) else 1)
    pilot_settings = replace(
        settings,
        n_landmarks=settings.n_landmarks and min(settings.n_landmarks, max_landmarks),
        options={name: value for name, value in settings.options.items() if name != "graph"},
        search="auto",
        schema=None,
    )
    with suppress(PatchfoldError):  # the first fit loads the kernels
        warm_up_slice = slice(None, None, -(-row_count // _WARM_UP_ROWS))
        fit_rows(
            rows[warm_up_slice], pilot_settings, None if labels is None else labels[warm_up_slice]
        ).transform_block(rows[warm_up_slice])
    with suppress(PatchfoldError), use_threads(1):
        start_time = time.thread_time()
        model = fit_rows(rows, pilot_settings, labels)
        fit_end_time, fit_metadata = time.thread_time(), model.fit_metadata
        model.transform_block(rows * np.float32(1.001))  # a landmark itself would need no search
        seconds_per_row = (time.thread_time() - fit_end_time) / row_count
        uses_neighbor_embedding = (
            fit_metadata["method"] == "multilevel"
            and fit_metadata["n_landmarks"] > min(row_count, pilot_settings.n_landmarks or row_count) * 0.8
        )
        sizes = fit_metadata["n_landmarks"], model.scaling.n_scaled_features, fit_metadata["n_neighbors"]
        model_bytes = sum(array.nbytes for array in model.to_state()[0].values())
        return Pilot(
            row_count,
            *sizes,
            model_bytes,
            uses_neighbor_embedding,
            fit_end_time - start_time,
            seconds_per_row,
        )
    return Pilot()


def _measure_read_seconds_per_row(source: Source, plan: Plan) -> float:
    stop = min(plan.task_rows, source.n_rows)
    start_time = time.perf_counter()
    n_read = sum(len(block) for block in source.iter_blocks(0, stop, plan.block_bytes))
    return (time.perf_counter() - start_time) / n_read


def format_estimate(estimate: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that `--dry-run` prints for a result of `estimate_embed`."""
    steps = ", ".join(
        f"{step} {format_duration(seconds)}" for step, seconds in estimate["step_seconds"].items()
    )
    yield "Would {action} {store}: {rows:,} rows × {features:,} features".format_map(estimate)
    yield "Sample: about {sample_rows:,} rows".format_map(estimate)
    yield "Tasks: {tasks:,} a pass, of up to {task_rows:,} rows, {threads} at a time".format_map(estimate)
    yield f"Estimated memory: {format_bytes(estimate['memory_bytes'])}"
    yield f"Estimated output size: {format_bytes(estimate['output_bytes'])}"
    yield f"Estimated time of a whole run: {format_duration(estimate['seconds'])} ({steps})"
