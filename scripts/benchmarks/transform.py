"""Single-threaded `Model.transform` against peers, all with 4,096 landmarks and 12 neighbors."""

from collections.abc import Iterator
from functools import partial

import faiss
import numpy as np
from scipy.spatial import KDTree
from sklearn.manifold import LocallyLinearEmbedding
from threadpoolctl import threadpool_limits

import patchfold as pf
from scripts.benchmarks.harness import Context, Result, measure_min_seconds
from scripts.benchmarks.inputs import generate_swiss_roll, load_fashion_mnist_images
from scripts.benchmarks.quality import compute_exact_knn_recall, iter_real_datasets

N_LANDMARKS, N_NEIGHBORS = 4096, 12


def fit_model(rows: np.ndarray, n_neighbors: int = N_NEIGHBORS, **settings: object):
    estimator = pf.LandmarkEmbedding(
        method="lle", n_landmarks=N_LANDMARKS, n_neighbors=n_neighbors, scale="none", **settings
    )
    return estimator.fit(rows).model_


class BatchedLleBaseline:
    """The fastest library baseline: a k-d tree (up to 16 features) or a flat FAISS index, then batched solves."""

    def __init__(self, landmarks: np.ndarray, coordinates: np.ndarray) -> None:
        self.landmarks, self.coordinates = landmarks, coordinates
        if landmarks.shape[1] <= 16:
            self.query_neighbors = KDTree(landmarks).query
        else:
            self.faiss_index = faiss.IndexFlatL2(landmarks.shape[1])
            self.faiss_index.add(landmarks)
            self.query_neighbors = self.faiss_index.search

    def transform(self, rows: np.ndarray) -> np.ndarray:
        blocks = []
        for block, neighbor_indices in zip(
            *(np.array_split(array, 16) for array in (rows, self.query_neighbors(rows, N_NEIGHBORS)[1])),
            strict=True,
        ):
            offsets = self.landmarks[neighbor_indices] - block[:, None]
            gram = offsets @ offsets.swapaxes(1, 2)
            gram += (
                1e-3 * np.trace(gram, axis1=1, axis2=2)[:, None, None] * np.eye(N_NEIGHBORS, dtype=np.float32)
            )
            weights = np.linalg.solve(gram, np.ones((len(block), N_NEIGHBORS, 1), np.float32))
            blocks.append((weights * self.coordinates[neighbor_indices]).sum(axis=1) / weights.sum(axis=1))
        return np.concatenate(blocks)


def iter_speed_cases(context: Context) -> Iterator[tuple[str, np.ndarray, float]]:
    """Yield the name, rows and target speedup of each case."""
    n_rows = 150_000 if context.quick else 500_000
    for n_features in (3, 128) if context.quick else (3, 16, 128, 400):
        yield (
            f"roll, {n_features} columns",
            generate_swiss_roll(n_rows, n_features)[0],
            250 if n_features == 128 else 100,
        )
    if (images := load_fashion_mnist_images()) is not None:
        yield "Fashion-MNIST", images.astype(np.float32), 100
    if context.data_directory is not None and not context.quick:
        cube = np.load(context.data_directory / "indian_pines.npz")["cube"]
        yield "Indian Pines", cube.reshape(-1, 200).astype(np.float32), 40


def fit_peer(rows: np.ndarray, n_neighbors: int = N_NEIGHBORS) -> tuple[np.ndarray, LocallyLinearEmbedding]:
    landmarks = rows[np.random.default_rng(0).choice(len(rows), N_LANDMARKS, replace=False)]
    return landmarks, LocallyLinearEmbedding(n_neighbors=n_neighbors, random_state=0).fit(landmarks)


def benchmark_speed(context: Context) -> Iterator[Result]:
    for name, rows, target in iter_speed_cases(context):
        model, (landmarks, peer) = fit_model(rows), fit_peer(rows)
        baseline = BatchedLleBaseline(landmarks, peer.embedding_.astype(np.float32))
        with threadpool_limits(1):
            throughput, peer_throughput, baseline_throughput = (
                len(query_rows) / measure_min_seconds(partial(transformer.transform, query_rows))
                for transformer, query_rows in ((model, rows), (peer, rows[:4000]), (baseline, rows[:8000]))
            )
            single_row_seconds = [
                measure_min_seconds(partial(transformer.transform, rows[:1]), 50)
                for transformer in (model, peer)
            ]
        detail = f"{throughput:,.0f} rows/s against {peer_throughput:,.0f}"
        yield Result(name, throughput / peer_throughput, "× scikit-learn", at_least=target, detail=detail)
        yield Result(
            name,
            throughput / baseline_throughput,
            "× tree or FAISS with NumPy",
            at_least=4,
            detail=f"against {baseline_throughput:,.0f}",
        )
        detail = f"{single_row_seconds[0] * 1e6:.0f} µs against {single_row_seconds[1] * 1e6:.0f}"
        yield Result(
            f"{name}: one row",
            single_row_seconds[1] / single_row_seconds[0],
            "× scikit-learn",
            at_least=10,
            detail=detail,
        )


def benchmark_many_neighbors(context: Context) -> Iterator[Result]:
    """Time `n_neighbors=50`, where the k³/6 solver steps and the k²/2 distances between neighbors dominate."""
    for n_features in (8, 128):
        rows = generate_swiss_roll(150_000, n_features)[0]
        pairs = (fit_model(rows, 50), rows), (fit_peer(rows, 50)[1], rows[:4000])
        with threadpool_limits(1):
            throughput, peer_throughput = (
                len(query_rows) / measure_min_seconds(partial(transformer.transform, query_rows))
                for transformer, query_rows in pairs
            )
        detail = f"{throughput:,.0f} rows/s against {peer_throughput:,.0f}"
        yield Result(
            f"roll, {n_features} columns, k = 50",
            throughput / peer_throughput,
            "× scikit-learn",
            at_least=50,
            detail=detail,
        )


def benchmark_accuracy(context: Context) -> Iterator[Result]:
    noise = np.random.default_rng(0).standard_normal((50_000, 30))
    inputs = [("roll, 128 columns", generate_swiss_roll(100_000, 128, 0.2)[0]), ("Gaussian noise", noise)]
    for name, rows in inputs + ([] if context.quick else list(iter_real_datasets(context.data_directory))):
        if len(rows) > 2 * N_LANDMARKS:
            test_rows = rows[np.random.default_rng(1).choice(len(rows), 3000, replace=False)].astype(
                np.float32
            )
            auto_recall, exact_recall = (
                compute_exact_knn_recall(test_rows, fit_model(rows, search=search_mode).transform(test_rows))
                for search_mode in ("auto", "exact")
            )
            detail = f"{auto_recall:.4f} against {exact_recall:.4f}"
            yield Result(
                f"{name}: fast search",
                abs(auto_recall - exact_recall),
                "from exact keep ratio",
                at_most=0.005,
                detail=detail,
            )


PARTS = (benchmark_speed, benchmark_many_neighbors, benchmark_accuracy)
