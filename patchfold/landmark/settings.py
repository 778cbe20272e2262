"""The hyperparameters of a model, and the validation that needs no data."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError, UsageError, check_choice
from patchfold.landmark.limits import MAX_COMPONENTS, MAX_FEATURES, MAX_LANDMARKS, MAX_NEIGHBORS
from patchfold.landmark.methods import NAMED_METHODS, MethodSpec, external, make_estimator_spec
from patchfold.landmark.methods.options import check_option
from patchfold.landmark.neighbors import NeighborSearch
from patchfold.landmark.neighbors.metrics import METRICS
from patchfold.landmark.out_of_sample import get_mapper_builder
from patchfold.landmark.preprocessing.sample import ScanOptions
from patchfold.landmark.preprocessing.schema_inference import Preprocessing
from patchfold.landmark.selection.auto import AUTO
from patchfold.landmark.training.landmark_sampling import LandmarkRule
from patchfold.parameters import get_default
from patchfold.schema import NORMALIZATIONS, Schema

METHODS = {AUTO.name: AUTO, **NAMED_METHODS}
SCALES = ("auto", "standard", "center", "none")
SEARCH_BACKENDS = ("auto", "exact", "nndescent")
SAMPLING_METHODS = ("kmeans", "random", "farthest")

#: The memory limit for a fit's dense (n_landmarks, n_landmarks) matrices.
MAX_DENSE_BYTES = 10**9
_KERNEL_MAPPER_MATRIX_COUNT = 3


@dataclass(frozen=True)
class Settings:
    """The user's hyperparameters. None selects the method's default, or a value estimated from the data."""

    n_components: Any = get_default("n_components")  #: an integer, a fraction of the variance, or "auto"
    n_neighbors: Any = None  #: an integer, "auto", or "local" for one per landmark
    n_landmarks: int | None = None
    method: Any = get_default("method")
    options: Mapping[str, Any] = field(default_factory=dict)
    out_of_sample: Any = None
    scale: str = get_default("scale")
    metric: str = get_default("metric")
    search: str = get_default("search")
    pca: int | None = None  #: 0 disables the PCA step
    sampling: str | None = None
    random_state: int = get_default("random_state")
    normalize: str = get_default("normalize")
    schema: Mapping[str, Any] | None = None  #: the declared schema, as JSON

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value.item())
        if not isinstance(self.options, Mapping | None):
            raise UsageError(f"`options` must be a dict of method options, not {self.options!r}.")
        options = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in (self.options or {}).items()
        }
        object.__setattr__(self, "options", options)
        is_fraction = isinstance(self.n_components, Real) and 0 < float(self.n_components) < 1
        if not is_fraction:
            _check_integer("n_components", self.n_components, 1, MAX_COMPONENTS, ["auto"])
        _check_integer("n_neighbors", self.n_neighbors, 1, MAX_NEIGHBORS, [None, "auto", "local"])
        _check_integer("n_landmarks", self.n_landmarks, 3, None, [None])
        _check_integer("pca", self.pca, 0, None, [None])
        _check_integer("random_state", self.random_state, 0, 2**32 - 1, [])
        check_choice("scale", self.scale, SCALES)
        check_choice("normalize", self.normalize, ("auto", *NORMALIZATIONS))
        check_choice("search", self.search, SEARCH_BACKENDS)
        check_choice("metric", self.metric, METRICS)
        if self.sampling is not None:
            check_choice("sampling", self.sampling, SAMPLING_METHODS)
        self._check_metric()
        if self.out_of_sample is not None:
            get_mapper_builder(self.out_of_sample)
        if self.n_neighbors == "local" and self.method_spec.name != "lle":
            raise UsageError(
                f'The method {self.method_spec.name} does not support `n_neighbors="local"`. '
                'Pass `method="lle"`, or `n_neighbors="auto"`.'
            )
        self._check_method()

    @property
    def method_spec(self) -> MethodSpec:
        """The registry entry that `method` names, or one built for a scikit-learn estimator."""
        if external.is_estimator(self.method):
            return make_estimator_spec(self.method)
        check_choice("method", self.method, METHODS)
        return METHODS[self.method]

    @property
    def scan_settings(self) -> ScanOptions:
        """The settings of the scan pass: the sample size, and the statistics to collect."""
        method_spec = self.method_spec
        min_sample_size = int(1.5 * (self.n_landmarks or 0)) + 64
        min_sample_size = max(min_sample_size, self.options.get("rows") or 0)
        n_landmarks = self.n_landmarks or method_spec.default_n_landmarks
        return ScanOptions(
            self.random_state,
            n_landmarks,
            min_sample_size,
            method_spec.needs_covariance,
            method_spec.is_supervised,
            method_spec.selects_landmarks,
        )

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing settings. There is no automatic PCA step before `pca`, or if n_components is estimated."""
        n_components = self.fixed_n_components
        pca = (
            0
            if self.pca is None and (n_components is None or self.method_spec.needs_covariance)
            else self.pca
        )
        return Preprocessing(
            self.scale,
            self.metric,
            pca,
            self.normalize,
            2 * (n_components or 0),
            Schema.from_json(self.schema or {}),
        )

    @property
    def neighbor_search(self) -> NeighborSearch:
        return NeighborSearch(self.metric, self.search, self.random_state)

    @property
    def landmark_rule(self) -> LandmarkRule:
        """The landmark selection settings. Under a discrete metric, landmarks are sampled rows instead of centroids."""
        method_spec = self.method_spec
        sampling = self.sampling or ("random" if METRICS[self.metric].discrete else "kmeans")
        return LandmarkRule(
            self.n_landmarks,
            sampling,
            method_spec.default_n_landmarks,
            method_spec.rows_per_landmark,
            method_spec.embeds_per_component,
        )

    def get_n_neighbors(self, n_components: int) -> int:
        """Return `n_neighbors` if it is an integer, or else the method's default for `n_components`."""
        if isinstance(self.n_neighbors, int):
            return self.n_neighbors
        return max(
            self.method_spec.default_n_neighbors,
            self.method_spec.get_min_neighbors(n_components) + n_components // 2,
        )

    @property
    def fixed_n_components(self) -> int | None:
        """`n_components` if it is an integer, or None if it is estimated from the data."""
        return self.n_components if isinstance(self.n_components, int) else None

    def validate_input(self, n_rows: int, n_features: int, has_labels: bool) -> None:
        """Raise PatchfoldError if these settings cannot be fitted to an input of shape (n_rows, n_features)."""
        n_components, n_neighbors = self.fixed_n_components or 1, self.n_neighbors
        if n_features > MAX_FEATURES:
            raise PatchfoldError(
                f"The input has {n_features:,} columns and the limit is {MAX_FEATURES:,}. "
                "Is it transposed? Rows must be samples."
            )
        if n_rows < n_components + 2:
            raise PatchfoldError(
                f"Too few rows: {n_components} components need at least {n_components + 2}, "
                f"and the input has n_samples = {n_rows}."
            )
        if self.pca and not n_components <= self.pca <= n_features:
            raise PatchfoldError(
                f"`pca={self.pca}` must be between the number of components ({n_components}) "
                f"and the number of features ({n_features})."
            )
        if n_components > n_features:
            raise PatchfoldError(
                f"{n_components} components exceed n_features = {n_features}. Lower `n_components`."
            )
        n_landmarks = min(n_rows, self.n_landmarks or n_rows)
        if n_landmarks < n_components + 2:
            raise PatchfoldError(
                f"{n_components} components need at least {n_components + 2} landmarks, not {n_landmarks}. "
                "Raise `n_landmarks`."
            )
        if self.n_landmarks is not None and n_landmarks > MAX_LANDMARKS:
            raise PatchfoldError(
                f"{n_landmarks:,} landmarks exceed the limit of {MAX_LANDMARKS:,}. Lower `n_landmarks`."
            )
        if isinstance(n_neighbors, int) and n_neighbors >= n_landmarks:
            point_noun = "rows" if n_landmarks == n_rows else "landmarks"
            raise PatchfoldError(
                f"{n_neighbors} neighbors need more than {n_landmarks} {point_noun}. "
                f"Lower `n_neighbors` below {n_landmarks}."
            )
        self._check_method_requirements(n_rows, has_labels)

    def to_json(self) -> dict[str, Any]:
        """Return the settings as JSON values, or raise UsageError if one is a Python object."""
        values = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        try:
            return json.loads(json.dumps(values, default=np.generic.item))
        except TypeError as error:
            raise UsageError(
                "A store holds arrays and JSON only, so it cannot serialize a Python object passed as `method`, "
                "`out_of_sample` or in `options`. Pass a built-in name, or use LandmarkEmbedding in memory."
            ) from error

    def _check_method(self) -> None:
        """Raise UsageError for options, a mapper or a neighbor count that the method does not support."""
        for name, value in self.options.items():
            if name not in self.method_spec.options:
                hint = (
                    f"Choose from: {', '.join(self.method_spec.options)}."
                    if self.method_spec.options
                    else "It takes none."
                )
                raise UsageError(f"Unknown option {name!r} for the method {self.method_spec.name}. {hint}")
            check_option(name, value, self.method_spec.options[name])
        if self.out_of_sample == "eigenfunctions" and not self.method_spec.has_eigenfunctions:
            raise UsageError(
                f"The method {self.method_spec.name} has no eigenfunctions to extend. "
                "Omit `out_of_sample`, or use a spectral method such as lle, nystrom or eigenmaps."
            )
        n_components, n_neighbors = self.fixed_n_components, self.n_neighbors
        min_neighbors = 0
        if n_components is not None:
            excludes_self = not self.options.get("include_self", True)
            min_neighbors = self.method_spec.get_min_neighbors(n_components) + excludes_self
        if min_neighbors > MAX_NEIGHBORS + 1:
            raise UsageError(
                f"{self.method_spec.name} needs {min_neighbors} neighbors for {n_components} components, "
                f"and the limit is {MAX_NEIGHBORS}. Lower `n_components`."
            )
        if isinstance(n_neighbors, int) and n_neighbors < min_neighbors:
            raise UsageError(
                f"{self.method_spec.name} needs at least {min_neighbors} neighbors "
                f"for {n_components} components, not {n_neighbors}. Raise `n_neighbors`."
            )

    def _check_method_requirements(self, n_rows: int, has_labels: bool) -> None:
        """Check the method's parameters, its need for labels, and its memory use, before the input is read."""
        self.method_spec.validate_parameters(self.fixed_n_components, self.options)
        if self.method_spec.is_supervised and not has_labels:
            raise PatchfoldError(f"The method {self.method_spec.name} needs labels. Pass `y`.")
        if (required_bytes := self.estimate_dense_bytes(n_rows)) > MAX_DENSE_BYTES:
            subject = (
                f"The method {self.method_spec.name}"
                if self.method_spec.uses_dense_matrix
                else '`out_of_sample="kernel"`'
            )
            n_landmarks = min(n_rows, self.n_landmarks or self.method_spec.default_n_landmarks)
            max_landmarks = int(n_landmarks * (MAX_DENSE_BYTES / required_bytes) ** 0.5)
            raise PatchfoldError(
                f"{subject} needs {required_bytes / 1e9:,.2f} GB of memory for {n_landmarks:,} landmarks, "
                f"and the limit is {MAX_DENSE_BYTES / 1e9:g} GB. Lower `n_landmarks` to {max_landmarks:,} or fewer."
            )

    def estimate_dense_bytes(self, n_rows: int) -> int:
        """Return the size in bytes of the fit's dense (n_landmarks, n_landmarks) matrices."""
        matrix_count = (
            _KERNEL_MAPPER_MATRIX_COUNT
            if self.out_of_sample == "kernel"
            else self.method_spec.uses_dense_matrix
        )
        return 8 * matrix_count * min(n_rows, self.n_landmarks or self.method_spec.default_n_landmarks) ** 2

    def _check_metric(self) -> None:
        metric = METRICS[self.metric]
        if metric.needs_origin and self.scale not in ("auto", "none"):
            raise UsageError(
                f'The metric {self.metric} depends on the origin, which `scale="{self.scale}"` shifts. '
                'Pass `scale="none"`.'
            )
        if self.pca and (metric.needs_origin or metric.discrete):
            raise UsageError(
                f"The metric {self.metric} needs the original features, which `pca` mixes. Omit `pca` or `metric`."
            )
        if self.sampling == "kmeans" and metric.discrete:
            raise UsageError(
                f"k-means centroids are undefined for the metric {self.metric}. "
                'Pass `sampling="random"` or `sampling="farthest"`.'
            )


def _check_integer(
    name: str, value: Any, minimum: int, maximum: int | None, special_values: list[str | None]
) -> None:
    """Raise UsageError unless `value` is an integer in [minimum, maximum], or one of `special_values`."""
    if isinstance(value, str | None) and value in special_values:
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not minimum <= int(value) <= (maximum or np.inf)
    ):
        range_text = f"from {minimum} to {maximum:,}" if maximum else f"of at least {minimum}"
        raise UsageError(f"`{name}` must be an integer {range_text}, not {value!r}.")
