"""Static views of a store: the embedding plot, the HTML report, and the notebook summary."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.reporting.cluster_column import get_cluster_column_name
from patchfold.pipeline.reporting.color_mapping import ColorMapping
from patchfold.pipeline.reporting.novelty_report import build_novelty_panels, build_trace_section
from patchfold.pipeline.reporting.rasterize import (
    ROW_INDEX_AXIS,
    compute_label_positions,
    load_validation_rows,
    rasterize_store,
    resolve_components,
)
from patchfold.storage.exports.figure_output import FIGURE_SUFFIXES, PAGE_SUFFIXES, resolve_figure_output
from patchfold.storage.exports.output_checks import match_suffix
from patchfold.storage.fs.location import resolve_location
from patchfold.storage.store.info import get_store_info
from patchfold.storage.store.store import StoreGroup
from patchfold.visualization import plots, report_html, store_summary
from patchfold.visualization.colors import (
    MAX_LABELED_CATEGORIES,
    NOVELTY_COLORING,
    Coloring,
    ContinuousColoring,
)
from patchfold.visualization.markup import build_table, serialize_html
from patchfold.visualization.raster import Raster, Viewport, compute_max_resolution

_MAX_PLOTTED_COMPONENTS = 6  #: the report omits further components


def plot_store(
    store: StoreGroup,
    out: str | os.PathLike[str] | None = None,
    *,
    color: Any = None,
    components: Sequence[int] | None = None,
    title: str = "",
    names: bool = False,
    overwrite: bool = False,
    memory: int | str | None = None,
) -> plots.NotebookFigure:
    """Plot the embedding of all rows as a Matplotlib figure, and save it to `out` if given."""
    component_pair = resolve_components(store, components)
    resolution = compute_max_resolution(Resources(memory=memory).memory_bytes, 1)
    if out is not None:
        suffix = match_suffix(out, FIGURE_SUFFIXES)
        target = resolve_figure_output(store, out, overwrite)
    color_mapping = _resolve_color_mapping(store, color, names)
    (raster,) = rasterize_store(store, [(component_pair, color_mapping)], resolution)
    labels = _build_plot_labels(color_mapping, component_pair, raster) if names else []
    figure = plots.plot_embedding(raster, _format_axis_names(component_pair), title, labels=labels)
    if out is not None:
        target.write("", figure.encode(suffix[1:]))
    return figure


def write_report(
    store: StoreGroup,
    out: str | os.PathLike[str],
    *,
    color: Any = None,
    components: Sequence[int] | None = None,
    title: str = "",
    names: bool = False,
    overwrite: bool = False,
    memory: int | str | None = None,
) -> str:
    """Write a self-contained HTML report, or only the plot if `out` has an image suffix. Return the location."""
    if match_suffix(out, (*PAGE_SUFFIXES, *FIGURE_SUFFIXES)) in FIGURE_SUFFIXES:
        plot_store(
            store,
            out,
            color=color,
            components=components,
            title=title,
            names=names,
            overwrite=overwrite,
            memory=memory,
        )
        return str(resolve_location(out))
    component_pair = resolve_components(store, components)
    target = resolve_figure_output(store, out, overwrite)
    info = get_store_info(store)
    color_mapping = _resolve_color_mapping(store, color, names)
    memory_bytes = Resources(memory=memory).memory_bytes
    sections = _build_sections(store, info, component_pair, color_mapping, names, memory_bytes)
    document = report_html.render_report(
        title or store_summary.get_store_name(info), store_summary.format_store_shape(info), sections
    )
    target.write("", document.encode(errors="replace"))
    return str(target)


def render_summary_html(store: StoreGroup) -> str:
    """Return an HTML table of the store's metadata, without reading any rows."""
    info = get_store_info(store)
    rows = [*store_summary.format_store_metadata(info), *store_summary.format_model_metadata(info)]
    return serialize_html(build_table(rows, ("patchfold store", info["store"])))


def _resolve_color_mapping(store: StoreGroup, color: Any, show_labels: bool) -> ColorMapping:
    """Resolve `color`. With `show_labels`, it defaults to the labels or the clusters, and colors more categories."""
    if not show_labels:
        return ColorMapping.from_color(store, color)
    color_mapping = ColorMapping.from_color(store, color, get_cluster_column_name(store))
    return replace(color_mapping, max_categories=MAX_LABELED_CATEGORIES)


def _build_plot_labels(
    color_mapping: ColorMapping, component_pair: Sequence[int], raster: Raster
) -> list[plots.PlotLabel]:
    code_labels = color_mapping.categorical_coloring.code_labels
    return [
        plots.PlotLabel(code_labels[code], position)
        for code, position in compute_label_positions(color_mapping, component_pair, raster.viewport).items()
    ]


def _format_axis_names(component_pair: Sequence[int], prefix: str = "component") -> list[str]:
    return ["row" if axis == ROW_INDEX_AXIS else f"{prefix} {axis}" for axis in component_pair]


def _build_sections(
    store: StoreGroup,
    info: dict[str, Any],
    component_pair: tuple[int, int],
    color_mapping: ColorMapping,
    show_labels: bool,
    memory_bytes: int,
) -> Iterator[Element]:
    other_pairs = [(0, 2), (1, 2), *((axis - 1, axis) for axis in range(3, _MAX_PLOTTED_COMPONENTS))]
    other_pairs = [
        other_pair
        for other_pair in other_pairs
        if other_pair[1] < store.n_components and other_pair != component_pair
    ]
    views = [
        (component_pair, ColorMapping.from_color(store, "novelty")),
        *((axes, color_mapping) for axes in (component_pair, *other_pairs)),
    ]
    resolution = compute_max_resolution(memory_bytes, len(views))
    novelty_raster, main_raster, *other_rasters = rasterize_store(store, views, resolution)
    comparison = list(_build_pca_panel(store, component_pair, color_mapping, resolution))
    labels = _build_plot_labels(color_mapping, component_pair, main_raster) if show_labels else []
    figure = plots.plot_embedding(
        main_raster, _format_axis_names(component_pair), legend=False, labels=labels
    )
    yield report_html.build_section(
        "Embedding",
        report_html.build_panel(
            figure,
            f"All {main_raster.n_points:,} embedded rows, colored by {color_mapping.name}.",
            main_raster.coloring,
        ),
        *comparison,
        note="" if comparison else "PCA is not shown, as this store holds no model.",
    )
    if len(store.shape) > 1:
        yield _build_cube_section(store, color_mapping, resolution)
    if other_rasters:
        panels = [
            _build_embedding_panel(raster, axes, f"Components {axes[0]} and {axes[1]}.")
            for raster, axes in zip(other_rasters, other_pairs, strict=True)
        ]
        yield report_html.build_section("Further components", *panels)
    yield report_html.build_section(
        "Quality", *store_summary.build_quality_tables(info), note=store_summary.format_quality_note(info)
    )
    caption = "Distance from the training data. About 1% of in-distribution rows exceed 1."
    yield report_html.build_section(
        "Novelty",
        _build_embedding_panel(novelty_raster, component_pair, caption),
        *build_novelty_panels(store),
    )
    yield from build_trace_section(store)
    yield report_html.build_section(
        "Store",
        build_table(store_summary.format_store_metadata(info)),
        build_table(store_summary.format_model_metadata(info)),
    )


def _build_embedding_panel(
    raster: Raster, component_pair: Sequence[int], caption: str, prefix: str = "component"
) -> Element:
    return report_html.build_panel(
        plots.plot_embedding(raster, _format_axis_names(component_pair, prefix), legend=False),
        caption,
        raster.coloring,
    )


def _build_pca_panel(
    store: StoreGroup, component_pair: tuple[int, int], color_mapping: ColorMapping, resolution: int
) -> Iterator[Element]:
    """Yield a PCA plot of the model's validation rows, colored by `color_mapping` if they are in this store."""
    if not store.attrs.models:
        return
    row_indices, embedding, pca_embedding, is_in_store = load_validation_rows(store)
    coloring: Coloring
    if is_in_store and not color_mapping.is_density:
        coloring = color_mapping.coloring
        values = color_mapping.take_values(row_indices)
    else:
        values = embedding[:, component_pair[0]]
        coloring = ContinuousColoring.from_sample(f"component {component_pair[0]} of the embedding", values)
    axes = np.zeros((store.n_components + 1, len(row_indices)))
    axes[: pca_embedding.shape[1]], axes[ROW_INDEX_AXIS] = pca_embedding.T[: store.n_components], row_indices
    x, y = axes[list(component_pair)]
    raster = Raster(
        Viewport.from_points(np.column_stack([x, y]), ROW_INDEX_AXIS not in component_pair, resolution),
        coloring,
    )
    raster.add_points(x, y, values)
    caption = f"For comparison, PCA of the {len(x):,} validation rows, colored by {coloring.name}."
    yield _build_embedding_panel(raster, component_pair, caption, "principal component")


def _build_cube_section(store: StoreGroup, color_mapping: ColorMapping, resolution: int) -> Element:
    """Return images of the last two dimensions, at the midpoint of any others, subsampled to `resolution`."""
    (*outer_shape, height, width), dims = store.shape, store.dims[-2:]
    outer_indices = [size // 2 for size in outer_shape]
    y_indices, x_indices = (np.arange(0, size, -(-size // resolution)) for size in (height, width))
    first_row = np.ravel_multi_index((*outer_indices, 0, 0), store.shape)
    row_indices = (first_row + y_indices[:, None] * width + x_indices).ravel()
    image_shape = (len(y_indices), len(x_indices))
    components = store.take_rows("embedding", row_indices, slice(_MAX_PLOTTED_COMPONENTS))
    components = components.reshape(*image_shape, -1)
    grid = plots.GridAxes(dims, (height, width), _is_ascending_coordinate(store, dims[0]))
    panels = []
    if store.n_components > 1:
        has_two_components = store.n_components == 2
        channel_note = (
            "0 from blue to red, 1 as green" if has_two_components else "0, 1 and 2 as red, green and blue"
        )
        panels.append(
            report_html.build_panel(
                plots.plot_rgb_composite(components, grid), f"Components: {channel_note}."
            )
        )
    layers: list[tuple[np.ndarray, Coloring]] = [
        (layer, ContinuousColoring.from_sample(f"component {axis}", layer))
        for axis, layer in enumerate(np.moveaxis(components, 2, 0))
    ]
    layers.append((store.take_rows("novelty", row_indices), NOVELTY_COLORING))
    if not color_mapping.is_density and color_mapping.coloring is not NOVELTY_COLORING:
        layers.insert(0, (color_mapping.take_values(row_indices), color_mapping.coloring))
    for values, coloring in layers:
        figure = plots.plot_grid(values.reshape(image_shape), coloring, grid)
        panels.append(report_html.build_panel(figure, f"Colored by {coloring.name}.", coloring))
    slice_note = "".join(
        f" At index {index} of {dim}." for dim, index in zip(store.dims, outer_indices, strict=False)
    )
    return report_html.build_section("Image", *panels, note=f"Pixels with no data are blank.{slice_note}")


def _is_ascending_coordinate(store: StoreGroup, dim: str) -> bool:
    """Return True if `dim` is a northing or latitude that increases with the index, so that north is drawn up."""
    if dim not in store.arrays or store.arrays[dim].dtype.kind != "f":
        return False
    values = store.read(dim)
    return bool(values[-1] > values[0]) and not np.array_equal(values, np.arange(len(values)))
