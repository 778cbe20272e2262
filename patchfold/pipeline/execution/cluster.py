"""The engine that runs passes on dask.distributed. Workers read the input and write the store directly."""

import logging
import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import dask

from patchfold.errors import PatchfoldError, require, warn
from patchfold.pipeline.execution.engine_base import Engine, PassSpec, TaskBatch
from patchfold.pipeline.execution.plan import Plan, Span, build_plan
from patchfold.pipeline.execution.resources import DEFAULT_MEMORY_BYTES, Resources
from patchfold.pipeline.execution.task_graph import Key, build_task_graph
from patchfold.pipeline.execution.worker import TaskResult, build_version_error, merge_task_results, run_task
from patchfold.storage.fs.storage_errors import redact_credentials
from patchfold.storage.sources import Source
from patchfold.storage.store.store import StoreGroup
from patchfold.version import __version__

distributed: Any = require("distributed", "cluster")
logger = logging.getLogger("patchfold")

CONNECT_TIMEOUT_SECONDS = 10
#: A pass's payload is embedded in each task up to this size, and is a graph node above it.
_MAX_INLINE_PAYLOAD_BYTES = 32 << 10


def get_active_client() -> Any:
    """Return the default client, or None inside a task: blocking there on other tasks could deadlock the worker."""
    try:
        return None if _is_in_task() else distributed.default_client()
    except ValueError:
        return None


def _is_in_task() -> bool:
    try:
        return distributed.get_worker() is not None
    except ValueError:
        return False


@contextmanager
def connect_cluster(client_spec: Any, resources: Resources) -> Iterator[ClusterEngine]:
    """Yield an engine on `client_spec`: a client, a cluster, a scheduler address or a scheduler file.

    A client that is created here is closed on exit.
    """
    client_context = (
        nullcontext(client_spec)
        if isinstance(client_spec, distributed.Client)
        else _create_client(client_spec)
    )
    # Inside a task, `worker_client` secedes from the worker's thread pool while this waits.
    with (
        distributed.worker_client() if _is_in_task() else nullcontext(),
        client_context as client,
        _translate_errors(client),
    ):
        yield ClusterEngine(client, resources)


@contextmanager
def _translate_errors(client: Any) -> Iterator[None]:
    """Convert killed workers and a lost scheduler connection to PatchfoldError."""
    try:
        yield
    except distributed.KilledWorker as error:
        raise PatchfoldError(
            "Several workers died while running the same task, probably out of memory. "
            "Raise their memory limit or lower `memory`, and run again to resume."
        ) from error
    except Exception as error:
        is_disconnected = client.status != "running" or isinstance(
            error, CancelledError | distributed.comm.CommClosedError
        )
        if isinstance(error, PatchfoldError) or not is_disconnected:
            raise
        raise PatchfoldError(
            "Lost the connection to the Dask scheduler. Start it, and run again to resume."
        ) from error


@contextmanager
def _create_client(client_spec: Any) -> Iterator[Any]:
    """Yield a new client for a cluster, a scheduler address or a scheduler file, and close it on exit."""
    client_options = {"address": client_spec}
    if isinstance(client_spec, str | os.PathLike) and (
        os.path.isfile(client_spec) or ":" not in str(client_spec)
    ):
        if not os.path.isfile(client_spec):
            raise PatchfoldError(
                f"The scheduler file {client_spec} does not exist. Give one, or an address like tcp://HOST:8786."
            )
        client_options = {"scheduler_file": os.fspath(client_spec)}
    try:
        client = distributed.Client(**client_options, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise PatchfoldError(
            redact_credentials(
                f"Cannot reach the Dask scheduler {client_spec}: {cause}. Check that it runs, and its address."
            )
        ) from None

    def has_no_traceback(record: logging.LogRecord) -> bool:  # PatchfoldError reports a lost scheduler
        return record.exc_info is None

    logging.getLogger("distributed.client").addFilter(has_no_traceback)
    try:
        yield client
    finally:
        with suppress(OSError):
            client.close()
        logging.getLogger("distributed.client").removeFilter(has_no_traceback)


class ClusterEngine(Engine):
    """Runs passes on a cluster. The constructor waits for a worker and checks every worker's patchfold version."""

    is_remote = True

    def __init__(self, client: Any, resources: Resources) -> None:
        super().__init__(resources)
        self._client = client
        self._stores: list[StoreGroup] = []

        # A nested function is pickled by value, so it also runs where patchfold is not installed.
        def inspect_worker(dask_worker: Any = None) -> tuple[str, int, int]:
            worker = dask_worker or __import__("distributed").get_worker()
            try:
                version = __import__("patchfold").__version__
            except ImportError:
                version = "none"
            return version, worker.state.nthreads, worker.memory_manager.memory_limit or 0

        if not client.nthreads():
            logger.info("Waiting for the cluster's first worker.")
        # An adaptive cluster starts its first worker only when a task is submitted.
        worker_info = {"a worker": client.submit(inspect_worker, pure=False).result()}
        worker_info = client.run(inspect_worker, on_error="ignore") | worker_info
        for worker, (version, _, _) in worker_info.items():
            if version != __version__:
                raise build_version_error(worker, version, __version__)
        self._threads_per_worker = max(thread_count for _, thread_count, _ in worker_info.values())
        self._memory_limit = min((limit for _, _, limit in worker_info.values() if limit), default=None)

    @property
    def total_threads(self) -> int:
        return max(self._threads_per_worker, sum(self._client.nthreads().values()))

    def plan_pass(self, source: Source, unit_rows: int = 1) -> Plan:
        resources = self.resources
        if worker_limit := self._memory_limit:
            requested_bytes = (
                max(DEFAULT_MEMORY_BYTES, worker_limit // 2)
                if resources.memory is None
                else resources.memory_bytes
            )
            resources = replace(resources, memory=min(requested_bytes, worker_limit))
        # More workers may join later, so plan for at least four threads.
        return build_plan(source, resources, self._threads_per_worker, max(self.total_threads, 4), unit_rows)

    def require_store_access(self, store: StoreGroup) -> None:
        self._stores.append(store)

    def _execute(self, spec: PassSpec, advance: Callable[[int], object]) -> Iterator[Any]:
        issued_warnings = set()
        for value, warning_records in self._execute_graphs(spec, advance):
            for record in warning_records:
                if record not in issued_warnings:
                    issued_warnings.add(record)
                    warn(*record)
            yield value

    def _execute_graphs(self, spec: PassSpec, advance: Callable[[int], object]) -> Iterator[TaskResult]:
        """Yield the outputs of each batch's graph, submitting the next graph before the workers become idle."""
        payload: Any = __version__, cloudpickle.dumps((spec.function, self._stores, spec.thread_count))
        # As a graph node the payload is sent once per worker, but attracts the first tasks to the worker that has it.
        if len(payload[1]) > _MAX_INLINE_PAYLOAD_BYTES:
            payload = dask.delayed(payload, name=f"patchfold-payload-{uuid.uuid4().hex}", traverse=False)
        merge = spec.merge and partial(merge_task_results, spec.merge)
        completion_queue = distributed.as_completed(loop=self._client.loop)
        # A result stays in its worker's memory for as long as the client holds its future.
        pending_futures: dict[Key, Any] = {}
        pending_spans: dict[Key, Span] = {}
        # In row order. The value is None until the result has been gathered.
        outputs: dict[Key, TaskResult | None] = {}

        def collect_completed() -> Iterator[TaskResult]:
            completed = completion_queue.next_batch()
            # Intermediate results stay on the workers. Gathering a failed task raises its exception.
            requested = [
                future for future in completed if future.key in outputs or future.status != "finished"
            ]
            for future, result in zip(requested, self._client.gather(requested), strict=True):
                if future.key in outputs:
                    outputs[future.key] = result
            for future in completed:
                del pending_futures[future.key]
                if future.key in pending_spans:
                    advance(pending_spans.pop(future.key).row_count)
            while outputs and (result := outputs[key := next(iter(outputs))]) is not None:
                del outputs[key]
                yield result

        def submit_batch(batch: TaskBatch) -> None:
            graph, spans, output_keys = build_task_graph(
                spec.name, run_task, batch, merge, spec.fan_in, (payload,)
            )
            keys = list(dict.fromkeys([*spans, *output_keys]))
            futures = self._client.get(graph, keys, sync=False)
            pending_futures.update(zip(keys, futures, strict=True))
            pending_spans.update(spans)
            outputs.update(dict.fromkeys(output_keys))
            completion_queue.update(futures)

        try:
            for batch in spec.batches:
                submit_batch(batch)
                max_pending = 2 * self.total_threads
                while len(pending_futures) > max_pending:
                    yield from collect_completed()
            while pending_futures:
                yield from collect_completed()
        finally:
            if pending_futures and self._client.status == "running":
                self._client.cancel(list(pending_futures.values()))
