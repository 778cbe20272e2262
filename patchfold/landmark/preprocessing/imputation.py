"""Imputation of a row's missing values from its observed ones, and detection of rows whose position is ambiguous.

The imputed value is the conditional mean under probabilistic PCA (Tipping and Bishop 1999). With axes U, variances λ
and noise σ², let B = U·√(1 − σ²/λ). The precision matrix is (I − BBᵀ)/σ², so for the missing features M, the
observed features O and K = I − B_M B_Mᵀ:

    x_M = K⁻¹ B_M B_Oᵀ x_O, with an expected squared error of σ² tr K⁻¹.

Of that error, σ²·|M| is noise, which says nothing about a row's position. The rest is lost signal.

On curved or clustered data the linear error is pessimistic. There the mean of the reference rows nearest in O replaces
the global mean, and their variance in M replaces the error.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from patchfold.landmark.numerics.jit import helper, kernel
from patchfold.landmark.numerics.serialization import Stored
from patchfold.landmark.preprocessing.denoising import compute_randomized_pca
from patchfold.landmark.preprocessing.sample import subsample_rows

_MAX_AXES, _EM_ITERATIONS = 32, 4
_MAX_REFERENCES, _N_NEIGHBORS = 1024, 16
#: In units of `spacing`: a linear imputation with a smaller error needs no local correction.
_MAX_LINEAR_ERROR = 0.25
#: As a fraction of the total variance: the largest linear error that a local correction can repair on a manifold.
_MAX_CORRECTABLE_ERROR = 0.25
_MAX_LOST_SIGNAL_FRACTION = 0.8
#: The largest fraction of a neighborhood's variance that lies outside its tangent plane, if the data is a surface.
_MAX_SURFACE_RESIDUAL = 0.06


@dataclass(frozen=True)
class Imputer(Stored, kind="imputer"):
    """A probabilistic PCA model of the scaled rows, with reference rows for local corrections."""

    mean: np.ndarray
    loadings: np.ndarray  #: (n_features, n_axes): B
    noise: float  #: σ²
    variance: float  #: summed over all features
    #: The median squared distance between neighboring reference rows. A smaller error changes few neighbors.
    spacing: float = np.inf
    #: (n_features, n_references) float32; None if local corrections would not improve on the linear model.
    references: np.ndarray | None = None
    #: Whether to impute the nearest reference's values, for a metric that needs values that occur in the data.
    copies_nearest: bool = field(default=False, metadata={"stored": "copies"})
    #: Whether a row is valid only if its error is comparable to `spacing`, rather than if enough signal remains.
    requires_precise_position: bool = True
    n_rows: int = 1  #: the number of rows that `loadings` was estimated from

    @classmethod
    def fit(cls, rows: np.ndarray, copies_nearest: bool = False) -> Imputer:
        """Fit to the most complete of the scaled float32 `rows`, which have NaN for missing values."""
        missing_counts = np.isnan(rows).sum(axis=1)
        min_rows = min(max(16 * rows.shape[1], 256), len(rows) * 3 // 4)
        row_count = max(np.count_nonzero(missing_counts == 0), min_rows, 1)
        row_indices = np.sort(np.argsort(missing_counts, kind="stable")[:row_count])
        rows = subsample_rows(rows[row_indices], 2048, 1 << 20)
        is_missing = np.isnan(rows)
        means = np.nansum(rows, axis=0, dtype=np.float64) / np.maximum((~is_missing).sum(axis=0), 1)
        imputed_rows = np.where(is_missing, means.astype(np.float32), rows)
        imputer = cls._from_complete_rows(imputed_rows)
        for _ in range(_EM_ITERATIONS if is_missing.any() else 0):
            updated_rows = rows.copy()
            imputer.fill(updated_rows, is_missing.sum(axis=1).astype(np.uint32))
            imputed_rows = np.where(np.isnan(updated_rows), imputed_rows, updated_rows)
            imputer = cls._from_complete_rows(imputed_rows)
        if copies_nearest:  # the upper median is a value that occurs; NaN sorts last
            medians = np.sort(rows, axis=0)[(~is_missing).sum(axis=0) // 2, np.arange(rows.shape[1])]
            imputed_rows = np.where(is_missing, np.nan_to_num(medians), rows)
        references = np.unique(subsample_rows(imputed_rows, _MAX_REFERENCES, 1 << 18), axis=0)
        spacing, is_surface = _measure_neighborhoods(references)
        # Extrapolate to a full set of references, so that a small input gets no larger tolerance.
        spacing *= min(len(rows) / _MAX_REFERENCES, 1) ** (2 / rows.shape[1])
        is_linear = 2 * _MAX_LINEAR_ERROR * spacing >= _MAX_CORRECTABLE_ERROR * imputer.variance
        return replace(
            imputer,
            spacing=spacing,
            references=None if is_linear and not copies_nearest else references.T.copy(),
            copies_nearest=copies_nearest,
            requires_precise_position=is_surface,
        )

    @classmethod
    def _from_complete_rows(cls, rows: np.ndarray) -> Imputer:
        """Fit the linear model to `rows` without missing values."""
        mean, n_features = rows.mean(axis=0, dtype=np.float64), rows.shape[1]
        centered_rows = rows - mean.astype(np.float32)
        # A few outliers would dominate the variance, and with it every tolerance.
        norms = np.sqrt(np.einsum("ij,ij->i", centered_rows, centered_rows, dtype=np.float64))
        is_inlier = norms <= 3 * np.quantile(norms, 0.9, method="higher")
        if not is_inlier.all() and np.ptp(norms[is_inlier]) > 0:
            mean = rows[is_inlier].mean(axis=0, dtype=np.float64)
            centered_rows = rows[is_inlier] - mean.astype(np.float32)
        n_rows = len(centered_rows)
        variance = max(
            float(np.einsum("ij,ij->", centered_rows, centered_rows, dtype=np.float64)) / n_rows, 1e-300
        )
        n_axes = min(_MAX_AXES if n_features > 2 * _MAX_AXES else n_features, max(n_rows // 4, 1))
        axes, variances = compute_randomized_pca(centered_rows, n_axes)
        noise = max((variance - variances.sum()) / max(n_features - n_axes, 1), 1e-6 * variance / n_features)
        # Axes below the Marchenko–Pastur edge are sampling noise.
        n_axes = max(np.count_nonzero(variances > noise * (1 + np.sqrt(n_features / n_rows)) ** 2), 1)
        loadings = axes * np.sqrt(1 - noise / np.maximum(variances, noise))
        return cls(
            mean, loadings[:, :n_axes].copy(), noise, variance, requires_precise_position=False, n_rows=n_rows
        )

    @property
    def explained(self) -> float:
        """The fraction of the variance that is not noise."""
        return 1 - self.noise * len(self.mean) / self.variance

    def fill(self, rows: np.ndarray, missing_counts: np.ndarray) -> np.ndarray:
        """Impute the NaN of float32 `rows` in place, given their `missing_counts`. Return the mask of valid rows."""
        is_valid = np.ones(len(rows), np.bool_)
        _impute_rows(
            rows,
            missing_counts,
            self.mean,
            self.loadings,
            self.noise,
            self._references,
            min(1 if self.copies_nearest else _N_NEIGHBORS, self._references.shape[1]),
            -1.0 if self.copies_nearest else _MAX_LINEAR_ERROR * self.spacing,
            _MAX_CORRECTABLE_ERROR * self.variance,
            self.requires_precise_position,
            self._tolerance,
            self.n_rows,
            is_valid,
        )
        return is_valid

    def can_impute(self, is_missing: np.ndarray) -> bool:
        """Return True if most rows stay valid without the features in the mask `is_missing`."""
        rows = self.mean[None] if self.references is None else subsample_rows(self.references.T, 64, 0, 64)
        rows = np.where(is_missing, np.nan, rows).astype(np.float32, order="C")
        return bool(self.fill(rows, np.full(len(rows), is_missing.sum(), np.uint32)).mean() > 0.5)

    @cached_property
    def _tolerance(self) -> float:
        """The largest squared error of a valid row if `requires_precise_position`, else its largest lost signal."""
        if self.requires_precise_position:
            spacing = self.spacing / self.variance
            return self.variance * min(max(2 * spacing, np.sqrt(spacing) / 2, 0.02), 0.5)
        squared_norms = np.einsum("ij,ij->j", self.loadings, self.loadings)  # 1 − σ²/λ
        return _MAX_LOST_SIGNAL_FRACTION * self.noise * float(np.sum(squared_norms / (1 - squared_norms)))

    @cached_property
    def _references(self) -> np.ndarray:
        return np.empty((len(self.mean), 0), np.float32) if self.references is None else self.references


def _measure_neighborhoods(rows: np.ndarray) -> tuple[float, bool]:
    """Return the median squared nearest-neighbor distance of the distinct `rows`, and whether they form a surface.

    They do if most neighborhoods are planar although three or more columns vary. A neighborhood in which one of those
    columns is constant does not count, because discrete values make it planar in any table.
    """
    if len(rows) < 2:
        return 0.0, False
    rows = rows[:, np.ptp(rows, axis=0) > 0]
    rows = rows - np.median(rows[:: -(-len(rows) // 32)], axis=0).astype(np.float64)
    probe_indices, squared_norms = np.arange(0, len(rows), -(-len(rows) // 128)), np.vecdot(rows, rows)
    squared_distances = squared_norms[probe_indices, None] + squared_norms - 2 * rows[probe_indices] @ rows.T
    spacing = max(float(np.median(np.partition(squared_distances, 1, axis=1)[:, 1])), 0.0)
    if rows.shape[1] < 3 or len(rows) < 2 * _N_NEIGHBORS:
        return spacing, False
    neighbor_indices = np.argsort(squared_distances[:: -(-len(probe_indices) // 48)], axis=1)
    neighborhoods = rows[neighbor_indices[:, : 2 * _N_NEIGHBORS]]
    small_neighborhoods = neighborhoods[:, : _N_NEIGHBORS // 2]
    is_continuous = np.all(np.ptp(small_neighborhoods, axis=1) > 0, axis=1)
    is_planar = _is_planar(small_neighborhoods[is_continuous])
    # A noisy surface is planar only at a larger scale. With more features, so is any table with two strong factors.
    if rows.shape[1] == 3:
        is_planar |= _is_planar(neighborhoods[is_continuous])
    return spacing, bool(2 * is_planar.sum() > len(neighborhoods))


def _is_planar(neighborhoods: np.ndarray) -> np.ndarray:
    """Return which `neighborhoods`, of shape (n_neighborhoods, n_rows, n_features), lie close to a plane."""
    centered = neighborhoods - neighborhoods.mean(axis=1, keepdims=True)
    n_rows, n_features = centered.shape[1:]
    variances = np.linalg.eigvalsh(centered @ centered.mT if n_rows < n_features else centered.mT @ centered)
    return variances[:, :-2].sum(axis=1) < _MAX_SURFACE_RESIDUAL * variances.sum(axis=1)


@helper
def _invert_precision(
    loadings: np.ndarray,
    missing_indices: np.ndarray,
    n_missing: int,
    pivot_row: np.ndarray,
    inverse: np.ndarray,
) -> float:
    """Write the inverse of K, or of I − B_Mᵀ B_M if that is smaller, to `inverse` (Gauss–Jordan). Return tr K⁻¹."""
    n_axes = loadings.shape[1]
    size = min(n_missing, n_axes)
    for a in range(size):
        for b in range(size):
            inverse[a, b] = a == b
    for term in range(max(n_missing, n_axes)):
        for a in range(size):
            pivot_row[a] = (
                loadings[missing_indices[a], term]
                if n_missing <= n_axes
                else loadings[missing_indices[term], a]
            )
        for a in range(size):
            weight = pivot_row[a]
            for b in range(size):
                inverse[a, b] -= weight * pivot_row[b]
    for pivot in range(size):
        scale = 1 / inverse[pivot, pivot]
        inverse[pivot, pivot] = 1
        for b in range(size):
            pivot_row[b] = inverse[pivot, b] * scale
        for a in range(size):
            weight = inverse[a, pivot]
            inverse[a, pivot] = 0
            for b in range(size):
                inverse[a, b] -= weight * pivot_row[b]
        for b in range(size):
            inverse[pivot, b] = pivot_row[b]
    trace = float(n_missing - size)
    for a in range(size):
        trace += inverse[a, a]
    return trace


@helper
def _write_conditional_mean(
    row: np.ndarray,
    center: np.ndarray,
    loadings: np.ndarray,
    missing_indices: np.ndarray,
    n_missing: int,
    inverse: np.ndarray,
    scores: np.ndarray,
    solution: np.ndarray,
) -> None:
    """Set `row` at `missing_indices` to its conditional mean about `center`."""
    n_axes = loadings.shape[1]
    for a in range(n_axes):
        scores[a] = 0
    for j in range(len(row)):
        offset = row[j] - center[j] if row[j] == row[j] else 0.0
        for a in range(n_axes):
            scores[a] += offset * loadings[j, a]
    size = min(n_missing, n_axes)
    for a in range(size):
        solution[a] = 0
    for a in range(size):
        term = scores[a]
        if n_missing <= n_axes:
            term = 0.0
            for b in range(n_axes):
                term += loadings[missing_indices[a], b] * scores[b]
        for b in range(size):
            solution[b] += term * inverse[a, b]
    for g in range(n_missing):
        value = center[missing_indices[g]]
        if n_missing <= n_axes:
            value += solution[g]
        else:
            for a in range(n_axes):
                value += loadings[missing_indices[g], a] * solution[a]
        row[missing_indices[g]] = value


@helper
def _compute_local_mean(
    row: np.ndarray,
    references: np.ndarray,
    squared_distances: np.ndarray,
    neighbor_indices: np.ndarray,
    center: np.ndarray,
    max_discount: float,
) -> float:
    """Set `center` to the mean of the references nearest in O. Return their variance in M.

    Where M is a function of O, their variance in M is about that in O, which is subtracted up to `max_discount`.
    """
    k = len(neighbor_indices)
    for r in range(len(squared_distances)):
        squared_distances[r] = 0
    for j in range(len(row)):
        value = row[j]
        if value == value:
            for r in range(len(squared_distances)):
                squared_distances[r] += (value - references[j, r]) * (value - references[j, r])
    max_distance = np.float32(np.inf)
    for r in range(len(squared_distances)):
        if r < k or squared_distances[r] < max_distance:
            slot = min(r, k - 1)
            while slot > 0 and squared_distances[neighbor_indices[slot - 1]] > squared_distances[r]:
                neighbor_indices[slot] = neighbor_indices[slot - 1]
                slot -= 1
            neighbor_indices[slot] = r
            max_distance = squared_distances[neighbor_indices[min(r, k - 1)]]
    missing_variance = observed_variance = 0.0
    for j in range(len(row)):
        total = variance = 0.0
        for slot in range(k):
            total += references[j, neighbor_indices[slot]]
        center[j] = total / k
        for slot in range(k):
            variance += (references[j, neighbor_indices[slot]] - center[j]) ** 2 / k
        if row[j] == row[j]:
            observed_variance += variance
        else:
            missing_variance += variance
    return missing_variance - min(observed_variance, max_discount)


@kernel
def _impute_rows(
    rows: np.ndarray,
    missing_counts: np.ndarray,
    mean: np.ndarray,
    loadings: np.ndarray,
    noise: float,
    references: np.ndarray,
    k: int,
    max_linear_error: float,
    max_correctable_error: float,
    requires_precise_position: bool,
    tolerance: float,
    n_fitted_rows: int,
    is_valid: np.ndarray,
) -> None:
    """Impute the valid `rows` in place, and set `is_valid`. Errors above `max_linear_error` get a local correction."""
    n_features, n_axes = loadings.shape
    missing_indices, center = np.full(n_features, -1), np.empty(n_features)
    inverse, scores, solution = np.empty((n_axes, n_axes)), np.empty(n_axes), np.empty(n_axes)
    squared_distances, neighbor_indices = np.empty(references.shape[1], np.float32), np.empty(k, np.int64)
    proxy_row, n_missing, error = np.empty(n_features, np.float32), 0, 0.0
    for i in range(len(rows)):
        if missing_counts[i] == 0:
            continue
        row, count, has_same_pattern = rows[i], 0, missing_counts[i] == n_missing
        for j in range(n_features):
            if row[j] != row[j]:
                has_same_pattern &= missing_indices[count] == j
                missing_indices[count] = j
                count += 1
        n_missing = count
        if not has_same_pattern:  # a batch that lacks a column needs one inversion only
            error = noise * _invert_precision(loadings, missing_indices, n_missing, scores, inverse)
        is_local = k > 0 and error > max_linear_error
        if requires_precise_position:
            is_local &= error <= tolerance or (error <= max_correctable_error and 3 * n_missing < n_features)
        local_error = error
        if is_local:
            local_error = _compute_local_mean(
                row, references, squared_distances, neighbor_indices, center, tolerance
            )
        if not requires_precise_position:
            # The sampling error of the loadings makes even uninformative features seem to reduce the error.
            overfit = _MAX_LOST_SIGNAL_FRACTION * (n_features - n_missing) / n_fitted_rows
            is_valid[i] = n_missing < n_features and (error - noise * n_missing) * (1 + overfit) <= tolerance
        else:
            if is_local and local_error > tolerance and squared_distances[neighbor_indices[0]] > tolerance:
                # An outlier's neighbors are spread along the boundary, so test its nearest reference instead.
                for j in range(n_features):
                    proxy_row[j] = references[j, neighbor_indices[0]] if row[j] == row[j] else row[j]
                local_error = _compute_local_mean(
                    proxy_row, references, squared_distances, neighbor_indices, center, tolerance
                )
            is_valid[i] = n_missing < n_features and min(error, local_error) <= tolerance
        if is_valid[i] and k == 1:
            for g in range(n_missing):
                row[missing_indices[g]] = center[missing_indices[g]]
        elif is_valid[i]:
            origin = center if is_local else mean
            _write_conditional_mean(
                row, origin, loadings, missing_indices, n_missing, inverse, scores, solution
            )
