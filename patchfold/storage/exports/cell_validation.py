"""Validation that an AnnData has the same cells as a store, in the same order."""

from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.storage.exports.column_reader import read_rows
from patchfold.storage.exports.selection import Selection
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources import open_source
from patchfold.storage.sources.single_cell import CELL_NAMES, is_record_array
from patchfold.storage.sources.single_cell.anndata_members import resolve_members

_PROBE_COUNT, _PROBE_ROWS = 8, 32
_NAME_BATCH_SIZE = 1 << 16
_REMEDY = "Embed this AnnData itself, or export into the one that was embedded."


def check_same_cells(
    selection: Selection, root: Any, target: Location, max_cell_count: int | None = None
) -> None:
    """Raise unless the AnnData `root` has the selected rows' cell names, or the first `max_cell_count` of them.

    A store without cell names is compared by transforming sampled rows of X, if `max_cell_count` is None.
    """
    store, rows = selection.store, selection.rows
    if "obs" not in root:
        raise PatchfoldError(f"{target} is not an AnnData, so it is left alone. Choose another output.")
    with translate_read_errors(str(target)):
        cell_names, cell_count = _open_cell_names(root["obs"])
    if cell_count != len(rows) or len(store.shape) > 1:
        export_shape = " × ".join(f"{size:,}" for size in selection.shape)
        raise PatchfoldError(
            f"{target} has {cell_count:,} cells, and the export has {export_shape} rows. {_REMEDY}"
        )
    if CELL_NAMES not in store.metadata_arrays:
        if max_cell_count is None:
            _check_transformed_rows(selection, target)
        return
    rows = rows[:max_cell_count]
    for start in range(0, len(rows), _NAME_BATCH_SIZE):
        batch = rows[start : start + _NAME_BATCH_SIZE]
        expected = read_rows(store, store.metadata_arrays[CELL_NAMES], batch.start, batch.stop).tolist()
        with translate_read_errors(str(target)):
            names = cell_names[start : start + len(batch)]
            actual = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
        if actual != expected:
            index = next(index for index, name in enumerate(actual) if name != expected[index])
            raise PatchfoldError(
                f"The cells differ: cell {start + index:,} is {actual[index]!r:.60} in {target}, "
                f"and {expected[index]!r:.60} in the store. {_REMEDY}"
            )


def _open_cell_names(obs: Any) -> tuple[Any, int]:
    """Return the index of `obs`, as an object that can be sliced, and its length."""
    if is_record_array(obs):
        return obs.fields(obs.dtype.names[0]), len(obs)
    members = resolve_members(obs)
    if members.index_key is None:
        return range(members.range_index_length), members.range_index_length
    index = obs[members.index_key]
    if hasattr(index, "keys"):
        index = index["values"] if "values" in index else index["categories"][:][index["codes"][:]]
    return index, index.shape[0]


def _check_transformed_rows(selection: Selection, target: Location) -> None:
    """Raise unless sampled rows of X in `target` transform to the stored embedding."""
    store, rows = selection.store, selection.rows
    if not store.attrs.models:
        raise PatchfoldError(
            f"The store has no cell names, and no model, to match its rows to {target}. {_REMEDY}"
        )
    source = open_source(target.url, features=store.attrs.feature_names)
    for start in np.unique(np.linspace(0, max(len(rows) - _PROBE_ROWS, 0), _PROBE_COUNT, dtype=int)).tolist():
        batch = rows[start : start + _PROBE_ROWS]
        expected, versions = (
            store.read(name, batch.start, batch.stop) for name in ("embedding", "model_version")
        )
        model, version_mask = store.load_model(int(versions[0])), versions == versions[0]
        is_match = source.n_features == model.n_features
        if is_match:
            actual = model.transform(source.read(start, start + len(batch)))
            tolerance = 1e-3 * model.coordinates.std()
            is_match = np.allclose(actual[version_mask], expected[version_mask], 0, tolerance, equal_nan=True)
        if not is_match:
            raise PatchfoldError(
                f"The store has no cell names, and its rows are not those of X in {target}. {_REMEDY}"
            )
