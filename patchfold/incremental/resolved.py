"""Detection of resolved anomalies: regions of novel rows that the latest rows no longer reach.

Anomalous rows are split into episodes, and each episode into the connected components of its nearest-neighbor graph,
so that the trail of a continuing drift is one region. Components that overlap are one recurring region. A region is
resolved if its rate of rows has dropped, by a binomial test.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.special import bdtr, xlogy

from patchfold.incremental.priority_sample import PrioritySample
from patchfold.incremental.regions import MIN_CLUSTER_SIZE
from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import NeighborIndex, NeighborSearch

_BURST_ROWS = 6  # this many novel rows in close succession are not false alarms
_MAX_GRAPH_ROWS, _N_NEIGHBORS = 4096, 12
_MIN_OVERLAP = 0.3
_SIGNIFICANCE_LEVEL = 1e-4
_MAX_RESOLVED_RATE = 0.1  # relative to the region's rate before it ended
#: A region is resolved no sooner than this many rows after its end, or a quarter of its duration if that is less.
_GRACE_ROWS = 100


def find_resolved_rows(
    model: Model, sample: PrioritySample, n_rows: int, get_arrival_positions: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return a mask of the rows of `sample` that belong to an anomaly which ended before store row `n_rows`.

    `get_arrival_positions` returns each sampled row's position in time, in units of store rows.
    """
    is_resolved = np.zeros(len(sample.rows), bool)
    novelty = model.transform_block(sample.rows).novelty
    novel_indices = np.flatnonzero((novelty > 1) | sample.in_new_group)
    novel_indices = novel_indices[np.argsort(sample.numbers[novel_indices])]
    novel, novelty = sample.take(novel_indices), novelty[novel_indices]
    row_weights = novel.compute_row_weights(novelty)
    is_burst = _find_bursts(novel.numbers, row_weights, model.novelty_scale.max_baseline_rate)
    graph_indices = np.flatnonzero(is_burst | (novelty > 2) | novel.in_new_group)
    if len(graph_indices) < _BURST_ROWS:
        return is_resolved
    graph_indices = np.random.default_rng(0).permutation(graph_indices)[:_MAX_GRAPH_ROWS]
    points = _compute_points(model, novel.rows)
    positions = get_arrival_positions()[novel_indices]
    # An episode starts with the first burst after an interval that has none.
    is_start = np.diff(novel.numbers[is_burst], prepend=-np.inf) > _GRACE_ROWS * row_weights[is_burst]
    episodes = np.searchsorted(novel.numbers[is_burst][is_start], novel.numbers[graph_indices], "right")
    graph_labels = _label_regions(points[graph_indices], episodes)
    labels = graph_labels[NeighborIndex.from_points(points[graph_indices]).query(points, 1)[0][:, 0]]
    for label in np.unique(graph_labels):
        region_positions = np.sort(positions[graph_indices[graph_labels == label]])
        if (end := _find_end(region_positions, n_rows)) is not None:
            is_resolved[novel_indices[(labels == label) & (positions <= end)]] = True
    return is_resolved


def keep_rows_novel(model: Model, resolved_rows: np.ndarray, learned_rows: np.ndarray) -> Model:
    """Lower the thresholds of the added landmarks that cover more of the raw `resolved_rows` than of `learned_rows`."""
    scale = model.novelty_scale
    novelty = model.transform_block(resolved_rows).novelty
    if not (is_covered := novelty <= 1).any():
        return model
    resolved_nearest, learned_nearest = (
        model.index.query(model.scaling.apply(rows).rows, 1)[0][:, 0]
        for rows in (resolved_rows[is_covered], learned_rows)
    )
    thresholds = scale.thresholds.copy()
    resolved_counts, learned_counts = (
        np.bincount(nearest, minlength=len(thresholds)) for nearest in (resolved_nearest, learned_nearest)
    )
    for landmark in np.flatnonzero(resolved_counts > np.maximum(learned_counts, MIN_CLUSTER_SIZE)):
        thresholds[landmark] *= 0.9 * np.quantile(novelty[is_covered][resolved_nearest == landmark], 0.05)
    return replace(
        model, novelty_scale=replace(scale, thresholds=np.maximum(thresholds, scale.thresholds.min()))
    )


def _find_bursts(row_indices: np.ndarray, row_weights: np.ndarray, baseline_rate: float) -> np.ndarray:
    """Return a mask of the sorted `row_indices` that are locally four times as frequent as `baseline_rate`."""
    if len(row_indices) < _BURST_ROWS:
        return np.zeros(len(row_indices), bool)
    window = np.ones(_BURST_ROWS)
    spans = row_indices[_BURST_ROWS - 1 :] - row_indices[: 1 - _BURST_ROWS] + 1
    is_dense = np.convolve(row_weights, window, "valid") > min(4 * baseline_rate, 0.5) * spans
    return np.convolve(is_dense, window) > 0


def _compute_points(model: Model, raw_rows: np.ndarray) -> np.ndarray:
    """Return the scaled `raw_rows`, extended by the constant columns and removed values that make them novel."""
    scale, scaling = model.novelty_scale, model.scaling
    is_changed = scale.find_novel_constants(scaling, raw_rows)
    flags = np.c_[
        is_changed[:, is_changed.sum(axis=0) >= MIN_CLUSTER_SIZE],
        scale.score_removed_values(scaling, raw_rows) > 0,
    ]
    return np.ascontiguousarray(
        np.c_[scaling.apply(raw_rows).rows, 4 * scale.thresholds.min() * flags], np.float32
    )


def _label_regions(points: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Return the region of each of `points`, given the index of its episode. Sparse outliers do not join regions."""
    _, distinct_indices, inverse = np.unique(
        np.c_[points, episodes], axis=0, return_index=True, return_inverse=True
    )
    points = points[distinct_indices]
    episodes = episodes[distinct_indices]
    n_points = len(distinct_indices)
    if n_points < 2:
        return inverse
    neighbor_indices, squared_distances = NeighborSearch(backend="exact").compute_knn_graph(
        points, min(_N_NEIGHBORS, n_points - 1)
    )
    # An edge is mutual, or leads to one of the nearest few from just outside that point's own neighborhood.
    tolerances = np.where(np.arange(neighbor_indices.shape[1]) < MIN_CLUSTER_SIZE - 1, 1.5**2, 1)
    is_edge = squared_distances <= tolerances * squared_distances[:, -1][neighbor_indices]
    sources, targets = np.nonzero(is_edge)[0], neighbor_indices[is_edge]
    is_within_episode = episodes[sources] == episodes[targets]
    labels = _find_components(sources[is_within_episode], targets[is_within_episode], n_points)

    # Two components overlap if they share _MIN_OVERLAP of the edges that two samples of one distribution would.
    (first, second), edge_counts = np.unique([labels[sources], labels[targets]], axis=1, return_counts=True)
    sizes = np.bincount(labels)
    degrees = np.bincount(labels[sources], minlength=labels.max() + 1)
    expected_counts = (
        np.maximum(degrees[first], neighbor_indices.shape[1] * sizes[first] / 2)
        * sizes[second]
        / (sizes[first] + sizes[second])
    )
    is_overlap = (edge_counts > _MIN_OVERLAP * expected_counts) & (
        np.minimum(sizes[first], sizes[second]) >= _BURST_ROWS
    )
    labels = _find_components(first[is_overlap], second[is_overlap], len(sizes))[labels]

    # The sparse border of a region joins it, which cannot connect two regions.
    is_fragment = np.bincount(labels, np.bincount(inverse))[labels] < _BURST_ROWS
    if is_fragment.any() and not is_fragment.all():
        nearest = NeighborIndex.from_points(points[~is_fragment]).query(points[is_fragment], 1)[0][:, 0]
        labels[is_fragment] = labels[~is_fragment][nearest]
    return labels[inverse]


def _find_components(sources: np.ndarray, targets: np.ndarray, n_nodes: int) -> np.ndarray:
    graph = sparse.coo_array((np.ones(len(sources), bool), (sources, targets)), (n_nodes, n_nodes))
    return csgraph.connected_components(graph, directed=False)[1]


def _find_end(positions: np.ndarray, n_rows: int) -> float | None:
    """Return the position at which the region with rows at the sorted `positions` ended; None if it continues."""
    counts = np.arange(1, len(positions) + 1)
    later_counts = np.arange(len(positions))[::-1]
    durations = positions - positions[0] + 1
    tails = np.maximum(n_rows - 1 - positions, 1e-9)
    rates, later_rates = counts / durations, later_counts / tails
    is_candidate = (later_rates < _MAX_RESOLVED_RATE * rates) & (counts > later_counts)
    if not is_candidate.any():
        return None
    index = np.argmax(
        np.where(is_candidate, xlogy(counts, rates) + xlogy(later_counts, later_rates), -np.inf)
    )
    duration, tail = durations[index], tails[index]
    # The second longest gap is long only if the region has recurred twice, as a night shift does.
    recurrence_gap = np.sort(np.diff(positions[: index + 1], prepend=[positions[0]] * 2))[-2]
    p_value = bdtr(later_counts[index], len(positions) - 1, tail / (duration + tail))
    if p_value > _SIGNIFICANCE_LEVEL or tail < max(min(_GRACE_ROWS, duration / 4), 1.5 * recurrence_gap):
        return None
    return positions[index] + min(10 / rates[index], tail / 2)  # the graph's rows may be a subsample
