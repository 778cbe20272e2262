"""The wrappers that run around each task in a cluster's worker process."""

import pickle
import threading
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from patchfold.errors import PatchfoldError, PatchfoldWarning
from patchfold.landmark.numerics.threads import limit_blas_threads
from patchfold.pipeline.execution.allocator import retain_freed_memory
from patchfold.version import __version__

#: The message and the category of each warning.
type WarningRecords = list[tuple[str, Any]]

_setup_lock = threading.Lock()
_task_warnings: ContextVar[WarningRecords | None] = ContextVar("task_warnings", default=None)


class TaskResult(NamedTuple):
    """A task's return value, and the warnings for the client to reissue."""

    value: Any
    warning_records: WarningRecords


def run_task(payload: tuple[str, bytes], *arguments: Any) -> TaskResult:
    """Call the function in `payload` (the client's version and the pickled pass) with `arguments`."""
    with _setup_lock:
        function, semaphore = _load_payload(*payload)
    with semaphore:
        return _call_recording_warnings(function, *arguments)


def merge_task_results(merge: Callable[[Sequence[Any]], Any], results: Sequence[TaskResult]) -> TaskResult:
    """Merge the values of `results` with `merge`, and concatenate their distinct warnings."""
    merged = _call_recording_warnings(merge, [result.value for result in results])
    records = (record for result in (*results, merged) for record in result.warning_records)
    return TaskResult(merged.value, list(dict.fromkeys(records)))


@lru_cache(maxsize=2)
def _load_payload(version: str, content: bytes) -> tuple[Callable[..., Any], threading.Semaphore]:
    """Validate and unpickle a pass, once per worker process. Workers may join after the client's own check."""
    if version != __version__:
        raise build_version_error("a worker", __version__, version)
    function, stores, thread_count = pickle.loads(content)
    for store in stores:
        if not store.is_visible():  # the worker would write its chunks to a private directory
            raise PatchfoldError(
                f"A worker cannot see {store.location}. Put the store on a shared file system or in a bucket."
            )
    return function, threading.Semaphore(thread_count)


class _WarningRecorder:
    """A `warnings.showwarning` hook that records the warnings of patchfold's tasks and forwards all others.

    `warnings.catch_warnings` is not thread-safe, and a worker runs several tasks at once.
    """

    def __init__(self, fallback: Callable[..., None]) -> None:
        self._fallback = fallback

    def __call__(self, message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        records = _task_warnings.get()
        if records is None:
            self._fallback(message, category, *args, **kwargs)
        else:
            records.append((str(message), category))


def _call_recording_warnings(function: Callable[..., Any], *arguments: Any) -> TaskResult:
    """Call `function` with single-threaded BLAS, and return its value with the warnings that it issued."""
    with _setup_lock:
        if not isinstance(warnings.showwarning, _WarningRecorder):
            warnings.showwarning = _WarningRecorder(warnings.showwarning)
            # A worker outlives a run, and the default filter would show a warning to the first run only.
            warnings.simplefilter("always", PatchfoldWarning, append=True)
    records: WarningRecords = []
    with _task_warnings.set(records), limit_blas_threads(), retain_freed_memory():
        return TaskResult(function(*arguments), records)


def build_version_error(worker: str, worker_version: str, client_version: str) -> PatchfoldError:
    """Return the error for a `worker` whose patchfold version differs from the client's."""
    return PatchfoldError(
        f"patchfold's version on {worker} is {worker_version}, but the client's is {client_version}. "
        "Install the same version everywhere."
    )
