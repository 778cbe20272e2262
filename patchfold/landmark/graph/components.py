"""Embedding of disconnected graphs: each connected component is embedded separately, then all are arranged.

In a joint eigenproblem each component would collapse to a point, and added edges would dominate the eigenvectors.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csgraph

from patchfold.landmark.graph import edge_lengths
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.numerics.dense_linalg import compute_pca_scores
from patchfold.landmark.numerics.procrustes import compute_nearest_rotation


def split_components(graph: LandmarkGraph) -> list[np.ndarray]:
    """Return the landmark indices of each connected component, largest first."""
    labels = csgraph.connected_components(graph.adjacency, directed=False)[1]
    components = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    return sorted(components, key=len, reverse=True)


def embed_components(
    graph: LandmarkGraph, compute_layout: Callable[[LandmarkGraph], Layout], is_isometric: bool
) -> Layout:
    """Run `compute_layout` on each connected component of `graph`, and arrange the results.

    Unless `is_isometric`, the result is rescaled to the total variance of the first component's layout.
    """
    components = split_components(graph)
    if len(components) == 1:
        return compute_layout(graph)
    component_embeddings, first_layout = [], None
    for member_indices in components:
        if len(member_indices) <= graph.n_neighbors + 1:
            component_embeddings.append(
                compute_pca_scores(graph.landmarks[member_indices], graph.n_components)
            )
            continue
        subgraph = graph.select_landmarks(member_indices)
        layout = compute_layout(subgraph)
        first_layout = first_layout or layout
        embedding = layout.coordinates
        if not is_isometric:
            embedding = edge_lengths.restore_edge_lengths(
                embedding, subgraph.adjacency, subgraph.n_components
            )
        component_embeddings.append(embedding)
    coordinates = arrange_components(graph.landmarks, components, component_embeddings)
    if first_layout is not None and not is_isometric:
        coordinates *= np.sqrt(first_layout.coordinates.var(axis=0).sum() / coordinates.var(axis=0).sum())
    return replace(
        first_layout or Layout(coordinates),
        coordinates=coordinates,
        mapper=None,
        n_connected_components=len(components),
    )


def arrange_components(
    landmarks: np.ndarray, components: Sequence[np.ndarray], component_embeddings: Sequence[np.ndarray]
) -> np.ndarray:
    """Align each component's embedding with its PCA coordinates, then translate it until it overlaps no earlier one.

    Returns centered coordinates of shape (n_landmarks, n_components).
    """
    if len(components) == 1:
        return component_embeddings[0]
    pca_coordinates = compute_pca_scores(landmarks, component_embeddings[0].shape[1])
    coordinates = np.empty_like(pca_coordinates)
    centers = np.zeros((len(components), pca_coordinates.shape[1]))
    radii = np.zeros(len(components))
    margin = 0.01 * np.sqrt(pca_coordinates.var(axis=0).sum())
    for i, (member_indices, embedding) in enumerate(zip(components, component_embeddings, strict=True)):
        embedding = embedding - embedding.mean(axis=0)
        centers[i] = pca_coordinates[member_indices].mean(axis=0)
        radii[i] = 1.1 * np.linalg.norm(embedding, axis=1).max() + margin
        direction = centers[i] - centers[0]
        direction = direction / np.linalg.norm(direction) if direction.any() else np.eye(len(direction))[0]
        clearance = _compute_clearance(centers[:i] - centers[i], radii[:i] + radii[i], direction)
        centers[i] += direction * clearance
        coordinates[member_indices] = (
            embedding @ compute_nearest_rotation(embedding.T @ pca_coordinates[member_indices]) + centers[i]
        )
    return coordinates - coordinates.mean(axis=0)


def _compute_clearance(centers: np.ndarray, radii: np.ndarray, direction: np.ndarray) -> float:
    """Return the distance from the origin along `direction` to the first point outside all the balls."""
    projections = centers @ direction
    half_chords = np.sqrt(np.maximum(radii**2 - np.sum(centers**2, axis=1) + projections**2, 0))
    distance = 0.0
    for entry_distance, exit_distance in sorted(
        zip(projections - half_chords, projections + half_chords, strict=True)
    ):
        if entry_distance < distance < exit_distance:
            distance = exit_distance
    return distance
