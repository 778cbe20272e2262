"""A pass over the scaled rows whose results the calling process consumes in row order."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.pipeline.execution.engine import Engine, map_blocks
from patchfold.pipeline.execution.plan import Span
from patchfold.storage.sources import Source


def map_scaled_blocks[Result](
    function: Callable[[int, np.ndarray, np.ndarray], Result],
    source: Source,
    scaling: Scaling,
    engine: Engine,
    label: str,
    name: str,
) -> Iterator[Result]:
    """Yield `function(first_row, scaled_rows, valid_mask)` for each block of `source`, in order.

    A result may be as large as its rows, so a task covers one block or one read of the source, and a batch has
    one task per thread.
    """
    plan = engine.plan_pass(source)
    itemsize = source.dtype.itemsize
    block_bytes = plan.block_bytes // max(1, 8 // itemsize)  # scaling works in float64
    task_rows = max(1, max(block_bytes // itemsize, source.read_bytes // 4) // source.n_features)
    if task_rows > source.chunk_rows:
        task_rows -= task_rows % source.chunk_rows
    plan = replace(plan, task_rows=min(task_rows, plan.task_rows), batch_size=plan.thread_count)
    task = partial(_map_span, function, scaling, block_bytes)
    return chain.from_iterable(engine.map_rows(task, source, plan, label, name=name))


def _map_span[Result](
    function: Callable[[int, np.ndarray, np.ndarray], Result],
    scaling: Scaling,
    block_bytes: int,
    span: Span,
    source: Source,
) -> list[Result]:
    def map_block(first_row: int, block: np.ndarray) -> Result:
        rows, valid_mask, _ = scaling.apply(block)
        return function(first_row, rows, valid_mask)

    return list(map_blocks(map_block, source, span, block_bytes))
