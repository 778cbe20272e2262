"""Export time against each format's reference library, and report time against the embed time."""

import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pyarrow as pa
import zarr
from pyarrow import csv, parquet
from zarr.codecs import Crc32cCodec, ZstdCodec

import patchfold as pf
from patchfold.storage.exports.selection import Selection
from scripts.benchmarks.harness import Context, Result, measure_min_seconds, run_patchfold, run_python
from scripts.benchmarks.inputs import create_roll_zarr, generate_swiss_roll

COLUMNS = ("embedding", "novelty", "status", "model_version")
CHUNK_ROWS = 250_000


def _get_row_count(context: Context) -> int:
    return 1_000_000 if context.quick else 10_000_000


def _create_store(context: Context) -> Path:
    path = context.scratch_directory / f"exports-{_get_row_count(context)}.zarr"
    if not path.exists():
        pf.embed(create_roll_zarr(context.scratch_directory, _get_row_count(context), 3), path)
    return path


def _remove_path(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def measure_write_seconds(
    write: Callable[[Path], object], path: Path, repeats: int, setup: Callable = _remove_path
) -> float:
    """Return the minimum time of `repeats` calls of `write(path)`, each after an untimed `setup(path)`."""
    durations = []
    for _ in range(repeats):
        setup(path)
        start = time.perf_counter()
        write(path)
        durations.append(time.perf_counter() - start)
    _remove_path(path)
    return min(durations)


def _build_table(arrays: dict[str, np.ndarray]) -> pa.Table:
    components = {f"embedding_{axis}": values for axis, values in enumerate(arrays["embedding"].T)}
    return pa.table(components | {name: arrays[name] for name in COLUMNS[1:]})


def _write_zarr(
    arrays: dict[str, np.ndarray], destination: object, zarr_format: int = 3, shard_rows: int = 0
) -> None:
    group = zarr.create_group(destination, zarr_format=zarr_format)
    for name, values in arrays.items():
        shards = (shard_rows, *values.shape[1:]) if shard_rows else None
        group.create_array(name, data=values, chunks=(CHUNK_ROWS, *values.shape[1:]), shards=shards)


def _write_zip(arrays: dict[str, np.ndarray], path: Path) -> None:
    with zarr.storage.ZipStore(path, mode="w") as archive:
        _write_zarr(arrays, archive)


def benchmark_files(context: Context) -> Iterator[Result]:
    """Time exports against libraries that write in-memory arrays. An export also reads and verifies the store."""
    store = pf.open(_create_store(context))
    arrays = {name: store[name][:] for name in COLUMNS}
    chunk_options = {"chunks": CHUNK_ROWS}
    cases = {
        "Zarr v3": (".zarr", {}, partial(_write_zarr, arrays)),
        "Zarr v3, rechunked": (".zarr", chunk_options, partial(_write_zarr, arrays)),
        "Zarr v3, sharded": (
            ".zarr",
            chunk_options | {"shards": 4 * CHUNK_ROWS},
            partial(_write_zarr, arrays, shard_rows=4 * CHUNK_ROWS),
        ),
        "Zarr v2": (".zarr", chunk_options | {"zarr_format": 2}, partial(_write_zarr, arrays, zarr_format=2)),
        "zipped Zarr": (".zarr.zip", chunk_options, partial(_write_zip, arrays)),
        "Parquet": (".parquet", {}, lambda path: parquet.write_table(_build_table(arrays), path)),
        "CSV": (".csv", {}, lambda path: csv.write_csv(_build_table(arrays), path)),
        ".npy": (".npy", {}, lambda path: np.save(path, arrays["embedding"])),
    }
    for name, (suffix, options, write_with_peer) in cases.items():
        path, repeats = context.scratch_directory / f"exported{suffix}", 1 if suffix == ".csv" else 2
        export_seconds, peer_seconds = (
            measure_write_seconds(partial(store.export, **options), path, repeats),
            measure_write_seconds(write_with_peer, path, repeats),
        )
        detail = f"{len(store):,} rows: {export_seconds:.2f} s, the library {peer_seconds:.2f} s"
        yield Result(
            f"export to {name}",
            export_seconds / peer_seconds,
            "× the library's write",
            at_most=1.5,
            detail=detail,
        )
        if suffix == ".npy":  # np.save only copies memory, so decompressing the store dominates
            peer_seconds = measure_write_seconds(
                lambda path: np.save(path, zarr.open(store.path)["embedding"][:]), path, repeats
            )
            detail = f"{export_seconds:.2f} s, against {peer_seconds:.2f} s"
            yield Result(
                "export to .npy",
                export_seconds / peer_seconds,
                "× Zarr's read and np.save",
                at_most=1.5,
                detail=detail,
            )


def _export_with_zarr_arrays(store: pf.Store, chunk_rows: int, shard_rows: int | None, path: Path) -> None:
    """Run the same streaming export with the same codecs, but write through `zarr.Array`."""
    selection = Selection(store.group, range(len(store)), COLUMNS, np.dtype("f4"), 1 << 30, 2)
    for name in COLUMNS:
        template = selection.read_empty(name)
        row_shape = template.shape[1:]
        array = zarr.create_array(
            path,
            name=name,
            shape=(len(store), *row_shape),
            dtype=template.dtype,
            chunks=(chunk_rows, *row_shape),
            shards=shard_rows and (shard_rows, *row_shape),
            compressors=[ZstdCodec(level=-1 if template.dtype.kind == "f" else 1), Crc32cCodec()],
            config={"write_empty_chunks": True},
        )
        list(selection.map_boxes(name, (shard_rows or chunk_rows,), array.__setitem__))


def benchmark_tiles(context: Context) -> Iterator[Result]:
    """Time the direct chunk and shard encoder, which must be 1.5 times as fast as Zarr on small chunks.

    Large chunks use the same code path, but zstd dominates both times, so they have no target.
    """
    store, path = pf.open(_create_store(context)), context.scratch_directory / "exported.zarr"
    for chunk_rows, shard_rows in (
        (10_000, None),
        (10_000, 4 * CHUNK_ROWS),
        (CHUNK_ROWS, None),
        (CHUNK_ROWS, 4 * CHUNK_ROWS),
    ):
        bound = 1.5 if chunk_rows < CHUNK_ROWS else None
        export_seconds = measure_write_seconds(
            partial(store.export, columns=COLUMNS, chunks=chunk_rows, shards=shard_rows), path, 3
        )
        peer_seconds = measure_write_seconds(
            partial(_export_with_zarr_arrays, store, chunk_rows, shard_rows), path, 3
        )
        case = f"writing chunks of {chunk_rows:,} rows" + (" in shards" if shard_rows else "")
        yield Result(
            case,
            peer_seconds / export_seconds,
            "× Zarr's speed",
            at_least=bound,
            detail=f"{export_seconds:.2f} s, Zarr {peer_seconds:.2f} s",
        )


def benchmark_cells(context: Context) -> Iterator[Result]:
    """Time an export into AnnData against rewriting the file from memory, anndata's only safe way to extend it."""
    dataset = anndata.AnnData(generate_swiss_roll(_get_row_count(context) // 20, 64)[0])
    dataset.obs_names = [f"cell-{index}" for index in range(dataset.n_obs)]
    store = pf.embed(dataset, context.scratch_directory / "exports-cells.zarr", method="pca", overwrite=True)
    dataset_with_embedding = dataset.copy()
    dataset_with_embedding.obsm["X_patchfold"] = store.embedding[:]
    for suffix, method in ((".h5ad", "write_h5ad"), (".zarr", "write_zarr")):
        path = context.scratch_directory / f"exported-cells{suffix}"
        with warnings.catch_warnings(action="ignore"):
            export_seconds = measure_write_seconds(store.export, path, 2, setup=getattr(dataset, method))
            peer_seconds = measure_write_seconds(getattr(dataset_with_embedding, method), path, 2)
        detail = f"{dataset.n_obs:,} cells × {dataset.n_vars}: {export_seconds:.2f} s, the library {peer_seconds:.2f} s"
        yield Result(
            f"export into AnnData {suffix}",
            export_seconds / peer_seconds,
            "× the library's write",
            at_most=1.5,
            detail=detail,
        )


def benchmark_report(context: Context) -> Iterator[Result]:
    """Measure complete commands. Memory excludes the RSS of a process that only imports the same libraries."""
    source, store = (
        create_roll_zarr(context.scratch_directory, _get_row_count(context), 3),
        context.scratch_directory / "exports-embedded.zarr",
    )
    _remove_path(store)
    embed_usage = run_patchfold("embed", source, "-o", store)
    report_command = ("report", store, "-o", context.scratch_directory / "report.html", "--color", "row")
    report_usage = run_patchfold(*report_command)
    detail = (
        f"{_get_row_count(context):,} rows: {report_usage.seconds:.1f} s, embed {embed_usage.seconds:.1f} s"
    )
    yield Result(
        "report", report_usage.seconds / embed_usage.seconds, "× its embed", at_most=1, detail=detail
    )
    commands = {"report": (report_command, "patchfold.pipeline.reporting.report")}
    for suffix, library, *options in (
        (".parquet", "pyarrow.parquet"),
        (".csv", "pyarrow.csv, pyarrow.compute, pandas"),
        (".zarr", "zarr", "--chunks", CHUNK_ROWS),
    ):
        command = ("export", store, context.scratch_directory / f"exported{suffix}", "--overwrite", *options)
        commands[f"export to {suffix}"] = command, f"patchfold.pipeline.export, {library}"
    for name, (command, modules) in commands.items():
        baseline_bytes = run_python("-c", f"import patchfold.api, patchfold.cli, {modules}").peak_bytes
        used_bytes = run_patchfold(*command, "--memory", "100MB").peak_bytes - baseline_bytes
        yield Result(f"memory of {name}", used_bytes / 1e6, "MB", at_most=100, detail="with --memory 100MB")
    for path in context.scratch_directory.glob("exported.*"):
        _remove_path(path)


def benchmark_incremental(context: Context) -> Iterator[Result]:
    """Time an incremental export of 1% new rows against a full export of the same store."""
    row_count, directory = _get_row_count(context), context.scratch_directory
    source = create_roll_zarr(directory, row_count, 3)
    for path in (
        store_path := directory / "incremental-store.zarr",
        output := directory / "incremental.zarr",
    ):
        _remove_path(path)
    store = pf.embed(source, store_path, method="pca")
    store.append(generate_swiss_roll(1, 3)[0])  # the first append adds a column
    layouts: dict[str, dict[str, Any]] = {"copy of the store": {}, "float16": {"dtype": "float16"}}
    for case, options in layouts.items():
        store.export(output, overwrite=True, **options)
        durations = []
        for _ in range(3):
            store.append(generate_swiss_roll(row_count // 100, 3)[0])
            durations.append(measure_min_seconds(partial(store.export, output, incremental=True), 1))
        full_seconds = measure_min_seconds(partial(store.export, output, overwrite=True, **options))
        detail = f"{row_count:,} rows: {min(durations):.3f} s, full {full_seconds:.3f} s"
        yield Result(
            f"1% new rows, {case}",
            min(durations) / full_seconds,
            "× a full export",
            at_most=0.1,
            detail=detail,
        )


PARTS = (benchmark_files, benchmark_incremental, benchmark_tiles, benchmark_cells, benchmark_report)
