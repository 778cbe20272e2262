"""The fitted model. Every interface transforms rows through `Model.transform_block`."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from patchfold.errors import PatchfoldError
from patchfold.landmark.graph.layout import OutOfSampleMapper
from patchfold.landmark.neighbors import NeighborIndex
from patchfold.landmark.novelty.novelty_scale import NoveltyScale
from patchfold.landmark.numerics.dense_linalg import compute_pca_scores
from patchfold.landmark.numerics.serialization import Stored
from patchfold.landmark.numerics.threads import use_threads
from patchfold.landmark.out_of_sample.linear import LinearMapper
from patchfold.landmark.preprocessing.input_validation import to_feature_matrix
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.landmark.record_types import MODEL_RECORD_TYPES
from patchfold.landmark.selection import reported_metrics
from patchfold.landmark.settings import Settings
from patchfold.landmark.training.classifier import MAX_VOTERS, MIN_VOTERS, Classifier
from patchfold.landmark.training.training_set import TrainingSet
from patchfold.schema import Schema

EMBEDDED, NO_DATA = 1, 2


class TransformResult(NamedTuple):
    """The per-row outputs of `Model.transform_block`. Field names are the names of a store's outputs."""

    embedding: np.ndarray  #: (row, component) float32, NaN for no data
    #: (row,) float32, NaN for no data and for a row that its observed values do not determine.
    novelty: np.ndarray
    status: np.ndarray  #: (row,) uint8
    missing: np.ndarray  #: (row,) uint32: the number of missing features
    #: (row,): the majority label and its vote fraction, reduced for novel rows. None without a classifier.
    predicted_label: np.ndarray | None = None
    label_confidence: np.ndarray | None = None

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return the fields that are not None, by name."""
        return {name: values for name, values in self._asdict().items() if values is not None}


@dataclass(frozen=True, eq=False, repr=False)
class Model(Stored, kind="model"):
    """An immutable, thread-safe fitted model. A row's result depends only on that row and the model."""

    nested_types = MODEL_RECORD_TYPES

    settings_dict: dict[str, Any] = field(metadata={"stored": "chosen"})  #: the settings, by name
    feature_names: list[str] | None
    scaling: Scaling
    index: NeighborIndex  #: holds the landmarks
    coordinates: np.ndarray  #: (landmark, component)
    mapper: OutOfSampleMapper = field(metadata={"stored": "map"})
    novelty_scale: NoveltyScale = field(metadata={"stored": "yardstick"})
    fit_metadata: dict[str, Any] = field(metadata={"stored": "facts"})  #: JSON values that describe the fit
    #: Scaled rows on which quality is measured, their PCA embedding if stored, and their input row indices.
    validation_rows: np.ndarray = field(metadata={"stored": "judges"})
    validation_pca_embedding: np.ndarray | None = field(metadata={"stored": "judges_by_pca"})
    validation_row_indices: np.ndarray = field(metadata={"stored": "judge_numbers"})
    labels: np.ndarray | None = None  #: each landmark's label as text, "" for none; only if supervised
    classifier: Classifier | None = None
    #: The validation rows whose metrics are reported, if the others were used for model selection or fitting.
    validation_test_indices: np.ndarray | None = field(default=None, metadata={"stored": "validation_tested"})
    #: The embedding of the validation rows before the test rows became landmarks, if they did.
    validation_embedding: np.ndarray | None = None
    #: (n_points, 2) int64: the hash and the input row of the points that were fitted, by which `delete` finds them.
    point_origins: np.ndarray | None = None

    def transform_block(self, block: np.ndarray, with_novelty: bool = True) -> TransformResult:
        """Transform the raw rows `block`, of shape (n_rows, n_features).

        Each row is scaled, its nearest landmarks are found, and the out-of-sample mapper computes its coordinates.
        If `with_novelty` is False, `novelty` is not measured and no labels are predicted.
        """
        embedding = np.empty((len(block), self.n_components), np.float32)
        novelty = np.zeros(len(block), np.float32)
        status = np.full(len(block), EMBEDDED, np.uint8)
        missing = np.empty(len(block), np.uint32)
        classifier = self.classifier if with_novelty else None
        if classifier:
            class_indices = np.full(len(block), -1, np.int32)
            confidence = np.zeros(len(block), np.float32)
        is_determined = np.empty(len(block), bool)
        k = (
            self._n_voting_neighbors
            if classifier
            else max(self.mapper.n_required_neighbors, int(with_novelty))
        )
        batch_rows = self.index.get_batch_size(k, self.n_features)
        batch_rows = -(-len(block) // -(-len(block) // batch_rows)) if len(block) else 1
        for start in range(0, len(block), batch_rows):
            selection: Any = slice(start, start + batch_rows)
            scaled_rows, missing[selection] = self.scaling.apply_and_count_missing(block[selection])
            rows, is_valid, pca_residual = scaled_rows
            is_determined[selection] = is_valid
            if not is_valid.all():  # a row whose detected codes leave it undetermined is still imputed
                is_valid = ~np.isnan(rows).any(axis=1)
            if not is_valid.all():
                invalid_indices = start + np.flatnonzero(~is_valid)
                selection = start + np.flatnonzero(is_valid)
                embedding[invalid_indices] = np.nan
                novelty[invalid_indices] = np.nan
                status[invalid_indices] = NO_DATA
                rows, pca_residual = rows[is_valid], None if pca_residual is None else pca_residual[is_valid]
            neighborhoods: Any = self.index.query_tiles(rows, k) if k else None
            embedding[selection] = self.mapper.transform(
                rows, neighborhoods and neighborhoods.truncate(self.mapper.n_required_neighbors)
            )
            if with_novelty:
                novelty[selection] = self.novelty_scale.score_rows(rows, neighborhoods, pca_residual)
            if classifier:
                class_indices[selection], confidence[selection] = classifier.predict_codes(neighborhoods)
        if with_novelty:
            novelty += self.novelty_scale.score_raw_values(self.scaling, block)
        novelty[~is_determined] = np.nan
        if not classifier:
            return TransformResult(embedding, novelty, status, missing)
        class_indices[~is_determined] = -1
        # This propagates NaN to the confidence of rows with no data.
        novelty_discount = np.square(1 / np.maximum(novelty, 1))
        return TransformResult(
            embedding,
            novelty,
            status,
            missing,
            classifier.decode_labels(class_indices),
            confidence * novelty_discount**2,
        )

    def transform_scaled_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the coordinates of one batch of finite, scaled float32 `rows`, such as the validation rows."""
        return self.mapper.transform(
            rows, self.index.query_tiles(rows, self.mapper.n_required_neighbors or 1)
        )

    def transform(self, rows: Any) -> np.ndarray:
        """Compute the embedding of new rows.

        Parameters
        ----------
        rows : array, table or sparse matrix of shape (n_rows, n_features)
            Named columns are matched by name.

        Returns
        -------
        float32 array of shape (n_rows, n_components)

        Examples
        --------
        >>> store.model.transform(rows[500:]).shape
        (100, 2)
        """
        return self._transform_input(rows, with_novelty=False).embedding

    def novelty(self, rows: Any) -> np.ndarray:
        """Compute each row's novelty score: its normalized distance from the training data.

        Parameters
        ----------
        rows : array, table or sparse matrix of shape (n_rows, n_features)
            Named columns are matched by name.

        Returns
        -------
        float32 array of shape (n_rows,)
            About 1% of rows like the training ones exceed 1.

        Examples
        --------
        >>> bool(store.model.novelty(rows[:5] + 10).min() > 1)
        True
        """
        return self._transform_input(rows, with_novelty=True).novelty

    def predict(self, rows: Any) -> np.ndarray:
        """Label rows by a vote of their nearest landmarks. The model must have been fitted with labels.

        Parameters
        ----------
        rows : array, table or sparse matrix of shape (n_rows, n_features)
            Named columns are matched by name.

        Returns
        -------
        array of shape (n_rows,)
            In the dtype of the labels. A row with no coordinates gets an empty string, -1 or NaN.

        Examples
        --------
        >>> store.model.predict([[2, 0, 0, 0], [-2, 0, 0, 0]]).tolist()
        ['high', 'low']
        """
        self.require_classifier()
        return self._transform_input(rows, with_novelty=True).to_dict()["predicted_label"]

    def require_classifier(self) -> None:
        """Raise PatchfoldError if the model has no classifier."""
        if self.classifier is None:
            raise PatchfoldError(
                "The model has no classes to predict. Fit it with a `y` that holds classes, not measurements."
            )

    def with_classifier(self, training: TrainingSet) -> Model:
        """Return a copy with a classifier fitted to the labeled rows of `training`, or self if there are none."""
        sample = training.sample
        if sample.labels is None:
            return self
        rows, labels = training.rows, sample.labels[training.sample_indices]
        if len(rows) < len(sample.rows):  # duplicates and validation rows also vote
            rows, labels = self.scaling.apply(sample.rows).rows, sample.labels
        if sample.extra_rows is not None and sample.extra_labels is not None:
            scaled_extra_rows, is_valid, _ = self.scaling.apply(sample.extra_rows)
            rows = np.concatenate([rows, scaled_extra_rows[is_valid]])
            labels = np.concatenate([labels, sample.extra_labels[is_valid]])
        classifier = Classifier.fit(
            self.index, rows, labels, self._n_voting_neighbors, self.settings.neighbor_search
        )
        return replace(self, classifier=classifier)

    def inverse_transform(self, coordinates: Any) -> np.ndarray:
        """Reconstruct raw rows from embedding coordinates, by interpolating the nearest landmarks.

        Parameters
        ----------
        coordinates : array of shape (n_rows, n_components)
            Points in the embedding space.

        Returns
        -------
        array of shape (n_rows, n_features)

        Examples
        --------
        >>> store.model.inverse_transform([[0, 0]]).shape
        (1, 4)
        """
        coordinates = to_feature_matrix(coordinates, self.n_components, None).astype(np.float32)
        is_valid = np.isfinite(coordinates).all(axis=1)
        rows = np.full((len(coordinates), self.n_features), np.nan)
        rows[is_valid] = self.scaling.invert(self._reconstruct_scaled_rows(coordinates[is_valid]))
        return rows

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The fit metadata with its quality metrics, which are computed on first access."""
        if "quality" in self.fit_metadata:
            return self.fit_metadata
        with use_threads(1):
            embedding = self.validation_embedding
            if embedding is None:
                embedding = self.transform_scaled_rows(self.validation_rows)
            pca_embedding = self.validation_pca_embedding
            if pca_embedding is None:
                pca_embedding = compute_pca_scores(self.validation_rows, self.n_components)
            metrics = reported_metrics.compute_summary_metrics(
                self.validation_rows,
                embedding,
                pca_embedding,
                self.settings.metric,
                self.validation_test_indices,
            )
            metrics |= reported_metrics.compute_extended_metrics(
                self.validation_rows, embedding, self._reconstruct_scaled_rows(embedding)
            )
        measurements: dict[str, Any] = {
            "intrinsic_dimension": metrics.pop("intrinsic_dimension"),
            "quality": metrics | self.fit_metadata.get("fine", {}),
        }
        fit_metadata = {name: value for name, value in self.fit_metadata.items() if name != "fine"}
        return fit_metadata | measurements | self.preprocessing_summary

    @property
    def preprocessing_summary(self) -> dict[str, Any]:
        """The preprocessing and class count entries of `summary`, available without computing any metric."""
        classes = {} if self.classifier is None else {"n_classes": len(self.classifier.names)}
        return self.scaling.summarize(self.feature_names) | classes

    def to_state(self, prefix: str = "") -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        arrays, attributes = super().to_state(prefix)
        return arrays, {**attributes, "chosen": self.settings.to_json(), "facts": self.summary}

    @cached_property
    def settings(self) -> Settings:
        return Settings(**self.settings_dict)

    @cached_property
    def schema(self) -> Schema | None:
        """The decisions about the input's columns and values; None for a model from a store of format 1 or 2."""
        return None if self.scaling.schema_json is None else Schema.from_json(self.scaling.schema_json)

    @property
    def n_features(self) -> int:
        return len(self.scaling.shift)

    @property
    def classes(self) -> np.ndarray | None:
        """The labels that `predict` chooses among, sorted; None if the fit had none."""
        return None if self.classifier is None else self.classifier.classes

    def can_impute(self, is_missing: np.ndarray) -> bool:
        """Return True if rows that lack the features in the mask `is_missing` can be embedded."""
        return self.scaling.imputer is not None and self.scaling.imputer.can_impute(is_missing)

    @property
    def n_components(self) -> int:
        return self.coordinates.shape[1]

    @property
    def landmarks(self) -> np.ndarray:
        """The landmarks in raw units."""
        return self.scaling.invert(self.index.points)

    def __repr__(self) -> str:
        shape = f"{self.n_features} features → {self.n_components} components"
        return (
            f"<patchfold model: {self.fit_metadata['method']}, {len(self.coordinates):,} landmarks, {shape}>"
        )

    def _transform_input(self, rows: Any, with_novelty: bool) -> TransformResult:
        """Convert an array, table or sparse matrix to dense feature rows, and transform them."""
        batch_rows = self.index.get_batch_size(0, 2 * self.n_features)
        if not sparse.issparse(rows) or rows.shape[0] <= batch_rows:
            block = to_feature_matrix(rows, self.n_features, self.feature_names, self.can_impute, self.schema)
            return self.transform_block(block, with_novelty)
        rows = rows.tocsr()  # densified one batch at a time
        results = [
            self._transform_input(rows[start : start + batch_rows], with_novelty)
            for start in range(0, rows.shape[0], batch_rows)
        ]
        outputs = [result.to_dict() for result in results]
        return TransformResult(
            **{name: np.concatenate([part[name] for part in outputs]) for name in outputs[0]}
        )

    @property
    def _n_voting_neighbors(self) -> int:
        """The mapper's neighbor count, or a larger default if that is too small for a majority vote."""
        n_searched = self.mapper.n_required_neighbors
        return n_searched if n_searched >= MIN_VOTERS else min(MAX_VOTERS, len(self.coordinates))

    def _reconstruct_scaled_rows(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the preimages of `coordinates` in the scaled space, with shape (n_rows, n_scaled_features)."""
        if isinstance(self.mapper, LinearMapper) and self.fit_metadata["method"] == "pca":
            return coordinates @ self.mapper.matrix.T + self.mapper.origin
        k = min(max(self.fit_metadata["n_neighbors"], self.n_components + 1), len(self.coordinates))
        rows = np.empty((len(coordinates), self.scaling.n_scaled_features), np.float32)
        batch_rows = self._inverse_index.get_batch_size(k)
        for start in range(0, len(rows), batch_rows):
            neighborhoods = self._inverse_index.query_tiles(
                np.ascontiguousarray(coordinates[start : start + batch_rows]), k
            )
            rows[start : start + batch_rows] = neighborhoods.interpolate(
                neighborhoods.compute_weights(1e-3), self.index.points
            )
        return rows

    @cached_property
    def _inverse_index(self) -> NeighborIndex:
        return NeighborIndex.from_points(self.coordinates)
