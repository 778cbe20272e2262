"""The specification of an embedding method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from patchfold.landmark.graph import components
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.limits import DEFAULT_MAX_LANDMARKS
from patchfold.landmark.out_of_sample import MapperBuilder


@dataclass(frozen=True)
class MethodSpec:
    """A method's layout function, defaults and requirements."""

    name: str
    summary: str
    compute_layout: Callable[[LandmarkGraph], Layout]
    #: The name of the out-of-sample mapper, used if the layout has none.
    default_mapper: str = "reconstruction"
    #: Builds the mapper that the method's definition prescribes. It overrides `default_mapper`.
    build_mapper: MapperBuilder | None = None
    #: The method's options, and their defaults.
    options: Mapping[str, Any] = field(default_factory=dict)
    default_n_neighbors: int = 12
    #: Returns the minimum n_neighbors for a given n_components.
    get_min_neighbors: Callable[[int], int] = lambda d: d + 1
    default_n_landmarks: int = DEFAULT_MAX_LANDMARKS
    #: Limits n_landmarks if there are too few rows for the default.
    rows_per_landmark: int = 12
    #: It embeds the neighbor graph, so outliers are dropped and connected components embedded separately.
    embeds_per_component: bool = True
    #: Its coordinates are in the scaled input's units.
    is_isometric: bool = False
    #: At low noise, it recovers the coordinates of an isometric manifold up to an affine map.
    recovers_parameterization: bool = False
    #: It selects its own landmarks, and handles their connected components itself.
    selects_landmarks: bool = False
    is_supervised: bool = False
    #: It needs the covariance of all rows.
    needs_covariance: bool = False
    #: Its coordinates are eigenfunctions that can be evaluated at a new row.
    has_eigenfunctions: bool = False
    #: It allocates a dense (n_landmarks, n_landmarks) matrix.
    uses_dense_matrix: bool = False
    #: Validates n_components and the options before a fit. It is not called when a stored model is loaded.
    validate_parameters: Callable[[int | None, Mapping[str, Any]], None] = lambda n_components, options: None

    def fit_layout(self, graph: LandmarkGraph) -> Layout:
        """Denoise and prune `graph` if its options say so, embed it, and attach the method's mapper."""
        prepared_graph = graph.denoise_landmarks() if graph.options.get("denoise") else graph
        prepared_graph = prepared_graph.prune_shortcuts() if graph.options.get("prune") else prepared_graph
        if self.embeds_per_component and not self.selects_landmarks:
            layout = components.embed_components(prepared_graph, self.compute_layout, self.is_isometric)
        else:
            layout = self.compute_layout(prepared_graph)
        if self.build_mapper is not None and layout.mapper is None:
            layout = replace(layout, mapper=self.build_mapper(prepared_graph, layout))
        return layout if prepared_graph is graph else replace(layout, graph=prepared_graph)
