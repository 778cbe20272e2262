"""Alignment methods: neighborhoods → local blocks of the alignment matrix M → lowest eigenvectors of M.

`neighbor_indices` has shape (n_landmarks, n_neighbors), and M (n_landmarks, n_landmarks).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from scipy import sparse

from patchfold.errors import PatchfoldError
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.graph.patches import (
    build_patches,
    compute_local_gram,
    compute_local_pca,
    map_patch_batches,
    solve_barycenter_weights,
)
from patchfold.landmark.numerics.eigen import (
    AlignmentMatrix,
    FactoredGramMatrix,
    assemble_alignment_matrix,
    compute_lowest_eigenpairs,
    estimate_largest_eigenvalue,
)

_MAX_HESSIAN_BATCH_VALUES = 1 << 23  # Hessian LLE's bases grow with the fourth power of n_components


def build_matrix_from_weights(
    neighbor_indices: np.ndarray, weights: np.ndarray, row_weights: np.ndarray | None = None
) -> FactoredGramMatrix:
    """Return M = (I − W)' diag(row_weights) (I − W) in factored form. `weights` is shaped like `neighbor_indices`."""
    n_landmarks, n_neighbors = neighbor_indices.shape
    entries = np.column_stack([np.ones(n_landmarks), -weights])
    if row_weights is not None:
        entries *= np.sqrt(row_weights)[:, None]
    indptr = np.arange(n_landmarks + 1) * (n_neighbors + 1)
    return FactoredGramMatrix(
        sparse.csr_array(
            (entries.ravel(), build_patches(neighbor_indices).ravel(), indptr),
            shape=(n_landmarks, n_landmarks),
        )
    )


def compute_lle_weights(graph: LandmarkGraph, neighbor_indices: np.ndarray) -> np.ndarray:
    """Return for each landmark the regularized w with Σw = 1 that minimizes |x − Σ wⱼxⱼ|²."""
    points, reg = graph.landmarks, graph.options["reg"]
    return map_patch_batches(
        lambda batch: solve_barycenter_weights(
            compute_local_gram(points[batch], points, neighbor_indices[batch]), reg
        ),
        neighbor_indices,
    )


def build_lle_matrix(graph: LandmarkGraph, neighbor_indices: np.ndarray) -> FactoredGramMatrix:
    """Return M = (I − W)'(I − W) of LLE (Roweis and Saul, 2000), for the reconstruction weights W."""
    return build_matrix_from_weights(neighbor_indices, compute_lle_weights(graph, neighbor_indices))


def build_modified_lle_matrix(graph: LandmarkGraph, neighbor_indices: np.ndarray) -> sparse.csr_array:
    """Return M of modified LLE (Zhang and Wang, 2006), which has several weight vectors for each point.

    V holds the q eigenvectors of the local Gram matrix with the smallest eigenvalues. The paper's
    W = V H + (1 − a) w 1' needs a Householder reflection H, on which the block of M does not depend. With P = V V'
    and u = P1/|P1|, the block is P − u u' + z z', where z stacks −√q above u + (√q − |P1|) w.
    """
    points, d, (m, k) = graph.landmarks, graph.n_components, neighbor_indices.shape
    rank = max(min(k - 1, points.shape[1]), d)
    axes, eigenvalues = map_patch_batches(
        lambda batch: compute_local_pca(points, neighbor_indices[batch], rank, points[batch]),
        neighbor_indices,
    )
    cumulative_eigenvalues = np.cumsum(eigenvalues, axis=1)
    residuals = cumulative_eigenvalues[:, -1:] - cumulative_eigenvalues
    ratios = (residuals / cumulative_eigenvalues)[:, d - 1 : rank]
    n_principal = np.minimum(d + np.sum(ratios >= max(np.median(ratios[:, 0]), 1e-12), axis=1), rank)
    axes = axes[:, :, : n_principal.max()] * (np.arange(n_principal.max()) < n_principal[:, None, None])
    sqrt_q = np.sqrt(k - n_principal)[:, None]
    projected_ones = 1 - np.einsum("iar,ir->ia", axes, axes.sum(axis=1))  # P1
    projected_norm = np.linalg.norm(projected_ones, axis=1, keepdims=True)
    # P1 = 0 if the neighbors lie on a hyperplane that misses the point. Any u in the range of P is then valid.
    if (is_degenerate := projected_norm[:, 0] < 1e-7).any():
        random_vector = np.random.default_rng(0).standard_normal(k)
        projected_ones[is_degenerate] = random_vector - np.einsum(
            "iar,ir->ia", axes[is_degenerate], random_vector @ axes[is_degenerate]
        )
    u = projected_ones / np.linalg.norm(projected_ones, axis=1, keepdims=True)
    positive_factors = np.zeros((m, k + 1, 1))
    negative_factors = np.zeros((m, k + 1, axes.shape[2] + 1))
    positive_factors[:, :1, 0] = -sqrt_q
    positive_factors[:, 1:, 0] = u + (sqrt_q - projected_norm) * compute_lle_weights(graph, neighbor_indices)
    negative_factors[:, 1:, 0], negative_factors[:, 1:, 1:] = u, axes
    signs = np.append(1, -np.ones(negative_factors.shape[2]))
    patch_counts = np.bincount(neighbor_indices.ravel(), minlength=m)
    return assemble_alignment_matrix(
        build_patches(neighbor_indices),
        np.concatenate([positive_factors, negative_factors], axis=2),
        m,
        signs,
        patch_counts,
    )


def _compute_affine_bases(
    graph: LandmarkGraph, neighbor_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the patches, and for each an orthonormal basis of the constant and the tangent coordinates.

    The bases have shape (n_landmarks, patch_size, n_components + 1).
    """
    patches = build_patches(neighbor_indices) if graph.options.get("include_self", True) else neighbor_indices
    scores = map_patch_batches(
        lambda batch: compute_local_pca(graph.landmarks, patches[batch], graph.n_components)[0], patches
    )
    return patches, np.concatenate([np.full((*patches.shape, 1), patches.shape[1] ** -0.5), scores], axis=2)


def build_ltsa_matrix(graph: LandmarkGraph, neighbor_indices: np.ndarray) -> sparse.csr_array:
    """Return M = Σ (I − G G'), summed over patches, of local tangent space alignment (Zhang and Zha, 2004).

    G is an orthonormal basis of the constant and the patch's first n_components principal components.
    """
    patches, affine_bases = _compute_affine_bases(graph, neighbor_indices)
    patch_counts = np.bincount(patches.ravel(), minlength=len(patches))
    return assemble_alignment_matrix(
        patches, affine_bases, len(patches), -np.ones(affine_bases.shape[2]), patch_counts
    )


def build_hessian_matrix(graph: LandmarkGraph, neighbor_indices: np.ndarray) -> sparse.csr_array:
    """Return M = Σ Q Q', summed over patches, of Hessian eigenmaps (Donoho and Grimes, 2003).

    Q spans the products of tangent coordinates, orthogonalized against the affine functions.
    """
    patches, affine_bases = _compute_affine_bases(graph, neighbor_indices)
    left_axes, right_axes = np.triu_indices(graph.n_components)

    def compute_quadratic_basis(basis: np.ndarray) -> np.ndarray:
        products = basis[:, :, 1 + left_axes] * basis[:, :, 1 + right_axes]
        return np.linalg.qr(np.concatenate([basis, products], axis=2))[0][:, :, graph.n_components + 1 :]

    def assemble_chunk(chunk: slice) -> sparse.csr_array:
        bases = affine_bases[chunk]
        factors = map_patch_batches(lambda batch: compute_quadratic_basis(bases[batch]), patches[chunk])
        return assemble_alignment_matrix(patches[chunk], factors, n_landmarks)

    n_landmarks = len(patches)
    chunk_size = max(1, _MAX_HESSIAN_BATCH_VALUES // (patches.shape[1] * len(left_axes)))
    matrix = reduce(
        add, (assemble_chunk(slice(start, start + chunk_size)) for start in range(0, n_landmarks, chunk_size))
    )
    # On a curve many points share one patch, which leaves fewer constraints than unknowns.
    return matrix if graph.n_components > 1 else matrix + 0.1 * build_ltsa_matrix(graph, neighbor_indices)


def solve_whitened_embedding(graph: LandmarkGraph, matrix: AlignmentMatrix) -> Layout:
    """Minimize trace(Y'MY) for M = `matrix`, subject to Y'1 = 0 and Y'Y = n_landmarks·I."""
    eigenvectors, eigenvalues = compute_lowest_eigenpairs(matrix, graph.n_components)
    metadata = {"embedding_cost": float(eigenvalues.sum())}
    if graph.out_of_sample == "eigenfunctions":
        metadata["largest_eigenvalue"] = estimate_largest_eigenvalue(matrix)
        if (graph.options.get("mu") or np.inf) <= eigenvalues[-1]:
            raise PatchfoldError(
                f"The option mu must exceed the largest retained eigenvalue, {eigenvalues[-1]:.3g}. Raise mu."
            )
    return Layout(eigenvectors * np.sqrt(len(eigenvectors)), eigenvalues, metadata=metadata)


@dataclass(frozen=True)
class AlignmentMethod:
    """A method in three steps, by default those of LLE. Each variant replaces one or two."""

    find_neighbors: Callable[[LandmarkGraph], np.ndarray] = lambda graph: graph.neighbor_indices
    build_matrix: Callable[[LandmarkGraph, np.ndarray], AlignmentMatrix] = build_lle_matrix
    solve_embedding: Callable[[LandmarkGraph, AlignmentMatrix], Layout] = solve_whitened_embedding

    def __call__(self, graph: LandmarkGraph) -> Layout:
        return self.solve_embedding(graph, self.build_matrix(graph, self.find_neighbors(graph)))
