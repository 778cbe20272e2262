"""Raster input and export: time against Zarr and GDAL, and peak memory as a function of raster size."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
import xarray as xr
import zarr

import patchfold as pf
from scripts.benchmarks.exports import measure_write_seconds
from scripts.benchmarks.formats import compare_with_zarr, run_embed_with_budget
from scripts.benchmarks.harness import Context, Result, run_patchfold
from scripts.benchmarks.inputs import generate_swiss_roll

BAND_COUNT, TILE_SIZE = 6, 512
MAX_PEAK_BYTES = 1.5e9


def _build_profile(side_length: int, band_count: int, dtype: str) -> dict[str, object]:
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_600_000)}
    return {"height": side_length, "width": side_length, "count": band_count, "dtype": dtype, **georeference}


def create_geotiff(context: Context, side_length: int) -> Path:
    """Return the path of a cached, tiled, deflate-compressed Swiss roll in six uint16 bands, with a nodata margin."""
    path = context.scratch_directory / f"scene-{side_length}.tif"
    if not path.exists():
        layout = {
            "tiled": True,
            "blockxsize": TILE_SIZE,
            "blockysize": TILE_SIZE,
            "compress": "deflate",
            "zlevel": 1,
        }
        partial_path = path.with_suffix(".partial")
        profile = (
            _build_profile(side_length, BAND_COUNT, "uint16") | layout | {"nodata": 0, "bigtiff": "if_safer"}
        )
        with (
            rasterio.Env(GDAL_CACHEMAX=1 << 27),
            rasterio.open(partial_path, "w", "GTiff", **profile) as file,
        ):
            for row_offset in range(0, side_length, TILE_SIZE):
                height = min(TILE_SIZE, side_length - row_offset)
                bands = (
                    3000 + 100 * generate_swiss_roll(height * side_length, BAND_COUNT, seed=row_offset)[0]
                ).T.reshape(BAND_COUNT, height, side_length)
                bands[..., : side_length // 20] = 0
                file.write(
                    bands.astype(np.uint16), window=((row_offset, row_offset + height), (0, side_length))
                )
        partial_path.rename(path)
    return path


def _read_raster(path: Path) -> np.ndarray:
    with rasterio.open(path) as file:
        return file.read()


def benchmark_reading(context: Context) -> Iterator[Result]:
    side_length = 1000 if context.quick else 3000
    path = create_geotiff(context, side_length)
    zarr_path, envi_path = path.with_suffix(".zarr"), path.with_suffix(".img")
    if not envi_path.exists():
        rows = _read_raster(path).reshape(BAND_COUNT, -1).T
        zarr.create_array(
            zarr_path, data=rows, chunks=(1 << 19, BAND_COUNT), attributes={"_FillValue": 0}, overwrite=True
        )
        rasterio.shutil.copy(path, envi_path, driver="ENVI")
    run_embed_with_budget(context, create_geotiff(context, 200))  # compiles the kernels
    zarr_usage = run_embed_with_budget(context, zarr_path)
    for name, input_path in (("GeoTIFF", path), ("ENVI", envi_path)):
        case = f"{name}, {side_length:,} × {side_length:,} × {BAND_COUNT}"
        yield from compare_with_zarr(
            context,
            case,
            run_embed_with_budget(context, input_path),
            zarr_usage,
            partial(_read_raster, input_path),
            2,
        )


def benchmark_writing(context: Context) -> Iterator[Result]:
    """Time exports against reading the embedding with Zarr and writing it with the format's library."""
    side_length = 1000 if context.quick else 3000
    store = pf.embed(
        create_geotiff(context, side_length),
        context.scratch_directory / f"scene-{side_length}-pca.zarr",
        method="pca",
        n_components=3,
    )

    def read_bands() -> np.ndarray:
        return np.moveaxis(zarr.open_group(store.path)["embedding"][:], -1, 0)

    def write_cog(path: Path) -> None:
        options = {"compress": "deflate", "level": 1, "predictor": "yes", "overview_resampling": "nearest"}
        with rasterio.open(
            path, "w", "COG", num_threads="all_cpus", **_build_profile(side_length, 3, "float32"), **options
        ) as file:
            file.write(read_bands())

    for suffix, write_with_peer in (
        (".tif", write_cog),
        (".nc", lambda path: xr.DataArray(read_bands()).to_netcdf(path)),
    ):
        path = context.scratch_directory / f"exported{suffix}"

        export_seconds, peer_seconds = (
            measure_write_seconds(write, path, 3) for write in (store.export, write_with_peer)
        )
        detail = f"{side_length:,} × {side_length:,} × 3: {export_seconds:.2f} s, the libraries {peer_seconds:.2f} s"
        yield Result(
            f"export to {suffix}",
            export_seconds / peer_seconds,
            "× the libraries",
            at_most=1.5,
            detail=detail,
        )


def benchmark_memory(context: Context) -> Iterator[Result]:
    """Measure the peak RSS of complete commands with the default options."""
    for side_length in (1000, 2000) if context.quick else (2500, 5000, 10_000):
        store, case = (
            context.scratch_directory / "scene-map.zarr",
            f"{side_length:,} × {side_length:,} × {BAND_COUNT}",
        )
        commands = {
            "embed of a GeoTIFF": ("embed", create_geotiff(context, side_length), "-o", store, "-d", 3)
        }
        for suffix in (".tif", ".nc"):
            commands[f"its export to {suffix}"] = (
                "export",
                store,
                context.scratch_directory / f"scene-map{suffix}",
            )
        for name, command in commands.items():
            usage = run_patchfold(*command, "--overwrite", "--quiet")
            detail = f"{usage.seconds:.1f} s"
            yield Result(
                f"{name}, {case}", usage.peak_bytes / 1e6, "MB", at_most=MAX_PEAK_BYTES / 1e6, detail=detail
            )


PARTS = (benchmark_reading, benchmark_writing, benchmark_memory)
