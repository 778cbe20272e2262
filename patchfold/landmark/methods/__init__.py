"""The registry of methods. The command line's choices, the table in the docs and the contract tests derive from it."""

from functools import partial
from typing import Any

from patchfold.landmark.methods import external, kernel_methods, laplacian
from patchfold.landmark.methods.isometric import embed_isomap, embed_rigid
from patchfold.landmark.methods.lle import lll, neighbor_selection, robust, supervised
from patchfold.landmark.methods.lle.local_alignment import (
    AlignmentMethod,
    build_hessian_matrix,
    build_ltsa_matrix,
    build_modified_lle_matrix,
)
from patchfold.landmark.methods.method_spec import MethodSpec
from patchfold.landmark.methods.pca import embed_pca
from patchfold.landmark.methods.tsne.multilevel import embed_multilevel

__all__ = ["NAMED_METHODS", "MethodSpec", "make_estimator_spec"]

_REG_OPTIONS = {"reg": 1e-3}
_PATCH_OPTIONS = {**_REG_OPTIONS, "include_self": True}
_GRAPH_OPTIONS = {"denoise": False, "prune": False}
_KERNEL_OPTIONS = {"kernel": "rbf", "gamma": None, "degree": 3, "coef0": 1.0}
_AFFINITY_OPTIONS = {"weights": "heat", "sigma": None}

#: Methods that need no connected graph, and accept any n_neighbors.
_make_global_spec = partial(MethodSpec, embeds_per_component=False, get_min_neighbors=lambda d: 1)
#: Neighbor embeddings gain more from many landmarks than from averaging out noise.
_make_neighbor_embedding_spec = partial(
    _make_global_spec, default_mapper="convex", default_n_landmarks=4096, rows_per_landmark=3
)
#: Supervised methods may disconnect the graph by design.
_make_supervised_spec = partial(
    MethodSpec, embeds_per_component=False, is_supervised=True, options={**_REG_OPTIONS, "alpha": 0.2}
)

_METHOD_SPECS = (
    MethodSpec(
        "lle",
        "Preserves the weights that reconstruct each point from its neighbors",
        AlignmentMethod(),
        options={**_REG_OPTIONS, "mu": None},
        has_eigenfunctions=True,
    ),
    MethodSpec(
        "modified-lle",
        "LLE with several weight vectors for each point",
        AlignmentMethod(build_matrix=build_modified_lle_matrix),
        recovers_parameterization=True,
        options=_REG_OPTIONS,
        has_eigenfunctions=True,
    ),
    MethodSpec(
        "hessian-lle",
        "Minimizes the Hessian of the coordinates on the tangent spaces",
        AlignmentMethod(build_matrix=build_hessian_matrix),
        recovers_parameterization=True,
        options=_PATCH_OPTIONS,
        get_min_neighbors=lambda d: d * (d + 3) // 2 + 1,
        has_eigenfunctions=True,
    ),
    MethodSpec(
        "ltsa",
        "Aligns the local tangent spaces",
        AlignmentMethod(build_matrix=build_ltsa_matrix),
        recovers_parameterization=True,
        options=_PATCH_OPTIONS,
        has_eigenfunctions=True,
    ),
    MethodSpec(
        "kernel-lle",
        "LLE in a kernel's feature space",
        kernel_methods.embed_kernel_lle,
        build_mapper=kernel_methods.build_kernel_lle_mapper,
        options={**_REG_OPTIONS, **_KERNEL_OPTIONS},
    ),
    MethodSpec(
        "isolle",
        "LLE with neighbors selected by geodesic distance",
        AlignmentMethod(find_neighbors=neighbor_selection.find_isolle_neighbors),
        build_mapper=neighbor_selection.build_isolle_mapper,
        options={**_REG_OPTIONS, "graph_neighbors": None},
    ),
    MethodSpec(
        "weighted-lle",
        "LLE with distances deformed by the local distribution",
        AlignmentMethod(find_neighbors=neighbor_selection.find_weighted_lle_neighbors),
        build_mapper=neighbor_selection.build_weighted_lle_mapper,
        options=_REG_OPTIONS,
    ),
    MethodSpec(
        "robust-lle",
        "LLE that scores points by robust PCA and down-weights outliers",
        robust.embed_robust_lle,
        build_mapper=robust.build_robust_lle_mapper,
        options={**_REG_OPTIONS, "threshold": 0.5},
    ),
    MethodSpec(
        "robust-lle-penalty",
        "LLE with an elastic-net penalty on the weights",
        AlignmentMethod(build_matrix=robust.build_penalized_matrix),
        build_mapper=robust.build_penalized_mapper,
        options={"gamma": 0.01, "rho": 0.9},
    ),
    _make_supervised_spec(
        "slle",
        "LLE with a penalty on distances between classes",
        AlignmentMethod(
            find_neighbors=supervised.find_slle_neighbors,
            solve_embedding=supervised.solve_supervised_embedding,
        ),
    ),
    _make_supervised_spec(
        "enhanced-slle",
        "LLE with distances bounded within classes and exponential between them",
        AlignmentMethod(
            find_neighbors=supervised.find_enhanced_slle_neighbors,
            solve_embedding=supervised.solve_supervised_embedding,
        ),
        options={**_REG_OPTIONS, "alpha": 0.5},
    ),
    _make_supervised_spec(
        "probabilistic-slle",
        "SLLE that predicts the class of rows with no label",
        supervised.embed_probabilistic_slle,
    ),
    _make_supervised_spec(
        "guided-lle",
        "LLE that rewards dependence on the labels",
        AlignmentMethod(solve_embedding=supervised.solve_guided_embedding),
        options={**_REG_OPTIONS, "alpha": 0.1},
    ),
    _make_supervised_spec(
        "slle-projection",
        "The least-squares linear approximation of SLLE",
        AlignmentMethod(
            find_neighbors=supervised.find_slle_neighbors, solve_embedding=supervised.solve_slle_projection
        ),
        default_mapper="projection",
    ),
    MethodSpec(
        "lll",
        "LLE of many rows, reduced onto the landmarks (Locally Linear Landmarks)",
        lll.embed_lll,
        options={**_REG_OPTIONS, "rows": None, "graph": None},
        default_n_landmarks=300,
        embeds_per_component=False,
        validate_parameters=lll.validate_lll_parameters,
    ),
    MethodSpec(
        "nystrom",
        "LLE on the landmarks, extended by its eigenfunctions",
        AlignmentMethod(),
        default_mapper="eigenfunctions",
        options={**_REG_OPTIONS, "mu": None},
        default_n_neighbors=5,
        has_eigenfunctions=True,
    ),
    _make_global_spec(
        "pca",
        "Projects on the directions of greatest variance",
        embed_pca,
        default_mapper="projection",
        is_isometric=True,
        needs_covariance=True,
        has_eigenfunctions=True,
    ),
    _make_global_spec(
        "kernel-pca",
        "PCA in a kernel's feature space",
        kernel_methods.embed_kernel_pca,
        default_mapper="eigenfunctions",
        options=_KERNEL_OPTIONS,
        default_n_landmarks=512,
        has_eigenfunctions=True,
        uses_dense_matrix=True,
    ),
    _make_global_spec(
        "lpp",
        "The linear map that best keeps neighbors close",
        laplacian.embed_lpp,
        default_mapper="projection",
        options={**_AFFINITY_OPTIONS, "center": True, "unit_directions": False},
        has_eigenfunctions=True,
    ),
    MethodSpec(
        "eigenmaps",
        "Laplacian eigenmaps: keeps neighbors close",
        laplacian.embed_eigenmaps,
        default_mapper="eigenfunctions",
        build_mapper=laplacian.build_eigenmaps_mapper,
        options=_AFFINITY_OPTIONS,
        get_min_neighbors=lambda d: 2,
        has_eigenfunctions=True,
    ),
    MethodSpec(
        "isomap",
        "Preserves geodesic distances in the neighbor graph",
        embed_isomap,
        options={**_REG_OPTIONS, "pivots": None, **_GRAPH_OPTIONS},
        is_isometric=True,
        get_min_neighbors=lambda d: 2,
    ),
    MethodSpec(
        "rigid",
        "Aligns tangent patches as rigidly as possible (ARAP)",
        embed_rigid,
        options={**_REG_OPTIONS, "start": "isomap", "iterations": 40, **_GRAPH_OPTIONS},
        is_isometric=True,
    ),
    MethodSpec(
        "multilevel",
        "t-SNE of clusters of the rows, and then of the rows",
        embed_multilevel,
        default_mapper="convex",
        selects_landmarks=True,
        get_min_neighbors=lambda d: 1,
    ),
    _make_neighbor_embedding_spec(
        "tsne",
        "t-SNE, by openTSNE",
        external.embed_tsne,
        options={"perplexity": 15.0, "iterations": 250},
        validate_parameters=external.validate_tsne_parameters,
    ),
    _make_neighbor_embedding_spec(
        "umap",
        "UMAP, by umap-learn",
        external.embed_umap,
        options={"min_dist": 0.1, "iterations": 300},
        get_min_neighbors=lambda d: 2,
        validate_parameters=external.validate_umap_parameters,
    ),
)

NAMED_METHODS: dict[str, MethodSpec] = {method.name: method for method in _METHOD_SPECS}


def make_estimator_spec(estimator: Any) -> MethodSpec:
    """Return the method specification that wraps a scikit-learn `estimator`."""
    compute_layout = partial(external.embed_with_estimator, estimator)
    is_supervised = external.needs_labels(estimator)
    return _make_global_spec(
        type(estimator).__name__,
        "A scikit-learn estimator",
        compute_layout,
        default_mapper="convex",
        is_supervised=is_supervised,
    )
