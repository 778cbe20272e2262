"""Order statistics of the columns of a matrix."""

from typing import NamedTuple, Self

import numpy as np

from patchfold.landmark.preprocessing.input_validation import to_float_array


class SortedColumns(NamedTuple):
    """The finite values of each column in ascending order. A column that has none gives NaN for every statistic."""

    values: np.ndarray  #: (n_rows, n_columns), padded with NaN
    finite_counts: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        rows = to_float_array(rows)
        is_finite = np.isfinite(rows)
        columns = np.ascontiguousarray(np.where(is_finite, rows, np.nan).T)
        columns.sort(axis=1)
        return cls(columns.T, is_finite.sum(axis=0))

    def get_at_rank(self, ranks: np.ndarray | int) -> np.ndarray:
        """Return each column's value at its 0-based rank in `ranks`, clipped to the valid ranks."""
        ranks = np.maximum(np.minimum(ranks, self.finite_counts - 1), 0)
        return self.values[ranks, np.arange(len(self.finite_counts))].astype(np.float64)

    def get_quantile(self, fraction: float) -> np.ndarray:
        return self.get_at_rank((fraction * self.finite_counts).astype(np.int64))

    def count_equal(self, column_values: np.ndarray) -> np.ndarray:
        """Return how often each column holds its entry of `column_values`."""
        return np.sum(self.values == column_values.astype(self.values.dtype), axis=0)

    @property
    def median_fraction(self) -> np.ndarray:
        """The fraction of each column that equals its median. Above 0.5, the median is also the mode."""
        return self.count_equal(self.get_quantile(0.5)) / np.maximum(self.finite_counts, 1)
