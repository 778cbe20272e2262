"""Removal of landmarks from each type of out-of-sample mapper."""

from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from patchfold.landmark.erasure.indexes import renumber_indices, select_index_points
from patchfold.landmark.neighbors import find_exact_neighbors
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.numerics.hashing import hash_rows
from patchfold.landmark.out_of_sample.adaptive import AdaptiveReconstructionMapper
from patchfold.landmark.out_of_sample.aligned import AffineTransform, AlignedMapper, BarycentricTransform
from patchfold.landmark.out_of_sample.derived import ExtendedMapper
from patchfold.landmark.out_of_sample.kernel_functions import KernelExpansionMapper, NormalizedKernelMapper
from patchfold.landmark.out_of_sample.linear import LinearMapper
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper
from patchfold.landmark.out_of_sample.reranking import (
    ClassProbabilityScorer,
    DeformedDistanceScorer,
    GeodesicScorer,
    ReliabilityScorer,
    RerankingMapper,
)

#: Limits on the least-squares problem that compensates for the removed terms of a kernel expansion.
_MAX_ADJUSTED_TERMS, _MAX_FITTED_LANDMARKS = 512, 4096


@singledispatch
def select_landmarks(record: object, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    """Return the mapper, or part of one, `record` for `landmarks[keep_mask]`, with no data of the other landmarks."""
    raise TypeError(f"{type(record).__name__} has no registered implementation of select_landmarks.")


def select_rows(record: Any, keep_mask: np.ndarray, *field_names: str) -> Any:
    """Return the dataclass `record` with `keep_mask` applied to those of the arrays `field_names` that are not None."""
    arrays = {name: getattr(record, name) for name in field_names}
    return replace(record, **{name: array[keep_mask] for name, array in arrays.items() if array is not None})


@select_landmarks.register
def _select_nothing(
    record: LinearMapper | AffineTransform, landmarks: np.ndarray, keep_mask: np.ndarray
) -> Any:
    return record


@select_landmarks.register
def _select_mean_shift(mapper: MeanShiftMapper, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    return select_rows(mapper, keep_mask, "coordinates")


@select_landmarks.register
def _select_reconstruction(mapper: ReconstructionMapper, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    mapper = replace(mapper, k=min(mapper.k, int(keep_mask.sum())))
    return select_rows(mapper, keep_mask, "coordinates", "max_squared_distances")


@select_landmarks.register
def _select_adaptive(
    mapper: AdaptiveReconstructionMapper, landmarks: np.ndarray, keep_mask: np.ndarray
) -> Any:
    return select_rows(_select_reconstruction(mapper, landmarks, keep_mask), keep_mask, "neighbor_counts")


@select_landmarks.register
def _select_aligned(mapper: AlignedMapper, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    return AlignedMapper(
        *(select_landmarks(part, landmarks, keep_mask) for part in (mapper.base_mapper, mapper.alignment))
    )


@select_landmarks.register
def _select_barycentric(transform: BarycentricTransform, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    return select_rows(transform, keep_mask, "source_coordinates", "target_coordinates")


@select_landmarks.register
def _select_extended(mapper: ExtendedMapper, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    extension_mapper = select_landmarks(mapper.extension_mapper, landmarks, keep_mask)
    original_mask = keep_mask[: len(mapper.index.points)]
    if original_mask.sum() < 2:
        return extension_mapper
    return ExtendedMapper(
        select_landmarks(mapper.original_mapper, mapper.index.points, original_mask),
        select_index_points(mapper.index, original_mask),
        extension_mapper,
    )


@select_landmarks.register
def _select_normalized_kernel(
    mapper: NormalizedKernelMapper, landmarks: np.ndarray, keep_mask: np.ndarray
) -> Any:
    if keep_mask.all():
        return mapper
    return NormalizedKernelMapper.fit(landmarks[keep_mask], mapper.transform(landmarks[keep_mask]))


@select_landmarks.register
def _select_kernel_expansion(
    mapper: KernelExpansionMapper, landmarks: np.ndarray, keep_mask: np.ndarray
) -> Any:
    """Drop the terms of removed landmarks, and fit their contribution with the nearest remaining terms."""
    is_removed = np.isin(hash_rows(mapper.points), hash_rows(landmarks[~keep_mask]))
    if not is_removed.any():
        return mapper
    points, coefficients = mapper.points[~is_removed], mapper.coefficients[~is_removed]
    removed_points, rows = mapper.points[is_removed], landmarks[keep_mask]
    if not len(points):
        points, coefficients = rows[:_MAX_ADJUSTED_TERMS], np.zeros_like(mapper.coefficients[:1])
        coefficients = coefficients.repeat(len(points), axis=0)
    squared_distances = find_exact_neighbors("euclidean", points, removed_points, 1)[1][:, 0]
    adjusted_indices = np.argsort(squared_distances, kind="stable")[:_MAX_ADJUSTED_TERMS]
    rows = as_kernel_array(rows[:: -(-len(rows) // _MAX_FITTED_LANDMARKS)])
    basis = np.column_stack([mapper.kernel(rows, points[adjusted_indices]), np.ones(len(rows))])
    targets = mapper.kernel(rows, removed_points).astype(np.float64) @ mapper.coefficients[is_removed]
    corrections = np.linalg.lstsq(basis, targets, rcond=float(np.finfo(np.float32).eps))[0]
    coefficients[adjusted_indices] += corrections[:-1]
    return replace(mapper, points=points, coefficients=coefficients, offset=mapper.offset + corrections[-1])


@select_landmarks.register
def _select_reranking(mapper: RerankingMapper, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    scorer = mapper.scorer
    if isinstance(scorer, DeformedDistanceScorer):
        # A skew is the mean of a landmark's candidates, from which the other candidates would reveal a removed one.
        neighbor_count = min(mapper.n_required_neighbors + 1, len(landmarks))
        neighbor_indices = find_exact_neighbors("euclidean", landmarks, landmarks, neighbor_count)[0]
        scorer = replace(scorer, skew=scorer.skew * keep_mask[neighbor_indices].all(axis=1, keepdims=True))
    return RerankingMapper(
        *(select_landmarks(part, landmarks, keep_mask) for part in (scorer, mapper.base_mapper))
    )


@select_landmarks.register
def _select_reliability(scorer: ReliabilityScorer, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    return select_rows(scorer, keep_mask, "penalty_factors")


@select_landmarks.register
def _select_deformed(scorer: DeformedDistanceScorer, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    return select_rows(scorer, keep_mask, "radius", "skew")


@select_landmarks.register
def _select_class_probability(
    scorer: ClassProbabilityScorer, landmarks: np.ndarray, keep_mask: np.ndarray
) -> Any:
    return select_rows(scorer, keep_mask, "probabilities")


@select_landmarks.register
def _select_geodesic(scorer: GeodesicScorer, landmarks: np.ndarray, keep_mask: np.ndarray) -> Any:
    """Replace each path to a removed landmark with the empty path from its source to itself."""
    targets = scorer.path_targets[keep_mask]
    is_kept = keep_mask[targets]
    return replace(
        scorer,
        path_targets=renumber_indices(keep_mask)[np.where(is_kept, targets, targets[:, :1])],
        path_lengths=np.where(is_kept, scorer.path_lengths[keep_mask], 0),
    )
