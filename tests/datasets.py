"""Small data sets with known structure, and metrics that are independent of the code under test."""

import numpy as np
from scipy.spatial import KDTree


def make_swiss_roll(n_rows=600, seed=1, height=10, noise=0.0):
    """Return a Swiss roll of shape (n_rows, 3), and its true coordinates (arc length, height)."""
    rng = np.random.default_rng(seed)
    t, h = rng.uniform(1.5 * np.pi, 4.5 * np.pi, n_rows), rng.uniform(0, height, n_rows)
    rows = np.column_stack([t * np.cos(t), h, t * np.sin(t)]) + noise * rng.standard_normal((n_rows, 3))
    return rows, np.column_stack([(t * np.sqrt(1 + t**2) + np.arcsinh(t)) / 2, h])


def make_s_curve(n_rows=300, seed=0, noise=0.0):
    """Return an S-curve of shape (n_rows, 3), and its true coordinates of shape (n_rows, 2)."""
    rng = np.random.default_rng(seed)
    t, h = rng.uniform(-1.5 * np.pi, 1.5 * np.pi, n_rows), rng.uniform(0, 2, n_rows)
    rows = np.column_stack([np.sin(t), h, np.sign(t) * (np.cos(t) - 1)]) + noise * rng.standard_normal(
        (n_rows, 3)
    )
    return rows, np.column_stack([t, h])


def make_overlapping_classes():
    """Return three overlapping Gaussian classes of 60 rows and 5 features, and their labels."""
    labels = np.repeat(np.arange(3), 60)
    return np.random.default_rng(0).standard_normal((180, 5)) + 1.5 * np.eye(5)[labels], labels


def compute_r2(embedding, targets):
    """Return the R² of each column of `targets` under an affine regression on `embedding`."""
    design = np.column_stack([embedding, np.ones(len(embedding))]).astype(float)
    residual = targets - design @ np.linalg.lstsq(design, targets)[0]
    return 1 - residual.var(axis=0) / targets.var(axis=0)


def compute_knn_recall(rows, embedding, n_neighbors=10):
    """Return the mean fraction of a row's nearest neighbors that are also its nearest in `embedding`."""
    input_neighbors, embedding_neighbors = (
        KDTree(points).query(points, n_neighbors + 1)[1][:, 1:] for points in (rows, embedding)
    )
    return (input_neighbors[:, :, None] == embedding_neighbors[:, None, :]).any(axis=2).mean()
