"""Model fitting: sample → landmark graph → layout → out-of-sample mapper."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.erasure.origins import record_point_origins
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.methods.pca import get_pca_projection
from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import NeighborIndex
from patchfold.landmark.neighbors.metrics import METRICS, validate_metric_input
from patchfold.landmark.novelty.novelty_scale import NoveltyScale
from patchfold.landmark.numerics.threads import parallel_map, use_threads
from patchfold.landmark.out_of_sample import get_mapper_builder
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.preprocessing.missing_codes import mask_codes
from patchfold.landmark.preprocessing.sample import Sample, draw_sample
from patchfold.landmark.selection import reported_metrics, tuning
from patchfold.landmark.selection.landmark_count import fit_with_best_landmark_count
from patchfold.landmark.settings import Settings
from patchfold.landmark.training.rare_clusters import BlockMapper
from patchfold.landmark.training.training_set import SMALL_INPUT_ROWS, TrainingSet
from patchfold.schema import Schema


def fit_model(
    sample: Sample,
    settings: Settings,
    feature_names: Sequence[str] | None = None,
    threads: int = 1,
    solve: Callable[[LandmarkGraph], Layout] | None = None,
    map_all_blocks: BlockMapper | None = None,
    source_schema: Schema | None = None,
) -> Model:
    """Fit a model to `sample`.

    `solve` replaces the method's solver where that needs more than the sample. `map_all_blocks` applies a function
    to every block of the input, so that `multilevel` can find rare clusters that the sample missed.
    `source_schema` holds the roles of a table's columns.
    """
    with use_threads(threads):
        graph = build_landmark_graph(sample, settings, source_schema, feature_names)
        graph = resolve_hyperparameters(graph, settings)
        if settings.method_spec.selects_landmarks:
            graph = replace(graph, map_all_blocks=map_all_blocks)
        default_solver = (
            tuning.embed_local_lle
            if settings.n_neighbors == "local"
            else partial(fit_with_best_landmark_count, settings.method_spec)
        )
        layout = (solve or default_solver)(graph)
        graph = layout.graph or graph
        return record_point_origins(build_model(graph, layout, settings, feature_names), graph.training_set)


def fit_rows(rows: np.ndarray, settings: Settings, labels: Any = None, threads: int = 1) -> Model:
    """Fit a model to the in-memory array `rows` of shape (n_rows, n_features)."""
    block_size = max(1, (1 << 21) // rows.shape[1])

    def map_blocks(function: Callable[[np.ndarray, int], Any]) -> list[Any]:
        return parallel_map(
            lambda start: function(rows[start : start + block_size], start), range(0, len(rows), block_size)
        )

    return fit_model(
        sample_rows(rows, settings, labels), settings, threads=threads, map_all_blocks=map_blocks
    )


def sample_rows(rows: np.ndarray, settings: Settings, labels: Any = None) -> Sample:
    """Validate `settings` against the shape of `rows`, and draw the training sample."""
    n_rows, n_features = rows.shape
    settings.validate_input(n_rows, n_features, has_labels=labels is not None)
    scan_settings = settings.scan_settings
    return draw_sample(
        lambda fraction: Sample.from_block(rows, 0, fraction, scan_settings, labels),
        n_rows,
        n_features,
        scan_settings,
    )


def build_model(
    graph: LandmarkGraph, layout: Layout, settings: Settings, feature_names: Sequence[str] | None
) -> Model:
    """Assemble the model from `layout`, with its mapper, landmark index, novelty scale and validation rows."""
    training_set = graph.training_set
    if settings.out_of_sample is None and layout.mapper is not None:
        mapper = layout.mapper
    else:
        build_mapper = get_mapper_builder(settings.out_of_sample or settings.method_spec.default_mapper)
        mapper = build_mapper(graph, layout)
    index = layout.index or _build_landmark_index(graph, max(mapper.n_required_neighbors, 1))
    holdout = (
        None if layout.holdout is None else layout.holdout.select_rows(training_set.validation_row_indices)
    )
    test_indices = None
    if settings.method_spec.selects_landmarks and (holdout is not None or training_set.has_holdout):
        test_indices = np.flatnonzero(
            ~graph.training_set.selection_mask if holdout is None else holdout.is_test_row
        )
    fit_metadata = {
        "method": settings.method_spec.name,
        "map": mapper.kind,
        "n_components": graph.n_components,
        "n_neighbors": graph.n_neighbors,
        "n_landmarks": len(graph.landmarks),
        "connected_components": layout.n_connected_components,
        "held_out": training_set.has_holdout or holdout is not None,
        "rows_learned": training_set.sample.n_valid,
        **({} if layout.eigenvalues is None else {"eigenvalues": layout.eigenvalues.tolist()}),
        **layout.metadata,
    }
    if test_indices is not None and (
        fine_metrics := reported_metrics.compute_fine_metrics(graph, layout, index, mapper, test_indices)
    ):
        fit_metadata["fine"] = fine_metrics
    pca_projection = get_pca_projection(training_set, graph.n_components)[0]
    return Model(
        settings_dict=dict(vars(settings)),
        feature_names=None if feature_names is None else list(feature_names),
        scaling=training_set.scaling,
        index=index,
        coordinates=np.ascontiguousarray(layout.coordinates),
        mapper=mapper,
        novelty_scale=NoveltyScale.fit(
            training_set, index, settings.metric, landmarks_are_rows=isinstance(mapper, MeanShiftMapper)
        ),
        fit_metadata=fit_metadata,
        validation_rows=training_set.validation_rows,
        validation_row_indices=training_set.validation_row_indices,
        validation_pca_embedding=pca_projection.transform(training_set.validation_rows),
        labels=training_set.decode_classes(graph.classes),
        validation_test_indices=test_indices,
        validation_embedding=None if holdout is None else holdout.coordinates,
    ).with_classifier(training_set)


def _build_landmark_index(graph: LandmarkGraph, n_neighbors: int) -> NeighborIndex:
    """Return the neighbor index of the landmarks.

    If every row is a landmark there are no other rows to transform, so a large fit uses exact search: learning
    the candidate lists would take a third of its time.
    """
    training_set, search = graph.training_set, graph.search
    is_large_exact_fit = (
        training_set.sample.is_complete and not training_set.has_holdout and len(graph.landmarks) > 4096
    )
    if is_large_exact_fit and search.backend == "auto":
        search = replace(search, backend="exact")
    return search.build_index(graph.landmarks, training_set.rows, n_neighbors)


def build_landmark_graph(
    sample: Sample,
    settings: Settings,
    source_schema: Schema | None = None,
    feature_names: Sequence[str] | None = None,
) -> LandmarkGraph:
    """Preprocess `sample`, select the landmarks, and return their graph."""
    n_components = settings.fixed_n_components or 1
    training_set = TrainingSet.from_sample(
        sample,
        settings.scan_settings,
        settings.preprocessing.with_source(source_schema, feature_names),
        n_components,
        settings.n_landmarks,
    )
    if METRICS[settings.metric].non_negative:
        masked_rows = mask_codes(training_set.sample.rows, training_set.scaling.sentinels)
        validate_metric_input(settings.metric, np.nan_to_num(masked_rows, posinf=0, neginf=0))
    graph = build_graph_from_landmarks(
        training_set, training_set.rows[:0], n_components, settings.get_n_neighbors(n_components), settings
    )
    n_landmarks = training_set.resolve_n_landmarks(graph.landmark_rule, n_components)
    if settings.method_spec.selects_landmarks and n_landmarks > SMALL_INPUT_ROWS:
        # Such a method starts from the default count.
        default_rule = graph.landmark_rule._replace(explicit_count=None)
        n_landmarks = training_set.resolve_n_landmarks(default_rule, n_components)
    return graph.resample_landmarks(n_landmarks)


def build_graph_from_landmarks(
    training_set: TrainingSet, landmarks: np.ndarray, n_components: int, n_neighbors: int, settings: Settings
) -> LandmarkGraph:
    """Return the graph of the given `landmarks`, shape (n_landmarks, n_features), configured by `settings`."""
    return LandmarkGraph(
        training_set,
        landmarks,
        n_components,
        n_neighbors,
        {**settings.method_spec.options, **settings.options},
        search=settings.neighbor_search,
        landmark_rule=settings.landmark_rule,
        has_explicit_n_neighbors=settings.n_neighbors is not None,
        out_of_sample=settings.out_of_sample or settings.method_spec.default_mapper,
    )


def resolve_hyperparameters(graph: LandmarkGraph, settings: Settings) -> LandmarkGraph:
    """Estimate n_components and n_neighbors where they are "auto", and validate them against n_landmarks."""
    method, n_landmarks = settings.method_spec, len(graph.landmarks)
    n_components = tuning.select_n_components(method, graph, settings.n_components, tuning.TuningSettings())
    n_neighbors = settings.get_n_neighbors(n_components)
    min_neighbors = method.get_min_neighbors(n_components)
    if n_neighbors < min_neighbors:
        raise PatchfoldError(
            f"The estimated {n_components} components need at least {min_neighbors} neighbors, not {n_neighbors}. "
            "Raise `n_neighbors`, or set `n_components` to an integer."
        )
    min_neighbors = n_neighbors if n_neighbors == settings.n_neighbors else min_neighbors
    if n_landmarks <= max(min_neighbors, n_components):
        raise PatchfoldError(
            f"{n_landmarks} distinct landmarks are too few for {min_neighbors} neighbors "
            f"and {n_components} components. Lower `n_neighbors` or `n_components`, or provide more rows."
        )
    n_neighbors = min(n_neighbors, n_landmarks - 1)
    # A copy loses the cached neighbors.
    if (n_components, n_neighbors) != (graph.n_components, graph.n_neighbors):
        graph = replace(graph, n_components=n_components, n_neighbors=n_neighbors)
    if settings.n_neighbors == "auto":
        return replace(graph, n_neighbors=tuning.select_n_neighbors(method, graph))
    return graph
