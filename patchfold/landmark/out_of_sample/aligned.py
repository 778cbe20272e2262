"""A mapper composed with a transform into another embedding's coordinate system."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from patchfold.landmark.graph.layout import OutOfSampleMapper
from patchfold.landmark.neighbors import Neighborhoods, NeighborIndex
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.numerics.serialization import Stored


@dataclass(frozen=True)
class AffineTransform(Stored, kind="affine"):
    """y · matrix + shift."""

    matrix: np.ndarray
    shift: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return as_kernel_array(points @ self.matrix + self.shift)


@dataclass(frozen=True)
class BarycentricTransform(Stored, kind="warp"):
    """A transform that keeps each point's barycentric weights as the landmarks move from source to target."""

    source_coordinates: np.ndarray = field(metadata={"stored": "before"})
    target_coordinates: np.ndarray = field(metadata={"stored": "after"})

    def __call__(self, points: np.ndarray) -> np.ndarray:
        transformed = np.empty(points.shape, np.float32)
        batch_size = self._index.get_batch_size(self._n_neighbors)
        for start in range(0, len(points), batch_size):
            neighborhoods, weights = self.compute_barycentric_weights(points[start : start + batch_size])
            transformed[start : start + batch_size] = neighborhoods.interpolate(
                weights, self.target_coordinates
            )
        return transformed

    def compute_barycentric_weights(self, points: np.ndarray) -> tuple[Neighborhoods, np.ndarray]:
        """Return the nearest source landmarks of `points`, and the weights that reconstruct each point from them."""
        neighborhoods = self._index.query_tiles(as_kernel_array(points), self._n_neighbors)
        return neighborhoods, neighborhoods.compute_weights(1e-3)

    @property
    def _n_neighbors(self) -> int:
        return min(self.source_coordinates.shape[1] + 6, len(self.source_coordinates))

    @cached_property
    def _index(self) -> NeighborIndex:
        return NeighborIndex.from_points(self.source_coordinates)


AlignmentTransform = AffineTransform | BarycentricTransform


@dataclass(frozen=True)
class AlignedMapper(OutOfSampleMapper, kind="moved"):
    """`base_mapper` followed by `alignment`."""

    base_mapper: OutOfSampleMapper = field(metadata={"stored": "inner"})
    alignment: AlignmentTransform = field(metadata={"stored": "move"})

    @property
    def n_required_neighbors(self) -> int:
        return self.base_mapper.n_required_neighbors

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        return self.alignment(self.base_mapper.transform(rows, neighborhoods))
