"""The thread pool of a fit. Threads split independent work, so their number never changes a result."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (loads the BLAS that the controller must find)
from threadpoolctl import ThreadpoolController

_active_pool: ContextVar[tuple[ThreadPoolExecutor, int] | None] = ContextVar("pool", default=None)
_get_controller = cache(ThreadpoolController)


class _SharedBlasLimit:
    """A reference-counted, process-wide limit of BLAS to one thread.

    threadpoolctl lets only the thread that set a limit restore it, so a dedicated thread does both.
    """

    def __init__(self) -> None:
        self._lock, self._reference_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._limit_applied = threading.Event()
                self._release_requested = threading.Event()
                self._owner_thread = threading.Thread(
                    target=self._hold_limit, args=[_get_controller()], daemon=True
                )
                self._owner_thread.start()
                self._limit_applied.wait()
            self._reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._release_requested.set()
                self._owner_thread.join()

    def _hold_limit(self, controller: ThreadpoolController) -> None:
        with controller.limit(limits=1, user_api="blas"):
            self._limit_applied.set()
            self._release_requested.wait()


_shared_blas_limit = _SharedBlasLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, in contexts that may overlap. The inner limit is for a thread-local BLAS."""
    with _shared_blas_limit, _get_controller().limit(limits=1, user_api="blas"):
        yield


@contextmanager
def use_threads(n_threads: int) -> Iterator[None]:
    """Give `parallel_map` `n_threads` threads, and BLAS one, because its rounding depends on its thread count."""
    with limit_blas_threads(), ThreadPoolExecutor(max(n_threads - 1, 1)) as pool:
        token = _active_pool.set((pool, n_threads) if n_threads > 1 else None)
        try:
            yield
        finally:
            _active_pool.reset(token)


def get_thread_count() -> int:
    """Return the number of threads that `parallel_map` would use."""
    return active_pool[1] if (active_pool := _active_pool.get()) else 1


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `function` over `items` on the `use_threads` pool and the calling thread. Nested calls run serially."""
    pending, active_pool = deque(enumerate(items)), _active_pool.get()
    if active_pool is None or len(pending) <= 1:
        return [function(item) for _, item in pending]
    results: list[Any] = [None] * len(pending)

    def process_pending() -> None:
        try:
            while True:
                try:
                    index, item = pending.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        finally:
            pending.clear()  # after an error or a signal, the other threads start no further item

    futures = [active_pool[0].submit(process_pending) for _ in range(min(active_pool[1], len(results)) - 1)]
    token = _active_pool.set(None)
    try:
        process_pending()
    finally:
        _active_pool.reset(token)
    for future in futures:
        if not future.cancel():
            future.result()
    return results
