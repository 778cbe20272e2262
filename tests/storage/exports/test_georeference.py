"""GDAL must find each pixel of a .tif or .nc export at the longitude and latitude that pyproj gives its input."""

import numpy as np
import pyproj
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import patchfold as pf
from patchfold.errors import DataWarning
from patchfold.storage.exports.gis.geotiff_crs import PLACEHOLDER_CRS, write_crs_citation
from tests.raster_files import TRANSFORM, write_raster

pytestmark = pytest.mark.filterwarnings("ignore:.*([zZ]arr|size changed|no geotransform)")

VALUES = np.random.default_rng(0).normal(size=(3, 8, 10))
ROWS, COLUMNS = np.arange(8.0), np.arange(10.0)
HEIGHT = 35_786_023
US_FOOT = 1200 / 3937
UTM, UTM_KM = pyproj.CRS(32633), pyproj.CRS("+proj=utm +zone=33 +datum=WGS84 +units=km")
ROTATED_POLE = {
    "grid_mapping_name": "rotated_latitude_longitude",
    "grid_north_pole_latitude": 39.25,
    "grid_north_pole_longitude": -162.0,
}
GEOSTATIONARY = pyproj.CRS(f"+proj=geos +h={HEIGHT} +sweep=x +lon_0=-75 +ellps=GRS80")
#: Grid mapping; x, y and pixel size in the CRS's unit; the coordinates' `units`, and its size in the CRS's unit.
GRIDS = {
    "m": (UTM.to_cf(), (4e5, 5e6, 30), "m", 1),
    "km": (UTM.to_cf(), (4e5, 5e6, 500), "km", 1000),
    "Kilometers": (UTM.to_cf(), (4e5, 5e6, 500), "Kilometers", 1000),
    "100 km": (UTM.to_cf(), (4e5, 5e6, 500), "100 km", 1e5),
    "feet": (UTM.to_cf(), (4e5, 5e6, 30), "feet", 0.3048),
    "km, CRS in km": (UTM_KM.to_cf(), (400, 5000, 2), "km", 1),
    "m, CRS in km": (UTM_KM.to_cf(), (400, 5000, 2), "metres", 1e-3),
    "feet, CRS in feet": (pyproj.CRS(2263).to_cf(), (1e6, 2e5, 100), "US_survey_foot", 1),
    "m, CRS in feet": (pyproj.CRS(2263).to_cf(), (1e6, 2e5, 100), "m", 1 / US_FOOT),
    "degrees": (pyproj.CRS(4326).to_cf(), (5, 40, 0.5), "degrees", 1),
    "radians": (pyproj.CRS(4326).to_cf(), (5, 40, 0.5), "radians", 180 / np.pi),
    "rotated pole": (ROTATED_POLE, (-10, 10, 0.44), "degrees", 1),
    "geostationary": (GEOSTATIONARY.to_cf(), (2e6, 3e6, 2000), "rad", HEIGHT),
    "microradians": (GEOSTATIONARY.to_cf(), (2e6, 3e6, 2000), "microradian", HEIGHT / 1e6),
    "healpix": (pyproj.CRS("+proj=healpix +ellps=WGS84").to_cf(), (1e6, 2e6, 1000), "m", 1),
}
both_formats = pytest.mark.parametrize("suffix", [".tif", ".nc"])


def create_cube(grid_mapping, x, y, units):
    coordinates = {
        "y": ("y", y, {"units": units}),
        "x": ("x", x, {"units": units}),
        "crs": ((), 0, grid_mapping),
    }
    return xr.DataArray(VALUES, coordinates, ("band", "y", "x"), attrs={"grid_mapping": "crs"})


def assert_pixel_positions(path, image, crs, x, y):
    """Check that `image[row, column]` is centered at (x[column], y[row]) in `crs`, according to GDAL."""
    with rasterio.open(path) as dataset:
        transformer = pyproj.Transformer.from_crs(
            crs, dataset.crs.to_wkt(version="WKT2_2019"), always_xy=True
        )
        points = transformer.transform(*np.meshgrid(x, y))
        columns, rows = np.subtract(~dataset.transform @ points, 0.5)
        assert_allclose([rows, columns], np.round([rows, columns]), atol=1e-3)
        assert min(rows.min(), columns.min()) > -0.5
        assert_array_equal(dataset.read(1)[rows.round().astype(int), columns.round().astype(int)], image)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("y_sign", [-1, 1])
def test_export_and_its_round_trip_keep_pixel_positions_in_any_unit_and_crs(tmp_path, grid, y_sign):
    grid_mapping, (x_start, y_start, step), units, unit_size = GRIDS[grid]
    x, y, crs = x_start + step * COLUMNS, y_start + y_sign * step * ROWS, pyproj.CRS.from_cf(grid_mapping)
    cube = create_cube(grid_mapping, x / unit_size, y / unit_size, units)
    store = pf.embed(cube, tmp_path / "first.zarr", method="pca")
    for name, other_name in [("a.tif", "b.nc"), ("a.nc", "b.tif")]:
        store.export(tmp_path / name)
        assert_pixel_positions(tmp_path / name, store.embedding[:][..., 0], crs, x, y)
        second_store = pf.embed(tmp_path / name, tmp_path / f"{name}.zarr", method="pca")
        second_store.export(tmp_path / other_name)
        second_y = np.sort(y)[::-1] if name == "a.tif" else y
        assert_pixel_positions(tmp_path / other_name, second_store.embedding[:][..., 0], crs, x, second_y)
    assert not list(tmp_path.glob("*.xml"))


@both_formats
@pytest.mark.parametrize("row_range", [(0, 8), (2, 5), (3, 4)])
@pytest.mark.parametrize(("x_sign", "y_sign"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_export_keeps_pixel_positions_for_any_axis_direction(tmp_path, suffix, row_range, x_sign, y_sign):
    x, y, rows = 4e5 + x_sign * 30 * COLUMNS, 5e6 + y_sign * 30 * ROWS, slice(*row_range)
    cube = create_cube(UTM.to_cf(), x, y, "m")
    cube["y"].attrs["actual_range"] = [y.min(), y.max()]
    store = pf.embed(cube, tmp_path / "a.zarr", method="pca")
    store.export(tmp_path / f"a{suffix}", rows=(10 * rows.start, 10 * rows.stop))
    assert_pixel_positions(tmp_path / f"a{suffix}", store.embedding[:][rows, :, 0], UTM, x, y[rows])


@both_formats
@pytest.mark.parametrize("container", ["array", "zarr group", "netcdf group"])
@pytest.mark.parametrize(("registration", "offset"), [("node", 0), ("pixel", 0.5)])
def test_export_honors_registration(tmp_path, suffix, container, registration, offset):
    attrs = {"proj:code": "EPSG:32633", "spatial:transform": [30, 0, 4e5, 0, -20, 5e6]}
    attrs["spatial:registration"] = registration
    source = xr.DataArray(VALUES, dims=("band", "y", "x"), attrs=attrs)
    if container != "array":
        dataset = xr.Dataset({"light": (source.dims, VALUES)}, attrs=attrs)
        source = tmp_path / ("in.zarr" if container == "zarr group" else "in.nc")
        dataset.to_zarr(source) if container == "zarr group" else dataset.to_netcdf(source)
    store = pf.embed(source, tmp_path / "a.zarr", method="pca")
    store.export(tmp_path / f"a{suffix}")
    x, y = 4e5 + 30 * (COLUMNS + offset), 5e6 - 20 * (ROWS + offset)
    assert_pixel_positions(tmp_path / f"a{suffix}", store.embedding[:][..., 0], UTM, x, y)


@both_formats
@pytest.mark.parametrize("units", ["m", "km"])
def test_false_easting_without_wkt_is_interpreted_as_gdal_does(tmp_path, suffix, units):
    unit_size = {"m": 1, "km": 1000}[units]
    grid_mapping = {
        "grid_mapping_name": "lambert_conformal_conic",
        "standard_parallel": [30.0, 60.0],
        "longitude_of_central_meridian": 10.0,
        "latitude_of_projection_origin": 45.0,
        "false_easting": 4e5 / unit_size,
        "false_northing": 2e5 / unit_size,
        "earth_radius": 6_371_229.0,
    }
    cube = create_cube(
        grid_mapping, (5e5 + 2000 * COLUMNS) / unit_size, (3e5 - 2000 * ROWS) / unit_size, units
    )
    for dim in "xy":
        cube[dim].attrs["standard_name"] = f"projection_{dim}_coordinate"
    cube.to_dataset(name="light").to_netcdf(tmp_path / "in.nc")
    with rasterio.open(tmp_path / "in.nc") as dataset:
        crs, x, y = dataset.crs, dataset.xy(0 * COLUMNS, COLUMNS)[0], dataset.xy(ROWS, 0 * ROWS)[1]
    store = pf.embed(tmp_path / "in.nc", tmp_path / "a.zarr", method="pca")
    store.export(tmp_path / f"a{suffix}")
    assert_pixel_positions(tmp_path / f"a{suffix}", store.embedding[:][..., 0], crs, x, y)


def test_unknown_unit_warns(tmp_path):
    store = pf.embed(create_cube(UTM.to_cf(), COLUMNS, ROWS, "leagues"), tmp_path / "a.zarr", method="pca")
    with pytest.warns(DataWarning, match="'leagues'"):
        store.export(tmp_path / "a.tif")


@both_formats
@pytest.mark.parametrize("shape", [(1, 10), (8, 1)])
def test_single_row_or_column_with_ascending_y_keeps_pixel_positions(tmp_path, suffix, shape):
    attrs = {"proj:code": "EPSG:32633", "spatial:transform": [30, 0, 4e5, 0, 20, 5e6]}
    cube = xr.DataArray(VALUES[:, : shape[0], : shape[1]], dims=("band", "y", "x"), attrs=attrs)
    store = pf.embed(cube, tmp_path / "a.zarr", method="pca")
    store.export(tmp_path / f"a{suffix}")
    x, y = 4e5 + 30 * (COLUMNS[: shape[1]] + 0.5), 5e6 + 20 * (ROWS[: shape[0]] + 0.5)
    assert_pixel_positions(tmp_path / f"a{suffix}", store.embedding[:][..., 0], UTM, x, y)


@pytest.mark.parametrize("options", [{}, {"bigtiff": "yes"}, {"endianness": "big"}], ids=str)
def test_write_crs_citation_supports_every_tiff_variant(tmp_path, options):
    path, crs = (
        write_raster(tmp_path / "a.tif", VALUES, crs=PLACEHOLDER_CRS, **options),
        pyproj.CRS.from_cf(ROTATED_POLE),
    )
    write_crs_citation(path, crs)
    with rasterio.open(path) as dataset:
        assert crs.equals(dataset.crs, ignore_axis_order=True) and dataset.transform == TRANSFORM
        assert_array_equal(dataset.read(), VALUES)
