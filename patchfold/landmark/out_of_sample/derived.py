"""Mappers that an update derives from existing ones."""

from dataclasses import dataclass, field, replace

import numpy as np

from patchfold.landmark.graph.layout import OutOfSampleMapper
from patchfold.landmark.neighbors import Neighborhoods, NeighborIndex
from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.out_of_sample.aligned import AffineTransform, AlignedMapper
from patchfold.landmark.out_of_sample.linear import LinearMapper
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper


@dataclass(frozen=True)
class ExtendedMapper(OutOfSampleMapper, kind="extended"):
    """The method's own mapper near the landmarks that it was fitted on, and reconstruction near those added since."""

    original_mapper: OutOfSampleMapper = field(metadata={"stored": "own"})
    index: NeighborIndex  #: the landmarks of `original_mapper`, which come first among the model's
    extension_mapper: ReconstructionMapper = field(metadata={"stored": "beyond"})

    @property
    def n_required_neighbors(self) -> int:
        return self.extension_mapper.k

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        coordinates = self.extension_mapper.transform(rows, neighborhoods)
        nearest = neighborhoods.to_row_order(neighborhoods.truncate(1).neighbor_indices[:, 0])
        is_near_original = nearest < len(self.index.points)
        if len(original_rows := rows[is_near_original]):
            coordinates[is_near_original] = self.original_mapper.transform(
                original_rows,
                self.index.query_tiles(original_rows, self.original_mapper.n_required_neighbors or 1),
            )
        return coordinates


def rotate_mapper(mapper: OutOfSampleMapper, rotation: np.ndarray, shift: np.ndarray) -> OutOfSampleMapper:
    """Return a mapper for y @ `rotation` + `shift`, of the same type as `mapper` if that can absorb the transform."""
    if type(mapper) is ReconstructionMapper or type(mapper) is MeanShiftMapper:
        return replace(mapper, coordinates=as_kernel_array(mapper.coordinates @ rotation + shift))
    if type(mapper) is LinearMapper:
        matrix = mapper.matrix @ rotation
        return replace(mapper, origin=mapper.origin - shift @ np.linalg.pinv(matrix), matrix=matrix)
    return AlignedMapper(mapper, AffineTransform(rotation, shift))
