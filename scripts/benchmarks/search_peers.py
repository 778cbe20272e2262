"""The inverted file against FAISS IVF and pynndescent, at equal recall and thread count.

Each peer gets the cheapest of its settings that reaches our measured recall. Its tuning is not timed, whereas our
calibration is part of our build. The self-join is the fit's workload, and the query of new rows the transform's.
"""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from patchfold.landmark.neighbors import find_exact_neighbors
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.neighbors.inverted_file import InvertedFile
from patchfold.landmark.neighbors.metric_index import compute_neighbor_squared_distances
from patchfold.landmark.neighbors.nndescent import compute_recall
from patchfold.landmark.numerics.threads import use_threads
from scripts.benchmarks.datasets import DATASET_LOADERS
from scripts.benchmarks.harness import Context, Result

#: The number of indexed points of each data set. As many other rows are the queries.
N_POINTS = {
    "Landsat patches": 20_000,
    "photograph patches": 50_000,
    "text vectors": 7_500,
    "Fashion-MNIST": 20_000,
}
TARGET_RECALLS = (0.9, 0.985)
N_NEIGHBORS = 11  # in a self-join, the point itself and ten others
N_THREADS = os.process_cpu_count() or 1


@dataclass(frozen=True)
class Workload:
    points: np.ndarray
    queries: np.ndarray

    @property
    def is_self_join(self) -> bool:
        return self.queries is self.points

    @property
    def sample(self) -> np.ndarray:
        """The queries on which recall is measured. The rows are shuffled, so these are a random sample."""
        return self.queries[:1000]

    @cached_property
    def true_squared_distances(self) -> np.ndarray:
        return find_exact_neighbors("euclidean", self.sample, self.points, N_NEIGHBORS)[1]

    def measure_recall(self, indices: np.ndarray) -> float:
        """Return the recall of `indices`, whose first rows are the neighbors of `sample`."""
        indices = indices[: len(self.sample), :N_NEIGHBORS]
        squared_distances = np.where(
            indices < 0, np.inf, compute_neighbor_squared_distances(self.sample, self.points, indices)
        )
        return compute_recall(squared_distances, self.true_squared_distances)


class Measurement(NamedTuple):
    build_seconds: float
    query_seconds: float
    recall: float
    settings: str

    @property
    def seconds(self) -> float:
        return self.build_seconds + self.query_seconds

    def __str__(self) -> str:
        return f"{self.build_seconds:.3f} + {self.query_seconds:.3f} s at recall {self.recall:.3f} ({self.settings})"


def time_call[Value](function: Callable[[], Value]) -> tuple[Value, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def measure_inverted_file(workload: Workload, target_recall: float) -> Measurement:
    with use_threads(N_THREADS):
        index, build_seconds = time_call(
            partial(InvertedFile.build, workload.points, N_NEIGHBORS, target_recall)
        )
        query = index.query_self if workload.is_self_join else partial(index.query, workload.queries)
        (indices, _), query_seconds = time_call(partial(query, N_NEIGHBORS))
    return Measurement(build_seconds, query_seconds, workload.measure_recall(indices), "ours")


def measure_faiss(workload: Workload, min_recall: float) -> Iterator[Measurement]:
    """Measure IVF with two list counts and, for wide data, after PCA with exact re-ranking, as ours does."""
    import faiss

    faiss.omp_set_num_threads(N_THREADS)
    n_points, n_features = workload.points.shape
    n_lists = round(np.sqrt(n_points))
    descriptions = [f"IVF{n_lists},Flat", f"IVF{3 * n_lists},Flat"]
    if n_features > 256:
        descriptions.append(f"PCA128,IVF{2 * n_lists},Flat,RFlat")
    for description in descriptions:
        index = faiss.index_factory(n_features, description)
        if description.endswith("RFlat"):
            index.k_factor = 3
        inverted_file = faiss.extract_index_ivf(index)
        # Train as briefly as ours does: the defaults spend more on k-means than the search saves.
        inverted_file.cp.niter, inverted_file.cp.min_points_per_centroid = 4, 1
        build_seconds = time_call(partial(index.train, workload.points[: 24 * inverted_file.nlist]))[1]
        build_seconds += time_call(partial(index.add, workload.points))[1]
        for n_probes in np.unique(np.geomspace(1, inverted_file.nlist, 25).round().astype(int)).tolist():
            inverted_file.nprobe = n_probes
            if workload.measure_recall(index.search(workload.sample, N_NEIGHBORS)[1]) >= min_recall:
                (_, indices), query_seconds = time_call(partial(index.search, workload.queries, N_NEIGHBORS))
                settings = f"{description}, nprobe={n_probes}"
                yield Measurement(build_seconds, query_seconds, workload.measure_recall(indices), settings)
                break


def measure_pynndescent(workload: Workload, min_recall: float) -> Iterator[Measurement]:
    """Raise the graph degree, and for queries also epsilon, until the recall reaches `min_recall`."""
    from pynndescent import NNDescent

    for degree in (N_NEIGHBORS, 15, 20, 30, 45) if workload.is_self_join else (15, 30):
        index, build_seconds = time_call(
            partial(
                NNDescent,
                workload.points,
                n_neighbors=degree,
                n_jobs=N_THREADS,
                random_state=0,
                parallel_batch_queries=True,
            )
        )
        if workload.is_self_join:
            (indices, _), query_seconds = time_call(partial(getattr, index, "neighbor_graph"))
            if (graph_recall := workload.measure_recall(indices)) >= min_recall:
                yield Measurement(build_seconds, query_seconds, graph_recall, f"n_neighbors={degree}")
                return
            continue
        build_seconds += time_call(index.prepare)[1]
        for epsilon in np.arange(0, 0.41, 0.025).tolist():
            query = partial(index.query, k=N_NEIGHBORS, epsilon=epsilon)
            if workload.measure_recall(query(workload.sample)[0]) >= min_recall:
                (indices, _), query_seconds = time_call(partial(query, workload.queries))
                settings = f"n_neighbors={degree}, epsilon={epsilon:.3f}"
                yield Measurement(build_seconds, query_seconds, workload.measure_recall(indices), settings)
                return


PEERS = {"FAISS IVF": measure_faiss, "pynndescent": measure_pynndescent}


def create_workloads(rows: np.ndarray, n_points: int) -> dict[str, Workload]:
    points, queries = np.split(as_kernel_array(np.random.default_rng(0).permutation(rows)[: 2 * n_points]), 2)
    return {"self-join": Workload(points, points), "query": Workload(points, queries)}


def compare_with_peers(case: str, workload: Workload, target_recall: float) -> Iterator[Result]:
    """Yield each peer's time over ours."""
    ours = measure_inverted_file(workload, target_recall)
    for peer, measure_peer in PEERS.items():
        fastest = min(measure_peer(workload, ours.recall), key=lambda result: result.seconds, default=None)
        speedup = np.inf if fastest is None else fastest.seconds / ours.seconds
        detail = f"build + query: {ours}; {fastest or 'no setting of the peer reaches that recall'}"
        yield Result(
            f"{case}, recall {target_recall}, against {peer}", speedup, "×", at_least=1.5, detail=detail
        )


def benchmark_peers(context: Context) -> Iterator[Result]:
    for name, n_points in N_POINTS.items():
        if (dataset := DATASET_LOADERS[name](context.data_directory)) is None:
            continue
        for workload in create_workloads(dataset.rows, 1500).values():  # compile, or load the caches
            list(compare_with_peers(name, workload, TARGET_RECALLS[0]))
        for task, workload in create_workloads(dataset.rows, 2000 if context.quick else n_points).items():
            case = f"{task}, {name}, {len(workload.points):,} × {workload.points.shape[1]}"
            for target_recall in TARGET_RECALLS:
                yield from compare_with_peers(case, workload, target_recall)
