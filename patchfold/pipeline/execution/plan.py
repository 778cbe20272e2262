"""The division of a pass into tasks, and of a task into blocks, within the memory budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from patchfold.errors import PatchfoldError
from patchfold.pipeline.execution.resources import Resources, format_bytes
from patchfold.storage.sources import Source

#: The fraction of `memory` available to tasks. The rest is for the sample, the model and the libraries.
_TASK_MEMORY_FRACTION = 0.7
#: A task holds its block, a copy with selected or cast columns, and working arrays.
_BLOCK_COPIES = 3
_MAX_BLOCK_BYTES, _MIN_BLOCK_BYTES = 32 << 20, 1 << 20
#: The target task size: a few tenths of a second, which amortizes Dask's overhead and keeps progress responsive.
_TASK_BYTES, _TASK_ROWS = 64 << 20, 1 << 18
#: Above this size, several tasks share one input chunk.
_MAX_TASK_BYTES = 512 << 20


class Span(NamedTuple):
    """The half-open row range of one task."""

    start: int
    stop: int

    @property
    def row_count(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Plan:
    """The task, block and batch sizes of one pass."""

    n_rows: int
    task_rows: int
    block_bytes: int
    #: The number of concurrent tasks in one process, and their total working memory.
    thread_count: int
    working_bytes: int
    #: The number of tasks in one Dask graph, whose results are held at the same time.
    batch_size: int

    @property
    def n_tasks(self) -> int:
        return -(-self.n_rows // self.task_rows)

    def iter_spans(self) -> Iterator[Span]:
        for start in range(0, self.n_rows, self.task_rows):
            yield Span(start, min(start + self.task_rows, self.n_rows))


def build_plan(
    source: Source, resources: Resources, thread_count: int, total_threads: int, unit_rows: int = 1
) -> Plan:
    """Plan a pass for `total_threads`, with `thread_count` per process and tasks aligned to `unit_rows`."""
    row_bytes = source.n_features * source.dtype.itemsize
    budget_bytes = int(resources.memory_bytes * _TASK_MEMORY_FRACTION)
    min_bytes = source.read_bytes + _BLOCK_COPIES * max(row_bytes, _MIN_BLOCK_BYTES // 8)
    if min_bytes > resources.memory_bytes and resources.memory is not None:
        raise PatchfoldError(
            f"Reading one chunk of {source.name} takes {format_bytes(min_bytes)}, more than the memory allowed. "
            "Raise `memory`, or store the input in smaller chunks."
        )
    thread_count = max(
        1, min(thread_count, budget_bytes // (source.read_bytes + _BLOCK_COPIES * _MIN_BLOCK_BYTES))
    )
    available_bytes = (budget_bytes // thread_count - source.read_bytes) // _BLOCK_COPIES
    block_bytes = max(min(available_bytes, _MAX_BLOCK_BYTES), row_bytes, _MIN_BLOCK_BYTES // 8)
    task_rows = _compute_task_rows(source, row_bytes, unit_rows, total_threads)
    bytes_per_thread = source.read_bytes + _BLOCK_COPIES * min(block_bytes, source.n_rows * row_bytes)
    thread_count = min(thread_count, -(-source.n_rows // task_rows))
    return Plan(
        source.n_rows,
        task_rows,
        block_bytes,
        thread_count,
        thread_count * bytes_per_thread,
        compute_batch_size(total_threads),
    )


def compute_batch_size(total_threads: int) -> int:
    """Return the number of tasks per graph: enough that few of `total_threads` idle at the end of a batch."""
    return min(64 * total_threads, 1024)


def _compute_task_rows(source: Source, row_bytes: int, unit_rows: int, total_threads: int) -> int:
    """Return a task length that aligns with the input's chunks or covers several, so few are decoded twice."""
    alignment = _round_up(4 * source.chunk_rows, unit_rows)
    if all(part.n_rows % source.chunk_rows == 0 for part in source.parts[:-1]):
        alignment = min(alignment, math.lcm(unit_rows, source.chunk_rows))
    if alignment * row_bytes > _MAX_TASK_BYTES:
        alignment = unit_rows
    target_rows = min(
        _TASK_ROWS, _TASK_BYTES // row_bytes, max(source.n_rows // (8 * total_threads), _TASK_ROWS // 16)
    )
    aligned_rows = max(alignment, target_rows - target_rows % alignment)
    rows_per_thread = max(-(-source.n_rows // total_threads), min(_TASK_ROWS, _TASK_BYTES // row_bytes) // 16)
    return min(aligned_rows, _round_up(rows_per_thread, unit_rows))


def _round_up(value: int, multiple: int) -> int:
    return max(1, -(-value // multiple)) * multiple
