"""The registry of out-of-sample mappers, which embed new rows given the landmarks' embedding."""

from collections.abc import Callable
from functools import partial
from typing import Any

from patchfold.errors import check_choice
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout, OutOfSampleMapper
from patchfold.landmark.out_of_sample.kernel_functions import build_kernel_mapper
from patchfold.landmark.out_of_sample.linear import build_linear_mapper
from patchfold.landmark.out_of_sample.reconstruction import (
    build_convex_mapper,
    build_eigenfunction_mapper,
    build_reconstruction_mapper,
)
from patchfold.landmark.out_of_sample.regression import build_rbf_network_mapper, build_regressor_mapper

__all__ = ["MAPPER_BUILDERS", "MapperBuilder", "OutOfSampleMapper", "get_mapper_builder"]

MapperBuilder = Callable[[LandmarkGraph, Layout], OutOfSampleMapper]

MAPPER_BUILDERS: dict[str, MapperBuilder] = {
    "reconstruction": build_reconstruction_mapper,
    "convex": build_convex_mapper,
    # A spectral method's own mapper already evaluates its eigenfunctions.
    "eigenfunctions": lambda graph, layout: layout.mapper or build_eigenfunction_mapper(graph, layout),
    "kernel": build_kernel_mapper,
    "projection": build_linear_mapper,
    "regressor": build_rbf_network_mapper,
}


def get_mapper_builder(name: Any) -> MapperBuilder:
    """Return the builder for `name`: a key of MAPPER_BUILDERS, or a scikit-learn regressor."""
    has_methods = all(hasattr(name, method_name) for method_name in ("fit", "predict", "get_params"))
    if has_methods and not isinstance(name, type):
        return partial(build_regressor_mapper, name)
    check_choice("map", name, MAPPER_BUILDERS)
    return MAPPER_BUILDERS[name]
