"""The inlier training rows that calibrate the novelty score, with leave-one-out corrections."""

from typing import NamedTuple

import numpy as np

from patchfold.landmark.novelty.column_profile import ColumnProfile, compute_tail_fence
from patchfold.landmark.novelty.holdout import HoldoutOffsets
from patchfold.landmark.novelty.low_variance import compute_squared_norms
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.landmark.training.training_set import TrainingSet

#: The largest fractions of rows for which rare flags, and spikes of any kind, count as outliers.
_MAX_FLAGGED_FRACTION, _MAX_SPIKED_FRACTION = 0.1, 0.5


class CalibrationRows(NamedTuple):
    """Proxies for new rows. Outliers are excluded: at 1% of the rows they would determine the threshold."""

    offsets: np.ndarray  #: (row, feature): from the nearest landmark
    pca_residual: np.ndarray  #: the squared norm of each row's PCA residual
    outlier_squared_distances: np.ndarray  #: the squared distances of the excluded outliers

    @classmethod
    def from_offsets(
        cls,
        holdout_offsets: HoldoutOffsets,
        sample_indices: np.ndarray,
        training: TrainingSet,
        columns: ColumnProfile,
    ) -> CalibrationRows:
        """Select the inliers. `sample_indices` maps the row indices of `holdout_offsets` to rows of the sample."""
        sample, scaling = training.sample, training.scaling
        raw_rows = sample.rows[sample_indices[holdout_offsets.row_indices]]
        offsets = _correct_standardization(holdout_offsets.offsets, raw_rows, scaling, sample.n_valid)
        pca_residual = _compute_press_residuals(raw_rows, scaling, len(sample.rows))
        squared_distances = compute_squared_norms(offsets) + pca_residual
        is_inlier = ~_find_spiked_rows(raw_rows, scaling, columns, np.median(squared_distances) / 2)
        distances = np.sqrt(squared_distances)
        is_inlier &= distances <= (
            compute_tail_fence(*np.quantile(distances[is_inlier], [0.88, 0.97])) or np.inf
        )
        return cls(offsets[is_inlier], pca_residual[is_inlier], squared_distances[~is_inlier])

    def compute_outlier_fraction(self, min_distance: float) -> float:
        n_distant = int(np.count_nonzero(self.outlier_squared_distances > min_distance**2))
        return n_distant / (len(self.offsets) + len(self.outlier_squared_distances))


def _correct_standardization(
    offsets: np.ndarray, raw_rows: np.ndarray, scaling: Scaling, n_rows: int
) -> np.ndarray:
    """Rescale `offsets` by leave-one-out standard deviations, because a rare value inflates its column's."""
    if scaling.scale != "standard" or not scaling.is_affine_by_column:
        return offsets
    # The fraction of each column's variance that is due to the other rows.
    remaining_variance = 1 - scaling.scale_and_impute(raw_rows) ** 2 / n_rows
    return offsets / np.sqrt(np.where(remaining_variance > 2 / n_rows, remaining_variance, 1))


def _compute_press_residuals(raw_rows: np.ndarray, scaling: Scaling, n_rows: int) -> np.ndarray:
    """Return each row's leave-one-out squared PCA residual, residual / (1 − leverage)², as in PRESS."""
    if scaling.axes is None:
        return np.zeros(len(raw_rows))
    scores, _, pca_residual = scaling.apply(raw_rows)
    leverage = np.sum(scores**2 / np.maximum(np.mean(scores**2, axis=0), 1e-30), axis=1) / n_rows
    return pca_residual / (1 - np.minimum(leverage, min(2 * leverage.mean(), 0.5))) ** 2


def _find_spiked_rows(
    raw_rows: np.ndarray, scaling: Scaling, columns: ColumnProfile, min_squared_shift: float
) -> np.ndarray:
    """Return a mask of the rows that spikes or rare flags move by over `min_squared_shift`, if those are a minority."""
    spikes = columns.find_spikes(raw_rows)
    if np.mean(spikes[:, columns.is_flag].any(axis=1)) > _MAX_FLAGGED_FRACTION:
        spikes[:, columns.is_sparse] = False  # such values are normal in sparse data
    has_spikes = np.asarray(spikes.any(axis=1))
    if has_spikes.any():
        rows = raw_rows[has_spikes]
        original = scaling.apply(rows)
        despiked = scaling.apply(np.where(spikes[has_spikes], columns.get_quantile(0.5), rows))
        squared_shifts = compute_squared_norms(original.rows - despiked.rows)
        if original.pca_residual is not None:
            squared_shifts += original.pca_residual - despiked.pca_residual
        has_spikes[has_spikes] = squared_shifts > min_squared_shift
    return has_spikes & (has_spikes.mean() < _MAX_SPIKED_FRACTION)
