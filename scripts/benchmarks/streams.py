"""Append latency in a long-running process, anomaly detection on process data, and incremental updates."""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np
import pandas as pd
import psutil
import zarr
from sklearn.datasets import make_blobs
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.metrics import roc_auc_score

import patchfold as pf
from scripts.benchmarks.harness import Context, Result, measure_min_seconds, run_patchfold
from scripts.benchmarks.inputs import compute_min_r2, generate_swiss_roll

_BATCH_ROWS, _N_FEATURES = 100, 128
_ROUND_COUNT, _BATCHES_PER_ROUND = 4, 25


def _create_store(context: Context, name: str, rows: object, **settings: object) -> pf.Store:
    path = context.scratch_directory / f"streams-{name}.zarr"
    shutil.rmtree(path, ignore_errors=True)
    return pf.embed(rows, path, **settings)


def _time_interleaved(rows: np.ndarray, *appenders: Callable[[np.ndarray], object]) -> np.ndarray:
    """Return each appender's median milliseconds per batch. Rounds are interleaved so that load affects all equally."""
    batches = rows.reshape(_ROUND_COUNT, _BATCHES_PER_ROUND, _BATCH_ROWS, _N_FEATURES)
    durations = np.empty((_ROUND_COUNT, len(appenders), _BATCHES_PER_ROUND))
    for round_index, appender_index, batch_index in np.ndindex(durations.shape):
        start = time.perf_counter()
        appenders[appender_index](batches[round_index, batch_index])
        durations[round_index, appender_index, batch_index] = time.perf_counter() - start
    return 1000 * np.median(durations, axis=(0, 2))


def _create_peer_array(context: Context) -> zarr.Array:
    path = context.scratch_directory / "streams-plain.zarr"
    return zarr.create_array(path, shape=(0, 2), chunks=(65536, 2), dtype="f4", overwrite=True)


def _create_appender(store: pf.Store) -> Callable[[np.ndarray], object]:
    batch_counter = count()
    return lambda batch: store.append(batch, batch_id=f"batch-{next(batch_counter)}")


def benchmark_appends(context: Context) -> Iterator[Result]:
    """Time durable appends with a `batch_id`, against a peer that neither flushes nor commits."""
    rows = generate_swiss_roll(40_000, _N_FEATURES)[0]
    initial_store = _create_store(context, "young", rows)
    many_batches_path, many_rows_path = (
        context.scratch_directory / f"streams-{name}.zarr" for name in ("old", "large")
    )
    for copy_path in (many_batches_path, many_rows_path):
        shutil.rmtree(copy_path, ignore_errors=True)
        shutil.copytree(initial_store.path, copy_path)
    n_landmarks = len(initial_store.model.coordinates)
    peer = LocallyLinearEmbedding(n_neighbors=12).fit(rows[:n_landmarks])
    peer_array = _create_peer_array(context)

    n_batches, append_batch, rss_bytes = (
        300 if context.quick else 10_000,
        _create_appender(pf.open(many_batches_path)),
        [],
    )
    batches = np.split(generate_swiss_roll(100 * _BATCH_ROWS, _N_FEATURES, seed=1002)[0], 100)
    for batch_index in range(n_batches):
        append_batch(batches[batch_index % 100])
        if batch_index in (n_batches // 5, n_batches - 1):
            rss_bytes.append(psutil.Process().memory_info().rss)
    bulk_rows, start = np.tile(rows, (5, 1)), time.perf_counter()
    n_rows = sum(
        pf.open(many_rows_path).append(bulk_rows).n_appended for _ in range(2 if context.quick else 50)
    )
    yield Result(
        f"appends of {len(bulk_rows):,} × {_N_FEATURES}", n_rows / (time.perf_counter() - start), "rows/s"
    )

    initial_ms, many_batches_ms, many_rows_ms, peer_ms = _time_interleaved(
        generate_swiss_roll(_ROUND_COUNT * _BATCHES_PER_ROUND * _BATCH_ROWS, _N_FEATURES, seed=1001)[0],
        _create_appender(initial_store),
        append_batch,
        _create_appender(pf.open(many_rows_path)),
        lambda batch: peer_array.append(peer.transform(batch)),
    )
    yield Result(
        f"durable append of {_BATCH_ROWS} × {_N_FEATURES}",
        initial_ms / peer_ms,
        "× scikit-learn's transform + a Zarr append",
        at_most=1.5,
        detail=f"{initial_ms:.1f} ms against {peer_ms:.1f} ms, {n_landmarks:,} landmarks each",
    )
    for case, latency_ms in (
        (f"after {n_batches:,} batches", many_batches_ms),
        (f"on {n_rows:,} rows", many_rows_ms),
    ):
        yield Result(
            f"the same {case}",
            latency_ms / initial_ms,
            "× the first",
            at_most=1.5,
            detail=f"{latency_ms:.1f} ms",
        )
    yield Result(
        f"memory after {n_batches:,} batches",
        rss_bytes[1] / rss_bytes[0],
        f"× that after {n_batches // 5:,}",
        at_most=1.1,
        detail=f"{rss_bytes[1] / 1e6:.0f} MB",
    )


def benchmark_clustered_appends(context: Context) -> Iterator[Result]:
    """Time appends of clustered rows, for which the default uses every row as a landmark. The peer has 2,048."""
    rows = make_blobs(
        20_000 + _ROUND_COUNT * _BATCHES_PER_ROUND * _BATCH_ROWS, _N_FEATURES, centers=30, random_state=0
    )[0].astype("f4")
    store, peer = (
        _create_store(context, "fine", rows[:20_000]),
        LocallyLinearEmbedding(n_neighbors=12, eigen_solver="dense").fit(rows[:2048]),
    )
    peer_array = _create_peer_array(context)
    latency_ms, peer_ms = _time_interleaved(
        rows[20_000:], _create_appender(store), lambda batch: peer_array.append(peer.transform(batch))
    )
    yield Result(
        f"durable append of {_BATCH_ROWS} × {_N_FEATURES} to a fine model",
        latency_ms / peer_ms,
        "× scikit-learn's transform + a Zarr append",
        at_most=1.5,
        detail=(
            f"{latency_ms:.1f} ms with {len(store.model.coordinates):,} landmarks "
            f"against {peer_ms:.1f} ms with 2,048"
        ),
    )


def benchmark_many_files(context: Context) -> Iterator[Result]:
    """Time the append of one 500-row file, by its path and by a glob that also matches the appended files."""
    input_directory, n_files, day_counter = (
        context.scratch_directory / "streams-logs",
        200 if context.quick else 2000,
        count(),
    )
    shutil.rmtree(input_directory, ignore_errors=True)
    input_directory.mkdir()

    def write_daily_file(n_rows: int) -> str:
        day = next(day_counter)
        timestamps = pd.Timestamp("2027-01-01") + pd.to_timedelta(1440 * day + np.arange(n_rows), "min")
        table = pd.DataFrame(
            generate_swiss_roll(n_rows, 8, seed=day)[0], pd.Index(timestamps, name="time")
        ).add_prefix("sensor")
        table.to_csv(path := str(input_directory / f"{day:05}.csv"), float_format="%.4f")
        return path

    for _ in range(n_files):
        write_daily_file(50)
    time.sleep(0.1)
    store = _create_store(context, "logs", pattern := str(input_directory / "*.csv"))
    interfaces = {"command": partial(run_patchfold, "append", store.path), "live process": store.append}
    for name, append in interfaces.items():
        seconds = np.empty((5, 2))
        for round_index, input_index in np.ndindex(seconds.shape):
            inputs = (write_daily_file(500), pattern)[input_index]
            time.sleep(0.05)
            seconds[round_index, input_index] = measure_min_seconds(partial(append, inputs), 1)
            store.append(pattern)
        path_seconds, glob_seconds = seconds.min(axis=0)
        detail = f"{1000 * glob_seconds:.0f} ms against {1000 * path_seconds:.0f} ms"
        case = f"one new file among {n_files:,} known ones, {name}"
        yield Result(case, glob_seconds / path_seconds, "× that file alone", at_most=1.5, detail=detail)


def benchmark_tennessee_eastman(context: Context) -> Iterator[Result]:
    if context.data_directory is None:
        return
    dataset = np.load(context.data_directory / "tennessee_eastman.npz")
    novelty = _create_store(context, "plant", dataset["train"]).append(dataset["test"]).novelty
    yield Result(
        "Tennessee Eastman, faults", roc_auc_score(dataset["fault"] > 0, novelty), "AUC", at_least=0.9
    )
    false_positive_percentage = 100 * np.mean(novelty[dataset["run"] == 0] > 1)
    yield Result("Tennessee Eastman, the healthy run", false_positive_percentage, "% flagged", at_most=8)


def benchmark_growth(context: Context) -> Iterator[Result]:
    """Fit on the roll's first two thirds, append half of the rest, update, and append the other half."""
    rows, truth = generate_swiss_roll(30_000 if context.quick else 150_000)
    is_train = truth[:, 0] < np.quantile(truth[:, 0], 2 / 3)
    store = _create_store(context, "growth", rows[is_train])
    test_batches, test_truth = np.array_split(rows[~is_train], 2), np.array_split(truth[~is_train], 2)
    yield Result(
        "the roll's last third", 100 * store.append(test_batches[0]).novel_fraction, "% novel", at_least=90
    )
    embedding_before, start = store.embedding[:], time.perf_counter()
    added_landmark_count = store.update().added
    seconds, append_result = time.perf_counter() - start, store.append(test_batches[1])
    detail = f"{added_landmark_count:,} landmarks added in {seconds:.1f} s"
    yield Result(
        "more of it, after an update", 100 * append_result.novel_fraction, "% novel", at_most=3, detail=detail
    )
    changed_row_count = np.any(store.embedding[: len(embedding_before)] != embedding_before, axis=1).sum()
    yield Result("stored rows that moved", changed_row_count, "rows", at_most=0)
    embedding = np.vstack([embedding_before[: is_train.sum()], append_result.embedding])
    min_r2 = compute_min_r2(embedding, np.vstack([truth[is_train], test_truth[1]]))
    yield Result("fitted rows and those after the update", min_r2, "worst-axis R²", at_least=0.99)
    stored_min_r2 = compute_min_r2(store.embedding[:], np.vstack([truth[is_train], *test_truth]))
    yield Result("with the rows stored before the update too", stored_min_r2, "worst-axis R²")
    min_r2 = compute_min_r2(store.model.transform(rows), truth)
    yield Result("all rows by the updated model", min_r2, "worst-axis R²", at_least=0.99)


PARTS = (
    benchmark_appends,
    benchmark_clustered_appends,
    benchmark_many_files,
    benchmark_tennessee_eastman,
    benchmark_growth,
)
