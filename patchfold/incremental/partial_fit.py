"""Incremental fitting: find new regions, add landmarks, embed them with the old ones pinned, optionally refit."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.incremental import extension, neighbor_embedding, novelty_thresholds, regions, update_quality
from patchfold.incremental.extension import ExtendedModel, has_linear_mapper
from patchfold.incremental.priority_sample import PrioritySample, get_sample_capacity
from patchfold.incremental.warm_start import fit_rigid_transform, refit_layout
from patchfold.landmark.fit import build_model
from patchfold.landmark.model import Model
from patchfold.landmark.novelty import removed_values
from patchfold.landmark.numerics.threads import use_threads
from patchfold.landmark.out_of_sample.derived import rotate_mapper
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.training.landmark_sampling import find_distinct_indices, is_outlier
from patchfold.landmark.training.training_set import MAX_VALIDATION_ROWS, SMALL_INPUT_ROWS, encode_labels
from patchfold.monitoring.batch_monitor import find_new_clusters, predict_cluster_membership

__all__ = ["PartialFitResult", "check_update", "has_linear_mapper", "partial_fit_rows", "partial_fit_sample"]


class PartialFitResult(NamedTuple):
    model: Model  #: the same object if there was nothing to learn
    n_added_landmarks: int = 0
    shift: float = 0.0  #: the RMS displacement of the old landmarks, relative to their RMS radius


def check_update(model: Model, refit: bool) -> None:
    """Raise PatchfoldError if `model` can only be updated with `refit=True`."""
    if not refit and has_linear_mapper(model):
        raise PatchfoldError(
            f"This {model.settings.method_spec.name} model has a linear map, so it has no pinned update: "
            "any change moves every row. Pass `refit=True`."
        )


def partial_fit_rows(
    model: Model, rows: np.ndarray, refit: bool = False, threads: int = 1, labels: Any = None
) -> PartialFitResult:
    """Update `model` from raw `rows` in memory."""
    threshold = min(1, get_sample_capacity(model.n_features) / max(len(rows), 1))
    first_row = model.fit_metadata["rows_learned"]
    novelty = model.transform_block(rows).novelty
    in_new_group = predict_cluster_membership(
        model, rows, novelty, find_new_clusters(model, lambda *span: rows[slice(*span)], len(rows))
    )
    sample = PrioritySample.merge(
        [PrioritySample.from_block(rows, novelty, first_row, threshold, in_new_group)], model.n_features
    )
    labels = None if labels is None else np.asarray(labels)[sample.numbers - first_row]
    return partial_fit_sample(model, sample, refit, threads, labels)


def partial_fit_sample(
    model: Model,
    sample: PrioritySample,
    refit: bool = False,
    threads: int = 1,
    labels: np.ndarray | None = None,
) -> PartialFitResult:
    """Add landmarks where `sample` has new regions. With `refit`, then re-embed all landmarks."""
    check_update(model, refit)
    with use_threads(threads):
        weights = sample.compute_row_weights(model.transform_block(sample.rows).novelty)
        if len(weights) and not (is_usable := regions.find_usable_rows(model, sample, weights)).all():
            sample = sample.take(is_usable)
            weights = weights[is_usable]
            labels = labels if labels is None else labels[is_usable]
        base_model = _with_widened_bounds(_with_varying_columns(model, sample.rows), sample.rows, weights)
        rows, _, pca_residual = base_model.scaling.apply(sample.rows)
        novelty = base_model.transform_block(sample.rows).novelty
        novel_indices = regions.select_novel_rows(base_model, rows, novelty, sample.in_new_group, weights)
        if (
            refit
            and _uses_all_rows(base_model)
            and sample.threshold == 1
            and len(rows) <= max(len(base_model.coordinates), SMALL_INPUT_ROWS)
        ):
            added_landmarks = _select_all_new_rows(base_model, sample.rows, rows)
        elif len(novel_indices):
            added_landmarks = regions.select_new_landmarks(
                base_model, rows[novel_indices], weights[novel_indices].sum(), weights.sum()
            )
        else:
            added_landmarks = rows[:0]
        # Refitting the same landmarks changes nothing, except for a linear mapper, which depends on the rows.
        is_pinned = base_model.fit_metadata.get("update") == "pinned"
        if not len(added_landmarks) and not (refit and (is_pinned or has_linear_mapper(base_model))):
            return PartialFitResult(base_model)
        base_model = _resample_validation_rows(base_model, rows, sample.numbers, weights)
        extended = extension.extend_model(base_model, added_landmarks, rows, labels)
        # Baseline rows that are now nearest to an added landmark also calibrate its threshold.
        is_reassigned = extended.model.index.query(rows, 1)[0][:, 0] >= len(base_model.coordinates)
        calibration_indices = np.union1d(novel_indices, np.flatnonzero(is_reassigned & (novelty <= 1)))
        scale = novelty_thresholds.extend_novelty_scale(
            base_model,
            extended,
            rows[calibration_indices],
            None if pca_residual is None else pca_residual[calibration_indices],
        )
        result = PartialFitResult(replace(extended.model, novelty_scale=scale), len(added_landmarks))
        if refit:
            return _refit_model(model, extended._replace(model=result.model), rows)
        metrics = update_quality.measure_update_quality(result.model, rows[novel_indices])
        return result._replace(
            model=replace(result.model, fit_metadata=result.model.fit_metadata | {"update_quality": metrics})
        )


def _uses_all_rows(model: Model) -> bool:
    """Return True if every row except outliers is a landmark of a method that embeds them jointly."""
    has_all_rows = len(model.coordinates) >= 0.95 * model.fit_metadata["rows_learned"]
    return has_all_rows and not isinstance(model.mapper, MeanShiftMapper)


def _with_varying_columns(model: Model, raw_rows: np.ndarray) -> Model:
    """Scale the constant columns that now vary. Earlier rows are 0 in them, so their coordinates are unchanged."""
    is_changed = model.novelty_scale.find_novel_constants(model.scaling, raw_rows)
    is_varying = is_changed.sum(axis=0) >= regions.MIN_CLUSTER_SIZE
    if not is_varying.any():
        return model
    factor = np.where(is_varying, model.scaling.with_varying_columns(raw_rows).factor, model.scaling.factor)
    return replace(
        model,
        scaling=replace(model.scaling, factor=factor),
        fit_metadata=model.fit_metadata | {"update": "pinned"},
    )


def _with_widened_bounds(model: Model, raw_rows: np.ndarray, row_weights: np.ndarray) -> Model:
    """Widen the bounds of the row totals and unembedded columns that `raw_rows` exceed more often than spikes do."""
    scale = model.novelty_scale
    if scale.removed_value_bounds is None or not len(raw_rows):
        return model
    is_outside = scale.score_removed_values(model.scaling, raw_rows) > 0
    has_changed = (is_outside.sum(axis=0) >= regions.MIN_CLUSTER_SIZE) & (
        np.average(is_outside, axis=0, weights=row_weights) >= regions.MAX_OUTLIER_FRACTION
    )
    if not has_changed.any():
        return model
    values = np.where(has_changed, removed_values.extract_values(model.scaling, raw_rows), np.nan)
    bounds = removed_values.widen_bounds(scale.removed_value_bounds, values)
    return replace(model, novelty_scale=replace(scale, removed_value_bounds=bounds))


def _select_all_new_rows(model: Model, raw_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    points = np.concatenate([model.index.points, rows])
    n_old = len(model.coordinates)
    distinct_indices = find_distinct_indices(points)
    if model.settings.method_spec.embeds_per_component:
        distinct_indices = distinct_indices[~is_outlier(points[distinct_indices])]
    return model.scaling.apply_float64(raw_rows[distinct_indices[distinct_indices >= n_old] - n_old])


def _resample_validation_rows(
    model: Model, rows: np.ndarray, row_indices: np.ndarray, weights: np.ndarray
) -> Model:
    """Return `model` with validation rows sampled uniformly from all rows so far (Efraimidis and Spirakis 2006)."""
    n_learned = model.fit_metadata["rows_learned"]
    n_old = len(model.validation_rows)
    candidate_rows = np.concatenate([model.validation_rows, rows])
    row_indices = np.append(model.validation_row_indices, row_indices)
    weights = np.append(np.full(n_old, n_learned / n_old), weights)
    priorities = (
        np.random.default_rng([model.settings.random_state, n_learned]).random(len(weights)) / weights
    )
    sample_size = max(round(weights.sum() / weights.max()), min(len(weights), MAX_VALIDATION_ROWS // 10))
    selected_indices = np.sort(np.argsort(priorities)[: min(sample_size, MAX_VALIDATION_ROWS)])
    selected_indices = selected_indices[find_distinct_indices(candidate_rows[selected_indices])]
    # New rows reuse the slots of evicted rows, which keeps the stored delta small.
    keeps_slot = selected_indices < min(n_old, len(selected_indices))
    slots = np.empty_like(selected_indices)
    free_slots = np.setdiff1d(np.arange(len(selected_indices)), selected_indices[keeps_slot])
    slots[selected_indices[keeps_slot]] = selected_indices[keeps_slot]
    slots[free_slots] = selected_indices[~keeps_slot]
    fit_metadata = {
        name: value for name, value in model.fit_metadata.items() if name not in ("quality", "fine")
    }
    return replace(
        model,
        validation_rows=candidate_rows[slots],
        validation_row_indices=row_indices[slots],
        validation_pca_embedding=None,
        validation_test_indices=None,
        validation_embedding=None,
        fit_metadata=fit_metadata | {"held_out": False, "rows_learned": round(weights.sum())},
    )


def _refit_model(old_model: Model, extended: ExtendedModel, rows: np.ndarray) -> PartialFitResult:
    model, n_old = extended.model, len(old_model.coordinates)
    if isinstance(model.mapper, MeanShiftMapper):
        index, coordinates = neighbor_embedding.reoptimize_embedding(model)
        fit_metadata = {
            name: value
            for name, value in model.fit_metadata.items()
            if name not in ("n_fitted", "update_quality")
        }
        refitted_model = replace(
            model,
            index=index,
            coordinates=coordinates,
            mapper=MeanShiftMapper.from_embedding(coordinates, model.mapper.length_scale),
            fit_metadata=fit_metadata,
        )
    else:
        refitted_model = _solve_all_landmarks(old_model, extended, rows)
    if np.array_equal(refitted_model.index.points, model.index.points):
        refitted_coordinates = refitted_model.coordinates[:n_old]
    else:  # `auto` chose other landmarks
        model = _transfer_landmark_state(refitted_model, model)
        refitted_coordinates = refitted_model.transform_scaled_rows(old_model.index.points)
    rotation, translation, relative_displacement = fit_rigid_transform(
        refitted_coordinates, old_model.coordinates
    )
    model = replace(
        model,
        index=refitted_model.index,
        coordinates=refitted_model.coordinates @ rotation + translation,
        mapper=rotate_mapper(refitted_model.mapper, rotation, translation),
        fit_metadata={
            **refitted_model.fit_metadata,
            "rows_learned": model.fit_metadata["rows_learned"],
            "update": "refit",
            "shift": relative_displacement,
        },
    )
    return PartialFitResult(model, len(extended.added_landmarks), relative_displacement)


def _transfer_landmark_state(refitted_model: Model, model: Model) -> Model:
    """Copy the thresholds and votes of `model` to the nearest landmarks of `refitted_model`."""
    nearest = model.index.query(refitted_model.index.points, 1)[0][:, 0]
    scale = model.novelty_scale
    thresholds = np.maximum(scale.thresholds[nearest], refitted_model.novelty_scale.thresholds)
    classifier = model.classifier and model.classifier.transfer_to_landmarks(
        model.index, refitted_model.index, model.validation_rows[:0], None
    )
    return replace(
        model,
        novelty_scale=replace(scale, thresholds=thresholds, is_singleton=None, tangents=None),
        classifier=classifier,
    )


def _solve_all_landmarks(old_model: Model, extended: ExtendedModel, rows: np.ndarray) -> Model:
    model = extended.model
    settings = replace(old_model.settings, n_components=old_model.n_components)
    graph = extension.build_update_graph(
        model, np.concatenate([old_model.index.points, extended.added_landmarks], dtype=np.float64), rows
    )
    if model.labels is not None:
        graph = replace(graph, classes=encode_labels(model.labels))
    if not (
        neighbor_embedding.is_neighbor_embedding(model)
        or (_uses_all_rows(old_model) and not settings.method_spec.selects_landmarks)
    ):
        graph = replace(graph, explicit_adjacency=extended.adjacency)
    layout = refit_layout(model, graph)
    return build_model(layout.graph or graph, layout, settings, None)
