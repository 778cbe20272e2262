"""The points of a model: its landmarks, validation rows and imputation references, all in the scaled space.

Every other array of a model is indexed by these points, copies some of them, or aggregates many rows. A point is
identified by its hash, which is the same in every array and every model version that holds it.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.erasure.indexes import renumber_indices, select_index_points
from patchfold.landmark.erasure.mappers import select_landmarks, select_rows
from patchfold.landmark.erasure.order_statistics import coarsen_order_statistics
from patchfold.landmark.model import Model
from patchfold.landmark.novelty.novelty_scale import NoveltyScale
from patchfold.landmark.numerics.hashing import hash_rows
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.landmark.training.classifier import Classifier

_BLOCK_VALUES = 1 << 20


class ModelPoints(NamedTuple):
    """Arrays of shape (n_points, n_scaled_features), float32."""

    landmarks: np.ndarray
    validation_rows: np.ndarray
    references: np.ndarray

    @classmethod
    def from_model(cls, model: Model) -> ModelPoints:
        scaling, references = model.scaling, model.index.points[:0]
        if scaling.imputer is not None and scaling.imputer.references is not None:
            projection = replace(
                _create_identity_scaling(model.n_features),
                axes=scaling.axes,
                unit_length=scaling.unit_length,
                center_rows=scaling.center_rows,
            )
            references = projection.apply(np.ascontiguousarray(scaling.imputer.references.T)).rows
        return cls(model.index.points, model.validation_rows, references)


def embed_points(model: Model, points: np.ndarray) -> np.ndarray:
    """Return the coordinates that `model` gives to rows whose scaled values are `points`."""
    # Novelty is measured too, as for a stored row, because that affects how many neighbors an index searches.
    novelty_scale = replace(model.novelty_scale, removed_value_bounds=None)
    model = replace(model, scaling=_create_identity_scaling(points.shape[1]), novelty_scale=novelty_scale)
    return model.transform_block(points).embedding


def convert_points(points: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Return the `points` of a later model version as `scaling` scales their rows.

    An update changes the scaling only by giving weight to columns that were constant.
    """
    if scaling.axes is not None or scaling.factor.all():
        return points
    converted = np.where(scaling.factor == 0, 0, points)
    if scaling.unit_length:
        is_changed = (converted != points).any(axis=1) & converted.any(axis=1)
        converted[is_changed] /= np.linalg.norm(converted[is_changed], axis=1, keepdims=True)
    return points if scaling.center_rows else converted


def erase_points(model: Model, point_hashes: np.ndarray, labels: Collection[Any]) -> Model:
    """Return `model` without the points whose hashes are `point_hashes`, and without the classes `labels`."""
    points = ModelPoints.from_model(model)
    landmark_mask, validation_mask, reference_mask = (
        ~np.isin(hash_rows(rows), point_hashes) for rows in points
    )
    n_landmarks, min_count = int(landmark_mask.sum()), model.n_components + 2
    if min(n_landmarks, int(validation_mask.sum())) < min(
        min_count, len(landmark_mask), len(validation_mask)
    ):
        raise PatchfoldError(
            f"Deleting these rows would leave a model with {n_landmarks} landmarks and {validation_mask.sum()} "
            f"validation rows, and it needs {min_count} of each. Nothing was deleted. Embed the remaining rows into "
            "a new store, and remove this one."
        )
    model = _select_validation_rows(_select_landmarks(model, landmark_mask), validation_mask)
    if model.point_origins is not None:
        is_erased = np.isin(model.point_origins[:, 0].view(np.uint64), point_hashes)
        model = select_rows(model, ~is_erased, "point_origins")
    remaining_points = np.concatenate([model.index.points, model.validation_rows])
    block_rows = max(1, _BLOCK_VALUES // model.n_features)
    raw_blocks = (
        model.scaling.invert(remaining_points[start : start + block_rows])
        for start in range(0, len(remaining_points), block_rows)
    )
    scale = coarsen_order_statistics(model.novelty_scale, raw_blocks, model.fit_metadata["rows_learned"])
    model = replace(model, scaling=_select_references(model.scaling, reference_mask), novelty_scale=scale)
    return _remove_classes(model, labels)


def _create_identity_scaling(n_features: int) -> Scaling:
    return Scaling(np.zeros(n_features), np.ones(n_features), np.zeros(n_features))


def _select_landmarks(model: Model, keep_mask: np.ndarray) -> Model:
    if keep_mask.all():
        return model
    n_landmarks, metadata = int(keep_mask.sum()), model.fit_metadata
    counts = {"n_landmarks": n_landmarks, "n_neighbors": min(metadata["n_neighbors"], n_landmarks - 1)}
    if "n_fitted" in metadata:
        counts["n_fitted"] = int(keep_mask[: metadata["n_fitted"]].sum())
    mapper = select_landmarks(model.mapper, model.index.points, keep_mask)
    return replace(
        select_rows(model, keep_mask, "coordinates", "labels"),
        index=select_index_points(model.index, keep_mask),
        mapper=mapper,
        novelty_scale=_select_thresholds(model.novelty_scale, keep_mask),
        classifier=model.classifier and select_rows(model.classifier, keep_mask, "codes", "probabilities"),
        fit_metadata=metadata | counts | {"map": mapper.kind},
    )


def _select_thresholds(scale: NoveltyScale, keep_mask: np.ndarray) -> NoveltyScale:
    if scale.tangents is not None:  # they belong to the last landmarks
        tangents = scale.tangents[keep_mask[len(keep_mask) - len(scale.tangents) :]]
        scale = replace(scale, tangents=tangents if len(tangents) else None)
    return select_rows(scale, keep_mask, "thresholds", "is_singleton")


def _select_validation_rows(model: Model, keep_mask: np.ndarray) -> Model:
    if (test_indices := model.validation_test_indices) is not None:
        test_indices = renumber_indices(keep_mask)[test_indices[keep_mask[test_indices]]].astype(
            test_indices.dtype
        )
    return select_rows(
        replace(model, validation_test_indices=test_indices),
        keep_mask,
        "validation_rows",
        "validation_row_indices",
        "validation_pca_embedding",
        "validation_embedding",
    )


def _select_references(scaling: Scaling, keep_mask: np.ndarray) -> Scaling:
    if keep_mask.all() or scaling.imputer is None or scaling.imputer.references is None:
        return scaling
    if not keep_mask.any():
        return replace(scaling, imputer=replace(scaling.imputer, references=None, copies_nearest=False))
    references = np.ascontiguousarray(scaling.imputer.references[:, keep_mask])
    return replace(scaling, imputer=replace(scaling.imputer, references=references))


def _remove_classes(model: Model, labels: Collection[Any]) -> Model:
    """Return `model` without the classes `labels`. Its landmarks of those classes become unlabeled."""
    if not labels:
        return model
    if model.labels is not None:
        is_removed = np.isin(np.strings.strip(model.labels), list(map(str, labels)))
        model = replace(model, labels=np.where(is_removed, "", model.labels))
    if model.classifier is None:
        return model
    classifier = _select_classes(
        model.classifier, np.array([name not in labels for name in model.classifier.names])
    )
    fit_metadata = model.fit_metadata | {"n_classes": len(classifier.names)}
    return replace(model, classifier=classifier if classifier.names else None, fit_metadata=fit_metadata)


def _select_classes(classifier: Classifier, keep_mask: np.ndarray) -> Classifier:
    probabilities = classifier.probabilities * keep_mask[classifier.codes]
    codes = np.maximum(renumber_indices(keep_mask), 0)[classifier.codes]
    order = np.argsort(-probabilities, axis=1, kind="stable")
    return replace(
        classifier,
        names=[name for name, is_kept in zip(classifier.names, keep_mask, strict=True) if is_kept],
        codes=np.take_along_axis(codes, order, 1),
        probabilities=np.take_along_axis(probabilities, order, 1),
    )
