"""Non-Euclidean metrics, the choice of a back end, and the validation of pynndescent's results."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from patchfold.errors import PatchfoldError, UsageError
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import NeighborSearch, find_exact_neighbors, nndescent
from patchfold.landmark.neighbors.metrics import METRICS, compute_squared_metric_distances, is_euclidean
from patchfold.landmark.settings import Settings
from tests.datasets import compute_r2, make_swiss_roll

NON_EUCLIDEAN_METRICS = [name for name in METRICS if not is_euclidean(name)]


def make_counts(n_rows, seed=0, n_features=24):
    """Return counts with many zeros and ties that vary over a 2-D manifold, and the coordinates on it."""
    rng = np.random.default_rng(seed)
    feature_centers, latent_coordinates = (
        np.random.default_rng(9).random((n_features, 2)),
        rng.random((n_rows, 2)),
    )
    return rng.poisson(9 * np.exp(-12 * cdist(latent_coordinates, feature_centers, "sqeuclidean"))).astype(
        np.float32
    ), latent_coordinates


def compute_reference_distances(metric, rows, points):
    if metric == "hellinger":
        return cdist(*(np.sqrt(values / values.sum(axis=1)[:, None]) for values in (rows, points))) / 2**0.5
    if metric == "spearmanr":
        from scipy.stats import spearmanr

        return 1 - spearmanr(rows, points, axis=1).statistic[: len(rows), len(rows) :]
    if metric in ("jaccard", "dice", "matching", "rogerstanimoto", "sokalsneath"):
        rows, points = rows != 0, points != 0
    return cdist(rows, points, {"manhattan": "cityblock", "matching": "hamming"}.get(metric, metric))


@pytest.mark.parametrize("metric", NON_EUCLIDEAN_METRICS)
def test_metric_matches_reference(metric):
    rows, points = make_counts(40)[0], make_counts(60, 1)[0]
    expected = compute_reference_distances(metric, rows, points)
    np.testing.assert_allclose(
        np.sqrt(compute_squared_metric_distances(metric, rows, points)), expected, atol=1e-5, rtol=1e-5
    )
    indices, squared_distances = find_exact_neighbors(metric, rows, points, 5)
    np.testing.assert_allclose(np.sqrt(squared_distances), np.sort(expected)[:, :5], atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(
        np.take_along_axis(expected, indices, 1), np.sqrt(squared_distances), atol=1e-5, rtol=1e-5
    )


def test_ties_are_broken_by_lower_index():
    rows = make_counts(300)[0]
    expected = np.argsort(compute_reference_distances("hamming", rows, rows), kind="stable")[:, :7]
    assert np.array_equal(find_exact_neighbors("hamming", rows, rows, 7)[0], expected)


@pytest.mark.parametrize("metric", ["manhattan", "jaccard", "hellinger"])
def test_metric_index_finds_neighbors_independently_of_batch(metric):
    rows, new_rows = make_counts(6000)[0], make_counts(500, 1)[0]
    index = NeighborSearch(metric).build_index(rows[:600], rows[600:], 8)
    indices, squared_distances = index.query(new_rows, 8)
    distances = compute_reference_distances(metric, new_rows, rows[:600])
    assert index.candidate_lists.size
    assert np.mean(np.take_along_axis(distances, indices, 1) <= np.sort(distances)[:, 7:8] + 1e-6) > 0.97
    np.testing.assert_allclose(
        squared_distances, np.take_along_axis(cdist(new_rows, rows[:600], "sqeuclidean"), indices, 1)
    )
    assert np.array_equal(index.query(new_rows[::-7], 8)[0], indices[::-7])


@pytest.mark.parametrize("metric", ["manhattan", "jaccard", "correlation"])
def test_non_euclidean_model_recovers_manifold_and_round_trips(metric):
    rows, latent_coordinates = make_counts(700, n_features=80)
    model = fit_rows(rows, Settings(metric=metric, scale="none", method="isomap", n_landmarks=250))
    embedding = model.transform(rows)
    assert compute_r2(embedding, latent_coordinates).min() > 0.85
    assert np.array_equal(Model.from_state(*model.to_state()).transform(rows[::-1])[::-1], embedding)


def test_knn_recall_uses_model_metric():
    rows = np.random.default_rng(0).standard_normal((200, 6))
    model = fit_rows(rows, Settings(metric="chebyshev", scale="none", method="isomap"))
    embedding = model.transform(rows)
    input_neighbors, embedding_neighbors = (
        np.argsort(distances)[:, 1:11]
        for distances in (cdist(rows, rows, "chebyshev"), cdist(embedding, embedding))
    )
    knn_recall = np.mean(
        [
            len(set(expected) & set(actual)) / 10
            for expected, actual in zip(input_neighbors, embedding_neighbors, strict=True)
        ]
    )
    assert model.summary["quality"]["keep_ratio"] == pytest.approx(knn_recall, abs=0.002)


def test_correlation_is_invariant_to_row_offset_and_scale():
    rows = make_counts(300)[0]
    model = fit_rows(rows, Settings(metric="correlation", scale="none", method="isomap"))
    np.testing.assert_allclose(model.transform(3 * rows + 5), model.transform(rows), atol=1e-3)


def test_discrete_metric_uses_data_rows_as_landmarks():
    rows = (make_counts(3000)[0] > 0).astype(np.float32)
    model = fit_rows(rows, Settings(metric="jaccard", scale="none", method="isomap", n_landmarks=100))
    assert cdist(model.landmarks, rows).min(axis=1).max() == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"metric": "taxi"}, "Choose from: euclidean, cosine, correlation, manhattan"),
        ({"metric": "jaccard", "scale": "standard"}, 'scale="none"'),
        ({"metric": "hamming", "pca": 3}, "`pca"),
        ({"metric": "hamming", "sampling": "kmeans"}, 'sampling="random"'),
    ],
)
def test_settings_incompatible_with_metric_are_rejected(keywords, message):
    with pytest.raises(UsageError, match=message):
        Settings(**keywords)


def test_hellinger_rejects_negative_values():
    with pytest.raises(PatchfoldError, match="column 0 holds -"):
        fit_rows(make_swiss_roll()[0][:, :2], Settings(metric="hellinger", scale="none"))


def test_invalid_approximate_neighbors_are_recomputed():
    points = make_swiss_roll(400)[0].astype(np.float32)
    true_indices, true_squared_distances = find_exact_neighbors("euclidean", points, points, 6)
    indices, squared_distances = true_indices[:, ::-1].copy(), true_squared_distances[:, ::-1].copy()
    indices[3, 2], indices[10, 0], indices[20, 1], squared_distances[30, 4] = -1, indices[10, 5], 400, np.nan
    repaired = nndescent.repair_neighbors("euclidean", points, points, indices, squared_distances)
    assert np.array_equal(repaired[0], true_indices) and np.array_equal(repaired[1], true_squared_distances)


def test_low_recall_doubles_graph_degree_then_falls_back_to_exact(monkeypatch):
    points, degrees = make_swiss_roll(400)[0].astype(np.float32), []
    indices, squared_distances = find_exact_neighbors("euclidean", points, points, 12)

    def build_low_recall_index(points, n_neighbors, **keywords):
        degrees.append(n_neighbors)
        return SimpleNamespace(neighbor_graph=(indices[:, ::2], np.sqrt(squared_distances[:, ::2])))

    monkeypatch.setattr(nndescent, "_import_nndescent", lambda: build_low_recall_index)
    assert np.array_equal(
        NeighborSearch(backend="nndescent").find_neighbors(None, points, 6)[0], indices[:, :6]
    )
    assert degrees == [24, 48]


def test_auto_backend_is_approximate_only_where_exact_search_prunes_little():
    rng = np.random.default_rng(0)
    high_dimensional, low_dimensional = rng.standard_normal((5000, 64)), rng.standard_normal((5000, 2))
    assert NeighborSearch().resolve_backend(10**6, high_dimensional, 10).backend == "inverted"
    assert NeighborSearch().resolve_backend(10**4, high_dimensional, 10).backend == "exact"
    assert NeighborSearch().resolve_backend(10**8, low_dimensional, 10).backend == "exact"
    assert NeighborSearch("manhattan").resolve_backend(10**6, high_dimensional, 10).backend == "nndescent"


def test_pynndescent(tmp_path):
    """Cover the k-NN graph, the fit and `graph` in one test, so that only one process compiles pynndescent."""
    import patchfold as pf

    rng = np.random.default_rng(0)
    clusters = (rng.standard_normal((100, 1, 8)) * 100 + rng.standard_normal((100, 10, 8))).reshape(-1, 8)
    indices, squared_distances = NeighborSearch(backend="nndescent").compute_knn_graph(clusters, 12)
    true_squared_distances = np.sort(cdist(clusters, clusters, "sqeuclidean"))[:, 1:13]
    assert indices.min() >= 0 and not np.any(indices == np.arange(1000)[:, None])
    assert np.mean(squared_distances <= true_squared_distances[:, -1:] * 1.001) > 0.97

    rows, latent_coordinates = make_swiss_roll(8000)
    settings = Settings(method="nystrom", search="nndescent", scale="none", n_landmarks=500)
    serial_embedding, parallel_embedding = (
        fit_rows(rows, settings, threads=threads).transform(rows) for threads in (1, 2)
    )
    assert (
        np.array_equal(serial_embedding, parallel_embedding)
        and compute_r2(serial_embedding, latent_coordinates)[0] > 0.98
    )

    info = pf.graph(rows, tmp_path / "graph.zarr", search="nndescent", memory="20MB")
    assert info["search"] == "nndescent" and info["parts"] > 2 and info["recall"] > 0.98
