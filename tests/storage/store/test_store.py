import json
import math
import pickle

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from patchfold.errors import PatchfoldError
from patchfold.pipeline.ingest.digest import MODULUS, digest_rows
from patchfold.storage.fs.location import resolve_location
from patchfold.storage.sources.base import TEXT_DTYPE, Grid, Variable
from patchfold.storage.store.array_layout import ArrayLayout, _choose_chunk_shape, assign_array_names
from patchfold.storage.store.bundles import Bundle, read_bundle, write_bundle
from patchfold.storage.store.chunked_array import find_chunk_fault
from patchfold.storage.store.store import StoreGroup

FAST_HYPOTHESIS_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None)


def build_store(path, schema, metadata_columns=None):
    """Write a finished store whose embedding holds consecutive integers."""
    store = StoreGroup.create_empty(resolve_location(path)).initialize_arrays(schema)
    values = {name: np.ones(store.n_rows) for name in ("novelty", "status", "model_version")}
    values["embedding"] = np.arange(store.n_rows * 2).reshape(-1, 2)
    values |= {store.metadata_arrays[name]: column for name, column in (metadata_columns or {}).items()}
    for index, start in enumerate(range(0, store.n_rows, store.chunk_rows)):
        store.write_chunk(
            index, {name: rows[start : start + store.chunk_rows] for name, rows in values.items()}
        )
    return store.with_attributes(finished=True).publish()


def make_table_schema(n_rows, chunk_rows, metadata_dtypes=None):
    return ArrayLayout(Grid(("row",), (n_rows,)), (chunk_rows,), 2, metadata_dtypes or {})


@settings(FAST_HYPOTHESIS_SETTINGS, max_examples=20)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(3, 40), st.data())
def test_flat_rows_match_zarr(tmp_path_factory, shape, target_rows, data):
    path, shape = tmp_path_factory.mktemp("store"), tuple(shape)
    grid = Grid(tuple("abc"[: len(shape)]), shape)
    build_store(path, ArrayLayout(grid, _choose_chunk_shape(shape, target_rows, 1), 2))
    expected = np.arange(math.prod(shape) * 2).reshape(-1, 2)
    np.testing.assert_array_equal(zarr.open(path)["embedding"][:], expected.reshape(*shape, 2))
    start, stop = (data.draw(st.integers(0, len(expected) + 1)) for _ in range(2))
    store = StoreGroup.open(path)
    np.testing.assert_array_equal(store.read("embedding", start, stop), expected[start:stop])
    blocks = [block["embedding"] for block in store.iter_blocks(["embedding"], start, stop)]
    np.testing.assert_array_equal(np.concatenate([expected[:0], *blocks]), expected[start:stop])


@pytest.mark.parametrize("source_chunk_rows", [1, 1000, 62_500, 100_000, 1_000_000, 1 << 22, 100_003])
def test_chunks_are_bounded_and_aligned_with_source(source_chunk_rows):
    (chunk_rows,) = _choose_chunk_shape((10**8,), 65_536, source_chunk_rows)
    assert 16_000 < chunk_rows < 200_000
    assert chunk_rows % source_chunk_rows == 0 or source_chunk_rows % chunk_rows == 0


def test_metadata_columns_round_trip_for_all_dtypes_and_names(tmp_path):
    metadata_columns = {
        "status": np.array(["ok", "", "naïve\n"], TEXT_DTYPE),
        "flow m/s": np.array([1.5, np.nan, 3]),
        "../when": np.array(["2027-01-02", "NaT", "1970"], "M8[us]"),
        "Row": np.array([0, -1, 2**62]),
        "zarr.json": np.array([True, False, True]),
    }
    store = build_store(
        tmp_path / "s",
        make_table_schema(3, 2, {name: rows.dtype for name, rows in metadata_columns.items()}),
        metadata_columns,
    )
    dataset = xr.open_zarr(tmp_path / "s")
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    np.testing.assert_array_equal(dataset.status, 1)
    for name, array in store.reopen().metadata_arrays.items():
        assert dataset[array].attrs["long_name"] == name
        np.testing.assert_array_equal(store.read(array), metadata_columns[name], strict=True)
        np.testing.assert_array_equal(
            dataset[array].values.astype(metadata_columns[name].dtype), metadata_columns[name]
        )


@FAST_HYPOTHESIS_SETTINGS
@given(st.lists(st.text("aA/_. input", max_size=8), unique=True))
def test_array_names_are_distinct_and_safe(requested_names):
    names = list(assign_array_names(requested_names, ["a"]).values())
    assert len({name.casefold() for name in [*names, "a"]}) == len(requested_names) + 1
    assert not any("/" in name or name.startswith((".", "__")) or not name for name in names)


def test_cube_preserves_coordinates_and_grid_mapping(tmp_path):
    variables = {
        "y": Variable(("y",), np.array([5.0, 6.0]), {"units": "m", "_FillValue": np.float64("nan")}),
        "lat": Variable(("y", "x"), np.arange(6, dtype=">i2").reshape(2, 3), {"_FillValue": np.int16(5)}),
        "crs": Variable((), np.array(0), {"parallels": np.array([1.0, 2.0])}),
    }
    store = build_store(tmp_path / "a", ArrayLayout(Grid(("y", "x"), (2, 3), variables, "crs"), (1, 3), 2))
    build_store(tmp_path / "b", store.array_layout)
    for name in "ab":
        embedding = xr.open_zarr(tmp_path / name).embedding
        assert embedding.dims == ("y", "x", "component")
        assert embedding.y.values.tolist() == [5, 6] and embedding.y.units == "m"
        np.testing.assert_array_equal(embedding.lat, [[0, 1, 2], [3, 4, np.nan]])
        assert embedding[embedding.grid_mapping].parallels == [1, 2]


def test_checksum_detects_bit_flips_and_truncation(tmp_path):
    build_store(tmp_path, make_table_schema(3, 4))
    content = (tmp_path / "embedding/c/0/0").read_bytes()
    assert find_chunk_fault(content) is None
    for index in range(len(content)):
        assert find_chunk_fault(content[:index]) == find_chunk_fault(bytes(index)) == "damaged"
        assert (
            find_chunk_fault(content[:index] + bytes([content[index] ^ 4]) + content[index + 1 :])
            == "damaged"
        )


def test_open_rejects_missing_unfinished_newer_and_damaged_stores(tmp_path):
    with pytest.raises(PatchfoldError, match="no patchfold store"):
        StoreGroup.open(tmp_path)
    store = build_store(tmp_path, make_table_schema(3, 4))
    store.with_attributes(finished=False).publish()
    with pytest.raises(PatchfoldError, match="unfinished"):
        store.reopen()
    store.with_attributes(patchfold_format=7).publish()
    with pytest.raises(PatchfoldError, match=r"format 7.*up to 3"):
        store.reopen()
    (tmp_path / "zarr.json").write_bytes(store.serialize_metadata()["zarr.json"][:-9])
    with pytest.raises(PatchfoldError, match=r"zarr.json is damaged"):
        store.reopen()


def test_attributes_are_strict_json(tmp_path):
    build_store(tmp_path, make_table_schema(3, 4)).with_attributes(
        summary={"a": np.float32("nan"), "b": (np.int8(1),)}
    ).publish()
    assert json.loads((tmp_path / "zarr.json").read_text())["attributes"]["summary"] == {"a": None, "b": [1]}


def test_bundle_round_trips_and_rejects_pickles(tmp_path):
    arrays = {"a.b": np.eye(2), "words": np.array(["x", "yz"], TEXT_DTYPE), "scalar": np.array(3)}
    write_bundle(resolve_location(tmp_path), "b.npz", Bundle(arrays, {"n": np.int64(1)}))
    bundle = read_bundle(resolve_location(tmp_path), "b.npz")
    assert bundle.attributes == {"n": 1}
    assert {name: array.tolist() for name, array in bundle.arrays.items()} == {
        name: array.tolist() for name, array in arrays.items()
    }
    np.savez(tmp_path / "b.npz", a=np.array([{}], object))
    with pytest.raises(PatchfoldError, match="damaged"):
        read_bundle(resolve_location(tmp_path), "b.npz")


def test_location_string_omits_credentials():
    location = resolve_location("s3://key:se/cret@bucket/out.zarr?token=secret")
    assert str(location) == "s3://bucket/out.zarr"
    assert "cret" not in repr(location)
    assert pickle.loads(pickle.dumps(location)) == location


@FAST_HYPOTHESIS_SETTINGS
@given(st.integers(0, 40), st.integers(0, 39), st.integers(0, 4))
def test_digest_depends_on_values_but_not_chunking_or_dtype(split_index, row, column):
    rows = np.random.default_rng(0).integers(0, 100, (40, 5)).astype(np.float32)
    expected_digest = digest_rows(rows, 0)
    assert (
        digest_rows(rows[:split_index].astype(float), 0) + digest_rows(rows[split_index:], split_index)
    ) % MODULUS == expected_digest
    assert digest_rows(rows[::-1], 0) != expected_digest != digest_rows(rows[:, ::-1], 0)
    rows[row, column] += 1
    assert digest_rows(rows, 0) != expected_digest
