"""Mappers that reconstruct a row from its nearest landmarks, and apply the same weights to their coordinates."""

from dataclasses import dataclass, field, replace

import numpy as np

from patchfold.landmark.graph import adjacency
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout, OutOfSampleMapper
from patchfold.landmark.neighbors import Neighborhoods
from patchfold.landmark.neighbors.index import as_kernel_array


@dataclass(frozen=True)
class ReconstructionMapper(OutOfSampleMapper, kind="reconstruction"):
    """LLE's out-of-sample extension, over `k` landmarks with the regularization `reg`."""

    coordinates: np.ndarray  #: (n_landmarks, n_components) float32
    k: int
    reg: float
    #: Per landmark, the squared embedding distance beyond which another lies across a discontinuity.
    max_squared_distances: np.ndarray | None = field(default=None, metadata={"stored": "reach"})
    #: Whether negative weights are dropped, which keeps a row inside the convex hull of its neighbors.
    convex: bool = False

    @property
    def n_required_neighbors(self) -> int:
        return self.k

    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        mask = self._compute_neighbor_mask(neighborhoods)
        weights = neighborhoods.compute_weights(self.reg, mask, 0 if self.convex else -np.inf)
        return neighborhoods.interpolate(weights, self.coordinates)

    def _compute_neighbor_mask(self, neighborhoods: Neighborhoods) -> np.ndarray | None:
        """Return 0 for the neighbors across a discontinuity and 1 for the others; None if there is no limit."""
        if self.max_squared_distances is None:
            return None
        return neighborhoods.mask_distant_neighbors(self.coordinates, self.max_squared_distances)


def compute_max_squared_distances(graph: LandmarkGraph, coordinates: np.ndarray, factor: float) -> np.ndarray:
    """Return the square of `factor` times each landmark's mean edge length in `coordinates`."""
    sources, targets, _ = adjacency.get_edges(graph.adjacency)
    squared_lengths = adjacency.compute_squared_edge_lengths(coordinates, sources, targets)
    endpoints, n_landmarks = np.append(sources, targets), len(coordinates)
    degrees = np.maximum(np.bincount(endpoints, minlength=n_landmarks), 1)
    mean_lengths = np.bincount(endpoints, np.tile(np.sqrt(squared_lengths), 2), n_landmarks) / degrees
    return as_kernel_array((factor * mean_lengths) ** 2)


def build_reconstruction_mapper(graph: LandmarkGraph, layout: Layout) -> ReconstructionMapper:
    """Use LLE's weights over the k nearest landmarks, excluding those across a discontinuity of the embedding."""
    has_discontinuities = graph.explicit_adjacency is not None or layout.n_connected_components > 1
    max_squared_distances = (
        compute_max_squared_distances(graph, layout.coordinates, 2 + np.sqrt(graph.n_neighbors))
        if has_discontinuities
        else None
    )
    return ReconstructionMapper(
        as_kernel_array(layout.coordinates),
        graph.n_neighbors,
        graph.options.get("reg", 1e-3),
        max_squared_distances,
    )


def build_eigenfunction_mapper(graph: LandmarkGraph, layout: Layout) -> ReconstructionMapper:
    """Use reconstruction with each axis scaled by mu/(mu − λ): Nyström's formula for the kernel mu·I − M.

    This is the extension of Bengio et al. (2004).
    """
    axis_scales = np.ones(graph.n_components)
    if layout.eigenvalues is not None and "largest_eigenvalue" in layout.metadata:
        mu = graph.options.get("mu") or layout.metadata["largest_eigenvalue"]
        axis_scales = mu / (mu - layout.eigenvalues)
    return build_reconstruction_mapper(graph, replace(layout, coordinates=layout.coordinates * axis_scales))


def build_convex_mapper(graph: LandmarkGraph, layout: Layout) -> ReconstructionMapper:
    """Use non-negative weights over a few landmarks, none across a discontinuity: no row lies between clusters."""
    k = min(graph.n_components + 4, len(graph.landmarks))
    return ReconstructionMapper(
        as_kernel_array(layout.coordinates),
        k,
        0.03,
        compute_max_squared_distances(graph, layout.coordinates, 2),
        convex=True,
    )
