"""Methods in a kernel's feature space."""

import numpy as np
from scipy.sparse import linalg as sparse_linalg

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.graph.patches import compute_local_gram, map_patch_batches, solve_barycenter_weights
from patchfold.landmark.methods.lle.local_alignment import build_matrix_from_weights, solve_whitened_embedding
from patchfold.landmark.methods.lle.neighbor_selection import find_candidate_neighbors
from patchfold.landmark.neighbors import NeighborIndex
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.numerics.dense_linalg import compute_top_eigenpairs, fix_signs
from patchfold.landmark.out_of_sample.kernel_functions import (
    KernelExpansionMapper,
    KernelFunction,
    KernelReconstructionMapper,
    compute_feature_space_weights,
)
from patchfold.landmark.out_of_sample.reconstruction import build_reconstruction_mapper


def compute_kernel_weights(graph: LandmarkGraph) -> tuple[np.ndarray, np.ndarray]:
    """Return neighbor indices and weights, both (n_landmarks, n_neighbors), for G_ab = K_ii − K_ia − K_ib + K_ab."""
    kernel = KernelFunction.from_options(graph)
    points = graph.landmarks
    reg = graph.options["reg"]
    if not kernel.is_radial:
        return compute_feature_space_weights(
            kernel, points, points, find_candidate_neighbors(graph, 2), graph.n_neighbors, reg
        )

    def solve_batch(batch: slice) -> np.ndarray:
        gram_matrices = compute_local_gram(points[batch], points, graph.neighbor_indices[batch])
        squared_distances = np.einsum("iaa->ia", gram_matrices)[:, :, None]
        pairwise_distances = kernel.transform_distances(
            squared_distances + squared_distances.swapaxes(1, 2) - 2 * gram_matrices
        )
        squared_distances = kernel.transform_distances(squared_distances)
        return solve_barycenter_weights(
            (squared_distances + squared_distances.swapaxes(1, 2) - pairwise_distances) / 2, reg
        )

    return graph.neighbor_indices, map_patch_batches(solve_batch, graph.neighbor_indices)


def embed_kernel_lle(graph: LandmarkGraph) -> Layout:
    """Embed by kernel LLE (DeCoste, 2001), whose neighbors and Gram matrices come from the kernel K.

    The squared distance in feature space is K_ii − 2 K_ij + K_jj.
    """
    return solve_whitened_embedding(graph, build_matrix_from_weights(*compute_kernel_weights(graph)))


def build_kernel_lle_mapper(graph: LandmarkGraph, layout: Layout) -> KernelReconstructionMapper:
    return KernelReconstructionMapper(
        **vars(build_reconstruction_mapper(graph, layout)), kernel=KernelFunction.from_options(graph)
    )


def embed_kernel_pca(graph: LandmarkGraph) -> Layout:
    """Embed by kernel PCA (Schölkopf, Smola and Müller, 1998): Y = V √Λ, from the double-centered kernel matrix.

    Each landmark is weighted by the number of sampled rows nearest to it: the density-weighted Nyström method
    (Zhang and Kwok, 2009).
    """
    kernel = KernelFunction.from_options(graph)
    points = as_kernel_array(graph.landmarks)
    n_landmarks = len(graph.landmarks)
    n_components = graph.n_components
    sample_rows = graph.training_set.sample.rows  # including duplicates
    stride = max(1, len(sample_rows) // (50 * n_landmarks))
    rows = graph.training_set.scaling.apply(sample_rows[::stride]).rows
    nearest = NeighborIndex.from_points(points).query(rows, 1)[0][:, 0]
    counts = np.maximum(np.bincount(nearest, minlength=n_landmarks), 1)
    weights, sqrt_counts = counts / counts.sum(), np.sqrt(counts)
    kernel_matrix = np.empty((n_landmarks, n_landmarks))
    for start in range(0, n_landmarks, 256):
        kernel_matrix[start : start + 256] = kernel(points[start : start + 256], points)
    kernel_means = kernel_matrix @ weights
    kernel_matrix -= kernel_means
    kernel_matrix -= (kernel_means - kernel_means @ weights)[:, None]
    kernel_matrix *= sqrt_counts
    kernel_matrix *= sqrt_counts[:, None]
    if n_landmarks <= max(600, 8 * n_components):
        eigenvectors, eigenvalues = compute_top_eigenpairs(kernel_matrix, n_components)
    else:
        eigenvalues, eigenvectors = sparse_linalg.eigsh(
            kernel_matrix,
            n_components,
            which="LA",
            v0=graph.training_set.create_rng().standard_normal(n_landmarks),
        )
        eigenvectors = fix_signs(eigenvectors[:, ::-1])
        eigenvalues = np.maximum(eigenvalues[::-1], 0)
    scales = np.where(eigenvalues > 1e-10 * eigenvalues[0], eigenvalues, np.inf) ** -0.5
    coefficients = eigenvectors * sqrt_counts[:, None] * scales
    coefficients -= np.outer(weights, coefficients.sum(axis=0))
    mapper = KernelExpansionMapper(kernel, points, coefficients, -kernel_means @ coefficients)
    return Layout(mapper.transform(points).astype(np.float64), eigenvalues, mapper)
