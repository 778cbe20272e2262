"""Raster files written by GDAL."""

import rasterio
from rasterio.transform import Affine

CRS = "EPSG:32633"
TRANSFORM = Affine(30, 0, 500_010, 0, -30, 4_600_020)


def write_raster(path, bands, mask=None, members=None, **profile):
    """Write `bands` of shape (band, y, x). The suffix selects the driver; `members` are set on the open dataset."""
    driver = "GTiff" if path.suffix == ".tif" else "ENVI"
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    profile = {"driver": driver, "dtype": bands.dtype, "crs": CRS, "transform": TRANSFORM} | shape | profile
    with rasterio.open(path, "w", **profile) as dataset:
        for name, value in (members or {}).items():
            setattr(dataset, name, value)
        dataset.write(bands)
        if mask is not None:
            dataset.write_mask(mask)
    return path
