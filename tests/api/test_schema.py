"""The schema as users print, edit and pass it back, and the invariants of its inference."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray
from click.testing import CliRunner

import patchfold as pf
from patchfold.cli import main
from patchfold.schema import ColumnSchema
from tests.landmark.preprocessing.helpers import make_cell_counts

SEEDS = range(6)
CATEGORICAL = {"columns": {"material": "categorical"}}


def make_table(seed, row_count=400):
    """Return sensors in one unit or in mixed units, with a code, a saturated valve and a text column."""
    rng = np.random.default_rng(seed)
    sensors = rng.normal(size=(row_count, 2)) @ rng.normal(size=(2, 6)) + rng.normal(0, 0.5, (row_count, 6))
    units = 10.0 ** rng.integers(-1, 2, 6) if seed % 2 else 10
    table = pd.DataFrame((sensors * units).round(3)).add_prefix("sensor_")
    table.loc[rng.random(row_count) < 0.1, "sensor_2"] = -9999
    table["valve"] = np.where(rng.random(row_count) < 0.3, 100, rng.uniform(0, 40, row_count).round(2))
    return table.assign(material=rng.choice(["steel", "brass", "nylon"], row_count))


def embed_rows(source, path, **keywords):
    return pf.embed(source, path, method="pca", **keywords)


def run_command(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "-q"])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("row_count", [400, 6000])
@pytest.mark.parametrize("seed", SEEDS)
def test_schema_is_invariant_to_row_order(seed, row_count):
    table = make_table(seed, row_count)
    schema = pf.infer_schema(table, schema=CATEGORICAL)
    assert {name: column.missing_values for name, column in schema.columns.items() if column.detected} == {
        "sensor_2": (-9999,)
    }
    assert (
        pf.infer_schema(table.sample(frac=1, random_state=seed, ignore_index=True), schema=CATEGORICAL)
        == schema
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_schema_is_invariant_to_one_perturbed_cell(seed):
    table, rng = make_table(seed), np.random.default_rng(seed)
    schema = pf.infer_schema(table)
    for column in table.columns[:7]:
        for value in (rng.normal(), 20 * table[column].max(), -5000.5, -1e7, np.nan):
            perturbed = table.copy()
            perturbed.loc[rng.integers(len(table)), column] = value
            assert pf.infer_schema(perturbed) == schema, (column, value)


@pytest.mark.parametrize("seed", SEEDS)
def test_schema_is_invariant_to_file_format(seed, tmp_path):
    table = make_table(seed)
    table.to_csv(tmp_path / "table.csv", index=False)
    table.to_parquet(tmp_path / "table.parquet")
    expected = pf.infer_schema(table, schema=CATEGORICAL)
    for source in (tmp_path / "table.csv", tmp_path / "table.parquet", pa.table(table)):
        assert pf.infer_schema(source, schema=CATEGORICAL) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_complete_rows_get_coordinates(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(500, 3 + seed)) * 10.0 ** rng.integers(-1, 2, 3 + seed)
    rows[rng.random(rows.shape) < 0.2] = rng.choice([-999, 9999, 1e20])
    rows[:20] = rows[0, np.abs(rows[0]).argmax()] if seed % 2 else -32768
    estimator = pf.LandmarkEmbedding(method="pca").fit(rows)
    assert estimator.summary_["sentinels"]
    assert np.isfinite(estimator.embedding_).all()


def test_declared_code_is_equivalent_to_nan(tmp_path):
    rows = np.random.default_rng(0).integers(0, 6, (300, 8)).astype(float)
    rows[:5] = 3
    declared = embed_rows(rows, tmp_path / "declared.zarr", missing_values=[3])
    masked = embed_rows(np.where(rows == 3, np.nan, rows), tmp_path / "masked.zarr")
    assert np.isnan(declared.embedding[:5]).all()
    np.testing.assert_allclose(declared.embedding[:], masked.embedding[:], atol=1e-4)


def test_empty_missing_values_disables_detection(tmp_path):
    table = make_table(0)
    for index, schema in enumerate((None, pf.infer_schema(table))):
        store = embed_rows(table, tmp_path / f"{index}.zarr", schema=schema, missing_values=[])
        assert "sentinels" not in store.info() and not store["missing"][:].any()


@pytest.mark.parametrize("seed", SEEDS)
def test_scale_none_changes_no_value(seed):
    rows = make_table(seed).to_numpy()[:, :7].astype(float)
    rows[7, 0] = 1e5
    scaling = pf.LandmarkEmbedding(method="pca", scale="none").fit(rows).model_.scaling
    np.testing.assert_allclose(scaling.apply_float64(rows) + scaling.shift, rows, atol=1e-9)


def make_array_with_other_unit():
    rows = np.random.default_rng(0).normal(size=(300, 40))
    rows[:30, 3], rows[:, 5] = -999.9, 1000 * rows[:, 5]
    return rows


@pytest.mark.parametrize(
    ("make_source", "keywords"),
    [
        (lambda: make_table(0), {}),
        (lambda: make_table(1), {"schema": CATEGORICAL}),
        (lambda: make_table(2), {"columns": ["valve", "material", "sensor_2"], "scale": "standard"}),
        (lambda: make_table(3), {"y": "material", "keep": ["sensor_0"], "missing_values": [100]}),
        (lambda: make_table(4), {"window": 3, "schema": CATEGORICAL}),
        (lambda: make_table(4).iloc[:60, :7].T.add_prefix("sample_"), {"feature_dim": 0}),
        (make_array_with_other_unit, {}),
        (lambda: make_array_with_other_unit().T, {"feature_dim": 0}),
        (lambda: pd.DataFrame({"vector": list(make_array_with_other_unit()), 'odd "name"\n': "x"}), {}),
        (lambda: make_cell_counts(300, 200)[0], {}),
    ],
)
def test_printed_schema_reproduces_embedding(make_source, keywords, tmp_path):
    source, schema_path = make_source(), tmp_path / "schema.toml"
    schema_path.write_text(str(pf.infer_schema(source, **keywords)))
    expected = embed_rows(source, tmp_path / "inferred.zarr", **keywords)
    actual = embed_rows(source, tmp_path / "declared.zarr", schema=schema_path)
    np.testing.assert_array_equal(actual.embedding[:], expected.embedding[:])
    assert actual.model.schema == expected.model.schema == pf.infer_schema(tmp_path / "inferred.zarr")


def test_command_prints_editable_schema(tmp_path):
    table_path, schema_path, store_path = (
        tmp_path / name for name in ("table.csv", "schema.toml", "store.zarr")
    )
    make_table(0).to_csv(table_path, index=False)
    text = run_command("schema", table_path)
    assert all("  # " in line for line in text.splitlines() if "=" in line)
    assert pf.Schema.from_json(
        json.loads(run_command("schema", table_path, "--json"))
    ) == pf.Schema.from_json(tomllib.loads(text))
    schema_path.write_text(
        text.replace('material = { role = "metadata"', 'material = { role = "categorical"')
    )
    run_command("embed", table_path, "-o", store_path, "--method", "pca", "--schema", schema_path)
    assert 'categories = ["brass", "nylon", "steel"]' in run_command("schema", store_path)
    for codes, expected in (("", []), ("none", []), ("-9999,1.5", [-9999, 1.5])):
        document = tomllib.loads(run_command("schema", table_path, "--missing-values", codes))
        assert document["missing_values"] == expected and document["columns"]["sensor_2"] == {
            "role": "numeric"
        }


def test_schema_of_wide_array_is_compact():
    rng = np.random.default_rng(0)
    dosages = rng.integers(0, 3, (60, 100_000), dtype=np.int8)
    dosages[rng.random(dosages.shape) < 0.2] = 9
    text = str(pf.infer_schema(dosages, normalize="none"))
    assert len(text) < 2000 and "missing_values = [9]" in text


def test_column_scale_overrides_table_scale():
    table = make_table(0).iloc[:, :2]
    schema = {"scale": "center", "columns": {"sensor_1": {"scale": "standard"}}}
    scaling = pf.LandmarkEmbedding(1, method="pca", schema=schema).fit(table).model_.scaling
    np.testing.assert_allclose(scaling.factor, [1, 1 / table["sensor_1"].std(ddof=0)], rtol=1e-6)


def test_resume_inherits_and_compares_schema(tmp_path):
    table, path = make_table(0), tmp_path / "store.zarr"
    store = embed_rows(table, path, schema=CATEGORICAL)
    for keywords in ({}, {"schema": CATEGORICAL}, {"schema": store.model.schema}):
        assert embed_rows(table, path, **keywords).model.schema == store.model.schema
    with pytest.raises(pf.PatchfoldError, match="another run: schema was"):
        embed_rows(table, path, schema=CATEGORICAL, missing_values=[])


@pytest.mark.parametrize(
    "keywords", [{"schema": CATEGORICAL}, {"columns": ["material", "sensor_2", "valve"]}, {"window": 3}]
)
def test_run_interrupted_before_fit_infers_same_schema(keywords, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    table = make_table(1)
    expected = embed_rows(table, tmp_path / "expected.zarr", **keywords)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("patchfold.pipeline.embed.fit_model", interrupt)
        embed_rows(table, tmp_path / "resumed.zarr", **keywords)
    resumed = embed_rows(table, tmp_path / "resumed.zarr", **keywords)
    assert resumed.schema == expected.schema
    np.testing.assert_array_equal(resumed.embedding[:], expected.embedding[:])


def test_refit_into_new_store_keeps_declared_schema(tmp_path):
    make_table(0).to_csv(tmp_path / "table.csv", index=False)
    store = embed_rows(
        tmp_path / "table.csv", tmp_path / "store.zarr", schema=CATEGORICAL, missing_values=[100]
    )
    store.update(refit=True, output=tmp_path / "refitted.zarr")
    assert pf.open(tmp_path / "refitted.zarr").schema == store.schema


def test_append_and_apply_use_stored_schema(tmp_path):
    store = embed_rows(
        make_table(0), tmp_path / "store.zarr", schema=CATEGORICAL, missing_values=[-9999, 100]
    )
    batch = make_table(0, 500)[400:].assign(material="steel").reset_index(drop=True)
    expected = store.model.transform(batch)
    np.testing.assert_allclose(
        store.apply(batch, tmp_path / "applied.zarr").embedding[:], expected, atol=1e-5
    )
    np.testing.assert_allclose(store.append(batch).embedding, expected, atol=1e-5)
    np.testing.assert_array_equal(store["missing"][400:], batch.isin([-9999, 100]).sum(axis=1))


def test_model_of_cube_applies_to_table(tmp_path):
    cube = np.random.default_rng(0).normal(size=(10, 4, 12))
    data = xarray.DataArray(cube, dims=("y", "depth", "x"))
    store = embed_rows(data, tmp_path / "store.zarr", feature_dim="depth")
    assert store.schema.feature_dim == "depth"
    applied = store.apply(pd.DataFrame(cube[0].T).add_prefix("depth_"), tmp_path / "applied.zarr")
    np.testing.assert_allclose(applied.embedding[:], store.model.transform(cube[0].T), atol=1e-5)


def test_tune_graph_and_estimate_accept_schema(tmp_path):
    table = make_table(0)
    assert pf.estimate(table, tmp_path / "store.zarr", schema=CATEGORICAL)["features"] == 11
    assert pf.graph(table, tmp_path / "graph.zarr", schema=CATEGORICAL)["no_data_rows"] == 0
    with pytest.raises(pf.PatchfoldError, match="'absent'"):
        pf.tune(table, schema={"features": {"absent": {"scale": "center"}}})


@pytest.mark.parametrize("category_count", [2, 3, 30])
@pytest.mark.parametrize("scale", ["auto", "standard", "center"])
def test_categorical_column_has_variance_of_one_numeric_feature(category_count, scale):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(50 * rng.normal(size=(900, 3))).add_prefix("sensor_")
    table["site"] = pd.Categorical(rng.integers(0, category_count, 900))
    model = pf.LandmarkEmbedding(method="pca", scale=scale).fit(table).model_
    variances = model.validation_rows.var(axis=0)
    assert variances[3:].sum() == pytest.approx(np.median(variances[:3]), rel=1e-3)


def test_unseen_category_is_novel():
    table = make_table(0)
    estimator = pf.LandmarkEmbedding(method="pca").fit(table)
    assert list(estimator.feature_names_in_) == list(table) and estimator.n_features_in_ == 8
    assert "constant_columns" not in estimator.summary_
    for compute_novelty in (estimator.novelty, estimator.model_.novelty):
        assert np.mean(compute_novelty(table) > 1) < 0.05
        assert compute_novelty(table.assign(material="glass")).min() > 1
    for source in (table[table.columns[::-1]], pa.table(table)):
        np.testing.assert_allclose(estimator.model_.transform(source), estimator.embedding_, atol=1e-5)


def test_estimator_warns_of_unusable_column():
    table = make_table(0).assign(start=pd.date_range("2027-01-01", periods=400))
    with pytest.warns(pf.DataWarning, match="'start'"):
        pf.LandmarkEmbedding(method="pca").fit(table)
    estimator = pf.LandmarkEmbedding(method="pca", schema={"columns": {"start": "ignored"}}).fit(table)
    assert list(estimator.feature_names_in_) == list(table)[:-1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"schema": "absent.toml"}, "Cannot read the schema absent.toml"),
        ({"schema": __file__}, r"Cannot read the schema .*line \d+"),
        ({"schema": [1]}, "Expected a mapping"),
        ({"schema": {"column": {}}}, "Unknown key 'column' in the schema. The keys are columns"),
        ({"schema": {"scale": "big"}}, "scale in the schema must be one of standard"),
        ({"schema": {"columns": {"valve": "number"}}}, "role in columns.valve of the schema must be one of"),
        ({"schema": pf.Schema({"valve": ColumnSchema(length=0)})}, "must be a positive integer"),
        ({"schema": {"columns": {"valve": {"missing_values": ["NA"]}}}}, "must be a list of numbers"),
        ({"schema": {"columns": {"absent": "numeric"}}}, "'absent'"),
        ({"schema": {"features": {"0-7": {"scale": "center"}}}}, "indices from 0 to 6"),
        ({"schema": {"scale": "normalized", "normalize": "none"}}, "needs a normalization"),
        ({"schema": CATEGORICAL, "normalize": "counts"}, "cannot apply to categorical"),
        ({"schema": {"scale": "standard"}, "metric": "jaccard"}, "depends on the origin"),
        ({"missing_values": "-999"}, "`missing_values` must be a list of numbers"),
    ],
)
def test_invalid_schema_is_reported(keywords, message):
    with pytest.raises(pf.PatchfoldError, match=message):
        pf.infer_schema(make_table(0), **keywords)


def test_role_of_array_column_is_rejected():
    with pytest.raises(pf.PatchfoldError, match="only a table's columns have roles"):
        pf.infer_schema(make_array_with_other_unit(), schema={"columns": {"0": "categorical"}})


def test_documented_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/schema.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    assert re.findall(r"```toml\n(.*?)\n```", page, re.DOTALL)[0] == str(namespace["schema"])


def test_row_of_detected_codes_gets_graph_neighbors(tmp_path):
    rows = np.random.default_rng(0).normal(size=(300, 4))
    rows[:30] = -9999
    assert pf.graph(rows, tmp_path / "graph.zarr")["no_data_rows"] == 0
