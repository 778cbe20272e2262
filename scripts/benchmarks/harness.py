"""Shared benchmark utilities: timers, subprocess measurement and result records."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True)
class Context:
    """The options of a run: the scratch directory, the real data directory (if any), and whether inputs are reduced."""

    scratch_directory: Path
    data_directory: Path | None
    quick: bool


@dataclass(frozen=True)
class Result:
    """One measured value, with its target bound and the raw measurements in `detail`."""

    case: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def margin(self) -> float:
        """The ratio by which `value` satisfies its bound. A margin below 1 means that the target is missed."""
        if self.at_least is not None:
            return self.value / self.at_least
        if self.at_most is not None and self.value > 0:
            return self.at_most / self.value
        return float("inf")


class ResourceUsage(NamedTuple):
    seconds: float
    peak_bytes: int


def measure_min_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum wall time of `repeats` calls of `function`, in seconds."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


# On Linux a child inherits its parent's peak RSS, so a small launcher process starts and measures it.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(code)
"""


def run_python(*arguments: object) -> ResourceUsage:
    """Run Python with `arguments` in a subprocess, and return its wall time and peak RSS."""
    command = [sys.executable, "-c", _MEASURE_SCRIPT, sys.executable, *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise RuntimeError(f"{arguments} failed:\n{process.stderr}")
    seconds, peak_bytes = process.stdout.split()
    return ResourceUsage(float(seconds), int(peak_bytes))


def run_patchfold(*arguments: object) -> ResourceUsage:
    return run_python("-m", "patchfold", *arguments)
