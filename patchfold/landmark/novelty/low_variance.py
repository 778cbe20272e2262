"""Low-variance directions of the baseline rows, weighted up as in a Mahalanobis distance."""

import numpy as np

from patchfold.landmark.neighbors.index import as_kernel_array
from patchfold.landmark.numerics import simd as simd
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.simd import LANES

_MAX_DIRECTIONS, _MAX_FEATURES = 16, 256


def fit_low_variance_axes(
    offsets: np.ndarray, feature_mask: np.ndarray, is_time_ordered: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the weighted squared norms of `offsets`, and the (feature, direction) weighted axes or None.

    Only the features in `feature_mask` contribute to the axes.
    """
    squared_norms = compute_squared_norms(offsets)
    selected_offsets = offsets[:, feature_mask]
    if not _has_low_variance_directions(selected_offsets):
        return squared_norms, None
    weighted_norms = _cross_validate_norms(selected_offsets, is_time_ordered)
    weighted_norms += compute_squared_norms(offsets[:, ~feature_mask])
    # A direction with low variance but rare bursts, such as a corner pixel, would dominate the threshold.
    if _compute_tail_ratio(weighted_norms) >= 1.1 * _compute_tail_ratio(squared_norms):
        return squared_norms, None
    weighted_axes = np.zeros((len(feature_mask), min(selected_offsets.shape[1], _MAX_DIRECTIONS)), np.float32)
    weighted_axes[feature_mask] = _compute_weighted_axes(selected_offsets)
    return weighted_norms, weighted_axes


def compute_squared_norms(offsets: np.ndarray, weighted_axes: np.ndarray | None = None) -> np.ndarray:
    """Return the squared norm of each offset, plus that of its projection on `weighted_axes`."""
    squared_norms = np.einsum("ij,ij->i", offsets, offsets, dtype=np.float64)
    if weighted_axes is None:
        return squared_norms
    return squared_norms + compute_squared_norms(offsets @ weighted_axes)


def _compute_tail_ratio(squared_norms: np.ndarray) -> float:
    tail_norm = float(np.sqrt(np.quantile(squared_norms, 0.99, method="weibull")))
    return tail_norm / max(np.sqrt(np.median(squared_norms)), 1e-30)


def _has_low_variance_directions(offsets: np.ndarray) -> bool:
    """Return True if features are so correlated that a fault in one barely changes the Euclidean distance."""
    n_rows, n_features = offsets.shape
    if not 4 <= n_features <= min(_MAX_FEATURES, n_rows // 5):
        return False
    variances = _compute_spectrum(offsets)[0]
    variances = variances[variances > 1e-12 * variances.mean()]  # a constant column needs no weight
    if len(variances) < 4:
        return False
    # The lower Marchenko-Pastur edge: sampling noise alone spreads equal variances down to this.
    noise_floor = np.median(variances) * (1 - np.sqrt(n_features / n_rows)) ** 2
    return bool(np.median(variances) > variances.mean() / 20 and variances[0] < noise_floor / 8)


def _compute_spectrum(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.linalg.eigh(offsets.T.astype(np.float64) @ offsets / len(offsets))


def _compute_weighted_axes(offsets: np.ndarray) -> np.ndarray:
    """Return axes whose projections, added to the distance, raise the smallest variances to about the mean."""
    variances, axes = _compute_spectrum(offsets)
    gains = np.maximum(1 / (variances / variances.mean() + 0.01) - 1, 0)
    return as_kernel_array((axes * np.sqrt(gains))[:, :_MAX_DIRECTIONS])


def _cross_validate_norms(offsets: np.ndarray, is_time_ordered: bool) -> np.ndarray:
    """Measure each fold with axes fitted to the other folds, since in-sample variances are biased low."""
    order, squared_norms = np.arange(len(offsets)), np.empty(len(offsets))
    folds = order * 5 // len(order) if is_time_ordered else order % 5
    for fold in range(5):
        squared_norms[folds == fold] = compute_squared_norms(
            offsets[folds == fold], _compute_weighted_axes(offsets[folds != fold])
        )
    return squared_norms


@kernel
def add_projections(
    rows: np.ndarray, points: np.ndarray, nearest: np.ndarray, axes: np.ndarray, squared_norms: np.ndarray
) -> None:
    """Add ‖(row − nearest point) · axes‖² to `squared_norms`. BLAS rounding would depend on the batch size."""
    for i in range(len(rows)):
        for first_axis in range(0, axes.shape[1], LANES):
            sums = simd.splat(np.float32(0))
            for j in range(rows.shape[1]):
                offset = simd.splat(rows[i, j] - points[nearest[i], j])
                sums = simd.multiply_add(offset, simd.load(axes, j * axes.shape[1] + first_axis), sums)
            squared_norms[i] += simd.reduce_sum(sums * sums)
