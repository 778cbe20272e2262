"""Sparse linear solvers for graph matrices: sparse LU, or dense LU or conjugate gradients where it would fill in."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph
from scipy.sparse import linalg as sparse_linalg

from patchfold.errors import PatchfoldError

#: Sparse LU factors hold a dense block as large as the largest BFS level, and cost the cube of its size.
_WIDE_LEVEL_SIZE, _MAX_LEVEL_SIZE = 3000, 12_000
_MAX_ITERATIVE_LEVELS = 16


def should_use_iterative_solver(matrix: sparse.sparray) -> bool:
    """Return True if the BFS levels of `matrix` are so large and few that iteration beats a sparse LU factorization.

    That is typical of a high intrinsic dimension. Raise if they are too large for LU and too many for iteration.
    """
    if (n_nodes := matrix.shape[0]) <= 2 * _WIDE_LEVEL_SIZE:
        return False
    depths = csgraph.dijkstra(abs(matrix), directed=False, indices=0, unweighted=True)
    level_sizes = np.bincount(depths[np.isfinite(depths)].astype(int))
    if level_sizes.max() > _MAX_LEVEL_SIZE and len(level_sizes) > _MAX_ITERATIVE_LEVELS:
        raise PatchfoldError(
            f"The graph of {n_nodes:,} landmarks has too many intrinsic dimensions to factorize. "
            f"Lower `n_landmarks` to {int(n_nodes * (_MAX_LEVEL_SIZE / level_sizes.max()) ** 2):,} or fewer, "
            'or pass `method="multilevel"`.'
        )
    return bool(level_sizes.max() > _WIDE_LEVEL_SIZE and len(level_sizes) <= _MAX_ITERATIVE_LEVELS)


class _ConjugateGradientSolver:
    """Jacobi-preconditioned conjugate gradients for a positive semidefinite matrix, with SuperLU's `solve`."""

    def __init__(self, matrix: sparse.sparray) -> None:
        self._matrix = sparse.csr_array(matrix)
        self._jacobi = sparse.diags_array(1 / matrix.diagonal())

    def solve(self, rhs: np.ndarray, trans: str = "N") -> np.ndarray:
        if rhs.ndim > 1:
            return np.column_stack([self.solve(column) for column in rhs.T])
        return sparse_linalg.cg(self._matrix, rhs, rtol=1e-7, maxiter=500, M=self._jacobi)[0]


class _DenseLU:
    """LAPACK's LU factorization, with SuperLU's `solve` interface."""

    def __init__(self, matrix: sparse.sparray) -> None:
        self._factors, self._pivots, zero_pivot = linalg.lapack.dgetrf(matrix.toarray("F"), overwrite_a=True)
        if zero_pivot:
            raise RuntimeError("Factor is exactly singular")

    def solve(self, rhs: np.ndarray, trans: str = "N") -> np.ndarray:
        return linalg.lu_solve((self._factors, self._pivots), rhs, int(trans == "T"), check_finite=False)


def factorize(
    matrix: sparse.sparray, pivot_threshold: float = 0
) -> sparse_linalg.SuperLU | _DenseLU | _ConjugateGradientSolver:
    """Return a solver for a `matrix` with a nearly symmetric pattern. A positive definite one needs no pivoting."""
    n_nodes = matrix.shape[0]
    if n_nodes <= 4096 and matrix.nnz > n_nodes * max(120, n_nodes / 12):
        return _DenseLU(matrix)  # its sparse factors would be nearly dense
    if not pivot_threshold and should_use_iterative_solver(matrix):
        return _ConjugateGradientSolver(matrix)
    return sparse_linalg.splu(
        sparse.csc_array(matrix),
        "MMD_AT_PLUS_A",
        pivot_threshold,
        relax=1,
        panel_size=4,
        options={"SymmetricMode": True},
    )
