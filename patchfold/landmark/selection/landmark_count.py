"""Selection of n_landmarks for a named method on a low-dimensional manifold.

Few landmarks average out noise but have curved patches. Many have flat patches but retain the noise. Either can
make a method lose a coordinate, so where that is likely or has happened, validation rows select the count.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.graph import edge_lengths
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.methods import MethodSpec
from patchfold.landmark.methods.isometric import compute_pivot_geodesics
from patchfold.landmark.out_of_sample.reconstruction import build_reconstruction_mapper
from patchfold.landmark.selection.candidate_graphs import get_max_landmark_count, is_low_dimensional
from patchfold.landmark.selection.scoring import Score, Scorer, ValidationSet

_SUFFICIENT_SCORE = 0.98  # rules out both a lost coordinate and a bent embedding
_MAX_STRESS = 0.04  # above what graph paths overestimating geodesics explains
_MIN_LANDMARKS = 200


def fit_with_best_landmark_count(method: MethodSpec, graph: LandmarkGraph) -> Layout:
    """Return the layout of `method`, on resampled landmarks if n_landmarks is unset and another count scores higher."""
    layout = method.fit_layout(graph)
    if not (counts := _get_candidate_counts(method, graph, layout)) or not is_low_dimensional(graph):
        return layout
    validation = ValidationSet(graph)
    best_score = _score_layout(graph, layout, validation)
    for count in counts:
        if best_score.value >= _SUFFICIENT_SCORE:
            break
        if count > 4 * len(layout.coordinates) and count == get_max_landmark_count(graph):
            continue  # expensive, and better only where the next largest count already is
        with suppress(PatchfoldError):  # an eigenproblem too degenerate to solve
            candidate = method.fit_layout(resampled_graph := graph.resample_landmarks(count))
            if (score := _score_layout(resampled_graph, candidate, validation)).value > best_score.value:
                best_score, layout = score, replace(candidate, graph=resampled_graph)
    return layout


def _get_candidate_counts(method: MethodSpec, graph: LandmarkGraph, layout: Layout) -> list[int]:
    """Return the other landmark counts to try: larger and smaller for few rows, only smaller for many noisy rows."""
    training_set = graph.training_set
    if (
        graph.landmark_rule.explicit_count is not None
        or not training_set.has_holdout
        or not method.embeds_per_component
        or method.selects_landmarks
    ):
        return []
    n_rows, rows_per_landmark, counts = len(training_set.rows), method.rows_per_landmark, []
    if n_rows < rows_per_landmark * method.default_n_landmarks:
        counts = [n_rows // rows_per_landmark, n_rows // 3, n_rows, n_rows // (2 * rows_per_landmark)]
    elif (
        method.recovers_parameterization
        and edge_lengths.compute_geodesic_stress(
            _restore_lengths(graph, layout), *compute_pivot_geodesics(graph, 24)
        )[0]
        > _MAX_STRESS
    ):
        counts = [method.default_n_landmarks // 4, method.default_n_landmarks // 8]
    unique_counts = dict.fromkeys(
        min(max(count, _MIN_LANDMARKS), get_max_landmark_count(graph)) for count in counts
    )
    return [
        count
        for count in unique_counts
        if count != training_set.resolve_n_landmarks(graph.landmark_rule, graph.n_components)
        and count > 4 * graph.n_neighbors
    ]


def _restore_lengths(graph: LandmarkGraph, layout: Layout) -> np.ndarray:
    """Return the coordinates with edge lengths restored, since whitening alone destroys most neighborhoods."""
    return edge_lengths.restore_edge_lengths(layout.coordinates, graph.adjacency, graph.n_components)


def _score_layout(graph: LandmarkGraph, layout: Layout, validation: ValidationSet) -> Score:
    restored = replace(layout, coordinates=_restore_lengths(graph, layout))
    return Scorer(graph, validation)(replace(restored, mapper=build_reconstruction_mapper(graph, restored)))
