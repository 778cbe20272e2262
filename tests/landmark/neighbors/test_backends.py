"""The contract of every search back end, against SciPy's distances."""

import numba
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from patchfold.landmark.neighbors import NeighborSearch
from patchfold.landmark.neighbors.backends import BACKENDS

#: The inverted file's target of 0.985 is met on average (test_inverted.py); 0.97 is what pynndescent is held to.
MIN_RECALL = {"exact": 1, "inverted": 0.97, "nndescent": 0.97}


def make_rows(distribution, n_rows, seed):
    rng = np.random.default_rng(seed)
    if distribution == "ties":
        return rng.integers(0, 3, (n_rows, 8)).astype(np.float32)
    rows = rng.normal(size=(n_rows, 8))
    if distribution == "small clusters":  # of fewer than k points each, which disconnects a k-NN graph
        rows += 100 * np.random.default_rng(9).normal(size=(200, 8))[np.arange(n_rows) % 200]
    return rows


@pytest.mark.parametrize("backend", BACKENDS)
def test_backend_contract(backend, subtests):
    """Use one test per back end, so that only one process compiles pynndescent."""
    for distribution, n_points, k, metric in [
        ("normal", 2000, 10, "euclidean"),
        ("ties", 2000, 10, "euclidean"),
        ("small clusters", 2000, 13, "euclidean"),
        ("normal", 2000, 1, "euclidean"),
        ("normal", 12, 12, "euclidean"),
        ("normal", 1100, 10, "manhattan"),
    ]:
        points = make_rows(distribution, n_points, 0)
        for queries in (None, make_rows(distribution, 500, 1)):
            with subtests.test(
                distribution, n_points=n_points, k=k, metric=metric, self_join=queries is None
            ):
                check_contract(NeighborSearch(metric, backend), queries, points, k)


def check_contract(search, queries, points, k):
    n_threads = numba.config.NUMBA_NUM_THREADS + 1  # more workers than Numba has threads
    indices, squared_distances = search.find_neighbors(queries, points, k, n_threads)
    scipy_metric = {"manhattan": "cityblock"}.get(search.metric, search.metric)
    expected = cdist(points if queries is None else queries, points, scipy_metric) ** 2
    assert (indices.dtype, squared_distances.dtype) == (np.int32, np.float32)
    assert indices.shape == squared_distances.shape == (len(expected), k)
    assert indices.min() >= 0 and (np.diff(np.sort(indices)) > 0).all()
    assert (np.diff(squared_distances) >= 0).all()
    true_squared_distances = np.take_along_axis(expected, indices, 1)
    np.testing.assert_allclose(squared_distances, true_squared_distances, rtol=1e-3, atol=1e-5)
    assert (
        np.mean(true_squared_distances <= np.sort(expected)[:, k - 1 : k] * 1.0001)
        >= MIN_RECALL[search.backend]
    )
    np.testing.assert_array_equal(search.find_neighbors(queries, points, k, n_threads)[0], indices)
