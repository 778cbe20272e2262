"""Coordinates for landmarks that are added to a neighbor embedding, with the old ones pinned.

t-SNE leaves no space between pinned points, so optimizing from among them overlaps new clusters with old ones. A
cluster whose neighbors are mostly added landmarks is embedded separately and moved to unoccupied space. Other
landmarks start next to their nearest embedded neighbor, and minimize the t-SNE objective locally.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.incremental.free_space import find_free_position
from patchfold.landmark.limits import DEFAULT_MAX_LANDMARKS
from patchfold.landmark.methods.tsne import levels
from patchfold.landmark.methods.tsne.optimizer import (
    N_AFFINITY_NEIGHBORS,
    AnchorPenalty,
    TsneOptimizer,
    compute_affinities,
    optimize_embedding,
)
from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import NeighborIndex, compute_euclidean_knn_graph, find_exact_neighbors
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.training.landmark_sampling import PcaProjection

_LANDMARK_SPACING = 0.4  # between nearest landmarks, in the units of the objective
_CLUSTER_MARGIN = 4  # around a new cluster, in the same units
_N_STEPS = 120
_MIN_REPELLING_LANDMARKS = 4096  # old landmarks that repel the added ones


class NeighborEdges(NamedTuple):
    """Each added landmark's nearest neighbors among all landmarks, and their squared distances."""

    neighbor_indices: np.ndarray
    squared_distances: np.ndarray

    @classmethod
    def from_landmarks(cls, model: Model, added_landmarks: np.ndarray) -> NeighborEdges:
        n_old, search = len(model.coordinates), model.settings.neighbor_search
        neighbor_indices, squared_distances = model.index.query(
            added_landmarks, min(N_AFFINITY_NEIGHBORS, n_old)
        )
        if len(added_landmarks) > 1:
            n_neighbors = min(N_AFFINITY_NEIGHBORS, len(added_landmarks) - 1)
            added_neighbors = search.build_index_and_graph(added_landmarks, n_neighbors)[1]
            added_squared_distances = np.stack(
                [
                    np.sum((added_landmarks[column] - added_landmarks) ** 2, axis=1)
                    for column in added_neighbors.T
                ],
                axis=1,
            )
            neighbor_indices = np.hstack([neighbor_indices, n_old + added_neighbors])
            squared_distances = np.hstack([squared_distances, added_squared_distances])
        order = np.argsort(squared_distances, axis=1, kind="stable")[:, :N_AFFINITY_NEIGHBORS]
        return cls(
            np.take_along_axis(neighbor_indices, order, 1), np.take_along_axis(squared_distances, order, 1)
        )

    def to_adjacency(self, n_old: int) -> sparse.csr_array:
        """Return the symmetric matrix of edge lengths over all landmarks."""
        n_added, k = self.neighbor_indices.shape
        n_landmarks = n_old + len(self.neighbor_indices)
        starts = np.append(np.zeros(n_old, np.int64), np.arange(n_added + 1) * k)
        lengths = np.sqrt(self.squared_distances, dtype=np.float64).ravel() + np.finfo(float).tiny
        matrix = sparse.csr_array(
            (lengths, self.neighbor_indices.ravel(), starts), shape=(n_landmarks, n_landmarks)
        )
        return matrix.maximum(matrix.T)


def is_neighbor_embedding(model: Model) -> bool:
    return bool(model.fit_metadata.get("refined")) or model.settings.method_spec.default_mapper == "convex"


def embed_added_landmarks(model: Model, added_landmarks: np.ndarray, edges: NeighborEdges) -> np.ndarray:
    """Return the coordinates of `added_landmarks`."""
    n_old, length_scale = len(model.coordinates), get_length_scale(model)
    rng = np.random.default_rng(model.settings.random_state)
    coordinates = np.vstack(
        [model.coordinates / length_scale, np.full((len(added_landmarks), model.n_components), np.nan)]
    )
    nearest, squared_distances = (
        search_result[:, 0] for search_result in model.index.query(added_landmarks, 1)
    )
    for members in _find_separate_clusters(edges, n_old):
        local_coordinates = _embed_cluster(model, added_landmarks[members], rng)
        anchor = coordinates[nearest[members[np.argmin(squared_distances[members])]]]
        radius = np.linalg.norm(local_coordinates, axis=1).max() + _CLUSTER_MARGIN
        coordinates[n_old + members] = local_coordinates + find_free_position(
            coordinates[~np.isnan(coordinates[:, 0])], anchor, radius
        )
    if len(free_indices := np.flatnonzero(np.isnan(coordinates[n_old:, 0]))):
        is_embedded = ~np.isnan(coordinates[edges.neighbor_indices[free_indices], 0])
        start_indices = np.where(
            is_embedded.any(axis=1),
            edges.neighbor_indices[free_indices, np.argmax(is_embedded, axis=1)],
            nearest[free_indices],
        )
        jitter = _LANDMARK_SPACING * rng.standard_normal((len(free_indices), coordinates.shape[1]))
        coordinates[n_old + free_indices] = coordinates[start_indices] + jitter
        coordinates[n_old + free_indices] = _optimize_free_landmarks(
            coordinates, n_old + free_indices, NeighborEdges(*(values[free_indices] for values in edges))
        )
    return coordinates[n_old:] * length_scale


def reoptimize_embedding(model: Model) -> tuple[NeighborIndex, np.ndarray]:
    """Return a new index, and all coordinates after an optimization that is anchored to the current ones."""
    points, length_scale = model.index.points, get_length_scale(model)
    index, neighbor_indices, squared_distances = model.settings.neighbor_search.build_index_and_graph(
        points, min(N_AFFINITY_NEIGHBORS, len(points) - 1)
    )
    anchors = model.coordinates / length_scale
    optimizer = TsneOptimizer(compute_affinities(neighbor_indices, squared_distances), anchors)
    anchor_penalty = AnchorPenalty(2 / _compute_rms_radius(anchors), _compute_rms_radius(anchors) / 45)
    optimizer.set_anchors(anchors)
    for _ in range(_N_STEPS // 2):
        optimizer.step(1, anchor_penalty)
    return index, optimizer.coordinates.astype(np.float64) * length_scale


def get_length_scale(model: Model) -> float:
    """Return the embedding distance that corresponds to 1 in the t-SNE objective."""
    if isinstance(model.mapper, MeanShiftMapper):
        return model.mapper.length_scale
    spacing = float(np.sqrt(np.median(compute_euclidean_knn_graph(model.coordinates, 1)[1])))
    return spacing / _LANDMARK_SPACING or 1.0


def _find_separate_clusters(edges: NeighborEdges, n_old: int) -> list[np.ndarray]:
    """Return the connected sets of added landmarks whose neighbors are mostly added ones, largest first."""
    is_added = edges.neighbor_indices >= n_old
    added_fractions = np.append(np.zeros(n_old), is_added.mean(axis=1))
    core_indices = np.flatnonzero(
        (added_fractions[n_old:] >= 0.5) & (added_fractions[edges.neighbor_indices].mean(axis=1) >= 0.5)
    )
    if not len(core_indices):
        return []
    core_adjacency = edges.to_adjacency(n_old)[n_old + core_indices][:, n_old + core_indices]
    component_labels = csgraph.connected_components(core_adjacency)[1]
    clusters = np.split(
        core_indices[np.argsort(component_labels, kind="stable")],
        np.cumsum(np.bincount(component_labels))[:-1],
    )
    return sorted(
        (cluster for cluster in clusters if len(cluster) > N_AFFINITY_NEIGHBORS // 2), key=len, reverse=True
    )


def _embed_cluster(model: Model, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    n_neighbors = min(N_AFFINITY_NEIGHBORS, len(points) - 1)
    knn_graph = model.settings.neighbor_search.build_index_and_graph(points, n_neighbors)[1:]
    affinity_matrix = compute_affinities(*knn_graph)
    projected_points = PcaProjection.from_rows(points).transform(points)
    clusters = np.arange(len(points))
    if len(points) > DEFAULT_MAX_LANDMARKS // 4:
        stride = min(12, -(-len(points) // 128)) * -(-len(points) // (12 * DEFAULT_MAX_LANDMARKS))
        centroids = projected_points[::stride]
        clusters = find_exact_neighbors("euclidean", projected_points, centroids, 1)[0][:, 0]
    anchors = levels.compute_anchors(affinity_matrix, projected_points, clusters, model.n_components, rng)
    local_coordinates = levels.embed_fine_level(affinity_matrix, anchors, _N_STEPS, rng)
    # A small cluster spreads too far in isolation; shrink it to the density of the embedding.
    shrinkage = min(1, _compute_rms_radius(anchors) / _compute_rms_radius(local_coordinates))
    return (local_coordinates - local_coordinates.mean(axis=0)) * shrinkage


def _compute_rms_radius(coordinates: np.ndarray) -> float:
    return float(np.sqrt(coordinates.var(axis=0).sum())) or 1.0


def _optimize_free_landmarks(
    coordinates: np.ndarray, free_indices: np.ndarray, edges: NeighborEdges
) -> np.ndarray:
    """Return the coordinates at `free_indices`, optimized among their neighbors and nearby pinned landmarks."""
    squared_to_free = NeighborIndex.from_points(coordinates[free_indices]).query(coordinates, 1)[1][:, 0]
    n_nearby = _MIN_REPELLING_LANDMARKS + 4 * len(free_indices)
    nearby_indices = np.argsort(squared_to_free, kind="stable")[:n_nearby]
    pinned_indices = np.setdiff1d(np.union1d(nearby_indices, edges.neighbor_indices), free_indices)
    active_indices = np.append(pinned_indices, free_indices)
    local_indices = np.zeros(len(coordinates), np.int32)
    local_indices[active_indices] = np.arange(len(active_indices))
    # Pinned landmarks are their own neighbors, so they have no attractive force.
    self_indices = np.repeat(
        np.arange(len(pinned_indices), dtype=np.int32)[:, None], edges.neighbor_indices.shape[1], axis=1
    )
    attraction = compute_affinities(
        np.vstack([self_indices, local_indices[edges.neighbor_indices]]),
        np.vstack([0.0 * self_indices, edges.squared_distances]),
    )
    n_pinned = len(pinned_indices)
    return optimize_embedding(attraction, coordinates[active_indices], n_pinned)[n_pinned:]
