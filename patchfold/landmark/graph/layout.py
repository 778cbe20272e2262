"""The result of a method: landmark coordinates, and an out-of-sample mapper."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.neighbors import Neighborhoods, NeighborIndex
from patchfold.landmark.numerics.serialization import Stored


class OutOfSampleMapper(Stored, ABC):
    """A mapping from scaled rows to coordinates. A row's result must not depend on the other rows in its batch."""

    @property
    def n_required_neighbors(self) -> int:
        """The number of nearest landmarks that `transform` needs. If 0, it must not read `neighborhoods`."""
        return 0

    @abstractmethod
    def transform(self, rows: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
        """Map finite float32 `rows` of shape (n_rows, n_features) to coordinates of shape (n_rows, n_components)."""


class HoldoutEmbedding(NamedTuple):
    """An embedding fitted without the held-out rows, which were then transformed out of sample."""

    row_indices: np.ndarray  #: (n_rows,) indices into the input, ascending
    coordinates: np.ndarray  #: (n_rows, n_components)
    is_held_out: np.ndarray
    is_test_row: np.ndarray  #: the held-out rows that are excluded from model selection

    def select_rows(self, row_indices: np.ndarray) -> HoldoutEmbedding:
        """Return the entries for `row_indices`, which must be a subset of `self.row_indices`."""
        return HoldoutEmbedding._make(
            values[np.searchsorted(self.row_indices, row_indices)] for values in self
        )


@dataclass(frozen=True)
class Layout:
    """The embedding of the landmarks, with the by-products of the method that computed it."""

    coordinates: np.ndarray  #: (n_landmarks, n_components)
    eigenvalues: np.ndarray | None = None
    #: A method-specific mapper, if the registry of mappers cannot build it.
    mapper: OutOfSampleMapper | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)  #: JSON for the model's summary
    n_connected_components: int = 1
    #: The graph that was embedded, if the method selected its own landmarks.
    graph: LandmarkGraph | None = None
    index: NeighborIndex | None = None  #: a neighbor index of the landmarks, if the method built one
    holdout: HoldoutEmbedding | None = None  #: set if the validation rows became landmarks
