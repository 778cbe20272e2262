"""The virtual column `group`: cluster labels computed from the embedding on read, for any store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from patchfold.clustering.density_peaks import (
    MAX_CLUSTERED_COMPONENTS,
    NO_CLUSTER,
    Clustering,
    compute_default_min_size,
    compute_sample_size,
)
from patchfold.pipeline.reporting.row_sampling import sample_uniformly
from patchfold.storage.store.acquisition import count_initial_rows
from patchfold.storage.store.store import StoreGroup

#: A row with a higher novelty, or with NaN, is in no cluster.
MAX_CLUSTERED_NOVELTY = 2


def get_cluster_column_name(store: StoreGroup) -> str:
    """Return "group", prefixed with "map_" until it differs from the store's other names."""
    used_names = {name.casefold() for name in (*store.metadata_arrays, *store.nodes, *store.dims)}
    name = "group"
    while name in used_names:
        name = f"map_{name}"
    return name


def add_cluster_column(store: StoreGroup, requested_columns: Iterable[object]) -> StoreGroup:
    """Return `store`, with its cluster column if that is among `requested_columns`."""
    return ClusteredStore.from_store(store) if get_cluster_column_name(store) in requested_columns else store


@dataclass(frozen=True, eq=False)
class ClusteredStore(StoreGroup):
    """A read-only view of a store that exposes cluster labels as an additional metadata column."""

    cluster_column: str = ""

    @classmethod
    def from_store(cls, store: StoreGroup) -> ClusteredStore:
        name = get_cluster_column_name(store)
        template_node = store.nodes["model_version"]
        attributes = {**template_node["attributes"], "long_name": "the row's group on the map; -1 for none"}
        node = {**template_node, "data_type": "int32", "fill_value": -1, "attributes": attributes}
        attrs = store.attrs.with_values(columns={**store.metadata_arrays, name: name})
        return cls(store.location, attrs, {**store.nodes, name: node}, name)

    @property
    def min_size(self) -> int:
        return self.attrs.group_min_size or compute_default_min_size(count_initial_rows(self))

    @property
    def n_clusters(self) -> int:
        return sum(clustering.n_clusters for clustering in self._clusterings)

    def predict_clusters(self, points: np.ndarray) -> np.ndarray:
        """Return the cluster of each of `points`, which are embedding coordinates."""
        return _predict_sequentially(self._clusterings, points)

    def read_chunk(self, name: str, index: int) -> np.ndarray:
        if name != self.cluster_column:
            return super().read_chunk(name, index)
        cluster_labels = self.predict_clusters(self.read_chunk("embedding", index))
        cluster_labels[self._is_out_of_distribution(partial(self.read_chunk, index=index))] = NO_CLUSTER
        return cluster_labels

    @cached_property
    def _clusterings(self) -> list[Clustering]:
        """The clustering of the initial rows, which appends never change, then one of the appended rows outside it."""
        clusterings: list[Clustering] = []
        for start, stop in pairwise([0, count_initial_rows(self), self.n_rows]):
            min_size = self.attrs.group_min_size or compute_default_min_size(stop)
            row_indices = start + sample_uniformly(stop - start, compute_sample_size(stop - start, min_size))
            points = self.take_rows("embedding", row_indices, slice(MAX_CLUSTERED_COMPONENTS))
            is_outlier = self._is_out_of_distribution(partial(self.take_rows, row_indices=row_indices))
            is_eligible = np.isfinite(points[:, 0]) & ~is_outlier
            points = points[is_eligible & (_predict_sequentially(clusterings, points) == NO_CLUSTER)]
            if len(points) > 1 and (n_rows := len(points) * (stop - start) / len(row_indices)) >= min_size:
                clusterings.append(Clustering.fit(points, n_rows, min_size))
        if sum(clustering.n_clusters for clustering in clusterings) <= 1:
            return []  # a single cluster is uninformative
        return clusterings

    def _is_out_of_distribution(self, read_array: Callable[[str], np.ndarray]) -> np.ndarray:
        """Return a mask of the rows unlike the training data, which the model still embeds among other rows."""
        is_outlier = ~(read_array("novelty") <= MAX_CLUSTERED_NOVELTY)
        flag_array = self.outputs.get("in_new_group")
        return is_outlier if flag_array is None else is_outlier | read_array(flag_array)

    def read_chunk_bytes(self, name: str, index: int) -> bytes:
        if name != self.cluster_column:
            return super().read_chunk_bytes(name, index)
        return self.arrays[name].encode_rows(self.read_chunk(name, index))


def _predict_sequentially(clusterings: Sequence[Clustering], points: np.ndarray) -> np.ndarray:
    """Apply each of `clusterings` to the `points` still unassigned, offsetting its labels past the earlier ones."""
    cluster_labels = np.full(len(points), NO_CLUSTER, np.int32)
    label_offset = 0
    for clustering in clusterings:
        unassigned = np.flatnonzero(cluster_labels == NO_CLUSTER) if label_offset else slice(None)
        local_labels = clustering.predict(points[unassigned, :MAX_CLUSTERED_COMPONENTS])
        cluster_labels[unassigned] = np.where(
            local_labels == NO_CLUSTER, NO_CLUSTER, label_offset + local_labels
        )
        label_offset += clustering.n_clusters
    return cluster_labels
