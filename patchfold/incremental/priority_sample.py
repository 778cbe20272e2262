"""A bounded priority sample of the rows appended after a fit, weighted towards novel rows.

A row's priority is a random number determined by its index, divided by its weight. The sample holds the rows with
priorities below a threshold, so merging is associative and each row's inclusion probability is known.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MAX_ROWS, _MAX_VALUES = 1 << 16, 1 << 23


def get_sample_capacity(n_features: int) -> int:
    return min(_MAX_ROWS, max(_MAX_VALUES // n_features, 64))


class PrioritySample(NamedTuple):
    """Sampled rows and their priorities. The names of the array fields are also their keys in a store."""

    rows: np.ndarray  #: raw, in their order of arrival
    numbers: np.ndarray  #: each row's index in the store
    priorities: np.ndarray
    in_new_group: np.ndarray
    threshold: float = 1.0

    @classmethod
    def from_block(
        cls,
        block: np.ndarray,
        novelty: np.ndarray,
        first_row: int,
        threshold: float = 1.0,
        in_new_group: np.ndarray | None = None,
    ) -> PrioritySample:
        """Sample `block`, which starts at store row `first_row`. Rows whose `novelty` is NaN are never sampled."""
        is_member = np.zeros(len(block), bool) if in_new_group is None else in_new_group
        priorities = np.random.Generator(np.random.PCG64(0).advance(first_row)).random(len(block))
        priorities /= _compute_sampling_weights(novelty, is_member)
        keep_mask = priorities < threshold
        return cls(
            block[keep_mask],
            first_row + np.flatnonzero(keep_mask),
            priorities[keep_mask],
            is_member[keep_mask],
            threshold,
        )

    @staticmethod
    def merge(
        parts: Sequence[PrioritySample], n_features: int, max_rows: int | None = None
    ) -> PrioritySample:
        """Merge `parts` into one sample of at most `max_rows` rows (default: the capacity for `n_features`)."""
        if not parts:
            return PrioritySample(
                np.empty((0, n_features)), np.empty(0, np.int64), np.empty(0), np.empty(0, bool)
            )
        max_rows = max_rows or get_sample_capacity(n_features)
        priorities = np.concatenate([part.priorities for part in parts])
        threshold = min(part.threshold for part in parts)
        if len(priorities) > max_rows:
            threshold = min(threshold, float(np.partition(priorities, max_rows)[max_rows]))
        rows = np.concatenate([part.rows[part.priorities < threshold] for part in parts])
        numbers = np.concatenate([part.numbers for part in parts])
        keep_mask = priorities < threshold
        is_member = np.concatenate([part.in_new_group for part in parts])
        return PrioritySample(
            rows, numbers[keep_mask], priorities[keep_mask], is_member[keep_mask], threshold
        )

    def take(self, selection: np.ndarray) -> PrioritySample:
        arrays = self.rows, self.numbers, self.priorities, self.in_new_group
        return PrioritySample._make([*(values[selection] for values in arrays), self.threshold])

    def compute_row_weights(self, novelty: np.ndarray) -> np.ndarray:
        """Return each row's inverse inclusion probability: the number of appended rows that it represents."""
        return 1 / np.minimum(1, self.threshold * _compute_sampling_weights(novelty, self.in_new_group))


def _compute_sampling_weights(novelty: np.ndarray, in_new_group: np.ndarray) -> np.ndarray:
    return np.where(novelty <= 1, np.where(in_new_group, 8, 1), 8 * np.minimum(novelty, 3) ** 2)
