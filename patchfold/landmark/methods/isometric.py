"""Distance-preserving methods: landmark Isomap, and the rigid alignment of tangent patches."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from patchfold.landmark.graph.adjacency import build_knn_graph, compute_geodesic_distances, connect_components
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.graph.patches import build_patches, compute_local_pca
from patchfold.landmark.numerics.dense_linalg import compute_pca_scores, compute_top_eigenpairs
from patchfold.landmark.numerics.linear_solvers import factorize
from patchfold.landmark.numerics.procrustes import compute_nearest_rotations
from patchfold.landmark.training.landmark_sampling import project_on_leading_axes

_MAX_EXACT_ISOMAP_LANDMARKS = 2500  # up to this count, every landmark is a pivot
_MAX_SYNCHRONIZED_COMPONENTS = 3  # above this, the connection Laplacian's factors are nearly dense


def compute_pivot_geodesics(graph: LandmarkGraph, n_pivots: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of random pivot landmarks, and their geodesic distances of shape (n_pivots, n_landmarks)."""
    n_landmarks = len(graph.landmarks)
    n_pivots = min(n_landmarks, max(n_pivots, 4 * graph.n_components))
    pivots = np.sort(graph.training_set.create_rng().choice(n_landmarks, n_pivots, replace=False))
    return pivots, compute_geodesic_distances(connect_components(graph.landmarks, graph.adjacency), pivots)


def compute_landmark_mds(pivots: np.ndarray, distances: np.ndarray, n_components: int) -> np.ndarray:
    """Embed by landmark MDS (de Silva and Tenenbaum, 2004): classical MDS of the pivots, then triangulation.

    `distances` has shape (n_pivots, n_landmarks), and the result (n_landmarks, n_components).
    """
    squared_distances = distances**2
    squared_distances -= squared_distances[:, pivots].mean(axis=1, keepdims=True)
    squared_distances -= squared_distances.mean(axis=0)
    eigenvectors, eigenvalues = compute_top_eigenpairs(-squared_distances[:, pivots] / 2, n_components)
    coordinates = -squared_distances.T @ (
        eigenvectors / (2 * np.sqrt(np.maximum(eigenvalues, 1e-12 * eigenvalues[0])))
    )
    return compute_pca_scores(coordinates * (eigenvalues > 1e-12 * eigenvalues[0]), n_components)


def embed_isomap(graph: LandmarkGraph) -> Layout:
    """Embed by Isomap (Tenenbaum, de Silva and Langford, 2000): classical MDS of the geodesic distances D.

    Y = V √Λ, from the top eigenpairs of −½ H D² H, where H is the centering matrix and D is squared elementwise.
    """
    n_landmarks = len(graph.landmarks)
    is_exact = n_landmarks <= _MAX_EXACT_ISOMAP_LANDMARKS and graph.explicit_adjacency is None
    if graph.explicit_adjacency is not None:  # k-NN edges give straighter paths than Hebbian edges
        graph = replace(graph, explicit_adjacency=build_knn_graph(graph.landmarks, graph.neighbor_indices))
    n_pivots = graph.options["pivots"] or (n_landmarks if is_exact else 300)
    return Layout(compute_landmark_mds(*compute_pivot_geodesics(graph, n_pivots), graph.n_components))


class AsRigidAsPossible:
    """As-rigid-as-possible (ARAP) alignment, by the local and global steps of Liu et al. (2008).

    It minimizes Σ wᵢ |Yᵢ − Tᵢ Rᵢ|² over the embedding and the orthogonal Rᵢ. Tᵢ holds the tangent coordinates of
    patch i, and Yᵢ its centered points in the embedding.
    """

    def __init__(self, graph: LandmarkGraph) -> None:
        self.graph, self.patches = graph, build_patches(graph.neighbor_indices)
        n_landmarks, patch_size = self.patches.shape
        self.pca_scores, eigenvalues = compute_local_pca(graph.landmarks, self.patches, graph.n_components)
        self.tangent_coordinates = self.pca_scores * np.sqrt(eigenvalues[:, None, : graph.n_components])
        total_variances = np.maximum(eigenvalues.sum(axis=1), 1e-300)
        residual_ratios = eigenvalues[:, graph.n_components :].sum(axis=1) / total_variances
        #: Whether the median patch is close to its tangent space.
        self.has_flat_patches = bool(np.median(residual_ratios) < 0.15)
        # Down-weight patches with a large residual, such as those that span two layers of the manifold.
        self.patch_weights = 1 / (1 + (residual_ratios / (3 * np.median(residual_ratios) + 1e-3)) ** 2)
        nodes = self.patches.ravel()
        indptr = np.arange(n_landmarks + 1) * patch_size
        self.accumulation_matrix = sparse.csr_array(
            (np.repeat(self.patch_weights, patch_size), (nodes, np.arange(n_landmarks * patch_size)))
        )
        incidence = sparse.csr_array((np.repeat(np.sqrt(self.patch_weights), patch_size), nodes, indptr))
        degrees = self.accumulation_matrix.sum(axis=1)
        self.laplacian = factorize(
            sparse.diags_array(degrees * (1 + 1e-10)) - incidence.T @ incidence / patch_size
        )

    def __call__(self, initial_coordinates: np.ndarray, max_iter: int = 40) -> np.ndarray:
        """Return the aligned coordinates, shape (n_landmarks, n_components), after at most `max_iter` iterations."""
        if self.has_flat_patches and self.graph.n_components <= _MAX_SYNCHRONIZED_COMPONENTS:
            initializations = (
                self._run_global_step(self._run_local_step(initial_coordinates)),
                self._run_global_step(self.tangent_coordinates @ self._synchronize_rotations()),
            )
            initial_coordinates = min(
                (self._run_iterations(candidate, 4) for candidate in initializations),
                key=self._compute_energy,
            )
        return compute_pca_scores(
            self._run_iterations(initial_coordinates, max_iter), self.graph.n_components
        )

    def _run_iterations(self, coordinates: np.ndarray, max_iter: int) -> np.ndarray:
        previous = lookahead = coordinates
        for iteration in range(max_iter):
            coordinates = self._run_global_step(self._run_local_step(lookahead))
            if np.linalg.norm(coordinates - previous) < 2e-5 * np.linalg.norm(coordinates):
                break
            # Nesterov momentum: without it, a long-range bend converges very slowly.
            lookahead = coordinates + iteration / (iteration + 3) * (coordinates - previous)
            previous = coordinates
        return coordinates

    def _run_local_step(self, coordinates: np.ndarray) -> np.ndarray:
        """Rotate each patch's tangent coordinates onto `coordinates` (orthogonal Procrustes)."""
        return self.tangent_coordinates @ compute_nearest_rotations(
            self.tangent_coordinates.swapaxes(1, 2) @ np.take(coordinates, self.patches, 0)
        )

    def _run_global_step(self, rotated_patches: np.ndarray) -> np.ndarray:
        """Return the least-squares coordinates for `rotated_patches`, by one solve with the graph Laplacian."""
        coordinates = self.laplacian.solve(
            self.accumulation_matrix @ rotated_patches.reshape(-1, self.graph.n_components)
        )
        return coordinates - coordinates.mean(axis=0)

    def _compute_energy(self, coordinates: np.ndarray) -> float:
        residuals = coordinates[self.patches] - self._run_local_step(coordinates)
        return float(self.patch_weights @ residuals.var(axis=1).sum(axis=1))

    def _synchronize_rotations(self) -> np.ndarray:
        """Return (n_landmarks, d, d) rotations that align neighboring tangent bases, by the connection Laplacian.

        Geodesic distances barely constrain the width of a long strip, so an Isomap initialization is often twisted.
        """
        neighbor_indices, d = self.graph.neighbor_indices, self.graph.n_components
        m, k = neighbor_indices.shape
        points = project_on_leading_axes(self.graph.landmarks)
        tangent_bases = points[self.patches].swapaxes(1, 2) @ self.pca_scores
        tangent_bases /= np.maximum(np.linalg.norm(tangent_bases, axis=1, keepdims=True), 1e-300)
        products = [tangent_bases.swapaxes(1, 2) @ tangent_bases[column] for column in neighbor_indices.T]
        relative_rotations = compute_nearest_rotations(np.stack(products, 1))
        weights = self.patch_weights[:, None] * self.patch_weights[neighbor_indices]
        blocks = (relative_rotations * weights[..., None, None]).reshape(-1, d, d)
        connection_matrix = sparse.bsr_array(
            (blocks, neighbor_indices.ravel(), np.arange(m + 1) * k), shape=(m * d, m * d)
        ).tocsr()
        degrees = weights.sum(axis=1) + np.bincount(neighbor_indices.ravel(), weights.ravel(), m)
        connection_laplacian = factorize(
            sparse.diags_array(np.repeat(degrees, d) * (1 + 1e-10)) - connection_matrix - connection_matrix.T
        )
        rotations = np.zeros((m, d, d))
        rotations[np.argmax(degrees)] = np.eye(d)
        for _ in range(3):
            rotations = compute_nearest_rotations(
                connection_laplacian.solve(rotations.reshape(-1, d)).reshape(m, d, d)
            )
        return rotations


def embed_rigid(graph: LandmarkGraph) -> Layout:
    """Embed by ARAP alignment of the tangent patches (Liu et al., 2008), initialized by Isomap or PCA."""
    if graph.options["start"] == "pca":
        initial_coordinates = compute_pca_scores(graph.landmarks, graph.n_components)
    else:
        initial_coordinates = compute_landmark_mds(*compute_pivot_geodesics(graph, 100), graph.n_components)
    return Layout(AsRigidAsPossible(graph)(initial_coordinates, graph.options["iterations"]))
