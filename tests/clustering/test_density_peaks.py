"""Clustering, tested against a reference implementation and on points with known clusters."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree
from sklearn.metrics import adjusted_rand_score

from patchfold.clustering.density_peaks import Clustering, compute_default_min_size, merge_peaks

seeds = st.integers(0, 10_000)


def fit_clustering(points, min_size=None):
    return Clustering.fit(points, len(points), min_size or compute_default_min_size(len(points)))


def run_reference_tomato(neighbors, densities, prominence):
    """Return each point's peak by Algorithm 1 of Chazal et al. 2013, which adds points by descending density."""
    peaks = {}
    for point in np.argsort(-densities):
        denser_neighbors = [
            neighbor for neighbor in neighbors[point] if densities[neighbor] > densities[point]
        ]
        peaks[point] = peaks[max(denser_neighbors, key=densities.__getitem__)] if denser_neighbors else point
        for neighbor in sorted(denser_neighbors, key=lambda neighbor: -densities[peaks[neighbor]]):
            lower, upper = sorted([peaks[point], peaks[neighbor]], key=densities.__getitem__)
            if densities[lower] - densities[point] < prominence:
                peaks = {member: upper if peak == lower else peak for member, peak in peaks.items()}
    return [peaks[point] for point in range(len(densities))]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(seeds, st.floats(0, 2))
def test_merged_peaks_match_reference_implementation(seed, prominence):
    rng = np.random.default_rng(seed)
    points, densities = rng.uniform(size=(120, 2)), rng.normal(size=120)
    distances, neighbor_indices = KDTree(points).query(points, 30)
    neighbor_indices = np.where(
        distances < 0.12, neighbor_indices, neighbor_indices[:, :1]
    )  # symmetric, as in the paper
    peaks = merge_peaks(neighbor_indices, densities, prominence, np.ones(120), 0)
    assert set(peaks) == set(run_reference_tomato(neighbor_indices, densities, prominence))


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize(
    ("n_points", "n_trials", "max_split_rate"), [(40, 200, 0.1), (300, 50, 0), (5000, 5, 0)]
)
def test_unimodal_distribution_is_split_only_in_tiny_samples(
    n_points, n_trials, max_split_rate, dimension, distribution
):
    """A sample of 40 points can have random gaps as wide as those between real clusters."""
    generators = map(np.random.default_rng, range(n_trials))
    samples = (getattr(rng, distribution)(size=(n_points, dimension)) for rng in generators)
    assert np.mean([fit_clustering(points).n_clusters != 1 for points in samples]) <= max_split_rate


@settings(max_examples=10, derandomize=True, deadline=None)
@given(seeds, st.sampled_from([1e-9, 1, 1e9]))
def test_clusters_of_different_sizes_and_variances_are_found_at_any_scale(seed, scale):
    rng, true_labels = np.random.default_rng(seed), np.repeat(range(4), [5000, 1000, 200, 100])
    centers, stds = np.array([[0, 0], [9, 0], [0, 20], [0.01, 20]]), np.array([1, 1, 1e-4, 1e-4])
    points = scale * (centers[true_labels] + stds[true_labels, None] * rng.normal(size=(len(true_labels), 2)))
    assert np.mean(fit_clustering(points).predict(points) == true_labels) > 0.995


def test_predict_handles_duplicates_outliers_and_nan():
    true_labels = np.repeat(range(3), [300, 200, 100])
    clustering = fit_clustering(np.eye(3)[true_labels, :2])
    assert clustering.predict(
        np.array([[1, 0], [0, 1], [0, 0], [0.5, 0.5], [1e30, 0], [np.nan, np.nan]])
    ).tolist() == [0, 1, 2, -1, -1, -1]


def test_predictions_are_independent_of_batching():
    points = np.random.default_rng(0).normal(size=(3000, 2)) + np.arange(3000)[:, None] % 2 * 3.5
    expected, clustering = fit_clustering(points).predict(points), fit_clustering(points)
    assert np.array_equal(
        np.concatenate([clustering.predict(batch) for batch in np.split(points, 30)]), expected
    )
    assert adjusted_rand_score(expected, np.arange(3000) % 2) > 0.9


@pytest.mark.parametrize(("min_size", "n_clusters"), [(50, 3), (400, 2), (900, 1)])
def test_cluster_below_min_size_merges_into_adjacent_cluster(min_size, n_clusters):
    true_labels = np.repeat(range(3), [1000, 300, 800])
    points = (
        np.random.default_rng(0).normal(size=(len(true_labels), 2))
        + np.array([[0, 0], [5, 0], [0, 30]])[true_labels]
    )
    labels = fit_clustering(points, min_size).predict(points)
    assert (
        labels.max() + 1 == n_clusters
        and np.mean(labels[true_labels == 1] == (2 if min_size < 300 else 0)) > 0.95
    )
