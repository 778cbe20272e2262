"""The default method on data that is not a low-dimensional manifold, through the estimator and the store."""

from functools import cache

import numpy as np
import openTSNE
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from sklearn.cluster import DBSCAN
from sklearn.datasets import load_sample_image
from sklearn.metrics import adjusted_rand_score

import patchfold as pf
from scripts.benchmarks.datasets import extract_patches, generate_clusters

ROWS, LABELS = generate_clusters(9000, n_features=20, n_clusters=40)
NEW_ROWS, NEW_LABELS = generate_clusters(1000, n_features=20, n_clusters=40, seed=1)


@cache
def fit_cached_estimator(n_components=2):
    return pf.LandmarkEmbedding(n_components).fit(ROWS)


def compute_query_recall(rows, embedding, queries, query_embedding, n_self_matches):
    """Return the 10-NN recall of `queries` among `rows`. `n_self_matches` is 1 if the queries are rows, or else 0."""
    input_neighbors, embedding_neighbors = (
        np.argsort(cdist(*pair))[:, n_self_matches : n_self_matches + 10]
        for pair in ((queries, rows), (query_embedding, embedding))
    )
    return (input_neighbors[:, :, None] == embedding_neighbors[:, None]).sum() / input_neighbors.size


@pytest.mark.parametrize("n_components", [2, 3])
def test_knn_recall_is_within_5_percent_of_opentsne(n_components):
    """Compare with plain t-SNE, which optimizes neighborhoods alone.

    The margin allows for the recall that `multilevel` trades for cluster separation and global distances, through
    its final exaggeration and anchor penalty.
    """
    # 250 steps bring the reference within about 3% of its recall at convergence.
    reference = openTSNE.TSNE(
        n_components,
        early_exaggeration_iter=50,
        n_iter=200,
        theta=0.8,
        negative_gradient_method="bh",
        neighbors="exact",
        random_state=0,
    ).fit(ROWS)
    actual_recall, reference_recall = (
        compute_query_recall(ROWS, embedding, ROWS[:2000], embedding[:2000], 1)
        for embedding in (fit_cached_estimator(n_components).embedding_, np.array(reference))
    )
    assert actual_recall > 0.95 * reference_recall


@pytest.mark.parametrize("n_components", [2, 3])
def test_embedding_separates_clusters_and_preserves_global_distances(n_components):
    embedding = fit_cached_estimator(n_components).embedding_
    assert fit_cached_estimator(n_components).summary_["method"] == "multilevel"
    eps = 4 * np.median(KDTree(embedding).query(embedding, 11)[0][:, -1])
    assert adjusted_rand_score(LABELS, DBSCAN(eps).fit_predict(embedding)) > 0.95
    assert spearmanr(pdist(ROWS[:400]), pdist(embedding[:400])).statistic > 0.5


def test_fine_level_improves_knn_recall_on_image_patches():
    rows = extract_patches(load_sample_image("china.jpg")[::2, ::2], 3)[::7].astype(float)
    fine, coarse = (
        pf.LandmarkEmbedding(n_landmarks=n_landmarks).fit_transform(rows) for n_landmarks in (None, 500)
    )
    recalls = [
        compute_query_recall(rows, embedding, rows[::30], embedding[::30], 1) for embedding in (fine, coarse)
    ]
    assert recalls[0] > max(0.45, 1.5 * recalls[1])


def test_reported_knn_recall_matches_held_out_recall():
    model, new_embedding = fit_cached_estimator(), fit_cached_estimator().transform(NEW_ROWS)
    assert np.array_equal(LABELS[KDTree(model.embedding_).query(new_embedding)[1]], NEW_LABELS)
    assert model.summary_["held_out"]
    held_out_recall = compute_query_recall(ROWS, model.embedding_, NEW_ROWS, new_embedding, 0)
    assert model.summary_["quality"]["fine_keep_ratio"] == pytest.approx(held_out_recall, abs=0.05)


def test_transform_is_continuous_at_landmarks():
    displacement = (
        fit_cached_estimator().transform(ROWS[:500] + 1e-4) - fit_cached_estimator().embedding_[:500]
    )
    assert np.abs(displacement).max() < 1e-4 * fit_cached_estimator().embedding_.std()


def test_transform_of_noise_does_not_collapse():
    rows = np.random.default_rng(0).random((1000, 128))
    model = pf.LandmarkEmbedding().fit(rows[:500])
    assert model.transform(rows[500:]).std() > 0.7 * model.embedding_.std()


def test_inverse_transform_returns_row_of_same_cluster():
    reconstructed = fit_cached_estimator().inverse_transform(fit_cached_estimator().transform(NEW_ROWS))
    assert np.mean(LABELS[KDTree(ROWS).query(reconstructed)[1]] == NEW_LABELS) > 0.98


def test_store_embedding_equals_estimator_embedding(tmp_path):
    store = pf.embed(ROWS, tmp_path / "map.zarr", workers=1, memory="20MB")
    assert np.array_equal(store.embedding[:], fit_cached_estimator().embedding_)
    assert np.array_equal(
        pf.open(store.path).model.transform(NEW_ROWS[::-3]), fit_cached_estimator().transform(NEW_ROWS)[::-3]
    )


def test_cosine_metric_ignores_row_norms():
    rescaled_rows = ROWS[:4000] * np.random.default_rng(0).uniform(0.1, 10, (4000, 1))
    embedding = pf.LandmarkEmbedding(metric="cosine", scale="none").fit_transform(rescaled_rows)
    assert np.mean(LABELS[KDTree(embedding).query(embedding, 2)[1][:, 1]] == LABELS[:4000]) > 0.99


def test_landmarks_cover_unsampled_clusters_but_not_outliers(monkeypatch, tmp_path):
    monkeypatch.setattr("patchfold.landmark.preprocessing.sample.ROWS_PER_LANDMARK", 2)
    rng, rows = np.random.default_rng(0), generate_clusters(120_000, n_features=10, n_clusters=5).rows
    rare_indices = rng.permutation(len(rows))[:100].reshape(5, 20)
    rows[rare_indices[:4]] = 4 * rng.normal(size=(4, 1, 10)) + 0.3 * rng.normal(size=(4, 20, 10))
    rows[rare_indices[4]] = 8 * rng.normal(size=(20, 10))
    store = pf.embed(rows, tmp_path / "map.zarr", memory="20MB", scale="center")
    embedding = store.embedding[:]
    for cluster_indices in rare_indices[:4]:
        assert np.isin(KDTree(embedding).query(embedding[cluster_indices], 15)[1], cluster_indices).all()
    assert np.count_nonzero(cdist(rows[rare_indices[4]], store.model.landmarks).min(axis=1) < 0.01) <= 3
    assert np.array_equal(pf.LandmarkEmbedding(scale="center").fit_transform(rows), embedding)


@pytest.mark.parametrize("n_distinct", [7, 12])
def test_equidistant_rows_stay_separated(n_distinct):
    distances = pdist(
        pf.LandmarkEmbedding()
        .fit(np.eye(n_distinct)[np.arange(3000) % n_distinct])
        .transform(np.eye(n_distinct))
    )
    assert distances.min() > 0.1 * distances.max()


@pytest.mark.parametrize(("n_rows", "n_features"), [(2000, 1000), (4000, 300)])
def test_linearly_separable_clusters_stay_separated_in_high_dimensional_noise(n_rows, n_features):
    labels = np.arange(n_rows) % 2
    rows = np.random.default_rng(0).random((n_rows, n_features)) < np.where(labels, 0.2, 0.1)[:, None]
    embedding = pf.LandmarkEmbedding(pca=0).fit_transform(rows)
    assert np.mean(labels[KDTree(embedding).query(embedding, 11)[1][:, 1:]] == labels[:, None]) > 0.95


def test_small_cluster_stays_separated_with_explicit_n_landmarks():
    rows = generate_clusters(40_000, n_features=10, n_clusters=5).rows
    rows[:12] = 9 + 0.3 * np.random.default_rng(0).normal(size=(12, 10))
    embedding = pf.LandmarkEmbedding(n_landmarks=3000, scale="center").fit_transform(rows)
    assert (KDTree(embedding).query(embedding[:12], 10)[1] < 12).all()
