"""The coordinates that points had before an erasure changed the model.

Removing a landmark changes the transform of the points around it, while their rows keep their stored coordinates.
A later deletion of such a row needs the original coordinates to find its point.
"""

from dataclasses import dataclass

import numpy as np

from patchfold.landmark.erasure.model_points import convert_points, embed_points
from patchfold.landmark.model import Model
from patchfold.landmark.numerics.hashing import hash_rows
from patchfold.storage.store.bundles import Bundle
from patchfold.storage.store.state_files import read_state_file, without_state_files, write_state_file
from patchfold.storage.store.store import StoreGroup

_STATE_FILE = "point_coordinates"


@dataclass
class PointCoordinates:
    """By model version, the arrays `<version>.hashes` (sorted) and `<version>.coordinates` of the displaced points."""

    arrays: dict[str, np.ndarray]

    @classmethod
    def from_store(cls, store: StoreGroup) -> PointCoordinates:
        bundle = read_state_file(store, _STATE_FILE)
        return cls({} if bundle is None else dict(bundle.arrays))

    def write_to_store(self, store: StoreGroup) -> StoreGroup:
        """Write the arrays in the open transaction of `store`, and return the snapshot that lists them."""
        if not self.arrays:
            return without_state_files(store, [_STATE_FILE])
        return write_state_file(store, _STATE_FILE, Bundle(self.arrays, {}))

    def embed_points(self, version: int, model: Model, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the original and the current coordinates of `points` under `model`, whose version is `version`."""
        points = convert_points(points, model.scaling)
        current = embed_points(model, points)
        if (recorded_hashes := self.arrays.get(f"{version}.hashes")) is None:
            return current, current
        hashes = _hash_values(points)
        indices = np.searchsorted(recorded_hashes, hashes).clip(max=len(recorded_hashes) - 1)
        is_recorded = recorded_hashes[indices] == hashes
        return np.where(
            is_recorded[:, None], self.arrays[f"{version}.coordinates"][indices], current
        ), current

    def set_coordinates(self, version: int, model: Model, points: np.ndarray, original: np.ndarray) -> None:
        """Record, for `version`, those of the `original` coordinates of `points` that the erased `model` changes."""
        points = convert_points(points, model.scaling)
        is_displaced = (embed_points(model, points) != original).any(axis=1)
        hashes, first_indices = np.unique(_hash_values(points[is_displaced]), return_index=True)
        arrays = {
            f"{version}.hashes": hashes,
            f"{version}.coordinates": original[is_displaced][first_indices],
        }
        self.arrays = {name: array for name, array in (self.arrays | arrays).items() if len(array)}


def _hash_values(points: np.ndarray) -> np.ndarray:
    """Return the hash of each of `points`, with negative zeros counted as zeros."""
    return hash_rows(points + np.float32(0))
