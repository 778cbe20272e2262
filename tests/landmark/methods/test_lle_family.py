"""Each unsupervised LLE variant against its definition, and on data that distinguishes it from standard LLE."""

import numpy as np
import pytest
from scipy import optimize, sparse, special
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist, pdist
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.metrics.pairwise import polynomial_kernel

from patchfold.landmark.methods import kernel_methods
from patchfold.landmark.methods.lle import local_alignment, neighbor_selection, robust
from patchfold.landmark.numerics.eigen import compute_lowest_eigenpairs, to_explicit_matrix
from tests.datasets import compute_r2, make_s_curve, make_swiss_roll
from tests.landmark.methods.reference import (
    argsort_nearest,
    build_dense_lle_matrix,
    build_exact_graph,
    compute_close_fraction,
    compute_dense_eigenpairs,
    compute_equal_set_fraction,
    compute_subspace_angle,
    compute_weights,
    find_neighbors,
    fit_exact,
    reconstruct_coordinates,
    solve_weights,
)

ROLL, TRUE_COORDINATES = make_swiss_roll()
NEW_ROWS = make_swiss_roll(200, seed=7)[0]
MEDIAN_SQUARED_DISTANCE = np.median(pdist(ROLL, "sqeuclidean"))
HIGH_DIMENSIONAL_ROLL = np.column_stack([ROLL, 0.05 * np.random.default_rng(0).standard_normal((600, 20))])


@pytest.mark.parametrize("rows", [ROLL, HIGH_DIMENSIONAL_ROLL], ids=["narrow", "wide"])
@pytest.mark.parametrize(
    ("method", "sklearn_method", "options"),
    [("lle", "standard", {}), ("modified-lle", "modified", {}), ("ltsa", "ltsa", {"include_self": False})],
)
def test_embedding_matches_scikit_learn(rows, method, sklearn_method, options):
    reference = LocallyLinearEmbedding(n_neighbors=10, method=sklearn_method, eigen_solver="dense").fit(rows)
    model = fit_exact(rows, method, **options)
    assert compute_subspace_angle(model.transform(rows), reference.embedding_) < 1e-3
    assert model.fit_metadata["embedding_cost"] == pytest.approx(reference.reconstruction_error_, rel=1e-4)


@pytest.mark.parametrize(
    ("method", "options", "expected_cost"),
    [
        ("lle", {}, 2.830e-7),
        ("modified-lle", {}, 6.804e-6),
        ("ltsa", {"include_self": False}, 8.368e-6),
        ("hessian-lle", {"include_self": False}, 6.690e-6),
    ],
)
def test_embedding_has_golden_cost_and_is_whitened(method, options, expected_cost):
    model = fit_exact(ROLL, method, **options)
    assert model.fit_metadata["embedding_cost"] == pytest.approx(expected_cost, rel=3e-4)
    np.testing.assert_allclose(model.coordinates.T @ model.coordinates / 600, np.eye(2), atol=1e-8)
    np.testing.assert_allclose(model.coordinates.mean(axis=0), 0, atol=1e-8)


@pytest.mark.parametrize(
    ("method", "expected_height_r2"),
    [("lle", 0.079), ("modified-lle", 0.848), ("ltsa", 0.9998), ("hessian-lle", 0.9998)],
)
def test_swiss_roll_r2_matches_golden_values(method, expected_height_r2):
    np.testing.assert_allclose(
        compute_r2(fit_exact(ROLL, method).coordinates, TRUE_COORDINATES),
        [0.9998, expected_height_r2],
        atol=1e-3,
    )


@pytest.mark.parametrize(
    "method", ["lle", "modified-lle", "hessian-lle", "kernel-lle", "isolle", "weighted-lle"]
)
def test_embedding_is_invariant_to_similarity_transform(method):
    transformed_rows = 1000 * ROLL @ np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3)))[0] + 7
    assert (
        compute_subspace_angle(
            fit_exact(ROLL, method).coordinates, fit_exact(transformed_rows, method).coordinates
        )
        < 1e-3
    )


def test_factored_matrix_matches_dense_eigenpairs_with_repeated_null_vector():
    for rows in (ROLL, np.vstack([ROLL[:300], ROLL[300:] + 1000])):
        neighbor_indices = find_neighbors(rows)
        factored_matrix = local_alignment.build_matrix_from_weights(
            neighbor_indices, compute_weights(rows, rows, neighbor_indices)
        )
        vectors, values = compute_lowest_eigenpairs(factored_matrix, 2)
        expected = compute_dense_eigenpairs(to_explicit_matrix(factored_matrix).toarray())
        np.testing.assert_allclose(values, expected[1], rtol=1e-4, atol=1e-13)
        assert compute_subspace_angle(vectors, expected[0]) < 1e-3


def test_ltsa_is_exact_on_linear_subspace():
    rows = TRUE_COORDINATES @ np.random.default_rng(0).standard_normal((2, 4))
    assert 1 - compute_r2(fit_exact(rows, "ltsa").coordinates, TRUE_COORDINATES).min() < 1e-9


def test_hessian_blocks_have_rank_3_and_ltsa_blocks_rank_8():
    graph = build_exact_graph(ROLL, "hessian-lle")
    assert local_alignment.build_hessian_matrix(graph, graph.neighbor_indices).trace() == pytest.approx(
        600 * 3
    )
    assert local_alignment.build_ltsa_matrix(graph, graph.neighbor_indices).trace() == pytest.approx(600 * 8)


def test_hessian_lle_unrolls_spiral():
    spiral = ROLL[:, [0, 2]]
    assert compute_r2(fit_exact(spiral, "hessian-lle", k=14, d=1).coordinates, TRUE_COORDINATES[:, :1]) > 0.99


def _compute_reference_kernel_weights(kernel_function, rows, points, exclude_self):
    """Return the neighbor indices and LLE weights of `rows` among `points`, from dense kernel matrices."""
    row_diagonal = np.diag(kernel_function(rows, rows))
    cross_kernel = kernel_function(rows, points)
    point_kernel = kernel_function(points, points)
    neighbor_indices = argsort_nearest(
        row_diagonal[:, None] - 2 * cross_kernel + np.diag(point_kernel), exclude_self=exclude_self
    )
    gram_matrices = [
        row_diagonal[i]
        - cross_kernel[i, indices]
        - cross_kernel[i, indices, None]
        + point_kernel[np.ix_(indices, indices)]
        for i, indices in enumerate(neighbor_indices)
    ]
    return neighbor_indices, np.array([solve_weights(gram) for gram in gram_matrices])


def _compute_rbf_kernel(rows, points):
    return np.exp(-cdist(rows, points, "sqeuclidean") / MEDIAN_SQUARED_DISTANCE)


def _compute_quadratic_kernel(rows, points):
    return polynomial_kernel(rows, points, degree=2, gamma=0.01, coef0=1)


@pytest.mark.parametrize(
    ("options", "kernel_function"),
    [
        ({}, _compute_rbf_kernel),
        ({"kernel": _compute_rbf_kernel}, _compute_rbf_kernel),
        ({"kernel": "polynomial", "degree": 2, "gamma": 0.01}, _compute_quadratic_kernel),
    ],
    ids=["rbf", "callable", "polynomial"],
)
def test_kernel_lle_matches_dense_feature_space_reference(options, kernel_function):
    neighbor_indices, weights = kernel_methods.compute_kernel_weights(
        build_exact_graph(ROLL, "kernel-lle", **options)
    )
    expected = _compute_reference_kernel_weights(kernel_function, ROLL, ROLL, exclude_self=True)
    assert np.mean(np.all(neighbor_indices == expected[0], axis=1)) > 0.99
    assert compute_close_fraction(weights, expected[1], 1e-5) > 0.99
    assert np.abs(weights - compute_weights(ROLL, ROLL, neighbor_indices)).max() > 0.1
    model = fit_exact(ROLL, "kernel-lle", **options)
    neighbor_indices, weights = _compute_reference_kernel_weights(
        kernel_function, NEW_ROWS, ROLL, exclude_self=False
    )
    expected_embedding = np.einsum("ia,iad->id", weights, model.coordinates[neighbor_indices])
    assert compute_close_fraction(model.transform(NEW_ROWS), expected_embedding, 1e-3) > 0.98


def test_kernel_lle_with_linear_kernel_equals_lle():
    assert (
        compute_subspace_angle(
            fit_exact(ROLL, "kernel-lle", kernel="linear").coordinates, fit_exact(ROLL, "lle").coordinates
        )
        < 1e-6
    )


def _compute_geodesic_distances(n_neighbors):
    distances, neighbor_indices = cdist(ROLL, ROLL), find_neighbors(ROLL, n_neighbors)
    lengths = np.take_along_axis(distances, neighbor_indices, 1).ravel()
    return csgraph.dijkstra(
        sparse.csr_array((lengths, neighbor_indices.ravel(), np.arange(601) * n_neighbors)), directed=False
    )


def test_isolle_selects_no_shortcut_neighbors():
    def count_shortcuts(neighbor_indices):
        radius = np.hypot(ROLL[:, 0], ROLL[:, 2])
        return np.count_nonzero(np.abs(radius[neighbor_indices] - radius[:, None]) > np.pi)

    neighbor_indices = neighbor_selection.find_isolle_neighbors(
        build_exact_graph(ROLL, "isolle", k=40, graph_neighbors=6)
    )
    assert (
        compute_equal_set_fraction(neighbor_indices, argsort_nearest(_compute_geodesic_distances(6), 40)) == 1
    )
    assert (count_shortcuts(neighbor_indices), count_shortcuts(find_neighbors(ROLL, 40))) == (0, 354)


def test_isolle_transform_uses_geodesic_neighbors():
    model, distances = fit_exact(ROLL, "isolle"), cdist(NEW_ROWS, ROLL)
    anchors = argsort_nearest(distances, 5, exclude_self=False)
    geodesic_distances = (
        np.take_along_axis(distances, anchors, 1)[..., None] + _compute_geodesic_distances(5)[anchors]
    ).min(axis=1)
    expected = reconstruct_coordinates(
        NEW_ROWS, ROLL, argsort_nearest(geodesic_distances, exclude_self=False), model.coordinates
    )
    assert compute_close_fraction(model.transform(NEW_ROWS), expected, 1e-4) > 0.9


def _compute_deformed_distances(rows):
    offsets = ROLL[find_neighbors(ROLL, 20)] - ROLL[:, None]
    c, mean = np.sqrt(2) * special.gamma(2) / special.gamma(1.5), offsets.mean(axis=1)
    a, mean_norm = np.linalg.norm(offsets, axis=2).mean(axis=1) / c, np.linalg.norm(mean, axis=1)
    r = cdist(rows, ROLL)
    cosines = np.einsum("ijp,jp->ij", rows[:, None] - ROLL, mean) / mean_norm / np.maximum(r, 1e-300)
    return r / (a + np.minimum(3 * mean_norm / c, 0.3 * a) * cosines)


def test_weighted_lle_uses_deformed_distances():
    neighbor_indices = neighbor_selection.find_weighted_lle_neighbors(build_exact_graph(ROLL, "weighted-lle"))
    assert (
        compute_equal_set_fraction(neighbor_indices, argsort_nearest(_compute_deformed_distances(ROLL)))
        > 0.98
    )
    assert compute_equal_set_fraction(neighbor_indices, find_neighbors(ROLL)) == pytest.approx(0.09, abs=0.02)
    model = fit_exact(ROLL, "weighted-lle")
    assert (
        compute_subspace_angle(
            model.coordinates, compute_dense_eigenpairs(build_dense_lle_matrix(ROLL, neighbor_indices))[0]
        )
        < 1e-3
    )
    expected = reconstruct_coordinates(
        NEW_ROWS,
        ROLL,
        argsort_nearest(_compute_deformed_distances(NEW_ROWS), exclude_self=False),
        model.coordinates,
    )
    # The other rows have a neighbor outside the 2k candidates that the mapper searches.
    assert compute_close_fraction(model.transform(NEW_ROWS), expected, 1e-4) > 0.8


def test_robust_lle_unrolls_despite_outliers_where_lle_fails():
    rows = np.vstack([ROLL, np.random.default_rng(3).uniform(ROLL.min(axis=0), ROLL.max(axis=0), (30, 3))])
    assert compute_r2(fit_exact(rows, "lle").transform(ROLL), TRUE_COORDINATES)[0] < 0.3
    model = fit_exact(rows, "robust-lle")
    assert compute_r2(model.transform(ROLL), TRUE_COORDINATES)[0] > 0.999
    scores = robust.compute_reliability_scores(build_exact_graph(rows, "robust-lle"))
    assert scores.mean() == pytest.approx(1)
    reliable_neighbors = argsort_nearest(cdist(NEW_ROWS, rows) + 1e9 * (scores < 0.5), exclude_self=False)
    assert (
        compute_close_fraction(
            model.transform(NEW_ROWS),
            reconstruct_coordinates(NEW_ROWS, rows, reliable_neighbors, model.coordinates),
            1e-4,
        )
        > 0.95
    )


def _solve_elastic_net(offsets, gamma=0.01, rho=0.9):
    """Return the weights that solve the quadratic program in their positive and negative parts."""
    k = len(offsets)
    quadratic = offsets @ offsets.T / np.sum(offsets**2) / gamma + (1 - rho) * np.eye(k)
    split_matrix = np.eye(k)
    split_matrix = np.hstack([split_matrix, -split_matrix])
    result = optimize.minimize(
        lambda x: (
            x @ split_matrix.T @ quadratic @ split_matrix @ x + rho * x.sum(),
            2 * split_matrix.T @ quadratic @ split_matrix @ x + rho,
        ),
        np.repeat([1 / k, 0], k),
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * 2 * k,
        constraints=optimize.LinearConstraint(split_matrix.sum(axis=0), 1, 1),
        options={"ftol": 1e-13, "maxiter": 300},
    )
    return split_matrix @ result.x


def test_penalized_weights_are_sparse_and_match_quadratic_program():
    graph = build_exact_graph(ROLL, "robust-lle-penalty")
    weights = robust.compute_penalized_weights(graph, graph.neighbor_indices)[:60]
    expected = [_solve_elastic_net(ROLL[graph.neighbor_indices[i]] - ROLL[i]) for i in range(60)]
    np.testing.assert_allclose(weights, expected, atol=1e-3)
    assert np.mean(weights == 0) == pytest.approx(0.24, abs=0.02)
    model = fit_exact(ROLL, "robust-lle-penalty")
    neighbor_indices = argsort_nearest(cdist(NEW_ROWS[:40], ROLL), exclude_self=False)
    expected_embedding = [
        _solve_elastic_net(ROLL[indices] - NEW_ROWS[i]) @ model.coordinates[indices]
        for i, indices in enumerate(neighbor_indices)
    ]
    np.testing.assert_allclose(model.transform(NEW_ROWS[:40]), expected_embedding, atol=5e-3)


def test_penalized_weights_equal_ridge_weights_at_rho_zero():
    graph = build_exact_graph(ROLL, "robust-lle-penalty", rho=0)
    expected = compute_weights(ROLL, ROLL, graph.neighbor_indices, reg=0.01)
    np.testing.assert_allclose(
        robust.compute_penalized_weights(graph, graph.neighbor_indices), expected, atol=1e-4
    )


@pytest.mark.parametrize("method", ["modified-lle", "hessian-lle", "ltsa"])
def test_embedding_is_robust_to_distant_outlier(method):
    rows, true_coordinates = make_s_curve()
    assert (
        compute_r2(
            fit_exact(np.vstack([rows, [50, 50, 50]]), method, k=12).transform(rows), true_coordinates
        ).min()
        > 0.9
    )
