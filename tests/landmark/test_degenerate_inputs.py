"""Degenerate inputs that are known to break manifold learning, each with its expected result."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from patchfold import PatchfoldError
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.methods.lle.local_alignment import build_modified_lle_matrix
from patchfold.landmark.model import Model
from patchfold.landmark.settings import Settings
from tests.datasets import compute_r2, make_s_curve, make_swiss_roll
from tests.landmark.methods.reference import build_exact_graph

parametrize_methods = pytest.mark.parametrize("method", ["auto", "lle", "ltsa"])


def fit_with_settings(rows, **settings):
    return fit_rows(rows, Settings(**settings))


@parametrize_methods
def test_transform_of_training_rows_equals_fitted_coordinates(method):
    rows = make_s_curve()[0]
    model = fit_with_settings(rows, method=method, n_landmarks=300)
    np.testing.assert_array_equal(model.transform(rows), model.coordinates.astype(np.float32))


@parametrize_methods
def test_duplicate_rows_get_equal_coordinates(method):
    rng = np.random.default_rng(0)
    true_coordinates = np.sort(rng.uniform(0, 3, 60))
    rows = np.repeat(
        np.column_stack([np.cos(true_coordinates), np.sin(true_coordinates), 0.2 * rng.random(60)]), 5, axis=0
    )
    embedding = (
        fit_with_settings(rows, method=method, n_neighbors=4, scale="none").transform(rows).reshape(60, 5, 2)
    )
    assert not np.ptp(embedding, axis=1).any()
    assert compute_r2(embedding[:, 0], true_coordinates) > 0.9


@pytest.mark.parametrize("method", ["auto", "ltsa"])
def test_manifold_unrolls_despite_distant_outlier(method):
    rows, true_coordinates = make_s_curve()
    rows = np.vstack([rows, [[50, 50, 50]]])
    result = fit_with_settings(rows, method=method, scale="none").transform_block(rows)
    assert compute_r2(result.embedding[:-1], true_coordinates).min() > 0.98
    assert np.isfinite(result.embedding).all()
    assert result.novelty[-1] > 10


@parametrize_methods
def test_disconnected_components_are_unfolded_and_separated(method):
    true_coordinates = np.random.default_rng(0).uniform(0, 2, (300, 2))
    rows = np.column_stack(
        [np.cos(true_coordinates[:, 0]), np.sin(true_coordinates[:, 0]), true_coordinates[:, 1]]
    )
    rows[150:] += 100
    model = fit_with_settings(rows, method=method, scale="none")
    first, second = np.split(model.transform(rows), 2)
    assert model.summary["connected_components"] == 2
    assert (
        min(compute_r2(first, true_coordinates[:150]).min(), compute_r2(second, true_coordinates[150:]).min())
        > 0.95
    )
    assert cdist(first, second).min() > cdist(first, first).max()


@parametrize_methods
def test_tight_clusters_with_single_bridge_points_stay_separated(method):
    rng = np.random.default_rng(0)
    centers = np.outer(np.arange(12), [1, 0.5, 0.2])
    rows = np.vstack(
        [np.repeat(centers, 40, axis=0) + 1e-3 * rng.normal(size=(480, 3)), centers[1:] - centers[1] / 2]
    )
    embedding = fit_with_settings(rows, method=method, scale="none").transform(rows)[:480].reshape(12, 40, 2)
    means = embedding.mean(axis=1)
    assert (cdist(embedding.reshape(-1, 2), means).argmin(axis=1) == np.repeat(np.arange(12), 40)).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.float16, ">f4"])
def test_numeric_dtypes_match_float64_result(dtype):
    u, v = np.divmod(np.arange(400), 20)
    grid = np.column_stack([12 * u, 12 * v, u * v // 2]).astype(dtype)
    original_grid = grid.copy()
    float_grid = grid.astype(float)
    np.testing.assert_array_equal(
        fit_with_settings(grid).transform(grid), fit_with_settings(float_grid).transform(float_grid)
    )
    np.testing.assert_array_equal(grid, original_grid)


def test_constant_feature_is_ignored_but_low_variance_feature_is_used():
    true_coordinates = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    rows = np.column_stack([np.full(400, 14.62), 1e-9 * true_coordinates[:, 0], true_coordinates[:, 1]])
    model = fit_with_settings(rows)
    assert compute_r2(model.transform(rows), true_coordinates).min() > 0.999
    changed = rows + np.array([0.01, 0, 0])
    np.testing.assert_array_equal(model.transform(changed), model.transform(rows))
    assert model.novelty(changed).min() > 1
    assert np.mean(model.novelty(rows.astype(np.float32)) > 1) < 0.03


@pytest.mark.parametrize("scale", ["standard", "none"])
def test_embedding_is_invariant_to_large_offset(scale):
    rows = 0.1 * make_swiss_roll()[0]
    expected, actual = (
        fit_with_settings(rows + offset, scale=scale).transform(rows + offset) for offset in (0, 1e8)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.std())


def test_many_neighbors_and_features_use_bounded_memory():
    rows = np.random.default_rng(0).normal(size=(2000, 1000)).astype(np.float32)
    tracemalloc.start()
    embedding = fit_with_settings(rows, method="lle", n_neighbors=100).transform(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(embedding).all()
    assert peak_bytes < 800e6  # the offsets of all neighborhoods at once would take 1.6 GB


@pytest.mark.parametrize("settings", [{}, {"method": "lle"}, {"pca": 4}, {"metric": "cosine"}])
def test_transform_is_independent_of_batch_with_tied_distances(settings):
    rows = np.random.default_rng(0).integers(0, 6, (9000, 6))
    model = fit_with_settings(rows, **settings)
    batch_embedding = model.transform(rows)
    np.testing.assert_allclose(model.transform(rows[::-1])[::-1], batch_embedding, atol=1e-6)
    np.testing.assert_allclose(
        [model.transform(row[None])[0] for row in rows[:5]], batch_embedding[:5], atol=1e-6
    )


@pytest.mark.parametrize("factor", [10, 1e30])
def test_distant_row_has_finite_coordinates_and_high_novelty(factor):
    rows = make_swiss_roll()[0]
    result = fit_with_settings(rows).transform_block(rows[:1] * factor)
    assert np.isfinite(result.embedding).all()
    assert result.novelty[0] > 10


def test_non_finite_rows_do_not_affect_other_rows():
    rows = make_swiss_roll()[0]
    mixed_rows = np.insert(rows, [3, 3, 500], [[np.nan, 0, 0], [0, np.inf, 0], [1e9, 1e9, -np.inf]], axis=0)
    result = fit_with_settings(mixed_rows).transform_block(mixed_rows)
    assert np.flatnonzero(result.status == 2).tolist() == [3, 4, 502]
    assert np.isnan(result.embedding[result.status == 2]).all()
    np.testing.assert_array_equal(
        result.embedding[result.status == 1], fit_with_settings(rows).transform(rows)
    )
    assert (fit_with_settings(rows).transform_block(mixed_rows[3:5]).status == 2).all()


def test_sparse_input_is_densified_blockwise():
    rows = sparse.random_array((30_000, 2000), density=0.002, rng=np.random.default_rng(0), format="csr")
    model = fit_with_settings(rows[:200].toarray(), method="pca")
    tracemalloc.start()
    embedding = model.transform(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(embedding[-50:], model.transform(rows[-50:].toarray()), atol=1e-4)
    assert peak_bytes < 100e6  # the dense matrix would take 480 MB


def test_transform_is_independent_of_thread_count_and_serialization():
    rows = make_swiss_roll(12_000, noise=0.2)[0]
    model = fit_rows(rows, Settings(), threads=1)
    for other_model in (fit_rows(rows, Settings(), threads=3), Model.from_state(*model.to_state())):
        np.testing.assert_array_equal(other_model.transform(rows), model.transform(rows))


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (np.ones((50, 3)), {}, "All rows are equal"),
        (np.tile(np.eye(3), (20, 1)), {}, "Only 3 distinct rows"),
        (np.full((50, 3), np.nan), {}, "Only 0 of 50 rows"),
        (np.eye(3), {}, "Too few rows"),
        (np.eye(30)[:, :3] * 1e200, {}, "too large"),
        (make_swiss_roll()[0] * 1e-20, {"scale": "none"}, '`scale="standard"`'),
        (make_swiss_roll()[0], {"n_components": 4}, "Lower `n_components`"),
        (make_swiss_roll()[0], {"n_neighbors": 0}, "from 1 to 256"),
        (make_swiss_roll()[0], {"n_neighbors": 20, "n_landmarks": 20}, "more than 20 landmarks"),
        (make_swiss_roll()[0], {"pca": 9}, "`pca=9`"),
    ],
)
def test_invalid_input_error_names_cause(rows, settings, message):
    with pytest.raises(PatchfoldError, match=message):
        fit_with_settings(rows, **settings)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((10**9, 3), {"n_landmarks": 200_001}, "limit of 200,000"),
        ((100, 10**6 + 1), {}, "limit is 1,000,000"),
        ((10**9, 500), {"n_components": 257}, "from 1 to 256"),
        ((10**9, 500), {"n_neighbors": 257}, "from 1 to 256"),
    ],
)
def test_limits_are_checked_from_shape_alone(shape, settings, message):
    with pytest.raises(PatchfoldError, match=message):
        fit_with_settings(np.broadcast_to(0.0, shape), **settings)


@pytest.mark.parametrize("settings", [{"pca": 150, "method": "lle"}, {"method": "lpp"}, {"method": "pca"}])
def test_matrix_products_are_independent_of_batch(settings):
    rows = np.random.default_rng(0).standard_normal((25, 300))
    rows[0] *= 1 if "pca" in settings else 1e6
    model = fit_with_settings(rows, **settings)
    batch_embedding = model.transform(rows)
    rowwise_embedding = np.vstack([model.transform(row[None]) for row in rows])
    np.testing.assert_allclose(rowwise_embedding, batch_embedding, atol=1e-6 * np.ptp(batch_embedding))


@pytest.mark.parametrize("n_features", range(6, 14))
def test_one_hot_rows_with_equal_eigenvalues_give_full_rank_embedding(n_features):
    for seed in range(5):
        rows = np.eye(n_features)[np.random.default_rng(seed).integers(n_features, size=50)]
        assert np.linalg.matrix_rank(fit_with_settings(rows, scale="center").transform(rows)) == 2


@parametrize_methods
def test_extreme_outlier_causes_no_precision_loss_in_other_rows(method):
    rows, true_coordinates = make_s_curve()
    embedding = fit_with_settings(np.vstack([rows, [1e11, 1e11, 0]]), method=method, scale="none").transform(
        rows
    )
    assert compute_r2(embedding, true_coordinates)[0] > 0.99


def test_ltsa_accepts_n_components_above_data_rank():
    true_coordinates = np.random.default_rng(0).uniform(size=(400, 2))
    rows = true_coordinates @ np.array([[1, 0, 1], [0, 1, 1]])
    assert (
        compute_r2(
            fit_with_settings(rows, method="ltsa", n_components=3).transform(rows), true_coordinates
        ).min()
        > 0.9999
    )


def test_modified_lle_matrix_annihilates_constant_for_coplanar_neighbors():
    rows = np.unique(np.random.default_rng(0).integers(5, size=(400, 5)), axis=0)
    graph = build_exact_graph(rows, "modified-lle", k=6, d=5)
    assert np.abs(build_modified_lle_matrix(graph, graph.neighbor_indices).sum(axis=1)).max() < 1e-5
