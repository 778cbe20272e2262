"""Per-row values of one feature, read from the input files or estimated, since a store does not keep its input."""

import logging
from collections.abc import Sequence
from tempfile import TemporaryFile

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.pipeline.reporting.row_sampling import RowReader
from patchfold.storage.store.store import StoreGroup

logger = logging.getLogger("patchfold")

_BLOCK_BYTES = 16 << 20


def get_feature_names(store: StoreGroup) -> Sequence[str]:
    """Return the feature names, or the column indices as strings if the features are unnamed."""
    return store.attrs.feature_names or [str(index) for index in range(store.attrs.n_features)]


def open_feature_reader(store: StoreGroup, name: str) -> tuple[str, RowReader]:
    """Return a display name and a reader for the feature `name`."""
    from patchfold.pipeline.recompute import open_recorded_inputs

    if not store.attrs.models:
        raise PatchfoldError(
            f"{store.location} has no model, which coloring by a feature requires. "
            "Create it with `with_model=True`."
        )
    column_index = get_feature_names(store).index(name)
    display_name = name if store.attrs.feature_names else f"feature {name}"
    try:
        source = open_recorded_inputs(store, require_all=True)
    except PatchfoldError:
        logger.info(f"The input came from memory, or has moved or changed, so {display_name!r} is estimated.")
        return f"{display_name} (estimated)", _estimate_from_landmarks(store, column_index)
    with TemporaryFile() as file:  # cached on disk: plotting takes several passes over a slow input
        values = np.memmap(file, np.result_type(source.dtype, np.float32), shape=store.n_rows)
        start = 0
    for block in source.iter_blocks(0, store.n_rows, _BLOCK_BYTES):
        values[start : start + len(block)] = block[:, column_index]
        start += len(block)
    return display_name, lambda start, stop: np.array(values[start:stop])


def _estimate_from_landmarks(store: StoreGroup, column_index: int) -> RowReader:
    """Return a reader that gives each row the value of its nearest landmark in the embedding."""
    from scipy.spatial import KDTree

    model = store.load_model()
    points, tree = model.index.points, KDTree(model.coordinates)
    blocks = np.array_split(points, -(-8 * len(points) * model.n_features // _BLOCK_BYTES))
    landmark_values = np.concatenate(
        [model.scaling.invert(block)[:, column_index].astype(np.float32) for block in blocks]
    )

    def read(start: int, stop: int) -> np.ndarray:
        coordinates = store.read("embedding", start, stop)
        is_valid = np.isfinite(coordinates).all(axis=1)
        return np.where(is_valid, landmark_values[tree.query(np.nan_to_num(coordinates))[1]], np.nan)

    return read
