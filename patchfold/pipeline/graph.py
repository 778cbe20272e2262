"""The k-NN graph of all rows: scan, partition the rows into overlapping parts, search each part, and merge."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.graph.partition import Partition, merge_neighbors, search_part
from patchfold.landmark.neighbors import find_exact_neighbors, nndescent
from patchfold.landmark.neighbors.index import MAX_POINTS
from patchfold.landmark.neighbors.metrics import (
    compute_squared_metric_distances,
    to_metric_distances,
    validate_metric_input,
)
from patchfold.landmark.numerics.threads import parallel_map, use_threads
from patchfold.landmark.preprocessing.fit_scaling import fit_scaling
from patchfold.landmark.preprocessing.missing_codes import mask_codes
from patchfold.landmark.preprocessing.sample import Sample
from patchfold.landmark.settings import Settings
from patchfold.pipeline.execution.engine import Engine, ThreadedEngine
from patchfold.pipeline.execution.inputs import describe_input
from patchfold.pipeline.execution.job import Job
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.execution.progress import track_progress
from patchfold.pipeline.ingest.resume import open_resumed_input
from patchfold.pipeline.passes.scaled_blocks import map_scaled_blocks
from patchfold.pipeline.passes.scan import scan
from patchfold.storage.fs.spill import BucketFiles, create_scratch_directory, make_records
from patchfold.storage.sources import Source
from patchfold.storage.store.acquisition import acquire_output
from patchfold.storage.store.array_layout import EMBEDDED, NO_DATA
from patchfold.storage.store.chunked_array import find_chunk_fault
from patchfold.storage.store.neighbor_graph import add_graph_arrays, open_graph
from patchfold.storage.store.store import StoreGroup

logger = logging.getLogger("patchfold")

#: The settings that determine a graph.
GRAPH_SETTINGS = ("n_neighbors", "scale", "normalize", "metric", "search", "pca", "random_state", "schema")
_PROBE_COUNT = 500
#: The working memory of a merge task, per neighbor in its output chunk.
_MERGE_BYTES_PER_NEIGHBOR = 64
#: A part that exceeds its planned size by more than this ratio is searched in several batches.
_MAX_OVERSIZE_RATIO = 1.25
_SMALL_PART_ROWS, _MAX_REPLICATION_FACTOR = 1 << 17, 1.5
#: Fractions of `memory`. Up to three copies of the sample exist; the rest is for blocks and neighbor lists.
_PART_MEMORY_FRACTION, _SAMPLE_MEMORY_FRACTION = 0.4, 0.1


def build_graph(job: Job, settings: Settings) -> StoreGroup:
    """Write the neighbor graph of the input of `job`, unless the output already holds it, and return its store."""
    job = job.with_schema(settings.schema)
    source = open_resumed_input(job)
    settings.validate_input(source.n_rows, source.n_features, has_labels=False)
    graph_settings = {name: getattr(settings, name) for name in GRAPH_SETTINGS}
    run_attributes = {"command": "graph", "settings": graph_settings, **describe_input(source, job.options)}
    engine = ThreadedEngine(job.resources)  # the parts are staged on this machine's disk
    with (
        use_threads(engine.total_threads),
        acquire_output(job.output, run_attributes, job.overwrite) as store,
    ):
        if store.finished and _has_intact_chunks(store):
            logger.info(f"{store.location} is already finished: nothing to do.")
        else:
            with create_scratch_directory(store.location) as scratch_path:
                store = _GraphBuilder(source, settings, engine, scratch_path).write_graph(store)
            store.with_attributes(finished=True).publish()
    return open_graph(job.output)


def _has_intact_chunks(store: StoreGroup) -> bool:
    keys = (array.get_chunk_key(index) for array in store.arrays.values() for index in range(array.n_chunks))
    return not any(find_chunk_fault(store.location.read(key)) for key in keys)


class _GraphBuilder:
    """Builds a graph out of core. Recall is measured on probes: sampled rows whose exact neighbors are computed."""

    def __init__(self, source: Source, settings: Settings, engine: Engine, scratch_path: Path) -> None:
        self.source, self.settings, self.engine, self.scratch_path = source, settings, engine, scratch_path
        self.k, self.metric = settings.n_neighbors, settings.metric
        raw_sample = self._draw_sample()
        self.scaling = fit_scaling(
            raw_sample, settings.preprocessing.with_source(source.schema, source.feature_names)
        )
        sample, self.sample = self.scaling.select_valid_rows(raw_sample)
        self._require_enough_rows(sample)
        validate_metric_input(self.metric, mask_codes(sample.rows, self.scaling.sentinels))
        #: The number of valid rows, estimated from the sample until all rows are partitioned.
        self.n_valid, self.sample_row_indices = sample.n_valid, sample.row_numbers
        row_bytes = 12 * self.scaling.n_scaled_features + 100 * max(self.k, 24)
        max_rows_in_memory = max(
            int(_PART_MEMORY_FRACTION * engine.resources.memory_bytes) // row_bytes, 8 * self.k
        )
        self.max_part_rows = min(max_rows_in_memory, int(MAX_POINTS / _MAX_OVERSIZE_RATIO))
        rng = np.random.default_rng(settings.random_state)
        self.probe_indices = np.sort(rng.permutation(len(self.sample))[:_PROBE_COUNT])
        self.search = settings.neighbor_search

    def write_graph(self, store: StoreGroup) -> StoreGroup:
        """Write the graph to `store`, and return the store with its summary attributes."""
        parts, exact_squared_distances = self._partition_rows(self._plan_partition())
        store = add_graph_arrays(store, self.source.n_rows, self.k).with_attributes(finished=False).publish()
        squared_distances = self._merge_neighbor_lists(self._search_parts(parts, store), store)
        summary: dict[str, Any] = {
            "search": self.search.backend,
            "recall": nndescent.compute_recall(squared_distances, exact_squared_distances),
            "recall_rows": len(self.probe_indices),
            "parts": int(np.count_nonzero(parts.sizes)),
            "copies": float(parts.sizes.sum() / self.n_valid),
        }
        return store.with_attributes(summary=summary, no_data_rows=self.source.n_rows - self.n_valid)

    def _plan_partition(self) -> Partition:
        """Return the largest parts that fit in memory, or small, faster parts if few rows would be replicated."""

        def build_partition(max_rows: int) -> Partition:
            return Partition.from_sample(
                self.sample, self.n_valid, max_rows, self.k, self.metric, self.settings.random_state
            )

        requires_single_part = self.settings.search != "auto" and self.n_valid <= self.max_part_rows
        if min(self.max_part_rows, self.n_valid) > 2 * _SMALL_PART_ROWS and not requires_single_part:
            with suppress(PatchfoldError):  # the sample is too small for that many parts
                fine_partition = build_partition(_SMALL_PART_ROWS)
                if np.count_nonzero(
                    fine_partition.assign_parts(self.sample) >= 0
                ) < _MAX_REPLICATION_FACTOR * len(self.sample):
                    return fine_partition
        return build_partition(self.max_part_rows)

    def _draw_sample(self) -> Sample:
        row_bytes = self.source.n_features * max(self.source.dtype.itemsize, 4)
        max_rows = max(
            int(_SAMPLE_MEMORY_FRACTION * self.engine.resources.memory_bytes) // row_bytes, 2 * _PROBE_COUNT
        )
        sample = scan(self.source, self.settings, self.engine, max_sample_rows=max_rows).sample
        self._require_enough_rows(sample)
        return sample

    def _require_enough_rows(self, sample: Sample) -> None:
        if len(sample.rows) <= self.k:
            raise PatchfoldError(
                f"{self.k} neighbors need more than the {len(sample.rows)} rows that have enough data. "
                "Lower `n_neighbors`, or impute the missing values."
            )

    def _partition_rows(self, partition: Partition) -> tuple[BucketFiles, np.ndarray]:
        """Write each row to its parts. Also return the probes' exact squared distances (n_probes, k + 1), with self."""
        dtype = np.dtype([("number", np.int64), ("values", np.float32, (self.scaling.n_scaled_features,))])
        parts, probe_rows = (
            BucketFiles(self.scratch_path / "rows", dtype, len(partition.centroids)),
            self.sample[self.probe_indices],
        )
        nearest_squared = np.full((len(probe_rows), self.k + 1), np.inf, np.float32)

        def select_smallest(squared_distances: np.ndarray) -> np.ndarray:
            return np.partition(squared_distances, min(self.k, squared_distances.shape[1] - 1))[
                :, : self.k + 1
            ].copy()

        def assign_block(
            first_row: int, rows: np.ndarray, _: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
            valid_mask = ~np.isnan(rows).any(axis=1)  # a detected code never costs a row its neighbors
            rows = rows[valid_mask]
            batches = (rows[start : start + 2048] for start in range(0, len(rows), 2048))
            candidates = parallel_map(
                lambda batch: select_smallest(
                    compute_squared_metric_distances(self.metric, probe_rows, batch)
                ),
                batches,
            )
            return (
                partition.assign_parts(rows),
                make_records(dtype, first_row + np.flatnonzero(valid_mask), rows),
                candidates,
            )

        self.n_valid = 0
        for part_indices, row_records, candidates in map_scaled_blocks(
            assign_block, self.source, self.scaling, self.engine, "Partitioning", "partition"
        ):
            self.n_valid += len(row_records)
            parts.add(part_indices, row_records)
            nearest_squared = select_smallest(np.hstack([nearest_squared, *candidates]))
        return parts, np.sort(nearest_squared)

    def _search_parts(self, parts: BucketFiles, store: StoreGroup) -> BucketFiles:
        """Search every part, and return the neighbor lists bucketed by output chunk."""
        shape, total_rows = (self.k,), int(parts.sizes.sum())
        dtype = np.dtype([("number", np.int64), ("others", np.int64, shape), ("squared", np.float32, shape)])
        neighbor_lists = BucketFiles(self.scratch_path / "lists", dtype, store.arrays["status"].n_chunks)
        largest_first = np.argsort(-parts.sizes, kind="stable").tolist()
        batches = (
            batch
            for part in largest_first
            for batch in parts.drain(part, int(self.max_part_rows * _MAX_OVERSIZE_RATIO))
        )
        with track_progress("Searching", total_rows) as advance:
            for batch in batches:
                row_indices, rows = self._pad_small_part(
                    batch["number"], np.ascontiguousarray(batch["values"])
                )
                self.search = self.search.resolve_backend(
                    total_rows, rows, self.k
                )  # resolved on the largest part
                neighbor_indices, squared_distances = search_part(
                    rows, self.k, self.search, self.engine.total_threads
                )
                neighbor_lists.add(
                    row_indices[:, None] // store.chunk_rows,
                    make_records(dtype, row_indices, row_indices[neighbor_indices], squared_distances),
                )
                advance(len(batch))
        return neighbor_lists

    def _pad_small_part(self, row_indices: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `row_indices` and `rows`, extended with the nearest sampled rows if there are k or fewer."""
        if len(rows) > self.k:
            return row_indices, rows
        sample_indices = find_exact_neighbors(self.metric, rows, self.sample, self.k + 1)[0].ravel()
        row_indices, unique_indices = np.unique(
            np.append(row_indices, self.sample_row_indices[sample_indices]), return_index=True
        )
        return row_indices, np.concatenate([rows, self.sample[sample_indices]])[unique_indices]

    def _merge_neighbor_lists(self, neighbor_lists: BucketFiles, store: StoreGroup) -> np.ndarray:
        """Write each row's k nearest candidates to `store`, and return the probes' squared distances (n_probes, k)."""
        probe_row_indices = self.sample_row_indices[self.probe_indices]

        def merge_chunk(span: Span) -> np.ndarray:
            start, chunk_index, shape = span.start, span.start // store.chunk_rows, (span.row_count, self.k)
            neighbor_indices, squared_distances = np.full(shape, -1), np.full(shape, np.inf, np.float32)
            for batch in neighbor_lists.drain(chunk_index, store.chunk_rows):
                candidates = (np.ascontiguousarray(batch[name]) for name in ("others", "squared"))
                merge_neighbors(batch["number"] - start, *candidates, neighbor_indices, squared_distances)
            distances = np.where(
                neighbor_indices < 0, np.nan, to_metric_distances(self.metric, squared_distances)
            )
            status = np.where(neighbor_indices[:, 0] < 0, NO_DATA, EMBEDDED)
            store.write_chunk(
                chunk_index, {"indices": neighbor_indices, "distances": distances, "status": status}
            )
            return squared_distances[
                probe_row_indices[probe_row_indices // store.chunk_rows == chunk_index] - start
            ]

        task_bytes = store.chunk_rows * self.k * _MERGE_BYTES_PER_NEIGHBOR
        batch_size = max(1, self.engine.resources.memory_bytes // task_bytes)
        probe_distances = self.engine.map_spans(
            merge_chunk, store.n_rows, store.chunk_rows, name="neighbors", max_batch_size=batch_size
        )
        return np.concatenate(list(probe_distances))
