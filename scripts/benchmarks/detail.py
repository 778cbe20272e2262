"""The default method against UMAP and openTSNE fitted on all rows, with the same core count."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import faiss
import numpy as np
import zarr
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from sklearn.cluster import HDBSCAN
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

import patchfold as pf
from scripts.benchmarks.datasets import DATASET_LOADERS, LabeledDataset, generate_clusters, load_fashion_mnist
from scripts.benchmarks.embed import READ_SCRIPT, run_embed
from scripts.benchmarks.harness import Context, Result, measure_min_seconds, run_python
from scripts.benchmarks.quality import compute_exact_knn_recall

QUERY_COUNT = 1000


@cache
def _load_umap() -> Callable:
    """Return a UMAP factory, after compiling UMAP's exact and approximate code paths and patchfold's kernels."""
    from umap import UMAP

    create_umap = partial(UMAP, compatibility_layout=False)
    for n_rows in (1000, 6000):
        create_umap().fit(generate_clusters(n_rows, n_clusters=5).rows)
    pf.LandmarkEmbedding().fit(generate_clusters(6000, 200, n_clusters=5).rows)
    return create_umap


def _time_fit_transform(create_estimator: Callable, rows: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the embedding and the minimum time of two runs, or the time of one run if it takes 20 s or more."""
    durations = []
    while not durations or (len(durations) < 2 and durations[0] < 20):
        start = time.perf_counter()
        embedding = create_estimator().fit_transform(rows)
        durations.append(time.perf_counter() - start)
    return embedding, min(durations)


def _compute_neighbor_recall(expected_indices: np.ndarray, actual_indices: np.ndarray) -> float:
    return float((expected_indices[:, :, None] == actual_indices[:, None]).sum() / expected_indices.size)


class NeighborGroundTruth:
    """The exact 10 nearest neighbors, among all rows, of `QUERY_COUNT` random query rows."""

    def __init__(self, rows: np.ndarray) -> None:
        self.query_indices = np.random.default_rng(0).permutation(len(rows))[:QUERY_COUNT]
        centered = rows - rows.mean(axis=0)
        self.neighbor_indices = self._exclude_self(faiss.knn(centered[self.query_indices], centered, 11)[1])
        self.distances = pdist(rows[self.query_indices])[::5]

    def compute_recall(self, embedding: np.ndarray) -> float:
        return _compute_neighbor_recall(
            self.neighbor_indices,
            self._exclude_self(KDTree(embedding).query(embedding[self.query_indices], 11)[1]),
        )

    def compute_distance_correlation(self, embedding: np.ndarray) -> float:
        """Return the Spearman correlation of the queries' pairwise distances in the input and in `embedding`."""
        return float(spearmanr(self.distances, pdist(embedding[self.query_indices])[::5]).statistic)

    def _exclude_self(self, neighbor_indices: np.ndarray) -> np.ndarray:
        return np.array(
            [
                row[row != self_index][:10]
                for self_index, row in zip(self.query_indices, neighbor_indices, strict=True)
            ]
        )


def _iter_datasets(context: Context, max_row_count: float = np.inf) -> Iterator[tuple[str, LabeledDataset]]:
    for name, load in DATASET_LOADERS.items():
        if (dataset := load(context.data_directory)) is not None and len(dataset.rows) <= (
            25_000 if context.quick else max_row_count
        ):
            yield name, dataset._replace(rows=dataset.rows.astype(np.float32))


def benchmark_umap(context: Context) -> Iterator[Result]:
    recall_ratios = []
    for name, (rows, labels) in _iter_datasets(context):
        (umap_embedding, umap_seconds), (embedding, seconds) = (
            _time_fit_transform(create_estimator, rows)
            for create_estimator in (_load_umap(), pf.LandmarkEmbedding)
        )
        truth, sample_indices = (
            NeighborGroundTruth(rows),
            np.random.default_rng(1).permutation(len(rows))[:3000],
        )
        recalls, correlations = (
            [metric(coordinates) for coordinates in (embedding, umap_embedding)]
            for metric in (truth.compute_recall, truth.compute_distance_correlation)
        )
        recall_ratios.append(recalls[0] / recalls[1])
        sample_recalls = [
            compute_exact_knn_recall(rows[sample_indices], coordinates[sample_indices])
            for coordinates in (embedding, umap_embedding)
        ]
        detail = "{:.3f} against {:.3f}; among 3,000 rows {:.3f} against {:.3f}".format(
            *recalls, *sample_recalls
        )
        yield Result(f"{name}: recall", recall_ratios[-1], "× UMAP", at_least=1.1, detail=detail)
        target = {0: 1, 1: 2, 2: 10, 3: 15}[
            int(np.searchsorted([15_000, 500_000, 10**6], len(rows), "right"))
        ]
        detail = f"{seconds:.2f} s against {umap_seconds:.2f}"
        yield Result(f"{name}: speed", umap_seconds / seconds, "× UMAP", at_least=target, detail=detail)
        detail = "{:.3f} against {:.3f}".format(*correlations)
        yield Result(
            f"{name}: long distances",
            1 + correlations[0] - correlations[1],
            "(1 + ours − UMAP's)",
            at_least=0.95,
            detail=detail,
        )
        if name == "300 groups":
            yield from _measure_cluster_separation(embedding, labels)
    yield Result(
        "geometric mean of the recalls", float(np.exp(np.mean(np.log(recall_ratios)))), "× UMAP", at_least=2
    )


def _measure_cluster_separation(embedding: np.ndarray, labels: np.ndarray) -> Iterator[Result]:
    order = np.argsort(labels, kind="stable")
    sample_indices = order[
        np.searchsorted(labels[order], np.unique(labels))[:, None] + np.arange(100)
    ].ravel()
    is_same_label = (
        labels[KDTree(embedding).query(embedding[sample_indices], 11)[1][:, 1:]]
        == labels[sample_indices, None]
    )
    yield Result("300 groups: mean accuracy over groups", float(is_same_label.mean()), "", at_least=0.99)
    cluster_labels = HDBSCAN(20, copy=True).fit_predict(embedding[sample_indices])
    yield Result(
        "300 groups: HDBSCAN on 100 rows of each",
        adjusted_rand_score(labels[sample_indices], cluster_labels),
        "ARI",
        detail=f"{cluster_labels.max() + 1} clusters",
    )


def benchmark_tsne(context: Context) -> Iterator[Result]:
    from openTSNE import TSNE

    for name, (rows, _) in _iter_datasets(context, 60_000):
        truth = NeighborGroundTruth(rows)
        recall, peer_recall = (
            truth.compute_recall(np.array(embedding))
            for embedding in (
                pf.LandmarkEmbedding().fit_transform(rows),
                TSNE(n_jobs=-1, random_state=0).fit(rows),
            )
        )
        yield Result(
            f"{name}: recall",
            recall / peer_recall,
            "× openTSNE",
            at_least=0.95,
            detail=f"{recall:.3f} against {peer_recall:.3f}",
        )


def benchmark_out_of_sample(context: Context) -> Iterator[Result]:
    """Transform a random seventh of the rows after the fit, and score their neighbors among the training rows."""
    for name, (rows, labels) in _iter_datasets(context, 60_000):
        if labels is None or len(rows) < 10_000:
            continue
        is_new = np.random.default_rng(2).random(len(rows)) < 1 / 7
        expected_indices, scores = faiss.knn(rows[is_new], rows[~is_new], 10)[1], []
        for estimator in (pf.LandmarkEmbedding(), _load_umap()()):
            train_embedding, test_embedding = (
                estimator.fit_transform(rows[~is_new]),
                estimator.transform(rows[is_new]),
            )
            accuracy = (
                KNeighborsClassifier(10)
                .fit(train_embedding, labels[~is_new])
                .score(test_embedding, labels[is_new])
            )
            scores.append(
                (
                    _compute_neighbor_recall(
                        expected_indices, KDTree(train_embedding).query(test_embedding, 10)[1]
                    ),
                    accuracy,
                )
            )
        for metric_name, score, peer_score in zip(("recall", "label accuracy"), *scores, strict=True):
            yield Result(
                f"{name}, later rows: {metric_name}",
                score / peer_score,
                "× UMAP",
                at_least=1,
                detail=f"{score:.3f} against {peer_score:.3f}",
            )


def benchmark_transform(context: Context) -> Iterator[Result]:
    """Time the single-threaded transform of a neighbor embedding against LLE with 4,096 and with equal landmarks."""
    cases = [("50 columns", generate_clusters(150_000).rows, generate_clusters(200_000, seed=1).rows)]
    if (images := load_fashion_mnist(np.s_[:])) is not None:
        cases.append(("784 columns", *np.split(images.rows.astype(np.float32), [60_000])))
    for name, rows, test_rows in cases:
        model = pf.LandmarkEmbedding().fit(rows).model_
        landmarks = model.landmarks.astype(np.float32)
        peer = LocallyLinearEmbedding(n_neighbors=12, random_state=0).fit(landmarks[:4096])
        with threadpool_limits(1):
            throughput = len(test_rows) / measure_min_seconds(partial(model.transform, test_rows))
            for n_landmarks, target in ((4096, None), (len(landmarks), 40)):
                # The peer's `transform` needs only landmarks and coordinates, so its hours-long fit is skipped.
                peer.nbrs_.fit(landmarks[:n_landmarks])
                peer.embedding_ = model.coordinates[:n_landmarks]
                peer_throughput = 2000 / measure_min_seconds(partial(peer.transform, test_rows[:2000]), 2)
                detail = f"{throughput:,.0f} rows/s against {peer_throughput:,.0f}"
                yield Result(
                    f"{name}, its {n_landmarks:,} landmarks",
                    throughput / peer_throughput,
                    "× scikit-learn",
                    at_least=target,
                    detail=detail,
                )


def benchmark_landmarks(context: Context) -> Iterator[Result]:
    """Measure transform throughput as a function of `n_landmarks`, with `method="eigenmaps"`."""
    rows, throughputs = generate_clusters(300_000).rows, []
    for n_landmarks in (2048, 16_000, 65_000):
        model = (
            pf.LandmarkEmbedding(method="eigenmaps", n_landmarks=n_landmarks, sampling="random")
            .fit(rows[:100_000])
            .model_
        )
        with threadpool_limits(1):
            throughputs.append(200_000 / measure_min_seconds(partial(model.transform, rows[100_000:])))
    detail = ", ".join(f"{throughput:,.0f}" for throughput in throughputs) + " rows/s"
    yield Result(
        "2,048 to 65,000 landmarks in 50 columns", throughputs[0] / throughputs[-1], "× slower", detail=detail
    )


def benchmark_zarr_to_zarr(context: Context) -> Iterator[Result]:
    n_rows, chunk_rows = 1_000_000 if context.quick else 10_000_000, 62_500
    path = context.scratch_directory / f"groups-{n_rows}.zarr"
    if not path.exists():
        array = zarr.create_array(
            path.with_suffix(".partial"),
            shape=(n_rows, 128),
            chunks=(chunk_rows, 128),
            dtype="float32",
            overwrite=True,
        )
        for seed, start in enumerate(range(0, n_rows, chunk_rows)):
            array[start : start + chunk_rows] = generate_clusters(chunk_rows, 128, seed=seed).rows
        path.with_suffix(".partial").rename(path)
    read_usage = run_python("-c", READ_SCRIPT, path)
    usage = run_embed(path, context.scratch_directory / "out.zarr")
    detail = f"{usage.seconds:.1f} s against {read_usage.seconds:.1f}"
    yield Result(
        f"{n_rows:,} × 128 in groups",
        usage.seconds / read_usage.seconds,
        "× one read",
        at_most=6,
        detail=detail,
    )
    yield Result("its peak memory", usage.peak_bytes / 1e9, "GB", at_most=1.5)


PARTS = (
    benchmark_umap,
    benchmark_tsne,
    benchmark_out_of_sample,
    benchmark_transform,
    benchmark_landmarks,
    benchmark_zarr_to_zarr,
)
