"""Assembly of the sparse alignment matrix from local blocks, and solvers for its lowest eigenpairs."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import linalg as sparse_linalg

from patchfold.errors import PatchfoldError
from patchfold.landmark.numerics.dense_linalg import compute_eigenpair_range, fix_signs
from patchfold.landmark.numerics.linear_solvers import factorize, should_use_iterative_solver

LinearSolver = Callable[[np.ndarray], np.ndarray]


class FactoredGramMatrix(NamedTuple):
    """The matrix A'A, for a square A whose rows sum to 0. A is sparser, and far cheaper to factorize."""

    factor: sparse.csr_array


type AlignmentMatrix = sparse.csr_array | FactoredGramMatrix


def to_explicit_matrix(matrix: AlignmentMatrix) -> sparse.csr_array:
    """Return `matrix` as one sparse array, computing A'A if it is factored."""
    return (matrix.factor.T @ matrix.factor).tocsr() if isinstance(matrix, FactoredGramMatrix) else matrix


def assemble_alignment_matrix(
    patches: np.ndarray,
    factors: np.ndarray,
    n_nodes: int,
    signs: np.ndarray | None = None,
    diagonal: np.ndarray | None = None,
) -> sparse.csr_array:
    """Return the sparse (n_nodes, n_nodes) sum of each patch's block F diag(signs) F', plus `diagonal`.

    `patches` holds node indices of shape (n_patches, patch_size), and `factors` is (n_patches, patch_size, rank).
    """
    n_patches, patch_size, rank = factors.shape
    if patch_size * rank > max(n_nodes // 2, 200):  # large blocks accumulate faster in a dense matrix
        dense = np.zeros((n_nodes, n_nodes))
        for patch, factor in zip(patches, factors, strict=True):
            dense[patch[:, None], patch] += (factor if signs is None else factor * signs) @ factor.T
        matrix = sparse.csr_array(dense)
    else:
        columns = np.repeat(patches.astype(np.int32), rank, axis=0).ravel()
        row_offsets = np.arange(
            0, columns.size + 1, patch_size, dtype=np.int32 if columns.size < 2**31 else np.int64
        )
        stacked_factors = sparse.csr_array(
            (factors.swapaxes(1, 2).ravel(), columns, row_offsets), shape=(n_patches * rank, n_nodes)
        )
        signed_factors = stacked_factors
        if signs is not None:
            signed_factors = sparse.diags_array(np.tile(signs, n_patches)) @ stacked_factors
        matrix = stacked_factors.T.tocsr() @ signed_factors
    return matrix if diagonal is None else matrix + sparse.diags_array(diagonal.astype(float))


def compute_lowest_eigenpairs(
    matrix: AlignmentMatrix, n_eigenpairs: int, null_space: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return unit eigenvectors (as columns) and ascending eigenvalues of a positive semidefinite `matrix`.

    They are orthogonal to `null_space`: a vector or orthogonal columns, by default the constant vector. It is projected
    out rather than dropped afterwards, because a repeated zero eigenvalue mixes it with the requested eigenvectors.
    """
    use_iterative_solver = should_use_iterative_solver(
        matrix.factor if isinstance(matrix, FactoredGramMatrix) else matrix
    )
    if (
        isinstance(matrix, FactoredGramMatrix)
        and null_space is None
        and not use_iterative_solver
        and (eigenpairs := _solve_factored(matrix.factor, n_eigenpairs))
    ):
        return eigenpairs
    matrix = to_explicit_matrix(matrix)
    n_nodes, matrix_scale = matrix.shape[0], _get_matrix_scale(matrix)
    null_space = np.ones((n_nodes, 1)) if null_space is None else null_space.reshape(n_nodes, -1)
    null_space = null_space / np.linalg.norm(null_space, axis=0)
    if _should_use_dense_solver(n_nodes, n_eigenpairs):
        return _solve_dense(matrix.toarray(), n_eigenpairs, null_space)
    if use_iterative_solver:
        return _extract_ritz_pairs(matrix, _solve_lobpcg(matrix, n_eigenpairs, null_space), matrix_scale)

    def solve_shifted(shift: float) -> tuple[np.ndarray, np.ndarray]:
        factors = factorize(matrix + shift * matrix_scale * sparse.eye_array(n_nodes))
        return _extract_ritz_pairs(
            matrix,
            _compute_dominant_eigenvectors(factors.solve, n_eigenpairs, null_space, "LM"),
            matrix_scale,
        )

    with suppress(RuntimeError, PatchfoldError):
        return solve_shifted(1e-14)
    # Exact zero eigenvalues, as on flat data, dominate the inverse at a small shift.
    return solve_shifted(1e-8)


def _solve_lobpcg(matrix: sparse.csr_array, n_eigenpairs: int, null_space: np.ndarray) -> np.ndarray:
    """Return the lowest eigenvectors by LOBPCG (Knyazev 2001), with two extra vectors to speed convergence."""
    initial_vectors = np.random.default_rng(0).standard_normal((matrix.shape[0], n_eigenpairs + 2))
    preconditioner = sparse.diags_array(1 / np.maximum(matrix.diagonal(), 1e-12))
    with warnings.catch_warnings():
        # LOBPCG warns if it misses the tolerance, but the caller checks the residual.
        warnings.simplefilter("ignore", UserWarning)
        eigenvalues, eigenvectors = sparse_linalg.lobpcg(
            matrix, initial_vectors, M=preconditioner, Y=null_space, tol=1e-6, maxiter=500, largest=False
        )
    return eigenvectors[:, np.argsort(eigenvalues)[:n_eigenpairs]]


def _solve_factored(factor: sparse.csr_array, n_eigenpairs: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the lowest eigenpairs of A'A through the pseudoinverse of A = `factor`.

    Return None if A is small, or has a second null vector, as for some directed graphs.
    """
    n_nodes = factor.shape[0]
    if _should_use_dense_solver(n_nodes, n_eigenpairs):
        return None
    with suppress(RuntimeError, PatchfoldError):
        lu = factorize(factor + 1e-13 * sparse.diags_array(factor.diagonal()), pivot_threshold=0.01)
        left_null_vector = lu.solve(factor.diagonal(), "T")
        left_null_vector /= np.linalg.norm(left_null_vector)

        def apply_pseudoinverse(vector: np.ndarray) -> np.ndarray:
            intermediate = lu.solve(vector, "T")
            return lu.solve(intermediate - left_null_vector * (left_null_vector @ intermediate))

        basis = _compute_dominant_eigenvectors(
            apply_pseudoinverse, n_eigenpairs, np.full((n_nodes, 1), n_nodes**-0.5)
        )
        product = factor @ basis
        eigenvalues, rotation = linalg.eigh(product.T @ product)
        residuals = factor.T @ product @ rotation - basis @ rotation * eigenvalues
        residual = np.linalg.norm(residuals, axis=0).max()
        if eigenvalues[0] > max(1e-8 * eigenvalues[-1], 1e-20) and residual < 1e-6:
            return fix_signs(basis @ rotation), eigenvalues
    return None


def compute_lowest_eigenpairs_downdated(
    matrix: sparse.sparray, downdate: np.ndarray, n_eigenpairs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest eigenpairs of `matrix` − R R', for R = `downdate`: a few centered columns of norm at most 1."""
    n_nodes, matrix_scale = matrix.shape[0], _get_matrix_scale(matrix)
    null_space = np.full((n_nodes, 1), n_nodes**-0.5)
    if _should_use_dense_solver(n_nodes, n_eigenpairs):
        return _solve_dense(matrix.toarray() - downdate @ downdate.T, n_eigenpairs, null_space)

    def build_shifted_inverse(shift: float) -> tuple[LinearSolver, int]:
        """Return a solver by Woodbury's formula, and the number of eigenvalues below −`shift`."""
        factors = factorize(matrix + shift * sparse.eye_array(n_nodes))
        solved = factors.solve(downdate)
        solved -= solved.mean(axis=0)
        eigenvalues, eigenvectors = linalg.eigh(np.eye(downdate.shape[1]) - downdate.T @ solved)
        solved = solved @ eigenvectors
        return lambda x: factors.solve(x) + solved @ (x @ solved / eigenvalues), int(np.sum(eigenvalues < 0))

    # The negative eigenvalues lie far below the rest, which cluster at zero, so each set needs its own shift.
    solve_near_zero, n_negative = build_shifted_inverse(1e-10 * matrix_scale)
    n_negative = min(n_negative, n_eigenpairs)
    downdate_norm = linalg.norm(downdate.T @ downdate, 2)
    bases = []
    if n_negative:
        solve_negative = build_shifted_inverse(1.01 * downdate_norm)[0]
        bases.append(_compute_dominant_eigenvectors(solve_negative, n_negative, null_space))
    if n_negative < n_eigenpairs:
        deflated_space = np.hstack([null_space, *bases])
        bases.append(
            _compute_dominant_eigenvectors(solve_near_zero, n_eigenpairs - n_negative, deflated_space)
        )
    low_rank = sparse_linalg.aslinearoperator(downdate)
    return _extract_ritz_pairs(
        sparse_linalg.aslinearoperator(matrix) - low_rank @ low_rank.T,
        np.hstack(bases),
        matrix_scale + downdate_norm,
    )


def estimate_largest_eigenvalue(matrix: AlignmentMatrix) -> float:
    matrix = to_explicit_matrix(matrix)
    initial_vector = np.random.default_rng(0).standard_normal(matrix.shape[0])
    return float(sparse_linalg.eigsh(matrix, 1, which="LA", v0=initial_vector, tol=1e-3)[0][0])


def _should_use_dense_solver(n_nodes: int, n_eigenpairs: int) -> bool:

    return n_nodes <= max(200, 4 * n_eigenpairs)


def _get_matrix_scale(matrix: sparse.sparray) -> float:
    """Return the largest entry of a positive semidefinite `matrix`, or 1 if it is zero."""
    return float(matrix.diagonal().max()) or 1.0


def _solve_dense(
    matrix: np.ndarray, n_eigenpairs: int, null_space: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    deflated = matrix + 2 * (linalg.norm(matrix, 1) or 1) * null_space @ null_space.T
    eigenvectors, eigenvalues = compute_eigenpair_range(deflated, 0, n_eigenpairs)
    return fix_signs(eigenvectors), eigenvalues


def _compute_dominant_eigenvectors(
    solve: LinearSolver, n_eigenpairs: int, null_space: np.ndarray, which: str = "LA"
) -> np.ndarray:
    """Return the eigenvectors, orthogonal to `null_space`, of the symmetric operator `solve`'s largest eigenvalues."""
    n_nodes = len(null_space)

    def project_out_null_space(vector: np.ndarray) -> np.ndarray:
        return vector - np.dot(null_space, vector @ null_space)

    inverse = sparse_linalg.LinearOperator(
        (n_nodes, n_nodes), lambda x: project_out_null_space(solve(project_out_null_space(x))), dtype=float
    )
    initial_vector = project_out_null_space(np.random.default_rng(0).standard_normal(n_nodes))
    try:
        return sparse_linalg.eigsh(
            inverse,
            n_eigenpairs,
            which=which,
            v0=initial_vector,
            tol=1e-8,
            maxiter=100,
            ncv=2 * n_eigenpairs + 8,
        )[1]
    except sparse_linalg.ArpackError as error:
        raise _create_solver_error("did not converge") from error


def _extract_ritz_pairs(matrix: Any, basis: np.ndarray, matrix_scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the Rayleigh-Ritz eigenpairs of `matrix` in an orthonormal `basis`, or raise if the residual is large."""
    product = matrix @ basis
    eigenvalues, rotation = linalg.eigh(basis.T @ product)
    eigenvectors = basis @ rotation
    residual = np.linalg.norm(product @ rotation - eigenvectors * eigenvalues, axis=0).max() / matrix_scale
    if not residual < 1e-4:
        raise _create_solver_error(f"left a residual of {residual:.1e}")
    return fix_signs(eigenvectors), eigenvalues


def _create_solver_error(failure: str) -> PatchfoldError:
    return PatchfoldError(
        f'The eigensolver {failure}. Raise `n_neighbors` or the option reg, or pass `method="auto"`.'
    )
