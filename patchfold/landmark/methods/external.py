"""Methods from other libraries: t-SNE, UMAP, or any scikit-learn estimator."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import sparse

from patchfold.errors import PatchfoldError, UsageError, require
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.numerics.dense_linalg import compute_pca_scores
from patchfold.landmark.out_of_sample.regression import clone_with_seed

_DEFAULT_N_COMPONENTS, _MAX_TSNE_COMPONENTS = 2, 3


def _find_neighbors(graph: LandmarkGraph, n_neighbors: int) -> tuple[np.ndarray, np.ndarray]:
    """Return neighbor indices and distances of unit RMS, both of shape (n_landmarks, n_neighbors).

    Passing these to openTSNE and umap-learn avoids their own search, which takes minutes to compile.
    """
    n_neighbors = min(n_neighbors, len(graph.landmarks) - 1)
    neighbor_indices, squared_distances = graph.search.compute_knn_graph(graph.landmarks, n_neighbors)
    return neighbor_indices, np.sqrt(squared_distances / (squared_distances.mean() or 1))


def _compute_initialization(graph: LandmarkGraph, std: float) -> np.ndarray:
    """Return jittered PCA coordinates whose first column has the standard deviation `std`."""
    coordinates = compute_pca_scores(graph.landmarks, graph.n_components)
    jitter = 1e-3 * graph.training_set.create_rng().standard_normal(coordinates.shape)
    return std * (coordinates / coordinates[:, 0].std() + jitter)


def embed_tsne(graph: LandmarkGraph) -> Layout:
    """Embed by openTSNE's t-SNE (van der Maaten and Hinton, 2008), which minimizes KL(P‖Q).

    P holds Gaussian affinities at the given perplexity, and Q is proportional to 1/(1 + r²) in the embedding.
    """
    open_tsne = require("openTSNE", "tsne")
    n_landmarks = len(graph.landmarks)
    perplexity = min(graph.options["perplexity"], (n_landmarks - 1) / 3)
    neighbor_indices, distances = _find_neighbors(graph, max(int(3 * perplexity), 1))
    knn_index = open_tsne.nearest_neighbors.PrecomputedNeighbors(
        neighbor_indices, distances.astype(np.float64)
    )
    affinities = open_tsne.affinity.PerplexityBasedNN(
        knn_index=knn_index, perplexity=min(perplexity, knn_index.k / 3)
    )
    reducer = open_tsne.TSNE(
        graph.n_components,
        early_exaggeration_iter=100,
        n_iter=graph.options["iterations"],
        negative_gradient_method="fft" if graph.n_components < 3 and n_landmarks > 10_000 else "bh",
        theta=0.7,
    )
    return Layout(
        np.array(reducer.fit(affinities=affinities, initialization=_compute_initialization(graph, 1e-4)))
    )


def validate_tsne_parameters(n_components: int | None, options: Mapping[str, Any]) -> None:
    if (n_components or np.inf) > _MAX_TSNE_COMPONENTS:
        raise UsageError(
            f"tsne supports 1 to {_MAX_TSNE_COMPONENTS} components. "
            'Set `n_components` to an integer in that range, or pass `method="umap"`.'
        )
    _check_installed("openTSNE", "tsne")


def validate_umap_parameters(n_components: int | None, options: Mapping[str, Any]) -> None:
    _check_installed("umap", "umap")


def _check_installed(module: str, extra: str) -> None:
    """Raise an error if `module` is missing, without the seconds that importing it takes."""
    if find_spec(module) is None:
        require(module, extra)


def embed_umap(graph: LandmarkGraph) -> Layout:
    """Embed by umap-learn's UMAP (McInnes, Healy and Melville, 2018).

    It minimizes the cross-entropy between the neighbor graph's fuzzy memberships and 1/(1 + a·r^(2b)) in the
    embedding.
    """
    neighbor_indices, distances = _find_neighbors(graph, graph.n_neighbors)
    self_indices = np.arange(len(neighbor_indices), dtype=np.int32)
    with warnings.catch_warnings():
        # UMAP warns that a seed makes it serial, and that precomputed neighbors disable its `transform`.
        warnings.simplefilter("ignore")
        reducer = require("umap", "umap").UMAP(
            n_neighbors=neighbor_indices.shape[1] + 1,
            n_components=graph.n_components,
            min_dist=graph.options["min_dist"],
            n_epochs=graph.options["iterations"],
            init=_compute_initialization(graph, 1),
            random_state=graph.training_set.seed,
            precomputed_knn=(
                np.column_stack([self_indices, neighbor_indices]),
                np.pad(distances, ((0, 0), (1, 0))),
            ),
            force_approximation_algorithm=True,
        )
        return Layout(reducer.fit_transform(graph.landmarks).astype(np.float64))


def is_estimator(candidate: Any) -> bool:
    has_methods = hasattr(candidate, "fit_transform") and hasattr(candidate, "get_params")
    return has_methods and not isinstance(candidate, type)


def needs_labels(estimator: Any) -> bool:
    return hasattr(estimator, "__sklearn_tags__") and estimator.__sklearn_tags__().target_tags.required


def embed_with_estimator(estimator: Any, graph: LandmarkGraph) -> Layout:
    """Embed the landmarks with a clone of `estimator`.

    The clone gets `graph.n_components`, unless that is the default and the estimator has its own integer value.
    """
    reducer = clone_with_seed(estimator, graph)
    points = graph.landmarks - graph.training_set.scaling.origin
    estimator_n_components = reducer.get_params().get("n_components", 0)
    if estimator_n_components != 0 and not (
        graph.n_components == _DEFAULT_N_COMPONENTS and isinstance(estimator_n_components, int)
    ):
        reducer.set_params(n_components=graph.n_components)
    if graph.classes is None:
        coordinates = reducer.fit_transform(points)
    else:
        is_labeled = graph.classes >= 0
        coordinates = reducer.fit(points[is_labeled], graph.classes[is_labeled]).transform(points)
    coordinates = np.array(coordinates.toarray() if sparse.issparse(coordinates) else coordinates, np.float64)
    if coordinates.ndim != 2 or len(coordinates) != len(points) or not np.isfinite(coordinates).all():
        raise PatchfoldError(
            f"{type(estimator).__name__} did not return finite coordinates for every landmark."
        )
    return Layout(coordinates, graph=replace(graph, n_components=coordinates.shape[1]))
