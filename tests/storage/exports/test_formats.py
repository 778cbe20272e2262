"""Each export format, read by its own library, equals what Zarr reads from the store."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import patchfold as pf
from patchfold.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Object at .* is not recognized")


def read_with_zarr(store, name="embedding"):
    return zarr.open(store.path)[name][...]


def open_export(path):
    return xr.open_zarr(zarr.storage.ZipStore(path) if path.suffix == ".zip" else path, chunks=None)


@pytest.mark.parametrize("name", ["out.zarr", "out.zarr.zip"])
@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"chunks": 7, "shards": 210}, {"shards": 600}])
@pytest.mark.parametrize("store_fixture", ["table", "cube"])
def test_zarr_export_equals_store(request, tmp_path, store_fixture, name, options):
    store = request.getfixturevalue(store_fixture)
    if store_fixture == "cube" and "shards" in options:
        options = {"shards": (2, 12, 8), **({"chunks": (1, 6, 4)} if "chunks" in options else {})}
    store.export(tmp_path / name, **options)
    exported, original = open_export(tmp_path / name), xr.open_zarr(store.path, chunks=None)
    assert set(exported.variables) == set(original.variables)
    for variable in original.variables:
        assert exported[variable].dims == original[variable].dims
        assert exported[variable].attrs == original[variable].attrs
        assert_array_equal(exported[variable].values, original[variable].values)
    assert exported["status"].dtype == np.uint8
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_export_command_applies_all_options(table, tmp_path):
    flags = "--rows 100:-100 --columns embedding,=note --dtype float16 --chunks 50 --shards 200 --json"
    result = CliRunner().invoke(main, ["export", table.path, str(tmp_path / "out.zarr"), *flags.split()])
    assert json.loads(result.stdout)["rows"] == 800
    group = zarr.open(tmp_path / "out.zarr")
    assert set(group.keys()) == {"row", "embedding", "=note"}
    assert (group["embedding"].chunks, group["embedding"].shards) == ((50, 2), (200, 2))
    assert_array_equal(group["embedding"][:], read_with_zarr(table)[100:900].astype(np.float16), strict=True)


@given(
    st.tuples(st.integers(1, 4), st.integers(3, 25), st.integers(5, 35)),
    st.integers(0, 2),
    st.sampled_from([2, 3]),
)
def test_cube_export_supports_any_chunk_shape(cube, scene, tmp_path_factory, chunks, first, zarr_format):
    path = tmp_path_factory.mktemp("any") / "out.zarr"
    options = {"chunks": chunks, "zarr_format": zarr_format, "columns": "embedding", "memory": "1MB"}
    cube.export(path, rows=(600 * first, None), **options)
    group = zarr.open(path)
    assert group["embedding"].chunks == (*chunks, 3) and group.metadata.zarr_format == zarr_format
    assert_array_equal(group["embedding"][:], read_with_zarr(cube)[first:])
    assert group["time"].shape == (3 - first,)


@given(st.integers(0, 999), st.integers(1, 1200))
def test_npy_export_supports_any_row_range(table, tmp_path_factory, start, count):
    path = tmp_path_factory.mktemp("range") / "out.npy"
    table.export(path, rows=range(start, start + count), dtype=np.float64, memory="1MB")
    assert_array_equal(
        np.load(path), read_with_zarr(table)[start : start + count].astype(np.float64), strict=True
    )


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (600, 2)}])
def test_zarr_export_supports_component_chunks_and_row_index(table, tmp_path, options):
    table.export(
        tmp_path / "out.zarr", rows=(7, 990), columns=["row", "embedding"], chunks=(60, 1), **options
    )
    group = zarr.open(tmp_path / "out.zarr")
    assert group["embedding"].chunks == (60, 1)
    assert_array_equal(group["embedding"][:], read_with_zarr(table)[group["row"][:]])
    assert_array_equal(group["embedding"][905:910, 1], read_with_zarr(table)[912:917, 1])


def test_npy_export_preserves_cube_shape_and_datetime_column(cube, table, frame, tmp_path):
    cube.export(tmp_path / "cube.npy")
    assert_array_equal(np.load(tmp_path / "cube.npy"), read_with_zarr(cube), strict=True)
    table.export(tmp_path / "when.npy", columns="when")
    assert_array_equal(np.load(tmp_path / "when.npy"), frame["when"])


def test_parquet_export_preserves_all_columns(table, frame, tmp_path):
    table.export(tmp_path / "out.parquet")
    exported = pd.read_parquet(tmp_path / "out.parquet")
    assert_array_equal(
        exported[["embedding_0", "embedding_1"]].to_numpy(), read_with_zarr(table), strict=True
    )
    assert_array_equal(exported["status"], read_with_zarr(table, "status"))
    for exported_name, input_name in (("=note", "=note"), ("input_status", "status"), ("when", "when")):
        assert exported[exported_name].tolist() == frame[input_name].tolist()


def test_csv_export_round_trips_floats_and_escapes_formulas(table, frame, tmp_path):
    table.export(tmp_path / "out.csv", columns=["row", "embedding", "=note"], rows=slice(2, None))
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file)
    assert header == ["row", "embedding_0", "embedding_1", "'=note"]
    assert [int(line[0]) for line in lines] == list(range(2, 1000))
    assert_array_equal(np.array([line[1:3] for line in lines], np.float32), read_with_zarr(table)[2:])
    formulas = ("=1+1", "-x", "@a", "+b", " =2")
    assert [line[3] for line in lines] == ["'" * (note in formulas) + note for note in frame["=note"][2:]]


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_cube_table_export_includes_coordinates(cube, scene, tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    cube.export(path, rows=(50, 1500), dtype="float16")
    exported = pd.read_parquet(path) if suffix == ".parquet" else pd.read_csv(path, parse_dates=["time"])
    expected = scene.isel(band=0).to_dataframe("value").reset_index()[50:1500]
    assert_array_equal(exported["time"], expected["time"])
    np.testing.assert_allclose(exported[["y", "x", "area"]], expected[["y", "x", "area"]])
    assert_array_equal(exported["embedding_2"].isna(), expected["value"].isna())


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}])
def test_export_omits_model_by_default(table, tmp_path, options):
    table.export(tmp_path / "bare.zarr", **options)
    assert not (tmp_path / "bare.zarr/models").exists() and not list(tmp_path.rglob("*.npz"))
    table.export(tmp_path / "full.zarr", with_model=True, **options)
    assert (tmp_path / "full.zarr/models/0/model.npz").exists()


def test_default_zarr_export_opens_as_store(table, frame, tmp_path):
    table.export(tmp_path / "full.zarr", with_model=True)
    copy = pf.open(tmp_path / "full.zarr")
    assert copy.verify() == []
    assert_array_equal(copy.model.transform(frame[list("abcd")]), table.model.transform(frame[list("abcd")]))


def test_export_includes_appended_rows_without_raw_values(mutable_table, frame, tmp_path):
    for night in (1, 2):
        mutable_table.append(frame[:10].assign(a=100.0 * night), batch_id=str(night))
        mutable_table.export(tmp_path / "out.zarr", overwrite=True)
        assert_array_equal(zarr.open(tmp_path / "out.zarr")["embedding"][:], read_with_zarr(mutable_table))
    assert len(pf.open(tmp_path / "out.zarr")) == 1020
    assert not {"batches", "models"} & {path.name for path in (tmp_path / "out.zarr").iterdir()}


@pytest.fixture(scope="module")
def labeled_store(scene, embed, tmp_path_factory):
    image = scene[0].copy()
    image[10:12, :, 1] = np.nan
    labels = np.where(image[..., 0] > 0, "high", "low")
    return embed(image, tmp_path_factory.mktemp("labelled") / "map.zarr", y=labels)


@pytest.mark.parametrize("suffix", [".zarr", ".parquet", ".csv", ".nc"])
def test_export_includes_all_outputs_and_clusters(labeled_store, tmp_path, suffix):
    names = [*labeled_store.group.outputs, "group"]
    assert {"missing", "predicted_label", "label_confidence"} < set(names)
    labeled_store.export(tmp_path / f"out{suffix}", columns=names)
    readers = {".zarr": open_export, ".parquet": pd.read_parquet, ".nc": xr.load_dataset}
    exported = readers.get(suffix, pd.read_csv)(tmp_path / f"out{suffix}")
    embedded_mask = read_with_zarr(labeled_store, "status").ravel() == 1
    for name in names[1:-1]:
        expected = read_with_zarr(labeled_store, name).ravel()
        assert_array_equal(
            np.ravel(exported[name])[embedded_mask].astype(expected.dtype), expected[embedded_mask]
        )
    assert set(np.ravel(exported["group"])[~embedded_mask]) == {-1}


def test_times_with_a_zone_are_exported_as_utc(embed, frame, tmp_path):
    zoned_times = frame["when"].dt.tz_localize("Europe/Paris")
    store = embed(frame.assign(zoned=zoned_times), tmp_path / "store.zarr")
    for name in ("out.parquet", "out.csv", "out.nc", "out.zarr"):
        store.export(tmp_path / name, columns=["when", "zoned"])
    for table in (
        pd.read_parquet(tmp_path / "out.parquet"),
        pd.read_csv(tmp_path / "out.csv", parse_dates=["when", "zoned"]),
    ):
        assert (table["zoned"] == zoned_times).all() and (table["when"] == frame["when"]).all()
    for dataset in (xr.load_dataset(tmp_path / "out.nc"), xr.open_zarr(tmp_path / "out.zarr")):
        assert dataset["zoned"].attrs["timezone"] == "UTC" and "timezone" not in dataset["when"].attrs
