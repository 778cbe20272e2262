"""Locally Linear Landmarks (Vladymyrov and Carreira-Perpiñán, 2013): LLE of all rows, solved on the landmarks.

Z reconstructs each row from its d + 1 nearest landmarks, and W from its k nearest rows. The landmark coordinates
are the lowest solutions of Z'MZ u = λ Z'Z u with M = (I − W)'(I − W). Both matrices are sums over rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import linalg as sparse_linalg

from patchfold.errors import PatchfoldError, UsageError
from patchfold.landmark.graph import components, edge_lengths
from patchfold.landmark.graph.adjacency import build_graph_from_edges
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.graph.patches import build_patches, compute_local_gram, solve_barycenter_weights
from patchfold.landmark.neighbors import find_exact_neighbors
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.numerics.dense_linalg import compute_pca_scores, compute_top_eigenpairs, fix_signs
from patchfold.landmark.numerics.linear_solvers import factorize
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper
from patchfold.landmark.training.landmark_sampling import find_distinct_indices

#: The default of the option `rows`: the number of sampled rows in the alignment matrix.
DEFAULT_ROW_COUNT = 30_000
_MAX_DENSE_SOLVER_SIZE = 600


class LandmarkWeights(NamedTuple):
    """Sparse rows of Z. Both arrays have shape (n_rows, ..., n_components + 1)."""

    landmark_indices: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_rows(cls, graph: LandmarkGraph, rows: np.ndarray) -> LandmarkWeights:
        """Return the LLE weights of `rows` over their nearest landmarks, one-hot for a row that is a landmark."""
        n_neighbors = graph.n_components + 1
        landmark_indices = find_exact_neighbors(graph.search.metric, rows, graph.landmarks, n_neighbors)[0]
        weights = solve_barycenter_weights(
            compute_local_gram(rows, graph.landmarks, landmark_indices), graph.options["reg"]
        )
        nearest_landmarks = as_kernel_array(graph.landmarks)[landmark_indices[:, 0]]
        is_landmark = (nearest_landmarks == as_kernel_array(rows)).all(axis=1)
        weights[is_landmark] = np.eye(1, n_neighbors)
        return cls(landmark_indices, weights)

    def compute_gram_matrix(self, n_landmarks: int) -> sparse.csr_array:
        """Return Z'Z, shape (n_landmarks, n_landmarks). Row i of Z is the sum of all entries of `weights[i]`."""
        indptr = np.arange(len(self.weights) + 1) * self.weights[0].size
        weight_matrix = sparse.csr_array(
            (self.weights.ravel(), self.landmark_indices.ravel(), indptr), (len(indptr) - 1, n_landmarks)
        )
        weight_matrix = weight_matrix.copy()
        weight_matrix.sum_duplicates()
        return (weight_matrix.T @ weight_matrix).tocsr()


@dataclass(frozen=True)
class ReducedEigenproblem:
    """The additive contribution of `n_rows` rows to the generalized eigenproblem on the landmarks."""

    cost: sparse.csr_array  #: Z'MZ
    mass: sparse.csr_array  #: Z'Z
    n_rows: int

    @classmethod
    def from_patches(
        cls, graph: LandmarkGraph, rows: np.ndarray, patches: np.ndarray, landmark_weights: LandmarkWeights
    ) -> ReducedEigenproblem:
        """Return the contribution of `patches`, shape (n_patches, n_neighbors + 1).

        A patch holds an index into `rows`, followed by its neighbors'. `landmark_weights` covers all of `rows`.
        """
        n_landmarks, center_indices = len(graph.landmarks), patches[:, 0]
        weights = solve_barycenter_weights(
            compute_local_gram(rows[center_indices], rows, patches[:, 1:]), graph.options["reg"]
        )
        residual_weights = np.column_stack([np.ones(len(weights)), -weights])[..., None]
        residuals = LandmarkWeights(
            landmark_weights.landmark_indices[patches], residual_weights * landmark_weights.weights[patches]
        )
        center_weights = LandmarkWeights(
            landmark_weights.landmark_indices[center_indices], landmark_weights.weights[center_indices]
        )
        return cls(
            residuals.compute_gram_matrix(n_landmarks),
            center_weights.compute_gram_matrix(n_landmarks),
            len(patches),
        )

    def __add__(self, other: ReducedEigenproblem) -> ReducedEigenproblem:
        return ReducedEigenproblem(self.cost + other.cost, self.mass + other.mass, self.n_rows + other.n_rows)


def validate_lll_parameters(n_components: int | None, options: Mapping[str, Any]) -> None:
    if options.get("rows") is not None and options.get("graph") is not None:
        raise UsageError(
            "The options graph and rows are mutually exclusive, because graph uses every row. Pass only one."
        )


def embed_lll(graph: LandmarkGraph) -> Layout:
    """Embed by LLL, with an alignment matrix over the landmarks and a sample of the other rows."""
    if graph.options["graph"] is not None:
        raise UsageError(
            "The option graph needs the rows of an input on disk. Use `embed`, or the option rows."
        )
    training_set, n_rows = graph.training_set, graph.options["rows"] or DEFAULT_ROW_COUNT
    selected_indices = np.sort(training_set.create_rng().permutation(len(training_set.rows))[:n_rows])
    rows = np.concatenate([graph.landmarks, training_set.rows[selected_indices]], dtype=np.float32)
    rows = rows[find_distinct_indices(rows)]
    patches = build_patches(graph.search.compute_knn_graph(rows, graph.n_neighbors)[0])
    landmark_weights = LandmarkWeights.from_rows(graph, rows)
    batch_size = max(1, (1 << 20) // patches.shape[1] ** 2)
    first_term, *other_terms = (
        ReducedEigenproblem.from_patches(graph, rows, patches[start : start + batch_size], landmark_weights)
        for start in range(0, len(rows), batch_size)
    )
    return solve_reduced_eigenproblem(graph, sum(other_terms, first_term))


def solve_reduced_eigenproblem(graph: LandmarkGraph, eigenproblem: ReducedEigenproblem) -> Layout:
    """Return the layout with Y'Y = n_rows·I over the rows. Connected components are solved separately."""
    adjacency = build_graph_from_edges(graph.landmarks, *sparse.triu(eigenproblem.cost, 1).nonzero())
    component_indices = components.split_components(replace(graph, explicit_adjacency=adjacency))
    if len(component_indices) == 1:
        coordinates, eigenvalues = _solve_generalized_eigenproblem(
            eigenproblem.cost, eigenproblem.mass, graph.n_components
        )
    else:
        component_embeddings = [
            _embed_component(graph, eigenproblem, adjacency, member_indices)
            for member_indices in component_indices
        ]
        coordinates = components.arrange_components(graph.landmarks, component_indices, component_embeddings)
        eigenvalues = None
        coordinates *= np.sqrt(graph.n_components / np.vdot(coordinates, eigenproblem.mass @ coordinates))
    coordinates = coordinates * np.sqrt(eigenproblem.n_rows)
    mapper = ReconstructionMapper(as_kernel_array(coordinates), graph.n_components + 1, graph.options["reg"])
    return Layout(
        coordinates, eigenvalues, mapper, {"aligned_rows": eigenproblem.n_rows}, len(component_indices)
    )


def _embed_component(
    graph: LandmarkGraph,
    eigenproblem: ReducedEigenproblem,
    adjacency: sparse.csr_array,
    member_indices: np.ndarray,
) -> np.ndarray:
    if len(member_indices) <= graph.n_components + 2:
        return compute_pca_scores(graph.landmarks[member_indices], graph.n_components)
    cost, mass, adjacency = (
        matrix[member_indices][:, member_indices]
        for matrix in (eigenproblem.cost, eigenproblem.mass, adjacency)
    )
    return edge_lengths.restore_edge_lengths(
        _solve_generalized_eigenproblem(cost, mass, graph.n_components)[0], adjacency, graph.n_components
    )


def _solve_generalized_eigenproblem(
    cost: sparse.csr_array, mass: sparse.csr_array, n_components: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest `n_components` non-constant eigenpairs (u, λ) of cost·u = λ mass·u, with u'·mass·u = 1."""
    n_landmarks = cost.shape[0]
    mass = mass + 1e-10 * sparse.eye_array(n_landmarks)  # a landmark that no row uses would make it singular
    if n_landmarks <= max(_MAX_DENSE_SOLVER_SIZE, 4 * n_components):
        eigenvectors = linalg.eigh(cost.toarray(), mass.toarray(), subset_by_index=(0, n_components))[1]
    else:
        inverse = sparse_linalg.LinearOperator(
            (n_landmarks, n_landmarks), factorize(cost + 1e-12 * mass).solve, dtype=float
        )
        initial_vector = np.random.default_rng(0).standard_normal(n_landmarks)
        try:
            eigenvectors = sparse_linalg.eigsh(
                cost, n_components + 1, mass, -1e-12, v0=initial_vector, maxiter=100, tol=1e-9, OPinv=inverse
            )[1]
        except sparse_linalg.ArpackError as error:
            raise PatchfoldError("The eigensolver did not converge. Raise the option reg.") from error
    # Near-zero eigenvalues mix the constant into the other eigenvectors, so project it out, not drop it.
    eigenvectors -= mass.sum(axis=0) @ eigenvectors / mass.sum()
    eigenvectors = (
        eigenvectors @ compute_top_eigenpairs(eigenvectors.T @ (mass @ eigenvectors), n_components)[0]
    )
    eigenvalues, rotation = linalg.eigh(
        eigenvectors.T @ (cost @ eigenvectors), eigenvectors.T @ (mass @ eigenvectors)
    )
    return fix_signs(eigenvectors @ rotation), eigenvalues
