"""The resources of a run: threads, memory and an optional Dask client.

Dask's `parse_bytes` and `CPU_COUNT` are not used, because importing either loads about 90 modules, and every
command needs these values, even one that appends a few rows.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from patchfold.errors import UsageError

DEFAULT_MEMORY_BYTES = 10**9
_MIN_MEMORY_BYTES = 10**6


@dataclass(frozen=True)
class Resources:
    """Resource limits. None selects the default: all usable CPUs, 1 GB, and the active Dask client if any."""

    workers: int | None = None
    #: Bytes, or a string such as "500MB" or "2GiB". On a cluster it applies to each worker process.
    memory: int | float | str | None = None
    #: A Dask client or cluster, a scheduler's address, or a scheduler file.
    client: Any = None

    def __post_init__(self) -> None:
        if self.workers is not None and not (isinstance(self.workers, Integral) and self.workers > 0):
            raise UsageError(f"`workers` must be a positive integer, not {self.workers!r}.")
        if self.memory_bytes < _MIN_MEMORY_BYTES:
            raise UsageError(f"`memory` must be 1MB or more, not {self.memory!r}. Give a unit, as in 2GB.")

    @property
    def thread_count(self) -> int:
        return int(self.workers or get_cpu_count())

    @property
    def memory_bytes(self) -> int:
        if self.memory is None:
            return DEFAULT_MEMORY_BYTES
        match = re.fullmatch(r"\s*(\d*\.?\d+(?:e\+?\d+)?)\s*(?:([kmgt])(i)?)?b?\s*", str(self.memory).lower())
        if match is None:
            raise UsageError(f"`memory` must be a size such as 500MB or 2GB, not {self.memory!r}.")
        number, prefix, binary = match.groups()
        return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def get_cpu_count() -> int:
    """Return the CPU count that the affinity mask and the cgroup quota allow."""
    cpu_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpu_count = min(cpu_count, -(-quota // period))
    return cpu_count


def format_bytes(size: float) -> str:
    """Return `size` in decimal units, with three significant digits."""
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
