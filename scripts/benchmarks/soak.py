"""Soak test: a simulated year of daily append, alarm check and update, with drift, outliers, faults and SIGKILL.

The job updates every day regardless of the alarm, and is rerun after a kill. Times are CPU-seconds.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

import patchfold as pf
from patchfold.landmark.selection.quality import compute_knn_recall
from scripts.benchmarks.alarms import create_store, get_size_megabytes
from scripts.benchmarks.harness import Context, Result

_ROWS_PER_DAY, _SENSOR_COUNT, _TRAINING_DAYS = 1440, 12, 14
_DAILY_DRIFT = 0.01  # as a fraction of the operating range
_ALARM_THRESHOLD = 0.1  # --fail-if-novel: outliers alone make 3.5% of the rows novel
_FAULT_TYPES = ("dead", "frozen", "shifted")
_FAULT_INTERVAL_DAYS, _KILL_INTERVAL_DAYS = 11, 17


class DailyBatch(NamedTuple):
    table: pd.DataFrame
    truth: np.ndarray  #: the plant's two degrees of freedom
    fault_type: str | None = None
    sensor: str = ""
    onset_row: int = 0


def _generate_daily_batch(
    day_index: int, fault_type: str | None = None, day_count: int = 1, outlier_rate: float = 0.003
) -> DailyBatch:
    rng, n_rows = np.random.default_rng([1, day_index + _TRAINING_DAYS]), day_count * _ROWS_PER_DAY
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(_SENSOR_COUNT, 3)))[0].T
    u, v = rng.random(n_rows) + _DAILY_DRIFT * max(day_index, 0), rng.random(n_rows)
    rows = np.c_[u, v, 0.2 * np.sin(2 * u)] @ basis + 0.005 * rng.normal(size=(n_rows, _SENSOR_COUNT))
    column_index, onset_row = int(rng.integers(_SENSOR_COUNT)), int(rng.integers(200, 1100))
    if fault_type == "shifted":
        rows[onset_row:, column_index] += rng.choice([-2, 2]) * rows[:, column_index].std()
    rows += (rng.random(rows.shape) < outlier_rate) * 10 * rng.normal(size=rows.shape)
    if fault_type in ("dead", "frozen"):
        rows[onset_row:, column_index] = (
            np.nan if fault_type == "dead" else np.median(rows[onset_row - 2 : onset_row + 1, column_index])
        )
    table = pd.DataFrame(
        rows * 10.0 ** (np.arange(_SENSOR_COUNT) % 4), columns=[f"s{j}" for j in range(_SENSOR_COUNT)]
    )
    table["time"] = pd.Timestamp("2027-01-01") + pd.to_timedelta(
        day_index * _ROWS_PER_DAY + np.arange(n_rows), "min"
    )
    return DailyBatch(table, np.c_[u, v], fault_type, f"s{column_index}", onset_row)


def _run_and_kill(job: Callable[[], object], delay_seconds: float) -> bool:
    """Run `job` in a child process and send SIGKILL after `delay_seconds`. Return True if it was still running."""
    if (pid := os.fork()) == 0:
        try:
            job()
        finally:
            os._exit(0)
    time.sleep(delay_seconds)
    os.kill(pid, signal.SIGKILL)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


def benchmark_year(context: Context) -> Iterator[Result]:
    n_days, rng = 70 if context.quick else 365, np.random.default_rng(0)
    store = create_store(context, _generate_daily_batch(-_TRAINING_DAYS, day_count=_TRAINING_DAYS).table)
    stored_embeddings, fault_outcomes, false_alarm_count, kill_count = [store.embedding[:]], [], 0, 0
    seconds: dict[str, list[float]] = {"append": [], "update": []}

    def run_job(name: str, job: Callable[[pf.Store], object], day_index: int) -> object:
        nonlocal kill_count
        if is_killed := day_index % _KILL_INTERVAL_DAYS == _KILL_INTERVAL_DAYS - 1:
            kill_count += _run_and_kill(lambda: job(pf.open(store.path)), rng.random() * seconds[name][-1])
        start = time.process_time()
        result = job(store)
        if not is_killed and (getattr(result, "changed", True) or not seconds[name]):
            seconds[name].append(time.process_time() - start)
        return result

    for day_index in range(n_days):
        has_fault = day_index % _FAULT_INTERVAL_DAYS == _FAULT_INTERVAL_DAYS - 1
        batch = _generate_daily_batch(
            day_index,
            _FAULT_TYPES[day_index // _FAULT_INTERVAL_DAYS % len(_FAULT_TYPES)] if has_fault else None,
        )
        result = run_job(
            "append",
            lambda target, batch=batch, day_index=day_index: target.append(
                batch.table, batch_id=str(day_index)
            ),
            day_index,
        )
        stored_embeddings.append(result.embedding)
        if batch.fault_type:
            is_attributed = (
                list(result.features)[:1] == [batch.sensor]
                if batch.fault_type == "shifted"
                else result.outage == {batch.sensor: batch.fault_type}
            )
            onset_error = (
                abs(result.since["row"] - result.start - batch.onset_row) if result.since else _ROWS_PER_DAY
            )
            fault_outcomes.append((result.alarm_fraction > _ALARM_THRESHOLD, is_attributed, onset_error))
        else:
            false_alarm_count += result.alarm_fraction > _ALARM_THRESHOLD or result.verdict in (
                "drift",
                "outage",
            )
        updated = run_job("update", lambda target: target.update(), day_index)

    is_detected, is_attributed, onset_error = np.transpose(fault_outcomes)
    yield Result(
        "days with a dead, frozen or shifted sensor",
        100 * is_detected.mean(),
        "% raised the alarm",
        at_least=100,
        detail=f"{len(fault_outcomes)} days",
    )
    yield Result("the sensor that those alarms name", 100 * is_attributed.mean(), "% right", at_least=95)
    yield Result(
        "the start that they give",
        onset_error.max(),
        "rows off at worst",
        at_most=30,
        detail=f"median {np.median(onset_error):.0f}",
    )
    yield Result(
        "days of drift and glitches alone",
        false_alarm_count,
        "false alarms",
        at_most=3,
        detail=f"{n_days - len(fault_outcomes)} days",
    )
    is_intact = len(store) == (_TRAINING_DAYS + n_days) * _ROWS_PER_DAY and not store.verify()
    changed_count = (
        np.sum(~np.isclose(store.embedding[:], np.vstack(stored_embeddings), 0, 0, equal_nan=True))
        if is_intact
        else len(store)
    )
    yield Result(
        "rows lost, doubled, damaged or moved",
        changed_count,
        "rows",
        at_most=0,
        detail=f"{kill_count} jobs killed",
    )
    test_batch, refitted = (
        _generate_daily_batch(n_days, outlier_rate=0),
        pf.LandmarkEmbedding().fit(
            _generate_daily_batch(n_days - 1, day_count=_TRAINING_DAYS).table.drop(columns="time")
        ),
    )
    recall, refit_recall = (
        compute_knn_recall(
            test_batch.truth, np.asarray(target.transform(test_batch.table.drop(columns="time")))
        )
        for target in (store.model, refitted)
    )
    detail = (
        f"{recall:.2f} against {refit_recall:.2f}; a refit is {'due' if updated.refit_due else 'not due'}"
    )
    yield Result(
        "the last day", recall / refit_recall, "× a fresh fit's keep ratio", at_least=0.9, detail=detail
    )
    n_landmarks, refit_n_landmarks = len(store.model.coordinates), len(refitted.model_.coordinates)
    yield Result(
        "landmarks",
        n_landmarks / refit_n_landmarks,
        "× a fresh fit's",
        at_most=3,
        detail=f"{n_landmarks:,} against {refit_n_landmarks:,}",
    )
    detail = f"{updated.model_version + 1} versions; the store has {get_size_megabytes(store, '.'):.1f} MB"
    yield Result("all model versions", get_size_megabytes(store, "models"), "MB", detail=detail)
    for name, durations in seconds.items():
        early_seconds, late_seconds = (
            np.median(quarter) for quarter in np.array_split(durations[1:], 4)[::3]
        )
        yield Result(
            f"an {name} in the last quarter",
            late_seconds / early_seconds,
            "× one in the first",
            at_most=1.5,
            detail=f"{1000 * late_seconds:.0f} CPU-ms",
        )


PARTS = (benchmark_year,)
