"""The Dask graph of one batch of a pass, for the threaded and the distributed scheduler alike.

Importing this module imports Dask, so a pass that is a single direct call must not import it.
"""

import uuid
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any, NamedTuple

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from patchfold.pipeline.execution.plan import Span

type Key = tuple[str, int]

#: Dask starts independent tasks in descending order of `str(key)`. Indices count down from here and keep
#: their four digits, so tasks start in row order.
_FIRST_KEY_INDEX = 9999


class TaskGraph(NamedTuple):
    graph: HighLevelGraph
    #: The rows that each map task processes.
    spans: dict[Key, Span]
    #: The map tasks in row order, or only the root of the reduction tree.
    output_keys: list[Key]


def build_task_graph(
    name: str,
    function: Callable[..., Any],
    batch: Sequence[tuple[Any, ...]],
    merge: Callable[[Sequence[Any]], Any] | None,
    fan_in: int,
    shared_arguments: tuple[Any, ...] = (),
) -> TaskGraph:
    """Return a graph with one task `function(*shared_arguments, *arguments)` for each item of `batch`.

    Each item starts with its `Span`, and `Delayed` arguments become dependencies. If `merge` is given, a tree
    of tasks merges up to `fan_in` adjacent results at a time, so the order of completion has no effect.
    """
    token = uuid.uuid4().hex
    tasks: dict[Key, Task] = {}
    dependencies: dict[Any, Delayed] = {}

    def add_task(prefix: str, task_function: Callable[..., Any], *arguments: Any) -> Key:
        key = (f"patchfold-{prefix}-{token}", _FIRST_KEY_INDEX - len(tasks))
        tasks[key] = Task(key, task_function, *arguments)
        return key

    def resolve_argument(argument: Any) -> Any:
        if not isinstance(argument, Delayed):
            return argument
        dependencies[argument.key] = argument
        return TaskRef(argument.key)

    spans = {
        add_task(name, function, *map(resolve_argument, (*shared_arguments, *arguments))): arguments[0]
        for arguments in batch
    }
    keys = list(spans)
    while merge is not None and len(keys) > 1:
        keys = [
            add_task(f"{name}-merge", _merge_arguments, merge, *map(TaskRef, group))
            if len(group) > 1
            else group[0]
            for group in batched(keys, fan_in, strict=False)
        ]
    graph = HighLevelGraph.from_collections(f"patchfold-{name}-{token}", tasks, list(dependencies.values()))
    return TaskGraph(graph, spans, keys)


def _merge_arguments(merge: Callable[[Sequence[Any]], Any], *results: Any) -> Any:
    return merge(results)
