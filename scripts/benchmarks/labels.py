"""Label prediction for new rows, against scikit-learn's 10-NN classifier on the same scaled rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

import patchfold as pf
from scripts.benchmarks.datasets import DATASET_LOADERS, LabeledDataset, generate_clusters
from scripts.benchmarks.defaults import iter_labeled_datasets, load_single_cell_dataset
from scripts.benchmarks.harness import Context, Result, measure_min_seconds
from scripts.benchmarks.inputs import generate_swiss_roll


def benchmark_accuracy(context: Context) -> Iterator[Result]:
    for name, (rows, labels) in iter_labeled_datasets(
        context.data_directory, 4000 if context.quick else 60_000
    ):
        is_new = np.random.default_rng(1).random(len(rows)) < min(0.3, 5000 / len(rows))
        for method in ("auto", "lle"):
            model = pf.LandmarkEmbedding(method=method).fit(rows[~is_new], labels[~is_new]).model_
            scaled = model.scaling.apply(rows).rows
            peer = KNeighborsClassifier(10).fit(scaled[~is_new], labels[~is_new])
            accuracy, peer_accuracy = (
                np.mean(model.predict(rows[is_new]) == labels[is_new]),
                peer.score(scaled[is_new], labels[is_new]),
            )
            detail = f"{accuracy:.3f}; peer {peer_accuracy:.3f}; {len(model.coordinates):,} landmarks"
            yield Result(
                f"{name}, {method}", peer_accuracy - accuracy, "accuracy lost", at_most=0.02, detail=detail
            )


def benchmark_transfer(context: Context) -> Iterator[Result]:
    if context.data_directory is not None:
        rows, labels = load_single_cell_dataset(context.data_directory, "pbmc_counts.h5ad", "cell_type")
        is_control = load_single_cell_dataset(context.data_directory, "pbmc_counts.h5ad", "batch").labels == 0
        model = pf.LandmarkEmbedding().fit(rows[is_control], labels[is_control]).model_
        accuracy = np.mean(model.predict(rows[~is_control]) == labels[~is_control])
        yield Result("control cells to stimulated ones", accuracy, "accuracy", at_least=0.85)


def benchmark_time(context: Context) -> Iterator[Result]:
    n_rows = 20_000 if context.quick else 300_000
    rows, truth = generate_swiss_roll(10 * n_rows)
    cases = {
        "roll": LabeledDataset(rows, (truth[:, 0] // 10).astype(int)),
        "300 groups": generate_clusters(n_rows),
    }
    if (
        images := DATASET_LOADERS["Fashion-MNIST, 5,000" if context.quick else "Fashion-MNIST"](None)
    ) is not None:
        cases["Fashion-MNIST"] = images
    for name, (rows, labels) in cases.items():
        model = pf.LandmarkEmbedding().fit(rows[::2], labels[::2].astype(str)).model_
        unlabeled_seconds, labeled_seconds = (
            measure_min_seconds(
                lambda timed_model=timed_model, rows=rows: timed_model.transform_block(rows[1::2]), 5
            )
            for timed_model in (replace(model, classifier=None), model)
        )
        yield Result(
            f"placing with labels, {name}",
            labeled_seconds / unlabeled_seconds,
            "× without",
            at_most=1.2,
            detail=f"{unlabeled_seconds:.3f} s without",
        )


PARTS = (benchmark_accuracy, benchmark_transfer, benchmark_time)
