"""Data sets without an isometric low-dimensional embedding: real data if available, and synthetic clusters."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from scripts.benchmarks.inputs import FASHION_MNIST_DIRECTORY, load_fashion_mnist_images


class LabeledDataset(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray | None = None


def generate_clusters(
    n_rows: int, n_features: int = 50, n_clusters: int = 300, seed: int = 0
) -> LabeledDataset:
    """Return Gaussian clusters with 8 high-variance axes each, of about 180 to 300,000 rows per million."""
    rng = np.random.default_rng(0)
    weights = np.arange(1, n_clusters + 1) ** -1.3
    centroids, axes = (
        3 * rng.normal(size=(n_clusters, n_features)),
        rng.normal(size=(n_clusters, 8, n_features)) / np.sqrt(8),
    )
    rng = np.random.default_rng(seed + 1)
    labels = rng.choice(n_clusters, n_rows, p=weights / weights.sum())
    rows = 0.3 * rng.standard_normal((n_rows, n_features), np.float32)
    for label in range(n_clusters):
        member_indices = np.flatnonzero(labels == label)
        rows[member_indices] += centroids[label] + rng.standard_normal((len(member_indices), 8)) @ axes[label]
    return LabeledDataset(rows, labels)


def extract_patches(image: np.ndarray, patch_size: int) -> np.ndarray:
    windows = sliding_window_view(image, (patch_size, patch_size), axis=(0, 1))
    return windows.reshape(-1, image.shape[2] * patch_size**2)


def _load_photograph_patches(data_directory: Path | None) -> LabeledDataset:
    from sklearn.datasets import load_sample_images

    rows = np.concatenate([extract_patches(image, 5) for image in load_sample_images().images])
    return LabeledDataset(rows[np.random.default_rng(0).permutation(len(rows))[:500_000]])


def _load_digits(data_directory: Path | None) -> LabeledDataset:
    from sklearn.datasets import load_digits

    return LabeledDataset(*load_digits(return_X_y=True))


def load_fashion_mnist(row_slice: slice) -> LabeledDataset | None:
    if (rows := load_fashion_mnist_images()) is None:
        return None
    files = [FASHION_MNIST_DIRECTORY / f"{name}-labels-idx1-ubyte.gz" for name in ("train", "t10k")]
    labels = [np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=8) for file in files]
    return LabeledDataset(rows[row_slice], np.concatenate(labels)[row_slice])


def _load_text_vectors(data_directory: Path) -> LabeledDataset:
    import pandas as pd

    table = pd.read_parquet(data_directory / "package_texts.parquet")
    return LabeledDataset(np.stack(table["embedding"]), pd.factorize(table["section"])[0])


def _load_indian_pines(data_directory: Path) -> LabeledDataset:
    scene = np.load(data_directory / "indian_pines.npz")
    return LabeledDataset(scene["cube"].reshape(-1, 200), scene["labels"].ravel())


def _load_landsat_patches(data_directory: Path) -> LabeledDataset:
    rows = extract_patches(np.load(data_directory / "landsat.npz")["cube"], 3)
    rows = np.unique(rows[(rows > 0).all(axis=1)], axis=0)
    return LabeledDataset(rows[np.random.default_rng(0).permutation(len(rows))[:40_000]])


def _load_tennessee_eastman(data_directory: Path) -> LabeledDataset:
    dataset = np.load(data_directory / "tennessee_eastman.npz")
    rows = dataset["test"]
    return LabeledDataset((rows - rows.mean(axis=0)) / rows.std(axis=0), dataset["fault"])


def _require_data_directory(
    load: Callable[[Path], LabeledDataset],
) -> Callable[[Path | None], LabeledDataset | None]:
    """Wrap `load` so that it returns None when there is no data directory."""
    return lambda data_directory: None if data_directory is None else load(data_directory)


#: The last data set is held out: no constant was tuned on it.
DATASET_LOADERS: dict[str, Callable[[Path | None], LabeledDataset | None]] = {
    "digits": _load_digits,
    "Fashion-MNIST, 5,000": lambda _: load_fashion_mnist(slice(60_000, 65_000)),
    "text vectors": _require_data_directory(_load_text_vectors),
    "Indian Pines": _require_data_directory(_load_indian_pines),
    "Fashion-MNIST": lambda _: load_fashion_mnist(slice(60_000)),
    "photograph patches": _load_photograph_patches,
    "300 groups": lambda _: generate_clusters(1_000_000),
    "Tennessee Eastman": _require_data_directory(_load_tennessee_eastman),
    "Landsat patches": _require_data_directory(_load_landsat_patches),
}
