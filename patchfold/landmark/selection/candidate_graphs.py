"""The landmark graphs on which `auto` fits its candidates."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from patchfold.landmark.graph.adjacency import compute_squared_edge_lengths, get_edges
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.patches import estimate_intrinsic_dimension
from patchfold.landmark.neighbors.metrics import is_euclidean
from patchfold.landmark.numerics.threads import parallel_map
from patchfold.landmark.training.training_set import MIN_HEBBIAN_ROWS_PER_LANDMARK, SMALL_INPUT_ROWS

MAX_MANIFOLD_DIMENSION = 6  # above this, a few thousand landmarks cannot determine a tangent space


def is_low_dimensional(graph: LandmarkGraph) -> bool:
    """Return True if the intrinsic dimension is close to n_components, so that a correct graph should unfold."""
    if graph.n_components > MAX_MANIFOLD_DIMENSION or len(graph.landmarks) < 100:
        return False
    return graph.intrinsic_dimension < graph.n_components + 2.5


def may_have_shortcuts(graph: LandmarkGraph, is_isometric: bool) -> bool:
    """Return True if shortcuts may have folded the layout. On a very long Swiss roll the stress misses them."""
    return is_low_dimensional(graph) and (not is_isometric or has_excess_dimension(graph))


def get_max_landmark_count(graph: LandmarkGraph) -> int:
    """Return the largest n_landmarks to try on a manifold. Sparse LU fill-in grows quickly above two dimensions."""
    if graph.out_of_sample == "kernel":  # its dense matrices were validated for this count
        return graph.training_set.limit_n_landmarks(graph.landmark_rule.max_count, graph.n_components)
    return graph.training_set.limit_n_landmarks(8192 if graph.n_components <= 2 else 3200, graph.n_components)


def generate_initial_graphs(graph: LandmarkGraph) -> Iterator[LandmarkGraph]:
    """Yield `graph`, and variants with fewer neighbors (fewer shortcuts) and fewer landmarks (less noise)."""
    training_set = graph.training_set
    yield graph
    if graph.explicit_adjacency is None and not graph.has_explicit_n_neighbors:
        yield from (
            replace(graph, n_neighbors=n_neighbors)
            for n_neighbors in (graph.n_components + 6, graph.n_components + 4)
            if n_neighbors < graph.n_neighbors
        )
    coarse_count = min(len(graph.landmarks) // 4, len(training_set.rows) // 8)
    if graph.landmark_rule.explicit_count is None and coarse_count > 4 * graph.n_neighbors:
        coarse_graph = graph.resample_landmarks(coarse_count)
        if len(coarse_graph.landmarks) > 2 * graph.n_neighbors:
            yield coarse_graph


def is_noise_dominated(graph: LandmarkGraph) -> bool:
    """Return True if noise outside the signal subspace makes up over a fifth of a typical squared edge length."""
    signal_axes = graph.training_set.sketch.signal_axes
    if (
        signal_axes is None
        or signal_axes.shape[1] < graph.n_components
        or not is_euclidean(graph.search.metric)
    ):
        return False
    sources, targets, lengths = get_edges(graph.adjacency)
    return bool(
        np.median(
            compute_squared_edge_lengths(graph.landmarks @ signal_axes, sources, targets) - 0.8 * lengths**2
        )
        < 0
    )


def build_pruned_graphs(graph: LandmarkGraph, has_poor_score: bool) -> list[LandmarkGraph]:
    """Return the initial graphs that have shortcuts, and a finer graph if `has_poor_score`, all pruned."""
    initial_graphs = list(
        {
            len(variant.landmarks): replace(variant, n_neighbors=graph.n_neighbors)
            if variant.explicit_adjacency is not None
            else variant
            for variant in generate_initial_graphs(graph)
        }.values()
    )
    finer_graphs = (
        _build_finer_graphs(graph) if has_poor_score and graph.explicit_adjacency is not None else []
    )
    pruned_graphs = parallel_map(LandmarkGraph.prune_shortcuts, initial_graphs + finer_graphs)
    change_flags = [
        pruned_graph.adjacency.nnz < original.adjacency.nnz
        for original, pruned_graph in zip(initial_graphs, pruned_graphs, strict=False)
    ] + [True] * len(finer_graphs)
    return [
        replace(variant, n_neighbors=graph.n_neighbors)
        for variant, is_changed in zip(pruned_graphs, change_flags, strict=True)
        if is_changed
    ]


def _build_finer_graphs(graph: LandmarkGraph) -> list[LandmarkGraph]:
    """Return a list of one graph with more landmarks if the rows are low-dimensional at that scale, or an empty list.

    At a coarse scale, a tightly wound Swiss roll appears three-dimensional.
    """
    training_set = graph.training_set
    n_landmarks = graph.landmark_rule.explicit_count or get_max_landmark_count(graph)
    is_curve = graph.n_components == 1
    if (
        graph.landmark_rule.explicit_count is not None and n_landmarks <= SMALL_INPUT_ROWS
    ):  # the initial graph already has this count
        return []
    if len(training_set.rows) >= 4 * n_landmarks:
        if not has_excess_dimension(graph):
            return []
        # One missing edge disconnects a curve, so its graph needs more rows per landmark, or more neighbors.
        n_landmarks = min(
            n_landmarks, len(training_set.rows) // (MIN_HEBBIAN_ROWS_PER_LANDMARK * (2 if is_curve else 1))
        )
    rows = training_set.rows[training_set.create_rng().permutation(len(training_set.rows))[: 2 * n_landmarks]]
    if _estimate_signal_dimension(graph, rows) >= graph.n_components + 0.75:
        return []
    finer_graph = graph.resample_landmarks(n_landmarks)
    if not finer_graph.is_denoised and is_noise_dominated(finer_graph):
        finer_graph = finer_graph.denoise_landmarks()
    return [
        finer_graph
        if finer_graph.explicit_adjacency is not None or is_curve
        else replace(finer_graph, n_neighbors=graph.n_components + 6)
    ]


def has_excess_dimension(graph: LandmarkGraph) -> bool:
    """Return True if the intrinsic dimension exceeds n_components. Even landmark spacing alone inflates it by 25%."""
    is_noisy = graph.training_set.sketch.signal_axes is not None
    return (
        _estimate_signal_dimension(graph, graph.landmarks) if is_noisy else graph.intrinsic_dimension
    ) > 1.36 * graph.n_components


def _estimate_signal_dimension(graph: LandmarkGraph, points: np.ndarray) -> float:
    signal_axes = graph.training_set.sketch.signal_axes
    return estimate_intrinsic_dimension(points if signal_axes is None else points @ signal_axes)
