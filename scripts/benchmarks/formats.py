"""Input format overhead: `embed` from each format, against `embed` of the same values from a 2-D Zarr array."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import dask.array as da
import h5py
import numpy as np
import scipy.io
import scipy.sparse
import xarray as xr
import zarr
from zarr.codecs import BloscCodec

from patchfold.storage.sources import open_source
from patchfold.storage.sources.arrays.zarr_local_reader import LocalChunkReader
from scripts.benchmarks.harness import Context, ResourceUsage, Result, measure_min_seconds, run_patchfold
from scripts.benchmarks.inputs import create_roll_zarr, generate_swiss_roll
from tests.single_cell_files import write_cellranger_directory, write_cellranger_h5

MEMORY_MB = 500


def run_embed_with_budget(context: Context, path: Path, *options: str) -> ResourceUsage:
    output = context.scratch_directory / "formats-output.zarr"
    shutil.rmtree(output, ignore_errors=True)
    return run_patchfold("embed", path, "-o", output, "--memory", f"{MEMORY_MB}MB", "--quiet", *options)


def compare_with_zarr(
    context: Context,
    case: str,
    usage: ResourceUsage,
    zarr_usage: ResourceUsage,
    read_with_library: Callable[[], object],
    read_count: int,
) -> Iterator[Result]:
    """Yield the time and peak memory of `usage` relative to `zarr_usage`.

    The time of `read_count` calls of `read_with_library` is subtracted first.
    """
    read_seconds = measure_min_seconds(read_with_library, 1 if context.quick else 2)
    detail = (
        f"{usage.seconds:.2f} s, less {read_count} × {read_seconds:.2f} s for a plain read; "
        f"from Zarr {zarr_usage.seconds:.2f} s"
    )
    yield Result(
        f"embed from {case}",
        (usage.seconds - read_count * read_seconds) / zarr_usage.seconds,
        "× Zarr",
        at_most=1.5,
        detail=detail,
    )
    extra_megabytes = (usage.peak_bytes - zarr_usage.peak_bytes) / 1e6
    detail = f"peak {usage.peak_bytes / 1e6:.0f} MB; from Zarr {zarr_usage.peak_bytes / 1e6:.0f} MB"
    yield Result(
        f"its memory, with --memory {MEMORY_MB}MB",
        extra_megabytes,
        "MB over Zarr",
        at_most=MEMORY_MB,
        detail=detail,
    )


def benchmark_dense(context: Context) -> Iterator[Result]:
    """Embed a Swiss roll from a band-sequential NetCDF cube with xarray's default encoding."""
    n_rows, n_features = (100_000, 32) if context.quick else (2_000_000, 64)
    zarr_path = create_roll_zarr(context.scratch_directory, n_rows, n_features)
    netcdf_path = zarr_path.with_suffix(".nc")
    if not netcdf_path.exists():
        bands = np.ascontiguousarray(zarr.open_array(zarr_path)[:].T)
        xr.Dataset({"light": (("band", "y", "x"), bands.reshape(n_features, -1, 1000))}).to_netcdf(
            netcdf_path
        )
    run_embed_with_budget(
        context, create_roll_zarr(context.scratch_directory, 20_000, n_features)
    )  # compiles the kernels
    zarr_usage, shape_label = run_embed_with_budget(context, zarr_path), f"{n_rows:,} × {n_features}"
    usage = run_embed_with_budget(context, netcdf_path)
    yield from compare_with_zarr(
        context, f"a NetCDF cube, {shape_label}", usage, zarr_usage, lambda: xr.load_dataset(netcdf_path), 2
    )


def benchmark_cells(context: Context) -> Iterator[Result]:
    """Embed Poisson counts whose rates follow a Swiss roll. About 10% of the values are nonzero."""
    n_rows, n_features = (10_000, 300) if context.quick else (200_000, 2000)
    path = context.scratch_directory / f"cells-{n_rows}x{n_features}.h5ad"
    zarr_path, cellranger_h5_path, cellranger_directory = (
        path.with_suffix(suffix) for suffix in (".zarr", ".h5", ".10x")
    )
    if not path.exists():
        array = zarr.create_array(
            zarr_path, shape=(n_rows, n_features), chunks=(2500, n_features), dtype="f4", overwrite=True
        )
        blocks = []
        for start in range(0, n_rows, 2500):
            latent_rows = generate_swiss_roll(2500, n_features, noise=0, seed=start)[0]
            counts = (
                np.random.default_rng(start)
                .poisson(0.07 * np.exp(latent_rows * n_features**0.5 / 20))
                .astype("f4")
            )
            array[start : start + 2500] = counts
            blocks.append(scipy.sparse.csr_matrix(counts))
        matrix = scipy.sparse.vstack(blocks)
        write_cellranger_h5(cellranger_h5_path, matrix)
        write_cellranger_directory(cellranger_directory, matrix.astype(np.int32))
        anndata.AnnData(matrix).write_h5ad(path)

    def read_h5() -> None:
        with h5py.File(cellranger_h5_path) as file:
            for dataset_name in ("data", "indices", "indptr"):
                file["matrix"][dataset_name][:]

    cases = {
        "sparse AnnData": (path, partial(anndata.read_h5ad, path), 2),
        "Cell Ranger's .h5": (cellranger_h5_path, read_h5, 2),
        "Cell Ranger's folder": (
            cellranger_directory,
            partial(scipy.io.mmread, cellranger_directory / "matrix.mtx.gz"),
            1,
        ),
    }
    zarr_usage = run_embed_with_budget(context, zarr_path, "--normalize", "counts")
    for name, (input_path, *read_arguments) in cases.items():
        usage = run_embed_with_budget(context, input_path, "--normalize", "counts")
        yield from compare_with_zarr(
            context, f"{name}, {n_rows:,} × {n_features}", usage, zarr_usage, *read_arguments
        )


def benchmark_zarr_pass(context: Context) -> Iterator[Result]:
    """Time one pass over a zstd Zarr array on two threads, which is a lower bound for every run."""
    path = create_roll_zarr(context.scratch_directory, 250_000 if context.quick else 1_000_000, 128)
    source = open_source(path)

    def sum_chunk(start: int) -> float:
        stop = min(start + source.chunk_rows, source.n_rows)
        return sum(block.sum() for block in source.iter_blocks(start, stop, 32 << 20))

    with ThreadPoolExecutor(2) as pool:
        seconds = measure_min_seconds(
            lambda: sum(pool.map(sum_chunk, range(0, source.n_rows, source.chunk_rows)))
        )
    dask_seconds = measure_min_seconds(lambda: da.from_zarr(path).sum().compute(num_workers=2))
    detail = f"{source.n_rows / seconds / 1e6:.1f}M rows/s; Dask {source.n_rows / dask_seconds / 1e6:.1f}M"
    yield Result(
        "summing 128-column Zarr", dask_seconds / seconds, "× Dask's speed", at_least=1, detail=detail
    )


def benchmark_zarr_decoding(context: Context) -> Iterator[Result]:
    """Time the direct chunk and shard decoder, which must be 1.5 times as fast as Zarr on common layouts.

    Large zstd chunks use the same code path, but zstd dominates both times, so they have no target.
    """
    rows, task_rows = generate_swiss_roll(1 << (17 if context.quick else 19), 128)[0], 1 << 16
    layouts = {
        "1 MB chunks": {"chunks": (2048, 128)},
        "1 MB chunks in shards": {"chunks": (2048, 128), "shards": (task_rows, 128)},
        "32 MB Blosc chunks": {"chunks": (task_rows, 128), "compressors": BloscCodec(cname="lz4")},
        "32 MB zstd chunks": {"chunks": (task_rows, 128)},
    }
    regions = [(slice(start, start + task_rows), slice(0, 128)) for start in range(0, len(rows), task_rows)]

    def read_regions(reader: Any) -> None:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda region: len(reader[region]), regions))

    for case, layout in layouts.items():
        array = zarr.create_array(
            context.scratch_directory / "decoding.zarr", data=rows, overwrite=True, **layout
        )
        seconds, zarr_seconds = (
            measure_min_seconds(partial(read_regions, reader), 5)
            for reader in (LocalChunkReader(array), array)
        )
        bound, detail = None if "zstd" in case else 1.5, f"{seconds:.3f} s, Zarr {zarr_seconds:.3f} s"
        yield Result(
            f"reading {case}", zarr_seconds / seconds, "× Zarr's speed", at_least=bound, detail=detail
        )


PARTS = (benchmark_dense, benchmark_cells, benchmark_zarr_pass, benchmark_zarr_decoding)
