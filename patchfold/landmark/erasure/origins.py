"""The input row of each point of a model, recorded at the fit and at each update.

Without this record a point is matched to its row by their coordinates. That fails where a method maps many rows to
the same coordinates, as supervised LLE does with a class, and once a refit has replaced a row's coordinates.
"""

from dataclasses import replace

import numpy as np

from patchfold.landmark.erasure.model_points import ModelPoints
from patchfold.landmark.model import Model
from patchfold.landmark.numerics.hashing import hash_rows
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.training.training_set import TrainingSet

#: In place of a row index: the point is a mean of several rows, or its row is not recorded.
CENTROID, UNKNOWN_ROW = -2, -1


def record_point_origins(model: Model, training_set: TrainingSet) -> Model:
    """Return `model` with `point_origins`: a (hash, row index) pair for its landmarks and imputation references."""
    landmarks, _, references = ModelPoints.from_model(model)
    point_hashes = np.append(hash_rows(landmarks), hash_rows(references))
    origins = _match_rows(point_hashes, training_set.rows, training_set.row_indices)
    if not isinstance(model.mapper, MeanShiftMapper):  # the landmarks of a neighbor embedding are all rows
        landmark_rows = origins[: len(landmarks), 1]
        landmark_rows[landmark_rows == UNKNOWN_ROW] = CENTROID
    return replace(model, point_origins=origins[origins[:, 1] != UNKNOWN_ROW])


def extend_point_origins(model: Model, raw_rows: np.ndarray, row_indices: np.ndarray) -> Model:
    """Return the updated `model` with the origins of its landmarks that are copies of `raw_rows` at `row_indices`."""
    if not len(raw_rows):
        return model
    origins = np.empty((0, 2), np.int64) if model.point_origins is None else model.point_origins
    point_hashes = np.setdiff1d(hash_rows(model.index.points), origins[:, 0].view(np.uint64))
    new_origins = _match_rows(point_hashes, model.scaling.apply(raw_rows).rows, row_indices)
    return replace(
        model, point_origins=np.concatenate([origins, new_origins[new_origins[:, 1] != UNKNOWN_ROW]])
    )


def _match_rows(point_hashes: np.ndarray, rows: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Pair each of `point_hashes` with the entry in `row_indices` of an equal one of `rows`, or with UNKNOWN_ROW."""
    row_hashes = hash_rows(rows)
    order = np.argsort(row_hashes)
    matches = order[np.searchsorted(row_hashes, point_hashes, sorter=order).clip(max=len(order) - 1)]
    is_row = row_hashes[matches] == point_hashes
    return np.column_stack([point_hashes.view(np.int64), np.where(is_row, row_indices[matches], UNKNOWN_ROW)])


def get_point_origins(model: Model) -> dict[int, int]:
    """Return the recorded row index, or CENTROID, of the points of `model`, by hash."""
    origins = np.empty((0, 2), np.int64) if model.point_origins is None else model.point_origins
    hashes = np.append(origins[:, 0].view(np.uint64), hash_rows(model.validation_rows))
    return dict(
        zip(hashes.tolist(), np.append(origins[:, 1], model.validation_row_indices).tolist(), strict=True)
    )
