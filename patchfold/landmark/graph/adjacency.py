"""Undirected graphs over landmarks, as symmetric sparse adjacency matrices of edge lengths."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.landmark.neighbors import NeighborIndex, compute_euclidean_knn_graph
from patchfold.landmark.numerics.jit import kernel

_MAX_DISTANCE_RATIO = 8  # a larger ratio of consecutive neighbor distances marks the boundary of a component


def compute_squared_edge_lengths(points: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distance between `points[sources]` and `points[targets]`, shape (n_edges,)."""
    squared_distances = np.empty(len(sources))
    batch_size = max(1, (1 << 18) // points.shape[1])
    for start in range(0, len(sources), batch_size):
        offsets = points[sources[start : start + batch_size]] - points[targets[start : start + batch_size]]
        squared_distances[start : start + batch_size] = np.einsum("ij,ij->i", offsets, offsets)
    return squared_distances


def build_graph_from_edges(points: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> sparse.csr_array:
    """Return the (n_points, n_points) adjacency matrix of Euclidean edge lengths. Duplicate edges count once."""
    n_nodes = len(points)
    sources, targets, _ = _count_pairs(n_nodes, sources, targets)
    # csgraph treats a length of 0 as no edge.
    lengths = np.sqrt(compute_squared_edge_lengths(points, sources, targets)) + np.finfo(float).tiny
    return build_symmetric_matrix(n_nodes, sources, targets, lengths)


def _count_pairs(
    n_nodes: int, sources: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two ends of each distinct unordered pair, and its number of occurrences."""
    keys, counts = np.unique(
        np.minimum(sources, targets) * np.int64(n_nodes) + np.maximum(sources, targets), return_counts=True
    )
    return keys // n_nodes, keys % n_nodes, counts


def build_symmetric_matrix(
    n_nodes: int, sources: np.ndarray, targets: np.ndarray, values: np.ndarray
) -> sparse.csr_array:
    """Return the (n_nodes, n_nodes) matrix with `values` at (sources, targets) and at (targets, sources)."""
    upper = sparse.csr_array(
        (values, (sources.astype(np.int32), targets.astype(np.int32))), shape=(n_nodes, n_nodes)
    )
    return upper + upper.T


def get_edges(adjacency: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sources, targets and lengths of the undirected edges, each of shape (n_edges,)."""
    upper = sparse.triu(adjacency, format="coo")
    return upper.row, upper.col, upper.data


def build_knn_graph(
    points: np.ndarray, neighbor_indices: np.ndarray, squared_distances: np.ndarray | None = None
) -> sparse.csr_array:
    """Return the symmetrized k-NN graph for `neighbor_indices` of shape (n_points, n_neighbors).

    With `squared_distances`, omit the long edges that a distant cluster of fewer than n_neighbors points would get.
    """
    edge_mask = np.ones(neighbor_indices.shape, bool)
    if squared_distances is not None:
        edge_mask[:, 4:] = np.logical_and.accumulate(
            squared_distances[:, 4:] <= _MAX_DISTANCE_RATIO**2 * squared_distances[:, 3:-1], axis=1
        )
    return build_graph_from_edges(points, np.nonzero(edge_mask)[0], neighbor_indices[edge_mask])


def build_hebbian_graph(points: np.ndarray, nearest_pairs: np.ndarray) -> sparse.csr_array:
    """Return the competitive Hebbian graph (Martinetz and Schulten, 1994), whose edges cross no empty region.

    `nearest_pairs`, shape (n_rows, 2), holds each row's two nearest landmarks. A pair with enough votes is an edge.
    """
    n_nodes = len(points)
    sources, targets, votes = _count_pairs(n_nodes, *nearest_pairs.T)
    support = np.bincount(sources, votes, n_nodes) + np.bincount(targets, votes, n_nodes)
    # An edge needs two votes, unless one of its landmarks has few votes in total.
    keep_mask = votes >= np.minimum(2, np.minimum(support[sources], support[targets]) / 24)
    return _merge_adjacent_components(
        points, build_graph_from_edges(points, sources[keep_mask], targets[keep_mask])
    )


def _merge_adjacent_components(points: np.ndarray, adjacency: sparse.csr_array) -> sparse.csr_array:
    """Connect components whose distance is about the local edge length: such splits are sampling artifacts."""
    component_count, labels = csgraph.connected_components(adjacency, directed=False)
    if component_count == 1:
        return adjacency
    neighbor_indices, squared_distances = compute_euclidean_knn_graph(points, min(6, len(points) - 1))
    max_edge_lengths = adjacency.max(axis=1).toarray().ravel()
    local_edge_lengths = np.maximum(
        np.median(max_edge_lengths[neighbor_indices], axis=1), np.median(max_edge_lengths)
    )
    is_tiny = np.bincount(labels)[labels] <= 6
    max_distances = np.where(is_tiny, 3, 1.25) * local_edge_lengths
    sources, ranks = np.nonzero(
        (labels[neighbor_indices] != labels[:, None]) & (squared_distances <= max_distances[:, None] ** 2)
    )
    return adjacency.maximum(build_graph_from_edges(points, sources, neighbor_indices[sources, ranks]))


def connect_components(points: np.ndarray, adjacency: sparse.csr_array) -> sparse.csr_array:
    """Return `adjacency` with edges added from each component to its nearest one, until the graph is connected."""
    while (components := csgraph.connected_components(adjacency, directed=False))[0] > 1:
        new_edges = []
        for label in np.argsort(np.bincount(components[1]))[:-1]:
            member_indices = np.flatnonzero(components[1] == label)
            other_indices = np.flatnonzero(components[1] != label)
            nearest_indices, squared_distances = NeighborIndex.from_points(points[member_indices]).query(
                points[other_indices], 1
            )
            closest = np.argmin(squared_distances)
            new_edges.append((member_indices[nearest_indices[closest, 0]], other_indices[closest]))
        adjacency = adjacency.maximum(build_graph_from_edges(points, *np.transpose(new_edges)))
    return adjacency


def find_geodesic_neighbors(adjacency: sparse.csr_array, n_neighbors: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's nearest other nodes by shortest path, and the path lengths, both (n_nodes, n_neighbors).

    Every connected component must have more than `n_neighbors` nodes.
    """
    n_nodes = adjacency.shape[0]
    nodes = np.empty((n_nodes, n_neighbors + 1), np.int32)
    lengths = np.empty((n_nodes, n_neighbors + 1))
    _run_truncated_dijkstra(
        adjacency.indptr.astype(np.int64), adjacency.indices.astype(np.int64), adjacency.data, nodes, lengths
    )
    return nodes[:, 1:], lengths[:, 1:]


def compute_geodesic_distances(adjacency: sparse.csr_array, sources: np.ndarray) -> np.ndarray:
    """Return shortest-path lengths of shape (n_sources, n_nodes), which are infinite between components."""
    return csgraph.dijkstra(adjacency, indices=sources)


@kernel
def _run_truncated_dijkstra(
    indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray, nodes: np.ndarray, lengths: np.ndarray
) -> None:
    """Run Dijkstra's algorithm from every node of a CSR graph until its row of `nodes` is full.

    Each row of `nodes` and `lengths` serves as the priority queue, and is kept sorted.
    """
    queue_size = nodes.shape[1]
    for source in range(len(nodes)):
        for rank in range(queue_size):
            nodes[source, rank], lengths[source, rank] = source, np.inf if rank else 0.0
        for settled_rank in range(queue_size - 1):
            node = nodes[source, settled_rank]
            for edge in range(indptr[node], indptr[node + 1]):
                length, slot = lengths[source, settled_rank] + weights[edge], queue_size - 1
                if length >= lengths[source, slot]:
                    continue
                for rank in range(queue_size - 1, -1, -1):
                    if nodes[source, rank] == indices[edge]:
                        slot = rank
                if length < lengths[source, slot]:
                    while lengths[source, slot - 1] > length:
                        nodes[source, slot] = nodes[source, slot - 1]
                        lengths[source, slot] = lengths[source, slot - 1]
                        slot -= 1
                    nodes[source, slot], lengths[source, slot] = indices[edge], length
