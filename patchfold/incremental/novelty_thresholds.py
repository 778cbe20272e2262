"""Novelty thresholds for the landmarks that an update added."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csgraph

from patchfold.incremental.extension import ExtendedModel
from patchfold.incremental.neighbor_embedding import is_neighbor_embedding
from patchfold.landmark.model import Model
from patchfold.landmark.novelty import holdout
from patchfold.landmark.novelty.column_profile import ColumnProfile
from patchfold.landmark.novelty.novelty_scale import NoveltyScale, compute_novelty_threshold
from patchfold.landmark.selection.candidate_graphs import MAX_MANIFOLD_DIMENSION

#: The largest ratio of an added landmark's threshold to the fit's. Rows beyond it stay novel until more arrive.
_MAX_THRESHOLD_RATIO = 4
#: The first rows of a new region underestimate its extent.
_THRESHOLD_MARGIN = 1.15
_MAX_TANGENT_ROWS = 256


def extend_novelty_scale(
    old_model: Model, extended: ExtendedModel, rows: np.ndarray, pca_residual: np.ndarray | None
) -> NoveltyScale:
    """Calibrate a threshold for each connected component of added landmarks from its scaled `rows`."""
    scale = old_model.novelty_scale
    index = extended.model.index
    n_old = len(old_model.coordinates)
    component_labels = csgraph.connected_components(extended.adjacency[n_old:, n_old:], directed=False)[1]
    min_threshold = scale.thresholds.min()
    if pca_residual is None:
        pca_residual = np.zeros(len(rows))
    thresholds = np.full(len(component_labels), min_threshold, np.float32)
    tangents = None
    assignments = index.query(rows, 1)[0][:, 0] - n_old
    if len(component_labels) and (scale.tangents is not None or _is_manifold_model(old_model)):
        tangents = _fit_tangents(
            rows, assignments, len(component_labels), old_model.n_components, scale.spacing
        )
    if len(rows) and len(component_labels):
        # Without tangents, sparser landmarks need increasingly large thresholds.
        nearby_thresholds = (
            min_threshold
            if tangents is not None
            else scale.thresholds[old_model.index.query(index.points[n_old:], 1)[0][:, 0]]
        )
        max_thresholds = np.broadcast_to(
            _MAX_THRESHOLD_RATIO * nearby_thresholds + np.sqrt(np.quantile(pca_residual, 0.99)),
            len(component_labels),
        )
        holdouts = (
            holdout.compute_leave_one_out_offsets(rows, index),
            holdout.compute_block_holdout_offsets(rows, index, old_model.settings.metric),
        )
        for holdout_offsets in filter(None, holdouts):
            query_assignments = assignments[holdout_offsets.row_indices]
            squared_adjustment = pca_residual[holdout_offsets.row_indices]
            if tangents is not None:
                query_tangents = tangents[np.maximum(query_assignments, 0)]
                projections = np.einsum("iaj,ij->ia", query_tangents, holdout_offsets.offsets)
                squared_adjustment = squared_adjustment - np.sum(projections**2, 1)
            for component in np.unique(component_labels[query_assignments[query_assignments >= 0]]):
                landmark_mask = component_labels == component
                row_mask = (query_assignments >= 0) & landmark_mask[np.maximum(query_assignments, 0)]
                threshold = _THRESHOLD_MARGIN * compute_novelty_threshold(
                    holdout_offsets.offsets[row_mask], scale.low_variance_axes, squared_adjustment[row_mask]
                )
                thresholds[landmark_mask] = np.maximum(
                    thresholds[landmark_mask], np.minimum(threshold, max_thresholds[landmark_mask])
                )
    if scale.tangents is not None:
        tangents = scale.tangents if tangents is None else np.concatenate([scale.tangents, tangents])
    return replace(
        scale,
        thresholds=np.append(scale.thresholds, thresholds),
        columns=_update_column_profile(old_model),
        is_singleton=None if scale.is_singleton is None else np.pad(scale.is_singleton, (0, len(thresholds))),
        tangents=tangents,
    )


def _is_manifold_model(model: Model) -> bool:
    max_components = min(MAX_MANIFOLD_DIMENSION, model.scaling.n_scaled_features - 1)
    return not is_neighbor_embedding(model) and model.n_components <= max_components


def _fit_tangents(
    rows: np.ndarray, assignments: np.ndarray, n_added: int, n_components: int, spacing: float
) -> np.ndarray:
    """Return each added landmark's principal axes, weighted to shrink its rows' deviation below `spacing`.

    Sparser landmarks then cover more beyond their own rows, so a continuing drift needs fewer and fewer.
    """
    tangents = np.zeros((n_added, n_components, rows.shape[1]), np.float32)
    row_counts = np.bincount(assignments[assignments >= 0], minlength=n_added)
    for landmark in np.flatnonzero(row_counts >= 4 * (n_components + 1)):
        assigned_rows = rows[assignments == landmark][:_MAX_TANGENT_ROWS].astype(np.float64)
        centered = assigned_rows - assigned_rows.mean(axis=0)
        _, singular_values, axes = np.linalg.svd(centered, full_matrices=False)
        variance = max(np.sum(singular_values[:n_components] ** 2) / len(assigned_rows), spacing**2 / 2)
        tangents[landmark] = (
            axes[:n_components] * np.sqrt(1 - (spacing**2 / 2 / variance) ** 1.5) if variance else 0
        )
    return tangents


def _update_column_profile(model: Model) -> ColumnProfile:
    """Recompute the baseline quantiles from the validation rows, if the scaling can be inverted."""
    columns, scaling = model.novelty_scale.columns, model.scaling
    if not scaling.is_affine_by_column or scaling.counts is not None:
        return columns
    return columns.with_quantiles_from(
        scaling.invert(model.validation_rows[:: 1 + model.validation_rows.size // (1 << 20)])
    )
