"""Alignment of two embeddings into one coordinate system, from the coordinates of matched row pairs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.errors import PatchfoldError
from patchfold.landmark.graph import adjacency, edge_lengths
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.methods.lle.local_alignment import build_ltsa_matrix
from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import (
    NeighborIndex,
    compute_euclidean_knn_graph,
    compute_exact_knn_graph,
    drop_self_neighbors,
)
from patchfold.landmark.neighbors.metric_index import compute_neighbor_squared_distances
from patchfold.landmark.numerics.eigen import compute_lowest_eigenpairs
from patchfold.landmark.numerics.procrustes import compute_nearest_rotation
from patchfold.landmark.out_of_sample.aligned import (
    AffineTransform,
    AlignedMapper,
    AlignmentTransform,
    BarycentricTransform,
)
from patchfold.landmark.selection import quality
from patchfold.landmark.selection.reported_metrics import get_metric_n_neighbors

#: Maps the pairs' coordinates in the first and second embedding to one transform for each embedding.
Aligner = Callable[[np.ndarray, np.ndarray], tuple[AlignmentTransform, AlignmentTransform]]

_N_FOLDS, _MAX_EVALUATED_PAIRS = 5, 5000
_N_EXTRA_EIGENVECTORS = 4


def _fit_linear_alignment(
    fit_matrix: Callable[[np.ndarray, np.ndarray], np.ndarray], first: np.ndarray, second: np.ndarray
) -> tuple[AlignmentTransform, AlignmentTransform]:
    """Return the identity for `first`, and the affine transform from `fit_matrix` that maps `second` onto it."""
    matrix, n_components = fit_matrix(*_center_pairs(first, second)), first.shape[1]
    return AffineTransform(np.eye(n_components), np.zeros(n_components)), AffineTransform(
        matrix, first.mean(axis=0) - second.mean(axis=0) @ matrix
    )


def _center_pairs(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Center `first` and `second`, each (n_pairs, n_components), and validate that both have full rank."""
    n_components = first.shape[1]
    centered = (
        [points - points.mean(axis=0) for points in (first, second)] if len(first) > n_components else []
    )
    if not centered or any(np.linalg.matrix_rank(points, rtol=1e-6) < n_components for points in centered):
        raise PatchfoldError(
            f"Aligning {n_components} components needs {n_components + 1} pairs that are affinely "
            f"independent, and the {len(first)} given are not. "
            "Pass more `pairs`, distributed over the embedding."
        )
    return centered


def _fit_rotation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return compute_nearest_rotation(second.T @ first)


def _fit_scaled_rotation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    rotation = _fit_rotation(first, second)
    return rotation * np.vdot(second @ rotation, first) / np.vdot(second, second)


LINEAR_ALIGNERS: dict[str, Aligner] = {
    "procrustes": partial(_fit_linear_alignment, _fit_scaled_rotation),
    "rigid": partial(_fit_linear_alignment, _fit_rotation),
    "affine": partial(_fit_linear_alignment, lambda first, second: np.linalg.lstsq(second, first)[0]),
}
ALIGNMENT_METHODS = (*LINEAR_ALIGNERS, "joint")


class JointAligner:
    """LTSA of both models' landmarks together, with a quadratic penalty on the distance within each pair."""

    def __init__(self, first: Model, second: Model) -> None:
        self.warps = [BarycentricTransform(model.coordinates, model.coordinates) for model in (first, second)]
        points = [model.index.points.astype(np.float64) for model in (first, second)]
        neighbor_indices = [_find_patch_neighbors(model) for model in (first, second)]
        n_components = first.n_components
        landmark_graphs = [
            LandmarkGraph(cast(Any, None), landmarks, n_components, 0, {}) for landmarks in points
        ]
        self.alignment_matrix = sparse.block_diag(
            list(map(build_ltsa_matrix, landmark_graphs, neighbor_indices, strict=True)), "csr"
        )
        self.edges = adjacency.build_knn_graph(points[0], neighbor_indices[0])

    def __call__(
        self, first: np.ndarray, second: np.ndarray
    ) -> tuple[AlignmentTransform, AlignmentTransform]:
        n_components, n_first_landmarks = _center_pairs(first, second)[0].shape[1], self.edges.shape[0]
        step = -(-len(first) // n_first_landmarks)  # more constraints than landmarks would only add stiffness
        constraints = sparse.hstack(
            [
                _build_interpolation_matrix(self.warps[0], first[::step]),
                -_build_interpolation_matrix(self.warps[1], second[::step]),
            ]
        )
        matrix = sparse.csr_array(self.alignment_matrix + constraints.T @ constraints)
        if (n_connected_components := csgraph.connected_components(matrix, directed=False)[0]) > 1:
            raise PatchfoldError(
                f"The joint neighbor graph has {n_connected_components} connected components, which a joint "
                'embedding would collapse to points. Use `method="procrustes"` or `method="affine"`.'
            )
        eigenvectors = compute_lowest_eigenpairs(
            matrix, min(n_components + _N_EXTRA_EIGENVECTORS, n_first_landmarks - 2)
        )[0]
        # Transform the eigenvectors linearly to restore the first set's edge lengths, then its orientation.
        restored = edge_lengths.restore_edge_lengths(
            eigenvectors[:n_first_landmarks], self.edges, n_components
        )
        restored = LINEAR_ALIGNERS["procrustes"](
            self.warps[0].source_coordinates.astype(np.float64), restored
        )[1](restored)
        design = np.column_stack([eigenvectors, np.ones(len(eigenvectors))])
        aligned = design @ np.linalg.lstsq(design[:n_first_landmarks], restored)[0]
        return replace(self.warps[0], target_coordinates=aligned[:n_first_landmarks]), replace(
            self.warps[1], target_coordinates=aligned[n_first_landmarks:]
        )


def _find_patch_neighbors(model: Model) -> np.ndarray:
    """Return each landmark's input-space neighbors that are nearest in the embedding, so no patch spans a fold."""
    points, coordinates = model.index.points, model.coordinates
    n_neighbors = min(max(10, 2 * model.n_components + 2), len(points) - 1)
    candidates = compute_exact_knn_graph(
        points, min(n_neighbors + n_neighbors // 2, len(points) - 1), model.settings.metric
    )[0]
    return np.take_along_axis(
        candidates,
        np.argsort(compute_neighbor_squared_distances(coordinates, coordinates, candidates))[:, :n_neighbors],
        1,
    )


def _build_interpolation_matrix(warp: BarycentricTransform, points: np.ndarray) -> sparse.csr_array:
    """Return the (n_points, n_landmarks) weights that interpolate `points` from the landmarks of `warp`."""
    neighbors, weights = warp.compute_barycentric_weights(points)
    landmarks, weights = (
        neighbors.to_row_order(neighbors.neighbor_indices),
        neighbors.to_row_order(weights).astype(np.float64),
    )
    weights /= weights.sum(
        axis=1, keepdims=True
    )  # in float64, or the penalty would not be translation invariant
    indptr = np.arange(len(points) + 1) * weights.shape[1]
    return sparse.csr_array(
        (weights.ravel(), landmarks.ravel(), indptr), (len(points), len(warp.source_coordinates))
    )


def transform_model(model: Model, transform: AlignmentTransform) -> Model:
    """Return a copy of `model` whose output is mapped by `transform` into the shared coordinate system."""
    return replace(
        model,
        coordinates=transform(model.coordinates),
        mapper=AlignedMapper(model.mapper, transform),
        fit_metadata=model.summary,
    )


def compute_cross_nnc(
    first: np.ndarray, second: np.ndarray, n_neighbors: int, evaluated_rows: Any = slice(None)
) -> float:
    """Return the fraction of a point's neighbors in `first` whose partners in `second` are also its neighbors."""
    cross_neighbors = drop_self_neighbors(*NeighborIndex.from_points(second).query(first, n_neighbors + 1))[0]
    return quality.compute_neighbor_overlap(
        compute_euclidean_knn_graph(first, n_neighbors)[0][evaluated_rows], cross_neighbors[evaluated_rows]
    )


def cross_validate_alignment(
    aligner: Aligner, first: np.ndarray, second: np.ndarray, seed: int
) -> dict[str, Any]:
    """Return k-fold cross-validated metrics of `aligner`. Neighbors are searched among the pairs only."""
    order = np.random.default_rng(seed).permutation(len(first))
    first, second, evaluated = first[order], second[order], slice(_MAX_EVALUATED_PAIRS)
    n_neighbors, folds = get_metric_n_neighbors(len(first[evaluated])), np.arange(len(first)) % _N_FOLDS
    metrics = dict.fromkeys(("nnc", "cross_nnc", "cross_nnc_before", "error"), cast(float | None, None))
    with suppress(PatchfoldError):  # a training split has too few pairs to determine an alignment
        totals = np.zeros(3)
        for fold in np.unique(folds):
            transforms = aligner(first[folds != fold], second[folds != fold])
            test_mask = folds[evaluated] == fold
            first_aligned, second_aligned = transforms[0](first[evaluated]), transforms[1](second[evaluated])
            nnc = quality.compute_neighbor_overlap(
                compute_euclidean_knn_graph(first_aligned, n_neighbors)[0][test_mask],
                compute_euclidean_knn_graph(second_aligned, n_neighbors)[0][test_mask],
            )
            error = (
                np.mean(np.sum((first_aligned - second_aligned)[test_mask] ** 2, axis=1))
                / first_aligned.var(axis=0).sum()
            )
            totals += test_mask.mean() * np.array(
                [nnc, compute_cross_nnc(first_aligned, second_aligned, n_neighbors, test_mask), error]
            )
        cross_nnc_before = compute_cross_nnc(first[evaluated], second[evaluated], n_neighbors)
        metrics = {
            "nnc": totals[0],
            "cross_nnc": totals[1],
            "cross_nnc_before": cross_nnc_before,
            "error": totals[2] ** 0.5,
        }
    return {"neighbors": n_neighbors, **metrics}
