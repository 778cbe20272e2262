"""Finding the points of a store's models that derive from given rows.

A store keeps no input values, and a model records the rows of only some points. But the transform is a function of
a row's values alone. So a point that is a copy of a row has that row's stored coordinates under the model that
embedded the row, and a centroid's coordinates lie among those of its rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from patchfold.landmark.erasure.model_points import ModelPoints
from patchfold.landmark.erasure.origins import CENTROID, UNKNOWN_ROW, get_point_origins
from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import NeighborIndex
from patchfold.landmark.numerics.hashing import hash_rows
from patchfold.pipeline.erasure.point_coordinates import PointCoordinates
from patchfold.storage.store.acquisition import count_initial_rows
from patchfold.storage.store.array_layout import EMBEDDED
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.superseded_rows import EmbeddedRows

#: A centroid that loses a row is kept only if at least this many remaining rows are nearest to it.
MIN_CENTROID_ROWS = 3
#: Twice the reproducibility of a transform, relative to the magnitude of the coordinates.
_RELATIVE_TOLERANCE = 2e-5


class PointTable(NamedTuple):
    """The distinct points of the model versions of one lineage."""

    points: np.ndarray  #: (n_points, n_scaled_features)
    hashes: np.ndarray
    first_versions: np.ndarray  #: the first model version that holds each point
    is_landmark: np.ndarray
    is_reference: np.ndarray
    row_indices: np.ndarray  #: the recorded row of each point, CENTROID or UNKNOWN_ROW

    @classmethod
    def from_store(cls, store: StoreGroup, lineage: list[int]) -> PointTable:
        hashes = landmark_hashes = reference_hashes = np.empty(0, np.uint64)
        point_blocks, version_blocks, row_index_by_hash = [], [], dict[int, int]()
        for version in lineage:
            model = store.load_model(version)
            model_points = ModelPoints.from_model(model)
            landmarks, _, references = model_hashes = list(map(hash_rows, model_points))
            for points, point_hashes in zip(model_points, model_hashes, strict=True):
                new_indices = np.flatnonzero(~np.isin(point_hashes, hashes))
                hashes = np.append(hashes, point_hashes[new_indices])
                point_blocks.append(points[new_indices])
                version_blocks.append(np.full(len(new_indices), version))
            landmark_hashes = np.union1d(landmark_hashes, landmarks)
            reference_hashes = np.union1d(reference_hashes, references)
            row_index_by_hash |= get_point_origins(model)
        first_versions = np.concatenate(version_blocks)
        row_indices = np.array(
            [row_index_by_hash.get(point_hash, UNKNOWN_ROW) for point_hash in hashes.tolist()]
        )
        if store.attrs.alignment and lineage[0] == 1:  # the second store's rows follow those of the first
            row_indices[(first_versions == 1) & (row_indices >= 0)] += sum(
                np.count_nonzero(block["model_version"] == 0)
                for block in store.iter_blocks(["model_version"])
            )
        return cls(
            np.concatenate(point_blocks),
            hashes,
            first_versions,
            np.isin(hashes, landmark_hashes),
            np.isin(hashes, reference_hashes),
            row_indices,
        )

    def take(self, selection: np.ndarray) -> PointTable:
        return PointTable._make(values[selection] for values in self)


def list_lineages(store: StoreGroup) -> list[list[int]]:
    """Return the model versions of `store`, grouped as a fit and its updates. The output of `align` has two fits."""
    versions = store.attrs.models
    return [versions[:1], versions[1:]] if store.attrs.alignment and versions[:2] == [0, 1] else [versions]


def get_earliest_learners(
    store: StoreGroup, row_indices: np.ndarray, model_versions: np.ndarray
) -> np.ndarray:
    """Return for each row the first model version that can hold it: the next after its own, if it was appended."""
    is_initial = row_indices < max(count_initial_rows(store), store.attrs.rows or 0)
    fitted_versions = [lineage[0] for lineage in list_lineages(store)]
    return model_versions.astype(np.int64) + ~(is_initial & np.isin(model_versions, fitted_versions))


def find_derived_points(
    store: StoreGroup,
    lineage: list[int],
    rows: EmbeddedRows,
    table: PointTable,
    point_coordinates: PointCoordinates,
) -> np.ndarray:
    """Return the hashes of the points of `lineage`, in `table`, that derive from the deleted `rows`."""
    learners = get_earliest_learners(store, rows.row_indices, rows.model_versions)
    derived_hashes = [table.hashes[np.isin(table.row_indices, rows.row_indices)]]
    for version, learner in np.unique(np.column_stack([rows.model_versions, learners]), axis=0).tolist():
        candidates = table.take(table.first_versions >= learner)
        if version in lineage and len(candidates.points):
            model = store.load_model(version)
            matcher = _Matcher(store, version, learner, _compute_spread(model), candidates)
            selected_rows = rows.take((rows.model_versions == version) & (learners == learner))
            coordinates = point_coordinates.embed_points(version, model, candidates.points)
            derived_hashes.append(candidates.hashes[matcher.match_rows(selected_rows, *coordinates)])
    return np.unique(np.concatenate(derived_hashes))


def _compute_spread(model: Model) -> float:
    """Return the median distance of the landmarks' coordinates from their median, which outliers do not inflate."""
    return float(np.median(np.linalg.norm(model.coordinates - np.median(model.coordinates, axis=0), axis=1)))


@dataclass(frozen=True)
class _Matcher:
    """Matches `table` to the rows that model `version` embedded, and that version `learner` was the first to see."""

    store: StoreGroup
    version: int
    learner: int
    spread: float
    table: PointTable

    def match_rows(self, rows: EmbeddedRows, original: np.ndarray, current: np.ndarray) -> np.ndarray:
        """Return a mask of the points that derive from `rows`.

        `original` and `current` are the points' coordinates before any erasure changed the model, and now.
        """
        table, coordinates = self.table, rows.coordinates[np.isfinite(rows.coordinates).all(axis=1)]
        is_derived = self._find_coincident(original, coordinates) | self._find_coincident(
            current, coordinates
        )
        if self.learner == self.version:  # updates copy appended rows only
            is_derived &= table.first_versions == self.version
        is_derived[is_derived] = ~self._belongs_to_other_rows(
            table.row_indices[is_derived], original[is_derived]
        )

        # A row that is not itself a landmark may be part of the nearest centroid that each version added.
        coordinates = coordinates[
            ~self._find_coincident(coordinates, original[is_derived & table.is_landmark])
        ]
        for first_version in np.unique(table.first_versions[table.is_landmark]) if len(coordinates) else ():
            point_indices = np.flatnonzero(table.is_landmark & (table.first_versions == first_version))
            index = NeighborIndex.from_points(original[point_indices])
            nearest = np.unique(index.query(coordinates, 1)[0])
            is_derived[point_indices[self._find_unsupported_points(index, nearest, MIN_CENTROID_ROWS)]] = True

        # An incomplete row is imputed differently as a reference, so only the references of remaining rows are safe.
        point_indices = np.flatnonzero(table.is_reference & (table.row_indices == UNKNOWN_ROW))
        if rows.missing_counts.any() and len(point_indices):
            index = NeighborIndex.from_points(original[point_indices])
            unsupported_indices = self._find_unsupported_points(index, np.arange(len(point_indices)), np.inf)
            is_derived[point_indices[unsupported_indices]] = True
        return is_derived

    def _find_coincident(self, coordinates: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return a mask of the `coordinates` that equal one of `targets`, up to rounding."""
        tolerances = self._get_tolerances(coordinates)
        max_distance = 2 * tolerances.max(initial=0) + np.finfo(np.float32).tiny
        return KDTree(targets).query(coordinates, distance_upper_bound=max_distance)[0] <= tolerances

    def _get_tolerances(self, coordinates: np.ndarray) -> np.ndarray:
        return _RELATIVE_TOLERANCE * (self.spread + np.linalg.norm(coordinates, axis=1))

    def _belongs_to_other_rows(self, row_indices: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """Return a mask of the points whose `row_indices` are CENTROID, or remaining rows at their `coordinates`."""
        is_remaining = (row_indices >= 0) & (row_indices < self.store.n_rows)
        offsets = self.store.take_rows("embedding", row_indices[is_remaining]) - coordinates[is_remaining]
        is_remaining[is_remaining] = np.linalg.norm(offsets, axis=1) <= self._get_tolerances(
            coordinates[is_remaining]
        )
        return is_remaining | (row_indices == CENTROID)

    def _find_unsupported_points(
        self, index: NeighborIndex, candidates: np.ndarray, min_rows: float
    ) -> np.ndarray:
        """Return those `candidates` of `index` that are no remaining row, and the nearest of fewer than `min_rows`."""
        store, row_counts = self.store, np.zeros(len(index.points))
        for chunk_index in range(store.arrays["status"].n_chunks):
            versions = store.read_chunk("model_version", chunk_index)
            row_indices = chunk_index * store.chunk_rows + np.arange(len(versions))
            is_selected = (versions == self.version) & (
                get_earliest_learners(store, row_indices, versions) == self.learner
            )
            if not is_selected.any():
                continue
            is_selected &= store.read_chunk("status", chunk_index) == EMBEDDED
            coordinates = store.read_chunk("embedding", chunk_index)[is_selected]
            nearest, squared_distances = (result[:, 0] for result in index.query(coordinates, 1))
            row_counts += np.bincount(nearest, minlength=len(row_counts))
            row_counts[nearest[np.sqrt(squared_distances) <= self._get_tolerances(coordinates)]] = np.inf
            if not len(candidates := candidates[row_counts[candidates] < min_rows]):
                break
        return candidates
