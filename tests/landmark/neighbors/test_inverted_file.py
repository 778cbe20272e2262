"""The inverted file, against brute-force distances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from patchfold import PatchfoldError
from patchfold.landmark.neighbors import NeighborIndex, NeighborSearch
from patchfold.landmark.neighbors.index import MAX_POINTS, search_brute_force
from patchfold.landmark.neighbors.inverted_file import InvertedFile
from patchfold.landmark.numerics.threads import use_threads


def make_anisotropic_rows(n_rows, n_features, seed=0):
    """Return randomly rotated Gaussian rows whose standard deviation along axis i is 1 / i."""
    rotation = np.linalg.qr(np.random.default_rng(9).normal(size=(n_features, n_features)))[0]
    return (
        np.random.default_rng(seed).normal(size=(n_rows, n_features))
        / np.arange(1, n_features + 1)
        @ rotation
    ).astype(np.float32)


@pytest.mark.parametrize("n_features", [3, 40, 200])
@pytest.mark.parametrize("target_recall", [0.9, 0.985])
@use_threads(1)
def test_mean_recall_on_new_rows_matches_target(n_features, target_recall):
    """Allow three standard errors of the mean over eight data sets: a recall of 0.981 for 0.985, and 0.875 for 0.9.

    The margin is calibrated on 128 points, so one index's miss rate has a standard deviation of up to a quarter of
    `1 - target_recall` (measured over 12 data sets of each width, whose mean recalls all reached their targets).
    """
    miss_rates = []
    for seed in range(0, 16, 2):
        points, rows = (
            make_anisotropic_rows(6000, n_features, seed),
            make_anisotropic_rows(500, n_features, seed + 1),
        )
        kth_squared_distances = np.partition(cdist(rows, points, "sqeuclidean"), 9)[:, 9:10]
        squared_distances = InvertedFile.build(points, 10, target_recall).query(rows, 10)[1]
        miss_rates.append(np.mean(squared_distances > kth_squared_distances * 1.0001))
    assert np.mean(miss_rates) < 1.25 * (1 - target_recall)


@pytest.mark.parametrize("n_features", [3, 40, 200])
@pytest.mark.parametrize("target_recall", [0.9, 0.985])
def test_distances_are_true_and_results_independent_of_batch(n_features, target_recall):
    points, rows = make_anisotropic_rows(6000, n_features), make_anisotropic_rows(500, n_features, 1)
    index = InvertedFile.build(points, 10, target_recall)
    indices, squared_distances = index.query(rows, 10)
    np.testing.assert_allclose(
        squared_distances, np.take_along_axis(cdist(rows, points, "sqeuclidean"), indices, 1), rtol=1e-4
    )
    assert np.array_equal(index.query(rows[::-7], 10)[0], indices[::-7])
    assert (index.axes is not None) == (n_features == 200)


@given(st.integers(0, 99), st.integers(1, 300), st.sampled_from([2, 20]))
def test_neighbors_are_distinct_and_sorted_with_ties_and_distant_queries(seed, k, n_features):
    rng = np.random.default_rng(seed)
    points = rng.integers(0, 4, (1100, n_features)).astype(np.float32)
    indices, squared_distances = InvertedFile.build(points, 4, 0.9).query(
        rng.normal(size=(40, n_features)) * 10 ** rng.uniform(0, 6), k
    )
    assert all(len(set(row)) == k for row in indices) and np.isfinite(squared_distances).all()
    assert (np.diff(squared_distances) >= 0).all()


def test_query_uses_stored_graph_and_finds_added_points():
    points, rows = make_anisotropic_rows(3000, 60), make_anisotropic_rows(50, 60, 1)
    index, graph_indices, _ = NeighborSearch().build_index_and_graph(points, 8)
    indices = index.query(np.vstack([rows, points[:50]]), 9)[0]
    assert np.array_equal(indices[:50], index.query(rows, 9)[0])
    assert np.array_equal(indices[50:], np.column_stack([np.arange(50), graph_indices[:50]]))
    assert np.array_equal(index.with_added_points(rows).query(rows, 1)[0][:, 0], 3000 + np.arange(50))


def test_brute_force_search_is_exact_across_blocks():
    points, rows = make_anisotropic_rows(8200, 5), make_anisotropic_rows(40, 5, 1)
    assert np.array_equal(search_brute_force(rows, points, 12)[0], np.argsort(cdist(rows, points))[:, :12])


def test_index_rejects_more_than_max_points():
    with pytest.raises(PatchfoldError, match="at most"):
        NeighborIndex.from_points(np.zeros((MAX_POINTS + 1, 1), np.float32))


def test_padding_lanes_hold_finite_distances():
    assert np.isfinite(
        InvertedFile.build(make_anisotropic_rows(2000, 5), 4, 0.9)
        .query_tiles(make_anisotropic_rows(3, 5, 1), 4)
        .squared_distances
    ).all()
