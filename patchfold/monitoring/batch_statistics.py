"""The mergeable record of a batch's counts and sampled rows."""

from collections.abc import Sequence
from typing import NamedTuple

from patchfold.monitoring.scored_rows import ScoredRows


class BatchStatistics(NamedTuple):
    """Counts over all rows of a batch, and samples of them. Merging those of its blocks is associative."""

    n_rows: int
    n_valid: int
    n_novel: int
    n_extreme: int
    n_above_decile: int
    n_in_new_group: int
    uniform_sample: ScoredRows  #: about evenly spaced
    most_novel: ScoredRows

    @staticmethod
    def merge(parts: Sequence[BatchStatistics]) -> BatchStatistics:
        *counts, uniform_sample, most_novel = zip(*parts, strict=True)
        samples = (
            ScoredRows.concatenate(uniform_sample),
            ScoredRows.concatenate(most_novel).select_most_novel(),
        )
        return BatchStatistics._make([*map(sum, counts), *samples])
