"""The input of a method."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from patchfold.landmark.graph.adjacency import (
    build_graph_from_edges,
    build_hebbian_graph,
    build_knn_graph,
    find_geodesic_neighbors,
    get_edges,
)
from patchfold.landmark.graph.patches import estimate_intrinsic_dimension
from patchfold.landmark.graph.shortcuts import remove_shortcuts
from patchfold.landmark.neighbors import NeighborSearch
from patchfold.landmark.neighbors.metrics import is_euclidean
from patchfold.landmark.training.landmark_sampling import LandmarkRule, is_outlier
from patchfold.landmark.training.rare_clusters import BlockMapper
from patchfold.landmark.training.training_set import MIN_HEBBIAN_ROWS_PER_LANDMARK, TrainingSet


@dataclass(frozen=True)
class LandmarkGraph:
    """The landmarks, their neighbor graph, and the hyperparameters with which to embed them."""

    training_set: TrainingSet
    landmarks: np.ndarray  #: (n_landmarks, n_features) float64, scaled
    n_components: int
    n_neighbors: int
    options: Mapping[str, Any]  #: the method's options, with defaults filled in
    classes: np.ndarray | None = None  #: (n_landmarks,) class indices, -1 if unlabeled
    explicit_adjacency: sparse.csr_array | None = None  #: a Hebbian or pruned graph, replacing k-NN
    is_denoised: bool = False
    is_pruned: bool = False
    search: NeighborSearch = field(default_factory=NeighborSearch)
    landmark_rule: LandmarkRule = field(default_factory=LandmarkRule)
    n_requested_landmarks: int = 0  #: outlier removal may leave fewer landmarks
    map_all_blocks: BlockMapper | None = None
    has_explicit_n_neighbors: bool = False
    out_of_sample: Any = None  #: the mapper's name, or a regressor

    @cached_property
    def neighbor_indices(self) -> np.ndarray:
        """Each landmark's nearest others, shape (n_landmarks, n_neighbors): geodesic if `explicit_adjacency` is set."""
        if self.explicit_adjacency is None:
            return self.knn[0]
        return find_geodesic_neighbors(self.explicit_adjacency, self.n_neighbors)[0]

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        """The symmetric (n_landmarks, n_landmarks) matrix of edge lengths."""
        if self.explicit_adjacency is None:
            return build_knn_graph(self.landmarks, *self.knn)
        return self.explicit_adjacency

    @cached_property
    def intrinsic_dimension(self) -> float:
        """The intrinsic dimension at the scale of the landmark spacing."""
        return estimate_intrinsic_dimension(self.landmarks)

    def resample_landmarks(self, n_landmarks: int) -> LandmarkGraph:
        """Return a graph with the same hyperparameters on about `n_landmarks` newly selected landmarks."""
        training_set = self.training_set
        n_landmarks = min(n_landmarks, len(self.training_set.rows))
        landmarks, projected_landmarks, member_indices, are_centroids = training_set.select_landmarks(
            n_landmarks, self.landmark_rule.sampling
        )
        graph = replace(
            self,
            landmarks=landmarks,
            n_requested_landmarks=n_landmarks,
            n_neighbors=min(self.n_neighbors, len(landmarks) - 1),
            classes=None if training_set.classes is None else training_set.classes[member_indices],
            explicit_adjacency=None,
            is_denoised=False,
            is_pruned=False,
        )
        needs_connectivity = self.landmark_rule.excludes_outliers
        has_euclidean_metric = is_euclidean(self.search.metric)
        if (
            needs_connectivity
            and not are_centroids
            and (outlier_mask := is_outlier(landmarks, graph.knn if has_euclidean_metric else None)).any()
        ):
            graph = graph.select_landmarks(np.flatnonzero(~outlier_mask))
            projected_landmarks = projected_landmarks[~outlier_mask]
        if (
            needs_connectivity
            and has_euclidean_metric
            and len(training_set.rows) >= MIN_HEBBIAN_ROWS_PER_LANDMARK * n_landmarks
        ):
            nearest_pairs = training_set.find_nearest_pairs(projected_landmarks)
            graph = replace(graph, explicit_adjacency=build_hebbian_graph(graph.landmarks, nearest_pairs))
        return graph.denoise_landmarks() if self.is_denoised else graph

    def denoise_landmarks(self) -> LandmarkGraph:
        """Return a copy with the landmarks projected onto the principal axes above the noise floor, if any."""
        signal_axes = self.training_set.sketch.signal_axes
        mean = self.landmarks.mean(axis=0)
        if signal_axes is None:
            return self
        landmarks = (self.landmarks @ signal_axes - mean @ signal_axes) @ signal_axes.T
        landmarks += mean
        adjacency = (
            None
            if self.explicit_adjacency is None
            else build_graph_from_edges(landmarks, *get_edges(self.explicit_adjacency)[:2])
        )
        return replace(self, landmarks=landmarks, explicit_adjacency=adjacency, is_denoised=True)

    def prune_shortcuts(self) -> LandmarkGraph:
        """Return a copy without the shortcut edges between separate layers of the manifold."""
        return replace(
            self,
            explicit_adjacency=remove_shortcuts(self.adjacency, self.training_set.create_rng()),
            is_pruned=True,
        )

    def with_options(self, options: Mapping[str, Any]) -> LandmarkGraph:
        """Return a copy with `options`. Unlike `replace`, this keeps the cached neighbors and adjacency matrix."""
        copy = replace(self, options=options)
        vars(copy).update({name: getattr(self, name) for name in ("neighbor_indices", "adjacency")})
        return copy

    def select_landmarks(self, indices: np.ndarray) -> LandmarkGraph:
        """Return the subgraph on the landmarks at `indices`."""
        adjacency = self.explicit_adjacency
        return replace(
            self,
            landmarks=self.landmarks[indices],
            n_neighbors=min(self.n_neighbors, len(indices) - 1),
            classes=None if self.classes is None else self.classes[indices],
            explicit_adjacency=None if adjacency is None else adjacency[indices][:, indices],
        )

    @cached_property
    def knn(self) -> tuple[np.ndarray, np.ndarray]:
        """Indices and squared distances of each landmark's nearest others in the metric, (n_landmarks, n_neighbors)."""
        return self.search.compute_knn_graph(self.landmarks, self.n_neighbors)
