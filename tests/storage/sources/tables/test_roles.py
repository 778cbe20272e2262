"""Role inference: known roles, their invariants, and the options that override them."""

import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from patchfold.errors import DataWarning, PatchfoldError, UsageError
from patchfold.schema import ColumnSchema, Schema
from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.tables import opening
from patchfold.storage.sources.tables.categorical import MAX_CATEGORIES

ROW_COUNT = 600


def make_frame(seed):
    """Return a frame with columns of many kinds, and the expected role of each."""
    rng, rows = np.random.default_rng(seed), np.arange(ROW_COUNT)
    survivors = np.sort(rng.choice(1000, ROW_COUNT, replace=False))
    columns_by_role = {
        "id": {
            "Event #": survivors,
            "sparse counter": np.sort(rng.choice(90_000, ROW_COUNT, replace=False)),
            "shuffled": 100_000 + rng.permutation(ROW_COUNT),
            "shuffled with gaps": rng.permutation(survivors),
            "stepped": 300_000 + 10 * rows,
            "jittery": 1000 * rows + rng.integers(0, 9, ROW_COUNT),
            "hash": rng.integers(0, 2**62, ROW_COUNT),
            "specobjid": rng.uniform(3e17, 9e18, ROW_COUNT),
            "userid": rng.integers(0, 10**8, ROW_COUNT),
            "machine_id": rng.integers(0, 4, ROW_COUNT),
            "zip": [f"{code:05}" for code in rng.integers(0, 30_000, ROW_COUNT)],
        },
        "time": {
            "hours": rows / 4 + 500 * (rows > 300),
            "t": rng.exponential(size=ROW_COUNT).cumsum(),
            "time_s": rows // 3 * 0.5,
            "logged": 1_800_000_000_000 + rng.integers(1, 900, ROW_COUNT).cumsum(),
            "shift": 20270101 + rng.integers(0, 28, ROW_COUNT),
            "when": pd.date_range("2027-01-01", periods=ROW_COUNT, freq="min"),
        },
        "metadata": {
            "label": rng.integers(0, 5, ROW_COUNT),
            "state": rng.choice(["idle", "busy"], ROW_COUNT),
            "age_group": rng.choice(["0-4", "5-17", "18-64", "65+"], ROW_COUNT),
            "dose": rng.choice(["<=20", "21-40", ">40"], ROW_COUNT),
            "term": rng.choice(["36 months", "60 months"], ROW_COUNT),
        },
        "numeric": {
            "bearing_temperature": (40 + 0.01 * rows).round(2),
            "T": 280 + rows / 8,
            "speed_m_s": rows / 10,
            "NO": rng.integers(0, 300, ROW_COUNT),
            "key": rng.integers(0, 12, ROW_COUNT),
            "index": rng.integers(0, 500, ROW_COUNT),
            "amount_paid": rng.integers(20_000, 900_000, ROW_COUNT),
            "sorted age": np.sort(rng.integers(18, 80, ROW_COUNT)),
            "sorted price": np.sort(rng.lognormal(13, 1, ROW_COUNT).astype(int)),
            "grid": rows % 30,
            "concentration": rng.uniform(3e17, 9e17, ROW_COUNT),
            "memory_bytes": 1_500_000_000 + rng.laplace(0, 1e7, ROW_COUNT).astype(int),
            "time": rng.exponential(size=ROW_COUNT),
            "epoch_loss": 1 / (rows + 1),
            "timestamp_jitter": rng.random(ROW_COUNT),
            "temp_at_inlet": np.sort(rng.random(ROW_COUNT)),
            "time_out": (rows % 97 == 5).astype(int),
            "flag": rng.random(ROW_COUNT) < 0.5,
        },
        "vector": {"location": rng.normal(size=(ROW_COUNT, 2)).tolist()},
    }
    frame = pd.DataFrame(
        {name: values for group in columns_by_role.values() for name, values in group.items()}
    )
    return frame, {name: role for role, group in columns_by_role.items() for name in group}


def get_roles(source):
    return {name: column.role for name, column in source.schema.columns.items()}


def make_parts(row_count=200):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "mass": rng.normal(size=row_count),
            "material": rng.choice(["steel", "None", "brass"], row_count),
            "grade": rng.integers(1, 4, row_count),
            "length": rng.normal(size=row_count),
        }
    )


@pytest.mark.parametrize("seed", range(3))
def test_roles_are_independent_of_container_and_row_order(save_table, seed):
    frame, expected = make_frame(seed)
    source = open_source(save_table(frame))
    assert get_roles(source) == expected
    assert all(column.reasons["role"] for column in source.schema.columns.values())
    shuffled = frame.sample(frac=1, random_state=seed, ignore_index=True)
    assert open_source(save_table(shuffled, "shuffled")).schema == source.schema == open_source(frame).schema


@pytest.mark.parametrize("value", [None, 0.5, -999, 7, 1e18])
@pytest.mark.parametrize("seed", range(2))
def test_one_value_changes_no_role(tmp_path, seed, value):
    frame, expected = make_frame(seed)
    frame, rng = frame.astype(object), np.random.default_rng(seed)
    for name in frame:
        frame.loc[rng.integers(ROW_COUNT), name] = value
    frame.to_csv(tmp_path / "table.csv", index=False)
    source = open_source(tmp_path / "table.csv", ReadOptions(keep=("location",)))
    assert get_roles(source) == expected | {"location": "metadata"}


@pytest.mark.parametrize("row_index", [0, 150, 299])
def test_values_beyond_the_sample_decide_an_inconclusive_column(save_table, monkeypatch, row_index):
    monkeypatch.setattr(opening, "_LARGE_SAMPLE_ROWS", 50)
    frame = make_parts(300).assign(spare=np.nan, material="steel")
    frame.loc[row_index, ["spare", "material"]] = [2.5, "brass"]
    assert "spare" in open_source(save_table(frame)).feature_names
    source = open_source(save_table(frame), ReadOptions(columns=("spare", "material")))
    assert source.feature_names == ("spare", "material=brass", "material=steel", "material (unseen)")


@pytest.mark.parametrize(
    "levels",
    [["1", "2", "3+"], [*map(str, range(100, 140)), "136A", "137B"], [*map(str, range(20)), "control"]],
    ids=["bound", "codes", "word"],
)
def test_numbers_among_codes_are_metadata_with_a_warning(save_table, levels):
    frame = make_parts(ROW_COUNT).assign(code=np.resize(levels, ROW_COUNT))
    with pytest.warns(DataWarning, match="'code'.*`columns`"):
        source = open_source(save_table(frame))
    assert source.read_metadata_columns(0, ROW_COUNT)["code"].tolist() == frame["code"].tolist()


@pytest.mark.parametrize("invalid_text", ["ERR", "12.5 kW", "<0.5"])
@pytest.mark.parametrize("invalid_count", [1, 5])
@pytest.mark.parametrize("decimals", [None, 2])
def test_measurement_with_invalid_text_is_refused(save_table, invalid_text, invalid_count, decimals):
    frame = make_parts()
    frame["mass"] = [str(round(100 * mass, decimals)) for mass in frame["mass"]]
    frame.loc[range(30, 30 + invalid_count), "mass"] = invalid_text
    with pytest.raises(PatchfoldError, match=f"'mass' .* '{invalid_text}' in (line 32|row 31)"):
        open_source(save_table(frame)).read(0, 200)


def test_categorical_features_match_pandas_dummies(save_table):
    frame = make_parts().astype({"grade": "Int64"})
    frame.loc[3, ["material", "grade"]] = None
    options = ReadOptions(
        columns=("material", "mass", "grade"), schema=Schema({"grade": ColumnSchema("categorical")})
    )
    source = pickle.loads(pickle.dumps(open_source(save_table(frame), options)))
    dummies = pd.get_dummies(frame, columns=["material", "grade"], prefix_sep="=", dtype=float)
    expected = dummies.reindex(columns=source.feature_names, fill_value=0.0)
    expected.loc[3, expected.columns != "mass"] = np.nan
    assert source.feature_names[:5] == (
        "material=None",
        "material=brass",
        "material=steel",
        "material (unseen)",
        "mass",
    )
    assert source.schema.columns["grade"].categories == ("1", "2", "3")
    assert list(source.metadata_dtypes) == ["length"]
    np.testing.assert_array_equal(np.vstack(list(source.iter_blocks(0, 200, 1000))), expected)


def test_append_encodes_with_the_fitted_categories(save_table, tmp_path):
    frame = make_parts()
    store = pf.embed(frame, tmp_path / "parts.zarr", columns=["mass", "material", "length"], method="pca")
    batch = frame[:3].assign(grade=9)
    store.append(save_table(batch))
    np.testing.assert_allclose(store.embedding[200:], store.embedding[:3], atol=1e-4)
    options = ReadOptions(schema=store.model.schema)
    source = open_source(
        save_table(batch.assign(material="nylon")), options, features=store.model.feature_names
    )
    assert source.read(0, 1)[0, 1:5].tolist() == [0, 0, 0, 1]


def test_table_of_only_categories_is_read(save_table):
    frames = [make_parts()[["material"]].assign(size=size) for size in ("small", "large")]
    inputs = [save_table(frame, name) for frame, name in zip(frames, "ab", strict=True)]
    source = open_source(inputs, ReadOptions(columns=("size",)))
    assert source.read(199, 201).tolist() == [[0, 1, 0], [1, 0, 0]]
    assert source.parts[0].fingerprint() != source.parts[1].fingerprint()


def test_too_many_categories_are_refused_unless_listed(save_table):
    frame = make_parts(MAX_CATEGORIES + 1)
    table = save_table(frame.assign(note=[f"note {index}" for index in frame.index]))
    with pytest.raises(PatchfoldError, match=f"'note' has more than {MAX_CATEGORIES}.*`categories`"):
        open_source(table, ReadOptions(columns=("note",)))
    schema = Schema({"note": ColumnSchema("categorical", categories=("note 1",))})
    assert open_source(table, ReadOptions(schema=schema)).read(0, 2)[:, -2:].tolist() == [[0, 1], [1, 0]]


def test_inferred_schema_reproduces_the_source(save_table):
    table = save_table(make_frame(0)[0])
    source = open_source(table, labels="state")
    reopened = open_source(table, ReadOptions(schema=source.schema))
    assert (reopened.schema, reopened.label_column) == (source.schema, "state")
    assert reopened.fingerprint() == source.fingerprint()


def test_schema_overrides_inference_and_options_override_the_schema(save_table):
    table = save_table(make_parts().assign(step=np.arange(200)))
    roles = {"step": "numeric", "material": "ignored", "mass": "numeric", "grade": "id"}
    schema = Schema({name: ColumnSchema(role) for name, role in roles.items()})
    source = open_source(table, ReadOptions(schema=schema, keep=("mass",)))
    assert (source.feature_names, list(source.metadata_dtypes)) == (("length", "step"), ["mass", "grade"])
    assert open_source(table, ReadOptions(schema=schema, columns=("grade",))).feature_names == ("grade",)
    with pytest.raises(PatchfoldError, match="Missing column 'colour'"):
        open_source(table, ReadOptions(schema=Schema({"colour": ColumnSchema("ignored")})))


def test_all_features_encodes_text_and_reports_times():
    frame = make_parts().astype({"grade": "category"}).assign(step=np.arange(200))
    source = open_source(frame, ReadOptions(all_features=True))
    assert list(get_roles(source).values()) == ["numeric", "categorical", "categorical", "numeric", "numeric"]
    frame["when"] = pd.Timestamp("2027-01-01")
    with pytest.warns(DataWarning, match="Not embedded: 'when'"):
        assert open_source(frame, ReadOptions(all_features=True)).feature_names == source.feature_names
    with pytest.raises(PatchfoldError, match="'when' holds dates"):
        open_source(frame, ReadOptions(columns=("mass", "when")))


def test_all_features_reports_ids_and_free_text():
    frame = pd.DataFrame(
        {"mass": np.random.default_rng(0).random(300), "name": [f"part {i}" for i in range(300)]}
    )
    with pytest.warns(DataWarning, match="Not embedded: 'name' .too many distinct"):
        assert open_source(frame, ReadOptions(all_features=True)).feature_names == ("mass",)
    with pytest.raises(PatchfoldError, match="'name' has more than 256"):
        open_source(frame, ReadOptions(columns=("mass", "name")))


def test_key_columns_are_exact_metadata(tmp_path):
    (path := tmp_path / "table.csv").write_text("release,unit,x\n1.1,7,0.5\n1.10,3,1.5\n1.2,7,0.25\n")
    source = open_source(path, ReadOptions(primary_key=("release", "unit")))
    metadata = {name: values.tolist() for name, values in source.read_metadata_columns(0, 3).items()}
    assert metadata == {"release": ["1.1", "1.10", "1.2"], "unit": [7, 3, 7]}
    assert open_source(path, ReadOptions(series="unit", window=2)).feature_names == ("release", "x")
    with pytest.raises(UsageError, match="'unit' cannot be both"):
        open_source(path, ReadOptions(primary_key=("unit",), columns=("unit", "x")))


def test_slices_of_a_default_index_add_no_column(tmp_path):
    frame = make_parts()
    with warnings.catch_warnings(action="error", category=DataWarning):
        store = pf.embed(frame[50:150], tmp_path / "parts.zarr", method="pca")
        store.append(frame[150:])
    assert list(open_source(frame[50::2]).metadata_dtypes) == ["material"]


def test_store_with_an_index_column_receives_the_index_of_a_slice(tmp_path):
    frame = make_parts()
    store = pf.embed(frame[:150].sample(frac=1, random_state=0), tmp_path / "parts.zarr", method="pca")
    store.append(frame[150:])
    assert store["index"][150:].tolist() == list(range(150, 200))


@pytest.mark.parametrize("zone", ["", "Z"])
def test_times_as_text_are_parsed_in_every_container(save_table, zone):
    times = np.datetime64("2027-01-01T00:00:00") + np.arange(200)
    table = save_table(make_parts().assign(time=[f"{time}{zone}" for time in times]))
    source = open_source(table)
    np.testing.assert_array_equal(source.read_metadata_columns(0, 200)["time"], times)
    assert get_roles(source)["time"] == "time"
    assert source.utc_columns == ({"time"} if zone else set())
    verbatim = open_source(table, ReadOptions(as_text=("time",))).read_metadata_columns(0, 1)["time"]
    assert verbatim.tolist() == [f"2027-01-01T00:00:00{zone}"]


def test_text_none_is_a_class(save_table, tmp_path):
    frame = make_parts()
    frame["mass"] += 20 * (frame["material"] == "None")
    store = pf.embed(save_table(frame), tmp_path / "parts.zarr", y="material", method="pca")
    assert list(store.model.classes) == ["None", "brass", "steel"]
    assert np.mean(store["predicted_label"][:][frame["material"] == "None"] == "None") > 0.9


def test_documented_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[4] / "docs/inputs.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert len(pf.open("parts.zarr")) == 300


def test_float_keys_of_a_csv_file_are_floats(tmp_path):
    (path := tmp_path / "table.csv").write_text("depth,x\n0.5,0.5\n1.0,1.5\n1.5,0.25\n")
    source = open_source(path, ReadOptions(primary_key=("depth",)))
    assert source.read_metadata_columns(0, 3)["depth"].tolist() == [0.5, 1.0, 1.5]
