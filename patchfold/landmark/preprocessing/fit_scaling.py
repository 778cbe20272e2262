"""Fitting the parameters of a `Scaling` to the sample. The schema makes every decision but that of the PCA step."""

from dataclasses import replace

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.neighbors.metrics import METRICS, is_euclidean
from patchfold.landmark.numerics.dense_linalg import compute_principal_axes
from patchfold.landmark.preprocessing import denoising
from patchfold.landmark.preprocessing.column_statistics import ColumnStatistics
from patchfold.landmark.preprocessing.counts import CountNormalization
from patchfold.landmark.preprocessing.feature_schema import FeatureSchema
from patchfold.landmark.preprocessing.imputation import Imputer
from patchfold.landmark.preprocessing.missing_codes import mask_codes
from patchfold.landmark.preprocessing.sample import Sample, subsample_rows
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.landmark.preprocessing.schema_inference import Preprocessing, infer_schema
from patchfold.landmark.preprocessing.sorted_columns import SortedColumns
from patchfold.schema import AUTO_SCALES

__all__ = ["Preprocessing", "fit_scaling"]

#: The standard deviations whose squared distances float32 can hold.
_MIN_STD, _MAX_STD = 1e-12, 1e12
#: The most standard deviations that a rare flag or category counts as.
_MAX_EVENT_DEVIATIONS = 4


def fit_scaling(sample: Sample, preprocessing: Preprocessing) -> Scaling:
    """Complete the schema of `preprocessing` from `sample`, and fit the preprocessing that it specifies."""
    schema, metric = infer_schema(sample, preprocessing), preprocessing.metric
    features = FeatureSchema(schema, preprocessing.feature_names, len(sample.origin))
    has_codes = features.find_coded_features(sample)
    raw_rows = sample.rows
    if has_codes.any():  # the scan skips a row of NaN, and a row of codes must have no more effect
        has_data = np.isfinite(mask_codes(raw_rows, features.codes)).any(axis=1)
        if has_data.any() and not has_data.all():
            raw_rows, has_codes = raw_rows[has_data], np.ones_like(has_codes)
    scaling = _fit_feature_steps(sample, raw_rows, has_codes, features, preprocessing)
    is_missing = scaling.find_missing_values(subsample_rows(sample.rows, 1 << 17, 1 << 20))
    if is_missing.any() and sample.is_complete and sample.rows.size <= 1 << 20:
        valid_rows = scaling.select_valid_rows(sample)[0].rows
        if 1 < len(valid_rows) < len(raw_rows):  # a small input is fitted to its training rows alone
            scaling = _fit_feature_steps(sample, valid_rows, np.ones_like(has_codes), features, preprocessing)
    return replace(
        scaling,
        axes=_fit_pca_axes(scaling, sample, preprocessing, schema.scale in AUTO_SCALES),
        unit_length=metric in ("cosine", "correlation"),
        fit_metadata={
            "scale_reason": schema.reasons.get("scale"),
            "rescaled_columns": np.flatnonzero(features.scales == "peers").tolist(),
            "sentinels": [
                {"value": code, "columns": indices.tolist()}
                for code, indices in features.iter_found_codes(sample)
            ],
            "rows_with_gaps": float(is_missing.any(axis=1).mean()),
        },
        schema_json=schema.to_json(),
    )


def _fit_feature_steps(
    sample: Sample,
    raw_rows: np.ndarray,
    is_modified: np.ndarray,
    features: FeatureSchema,
    preprocessing: Preprocessing,
) -> Scaling:
    """Fit the steps before PCA to `raw_rows` of `sample`. The scan's moments are used except where `is_modified`."""
    schema, metric = features.schema, preprocessing.metric
    rows, counts = mask_codes(raw_rows, features.codes), None
    if schema.normalize and schema.normalize != "none":
        counts = CountNormalization.fit(rows, schema.normalize)
        rows, is_modified = counts.apply(rows), np.ones_like(is_modified)
    clips_outliers = counts is None and schema.scale not in ("center", "none")
    statistics = ColumnStatistics.from_sample(sample, rows, is_modified, clips_outliers)
    clip_distance = statistics.clip_distance
    if counts and schema.scale == "normalized":
        clip_distance = counts.max_deviations * np.where(statistics.is_varying, statistics.std, np.inf)
    factor = _compute_factors(rows, statistics, features, counts)
    scale = "standard" if schema.scale in ("mixed-units", "normalized") else schema.scale
    if scale in AUTO_SCALES:
        scale = "none" if metric in ("cosine", "correlation", "spearmanr") else "center"
    if scale == "none" and metric != "euclidean":  # constant columns affect angles, correlations and ranks
        is_constant = ~statistics.is_varying & ~statistics.is_mostly_missing
        if schema.scale == "none":
            factor[is_constant] = 1
        else:
            factor[is_constant & ~features.is_indicator] = np.median(factor[statistics.is_varying])
    # Euclidean distances ignore the origin, and centering preserves float32's digits for the differences.
    shift = statistics.mean * (scale != "none" or metric == "euclidean")
    if metric == "euclidean" and not preprocessing.pca:
        shift = _select_center(statistics.mean, rows, factor * statistics.is_varying)
    is_clipped = np.isfinite(clip_distance)
    limits = (clip_distance * np.where(is_clipped, factor, 1)).astype(np.float32)
    scaling = Scaling(
        shift,
        factor,
        statistics.mean,
        center_rows=metric == "correlation",
        limits=limits if is_clipped.any() else None,
        scale=scale,
        sentinels=features.codes,
        detected_code_columns=_get_indices_or_none(features.is_detected),
        indicator_columns=_get_indices_or_none(features.is_indicator),
        counts=counts,
        mostly_missing_columns=_get_indices_or_none(statistics.is_mostly_missing),
        rounding_noise=statistics.rounding_noise if statistics.rounding_noise.any() else None,
    )
    scaled_rows = scaling.scale_features(subsample_rows(raw_rows, 1 << 13, 1 << 21))[0]
    return replace(
        scaling, imputer=Imputer.fit(scaled_rows, METRICS[metric].needs_origin or METRICS[metric].discrete)
    )


def _get_indices_or_none(mask: np.ndarray) -> np.ndarray | None:
    return np.flatnonzero(mask) if mask.any() else None


def _compute_factors(
    rows: np.ndarray, statistics: ColumnStatistics, features: FeatureSchema, counts: CountNormalization | None
) -> np.ndarray:
    """Return the factor of each feature under the schema's scales; 0 for a constant or mostly missing one."""
    scale, is_varying = features.schema.scale, statistics.is_varying
    std, divisors = statistics.std[is_varying], np.ones(is_varying.sum())
    if scale == "standard":
        divisors = std.copy()
    elif scale == "mixed-units":
        mode_fraction = SortedColumns.from_rows(
            subsample_rows(rows, 4096, 1 << 19)[:, is_varying]
        ).median_fraction
        # A column that is one value but for a fraction p of events has events of rms size std / √p.
        event_fraction = np.where(mode_fraction > 0.5, 1 - mode_fraction, 1)
        ranges = np.minimum(statistics.value_range, 2 * statistics.clip_distance)[is_varying]
        event_fraction = np.where(event_fraction > 0, event_fraction, (std / ranges) ** 2)
        divisors = std * np.maximum(1, 1 / (_MAX_EVENT_DEVIATIONS * np.sqrt(event_fraction)))
    elif counts and scale == "normalized":
        divisors = counts.compute_divisors(statistics.mean[is_varying], std)
    scales, is_numeric = features.scales[is_varying], ~features.is_indicator[is_varying]
    divisors = np.select([scales == "standard", scales == "center"], [std, 1], divisors)
    peer_stds = (std / divisors)[is_numeric & (scales != "peers")]
    if not len(peer_stds):
        peer_stds = np.ones(1)
    divisors = np.where(scales == "peers", std / np.clip(std, peer_stds.min(), peer_stds.max()), divisors)
    factor = np.zeros(len(is_varying))
    factor[is_varying] = 1 / divisors
    for column, indices in features.iter_categorical_columns() if scale != "none" else ():
        # The indicators together get the median variance of the numeric features. Two categories are √2 apart.
        total_std = np.sqrt(np.sum(statistics.std[indices] ** 2) / (column.window or 1))
        factor[indices] = (
            is_varying[indices] * np.median(peer_stds) / max(total_std, np.sqrt(2) / _MAX_EVENT_DEVIATIONS)
        )
    if scale == "sparse":  # an all-zero column is one more rare word
        is_zero = ~is_varying & ~statistics.is_mostly_missing & (statistics.mean == 0)
        factor[is_zero & (statistics.rounding_noise == 0) & ~features.is_indicator] = np.median(
            factor[is_varying]
        )
    if _MIN_STD < (max_std := np.max(statistics.std * factor)) < _MAX_STD:
        return factor
    if scale not in AUTO_SCALES:
        raise PatchfoldError(f'Values that vary by {max_std:.1e} need scaling. Pass `scale="standard"`.')
    return factor / max_std


def _fit_pca_axes(
    scaling: Scaling, sample: Sample, preprocessing: Preprocessing, is_auto_scaled: bool
) -> np.ndarray | None:
    """Return the axes of the PCA step, if `pca` requests it or the rows are high-dimensional and mostly noise."""
    if preprocessing.pca:
        rows = scaling.select_valid_rows(sample)[1]
        return compute_principal_axes(rows, min(preprocessing.pca, len(rows)))[0]
    assert scaling.imputer is not None
    if (
        preprocessing.pca is None
        and is_auto_scaled
        and is_euclidean(preprocessing.metric)
        and len(scaling.factor) >= denoising.MIN_DENOISED_FEATURES
        and scaling.imputer.explained < 0.5
    ):
        rows, is_valid, _ = scaling.apply(subsample_rows(sample.rows, 1 << 13, 1 << 25))
        return denoising.fit_denoising_axes(
            rows if is_valid.all() else rows[is_valid],
            preprocessing.min_pca_components,
            scaling.counts is not None,
        )
    return None


def _select_center(mean: np.ndarray, rows: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Return `mean`; or the median, if outliers move the mean so far that float32 would merge the other `rows`."""
    subsample = rows[:: -(-len(rows) // 64)]
    subsample = np.where(np.isfinite(subsample), subsample, mean)
    median = np.median(subsample, axis=0)
    median_radius = np.median(np.linalg.norm((subsample - median) * factor, axis=1))
    return median if 0 < 64 * median_radius < np.linalg.norm((mean - median) * factor) else mean
