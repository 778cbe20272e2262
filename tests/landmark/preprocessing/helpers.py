"""Data sets and helpers for the preprocessing tests."""

import numpy as np
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from patchfold.landmark.fit import sample_rows
from patchfold.landmark.preprocessing.fit_scaling import fit_scaling
from patchfold.landmark.settings import Settings


def fit_test_scaling(rows, **settings):
    settings = Settings(**settings)
    return fit_scaling(sample_rows(rows, settings), settings.preprocessing)


def compute_knn_accuracy(points, labels):
    return cross_val_score(KNeighborsClassifier(10), points, labels, cv=3).mean()


def make_clusters(n_rows=600, n_features=20, n_clusters=5, separation=2.0, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, n_clusters, n_rows)
    return separation * rng.normal(size=(n_clusters, n_features))[labels] + rng.normal(
        size=(n_rows, n_features)
    ), labels


def make_cell_counts(n_rows=600, n_genes=600, seed=0):
    """Return raw counts and labels of five cell types with widely varying sequencing depth."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 5, n_rows)
    expression_rates = rng.lognormal(0, 2, n_genes) * np.exp(
        rng.normal(size=(5, n_genes)) * (rng.random((5, n_genes)) < 0.3)
    )
    return rng.poisson(
        (expression_rates / expression_rates.sum(axis=1, keepdims=True))[labels]
        * rng.lognormal(6.5, 0.7, (n_rows, 1))
    ), labels


def add_missing_values(rows, fraction=0.05):
    return np.where(np.random.default_rng(1).random(rows.shape) < fraction, np.nan, rows)
