"""The table of metrics. Names and definitions are pynndescent's, so every back end finds the same neighbors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.neighbors.index import compute_squared_distances

#: (rows, points) → squared distances of shape (n_rows, n_points). Each depends on its own pair only.
PairwiseFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Metric:
    """A distance function, and the constraints that it puts on the preprocessing."""

    #: None if the preprocessing reduces the metric to the Euclidean distance.
    pairwise_function: PairwiseFunction | None = None
    #: It depends on zeros, signs or sums, which centering changes.
    needs_origin: bool = False
    #: It compares individual values, so means of rows and linear combinations of columns are meaningless.
    discrete: bool = False
    #: It compares distributions or counts.
    non_negative: bool = False


def _wrap_scipy_metric(name: str) -> PairwiseFunction:
    def compute_pairwise(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        from scipy.spatial.distance import cdist

        return np.nan_to_num(cdist(rows, points, name), copy=False).astype(np.float32) ** 2

    return compute_pairwise


def _make_set_distance(denominator: Callable[[np.ndarray, np.ndarray, int], np.ndarray]) -> PairwiseFunction:
    """Return a distance: the count of differing binary features over `denominator(differing, shared, n_features)`."""

    def compute_pairwise(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        rows = (rows != 0).astype(np.float32)
        points = (points != 0).astype(np.float32)
        n_shared = rows @ points.T  # integer counts, so rounding cannot depend on the batch
        n_differing = rows.sum(axis=1)[:, None] + points.sum(axis=1) - 2 * n_shared
        return (n_differing / np.maximum(denominator(n_differing, n_shared, rows.shape[1]), 0.5)) ** 2

    return compute_pairwise


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def _compute_hellinger(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    roots = (_normalize_rows(np.sqrt(np.maximum(values, 0))) for values in (rows, points))
    return compute_squared_distances(*roots) / 2


def _compute_spearman(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata

    ranks = (rankdata(values, axis=1) - (values.shape[1] + 1) / 2 for values in (rows, points))
    return (compute_squared_distances(*map(_normalize_rows, ranks)) / 2) ** 2


def _make_set_metric(denominator: Callable[[np.ndarray, np.ndarray, int], np.ndarray]) -> Metric:
    return Metric(_make_set_distance(denominator), needs_origin=True, discrete=True)


METRICS: dict[str, Metric] = {
    "euclidean": Metric(),
    "cosine": Metric(),
    "correlation": Metric(),
    "manhattan": Metric(_wrap_scipy_metric("cityblock")),
    "chebyshev": Metric(_wrap_scipy_metric("chebyshev")),
    "spearmanr": Metric(_compute_spearman),
    "canberra": Metric(_wrap_scipy_metric("canberra"), needs_origin=True, discrete=True),
    "braycurtis": Metric(_wrap_scipy_metric("braycurtis"), needs_origin=True, non_negative=True),
    "hellinger": Metric(_compute_hellinger, needs_origin=True, non_negative=True),
    "hamming": Metric(_wrap_scipy_metric("hamming"), discrete=True),
    "jaccard": _make_set_metric(lambda differing, shared, n_features: differing + shared),
    "dice": _make_set_metric(lambda differing, shared, n_features: differing + 2 * shared),
    "matching": _make_set_metric(lambda differing, shared, n_features: np.float32(n_features) + 0 * shared),
    "rogerstanimoto": _make_set_metric(lambda differing, shared, n_features: (differing + n_features) / 2),
    "sokalsneath": _make_set_metric(lambda differing, shared, n_features: differing + shared / 2),
}


def is_euclidean(metric: str) -> bool:
    """Return True if `metric` is the Euclidean distance between preprocessed rows."""
    return METRICS[metric].pairwise_function is None


def compute_squared_metric_distances(metric: str, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return all squared `metric` distances between preprocessed rows, as float32 of shape (n_rows, n_points)."""
    return (METRICS[metric].pairwise_function or compute_squared_distances)(rows, points)


def to_metric_distances(metric: str, distances_sq: np.ndarray) -> np.ndarray:
    """Convert a search's squared distances to `metric` values. For unit rows, 1 − cos is half the squared distance."""
    return distances_sq / 2 if metric in ("cosine", "correlation") else np.sqrt(distances_sq)


def validate_metric_input(metric: str, rows: np.ndarray) -> None:
    """Raise if the raw `rows` are outside the domain of `metric`."""
    if METRICS[metric].non_negative and rows.min(initial=0) < 0:
        column = np.argmin(rows.min(axis=0))
        raise PatchfoldError(
            f'`metric="{metric}"` requires non-negative values, but column {column} holds {rows[:, column].min():g}. '
            "Choose another `metric`."
        )
