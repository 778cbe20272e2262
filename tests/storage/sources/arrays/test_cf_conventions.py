"""The CF conventions as netCDF4 reads them, OME-Zarr, and several variables as bands."""

import subprocess
import sys

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

from patchfold.errors import PatchfoldError, UsageError
from patchfold.storage.sources import ReadOptions, open_source

pytestmark = pytest.mark.filterwarnings("ignore")

CUBE = np.random.default_rng(0).normal(size=(4, 5, 6))
ROWS = CUBE.reshape(4, -1).T
BAND_NAMES = ["blue", "grün", "red", "near infrared"]


def read_all(source):
    return np.vstack(list(source.iter_blocks(0, source.n_rows, 200)))


def iter_encoding_attrs(dtype):
    scalar_type = np.dtype(dtype).type
    yield {}
    yield {"_FillValue": scalar_type(7)}
    yield {"missing_value": np.array([3, 9], dtype)}
    yield {"valid_range": np.array([2, 100], dtype)}
    yield {"valid_min": scalar_type(4), "scale_factor": -0.5, "add_offset": 3.0}
    yield {"valid_max": scalar_type(100), "scale_factor": 0.1, "_FillValue": scalar_type(3)}
    yield {"valid_range": [0.1, 99.9]} if dtype != "f8" else {}  # which the type cannot hold
    if dtype in ("i1", "i2", "i4"):
        yield {"_Unsigned": "true"}
        yield {"_Unsigned": "true", "_FillValue": scalar_type(-1), "valid_range": np.array([2, -3], dtype)}
        yield {"_Unsigned": "false"}


@pytest.mark.parametrize(
    ("file_format", "dtype"),
    [("NETCDF4", dtype) for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "f4", "f8")]
    + [("NETCDF3_CLASSIC", dtype) for dtype in ("i1", "i2", "i4", "f4")],
)
def test_missing_values_match_netcdf4_mask(tmp_path, file_format, dtype):
    values = np.array([0, 2, 3, 4, 7, 9, 100, 101, 127, -1, -2, -3, -100, 0]).astype(dtype).reshape(7, 2)
    values[-1, -1] = netCDF4.default_fillvals[dtype]
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=file_format) as file:
        file.createDimension("row", 7), file.createDimension("band", 2)
        for index, attrs in enumerate(iter_encoding_attrs(dtype)):
            variable = file.createVariable(
                f"v{index}", dtype, ("row", "band"), fill_value=attrs.pop("_FillValue", None)
            )
            variable[:] = values
            variable.setncatts(attrs)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        expected = {
            name: variable[:].astype(float).filled(np.nan) for name, variable in file.variables.items()
        }
        np.testing.assert_allclose(open_source(file["v1"]).read(0, 7), expected["v1"])
    with xr.open_dataset(tmp_path / "a.nc") as dataset:
        for name, rows in expected.items():
            actual = open_source(tmp_path / "a.nc", ReadOptions(var=name)).read(0, 7)
            np.testing.assert_allclose(actual, rows, 1e-6, err_msg=name)
            # Once xarray has decoded it, the default fill value can no longer be told from data.
            is_comparable = (values != values[-1, -1]) | (name == "v0")
            actual = open_source(dataset[name]).read(0, 7)
            np.testing.assert_allclose(actual[is_comparable], rows[is_comparable], 1e-6, err_msg=name)


def test_unsigned_false_is_applied_and_plain_hdf5_has_no_default_fill(tmp_path):
    values = np.array([[255, 1], [128, 2]], np.uint8)
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("row", 2), file.createDimension("band", 2)
        for name in ("plain", "signed"):
            file.createVariable(name, "u1", ("row", "band"))[:] = values
        file["signed"]._Unsigned = "false"
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["plain"] = values * np.uint16(257)
    assert open_source(tmp_path / "a.nc", ReadOptions(var="plain")).read(0, 2).tolist() == [
        [255, 1],
        [128, 2],
    ]
    assert open_source(tmp_path / "a.nc", ReadOptions(var="signed")).read(0, 2).tolist() == [
        [-1, 1],
        [-128, 2],
    ]
    assert open_source(tmp_path / "a.h5").read(0, 1).tolist() == [[65535, 257]]


def test_ids_times_and_labels_are_lossless(tmp_path):
    ids, times = 2**60 + np.arange(30), np.datetime64("2027-01-01", "ns") + np.arange(30)
    labels = {"kind": ("id", np.arange(30, dtype="i2")), "some": ("id", np.resize(np.int16([1, -32767]), 30))}
    dataset = xr.Dataset({"light": (("id", "band"), ROWS), **labels}, {"id": ids, "time": ("id", times)})
    dataset.to_netcdf(tmp_path / "a.nc")
    metadata_columns = open_source(tmp_path / "a.nc", labels="kind").read_metadata_columns(0, 30)
    for name in ("id", "time", "kind"):
        np.testing.assert_array_equal(metadata_columns[name], dataset[name].values, strict=True)
    np.testing.assert_array_equal(
        open_source(tmp_path / "a.nc", labels="some").read_metadata_columns(0, 2)["some"], [1, np.nan]
    )


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("coordinate_name", ["band", "band_name"])
def test_band_names_are_read_from_char_array(tmp_path, file_format, coordinate_name):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=file_format) as file:
        for dim, size in zip(("band", "y", "x", "strlen"), (*CUBE.shape, 16), strict=True):
            file.createDimension(dim, size)
        file.createVariable("light", "f8", ("band", "y", "x"))[:] = CUBE
        file["light"].coordinates = coordinate_name
        padded = np.array([BAND_NAMES[0].ljust(16).encode(), *map(str.encode, BAND_NAMES[1:])], "S16")
        file.createVariable(coordinate_name, "S1", ("band", "strlen"))[:] = padded.view("S1").reshape(4, 16)
    assert open_source(tmp_path / "a.nc").feature_names == tuple(BAND_NAMES)
    np.testing.assert_array_equal(
        read_all(open_source(tmp_path / "a.nc", features=BAND_NAMES[::-1])), ROWS[:, ::-1]
    )


@pytest.mark.parametrize(
    "input_data", ["a.nc", "a.zarr", "a.zarr/science/optical", "a.zarr/science/optical/light"]
)
def test_coordinates_are_found_in_parent_group(tmp_path, input_data):
    root = xr.Dataset(
        {"crs": ((), 0, {"epsg": 32633})}, {"y": np.arange(5.0), "x": np.arange(6.0), "band": BAND_NAMES}
    )
    light = xr.Dataset({"light": (("band", "y", "x"), CUBE, {"grid_mapping": "../../crs"})})
    tree = xr.DataTree.from_dict({"/": root, "/science/optical": light})
    tree.to_netcdf(tmp_path / input_data) if input_data == "a.nc" else tree.to_zarr(tmp_path / "a.zarr")
    source = open_source(tmp_path / input_data)
    assert set(source.grid.variables) == {"y", "x", "crs"} and source.grid.grid_mapping == "crs"
    assert source.feature_names == tuple(BAND_NAMES)


@pytest.mark.parametrize(
    ("sizes", "coordinates", "expected_dim"),
    [
        ({"time": 2, "lat": 3, "lon": 4}, {}, "time"),
        ({"time": 2, "Longitude": 3, "Latitude": 4}, {}, "time"),
        ({"band": 2, "time": 3, "y": 4, "x": 5}, {}, "band"),
        ({"time": 2, "depth": 3, "y": 4, "x": 5}, {}, "depth"),
        ({"time": 2, "depth": 1, "y": 4, "x": 5}, {}, "time"),
        ({"y": 2, "band": 3, "x": 4}, {}, "band"),
        ({"bands": 2, "lines": 3, "samples": 4}, {}, "bands"),
        (
            {"t": 2, "p": 3, "q": 4},
            {"p": ("p", [0, 1, 2], {"axis": "Y"}), "q": ("q", range(4), {"axis": "X"})},
            "t",
        ),
        ({"t": 2, "p": 3, "q": 4}, {"q": ("q", range(4), {"units": "degrees_east"})}, "p"),
        (
            {"t": 2, "p": 3, "q": 4},
            {"nav": (("p", "q"), np.ones((3, 4)), {"standard_name": "latitude"})},
            "t",
        ),
        ({"y": 2, "x": 3, "band": 4, "time": 5}, {}, "time"),
        ({"trial": 2, "channel": 3, "sample": 4}, {}, "sample"),
        ({"time": 2, "x": 3}, {}, "x"),
    ],
)
def test_default_feature_dim_is_not_horizontal(tmp_path, sizes, coordinates, expected_dim):
    values = np.random.default_rng(0).normal(size=list(sizes.values()))
    cube = xr.DataArray(values, coordinates, list(sizes), name="light")
    cube.to_netcdf(tmp_path / "a.nc")
    for input_data in (cube, tmp_path / "a.nc"):
        expected = cube.transpose(..., expected_dim).values.reshape(-1, sizes[expected_dim])
        np.testing.assert_array_equal(read_all(open_source(input_data)), expected)
    assert open_source(cube, ReadOptions(feature_dim=-1)).n_features == values.shape[-1]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("path", ["", "0"])
def test_ome_zarr_channels_are_read_at_full_resolution(tmp_path, zarr_format, path):
    image = np.stack([CUBE, 2 * CUBE], axis=1)[None]
    axis_types = {"t": "time", "stain": "channel", "z": "space", "v": "space", "u": "space"}
    levels = [
        {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1, size, size]}]}
        for level, size in enumerate([0.5, 1.0])
    ]
    axes = [{"name": name, "type": axis_type} for name, axis_type in axis_types.items()]
    ome = {
        "multiscales": [{"axes": axes, "datasets": levels}],
        "omero": {"channels": [{"label": name} for name in BAND_NAMES]},
    }
    group = zarr.create_group(
        tmp_path / "a.zarr", zarr_format=zarr_format, attributes={"ome": ome} if zarr_format == 3 else ome
    )
    group["0"], group["1"] = image, image[..., ::2, ::2]
    source = open_source(tmp_path / "a.zarr" / path)
    np.testing.assert_array_equal(read_all(source), np.vstack([ROWS, 2 * ROWS]))
    assert source.feature_names == tuple(BAND_NAMES) and source.grid.dims == ("t", "z", "v", "u")
    assert source.grid.variables["u"].values.tolist() == [0, 0.5, 1, 1.5, 2, 2.5]


@pytest.mark.parametrize("container", ["a.nc", "a.zarr", "object"])
def test_several_variables_are_stacked_as_bands(tmp_path, container):
    packed = (CUBE[1] * 8).round() / 8
    packed[2, 3] = np.nan
    variables = {
        "red": (("y", "x"), CUBE[0]),
        "packed": (("y", "x"), packed),
        "turned": (("x", "y"), CUBE[2].T),
        "light": (("band", "y", "x"), CUBE),
        "coarse": (("y", "lon"), CUBE[0, :, :3]),
    }
    input_data = xr.Dataset(variables, {"y": np.arange(5.0), "band": BAND_NAMES})
    input_data["packed"].encoding = {"dtype": "i2", "scale_factor": 0.125, "_FillValue": -999}
    if container != "object":
        input_data.to_netcdf(tmp_path / container) if container == "a.nc" else input_data.chunk(y=2).to_zarr(
            tmp_path / container
        )
        input_data = tmp_path / container
    source = open_source(input_data, ReadOptions(var="packed,light,turned,red"))
    np.testing.assert_array_equal(read_all(source), np.column_stack([packed.ravel(), ROWS, ROWS[:, [2, 0]]]))
    assert source.feature_names == ("packed", *(f"light_{name}" for name in BAND_NAMES), "turned", "red")
    assert source.grid.dims == ("y", "x") and "y" in source.grid.variables
    for var, error, message in [
        ("red,coarse", PatchfoldError, "one grid"),
        ("red,green", PatchfoldError, "no array 'green'"),
        ("red,red", UsageError, "twice"),
    ]:
        with pytest.raises(error, match=message):
            open_source(input_data, ReadOptions(var=var))


def test_series_stack_as_table_and_feature_dim_concatenates_variables():
    series = xr.Dataset(
        {"flow": ("time", ROWS[:, 0]), "level": ("time", ROWS[:, 1])}, {"time": np.arange(30)}
    )
    with pytest.raises(PatchfoldError, match="`var` among 'flow', 'level'"):
        open_source(series)
    source = open_source(series, ReadOptions(var="flow,level"))
    np.testing.assert_array_equal(read_all(source), ROWS[:, :2])
    assert list(source.metadata_dtypes) == ["time"]
    wind = xr.Dataset({"u": (("time", "y", "x"), CUBE), "v": (("time", "y", "x"), -CUBE)})
    assert open_source(wind, ReadOptions(var="u,v")).grid.shape == CUBE.shape
    np.testing.assert_array_equal(
        read_all(open_source(wind, ReadOptions("u,v", "time"))), np.hstack([ROWS, -ROWS])
    )


def test_missing_hdf5_filter_error_has_working_remedy(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("rows", data=ROWS.round(), **hdf5plugin.LZ4())
    script = """
import sys
from patchfold.storage.sources import open_source
sys.modules["hdf5plugin"] = None
try:
    open_source(sys.argv[1]).read(0, 30)
except ValueError as error:
    print(error)
del sys.modules["hdf5plugin"]
print(open_source(sys.argv[1]).read(0, 30).sum())
"""
    error_message, total = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "a.h5"], text=True
    ).splitlines()
    assert "filter 32004" in error_message and "pip install hdf5plugin" in error_message
    assert float(total) == ROWS.round().sum()


def test_virtual_dataset_is_read_and_missing_source_raises(tmp_path):
    layout = h5py.VirtualLayout(ROWS.shape, float)
    for part_index in (0, 1):
        with h5py.File(tmp_path / f"part{part_index}.h5", "w") as file:
            file["rows"] = ROWS[part_index::2]
        layout[part_index::2] = h5py.VirtualSource(f"part{part_index}.h5", "rows", (15, 4))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("rows", layout)
    np.testing.assert_array_equal(read_all(open_source(tmp_path / "all.h5")), ROWS)
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(PatchfoldError, match=r"rows in part1\.h5 is missing"):
        read_all(open_source(tmp_path / "all.h5"))
