"""The scikit-learn estimator."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from patchfold.errors import PatchfoldError
from patchfold.incremental.partial_fit import has_linear_mapper, partial_fit_rows
from patchfold.landmark.fit import fit_model, sample_rows
from patchfold.landmark.model import Model
from patchfold.landmark.numerics.threads import parallel_map, use_threads
from patchfold.landmark.preprocessing.input_validation import get_column_labels, to_feature_matrix
from patchfold.landmark.settings import Settings
from patchfold.parameters import get_default
from patchfold.pipeline.execution.engine import start_engine
from patchfold.pipeline.execution.inputs import is_dask_array, open_for_model, open_input
from patchfold.pipeline.execution.job import add_schema, get_source_schema
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.passes.map_blocks import create_rare_cluster_pass
from patchfold.pipeline.passes.scan import scan
from patchfold.pipeline.passes.transform import map_dask_rows, transform_source
from patchfold.schema import Schema, load_schema
from patchfold.storage.sources.base import ReadOptions, Source
from patchfold.visualization.model_summary import log_fit_summary

#: The maximum value count, and the minimum and maximum row counts, of one thread's task.
_MAX_TASK_VALUES, _TASK_ROW_BOUNDS = 1 << 23, (1 << 10, 1 << 15)
#: Below this value count, a transform takes less time than starting threads.
_MIN_THREADED_VALUES = 1 << 15
#: Up to this value count, scanning an array takes less time than importing Dask.
_MAX_DIRECT_SCAN_VALUES = 1 << 24
#: The size of the blocks that `partial_fit` processes.
_PARTIAL_FIT_BLOCK_BYTES = 1 << 27


class LandmarkEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Dimensionality reduction on landmarks, with a fast out-of-sample mapping for all other rows.

    X is an array, a table, a sparse matrix, or anything else that `embed` reads, such as a path. Every column
    of a table is a feature unless `schema` gives it another role; text and categories are one-hot encoded. A Dask
    array gives a lazy Dask array. Coordinates are float32. NaN and infinity are missing values: a row is embedded
    from its other features, or gets NaN if those do not suffice.

    Parameters
    ----------
    n_components : int | float | str, optional
        Dimensions of the embedding: an integer, `auto`, or a fraction of explained variance such as 0.95.
        Default: `2`.
    n_neighbors : int | str, optional
        Number of neighbors of each landmark: an integer, `auto`, or for `lle` also `local`. Default: set by
        the method.
    n_landmarks : int, optional
        Number of landmarks, the points that the method embeds. At or above the row count, every row is a
        landmark. Default: chosen from the data.
    method : str | BaseEstimator, optional
        Dimensionality reduction method for the landmarks: `auto`, `lle`, `modified-lle`, `hessian-lle`,
        `ltsa`, `kernel-lle`, `isolle`, `weighted-lle`, `robust-lle`, `robust-lle-penalty`, `slle`,
        `enhanced-slle`, `probabilistic-slle`, `guided-lle`, `slle-projection`, `lll`, `nystrom`, `pca`,
        `kernel-pca`, `lpp`, `eigenmaps`, `isomap`, `rigid`, `multilevel`, `tsne` or `umap`. Or a scikit-learn
        estimator. Default: `auto`.
    options : dict[str, object], optional
        Method-specific hyperparameters, such as `reg`. Repeat the flag, or in Python pass a dict.
    out_of_sample : str | BaseEstimator, optional
        Out-of-sample mapping from the landmarks to all rows: `reconstruction`, `convex`, `eigenfunctions`,
        `kernel`, `projection` or `regressor`. Or a scikit-learn regressor. Default: set by the method.
    scale : str, optional
        Feature scaling. `auto` preserves the relative scale of features in one unit, and standardizes mixed
        units. `standard` gives each feature mean 0 and variance 1, `center` only mean 0, and `none` leaves it
        unchanged. Default: `auto`.
    normalize : str, optional
        Row normalization of counts. `counts` scales each row to the same total and applies log1p, `hellinger`
        takes square roots of proportions, and `residuals` also removes depth bias. `auto` selects one of them
        or `none` by a measurement, if the scaling is also `auto`. Default: `auto`.
    metric : str, optional
        Distance metric, as pynndescent names it, such as `cosine`. Default: `euclidean`.
    search : str, optional
        Nearest-neighbor search: `auto`, `exact` or `nndescent`. Default: `auto`.
    pca : int, optional
        Number of principal components to reduce the rows to first; 0 disables this step. Default: only for
        high-dimensional, noisy data, if the scaling is `auto`.
    sampling : str, optional
        Landmark selection: `kmeans`, `random` or `farthest`. Default: set by the method.
    random_state : int | RandomState, optional
        Random seed. The same rows and seed give the same result. Default: `0`.
    schema : Schema | Mapping[str, object] | str | PathLike[str], optional
        Decisions about the columns and their values, complete or partial: a TOML or JSON file such as
        `patchfold schema` prints; in Python also a Schema or a mapping. Default: inferred.
    missing_values : Sequence[float], optional
        The numbers that denote a missing value in every feature. An empty list turns their detection off.
        Default: detected per column.
    workers : int, optional
        Number of threads. Default: the CPU cores available to this process.
    memory : int | str, optional
        Working memory limit, such as `500MB` or `2GiB`; in Python also bytes. Default: `1GB`.
    client : object, optional
        A Dask scheduler's address or file; in Python also a client or cluster. Default: the active Dask
        client, else local threads.

    Attributes
    ----------
    embedding_ : array of shape (n_samples, n_components)
        The coordinates of the rows last fitted.
    model_ : Model
    summary_ : dict
        The fit's decisions and quality metrics. The metrics are computed on first access.
    classes_ : array
        The labels that `predict` chooses among. Present if `y` held classes.
    n_features_in_ : int
    feature_names_in_ : array of str
        Present if the input named its columns. Later tables are matched by name, in any order.

    Examples
    --------
    >>> from sklearn.datasets import make_swiss_roll
    >>> swiss_roll, angle = make_swiss_roll(1500, random_state=0)
    >>> coordinates = pf.LandmarkEmbedding(method="ltsa").fit_transform(swiss_roll)
    >>> bool(abs(np.corrcoef(angle, coordinates.T)[0, 1:]).max() > 0.95)
    True
    """

    def __init__(
        self,
        n_components: int | float | str = get_default("n_components"),
        *,
        n_neighbors: int | str | None = None,
        n_landmarks: int | None = None,
        method: str | BaseEstimator = get_default("method"),
        options: dict[str, Any] | None = None,
        out_of_sample: str | BaseEstimator | None = None,
        scale: str = get_default("scale"),
        normalize: str = get_default("normalize"),
        metric: str = get_default("metric"),
        search: str = get_default("search"),
        pca: int | None = None,
        sampling: str | None = None,
        random_state: int | np.random.RandomState | None = get_default("random_state"),
        schema: Schema | Mapping[str, Any] | str | os.PathLike[str] | None = None,
        missing_values: Sequence[float] | None = None,
        workers: int | None = None,
        memory: int | str | None = None,
        client: Any = None,
    ) -> None:
        self.n_components = n_components
        self.n_neighbors = n_neighbors
        self.n_landmarks = n_landmarks
        self.method = method
        self.options = options
        self.out_of_sample = out_of_sample
        self.scale = scale
        self.normalize = normalize
        self.metric = metric
        self.search = search
        self.pca = pca
        self.sampling = sampling
        self.random_state = random_state
        self.schema = schema
        self.missing_values = missing_values
        self.workers = workers
        self.memory = memory
        self.client = client

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model, and store the coordinates of the rows of X in `embedding_`.

        Parameters
        ----------
        X : array, table or other source of shape (n_samples, n_features)
        y : array of shape (n_samples,) or str, optional
            A label for each row (NaN, None or -1 for none), or a column's name. `predict` uses them; they
            affect the embedding only with a supervised method.

        Returns
        -------
        self

        Examples
        --------
        >>> pf.LandmarkEmbedding(method="pca").fit(rows).embedding_.shape
        (600, 2)
        """
        settings, resources, X = self._make_settings(), self._make_resources(), _validate_input(X)
        options = add_schema(ReadOptions(all_features=True, threads=resources.thread_count), settings.schema)
        source = open_input(X, options, labels=_select_usable_labels(y, settings))
        settings.validate_input(source.n_rows, source.n_features, has_labels=source.label_column is not None)
        with start_engine(resources) as engine:
            if isinstance(X, np.ndarray) and X.size <= _MAX_DIRECT_SCAN_VALUES and self.memory is None:
                sample = sample_rows(source.read(0, len(X)), settings, _read_labels(source, 0, len(X)))
            else:
                sample = scan(source, settings, engine).sample
            self.model_ = fit_model(
                sample,
                settings,
                source.feature_names,
                resources.thread_count,
                None,
                create_rare_cluster_pass(source, engine),
                get_source_schema(source, options),
            )
        self._column_labels = get_column_labels(X)
        log_fit_summary(self.model_.fit_metadata | self.model_.preprocessing_summary)
        self.embedding_ = self._compute_output(X if _is_array(X) else source, "embedding")
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit the model, and return the coordinates of the rows of X.

        Parameters
        ----------
        X : array, table or other source of shape (n_samples, n_features)
        y : array of shape (n_samples,) or str, optional
            A label for each row (NaN, None or -1 for none), or a column's name. `predict` uses them; they
            affect the embedding only with a supervised method.

        Returns
        -------
        array of shape (n_samples, n_components)

        Examples
        --------
        >>> pf.LandmarkEmbedding(3, method="pca").fit_transform(rows).shape
        (600, 3)
        """
        return self.fit(X, y).embedding_

    def partial_fit(self, X: Any, y: Any = None, refit: bool = False) -> Self:
        """Extend the model incrementally to the regions of the rows of X. The first call is a `fit`.

        Parameters
        ----------
        X : array, table or other source of shape (n_samples, n_features)
        y : array of shape (n_samples,) or str, optional
            A label for each row (NaN, None or -1 for none), or a column's name. `predict` uses them; they
            affect the embedding only with a supervised method.
        refit : bool, optional
            Also embed the existing landmarks again. A linear method always does.

        Returns
        -------
        self

        Examples
        --------
        >>> fitted = pf.LandmarkEmbedding(method="pca").fit(rows[:500])
        >>> far = rows[:200] + 10
        >>> bool(np.median(fitted.novelty(far)) > 1 > np.median(fitted.partial_fit(far).novelty(far)))
        True
        """
        if not hasattr(self, "model_"):
            return self.fit(X, y)
        X, model, resources = _validate_input(X), self.model_, self._make_resources()
        rows = self._get_feature_matrix(X)
        y, options = _select_usable_labels(y, model.settings), ReadOptions(threads=resources.thread_count)
        source = open_for_model(X if rows is None or isinstance(y, str) else rows, model, options, y)
        stop = 0
        with use_threads(resources.thread_count):
            for block in source.iter_blocks(0, source.n_rows, _PARTIAL_FIT_BLOCK_BYTES):
                start, stop = stop, stop + len(block)
                labels = _read_labels(source, start, stop)
                model = partial_fit_rows(
                    model, block, refit or has_linear_mapper(model), resources.thread_count, labels
                ).model
        self.model_ = model
        self.embedding_ = self._compute_output(X, "embedding")
        return self

    def transform(self, X: Any) -> Any:
        """Embed the rows of X. A row's coordinates depend on that row alone.

        Parameters
        ----------
        X : array, table or other source of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples, n_components)

        Examples
        --------
        >>> fitted = pf.LandmarkEmbedding(method="pca").fit(rows[:500])
        >>> fitted.transform(rows[500:]).shape
        (100, 2)
        """
        return self._compute_output(_validate_input(X), "embedding")

    def novelty(self, X: Any) -> Any:
        """Return each row's distance from the training data.

        Parameters
        ----------
        X : array, table or other source of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples,)
            About 1% of rows like the fitted ones exceed 1.

        Examples
        --------
        >>> fitted = pf.LandmarkEmbedding(method="pca").fit(rows[:500])
        >>> bool(fitted.novelty(rows[:5] + 10).min() > 1)
        True
        """
        return self._compute_output(_validate_input(X), "novelty")

    def predict(self, X: Any) -> Any:
        """Label rows by a vote of their nearest landmarks in the input space. `fit` must have been given classes.

        Parameters
        ----------
        X : array, table or other source of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples,)

        Examples
        --------
        >>> fitted = pf.LandmarkEmbedding(method="pca").fit(rows, np.where(rows[:, 0] > 0, "high", "low"))
        >>> fitted.predict([[2, 0, 0, 0], [-2, 0, 0, 0]]).tolist()
        ['high', 'low']
        """
        self._model.require_classifier()
        return self._compute_output(_validate_input(X), "predicted_label")

    def inverse_transform(self, X: Any) -> Any:
        """Map points of the embedding back to the input space, in the input's units.

        Parameters
        ----------
        X : array of shape (n_samples, n_components)

        Returns
        -------
        array of shape (n_samples, n_features)

        Examples
        --------
        >>> fitted = pf.LandmarkEmbedding(method="pca").fit(rows[:500])
        >>> fitted.inverse_transform([[0, 0]]).shape
        (1, 4)
        """
        model = self._model
        if not is_dask_array(X):
            return model.inverse_transform(X)
        return map_dask_rows(model.inverse_transform, X, model.inverse_transform(np.zeros((0, *X.shape[1:]))))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns.

        Parameters
        ----------
        input_features : array of str, optional
            Only validated: either `feature_names_in_`, or all columns of the table passed to `fit`, including those
            that are not features.

        Returns
        -------
        array of str of shape (n_components,)

        Examples
        --------
        >>> pf.LandmarkEmbedding(method="pca").fit(rows).get_feature_names_out().tolist()
        ['landmarkembedding0', 'landmarkembedding1']
        """
        output_names = super().get_feature_names_out()
        if input_features is not None and not self._is_fitted_table(list(input_features)):
            try:
                super().get_feature_names_out(input_features)
            except ValueError as error:
                raise PatchfoldError(
                    f"{error}. Pass the columns of X in `fit`, in the same order."
                ) from error
        return output_names

    def _is_fitted_table(self, names: list[Any]) -> bool:
        """Return True if `names` is how a meta-estimator names the columns of the table passed to `fit`."""
        labels = self._column_labels
        if not labels or len(labels) != len(names):
            return False
        # scikit-learn generates names for a table whose labels are not strings.
        return names == labels or not all(isinstance(label, str) for label in labels)

    @property
    def summary_(self) -> dict[str, Any]:
        return self._model.summary

    @property
    def classes_(self) -> np.ndarray:
        if self._model.classes is None:
            raise AttributeError("The fitted rows had no classes.")
        return self._model.classes

    @property
    def n_features_in_(self) -> int:
        return len(self.feature_names_in_) if self._model.feature_names else self._model.n_features

    @property
    def feature_names_in_(self) -> np.ndarray:
        if self._model.feature_names is None:
            raise AttributeError("The fitted rows had no feature names.")
        if self._model.schema is None or self._model.scaling.indicator_columns is None:
            return np.array(self._model.feature_names, object)
        return np.array(
            [
                feature_name
                for name, column in self._model.schema.columns.items()
                for feature_name in (
                    [name] if column.role == "categorical" else column.list_feature_names(name)
                )
            ],
            object,
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return self._model.n_components

    @property
    def _model(self) -> Model:
        if not hasattr(self, "model_"):
            check_is_fitted(self, "model_")
        return self.model_

    def _make_settings(self) -> Settings:
        values = {field.name: getattr(self, field.name) for field in fields(Settings)}
        schema = load_schema(self.schema, self.missing_values)
        values["schema"] = schema and schema.to_json(with_reasons=False)
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            values["random_state"] = check_random_state(self.random_state).randint(2**31)
        return Settings(**values)

    def _make_resources(self) -> Resources:
        return Resources(self.workers, self.memory, self.client)

    def _compute_output(self, X: Any, column: str) -> Any:
        """Transform any supported input `X`, and return the field `column` of the result."""
        model, rows = self._model, self._get_feature_matrix(X)
        transform_block = partial(_transform_block, model, column)
        if rows is not None:
            if len(rows) < 2 * _TASK_ROW_BOUNDS[0] or rows.size < _MIN_THREADED_VALUES:
                return transform_block(rows)
            task_row_count = min(
                max(_MAX_TASK_VALUES // rows.shape[1], _TASK_ROW_BOUNDS[0]), _TASK_ROW_BOUNDS[1]
            )
            thread_count = self._make_resources().thread_count
            blocks = np.array_split(rows, thread_count * -(-len(rows) // (task_row_count * thread_count)))
            with use_threads(thread_count):
                return np.concatenate(parallel_map(transform_block, blocks))
        if is_dask_array(X) and X.ndim == 2:
            return map_dask_rows(transform_block, X, transform_block(np.zeros((0, model.n_features))))
        with start_engine(resources := self._make_resources()) as engine:
            source = open_for_model(X, model, ReadOptions(threads=resources.thread_count))
            return transform_source(model, source, engine)[column]

    def _get_feature_matrix(self, X: Any) -> np.ndarray | None:
        """Return the model's features of an in-memory array or numeric data frame, or None for any other input.

        Raise if `X` is a dense, sparse or Dask array whose feature count differs from the model's.
        """
        model = self._model
        if _is_array(X) and X.shape[-1] != model.n_features and X.ndim == 2 and not np.isnan(X.shape[1]):
            raise PatchfoldError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting {model.n_features} features "
                "as input. Pass the columns that it was fitted on."
            )
        if isinstance(X, np.ndarray) or (hasattr(X, "iloc") and model.scaling.indicator_columns is None):
            return to_feature_matrix(X, model.n_features, model.feature_names, model.can_impute)
        return None


def _select_usable_labels(y: Any, settings: Settings) -> Any:
    """Return `y`, or None if an unsupervised method gets one that is not 1-D, as a Pipeline's target may be."""
    if settings.method_spec.is_supervised or isinstance(y, str | os.PathLike):
        return y
    return y if (y if hasattr(y, "ndim") else np.asarray(y)).ndim == 1 else None


def _transform_block(model: Model, column: str, rows: np.ndarray) -> np.ndarray:
    return getattr(model.transform_block(rows, with_novelty=column != "embedding"), column)


def _read_labels(source: Source, start: int, stop: int) -> np.ndarray | None:
    return (
        None
        if source.label_column is None
        else source.read_metadata_columns(start, stop)[source.label_column]
    )


def _is_array(X: Any) -> bool:
    return isinstance(X, np.ndarray) or sparse.issparse(X) or is_dask_array(X)


def _validate_input(X: Any) -> Any:
    """Return `X` unchanged if a reader supports its type, and otherwise validate it with `check_array`."""
    if isinstance(X, np.ndarray):
        if X.ndim == 2 and X.size and X.dtype.kind in "biuf":
            return X
    elif isinstance(X, list | tuple):
        if X and (isinstance(X[0], str | os.PathLike) or getattr(X[0], "ndim", 0) > 1):
            return X
    elif not hasattr(X, "__array__") or len(getattr(X, "shape", ())) > 1:
        return X
    try:
        return check_array(X, ensure_all_finite=False)
    except ValueError as error:
        lines = str(error).splitlines()
        raise PatchfoldError(
            lines[0] if "Reshape" not in lines[-1] else f"X must be 2-D. {lines[-1]}"
        ) from error
