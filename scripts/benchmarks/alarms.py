"""Detection and false-positive rates of novelty alarms, and embedding quality after many incremental updates."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import patchfold as pf
from patchfold.landmark.selection.quality import compute_knn_recall
from scripts.benchmarks.harness import Context, Result

_NEW_SECTIONS = ("hamradio", "fonts", "electronics")


def create_store(context: Context, rows: object) -> pf.Store:
    path = context.scratch_directory / "alarms.zarr"
    shutil.rmtree(path, ignore_errors=True)
    return pf.embed(rows, path)


def get_size_megabytes(store: pf.Store, subdirectory: str) -> float:
    return (
        sum(file.stat().st_size for file in Path(store.path, subdirectory).rglob("*") if file.is_file()) / 1e6
    )


def _fit_estimator(rows: np.ndarray) -> pf.LandmarkEmbedding:
    return pf.LandmarkEmbedding().fit(rows)


def benchmark_contamination(context: Context) -> Iterator[Result]:
    """Compare the detection rate after a fit on contaminated rows with the rate after a fit on clean rows."""
    rng = np.random.default_rng(0)

    def generate_sensor_rows(n_rows: int, shift: float = 0) -> np.ndarray:
        u, v = rng.random((2, n_rows))
        rows = np.c_[u, v, u + v, u * v, u - v] + 0.01 * rng.normal(size=(n_rows, 5))
        return rows + np.array([0, 0, shift * rows[:, 2].std(), 0, 0])

    def add_spikes(rows: np.ndarray) -> np.ndarray:
        return rows + (rng.random(rows.shape) < 0.003) * 100 * rng.normal(size=rows.shape) * rows.std(axis=0)

    def add_rare_flags(rows: np.ndarray) -> np.ndarray:
        return np.c_[rows, rng.random((len(rows), 40)) < 0.0005]

    cases = {
        "5 sensors, one off by 0.2 to 10 deviations": (
            generate_sensor_rows(20_000),
            np.vstack([generate_sensor_rows(500, shift) for shift in (0.2, 0.5, 2, 10)]),
        )
    }
    if context.data_directory is not None:
        dataset = np.load(context.data_directory / "tennessee_eastman.npz")
        cases["Tennessee Eastman's faults"] = dataset["train"], dataset["test"][dataset["fault"] > 0]
    for name, (train_rows, test_rows) in cases.items():
        clean_rate = np.mean(_fit_estimator(train_rows).novelty(test_rows) > 1)
        for contamination, contaminated_train_rows, contaminated_test_rows in (
            ("spikes in 0.3% of cells", add_spikes(train_rows), test_rows),
            ("40 rare flags", add_rare_flags(train_rows), add_rare_flags(test_rows)),
        ):
            detection_rate = np.mean(
                _fit_estimator(contaminated_train_rows).novelty(contaminated_test_rows) > 1
            )
            yield Result(
                f"{name}, with {contamination}",
                detection_rate / clean_rate,
                "× a clean fit's detections",
                at_least=0.9,
                detail=f"{detection_rate:.1%} against {clean_rate:.1%}",
            )


def benchmark_groups(context: Context) -> Iterator[Result]:
    """Measure the detection of classes that are absent from the training rows."""
    rows, digits = load_digits(return_X_y=True)
    train_indices, test_indices = np.split(np.random.default_rng(0).permutation(len(rows)), [1200])
    novel_fractions = []
    for digit in range(10):
        result = create_store(context, rows[train_indices[digits[train_indices] != digit]]).append(
            rows[test_indices]
        )
        is_novel = (result.novelty > 1) | result.in_new_group
        novel_fractions.append(
            [is_novel[(digits[test_indices] == digit) == is_new].mean() for is_new in (True, False)]
        )
    detection_percentages, false_positive_percentages = 100 * np.transpose(novel_fractions)
    detail = (
        f"the worst digit {detection_percentages.min():.0f}%; "
        f"{false_positive_percentages.mean():.1f}% of the other rows"
    )
    yield Result(
        "an unseen digit among known ones",
        detection_percentages.mean(),
        "% novel",
        at_least=50,
        detail=detail,
    )
    if context.data_directory is None:
        return
    import pandas as pd

    second_week = pd.read_parquet(context.data_directory / "package_texts_week2.parquet")
    train_rows = np.stack(pd.read_parquet(context.data_directory / "package_texts.parquet")["embedding"])
    store, test_rows, is_new = (
        create_store(context, train_rows),
        np.stack(second_week["embedding"]),
        second_week["section"].isin(_NEW_SECTIONS).to_numpy(),
    )
    result = store.append(test_rows)
    is_novel = (result.novelty > 1) | result.in_new_group
    yield Result(
        "texts from new sections", result.in_new_group[is_new].sum(), "of 300 in a new group", at_least=150
    )
    yield Result("the week's other texts", 100 * is_novel[~is_new].mean(), "% novel", at_most=3)
    store = create_store(context, train_rows)
    fraction_before = store.append(test_rows[::2]).novel_fraction
    store.update()
    fraction_after = store.append(test_rows[1::2]).novel_fraction
    yield Result(
        "half of the week, once the other is learned",
        100 * fraction_after,
        "% novel",
        detail=f"{fraction_before:.1%} before",
    )


def benchmark_splits(context: Context) -> Iterator[Result]:
    """Measure the maximum false-positive rate over random train/test splits of one data set."""
    if context.data_directory is None:
        return
    import anndata

    small_dataset, large_dataset = (
        anndata.read_h5ad(context.data_directory / f"{name}.h5ad") for name in ("pbmc700", "pbmc_counts")
    )
    for name, rows, split_count in (
        ("700 scaled cells", small_dataset.X, 10),
        ("700 sparse cells", small_dataset.raw.X, 10),
        ("2,000 cells' counts", large_dataset.X, 3),
    ):
        novel_percentages = []
        for seed in range(split_count):
            train_indices, test_indices = np.array_split(
                np.random.default_rng(seed).permutation(rows.shape[0]), 2
            )
            novel_percentages.append(
                100 * create_store(context, rows[train_indices]).append(rows[test_indices]).novel_fraction
            )
        detail = f"mean {np.mean(novel_percentages):.1f}% over {split_count} splits"
        yield Result(
            f"half of {name}, after the other half",
            max(novel_percentages),
            "% novel at worst",
            at_most=3,
            detail=detail,
        )


def benchmark_drift(context: Context) -> Iterator[Result]:
    """Append and update while a noisy 2-D manifold in 20 features shifts by a tenth of its length per cycle."""
    rng, cycle_count = np.random.default_rng(0), 60 if context.quick else 200
    basis = np.linalg.qr(rng.normal(size=(20, 3)))[0].T

    def sample_manifold(cycle: int, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        u, v = rng.random(n_rows) + cycle / 10, rng.random(n_rows)
        return np.c_[u, v, 0.2 * np.sin(2 * u)] @ basis + 0.01 * rng.normal(size=(n_rows, 20)), np.c_[u, v]

    store, update_seconds = create_store(context, sample_manifold(0, 20_000)[0]), []
    stored_embeddings = [store.embedding[:]]
    for cycle in range(1, cycle_count + 1):
        stored_embeddings.append(store.append(sample_manifold(cycle, 2000)[0]).embedding)
        start = time.process_time()
        if store.update().changed:
            update_seconds.append(time.process_time() - start)
    refitted, (rows, truth) = (
        _fit_estimator(sample_manifold(cycle_count, 20_000)[0]),
        sample_manifold(cycle_count, 1000),
    )
    recall, refit_recall = (
        compute_knn_recall(truth, store.model.transform(rows)),
        compute_knn_recall(truth, refitted.transform(rows)),
    )
    detail = f"{recall:.2f} against {refit_recall:.2f}"
    yield Result(
        f"the newest region after {cycle_count} cycles",
        recall / refit_recall,
        "× a fresh fit's keep ratio",
        at_least=0.9,
        detail=detail,
    )
    n_landmarks, refit_n_landmarks = len(store.model.coordinates), len(refitted.model_.coordinates)
    yield Result(
        "its landmarks",
        n_landmarks / refit_n_landmarks,
        "× a fresh fit's of that region",
        at_most=3,
        detail=f"{n_landmarks:,} against {refit_n_landmarks:,}",
    )
    yield Result(
        "stored rows that moved",
        np.any(store.embedding[:] != np.vstack(stored_embeddings), axis=1).sum(),
        "rows",
        at_most=0,
    )
    detail = f"{len(update_seconds) + 1} versions; the embedding has {get_size_megabytes(store, 'embedding'):.1f} MB"
    yield Result("all model versions", get_size_megabytes(store, "models"), "MB", detail=detail)
    early_seconds, late_seconds = np.median(update_seconds[2:12]), np.median(update_seconds[-10:])
    yield Result(
        "the last updates' time",
        late_seconds / early_seconds,
        "× the first ones'",
        at_most=1.5,
        detail=f"{late_seconds:.2f} CPU-seconds",
    )


def benchmark_classes(context: Context) -> Iterator[Result]:
    """Fit 8 Gaussian classes in 10 features, then add 32 classes with one `partial_fit` call each."""
    rng = np.random.default_rng(0)
    centroids = 2 * rng.normal(size=(40, 10))

    def sample_rows(labels: np.ndarray) -> np.ndarray:
        return centroids[labels] + rng.normal(size=(len(labels), 10))

    estimator = _fit_estimator(sample_rows(np.arange(20_000) % 8))
    for label in range(8, 40):
        estimator.partial_fit(sample_rows(np.full(1000, label)))
    rows = sample_rows(labels := rng.integers(40, size=20_000))
    accuracy, refit_accuracy = (
        KNeighborsClassifier().fit(embedding[::2], labels[::2]).score(embedding[1::2], labels[1::2])
        for embedding in (estimator.transform(rows), _fit_estimator(rows).embedding_)
    )
    yield Result(
        "40 classes, 32 of them learned by updates",
        accuracy,
        "5-neighbour accuracy",
        at_least=0.93,
        detail=f"{refit_accuracy:.2f} in a fresh fit",
    )


PARTS = (benchmark_contamination, benchmark_groups, benchmark_splits, benchmark_drift, benchmark_classes)
