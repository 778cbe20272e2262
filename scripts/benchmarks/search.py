"""Neighbor search: against FAISS and pynndescent at equal recall, in other metrics, and the k-NN graph of all rows."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from patchfold.landmark.fit import fit_rows
from patchfold.landmark.neighbors import NeighborSearch, find_exact_neighbors
from patchfold.landmark.numerics.threads import use_threads
from patchfold.landmark.settings import Settings
from patchfold.storage.store.neighbor_graph import get_graph_info, open_graph
from scripts.benchmarks.harness import Context, Result, measure_min_seconds, run_patchfold
from scripts.benchmarks.inputs import create_roll_zarr, generate_swiss_roll
from scripts.benchmarks.search_peers import benchmark_peers


def make_curved_cube(n_rows: int, intrinsic_dimension: int = 12, n_features: int = 64) -> np.ndarray:
    """Return rows of a high intrinsic dimension, in which the exact search prunes few points."""
    rng = np.random.default_rng(0)
    angles = rng.random((n_rows, intrinsic_dimension), np.float32) @ rng.standard_normal(
        (intrinsic_dimension, n_features), np.float32
    )
    return np.sin(angles + rng.random(n_features, np.float32)) + 0.02 * rng.standard_normal(
        angles.shape, np.float32
    )


def benchmark_crossover(context: Context) -> Iterator[Result]:
    """Compare pynndescent with the exact search, on one thread and excluding compilation."""
    search = NeighborSearch(backend="nndescent")
    with use_threads(1):
        for n_rows in (5000,) if context.quick else (10_000, 30_000, 80_000):
            for name, rows in (
                ("roll", generate_swiss_roll(n_rows, 64)[0]),
                ("12-D cube", make_curved_cube(n_rows)),
            ):
                search.find_neighbors(None, rows[:1000], 16)
                exact_seconds = measure_min_seconds(
                    partial(find_exact_neighbors, "euclidean", rows, rows, 16), 1
                )
                approximate_seconds = measure_min_seconds(partial(search.find_neighbors, None, rows, 16), 1)
                yield Result(
                    f"pynndescent against the exact search, {name}, {n_rows:,} × 64",
                    exact_seconds / approximate_seconds,
                    "×",
                    detail=f"{approximate_seconds:.2f} s against {exact_seconds:.2f} s",
                )


def benchmark_metrics(context: Context) -> Iterator[Result]:
    """Compare the whole transform with scikit-learn's neighbor search alone, timed on a tenth of the rows."""
    from sklearn.neighbors import NearestNeighbors

    rows = generate_swiss_roll(20_000 if context.quick else 100_000, 64)[0]
    with use_threads(1):
        for metric in ("correlation", "manhattan"):
            model = fit_rows(rows, Settings(method="lle", metric=metric, scale="none"))
            peer = NearestNeighbors(n_neighbors=12, metric=metric, algorithm="brute").fit(model.landmarks)
            our_seconds = measure_min_seconds(partial(model.transform, rows), 2)
            peer_seconds = 10 * measure_min_seconds(partial(peer.kneighbors, rows[::10]), 1)
            yield Result(
                f"transform in the metric {metric}, against scikit-learn's neighbor search",
                peer_seconds / our_seconds,
                "×",
                detail=f"{len(rows) / our_seconds:,.0f} rows/s",
            )


def benchmark_graph(context: Context) -> Iterator[Result]:
    n_rows = 100_000 if context.quick else 2_000_000
    yield from _measure_graph(
        f"roll, {n_rows:,} × 64", create_roll_zarr(context.scratch_directory, n_rows, 64), context
    )
    if not context.quick:
        np.save(path := context.scratch_directory / "bent-cube.npy", make_curved_cube(500_000))
        yield from _measure_graph("12-D cube, 500,000 × 64", path, context)


def _measure_graph(name: str, source: Path, context: Context) -> Iterator[Result]:
    shutil.rmtree(output := context.scratch_directory / "graph.zarr", ignore_errors=True)
    usage = run_patchfold("graph", source, "-o", output, "--memory", "1GB", "--quiet")
    info = get_graph_info(open_graph(output))
    detail = f"{usage.seconds:.0f} s, {info['search']} search of {info['parts']} parts"
    yield Result(f"graph, {name}: recall", info["recall"], "", at_least=0.95, detail=detail)
    yield Result(
        f"graph, {name}: peak memory", usage.peak_bytes / 1e9, "GB", at_most=1, detail="--memory 1GB"
    )


PARTS = (benchmark_peers, benchmark_crossover, benchmark_metrics, benchmark_graph)
