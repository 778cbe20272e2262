"""The method `multilevel`: a neighbor embedding whose fine-level landmarks are the sampled rows."""

from dataclasses import replace
from operator import call
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import HoldoutEmbedding, Layout, OutOfSampleMapper
from patchfold.landmark.limits import DEFAULT_MAX_LANDMARKS
from patchfold.landmark.methods.tsne import levels
from patchfold.landmark.methods.tsne.optimizer import N_AFFINITY_NEIGHBORS, compute_affinities
from patchfold.landmark.neighbors import Neighborhoods, NeighborIndex
from patchfold.landmark.neighbors.metrics import is_euclidean
from patchfold.landmark.numerics.dense_linalg import compute_pca_scores
from patchfold.landmark.numerics.threads import parallel_map
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper, build_convex_mapper
from patchfold.landmark.training.rare_clusters import CoverageIndex, find_rare_cluster_rows
from patchfold.landmark.training.training_set import SMALL_INPUT_ROWS, TrainingSet

#: With more components the Barnes-Hut tree prunes little, and repulsion is quadratic in n_landmarks.
MAX_FINE_COMPONENTS = 3
#: The maximum n_landmarks of a layout without a fine level.
_MAX_COARSE_LANDMARKS = 8192
_N_STEPS, _N_HOLDOUT_STEPS = 130, 80
_MIN_FINE_ROWS = 24  # with fewer rows, none can be held out for validation


def has_fine_level(graph: LandmarkGraph) -> bool:
    """Return True if the sampled rows themselves can be the landmarks.

    Centroids are better if few landmarks are requested, and only Euclidean search and local mappers scale to many.
    """
    n_rows, requested_count = len(graph.training_set.rows), graph.landmark_rule.explicit_count
    is_scalable = is_euclidean(graph.search.metric) and graph.n_components <= MAX_FINE_COMPONENTS
    is_scalable &= graph.out_of_sample in ("reconstruction", "convex")
    return (
        n_rows >= _MIN_FINE_ROWS
        and (n_rows <= SMALL_INPUT_ROWS or is_scalable)
        and (requested_count is None or requested_count >= min(n_rows, DEFAULT_MAX_LANDMARKS + 1))
    )


def embed_multilevel(graph: LandmarkGraph) -> Layout:
    """Embed by t-SNE (van der Maaten and Hinton, 2008) of cluster centroids, and then of the rows: see `levels`."""
    if not has_fine_level(graph):
        return _embed_centroids(graph)
    fine_level = _FineLevel(graph)
    if not fine_level.is_held_out.any():
        return fine_level.fit_layout()
    tasks: list[Any] = [fine_level.fit_layout, fine_level.fit_holdout_embedding]
    layout, holdout = parallel_map(call, tasks)
    return replace(layout, holdout=holdout)


def _embed_centroids(graph: LandmarkGraph) -> Layout:
    """Return a layout of the coarse level alone."""
    training_set, n_components = graph.training_set, graph.n_components
    n_landmarks = training_set.limit_n_landmarks(
        min(graph.landmark_rule.explicit_count or DEFAULT_MAX_LANDMARKS, _MAX_COARSE_LANDMARKS), n_components
    )
    graph = (
        graph.resample_landmarks(n_landmarks) if n_landmarks > 1.5 * graph.n_requested_landmarks else graph
    )
    points = graph.landmarks.astype(np.float32)
    affinity_matrix = compute_affinities(
        *graph.search.compute_knn_graph(points, min(graph.n_neighbors, len(points) - 1))
    )
    coordinates = levels.embed_coarse_level(
        affinity_matrix, training_set.sketch.transform(points), n_components, 1, training_set.create_rng()
    )
    coordinates = _scale_to_input_units(coordinates, points)[0]
    layout = Layout(
        coordinates,
        metadata={"refined": True},
        n_connected_components=_count_components(affinity_matrix),
        graph=graph,
    )
    return replace(layout, mapper=build_convex_mapper(graph, layout))


class _FineLevel:
    """The fine-level landmarks, with their k-NN graph and cluster labels."""

    def __init__(self, graph: LandmarkGraph) -> None:
        self.graph, training_set = graph, graph.training_set
        self.training_set, self.is_held_out = _select_fine_rows(
            training_set, graph.landmark_rule.explicit_count
        )
        points = self.training_set.rows
        is_subsample = len(points) < len(training_set.rows) or not training_set.sample.is_complete
        if (
            graph.map_all_blocks
            and is_subsample
            and training_set.has_holdout
            and len(points) > DEFAULT_MAX_LANDMARKS
        ):
            coverage_index = CoverageIndex.from_centroids(
                training_set.scaling, points, graph.landmarks, training_set.sample.n_valid
            )
            excluded_indices = np.append(self.training_set.row_indices, training_set.validation_row_indices)
            if len(
                rare_points := find_rare_cluster_rows(graph.map_all_blocks, coverage_index, excluded_indices)
            ):
                points, self.is_held_out = (
                    np.concatenate([points, rare_points]),
                    np.zeros(len(points) + len(rare_points), bool),
                )
        self.points, n_training_points = points, int(np.count_nonzero(~self.is_held_out))
        self.n_neighbors = min(
            graph.n_neighbors if graph.has_explicit_n_neighbors else N_AFFINITY_NEIGHBORS,
            n_training_points - 1,
        )
        # Search extra neighbors, so that enough remain after the held-out rows are removed.
        n_required = max(
            self.n_neighbors,
            _build_mapper(np.zeros((n_training_points, graph.n_components)), 1).n_required_neighbors,
        ) * (1 + 2 * self.is_held_out.mean())
        n_searched = min(int(np.ceil(n_required)), len(points) - 1)
        self.index, self.neighbor_indices, self.squared_distances = graph.search.build_index_and_graph(
            points, n_searched
        )
        self.projected_points, self.clusters = training_set.sketch.transform(points), np.arange(len(points))
        if len(points) > SMALL_INPUT_ROWS:
            centroids = training_set.sketch.transform(graph.landmarks)
            self.clusters = NeighborIndex.from_points(centroids).query(self.projected_points, 1)[0][:, 0]

    def fit_layout(self) -> Layout:
        n_landmarks = len(self.points)
        affinity_matrix = compute_affinities(
            self.neighbor_indices[:, : self.n_neighbors], self.squared_distances[:, : self.n_neighbors]
        )
        coordinates, scale = self._optimize_rows(affinity_matrix, np.arange(n_landmarks), _N_STEPS)
        mapper = _build_mapper(coordinates, scale, self.training_set.sample.n_valid)
        graph = replace(
            self.graph,
            training_set=self.training_set,
            landmarks=self.points,
            n_requested_landmarks=n_landmarks,
            n_neighbors=self.n_neighbors,
            explicit_adjacency=None,
        )
        return Layout(
            coordinates,
            None,
            mapper,
            {"refined": True},
            _count_components(affinity_matrix),
            graph,
            self.index,
        )

    def fit_holdout_embedding(self) -> HoldoutEmbedding:
        """Fit a shorter run without the held-out rows, then transform those, for unbiased quality metrics."""
        is_held_out = self.is_held_out
        training_indices = np.flatnonzero(~self.is_held_out)
        training_set = self.graph.training_set
        neighbor_indices, squared_distances = _filter_neighbors(
            self.neighbor_indices, self.squared_distances, ~is_held_out
        )
        compact_indices = np.maximum(np.cumsum(~is_held_out, dtype=np.int32) - 1, 0)
        affinity_matrix = compute_affinities(
            compact_indices[neighbor_indices[training_indices, : self.n_neighbors]],
            squared_distances[training_indices, : self.n_neighbors],
        )
        coordinates = np.zeros((len(is_held_out), self.graph.n_components), np.float32)
        coordinates[training_indices], scale = self._optimize_rows(
            affinity_matrix, training_indices, _N_HOLDOUT_STEPS
        )
        mapper = _build_mapper(coordinates, scale, training_set.sample.n_valid)
        neighborhoods = Neighborhoods.from_rows(
            self.index, neighbor_indices[is_held_out], squared_distances[is_held_out]
        )
        coordinates[is_held_out] = mapper.transform(
            self.points[is_held_out], neighborhoods.truncate(mapper.n_required_neighbors)
        )
        is_test_row = np.isin(
            self.training_set.row_indices, training_set.validation_row_indices[~training_set.selection_mask]
        )
        return HoldoutEmbedding(self.training_set.row_indices, coordinates, is_held_out, is_test_row)

    def _optimize_rows(
        self, affinity_matrix: sparse.csr_array, indices: np.ndarray, n_steps: int
    ) -> tuple[np.ndarray, float]:
        rng = self.training_set.create_rng()
        anchors = levels.compute_anchors(
            affinity_matrix,
            self.projected_points[indices],
            self.clusters[indices],
            self.graph.n_components,
            rng,
        )
        return _scale_to_input_units(
            levels.embed_fine_level(affinity_matrix, anchors, n_steps, rng), self.points, indices
        )


def _scale_to_input_units(
    coordinates: np.ndarray, points: np.ndarray, indices: np.ndarray | None = None
) -> tuple[np.ndarray, float]:
    """Return `coordinates` on their principal axes and in the units of `points`, and the scale factor.

    `coordinates` embeds `points[indices]`, by default all points.
    """
    subsample = np.arange(0, len(coordinates), -(-len(coordinates) // 1024))
    scale = levels.PivotDistances(points[subsample if indices is None else indices[subsample]]).fit_scale(
        coordinates[subsample]
    )
    return compute_pca_scores(coordinates.astype(np.float64), coordinates.shape[1]) * scale, scale


def _build_mapper(coordinates: np.ndarray, scale: float, n_rows: int = 0) -> OutOfSampleMapper:
    """Return a mean-shift mapper, or in more dimensions, which can preserve local geometry, a reconstruction mapper."""
    if (n_components := coordinates.shape[1]) <= MAX_FINE_COMPONENTS:
        return MeanShiftMapper.from_embedding(coordinates, scale, n_rows)
    return ReconstructionMapper(
        coordinates.astype(np.float32),
        min(N_AFFINITY_NEIGHBORS + n_components // 2, len(coordinates) - 1),
        0.1,
    )


def _select_fine_rows(training_set: TrainingSet, n_landmarks: int | None) -> tuple[TrainingSet, np.ndarray]:
    """Return the training set whose rows are the fine-level landmarks, and the mask of its held-out rows."""
    if n_landmarks is not None and n_landmarks < len(training_set.rows):
        selected_indices = np.sort(
            training_set.create_rng().choice(len(training_set.rows), n_landmarks, replace=False)
        )
        training_set = training_set.with_rows(
            training_set.rows[selected_indices],
            training_set.sample_indices[selected_indices],
            training_set.has_holdout,
        )
    elif not training_set.has_holdout:
        return training_set, np.isin(training_set.row_indices, training_set.validation_row_indices[::4])
    elif n_landmarks is None and training_set.sample.is_complete:
        insert_indices = np.searchsorted(training_set.row_indices, training_set.validation_row_indices)
        positions = np.insert(
            training_set.sample_indices,
            insert_indices,
            np.searchsorted(training_set.sample.row_numbers, training_set.validation_row_indices),
        )
        rows = np.insert(training_set.rows, insert_indices, training_set.validation_rows, axis=0)
        complete_set = training_set.with_rows(rows, positions, has_holdout=False)
        return complete_set, np.isin(complete_set.row_indices, training_set.validation_row_indices)
    return training_set, np.zeros(len(training_set.rows), bool)


def _filter_neighbors(
    neighbor_indices: np.ndarray, squared_distances: np.ndarray, keep_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Remove the neighbors outside `keep_mask`, shape (n_points,), and pad each row with its last remaining one."""
    is_kept = keep_mask[neighbor_indices]
    ranks = np.minimum(
        np.arange(neighbor_indices.shape[1]), np.maximum(is_kept.sum(axis=1, keepdims=True) - 1, 0)
    )
    columns = np.take_along_axis(np.argsort(~is_kept, axis=1, kind="stable"), ranks, 1)
    return np.take_along_axis(neighbor_indices, columns, 1), np.take_along_axis(squared_distances, columns, 1)


def _count_components(affinity_matrix: sparse.csr_array) -> int:
    return csgraph.connected_components(affinity_matrix, directed=False)[0]
