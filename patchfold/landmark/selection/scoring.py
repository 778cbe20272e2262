"""The model selection score: k-NN recall on held-out rows, discounted by the geodesic stress."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from patchfold.landmark.graph import components, edge_lengths
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.methods.isometric import compute_pivot_geodesics
from patchfold.landmark.neighbors import (
    Neighborhoods,
    build_exact_index,
    compute_euclidean_knn_graph,
    compute_exact_knn_graph,
)
from patchfold.landmark.out_of_sample.linear import LinearMapper
from patchfold.landmark.selection.reported_metrics import get_metric_n_neighbors
from patchfold.landmark.training.training_set import MAX_VALIDATION_ROWS

_N_PIVOTS = 64
_MAX_UNEXPLAINED_VARIANCE_RATIO = 0.03


@dataclass(frozen=True)
class Score:
    """The validation result of one layout."""

    #: (n_queries,) the k-NN recall of each validation row, or NaN if the layout was fitted on it.
    row_recalls: np.ndarray
    #: The normalized stress of the embedded distances against the geodesic distances.
    stress: float

    @property
    def knn_recall(self) -> float:
        return float(np.nanmean(self.row_recalls))

    @property
    def value(self) -> float:
        return self.knn_recall * self._stress_discount

    def is_significantly_better(self, other: Score) -> bool:
        """Return True if this score exceeds `other` by more than the standard error of the paired differences."""
        differences = self.row_recalls * self._stress_discount - other.row_recalls * other._stress_discount
        differences = differences[np.isfinite(differences)]
        return bool(len(differences) and differences.mean() > differences.std() / np.sqrt(len(differences)))

    @property
    def _stress_discount(self) -> float:
        """A factor that falls fastest at low stress, since k-NN recall does not detect a gradual bend."""
        return 1 - 0.8 * min(self.stress, 0.12) - 0.2 * self.stress


class ValidationSet:
    """Validation rows and their true neighbors, padded with training rows to make scores comparable across sizes."""

    def __init__(self, graph: LandmarkGraph, selection: slice | np.ndarray = slice(None)) -> None:
        training_set = graph.training_set
        rows, self.n_queries = (
            training_set.validation_rows[selection],
            len(training_set.validation_rows[selection]),
        )
        padding_indices = np.flatnonzero(
            ~np.isin(training_set.row_indices, training_set.validation_row_indices[selection])
        )
        padding_count = max(
            training_set.limit_n_landmarks(MAX_VALIDATION_ROWS, graph.n_components) - self.n_queries, 0
        )
        padding_indices = padding_indices[
            training_set.create_rng().permutation(len(padding_indices))[:padding_count]
        ]
        self.rows = np.concatenate([rows, training_set.rows[padding_indices]])
        self.row_indices = np.append(
            training_set.validation_row_indices[selection], training_set.row_indices[padding_indices]
        )
        # Search in reverse order, so that a layout gains nothing from breaking ties as the search does.
        reversed_neighbors = compute_exact_knn_graph(
            self.rows[::-1], get_metric_n_neighbors(len(self.rows)), graph.search.metric
        )[0]
        self._true_neighbors = len(self.rows) - 1 - reversed_neighbors[::-1][: self.n_queries]

    def compute_row_recalls(self, embedding: np.ndarray) -> np.ndarray:
        """Return the k-NN recall of each query, shape (n_queries,), given the `embedding` of all of `self.rows`."""
        embedding_neighbors = compute_euclidean_knn_graph(embedding, self._true_neighbors.shape[1])[0][
            : self.n_queries
        ]
        return (
            np.count_nonzero(self._true_neighbors[:, :, None] == embedding_neighbors[:, None, :], axis=(1, 2))
            / embedding_neighbors.shape[1]
        )

    def embed_rows(self, layout: Layout) -> np.ndarray:
        """Return the coordinates of `self.rows` under a `layout` that has its own landmark index."""
        if layout.holdout is not None:
            return layout.holdout.select_rows(self.row_indices).coordinates
        assert layout.mapper is not None and layout.index is not None
        return layout.mapper.transform(
            self.rows, layout.index.query_tiles(self.rows, layout.mapper.n_required_neighbors)
        )

    def preserves_first_component(self, pca_layout: Layout, layout: Layout) -> bool:
        """Return True if k-NN regression on `layout` predicts the first principal component.

        The tolerance is about the variance of the last component of `pca_layout`. In noisy high-dimensional data,
        neighbors can carry less information about the clusters than the principal components do.
        """
        assert isinstance(pca_layout.mapper, LinearMapper)
        scores = pca_layout.mapper.transform(self.rows)
        first_component = scores[:, 0]
        max_error = 1.25 * scores[:, -1].var() + _MAX_UNEXPLAINED_VARIANCE_RATIO * scores[:, 0].var()
        predicted = first_component[
            compute_euclidean_knn_graph(
                self.embed_rows(replace(layout, holdout=None)), self._true_neighbors.shape[1]
            )[0]
        ].mean(axis=1)
        return bool(np.mean((predicted - first_component) ** 2) < max_error)


class Scorer:
    """A callable that scores layouts of one landmark graph."""

    def __init__(self, graph: LandmarkGraph, validation: ValidationSet) -> None:
        self.graph, self.validation_set = graph, validation

    def __call__(self, layout: Layout) -> Score:
        return Score(self.compute_row_recalls(layout), self.compute_stress(layout.coordinates))

    def compute_row_recalls(self, layout: Layout) -> np.ndarray:
        """Return the k-NN recall of each validation row, with NaN for rows that `layout` was fitted on."""
        validation = self.validation_set
        if layout.index is None:
            assert layout.mapper is not None
            return validation.compute_row_recalls(
                layout.mapper.transform(
                    validation.rows, self._neighborhoods.truncate(layout.mapper.n_required_neighbors)
                )
            )
        row_recalls = validation.compute_row_recalls(validation.embed_rows(layout))
        return (
            row_recalls
            if layout.holdout is None
            else np.where(
                layout.holdout.select_rows(validation.row_indices).is_held_out[: len(row_recalls)],
                row_recalls,
                np.nan,
            )
        )

    def compute_stress(self, coordinates: np.ndarray) -> float:
        """Return the geodesic stress of `coordinates`, averaged over the connected components weighted by size."""
        return sum(
            len(member_indices)
            / len(coordinates)
            * (
                1
                if geodesics is None
                else edge_lengths.compute_geodesic_stress(coordinates[member_indices], *geodesics)[0]
            )
            for member_indices, geodesics in self._component_geodesics
        )

    @cached_property
    def _component_geodesics(self) -> list[tuple[np.ndarray, tuple[np.ndarray, np.ndarray] | None]]:
        """Each component's landmark indices, with pivots and geodesic distances, or None (stress 1) if too small."""
        graph, component_indices = self.graph, components.split_components(self.graph)
        if len(component_indices) == 1:
            return [(component_indices[0], compute_pivot_geodesics(graph, _N_PIVOTS))]
        return [
            (
                member_indices,
                compute_pivot_geodesics(graph.select_landmarks(member_indices), _N_PIVOTS)
                if len(member_indices) > graph.n_components + 1
                else None,
            )
            for member_indices in component_indices
        ]

    @cached_property
    def _neighborhoods(self) -> Neighborhoods:
        """The nearest landmarks of the validation rows, enough for any mapper."""
        graph = self.graph
        n_neighbors = min(max(graph.n_neighbors, graph.n_components + 4), len(graph.landmarks))
        return build_exact_index(graph.landmarks, graph.search.metric).query_tiles(
            self.validation_set.rows, n_neighbors
        )
