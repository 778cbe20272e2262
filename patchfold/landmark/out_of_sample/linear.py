"""The linear out-of-sample mapper."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout, OutOfSampleMapper
from patchfold.landmark.neighbors import Neighborhoods

_BLOCK_VALUES = 1 << 16


@dataclass(frozen=True)
class LinearMapper(OutOfSampleMapper, kind="projection"):
    """y = (x − origin) · matrix."""

    origin: np.ndarray
    matrix: np.ndarray

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods | None = None) -> np.ndarray:
        return apply_linear_model(rows, self.matrix, -self.origin @ self.matrix)


def apply_linear_model(
    rows: np.ndarray,
    matrix: np.ndarray,
    offset: np.ndarray | float,
    basis: Callable[[np.ndarray], np.ndarray] = lambda rows: rows,
) -> np.ndarray:
    """Return `basis(rows) @ matrix + offset` in cache-sized blocks, in float64 to hide batch-dependent rounding."""
    out = np.empty((len(rows), matrix.shape[1]), np.float32)
    block_size = max(64, _BLOCK_VALUES // len(matrix) // 64 * 64)
    for start in range(0, len(rows), block_size):
        block = slice(start, start + block_size)
        out[block] = basis(rows[block]).astype(np.float64, copy=False) @ matrix + offset
    return out


def build_linear_mapper(graph: LandmarkGraph, layout: Layout) -> LinearMapper:
    """Fit the least-squares regression of the coordinates on the centered landmarks."""
    mean = graph.landmarks.mean(axis=0)
    return LinearMapper(mean, np.linalg.lstsq(graph.landmarks - mean, layout.coordinates, rcond=1e-6)[0])
