"""Scalability under a memory limit, worker processes, resumption and task planning."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr
from distributed import Client
from numcodecs import Zstd

import patchfold as pf
from patchfold.pipeline.execution.resources import get_cpu_count
from scripts.benchmarks.embed import compute_first_chunk_r2, run_embed, warm_kernel_cache
from scripts.benchmarks.harness import Context, ResourceUsage, Result, measure_min_seconds, run_python
from scripts.benchmarks.inputs import create_roll_zarr

MEMORY_LIMIT_BYTES = 2 * 10**9

_MEMORY_LIMIT_SCRIPT = f"""
import resource
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY_LIMIT_BYTES}, {MEMORY_LIMIT_BYTES}))
from patchfold.__main__ import run
run()
"""

# Exits when the scan first requests a chunk that the fingerprint has not read.
_PLANNING_SCRIPT = """
import os, sys, numpy as np, dask.array as da, patchfold as pf
def create_block(block_id=None):
    if 0 < block_id[0] < 5000:
        os._exit(0)
    return np.zeros((100_000, 32), "f4")
rows = da.map_blocks(create_block, chunks=((100_000,) * 100_000, (32,)), meta=np.empty((0, 0), "f4"))
pf.embed(rows, sys.argv[1])
"""


def create_repeated_zarr(source: Path, repeat_count: int) -> Path:
    """Return a Zarr array that repeats `source`. Its chunks are hard links, each of which is read and decoded."""
    path = source.with_name(f"{source.stem}-{repeat_count}-times.zarr")
    if not path.exists():
        array, partial_path = zarr.open_array(source), path.with_suffix(".partial")
        shape = (array.shape[0] * repeat_count, array.shape[1])
        zarr.create_array(partial_path, shape=shape, chunks=array.chunks, dtype=array.dtype, overwrite=True)
        for index in range(array.nchunks * repeat_count):
            (partial_path / f"c/{index}").mkdir(parents=True)
            os.link(source / f"c/{index % array.nchunks}/0", partial_path / f"c/{index}/0")
        partial_path.rename(path)
    return path


def run_embed_with_memory_limit(source: Path, output: Path) -> ResourceUsage:
    """Run `patchfold embed` under an address-space limit, which is stricter than an RSS limit."""
    shutil.rmtree(output, ignore_errors=True)
    return run_python("-c", _MEMORY_LIMIT_SCRIPT, "embed", source, "-o", output)


def benchmark_tall(context: Context) -> Iterator[Result]:
    n_rows, output = 500_000 if context.quick else 10_000_000, context.scratch_directory / "out.zarr"
    source = create_roll_zarr(context.scratch_directory, n_rows, 32)
    warm_kernel_cache(context, 32)
    baseline_usage, baseline_r2 = (
        run_embed_with_memory_limit(source, output),
        compute_first_chunk_r2(source, output),
    )
    large_usage, large_r2 = (
        run_embed_with_memory_limit(create_repeated_zarr(source, 10), output),
        compute_first_chunk_r2(source, output),
    )
    case = f"{10 * n_rows:,} × 32 under a 2 GB cap"
    detail = (
        f"{large_usage.seconds:.1f} s against {baseline_usage.seconds:.1f} s; "
        f"peak {large_usage.peak_bytes / 1e9:.2f} GB"
    )
    yield Result(
        f"{case}: time over a tenth's",
        large_usage.seconds / baseline_usage.seconds,
        "×",
        at_most=11,
        detail=detail,
    )
    yield Result(
        f"{case}: R²",
        large_r2,
        "",
        at_least=round(baseline_r2 - 0.005, 3),
        detail=f"{baseline_r2:.4f} for a tenth",
    )


def benchmark_wide(context: Context) -> Iterator[Result]:
    n_features, distinct_row_count, repeat_count = (
        (2_000, 8_000, 2) if context.quick else (20_000, 20_000, 10)
    )
    source, output = (
        create_roll_zarr(context.scratch_directory, distinct_row_count, n_features),
        context.scratch_directory / "out.zarr",
    )
    usage = run_embed_with_memory_limit(create_repeated_zarr(source, repeat_count), output)
    yield Result(
        f"{distinct_row_count * repeat_count:,} × {n_features:,} under a 2 GB cap: peak memory",
        usage.peak_bytes / 1e9,
        "GB",
        at_most=2,
        detail=f"{usage.seconds:.0f} s; R² {compute_first_chunk_r2(source, output):.3f}",
    )


def _count_written_chunks(store: Path) -> int:
    return len(list(store.glob("status/c/*")))


def benchmark_workers(context: Context) -> Iterator[Result]:
    n_rows, output = 500_000 if context.quick else 10_000_000, context.scratch_directory / "out.zarr"
    source, n_rows = (
        create_repeated_zarr(create_roll_zarr(context.scratch_directory, n_rows, 32), 3),
        3 * n_rows,
    )
    warmup_source = create_roll_zarr(
        context.scratch_directory, 500_000, 32
    )  # enough tasks to load the libraries in every worker
    fitted_store = pf.embed(
        zarr.open_array(source)[:200_000], context.scratch_directory / "fitted.zarr", overwrite=True
    )

    def time_apply(rows: Path = source, **resources: object) -> float:
        shutil.rmtree(output, ignore_errors=True)
        start = time.perf_counter()
        fitted_store.apply(rows, output, **resources)
        return time.perf_counter() - start

    def measure_min_apply_seconds(**resources: object) -> float:
        time_apply(warmup_source, **resources)
        return min(time_apply(**resources) for _ in range(3))

    def kill_worker(pid: int) -> None:
        while not _count_written_chunks(output):
            time.sleep(0.01)
        os.kill(pid, signal.SIGKILL)

    threaded_seconds, expected_embedding = measure_min_apply_seconds(workers=2), pf.open(output).embedding[:]
    seconds = {}
    for worker_count in (1, 2):
        client_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "set_as_default": False}
        with Client(n_workers=worker_count, threads_per_worker=1, **client_options) as client:
            seconds[worker_count] = measure_min_apply_seconds(client=client)
            if worker_count == 2:
                shutil.rmtree(output)
                threading.Thread(
                    target=kill_worker, args=[min(client.run(os.getpid).values())], daemon=True
                ).start()
                time_apply(client=client)
    case = f"propagation of {n_rows:,} × 32 on two worker processes"
    detail = f"{seconds[2]:.1f} s; one process {seconds[1]:.1f} s; two threads {threaded_seconds:.1f} s"
    min_speedup, max_time_ratio = (None, None) if context.quick else (1.8, 1.25)
    yield Result(f"{case}: speed over one", seconds[1] / seconds[2], "×", at_least=min_speedup, detail=detail)
    yield Result(f"{case}: time over two threads", seconds[2] / threaded_seconds, "×", at_most=max_time_ratio)
    relative_error = (
        np.abs(pf.open(output).embedding[:] - expected_embedding).max() / expected_embedding.std()
    )
    yield Result(
        f"{case}, one killed: largest change of a coordinate",
        float(relative_error),
        "of the spread",
        at_most=1e-5,
    )


def benchmark_resume(context: Context) -> Iterator[Result]:
    n_rows, output = 1_000_000 if context.quick else 10_000_000, context.scratch_directory / "out.zarr"
    source = create_roll_zarr(context.scratch_directory, n_rows, 128)
    uninterrupted_seconds = min(
        run_embed(source, output).seconds for _ in range(2)
    )  # the first run may have a cold page cache
    shutil.rmtree(output)
    command = ["-m", "patchfold", "embed", source, "-o", output, "--quiet"]
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL) as process:
        time.sleep(0.8 * uninterrupted_seconds)
        process.kill()
    written_chunk_count, resume_seconds = _count_written_chunks(output), run_python(*command).seconds
    yield Result(
        f"{n_rows:,} × 128 killed at 80% and run again: time over a whole run",
        resume_seconds / uninterrupted_seconds,
        "×",
        at_most=None if context.quick else 0.5,
        detail=(
            f"{resume_seconds:.1f} s against {uninterrupted_seconds:.1f} s; "
            f"{written_chunk_count} of {_count_written_chunks(output)} chunks were already written"
        ),
    )


def benchmark_decodes(context: Context) -> Iterator[Result]:
    """Compare `embed` with its lower bound: decoding the input once for each of the two passes."""
    source = create_repeated_zarr(
        create_roll_zarr(context.scratch_directory, 500_000, 128), 2 if context.quick else 20
    )
    array, output = zarr.open_array(source), context.scratch_directory / "out.zarr"

    def decode_chunk(path: Path) -> None:
        Zstd().decode(np.fromfile(path, np.uint8), np.empty(array.chunks, array.dtype))

    warm_kernel_cache(context, 128)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        lower_bound_seconds = 2 * measure_min_seconds(
            lambda: list(pool.map(decode_chunk, source.glob("c/*/0"))), 2
        )
    embed_seconds = min(run_embed(source, output).seconds for _ in range(2))
    yield Result(
        f"embed {array.shape[0]:,} × 128: time over two bare decodes",
        embed_seconds / lower_bound_seconds,
        "×",
        at_most=None if context.quick else 1.15,
        detail=f"{embed_seconds:.1f} s against {lower_bound_seconds:.1f} s",
    )


def benchmark_planning(context: Context) -> Iterator[Result]:
    shutil.rmtree(output := context.scratch_directory / "out.zarr", ignore_errors=True)
    usage = run_python("-c", _PLANNING_SCRIPT, output)
    case = "10,000,000,000 lazy rows in 100,000 chunks"
    yield Result(f"{case}: from start-up to the first task", usage.seconds, "s", at_most=10)
    yield Result(f"{case}: peak memory", usage.peak_bytes / 1e9, "GB", at_most=1)


PARTS = (
    benchmark_tall,
    benchmark_wide,
    benchmark_workers,
    benchmark_resume,
    benchmark_decodes,
    benchmark_planning,
)
