"""Methods based on the graph Laplacian: Laplacian eigenmaps, and their linear form LPP."""

import numpy as np
from scipy import linalg, sparse

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.neighbors.metric_index import compute_neighbor_squared_distances
from patchfold.landmark.numerics.dense_linalg import compute_eigenpair_range, fix_signs
from patchfold.landmark.numerics.eigen import compute_lowest_eigenpairs
from patchfold.landmark.out_of_sample.affinity import AffinityMapper
from patchfold.landmark.out_of_sample.linear import LinearMapper
from patchfold.landmark.out_of_sample.reconstruction import build_reconstruction_mapper

_MIN_AFFINITY = 1e-10  # an underflow to 0 would disconnect the graph


def _compute_heat_kernel_inputs(graph: LandmarkGraph) -> tuple[np.ndarray, float]:
    """Return squared neighbor distances (n_landmarks, n_neighbors), and gamma = 1/(2σ²), or 0 for binary weights."""
    squared_distances = compute_neighbor_squared_distances(
        graph.landmarks, graph.landmarks, graph.neighbor_indices
    ).astype(np.float64)
    if graph.options["weights"] == "binary":
        return squared_distances, 0.0
    sigma = graph.options["sigma"] or np.median(np.sqrt(squared_distances[squared_distances > 0]))
    return squared_distances, 0.5 / float(sigma) ** 2


def build_affinity_matrix(graph: LandmarkGraph) -> sparse.csr_array:
    """Return the symmetric matrix A of heat-kernel weights exp(−r²/2σ²). D holds its row sums, and L = D − A."""
    n_landmarks, n_neighbors = graph.neighbor_indices.shape
    squared_distances, gamma = _compute_heat_kernel_inputs(graph)
    weights = np.maximum(np.exp(-gamma * squared_distances), _MIN_AFFINITY).ravel()
    directed = sparse.csr_array(
        (weights, graph.neighbor_indices.flatten(), np.arange(n_landmarks + 1) * n_neighbors),
        shape=(n_landmarks, n_landmarks),
    )
    return directed.maximum(directed.T)


def embed_eigenmaps(graph: LandmarkGraph) -> Layout:
    """Embed by Laplacian eigenmaps (Belkin and Niyogi, 2003): the lowest solutions of L y = λ D y.

    They are normalized so that Y'DY = I and Y'D1 = 0.
    """
    affinity_matrix = build_affinity_matrix(graph)
    sqrt_degrees = np.sqrt(affinity_matrix.sum(axis=1))
    normalized_laplacian = (
        sparse.eye_array(len(sqrt_degrees)) - affinity_matrix / sqrt_degrees / sqrt_degrees[:, None]
    )
    eigenvectors, eigenvalues = compute_lowest_eigenpairs(
        normalized_laplacian.tocsr(), graph.n_components, sqrt_degrees
    )
    return Layout(eigenvectors / sqrt_degrees[:, None], eigenvalues)


def build_eigenmaps_mapper(graph: LandmarkGraph, layout: Layout) -> AffinityMapper:
    """Return the Nyström extension: the affinity-weighted mean of the neighbors' coordinates, divided by 1 − λ."""
    axis_scales = np.ones(graph.n_components)
    # The arranged coordinates of several connected components are not eigenvectors.
    if layout.eigenvalues is not None and layout.n_connected_components == 1:
        axis_scales /= np.maximum(1 - layout.eigenvalues, 0.1)
    base_mapper = build_reconstruction_mapper(graph, layout)
    return AffinityMapper(
        **vars(base_mapper),
        gamma=min(_compute_heat_kernel_inputs(graph)[1], 1e30),
        axis_scales=as_kernel_array(axis_scales),
    )


def embed_lpp(graph: LandmarkGraph) -> Layout:
    """Embed by locality preserving projections (He and Niyogi, 2003): the lowest solutions of X'LX a = λ X'DX a.

    The solutions are restricted to the row space of X.
    """
    affinity_matrix = build_affinity_matrix(graph)
    n_components = graph.n_components
    degrees = affinity_matrix.sum(axis=1)
    origin = (
        degrees @ graph.landmarks / degrees.sum()
        if graph.options["center"]
        else graph.training_set.scaling.origin
    )
    sqrt_degrees = np.sqrt(degrees)[:, None]
    whitened, singular_values, axes = linalg.svd(
        (graph.landmarks - origin) * sqrt_degrees, full_matrices=False
    )
    rank = int(np.count_nonzero(singular_values > 1e-6 * singular_values[0]))
    whitened = whitened[:, :rank] / sqrt_degrees
    laplacian = sparse.diags_array(degrees) - affinity_matrix
    eigenvectors, eigenvalues = compute_eigenpair_range(
        whitened.T @ (laplacian @ whitened), 0, min(n_components, rank)
    )
    directions = fix_signs(axes[:rank].T @ (eigenvectors / singular_values[:rank, None]))
    if graph.options["unit_directions"]:
        directions /= np.linalg.norm(directions, axis=0)
    directions = np.pad(directions, ((0, 0), (0, n_components - len(eigenvalues))))
    return Layout((graph.landmarks - origin) @ directions, eigenvalues, LinearMapper(origin, directions))
