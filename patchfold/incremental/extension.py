"""Extension of a model with added landmarks. The old landmarks are unchanged and come first in every array."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.incremental import neighbor_embedding, pinned
from patchfold.landmark.fit import build_graph_from_landmarks
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout, OutOfSampleMapper
from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import NeighborIndex
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.out_of_sample.derived import ExtendedMapper
from patchfold.landmark.out_of_sample.linear import LinearMapper
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.out_of_sample.reconstruction import (
    ReconstructionMapper,
    build_convex_mapper,
    build_reconstruction_mapper,
)
from patchfold.landmark.preprocessing.sample import Sample
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.landmark.training.landmark_sampling import find_distinct_indices
from patchfold.landmark.training.training_set import TrainingSet

#: The search is tuned again whenever the landmarks have grown by this factor.
_RETUNE_GROWTH_FACTOR = 1.25


class ExtendedModel(NamedTuple):
    model: Model
    adjacency: sparse.csr_array  #: the graph that embedded the added landmarks
    added_landmarks: np.ndarray  #: those landmarks, in their original precision


def has_linear_mapper(model: Model) -> bool:
    """Return True if the settings require a linear mapper, which cannot fit new rows without moving old ones."""
    return (model.settings.out_of_sample or model.settings.method_spec.default_mapper) == "projection"


def build_update_graph(model: Model, landmarks: np.ndarray, rows: np.ndarray) -> LandmarkGraph:
    """Build the graph of the scaled `landmarks`. `rows` are the scaled appended rows."""
    settings = replace(model.settings, n_components=model.n_components, n_landmarks=len(landmarks))
    settings.validate_input(len(landmarks), model.n_features, has_labels=True)
    n_features = rows.shape[1]
    known_rows = np.concatenate([model.validation_rows, as_kernel_array(landmarks), rows])
    known_rows = known_rows[find_distinct_indices(known_rows)]
    # The moments are those of the validation rows, which alone are a uniform sample.
    sample = Sample.from_block(model.validation_rows, 0, 1, settings.scan_settings)
    row_indices = np.arange(len(known_rows))
    training = TrainingSet(
        replace(sample, rows=known_rows, row_numbers=row_indices),
        Scaling(np.zeros(n_features), np.ones(n_features), np.zeros(n_features)),
        known_rows,
        row_indices,
        model.validation_rows,
        row_indices[: len(model.validation_rows)],
        has_holdout=False,
        seed=settings.random_state,
        exact_pca=settings.method_spec.needs_covariance,
    )
    return build_graph_from_landmarks(
        training, landmarks, model.n_components, model.fit_metadata["n_neighbors"], settings
    )


def extend_model(
    model: Model, added_landmarks: np.ndarray, rows: np.ndarray, labels: np.ndarray | None
) -> ExtendedModel:
    """Embed `added_landmarks`, and extend the mapper, index and labels. `labels` belong to the appended `rows`."""
    n_old, mapper = len(model.coordinates), model.mapper
    if isinstance(mapper, MeanShiftMapper):  # too many landmarks for a global graph
        coordinates, adjacency = _extend_neighbor_embedding(model, as_kernel_array(added_landmarks))
        mapper = replace(mapper, coordinates=as_kernel_array(coordinates))
        index = model.index.with_added_points(added_landmarks)
        if _should_retune_index(n_old, len(coordinates)):
            index = model.settings.neighbor_search.build_index_and_graph(index.points, 1)[0]
    else:
        graph = build_update_graph(
            model, np.concatenate([model.index.points, added_landmarks], dtype=np.float64), rows
        )
        coordinates, adjacency = _embed_added_landmarks(model, graph, rows)
        mapper = _extend_mapper(model, replace(graph, explicit_adjacency=adjacency), coordinates)
        index = graph.search.build_index(
            graph.landmarks, graph.training_set.rows, max(mapper.n_required_neighbors, 1)
        )
    classifier = model.classifier and model.classifier.transfer_to_landmarks(model.index, index, rows, labels)
    extended_model = replace(
        model,
        index=index,
        coordinates=coordinates,
        mapper=mapper,
        labels=_extend_labels(model, added_landmarks, rows, labels),
        classifier=classifier,
        fit_metadata=_extend_fit_metadata(model, adjacency) | {"map": mapper.kind},
    )
    return ExtendedModel(extended_model, adjacency, added_landmarks)


def _should_retune_index(old_count: int, new_count: int) -> bool:
    log_factor = np.log(_RETUNE_GROWTH_FACTOR)
    return int(np.log(old_count) / log_factor) != int(np.log(new_count) / log_factor)


def _should_stay_linear(model: Model) -> bool:
    """Return True if a linear mapper is kept: always, unless `auto` chose it for a flat manifold, which may curve."""
    if not isinstance(model.mapper, LinearMapper):
        return False
    is_flat = model.coordinates.var(axis=0).sum() > 0.98 * model.index.points.var(axis=0).sum()
    return has_linear_mapper(model) or not is_flat or model.n_components >= model.scaling.n_scaled_features


def _extend_neighbor_embedding(
    model: Model, added_landmarks: np.ndarray
) -> tuple[np.ndarray, sparse.csr_array]:
    n_old = len(model.coordinates)
    if not len(added_landmarks):
        return model.coordinates, sparse.csr_array((n_old, n_old))
    neighbor_edges = neighbor_embedding.NeighborEdges.from_landmarks(model, added_landmarks)
    added_coordinates = neighbor_embedding.embed_added_landmarks(model, added_landmarks, neighbor_edges)
    return np.vstack([model.coordinates, added_coordinates]), neighbor_edges.to_adjacency(n_old)


def _embed_added_landmarks(
    model: Model, graph: LandmarkGraph, rows: np.ndarray
) -> tuple[np.ndarray, sparse.csr_array]:
    old_coordinates = model.coordinates
    added_landmarks = as_kernel_array(graph.landmarks[len(model.coordinates) :])
    if neighbor_embedding.is_neighbor_embedding(model):
        return _extend_neighbor_embedding(model, added_landmarks)
    coordinates, adjacency = pinned.extend_manifold_embedding(
        replace(graph, n_neighbors=_get_patch_size(graph)),
        old_coordinates,
        rows,
        model.fit_metadata.get("n_fitted", len(old_coordinates)),
    )
    if isinstance(model.mapper, LinearMapper) and _should_stay_linear(model):
        return np.concatenate([old_coordinates, model.mapper.transform(added_landmarks)]), adjacency
    return coordinates, adjacency


def _get_patch_size(graph: LandmarkGraph) -> int:
    return min(max(12, 2 * graph.n_components), len(graph.landmarks) - 1)


def _extend_mapper(model: Model, graph: LandmarkGraph, coordinates: np.ndarray) -> OutOfSampleMapper:
    old_mapper, n_old = model.mapper, len(model.coordinates)
    if _should_stay_linear(model) or len(coordinates) == n_old:
        return old_mapper
    if type(old_mapper) is not ReconstructionMapper:
        extension_mapper = build_reconstruction_mapper(
            replace(graph, n_neighbors=_get_patch_size(graph), options={"reg": 0.01}), Layout(coordinates)
        )
        if isinstance(old_mapper, ExtendedMapper):
            return replace(old_mapper, extension_mapper=extension_mapper)
        return ExtendedMapper(old_mapper, model.index, extension_mapper)
    build_mapper = build_convex_mapper if old_mapper.convex else build_reconstruction_mapper
    new_mapper = build_mapper(graph, Layout(coordinates))
    assert new_mapper.max_squared_distances is not None
    old_limits = old_mapper.max_squared_distances
    if old_limits is None:
        old_limits = np.full(n_old, np.inf)
    max_squared_distances = np.append(old_limits, new_mapper.max_squared_distances[n_old:])
    merged_coordinates = np.concatenate([old_mapper.coordinates, new_mapper.coordinates[n_old:]])
    return replace(
        old_mapper,
        coordinates=merged_coordinates,
        max_squared_distances=as_kernel_array(max_squared_distances),
    )


def _extend_labels(
    model: Model, added_landmarks: np.ndarray, rows: np.ndarray, labels: np.ndarray | None
) -> np.ndarray | None:
    """Give each added landmark of a supervised model the label of its nearest row."""
    if model.labels is None or not len(added_landmarks):
        return model.labels
    if labels is None:
        return np.append(model.labels, [""] * len(added_landmarks))
    nearest = NeighborIndex.from_points(rows).query(as_kernel_array(added_landmarks), 1)[0][:, 0]
    return np.append(model.labels, [str(label) for label in labels[nearest].tolist()])


def _extend_fit_metadata(model: Model, adjacency: sparse.csr_array) -> dict[str, Any]:
    n_old = len(model.coordinates)
    component_labels = csgraph.connected_components(adjacency, directed=False)[1]
    n_detached = len(np.setdiff1d(component_labels[n_old:], component_labels[:n_old]))
    return {
        "n_fitted": n_old,
        **model.fit_metadata,
        "n_landmarks": len(component_labels),
        "update": "pinned",
        "connected_components": model.fit_metadata["connected_components"] + n_detached,
    }
