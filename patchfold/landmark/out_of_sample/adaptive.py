"""Reconstruction with a neighbor count per landmark."""

from dataclasses import dataclass, field

import numpy as np

from patchfold.landmark.neighbors import Neighborhoods
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper


@dataclass(frozen=True)
class AdaptiveReconstructionMapper(ReconstructionMapper, kind="local"):
    """A row uses the neighbor count of its nearest landmark. `k` is the largest count."""

    neighbor_counts: np.ndarray = field(kw_only=True, metadata={"stored": "counts"})

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        neighbor_counts = self.neighbor_counts[neighborhoods.neighbor_indices[:, :1]]
        mask = (np.arange(self.k)[:, None] < neighbor_counts).astype(np.float32)
        if self.max_squared_distances is not None:
            mask *= neighborhoods.mask_distant_neighbors(self.coordinates, self.max_squared_distances)
        return neighborhoods.interpolate(neighborhoods.compute_weights(self.reg, mask), self.coordinates)
