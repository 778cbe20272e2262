"""The interactive page of a store: selection of its columns, sampling of its rows, and output."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from patchfold.clustering.density_peaks import NO_CLUSTER
from patchfold.errors import PatchfoldError, UsageError, warn
from patchfold.landmark.preprocessing.input_validation import format_names
from patchfold.pipeline.reporting.cluster_column import MAX_CLUSTERED_NOVELTY, ClusteredStore
from patchfold.pipeline.reporting.clusters import describe_clusters
from patchfold.pipeline.reporting.color_mapping import ColorMapping
from patchfold.pipeline.reporting.novelty_report import read_novel_mask
from patchfold.pipeline.reporting.rasterize import (
    ROW_INDEX_AXIS,
    compute_label_positions,
    rasterize_store,
    resolve_components,
)
from patchfold.pipeline.reporting.row_sampling import (
    RowReader,
    Strata,
    create_reader,
    gather_rows,
    iter_chunk_ranges,
    sample_stratified,
)
from patchfold.storage.exports.figure_output import PAGE_SUFFIXES, resolve_figure_output
from patchfold.storage.exports.output_checks import match_suffix
from patchfold.storage.exports.selection import Selection, list_coordinate_names
from patchfold.storage.store.attributes import CORE_OUTPUTS
from patchfold.storage.store.info import get_store_info
from patchfold.storage.store.store import StoreGroup
from patchfold.visualization import store_summary
from patchfold.visualization.colors import (
    MAX_LABELED_CATEGORIES,
    CategoricalColoring,
    ColorBins,
    ContinuousColoring,
)
from patchfold.visualization.explorer.explorer_html import Explorer, render_explorer_page
from patchfold.visualization.explorer.payload import (
    PackedPayload,
    encode_coloring,
    encode_column,
    encode_density,
    pack_payload,
)

#: Limits of a page's payload. Base64 adds a third to the compressed size.
MAX_PAGE_ROWS, _MAX_COMPRESSED_BYTES, _MAX_UNCOMPRESSED_BYTES = 500_000, 16_000_000, 80_000_000
_TRIAL_ROWS = 5000
_DENSITY_RESOLUTION = 1200


def explore_store(
    store: StoreGroup,
    out: str | os.PathLike[str] | None = None,
    *,
    columns: str | Sequence[str] | None = None,
    color: Any = None,
    components: Sequence[int] | None = None,
    title: str = "",
    overwrite: bool = False,
) -> Explorer:
    """Build the interactive page of `store`, and write it to `out` if given."""
    component_pair = resolve_components(store, components)
    column_names = _resolve_columns(store, columns)
    if not store.n_embedded_rows:
        raise PatchfoldError(
            f"No row of {store.location} has data, so there is no embedding to show. Check its input."
        )
    if out is not None:
        match_suffix(out, PAGE_SUFFIXES)
    target = None if out is None else resolve_figure_output(store, out, overwrite)
    builder = _PageBuilder(store, component_pair, column_names, color)
    n_shown, payload = _pack_within_limits(
        builder, sample_stratified(store, builder.build_stratifications(), MAX_PAGE_ROWS)
    )
    page = render_explorer_page(title or store_summary.get_store_name(get_store_info(store)), payload)
    if target is not None:
        target.write("", page.encode(errors="replace"))
        if user_columns := [
            name for name in column_names if name in store.metadata_arrays or name == "predicted_label"
        ]:
            warn(
                f"The page contains each row's {format_names(user_columns)}. "
                "Use `columns` to limit that before sharing it."
            )
    return Explorer(page, None if target is None else str(target), builder.n_rows, n_shown, column_names)


def _get_user_columns(store: StoreGroup) -> dict[str, str]:
    """Return array names by column name, for metadata columns and derived outputs such as predicted labels."""
    derived = [array for name, array in store.outputs.items() if name not in CORE_OUTPUTS]
    return {**store.metadata_arrays, **{array: array for array in derived}}


def _resolve_columns(store: StoreGroup, columns: str | Sequence[str] | None) -> list[str]:
    """Validate `columns`, which are column or array names, and return their distinct column names."""
    available = _get_user_columns(store)
    if columns is None:  # all columns, except derived counts and flags that are all zero
        return [
            name
            for name, array in available.items()
            if name in store.metadata_arrays
            or any(store.read(array, *row_range).any() for row_range in iter_chunk_ranges(store))
        ]
    canonical_names = {array: name for name, array in available.items()} | {name: name for name in available}
    requested = [columns] if isinstance(columns, str) else list(columns)
    if unknown := [name for name in requested if name not in canonical_names]:
        raise PatchfoldError(
            f"{store.location} has no metadata column {format_names(unknown)}. "
            f"Available for `columns`: {format_names(available, 20) or 'none'}."
        )
    return list(dict.fromkeys(canonical_names[name] for name in requested))


def _pack_within_limits(builder: _PageBuilder, row_indices: np.ndarray) -> tuple[int, bytes]:
    """Pack as long a prefix of `row_indices` as fits the size limits, and return its length and the payload.

    A trial with `_TRIAL_ROWS` rows bounds the number of rows to read.
    """

    def compute_size_ratio(payload: PackedPayload) -> float:
        return max(
            len(payload.content) / _MAX_COMPRESSED_BYTES, payload.uncompressed_size / _MAX_UNCOMPRESSED_BYTES
        )

    if len(row_indices) > _TRIAL_ROWS:  # few rows compress worse, hence the 30% margin
        trial = builder.pack_payload(
            builder.read_arrays(np.sort(row_indices)[:_TRIAL_ROWS]), with_density=False
        )
        row_indices = row_indices[: int(1.3 * _TRIAL_ROWS / compute_size_ratio(trial)) + 1]
    ranks, row_count = np.argsort(row_indices), len(row_indices)
    arrays = builder.read_arrays(row_indices[ranks])
    while True:
        payload = builder.pack_payload(
            [values[ranks < row_count] for values in arrays], row_count < builder.n_rows
        )
        if (size_ratio := compute_size_ratio(payload)) <= 1 or row_count == 1:
            return row_count, payload.content
        row_count = max(int(0.96 * row_count / size_ratio), 1)


class _PageBuilder:
    """Builds the payload of a page for any sample of rows."""

    def __init__(
        self, store: StoreGroup, component_pair: tuple[int, int], columns: Sequence[str], color: Any
    ) -> None:
        self.store = store
        self.component_pair = component_pair
        self.n_rows = store.n_embedded_rows
        clustered_store = ClusteredStore.from_store(store)
        arrays = _get_user_columns(store)
        self.clusters = describe_clusters(clustered_store, columns)
        self.cluster_mapping = replace(
            ColorMapping.from_clusters(clustered_store, self.clusters), max_categories=MAX_LABELED_CATEGORIES
        )
        label_column = store.attrs.label_column if store.attrs.label_column in columns else None
        # A column with one of these names is listed under its array name.
        reserved_names = ("novelty", *store.dims)
        mappings = {
            name: ColorMapping.from_column(
                store, arrays[name] if name in reserved_names else name, arrays[name]
            )
            for name in columns
        }
        mappings = {
            name: replace(mapping, max_categories=MAX_LABELED_CATEGORIES)
            for name, mapping in mappings.items()
        }
        batch_name = "appended batch" if "batch" in mappings else "batch"
        batch_mappings = (
            [ColorMapping.from_batches(store, batch_name, MAX_LABELED_CATEGORIES)]
            if store.attrs.batches
            else []
        )
        #: The columns that the page lists and can color by, apart from the cluster.
        self.column_mappings = [
            *mappings.values(),
            ColorMapping.from_color(store, "novelty"),
            *batch_mappings,
        ]
        self.searchable_mappings = [
            mapping for name, mapping in mappings.items() if name in store.metadata_arrays
        ]
        #: The columns whose rare values the sample must retain.
        self.stratified_mappings = [*batch_mappings, *([mappings[label_column]] if label_column else [])]
        if color is None and label_column:
            color = mappings[label_column].name
        elif color is None:
            color = self.cluster_mapping.name if len(self.clusters) else "novelty"
        self.initial_coloring = self._resolve_coloring(color, arrays)
        (self.raster,) = rasterize_store(
            store, [(component_pair, ColorMapping.from_color(store, "density"))], _DENSITY_RESOLUTION
        )

    def _resolve_coloring(self, color: Any, arrays: dict[str, str]) -> int:
        """Return the index of `color` among the colorings, appending it if necessary. Index 0 is the clusters."""
        names = [mapping.name for mapping in (self.cluster_mapping, *self.column_mappings)]
        if isinstance(color, str):
            if color in names:
                return names.index(color)
            if color in ("density", *arrays, *arrays.values()):
                raise UsageError(
                    f"The page does not contain {color!r}. Set `color` to one of {format_names(names, 20)}."
                )
        self.column_mappings.append(ColorMapping.from_color(self.store, color))
        return len(names)

    @cached_property
    def _colorings(self) -> list[tuple[ColorMapping, CategoricalColoring | ColorBins, Strata]]:
        mappings = [self.cluster_mapping, *self.column_mappings]
        encoders = [
            ColorBins(mapping.coloring)
            if isinstance(mapping.coloring, ContinuousColoring)
            else mapping.categorical_coloring
            for mapping in mappings
        ]
        return [
            (mapping, encoder, mapping.build_strata(encoder))
            for mapping, encoder in zip(mappings, encoders, strict=True)
        ]

    def build_stratifications(self) -> list[Strata]:
        """Return the stratifications for sampling: uniform (at double weight), cluster, novelty, batch and label."""
        store = self.store

        def read_novelty_level(start: int, stop: int) -> np.ndarray:
            is_far = store.read("novelty", start, stop) > MAX_CLUSTERED_NOVELTY
            return read_novel_mask(store, start, stop) * (1 + is_far)

        uniform = Strata(lambda start, stop: np.zeros(stop - start, np.intp), np.array([self.n_rows]))
        cluster_strata = Strata.from_reader(
            store,
            self.cluster_mapping.read,
            max((cluster.number for cluster in self.clusters), default=0) + 2,
        )
        column_strata = [
            strata for mapping, _, strata in self._colorings if mapping in self.stratified_mappings
        ]
        return [
            uniform,
            uniform,
            cluster_strata,
            Strata.from_reader(store, read_novelty_level, 3),
            *column_strata,
        ]

    def read_arrays(self, row_indices: np.ndarray) -> list[np.ndarray]:
        """Read the arrays for `row_indices`: indices, embedding, each coloring's values, and any cube coordinates."""
        readers: list[RowReader] = [
            np.arange,
            create_reader(self.store, "embedding"),
            *(mapping.read for mapping, _, _ in self._colorings),
        ]
        return [
            gather_rows(self.store, read, row_indices) for read in (*readers, *self._cube_readers.values())
        ]

    def pack_payload(self, arrays: Sequence[np.ndarray], with_density: bool) -> PackedPayload:
        """Serialize `arrays`, the result of `read_arrays`. `with_density` adds the density image of all rows."""
        viewport = self.raster.viewport
        values = arrays[2 : 2 + len(self._colorings)]
        descriptions = {cluster.number: cluster.description for cluster in self.clusters}
        colorings = [
            encode_coloring(
                mapping.title,
                encoder,
                column_values,
                strata.counts,
                descriptions if mapping is self.cluster_mapping else {},
            )
            for (mapping, encoder, strata), column_values in zip(self._colorings, values, strict=True)
        ]
        columns = list(self._encode_columns(*arrays))
        y_column = 0 if self.component_pair[1] == ROW_INDEX_AXIS else len(columns) - 1
        document = {
            "subtitle": f"{self.n_rows:,} rows × {self.store.attrs.n_features:,} features",
            "note": " ".join(self._format_notes(len(arrays[0]))),
            "viewport": {"low": viewport.low, "high": viewport.high, "size": viewport.size},
            "columns": columns,
            "axisColumns": [len(columns) - 1 - (y_column > 0), y_column],
            "colorings": colorings,
            "initialColoring": self.initial_coloring,
            "labels": self._cluster_labels,
            "density": encode_density(self.raster) if with_density else None,
        }
        return pack_payload(document)

    @cached_property
    def _cube_readers(self) -> dict[str, RowReader]:
        """A reader for each coordinate of a cube, by name."""
        names = tuple(list_coordinate_names(self.store)) if len(self.store.shape) > 1 else ()
        selection = Selection(
            self.store, range(self.store.n_rows), names, np.dtype(np.float32), memory=0, threads=1
        )
        return {name: partial(selection.read, name) for name in names}

    def _encode_columns(
        self,
        row_indices: np.ndarray,
        coordinates: np.ndarray,
        cluster_labels: np.ndarray,
        *other_arrays: np.ndarray,
    ) -> Iterator[dict[str, Any]]:
        """Yield the encoded columns, with the row index first and the embedding coordinates last."""
        yield encode_column("row", row_indices, searchable=True)
        yield from map(
            encode_column, self._cube_readers, other_arrays[len(self.column_mappings) :], strict=True
        )
        for mapping, column_values in zip(self.column_mappings, other_arrays, strict=False):
            values = (
                _map_to_names(column_values, mapping.display_names)
                if mapping.display_names
                else column_values
            )
            yield encode_column(mapping.title, values, searchable=mapping in self.searchable_mappings)
        yield encode_column(self.cluster_mapping.name, cluster_labels, in_tooltip=False)
        cluster_names = {cluster.number: cluster.name for cluster in self.clusters} | {NO_CLUSTER: ""}
        yield encode_column(f"{self.cluster_mapping.name} name", _map_to_names(cluster_labels, cluster_names))
        for axis in self.component_pair[: 1 + (self.component_pair[1] != ROW_INDEX_AXIS)]:
            yield encode_column(f"embedding_{axis}", coordinates[:, axis], in_tooltip=False)

    @cached_property
    def _cluster_labels(self) -> list[dict[str, Any]]:
        cluster_names = {cluster.number: cluster.name for cluster in self.clusters}
        categories = self.cluster_mapping.categorical_coloring.categories
        positions = compute_label_positions(self.cluster_mapping, self.component_pair, self.raster.viewport)
        return [
            {"text": cluster_names[categories[code]], "code": code, "x": x, "y": y}
            for code, (x, y) in positions.items()
        ]

    def _format_notes(self, n_shown: int) -> Iterator[str]:
        if n_shown < self.n_rows:
            yield (
                f"All {self.n_rows:,} rows are drawn as gray density. The points, which you can search and select, "
                f"are a sample of {n_shown:,} that favors rare groups and novel rows."
            )
        if self.raster.n_outside:
            yield f"Rows far outside the plot, drawn on its edge: {self.raster.n_outside:,}."
        if self.component_pair[1] == ROW_INDEX_AXIS:
            yield "x axis: the only component. y axis: the row number."
        elif self.store.n_components > 2:
            yield f"Components {self.component_pair[0]} and {self.component_pair[1]} of {self.store.n_components}."


def _map_to_names(values: np.ndarray, display_names: Mapping[int, str]) -> np.ndarray:
    unique_values, inverse = np.unique(values, return_inverse=True)
    return np.array([display_names[value] for value in unique_values.tolist()], object)[inverse]
