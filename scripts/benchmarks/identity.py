"""The cost of row identity: keyed appends against unkeyed ones and store size, and the memory of an index build."""

import shutil
import time
import tracemalloc
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import patchfold as pf
from patchfold.pipeline.execution.engine import start_engine
from patchfold.pipeline.execution.inputs import open_input
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.ingest.initial_input import record_initial_input
from patchfold.storage.sources import ReadOptions
from scripts.benchmarks.harness import Context, Result

_BATCH_ROWS, _BATCH_COUNT, _SMALL_ROWS, _N_FEATURES = 100, 100, 10_000, 8
_MEMORY_BYTES = 200 * 10**6


def _make_table(start: int, row_count: int) -> pa.Table:
    features = np.random.default_rng(start).random((_N_FEATURES, row_count), np.float32)
    columns = {f"x{index}": values for index, values in enumerate(features)}
    return pa.table({"id": np.arange(start, start + row_count), **columns})


def _create_store(context: Context, name: str, row_count: int, primary_key: str | None) -> pf.Store:
    input_path, path = (
        context.scratch_directory / f"identity-{name}.{suffix}" for suffix in ("parquet", "zarr")
    )
    pq.write_table(_make_table(0, row_count), input_path)
    shutil.rmtree(path, ignore_errors=True)
    return pf.embed(input_path, path, method="pca", keep="id", primary_key=primary_key)


def _get_large_row_count(context: Context) -> int:
    return 1_000_000 if context.quick else 10_000_000


def benchmark_keyed_appends(context: Context) -> Iterator[Result]:
    """Time appends of new rows to three stores, interleaved so that load affects all equally.

    An append rewrites the last chunk, so the large store has as many rows in it as the small ones.
    """
    unkeyed_store = _create_store(context, "unkeyed", _SMALL_ROWS, None)
    large_count = _get_large_row_count(context)
    large_count += -large_count % unkeyed_store.group.chunk_rows + _SMALL_ROWS
    stores = [
        unkeyed_store,
        _create_store(context, "small", _SMALL_ROWS, "id"),
        _create_store(context, "large", large_count, "id"),
    ]
    durations = np.empty((_BATCH_COUNT, len(stores)))
    for batch_index, store_index in np.ndindex(durations.shape):
        table = _make_table(large_count + batch_index * _BATCH_ROWS, _BATCH_ROWS)
        start = time.perf_counter()
        stores[store_index].append(table)
        durations[batch_index, store_index] = time.perf_counter() - start
    unkeyed, small, large = 1000 * np.median(durations, axis=0)
    detail = f"{small:.1f} ms against {unkeyed:.1f} ms"
    yield Result("a keyed 100-row append", small / unkeyed, "× an unkeyed one", at_most=1.5, detail=detail)
    detail = f"{large:.1f} ms against {small:.1f} ms"
    yield Result(
        f"on {large_count:,} rows", large / small, f"× on {_SMALL_ROWS:,}", at_most=1.25, detail=detail
    )


def benchmark_index_memory(context: Context) -> Iterator[Result]:
    """Trace the allocations of building the index of a keyed store again, under a `memory` limit."""
    row_count = _get_large_row_count(context)
    store = _create_store(context, "memory", row_count, "id").group
    source = open_input(store.attrs.sources[0]["location"], ReadOptions(primary_key=("id",)))
    unindexed_store = store.with_attributes(finished=False, checkpoints=None)
    tracemalloc.start()
    with start_engine(Resources(memory=_MEMORY_BYTES)) as engine:
        record_initial_input(unindexed_store, source, time.time_ns(), engine)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield Result(f"indexing {row_count:,} rows", peak_bytes / 1e6, "MB", at_most=_MEMORY_BYTES / 1e6)


PARTS = (benchmark_keyed_appends, benchmark_index_memory)
