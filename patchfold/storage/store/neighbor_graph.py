"""The k-nearest-neighbor graph of all rows: a Zarr group that is locked, verified and replaced like a store."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.location import Location, resolve_location
from patchfold.storage.store.array_layout import EMBEDDED, NO_DATA, build_array_document
from patchfold.storage.store.store import StoreGroup

_CHUNK_ENTRIES = 1 << 20


def add_graph_arrays(store: StoreGroup, n_rows: int, k: int) -> StoreGroup:
    """Return a snapshot with `indices` and `distances` of shape (n_rows, k), and `status` of shape (n_rows,)."""
    shape, chunk_shape, dims = (n_rows, k), (min(n_rows, _CHUNK_ENTRIES // k), k), ["row", "neighbor"]
    array_attributes: dict[str, dict[str, Any]] = {
        "indices": {"long_name": "the nearest other rows, nearest first; -1 for a row with no data"},
        "distances": {"long_name": "distances between the scaled rows; NaN for a row with no data"},
        "status": {"flag_values": [EMBEDDED, NO_DATA], "flag_meanings": "searched no_data"},
    }
    nodes = {
        "indices": build_array_document(
            shape, chunk_shape, np.dtype(np.int64), dims, array_attributes["indices"]
        ),
        "distances": build_array_document(
            shape, chunk_shape, np.dtype(np.float32), dims, array_attributes["distances"]
        ),
        "status": build_array_document(
            shape[:1], chunk_shape[:1], np.dtype(np.uint8), dims[:1], array_attributes["status"]
        ),
    }
    return replace(store, nodes=nodes)


def open_graph(url: str | os.PathLike[str] | Location) -> StoreGroup:
    """Open the finished neighbor graph at `url`."""
    location = resolve_location(url)
    graph = StoreGroup.open_if_exists(location)
    if graph is None or graph.attrs.command != "graph":
        raise PatchfoldError(f"There is no neighbour graph at {location}. `patchfold graph` makes one.")
    if not graph.finished:
        raise PatchfoldError(f"The graph {location} is unfinished. Run the command that began it again.")
    return graph


def get_graph_info(graph: StoreGroup) -> dict[str, Any]:
    """Return the size, settings and summary of `graph` as JSON values."""
    attrs = graph.attrs
    info = {"graph": str(graph.location), "rows": graph.n_rows, "features": attrs.n_features}
    return info | {"no_data_rows": attrs.no_data_rows, **attrs.settings, **attrs.summary}
