"""Removal of points from a neighbor index, with as little change as possible to the results of other queries."""

from dataclasses import replace

import numpy as np

from patchfold.landmark.neighbors.index import (
    NeighborIndex,
    as_kernel_array,
    assign_cells,
    compute_cluster_means,
)
from patchfold.landmark.neighbors.inverted_file import InvertedFile
from patchfold.landmark.neighbors.projected_index import project_rows


def renumber_indices(keep_mask: np.ndarray) -> np.ndarray:
    """Return each element's index among those in `keep_mask`. The value for any other element is meaningless."""
    return np.cumsum(keep_mask, dtype=np.int32) - 1


def select_index_points[T: NeighborIndex](index: T, keep_mask: np.ndarray) -> T:
    """Return `index` with only the points in `keep_mask`, of shape (n_points,).

    A centroid can be the mean of one or two points, so that of each cell which loses a point is computed again.
    """
    if keep_mask.all():
        return index
    axes, n_cells = getattr(index, "axes", None), len(index.centroids)
    projected_points = index.points if axes is None else project_rows(index.points, axes)
    point_cells = assign_cells(projected_points, index.centroids)[0]
    means, sizes = compute_cluster_means(projected_points[keep_mask], point_cells[keep_mask], n_cells)
    centroids, changed_cells = index.centroids.copy(), np.unique(point_cells[~keep_mask])
    centroids[changed_cells] = means[changed_cells]

    is_cell_kept, entry_cells = sizes > 0, np.repeat(np.arange(n_cells), index.list_lengths)
    is_entry_kept = keep_mask[index.candidate_lists]
    if isinstance(index, InvertedFile):  # its lists, not the distances, assign the points to cells
        is_cell_kept = np.bincount(entry_cells[is_entry_kept], minlength=n_cells) > 0
    is_entry_kept &= is_cell_kept[entry_cells]
    list_entries = renumber_indices(keep_mask)[index.candidate_lists[is_entry_kept]]
    index = replace(
        index,
        points=index.points[keep_mask],
        centroids=centroids[is_cell_kept],
        candidate_lists=list_entries.astype(index.candidate_lists.dtype),
        list_lengths=np.bincount(entry_cells[is_entry_kept], minlength=n_cells)[is_cell_kept],
        cell_thresholds=index.cell_thresholds[is_cell_kept],
    )
    return _select_graph_points(index, keep_mask) if isinstance(index, InvertedFile) else index


def _select_graph_points[T: InvertedFile](index: T, keep_mask: np.ndarray) -> T:
    """Restrict the k-NN graph of `index` to `keep_mask`. A point that loses a neighbor is searched again."""
    if index.graph_indices is None or index.graph_squared_distances is None or index.point_hashes is None:
        return index
    is_row_kept, k = (
        keep_mask[: len(index.graph_indices)],
        min(index.graph_indices.shape[1], len(index.points)),
    )
    plain_index = replace(index, graph_indices=None, graph_squared_distances=None, point_hashes=None)
    if not is_row_kept.any():
        return plain_index
    old_indices = index.graph_indices[is_row_kept, :k]
    indices = renumber_indices(keep_mask)[old_indices]
    squared_distances = as_kernel_array(index.graph_squared_distances[is_row_kept, :k])
    stale_rows = np.flatnonzero(~keep_mask[old_indices].all(axis=1))
    indices[stale_rows], squared_distances[stale_rows] = plain_index.query(index.points[stale_rows], k)
    return replace(
        index,
        graph_indices=indices,
        graph_squared_distances=squared_distances,
        point_hashes=index.point_hashes[is_row_kept],
    )
