"""Sizes and distinguishing properties of a store's clusters."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np

from patchfold.clustering.density_peaks import NO_CLUSTER
from patchfold.clustering.markers import ClusterSample, Marker
from patchfold.clustering.results import Group, Groups
from patchfold.errors import PatchfoldError, StoreWarning, UsageError, warn
from patchfold.landmark.preprocessing.input_validation import format_names
from patchfold.pipeline.reporting.cluster_column import ClusteredStore
from patchfold.pipeline.reporting.feature_values import get_feature_names
from patchfold.pipeline.reporting.row_sampling import (
    Strata,
    create_reader,
    gather_rows,
    sample_stratified,
    sample_uniformly,
)
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.transaction import open_transaction

#: Sample size for describing one cluster, and its limit over all clusters.
_SAMPLE_ROWS_PER_CLUSTER, _MAX_SAMPLE_ROWS = 300, 50_000


def find_clusters(
    store: StoreGroup, *, min_size: int | Literal["auto"] | None = None, text: str | None = None
) -> Groups:
    """Describe the clusters of `store`. `min_size` is recorded in the store, so that the column `group` agrees."""
    if text is not None and text not in _find_text_columns(store, store.metadata_arrays):
        available = (
            format_names(_find_text_columns(store, store.metadata_arrays))
            or "none: include one with `keep` when embedding"
        )
        raise PatchfoldError(
            f"{store.location} has no text column {text!r}. Available for `text`: {available}."
        )
    if min_size is not None:
        store = _record_min_size(store, min_size)
    return describe_clusters(ClusteredStore.from_store(store), store.metadata_arrays, text)


def describe_clusters(store: ClusteredStore, columns: Collection[str], text: str | None = None) -> Groups:
    """Describe the clusters of `store` using only the metadata `columns`. Keywords come from the column `text`."""
    n_clusters = store.n_clusters
    read_clusters = create_reader(store, store.cluster_column)
    strata = Strata.from_reader(store, read_clusters, n_clusters + 1)
    sizes = strata.counts
    labels: Sequence[tuple[Any, float]] = [(None, 0)] * n_clusters
    words: Sequence[list[str]] = [[] for _ in range(n_clusters)]
    label_column = store.attrs.label_column if store.attrs.label_column in columns else None
    text = text or _select_keyword_column(
        store, [name for name in _find_text_columns(store, columns) if name != label_column]
    )
    if n_clusters and (label_column or text):
        row_indices = np.sort(
            sample_stratified(store, [strata], min(_SAMPLE_ROWS_PER_CLUSTER * len(sizes), _MAX_SAMPLE_ROWS))
        )
        sample = ClusterSample(gather_rows(store, read_clusters, row_indices), sizes)
        if label_column:
            from patchfold.landmark.training.classifier import find_classes

            classes, codes = find_classes(
                gather_rows(store, create_reader(store, store.metadata_arrays[label_column]), row_indices)
            )
            labels = sample.find_most_common_labels(classes.tolist(), codes)
        if text:
            words = sample.find_keywords(
                gather_rows(store, create_reader(store, store.metadata_arrays[text]), row_indices)
            )
    markers = _find_marker_features(store, sizes)
    use_feature_names = store.attrs.feature_names is not None and not any(words)
    clusters = [
        Group.from_statistics(
            cluster,
            int(sizes[cluster]),
            markers[cluster],
            *labels[cluster],
            words[cluster],
            use_feature_names,
        )
        for cluster in range(n_clusters)
        if sizes[cluster]
    ]
    return Groups(clusters, int(sizes[NO_CLUSTER]), store.min_size, store.cluster_column)


def _record_min_size(store: StoreGroup, min_size: object) -> StoreGroup:
    """Validate `min_size` and commit it to `store`. If the commit fails, warn and apply it in memory only."""
    if min_size != "auto" and not (isinstance(min_size, Integral) and int(min_size) >= 2):
        raise UsageError(f"`min_size` must be an integer of at least 2, or auto, not {min_size!r:.60}.")
    size = int(min_size) if isinstance(min_size, Integral) else None
    if size != store.attrs.group_min_size:
        try:
            with open_transaction(store.location) as change:
                return change.commit(change.begin().with_attributes(group_min_size=size))
        except PatchfoldError as error:
            warn(
                f"`min_size` was not recorded, so the store's group column is unchanged. {error}",
                StoreWarning,
            )
    return store.with_attributes(group_min_size=size)


def _find_text_columns(store: StoreGroup, names: Collection[str]) -> list[str]:
    return [
        name
        for name, array in store.metadata_arrays.items()
        if name in names and store.arrays[array].dtype.kind == "T"
    ]


def _select_keyword_column(store: StoreGroup, names: Sequence[str]) -> str | None:
    """Return the column of `names` with the most words per row, excluding single-word columns such as ids."""
    mean_word_counts = {}
    for name in names:
        texts = create_reader(store, store.metadata_arrays[name])(0, min(store.chunk_rows, store.n_rows))
        word_counts = [len(text.split(maxsplit=100)) for text in texts[sample_uniformly(len(texts), 500)]]
        mean_word_counts[name] = sum(word_counts) / len(word_counts)
    return max(
        (name for name in names if mean_word_counts[name] > 1.5),
        key=mean_word_counts.__getitem__,
        default=None,
    )


def _find_marker_features(store: ClusteredStore, sizes: np.ndarray) -> list[list[Marker]]:
    """Return each cluster's marker features, computed from the landmarks: the only input rows in a store."""
    if not store.attrs.models or len(sizes) == 1:
        return [[] for _ in sizes[:-1]]
    model = store.load_model()
    landmark_indices = np.random.default_rng(0).permutation(len(model.coordinates))[:_MAX_SAMPLE_ROWS]
    cluster_labels = store.predict_clusters(model.coordinates[landmark_indices])
    rows_per_cluster = min(_SAMPLE_ROWS_PER_CLUSTER, _MAX_SAMPLE_ROWS // len(sizes) + 1)
    selected_indices = np.concatenate(
        [
            np.flatnonzero(cluster_labels == cluster)[:rows_per_cluster]
            for cluster in range(NO_CLUSTER, len(sizes) - 1)
        ]
    )
    scaled_rows = model.index.points[landmark_indices[selected_indices]]
    return ClusterSample(cluster_labels[selected_indices], sizes).find_markers(
        scaled_rows, model.scaling, get_feature_names(store)
    )
