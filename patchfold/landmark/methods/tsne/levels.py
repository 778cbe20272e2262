"""The coarse and fine levels of a neighbor embedding, as functions of arrays.

Plain t-SNE loses global distances and expands clusters until they touch. So cluster centroids are embedded first,
with exaggeration, which keeps clusters separated (Böhm, Berens and Kobak, 2022), and with a penalty towards their
input distances. Each point is then initialized at, and anchored to, the coordinates of its cluster.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.landmark.methods.tsne.optimizer import AnchorPenalty, TsneOptimizer, symmetrize_affinities
from patchfold.landmark.neighbors.index import compute_cluster_means, compute_squared_distances
from patchfold.landmark.numerics.dense_linalg import approximate_principal_axes

_N_PIVOTS = 256
_COARSE_STEPS = 200
#: The exaggeration after the early phase, approached for many points. It separates clusters better than 1.
_FINAL_EXAGGERATION = 1.4
#: The RMS radius of a fine layout is this factor times √n_points, in the objective's units.
_RADIUS_FACTOR = 0.45


class PivotDistances:
    """The input distances of shape (n_pivots, n_points), which approximate the stress over all pairs."""

    def __init__(self, points: np.ndarray) -> None:
        self._pivots = np.arange(0, len(points), -(-len(points) // _N_PIVOTS))
        self._input_distances = np.sqrt(compute_squared_distances(points[self._pivots], points))

    def apply_guttman_transform(self, coordinates: np.ndarray) -> np.ndarray:
        """Return centered coordinates with lower stress, by one step of stress majorization (de Leeuw, 1977)."""
        embedded_distances = self._compute_embedded_distances(coordinates)
        ratios = np.divide(
            self._input_distances,
            embedded_distances,
            out=np.zeros_like(embedded_distances),
            where=embedded_distances > 1e-6 * embedded_distances.max(),
        )
        updated = ratios.sum(axis=0)[:, None] * coordinates - ratios.T @ coordinates[self._pivots]
        return (updated - updated.mean(axis=0)) / len(ratios)

    def fit_scale(self, coordinates: np.ndarray) -> float:
        """Return the least-squares factor that scales the distances in `coordinates` to the input distances."""
        embedded_distances = self._compute_embedded_distances(coordinates).astype(np.float64)
        return (
            float(np.vdot(embedded_distances, self._input_distances))
            / max(float(np.vdot(embedded_distances, embedded_distances)), 1e-300)
            or 1.0
        )

    def _compute_embedded_distances(self, coordinates: np.ndarray) -> np.ndarray:
        return np.sqrt(compute_squared_distances(coordinates[self._pivots], coordinates))


def embed_coarse_level(
    affinity_matrix: sparse.csr_array,
    points: np.ndarray,
    n_components: int,
    exaggeration: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a t-SNE embedding of `points`, initialized by metric MDS and anchored to its own Guttman transform."""
    distances, centered = PivotDistances(points), points - points.mean(axis=0)
    initial_coordinates = centered @ approximate_principal_axes(centered, n_components)
    initial_coordinates = _scale_to_radius(
        np.pad(initial_coordinates, ((0, 0), (0, n_components - initial_coordinates.shape[1]))), 1
    )
    initial_coordinates += 1e-3 * rng.standard_normal(initial_coordinates.shape, np.float32)
    for _ in range(10):
        initial_coordinates = distances.apply_guttman_transform(initial_coordinates)
    optimizer = TsneOptimizer(affinity_matrix, _scale_to_radius(initial_coordinates, 1))
    for step in range(_COARSE_STEPS):
        if step % 20 == 0:
            coordinates = optimizer.coordinates
            radius = _compute_rms_radius(coordinates)
            optimizer.set_anchors(
                _scale_to_radius(distances.apply_guttman_transform(coordinates), radius)
                + coordinates.mean(axis=0)
            )
        optimizer.step(
            4 if step < _COARSE_STEPS // 4 else exaggeration,
            AnchorPenalty(0.065 * exaggeration / radius, radius / 20),
        )
    return optimizer.coordinates


def compute_anchors(
    affinity_matrix: sparse.csr_array,
    points: np.ndarray,
    clusters: np.ndarray,
    n_components: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return anchors of shape (n_points, n_components), from a coarse embedding of the cluster labels `clusters`.

    A cluster that spans several connected components of `affinity_matrix` is split.
    """
    component_labels = csgraph.connected_components(affinity_matrix, directed=False)[1]
    clusters = np.unique(component_labels.astype(np.int64) * len(points) + clusters, return_inverse=True)[1]
    n_clusters, edges = int(clusters.max()) + 1, affinity_matrix.tocoo()
    sources, targets = clusters[edges.row], clusters[edges.col]
    is_between_clusters = sources != targets
    cluster_affinities = sparse.csr_array(
        (edges.data[is_between_clusters], (sources[is_between_clusters], targets[is_between_clusters])),
        (n_clusters, n_clusters),
    )
    # The exponent suppresses the many weak affinities that would merge all clusters into one disk.
    anchors = embed_coarse_level(
        symmetrize_affinities(cluster_affinities**1.5),
        compute_cluster_means(points, clusters, n_clusters)[0],
        n_components,
        3,
        rng,
    )[clusters]
    anchors = (affinity_matrix @ anchors + anchors) / (affinity_matrix.sum(axis=1)[:, None] + 1)
    return _scale_to_radius(anchors, _RADIUS_FACTOR * np.sqrt(len(points))).astype(np.float32)


def embed_fine_level(
    affinity_matrix: sparse.csr_array, anchors: np.ndarray, n_steps: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the embedding of all points after `n_steps`, shaped like `anchors`.

    It starts contracted and with early exaggeration, so that points reach their neighbors while distances are short.
    """
    optimizer = TsneOptimizer(
        affinity_matrix, anchors / 4 + 0.05 * rng.standard_normal(anchors.shape, np.float32)
    )
    optimizer.set_anchors(anchors)
    # The penalty balances the repulsion that would merge clusters, which is weaker for few points.
    radius, n_early_steps, anchor_scale = _compute_rms_radius(anchors), n_steps // 6, 0.25
    size_factor = len(anchors) / (len(anchors) + 20_000)
    strength = 2.25 * size_factor / radius
    final_exaggeration = 1 + (_FINAL_EXAGGERATION - 1) * len(anchors) / (
        len(anchors) + 2000
    )  # lower for few points, which would collapse
    for step in range(n_steps):
        # Expand explicitly: by repulsion alone, a large layout takes hundreds of steps.
        if n_early_steps <= step < 2 * n_early_steps:
            anchor_scale *= 4 ** (1 / n_early_steps)
            optimizer.scale_coordinates((1 + size_factor) ** (1 / n_early_steps))
        optimizer.step(
            4 if step < n_early_steps else final_exaggeration,
            AnchorPenalty(strength, radius / 45, anchor_scale),
        )
    return optimizer.coordinates


def _compute_rms_radius(coordinates: np.ndarray) -> float:
    return float(np.sqrt(coordinates.var(axis=0, dtype=np.float64).sum())) or 1.0


def _scale_to_radius(coordinates: np.ndarray, radius: float) -> np.ndarray:
    return (coordinates - coordinates.mean(axis=0)) * (radius / _compute_rms_radius(coordinates))
