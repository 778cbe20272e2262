"""The `update` command: fit incrementally to the sample of appended rows, and commit a new model version."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from patchfold.errors import UsageError
from patchfold.incremental.partial_fit import PartialFitResult, check_update, partial_fit_sample
from patchfold.incremental.priority_sample import PrioritySample, get_sample_capacity
from patchfold.incremental.resolved import find_resolved_rows, keep_rows_novel
from patchfold.landmark.erasure.origins import extend_point_origins
from patchfold.landmark.model import Model
from patchfold.landmark.numerics.threads import use_threads
from patchfold.pipeline import recompute
from patchfold.pipeline.execution.resources import Resources
from patchfold.storage.fs.location import Location
from patchfold.storage.store.acquisition import check_existing_output
from patchfold.storage.store.batch_log import read_batches
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.transaction import open_transaction
from patchfold.storage.store.update_sample import read_sample, replace_sample


@dataclass(frozen=True)
class UpdateResult:
    """The result of an update."""

    store: str
    changed: bool  #: whether there is a new model version
    model_version: int
    landmarks: int
    added: int  #: the number of landmarks added
    shift: float  #: rms displacement of the old landmarks, relative to their standard deviation
    refit: bool
    output: str | None
    #: k-NN recall of the rows of the last update that fixed the old landmarks, and of the initially fitted rows.
    keep_ratio: float | None = None
    usual_keep_ratio: float | None = None
    #: Whether a region added since the last fit has a much lower recall than the latter.
    refit_due: bool = False
    #: The batches whose anomalies had ended and were not learned: `batch`, `id`, `start`, `rows` and `features`.
    resolved_batches: list[dict[str, Any]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def update(
    store: StoreGroup,
    refit: bool,
    output_location: Location | None,
    resources: Resources,
    overwrite: bool,
    include_resolved: bool,
) -> UpdateResult:
    """Update the model of `store` without changing stored coordinates.

    With `refit`, all landmarks may move, and `output_location` receives a new store of all rows, if it is given.
    Anomalies that have ended are learned only with `include_resolved`.
    """
    if output_location is not None and not refit:
        raise UsageError("`output` requires `refit=True`: without a refit, no row's coordinates change.")
    if output_location == store.location:
        raise UsageError(
            f"{output_location} is the store itself, whose coordinates are immutable. Choose another output."
        )
    check_update(store.load_model(), refit)
    with open_transaction(store.location) as transaction:
        store = transaction.store
        version, model, sample = store.resolve_model_version(), store.load_model(), read_sample(store)
        if output_location is not None:  # validate the inputs before any write
            source = recompute.open_recorded_inputs(store)
        is_resolved = (
            np.zeros(len(sample.rows), bool)
            if include_resolved
            else _find_resolved_rows(store, model, sample, resources)
        )
        resolved, sample = sample.take(is_resolved), sample.take(~is_resolved)
        model_update = PartialFitResult(model)
        if len(sample.rows) or (refit and model.fit_metadata.get("update") == "pinned"):
            model_update = partial_fit_sample(
                model, sample, refit, resources.thread_count, _read_labels(store, sample.numbers)
            )
        if output_location is not None:
            check_existing_output(
                output_location,
                recompute.build_run_attributes(store, model if model_update.model is model else None),
                overwrite,
            )
        if is_changed := model_update.model is not model:
            version += 1
            model = keep_rows_novel(model_update.model, resolved.rows, sample.rows)
            model_update = model_update._replace(
                model=extend_point_origins(model, sample.rows, sample.numbers)
            )
            store = transaction.commit(
                replace_sample(transaction.begin(), _select_retained_rows(resolved)).save_model(
                    version, model_update.model
                )
            )
    if output_location is not None:
        recompute.recompute_store(store, source, output_location, resources, overwrite)
    statistics = len(model_update.model.coordinates), model_update.n_added_landmarks, model_update.shift
    output, quality = (
        None if output_location is None else str(output_location),
        model_update.model.fit_metadata.get("update_quality", {}),
    )
    return UpdateResult(
        str(store.location),
        is_changed,
        version,
        *statistics,
        refit,
        output,
        **quality,
        resolved_batches=_describe_batches(store, resolved.numbers),
    )


def _find_resolved_rows(
    store: StoreGroup, model: Model, sample: PrioritySample, resources: Resources
) -> np.ndarray:
    """Return a mask of the rows of `sample` whose anomaly the latest rows of `store` no longer show."""
    with use_threads(resources.thread_count):
        return find_resolved_rows(
            model, sample, store.n_rows, lambda: _get_arrival_positions(store, sample.numbers)
        )


def _get_arrival_positions(store: StoreGroup, row_indices: np.ndarray) -> np.ndarray:
    """Return `row_indices` if a time column shows that they are in time order, else random rows of their batches.

    The order within a batch may be by class or by machine, which says nothing about what has ended.
    """
    edges = np.array([0, *(batch["start"] for batch in read_batches(store)), store.n_rows])
    batch_indices = np.searchsorted(edges, row_indices, "right") - 1
    for array_name in store.metadata_arrays.values():
        if store.arrays[array_name].dtype.kind == "M":
            times = store.take_rows(array_name, np.sort(row_indices))
            is_same_batch = np.diff(np.sort(batch_indices)) == 0
            if np.any((times[1:] > times[:-1])[is_same_batch]) and not np.any(
                (times[1:] < times[:-1])[is_same_batch]
            ):
                return row_indices
    return np.random.default_rng(0).integers(edges[batch_indices], edges[batch_indices + 1])


def _select_retained_rows(resolved: PrioritySample) -> PrioritySample:
    """Return the `resolved` rows that stay sampled for a later `include_resolved`: up to a quarter of the capacity."""
    max_rows = get_sample_capacity(resolved.rows.shape[1]) // 4
    selected_indices = np.sort(np.random.default_rng(0).permutation(len(resolved.rows))[:max_rows])
    # Rescaled priorities are distributed like those of the rows that enter a new sample.
    return resolved._replace(priorities=resolved.priorities / resolved.threshold, threshold=1.0).take(
        selected_indices
    )


def _describe_batches(store: StoreGroup, row_indices: np.ndarray) -> list[dict[str, Any]]:
    """Return a record of each batch that contains any of `row_indices`; only of those with an alarm, if any had one."""
    row_indices = np.sort(row_indices)
    batches = {
        batch_number: batch
        for batch_number, batch in enumerate(read_batches(store) if len(row_indices) else (), 1)
        if np.ptp(np.searchsorted(row_indices, [batch["start"], batch["start"] + batch["rows"]]))
    }
    alarmed_batches = {number: batch for number, batch in batches.items() if batch["verdict"] != "usual"}
    return [
        {
            "batch": batch_number,
            **{key: batch[key] for key in ("id", "start", "rows")},
            "features": list(batch["outage"] | batch["features"]),
        }
        for batch_number, batch in (alarmed_batches or batches).items()
    ]


def _read_labels(store: StoreGroup, row_indices: np.ndarray) -> np.ndarray | None:
    """Return the stored labels at `row_indices`, or None if there are none."""
    array_name = store.metadata_arrays.get(store.attrs.label_column or "")
    return None if array_name is None or not len(row_indices) else store.take_rows(array_name, row_indices)
