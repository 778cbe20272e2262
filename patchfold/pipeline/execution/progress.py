"""Progress reporting for a pass: a bar on a terminal, otherwise periodic log lines."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

logger = logging.getLogger("patchfold")

LOG_INTERVAL_SECONDS = 10


@contextmanager
def track_progress(label: str | None, n_rows: int) -> Iterator[Callable[[int], object]]:
    """Yield a callback that takes a count of newly finished rows, out of `n_rows`. `label=None` shows nothing."""
    if label is None or not logger.isEnabledFor(logging.INFO):
        yield lambda row_count: None
    elif sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(desc=label, total=n_rows, unit=" rows", unit_scale=True, smoothing=0.1) as bar:
            yield bar.update
    else:
        yield _ProgressLogger(label, n_rows).advance


class _ProgressLogger:
    def __init__(self, label: str, n_rows: int) -> None:
        self._label, self._n_rows, self._finished_rows = label, n_rows, 0
        self._start_time = self._last_log_time = time.perf_counter()

    def advance(self, row_count: int) -> None:
        self._finished_rows += row_count
        now, remaining_rows = time.perf_counter(), self._n_rows - self._finished_rows
        if remaining_rows and now - self._last_log_time < LOG_INTERVAL_SECONDS:
            return
        self._last_log_time, rows_per_second = now, self._finished_rows / (now - self._start_time)
        logger.info(
            f"{self._label}: {self._finished_rows:,} of {self._n_rows:,} rows, {rows_per_second:,.0f} rows/s, "
            f"{format_duration(remaining_rows / rows_per_second)} left"
        )


def format_duration(seconds: float) -> str:
    """Return `seconds` as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))
