"""Mappers for methods with their own neighbor distance: find extra candidates, re-rank them, then reconstruct."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numba
import numpy as np

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout, OutOfSampleMapper
from patchfold.landmark.neighbors import Neighborhoods
from patchfold.landmark.neighbors.distance_kernels import SLOT_BITS
from patchfold.landmark.numerics import simd as simd
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.serialization import Stored
from patchfold.landmark.numerics.simd import LANES
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper, build_reconstruction_mapper

#: Candidates searched per neighbor kept.
CANDIDATE_FACTOR = 2


class CandidateScorer(Stored, ABC):
    """A method's own distance from a row to its candidate landmarks."""

    @abstractmethod
    def compute_scores(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        """Return a float32 per candidate: lower is nearer, infinity excludes it, and an exact match scores 0."""


@dataclass(frozen=True)
class RerankingMapper(OutOfSampleMapper, kind="reranked"):
    """Reconstruction from the candidates that `scorer` ranks best."""

    scorer: CandidateScorer = field(metadata={"stored": "ranking"})
    base_mapper: ReconstructionMapper = field(metadata={"stored": "inner"})

    @classmethod
    def from_scorer(cls, scorer: CandidateScorer, graph: LandmarkGraph, layout: Layout) -> RerankingMapper:
        return cls(scorer, build_reconstruction_mapper(graph, layout))

    @property
    def n_required_neighbors(self) -> int:
        return min(CANDIDATE_FACTOR * self.base_mapper.k, len(self.base_mapper.coordinates))

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        shape = (len(neighborhoods.tags), self.base_mapper.k, LANES)
        selected = replace(
            neighborhoods, tags=np.empty(shape, np.int32), squared_distances=np.empty(shape, np.float32)
        )
        _select_lowest_scores(
            self.scorer.compute_scores(rows, neighborhoods),
            neighborhoods.tags,
            neighborhoods.squared_distances,
            selected.tags,
            selected.squared_distances,
        )
        return self.base_mapper.transform(rows, selected)


@dataclass(frozen=True)
class ReliabilityScorer(CandidateScorer, kind="reliable"):
    """The squared distance, scaled so that unreliable landmarks rank last."""

    #: (n_landmarks,) float32: 1 for a reliable landmark, and large for the others.
    penalty_factors: np.ndarray = field(metadata={"stored": "handicap"})

    def compute_scores(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        return neighborhoods.squared_distances * self.penalty_factors.take(neighborhoods.neighbor_indices)


@dataclass(frozen=True)
class DeformedDistanceScorer(CandidateScorer, kind="deformed"):
    """r / (a + b·cos θ): a landmark's distance is shorter in the direction of its own neighbors."""

    radius: np.ndarray  #: (n_landmarks,) float32: a
    skew: np.ndarray  #: (n_landmarks, n_features) float32: b times the direction that θ is measured from

    def compute_scores(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        denominators = np.sqrt(neighborhoods.squared_distances)
        _compute_deformed_denominators(
            rows,
            neighborhoods.row_indices,
            neighborhoods.tags,
            neighborhoods.index.points,
            self.radius,
            self.skew,
            denominators,
        )
        return np.divide(neighborhoods.squared_distances, denominators, out=denominators)


@dataclass(frozen=True)
class GeodesicScorer(CandidateScorer, kind="geodesic"):
    """The shortest path to a landmark: a straight line to one of the row's `n_anchors` nearest, then graph edges."""

    n_anchors: int
    #: (n_landmarks, k + 1) int32: each landmark and its nearest by path length.
    path_targets: np.ndarray = field(metadata={"stored": "nodes"})
    path_lengths: np.ndarray = field(metadata={"stored": "lengths"})  #: float32

    def compute_scores(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        out = np.empty_like(neighborhoods.squared_distances)
        scratch = np.empty(len(self.path_targets), np.float32)
        anchor_distances = np.sqrt(neighborhoods.squared_distances[:, : self.n_anchors])
        _compute_path_lengths(
            neighborhoods.tags, anchor_distances, self.path_targets, self.path_lengths, scratch, out
        )
        return out


@dataclass(frozen=True)
class ClassProbabilityScorer(CandidateScorer, kind="classified"):
    """r + penalty · (1 − q·q'), with the row's class probabilities q from a logistic regression."""

    coefficients: np.ndarray = field(metadata={"stored": "slopes"})  #: (n_classes, n_features) float32
    intercepts: np.ndarray
    probabilities: np.ndarray  #: (n_landmarks, n_classes) float32
    penalty: float

    def compute_scores(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        out = np.zeros_like(neighborhoods.squared_distances)
        _compute_class_agreement(
            rows,
            neighborhoods.row_indices,
            neighborhoods.tags,
            self.coefficients,
            self.intercepts,
            self.probabilities,
            out,
        )
        _apply_class_penalty(neighborhoods.squared_distances, np.float32(self.penalty), out)
        return out


@kernel
def _select_lowest_scores(
    scores: np.ndarray,
    tags: np.ndarray,
    distances_sq: np.ndarray,
    out_tags: np.ndarray,
    out_distances_sq: np.ndarray,
) -> None:
    """Select each lane's lowest-scoring candidates, in order. The best one replaces any with an infinite score."""
    n_candidates, k = scores.shape[1], out_tags.shape[1]
    top_keys = np.empty(k * LANES, np.int64)
    lane_indices = np.empty(LANES, np.int32)
    for lane in range(LANES):
        lane_indices[lane] = lane
    infinity = simd.splat(np.float32(np.inf))
    for tile_index in range(len(scores)):
        for a in range(n_candidates):
            offset = (tile_index * n_candidates + a) * LANES
            key = simd.pack_keys(
                simd.load(scores, offset), simd.load(lane_indices, 0) + simd.splat(np.int32(offset))
            )
            for rank in range(min(a, k)):
                current = simd.load(top_keys, rank * LANES)
                simd.store(top_keys, rank * LANES, simd.minimum(current, key))
                key = simd.maximum(current, key)
            if a < k:
                simd.store(top_keys, a * LANES, key)
        best_offsets = simd.unpack_tags(simd.load(top_keys, 0))
        for rank in range(k):
            key = simd.load(top_keys, rank * LANES)
            offsets = simd.where_less(
                simd.unpack_squared_distances(key), infinity, simd.unpack_tags(key), best_offsets
            )
            simd.store(out_tags, (tile_index * k + rank) * LANES, simd.gather(tags, offsets))
            simd.store(out_distances_sq, (tile_index * k + rank) * LANES, simd.gather(distances_sq, offsets))


# These sums may be reassociated to vectorize. Their order depends on the feature count, not on the batch.
@numba.njit(fastmath={"reassoc", "contract"})
def _compute_dot(left: np.ndarray, i: int, right: np.ndarray, j: int | np.uint32) -> np.float32:
    total = np.float32(0)
    for column in range(left.shape[1]):
        total += left[i, column] * right[j, column]
    return total


@numba.njit(fastmath={"reassoc", "contract"})
def _compute_offset_dot(
    rows: np.ndarray, i: np.uint32, points: np.ndarray, directions: np.ndarray, j: np.uint32
) -> np.float32:
    total = np.float32(0)
    for column in range(rows.shape[1]):
        total += (rows[i, column] - points[j, column]) * directions[j, column]
    return total


@kernel
def _compute_deformed_denominators(
    rows: np.ndarray,
    row_indices: np.ndarray,
    tags: np.ndarray,
    points: np.ndarray,
    radius: np.ndarray,
    skew: np.ndarray,
    out: np.ndarray,
) -> None:
    """Replace each distance r in `out` with r·(a + b·cos θ), clipped to be positive."""
    for tile_index in range(len(tags)):
        for lane in range(LANES):
            row = np.uint32(row_indices[tile_index, lane if row_indices[tile_index, lane] >= 0 else 0])
            for a in range(tags.shape[1]):
                point = np.uint32(tags[tile_index, a, lane] >> SLOT_BITS)
                skew_term = _compute_offset_dot(rows, row, points, skew, point)
                denominator = radius[point] * out[tile_index, a, lane] + skew_term
                out[tile_index, a, lane] = max(denominator, np.float32(1e-30))


@kernel
def _compute_path_lengths(
    tags: np.ndarray,
    anchor_distances: np.ndarray,
    path_targets: np.ndarray,
    path_lengths: np.ndarray,
    min_lengths: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with each candidate's shortest path through an anchor. `min_lengths` (n_landmarks,) is scratch."""
    for tile_index in range(len(tags)):
        for lane in range(LANES):
            for a in range(tags.shape[1]):
                min_lengths[np.uint32(tags[tile_index, a, lane] >> SLOT_BITS)] = np.inf
            for a in range(anchor_distances.shape[1]):
                anchor = np.uint32(tags[tile_index, a, lane] >> SLOT_BITS)
                anchor_distance = anchor_distances[tile_index, a, lane]
                for rank in range(path_targets.shape[1]):
                    node = np.uint32(path_targets[anchor, rank])
                    min_lengths[node] = min(min_lengths[node], anchor_distance + path_lengths[anchor, rank])
            for a in range(tags.shape[1]):
                out[tile_index, a, lane] = min_lengths[np.uint32(tags[tile_index, a, lane] >> SLOT_BITS)]


@kernel
def _compute_class_agreement(
    rows: np.ndarray,
    row_indices: np.ndarray,
    tags: np.ndarray,
    coefficients: np.ndarray,
    intercepts: np.ndarray,
    probabilities: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with q·q' between the class probabilities of each row and each of its candidates."""
    odds = np.empty((1, len(coefficients)), np.float32)
    for tile_index in range(len(tags)):
        for lane in range(LANES):
            if row_indices[tile_index, lane] < 0:
                continue
            max_logit, total = np.float32(-np.inf), np.float32(0)
            for class_index in range(len(coefficients)):
                odds[0, class_index] = (
                    _compute_dot(rows, row_indices[tile_index, lane], coefficients, class_index)
                    + intercepts[class_index]
                )
                max_logit = max(max_logit, odds[0, class_index])
            for class_index in range(len(coefficients)):
                odds[0, class_index] = np.exp(odds[0, class_index] - max_logit)
                total += odds[0, class_index]
            normalizer = np.float32(1) / total
            for a in range(tags.shape[1]):
                out[tile_index, a, lane] = (
                    _compute_dot(odds, 0, probabilities, np.uint32(tags[tile_index, a, lane] >> SLOT_BITS))
                    * normalizer
                )


@kernel
def _apply_class_penalty(distances_sq: np.ndarray, penalty: np.float32, scores: np.ndarray) -> None:
    """Replace each q·q' in `scores` with r + penalty·(1 − q·q')."""
    n_candidates = distances_sq.shape[1]
    zero = simd.splat(np.float32(0))
    one = simd.splat(np.float32(1))
    infinity = simd.splat(np.float32(np.inf))
    for tile_index in range(len(distances_sq)):
        offsets = range(tile_index * n_candidates * LANES, (tile_index + 1) * n_candidates * LANES, LANES)
        min_penalty = infinity
        for offset in offsets:
            class_penalty = simd.maximum(one - simd.load(scores, offset), zero) * simd.splat(penalty)
            simd.store(scores, offset, class_penalty)
            min_penalty = simd.minimum(min_penalty, class_penalty)
        # Exclude higher scores: a landmark of the most likely class just outside the candidates would beat them.
        max_distance = simd.sqrt(
            simd.load(distances_sq, (tile_index * n_candidates + n_candidates - 1) * LANES)
        )
        max_score = min_penalty + max_distance + max_distance
        for offset in offsets:
            distance = simd.sqrt(simd.load(distances_sq, offset))
            score = simd.load(scores, offset) + distance
            score = simd.where_less(max_score, score, infinity, score)
            simd.store(scores, offset, simd.where_less(zero, distance, score, zero))
