"""The out-of-sample extension of a graph Laplacian's eigenvectors."""

from dataclasses import dataclass, field

import numpy as np

from patchfold.landmark.neighbors import Neighborhoods
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper


@dataclass(frozen=True, kw_only=True)
class AffinityMapper(ReconstructionMapper, kind="affinity"):
    """y = Σ aⱼ yⱼ / ((1 − λ) Σ aⱼ) over the nearest landmarks, with affinities a = exp(−gamma·r²)."""

    gamma: float = field(metadata={"stored": "sharpness"})
    axis_scales: np.ndarray = field(metadata={"stored": "stretch"})  #: (n_components,) float32: 1/(1 − λ)

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        nearest_distance_sq = neighborhoods.squared_distances[:, :1]
        with np.errstate(over="ignore"):
            weights = np.exp(
                np.minimum(nearest_distance_sq - neighborhoods.squared_distances, 0) * np.float32(self.gamma)
            )
        if self.max_squared_distances is not None:
            weights *= neighborhoods.mask_distant_neighbors(self.coordinates, self.max_squared_distances)
        weights[:, 1:] *= nearest_distance_sq > 0  # a landmark keeps its own coordinates
        weights /= weights.sum(axis=1, keepdims=True)
        is_new = neighborhoods.to_row_order(nearest_distance_sq > 0)
        return neighborhoods.interpolate(weights, self.coordinates) * np.where(is_new, self.axis_scales, 1)
