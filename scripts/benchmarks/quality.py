"""Embedding quality of the default method, against true coordinates and against PCA and scikit-learn's LLE."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import scale

import patchfold as pf
from scripts.benchmarks.harness import Context, Result, measure_min_seconds
from scripts.benchmarks.inputs import compute_min_r2, load_fashion_mnist_images
from scripts.benchmarks.manifolds import SHAPES
from tests.datasets import make_swiss_roll as small_roll


def compute_exact_knn_recall(rows: np.ndarray, embedding: np.ndarray) -> float:
    """Return the mean fraction of each row's 10 nearest neighbors that `embedding` preserves."""
    input_neighbors, embedding_neighbors = (
        NearestNeighbors(n_neighbors=10).fit(points).kneighbors()[1] for points in (rows, embedding)
    )
    return float((input_neighbors[:, :, None] == embedding_neighbors[:, None, :]).any(axis=2).mean())


def iter_real_datasets(data_directory: Path | None) -> Iterator[tuple[str, np.ndarray]]:
    yield "digits", datasets.load_digits().data
    for name in ("china", "flower"):
        patches = extract_patches_2d(datasets.load_sample_image(f"{name}.jpg"), (5, 5))
        yield f"{name} patches", patches.reshape(len(patches), -1)
    if (images := load_fashion_mnist_images()) is not None:
        yield "Fashion-MNIST", images
    if data_directory is not None:
        import anndata

        yield "Indian Pines", np.load(data_directory / "indian_pines.npz")["cube"].reshape(-1, 200)
        pixels = np.load(data_directory / "landsat.npz")["cube"].reshape(-1, 3)
        yield "Landsat", pixels[pixels.all(axis=1)]
        yield "Tennessee Eastman", np.load(data_directory / "tennessee_eastman.npz")["test"].reshape(-1, 52)
        yield "PBMC", np.asarray(anndata.read_h5ad(data_directory / "pbmc700.h5ad").X)


def benchmark_shapes(context: Context) -> Iterator[Result]:
    seeds = range(11, 12 if context.quick else 14)
    for name, (generate, target) in SHAPES.items():
        scores = []
        for seed in seeds:
            rows, truth, component_labels = generate(120_000, seed)
            estimator = pf.LandmarkEmbedding(truth.shape[1], random_state=seed)
            embedding = estimator.fit_transform(rows)
            scores += [
                compute_min_r2(embedding[component_labels == i], truth[component_labels == i])
                for i in range(component_labels.max() + 1)
            ]
        yield Result(
            name, min(scores), "R²", at_least=target, detail=f"worst axis, piece and seed of {len(seeds)}"
        )


def benchmark_small(context: Context) -> Iterator[Result]:
    rolls = [small_roll(seed=seed)[0] for seed in range(1, 6)]
    recalls = [compute_exact_knn_recall(rows, pf.LandmarkEmbedding().fit_transform(rows)) for rows in rolls]
    yield Result("600-row roll", min(recalls), "keep ratio", at_least=0.99, detail="worst of five seeds")
    rows = small_roll(1000)[0]
    yield Result(
        "fit of 1,000 rows", measure_min_seconds(lambda: pf.LandmarkEmbedding().fit(rows)), "s", at_most=0.5
    )


def benchmark_real(context: Context) -> Iterator[Result]:
    recall_ratios = []
    for name, rows in iter_real_datasets(context.data_directory):
        rng = np.random.default_rng(5)
        test_indices, train_indices = (rng.permutation(len(rows))[:row_count] for row_count in (3000, 2000))
        standardized = scale(rows.astype(np.float64))
        peers = {
            "PCA": PCA(2, random_state=0).fit(standardized),
            "LLE": LocallyLinearEmbedding(n_neighbors=12, eigen_solver="dense").fit(
                standardized[train_indices]
            ),
        }
        peer_recalls = {
            peer_name: compute_exact_knn_recall(
                standardized[test_indices], estimator.transform(standardized[test_indices])
            )
            for peer_name, estimator in peers.items()
        }
        recall = compute_exact_knn_recall(
            standardized[test_indices],
            pf.LandmarkEmbedding(scale="standard").fit_transform(rows)[test_indices],
        )
        best_peer_recall = max(peer_recalls.values())
        recall_ratios.append(recall / best_peer_recall)
        detail = f"keep ratio {recall:.3f}; PCA {peer_recalls['PCA']:.3f}, LLE {peer_recalls['LLE']:.3f}"
        yield Result(
            name,
            recall_ratios[-1],
            "× the better peer",
            at_least=round(1 - 0.01 / best_peer_recall, 3),
            detail=detail,
        )
    yield Result(
        "geometric mean", float(np.exp(np.mean(np.log(recall_ratios)))), "× the better peer", at_least=1.25
    )


PARTS = (benchmark_shapes, benchmark_small, benchmark_real)
