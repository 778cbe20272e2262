"""GeoTIFF, ENVI and VRT inputs, with rasterio as the oracle."""

import os
import shlex

import cloudpickle
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from click.testing import CliRunner
from PIL import Image
from rasterio.enums import ColorInterp
from rasterio.rio.main import main_group as rio

import patchfold as pf
from patchfold.errors import DataWarning
from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.arrays import array_source as arrays
from patchfold.storage.sources.arrays import rasters
from tests.raster_files import CRS, write_raster

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

BANDS = np.random.default_rng(0).integers(1, 5000, (4, 40, 35)).astype(np.uint16)
BANDS[:, :3, :20] = BANDS[2, 20, 20] = 0
IS_VALID = np.random.default_rng(1).random((40, 35)) > 0.2
TILED_PROFILE = {"tiled": True, "blockxsize": 16, "blockysize": 16}


def to_rows(bands):
    return np.ma.filled(bands.astype(float), np.nan).reshape(len(bands), -1).T


def read_all(source):
    return np.vstack(list(cloudpickle.loads(cloudpickle.dumps(source)).iter_blocks(0, source.n_rows, 3000)))


@pytest.mark.parametrize("max_slab_bytes", [100, 1 << 20])
@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("a.tif", {}),
        ("a.tif", TILED_PROFILE | {"compress": "deflate", "nodata": 0}),
        ("a.tif", TILED_PROFILE | {"interleave": "band", "bigtiff": "yes", "endianness": "big", "nodata": 0}),
        ("a.tif", {"mask": IS_VALID}),
        ("a.tif", {"nodata": 0, "members": {"scales": [1, 0.5, 2, 1], "offsets": [0, 0, -3, 0]}}),
        ("a.tif", {"nodata": 0, "members": {"scales": [0.25] * 4}}),
        ("a.img", {"nodata": 0}),
        ("a.dat", {"interleave": "bil"}),
        ("a", {"interleave": "bip", "nodata": 0}),
    ],
)
def test_values_masks_and_coordinates_match_rasterio(tmp_path, monkeypatch, name, profile, max_slab_bytes):
    monkeypatch.setattr(arrays, "MAX_IN_MEMORY_SLAB_BYTES", max_slab_bytes)
    monkeypatch.setattr(rasters, "_MAX_WINDOW_BYTES", 3000)
    with rasterio.open(write_raster(tmp_path / name, BANDS, **profile)) as dataset:
        rows = to_rows(dataset.read(masked=True)) * dataset.scales + dataset.offsets
        x, y = dataset.xy([0] * 35, range(35))[0], dataset.xy(range(40), [0] * 40)[1]
    source = open_source(tmp_path / name)
    np.testing.assert_array_equal(read_all(source), rows)
    np.testing.assert_array_equal(source.read(33, 777), rows[33:777])
    grid = source.grid
    assert rasterio.CRS.from_wkt(grid.variables[grid.grid_mapping].attrs["crs_wkt"]) == CRS
    np.testing.assert_array_equal(grid.variables["x"].values, x)
    np.testing.assert_array_equal(grid.variables["y"].values, y)


@pytest.mark.parametrize("band_count", [3, 4])
def test_alpha_band_is_a_mask_not_a_feature(tmp_path, band_count):
    bands = np.concatenate([BANDS[:band_count], [65535 * IS_VALID]]).astype(np.uint16)
    roles = [ColorInterp.gray, *[ColorInterp.undefined] * (band_count - 1), ColorInterp.alpha]
    source = open_source(write_raster(tmp_path / "a.tif", bands, members={"colorinterp": roles}))
    np.testing.assert_array_equal(read_all(source), to_rows(np.where(IS_VALID, BANDS[:band_count], np.nan)))


def test_bands_are_selected_by_name_or_number(tmp_path):
    names = ["blue", "green", "red", "nir"]
    path = write_raster(tmp_path / "a.tif", BANDS, members={"descriptions": names})
    assert open_source(path).feature_names == tuple(names)
    for source in (
        open_source(path, ReadOptions(var="nir,blue")),
        open_source(path, ReadOptions(var="4, 1")),
        open_source(path, features=["nir", "blue"]),
    ):
        np.testing.assert_array_equal(read_all(source), to_rows(BANDS[[3, 0]]))
    assert open_source(path, ReadOptions(var="1,2")).fingerprint() != open_source(path).fingerprint()
    with pytest.raises(pf.PatchfoldError, match=r"band 'swir'.* 'blue'"):
        open_source(path, ReadOptions(var="red,swir"))


def test_envi_bad_bands_are_missing_and_wavelengths_are_not_names(tmp_path):
    header = write_raster(tmp_path / "a.bsq", BANDS).with_suffix(".hdr")
    (tmp_path / "a.bsq.aux.xml").unlink(missing_ok=True)
    original_fingerprint = open_source(header).fingerprint()
    header.write_text(header.read_text() + "wavelength = {450, 550, 1400, 2100}\nbbl = {1, 1,\n 0, 1.0}\n")
    source = open_source(header)
    np.testing.assert_array_equal(read_all(source), to_rows(BANDS) * [1, 1, np.nan, 1])
    assert source.feature_names is None and source.fingerprint() != original_fingerprint


@pytest.mark.parametrize("name", ["a.img", "a.tif"])
def test_truncated_raster_raises(tmp_path, name):
    path = write_raster(tmp_path / name, BANDS)
    os.truncate(path, path.stat().st_size - 2000)
    with pytest.raises(pf.PatchfoldError, match=rf"{name}.*(truncated|failed)"):
        read_all(open_source(path))


def test_statistics_sidecar_does_not_change_fingerprint(tmp_path):
    path = write_raster(tmp_path / "a.tif", BANDS)
    original_fingerprint = open_source(path).fingerprint()
    with rasterio.open(path) as dataset:
        dataset.stats()
    assert (tmp_path / "a.tif.aux.xml").exists() and open_source(path).fingerprint() == original_fingerprint


@pytest.mark.parametrize(
    ("name", "options"), [("b.vrt", {}), ("b.jp2", {"quality": 100, "reversible": True})]
)
def test_vrt_and_jpeg2000_are_read(tmp_path, name, options):
    driver = "VRT" if name == "b.vrt" else "JP2OpenJPEG"
    rasterio.shutil.copy(write_raster(tmp_path / "a.tif", BANDS), tmp_path / name, driver=driver, **options)
    np.testing.assert_array_equal(read_all(open_source(tmp_path / name)), to_rows(BANDS))


def test_single_band_serves_as_labels_and_is_rejected_as_features(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for band in (1, 2, 3):
        write_raster(tmp_path / f"B{band}.tif", BANDS[band : band + 1], nodata=0)
    with pytest.raises(pf.PatchfoldError, match="one band") as caught:
        open_source("B*.tif")
    assert CliRunner().invoke(rio, str(caught.value).partition(": rio ")[2].split()).exit_code == 0
    source, rows = open_source("scene.tif", labels="B1.tif"), to_rows(np.ma.masked_equal(BANDS[1:], 0))
    np.testing.assert_array_equal(read_all(source), rows)
    np.testing.assert_array_equal(source.read_metadata_columns(0, 1400)[source.label_column], rows[:, 0])


@pytest.mark.parametrize("nodata", [None, 0, 255])
def test_fourth_uint8_band_of_measurements_is_a_feature(tmp_path, nodata):
    bands = (BANDS % 256).astype(np.uint8)
    bands[:, :25] = nodata or 0  # a border that covers most of the image
    with rasterio.open(write_raster(tmp_path / "a.tif", bands, nodata=nodata, **TILED_PROFILE)) as dataset:
        assert dataset.colorinterp[3] is ColorInterp.alpha
    expected = to_rows(np.where(bands == nodata, np.nan, bands))
    with pytest.warns(DataWarning, match="tagged as alpha"):
        np.testing.assert_array_equal(read_all(open_source(tmp_path / "a.tif")), expected)
    np.testing.assert_array_equal(
        read_all(open_source(tmp_path / "a.tif", ReadOptions(var="1,2,3"))), expected[:, :3]
    )


@pytest.mark.parametrize("opacity", ["binary", "feathered", "opaque", "translucent", "mostly transparent"])
def test_fourth_uint8_band_of_opacity_is_a_mask(tmp_path, opacity):
    alpha = {
        "binary": 255 * IS_VALID,
        "feathered": np.broadcast_to(np.clip(30 * np.arange(-3, 32), 0, 255), IS_VALID.shape),
        "opaque": np.full(IS_VALID.shape, 255),
        "translucent": 128 * IS_VALID,
        "mostly transparent": np.pad([[255]], ((39, 0), (34, 0))),
    }[opacity]
    bands = np.concatenate([BANDS[:3] % 256, [alpha]]).astype(np.uint8)
    with rasterio.open(write_raster(tmp_path / "a.tif", bands, **TILED_PROFILE)) as dataset:
        expected = to_rows(dataset.read([1, 2, 3], masked=True))
    np.testing.assert_array_equal(read_all(open_source(tmp_path / "a.tif")), expected)
    np.testing.assert_array_equal(
        read_all(open_source(tmp_path / "a.tif", ReadOptions(var="1,2,3,4"))), to_rows(bands)
    )


@pytest.mark.parametrize("name", ["a.tif", "a.img"])
@pytest.mark.parametrize(
    ("dtype", "nodata", "stored_value"),
    [
        ("float32", -3.40282e38, np.finfo("f4").min),
        ("float32", 9.96921e36, 9.969211e36),
        ("float64", -9999.9, np.float32(-9999.9)),
        ("float64", -1.79769e308, np.finfo("f8").min),
        ("int16", -99.5, -99),
    ],
)
def test_rounded_nodata_value_matches_gdal_mask(tmp_path, name, dtype, nodata, stored_value):
    bands = BANDS.astype(dtype)
    bands[1, 5:9] = bands[3, 7:12] = stored_value
    with rasterio.open(write_raster(tmp_path / name, bands, nodata=nodata)) as dataset:
        expected = to_rows(dataset.read(masked=True))
    assert np.isnan(expected).sum() == 9 * 35
    np.testing.assert_array_equal(read_all(open_source(tmp_path / name)), expected)


@pytest.mark.parametrize("var", ["1,2,3,4", "4,2", "2,1"])
def test_vrt_with_mixed_dtypes_and_per_band_masks_matches_gdal(tmp_path, var):
    write_raster(tmp_path / "values.tif", BANDS + 0.25)
    write_raster(tmp_path / "masks.tif", np.uint8([IS_VALID, ~IS_VALID]) * 255)
    source_xml = (
        "<SimpleSource><SourceFilename relativeToVRT='1'>{}</SourceFilename>"
        "<SourceBand>{}</SourceBand></SimpleSource>"
    )
    masks = [
        f"<MaskBand><VRTRasterBand dataType='Byte'>{source_xml.format('masks.tif', band)}</VRTRasterBand></MaskBand>"
        for band in (1, 2)
    ]
    band_specs = {
        "Byte": "",
        "Float32": masks[0],
        "Int32": "<NoDataValue>0</NoDataValue>",
        "UInt16": masks[1],
    }
    bands_xml = "".join(
        f"<VRTRasterBand dataType='{dtype}'>{source_xml.format('values.tif', band)}{mask}</VRTRasterBand>"
        for band, (dtype, mask) in enumerate(band_specs.items(), 1)
    )
    (tmp_path / "a.vrt").write_text(f"<VRTDataset rasterXSize='35' rasterYSize='40'>{bands_xml}</VRTDataset>")
    with rasterio.open(tmp_path / "a.vrt") as dataset:
        expected = np.hstack([to_rows(dataset.read([int(band)], masked=True)) for band in var.split(",")])
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(read_all(open_source(tmp_path / "a.vrt", ReadOptions(var=var))), expected)


@pytest.mark.parametrize("bands_per_page", [1, 3])
def test_tiff_pages_are_read_as_bands(tmp_path, bands_per_page):
    bands = np.random.default_rng(0).integers(0, 256, (3 * bands_per_page, 40, 35), np.uint8)
    first_page, *other_pages = (
        Image.fromarray(page.transpose(1, 2, 0).squeeze()) for page in np.split(bands, 3)
    )
    first_page.save(tmp_path / "a.tif", save_all=True, append_images=other_pages)
    source, subset = open_source(tmp_path / "a.tif"), open_source(tmp_path / "a.tif", ReadOptions(var="3,1"))
    np.testing.assert_array_equal(read_all(source), to_rows(bands))
    np.testing.assert_array_equal(read_all(subset), to_rows(bands[[2, 0]]))
    assert source.fingerprint() != subset.fingerprint()


def test_tiff_pages_of_different_sizes_are_rejected_with_a_working_remedy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bands = BANDS[:3].astype(np.uint8)
    page = Image.fromarray(bands.transpose(1, 2, 0))
    page.save("two pages.tif", save_all=True, append_images=[page.reduce(2)])
    with pytest.raises(pf.PatchfoldError, match="different grids") as caught:
        open_source("two pages.tif")
    assert CliRunner().invoke(rio, shlex.split(str(caught.value).partition(": rio ")[2])).exit_code == 0
    np.testing.assert_array_equal(read_all(open_source("page.tif")), to_rows(bands))


def test_overviews_and_masks_are_not_pages(tmp_path):
    path = write_raster(tmp_path / "a.tif", BANDS, mask=IS_VALID)
    with rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2, 4])
    np.testing.assert_array_equal(read_all(open_source(path)), to_rows(np.where(IS_VALID, BANDS, np.nan)))
