"""End-to-end `patchfold embed` processes, against one read of the input and against scikit-learn."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zarr

from scripts.benchmarks.harness import Context, ResourceUsage, Result, run_patchfold, run_python
from scripts.benchmarks.inputs import compute_min_r2, create_roll_zarr, generate_swiss_roll

N_FEATURES = 128

READ_SCRIPT = """
import sys, dask.array as da
da.from_zarr(sys.argv[1]).map_blocks(lambda block: block[:1, :1].copy(), chunks=(1, 1)).compute()
"""

# Fits 4,096 rows, then transforms a slice in two processes. Only the transform is timed.
_DASK_SKLEARN_SCRIPT = """
import sys, time, dask.array as da
from distributed import Client
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
source, n_rows, output = sys.argv[1], int(sys.argv[2]), sys.argv[3]
with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
    rows = da.from_zarr(source)
    model = make_pipeline(StandardScaler(), LocallyLinearEmbedding(n_neighbors=12, random_state=0))
    model.fit(rows[:4096].compute())
    def transform_rows(row_count):
        subset = rows[:row_count].rechunk((row_count // 4, -1))
        subset.map_blocks(model.transform, chunks=(row_count // 4, 2), dtype=float).to_zarr(output, overwrite=True)
    transform_rows(400)
    start = time.perf_counter()
    transform_rows(n_rows)
    open(output + ".seconds", "w").write(str(time.perf_counter() - start))
"""

_SKLEARN_LTSA_SCRIPT = """
import sys, numpy as np
from sklearn.manifold import LocallyLinearEmbedding
np.save(sys.argv[2], LocallyLinearEmbedding(n_neighbors=12, method="ltsa").fit_transform(np.load(sys.argv[1])))
"""


def run_embed(source: Path, output: Path, *flags: object) -> ResourceUsage:
    shutil.rmtree(output, ignore_errors=True)
    return run_patchfold("embed", source, "-o", output, *flags)


def compute_first_chunk_r2(source: Path, output: Path) -> float:
    """Return the minimum R² of the true coordinates in the first chunk of `source`, a `create_roll_zarr` array."""
    n_rows, n_features = zarr.open_array(source).chunks
    return compute_min_r2(
        zarr.open_array(output / "embedding")[:n_rows], generate_swiss_roll(n_rows, n_features)[1]
    )


def warm_kernel_cache(context: Context, n_features: int) -> None:
    """Compile the Numba kernels for `n_features` with an untimed run."""
    run_embed(
        create_roll_zarr(context.scratch_directory, 60_000, n_features),
        context.scratch_directory / "out.zarr",
    )


def benchmark_end_to_end(context: Context) -> Iterator[Result]:
    n_rows, peer_row_count = (1_000_000, 8_000) if context.quick else (10_000_000, 60_000)
    source, output = (
        create_roll_zarr(context.scratch_directory, n_rows, N_FEATURES),
        context.scratch_directory / "out.zarr",
    )
    case = f"embed {n_rows:,} × {N_FEATURES}"

    def get_target(bound: float) -> float | None:
        return None if context.quick else bound  # at a tenth of the size, start-up and the fit dominate

    warm_kernel_cache(context, N_FEATURES)
    small_usage = run_embed(create_roll_zarr(context.scratch_directory, n_rows // 10, N_FEATURES), output)
    read_seconds = min(run_python("-c", READ_SCRIPT, source).seconds for _ in range(2))
    usage = run_embed(source, output)
    detail = (
        f"{usage.seconds:.1f} s against {read_seconds:.1f} s; R² {compute_first_chunk_r2(source, output):.4f}"
    )
    yield Result(
        f"{case}: time over one Dask read",
        usage.seconds / read_seconds,
        "×",
        at_most=get_target(5),
        detail=detail,
    )
    yield Result(f"{case}: peak memory", usage.peak_bytes / 1e9, "GB", at_most=1.5)
    yield Result(
        f"{case}: peak memory over that of a tenth of the rows",
        usage.peak_bytes / small_usage.peak_bytes,
        "×",
        at_most=get_target(1.25),
        detail=f"{small_usage.peak_bytes / 1e9:.2f} GB and {small_usage.seconds:.1f} s for the tenth",
    )
    run_python("-c", _DASK_SKLEARN_SCRIPT, source, peer_row_count, context.scratch_directory / "peer.zarr")
    peer_seconds = (
        float((context.scratch_directory / "peer.zarr.seconds").read_text()) * n_rows / peer_row_count
    )
    yield Result(
        f"{case}: speed over Dask with scikit-learn on two processes",
        peer_seconds / usage.seconds,
        "×",
        at_least=get_target(30),
        detail=(
            f"the peer's {peer_seconds:,.0f} s is extrapolated from {peer_row_count:,} rows, "
            f"without its start-up or fit"
        ),
    )


def benchmark_small(context: Context) -> Iterator[Result]:
    source, output = context.scratch_directory / "roll-5000.npy", context.scratch_directory / "out.zarr"
    np.save(source, generate_swiss_roll(5000)[0])
    repeats = range(2 if context.quick else 4)
    peer_seconds = min(
        run_python("-c", _SKLEARN_LTSA_SCRIPT, source, context.scratch_directory / "peer.npy").seconds
        for _ in repeats
    )
    seconds = min(run_embed(source, output).seconds for _ in repeats)
    yield Result(
        "embed 5,000 × 3 from the command line: time over a scikit-learn LTSA script",
        seconds / peer_seconds,
        "×",
        at_most=1,
        detail=f"{seconds:.2f} s against {peer_seconds:.2f} s",
    )


PARTS = (benchmark_end_to_end, benchmark_small)
