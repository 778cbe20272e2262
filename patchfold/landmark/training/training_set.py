"""The training set: the scaled training rows, the validation rows, and landmarks computed from them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.limits import DEFAULT_MAX_LANDMARKS
from patchfold.landmark.neighbors import NeighborSearch
from patchfold.landmark.neighbors.index import compute_cluster_means
from patchfold.landmark.preprocessing.fit_scaling import Preprocessing, fit_scaling
from patchfold.landmark.preprocessing.sample import Sample, ScanOptions
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.landmark.training.classifier import find_classes
from patchfold.landmark.training.landmark_sampling import (
    LandmarkRule,
    PcaProjection,
    assign_landmarks,
    find_distinct_indices,
    is_inlier,
)

#: Up to this many rows, a fit trains and validates on all of them; every one can be a landmark.
SMALL_INPUT_ROWS = 2500
MAX_VALIDATION_ROWS = 3000
_MAX_CLASSES = 1000
_MAX_LANDMARK_VALUES = 6 << 20
MIN_HEBBIAN_ROWS_PER_LANDMARK = 6  # fewer rows per landmark leave the Hebbian graph incomplete


@dataclass(frozen=True)
class TrainingSet:
    sample: Sample
    scaling: Scaling
    rows: np.ndarray  #: distinct scaled training rows, in input order
    sample_indices: np.ndarray  #: the index of each of `rows` in `sample.rows`
    validation_rows: np.ndarray  #: scaled rows that measure quality
    validation_row_indices: np.ndarray  #: the input row index of each
    has_holdout: bool  #: whether the validation rows are excluded from `rows`
    seed: int = 0
    exact_pca: bool = False  #: whether principal axes are the result, rather than a baseline
    is_supervised: bool = False  #: whether labels affect the embedding
    #: The cache of `get_pca_projection` by `n_components`; a fit calls it twice.
    projections: dict[int, Any] = field(default_factory=dict, init=False)

    @classmethod
    def from_sample(
        cls,
        sample: Sample,
        scan_settings: ScanOptions,
        preprocessing: Preprocessing,
        n_components: int,
        n_landmarks: int | None,
    ) -> TrainingSet:
        """Fit the scaling to `sample`, and split its distinct valid rows into training and validation rows."""
        min_row_count = n_components + 2
        if sample.n_valid < min_row_count:
            raise PatchfoldError(
                f"Only {sample.n_valid} of {sample.n_rows:,} rows hold more than NaN, infinity and fill values, "
                f"and {min_row_count} are needed. Check the input."
            )
        scaling = fit_scaling(sample, preprocessing)
        sample, scaled_rows = scaling.select_valid_rows(sample)
        if len(scaled_rows) < min_row_count:
            raise PatchfoldError(
                f"Only {len(scaled_rows)} rows have enough non-missing features; "
                f"`n_components={n_components}` requires {min_row_count}. "
                "Impute the missing values, or exclude the columns that have most of them."
            )
        sample_indices = find_distinct_indices(scaled_rows)
        if len(sample_indices) < min_row_count:
            raise PatchfoldError(
                f"Only {len(sample_indices)} distinct rows were found, so there is no structure to embed: "
                f"{min_row_count - 2} components need {min_row_count}. Lower `n_components`, or check the input."
            )
        shuffled = np.random.default_rng(scan_settings.seed).permutation(sample_indices)
        n_spare_rows = len(sample_indices) - (n_landmarks or 0)
        has_holdout = (
            len(sample_indices) > (SMALL_INPUT_ROWS if sample.is_complete else SMALL_INPUT_ROWS // 5)
            and n_spare_rows >= len(sample_indices) // 5
        )
        n_validation = (
            min(MAX_VALIDATION_ROWS, len(sample_indices) // 5) if has_holdout else MAX_VALIDATION_ROWS
        )
        validation_indices = np.sort(shuffled[:n_validation])
        if has_holdout:
            sample_indices = np.sort(shuffled[len(validation_indices) :])
        validation_rows = scaled_rows[validation_indices]
        for start in range(0, len(sample_indices), 64):  # compact in place: a copy would double the memory
            source_indices = sample_indices[start : start + 64]
            scaled_rows[start : start + len(source_indices)] = scaled_rows[source_indices]
        rows = scaled_rows[: len(sample_indices)]
        return cls(
            sample,
            scaling,
            rows,
            sample_indices,
            validation_rows,
            sample.row_numbers[validation_indices],
            has_holdout,
            scan_settings.seed,
            scan_settings.needs_scatter,
            scan_settings.is_supervised,
        )

    def resolve_n_landmarks(self, rule: LandmarkRule, n_components: int) -> int:
        """Return the rule's explicit count; else all rows of a small input, or one per `rows_per_landmark`."""
        n_rows = len(self.rows)
        max_count = max(rule.max_count, 8 * n_components)
        if rule.explicit_count is not None:
            return min(rule.explicit_count, n_rows)
        if n_rows > SMALL_INPUT_ROWS or not self.sample.is_complete:
            return self.limit_n_landmarks(
                min(max_count, max(n_rows // rule.rows_per_landmark, 256)), n_components
            )
        # A small input is subsampled only by a method whose limit is below the default.
        return self.limit_n_landmarks(
            n_rows if rule.max_count >= DEFAULT_MAX_LANDMARKS else max_count, n_components
        )

    def limit_n_landmarks(self, count: int, n_components: int) -> int:
        """Limit `count` to the number of rows and, for high-dimensional rows, to a bounded number of values."""
        return min(
            count, len(self.rows), max(_MAX_LANDMARK_VALUES // self.rows.shape[1], 256, 4 * n_components)
        )

    @property
    def row_indices(self) -> np.ndarray:
        """The input row index of each of `rows`."""
        return self.sample.row_numbers[self.sample_indices]

    @property
    def selection_mask(self) -> np.ndarray:
        """A mask of the validation rows used for model selection. The reported metrics come from the others."""
        order = np.arange(len(self.validation_rows))
        return order % 2 == 0 if self.has_holdout else order % 8 != 4

    def with_rows(self, rows: np.ndarray, sample_indices: np.ndarray, has_holdout: bool) -> TrainingSet:
        """Return a copy with other `rows` of the same sample, which shares the cached projections."""
        training_set = replace(self, rows=rows, sample_indices=sample_indices, has_holdout=has_holdout)
        vars(training_set).update(sketch=self.sketch, projections=self.projections)
        return training_set

    def create_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @cached_property
    def sketch(self) -> PcaProjection:
        return PcaProjection.from_rows(self.rows)

    @cached_property
    def classes(self) -> np.ndarray | None:
        """The class of each of `rows`, counted from 0, or -1. None unless the method is supervised."""
        if self.sample.labels is None or not self.is_supervised:
            return None
        return encode_labels(self.sample.labels[self.sample_indices])

    def decode_classes(self, classes: np.ndarray | None) -> np.ndarray | None:
        """Return the label of each class code in `classes`, as text; empty for -1."""
        if classes is None or self.classes is None or self.sample.labels is None:
            return None
        codes, first_indices = np.unique(self.classes, return_index=True)
        names = self.sample.labels[self.sample_indices[first_indices[codes >= 0]]].tolist()
        return np.array([*map(str, names), ""])[classes]

    @cached_property
    def _projected_rows(self) -> np.ndarray:
        return self.sketch.transform(self.rows)

    def select_landmarks(self, count: int, sampling: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """Return about `count` landmarks, their projections, one row index for each, and whether they are means."""
        uses_all_rows = count == len(self.rows)
        assignments = (
            np.arange(count)
            if uses_all_rows
            else assign_landmarks(self._projected_rows, count, sampling, self.classes, self.create_rng())
        )
        assigned_indices = np.flatnonzero(assignments >= 0)
        representatives = np.empty(assignments.max() + 1, np.int64)
        representatives[assignments[assigned_indices]] = assigned_indices
        if len(representatives) < len(assigned_indices):
            means, projected_means = (
                compute_cluster_means(rows, assignments + 1, len(representatives) + 1)[0][1:]
                for rows in (self.rows, self._projected_rows)
            )
            return means.astype(np.float64), projected_means, representatives, True
        rows = self.scaling.apply_float64(self.sample.rows[self.sample_indices[representatives]])
        return rows, rows if uses_all_rows else self._projected_rows[representatives], representatives, False

    def find_nearest_pairs(self, landmarks: np.ndarray) -> np.ndarray:
        """Return the two nearest of the projected `landmarks` for each row that is not an outlier."""
        pairs, squared_distances = NeighborSearch().find_neighbors(self._projected_rows, landmarks, 2)
        return pairs[is_inlier(squared_distances[:, 1], pairs[:, 0], 2)]


def encode_labels(labels: np.ndarray) -> np.ndarray:
    """Return class codes for a supervised method, in the order of `labels` as text; -1 if unlabeled."""
    classes, codes = find_classes(labels.astype(np.dtypes.StringDType()))
    if len(classes) < 2:
        raise PatchfoldError(
            f"The labels hold {len(classes)} class, and a supervised method needs two. "
            "Check `y`, or choose an unsupervised method."
        )
    if len(classes) > min(_MAX_CLASSES, max(20, len(labels) // 2)):
        raise PatchfoldError(
            f"The labels hold {len(classes):,} different values, too many to be classes. "
            "Group them first, or check `y`."
        )
    return codes
