"""Benchmark inputs: synthetic Swiss rolls, and Fashion-MNIST if it is installed."""

import gzip
from pathlib import Path

import numpy as np
import zarr

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def generate_swiss_roll(
    n_rows: int, n_features: int = 3, noise: float = 0.05, seed: int = 0, dtype: type = np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """Return a Swiss roll rotated into `n_features` dimensions with Gaussian noise, and its intrinsic coordinates."""
    rng = np.random.default_rng(seed)
    angle, height = rng.uniform(1.5 * np.pi, 4.5 * np.pi, n_rows), rng.uniform(0, 21, n_rows)
    rows = np.column_stack([angle * np.cos(angle), height, angle * np.sin(angle)]).astype(dtype)
    if n_features > 3:
        rows = rows @ np.linalg.qr(np.random.default_rng(n_features).normal(size=(n_features, 3)))[
            0
        ].T.astype(dtype)
    rows += noise * rng.standard_normal(rows.shape, dtype=np.float32)
    arc_length = (angle * np.sqrt(1 + angle**2) + np.arcsinh(angle)) / 2
    return rows, np.column_stack([arc_length, height])


def create_roll_zarr(directory: Path, n_rows: int, n_features: int) -> Path:
    """Return the path of a cached float32 Swiss roll in zstd Zarr. Chunk i (about 32 MB) is generated with `seed=i`."""
    path = directory / f"roll-{n_rows}x{n_features}.zarr"
    if not path.exists():
        chunk_rows = min(n_rows, max(1, 8_000_000 // n_features))
        partial_path = path.with_suffix(".partial")
        array = zarr.create_array(
            partial_path,
            shape=(n_rows, n_features),
            chunks=(chunk_rows, n_features),
            dtype="float32",
            overwrite=True,
        )
        for seed, start in enumerate(range(0, n_rows, chunk_rows)):
            array[start : start + chunk_rows] = generate_swiss_roll(
                min(chunk_rows, n_rows - start), n_features, seed=seed
            )[0]
        partial_path.rename(path)
    return path


def load_fashion_mnist_images() -> np.ndarray | None:
    """Return the 70,000 × 784 uint8 images (Xiao, Rasul and Vollgraf 2017), or None if they are not installed."""
    if not FASHION_MNIST_DIRECTORY.exists():
        return None
    files = [FASHION_MNIST_DIRECTORY / f"{split}-images-idx3-ubyte.gz" for split in ("train", "t10k")]
    images = [np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=16) for file in files]
    return np.concatenate(images).reshape(-1, 784)


def compute_min_r2(embedding: np.ndarray, truth: np.ndarray) -> float:
    """Return the minimum R² over the columns of `truth`, each fitted as an affine function of `embedding`."""
    design = np.column_stack([embedding, np.ones(len(embedding))]).astype(np.float64)
    residual = truth - design @ np.linalg.lstsq(design, truth)[0]
    return float(np.min(1 - residual.var(axis=0) / truth.var(axis=0)))
