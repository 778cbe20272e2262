"""Matplotlib figures, created without pyplot's global state. User text is never parsed as mathtext or TeX."""

from collections.abc import Sequence
from io import BytesIO
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.ticker import FuncFormatter
from matplotlib.transforms import Bbox

from patchfold.visualization.colors import (
    MAX_LEGEND_CATEGORIES,
    CategoricalColoring,
    Coloring,
    ContinuousColoring,
)
from patchfold.visualization.markup import GENERATOR_SIGNATURE, truncate_text
from patchfold.visualization.raster import Raster

PLAIN_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}
TEXT_COLOR, AXIS_COLOR, BLUE, RED = "#30343b", "#c9ced6", "#2a6aad", "#dd3c28"
_DPI = 150


class NotebookFigure(Figure):
    """A Figure that displays in a notebook without being registered with pyplot."""

    def encode(self, format: str = "png") -> bytes:
        metadata_key = "Software" if format == "png" else "Creator"
        buffer = BytesIO()
        self.savefig(
            buffer, format=format, dpi=_DPI, bbox_inches="tight", metadata={metadata_key: GENERATOR_SIGNATURE}
        )
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encode()


class PlotLabel(NamedTuple):
    """A text label at a position in the embedding."""

    text: str
    position: np.ndarray  #: (x, y)


class GridAxes(NamedTuple):
    """The two dimensions of a cube that an image shows."""

    dims: Sequence[str]
    shape: Sequence[int]
    origin_at_bottom: bool  #: whether index 0 of the first dimension is drawn at the bottom


def plot_embedding(
    raster: Raster,
    axis_names: Sequence[str],
    title: str = "",
    legend: bool = True,
    labels: Sequence[PlotLabel] = (),
) -> NotebookFigure:
    """Plot `raster` with its legend or color bar, and those `labels` that do not overlap."""
    figure, axes = _create_image_axes(raster.width, raster.height, axis_names, title)
    axes.imshow(raster.render_image(), origin="lower", extent=raster.viewport.extent, aspect="auto")
    if raster.n_outside:
        note = f"Rows far outside the plot are drawn on its edge: {raster.n_outside:,}"
        axes.annotate(note, (0, 0), (0, -40), "axes fraction", "offset points", fontsize=8, color=TEXT_COLOR)
    _add_legend(axes, raster.coloring, legend)
    _draw_labels(axes, labels)
    return figure


def plot_grid(values: np.ndarray, coloring: Coloring, grid: GridAxes) -> NotebookFigure:
    """Plot the 2-D array `values` as an image. Non-finite values are transparent."""
    colors = coloring.compute_rgb(coloring.encode_channels(values.ravel())).reshape(*values.shape, 3)
    is_valid = np.isfinite(values) if values.dtype.kind == "f" else np.ones(values.shape, bool)
    figure = _plot_rgba_image(np.dstack([colors, is_valid]), grid)
    _add_legend(figure.axes[0], coloring, show_categories=False)
    return figure


def plot_rgb_composite(components: np.ndarray, grid: GridAxes) -> NotebookFigure:
    """Plot the first three `components` as red, green and blue. With two, blue is 1 - red."""
    is_valid = np.isfinite(components).all(axis=2)
    layers = [
        ContinuousColoring.from_sample("", layer).encode_channels(layer.ravel())[0].reshape(is_valid.shape)
        for layer in np.moveaxis(components[..., :3], 2, 0)
    ]
    red, green, blue = (*layers, 1 - layers[0])[:3]
    return _plot_rgba_image(np.dstack([red, green, blue, is_valid]), grid)


def _plot_rgba_image(image: np.ndarray, grid: GridAxes) -> NotebookFigure:
    height, width = grid.shape
    figure, axes = _create_image_axes(max(width, height / 4), max(height, width / 4), grid.dims[::-1], "")
    pixels = (255 * image).astype(np.uint8)
    axes.imshow(pixels, extent=(-0.5, width - 0.5, height - 0.5, -0.5), aspect="auto")
    axes.yaxis.set_inverted(not grid.origin_at_bottom)
    return figure


def _create_image_axes(
    width: float, height: float, axis_names: Sequence[str], title: str
) -> tuple[NotebookFigure, Axes]:
    inches_per_pixel = 5.5 / max(width, height)
    return create_axes(width * inches_per_pixel, height * inches_per_pixel, axis_names, title)


def create_axes(
    width: float, height: float, axis_names: Sequence[str], title: str
) -> tuple[NotebookFigure, Axes]:
    """Create a figure whose axes measure `width` by `height` inches, with margins for labels and a legend."""
    left, bottom, right, top = 0.9, 0.7, 2.2, 0.4
    figure_width, figure_height = left + width + right, bottom + height + top
    figure = NotebookFigure(figsize=(figure_width, figure_height), facecolor="white")
    figure.set_layout_engine("none")
    axes = figure.add_axes(
        (left / figure_width, bottom / figure_height, width / figure_width, height / figure_height),
        facecolor="white",
    )
    axes.set_xlabel(truncate_text(axis_names[0]), color=TEXT_COLOR, fontsize=9, **PLAIN_TEXT_OPTIONS)
    axes.set_ylabel(truncate_text(axis_names[1]), color=TEXT_COLOR, fontsize=9, **PLAIN_TEXT_OPTIONS)
    axes.set_title(truncate_text(title, 80), color=TEXT_COLOR, fontsize=11, loc="left", **PLAIN_TEXT_OPTIONS)
    axes.tick_params(color=AXIS_COLOR, labelcolor=TEXT_COLOR, labelsize=8)
    axes.spines[:].set_color(AXIS_COLOR)
    axes.grid(False)
    return figure, axes


def _draw_labels(axes: Axes, labels: Sequence[PlotLabel]) -> None:
    """Draw `labels` in order, skipping each that would overlap an earlier one."""
    outline = [withStroke(linewidth=2.5, foreground="white", alpha=0.9)]
    occupied_boxes = list[Bbox]()
    style: dict[str, Any] = {
        "ha": "center",
        "va": "center",
        "fontsize": 8,
        "fontweight": "bold",
        **PLAIN_TEXT_OPTIONS,
    }
    for label, (x, y) in labels:
        text = axes.text(
            x, y, fill(truncate_text(label, 40), 20), color=TEXT_COLOR, path_effects=outline, **style
        )
        if (box := text.get_window_extent().padded(1)).count_overlaps(occupied_boxes):
            text.remove()
        else:
            occupied_boxes.append(box)


def _add_legend(axes: Axes, coloring: Coloring, show_categories: bool) -> None:
    if isinstance(coloring, ContinuousColoring):
        _add_color_bar(axes, coloring)
    elif isinstance(coloring, CategoricalColoring) and show_categories:
        if len(coloring.categories) > MAX_LEGEND_CATEGORIES:  # these are labeled in the plot itself
            return
        handles = [Line2D([], [], color=color, marker="o", linestyle="") for _, color in coloring.legend]
        legend_artist = axes.legend(
            handles,
            ["-"] * len(handles),
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            alignment="left",
        )
        # Set the text afterward, because Axes.legend drops labels that start with an underscore.
        for text, (label, _) in zip(legend_artist.get_texts(), coloring.legend, strict=True):
            text.set(text=label, fontsize=9, color=TEXT_COLOR, **PLAIN_TEXT_OPTIONS)
        legend_artist.set_title(truncate_text(coloring.name))
        legend_artist.get_title().set(fontsize=9, fontweight="bold", color=TEXT_COLOR, **PLAIN_TEXT_OPTIONS)


def _add_color_bar(axes: Axes, coloring: ContinuousColoring) -> None:
    mappable = ScalarMappable(Normalize(coloring.low, coloring.high), coloring.colormap)
    color_bar = axes.figure.colorbar(mappable, cax=axes.inset_axes((1.03, 0, 0.025, 1)))
    color_bar.formatter = FuncFormatter(lambda value, _: coloring.format_tick(value))
    color_bar.set_label(truncate_text(coloring.name), color=TEXT_COLOR, fontsize=9, **PLAIN_TEXT_OPTIONS)
    color_bar.ax.tick_params(color=AXIS_COLOR, labelcolor=TEXT_COLOR, labelsize=8)
    color_bar.ax.spines[:].set_visible(False)
