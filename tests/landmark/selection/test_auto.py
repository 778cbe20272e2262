"""The default method against known coordinates."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

from patchfold.landmark.fit import fit_rows
from patchfold.landmark.graph.adjacency import build_graph_from_edges
from patchfold.landmark.graph.shortcuts import remove_shortcuts
from patchfold.landmark.settings import Settings
from patchfold.visualization.model_summary import format_summary
from scripts.benchmarks.manifolds import SHAPES
from tests.datasets import compute_knn_recall, compute_r2, make_s_curve, make_swiss_roll


def fit_unscaled(rows, **settings):
    return fit_rows(rows, Settings(**{"scale": "none", **settings}))


@pytest.mark.parametrize(("name", "scale"), [*((name, "auto") for name in SHAPES), ("tall roll", "none")])
def test_benchmark_manifolds_reach_target_r2(name, scale):
    """Only the tall roll's features appear to have different units, so `scale="auto"` leaves the others unscaled."""
    generate, target_r2 = SHAPES[name]
    rows, true_coordinates, component_labels = generate(100_000, 7)
    embedding = fit_unscaled(rows, n_components=true_coordinates.shape[1], scale=scale).transform(rows)
    for label in range(component_labels.max() + 1):
        assert (
            compute_r2(
                embedding[component_labels == label], true_coordinates[component_labels == label]
            ).min()
            >= target_r2
        )


@pytest.mark.parametrize("seed", range(1, 6))
def test_small_swiss_roll_preserves_neighbors_and_scale(seed):
    rows, true_coordinates = make_swiss_roll(seed=seed)
    embedding = fit_unscaled(rows).transform(rows)
    assert compute_knn_recall(rows, embedding) >= 0.99
    assert np.median(pdist(embedding) / pdist(true_coordinates)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("method", "sampling"), [("isomap", "kmeans"), ("rigid", "random"), ("auto", "farthest")]
)
def test_isometric_methods_preserve_geodesic_distances(method, sampling):
    rows, true_coordinates = make_swiss_roll(20_000)
    embedding = fit_unscaled(rows, method=method, sampling=sampling).transform(rows)
    assert compute_r2(embedding, true_coordinates).min() > 0.98
    assert np.median(pdist(embedding[:500]) / pdist(true_coordinates[:500])) == pytest.approx(1, abs=0.08)


def test_sparsely_sampled_spiral_stays_connected():
    rng = np.random.default_rng(0)
    angle = 2 * np.pi * np.sqrt(rng.uniform(1, 120, (6000, 1)))
    rows = angle * np.hstack([np.cos(angle), np.sin(angle)]) + rng.normal(0, 0.3, (6000, 2))
    assert compute_r2(fit_unscaled(rows, n_components=1).transform(rows), angle**2)[0] > 0.99


def test_closed_curve_stays_closed():
    angle = np.random.default_rng(0).uniform(0, 2 * np.pi, 20_000)
    circle = np.column_stack([np.cos(angle), np.sin(angle)])
    rows = np.column_stack([circle, 0.3 * np.sin(3 * angle)]) + np.random.default_rng(1).normal(
        0, 0.02, (20_000, 3)
    )
    embedding = fit_unscaled(rows).transform(rows)
    assert compute_r2(embedding, circle).min() > 0.9
    embedded_angles = np.unwrap(np.arctan2(*(embedding - embedding.mean(axis=0))[np.argsort(angle)].T))
    assert abs(embedded_angles[-1] - embedded_angles[0]) == pytest.approx(2 * np.pi, abs=0.2)


def test_landmarks_cover_rare_cluster_but_not_outliers():
    rng = np.random.default_rng(0)
    rare_rows, outliers = rng.normal([40, 0, 0], 0.3, (25, 3)), rng.uniform([-200, 40, -200], 200, (40, 3))
    rows = np.vstack([make_swiss_roll(60_000)[0], rare_rows, outliers])
    model = fit_unscaled(rows)
    assert (cdist(model.landmarks, rare_rows).min(axis=1) < 1).sum() >= 2
    assert model.landmarks[:, 1].max() < 20
    embedding = model.transform(rows)
    rare_embedding = embedding[60_000:60_025]
    assert cdist(rare_embedding, embedding[:60_000]).min() > pdist(rare_embedding).max()


@pytest.mark.parametrize("n_components", [2, 5, 12])
def test_knn_recall_on_digits_is_at_least_that_of_pca(n_components):
    rows = scale(load_digits().data)
    model = fit_unscaled(rows, n_components=n_components)
    auto_recall = compute_knn_recall(rows, model.transform(rows))
    pca_recall = compute_knn_recall(rows, PCA(n_components).fit_transform(rows))
    assert auto_recall > (2 * pca_recall if n_components == 2 else pca_recall - 0.01)
    assert model.summary["quality"]["pca_keep_ratio"] == pytest.approx(pca_recall, abs=0.03)


def test_reported_recall_of_small_input_matches_held_out_recall():
    rows = np.random.default_rng(0).normal(size=(1600, 15))
    model = fit_unscaled(rows[:1200])
    training_embedding, new_embedding = model.transform(rows[:1200]), model.transform(rows[1200:])
    input_neighbors, embedding_neighbors = (
        np.argsort(cdist(*pair))[:, :10]
        for pair in ((rows[1200:], rows[:1200]), (new_embedding, training_embedding))
    )
    held_out_recall = (
        input_neighbors[:, :, None] == embedding_neighbors[:, None]
    ).sum() / input_neighbors.size
    assert model.summary["held_out"]
    assert model.summary["quality"]["keep_ratio"] == pytest.approx(held_out_recall, abs=0.04)


@pytest.mark.parametrize("n_rows", [600, 30_000])
def test_winner_settings_reproduce_embedding(n_rows):
    rows = make_swiss_roll(n_rows, noise=0.4)[0]
    model = fit_unscaled(rows)
    winner = {
        name: model.summary["winner"][name] for name in ("method", "n_landmarks", "n_neighbors", "options")
    }
    np.testing.assert_allclose(fit_unscaled(rows, **winner).transform(rows), model.transform(rows), atol=0.01)


def test_isometric_layout_uses_requested_n_landmarks():
    rows, true_coordinates = make_swiss_roll(40_000)
    model = fit_unscaled(rows, n_landmarks=9000)
    assert len(model.coordinates) > 8500
    assert compute_r2(model.transform(rows), true_coordinates).min() > 0.99


@pytest.mark.parametrize("n_rows", [4, 5, 9, 14, 24, 40, 101])
@pytest.mark.parametrize("n_components", [1, 2])
def test_small_linear_input_preserves_distances(n_rows, n_components):
    true_coordinates = np.random.default_rng(n_rows).normal(size=(n_rows, n_components))
    rows = true_coordinates @ np.linalg.qr(np.random.default_rng(0).normal(size=(5, n_components)))[0].T
    model = fit_unscaled(rows, n_components=n_components)
    np.testing.assert_allclose(pdist(model.transform(rows)), pdist(true_coordinates), atol=1e-3)
    assert model.summary["quality"]["keep_ratio"] == 1


def test_summary_reports_held_out_quality_metrics():
    rows = make_swiss_roll(30_000, noise=0.05)[0]
    model, new_rows = fit_unscaled(rows), make_swiss_roll(3000, seed=9, noise=0.05)[0]
    summary = model.summary
    assert summary["held_out"]
    assert summary["quality"]["keep_ratio"] == pytest.approx(
        compute_knn_recall(new_rows, model.transform(new_rows)), abs=0.01
    )
    assert summary["quality"]["trustworthiness"] > 0.999 > summary["quality"]["pca_trustworthiness"]
    assert summary["intrinsic_dimension"] == pytest.approx(2, abs=0.2)
    text = "\n".join(format_summary(summary, all_metrics=True))
    assert all(
        word in text for word in ("chosen by auto", "held-out", "PCA", "continuity", "round trip error")
    )


def test_pca_step_preserves_manifold_and_residual_counts_as_novelty():
    rng = np.random.default_rng(0)
    rows, true_coordinates = make_swiss_roll(8000)
    basis = np.linalg.qr(rng.normal(size=(1500, 4)))[0].T
    high_dimensional_rows = (rows @ basis[:3] + 0.01 * rng.normal(size=(8000, 1500))).astype(np.float32)
    model = fit_unscaled(high_dimensional_rows, pca=3)
    assert compute_r2(model.transform(high_dimensional_rows), true_coordinates).min() > 0.99
    assert np.mean(model.novelty(high_dimensional_rows) > 1) < 0.03
    assert model.novelty(high_dimensional_rows[:20] + 10 * basis[3]).min() > 1


def test_inverse_transform_reconstructs_new_rows():
    model, new_rows = fit_unscaled(make_swiss_roll()[0], scale="standard"), make_swiss_roll(200, seed=7)[0]
    reconstructed = model.inverse_transform(model.transform(new_rows))
    assert np.median(np.linalg.norm(reconstructed - new_rows, axis=1)) < 0.2


@pytest.mark.parametrize("n_rows", [500, 4000])
def test_denoising_recovers_manifold_in_high_dimensional_noise(n_rows):
    clean_rows, true_coordinates = make_s_curve(n_rows)
    rng = np.random.default_rng(0)
    rows = clean_rows @ np.linalg.qr(rng.standard_normal((1000, 3)))[0].T + 0.07 * rng.standard_normal(
        (n_rows, 1000)
    )
    model = fit_unscaled(rows)
    assert compute_r2(model.transform(rows), true_coordinates).min() > 0.95
    assert any(candidate["options"].get("denoise") for candidate in model.fit_metadata["candidates"])


def test_shortcut_removal_keeps_path_graph_intact():
    sources = np.arange(30)
    path_graph = build_graph_from_edges(np.arange(31.0)[:, None], sources, sources + 1)
    assert remove_shortcuts(path_graph, np.random.default_rng(0)).nnz == path_graph.nnz


@pytest.mark.parametrize(("method", "n_components"), [("auto", 6), ("rigid", 20)])
def test_high_dimensional_manifold_unfolds_in_bounded_memory(method, n_components):
    true_coordinates = np.random.default_rng(0).uniform(size=(800, n_components))
    rows = np.column_stack([true_coordinates, 0.3 * np.sin(3 * true_coordinates[:, 0])])
    fit_unscaled(rows[:60], method=method, n_components=n_components)
    tracemalloc.start()
    model = fit_unscaled(rows, method=method, n_components=n_components)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert compute_r2(model.transform(rows), true_coordinates).min() > 0.95
    assert peak_bytes < 100e6


def test_knn_recall_increases_with_n_components_and_exceeds_pca():
    rows, recalls = load_digits().data[:900], []
    for n_components in (6, 8, 14):
        recalls.append(
            compute_knn_recall(rows, fit_unscaled(rows, n_components=n_components).transform(rows))
        )
        assert recalls[-1] > compute_knn_recall(rows, PCA(n_components).fit_transform(rows)) + 0.05
    assert recalls == sorted(recalls)
