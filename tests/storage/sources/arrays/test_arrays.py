"""Zarr, .npy and in-memory arrays."""

import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

from patchfold.errors import PatchfoldError, UsageError
from patchfold.storage.fs import location
from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.arrays import array_source as arrays
from patchfold.storage.sources.arrays.array_source import ArraySource
from patchfold.storage.sources.boxes import ArrayInfo

ROWS = np.random.default_rng(0).normal(size=(101, 6)).astype(np.float32)


def read_all(source, max_bytes=1000):
    return np.vstack(list(source.iter_blocks(0, source.n_rows, max_bytes)))


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"zarr_format": 2},
        {"zarr_format": 2, "order": "F"},
        {"zarr_format": 2, "compressors": None},
        {"chunks": (101, 1)},
        {"chunks": (8, 3), "shards": (32, 6)},
        {"compressors": None},
        {"compressors": BloscCodec()},
        {"compressors": GzipCodec()},
        {"compressors": [ZstdCodec(), Crc32cCodec()]},
        {"serializer": BytesCodec(endian="big")},
        {"filters": TransposeCodec(order=(1, 0))},
    ],
    ids=lambda layout: "-".join(layout),
)
def test_zarr_layouts_match_zarr_including_unwritten_chunks(tmp_path, layout):
    layout = {"chunks": (16, 4), **layout}
    array = zarr.create_array(tmp_path / "a.zarr", shape=ROWS.shape, dtype="f4", fill_value=7, **layout)
    array[:40], array[90:] = ROWS[:40], ROWS[90:]
    source = pickle.loads(pickle.dumps(open_source(tmp_path / "a.zarr")))
    np.testing.assert_array_equal(read_all(source), array[:])
    np.testing.assert_array_equal(source.read(15, 95), array[15:95])
    assert (source.read(64, 80) == 7).all()


def test_zarr_is_read_from_zip_url_and_open_array(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=ROWS, chunks=(16, 6))
    flat_zip = shutil.make_archive(str(tmp_path / "flat.zarr"), "zip", tmp_path / "a.zarr")
    nested_zip = shutil.make_archive(str(tmp_path / "nested"), "zip", tmp_path, "a.zarr")
    zarr.create_array("memory://inputs/a.zarr", data=ROWS, overwrite=True)
    for item in (
        array,
        zarr.array(ROWS),
        flat_zip,
        nested_zip,
        f"file://{tmp_path}/a.zarr",
        "memory://inputs/a.zarr",
    ):
        source = open_source(item)
        np.testing.assert_array_equal(read_all(source), ROWS)
        assert source.fingerprint() == open_source(item).fingerprint()
    assert open_source(array).location == str(tmp_path / "a.zarr")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value"])
def test_only_declared_fill_value_is_missing(tmp_path, zarr_format, attribute):
    values = np.array([[0, 1], [-9999, 3]], np.int16)
    zarr.create_array(tmp_path / "a.zarr", data=values, zarr_format=zarr_format).attrs[attribute] = -9999
    np.testing.assert_array_equal(open_source(tmp_path / "a.zarr").read(0, 2), [[0, 1], [np.nan, 3]])


def test_group_requires_var_only_with_several_arrays(tmp_path):
    group = zarr.open_group(tmp_path / "g.zarr")
    group["first"], group["times"] = ROWS, np.arange(101)
    np.testing.assert_array_equal(read_all(open_source(tmp_path / "g.zarr")), ROWS)
    group["deep/second"] = ROWS * 2
    with pytest.raises(PatchfoldError, match=r"`var` among 'deep/second', 'first'"):
        open_source(tmp_path / "g.zarr")
    np.testing.assert_array_equal(read_all(open_source(group, ReadOptions(var="deep/second"))), ROWS * 2)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "i8", "f2", ">f4", "f8", "g"])
@pytest.mark.parametrize("order", "CF")
def test_npy_and_ndarray_blocks_are_native_and_c_contiguous(tmp_path, dtype, order):
    values = np.array(abs(ROWS * 9).round(), dtype, order=order)
    np.save(tmp_path / "a.npy", values)
    for item in (tmp_path / "a.npy", values):
        block = open_source(item).read(3, 50)
        assert block.flags.c_contiguous and block.dtype.isnative and block.dtype.char not in "?eg"
        np.testing.assert_array_equal(block, values[3:50])


def test_none_and_masked_values_read_as_nan():
    np.testing.assert_array_equal(open_source([[1, None], [3, 4]]).read(0, 2), [[1, np.nan], [3, 4]])
    np.testing.assert_array_equal(open_source(np.ma.masked_equal([[1, 2]], 2)).read(0, 1), [[1, np.nan]])


def test_inputs_concatenate_in_argument_order_with_globs_sorted(tmp_path):
    for name, part in [("b", ROWS[30:70]), ("a", ROWS[:30])]:
        np.save(tmp_path / f"{name}.npy", part)
    source = open_source([str(tmp_path / "*.npy"), ROWS[70:].astype(float)])
    np.testing.assert_array_equal(read_all(source), ROWS)
    np.testing.assert_array_equal(source.read(29, 71), ROWS[29:71])
    assert [part.n_rows for part in source.parts] == [30, 40, 31]
    with pytest.raises(PatchfoldError, match=r"a\.npy has 6 features and the input has 5"):
        open_source([tmp_path / "a.npy", ROWS[:, :5]])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((0, 3)), "is empty"),
        (np.zeros((3, 0)), "is empty"),
        (np.zeros(5), "is 1-D"),
        (np.array([["a", "b"]]), "Expected numbers"),
        (np.zeros((2, 2), complex), "Complex"),
    ],
)
def test_invalid_array_is_rejected_in_memory_and_on_disk(tmp_path, values, message):
    np.save(tmp_path / "a.npy", values)
    for item in (values, tmp_path / "a.npy"):
        with pytest.raises(PatchfoldError, match=message):
            open_source(item)


def test_invalid_path_or_file_error_names_cause(tmp_path):
    np.save(tmp_path / "cut.npy", ROWS)
    os.truncate(tmp_path / "cut.npy", 500)
    np.save(tmp_path / "objects.npy", np.array([[{}]]))
    (tmp_path / "book.xlsx").write_bytes(b"PK\3\4")
    (tmp_path / "bad.zarr").mkdir()
    (tmp_path / "bad.zarr/zarr.json").write_text("{")
    cases = {
        "gone.zarr": "does not exist",
        "*.csv": "No file matches",
        "cut.npy": "truncated",
        "": "a directory",
    }
    cases |= {"objects.npy": "pickled", "book.xlsx": "format of", "bad.zarr": r"Cannot read .*bad\.zarr"}
    for name, message in cases.items():
        with pytest.raises(PatchfoldError, match=message):
            open_source(tmp_path / name)


@pytest.mark.parametrize("option", [{"layer": "raw"}, {"var": "x"}, {"keep": ("a",)}, {"columns": ("a",)}])
def test_inapplicable_option_is_rejected(option):
    with pytest.raises(UsageError, match=f"`{next(iter(option))}`"):
        open_source(ROWS, ReadOptions(**option))


@pytest.mark.parametrize("corrupt", [lambda data: data[:-9], lambda data: b"", "a smaller chunk"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_corrupt_chunk_error_names_chunk(tmp_path, corrupt, is_zipped):
    zarr.create_array(tmp_path / "a.zarr", data=ROWS, chunks=(16, 6))
    zarr.create_array(tmp_path / "b.zarr", data=ROWS, chunks=(8, 6))
    chunk = tmp_path / "a.zarr/c/3/0"
    chunk.write_bytes(
        corrupt(chunk.read_bytes()) if callable(corrupt) else (tmp_path / "b.zarr/c/0/0").read_bytes()
    )
    path = (
        shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path / "a.zarr")
        if is_zipped
        else tmp_path / "a.zarr"
    )
    with pytest.raises(PatchfoldError, match=r"chunk c/3/0 of .*/a\.z"):
        open_source(path).read(0, 101)


def test_input_truncated_or_deleted_after_opening_raises(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    zarr.create_array(tmp_path / "a.zarr", data=ROWS)
    sources = [open_source(tmp_path / name) for name in ("a.npy", "a.zarr")]
    os.truncate(tmp_path / "a.npy", 500)
    shutil.rmtree(tmp_path / "a.zarr")
    for source in sources:
        with pytest.raises(PatchfoldError, match=source.location):
            read_all(source)


@pytest.mark.parametrize("hashed_bytes", [0, 1 << 20])
def test_fingerprint_changes_with_any_chunk(tmp_path, monkeypatch, hashed_bytes):
    monkeypatch.setattr(location, "HASHED_BYTES", hashed_bytes)
    array = zarr.create_array(tmp_path / "a.zarr", data=ROWS, chunks=(16, 6), compressors=None)
    os.utime(tmp_path / "a.zarr/c/3/0", (0, 0))
    original_fingerprint = open_source(tmp_path / "a.zarr").fingerprint()
    assert open_source(array).fingerprint() == original_fingerprint
    array[50, 2] += 1
    assert open_source(tmp_path / "a.zarr").fingerprint() != original_fingerprint
    assert open_source(array[:]).fingerprint() != open_source(ROWS).fingerprint()


def test_credentials_are_redacted_from_locations_and_messages():
    url = "memory://ann:s3cret@bucket/rows.npy?token=s3cret"
    with location.Location.from_path(url).get_filesystem()[0].open(url, "wb") as file:
        np.save(file, ROWS)
    assert open_source(url).location == "memory://bucket/rows.npy"
    with pytest.raises(PatchfoldError) as caught:
        open_source(url.replace("rows", "other"))
    assert "bucket/other.npy" in str(caught.value) and "s3cret" not in str(caught.value)


class ReadCountingArray:
    """An array that counts the elements read from it."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.read_count = values, values.shape, values.dtype, 0

    def __getitem__(self, box):
        self.read_count += self.values[box].size
        return self.values[box].copy()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_cube_blocks_equal_reshaped_rows(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=2, max_size=4).map(tuple))
    chunks = tuple(data.draw(st.integers(1, size + 1)) for size in shape)
    axis, max_bytes = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.integers(1, 600))
    cube = np.arange(np.prod(shape)).reshape(shape)
    rows = np.moveaxis(cube, axis, -1).reshape(-1, shape[axis])
    start = data.draw(st.integers(0, len(rows) - 1))
    stop = data.draw(st.integers(start + 1, len(rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "MAX_IN_MEMORY_SLAB_BYTES", data.draw(st.sampled_from([0, 1 << 20])))
        blocks = list(ArraySource(ArrayInfo(cube, chunks=chunks), axis).iter_blocks(start, stop, max_bytes))
    np.testing.assert_array_equal(np.vstack(blocks), rows[start:stop])
    assert all(block.nbytes <= max_bytes or len(block) == 1 for block in blocks)


@pytest.mark.parametrize("chunks", [(40_000, 1), (40_000, 50)])
def test_large_slab_is_decoded_once_within_memory_bound(monkeypatch, chunks):
    monkeypatch.setattr(arrays, "MAX_IN_MEMORY_SLAB_BYTES", 1 << 20)
    array = ReadCountingArray(np.random.default_rng(0).random((40_000, 50)))
    source = ArraySource(ArrayInfo(array, chunks=chunks))
    tracemalloc.start()
    task_starts = range(0, 40_000, 5000)
    total = sum(
        block.sum() for start in task_starts for block in source.iter_blocks(start, start + 5000, 1 << 18)
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == pytest.approx(array.values.sum())
    assert array.read_count == array.values.size
    assert peak_bytes < source.read_bytes + (6 << 20)


def test_opening_arrays_imports_no_optional_library(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    zarr.create_array(tmp_path / "a.zarr", data=ROWS)
    script = (
        "import sys; from patchfold.storage.sources import open_source; open_source(sys.argv[1:]).read(0, 202);"
        "print(*{'pandas', 'xarray', 'pyarrow', 'h5py', 'dask'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tmp_path / "a.npy", tmp_path / "a.zarr"]
    assert subprocess.check_output(command, text=True).strip() == ""


def test_column_major_array_with_power_of_two_stride_is_read():
    rows = np.random.default_rng(0).random((40, 2560)).T
    np.testing.assert_array_equal(open_source(rows).read(3, 2560), rows[3:])


@pytest.mark.parametrize("compressors", [None, GzipCodec(level=1), ZstdCodec()], ids=str)
def test_large_chunk_is_streamed_within_memory_bound(tmp_path, monkeypatch, compressors):
    monkeypatch.setattr(arrays, "MAX_IN_MEMORY_SLAB_BYTES", 1 << 20)
    rows = np.arange(4_000_000.0).reshape(-1, 40) % 1009
    layout = {"chunks": rows.shape, "compressors": compressors, "fill_value": 7}
    zarr.create_array(tmp_path / "a.zarr", shape=(100_010, 40), dtype="f8", **layout)[:100_000] = rows
    source = open_source(tmp_path / "a.zarr")
    np.testing.assert_array_equal(source.read(100_008, 100_010), np.full((2, 40), 7))
    tracemalloc.start()
    total = sum(block.sum() for block in source.iter_blocks(0, 100_000, 1 << 20))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == rows.sum() and peak_bytes < 0.75 * rows.nbytes and source.read_bytes < rows.nbytes
    np.testing.assert_array_equal(source.read(777, 999), rows[777:999])
    os.truncate(tmp_path / "a.zarr/c/0/0", 1000)
    with pytest.raises(PatchfoldError, match="chunk c/0/0"):
        open_source(tmp_path / "a.zarr").read(0, 1)


@pytest.mark.parametrize("kind", ["zip", "reference"])
def test_open_array_in_zip_or_reference_set_is_fingerprinted_by_value(tmp_path, kind):
    def create_array(rows):
        directory = tmp_path / str(rows.sum())
        zarr.create_array(directory / "a.zarr", data=rows, chunks=(16, 6), zarr_format=2)
        if kind == "zip":
            archive = shutil.make_archive(str(directory / "a"), "zip", directory, "a.zarr")
            return zarr.open_array(
                zarr.storage.FsspecStore.from_url(f"zip://a.zarr::file://{archive}"), mode="r"
            )
        references = {f"a/{file.name}": [str(file)] for file in (directory / "a.zarr").iterdir()}
        return zarr.open_array("reference://a", mode="r", storage_options={"fo": references})

    source = open_source(create_array(ROWS))
    np.testing.assert_array_equal(read_all(source), ROWS)
    assert (
        source.fingerprint()
        == open_source(ROWS).fingerprint()
        != open_source(create_array(-ROWS)).fingerprint()
    )


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": [[10, 60, 31], [6]]},
        {"chunks": [[1, 100], [2, 1, 3]]},
        {"chunks": (1, 3), "shards": [[10, 60, 31], [6]]},
    ],
    ids=["rows", "both axes", "shards"],
)
@pytest.mark.parametrize("max_slab_bytes", [100, 1 << 20])
def test_rectilinear_array_and_its_sibling_match_zarr(tmp_path, monkeypatch, layout, max_slab_bytes):
    monkeypatch.setattr(arrays, "MAX_IN_MEMORY_SLAB_BYTES", max_slab_bytes)
    path, options = tmp_path / "a.zarr", {"dimension_names": ["row", "band"]}
    with zarr.config.set({"array.rectilinear_chunks": True}):
        group = zarr.open_group(path)
        group.create_array("regular", data=-ROWS, **options)
        array = group.create_array("varied", shape=ROWS.shape, dtype="f4", **layout, **options)
        array[:] = ROWS
        data_array = xr.open_zarr(path, chunks=None, consolidated=False)["varied"]
    for source, expected in [
        (open_source(path, ReadOptions(var="varied")), ROWS),
        (open_source(path, ReadOptions(var="regular")), -ROWS),
        (open_source(group, ReadOptions(var="regular")), -ROWS),
        (open_source(path / "varied"), ROWS),
        (open_source(path / "regular"), -ROWS),
        (open_source(array), ROWS),
        (open_source(data_array), ROWS),
    ]:
        np.testing.assert_array_equal(read_all(pickle.loads(pickle.dumps(source))), expected)
        np.testing.assert_array_equal(source.read(7, 75), expected[7:75])
    assert not zarr.config.get("array.rectilinear_chunks")
    (path / "varied/c/1/0").write_bytes(b"damaged")
    with pytest.raises(PatchfoldError, match=r"chunk c/1/0 of .*varied"):
        open_source(path / "varied").read(3, 101)
