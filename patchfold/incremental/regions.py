"""Detection of new regions among appended rows, and selection of their landmarks."""

import numpy as np

from patchfold.incremental.priority_sample import PrioritySample
from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import NeighborIndex
from patchfold.landmark.neighbors.index import compute_cluster_means
from patchfold.landmark.novelty.column_profile import mask_missing_values
from patchfold.landmark.novelty.novelty_scale import FALSE_ALARM_RATE
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.training.landmark_sampling import (
    PcaProjection,
    cluster_by_kmeans,
    find_distinct_indices,
    is_outlier,
)
from patchfold.monitoring.outages import find_new_codes, find_outages

MIN_CLUSTER_SIZE = 4  # fewer rows than this are outliers, however close together
_MAX_BASELINE_NOVEL_FRACTION = 0.15  # a higher novel fraction in a region is not explained by false alarms
MAX_OUTLIER_FRACTION = 0.02  # up to this fraction of a column, spikes are outliers and not a new state
_ROWS_PER_LANDMARK, _BASE_LANDMARK_COUNT = 8, 512
_MAX_CLUSTERED_ROWS = 16384


def find_usable_rows(model: Model, sample: PrioritySample, row_weights: np.ndarray) -> np.ndarray:
    """Return a mask that excludes outages, new missing-value codes, unseen categories and rare spikes."""
    columns = model.novelty_scale.columns
    raw_rows = mask_missing_values(model.scaling, sample.rows)
    spikes = columns.find_spikes(raw_rows) & ~columns.is_indicator
    is_usable = np.ones(len(raw_rows), bool)
    for outage in find_outages(columns, raw_rows, sample.numbers):
        # A stuck sensor repeats a baseline value. A constant value far from the baseline is a new state.
        is_usable &= ~outage.is_affected | spikes[:, outage.column]
    is_repeated = np.append(False, np.all(sample.rows[1:] == sample.rows[:-1], axis=1))
    is_cluster_feature = np.sum(spikes[sample.in_new_group], axis=0) > np.sum(spikes, axis=0) / 2
    is_rare = np.average(spikes, axis=0, weights=row_weights) < MAX_OUTLIER_FRACTION
    outlier_counts = np.sum(spikes & is_rare & ~is_cluster_feature, axis=1)
    is_usable &= (outlier_counts == 0) | (spikes.sum(axis=1) > min(2, model.n_features // 2))
    is_usable |= is_repeated  # an idle system is a valid state, and costs one landmark
    if columns.categorical_columns:
        # All unseen categories share one indicator, so learning one would hide the others.
        unseen_indicators = [stop - 1 for *_, stop in columns.categorical_columns]
        is_usable &= ~model.scaling.find_changed_constants(sample.rows)[:, unseen_indicators].any(axis=1)
    return is_usable & ~find_new_codes(model, raw_rows).any(axis=1)


def select_novel_rows(
    model: Model, rows: np.ndarray, novelty: np.ndarray, in_new_group: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """Return the indices of the scaled `rows` to learn: new clusters, and novel rows less outliers and false alarms."""
    selected_indices = np.union1d(
        _select_distant_rows(model, rows, novelty, row_weights), np.flatnonzero(in_new_group)
    )
    if len(selected_indices) < MIN_CLUSTER_SIZE:
        return selected_indices[:0]
    selected_indices = selected_indices[find_distinct_indices(rows[selected_indices])]
    if len(selected_indices) > _MAX_CLUSTERED_ROWS:  # among so many, outliers have no weight
        return selected_indices
    return selected_indices[~is_outlier(rows[selected_indices])]


def _select_distant_rows(
    model: Model, rows: np.ndarray, novelty: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    novel_indices, points = np.flatnonzero(novelty > 1), model.index.points
    if len(novel_indices) < MIN_CLUSTER_SIZE:
        return novel_indices[:0]
    nearest, squared_distances = (values[:, 0] for values in model.index.query(rows, 1))
    regions = nearest
    novel_fraction = np.average(novelty > 1, weights=row_weights)
    if novel_fraction <= 4 * FALSE_ALARM_RATE or isinstance(model.mapper, MeanShiftMapper):
        # The rows of a single landmark are too few for a test, or may be the tail of the baseline.
        n_regions = round(1.5 * np.sqrt(min(len(points), 8192)))
        center_indices = np.random.default_rng(0).permutation(len(points))[:n_regions]
        regions = NeighborIndex.from_points(points[center_indices]).query(rows, 1)[0][:, 0]
    novel_weights = np.bincount(regions, row_weights * (novelty > 1))
    region_fractions = novel_weights / np.maximum(np.bincount(regions, row_weights), 1)
    in_excess = (region_fractions > _MAX_BASELINE_NOVEL_FRACTION) & (
        np.bincount(regions[novel_indices], minlength=len(region_fractions)) >= MIN_CLUSTER_SIZE
    )
    # Where many rows are novel, those just below the threshold belong to the same new region.
    border_indices = np.flatnonzero(
        in_excess[regions] & (novelty > model.novelty_scale.upper_decile) & (novelty <= 1)
    )
    if novel_fraction > _MAX_BASELINE_NOVEL_FRACTION:
        in_excess[:] = True
    search = model.settings.neighbor_search
    squared_to_neighbors = search.build_index_and_graph(rows[novel_indices], MIN_CLUSTER_SIZE - 1)[2]
    neighbor_distances = np.sqrt(squared_to_neighbors[:, -1])
    landmark_distances = np.sqrt(squared_distances[novel_indices])
    is_distant_cluster = (novelty[novel_indices] > 2) & (neighbor_distances < landmark_distances / 3)
    # Scattered outliers are about as far from each other as from the landmarks, and beyond the threshold.
    is_close = neighbor_distances < 4 * model.novelty_scale.thresholds[nearest[novel_indices]]
    is_dense = (np.median(neighbor_distances) < np.median(landmark_distances) * 1.1) & (
        neighbor_distances <= 8 * np.quantile(neighbor_distances, 0.25)
    )
    selected_indices = novel_indices[
        is_distant_cluster | (in_excess[regions[novel_indices]] & (is_close | is_dense))
    ]
    if len(selected_indices) >= MIN_CLUSTER_SIZE:
        return np.union1d(selected_indices, border_indices)
    return selected_indices[:0]


def select_new_landmarks(model: Model, rows: np.ndarray, n_rows: float, n_appended: float) -> np.ndarray:
    """Return landmarks for `rows`, which represent `n_rows` of the `n_appended` rows since the last update."""
    settings = model.settings
    rng = np.random.default_rng(model.settings.random_state)
    n_total = model.fit_metadata["rows_learned"] + n_appended
    n_landmarks = len(model.coordinates)
    if isinstance(model.mapper, MeanShiftMapper):  # its landmarks are a sample of the rows
        full_fit_count = settings.n_landmarks or settings.scan_settings.compute_sample_size(model.n_features)
        count = _limit_landmark_count(
            max(n_rows * full_fit_count / n_total, _BASE_LANDMARK_COUNT // 2),
            n_landmarks,
            full_fit_count,
            model.n_components,
        )
        return rows[np.sort(rng.permutation(len(rows))[:count])]
    full_fit_count = settings.n_landmarks or max(
        model.fit_metadata.get("n_fitted", n_landmarks), _BASE_LANDMARK_COUNT // 2
    )
    projected_rows = PcaProjection.from_rows(rows).transform(rows)
    proportional_count = min(n_rows * n_landmarks / n_total, _BASE_LANDMARK_COUNT // 2)
    requested_count = max(
        _find_count_for_spacing(rows, projected_rows, model.novelty_scale.spacing, full_fit_count, rng),
        proportional_count,
    )
    count = _limit_landmark_count(
        min(requested_count, len(rows)), n_landmarks, full_fit_count, model.n_components
    )
    if count >= len(rows):
        return rows
    clusters = cluster_by_kmeans(projected_rows, count, rng)
    return compute_cluster_means(rows, clusters + 1, clusters.max() + 2)[0][1:]


def _limit_landmark_count(
    requested_count: float, n_landmarks: int, full_fit_count: int, n_components: int
) -> int:
    """Grant `requested_count` until the model has `full_fit_count` landmarks, and fewer after that.

    As in a full fit over a larger volume V, dm = dV·exp((full_fit_count − m)/b), so the count m grows with log V.
    A region always gets the minimum that its shape needs.
    """
    linear_count = np.clip(full_fit_count - n_landmarks, 0, requested_count)
    scale = full_fit_count / 3
    logarithmic_count = scale * np.log1p(
        (requested_count - linear_count) / scale * np.exp(min(full_fit_count - n_landmarks, 0) / scale)
    )
    return max(round(linear_count + logarithmic_count), round(np.sqrt(requested_count) / 2), n_components)


def _find_count_for_spacing(
    rows: np.ndarray, projected_rows: np.ndarray, spacing: float, max_count: int, rng: np.random.Generator
) -> int:
    """Return the fewest centroids with a median held-out distance within `spacing`, or else the best count tried."""
    if len(rows) < 4 * MIN_CLUSTER_SIZE:
        return len(rows)
    order = rng.permutation(len(rows))[:_MAX_CLUSTERED_ROWS]
    test_indices, train_indices = np.split(order, [min(len(order) // 4, 256)])
    max_count = min(max(len(rows) // _ROWS_PER_LANDMARK, _BASE_LANDMARK_COUNT), max_count)
    count = 2 * MIN_CLUSTER_SIZE
    best_count, best_distance = count, np.inf
    while count < min(max_count, len(train_indices)):
        centroid_index = NeighborIndex.from_points(projected_rows[train_indices[:count]])
        assignments = centroid_index.query(projected_rows[train_indices], 1)[0][:, 0]
        means, sizes = compute_cluster_means(rows[train_indices], assignments, count)
        distance = np.sqrt(
            np.median(NeighborIndex.from_points(means[sizes > 0]).query(rows[test_indices], 1)[1])
        )
        if distance <= spacing:
            return count
        if distance < 0.95 * best_distance:
            best_count, best_distance = count, distance
        elif count > 3 * best_count:
            return best_count
        count += count // 2
    return max_count if 3 * best_count >= count else best_count
