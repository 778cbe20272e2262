"""Embedding quality after a pinned update, and whether a refit is due."""

from typing import Any

import numpy as np

from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import drop_self_neighbors, find_exact_neighbors
from patchfold.landmark.selection import quality
from patchfold.landmark.selection.reported_metrics import get_metric_n_neighbors

_MAX_QUERY_ROWS = 200
#: A refit is due once a new region's k-NN recall is below this fraction of the fitted region's.
_MIN_RECALL_RATIO = 0.7


def measure_update_quality(model: Model, new_rows: np.ndarray) -> dict[str, Any]:
    """Return the k-NN recall of the scaled `new_rows`, and that of rows in the region of the last fit.

    Neighbors are sought among the validation rows, so a region that collapsed or overlaps another has low recall.
    """
    new_rows = new_rows[:: -(-len(new_rows) // _MAX_QUERY_ROWS)]
    n_validation, metric = len(model.validation_rows), model.settings.metric
    rows = np.concatenate([model.validation_rows, new_rows])
    neighborhoods = model.index.query_tiles(rows, model.mapper.n_required_neighbors or 1)
    embedded = model.mapper.transform(rows, neighborhoods)
    # Include a few new rows, so that a rare cluster has true neighbors among the references.
    reference_indices = np.append(
        np.arange(n_validation), n_validation + np.arange(0, len(new_rows), -(-len(new_rows) // 20))
    )
    n_neighbors = get_metric_n_neighbors(len(reference_indices))

    def compute_recall(query_indices: np.ndarray) -> float:
        self_indices = np.searchsorted(reference_indices, query_indices).clip(max=len(reference_indices) - 1)
        self_indices = np.where(reference_indices[self_indices] == query_indices, self_indices, -1)

        def find_neighbors(points: np.ndarray, metric: str) -> np.ndarray:
            knn = find_exact_neighbors(
                metric, points[query_indices], points[reference_indices], n_neighbors + 1
            )
            return drop_self_neighbors(*knn, self_indices)[0]

        true_neighbors = find_neighbors(rows, metric)
        return round(
            quality.compute_neighbor_overlap(true_neighbors, find_neighbors(embedded, "euclidean")), 4
        )

    nearest = neighborhoods.to_row_order(neighborhoods.neighbor_indices[:, 0])
    fitted_indices = np.flatnonzero(nearest[:n_validation] < model.fit_metadata["n_fitted"])
    previous_quality = model.fit_metadata.get("update_quality", {})
    new_recall = compute_recall(np.arange(n_validation, len(rows)))
    baseline_recall = (
        compute_recall(fitted_indices[:: -(-len(fitted_indices) // _MAX_QUERY_ROWS)])
        if len(fitted_indices) >= n_neighbors
        else previous_quality.get("usual_keep_ratio", new_recall)
    )
    has_low_recall = new_recall < _MIN_RECALL_RATIO * baseline_recall
    return {
        "keep_ratio": new_recall,
        "usual_keep_ratio": baseline_recall,
        "refit_due": previous_quality.get("refit_due", False) or has_low_recall,
    }
