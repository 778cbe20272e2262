"""New clusters in a batch: a local nearest-neighbor two-sample test (Schilling 1986; Henze 1988).

In high dimensions a new cluster can be as close to the reference rows as they are to each other, so distance misses
it. Its rows are still each other's neighbors, and are not neighbors of the adjacent reference rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from patchfold.landmark.neighbors import NeighborIndex, build_exact_index
from patchfold.landmark.neighbors.metrics import compute_squared_metric_distances

N_TEST_NEIGHBORS = 20
MAX_TEST_ROWS = 2048  #: per batch
_MAX_SCREENED_ROWS = 256
_SIGNIFICANCE_LEVEL = 0.003  # the false positive rate per row
_SMOOTHING_NEIGHBORS = 10  # the batch's rows over which a row's evidence is averaged
#: The log odds by which a row's batch fraction must exceed that of the adjacent reference rows:
#: where the rest of the batch mixes with the reference rows, and where it does not, as in a batch of one class.
_MIN_CONTRAST_RANGE = 0.5, 2.0


@dataclass(frozen=True)
class NewClusters:
    """Scaled rows of a batch, and whether each is in a new cluster."""

    rows: np.ndarray
    is_member: np.ndarray
    metric: str = "euclidean"

    def predict_membership(self, rows: np.ndarray, reference_rows: np.ndarray) -> np.ndarray:
        """Return a mask of the `rows` whose nearest neighbor, among `self.rows` and `reference_rows`, is a member."""
        nearest, squared_distances = (values[:, 0] for values in self._index.query(rows, 1))
        is_member = self.is_member[nearest]
        if (is_uncertain := is_member & (squared_distances > 0)).any():
            _, squared_to_reference = build_exact_index(reference_rows, self.metric).query(
                rows[is_uncertain], 1
            )
            is_member[is_uncertain] = squared_distances[is_uncertain] < squared_to_reference[:, 0]
        return is_member

    @cached_property
    def _index(self) -> NeighborIndex:
        return build_exact_index(self.rows, self.metric)


class TwoSampleTest(NamedTuple):
    """Distinct scaled rows of a batch, and a uniform reference sample of the training rows."""

    batch: np.ndarray
    row_indices: np.ndarray  #: each row's index in the batch
    reference_rows: np.ndarray
    #: Rows up to this far apart in the batch are autocorrelated, and are excluded as neighbors.
    theiler_window: int
    metric: str

    def has_significant_rows(self) -> bool:
        """Screen a subsample for significant batch fractions, so that a normal batch skips the full test."""
        if min(len(self.batch), len(self.reference_rows)) < N_TEST_NEIGHBORS // 2:
            return False
        # Sample at random, since a log may interleave its sources periodically.
        query_count = min(max(len(self.batch) // 4, 32), _MAX_SCREENED_ROWS)
        query_indices = np.random.default_rng(0).permutation(len(self.batch))[:query_count]
        batch_fractions = _compute_batch_fractions(*self._compute_batch_distances(query_indices))
        critical_fraction = _compute_critical_fraction(self._expected_batch_fraction)
        n_significant = np.count_nonzero(batch_fractions > critical_fraction)
        return bool(n_significant > 2 * _SIGNIFICANCE_LEVEL * len(query_indices))

    def find_cluster_members(self, landmark_index: NeighborIndex, is_far: np.ndarray) -> np.ndarray:
        """Return a mask of the rows in new clusters. `is_far` marks novelty above the baseline decile."""
        squared_to_batch, squared_to_reference = self._compute_batch_distances(np.arange(len(self.batch)))
        batch_fractions = _compute_batch_fractions(squared_to_batch, squared_to_reference)
        kth = min(_SMOOTHING_NEIGHBORS, len(squared_to_batch) - 1)
        batch_neighbors = np.argpartition(squared_to_batch, kth, axis=1)[:, :_SMOOTHING_NEIGHBORS]
        reference_neighbors = np.argpartition(squared_to_reference, 5, axis=1)[:, :5]
        adjacent_indices, inverse = np.unique(reference_neighbors, return_inverse=True)
        squared_among_reference = compute_squared_metric_distances(
            self.metric, self.reference_rows[adjacent_indices], self.reference_rows
        )
        squared_among_reference[np.arange(len(adjacent_indices)), adjacent_indices] = np.inf
        reference_fractions = _compute_batch_fractions(
            squared_to_reference.T[adjacent_indices], squared_among_reference
        )
        adjacent_fractions = reference_fractions[inverse.reshape(reference_neighbors.shape)].mean(axis=1)
        batch_log_odds = _compute_log_odds(batch_fractions[batch_neighbors].mean(axis=1))
        contrast = batch_log_odds - _compute_log_odds(adjacent_fractions[batch_neighbors].mean(axis=1))

        # A batch of one known class has high batch fractions everywhere, so noise alone gives it some contrast.
        expected_log_odds = _compute_log_odds(np.array(self._expected_batch_fraction))
        excess_log_odds = _compute_log_odds(np.median(batch_fractions)) - expected_log_odds
        min_contrast = np.clip(_MIN_CONTRAST_RANGE[0] + excess_log_odds, *_MIN_CONTRAST_RANGE)
        critical_fraction = _compute_critical_fraction(self._expected_batch_fraction)
        is_new = (batch_fractions > critical_fraction) & (contrast > min_contrast)
        # The reference sample is coarser than the landmarks. A cluster that fits between its rows, or a rare
        # cluster from an update, has landmarks among its rows or is as close to one as baseline rows are.
        squared_to_landmark = landmark_index.query(self.batch, 1)[1][:, 0]
        farthest_ranks = np.argmax(np.take_along_axis(squared_to_batch, batch_neighbors, 1), axis=1)
        farthest_indices = batch_neighbors[np.arange(len(batch_neighbors)), farthest_ranks]
        squared_radius = np.sum((self.batch - self.batch[farthest_indices]) ** 2, axis=1)
        is_covered = (squared_to_landmark < squared_radius / 3) | (squared_to_landmark > 4 * squared_radius)
        is_covered &= ~is_far
        is_new &= is_covered[batch_neighbors].mean(axis=1) < 0.5
        # Add the rows on a cluster's border.
        is_new |= (is_new[batch_neighbors].mean(axis=1) >= 0.5) & (batch_fractions > 0.75 * critical_fraction)
        return is_new & (np.count_nonzero(is_new) >= N_TEST_NEIGHBORS // 2)

    @property
    def _expected_batch_fraction(self) -> float:
        return len(self.batch) / (len(self.batch) + len(self.reference_rows))

    def _compute_batch_distances(self, query_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the squared distances from the rows at `query_indices` to the batch and reference rows."""
        squared_to_batch, squared_to_reference = (
            compute_squared_metric_distances(self.metric, self.batch[query_indices], targets)
            for targets in (self.batch, self.reference_rows)
        )
        lags = np.abs(self.row_indices[query_indices, None] - self.row_indices)
        squared_to_batch[lags <= self.theiler_window] = np.inf
        return squared_to_batch, squared_to_reference


def _compute_batch_fractions(to_batch: np.ndarray, to_reference: np.ndarray) -> np.ndarray:
    """Return the fraction of each row's nearest neighbors that are batch rows. Ties go to reference rows."""
    squared_distances = np.concatenate([to_batch, to_reference], axis=1)
    squared_distances.partition(N_TEST_NEIGHBORS - 1, axis=1)
    reference_counts = np.sum(to_reference <= squared_distances[:, N_TEST_NEIGHBORS - 1, None], axis=1)
    return 1 - np.minimum(reference_counts / N_TEST_NEIGHBORS, 1)


def _compute_critical_fraction(probability: float) -> float:
    """Return the critical batch fraction of a binomial test, for neighbors from the batch with `probability`."""
    critical_count = np.argmax(
        bdtrc(np.arange(N_TEST_NEIGHBORS + 1), N_TEST_NEIGHBORS, probability) <= _SIGNIFICANCE_LEVEL
    )
    return (max(int(critical_count), 2 * N_TEST_NEIGHBORS // 5) + 0.5) / N_TEST_NEIGHBORS


def _compute_log_odds(fractions: np.ndarray) -> np.ndarray:
    return np.log((fractions + 0.02) / (1.02 - fractions))
