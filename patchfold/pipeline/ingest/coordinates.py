"""Comparison of a model's output with stored coordinates."""

import numpy as np

from patchfold.landmark.model import Model


def matches_embedding(model: Model, rows: np.ndarray, stored_embedding: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` that `model` transforms to their `stored_embedding`, up to rounding errors."""
    embedding = model.transform_block(rows, with_novelty=False).embedding
    tolerance = 1e-4 * model.coordinates.std()
    return np.isclose(embedding, stored_embedding, 1e-5, tolerance, equal_nan=True).all(axis=1)
