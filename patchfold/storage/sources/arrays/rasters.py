"""Rasters that GDAL reads, through rasterio: GeoTIFF, ENVI, JPEG 2000 and VRT."""

import contextlib
import logging
import math
import os
import shlex
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import xxhash

from patchfold.errors import PatchfoldError, require, warn
from patchfold.landmark.preprocessing.input_validation import find_names
from patchfold.storage.fs.location import Location
from patchfold.storage.sources.arrays.array_source import check_file_size
from patchfold.storage.sources.arrays.band_stack import BandStack, StackLayer
from patchfold.storage.sources.arrays.cf_metadata import (
    GRID_MAPPING_NAME,
    build_xy_attrs,
    format_geotransform,
)
from patchfold.storage.sources.base import FLOAT64_INTEGER_LIMIT, TEXT_DTYPE
from patchfold.storage.sources.boxes import ArrayInfo, Box, get_box_shape, iter_chunk_overlaps
from patchfold.storage.sources.cf_decoding import CfDecoder

rasterio = require("rasterio", "scenes")
logger = logging.getLogger("patchfold")

_DRIVERS = {"geotiff": "GTiff", "envi": "ENVI", "jpeg2000": "JP2OpenJPEG", "vrt": "VRT"}
_ENVI_SUFFIXES = ("", ".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin")
#: GDAL caches decoded blocks until the file is closed, so a larger window is split.
_MAX_WINDOW_BYTES = 16 << 20
#: The sample that tells opacity from measurements has at least this many blocks and non-zero pixels, if they exist.
_ALPHA_SAMPLE_BLOCKS, _ALPHA_SAMPLE_PIXELS = 32, 1 << 16

# `catch_warnings` is not thread-safe, and a raster needs no georeference to be read.
warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning, module="rasterio")


@contextlib.contextmanager
def _open_dataset(location: Location, driver: str, page: int | None = None) -> Iterator[Any]:
    filesystem, path = (None, location.url) if location.is_local else location.get_filesystem()
    try:
        with rasterio.open(
            f"GTIFF_DIR:{page}:{path}" if page else path, driver=driver, opener=filesystem
        ) as dataset:
            yield dataset
    except rasterio.errors.RasterioIOError as error:
        raise error.__cause__ or error from None  # GDAL's message names the block that failed


class RasterArray:
    """Bands of shape (band, y, x). The file is reopened for each read, so this pickles and is thread-safe."""

    def __init__(
        self,
        location: Location,
        dataset: Any,
        bands: list[int],
        alpha_band: int | None,
        page: int | None = None,
    ) -> None:
        self._page = page
        self._location, self._driver, self._bands = location, dataset.driver, bands
        self.shape, self.block_shape = (len(bands), *dataset.shape), dataset.block_shapes[bands[0] - 1]
        dtypes = [np.dtype(dataset.dtypes[band - 1].replace("_int16", "64")) for band in bands]
        self._pixel_bytes = dataset.count * np.result_type(*dtypes).itemsize
        self._alpha_band = alpha_band
        band_flags = dataset.mask_flag_enums
        self._mask_bands = [_find_mask_band(dataset, band, band_flags) for band in bands]
        bad_bands = [
            band_number
            for band_number, flag in enumerate(_read_envi_list(dataset, "bbl"), 1)
            if not float(flag)
        ]
        self._is_bad_band = np.isin(bands, bad_bands)
        band_attrs = [_get_band_attrs(dataset, band) for band in bands]
        #: If all bands share one encoding and need no mask, stored values are returned: they take less memory.
        self.attrs, self.dtype, self._decoders = band_attrs[0], dtypes[0], list[CfDecoder]()
        is_uniform = len(set(dtypes)) == 1 and all(attrs == band_attrs[0] for attrs in band_attrs)
        if any(self._mask_bands) or self._alpha_band or self._is_bad_band.any() or not is_uniform:
            self._decoders = [
                CfDecoder.from_attrs(dtype, attrs, str(location))
                for dtype, attrs in zip(dtypes, band_attrs, strict=True)
            ]
            self.attrs, self.dtype = (
                {},
                np.result_type(np.float32, *(decoder.dtype for decoder in self._decoders)),
            )

    def __getitem__(self, box: Box) -> np.ndarray:
        bands, rows, columns = box
        band_count, height, width = get_box_shape(box)
        # GDAL writes to any strides, so allocate pixel-interleaved memory, which needs no transposition to rows.
        values = np.empty((height, width, band_count), self.dtype).transpose(2, 0, 1)
        n_blocks = max(_MAX_WINDOW_BYTES // (math.prod(self.block_shape) * self._pixel_bytes), 1)
        blocks_per_row = min(n_blocks, -(-self.shape[2] // self.block_shape[1]))
        window_shape = (
            self.block_shape[0] * (n_blocks // blocks_per_row),
            self.block_shape[1] * blocks_per_row,
        )
        for _, _, (row_slice, column_slice) in iter_chunk_overlaps((rows, columns), window_shape):
            window = (
                (rows.start + row_slice.start, rows.start + row_slice.stop),
                (columns.start + column_slice.start, columns.start + column_slice.stop),
            )
            with _open_dataset(self._location, self._driver, self._page) as dataset:
                self._read_window(dataset, bands, window, values[:, row_slice, column_slice])
        return values

    def _read_window(
        self, dataset: Any, bands: slice, window: tuple[tuple[int, int], ...], out: np.ndarray
    ) -> None:
        if not self._decoders:
            dataset.read(self._bands[bands], window=window, out=out)
            return
        band_numbers, decoders = self._bands[bands], self._decoders[bands]
        for dtype in {decoder.packed_dtype for decoder in decoders}:  # rasterio reads one dtype at a time
            indices = [index for index, decoder in enumerate(decoders) if decoder.packed_dtype == dtype]
            stored_values = dataset.read([band_numbers[index] for index in indices], window=window)
            for index, band_values in zip(indices, stored_values, strict=True):
                out[index] = decoders[index](band_values)
        out[self._is_bad_band[bands]] = np.nan
        mask_band, is_masked = None, np.False_
        for band_values, band in zip(out, self._mask_bands[bands], strict=True):
            if band:
                if band != mask_band:
                    mask_band, is_masked = band, dataset.read_masks(band, window=window) == 0
                np.copyto(band_values, np.nan, where=is_masked)
        if self._alpha_band:  # GDAL uses an alpha band as the mask only with one or three other bands
            out[:, dataset.read(self._alpha_band, window=window) == 0] = np.nan


def _get_band_attrs(dataset: Any, band: int) -> dict[str, Any]:
    """Return the no-data value, scale and offset of `band` as CF attributes."""
    fill_value = dataset.nodatavals[band - 1]
    fill_value = None if fill_value is None or math.isnan(fill_value) else fill_value
    return {
        "_FillValue": fill_value,
        "scale_factor": dataset.scales[band - 1],
        "add_offset": dataset.offsets[band - 1],
    }


def _find_mask_band(dataset: Any, band: int, band_flags: Sequence[list[Any]]) -> int | None:
    """Return the number of the band whose GDAL mask applies to `band`, or None if the mask need not be read.

    GDAL matches a no-data value approximately in floats and truncates it for integers, so a comparison replaces
    the mask only where both agree. Alpha bands are left to `_find_alpha_bands`.
    """
    flags = {flag.name for flag in band_flags[band - 1]}
    if flags & {"all_valid", "alpha"}:
        return None
    if "per_dataset" in flags:
        return band_flags.index(band_flags[band - 1]) + 1  # the first band that shares it
    if "nodata" in flags and (nodata := dataset.nodatavals[band - 1]) is not None:
        is_exact_integer = (
            "int" in dataset.dtypes[band - 1] and nodata.is_integer() and abs(nodata) < FLOAT64_INTEGER_LIMIT
        )
        return None if is_exact_integer or math.isnan(nodata) else band
    return band


def _find_alpha_bands(dataset: Any) -> list[int]:
    """Return the numbers of the bands that hold opacity.

    GDAL tags the last of four uint8 bands as alpha by default, whatever it holds, so there its values decide.
    """
    tagged_bands = [band for band, role in enumerate(dataset.colorinterp, 1) if role.name == "alpha"]
    is_default_tag = tagged_bands == [4] and dataset.dtypes == ("uint8",) * 4
    return [] if is_default_tag and not _is_opacity(dataset, 4) else tagged_bands


def _is_opacity(dataset: Any, band: int) -> bool:
    """Return True if most non-zero pixels of the uint8 `band` equal its maximum (opaque), in a sample of blocks."""
    block_counts = [
        -(-size // step) for size, step in zip(dataset.shape, dataset.block_shapes[band - 1], strict=True)
    ]
    is_counted = ~np.isin(np.arange(256), [0, dataset.nodatavals[band - 1] or 0])
    histogram = np.zeros(256, np.int64)
    for read_count, block in enumerate(np.random.default_rng(0).permutation(math.prod(block_counts)), 1):
        window = dataset.block_window(band, *divmod(int(block), block_counts[1]))
        histogram += np.bincount(dataset.read(band, window=window).ravel(), minlength=256) * is_counted
        if read_count >= _ALPHA_SAMPLE_BLOCKS and histogram.sum() >= _ALPHA_SAMPLE_PIXELS:
            break
    return not histogram.any() or 2 * histogram[np.flatnonzero(histogram)[-1]] > histogram.sum()


def _read_envi_list(dataset: Any, key: str) -> list[str]:
    return dataset.tags(ns="ENVI").get(key, "").strip("{}").replace(",", " ").split()


def list_raster_arrays(location: Location, kind: str, var: str | None = None) -> dict[str, ArrayInfo]:
    """Return the raster under the key "". `var` selects bands by description, or by number from 1."""
    if kind != "geotiff" and not location.is_local:  # rasterio cannot read the others safely through fsspec
        raise PatchfoldError(f"{location} is a scene that is read only from a disk. Download it first.")
    location = _find_envi_image(location) if location.suffixes[-1:] == ["hdr"] else location
    with _open_dataset(location, _DRIVERS[kind]) as dataset:
        _check_envi_size(location, dataset)
        files = [location, *(Location(file) for file in dataset.files[1:] if location.is_local)]
        coordinates = _build_coordinates(dataset)
        if dataset.driver == "GTiff" and len(dataset.subdatasets) > 1:
            return {"": replace(_stack_pages(location, dataset, var), coordinates=coordinates)}
        alpha_bands = _find_alpha_bands(dataset)
        if var is None:
            bands = _select_default_bands(dataset, alpha_bands, str(location))
        else:
            bands = _find_bands(var, dataset.descriptions, str(location))
        # GDAL describes a band by its wavelength, which may vary by file.
        descriptions = dataset.descriptions if "wavelength" not in dataset.tags(1) else ()
        if descriptions and all(names := [descriptions[band - 1] for band in bands]):
            coordinates["band"] = ArrayInfo(np.array(names, TEXT_DTYPE), ("band",))
        fingerprint = partial(
            _compute_fingerprint, files, {band: _get_band_attrs(dataset, band) for band in bands}
        )
        array_info = _describe_bands(location, dataset, bands, alpha_bands)
    return {"": replace(array_info, fingerprint=fingerprint, coordinates=coordinates)}


def _describe_bands(
    location: Location, dataset: Any, bands: list[int], alpha_bands: list[int], page: int | None = None
) -> ArrayInfo:
    """Return `bands` as one (band, y, x) array, masked by the first of `alpha_bands` that is not among them."""
    alpha_band = next((band for band in alpha_bands if band not in bands), None)
    array = RasterArray(location, dataset, bands, alpha_band, page)
    depth = 1 if dataset.interleaving is rasterio.enums.Interleaving.band else len(bands)
    chunks = (
        None
        if dataset.driver == "ENVI"
        else (depth, *map(min, array.block_shape, dataset.shape, strict=True))
    )
    return ArrayInfo(array, ("band", "y", "x"), array.attrs, chunks)


def _select_default_bands(dataset: Any, alpha_bands: list[int], name: str) -> list[int]:
    """Return the numbers of all bands but `alpha_bands`, with a warning if one of them is tagged as alpha."""
    bands = [band for band in dataset.indexes if band not in alpha_bands]
    if bands and dataset.colorinterp[bands[-1] - 1].name == "alpha":
        warn(
            f"Band 4 of {name} is tagged as alpha, but its values look like measurements, so it is a feature. "
            'Pass `var="1,2,3"` to exclude it, or `var="1,2,3,4"` to confirm it.'
        )
    return bands


def _stack_pages(location: Location, dataset: Any, var: str | None) -> ArrayInfo:
    """Return the bands of all pages of a TIFF, in page order. `var` numbers them through the pages, from 1."""
    page_count = len(dataset.subdatasets)
    if not location.is_local:
        raise PatchfoldError(
            f"{location} has {page_count} pages, so it is read only from a disk. Download it first."
        )
    all_bands, default_bands, alpha_bands = [], [], {}
    for page in range(1, page_count + 1):
        with _open_dataset(location, "GTiff", page) as page_dataset:
            is_aligned = page_dataset.transform.is_identity or page_dataset.transform == dataset.transform
            if page_dataset.shape != dataset.shape or not is_aligned:
                raise PatchfoldError(
                    f"Pages 1 and {page} of {location} are on different grids, so they are not bands of one image. "
                    f"Extract the page that you need: rio convert {shlex.quote(f'GTIFF_DIR:1:{location.url}')} page.tif"
                )
            alpha_bands[page] = _find_alpha_bands(page_dataset)
            all_bands += [(page, band) for band in page_dataset.indexes]
            default_bands += [(page, band) for band in page_dataset.indexes if band not in alpha_bands[page]]
    selected = default_bands
    if var is not None:
        selected = [
            all_bands[number - 1] for number in _find_bands(var, [None] * len(all_bands), str(location))
        ]
    logger.info(f"The {page_count} pages of {location} are read as {len(selected)} bands.")
    layers = []
    for page, page_bands in groupby(selected, itemgetter(0)):
        bands = [band for _, band in page_bands]
        with _open_dataset(location, "GTiff", page) as page_dataset:
            array_info = _describe_bands(location, page_dataset, bands, alpha_bands[page], page)
        layers.append(StackLayer(array_info, (0, 1, 2), len(bands)))
    array = BandStack(layers, dataset.shape, str(location))
    return ArrayInfo(
        array,
        ("band", "y", "x"),
        {},
        array.get_chunk_shape(),
        partial(_compute_fingerprint, [location], selected),
    )


def _find_bands(var: str, descriptions: Sequence[str | None], name: str) -> list[int]:
    """Return the numbers, from 1, of the comma-separated descriptions or numbers in `var`."""
    available_names = [description or str(band) for band, description in enumerate(descriptions, 1)]
    requested_names = [band_name.strip() for band_name in var.split(",")]
    if all(band_name.isdecimal() and band_name not in available_names for band_name in requested_names):
        available_names = [str(band) for band in range(1, len(descriptions) + 1)]
    return [index + 1 for index in find_names(requested_names, available_names, name, "band")]


def _compute_fingerprint(files: list[Location], read_settings: object) -> str:
    """Hash `files` and `read_settings`, except the overview and statistics sidecars that a GIS adds."""
    file_fingerprints = [file.fingerprint() for file in files if not file.url.endswith((".ovr", ".aux.xml"))]
    return xxhash.xxh3_128_hexdigest(repr((file_fingerprints, read_settings)).encode())


def _find_envi_image(header: Location) -> Location:
    for suffix in (*_ENVI_SUFFIXES, *map(str.upper, _ENVI_SUFFIXES)):
        if (
            image := Location(os.path.splitext(header.url)[0] + suffix)
        ).exists() and not image.is_directory():
            return image
    raise PatchfoldError(
        f"{header} is a header, and its directory has no image of the same name. Name the image file."
    )


def _check_envi_size(location: Location, dataset: Any) -> None:
    """Raise if an ENVI image is truncated: GDAL would read zeros past its end."""
    header = dataset.tags(ns="ENVI")
    if dataset.driver == "ENVI" and not int(header.get("file_compression", 0)):
        data_bytes = dataset.count * dataset.height * dataset.width * np.dtype(dataset.dtypes[0]).itemsize
        with location.open() as file:
            check_file_size(location, file.seek(0, 2), int(header.get("header_offset", 0)) + data_bytes)


def _build_coordinates(dataset: Any) -> dict[str, ArrayInfo]:
    """Return the grid mapping and, unless the grid is rotated, the coordinates of the pixel centers."""
    affine, crs = dataset.transform, dataset.crs
    if affine.is_identity:
        return {}
    attrs = {"GeoTransform": format_geotransform(affine), **({"crs_wkt": crs.to_wkt()} if crs else {})}
    coordinates = {GRID_MAPPING_NAME: ArrayInfo(np.array(0), (), attrs)}
    if affine.b == affine.d == 0:
        x_attrs, y_attrs = build_xy_attrs(
            crs, (crs.units_factor[0] if crs.is_geographic else crs.linear_units) if crs else None
        )
        coordinates["y"] = ArrayInfo(affine.f + affine.e * (np.arange(dataset.height) + 0.5), ("y",), y_attrs)
        coordinates["x"] = ArrayInfo(affine.c + affine.a * (np.arange(dataset.width) + 0.5), ("x",), x_attrs)
    return coordinates
