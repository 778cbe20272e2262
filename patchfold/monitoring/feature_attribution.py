"""Attribution of an alarm to features: the top features' fractions by column index, and every feature's shift."""

from dataclasses import replace

import numpy as np

from patchfold.landmark.model import Model
from patchfold.landmark.novelty.column_profile import ColumnProfile, mask_missing_values
from patchfold.landmark.novelty.removed_values import compute_row_totals

MAX_REPORTED_FEATURES = 5
#: The smallest reported shifts, in standard deviations: in novel rows, rows with NaN novelty, and normal rows.
MIN_SHIFT_IF_NOVEL, MIN_SHIFT_IF_UNSCORED, MIN_SHIFT_IF_NORMAL = 0.4, 1, 3

#: The column index `model.n_features` denotes the row total.
type FeatureAttribution = tuple[dict[int, float], np.ndarray]


def attribute_by_shift(columns: ColumnProfile, raw_rows: np.ndarray, min_shift: float) -> FeatureAttribution:
    """Attribute by the shift of each feature's distribution. The result is empty if none exceeds `min_shift`."""
    if not len(raw_rows):
        return {}, np.zeros(0)
    shifts, distances = columns.compute_shifts(raw_rows)
    excess_distances = np.maximum(distances - 2 / np.sqrt(len(raw_rows)), 0)
    return _select_top_features(columns, excess_distances**2 * (excess_distances.max() > min_shift)), shifts


def attribute_by_distance(model: Model, raw_rows: np.ndarray, novelty: np.ndarray) -> FeatureAttribution:
    """Attribute by each feature's contribution to the rows' distances: for outliers and broken correlations."""
    if not len(raw_rows):
        return {}, np.zeros(0)
    columns = model.novelty_scale.columns
    # A novelty just above 1 is probably a false alarm, so it gets a small weight.
    weights = np.minimum(novelty - 1, 2)[:, None] * _compute_feature_fractions(model, raw_rows)
    offsets = np.nan_to_num(mask_missing_values(model.scaling, raw_rows) - columns.get_quantile(0.5))
    mean_offsets = np.sum(weights * offsets, axis=0) / np.maximum(weights.sum(axis=0), 1e-300)
    shifts = mean_offsets / columns.compute_robust_std(np.abs(mean_offsets))
    return _select_top_features(columns, weights.sum(axis=0)), shifts


def attribute_to_row_total(model: Model, raw_rows: np.ndarray) -> FeatureAttribution | None:
    """Attribute to the row total if it is out of bounds in most novel `raw_rows`, and no one feature explains that."""
    scale = model.novelty_scale
    if scale.row_totals is None or not len(raw_rows):
        return None
    is_outside = scale.score_removed_values(model.scaling, raw_rows)[:, -1] > 0
    if is_outside.mean() <= 0.5:
        return None
    raw_rows = mask_missing_values(model.scaling, raw_rows[is_outside])
    totals = compute_row_totals(model.scaling, raw_rows)[:, None]
    remainders = totals - np.fmax.reduce(raw_rows - scale.columns.get_quantile(0.5), axis=1, keepdims=True)
    lower_total, upper_total = scale.row_totals.extremes[:, 0]
    if lower_total <= np.median(remainders) <= upper_total < np.median(totals):
        return None
    shifts = np.append(np.zeros(model.n_features), scale.row_totals.compute_shifts(totals)[0])
    return {model.n_features: 1.0}, shifts


def _select_top_features(columns: ColumnProfile, contributions: np.ndarray) -> dict[int, float]:
    """Return the largest fractions of `contributions`. A categorical column's sum goes to its top indicator."""
    contributions = contributions.copy()
    for _, start, stop in columns.categorical_columns:
        top_index = start + np.argmax(contributions[start:stop])
        total = contributions[start:stop].sum()
        contributions[start:stop] = 0
        contributions[top_index] = total
    top_columns = np.argsort(-contributions, kind="stable")[:MAX_REPORTED_FEATURES]
    return {
        int(column): float(contributions[column] / contributions.sum())
        for column in top_columns
        if contributions[column] > contributions.max() / 10
    }


def _compute_feature_fractions(model: Model, raw_rows: np.ndarray) -> np.ndarray:
    """Return each feature's fraction of the squared distance from valid `raw_rows` to their nearest landmarks."""
    scaling, scale = model.scaling, model.novelty_scale
    rows = scaling.apply(raw_rows).rows
    low_variance_axes = scale.low_variance_axes
    nearest = model.index.query(rows, 1)[0][:, 0]
    landmarks = model.index.points[nearest].astype(np.float64)
    if scaling.axes is not None:  # include the PCA residual
        rows = replace(scaling, axes=None).apply(raw_rows).rows
        landmarks = landmarks @ scaling.axes.T
        low_variance_axes = None if low_variance_axes is None else scaling.axes @ low_variance_axes
    offsets = rows - landmarks
    contributions = (
        offsets**2
        if low_variance_axes is None
        else np.maximum(offsets * (offsets + offsets @ low_variance_axes @ low_variance_axes.T), 0)
    )
    thresholds = scale.thresholds[nearest, None].astype(np.float64)
    constant_scores = np.reshape(scale.score_constant_columns(scaling, raw_rows), (-1, 1))
    contributions += scaling.find_changed_constants(raw_rows) * (constant_scores * thresholds) ** 2
    if (
        scale.removed_value_bounds is not None
        and (ignored_columns := scaling.mostly_missing_columns) is not None
    ):
        removed_scores = scale.score_removed_values(scaling, raw_rows)[:, : len(ignored_columns)]
        contributions[:, ignored_columns] += (removed_scores * thresholds) ** 2
    return contributions / np.maximum(contributions.sum(axis=1, keepdims=True), 1e-300)
