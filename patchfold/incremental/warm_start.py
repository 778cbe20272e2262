"""Incremental refit: a warm-started embedding of all landmarks, rigidly aligned with the previous one."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from patchfold.incremental import neighbor_embedding
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.methods.lle.local_alignment import AlignmentMethod, solve_whitened_embedding
from patchfold.landmark.model import Model
from patchfold.landmark.numerics.eigen import AlignmentMatrix, estimate_largest_eigenvalue, to_explicit_matrix
from patchfold.landmark.numerics.linear_solvers import factorize
from patchfold.landmark.numerics.procrustes import compute_nearest_rotation
from patchfold.landmark.out_of_sample.reconstruction import build_convex_mapper

_MAX_ITERATIONS = 60


def refit_layout(model: Model, graph: LandmarkGraph) -> Layout:
    """Embed all landmarks of `model` with its method, warm-started if the solver supports it."""
    method_spec = model.settings.method_spec
    initial_coordinates = model.coordinates
    fit_metadata = model.fit_metadata
    if fit_metadata.get("refined"):
        layout = Layout(
            neighbor_embedding.reoptimize_embedding(model)[1],
            metadata={"method": fit_metadata["method"], "refined": True},
        )
        return replace(
            layout,
            mapper=build_convex_mapper(graph, layout),
            n_connected_components=fit_metadata["connected_components"],
        )
    if (
        isinstance(method_spec.compute_layout, AlignmentMethod)
        and method_spec.compute_layout.solve_embedding is solve_whitened_embedding
    ):
        solve_embedding = partial(_solve_with_warm_start, initial_coordinates)
        compute_layout = replace(method_spec.compute_layout, solve_embedding=solve_embedding)
        method_spec = replace(method_spec, compute_layout=compute_layout)
    return method_spec.fit_layout(graph)


def _solve_with_warm_start(
    initial_coordinates: np.ndarray, graph: LandmarkGraph, alignment: AlignmentMatrix
) -> Layout:
    """Run inverse iteration: solve M Y' = Y, center and whiten, until the cost trace(Y'MY) converges."""
    n_landmarks = len(graph.landmarks)
    if n_landmarks != len(initial_coordinates):  # one of several components
        return solve_whitened_embedding(graph, alignment)
    matrix = to_explicit_matrix(alignment)
    factors = factorize(matrix + 1e-14 * abs(matrix).sum(axis=1).max() * sparse.eye_array(n_landmarks))
    basis = initial_coordinates - initial_coordinates.mean(axis=0)
    cost = np.inf
    for _ in range(_MAX_ITERATIONS):
        basis = factors.solve(basis)
        basis = np.linalg.qr(basis - basis.mean(axis=0))[0]
        eigenvalues, rotation = np.linalg.eigh(basis.T @ (matrix @ basis))
        basis, previous_cost, cost = basis @ rotation, cost, eigenvalues.sum()
        if previous_cost - cost <= 1e-7 * abs(cost):
            break
    metadata = {"embedding_cost": float(cost), "largest_eigenvalue": estimate_largest_eigenvalue(matrix)}
    return Layout(basis * np.sqrt(n_landmarks), eigenvalues, metadata=metadata)


def fit_rigid_transform(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the rotation and translation that best map `source` to `target`, and the relative RMS residual."""
    centered_target = target - target.mean(axis=0)
    rotation = compute_nearest_rotation((source - source.mean(axis=0)).T @ centered_target)
    translation = target.mean(axis=0) - source.mean(axis=0) @ rotation
    residual = np.linalg.norm(source @ rotation + translation - target)
    return rotation, translation, float(residual / np.linalg.norm(centered_target))
