"""Arrow layouts and containers as Polars, Hugging Face and Spark write them."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from patchfold.errors import NoRowsError, PatchfoldError
from patchfold.storage.sources import open_source

FEATURES = np.random.default_rng(0).normal(size=(60, 3))
FEATURE_TABLE = pa.table(dict(zip("abc", FEATURES.T, strict=True)))
SITES = np.repeat(["north", None, "a name that is too long for an inline view"], 20).tolist()
SITE_VIEWS = pa.array(SITES, pa.string_view())
RUN_ENDS = pa.array([20, 40, 60], pa.int32())


def write_ipc(table, path, new_writer, **options):
    with new_writer(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=25)
    return path


@pytest.fixture(params=["table", "file", "stream", "pandas"])
def to_container(request, tmp_path):
    return {
        "table": lambda table: table,
        "file": lambda table: write_ipc(table, tmp_path / "t.arrow", pa.ipc.new_file),
        "stream": lambda table: write_ipc(table, tmp_path / "t.arrow", pa.ipc.new_stream, compression="zstd"),
        "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    }[request.param]


CARRIED_COLUMNS = {
    "string_view": SITE_VIEWS,
    "binary_view": SITE_VIEWS.cast(pa.binary_view()),
    "dictionary": pa.DictionaryArray.from_arrays(
        pa.array([0, None, 2] * 20, pa.uint32()), pa.array(["x", "y", "z"], pa.string_view())
    ),
    "run_end": pc.run_end_encode(pa.array(SITES)),
    "run_end_of_views": pa.RunEndEncodedArray.from_arrays(RUN_ENDS, pa.array(SITES[::20], pa.string_view())),
    "list_of_views": pa.array([site and [site, "x"] for site in SITES], pa.large_list(pa.string_view())),
    "list_view": pa.array([site and [site, "x"] for site in SITES], pa.list_view(pa.string())),
    "struct": pa.StructArray.from_arrays([SITE_VIEWS], ["name"]),
    "map": pa.array([site and [(site, 1)] for site in SITES], pa.map_(pa.string_view(), pa.int8())),
}


@pytest.mark.parametrize("layout", CARRIED_COLUMNS)
def test_carried_column_matches_pyarrow(to_container, layout):
    column = CARRIED_COLUMNS[layout]
    source = open_source(to_container(FEATURE_TABLE.append_column("site", column)))
    assert_array_equal(source.read(7, 55), FEATURES[7:55])
    expected = ["" if value is None else str(value) for value in column.to_pylist()]
    assert source.read_metadata_columns(7, 55)["site"].tolist() == expected[7:55]


def test_run_end_encoded_numbers_are_features(to_container):
    column = pa.RunEndEncodedArray.from_arrays(RUN_ENDS, pa.array([0.5, None, -1.5]))
    source = open_source(to_container(FEATURE_TABLE.append_column("level", column)))
    assert_array_equal(source.read(7, 55)[:, 3], np.repeat([0.5, np.nan, -1.5], 20)[7:55])


@pytest.mark.parametrize("array_type", [pa.ListViewArray, pa.LargeListViewArray])
def test_list_views_with_unordered_offsets_are_vectors(to_container, array_type):
    vectors = array_type.from_arrays(np.arange(60)[::-1] * 3, np.full(60, 3), FEATURES.ravel())
    assert_array_equal(open_source(to_container(pa.table({"v": vectors}))).read(7, 55), FEATURES[::-1][7:55])


@pytest.mark.parametrize("writer", [None, "write_ipc", "write_ipc_stream", "write_parquet"])
def test_polars_frame_and_files_match_polars(tmp_path, writer):
    frame = pl.DataFrame({"v": FEATURES, "site": SITES, "tags": [["x", "y"]] * 60}).with_columns(
        category=pl.col("site").cast(pl.Categorical), level=pl.col("site").cast(pl.Enum(SITES[::40]))
    )
    if writer:
        getattr(frame, writer)(tmp_path / "t.arrow")
    source = open_source(tmp_path / "t.arrow" if writer else frame, labels="category")
    assert_array_equal(source.read(0, 60), FEATURES)
    carried = source.read_metadata_columns(0, 60)
    for name in ("site", "category", "level"):
        assert carried[name].tolist() == frame[name].cast(pl.String).fill_null("").to_list()


@pytest.mark.parametrize("emit_dictionary_deltas", [False, True])
def test_stream_with_changing_dictionaries_is_read_in_any_order(tmp_path, emit_dictionary_deltas):
    names = ["w", "x", "y", "z"]
    batches = [
        FEATURE_TABLE[15 * index : 15 * index + 15].append_column(
            "site", pa.DictionaryArray.from_arrays([code] * 15, names[: code + 1])
        )
        for index, code in enumerate([0, 1, 1, 3])
    ]
    path = tmp_path / "t.arrows"
    write_ipc(
        pa.concat_tables(batches), path, pa.ipc.new_stream, emit_dictionary_deltas=emit_dictionary_deltas
    )
    source = pickle.loads(pickle.dumps(open_source(path)))
    for start in (45, 0, 30, 15):
        assert_array_equal(source.read(start, start + 15), FEATURES[start : start + 15])
        assert set(source.read_metadata_columns(start, start + 15)["site"]) == {"wxxz"[start // 15]}


def test_truncated_or_empty_stream_is_rejected(tmp_path):
    path = write_ipc(FEATURE_TABLE, tmp_path / "t.arrow", pa.ipc.new_stream)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(PatchfoldError, match="truncated"):
        open_source(path)
    with pytest.raises(NoRowsError):
        open_source(write_ipc(FEATURE_TABLE[:0], path, pa.ipc.new_stream))


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_timestamps_outside_nanosecond_range_are_carried(tmp_path, store_schema):
    times = [
        datetime.datetime(1, 1, 1),
        datetime.datetime(2027, 1, 1, 0, 0, 0, 1),
        None,
        datetime.datetime.max,
    ] * 15
    table = FEATURE_TABLE.append_column("valid_to", pa.array(times, pa.timestamp("us")))
    pq.write_table(
        table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=store_schema
    )
    assert open_source(tmp_path / "t.parquet").read_metadata_columns(0, 60)["valid_to"].tolist() == times
