"""The `append` command: find the new rows, write their embedding past the store's end, and commit atomically."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError, UsageError
from patchfold.incremental.priority_sample import PrioritySample, get_sample_capacity
from patchfold.monitoring.batch_monitor import compute_block_statistics, find_new_clusters
from patchfold.monitoring.batch_report import build_batch_report
from patchfold.monitoring.batch_statistics import BatchStatistics
from patchfold.monitoring.new_clusters import NewClusters
from patchfold.pipeline.execution.engine import map_blocks, start_engine
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.ingest.append_plan import AppendPlan
from patchfold.pipeline.ingest.batch_input import Batch, open_batch
from patchfold.pipeline.ingest.digest import (
    BLOCK_BYTES,
    digest_hashes,
    digest_source,
    format_digest,
    hash_columns,
)
from patchfold.pipeline.ingest.legacy_records import ensure_indexes
from patchfold.pipeline.ingest.row_hashes import MAX_BLOCK_ROWS
from patchfold.pipeline.passes.transform import SharedModel, infer_output_dtypes, rechunk_columns
from patchfold.storage.sources import Source
from patchfold.storage.store import batch_log
from patchfold.storage.store.metadata_columns import MetadataColumnMap
from patchfold.storage.store.row_rewrites import rewrite_rows
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.transaction import Transaction, open_transaction
from patchfold.storage.store.update_sample import add_to_sample, remove_from_sample
from patchfold.storage.store.window_tails import open_appended_windows, save_window_tails

#: A batch up to this size is transformed in the calling thread, which is faster than scheduling tasks.
_SMALL_BYTES = 4 << 20


@dataclass(frozen=True)
class AppendResult:
    """The result of an append. For a repeated `batch_id` it describes the rows that the first call stored."""

    store: StoreGroup = field(repr=False)
    n_appended: int  #: the number of rows that this call added
    skipped: list[str]  #: the files, or the batch, that the store held already
    start: int  #: the store's row at which the batch begins
    rows: int = 0
    model_version: int | None = None
    no_data: int = 0
    novel_fraction: float = 0.0  #: novel or new-cluster rows, as a fraction of the rows that have data
    alarm_fraction: float = 0.0  #: novel, new-cluster, no-data or outage rows, as a fraction of all rows
    new_group_rows: int = 0
    median_novelty: float | None = None
    verdict: str | None = None  #: `usual`, `outliers`, `drift` or `outage`
    outage: Mapping[str, str] = field(default_factory=dict)  #: `dead` or `frozen`, by feature
    features: Mapping[str, float] = field(default_factory=dict)  #: attribution fractions of the top features
    #: The mean shift of those features, in baseline standard deviations.
    shifts: Mapping[str, float] = field(default_factory=dict)
    since: Mapping[str, Any] | None = None  #: the `row` and `time` at which a persistent change began
    #: By attributed feature: its `kind` of change, the `row` and `time` at which it began, and whether it is `ongoing`.
    changes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    updated: int = 0  #: the number of stored rows that got new values under their primary key
    skipped_rows: int = 0  #: the number of rows that were read and changed nothing
    corrected: int = 0  #: the number of stored rows whose partially written lines were completed
    refused: Mapping[str, str] = field(default_factory=dict)  #: the error message of each rejected file

    @property
    def inserted(self) -> int:
        """The same as `n_appended`."""
        return self.n_appended

    @cached_property
    def embedding(self) -> np.ndarray:
        return self._read_output("embedding")

    @cached_property
    def novelty(self) -> np.ndarray:
        return self._read_output("novelty")

    @cached_property
    def in_new_group(self) -> np.ndarray:
        return (
            self._read_output("in_new_group")
            if "in_new_group" in self.store.outputs
            else np.zeros(self.rows, bool)
        )

    @cached_property
    def predicted_label(self) -> np.ndarray | None:
        """None unless the model was fitted with classes."""
        return self._read_output("predicted_label") if "predicted_label" in self.store.outputs else None

    @cached_property
    def label_confidence(self) -> np.ndarray | None:
        return self._read_output("label_confidence") if "label_confidence" in self.store.outputs else None

    def _read_output(self, output: str) -> np.ndarray:
        return self.store.read(self.store.outputs[output], self.start, self.start + self.rows)

    def to_json(self) -> dict[str, Any]:
        values = {result_field.name: getattr(self, result_field.name) for result_field in fields(self)}
        return values | {
            "inserted": self.inserted,
            "store": str(self.store.location),
            "total_rows": self.store.n_rows,
        }


class RejectedFilesError(PatchfoldError):
    """Some input files were rejected. The others are stored, and `result` describes them."""

    def __init__(self, result: AppendResult) -> None:
        first_message, *other_messages = result.refused.values()
        rejected_note = f" {len(other_messages):,} more files were refused too." if other_messages else ""
        stored_note = (
            f" The other files' {result.n_appended:,} new rows are stored." if result.n_appended else ""
        )
        super().__init__(first_message + rejected_note + stored_note)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return RejectedFilesError, (self.result,)


def append(
    store: StoreGroup,
    rows: Any,
    batch_id: Any,
    labels: Any,
    read_options: Mapping[str, Any],
    resources: Resources,
    is_growing: bool = False,
) -> AppendResult:
    """Atomically add those `rows` that `store` lacks, and update those whose key it has.

    `read_options` override the store's recorded ones. If `is_growing`, an unterminated last line is never stored,
    and a row without its key is left out.
    """
    batch_id = None if batch_id is None else str(batch_id)
    if batch_id == "":
        raise UsageError("`batch_id` is empty. Pass a non-empty identifier, or omit it.")
    if len(store.shape) > 1:
        raise PatchfoldError(
            f"{store.location} is a cube, whose fixed grid cannot take more rows. Use `patchfold apply`."
        )
    read_options = {**read_options, "threads": resources.thread_count}
    batch = open_batch(store, rows, read_options, labels, batch_id is not None, is_growing)
    entry: dict[str, Any] = {"id": None, "digest": None}
    if batch_id is not None and batch.source is not None:
        entry = {"id": batch_id, **_compute_batch_digests(store, batch.source)}
    with open_transaction(store.location) as transaction:
        if entry["id"] is not None and (logged_entry := batch_log.find_batch(transaction.store, entry["id"])):
            if any(logged_entry[name] not in (value, None) for name, value in entry.items()):
                raise PatchfoldError(
                    f"{store.location} holds a batch {batch_id!r} with different rows. Pass another `batch_id`."
                )
            result = AppendResult(
                transaction.store,
                0,
                [f"batch {batch_id!r}"],
                skipped_rows=batch.source.n_rows if batch.source else 0,
                **_select_result_fields(logged_entry),
            )
        else:
            if batch.files:
                ensure_indexes(transaction)
            plan = AppendPlan(transaction.store, batch, batch_id is not None)
            result = _commit_batch(transaction, batch, plan, entry, resources)
            batch.update_stat_cache(store)
    if batch.refused:
        raise RejectedFilesError(replace(result, refused=batch.refused))
    return result


def check_rows(store: StoreGroup, rows: Any, labels: Any, read_options: Mapping[str, Any]) -> None:
    """Raise the error that appending the in-memory `rows` would raise for their content. Write nothing."""
    if (source := open_batch(store, rows, read_options, labels).source) is not None:
        source.read(0, source.n_rows)
        MetadataColumnMap.from_source(store, source).read_columns(source, 0, source.n_rows)


def _compute_batch_digests(store: StoreGroup, source: Source) -> dict[str, Any]:
    """Return digests of the features of `source`, and of its metadata columns in the store's dtypes."""
    column_map, metadata_digest = MetadataColumnMap.from_source(store, source), 0
    for start in range(0, source.n_rows if column_map.arrays else 0, MAX_BLOCK_ROWS):
        stop = min(start + MAX_BLOCK_ROWS, source.n_rows)
        metadata_digest += digest_hashes(
            hash_columns(column_map.read_columns(source, start, stop).values(), stop - start), start
        )
    return {"digest": digest_source(source), "carried_digest": format_digest(metadata_digest)}


def _select_result_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of the batch log `entry` that are fields of `AppendResult`."""
    return {
        result_field.name: entry[result_field.name]
        for result_field in fields(AppendResult)
        if result_field.name in entry
    }


def _read_timestamp(store: StoreGroup, source: Source, column_map: MetadataColumnMap, row: int) -> str | None:
    """Return the value of `row` of `source` in the store's first datetime column as ISO 8601, or None."""
    for array, (time,) in column_map.read_columns(source, row, row + 1).items():
        if isinstance(time, np.datetime64):
            seconds = time.astype("datetime64[s]")
            suffix = "Z" if store.is_utc(array) else ""
            return None if np.isnat(time) else f"{seconds if seconds == time else time}{suffix}"
    return None


def _commit_batch(
    transaction: Transaction, batch: Batch, plan: AppendPlan, entry: dict[str, Any], resources: Resources
) -> AppendResult:
    """Write the changes of `plan`, log them as `entry`, and commit."""
    store = transaction.store
    entry = entry | {"start": store.n_rows, "rows": 0}
    if plan.has_changes or (entry["id"] is not None and not batch.refused):
        model = SharedModel(store, store.resolve_model_version())
        new_rows = plan.select_inserted_rows()
        new_rows = None if new_rows is None else open_appended_windows(store, new_rows)
        replacing_rows = plan.select_replacing_rows()
        store = transaction.begin(all(map(_is_small, filter(None, [new_rows, replacing_rows]))))
        store = plan.write_indexes(store)
        if replacing_rows is not None:
            store = remove_from_sample(store, plan.replaced_rows)
        if new_rows is not None:
            store = save_window_tails(store, new_rows)
        if new_rows is not None and new_rows.n_rows:
            store, entry = _insert_rows(store, model, new_rows, entry, resources)
        if entry["rows"] or entry["id"] is not None:
            entry |= {"sources": plan.sources, "read_options": batch.options.to_json()}
            store = batch_log.append_batch_entry(store, entry)
        if replacing_rows is not None:
            store = _replace_rows(store, model, replacing_rows, plan.replaced_rows)
        store = transaction.commit(store)
    return AppendResult(
        store,
        entry["rows"],
        batch.skipped,
        updated=plan.updated_count,
        skipped_rows=plan.skipped_count,
        corrected=plan.corrected_count,
        **_select_result_fields(entry),
    )


def _insert_rows(
    store: StoreGroup, model: SharedModel, source: Source, entry: dict[str, Any], resources: Resources
) -> tuple[StoreGroup, dict[str, Any]]:
    """Write `source` after the last row of `store`. Return the new snapshot, and `entry` with the batch's report."""
    if "in_new_group" not in store.outputs:  # the store's first append
        store = store.add_outputs(infer_output_dtypes(model.load_model()) | {"in_new_group": np.dtype(bool)})
    column_map = MetadataColumnMap.from_source(store, source)
    column_map.warn_of_unmatched_columns(source)
    statistics, sample = _transform_new_rows(
        _AppendTask(store, model, column_map, source.n_rows), source, resources
    )
    entry = entry | {"rows": source.n_rows, "model_version": model.version}
    entry |= build_batch_report(
        statistics,
        model.load_model(),
        source.read,
        store.n_rows,
        batch_log.read_last_batch(model.store),
        partial(_read_timestamp, store, source, column_map),
    )
    store = add_to_sample(store, sample).with_row_count(store.n_rows + source.n_rows)
    return store.with_attributes(no_data_rows=store.attrs.no_data_rows + entry["no_data"]), entry


def _replace_rows(
    store: StoreGroup, model: SharedModel, source: Source, store_rows: np.ndarray
) -> StoreGroup:
    """Overwrite the rows at `store_rows` with the outputs and metadata of `source`."""
    column_map, start = MetadataColumnMap.from_source(store, source), 0
    column_map.warn_of_unmatched_columns(source)
    for block in source.iter_blocks(0, source.n_rows, BLOCK_BYTES):
        row_indices = store_rows[start : start + len(block)]
        metadata = column_map.read_columns(source, start, start := start + len(block))
        for array in column_map.key_arrays:
            for index in np.flatnonzero(store.take_rows(array, row_indices) != metadata[array])[:1]:
                raise PatchfoldError(
                    f"The primary key with {array}={metadata[array][index]} has the same 64-bit hash as the key of "
                    f"the stored row {row_indices[index]:,}. Change that key."
                )
        outputs = model.build_outputs(model.load_model().transform_block(block))
        store = rewrite_rows(store, row_indices, store.map_outputs_to_arrays(outputs) | metadata)
    return store


def _is_small(source: Source) -> bool:
    return source.n_rows * source.n_features * source.dtype.itemsize <= _SMALL_BYTES


def _transform_new_rows(
    task: _AppendTask, source: Source, resources: Resources
) -> tuple[BatchStatistics, PrioritySample]:
    """Run `task` over `source`, directly if it is small, and merge the results."""
    n_rows, n_features = source.n_rows, source.n_features
    if _is_small(source):
        return task(Span(0, n_rows), source)
    task = replace(task, new_clusters=find_new_clusters(task.model.load_model(), source.read, n_rows))
    with start_engine(resources) as engine:
        engine.require_store_access(task.model.store)
        plan = engine.plan_pass(source, task.store.chunk_rows)
        # Task boundaries coincide with chunk boundaries, so that each chunk has one writer.
        first_boundary = plan.task_rows - task.store.n_rows % task.store.chunk_rows
        spans = [
            Span(*bounds) for bounds in pairwise([0, *range(first_boundary, n_rows, plan.task_rows), n_rows])
        ]
        task = replace(task, block_bytes=plan.block_bytes)
        merge = partial(_merge_results, n_features=n_features)
        # Results contain rows, so a binary tree keeps the fewest in memory.
        return engine.reduce_rows(task, merge, source, plan, "Appending", spans, name="append", fan_in=2)


def _merge_results(
    results: Sequence[tuple[BatchStatistics, PrioritySample]], n_features: int
) -> tuple[BatchStatistics, PrioritySample]:
    """Merge the `results` of adjacent row ranges, given in row order."""
    statistics, sample = results[0]
    for next_statistics, next_sample in results[1:]:
        statistics = BatchStatistics.merge([statistics, next_statistics])
        sample = PrioritySample.merge([sample, next_sample], n_features)
    return statistics, sample


@dataclass(frozen=True)
class _AppendTask:
    """Writes one span of the batch after the last row of `store`, and returns its statistics and sample."""

    store: StoreGroup
    model: SharedModel
    column_map: MetadataColumnMap
    n_rows: int
    block_bytes: int | None = None  #: None for a small batch, which is one block
    new_clusters: NewClusters | None = None

    def __call__(self, span: Span, source: Source) -> tuple[BatchStatistics, PrioritySample]:
        store, block_results = self.store, list[tuple[BatchStatistics, PrioritySample]]()
        first_chunk = (store.n_rows + span.start) // store.chunk_rows
        chunks = rechunk_columns(self._iter_output_blocks(span, source, block_results), store.chunk_rows)
        for chunk_index, chunk in enumerate(chunks, first_chunk):
            store.write_chunk(chunk_index, chunk, durable=True)
        return _merge_results(block_results, source.n_features)

    def _iter_output_blocks(
        self, span: Span, source: Source, block_results: list
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield the output arrays of `span` by block, and append each block's statistics to `block_results`.

        The first span starts with the stored rows of the last partial chunk, which is rewritten.
        """
        store, model = self.store, self.model.load_model()
        if span.start == 0 and store.n_rows % store.chunk_rows:
            yield {name: store.read_chunk(name, store.n_rows // store.chunk_rows) for name in store.columns}
        threshold = min(store.attrs.sample_threshold, get_sample_capacity(source.n_features) / self.n_rows)

        def transform_block(first_row: int, block: np.ndarray) -> dict[str, np.ndarray]:
            result = model.transform_block(block)
            in_new_group, statistics = compute_block_statistics(
                model, block, result.novelty, first_row, self.n_rows, self.new_clusters
            )
            block_results.append(
                (
                    statistics,
                    PrioritySample.from_block(
                        block, result.novelty, store.n_rows + first_row, threshold, in_new_group
                    ),
                )
            )
            outputs = self.model.build_outputs(result) | {"in_new_group": in_new_group}
            return store.map_outputs_to_arrays(outputs) | self.column_map.read_columns(
                source, first_row, first_row + len(block)
            )

        if self.block_bytes is None:
            yield transform_block(0, source.read(*span))
        else:
            yield from map_blocks(transform_block, source, span, self.block_bytes)
