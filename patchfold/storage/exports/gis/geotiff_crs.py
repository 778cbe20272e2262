"""Storing a CRS that GeoTIFF's keys cannot express, such as a rotated pole or a geostationary x sweep.

GDAL would drop or alter it, or move it to an .aux.xml sidecar, which is lost when the file is copied alone. But it
reads any WKT from an "ESRI PE String" citation key, so the finished file's keys are replaced with that one.
"""

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np

from patchfold.errors import require

rasterio = require("rasterio", "scenes")

#: Written in place of such a CRS, so that the file has the two tags that `write_crs_citation` redirects.
PLACEHOLDER_CRS = "EPSG:4326"
_KEY_DIRECTORY_TAG, _ASCII_PARAMS_TAG = 34735, 34737
_MODEL_TYPE_KEY, _RASTER_TYPE_KEY, _PROJECTED_CITATION_KEY = 1024, 1025, 3073
_USER_DEFINED, _PIXEL_IS_AREA = 32767, 1
#: How far the stored CRS may displace a point, in pixels.
_MAX_DISPLACEMENT = 0.01


def is_crs_preserved(stored_crs: Any, crs: Any, affine: np.ndarray, shape: tuple[int, int]) -> bool:
    """Return True if rasterio's `stored_crs` locates an image of `shape` (height, width) as the pyproj `crs` does.

    Positions are compared, since GDAL renames datums and parameters without changing their meaning.
    """
    pyproj = require("pyproj", "scenes")
    if not stored_crs:
        return False
    stored_crs = pyproj.CRS(stored_crs.to_wkt(version="WKT2_2019"))
    if crs.equals(stored_crs, ignore_axis_order=True):
        return True
    rows, columns = np.meshgrid(np.linspace(0, shape[0], 9), np.linspace(0, shape[1], 9))
    points = affine @ [columns.ravel(), rows.ravel(), np.ones(rows.size)]
    try:
        transformed = pyproj.Transformer.from_crs(crs, stored_crs, always_xy=True).transform(*points)
    except pyproj.exceptions.ProjError:
        return False
    distances = np.hypot(*(transformed - points))  # infinite for a point outside the projection's domain
    return bool((distances[np.isfinite(distances)] <= _MAX_DISPLACEMENT * np.hypot(*affine[:, 0])).all())


def round_trip_crs(crs: Any) -> Any:
    """Return the rasterio CRS that GDAL reads from a GeoTIFF written with the pyproj `crs`, or None."""
    profile = {
        "height": 1,
        "width": 1,
        "count": 1,
        "dtype": "uint8",
        "transform": rasterio.Affine.scale(2, -2),
    }
    with rasterio.MemoryFile() as file:
        file.open(driver="GTiff", crs=crs.to_wkt(), **profile).close()
        with file.open() as dataset:
            return dataset.crs


def write_crs_citation(path: Path, crs: Any) -> None:
    """Append GeoTIFF keys that cite the WKT of `crs` to the file at `path`, and point its first image at them."""
    wkt = crs.to_wkt().replace("|", "/")  # a key's text ends at "|"
    citation = f"ESRI PE String = {wkt}|".encode()
    key_directory = [
        *(
            1,
            1,
            0,
            3,
        ),  # version 1.1.0, three keys; each is (key, tag that holds the value, count, value or offset)
        *(_MODEL_TYPE_KEY, 0, 1, _USER_DEFINED),
        *(_RASTER_TYPE_KEY, 0, 1, _PIXEL_IS_AREA),
        *(_PROJECTED_CITATION_KEY, _ASCII_PARAMS_TAG, len(citation), 0),
    ]
    with path.open("r+b") as file:
        header = file.read(16)
        byte_order = "<" if header.startswith(b"II") else ">"
        is_bigtiff = struct.unpack_from(f"{byte_order}H", header, 2) == (43,)
        count_format, offset_format = ("Q", "Q") if is_bigtiff else ("H", "I")
        entry_count, offset, entry = (
            struct.Struct(byte_order + codes)
            for codes in (count_format, offset_format, f"HH2{offset_format}")
        )
        tag_values = {
            _KEY_DIRECTORY_TAG: np.array(key_directory, f"{byte_order}u2"),
            _ASCII_PARAMS_TAG: np.frombuffer(citation + b"\0", np.uint8),
        }
        file.seek(offset.unpack_from(header, offset.size)[0])
        entries_size = entry.size * entry_count.unpack(file.read(entry_count.size))[0]
        entries_start = file.tell()
        for index, (tag, field_type, _, _) in enumerate(entry.iter_unpack(file.read(entries_size))):
            if tag in tag_values:
                end = file.seek(0, os.SEEK_END)
                value_offset = file.seek(end + end % 2)  # TIFF aligns values to two bytes
                file.write(tag_values[tag].tobytes())
                file.seek(entries_start + index * entry.size)
                file.write(entry.pack(tag, field_type, len(tag_values[tag]), value_offset))
