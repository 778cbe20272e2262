"""Coordinates for landmarks that are added to a manifold, with the old ones pinned.

An eigenproblem extrapolates badly, because only the boundary constrains it. The new landmarks are instead embedded
as rigidly as possible (ARAP) together with the nearest old ones, the result is rotated onto those, and the residual
at the boundary is distributed by harmonic interpolation. Lengths come from the input and from the last fit's scale,
never from earlier updates, so errors do not compound. This needs only the old coordinates, from any method.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.incremental.free_space import find_free_position
from patchfold.landmark.graph import components, edge_lengths
from patchfold.landmark.graph.adjacency import (
    build_graph_from_edges,
    build_hebbian_graph,
    build_knn_graph,
    build_symmetric_matrix,
    get_edges,
)
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.methods.isometric import (
    AsRigidAsPossible,
    compute_landmark_mds,
    compute_pivot_geodesics,
)
from patchfold.landmark.neighbors import NeighborIndex, compute_euclidean_knn_graph
from patchfold.landmark.numerics.dense_linalg import compute_pca_scores
from patchfold.landmark.numerics.linear_solvers import factorize
from patchfold.landmark.numerics.procrustes import compute_nearest_rotation
from patchfold.landmark.selection.candidate_graphs import MAX_MANIFOLD_DIMENSION

#: An edge that the layout stretches this many times more than its neighbors crosses a discontinuity.
_MAX_STRETCH_RATIO = 3
_MAX_ISOMETRIC_STRESS = 0.03


class Extension(NamedTuple):
    coordinates: np.ndarray  #: of all landmarks, the old ones first and unchanged
    adjacency: sparse.csr_array
    stress: float = 0


def extend_manifold_embedding(
    graph: LandmarkGraph, old_coordinates: np.ndarray, rows: np.ndarray, n_fitted: int
) -> tuple[np.ndarray, sparse.csr_array]:
    """Embed the landmarks after the first `len(old_coordinates)`; return all coordinates and the adjacency matrix.

    `rows` are scaled rows around the added landmarks. The first `n_fitted` landmarks were embedded by a fit.
    """
    old_adjacency = _build_old_adjacency(graph, old_coordinates)
    if len(old_coordinates) == len(graph.landmarks):
        return old_coordinates, old_adjacency
    metric_transform = _fit_metric_transform(old_coordinates[:n_fitted], old_adjacency[:n_fitted, :n_fitted])
    best = None
    for new_adjacency in _build_candidate_adjacencies(graph, len(old_coordinates), rows):
        candidate = _embed_new_region(
            replace(graph, explicit_adjacency=old_adjacency.maximum(new_adjacency)),
            old_coordinates @ metric_transform,
        )
        # A sparser graph is always slightly lower in stress, so only a large decrease indicates a shortcut.
        if best is None or candidate.stress < best.stress / 2:
            best = candidate
        if best.stress < _MAX_ISOMETRIC_STRESS:
            break
    assert best is not None
    added_coordinates = best.coordinates[len(old_coordinates) :] @ np.linalg.pinv(metric_transform)
    return np.vstack([old_coordinates, added_coordinates]), best.adjacency


def _fit_metric_transform(coordinates: np.ndarray, adjacency: sparse.csr_array) -> np.ndarray:
    """Return the linear map that restores the input's edge lengths, since many methods whiten or rescale."""
    n_components = coordinates.shape[1]
    starts, ends, distances = get_edges(adjacency)
    edge_vectors = coordinates[starts] - coordinates[ends]
    # A supervised method can collapse each class to a point, or leave an axis unused.
    if (
        n_components > MAX_MANIFOLD_DIMENSION
        or np.linalg.matrix_rank(edge_vectors, 1e-6 * np.linalg.norm(coordinates)) < n_components
    ):
        return np.eye(n_components) / (np.median(np.linalg.norm(edge_vectors, axis=1) / distances) or 1)
    return np.linalg.lstsq(
        coordinates - coordinates.mean(axis=0),
        edge_lengths.restore_edge_lengths(coordinates, adjacency, n_components),
    )[0]


def _build_old_adjacency(graph: LandmarkGraph, old_coordinates: np.ndarray) -> sparse.csr_array:
    """Return the edges between old landmarks, except those that their embedding stretches abnormally."""
    neighbor_indices, squared_distances = compute_euclidean_knn_graph(
        graph.landmarks[: len(old_coordinates)],
        min(graph.n_components + 6, len(old_coordinates) - 1),
    )
    embedded_lengths = np.linalg.norm(old_coordinates[neighbor_indices] - old_coordinates[:, None], axis=2)
    stretch = embedded_lengths / np.sqrt(np.maximum(squared_distances, 1e-30))
    local_stretch = np.median(
        np.median(stretch[:, : graph.n_components + 2], axis=1)[neighbor_indices],
        axis=1,
        keepdims=True,
    )
    starts, ranks = np.nonzero(stretch <= _MAX_STRETCH_RATIO * np.maximum(local_stretch, np.median(stretch)))
    return build_graph_from_edges(graph.landmarks, starts, neighbor_indices[starts, ranks])


def _build_candidate_adjacencies(
    graph: LandmarkGraph, n_old: int, rows: np.ndarray
) -> list[sparse.csr_array]:
    """Return candidate sets of edges incident to the added landmarks, the best supported first."""
    points, n_components = graph.landmarks, graph.n_components
    neighbor_indices, squared_distances = compute_euclidean_knn_graph(
        points, min(n_components + 8, len(points) - 1)
    )
    graphs = []
    if len(rows) >= 6 * (len(points) - n_old):
        graphs.append(build_hebbian_graph(points, NeighborIndex.from_points(points).query(rows, 2)[0]))
    for k in (n_components + 8, n_components + 4):
        spacing = np.median(squared_distances[n_old:, :k][:, -1])
        starts, ends, distances = get_edges(
            build_knn_graph(points, neighbor_indices[:, :k], squared_distances[:, :k])
        )
        # Where added landmarks are sparse, their nearest can lie on another fold of the manifold.
        keep_mask = (starts >= n_old) | (distances**2 <= spacing * (1.5 if k == n_components + 8 else 0.7))
        graphs.append(
            build_symmetric_matrix(len(points), starts[keep_mask], ends[keep_mask], distances[keep_mask])
        )
    return [
        build_symmetric_matrix(len(points), *(values[edges[1] >= n_old] for values in edges))
        for edges in map(get_edges, graphs)
    ]


def _embed_new_region(graph: LandmarkGraph, old_coordinates: np.ndarray) -> Extension:
    n_old, n_landmarks = len(old_coordinates), len(graph.landmarks)
    path_distances = csgraph.dijkstra(graph.adjacency, indices=np.arange(n_old, n_landmarks), min_only=True)[
        :n_old
    ]
    border_size = max(2 * (n_landmarks - n_old), 20 * graph.n_neighbors)
    border = np.argsort(path_distances, kind="stable")[:border_size]
    active_indices = np.concatenate(
        [np.sort(border[np.isfinite(path_distances[border])]), np.arange(n_old, n_landmarks)]
    )
    coordinates = np.concatenate(
        [old_coordinates, np.full((n_landmarks - n_old, graph.n_components), np.nan)]
    )
    stress, detached = 0.0, []
    for local_indices in components.split_components(graph.select_landmarks(active_indices)):
        members = active_indices[local_indices]
        subgraph = graph.select_landmarks(members)
        n_pinned = np.count_nonzero(members < n_old)
        if len(members) <= max(subgraph.n_neighbors, subgraph.n_components + 4) + 1:
            local_coordinates = compute_pca_scores(subgraph.landmarks, subgraph.n_components)
        else:
            geodesics = compute_pivot_geodesics(subgraph, 64)
            local_coordinates = compute_landmark_mds(*geodesics, subgraph.n_components)
            if subgraph.n_components <= MAX_MANIFOLD_DIMENSION:
                local_coordinates = AsRigidAsPossible(subgraph)(local_coordinates)
            component_stress = edge_lengths.compute_geodesic_stress(local_coordinates, *geodesics)[0]
            stress += component_stress * len(members) / len(active_indices)
        if n_pinned:
            coordinates[members[n_pinned:]] = _align_to_pinned(
                local_coordinates, old_coordinates[members[:n_pinned]], subgraph.adjacency
            )
        else:
            detached.append((members, local_coordinates))
    for members, local_coordinates in detached:
        coordinates[members] = _position_component(graph.landmarks, coordinates, members, local_coordinates)
    return Extension(coordinates, graph.adjacency, stress)


def _align_to_pinned(
    local_coordinates: np.ndarray, pinned: np.ndarray, adjacency: sparse.csr_array
) -> np.ndarray:
    """Align the first `len(pinned)` rows of `local_coordinates` with `pinned`, and return the remaining rows."""
    n_pinned = len(pinned)
    local_coordinates = local_coordinates - local_coordinates[:n_pinned].mean(axis=0)
    rotated = local_coordinates @ compute_nearest_rotation(local_coordinates[:n_pinned].T @ pinned)
    adjacent = (adjacency > 0).astype(float)[n_pinned:]
    laplacian = sparse.diags_array(adjacent.sum(axis=1)) - adjacent[:, n_pinned:]
    return rotated[n_pinned:] + factorize(laplacian).solve(
        adjacent[:, :n_pinned] @ (pinned - rotated[:n_pinned])
    )


def _position_component(
    landmarks: np.ndarray, coordinates: np.ndarray, members: np.ndarray, local_coordinates: np.ndarray
) -> np.ndarray:
    """Return coordinates for a disconnected component: near its closest landmark, at its input-space distance."""
    embedded_indices = np.flatnonzero(np.isfinite(coordinates[:, 0]))
    nearest, squared_distances = NeighborIndex.from_points(landmarks[embedded_indices]).query(
        landmarks[members], 1
    )
    occupied = coordinates[embedded_indices]
    local_coordinates = local_coordinates - local_coordinates.mean(axis=0)
    margin = min(np.sqrt(squared_distances.min()), np.sqrt(occupied.var(axis=0).sum()))
    radius = np.linalg.norm(local_coordinates, axis=1).max() + margin
    return local_coordinates + find_free_position(
        occupied, occupied[nearest[np.argmin(squared_distances), 0]], radius
    )
