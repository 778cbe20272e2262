"""Out-of-core k-NN graph construction: overlapping parts are searched separately, and their results merged."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.neighbors import NeighborSearch, drop_self_neighbors, find_exact_neighbors
from patchfold.landmark.neighbors.index import NeighborIndex, compute_cluster_means
from patchfold.landmark.neighbors.metric_index import compute_neighbor_squared_distances
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.training.landmark_sampling import cluster_by_kmeans

_MAX_PARTS_PER_ROW = 6
_TARGET_PAIR_RECALL = 0.99  # the fraction of neighbor pairs that should have a part in common
_MIN_SAMPLE_ROWS_PER_PART = 8  # with fewer, the part sizes cannot be estimated


@dataclass(frozen=True)
class Partition:
    """Overlapping Voronoi cells: a row belongs to its own, and to the next nearest with a boundary within `margin`."""

    centroids: np.ndarray
    max_parts_per_row: int = 1
    margin: float = np.inf

    @classmethod
    def from_sample(
        cls,
        sample_rows: np.ndarray,
        n_rows: int,
        max_part_size: int,
        n_neighbors: int,
        metric: str,
        seed: int,
    ) -> Partition:
        """Partition `n_rows` rows into parts of at most about `max_part_size`, estimated on `sample_rows`."""
        if n_rows <= max_part_size:
            return cls(sample_rows[:1])
        if _MIN_SAMPLE_ROWS_PER_PART * 3 * n_rows / max_part_size > len(sample_rows):
            raise PatchfoldError(
                f"Cannot partition {n_rows:,} rows into parts of at most {max_part_size:,} rows. Raise `memory`."
            )
        rng = np.random.default_rng(seed)
        queries = sample_rows[rng.choice(len(sample_rows), min(len(sample_rows), 1000), replace=False)]
        n_sample_neighbors = max(2, n_neighbors * len(sample_rows) // n_rows)
        neighbor_indices = find_exact_neighbors(metric, queries, sample_rows, n_sample_neighbors + 1)[0][
            :, 1:
        ]
        squared_distances = compute_neighbor_squared_distances(queries, sample_rows, neighbor_indices)
        # Of two neighbors on opposite sides of a boundary, one is within half their distance of it.
        margin = float(np.sqrt(np.quantile(squared_distances, 0.99))) / 2
        n_clusters = int(1.3 * n_rows / max_part_size) + 1
        for _ in range(5):  # bounded, because no number of centroids separates duplicate rows
            clusters = cluster_by_kmeans(
                sample_rows, min(n_clusters, len(sample_rows) // _MIN_SAMPLE_ROWS_PER_PART), rng
            )
            centroids = compute_cluster_means(sample_rows, clusters + 1, clusters.max() + 2)[0][1:]
            for parts_per_row in range(min(2, len(centroids)), min(_MAX_PARTS_PER_ROW, len(centroids)) + 1):
                partition = cls(centroids, parts_per_row, margin)
                recall = partition._compute_pair_recall(queries, sample_rows[neighbor_indices[:, -1]])
                if recall >= _TARGET_PAIR_RECALL:
                    break
            parts = partition.assign_parts(sample_rows)
            part_sizes = np.bincount(parts[parts >= 0]) * n_rows / len(sample_rows)
            if part_sizes.max() <= max_part_size:
                break
            growth_factor = np.clip(
                1.15 * part_sizes.max() / max_part_size, 1.2, max(1.2, 2 * part_sizes.mean() / max_part_size)
            )
            n_clusters = int(n_clusters * growth_factor) + 1
        return partition

    def assign_parts(self, rows: np.ndarray) -> np.ndarray:
        """Return the part indices of each row, shape (n_rows, max_parts_per_row), with -1 in unused entries."""
        parts, squared_distances = self._index.query(rows, self.max_parts_per_row)
        if self.max_parts_per_row > 1:
            centroid_distances = np.sqrt(
                compute_neighbor_squared_distances(self.centroids[parts[:, 0]], self.centroids, parts[:, 1:])
            )
            excess = squared_distances[:, 1:] - squared_distances[:, :1]
            parts[:, 1:][excess > 2 * centroid_distances * self.margin] = -1
        return parts

    def _compute_pair_recall(self, rows: np.ndarray, neighbor_rows: np.ndarray) -> float:
        """Return the fraction of pairs (rows[i], neighbor_rows[i]) that have a part in common."""
        row_parts = self.assign_parts(rows)[:, :, None]
        neighbor_parts = self.assign_parts(neighbor_rows)[:, None, :]
        return float(((row_parts == neighbor_parts) & (row_parts >= 0)).any(axis=(1, 2)).mean())

    @cached_property
    def _index(self) -> NeighborIndex:
        return NeighborIndex.from_points(self.centroids)


def search_part(
    rows: np.ndarray, n_neighbors: int, search: NeighborSearch, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and squared distances of each row's nearest other rows, both (n_rows, n_neighbors).

    Only n_neighbors + 1 copies of a duplicated row are searched, since no IVF list can separate duplicates.
    """
    unique_ids = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_inverse=True)[1]
    order = np.argsort(unique_ids, kind="stable")
    first_positions = np.searchsorted(unique_ids[order], unique_ids)
    searched_indices = np.flatnonzero(np.argsort(order) - first_positions <= n_neighbors)
    points = rows if len(searched_indices) == len(rows) else rows[searched_indices]
    neighbor_indices, squared_distances = search.find_neighbors(None, points, n_neighbors + 1, threads)
    representatives = np.searchsorted(searched_indices, order[first_positions])
    representatives[searched_indices] = np.arange(len(searched_indices))
    return drop_self_neighbors(
        searched_indices[neighbor_indices[representatives]], squared_distances[representatives]
    )


@kernel
def merge_neighbors(
    row_indices: np.ndarray,
    candidate_indices: np.ndarray,
    candidate_distances: np.ndarray,
    best_indices: np.ndarray,
    best_distances: np.ndarray,
) -> None:
    """Insert `candidate_indices[i]` into the sorted list `best_indices[row_indices[i]]`, in place.

    Distances are squared. Duplicates are skipped, and ties are broken by index.
    """
    n_neighbors = best_indices.shape[1]
    for i in range(len(row_indices)):
        row = row_indices[i]
        for j in range(n_neighbors):
            candidate, distance, is_new = candidate_indices[i, j], candidate_distances[i, j], True
            for rank in range(n_neighbors):
                is_new &= best_indices[row, rank] != candidate
            rank = n_neighbors
            while (
                is_new
                and rank
                and (distance, candidate) < (best_distances[row, rank - 1], best_indices[row, rank - 1])
            ):
                rank -= 1
                if rank + 1 < n_neighbors:
                    best_indices[row, rank + 1] = best_indices[row, rank]
                    best_distances[row, rank + 1] = best_distances[row, rank]
                best_indices[row, rank], best_distances[row, rank] = candidate, distance
