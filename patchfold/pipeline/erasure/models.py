"""Erasure of deleted rows from every model version of a store."""

from collections.abc import Collection
from typing import Any

import numpy as np

from patchfold.incremental.priority_sample import PrioritySample
from patchfold.landmark.erasure.model_points import erase_points
from patchfold.pipeline.erasure.attribution import (
    PointTable,
    find_derived_points,
    get_earliest_learners,
    list_lineages,
)
from patchfold.pipeline.erasure.point_coordinates import PointCoordinates
from patchfold.storage.store.model_versions import get_model_key
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.superseded_rows import EmbeddedRows


def list_affected_versions(store: StoreGroup, rows: EmbeddedRows) -> list[int]:
    """Return the model versions of `store` that can have learned from any of `rows`."""
    if not store.attrs.models:
        return []
    first_version = get_earliest_learners(store, rows.row_indices, rows.model_versions).min()
    return [version for version in store.attrs.models if version >= first_version]


def erase_from_models(
    store: StoreGroup,
    old_store: StoreGroup,
    rows: EmbeddedRows,
    sample: PrioritySample,
    labels: Collection[Any],
) -> StoreGroup:
    """Journal each model version without `rows` and the classes `labels`, and return the snapshot that reads them.

    `store` is the snapshot of an open transaction in which `rows` are deleted, and `old_store` the committed one.
    `sample` holds the remaining rows that a later update can turn into points.
    """
    point_coordinates, affected_versions = (
        PointCoordinates.from_store(store),
        list_affected_versions(store, rows),
    )
    if not (affected_versions or point_coordinates.arrays):
        return store
    sampled_rows = EmbeddedRows.from_store(store, sample.numbers)
    for lineage in list_lineages(store):
        table = PointTable.from_store(old_store, lineage)
        erased_hashes = find_derived_points(store, lineage, rows, table, point_coordinates)
        table = table.take(~np.isin(table.hashes, erased_hashes))
        for version in lineage:
            old_model = model = old_store.load_model(version)
            if version in affected_versions:
                model = erase_points(old_model, erased_hashes, labels)
                store = store.with_journaled_keys([get_model_key(version)]).save_model(version, model)
            elif f"{version}.hashes" not in point_coordinates.arrays:
                continue
            points = table.points[(table.first_versions > version) | (version == lineage[0])]
            is_sampled = sampled_rows.model_versions == version
            raw_rows = sample.rows[is_sampled].reshape(-1, model.n_features)  # lineages can differ in width
            point_coordinates.set_coordinates(
                version,
                model,
                np.concatenate([points, model.scaling.apply(raw_rows).rows]),
                np.concatenate(
                    [
                        point_coordinates.embed_points(version, old_model, points)[0],
                        sampled_rows.coordinates[is_sampled],
                    ]
                ),
            )
    return point_coordinates.write_to_store(store)
