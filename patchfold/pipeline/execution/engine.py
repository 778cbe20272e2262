"""Engine selection, and the engine that runs passes on Dask's threaded scheduler."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from patchfold.landmark.numerics.threads import use_threads
from patchfold.pipeline.execution.engine_base import Engine, PassSpec
from patchfold.pipeline.execution.plan import Plan, Span, build_plan
from patchfold.pipeline.execution.resources import Resources
from patchfold.storage.sources import Source

logger = logging.getLogger("patchfold")

#: Within a task on the threaded scheduler, the event that is set when its pass ends or fails.
_cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


@contextmanager
def start_engine(resources: Resources) -> Iterator[Engine]:
    """Yield an engine on `resources.client`, else on the active Dask client, else on local threads."""
    client = resources.client
    if client is None and "distributed" in sys.modules:
        from patchfold.pipeline.execution.cluster import get_active_client

        client = get_active_client()
    with use_threads(resources.thread_count):
        if client is None:
            yield ThreadedEngine(resources)
        else:
            from patchfold.pipeline.execution.cluster import connect_cluster

            with connect_cluster(client, resources) as engine:
                yield engine


class ThreadedEngine(Engine):
    """Runs passes on Dask's threaded scheduler. A pass of one task is a direct call, which does not import Dask."""

    @property
    def total_threads(self) -> int:
        return self.resources.thread_count

    def plan_pass(self, source: Source, unit_rows: int = 1) -> Plan:
        plan = build_plan(source, self.resources, self.total_threads, self.total_threads, unit_rows)
        if plan.thread_count < min(self.total_threads, plan.n_tasks):
            logger.info(
                f"Using {plan.thread_count} of {self.total_threads} threads, to stay within `memory`."
            )
        return plan

    def _execute(self, spec: PassSpec, advance: Callable[[int], object]) -> Iterator[Any]:
        if spec.is_lazy:
            yield from _execute_graphs(spec, advance)
            return
        first_batches = list(islice(spec.batches, 2))
        if sum(map(len, first_batches)) > 1:
            yield from _execute_graphs(replace(spec, batches=chain(first_batches, spec.batches)), advance)
            return
        for (span,) in chain.from_iterable(first_batches):
            result = spec.function(span)
            advance(span.row_count)
            yield result


def _execute_graphs(spec: PassSpec, advance: Callable[[int], object]) -> Iterator[Any]:
    """Yield the outputs of each batch's graph. On an error, running tasks stop at their next block."""
    from dask.threaded import ContextAwareThreadPoolExecutor, get

    from patchfold.pipeline.execution.task_graph import build_task_graph

    cancellation, progress_lock = threading.Event(), threading.Lock()

    # Tasks report their own progress: passing `callbacks` to Dask would disable the user's.
    def run_task(span: Span, *arguments: Any) -> Any:
        _cancellation.set(cancellation)  # each task runs in a copy of the caller's context
        with use_threads(1):
            result = spec.function(span, *arguments)
        with progress_lock:
            advance(span.row_count)
        return result

    pool = ContextAwareThreadPoolExecutor(spec.thread_count)
    try:
        for batch in spec.batches:
            task_graph = build_task_graph(spec.name, run_task, batch, spec.merge, spec.fan_in)
            yield from get(task_graph.graph, task_graph.output_keys, pool=pool, chunksize=1)
    finally:
        cancellation.set()
        pool.shutdown(cancel_futures=True)


def map_blocks[Result](
    function: Callable[[int, np.ndarray], Result], source: Source, span: Span, block_bytes: int
) -> Iterator[Result]:
    """Yield `function(first_row, block)` for each block of `span`. Raise CancelledError if the pass has ended."""
    first_row, cancellation = span.start, _cancellation.get()
    for block in source.iter_blocks(*span, block_bytes):
        if cancellation is not None and cancellation.is_set():
            raise CancelledError
        result, first_row = function(first_row, block), first_row + len(block)
        del block  # otherwise it stays in memory while the next block is read
        yield result
