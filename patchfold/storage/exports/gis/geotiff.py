"""Export of a cube to a cloud-optimized GeoTIFF, with one band for each component and each other column."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from patchfold.errors import PatchfoldError, UsageError, require, warn
from patchfold.storage.exports.gis.georeference import Georeference, flip_rows
from patchfold.storage.exports.gis.geotiff_crs import (
    PLACEHOLDER_CRS,
    is_crs_preserved,
    round_trip_crs,
    write_crs_citation,
)
from patchfold.storage.exports.selection import Selection

rasterio = require("rasterio", "scenes")

_TILE_SIZE = 512
_CLASS_CODE_DTYPE = np.dtype(np.int16)
#: Overviews use nearest-neighbor resampling: a mean of coordinates or class codes would belong to neither cluster.
_COG_OPTIONS = {
    "compress": "deflate",
    "level": 1,
    "predictor": "yes",
    "overview_resampling": "nearest",
    "bigtiff": "if_safer",
}


def write_geotiff(selection: Selection, path: Path) -> None:
    """Write `selection` to `path`. GDAL's COG driver can only copy, so an ordinary tiled file is written first."""
    from rasterio.shutil import copy

    georeference, tiled_path = _resolve_georeference(selection), path.with_name("plain.tif")
    cache_bytes = max(selection.memory // 8, 1 << 20)
    with (
        _convert_gdal_errors(),
        rasterio.Env(GDAL_CACHEMAX=cache_bytes, GDAL_PAM_ENABLED=False, COG_TMP_COMPRESSION="NONE"),
    ):
        crs, shape = (
            georeference.crs,
            (selection.shape[georeference.y_axis], selection.shape[georeference.x_axis]),
        )
        affine = np.asarray(georeference.affine)
        needs_citation = crs and not is_crs_preserved(round_trip_crs(crs), crs, affine, shape)
        crs_text = PLACEHOLDER_CRS if needs_citation else crs and crs.to_wkt()
        _write_tiled_geotiff(selection, georeference, crs_text, tiled_path)
        copy(
            tiled_path,
            path,
            driver="COG",
            blocksize=_TILE_SIZE,
            num_threads=selection.threads,
            **_COG_OPTIONS,
        )
        _check_tiles_written(path)
        if needs_citation:
            write_crs_citation(path, crs)
            with rasterio.open(path) as dataset:
                if not is_crs_preserved(dataset.crs, crs, affine, shape):
                    raise PatchfoldError(f"A GeoTIFF cannot store the CRS {crs.name!r}. Export to .nc.")


def _resolve_georeference(selection: Selection) -> Georeference:
    """Return the georeference of `selection`, or raise if it is not one image on a regular grid."""
    dims, shape = selection.store.dims, selection.shape
    if len(dims) < 2:
        raise UsageError(
            "A GeoTIFF holds an image, and this store holds a table. Export it to .parquet or .csv."
        )
    georeference = Georeference.from_selection(selection)
    if extra_axes := [
        axis
        for axis, size in enumerate(shape)
        if size > 1 and axis not in (georeference.y_axis, georeference.x_axis)
    ]:
        slice_hint = f", or one {dims[0]} with `rows` 0:{math.prod(shape[1:])}" if extra_axes == [0] else ""
        raise PatchfoldError(
            f"A GeoTIFF holds one image, and the cube also has {dims[extra_axes[0]]}. Export to .nc{slice_hint}."
        )
    if georeference.affine is None:
        raise PatchfoldError(
            "The cube's coordinates are not evenly spaced, as a GeoTIFF's must be. Export to .nc."
        )
    if georeference.crs is None:
        warn("The cube has no known CRS or no map coordinates, so the GeoTIFF has no georeference.")
    return georeference


def _write_tiled_geotiff(
    selection: Selection, georeference: Georeference, crs_text: str | None, path: Path
) -> None:
    height, width = selection.shape[georeference.y_axis], selection.shape[georeference.x_axis]
    empty_columns = {name: selection.read_empty(name) for name in selection.names}
    classes = {
        name: _collect_class_names(selection, name)
        for name, empty_column in empty_columns.items()
        if empty_column.dtype.kind in "OTU"
    }
    dtype = np.result_type(
        *(
            _CLASS_CODE_DTYPE if name in classes else _get_band_dtype(name, empty_columns[name])
            for name in empty_columns
        )
    )
    nodata, affine = {"f": np.nan, "i": -1}.get(dtype.kind), np.asarray(georeference.affine)
    is_flipped = georeference.crs is not None and affine[1, 1] > 0  # many programs assume that north is up
    if is_flipped:
        affine = flip_rows(affine, height)
    profile = {
        "height": height,
        "width": width,
        "count": sum(math.prod(empty_column.shape[1:]) for empty_column in empty_columns.values()),
        "dtype": dtype,
        "nodata": nodata,
        "crs": crs_text,
        "transform": rasterio.Affine(*affine.ravel()),
    }
    layout = {
        "tiled": True,
        "blockxsize": _TILE_SIZE,
        "blockysize": _TILE_SIZE,
        "interleave": "band",
        "bigtiff": "yes",
    }
    tile_shape = tuple(
        _TILE_SIZE if axis in (georeference.y_axis, georeference.x_axis) else 1
        for axis in range(len(selection.shape))
    )
    with rasterio.open(path, "w", driver="GTiff", photometric="minisblack", **profile, **layout) as dataset:
        first_band = 1
        for name, empty_column in empty_columns.items():
            descriptions = (
                [f"{name}_{component}" for component in range(empty_column.shape[1])]
                if empty_column.ndim > 1
                else [name]
            )
            bands, first_band = (
                list(range(first_band, first_band + len(descriptions))),
                first_band + len(descriptions),
            )
            for band, description in zip(bands, descriptions, strict=True):
                dataset.set_band_description(band, description)
            class_codes = {class_name: code for code, class_name in enumerate(classes.get(name, ()))}
            dataset.update_tags(
                bands[0], **{f"CLASS_{code}": class_name for class_name, code in class_codes.items()}
            )
            for box, values in selection.map_boxes(name, tile_shape):
                if name in classes:
                    values = np.frompyfunc(class_codes.get, 2, 1)(values.astype(object), nodata or -1)
                rows, columns = box[georeference.y_axis], box[georeference.x_axis]
                image = np.moveaxis(values, (georeference.y_axis, georeference.x_axis), (-2, -1))
                image = image.reshape(-1, *image.shape[-2:]).astype(dtype, copy=False)
                if is_flipped:
                    image, rows = image[:, ::-1], slice(height - rows.stop, height - rows.start)
                dataset.write(image, bands, window=((rows.start, rows.stop), (columns.start, columns.stop)))
    _check_tiles_written(path)


def _get_band_dtype(name: str, empty_column: np.ndarray) -> np.dtype:
    if empty_column.dtype.kind not in "biuf":
        raise UsageError(f"A GeoTIFF cannot hold the times in {name!r}. Leave it out, or export to .nc.")
    return np.promote_types(empty_column.dtype, np.float32 if empty_column.dtype.kind == "f" else np.uint8)


def _collect_class_names(selection: Selection, name: str) -> list[str]:
    """Return the sorted distinct strings of the text column `name`. A pixel stores its string's index."""
    class_names = set[str]()
    for block_names in replace(selection, names=(name,)).map_blocks(lambda block: set(block[name].tolist())):
        if len(class_names := class_names | block_names) > np.iinfo(_CLASS_CODE_DTYPE).max:
            raise PatchfoldError(f"{name!r} has too many distinct strings for a GeoTIFF. Export to .parquet.")
    return sorted(class_names - {""})


def _check_tiles_written(path: Path) -> None:
    """Raise OSError for a missing tile. rasterio reports no error, even a full disk, for tiles flushed on close."""
    file_size = path.stat().st_size
    with rasterio.open(path) as dataset:
        bands = dataset.indexes if dataset.interleaving.name == "band" else (1,)
        for band, ((row, column), _) in itertools.product(bands, dataset.block_windows(1)):
            offset, length = (
                int(dataset.get_tag_item(f"BLOCK_{item}_{column}_{row}", "TIFF", band) or 0)
                for item in ("OFFSET", "SIZE")
            )
            if not 0 < offset < offset + length <= file_size:
                raise OSError("GDAL could not write every tile, as when the disk is full")


@contextmanager
def _convert_gdal_errors() -> Iterator[None]:
    """Re-raise GDAL's errors, which have no public class, as OSError, which the caller reports."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("rasterio"):
            raise
        raise OSError(str(error.__cause__ or error)) from error
