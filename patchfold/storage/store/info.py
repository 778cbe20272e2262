"""The description of a store that `info` reports."""

from typing import Any

from patchfold.storage.store.acquisition import count_appended_rows, count_initial_rows
from patchfold.storage.store.store import StoreGroup

_REPORTED_ATTRIBUTES = ("feature_names", "label_column", "settings", "sources")


def get_store_info(store: StoreGroup) -> dict[str, Any]:
    """Return the store's counts and the newest model's summary as JSON values. An unfinished store has fewer keys."""
    attrs = store.attrs
    info = {
        "store": str(store.location),
        "finished": store.finished,
        "rows": store.n_rows if store.arrays else count_initial_rows(store),
        "features": attrs.n_features,
    }
    if store.finished:
        info |= {
            "components": store.n_components,
            "shape": dict(zip(store.dims, store.shape, strict=True)),
            "no_data_rows": attrs.no_data_rows,
            "deleted_rows": attrs.deleted_rows,
            "appended_rows": count_appended_rows(store),
            "carried_columns": dict(store.metadata_arrays),
            "model_versions": attrs.models,
        }
    info |= {name: getattr(attrs, name) for name in _REPORTED_ATTRIBUTES}
    summary = {name: value for name, value in attrs.summary.items() if name not in info}
    if attrs.novelty is not None:  # the model's quality was measured on other rows
        summary = {name: value for name, value in summary.items() if name != "quality"} | attrs.novelty
    return info | summary
