"""glibc allocator settings for the duration of patchfold's tasks in a Dask worker."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

#: By environment variable: the `mallopt` parameter, its default, and its value during a task.
_MALLOC_SETTINGS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 128 << 10, 128 << 20),
    "MALLOC_TOP_PAD_": (-2, 128 << 10, 64 << 20),
    "MALLOC_MMAP_THRESHOLD_": (-3, 128 << 10, 32 << 20),
}

_lock = threading.Lock()
_running_task_count = 0


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Let glibc reuse freed memory, from the start of the first running task to the end of the last.

    Dask starts workers with MALLOC_TRIM_THRESHOLD_ set, so every working array is mapped anew, and the page faults
    take about as long as the arithmetic. Without that variable glibc adapts by itself.
    """
    global _running_task_count
    if "MALLOC_TRIM_THRESHOLD_" not in os.environ or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    with _lock:
        _running_task_count += 1
        for parameter, _, task_value in _MALLOC_SETTINGS.values():
            libc.mallopt(parameter, task_value)
    try:
        yield
    finally:
        with _lock:
            _running_task_count -= 1
            if not _running_task_count:
                for name, (parameter, default, _) in _MALLOC_SETTINGS.items():
                    libc.mallopt(parameter, int(os.environ.get(name, default)))
