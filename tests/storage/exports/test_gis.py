"""GeoTIFF and NetCDF, read back by GDAL."""

import os
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.transform import Affine

import patchfold as pf
from patchfold.errors import DataWarning
from tests.raster_files import CRS, TRANSFORM, write_raster

pytestmark = pytest.mark.filterwarnings("ignore:.*([zZ]arr|size changed|no geotransform|identity)")

BANDS = np.random.default_rng(0).integers(1, 5000, (4, 20, 30)).astype(np.uint16)
BANDS[:, :3, :20] = 0
X, Y = 500_025 + 30.0 * np.arange(30), 4_600_005 - 30.0 * np.arange(20)
both_formats = pytest.mark.parametrize("name", ["out.tif", "out.nc"])


def assert_raster_equal(path, image, crs=CRS, transform=TRANSFORM):
    """Check the CRS, transform and values that GDAL reads. `image` has shape (y, x, band), with north up."""
    with rasterio.open(path) as dataset:
        assert (
            dataset.crs == crs if crs is None else pyproj.CRS(dataset.crs).equals(crs, ignore_axis_order=True)
        )
        assert_allclose(dataset.transform, transform, rtol=1e-9)
        bands = dataset.read(masked=True)
        assert_array_equal(bands.mask | False, np.isnan(bands.filled(np.nan)))
        assert_array_equal(bands.filled(np.nan), np.moveaxis(image, -1, 0))


@pytest.fixture(scope="module")
def scene_store(embed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scene")
    land_cover = np.where(BANDS[0] > 2500, "wet <land>", np.where(BANDS[0], "forêt", ""))
    return embed(
        write_raster(directory / "in.tif", BANDS, nodata=0),
        directory / "map.zarr",
        n_components=3,
        y=land_cover,
    )


@both_formats
@pytest.mark.parametrize("row_range", [(0, 20), (4, 11)])
def test_export_preserves_input_grid(scene_store, tmp_path, name, row_range):
    scene_store.export(tmp_path / name, rows=(30 * row_range[0], 30 * row_range[1]), memory="1MB")
    image = zarr.open(scene_store.path)["embedding"][:]
    assert_array_equal(np.isnan(image[..., 0]), BANDS[0] == 0)
    assert_raster_equal(
        tmp_path / name, image[slice(*row_range)], transform=TRANSFORM @ Affine.translation(0, row_range[0])
    )
    assert os.listdir(tmp_path) == [name]


def test_large_geotiff_is_cloud_optimized(embed, tmp_path):
    bands = np.random.default_rng(0).integers(0, 255, (2, 530, 1030), np.uint8)
    transform = Affine(1 / 3600, 0, 10.1, 0, -1 / 3600, 47.3)
    store = pf.embed(
        write_raster(tmp_path / "in.tif", bands, crs="EPSG:4326", transform=transform),
        tmp_path / "map.zarr",
        method="pca",
    )
    store.export(tmp_path / "out.tif", memory="10MB")
    assert_raster_equal(tmp_path / "out.tif", store.embedding[:], "EPSG:4326", transform)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG" and dataset.transform == transform
        assert dataset.overviews(1) == [2, 4] and dataset.descriptions == ("embedding_0", "embedding_1")


def create_projected_cube(units="m", factor=1):
    mapping = {key: value for key, value in pyproj.CRS(CRS).to_cf().items() if key != "crs_wkt"}
    coordinates = {"y": ("y", Y / factor, {"units": units}), "x": ("x", X / factor, {"units": units})}
    return xr.DataArray(
        BANDS, coordinates | {"crs": ((), 0, mapping)}, ("band", "y", "x"), attrs={"grid_mapping": "crs"}
    )


@both_formats
@pytest.mark.parametrize(
    "modify_cube",
    [
        lambda cube: cube,
        lambda cube: cube.transpose("x", "band", "y"),
        lambda cube: cube.isel(y=slice(None, None, -1)),
        lambda cube: cube.expand_dims(time=[np.datetime64("2027-03-01", "ns")]),
        lambda cube: cube.drop_vars("crs").drop_attrs().assign_attrs({"proj:code": CRS}),
        lambda cube: xr.DataArray(
            BANDS, dims=cube.dims, attrs={"proj:code": CRS, "spatial:transform": TRANSFORM[:6]}
        ),
    ],
    ids=["CF", "transposed", "south up", "one time", "proj:code", "no coordinates"],
)
def test_export_is_north_up_for_any_orientation_and_convention(embed, tmp_path, modify_cube, name):
    store = embed(modify_cube(create_projected_cube()), tmp_path / "map.zarr")
    store.export(tmp_path / name)
    image = store.model.transform(BANDS.reshape(4, -1).T).reshape(20, 30, 2)
    with rasterio.open(tmp_path / name) as dataset:
        assert pyproj.CRS(dataset.crs).to_epsg(min_confidence=50) == 32633
        assert_allclose(dataset.transform, TRANSFORM)
        assert_allclose(dataset.read(), np.moveaxis(image, -1, 0), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("input_name", ["in.zarr", "in.nc"])
def test_gdal_written_input_keeps_georeference(embed, tmp_path, input_name):
    driver = {"in.zarr": "Zarr", "in.nc": "netCDF"}[input_name]
    rasterio.shutil.copy(write_raster(tmp_path / "in.tif", BANDS), tmp_path / input_name, driver=driver)
    if input_name == "in.zarr":  # this GDAL records the CRS only for a single band
        rasterio.shutil.copy(
            write_raster(tmp_path / "one.tif", BANDS[:1]), tmp_path / "one.zarr", driver=driver
        )
        zarr.open(tmp_path / "in.zarr/in").attrs["_CRS"] = zarr.open(tmp_path / "one.zarr/one").attrs["_CRS"]
    options = {"var": "Band1,Band2,Band3,Band4"} if input_name == "in.nc" else {}
    store = embed(tmp_path / input_name, tmp_path / "map.zarr", **options)
    store.export(tmp_path / "out.tif")
    assert_raster_equal(tmp_path / "out.tif", store.embedding[:][:: -1 if input_name == "in.nc" else 1])


def test_kilometer_axes_and_longitudes_without_crs_are_georeferenced(embed, tmp_path):
    store = embed(create_projected_cube("km", 1000), tmp_path / "km.zarr")
    store.export(tmp_path / "km.tif")
    with rasterio.open(tmp_path / "km.tif") as dataset:
        assert_allclose(dataset.transform, TRANSFORM)
    cube = xr.DataArray(BANDS, {"lat": np.arange(20.0), "lon": np.arange(30.0)}, ("time", "lat", "lon"))
    store = embed(cube, tmp_path / "sst.zarr")
    for name in ("out.tif", "out.nc"):
        store.export(tmp_path / name)
        assert_raster_equal(
            tmp_path / name, store.embedding[:][::-1], "EPSG:4326", Affine(1, 0, -0.5, 0, -1, 19.5)
        )


@both_formats
def test_cube_without_georeference_is_not_flipped(embed, tmp_path, name):
    store = embed(np.moveaxis(BANDS, 0, -1), tmp_path / "map.zarr")
    with pytest.warns(DataWarning, match="no known CRS") if name == "out.tif" else nullcontext():
        store.export(tmp_path / name)
    assert_raster_equal(tmp_path / name, store.embedding[:], None, Affine(1, 0, 0, 0, -1, 0))


def test_unsupported_grid_error_names_a_format_that_works(embed, cube, table, tmp_path):
    rotated = TRANSFORM @ Affine.rotation(20)
    store = embed(write_raster(tmp_path / "in.tif", BANDS, transform=rotated), tmp_path / "rotated.zarr")
    with pytest.raises(pf.PatchfoldError, match=r"rotated.* \.tif"):
        store.export(tmp_path / "out.nc")
    store.export(tmp_path / "rotated.tif", rows=(60, None))
    assert_raster_equal(
        tmp_path / "rotated.tif", store.embedding[:][2:], transform=rotated @ Affine.translation(0, 2)
    )
    store = embed(create_projected_cube().assign_coords(x=np.geomspace(1, 9, 30)), tmp_path / "uneven.zarr")
    with pytest.raises(pf.PatchfoldError, match=r"evenly.* \.nc"):
        store.export(tmp_path / "out.tif")
    store.export(tmp_path / "uneven.nc")
    assert_array_equal(xr.load_dataset(tmp_path / "uneven.nc")["x"], np.geomspace(1, 9, 30))
    with pytest.raises(pf.PatchfoldError, match=r"\.nc, or one time with `rows` 0:600"):
        cube.export(tmp_path / "out.tif")
    cube.export(tmp_path / "day.tif", rows=(600, 1200))
    with rasterio.open(tmp_path / "day.tif") as dataset:
        assert_array_equal(dataset.read(3), cube.embedding[:][1, ..., 2])
    with pytest.raises(pf.PatchfoldError, match="holds a table"):
        table.export(tmp_path / "out.tif")


def test_extra_columns_become_bands_with_text_as_class_codes(scene_store, tmp_path):
    scene_store.export(tmp_path / "all.tif", columns=["novelty", "embedding", "label", "group"])
    scene_store.export(tmp_path / "label.tif", columns="label")
    with rasterio.open(tmp_path / "all.tif") as dataset, rasterio.open(tmp_path / "label.tif") as labels:
        assert dataset.descriptions[::4] == ("novelty", "label") and dataset.count == 6
        assert_array_equal(dataset.read(1), scene_store["novelty"][:])
        for codes, tags in (
            (dataset.read(5, masked=True), dataset.tags(5)),
            (labels.read(1, masked=True), labels.tags(1)),
        ):
            class_names = [tags.get(f"CLASS_{code:.0f}", "") for code in codes.filled(-1).ravel()]
            assert class_names == scene_store["label"][:].ravel().tolist()
            assert_array_equal(codes.mask, BANDS[0] == 0)


@pytest.mark.parametrize("kind", ["table", "cube"])
def test_netcdf_export_equals_store_in_xarray(request, tmp_path, kind):
    store = request.getfixturevalue(kind)
    original = xr.open_zarr(store.path, chunks=None)
    store.export(tmp_path / "out.nc", columns=list(original.data_vars), memory="1MB")
    exported = xr.load_dataset(tmp_path / "out.nc")
    for name, variable in original.variables.items():
        assert_array_equal(exported[name.replace("=", "_=")].transpose(*variable.dims), variable.values)


FILE_SIZE_LIMIT_SCRIPT = """
import resource, signal, sys
import patchfold as pf
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
store = pf.open(sys.argv[1])
for name in ("out.tif", "out.nc"):
    for limit in (500, 5000, 2_000_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        try:
            store.export(f"{limit}-{name}")
        except pf.PatchfoldError as error:
            assert "Cannot write" in str(error), error
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of a file")
def test_full_disk_leaves_no_partial_file(scene_store, tmp_path):
    subprocess.run(
        [sys.executable, "-B", "-c", FILE_SIZE_LIMIT_SCRIPT, scene_store.path], cwd=tmp_path, check=True
    )
    assert os.listdir(tmp_path) == ["2000000-out.nc"]
    assert_raster_equal(tmp_path / "2000000-out.nc", scene_store.embedding[:])
