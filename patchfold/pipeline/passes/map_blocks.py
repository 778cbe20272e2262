"""The pass that the fit requests to find rare clusters that the sample missed."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from patchfold.landmark.training.rare_clusters import BlockMapper, OutlierCandidates
from patchfold.pipeline.execution.engine import Engine, map_blocks
from patchfold.pipeline.execution.plan import Span
from patchfold.storage.sources import Source

#: Small, because one set of candidates can hold 16 MB.
_FAN_IN = 4


def create_rare_cluster_pass(source: Source, engine: Engine) -> BlockMapper:
    """Return a callable that applies `function(block, first_row)` to all of `source` and merges the results."""

    def run_pass(function: Callable[[np.ndarray, int], OutlierCandidates]) -> list[OutlierCandidates]:
        plan = engine.plan_pass(source)
        task = partial(_find_candidates, function, plan.block_bytes)
        label = "Finding rare groups"
        return [engine.reduce_rows(task, _merge_candidates, source, plan, label, name="rare", fan_in=_FAN_IN)]

    return run_pass


def _find_candidates(
    function: Callable[[np.ndarray, int], OutlierCandidates], block_bytes: int, span: Span, source: Source
) -> OutlierCandidates:
    results = map_blocks(lambda first_row, block: function(block, first_row), source, span, block_bytes)
    return reduce(OutlierCandidates.merge, results)


def _merge_candidates(results: Sequence[OutlierCandidates]) -> OutlierCandidates:
    return reduce(OutlierCandidates.merge, results)
