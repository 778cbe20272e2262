"""Sources of color for a plot: a column, the clusters, the batches, a feature, or an in-memory array."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Self

import numpy as np

from patchfold.clustering.density_peaks import NO_CLUSTER
from patchfold.clustering.results import Groups
from patchfold.errors import PatchfoldError, UsageError
from patchfold.landmark.preprocessing.input_validation import format_names
from patchfold.pipeline.reporting.cluster_column import ClusteredStore, get_cluster_column_name
from patchfold.pipeline.reporting.clusters import describe_clusters
from patchfold.pipeline.reporting.feature_values import get_feature_names, open_feature_reader
from patchfold.pipeline.reporting.row_sampling import (
    RowReader,
    Strata,
    create_reader,
    gather_rows,
    iter_chunk_ranges,
    sample_remaining_rows,
)
from patchfold.storage.sources.attached_columns import to_metadata_column
from patchfold.storage.store.array_layout import DELETED
from patchfold.storage.store.batch_log import read_batches
from patchfold.storage.store.store import StoreGroup
from patchfold.visualization.colors import (
    MAX_LEGEND_CATEGORIES,
    NOVELTY_COLORING,
    CategoricalColoring,
    ColorBins,
    Coloring,
    ContinuousColoring,
    DensityColoring,
    ValueCounter,
)


@dataclass(frozen=True, eq=False)
class ColorMapping:
    """A value for each row of a store, and the coloring of those values."""

    store: StoreGroup
    name: str
    read: RowReader
    fixed_coloring: Coloring | None = None  #: used instead of inferring a coloring from the values
    #: Whether integers are categorical regardless of their cardinality.
    is_label_column: bool = False
    display_names: Mapping[Any, str] = field(default_factory=dict)
    missing_value: Any = ""
    max_categories: int = MAX_LEGEND_CATEGORIES
    is_utc: bool = False

    @classmethod
    def from_color(cls, store: StoreGroup, color: Any, default_color: str = "density") -> Self:
        """Resolve `color`, a name or an array. None selects the label column, or `default_color` if there is none."""
        if color is None and (label_column := store.attrs.label_column or "") in store.metadata_arrays:
            return cls.from_column(store, label_column, store.metadata_arrays[label_column])
        if not isinstance(color := default_color if color is None else color, str):
            return cls._from_values(store, color)
        arrays = {**store.metadata_arrays, **{name: name for name in store.columns if name != "embedding"}}
        if color in arrays:
            return cls.from_column(store, color, arrays[color])
        if color == get_cluster_column_name(store):
            clustered_store = ClusteredStore.from_store(store)
            return cls.from_clusters(
                clustered_store, describe_clusters(clustered_store, store.metadata_arrays)
            )
        if color in ("row", "density"):
            return cls(store, color, np.arange, DensityColoring() if color == "density" else None)
        if color in get_feature_names(store):
            return cls._from_feature(store, color)
        if color == "batch":
            return cls.from_batches(store)
        feature_names = get_feature_names(store)
        name_by_uppercase = {name.upper(): name for name in feature_names}
        close_matches = [
            name_by_uppercase[name] for name in get_close_matches(color.upper(), name_by_uppercase)
        ]
        choices = [*arrays, get_cluster_column_name(store), "batch", "density", "row"]
        raise PatchfoldError(
            f"{store.location} has no column or feature {color!r} to color by. Set `color` to one of "
            f"{format_names(choices, 20)} or a feature such as {format_names(close_matches or feature_names[:3])}, "
            "or include the column with `keep` when embedding."
        )

    @classmethod
    def from_column(cls, store: StoreGroup, name: str, array_name: str) -> Self:
        label_arrays = (
            store.metadata_arrays.get(store.attrs.label_column or ""),
            store.outputs.get("predicted_label"),
        )
        return cls(
            store,
            name,
            create_reader(store, array_name),
            NOVELTY_COLORING if array_name == "novelty" else None,
            array_name in label_arrays,
            is_utc=store.is_utc(array_name),
        )

    @classmethod
    def from_clusters(cls, store: ClusteredStore, clusters: Groups) -> Self:
        display_names = {cluster.number: cluster.display_name for cluster in clusters}
        read = create_reader(store, store.cluster_column)
        return cls(
            store,
            store.cluster_column,
            read,
            is_label_column=True,
            display_names=display_names,
            missing_value=NO_CLUSTER,
        )

    @classmethod
    def from_batches(
        cls, store: StoreGroup, name: str = "batch", max_categories: int = MAX_LEGEND_CATEGORIES
    ) -> Self:
        """Color by batch number, where 0 is the initial rows. Above `max_categories`, the coloring is continuous."""
        starts, display_names = [], {0: "first input"}
        for batch_number, batch in enumerate(read_batches(store), 1):
            starts.append(batch["start"])
            display_names[batch_number] = (
                str(batch_number) if batch["id"] is None else f"{batch_number}: {batch['id']}"
            )
        edges = np.array(starts, np.int64)

        def read(start: int, stop: int) -> np.ndarray:
            return np.searchsorted(edges, np.arange(start, stop), "right")

        return cls(
            store,
            name,
            read,
            is_label_column=len(display_names) <= max_categories,
            display_names=display_names,
            max_categories=max_categories,
        )

    @classmethod
    def _from_feature(cls, store: StoreGroup, name: str) -> Self:
        """Color by the feature `name`, continuously even if it has few distinct values, as gene counts do."""
        name, read = open_feature_reader(store, name)
        return cls(
            store,
            name,
            read,
            ContinuousColoring.from_sample(name, gather_rows(store, read, sample_remaining_rows(store))),
        )

    @classmethod
    def _from_values(cls, store: StoreGroup, color: Any) -> Self:
        if np.size(color) != store.n_rows:
            raise UsageError(
                f"`color` has {np.size(color):,} values for {store.n_rows:,} rows. Pass one value per row."
            )
        values = np.asarray(to_metadata_column(np.ravel(color) if np.ndim(color) > 1 else color))
        return cls(
            store, str(getattr(color, "name", None) or "color"), lambda start, stop: values[start:stop]
        )

    @property
    def title(self) -> str:
        """The name as it is shown."""
        return f"{self.name} (UTC)" if self.is_utc else self.name

    @property
    def is_density(self) -> bool:
        return isinstance(self.fixed_coloring, DensityColoring)

    def take_values(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the values of the sorted `row_indices`."""
        return gather_rows(self.store, self.read, row_indices)

    @cached_property
    def coloring(self) -> Coloring:
        if self.fixed_coloring is not None:
            return self.fixed_coloring
        counter = ValueCounter(self.title, self.is_label_column, self.missing_value)
        for row_range in iter_chunk_ranges(self.store):
            counter.add_values(self.read(*row_range)[self.store.read("status", *row_range) != DELETED])
            if counter.is_continuous:
                return ContinuousColoring.from_sample(
                    self.title, self.take_values(sample_remaining_rows(self.store))
                )
        return counter.build_coloring(self.max_categories, self.display_names)

    @property
    def categorical_coloring(self) -> CategoricalColoring:
        if not isinstance(self.coloring, CategoricalColoring):
            raise UsageError(
                f"{self.name!r} is not categorical, so it has no labels. "
                'Omit `names`, or use `color="group"`.'
            )
        return self.coloring

    def build_strata(self, encoder: CategoricalColoring | ColorBins) -> Strata:
        """Partition the rows by the color code that `encoder` gives them."""
        return Strata.from_reader(
            self.store, lambda *row_range: encoder.encode_values(self.read(*row_range)), len(encoder.colors)
        )
