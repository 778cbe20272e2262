"""Default preprocessing: `scale="auto"`, imputation of missing values, and normalization of raw counts."""

import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import patchfold as pf
from patchfold.landmark.preprocessing.count_selection import select_normalization
from scripts.benchmarks.datasets import DATASET_LOADERS, LabeledDataset, generate_clusters
from scripts.benchmarks.harness import Context, Result, measure_min_seconds
from scripts.benchmarks.inputs import compute_min_r2, generate_swiss_roll


def load_single_cell_dataset(
    data_directory: Path,
    file_name: str,
    label_column: str,
    get_matrix: Callable[[Any], Any] = lambda data: data.X,
) -> LabeledDataset:
    import anndata

    data = anndata.read_h5ad(data_directory / file_name)
    return LabeledDataset(get_matrix(data), data.obs[label_column].cat.codes.to_numpy())


def subsample_dataset(dataset: LabeledDataset, max_row_count: int) -> LabeledDataset:
    row_indices = np.sort(np.random.default_rng(0).permutation(dataset.rows.shape[0])[:max_row_count])
    return LabeledDataset(dataset.rows[row_indices], dataset.labels[row_indices])


def iter_labeled_datasets(
    data_directory: Path | None, max_row_count: int
) -> Iterator[tuple[str, LabeledDataset]]:
    for name in ("wine", "breast_cancer", "digits"):
        yield name.replace("_", " "), LabeledDataset(*getattr(datasets, f"load_{name}")(return_X_y=True))
    if (images := DATASET_LOADERS["Fashion-MNIST"](data_directory)) is not None:
        yield "Fashion-MNIST", subsample_dataset(images, max_row_count)
    if data_directory is None:
        return
    import pandas as pd

    yield "text vectors", subsample_dataset(DATASET_LOADERS["text vectors"](data_directory), max_row_count)
    table = pd.read_parquet(data_directory / "package_texts.parquet", columns=["text", "section"])
    for name, vectorizer_class in (("word counts", CountVectorizer), ("TF-IDF", TfidfVectorizer)):
        term_matrix = vectorizer_class(max_features=2000).fit_transform(table["text"]).astype(np.float32)
        yield (
            name,
            subsample_dataset(
                LabeledDataset(term_matrix.toarray(), pd.factorize(table["section"])[0]), max_row_count
            ),
        )
    rows, labels = DATASET_LOADERS["Indian Pines"](data_directory)
    yield (
        "Indian Pines",
        subsample_dataset(LabeledDataset(rows[labels > 0], labels[labels > 0]), max_row_count),
    )
    process_data = np.load(data_directory / "tennessee_eastman.npz")
    yield (
        "Tennessee Eastman",
        subsample_dataset(LabeledDataset(process_data["test"], process_data["fault"]), max_row_count),
    )
    yield (
        "cells, logged",
        load_single_cell_dataset(
            data_directory, "pbmc700.h5ad", "bulk_labels", lambda data: data.raw.X.toarray()
        ),
    )
    project_pca = PCA(50, random_state=0).fit_transform
    yield (
        "cells, 50 components",
        load_single_cell_dataset(
            data_directory, "pbmc700.h5ad", "bulk_labels", lambda data: project_pca(data.X)
        ),
    )


def compute_knn_accuracy(rows: Any, labels: np.ndarray, **settings: Any) -> float:
    """Return the 5-fold accuracy of a 10-NN classifier on the embedding. Rows with NaN coordinates count as errors."""
    embedding = pf.LandmarkEmbedding(**settings).fit_transform(rows)
    is_embedded, folds = np.isfinite(embedding[:, 0]), KFold(5, shuffle=True, random_state=0)
    scores = cross_val_score(KNeighborsClassifier(10), embedding[is_embedded], labels[is_embedded], cv=folds)
    return float(scores.mean() * is_embedded.mean())


def insert_missing_values(rows: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(rows.shape, np.float32) < 0.05, np.float32(np.nan), rows)


def benchmark_scale(context: Context) -> Iterator[Result]:
    for name, dataset in iter_labeled_datasets(context.data_directory, 3000 if context.quick else 20_000):
        auto, standard, center = (
            compute_knn_accuracy(*dataset, scale=scale) for scale in ("auto", "standard", "center")
        )
        detail = f"auto {auto:.3f}, standard {standard:.3f}, center {center:.3f}"
        yield Result(
            f"auto, {name}", max(standard, center) - auto, "accuracy lost", at_most=0.02, detail=detail
        )
    rows, truth = generate_swiss_roll(30_000 if context.quick else 200_000, 128)
    yield Result(
        "roll in 128 columns",
        compute_min_r2(pf.LandmarkEmbedding().fit_transform(rows), truth),
        "R²",
        at_least=0.995,
    )


def benchmark_imputation(context: Context) -> Iterator[Result]:
    for name, (rows, labels) in iter_labeled_datasets(
        context.data_directory, 3000 if context.quick else 20_000
    ):
        complete_accuracy, incomplete_accuracy = (
            compute_knn_accuracy(rows, labels),
            compute_knn_accuracy(insert_missing_values(rows), labels),
        )
        detail = f"{incomplete_accuracy:.3f}; complete {complete_accuracy:.3f}"
        yield Result(
            f"5% missing, {name}",
            complete_accuracy - incomplete_accuracy,
            "accuracy lost",
            at_most=0.02,
            detail=detail,
        )


def benchmark_imputation_time(context: Context) -> Iterator[Result]:
    n_rows = 20_000 if context.quick else 1_000_000
    cases = {
        "roll in 16 columns": generate_swiss_roll(n_rows * 5, 16)[0],
        "300 groups": generate_clusters(n_rows).rows,
    }
    if (images := DATASET_LOADERS["Fashion-MNIST"](None)) is not None:
        cases["Fashion-MNIST"] = images.rows[: n_rows // 2].astype(np.float32)
    for name, rows in cases.items():
        complete_seconds, incomplete_seconds = (
            measure_min_seconds(lambda input_rows=input_rows: pf.LandmarkEmbedding().fit(input_rows), 2)
            for input_rows in (rows, insert_missing_values(rows))
        )
        detail = f"{incomplete_seconds:.2f} s; complete {complete_seconds:.2f} s; {len(rows):,} rows"
        yield Result(
            f"time with 5% missing, {name}",
            incomplete_seconds / complete_seconds,
            "× complete rows'",
            at_most=3,
            detail=detail,
        )


def benchmark_counts(context: Context) -> Iterator[Result]:
    if context.data_directory is not None:
        dataset = load_single_cell_dataset(context.data_directory, "pbmc_counts.h5ad", "cell_type")
        scores = [compute_knn_accuracy(*dataset, random_state=seed) for seed in range(3)]
        yield Result(
            "raw counts of 2,000 cells", np.mean(scores), "accuracy", at_least=0.93, detail="mean of 3 seeds"
        )


def benchmark_selection_time(context: Context) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    for n_rows, n_features in ((600, 1500), (3000, 2000), (20_000, 48)):
        profiles = rng.lognormal(-1, 1.5, n_features) * rng.lognormal(0, 0.5, (8, n_features))
        rates = profiles[rng.integers(0, 8, n_rows)] * rng.lognormal(0, 0.7, (n_rows, 1))
        rows = rng.poisson(rates).astype(np.float32)
        fit_seconds = measure_min_seconds(partial(pf.LandmarkEmbedding().fit, rows))
        seconds = measure_min_seconds(partial(select_normalization, rows))
        yield Result(
            f"selecting the normalization, {n_rows:,} × {n_features:,}",
            seconds / (fit_seconds - seconds),
            "× the rest of the fit",
            at_most=0.1,
            detail=f"{seconds:.3f} s of {fit_seconds:.2f} s",
        )


def benchmark_incomplete_tables(context: Context) -> Iterator[Result]:
    if context.data_directory is None:
        return
    lost_fractions = []
    with zipfile.ZipFile(context.data_directory / "r_tables.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".csv") and "/" in name)
        for index, name in enumerate(names[:: 8 if context.quick else 1]):
            path = archive.extract(name, context.scratch_directory)
            store = pf.embed(path, context.scratch_directory / f"table-{index}.zarr", method="pca")
            is_half_complete = store["missing"][:] <= store.model.n_features / 2
            lost_fractions.append(np.isnan(store.embedding[:][is_half_complete, 0]).mean())
    yield Result(
        "tables that lose over 1% of their half-complete rows",
        float(np.mean(np.array(lost_fractions) > 0.01)),
        "of tables",
        at_most=0.02,
        detail=f"{len(lost_fractions)} tables",
    )


PARTS = (
    benchmark_scale,
    benchmark_imputation,
    benchmark_imputation_time,
    benchmark_counts,
    benchmark_selection_time,
    benchmark_incomplete_tables,
)
