"""Removal of shortcuts (short-circuit edges) between layers of a manifold. A single one folds the embedding."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from patchfold.landmark.graph.adjacency import build_symmetric_matrix, get_edges
from patchfold.landmark.numerics.jit import kernel

_N_ROUNDS, _SOURCES_PER_ROUND = 20, 12
_MAX_DETOUR_RATIO = 5  # an edge is a shortcut if every other path is this many times as long


def remove_shortcuts(adjacency: sparse.csr_array, rng: np.random.Generator) -> sparse.csr_array:
    """Remove long edges of high betweenness from `adjacency`, then restore those that have a short detour.

    Connected components stay connected.
    """
    n_nodes = adjacency.shape[0]
    starts, ends, lengths = get_edges(adjacency)
    edge_indices = build_symmetric_matrix(n_nodes, starts, ends, np.arange(len(starts)))
    connectivity = build_symmetric_matrix(n_nodes, starts, ends, np.ones(len(starts)))
    # Long edges whose endpoints have few common neighbors are the most likely shortcuts.
    edge_scores = lengths**2 / (1 + (connectivity @ connectivity)[starts, ends])
    keep_mask = np.ones(len(starts), bool)

    def build_pruned_graph() -> sparse.csr_array:
        return build_symmetric_matrix(n_nodes, starts[keep_mask], ends[keep_mask], lengths[keep_mask])

    for _ in range(_N_ROUNDS):
        sources = rng.choice(n_nodes, min(n_nodes, _SOURCES_PER_ROUND), replace=False)
        distances, predecessors = csgraph.dijkstra(
            build_pruned_graph(), indices=sources, return_predecessors=True
        )
        subtree_sizes = np.ones(predecessors.shape)
        _accumulate_subtree_sizes(
            np.argsort(-distances, axis=1), predecessors.astype(np.int64), subtree_sizes
        )
        tree_indices, node_indices = np.nonzero(predecessors >= 0)
        if not len(node_indices):  # no source has an edge left, as on a path graph
            break
        betweenness = np.bincount(
            edge_indices[predecessors[tree_indices, node_indices], node_indices],
            subtree_sizes[tree_indices, node_indices],
            len(starts),
        )
        keep_mask[np.argsort(-betweenness * edge_scores)[: max(2, len(starts) // 400)]] = False

    while len(removed_edges := np.flatnonzero(~keep_mask)):
        pruned_graph = build_pruned_graph()
        labels = csgraph.connected_components(pruned_graph, directed=False)[1]
        bridges = removed_edges[labels[starts[removed_edges]] != labels[ends[removed_edges]]]
        if len(bridges):
            keep_mask[bridges[np.argmin(edge_scores[bridges])]] = True
            continue
        max_lengths = _MAX_DETOUR_RATIO * np.maximum(lengths[removed_edges], 2.5 * np.median(lengths))
        restored_edges = removed_edges[
            _find_edges_with_detour(pruned_graph, starts[removed_edges], ends[removed_edges], max_lengths)
        ]
        if not len(restored_edges):
            break
        keep_mask[restored_edges] = True
    return build_pruned_graph()


def _find_edges_with_detour(
    adjacency: sparse.csr_array, starts: np.ndarray, ends: np.ndarray, max_lengths: np.ndarray
) -> np.ndarray:
    """Return the indices of the pairs (starts[i], ends[i]) that a path of at most `max_lengths[i]` connects.

    Paths of two edges are tried first. Dijkstra's algorithm is expensive, and runs only if no pair has one.
    """
    start_rows, end_rows = adjacency[starts], adjacency[ends]
    two_hop_lengths = (start_rows * end_rows.sign() + end_rows * start_rows.sign()).tocoo()
    if len(edge_indices := two_hop_lengths.row[two_hop_lengths.data <= max_lengths[two_hop_lengths.row]]):
        return edge_indices
    path_lengths = csgraph.dijkstra(adjacency, indices=starts, limit=max_lengths.max())
    return np.flatnonzero(path_lengths[np.arange(len(starts)), ends] <= max_lengths)


@kernel
def _accumulate_subtree_sizes(
    farthest_first: np.ndarray, predecessors: np.ndarray, subtree_sizes: np.ndarray
) -> None:
    """Add each node's subtree size to its predecessor's, in place. All arrays have shape (n_trees, n_nodes)."""
    for tree in range(len(predecessors)):
        for rank in range(predecessors.shape[1]):
            node = farthest_first[tree, rank]
            if predecessors[tree, node] >= 0:
                subtree_sizes[tree, predecessors[tree, node]] += subtree_sizes[tree, node]
