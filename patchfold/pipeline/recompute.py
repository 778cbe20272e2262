"""Recomputation of all rows of a store, read again from their input files, into a new store with one model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError, warn
from patchfold.landmark.model import Model
from patchfold.pipeline.execution.engine import map_blocks, start_engine
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.ingest.legacy_records import read_any_checkpoints
from patchfold.pipeline.ingest.row_selection import NO_SOURCE, RowSelection
from patchfold.pipeline.ingest.stored_rows import locate_stored_rows
from patchfold.pipeline.passes.transform import SharedModel, concatenate_columns, infer_output_dtypes
from patchfold.pipeline.passes.verify import inspect_store
from patchfold.storage.fs.location import Location
from patchfold.storage.sources import Source
from patchfold.storage.store.acquisition import acquire_output
from patchfold.storage.store.array_layout import DELETED, NO_DATA
from patchfold.storage.store.batch_log import copy_batch_files
from patchfold.storage.store.store import StoreGroup

_INHERITED_ATTRIBUTES = (
    "settings",
    "sources",
    "read_options",
    "labels_file",
    "label_column",
    "n_features",
    "feature_names",
    "group_min_size",
)
#: A row without features moves as the mean of this many nearest anchors, of which there are at most _MAX_ANCHORS.
_ANCHOR_NEIGHBORS, _MAX_ANCHORS = 8, 20_000


def open_recorded_inputs(store: StoreGroup, require_all: bool = False) -> RowSelection:
    """Return the features of every row of `store` from its input files, and NaN for the rows that are in none.

    Raise if no input file is readable, or if `require_all` and a row other than a deleted one is in none.
    """
    if store.has_windows:
        raise PatchfoldError(
            f"{store.location} has sliding windows, which cannot be read again by row. Refit without `output`."
        )
    checkpoints = read_any_checkpoints(store)
    source, missing_count = locate_stored_rows(store, checkpoints)
    if source is None:
        cause = (
            f"The source {checkpoints[0].location} is gone" if checkpoints else "The input came from memory"
        )
        raise PatchfoldError(f"{cause}, and no input file has rows to recompute. Refit without `output`.")
    if require_all and missing_count:
        raise PatchfoldError(f"{missing_count:,} rows of {store.location} are in none of its input files.")
    return source


def build_run_attributes(original_store: StoreGroup, model: Model | None) -> dict[str, Any]:
    """Return the attributes that determine the new store. A `model` of None (not yet fitted) matches no output."""
    fingerprint = model and original_store.hash_model_file(original_store.resolve_model_version())
    inherited = original_store.attrs.select_recorded(*_INHERITED_ATTRIBUTES)
    return {
        "command": "update",
        "model_fingerprint": fingerprint,
        "rows": original_store.n_rows,
        "source_revision": max(
            (revision for *_, revision in original_store.attrs.rewritten_chunks), default=None
        ),
        **inherited,
    }


def recompute_store(
    original_store: StoreGroup, source: RowSelection, output: Location, resources: Resources, overwrite: bool
) -> None:
    """Transform `source` into `output` with the newest model, and copy the indexes so that appends can continue."""
    version = original_store.resolve_model_version()
    model = original_store.load_model(version)
    run = build_run_attributes(original_store, model)
    with start_engine(resources) as engine, acquire_output(output, run, overwrite) as store:
        engine.require_store_access(store)
        plan = engine.plan_pass(source, original_store.chunk_rows)
        spans, no_data_count = list(plan.iter_spans()), 0
        if store.arrays:
            faults, no_data_count = inspect_store(store, source.n_rows, engine)
            if faults and store.attrs.revision:
                raise PatchfoldError(
                    f"In {output}, {store.describe_chunk_fault(*faults[0])}, and the store has changed since the "
                    "refit. Restore it from a copy."
                )
            starts = sorted({fault.chunk * store.chunk_rows for fault in faults})
            spans = [Span(start, min(start + store.chunk_rows, source.n_rows)) for start in starts]
        else:
            store = copy_batch_files(original_store, store.save_model(version, model))
            store = store.initialize_arrays(original_store.array_layout, infer_output_dtypes(model)).publish()
        displacements, missing_count = _fit_displacements(original_store, source, version)
        task = partial(
            _write_span,
            store,
            SharedModel(original_store, version, model),
            source,
            displacements,
            plan.block_bytes,
        )
        if spans:
            no_data_count += sum(engine.map_rows(task, source, plan, "Transforming", spans, name="transform"))
        if not store.finished:
            deleted_count = original_store.attrs.deleted_rows
            store.with_attributes(
                finished=True, no_data_rows=no_data_count, deleted_rows=deleted_count
            ).publish()
    if missing_count:
        warn(
            f"{missing_count:,} rows are in none of the input files, or came from memory. In {output} their "
            "coordinates are interpolated from the old ones, and their other outputs are copied."
        )


@dataclass(frozen=True)
class _Displacement:
    """How a refit moves the embedding of an older model, sampled at anchors of shape (n_anchors, n_components)."""

    anchors: np.ndarray
    shifts: np.ndarray

    @classmethod
    def from_models(cls, old_model: Model, new_model: Model) -> _Displacement:
        landmarks = old_model.index.points[:: -(-len(old_model.coordinates) // _MAX_ANCHORS)]
        blocks = np.array_split(landmarks, -(-len(landmarks) * old_model.n_features // 2**21))
        old, new = (
            np.concatenate(
                [
                    model.transform_block(old_model.scaling.invert(block), with_novelty=False).embedding
                    for block in blocks
                ]
            )
            for model in (old_model, new_model)
        )
        is_valid = np.isfinite(old + new).all(axis=1)
        return cls(old[is_valid], (new - old)[is_valid])

    def apply(self, coordinates: np.ndarray) -> np.ndarray:
        """Return `coordinates` moved by the inverse-distance weighted mean shift of their nearest anchors."""
        from scipy.spatial import KDTree

        ranks = range(1, min(_ANCHOR_NEIGHBORS, len(self.anchors)) + 1)
        distances, indices = KDTree(self.anchors).query(np.nan_to_num(coordinates), list(ranks))
        weights = 1 / (distances**2 + np.finfo(np.float32).tiny)
        return coordinates + np.einsum(
            "ik,ikj->ij", weights / weights.sum(1, keepdims=True), self.shifts[indices]
        )


def _fit_displacements(
    store: StoreGroup, source: RowSelection, version: int
) -> tuple[dict[int, _Displacement], int]:
    """Return the displacement of each older model that embedded a row which `source` lacks, and those rows' count."""
    versions, missing_count = set[int](), 0
    for start in range(0, store.n_rows, store.chunk_rows):
        stop = min(start + store.chunk_rows, store.n_rows)
        if (is_missing := source.locate_rows(start, stop)[0] == NO_SOURCE).any():
            is_missing &= store.read("status", start, stop) != DELETED
            versions.update(np.unique(store.read("model_version", start, stop)[is_missing]).tolist())
            missing_count += int(is_missing.sum())
    return {
        old_version: _Displacement.from_models(store.load_model(old_version), store.load_model(version))
        for old_version in versions - {version}
    }, missing_count


def _write_span(
    store: StoreGroup,
    model: SharedModel,
    selection: RowSelection,
    displacements: Mapping[int, _Displacement],
    block_bytes: int,
    span: Span,
    source: Source,
) -> int:
    """Write `span` of `store`, and return its count of rows with no data. `model.store` is the original store."""
    original_store = model.store
    blocks = map_blocks(
        lambda _, block: model.build_outputs(model.load_model().transform_block(block)),
        source,
        span,
        block_bytes,
    )
    outputs = concatenate_columns(list(blocks))
    if (is_missing := selection.locate_rows(*span)[0] == NO_SOURCE).any():
        for name in (outputs.keys() & original_store.outputs.keys()) - {"model_version"}:
            stored_values = original_store.read(original_store.outputs[name], *span)
            outputs[name] = outputs[name].astype(stored_values.dtype)
            outputs[name][is_missing] = stored_values[is_missing]
        versions = original_store.read("model_version", *span)
        for version, displacement in displacements.items():
            is_moved = is_missing & (versions == version)
            outputs["embedding"][is_moved] = displacement.apply(outputs["embedding"][is_moved])
    columns = store.map_outputs_to_arrays(outputs) | {
        array: original_store.read(original_store.metadata_arrays[name], *span)
        for name, array in store.metadata_arrays.items()
    }
    for start in range(0, span.row_count, store.chunk_rows):
        chunk = {name: values[start : start + store.chunk_rows] for name, values in columns.items()}
        store.write_chunk((span.start + start) // store.chunk_rows, chunk)
    return int(np.count_nonzero(outputs["status"] == NO_DATA))
