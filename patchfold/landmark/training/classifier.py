"""Classification of new rows by a weighted vote of their nearest landmarks.

A landmark that is a labeled row votes for its label. One that averages many rows votes with class probabilities θ,
fitted by EM to the likelihood of their labels under p(y | x) = Σ wᵢ(x) θᵢ[y]. A few landmarks thus approximate the
decision boundary of all rows.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from patchfold.landmark.neighbors import Neighborhoods, NeighborIndex, NeighborSearch, build_exact_index
from patchfold.landmark.neighbors.distance_kernels import SLOT_BITS
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.numerics.hashing import hash_rows
from patchfold.landmark.numerics.jit import helper, kernel
from patchfold.landmark.numerics.serialization import Stored

#: The number of voting landmarks. `MAX_VOTERS` are searched if the mapper needs fewer than `MIN_VOTERS`.
MAX_VOTERS, MIN_VOTERS = 8, 5
_MAX_CLASSES_PER_LANDMARK = 4
_EM_ITERATIONS = 4
#: Weights fall to 0 at this multiple of the voters' distance range. Single rows are noisy and get nearly equal weights,
#: whereas a centroid is most informative about the rows nearest to it.
_TAPER_OF_ROWS, _TAPER_OF_MEANS = 3.0, 1.1
_MAX_EXACT_QUERIES = 4096
_STRING_DTYPE = np.dtypes.StringDType()
_MISSING_LABELS = ["", "nan", "<NA>", "NaT"]


def find_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct labels as int64, float64 or text, and each row's index among them, or -1 if unlabeled.

    NaN, None and empty text mean unlabeled. So does -1, unless the classes are exactly -1 and 1. The text "None" is
    a class.
    """
    if labels.dtype.kind in "biuf":
        labels = labels.astype(np.float64 if labels.dtype.kind == "f" else np.int64)
    else:
        if labels.dtype == object:
            labels = np.where([label is None for label in labels], "", labels)
        labels = np.strings.strip(labels.astype(_STRING_DTYPE))
    classes, codes = np.unique(labels, return_inverse=True)
    names = classes.astype(_STRING_DTYPE)
    is_label = ~np.isin(names, _MISSING_LABELS)
    is_minus_one = np.isin(names, ["-1", "-1.0"])
    other_names = names[is_label & ~is_minus_one]
    if not (len(other_names) and np.isin(other_names, ["1", "1.0"]).all()):
        is_label &= ~is_minus_one
    return classes[is_label], np.where(is_label, np.cumsum(is_label) - 1, -1)[codes]


class Votes(NamedTuple):
    """Votes as (landmark, class, weight) triples. A (landmark, class) pair may repeat."""

    landmarks: np.ndarray
    classes: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Classifier(Stored, kind="classifier"):
    """A nearest-landmark classifier with class probabilities for each landmark."""

    names: list[Any]  #: the classes, sorted
    codes: np.ndarray  #: (landmark, rank) int32: each landmark's most probable classes
    #: (landmark, rank) float32, in descending order. They sum to less than 1 far from all labeled rows.
    probabilities: np.ndarray = field(metadata={"stored": "shares"})
    #: The squared distance from a labeled row up to which its label has full weight.
    max_squared_distance: float = field(metadata={"stored": "reach"})
    taper: float = _TAPER_OF_MEANS

    @classmethod
    def fit(
        cls, index: NeighborIndex, rows: np.ndarray, labels: np.ndarray, n_voters: int, search: NeighborSearch
    ) -> Classifier | None:
        """Fit to scaled `rows`. Return None if no row is labeled, or if `labels` are continuous."""
        classes, codes = find_classes(labels)
        n_voters = min(n_voters, MAX_VOTERS)
        if (is_labeled := codes >= 0).sum() < len(codes):
            rows, codes = rows[is_labeled], codes[is_labeled]
        is_continuous = (
            classes.dtype.kind == "f"
            and np.any(classes != np.floor(classes))
            and len(classes) > max(20, len(codes) // 10)
        )
        if (
            not len(classes)
            or is_continuous
            or not np.isfinite(classes if classes.dtype.kind == "f" else 0).all()
        ):
            return None
        landmark_indices = _match_rows(rows, index.points)
        taper = (
            _TAPER_OF_ROWS
            if 2 * np.sum(landmark_indices >= 0) >= min(len(rows), len(index.points))
            else _TAPER_OF_MEANS
        )
        top_codes, probabilities = _select_top_classes(
            _fit_votes(index, rows, codes, landmark_indices, n_voters, taper), len(index.points), len(classes)
        )
        query_rows = as_kernel_array(rows[:: -(-len(rows) // 256)])
        if not len(unlabeled_indices := np.flatnonzero(probabilities[:, 0] == 0)):
            squared_distances = index.query(query_rows, 2)[1]
            return cls(
                classes.tolist(),
                top_codes,
                probabilities,
                _estimate_max_squared_distance(squared_distances),
                taper,
            )
        # A landmark with no labeled row assigned to it uses the nearest labeled rows.
        n_voters = min(n_voters, max(len(rows) - 1, 1))
        points = index.points[unlabeled_indices]
        labeled_index = (
            search.build_index_and_graph(rows, n_voters)[0]
            if len(points) > _MAX_EXACT_QUERIES
            else build_exact_index(rows, search.metric)
        )
        max_squared_distance = _estimate_max_squared_distance(
            labeled_index.query(query_rows, min(2, len(rows)))[1]
        )
        nearest, squared_distances = labeled_index.query(points, n_voters)
        votes = Votes(
            np.repeat(np.arange(len(unlabeled_indices)), n_voters),
            codes[nearest].ravel(),
            _compute_vote_weights(squared_distances, _TAPER_OF_ROWS).ravel(),
        )
        top_codes[unlabeled_indices], probabilities[unlabeled_indices] = _select_top_classes(
            votes, len(unlabeled_indices), len(classes)
        )
        probabilities[unlabeled_indices] *= _compute_confidence(
            squared_distances[:, :1], max_squared_distance
        )
        return cls(classes.tolist(), top_codes, probabilities, max_squared_distance, taper)

    def transfer_to_landmarks(
        self, old_index: NeighborIndex, new_index: NeighborIndex, rows: np.ndarray, labels: np.ndarray | None
    ) -> Classifier:
        """Return a classifier for `new_index`. Added landmarks are fitted to the scaled `rows`, or copy an old one."""
        sources = _match_rows(new_index.points, old_index.points)
        confidence = np.ones((len(new_index.points), 1), np.float32)
        if len(added_indices := np.flatnonzero(sources < 0)):
            nearest, squared_distances = old_index.query(new_index.points[added_indices], 1)
            sources[added_indices] = nearest[:, 0]
            confidence[added_indices] = _compute_confidence(squared_distances, self.max_squared_distance)
        top_codes, probabilities = self.codes[sources], self.probabilities[sources] * confidence
        if labels is None or not len(added_indices):
            return replace(self, codes=top_codes, probabilities=probabilities)
        is_text = self.classes.dtype == object or labels.dtype.kind not in "biuf"
        classes, codes = find_classes(
            np.concatenate([self.classes, labels], dtype=_STRING_DTYPE if is_text else None, casting="unsafe")
        )
        if self.classes.dtype.kind == "i" and not is_text:
            classes = classes.astype(np.int64)
        old_codes, codes = codes[: len(self.names)], codes[len(self.names) :]
        rows = rows[codes >= 0]
        codes = codes[codes >= 0]
        n_voters = min(MAX_VOTERS, len(new_index.points))
        votes = _fit_votes(new_index, rows, codes, _match_rows(rows, new_index.points), n_voters, self.taper)
        learned_codes, learned_probabilities = _select_top_classes(votes, len(new_index.points), len(classes))
        padding = ((0, 0), (0, learned_codes.shape[1] - top_codes.shape[1]))
        top_codes = np.pad(np.maximum(old_codes, 0)[top_codes], padding).astype(np.int32)
        probabilities = np.pad(probabilities, padding)
        labeled_indices = added_indices[learned_probabilities[added_indices, 0] > 0]
        top_codes[labeled_indices] = learned_codes[labeled_indices]
        probabilities[labeled_indices] = learned_probabilities[labeled_indices]
        unlabeled_indices = np.setdiff1d(added_indices, labeled_indices)
        if len(labeled_indices) and len(unlabeled_indices):
            # Copy from a newly labeled landmark, if that is nearer.
            points = new_index.points[unlabeled_indices]
            labeled_index = NeighborIndex.from_points(new_index.points[labeled_indices])
            nearest, squared_distances = labeled_index.query(points, 1)
            squared_to_source = np.square(points - old_index.points[sources[unlabeled_indices]]).sum(axis=1)
            is_closer = squared_distances[:, 0] < squared_to_source
            target_indices = unlabeled_indices[is_closer]
            source_indices = labeled_indices[nearest[is_closer, 0]]
            confidence = _compute_confidence(squared_distances[is_closer], self.max_squared_distance)
            top_codes[target_indices] = top_codes[source_indices]
            probabilities[target_indices] = probabilities[source_indices] * confidence
        return replace(self, names=classes.tolist(), codes=top_codes, probabilities=probabilities)

    def predict_codes(self, neighborhoods: Neighborhoods) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's class code, and that class's fraction of the vote."""
        if len(neighborhoods.index.points) != len(self.codes):
            raise ValueError(
                f"The index has {len(neighborhoods.index.points)} landmarks, but the classifier has {len(self.codes)}."
            )
        predicted_codes = np.empty(neighborhoods.n_rows, np.int32)
        probabilities = np.empty(neighborhoods.n_rows, np.float32)
        class_weights = np.zeros(len(self.names), np.float32)
        _tally_votes(
            neighborhoods.row_indices,
            neighborhoods.tags,
            neighborhoods.squared_distances,
            self.codes,
            self.probabilities,
            self._dominant_codes,
            np.float32(self.taper),
            class_weights,
            predicted_codes,
            probabilities,
        )
        return predicted_codes, probabilities

    def decode_labels(self, codes: np.ndarray) -> np.ndarray:
        """Return the labels of class `codes`. Code -1 gives empty text, -1 or NaN."""
        return self._classes_with_fill_value[codes]

    @cached_property
    def classes(self) -> np.ndarray:
        """The class labels. Text has dtype object: scikit-learn accepts it, and it indexes 20 times faster."""
        return np.array(self.names, object if isinstance(self.names[0], str) else None)

    @cached_property
    def _classes_with_fill_value(self) -> np.ndarray:
        fill_value = {"i": -1, "f": np.nan}.get(self.classes.dtype.kind, "")
        return np.array([*self.names, fill_value], self.classes.dtype)

    @cached_property
    def _dominant_codes(self) -> np.ndarray:
        """The code of each landmark's class with a probability above 0.98, or -1."""
        return np.where(self.probabilities[:, 0] > 0.98, self.codes[:, 0], np.int32(-1))


def _match_rows(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the index of each float32 row among `points`, or -1."""
    point_hashes = hash_rows(as_kernel_array(points))
    query_hashes = hash_rows(as_kernel_array(rows))
    order = np.argsort(point_hashes, kind="stable")
    matches = order[np.minimum(np.searchsorted(point_hashes, query_hashes, sorter=order), len(order) - 1)]
    return np.where(point_hashes[matches] == query_hashes, matches, -1)


def _fit_votes(
    index: NeighborIndex,
    rows: np.ndarray,
    codes: np.ndarray,
    landmark_indices: np.ndarray,
    n_voters: int,
    taper: float,
) -> Votes:
    """Fit the votes of labeled `rows` by EM. `landmark_indices` gives the landmark that each row equals, or -1."""
    nearest, squared_distances = index.query(rows[landmark_indices < 0], n_voters)
    weights = _compute_vote_weights(squared_distances, taper)
    n_classes = codes.max(initial=0) + 1
    keys = np.append(
        nearest * np.int64(n_classes) + codes[landmark_indices < 0, None],
        landmark_indices[landmark_indices >= 0] * n_classes + codes[landmark_indices >= 0],
    )
    pairs, pair_indices = np.unique(keys, return_inverse=True)
    pair_landmarks = pairs // n_classes
    neighbor_pairs = pair_indices[: nearest.size].reshape(nearest.shape)
    exact_counts = np.bincount(pair_indices[nearest.size :], minlength=len(pairs))
    responsibilities = weights
    for _ in range(_EM_ITERATIONS):
        responsibilities = responsibilities / responsibilities.sum(axis=1, keepdims=True)
        counts = exact_counts + np.bincount(neighbor_pairs.ravel(), responsibilities.ravel(), len(pairs))
        responsibilities = (
            weights * (counts / np.bincount(pair_landmarks, counts + 1e-30)[pair_landmarks])[neighbor_pairs]
        )
    # Ignore a landmark that is no labeled row's nearest: its labels would come from too far away.
    has_labeled_rows = np.zeros(len(index.points), bool)
    has_labeled_rows[nearest[:, 0]] = has_labeled_rows[landmark_indices[landmark_indices >= 0]] = True
    return Votes(pair_landmarks, pairs % n_classes, counts * has_labeled_rows[pair_landmarks])


def _select_top_classes(votes: Votes, n_landmarks: int, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each landmark's most probable class codes, and their probabilities."""
    pairs, pair_indices = np.unique(
        votes.landmarks * np.int64(n_classes) + votes.classes, return_inverse=True
    )
    weights = np.bincount(pair_indices, votes.weights, len(pairs))
    pair_landmarks = pairs // n_classes
    order = np.lexsort((-weights, pair_landmarks))
    ranks = np.arange(len(pairs)) - np.searchsorted(pair_landmarks, pair_landmarks)
    shape = (n_landmarks, min(_MAX_CLASSES_PER_LANDMARK, n_classes))
    codes = np.zeros(shape, np.int32)
    probabilities = np.zeros(shape, np.float32)
    keep_mask = ranks < shape[1]
    totals = np.maximum(np.bincount(pair_landmarks, weights, n_landmarks), 1e-300)
    codes[pair_landmarks[keep_mask], ranks[keep_mask]] = pairs[order[keep_mask]] % n_classes
    probabilities[pair_landmarks[keep_mask], ranks[keep_mask]] = (
        weights[order[keep_mask]] / totals[pair_landmarks[keep_mask]]
    )
    return codes, probabilities


def _estimate_max_squared_distance(squared_distances: np.ndarray) -> float:
    return max(float(np.quantile(squared_distances[:, -1], 0.95)), 1e-30)


def _compute_confidence(squared_distances: np.ndarray, max_squared_distance: float) -> np.ndarray:
    ratios = max_squared_distance / np.maximum(squared_distances, max_squared_distance)
    return np.maximum(ratios**2, 1e-6).astype(np.float32)


def _compute_vote_weights(squared_distances: np.ndarray, taper: float) -> np.ndarray:
    """Return the (row, neighbor) weights that the voting kernel uses."""
    return _compute_dudani_weight.py_func(  # type: ignore[attr-defined]
        squared_distances, squared_distances[:, :1], squared_distances[:, -1:], taper
    )


@helper
def _compute_dudani_weight(squared_distances: Any, min_squared: Any, max_squared: Any, taper: Any) -> Any:
    """Return the square of Dudani's (1976) weight on squared distances: 1 for the nearest neighbor, then decreasing."""
    linear_weight = np.float32(1) - (squared_distances - min_squared) / (
        taper * (max_squared - min_squared) + np.float32(1e-30)
    )
    return linear_weight * linear_weight


@kernel
def _tally_votes(
    row_indices: np.ndarray,
    tags: np.ndarray,
    squared_distances: np.ndarray,
    codes: np.ndarray,
    probabilities: np.ndarray,
    dominant_codes: np.ndarray,
    taper: np.float32,
    class_weights: np.ndarray,
    predicted_codes: np.ndarray,
    confidence: np.ndarray,
) -> None:
    n_voters = min(tags.shape[1], MAX_VOTERS)
    for tile in range(len(row_indices)):
        for lane in range(row_indices.shape[1]):
            row = row_indices[tile, lane]
            if row < 0:
                continue
            best_code = dominant_codes[tags[tile, 0, lane] >> SLOT_BITS]
            is_unanimous = best_code >= 0
            for neighbor in range(1, n_voters):
                is_unanimous &= dominant_codes[tags[tile, neighbor, lane] >> SLOT_BITS] == best_code
            if is_unanimous:
                predicted_codes[row], confidence[row] = best_code, 1
                continue
            total_weight, best_weight = np.float32(0), np.float32(-1)
            for neighbor in range(n_voters):
                point = tags[tile, neighbor, lane] >> SLOT_BITS
                weight = _compute_dudani_weight(
                    squared_distances[tile, neighbor, lane],
                    squared_distances[tile, 0, lane],
                    squared_distances[tile, n_voters - 1, lane],
                    taper,
                )
                total_weight += weight
                for rank in range(codes.shape[1]):
                    if probabilities[point, rank] == 0:
                        break
                    code = codes[point, rank]
                    class_weights[code] += weight * probabilities[point, rank]
                    if class_weights[code] > best_weight:
                        best_code, best_weight = code, class_weights[code]
            for neighbor in range(n_voters):
                for rank in range(codes.shape[1]):
                    class_weights[codes[tags[tile, neighbor, lane] >> SLOT_BITS, rank]] = 0
            predicted_codes[row] = best_code
            confidence[row] = min(best_weight / total_weight, 1)
