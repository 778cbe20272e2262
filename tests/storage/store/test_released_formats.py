"""Stores that a release wrote must remain readable, appendable and updatable in every later release.

`format-1.zarr` was embedded from a CSV of `make_sensor_table(0, 0, 240)`. The other `SENSOR_BATCHES` were appended
as the batch "second", from a file, and after an update as the batch "third", from memory.

`format-2.zarr` was made in the same steps from `make_cluster_table` and `CLUSTER_BATCHES`, all from memory, with the
label column `kind`.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import patchfold as pf
from patchfold.storage.store import migration
from patchfold.storage.store.acquisition import acquire_output
from patchfold.storage.store.batch_log import read_batches
from patchfold.storage.store.bundles import Bundle, write_bundle
from patchfold.storage.store.model_versions import read_model
from patchfold.storage.store.update_sample import read_sample
from tests.pipeline.helpers import read_files

FORMAT_1_PATH = Path(__file__).parents[2] / "fixtures" / "format-1.zarr"
SENSOR_BATCHES = [(0, 0, 240), (1, 240, 120), (2, 360, 40)]
CLUSTER_BATCHES = [(0, 0, 1080), (1, 1080, 120), (2, 1200, 40)]


def make_sensor_table(batch_index, start, row_count):
    """Return deterministic points on a curved surface. Batches after the first are offset along it."""
    row_indices = np.arange(start, start + row_count)
    u, v = 2 * (row_indices * 0.7548776662 % 1) + 2 * bool(batch_index), row_indices * 0.5698402910 % 1
    features = {"flow": np.cos(u / 2), "level": v, "heat": np.sin(u / 2)}
    return pd.DataFrame({"tag": [f"r{i}" for i in row_indices], **features}).round(6)


def make_cluster_table(batch_index, start, row_count):
    """Return four clusters in six columns, with some missing values and labels. Later batches add a fifth cluster."""
    row_indices = np.arange(start, start + row_count)
    cluster_indices = np.where((row_indices % 2 == 0) & bool(batch_index), 4, row_indices % 4)
    rows = (np.sin(row_indices[:, None] * np.sqrt([2, 3, 5, 7, 11, 13])) * 43758.5453 % 1) + 3 * np.eye(6)[
        cluster_indices
    ]
    rows[:, 5] = rows[:, 0] + rows[:, 1] + 0.05 * rows[:, 5]
    rows[row_indices % 50 == 7, 5] = np.nan
    table = pd.DataFrame(rows, columns=list("abcdef")).round(3)
    return table.assign(
        tag=[f"r{i}" for i in row_indices],
        kind=np.where(row_indices % 9, np.array(list("ABCDE"))[cluster_indices], ""),
    )


@pytest.fixture
def format_1_store(tmp_path):
    return pf.open(shutil.copytree(FORMAT_1_PATH, tmp_path / "old.zarr"))


def test_format_1_store_reproduces_stored_embedding(format_1_store):
    assert format_1_store.verify() == [] and format_1_store.group.attrs.patchfold_format == 1
    dataset = xr.open_zarr(format_1_store.path)
    assert dataset.tag.values.tolist() == [f"r{i}" for i in range(400)]
    assert dataset.model_version.values.tolist() == [0] * 360 + [1] * 40
    for (batch_index, start, row_count), version in zip(SENSOR_BATCHES, (0, 0, 1), strict=True):
        model, rows = format_1_store.load_model(version), make_sensor_table(batch_index, start, row_count)
        np.testing.assert_allclose(
            model.transform(rows), dataset.embedding[start : start + row_count], atol=1e-3
        )
        np.testing.assert_allclose(model.novelty(rows), dataset.novelty[start : start + row_count], atol=1e-3)


def test_format_1_store_deduplicates_appends_and_updates(format_1_store):
    initial_embedding = format_1_store.embedding[:]
    assert format_1_store.append(make_sensor_table(*SENSOR_BATCHES[2]), batch_id="third").n_appended == 0
    shifted_table = make_sensor_table(3, 400, 100).assign(level=lambda table: table.level + 1)
    assert format_1_store.append(shifted_table).novel_fraction > 0.5
    assert format_1_store.update().model_version == 2
    np.testing.assert_array_equal(format_1_store.embedding[:400], initial_embedding)
    assert len(format_1_store) == 500 and not format_1_store["missing"][:].any()
    assert format_1_store.group.attrs.patchfold_format == 3 and format_1_store.load_model(1).n_features == 3
    assert format_1_store.verify() == []


@pytest.fixture
def format_2_store(tmp_path):
    return pf.open(shutil.copytree(FORMAT_1_PATH.with_name("format-2.zarr"), tmp_path / "format-2.zarr"))


def test_format_2_store_reproduces_stored_outputs(format_2_store):
    assert format_2_store.verify() == [] and format_2_store.info()["method"] == "multilevel"
    dataset = xr.open_zarr(format_2_store.path)
    assert dataset.tag.values.tolist() == [f"r{i}" for i in range(1240)]
    assert dataset.model_version.values.tolist() == [0] * 1200 + [1] * 40
    np.testing.assert_array_equal(dataset.missing, np.arange(1240) % 50 == 7)
    assert dataset.in_new_group.shape == (1240,) and not dataset.in_new_group[:1080].any()
    for (batch_index, start, row_count), version in zip(CLUSTER_BATCHES, (0, 0, 1), strict=True):
        model, rows, batch_slice = (
            format_2_store.load_model(version),
            make_cluster_table(batch_index, start, row_count),
            slice(start, start + row_count),
        )
        np.testing.assert_allclose(model.transform(rows), dataset.embedding[batch_slice], atol=1e-2)
        np.testing.assert_allclose(model.novelty(rows), dataset.novelty[batch_slice], atol=1e-2)
        assert model.predict(rows).tolist() == dataset.predicted_label[batch_slice].values.tolist()


def test_format_2_store_deduplicates_appends_and_updates(format_2_store):
    initial_embedding = format_2_store.embedding[:]
    assert format_2_store.append(make_cluster_table(*CLUSTER_BATCHES[2]), batch_id="third").n_appended == 0
    assert (
        format_2_store.append(
            make_cluster_table(0, 1240, 100).assign(c=lambda table: table.c - 6)
        ).novel_fraction
        > 0.5
    )
    assert format_2_store.update().model_version == 2
    np.testing.assert_array_equal(format_2_store.embedding[:1240], initial_embedding)
    assert len(format_2_store) == 1340 and format_2_store.verify() == []


def test_format_1_is_read_in_current_format_without_writes(format_1_store, format_2_store):
    original_files, group = read_files(format_1_store.path), format_1_store.group
    assert group.attrs.settings["normalize"] == format_1_store.model.settings.normalize == "none"
    assert format_1_store.model.novelty_scale.columns.quantiles.shape[1] == 3
    assert format_1_store.model.novelty_scale.theiler_window == 0
    assert read_sample(group).in_new_group.tolist() == [False] * 40
    for entry, current_entry in zip(read_batches(group), read_batches(format_2_store.group), strict=True):
        assert entry.keys() == current_entry.keys()
        assert entry["alarm_fraction"] == entry["novel_fraction"]
    assert read_files(format_1_store.path) == original_files


def test_format_1_files_are_migrated_after_root_is_upgraded(format_1_store):
    format_1_store.append(make_sensor_table(3, 400, 10))
    assert format_1_store.group.attrs.patchfold_format == migration.FORMAT_VERSION
    assert format_1_store.append(make_sensor_table(*SENSOR_BATCHES[2]), batch_id="third").n_appended == 0
    with pytest.raises(pf.PatchfoldError, match="different rows"):
        format_1_store.append(make_sensor_table(3, 400, 10), batch_id="third")
    assert all(entry["new_group_rows"] == 0 for entry in read_batches(format_1_store.group))
    assert read_sample(format_1_store.group).in_new_group.shape == (50,)


def test_migration_leaves_current_format_unchanged(format_2_store):
    group = format_2_store.group
    assert migration.migrate_attributes(group.attrs.document) == group.attrs.document
    for version in group.attrs.models:
        state = read_model(group.location, version)
        migrated = migration.migrate_model(state)
        assert migrated.attributes == state.attributes
        np.testing.assert_equal(migrated.arrays, state.arrays)


def test_format_1_cube_keeps_its_feature_dimension_after_upgrade(format_1_store):
    attributes = format_1_store.group.attrs.with_values(grid_fingerprint="0123456789abcdef")
    assert attributes.default_feature_dim == attributes.with_current_format().default_feature_dim == -1
    assert format_1_store.group.attrs.default_feature_dim is None


def test_resume_deletes_temporary_files_of_format_1(format_1_store):
    expected_files, location = read_files(format_1_store.path), format_1_store.group.location
    write_bundle(location, "models/scan.npz", Bundle({}, {}))
    Path(format_1_store.path, f"embedding/c/0/0{migration.PARTIAL_SUFFIX}").write_bytes(b"truncated")
    with acquire_output(location, {"command": "embed"}, overwrite=False):
        assert read_files(format_1_store.path) == expected_files
