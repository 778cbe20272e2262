"""The default method: stages propose candidate layouts, which are compared on held-out validation rows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.methods import NAMED_METHODS, MethodSpec
from patchfold.landmark.methods.tsne.multilevel import MAX_FINE_COMPONENTS, has_fine_level
from patchfold.landmark.neighbors import NeighborIndex
from patchfold.landmark.numerics.threads import parallel_map
from patchfold.landmark.out_of_sample.reconstruction import build_reconstruction_mapper
from patchfold.landmark.selection import candidate_graphs, quality
from patchfold.landmark.selection.reported_metrics import get_metric_n_neighbors
from patchfold.landmark.selection.scoring import Score, Scorer, ValidationSet
from patchfold.landmark.training.training_set import SMALL_INPUT_ROWS

_MAX_ISOMETRIC_STRESS = 0.03  # the stress explained by graph paths overestimating geodesics
# The k-NN recall that shows an unfolded manifold: at any stress, and at the stress of an isometry.
_MIN_RECALL, _MIN_RECALL_IF_ISOMETRIC = 0.9, 0.7
_FINE_LEVEL_RECALL_BONUS = 1.15
_MAX_RIGID_COMPONENTS = 24  # the cost of rotating a patch is cubic in n_components
_MAX_MULTILEVEL_COMPONENTS = 10

#: A method's name, and the options to run it with.
MethodConfig = tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Candidate:
    """A layout, with the method and graph that produced it and its validation score."""

    config: MethodConfig
    layout: Layout
    graph: LandmarkGraph
    score: Score

    @property
    def is_isometric(self) -> bool:
        return self.score.stress <= _MAX_ISOMETRIC_STRESS

    @cached_property
    def preserves_neighbors(self) -> bool:
        """Whether the k-NN recall is high, for the validation rows or for the landmarks, which average out noise."""
        landmarks = self.graph.training_set.sketch.transform(self.graph.landmarks)
        landmark_recall = quality.compute_knn_recall(
            landmarks, self.layout.coordinates, get_metric_n_neighbors(len(landmarks))
        )
        return max(landmark_recall, self.score.knn_recall) >= (
            _MIN_RECALL_IF_ISOMETRIC if self.is_isometric else _MIN_RECALL
        )

    def to_json(self) -> dict[str, Any]:
        """Return the scores, and the settings that reproduce this layout."""
        graph_options = {"denoise": self.graph.is_denoised, "prune": self.graph.is_pruned}
        return {
            "method": self.config[0],
            "n_landmarks": self.graph.n_requested_landmarks,
            "n_neighbors": self.graph.n_neighbors,
            "options": {
                **self.config[1],
                **{name: True for name, is_enabled in graph_options.items() if is_enabled},
            },
            "keep_ratio": round(self.score.knn_recall, 4),
            "stress": round(self.score.stress, 4),
        }


class Stage(NamedTuple):
    """A step of `auto`.

    `is_applicable` and `build_graphs` take the initial graph and the best candidate. `get_config` takes n_components.
    """

    name: str
    is_applicable: Callable[[LandmarkGraph, Candidate], bool]
    build_graphs: Callable[[LandmarkGraph, Candidate], Iterable[LandmarkGraph]]
    get_config: Callable[[int], MethodConfig]


def _get_isometric_config(n_components: int) -> MethodConfig:
    if n_components > _MAX_RIGID_COMPONENTS:
        return "isomap", {"reg": 0.01, "pivots": 64}
    if (
        n_components > candidate_graphs.MAX_MANIFOLD_DIMENSION
    ):  # with this many components, PCA is a sufficient start
        return "rigid", {"reg": 0.01, "start": "pca", "iterations": 10}
    return "rigid", {"reg": 0.01}


def _should_try_isometric(graph: LandmarkGraph) -> bool:
    """Return True if the landmarks are low-dimensional, or if no fine level is available as an alternative."""
    has_alternative = (
        has_fine_level(graph) and graph.n_components <= MAX_FINE_COMPONENTS and len(graph.landmarks) >= 100
    )
    return not has_alternative or candidate_graphs.is_low_dimensional(graph)


def _should_try_multilevel(graph: LandmarkGraph, best: Candidate) -> bool:
    return graph.n_components <= _MAX_MULTILEVEL_COMPONENTS and not best.preserves_neighbors


def _match_denoising(graph: LandmarkGraph, best: Candidate) -> LandmarkGraph:
    """Return `graph`, denoised if the graph of `best` is."""
    return graph.denoise_landmarks() if best.graph.is_denoised else graph


STAGES = (
    Stage(
        "isometric, denoised",
        lambda graph, best: (
            candidate_graphs.is_noise_dominated(graph) and _should_try_isometric(graph.denoise_landmarks())
        ),
        lambda graph, best: candidate_graphs.generate_initial_graphs(graph.denoise_landmarks()),
        _get_isometric_config,
    ),
    Stage(
        "isometric",
        lambda graph, best: (
            not (best.graph.is_denoised and best.is_isometric) and _should_try_isometric(graph)
        ),
        lambda graph, best: candidate_graphs.generate_initial_graphs(graph),
        _get_isometric_config,
    ),
    Stage(
        "isometric, pruned",
        lambda graph, best: candidate_graphs.may_have_shortcuts(
            _match_denoising(graph, best), best.is_isometric
        ),
        lambda graph, best: candidate_graphs.build_pruned_graphs(
            _match_denoising(graph, best),
            best.score.knn_recall < 0.95 or best.score.stress > 2 * _MAX_ISOMETRIC_STRESS,
        ),
        _get_isometric_config,
    ),
    Stage(
        "neighbor embedding",
        _should_try_multilevel,
        lambda graph, best: [graph],
        lambda n_components: ("multilevel", {}),
    ),
)


def embed_auto(graph: LandmarkGraph) -> Layout:
    """Start from PCA, and let each applicable stage replace the best candidate with a better one."""
    validation = ValidationSet(graph, graph.training_set.selection_mask)
    scorer = Scorer(graph, validation)
    best = pca_candidate = _fit_candidate(("pca", {}), scorer)
    candidates = [pca_candidate]
    for stage in STAGES:
        if graph.n_components >= graph.landmarks.shape[1] or best.score.knn_recall == 1:
            break
        if stage.is_applicable(graph, best):
            scorers = [
                scorer if variant is graph else Scorer(variant, validation)
                for variant in stage.build_graphs(graph, best)
            ]
            stage_candidates = parallel_map(
                partial(_fit_candidate, stage.get_config(graph.n_components)), scorers
            )
            candidate = max(stage_candidates, key=lambda item: item.score.value, default=None)
            candidates += stage_candidates
            if candidate is not None and _is_better_candidate(candidate, best, pca_candidate, validation):
                best = candidate
    best = _refit_with_requested_landmarks(best, validation)
    metadata = {"method": best.config[0], "refined": False, **best.layout.metadata}
    metadata |= {"winner": best.to_json(), "candidates": [item.to_json() for item in candidates]}
    return replace(best.layout, metadata=metadata, graph=best.graph)


def _fit_candidate(config: MethodConfig, scorer: Scorer) -> Candidate:
    layout, configured_graph = _fit_layout(config, scorer.graph)
    if layout.graph is None:
        return Candidate(config, layout, configured_graph, scorer(layout))
    # A neighbor embedding does not aim to preserve geodesic distances, so its stress counts as 0.
    return Candidate(
        config,
        layout,
        layout.graph,
        Score(Scorer(layout.graph, scorer.validation_set).compute_row_recalls(layout), 0),
    )


def _refit_with_requested_landmarks(best: Candidate, validation: ValidationSet) -> Candidate:
    """Refit an isometric `best` on the requested number of landmarks, since the stages use the default number."""
    graph = best.graph
    n_landmarks = min(graph.landmark_rule.explicit_count or 0, len(graph.training_set.rows))
    if (
        n_landmarks <= max(SMALL_INPUT_ROWS, graph.n_requested_landmarks)
        or best.config[0] == "multilevel"
        or not best.preserves_neighbors
    ):
        return best
    finer_graph = graph.resample_landmarks(n_landmarks)
    return _fit_candidate(
        best.config, Scorer(finer_graph.prune_shortcuts() if graph.is_pruned else finer_graph, validation)
    )


def _fit_layout(config: MethodConfig, graph: LandmarkGraph) -> tuple[Layout, LandmarkGraph]:
    method = NAMED_METHODS[config[0]]
    layout = method.fit_layout(configured_graph := graph.with_options({**method.options, **config[1]}))
    return replace(
        layout, mapper=layout.mapper or build_reconstruction_mapper(configured_graph, layout)
    ), configured_graph


def _is_better_candidate(
    candidate: Candidate, best: Candidate, pca_candidate: Candidate, validation: ValidationSet
) -> bool:
    """Return True if `candidate` should replace `best`."""
    if candidate.graph.is_pruned and candidate.score.knn_recall <= 1.01 * best.score.knn_recall:
        return False  # pruning always lowers the stress, even if it cuts a true cycle
    if candidate.config[0] != "multilevel":
        if candidate.preserves_neighbors:
            return candidate.score.is_significantly_better(best.score)
        return _score_on_holdout(candidate, validation).is_significantly_better(
            _score_on_holdout(best, validation)
        )
    if candidate.layout.index is None:  # no fine level, or too few rows to hold any out
        score_at_equal_stress = replace(candidate.score, stress=best.score.stress)
        return not candidate.graph.training_set.has_holdout or score_at_equal_stress.is_significantly_better(
            best.score
        )
    if not validation.preserves_first_component(pca_candidate.layout, candidate.layout):
        return False
    # No isometric layout preserves the neighbors, so `best` stays only if it is significantly better.
    # The bonus accounts for detail at a finer scale than the validation rows resolve.
    recall_bonus = _FINE_LEVEL_RECALL_BONUS if len(candidate.graph.landmarks) > len(validation.rows) else 1
    return not _score_on_holdout(best, validation).is_significantly_better(
        replace(candidate.score, row_recalls=recall_bonus * candidate.score.row_recalls)
    )


def _score_on_holdout(candidate: Candidate, validation: ValidationSet) -> Score:
    """Return the score of `candidate`, refitted without a quarter of the validation rows if every row is a landmark.

    Otherwise a layout could win by overfitting the noise of the rows that score it.
    """
    graph = candidate.graph
    may_overfit = not graph.training_set.has_holdout and candidate.config[0] != "pca"
    if (
        not may_overfit
        or graph.n_requested_landmarks < len(graph.training_set.rows)
        or len(graph.landmarks) < 8 * graph.n_neighbors
    ):
        return candidate.score
    is_held_out = np.isin(
        validation.row_indices[: validation.n_queries], graph.training_set.validation_row_indices[::4]
    )
    keep_mask = np.ones(len(graph.landmarks), bool)
    keep_mask[
        NeighborIndex.from_points(graph.landmarks).query(graph.training_set.validation_rows[::4], 1)[0]
    ] = False
    layout, configured_graph = _fit_layout(
        candidate.config, replace(graph, explicit_adjacency=None).select_landmarks(np.flatnonzero(keep_mask))
    )
    return replace(
        candidate.score,
        row_recalls=np.where(
            is_held_out, Scorer(configured_graph, validation).compute_row_recalls(layout), np.nan
        ),
    )


AUTO = MethodSpec(
    "auto",
    "Fits cheap candidates and selects one on held-out rows",
    embed_auto,
    is_isometric=True,
    selects_landmarks=True,
)
