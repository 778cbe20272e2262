"""Clusters of a store against known classes, and the virtual column `group`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import adjusted_mutual_info_score

import patchfold as pf
from patchfold.cli import main
from tests.pipeline.reporting.topics import TOPIC_SIZES, make_topic_rows


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_clusters_report_label_keywords_and_marker_features(topic_store, topic_rows):
    clusters, cluster_labels = topic_store.groups(), topic_store["group"][:]
    assert [cluster.label for cluster in clusters] == list(TOPIC_SIZES)
    assert [cluster.size for cluster in clusters] == np.bincount(cluster_labels[cluster_labels >= 0]).tolist()
    assert (
        clusters.ungrouped == np.sum(cluster_labels < 0) < 5
        and adjusted_mutual_info_score(topic_rows["kind"], cluster_labels) > 0.98
    )
    for cluster in clusters:
        marker, in_cluster = cluster.features[0], topic_rows["kind"] == cluster.label
        assert (cluster.name, cluster.words, cluster.label_share) == (cluster.label, [cluster.label], 1)
        assert marker.feature == f"is_{cluster.label}" and marker.effect > 1
        assert marker.mean == pytest.approx(topic_rows[marker.feature][in_cluster].mean(), abs=0.1)
        assert marker.mean_elsewhere == pytest.approx(topic_rows[marker.feature][~in_cluster].mean(), abs=0.1)


def test_default_clusters_match_digit_classes(tmp_path):
    rows, digits = load_digits(return_X_y=True)
    assert adjusted_mutual_info_score(digits, pf.embed(rows, tmp_path / "digits.zarr")["group"][:]) > 0.85


def test_groups_command_prints_table_or_json(topic_store):
    lines = run_cli("groups", topic_store.path).stdout.splitlines()
    assert lines[1].split()[0] == "0" and "birds (100%)" in lines[1] and "is_birds ↑" in lines[1]
    document = json.loads(run_cli("groups", topic_store.path, "--json").stdout)
    assert document["column"] == "group" and document["groups"][3]["features"][0]["feature"] == "is_rivers"
    assert "<td>birds</td>" in topic_store.groups()._repr_html_()


def test_group_column_uses_recorded_min_size(writable_topic_store, tmp_path):
    initial_labels = writable_topic_store["group"][:]
    assert run_cli("groups", writable_topic_store.path, "--min-size", 250).exit_code == 0
    np.testing.assert_array_equal(
        writable_topic_store["group"][:], np.where(initial_labels < 2, initial_labels, -1)
    )
    writable_topic_store.export(tmp_path / "groups.csv", columns=["row", "group"])
    np.testing.assert_array_equal(
        pd.read_csv(tmp_path / "groups.csv")["group"], writable_topic_store["group"][:]
    )
    assert len(writable_topic_store.groups()) == 2 and len(writable_topic_store.groups(min_size="auto")) == 4
    assert not writable_topic_store.verify()


def test_appended_rows_join_existing_clusters_unless_outliers(writable_topic_store):
    initial_labels = writable_topic_store["group"][:]
    similar_rows = make_topic_rows({"cheeses": 50}, seed=1)
    writable_topic_store.append(similar_rows)
    writable_topic_store.append(make_topic_rows({"birds": 5}, seed=2).assign(is_cheeses=-6.0, is_rivers=9.0))
    labels = writable_topic_store["group"][:]
    np.testing.assert_array_equal(labels[:1000], initial_labels)
    assert np.mean(labels[1000:1050] == 2) > 0.95 and set(labels[1050:]) == {-1}


def test_region_added_by_update_gets_next_cluster_number(embed, tmp_path):
    rows, true_labels = make_blobs(
        [300, 200, 400], centers=[[0, 0], [10, 0], [5, 30]], cluster_std=0.5, shuffle=False, random_state=0
    )
    store = embed(rows[:500], tmp_path / "store.zarr", method="auto")
    store.append(rows[500:700])
    store.update()
    store.append(rows[700:])
    cluster_labels = store["group"][:]
    assert (
        np.mean(cluster_labels[:500] == true_labels[:500]) > 0.98
        and np.mean(cluster_labels[700:] == 2) > 0.95
    )


def test_format_1_store_is_clustered_without_modification(tmp_path):
    path = shutil.copytree(Path(__file__).parents[2] / "fixtures/format-1.zarr", tmp_path / "old.zarr")
    root_metadata, store = (path / "zarr.json").read_bytes(), pf.open(path)
    clusters = store.groups()
    assert store["group"].shape == (len(store),) and store.explore().shown == np.sum(store.status[:] == 1)
    assert sum(cluster.size for cluster in clusters) + clusters.ungrouped == np.sum(store.status[:] == 1)
    assert (path / "zarr.json").read_bytes() == root_metadata


def test_store_without_model_has_same_clusters_but_no_markers(topic_store, tmp_path):
    topic_store.export(tmp_path / "bare.zarr")
    exported = pf.open(tmp_path / "bare.zarr")
    np.testing.assert_array_equal(exported["group"][:], topic_store["group"][:])
    assert [(cluster.name, cluster.features) for cluster in exported.groups()] == [
        (name, []) for name in TOPIC_SIZES
    ]


def test_input_column_named_group_is_not_shadowed(embed, topic_rows, tmp_path):
    store = embed(topic_rows.iloc[:, :5].rename(columns={"kind": "group"}), tmp_path / "store.zarr")
    assert store["group"][:].tolist() == topic_rows["kind"].tolist() and store.groups().column == "map_group"
    assert adjusted_mutual_info_score(topic_rows["kind"], store["map_group"][:]) > 0.98


@pytest.mark.parametrize("n_components", [1, 3, 12])
def test_unlabeled_rows_are_clustered_for_any_n_components(embed, tmp_path, n_components):
    rows, true_labels = make_blobs(600, centers=np.outer([0, 9, 18], np.ones(12)), random_state=0)
    store = embed(rows, tmp_path / "store.zarr", n_components=n_components)
    assert adjusted_mutual_info_score(true_labels, store["group"][:]) > 0.98
    assert [(cluster.name, cluster.label) for cluster in store.groups()] == [
        (f"group {number}", None) for number in range(3)
    ]


def test_cube_group_column_has_cube_shape(embed, scene, tmp_path):
    store = embed(scene + 20 * (scene["x"] > 10), tmp_path / "halves.zarr")
    expected = np.where(np.isnan(scene.values[..., 0]), -1, scene["x"].values > 10)
    assert store["group"].shape == expected.shape and np.mean(store["group"][:] == expected) > 0.99


def test_uniform_embedding_reports_no_clusters(embed, tmp_path):
    store = embed(np.random.default_rng(0).uniform(size=(2000, 2)), tmp_path / "even.zarr", y=["all"] * 2000)
    assert (
        run_cli("groups", store.path).stdout == "The embedding has no separate groups of 18 rows or more.\n"
    )
    assert set(store["group"][:]) == {-1} and store.explore(color="group").shown == 2000
    assert not store.plot(color="group", names=True).axes[0].texts


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_message"),
    [
        ("--min-size 1", 2, "--min-size must be an integer of at least 2"),
        ("--min-size 0.5", 2, "or auto"),
        ("--text when", 1, "'title'"),
    ],
)
def test_invalid_groups_options_give_one_line_error(topic_store, arguments, exit_code, expected_message):
    result = run_cli("groups", topic_store.path, *arguments.split())
    assert (result.exit_code, result.stderr.count("\n")) == (
        exit_code,
        1,
    ) and expected_message in result.stderr


def test_cluster_label_ignores_unlabeled_rows(embed, topic_rows, tmp_path):
    labels = np.where(topic_rows.index % 10, -1, topic_rows["kind"].map(TOPIC_SIZES))
    store = embed(topic_rows.iloc[:, :4], tmp_path / "store.zarr", y=np.where(labels == 100, -1, labels))
    observed = [(cluster.label, cluster.label_share) for cluster in store.groups()]
    assert observed == [(400, 1), (300, 1), (200, 1), (None, 0)]
