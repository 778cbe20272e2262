"""Selection of n_components (d) and n_neighbors (k) on the landmarks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.errors import PatchfoldError, UsageError, check_choice
from patchfold.landmark.graph import components
from patchfold.landmark.graph.adjacency import build_knn_graph
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.graph.patches import (
    build_patches,
    compute_local_gram,
    compute_local_pca,
    solve_barycenter_weights,
)
from patchfold.landmark.limits import MAX_NEIGHBORS
from patchfold.landmark.methods import MethodSpec
from patchfold.landmark.methods.lle.local_alignment import build_matrix_from_weights, solve_whitened_embedding
from patchfold.landmark.methods.pca import count_components_for_variance, get_pca_projection
from patchfold.landmark.neighbors import build_exact_index
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.numerics.threads import parallel_map
from patchfold.landmark.out_of_sample.adaptive import AdaptiveReconstructionMapper
from patchfold.landmark.out_of_sample.reconstruction import build_reconstruction_mapper
from patchfold.landmark.selection import criteria, quality

N_NEIGHBORS_CRITERIA = ("residual-variance", "procrustes", "preservation", "local")
N_COMPONENTS_CRITERIA = ("elbow", "variance")
N_NEIGHBORS_CANDIDATES = (5, 6, 8, 10, 12, 15, 20, 30, 40)

_DEFAULT_EXPLAINED_VARIANCE = 0.95
_MAX_ELBOW_COMPONENTS = 12
_MAX_PATCHES = 1000


@dataclass(frozen=True)
class TuningSettings:
    """The selection criteria. Without `d_by`, `pca` uses the explained variance and other methods the elbow."""

    by: str = "residual-variance"
    d_by: str | None = None
    candidates: Sequence[int] = N_NEIGHBORS_CANDIDATES

    def __post_init__(self) -> None:
        check_choice("`by` criterion", self.by, N_NEIGHBORS_CRITERIA)
        check_choice("`d_by` criterion", "elbow" if self.d_by is None else self.d_by, N_COMPONENTS_CRITERIA)
        counts = np.atleast_1d(self.candidates)
        if counts.dtype.kind not in "iu" or not np.all((counts >= 1) & (counts <= MAX_NEIGHBORS)):
            raise UsageError(
                f"`candidates` must be integers from 1 to {MAX_NEIGHBORS}, not {self.candidates!r}."
            )
        object.__setattr__(self, "candidates", np.unique(counts).tolist())


@dataclass(frozen=True)
class Trial:
    """The result for one candidate k. If it is unusable, `scores` is empty and `skipped` holds the reason."""

    k: int
    scores: dict[str, float] = field(default_factory=dict)
    coordinates: np.ndarray | None = field(default=None, repr=False)
    skipped: str | None = None


@dataclass(frozen=True)
class Tuning:
    """The selected `n_neighbors` and `n_components`, and the scores that they were selected by."""

    n_neighbors: int
    n_components: int
    method: str
    by: str
    d_by: str
    n_landmarks: int
    trials: list[Trial] = field(repr=False)
    #: (n_trials, max_d): the fraction of patch variance outside the tangent space, for d from 1. NaN if k ≤ d.
    tangent_errors: np.ndarray = field(repr=False)
    #: (max_d,): the fraction of the total variance that the first d principal components explain.
    explained_variance: np.ndarray = field(repr=False)
    local_neighbors: np.ndarray = field(repr=False)  #: (n_landmarks,): the k of each landmark

    def to_json(self) -> dict[str, Any]:
        names = ("n_neighbors", "n_components", "method", "by", "d_by", "n_landmarks")
        neighbor_counts, landmark_counts = np.unique(self.local_neighbors, return_counts=True)
        return {name: getattr(self, name) for name in names} | {
            "trials": [
                {
                    "k": trial.k,
                    "skipped": trial.skipped,
                    **trial.scores,
                    "tangent_error": row[row >= 0].tolist(),
                }
                for trial, row in zip(self.trials, self.tangent_errors, strict=True)
            ],
            "explained_variance": self.explained_variance.tolist(),
            "local_neighbors": {"k": neighbor_counts.tolist(), "landmarks": landmark_counts.tolist()},
        }


def tune_hyperparameters(
    method: MethodSpec, graph: LandmarkGraph, n_components: Any, tuning_settings: TuningSettings
) -> Tuning:
    """Select n_components unless it is an integer, then n_neighbors."""
    graph = replace(graph, n_components=select_n_components(method, graph, n_components, tuning_settings))
    grid_search = _GridSearch(graph)
    trials = grid_search.run_trials(method, tuning_settings.candidates, N_NEIGHBORS_CRITERIA[:-1])
    local_counts = grid_search.select_local_counts()
    min_neighbors = method.get_min_neighbors(graph.n_components)
    errors = compute_tangent_errors(graph, tuning_settings.candidates)
    _, variances, total_variance = get_pca_projection(graph.training_set, errors.shape[1])
    return Tuning(
        n_neighbors=max(int(np.median(local_counts)), min_neighbors)
        if tuning_settings.by == "local"
        else _get_best_n_neighbors(trials, tuning_settings.by),
        n_components=graph.n_components,
        method=method.name,
        by=tuning_settings.by,
        d_by=_get_n_components_criterion(method, n_components, tuning_settings),
        n_landmarks=len(graph.landmarks),
        trials=trials,
        tangent_errors=errors,
        explained_variance=np.cumsum(variances) / total_variance,
        local_neighbors=local_counts,
    )


def select_n_components(
    method: MethodSpec, graph: LandmarkGraph, n_components: Any, tuning_settings: TuningSettings
) -> int:
    """Return `n_components` if it is an integer, or else estimate it from the explained variance or the elbow."""
    criterion = _get_n_components_criterion(method, n_components, tuning_settings)
    if criterion == "given":
        return n_components
    if criterion == "variance":
        return count_components_for_variance(
            graph.training_set, _DEFAULT_EXPLAINED_VARIANCE if n_components == "auto" else n_components
        )
    return max(1, min(_find_elbow_dimension(graph), len(graph.landmarks) - 2))


def select_n_neighbors(method: MethodSpec, graph: LandmarkGraph) -> int:
    """Return the candidate k with the lowest residual variance."""
    min_neighbors, n_landmarks = method.get_min_neighbors(graph.n_components), len(graph.landmarks)
    candidates = {
        k
        for k in (*N_NEIGHBORS_CANDIDATES, graph.n_neighbors, 2 * graph.n_neighbors)
        if min_neighbors <= k < min(n_landmarks, MAX_NEIGHBORS + 1)
    }
    return _get_best_n_neighbors(
        _GridSearch(graph).run_trials(method, sorted(candidates), N_NEIGHBORS_CRITERIA[:1]),
        N_NEIGHBORS_CRITERIA[0],
    )


def embed_local_lle(graph: LandmarkGraph) -> Layout:
    """Embed by LLE with a separate k for each landmark, from local neighborhood selection."""

    def select_counts(subgraph: LandmarkGraph) -> np.ndarray:
        return np.maximum(_GridSearch(subgraph).select_local_counts(), subgraph.n_components + 1)

    def embed_component(subgraph: LandmarkGraph) -> Layout:
        neighbor_counts, points = counts if subgraph is graph else select_counts(subgraph), subgraph.landmarks
        neighbor_indices = subgraph.search.compute_knn_graph(points, neighbor_counts.max())[0]
        weights = np.zeros(neighbor_indices.shape)
        for k in np.unique(neighbor_counts):
            gram_matrices = compute_local_gram(
                points[neighbor_counts == k], points, neighbor_indices[neighbor_counts == k, :k]
            )
            weights[neighbor_counts == k, :k] = solve_barycenter_weights(
                gram_matrices, subgraph.options["reg"]
            )
        return solve_whitened_embedding(subgraph, build_matrix_from_weights(neighbor_indices, weights))

    counts = select_counts(graph)
    layout = components.embed_components(graph, embed_component, is_isometric=False)
    base_mapper = build_reconstruction_mapper(graph, layout)
    mapper = AdaptiveReconstructionMapper(
        base_mapper.coordinates,
        int(counts.max()),
        base_mapper.reg,
        base_mapper.max_squared_distances,
        neighbor_counts=counts,
    )
    metadata = {"n_neighbors": int(np.median(counts)), "local_neighbors": [int(counts.min()), mapper.k]}
    return replace(layout, mapper=mapper, metadata={**layout.metadata, **metadata})


def compute_tangent_errors(graph: LandmarkGraph, neighbor_counts: Sequence[int]) -> np.ndarray:
    """Return `Tuning.tangent_errors`, with one row for each of `neighbor_counts`."""
    n_landmarks, n_features = graph.landmarks.shape
    errors = np.full(
        (
            len(neighbor_counts),
            min(n_features, n_landmarks - 1, max(_MAX_ELBOW_COMPONENTS, graph.n_components)),
        ),
        np.nan,
    )
    neighbor_indices = graph.search.compute_knn_graph(
        graph.landmarks, min(max(neighbor_counts), n_landmarks - 1)
    )[0]
    patches = build_patches(neighbor_indices)[:: -(-n_landmarks // _MAX_PATCHES)]
    for row, k in zip(errors, neighbor_counts, strict=True):
        if k < n_landmarks:
            eigenvalues = compute_local_pca(graph.landmarks, patches[:, : k + 1], 1)[1]
            variance_ratios = np.mean(
                eigenvalues / np.maximum(eigenvalues.sum(axis=1, keepdims=True), 1e-300), axis=0
            )
            n_defined = min(len(row), k - 1)
            row[:n_defined] = np.maximum(1 - np.cumsum(variance_ratios[:n_defined]), 0)
    return errors


def _find_elbow_dimension(graph: LandmarkGraph) -> int:
    """Return the d at the elbow of the tangent error, or else the number of dimensions with an above-mean decrease.

    Small patches cannot show many dimensions and large ones are curved, so several sizes vote. Noise hides the
    elbow at small scales, so subsamples of the landmarks are tried too.
    """
    fallback_votes: list[int] = []
    for stride in (1, 4, 16):
        points = graph.landmarks[::stride]
        if stride > 1 and len(points) < 100:
            break
        neighbor_counts = sorted({min(k, len(points) - 1) for k in (10, 15, 20, 30, 40)})
        gain_curves = [
            _compute_error_decreases(row[row >= 0])
            for row in compute_tangent_errors(replace(graph, landmarks=points), neighbor_counts)
        ]
        gain_ratios = [gains[:-1] / (gains[1:] + 0.02) for gains in gain_curves]
        elbow_votes = [int(np.argmax(ratios)) + 1 for ratios in gain_ratios if ratios.max() > 2.5]
        if 2 * len(elbow_votes) > len(gain_curves):
            return median_low(elbow_votes)
        fallback_votes = fallback_votes or [
            int(np.sum(gains[:-1] >= gains[:-1].mean())) for gains in gain_curves
        ]
    return median_low(fallback_votes)


def _compute_error_decreases(errors: np.ndarray) -> np.ndarray:
    """Return the decrease in `errors` from each dimension, followed by an upper bound for one more dimension."""
    gains = -np.diff(errors, prepend=1)
    return np.append(gains, min(gains[-1], errors[-1]))


def _get_n_components_criterion(
    method: MethodSpec, n_components: Any, tuning_settings: TuningSettings
) -> str:
    if n_components != "auto":
        return "given" if isinstance(n_components, int) else "variance"
    return tuning_settings.d_by or ("variance" if method.needs_covariance else "elbow")


def _get_best_n_neighbors(trials: list[Trial], criterion: str) -> int:
    if not any(trial.scores for trial in trials):
        raise PatchfoldError(
            f"No candidate for `n_neighbors` is usable (k = {trials[0].k}: {trials[0].skipped}). Try other values."
        )
    return min((trial for trial in trials if trial.scores), key=lambda trial: trial.scores[criterion]).k


def _count_components(adjacency: sparse.csr_array) -> int:
    return csgraph.connected_components(adjacency, directed=False)[0]


class _GridSearch:
    """A search over k. All candidates share the true neighbors and the graph that defines geodesic distances."""

    def __init__(self, graph: LandmarkGraph) -> None:
        self.graph = graph
        points = graph.landmarks
        neighbor_indices, squared_distances = graph.search.compute_knn_graph(points, min(20, len(points) - 1))
        self.true_neighbors = neighbor_indices[:, : quality.DEFAULT_N_NEIGHBORS]
        # The data may be disconnected, so "connected" means no more components than with a large k.
        self.n_connected_components = _count_components(
            build_knn_graph(points, neighbor_indices, squared_distances)
        )
        for k in range(1, neighbor_indices.shape[1] + 1):
            self.min_neighbors = k
            self.sparsest_adjacency = build_knn_graph(
                points, neighbor_indices[:, :k], squared_distances[:, :k]
            )
            if _count_components(self.sparsest_adjacency) <= self.n_connected_components:
                break

    def run_trials(
        self, method: MethodSpec, candidates: Sequence[int], criterion_names: Sequence[str]
    ) -> list[Trial]:
        return parallel_map(lambda k: self._run_trial(method, k, criterion_names), candidates)

    def select_local_counts(self) -> np.ndarray:
        points = self.graph.landmarks
        max_neighbors = criteria.get_max_local_neighbors(
            len(points), self.min_neighbors, self.sparsest_adjacency
        )
        return criteria.select_local_neighbor_counts(
            self.graph.search.compute_knn_graph(points, max_neighbors)[0],
            self.sparsest_adjacency,
            self.min_neighbors,
        )

    def _run_trial(self, method: MethodSpec, k: int, criterion_names: Sequence[str]) -> Trial:
        graph = self.graph
        if k >= len(graph.landmarks):
            return Trial(k, skipped="too few landmarks")
        if k < method.get_min_neighbors(graph.n_components):
            return Trial(k, skipped=f"too few for {graph.n_components} components")
        if k < self.min_neighbors and graph.explicit_adjacency is None:
            return Trial(k, skipped="the graph falls apart")
        try:
            coordinates = self._embed_landmarks(method, replace(graph, n_neighbors=k))
        except UsageError:
            raise
        except PatchfoldError as error:
            return Trial(k, skipped=str(error).split(". ")[0])
        return Trial(
            k, {name: self._compute_score(name, coordinates) for name in criterion_names}, coordinates
        )

    def _embed_landmarks(self, method: MethodSpec, graph: LandmarkGraph) -> np.ndarray:
        layout = method.fit_layout(graph)
        if layout.graph is None or layout.graph.landmarks is graph.landmarks or layout.mapper is None:
            return layout.coordinates
        rows, index = (
            as_kernel_array(graph.landmarks),
            build_exact_index(layout.graph.landmarks, graph.search.metric),
        )
        return layout.mapper.transform(rows, index.query_tiles(rows, layout.mapper.n_required_neighbors or 1))

    def _compute_score(self, criterion: str, coordinates: np.ndarray) -> float:
        points, adjacency = self.graph.landmarks, self.graph.explicit_adjacency
        if criterion == "residual-variance":
            return quality.compute_residual_variance(
                points, coordinates, self.sparsest_adjacency if adjacency is None else adjacency
            )
        compute_score = (
            criteria.compute_procrustes_statistic
            if criterion == "procrustes"
            else criteria.compute_preservation_error
        )
        return compute_score(points, coordinates, self.true_neighbors)
