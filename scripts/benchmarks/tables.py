"""Table format overhead: `embed` from each format, against `embed` of the same values from Zarr."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import zarr

from scripts.benchmarks.formats import compare_with_zarr, run_embed_with_budget
from scripts.benchmarks.harness import Context, Result, run_patchfold
from scripts.benchmarks.inputs import create_roll_zarr, generate_swiss_roll


def _iter_chunks(zarr_path: Path) -> Iterator[np.ndarray]:
    array = zarr.open_array(zarr_path)
    return (array[start : start + array.chunks[0]] for start in range(0, array.shape[0], array.chunks[0]))


def _to_list_array(rows: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(len(rows) + 1) * rows.shape[1], rows.ravel())


def _warm_kernel_cache(context: Context, n_features: int) -> None:
    """Compile the Numba kernels for `n_features` with an untimed run."""
    run_embed_with_budget(context, create_roll_zarr(context.scratch_directory, 20_000, n_features))


def benchmark_columns(context: Context) -> Iterator[Result]:
    """Embed Parquet and CSV files with one column per feature, written with Arrow's defaults."""
    n_rows, n_features = (500_000, 64) if context.quick else (2_000_000, 64)
    zarr_path = create_roll_zarr(context.scratch_directory, n_rows, n_features)
    parquet_path, csv_path = zarr_path.with_suffix(".parquet"), zarr_path.with_suffix(".csv")
    if not csv_path.exists():
        table = pa.table(
            {f"sensor_{index}": column for index, column in enumerate(zarr.open_array(zarr_path)[:].T)}
        )
        pq.write_table(table, parquet_path)
        pyarrow.csv.write_csv(table, csv_path)
    _warm_kernel_cache(context, n_features)
    zarr_usage, shape_label = run_embed_with_budget(context, zarr_path), f"{n_rows:,} × {n_features}"
    yield from compare_with_zarr(
        context,
        f"Parquet, {shape_label}",
        run_embed_with_budget(context, parquet_path),
        zarr_usage,
        lambda: pq.read_table(parquet_path),
        2,
    )
    yield from compare_with_zarr(
        context,
        f"CSV, {shape_label}",
        run_embed_with_budget(context, csv_path),
        zarr_usage,
        lambda: pyarrow.csv.read_csv(csv_path),
        1,
    )


def create_vector_parquet(context: Context, n_rows: int) -> Path:
    """Return the path of a cached Parquet file of ids, texts and 768-value lists, with Arrow's default row groups."""
    zarr_path = create_roll_zarr(context.scratch_directory, n_rows, 768)
    if not (path := zarr_path.with_suffix(".parquet")).exists():
        ids = pa.array(np.arange(n_rows))
        vectors = pa.chunked_array(map(_to_list_array, _iter_chunks(zarr_path)))
        pq.write_table(pa.table({"id": ids, "text": ids.cast(pa.string()), "embedding": vectors}), path)
    return path


def benchmark_vectors(context: Context) -> Iterator[Result]:
    n_rows = 100_000 if context.quick else 1_000_000
    path = create_vector_parquet(context, n_rows)
    _warm_kernel_cache(context, 768)

    def read_with_arrow() -> None:
        for _ in pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False).iter_batches(1000):
            pass

    zarr_usage, case = (
        run_embed_with_budget(context, path.with_suffix(".zarr")),
        f"vectors in Parquet, {n_rows:,} × 768",
    )
    yield from compare_with_zarr(
        context, case, run_embed_with_budget(context, path), zarr_usage, read_with_arrow, 2
    )
    usage = run_patchfold(
        "embed", path, "-o", context.scratch_directory / "vectors.zarr", "--overwrite", "--quiet"
    )
    yield Result("its memory, by default", usage.peak_bytes / 1e9, "GB", at_most=1.5)


def benchmark_text_vectors(context: Context) -> Iterator[Result]:
    """Embed CSV fields of the form `[0.1, 0.2, …]`. The baseline splits and converts them with Arrow."""
    n_rows = 20_000 if context.quick else 200_000
    zarr_path = create_roll_zarr(context.scratch_directory, n_rows, 384)
    if not (path := zarr_path.with_suffix(".csv")).exists():
        lists = pa.chunked_array(
            _to_list_array(rows).cast(pa.list_(pa.string())) for rows in _iter_chunks(zarr_path)
        )
        fields = pc.binary_join_element_wise("[", pc.binary_join(lists, ", "), "]", "")
        pyarrow.csv.write_csv(pa.table({"id": np.arange(n_rows), "embedding": fields}), path)

    def read_with_arrow() -> None:
        fields = pc.utf8_trim(pyarrow.csv.read_csv(path)["embedding"], "[]")
        pc.list_flatten(pc.split_pattern(fields, ", ")).cast(pa.float64())

    _warm_kernel_cache(context, 384)
    zarr_usage, case = run_embed_with_budget(context, zarr_path), f"vectors in CSV, {n_rows:,} × 384"
    yield from compare_with_zarr(
        context, case, run_embed_with_budget(context, path), zarr_usage, read_with_arrow, 1
    )


def benchmark_wide(context: Context) -> Iterator[Result]:
    path, zarr_path = context.scratch_directory / "wide.csv", context.scratch_directory / "wide.zarr"
    if not zarr_path.exists():
        rows = generate_swiss_roll(60, 50_000)[0].round(2).astype(float)
        np.savetxt(
            path, rows, "%.2f", ",", header=",".join(f"g{index}" for index in range(50_000)), comments=""
        )
        zarr.save_array(zarr_path, rows)
    zarr_usage = run_embed_with_budget(context, zarr_path)
    yield from compare_with_zarr(
        context,
        "CSV, 60 × 50,000",
        run_embed_with_budget(context, path),
        zarr_usage,
        lambda: pyarrow.csv.read_csv(path),
        1,
    )


PARTS = (benchmark_columns, benchmark_vectors, benchmark_text_vectors, benchmark_wide)
