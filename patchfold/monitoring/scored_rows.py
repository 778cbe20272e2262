"""Rows of a batch with their anomaly scores."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

RowReader = Callable[[int, int], np.ndarray]  #: the raw rows of a batch, from a start to a stop

_MAX_TOP_ROWS = 256


class ScoredRows(NamedTuple):
    """A subset of a batch's rows in input order, with their scores."""

    raw_rows: np.ndarray
    row_indices: np.ndarray
    novelty: np.ndarray
    in_new_group: np.ndarray

    def take(self, selection: Any) -> ScoredRows:
        return ScoredRows._make(values[selection] for values in self)

    @staticmethod
    def concatenate(parts: Sequence[ScoredRows]) -> ScoredRows:
        return ScoredRows._make(map(np.concatenate, zip(*parts, strict=True)))

    @property
    def is_novel(self) -> np.ndarray:
        return (self.novelty > 1) | self.in_new_group

    def select_most_novel(self) -> ScoredRows:
        """Return up to `_MAX_TOP_ROWS` rows with the highest novelty above 1."""
        novel = np.flatnonzero(self.novelty > 1)
        return self.take(np.sort(novel[np.argsort(-self.novelty[novel], kind="stable")[:_MAX_TOP_ROWS]]))
