"""Reading tables from CSV, Parquet and data frames."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from patchfold.errors import DataWarning, PatchfoldError, UsageError
from patchfold.storage.sources import ReadOptions, open_source

SENSORS = ["flow", "response_time", "Id", "count"]


def make_readings(n_rows=60, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "when": pd.date_range("2027-01-01", periods=n_rows, freq="min"),
            "machine_id": rng.integers(0, 4, n_rows),
            "n": np.arange(n_rows) + 500,
            "logged": 1_800_000_000_000 + np.cumsum(rng.integers(1, 900, n_rows)),
            "shift": 20270101 + rng.integers(0, 28, n_rows),
            "time_s": np.arange(n_rows) * 0.25,
            **{name: rng.normal(size=n_rows) for name in SENSORS[:3]},
            "count": rng.integers(0, 50, n_rows),
            "state": rng.choice(["idle", "busy"], n_rows),
        }
    )


def test_measurements_are_features_and_other_columns_are_metadata(save_table):
    frame = make_readings()
    source = pickle.loads(pickle.dumps(open_source(save_table(frame))))
    assert source.feature_names == tuple(SENSORS)
    np.testing.assert_array_equal(np.vstack(list(source.iter_blocks(7, 60, 300))), frame[SENSORS][7:])
    metadata = source.read_metadata_columns(20, 55)
    assert list(metadata) == [name for name in frame if name not in SENSORS]
    for name, values in metadata.items():
        expected = frame[name].to_numpy()[20:55]
        assert (values.astype(expected.dtype) == expected).all()


def test_saved_row_index_is_metadata(save_table):
    frame = make_readings().sample(frac=1, random_state=0)[SENSORS]
    source = open_source(save_table(frame, index=True))
    assert source.feature_names == tuple(SENSORS)
    np.testing.assert_array_equal(source.read_metadata_columns(0, 60)["index"], frame.index)


def test_labels_keep_and_columns_override_the_roles(save_table):
    frame = make_readings().astype({"count": "Int64"})
    frame.loc[3, "count"] = None
    source = open_source(save_table(frame), ReadOptions(keep=("Id",)), labels="count")
    assert (source.feature_names, source.label_column) == (("flow", "response_time"), "count")
    np.testing.assert_array_equal(source.read_metadata_columns(0, 60)["count"], frame["count"].astype(float))
    selected = open_source(save_table(frame), ReadOptions(columns=("n", "flow")))
    np.testing.assert_array_equal(selected.read(0, 60), frame[["n", "flow"]])
    with pytest.raises(UsageError, match="'flow' cannot be both"):
        open_source(save_table(frame), ReadOptions(columns=("flow",)), labels="flow")
    with pytest.raises(PatchfoldError, match=r"'colour' are neither .*'when'"):
        open_source(save_table(frame), labels="colour")


def test_later_files_are_matched_by_name_in_any_order_and_case(save_table):
    first, second = make_readings(), make_readings(3, seed=1)
    shuffled = second[second.columns[::-1]].rename(columns=str.upper)
    source = open_source([save_table(first, "a"), save_table(second[:0], "b"), save_table(shuffled, "c")])
    both = pd.concat([first, second])
    np.testing.assert_array_equal(source.read(0, 63), both[SENSORS])
    assert source.read_metadata_columns(58, 63)["state"].tolist() == both["state"][58:].tolist()


def test_files_whose_columns_differ_are_refused(save_table):
    with pytest.raises(PatchfoldError, match="Missing feature 'flow'"):
        open_source([save_table(make_readings(), "a"), save_table(make_readings().drop(columns="flow"), "b")])
    with pytest.raises(PatchfoldError, match=r"columns differ.* 'flow'"):
        open_source([save_table(make_readings().drop(columns="flow"), "a"), save_table(make_readings(), "b")])


def test_single_row_batch_uses_model_features(save_table):
    row = make_readings(1).assign(flow=np.nan)
    source = open_source(save_table(row), features=SENSORS[::-1])
    np.testing.assert_array_equal(source.read(0, 1), row[SENSORS[::-1]])
    assert {"n", "logged", "time_s"} < set(source.metadata_dtypes)
    with pytest.raises(PatchfoldError, match="Missing feature 'Id'"):
        open_source(save_table(row.drop(columns="Id")), features=SENSORS)


def test_numbers_stored_as_text_are_features(save_table):
    frame = make_readings()
    text = frame.assign(flow=frame["flow"].map(lambda value: str(value).replace(".", ",")))
    np.testing.assert_array_equal(open_source(save_table(text)).read(0, 60), frame[SENSORS])
    text.loc[30, "flow"] = "fault"
    with pytest.raises(PatchfoldError, match=r"'flow' .* 'fault' in (line 32|row 31)"):
        open_source(save_table(text)).read(0, 60)


def test_empty_column_is_metadata_with_a_warning(save_table):
    with pytest.warns(DataWarning, match="'spare'"):
        assert open_source(save_table(make_readings().assign(spare=np.nan))).feature_names == tuple(SENSORS)
    frame = make_readings()[SENSORS].assign(spare=np.nan)
    assert open_source(frame, ReadOptions(all_features=True)).feature_names[-1] == "spare"


def test_typed_columns(tmp_path):
    frame = pd.DataFrame(
        {
            "late": np.r_[np.full(2500, np.nan), 1.5],
            "price": [Decimal("1.25")] * 2501,
            "code": "17",
            "grade": pd.Categorical([3] * 2501),
            "on": True,
            "zoned": pd.Timestamp("2027-01-01 01:00", tz="Europe/Paris"),
        }
    )
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, tmp_path / "t.parquet", pa.Table.from_pandas(frame)):
        source = open_source(data, ReadOptions(keep=("grade",)))
        assert source.read(2500, 2501).tolist() == [[1.5, 1.25, 1]]
        first = {name: str(values[0]) for name, values in source.read_metadata_columns(0, 1).items()}
        assert first == {"code": "17", "grade": "3", "zoned": "2027-01-01T00:00:00.000000"}


def test_parquet_is_read_in_any_order_from_many_threads(tmp_path):
    rows = np.random.default_rng(0).random((9000, 300), np.float32)
    (tmp_path / "set.parquet").mkdir()
    pd.DataFrame(rows).rename(columns=str).to_parquet(tmp_path / "set.parquet/0.parquet", row_group_size=5000)
    source = open_source(tmp_path / "set.parquet")
    starts = [*range(0, 9000, 700), 3000, 10, 4999]
    with ThreadPoolExecutor(3) as pool:
        blocks = list(pool.map(lambda start: source.read(start, min(9000, start + 700)), starts))
    assert source.dtype == np.float32
    for start, block in zip(starts, blocks, strict=True):
        np.testing.assert_array_equal(block, rows[start : start + 700])


def test_truncated_parquet_is_refused(tmp_path):
    make_readings().to_parquet(tmp_path / "t.parquet")
    os.truncate(tmp_path / "t.parquet", 900)
    with pytest.raises(PatchfoldError, match=r"t\.parquet.*truncated"):
        open_source(tmp_path / "t.parquet")


def test_dask_frame_matches_pandas_frame():
    import dask.dataframe as dd

    rows = np.random.default_rng(0).normal(size=(90, 2))
    frame = pd.DataFrame(rows, columns=["a", "b"]).assign(
        site="s", unit_id=pd.array([*range(89), None], "Int64")
    )
    lazy = dd.from_pandas(frame, npartitions=6)
    source = open_source(lazy[~lazy.unit_id.isin(list(range(15, 30)))].reset_index(drop=True))
    np.testing.assert_array_equal(source.read(10, 75), np.delete(rows, np.s_[15:30], 0)[10:])
    metadata = source.read_metadata_columns(73, 75)
    assert source.feature_names == ("a", "b") and metadata["site"].tolist() == ["s", "s"]
    np.testing.assert_array_equal(metadata["unit_id"], [88, np.nan])


def test_sensor_with_leading_status_words_is_refused():
    frame = pd.DataFrame({"a": 1.5, "b": ["off"] * 3000 + list(np.arange(500) / 7)})
    with pytest.raises(PatchfoldError, match=r"'b' .* 'off' in row 1"):
        open_source(frame).read(0, 10)


def test_shuffled_ids_of_a_long_table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"customer": rng.permutation(2_000_000)[:60_000], "x": rng.random(60_000)})
    assert open_source(frame).feature_names == ("x",)


def test_later_file_decides_roles_after_short_first_file(save_table):
    frame = make_readings()
    assert open_source([save_table(frame[:3], "a"), save_table(frame[3:], "b")]).feature_names == tuple(
        SENSORS
    )


def test_nullable_booleans_are_features(save_table):
    frame = pd.DataFrame({"x": [0.5, 1.5, 0.25], "on": pd.array([True, None, False], "boolean")})
    np.testing.assert_array_equal(open_source(save_table(frame)).read(0, 3)[:, 1], [1, np.nan, 0])


def test_absent_features_are_nan_if_imputable(save_table):
    frame = make_readings()
    with pytest.warns(DataWarning, match="Missing feature 'Id'") as caught:
        source = open_source(
            save_table(frame.drop(columns="Id")),
            features=SENSORS,
            can_impute=lambda is_missing: is_missing.sum() <= 1,
        )
        np.testing.assert_array_equal(source.read(0, 60), frame[SENSORS].assign(Id=np.nan))
    assert source.missing_features == ("Id",) and len(caught) == 1
    with pytest.raises(PatchfoldError, match="Missing feature 'flow', 'Id'"):
        open_source(
            save_table(frame.drop(columns=["flow", "Id"])),
            features=SENSORS,
            can_impute=lambda is_missing: is_missing.sum() <= 1,
        )


def test_ids_keep_exact_values(save_table):
    large = [*range(1200), None, 2**53 + 1]
    frame = pd.DataFrame(
        {
            "x": np.random.default_rng(0).random(1202),
            "unit_id": pd.array(large, "Int64"),
            "hash": np.full(1202, 2**64 - 1, np.uint64),
            "at": pd.Timestamp("2027-01-01") + pd.to_timedelta([0] * 1201 + [1], "ns"),
        },
        pd.RangeIndex(7, 7 + 2 * 1202, 2, name="sample"),
    )
    source = open_source(save_table(frame, index=True))
    observed = {
        name: list(map(str, values)) for name, values in source.read_metadata_columns(1200, 1202).items()
    }
    assert source.feature_names == ("x",)
    assert observed == {
        "sample": ["2407", "2409"],
        "unit_id": ["", "9007199254740993"],
        "hash": [str(2**64 - 1)] * 2,
        "at": ["2027-01-01T00:00:00.000000000", "2027-01-01T00:00:00.000000001"],
    }


def test_large_ids_stay_exact_when_another_file_has_nulls(save_table):
    frames = [
        pd.DataFrame({"x": [0.5, 1.5], "id": pd.array(ids, "Int64")}) for ids in ([2**53 + 1, 3], [None, 4])
    ]
    source = open_source([save_table(frame, name) for frame, name in zip(frames, "ab", strict=True)])
    assert source.read_metadata_columns(0, 4)["id"].tolist() == ["9007199254740993", "3", "", "4"]


def test_integer_categories_are_metadata(save_table):
    if save_table.form == "csv":
        pytest.skip("text has no categories")
    source = open_source(save_table(pd.DataFrame({"x": [0.5, 1.5, 0.1], "grade": pd.Categorical([7, 3, 7])})))
    grades = source.read_metadata_columns(0, 3)["grade"]
    assert (source.feature_names, grades.dtype.kind, grades.tolist()) == (("x",), "i", [7, 3, 7])
