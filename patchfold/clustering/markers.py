"""Characterization of each cluster by its marker features, most common label and keywords."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from patchfold.landmark.preprocessing.scaling import Scaling

_MAX_MARKERS = 5  #: features, and keywords, per cluster
_MIN_EFFECT_SIZE = 0.5  #: standard deviations
_STD_SAMPLE_SIZE = 1000  #: rows from which standard deviations are estimated
_MIN_WORD_FREQUENCY = 0.05  #: fraction of a cluster's rows that must contain a keyword
_MIN_WORD_ROWS = 3
_WORD_PATTERN, _MAX_VOCABULARY_SIZE = re.compile(r"\b[^\W\d_]\w{1,23}\b"), 20_000
_MAX_TEXT_LENGTH = 500  #: characters; the rest of a text is ignored


class Marker(NamedTuple):
    """A feature that distinguishes a cluster from the other rows."""

    feature: str
    effect: float  #: the difference of the two means, in the feature's standard deviations
    mean: float  #: within the cluster
    mean_elsewhere: float


class ClusterSample:
    """A stratified sample of each cluster. Small clusters are oversampled, so means are weighted by true size.

    Unclustered rows form the last stratum, which serves only for comparison.
    """

    def __init__(self, cluster_labels: np.ndarray, sizes: np.ndarray) -> None:
        """`cluster_labels` has each sampled row's cluster, or -1. `sizes` has the true size of each stratum."""
        self.cluster_labels = cluster_labels % len(sizes)
        self.sample_counts = np.bincount(self.cluster_labels, minlength=len(sizes))
        self.sizes = np.where(self.sample_counts > 0, sizes, 0)[:, None]
        self.n_clusters = len(sizes) - 1

    def find_markers(
        self, scaled_rows: np.ndarray, scaling: Scaling, feature_names: Sequence[str]
    ) -> list[list[Marker]]:
        """Return, per cluster, the features that contribute most to the distance between its mean and the others'."""
        mean, mean_elsewhere = self._compute_means(scaled_rows)
        subsample = scaled_rows[:: -(-len(scaled_rows) // _STD_SAMPLE_SIZE)]
        shifts = mean - mean_elsewhere
        deviations = subsample - subsample.mean(axis=0)
        if scaling.axes is not None:  # the QR factor R has the same covariance in fewer rows
            shifts = shifts @ scaling.axes.T
            deviations = np.linalg.qr(deviations, "r") @ scaling.axes.T
        std = np.sqrt(np.einsum("ij,ij->j", deviations, deviations) / len(subsample))
        effects = np.divide(shifts, std, out=np.zeros_like(shifts), where=std > 0)
        # Elevated features are more informative, so reduced ones get half the score.
        scores = np.where(np.abs(effects) >= _MIN_EFFECT_SIZE, np.maximum(shifts, -shifts / 2), 0)
        statistics = np.stack([effects, scaling.invert(mean), scaling.invert(mean_elsewhere)], axis=2)
        return [
            [
                Marker(feature_names[feature], *statistics[cluster, feature].tolist())
                for feature in _select_top_indices(cluster_scores, cluster_scores.max() / 4)
            ]
            for cluster, cluster_scores in enumerate(scores)
        ]

    def find_most_common_labels(self, classes: Sequence[Any], codes: np.ndarray) -> list[tuple[Any, float]]:
        """Return each cluster's most common class, or None, and its fraction of the rows whose code is not -1."""
        results: list[tuple[Any, float]] = []
        for cluster in range(self.n_clusters):
            counts = np.bincount(codes[(self.cluster_labels == cluster) & (codes >= 0)])
            if len(counts):
                results.append((classes[int(counts.argmax())], float(counts.max() / counts.sum())))
            else:
                results.append((None, 0))
        return results

    def find_keywords(self, texts: np.ndarray) -> list[list[str]]:
        """Return each cluster's words with the largest Kullback-Leibler term, p log(p / q).

        p is the fraction of the cluster's `texts` that contain the word, and q that of the other texts.
        """
        occurrences, vocabulary = _build_occurrence_matrix(texts)
        frequency, frequency_elsewhere = self._compute_means(occurrences)
        smoothing = 1 / len(texts)
        scores = frequency * np.log((frequency + smoothing) / (frequency_elsewhere + smoothing))
        is_unspecific = frequency < np.maximum(3 * frequency_elsewhere, _MIN_WORD_FREQUENCY)
        is_rare = frequency * self.sample_counts[:-1, None] < _MIN_WORD_ROWS - 0.5
        scores[is_unspecific | is_rare] = 0
        keywords = []
        for cluster_scores in scores:
            indices = _select_top_indices(cluster_scores, cluster_scores.max(initial=0) / 6, 2 * _MAX_MARKERS)
            keywords.append(_deduplicate_by_prefix(vocabulary[indices]))
        return keywords

    def _compute_means(self, values: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the means inside and outside each cluster, (n_clusters, n_columns); equal if either is empty."""
        from scipy import sparse

        weights = (1 / self.sample_counts[self.cluster_labels]).astype(np.float32)
        shape = len(self.sample_counts), len(weights)
        means = sparse.csr_array((weights, (self.cluster_labels, np.arange(len(weights)))), shape) @ values
        means = (means.toarray() if sparse.issparse(means) else means).astype(np.float64)
        other_counts = self.sizes.sum() - self.sizes
        means_elsewhere = (self.sizes.T @ means - self.sizes * means) / np.maximum(other_counts, 1)
        return means[:-1], np.where((other_counts > 0) & (self.sizes > 0), means_elsewhere, means)[:-1]


def _build_occurrence_matrix(texts: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return the binary (n_texts, n_words) matrix of `texts` and its vocabulary, without importing scikit-learn."""
    from scipy import sparse

    word_sets = [set(_WORD_PATTERN.findall(text[:_MAX_TEXT_LENGTH].lower())) for text in texts.tolist()]
    word_counts = Counter(sorted(chain.from_iterable(word_sets))).most_common(_MAX_VOCABULARY_SIZE)
    vocabulary = {word: index for index, (word, count) in enumerate(word_counts) if count >= _MIN_WORD_ROWS}
    pairs = [
        (row, vocabulary[word]) for row, words in enumerate(word_sets) for word in words if word in vocabulary
    ]
    indices = np.array(pairs, np.intp).reshape(-1, 2).T
    matrix = sparse.csr_array((np.ones(len(pairs)), tuple(indices)), (len(word_sets), len(vocabulary)))
    return matrix, np.array(list(vocabulary))


def _select_top_indices(scores: np.ndarray, threshold: float, max_count: int = _MAX_MARKERS) -> np.ndarray:
    candidates = np.flatnonzero(scores > threshold)
    return candidates[np.argsort(-scores[candidates], kind="stable")[:max_count]]


def _deduplicate_by_prefix(words: np.ndarray) -> list[str]:
    """Drop each of `words` that shares its first four letters with an earlier one, such as a plural."""
    word_by_prefix: dict[str, str] = {}
    for word in words.tolist():
        word_by_prefix.setdefault(word[:4], word)
    return list(word_by_prefix.values())[:_MAX_MARKERS]
