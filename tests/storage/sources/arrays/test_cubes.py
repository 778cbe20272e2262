"""Image cubes in Zarr, NetCDF, HDF5 and xarray objects."""

import os
import pickle

import h5py
import numpy as np
import pytest
import xarray as xr

from patchfold.errors import DataWarning, PatchfoldError, UsageError
from patchfold.storage.sources import ReadOptions, open_source

pytestmark = pytest.mark.filterwarnings("ignore:.*([zZ]arr|size changed)")

CUBE = np.random.default_rng(0).integers(0, 900, (4, 5, 6)) * 0.25 + 100
CUBE[:, 2, 3] = np.nan
ROWS = CUBE.reshape(4, -1).T
BAND_OPTIONS = ReadOptions(feature_dim="band")
PACKED_ENCODING = {"dtype": "int16", "scale_factor": 0.25, "add_offset": 100.0, "_FillValue": -1}


def create_dataset():
    coordinates = {
        "band": [450, 550, 650, 850],
        "y": ("y", np.arange(5.0)[::-1], {"units": "m"}),
        "x": np.arange(6) * 30.0,
        "lat": (("y", "x"), np.arange(30.0).reshape(5, 6)),
    }
    variables = {
        "light": (("band", "y", "x"), CUBE, {"grid_mapping": "crs"}),
        "crs": ((), 0, {"epsg": 32633}),
    }
    return xr.Dataset(variables, coordinates)


@pytest.fixture(
    params=["zarr2", "zarr3", "NETCDF4", "NETCDF3_CLASSIC", "h5netcdf", "object", "dask", "undecoded"]
)
def save_dataset(request, tmp_path):
    def save_dataset(dataset, encoding):
        container, encoding = request.param, {"light": encoding}
        if container.startswith("zarr"):
            dataset.chunk(band=1, y=3).to_zarr(
                tmp_path / "s.zarr", zarr_format=int(container[-1]), encoding=encoding
            )
            return tmp_path / "s.zarr"
        write_options = {"format": container} if container.isupper() else {"engine": "h5netcdf"}
        dataset.to_netcdf(tmp_path / "s.nc", encoding=encoding, **write_options)
        open_options = {"object": {}, "dask": {"chunks": {"y": 2}}, "undecoded": {"decode_cf": False}}
        return (
            xr.open_dataset(tmp_path / "s.nc", engine="h5netcdf", **open_options[container])
            if container in open_options
            else tmp_path / "s.nc"
        )

    return save_dataset


@pytest.mark.parametrize(
    "encoding", [PACKED_ENCODING, {"dtype": "float32", "_FillValue": 1e20}], ids=["packed", "float"]
)
def test_values_coordinates_and_grid_mapping_are_read(save_dataset, encoding):
    source = pickle.loads(pickle.dumps(open_source(save_dataset(create_dataset(), encoding), BAND_OPTIONS)))
    np.testing.assert_array_equal(np.vstack(list(source.iter_blocks(0, 30, 150))), ROWS)
    grid = source.grid
    assert (grid.dims, grid.shape, grid.grid_mapping) == (("y", "x"), (5, 6), "crs")
    assert set(grid.variables) == {"y", "x", "lat", "crs"}
    assert (
        grid.variables["y"].values.tolist() == [4, 3, 2, 1, 0] and grid.variables["y"].attrs["units"] == "m"
    )
    assert grid.variables["crs"].attrs["epsg"] == 32633 and grid.variables["lat"].dims == ("y", "x")


def test_several_variables_require_var_unless_one_is_labels(save_dataset):
    dataset = create_dataset().assign(cover=(("y", "x"), np.arange(30).reshape(5, 6)))
    input_data = save_dataset(dataset, PACKED_ENCODING)
    with pytest.raises(PatchfoldError, match="`var` among 'cover', 'light'"):
        open_source(input_data)
    assert open_source(input_data, ReadOptions(var="light")).grid.dims == ("y", "x")
    assert open_source(input_data, BAND_OPTIONS, labels="cover").read_metadata_columns(4, 8)[
        "cover"
    ].tolist() == [
        4,
        5,
        6,
        7,
    ]
    with pytest.raises(UsageError, match=r"No dimension 'colour'.* 'band', 'y', 'x'"):
        open_source(input_data, ReadOptions(var="light", feature_dim="colour"))


def test_unnamed_dimensions_default_to_y_and_x(tmp_path):
    np.save(tmp_path / "c.npy", CUBE)
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.create_dataset(
            "scan/cube", data=np.nan_to_num(CUBE, nan=-9), chunks=(1, 5, 6), compression="gzip"
        )
        file["scan/cube"].attrs["_FillValue"] = -9
    with h5py.File(tmp_path / "c.h5") as file:
        for input_data in (tmp_path / "c.npy", tmp_path / "c.h5", CUBE, file["scan/cube"]):
            source = open_source(input_data, ReadOptions(feature_dim="0"))
            np.testing.assert_array_equal(source.read(4, 29), ROWS[4:29])
            assert (source.grid.dims, source.grid.shape) == (("y", "x"), (5, 6))


def test_named_bands_are_matched_by_name():
    image = create_dataset()["light"].assign_coords(band=["blue", "green", "red", "infrared"])
    np.testing.assert_array_equal(
        open_source(image, BAND_OPTIONS, features=["red", "blue"]).read(0, 30), ROWS[:, [2, 0]]
    )


def test_cubes_concatenate_along_first_dimension():
    image = create_dataset()["light"]
    source = open_source([image[:, :2], image[:, 2:]], BAND_OPTIONS)
    np.testing.assert_array_equal(source.read(0, 30), ROWS)
    assert source.grid.shape == (5, 6) and source.grid.variables["y"].values.tolist() == [4, 3, 2, 1, 0]
    with pytest.warns(DataWarning, match="different grids"):
        assert open_source([image, image.assign_coords(x=image.x + 1)], BAND_OPTIONS).grid is None


def test_time_coordinate_round_trips_through_cf_encoding():
    days = np.arange("2027-01-01", "2027-01-06", dtype="datetime64[D]").astype("datetime64[ns]")
    time = open_source(create_dataset().assign_coords(y=days), BAND_OPTIONS).grid.variables["y"]
    np.testing.assert_array_equal(xr.decode_cf(xr.Dataset({"t": ("y", time.values, time.attrs)}))["t"], days)


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_truncated_netcdf_is_rejected(tmp_path, file_format):
    create_dataset().to_netcdf(tmp_path / "s.nc", format=file_format)
    os.truncate(tmp_path / "s.nc", os.path.getsize(tmp_path / "s.nc") - 8)
    with pytest.raises(PatchfoldError, match=r"s\.nc.*truncated"):
        open_source(tmp_path / "s.nc")


def test_array_opened_by_path_keeps_group_coordinates(tmp_path):
    create_dataset().to_zarr(tmp_path / "s.zarr")
    assert set(open_source(tmp_path / "s.zarr/light", BAND_OPTIONS).grid.variables) == {
        "y",
        "x",
        "lat",
        "crs",
    }


def test_row_times_become_metadata_column(save_dataset):
    times = np.datetime64("2027-01-01T06:00", "ns") + np.arange(5) * np.timedelta64(90, "s")
    dataset = xr.Dataset({"light": (("y", "band"), CUBE[:, :, 0].T)}, {"y": times, "band": np.arange(4)})
    source = open_source(save_dataset(dataset, {}))
    assert source.grid is None and list(source.metadata_dtypes) == ["y"]
    np.testing.assert_array_equal(source.read_metadata_columns(1, 5)["y"], times[1:])
