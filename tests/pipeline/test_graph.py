import json
import tracemalloc

import numpy as np
import pytest
import xarray
import zarr
from click.testing import CliRunner
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

import patchfold as pf
from patchfold.cli import main
from patchfold.landmark.graph.partition import Partition, merge_neighbors
from tests.datasets import make_swiss_roll


def read_graph(path):
    group = zarr.open_group(path, mode="r")
    return group["indices"][:], group["distances"][:], group["status"][:]


def assert_well_formed(indices, distances):
    assert indices.min() >= 0 and not np.any(indices == np.arange(len(indices))[:, None])
    assert np.all(np.diff(np.sort(indices)) > 0) and np.all(np.diff(distances) >= 0)


@pytest.mark.parametrize("n_features", [3, 10])
def test_partitioned_graph_recall_matches_reported_recall(tmp_path, n_features):
    rows = np.random.default_rng(n_features).standard_normal((12_000, n_features))
    rows = rows[np.argsort(rows[:, 0])]
    info = pf.graph(rows, tmp_path / "g.zarr", n_neighbors=10, scale="none", memory="15MB")
    indices, distances, _ = read_graph(tmp_path / "g.zarr")
    exact_indices = KDTree(rows).query(rows, 11)[1][:, 1:]
    recall = (indices[:, :, None] == exact_indices[:, None, :]).any(axis=2).mean()
    assert info["parts"] > 4 and recall > 0.97 and info["recall"] == pytest.approx(recall, abs=0.01)
    assert_well_formed(indices, distances)
    np.testing.assert_allclose(distances, np.linalg.norm(rows[indices] - rows[:, None], axis=2), rtol=1e-3)


@pytest.mark.parametrize(
    ("metric", "name"), [("cosine",) * 2, ("correlation",) * 2, ("manhattan", "cityblock")]
)
def test_distances_match_scipy(tmp_path, metric, name):
    rows = np.random.default_rng(0).standard_normal((300, 6)) + 1
    assert pf.graph(rows, tmp_path / "g.zarr", n_neighbors=4, metric=metric, scale="none")["recall"] == 1
    np.testing.assert_allclose(
        read_graph(tmp_path / "g.zarr")[1], np.sort(cdist(rows, rows, name))[:, 1:5], atol=1e-5
    )


def test_rows_without_data_are_excluded_from_graph(tmp_path):
    rows = make_swiss_roll(3000)[0]
    rows[:1200], rows[2000, 1] = np.nan, np.inf
    info = pf.graph(rows, tmp_path / "g.zarr", n_neighbors=1, memory="3MB")
    indices, distances, status = read_graph(tmp_path / "g.zarr")
    invalid_mask = ~np.isfinite(rows).all(axis=1)
    assert info["no_data_rows"] == 1201 and np.array_equal(status, 1 + invalid_mask)
    assert np.all(indices[invalid_mask] == -1) and np.isnan(distances[invalid_mask]).all()
    assert indices[~invalid_mask].min() >= 0 and not invalid_mask[indices[~invalid_mask]].any()


def test_graph_handles_many_duplicates_and_small_distant_cluster(tmp_path):
    rows = np.concatenate([np.zeros((3000, 3)), make_swiss_roll(2000)[0], 500 + make_swiss_roll(6)[0]])
    info = pf.graph(rows, tmp_path / "g.zarr", scale="none", memory="4MB")
    indices, distances, _ = read_graph(tmp_path / "g.zarr")
    assert_well_formed(indices, distances)
    assert info["recall"] > 0.97 and not distances[:3000].any() and np.all(indices[-6:, :5] >= 5000)


def test_graph_command_resumes_rejects_other_settings_and_overwrites(tmp_path):
    np.save(tmp_path / "rows.npy", make_swiss_roll()[0])
    output_path = tmp_path / "g.zarr"

    def run_graph(*flags):
        return CliRunner().invoke(main, ["graph", str(tmp_path / "rows.npy"), "-o", str(output_path), *flags])

    assert json.loads(run_graph("--json").stdout)["recall"] == 1
    original_indices = read_graph(output_path)[0]
    assert dict(xarray.open_zarr(output_path).sizes) == {"row": 600, "neighbor": 15}
    assert "nothing to do" in run_graph().stderr
    (output_path / "indices/c/0/0").unlink()
    assert run_graph().exit_code == 0 and np.array_equal(read_graph(output_path)[0], original_indices)
    assert "n_neighbors was 15 and is now 5" in run_graph("-k", "5").stderr
    assert run_graph("-k", "5", "--overwrite").exit_code == 0 and np.array_equal(
        read_graph(output_path)[0], original_indices[:, :5]
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.zarr", "rows.npy"]
    assert not (output_path / "status/.work").exists()
    with pytest.raises(pf.PatchfoldError, match=r"holds a \w+ graph"):
        pf.open(output_path)


def test_invalid_requests_write_nothing(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    with pytest.raises(pf.PatchfoldError, match="not a patchfold store"):
        pf.graph(make_swiss_roll()[0], tmp_path / "mine", overwrite=True)
    rows = make_swiss_roll(40)[0]
    rows[10:] = np.nan
    with pytest.raises(pf.PatchfoldError, match="15 neighbors need more than the 10 rows"):
        pf.graph(rows, tmp_path / "g.zarr")
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "notes.txt"]


def test_partition_beyond_memory_raises():
    with pytest.raises(pf.PatchfoldError, match="Raise `memory`"):
        Partition.from_sample(make_swiss_roll()[0].astype(np.float32), 10**9, 1000, 15, "euclidean", 0)


@pytest.mark.parametrize("seed", range(5))
def test_merge_keeps_nearest_distinct_neighbors(seed):
    rng = np.random.default_rng(seed)
    distance_table, rows = rng.integers(0, 6, (4, 20)).astype(np.float32), np.repeat(np.arange(4), 3)
    candidates = np.array([rng.permutation(20)[:5] for _ in rows])
    neighbor_indices, squared_distances = np.full((4, 5), -1), np.full((4, 5), np.inf, np.float32)
    merge_neighbors(
        rows, candidates, distance_table[rows[:, None], candidates], neighbor_indices, squared_distances
    )
    for row in range(4):
        assert (
            neighbor_indices[row].tolist()
            == sorted(set(candidates[rows == row].ravel()), key=lambda j: (distance_table[row, j], j))[:5]
        )


def test_graph_on_wide_rows_stays_within_memory(tmp_path):
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal((12_000, 3)) @ rng.standard_normal((3, 500))).astype(np.float32)
    pf.graph(rows[:3000], tmp_path / "warm.zarr", memory="20MB")  # so that no import is counted
    tracemalloc.start()
    try:
        info = pf.graph(rows, tmp_path / "g.zarr", memory="20MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes and info["recall"] > 0.95


def test_rows_with_missing_values_keep_their_neighbors(tmp_path):
    rng = np.random.default_rng(0)
    complete_rows = rng.normal(size=(1500, 3)) @ rng.normal(size=(3, 40))
    rows = np.where(rng.random(complete_rows.shape) < 0.05, np.nan, complete_rows)
    rows[7] = np.nan
    pf.graph(rows, tmp_path / "g", n_neighbors=5, scale="center")
    indices, exact_indices = (
        zarr.open_array(tmp_path / "g/indices")[:],
        KDTree(complete_rows).query(complete_rows, 6)[1][:, 1:],
    )
    assert zarr.open_group(tmp_path / "g").attrs["no_data_rows"] == 1 and (indices[7] == -1).all()
    assert (indices[:, :, None] == exact_indices[:, None, :]).any(axis=2).mean() > 0.95


def test_parts_respect_index_size_limit(tmp_path, monkeypatch):
    for module in ("pipeline.graph", "landmark.neighbors.index"):
        monkeypatch.setattr(f"patchfold.{module}.MAX_POINTS", 4000)
    monkeypatch.setattr(
        "patchfold.pipeline.graph._SAMPLE_MEMORY_FRACTION", 0
    )  # a real sample is always below the limit
    rows = np.random.default_rng(0).random((9000, 3))
    pf.graph(rows, tmp_path / "g", n_neighbors=5, memory="16GB")
    summary = zarr.open_group(tmp_path / "g").attrs["summary"]
    assert summary["parts"] > 2 and summary["recall"] > 0.97


@pytest.mark.parametrize(
    ("n_features", "search", "is_split"), [(2, "auto", True), (2, "exact", False), (12, "auto", False)]
)
def test_small_parts_are_used_only_without_recall_loss(tmp_path, monkeypatch, n_features, search, is_split):
    monkeypatch.setattr("patchfold.pipeline.graph._SMALL_PART_ROWS", 2000)
    summary = pf.graph(np.random.default_rng(0).random((6000, n_features)), tmp_path / "g", search=search)
    assert (summary["parts"] > 1) == is_split and summary["recall"] > 0.995
