"""The interface of an execution engine: split a pass into batches of tasks, and have Dask run each batch."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any

from patchfold.pipeline.execution.inputs import DaskSource, SpanSource
from patchfold.pipeline.execution.plan import Plan, Span, compute_batch_size
from patchfold.pipeline.execution.progress import track_progress
from patchfold.pipeline.execution.resources import Resources
from patchfold.storage.sources import Source
from patchfold.storage.store.store import StoreGroup

#: The arguments of the tasks in one Dask graph. Each tuple starts with a `Span`, and may hold `Delayed` values.
type TaskBatch = list[tuple[Any, ...]]

#: The default number of results that one task of a tree reduction merges.
FAN_IN = 16
_STORE_CHUNKS_PER_TASK = 32


@dataclass(frozen=True)
class PassSpec:
    """What an engine needs to run one pass."""

    #: Task keys start with `patchfold-{name}-`.
    name: str
    function: Callable[..., Any]
    #: Generated on demand, so that graph size and memory do not grow with the number of tasks.
    batches: Iterator[TaskBatch]
    #: The maximum number of concurrent tasks in one process.
    thread_count: int
    #: If given, each batch is reduced to one result.
    merge: Callable[[Sequence[Any]], Any] | None = None
    fan_in: int = FAN_IN
    #: Whether the batches hold `Delayed` arguments.
    is_lazy: bool = False


class Engine(ABC):
    """Runs passes. Tasks must be idempotent, and on a cluster their functions must be picklable.

    In every method, `label` is the caption of the progress bar (None shows none), and `name` names the Dask tasks.
    """

    #: Whether tasks run in other processes.
    is_remote = False

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    @property
    @abstractmethod
    def total_threads(self) -> int:
        """The maximum number of concurrent tasks, over all processes."""

    @abstractmethod
    def plan_pass(self, source: Source, unit_rows: int = 1) -> Plan:
        """Return a plan whose tasks start at multiples of `unit_rows`, such as the output's chunk length."""

    @abstractmethod
    def _execute(self, spec: PassSpec, advance: Callable[[int], object]) -> Iterator[Any]:
        """Yield the outputs of each batch's graph in row order, calling `advance(row_count)` after each task."""

    def require_store_access(self, store: StoreGroup) -> None:  # noqa: B027  (threads share the caller's file system)
        """Make later tasks fail on any worker that cannot access `store`."""

    def map_spans[Result](
        self,
        function: Callable[[Span], Result],
        n_rows: int,
        task_rows: int,
        label: str | None = None,
        *,
        name: str,
        max_batch_size: int = sys.maxsize,
    ) -> Iterator[Result]:
        """Yield `function(span)` for consecutive spans of `task_rows` rows, `max_batch_size` at most per graph."""
        arguments = ((Span(start, min(start + task_rows, n_rows)),) for start in range(0, n_rows, task_rows))
        batches = map(
            list,
            batched(arguments, min(max_batch_size, compute_batch_size(self.total_threads)), strict=False),
        )
        return self._run_pass(PassSpec(name, function, batches, self.total_threads), label, n_rows)

    def map_store_chunks[Result](
        self,
        function: Callable[[Span], Result],
        n_rows: int,
        chunk_rows: int,
        label: str | None = None,
        *,
        name: str = "map",
    ) -> Iterator[Result]:
        """Yield `function(span)` for spans of several chunks that cover the first `n_rows` rows of a store."""
        return self.map_spans(function, n_rows, _STORE_CHUNKS_PER_TASK * chunk_rows, label, name=name)

    def map_rows[Result](
        self,
        function: Callable[..., Result],
        source: Source,
        plan: Plan,
        label: str | None = None,
        spans: list[Span] | None = None,
        *,
        name: str = "map",
    ) -> Iterator[Result]:
        """Yield `function(span, source=...)` in order, for `spans` or else for all spans of `plan`.

        The source that a task receives may hold only the rows of its span.
        """
        spec = self._build_spec(name, function, source, plan, spans)
        return self._run_pass(spec, label, _count_rows(plan, spans))

    def reduce_rows[Result](
        self,
        function: Callable[..., Result],
        merge: Callable[[Sequence[Result]], Result],
        source: Source,
        plan: Plan,
        label: str | None = None,
        spans: list[Span] | None = None,
        *,
        name: str,
        fan_in: int = FAN_IN,
    ) -> Result:
        """Return the tree reduction by `merge` of `function(span, source=...)`, with `fan_in` results per node.

        `merge` must be associative; it receives adjacent results in row order. Dask reduces each batch, and the
        calling process merges the batches' roots.
        """
        spec = replace(self._build_spec(name, function, source, plan, spans), merge=merge, fan_in=fan_in)
        return merge_incrementally(merge, self._run_pass(spec, label, _count_rows(plan, spans)), fan_in)

    def _build_spec(
        self, name: str, function: Callable[..., Any], source: Source, plan: Plan, spans: list[Span] | None
    ) -> PassSpec:
        """Return the pass of `function` over `source`, choosing how each task receives its rows."""
        task_spans = plan.iter_spans() if spans is None else spans
        span_batches = batched(task_spans, plan.batch_size, strict=False)
        batches: Iterator[TaskBatch]
        if isinstance(source, DaskSource):
            return PassSpec(
                name, function, map(source.build_task_batch, span_batches), plan.thread_count, is_lazy=True
            )
        if self.is_remote and any(part.location is None for part in source.parts):
            # In-memory rows are serialized with the graph, so each graph holds a single task.
            batches = ([(span, SpanSource.from_source(source, span))] for span in task_spans)
            return PassSpec(name, function, batches, plan.thread_count)
        batches = ([(span,) for span in batch] for batch in span_batches)
        return PassSpec(name, partial(function, source=source), batches, plan.thread_count)

    def _run_pass(self, spec: PassSpec, label: str | None, row_count: int) -> Iterator[Any]:
        with track_progress(label, row_count) as advance:
            yield from self._execute(spec, advance)


def merge_incrementally[Result](
    merge: Callable[[Sequence[Result]], Result], results: Iterable[Result], fan_in: int = FAN_IN
) -> Result:
    """Merge one or more `results` in order, holding at most `fan_in` of them at a time."""
    pending: list[Result] = []
    for result in results:
        pending.append(result)
        del result  # otherwise it would outlive its merge
        if len(pending) >= fan_in:
            pending = [merge(pending)]
    return merge(pending) if len(pending) > 1 else pending[0]


def _count_rows(plan: Plan, spans: list[Span] | None) -> int:
    return plan.n_rows if spans is None else sum(span.row_count for span in spans)
