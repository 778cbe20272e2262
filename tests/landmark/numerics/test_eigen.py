"""The sparse and dense paths of the solvers, against NumPy."""

import numpy as np
import pytest
from scipy import sparse

from patchfold.landmark.numerics.eigen import assemble_alignment_matrix, compute_lowest_eigenpairs
from patchfold.landmark.numerics.linear_solvers import factorize


@pytest.mark.parametrize(("patch_size", "rank"), [(5, 2), (40, 12)])
def test_assembled_matrix_is_sum_of_patch_blocks(patch_size, rank):
    rng, n_nodes = np.random.default_rng(0), 90
    patches = np.array([rng.choice(n_nodes, patch_size, replace=False) for _ in range(n_nodes)])
    factors = rng.standard_normal((n_nodes, patch_size, rank))
    signs = rng.choice([-1.0, 1], rank)
    diagonal = rng.random(n_nodes)
    scattered_factors = np.eye(n_nodes)[patches].swapaxes(1, 2) @ factors
    expected = np.einsum("iar,r,ibr->ab", scattered_factors, signs, scattered_factors) + np.diag(diagonal)
    np.testing.assert_allclose(
        assemble_alignment_matrix(patches, factors, n_nodes, signs, diagonal).toarray(), expected, atol=1e-10
    )


@pytest.mark.parametrize("density", [0.02, 0.9])
def test_factorization_solves_system_and_its_transpose(density):
    rng, n_nodes = np.random.default_rng(0), 200
    matrix = rng.random((n_nodes, n_nodes)) * (rng.random((n_nodes, n_nodes)) < density) + n_nodes * np.eye(
        n_nodes
    )
    rhs = rng.random((n_nodes, 2))
    factors = factorize(sparse.csr_array(matrix))
    np.testing.assert_allclose(matrix @ factors.solve(rhs), rhs)
    np.testing.assert_allclose(matrix.T @ factors.solve(rhs, "T"), rhs)


def test_iterative_solvers_match_hypercube_spectrum():
    """A hypercube's Laplacian has the eigenvalues 2·Σ weights over any set of its axes."""
    nodes, weights = np.arange(2**14), np.linspace(1, 3, 14)
    targets = (nodes[:, None] ^ 1 << np.arange(14)).ravel()
    adjacency = sparse.csr_array((np.tile(weights, len(nodes)), (np.repeat(nodes, 14), targets)))
    laplacian = (sparse.diags_array(adjacency.sum(axis=1)) - adjacency).tocsr()
    np.testing.assert_allclose(compute_lowest_eigenpairs(laplacian, 2)[1], 2 * weights[:2], rtol=1e-6)
    rhs = np.random.default_rng(0).normal(size=(len(nodes), 2))
    matrix = laplacian + sparse.eye_array(len(nodes))
    np.testing.assert_allclose(matrix @ factorize(matrix).solve(rhs), rhs, atol=1e-5)
