"""Clustering: agreement with known classes against UMAP with HDBSCAN, and time relative to the embed."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_mutual_info_score

import patchfold as pf
from scripts.benchmarks.datasets import DATASET_LOADERS
from scripts.benchmarks.harness import Context, Result, measure_min_seconds

#: HDBSCAN's `min_cluster_size` as a fraction of the row count. The first is close to that of UMAP's clustering guide.
_MIN_CLUSTER_FRACTIONS = (0.007, 0.002, 0.02)


def iter_clustering_datasets(context: Context) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Yield the name, rows and class labels of each available data set."""
    for name in (
        "digits",
        "text vectors",
        "Indian Pines",
        "Tennessee Eastman",
        *["Fashion-MNIST"] * (not context.quick),
    ):
        if (dataset := DATASET_LOADERS[name](context.data_directory)) is not None:
            labeled_selection = dataset.labels > 0 if name == "Indian Pines" else slice(None)
            yield name, dataset.rows[labeled_selection], dataset.labels[labeled_selection]
    if context.data_directory is None:
        return
    import anndata

    cell_data = anndata.read_h5ad(context.data_directory / "pbmc700.h5ad")
    yield "700 cells", cell_data.X, cell_data.obs["bulk_labels"].to_numpy(str)
    cell_data = anndata.read_h5ad(context.data_directory / "pbmc_counts.h5ad")
    yield "2,000 cells' counts", cell_data.X, cell_data.obs["cell_type"].to_numpy(str)


def compute_peer_clusters(context: Context, name: str, rows: Any) -> np.ndarray:
    """Return HDBSCAN labels of shape (n_fractions, n_rows), on a UMAP configured as in its clustering guide.

    The result is cached in the scratch directory.
    """
    path = context.scratch_directory / f"umap-hdbscan-{name}.npy"
    if not path.exists():
        import hdbscan
        import umap

        if hasattr(rows, "toarray"):  # counts, prepared as Scanpy does
            rows = np.log1p(rows.toarray() / np.asarray(rows.sum(axis=1)) * 1e4)
        if "cells" in name:
            rows = PCA(50, random_state=0).fit_transform(rows)
        embedding = umap.UMAP(30, min_dist=0, compatibility_layout=False).fit_transform(
            rows.astype(np.float32)
        )
        min_cluster_sizes = [max(int(fraction * len(embedding)), 10) for fraction in _MIN_CLUSTER_FRACTIONS]
        np.save(
            path,
            [
                hdbscan.HDBSCAN(min_cluster_size, min_samples=10).fit_predict(embedding)
                for min_cluster_size in min_cluster_sizes
            ],
        )
    return np.load(path)


def benchmark_agreement(context: Context) -> Iterator[Result]:
    for name, rows, classes in iter_clustering_datasets(context):
        peer_scores = [
            adjusted_mutual_info_score(classes, peer_labels)
            for peer_labels in compute_peer_clusters(context, name, rows)
        ]
        store = pf.embed(rows, context.scratch_directory / f"groups-{name}.zarr", overwrite=True)
        cluster_labels = store["group"][:]
        score = adjusted_mutual_info_score(classes, cluster_labels)
        detail = (
            f"{score:.3f} with {cluster_labels.max() + 1} groups, "
            f"against {max(peer_scores):.3f} at the peer's best of three "
            f"sizes ({peer_scores[0]:.3f} at the first). HDBSCAN on our map: {_score_hdbscan(store, classes):.3f}"
        )
        yield Result(
            f"{name}: AMI over UMAP + HDBSCAN's", score / max(peer_scores), "×", at_least=1, detail=detail
        )


def _score_hdbscan(store: pf.Store, classes: np.ndarray) -> float:
    """Return the adjusted mutual information of `classes` and HDBSCAN's clusters of the store's embedding."""
    import hdbscan

    min_cluster_size = max(int(_MIN_CLUSTER_FRACTIONS[0] * len(classes)), 10)
    return adjusted_mutual_info_score(
        classes, hdbscan.HDBSCAN(min_cluster_size, min_samples=10).fit_predict(store.embedding[:])
    )


def benchmark_cost(context: Context) -> Iterator[Result]:
    """Time `Store.groups` relative to `embed`, after the imports and the compilation."""
    for name, rows, classes in iter_clustering_datasets(context):
        path = context.scratch_directory / f"groups-{name}.zarr"
        if name == "digits":  # compiles and imports
            pf.embed(rows, path, overwrite=True).groups()
        start = time.perf_counter()
        store = pf.embed(rows, path, y=classes, overwrite=True)
        embed_seconds, clustering_seconds = (
            time.perf_counter() - start,
            measure_min_seconds(store.groups, repeats=1),
        )
        detail = f"{clustering_seconds:.3f} s against {embed_seconds:.2f} s"
        yield Result(
            f"{name}: groups over embed", clustering_seconds / embed_seconds, "×", at_most=0.1, detail=detail
        )


PARTS = (benchmark_agreement, benchmark_cost)
