"""Monitoring figures: novelty by row, and a feature's values against its baseline range."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from patchfold.visualization.plots import BLUE, RED, NotebookFigure, create_axes

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


class RowAxis(NamedTuple):
    """An x axis over a range of the store's rows."""

    start: float
    stop: float
    time_labels: Mapping[int, str] = {}  #: tick labels by row index; if empty, ticks show row indices
    name: str = "row"


class FeatureTrace(NamedTuple):
    """A feature's values in its own units."""

    baseline_range: tuple[float, float]
    #: The (4, slice) rows, means, minima and maxima of each run of consecutive batches whose alarms named it.
    alarm_series: list[np.ndarray]
    batch_means: list[tuple[float, int, int]]  #: the mean, start and stop of each other batch
    onset_row: int  #: the row at which its latest change began


def plot_novelty_timeline(
    novelty_by_bin: Sequence[np.ndarray], edges: np.ndarray, axis: RowAxis, onsets: Sequence[int]
) -> NotebookFigure:
    """Plot novelty quantiles for each bin of `edges`, with a vertical line at each row in `onsets`.

    The y axis is linear up to 2 and logarithmic above, so that one extreme bin does not compress the others.
    """
    finite_parts = [part[np.isfinite(part)] for part in novelty_by_bin]
    q05, q25, median, q75, q95 = np.transpose(
        [np.quantile(part if len(part) else [np.nan], _QUANTILES) for part in finite_parts]
    )
    figure, axes = _create_row_axes("novelty", axis)
    for bottom, top, alpha in ((q05, q95, 0.18), (q25, q75, 0.3)):
        axes.stairs(top, edges, baseline=bottom, fill=True, color=BLUE, alpha=alpha, linewidth=0)
    axes.stairs(median, edges, baseline=None, color=BLUE, linewidth=1.3)
    axes.axhline(1, color=RED, linewidth=1, linestyle="--")
    for row in onsets:
        axes.axvline(row, color=RED, linewidth=1)
    axes.set_yscale("symlog", linthresh=2, linscale=1.5)
    top = 1.15 * np.fmax.reduce(q95, initial=1.7)
    axes.set_yticks([0, 1, 2, *np.unique(np.geomspace(2, max(top, 2), 4).round())[1:-1]])
    axes.set_ylim(0, top)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.3g}"))
    return figure


def plot_novel_fraction(edges: np.ndarray, fractions: np.ndarray, axis_name: str) -> NotebookFigure:
    """Plot the fraction of novel rows in each bin of `edges`."""
    figure, axes = _create_row_axes("novel rows", RowAxis(edges[0], edges[-1], name=axis_name))
    axes.stairs(fractions, edges, fill=True, color=BLUE, linewidth=0.8, edgecolor=BLUE)
    axes.axhline(0.01, color=RED, linewidth=1, linestyle="--")
    axes.set_ylim(0, max(0.04, 1.05 * fractions.max()))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_feature_trace(trace: FeatureTrace, name: str, axis: RowAxis) -> NotebookFigure:
    """Plot `trace` and its range against the baseline range. Missing values are marked along the bottom."""
    figure, axes = _create_row_axes(name, axis, height=2)
    axes.use_sticky_edges = False
    axes.axhspan(*trace.baseline_range, facecolor=(BLUE, 0.15), edgecolor=(BLUE, 0.4), linewidth=0.8)
    for mean, start, stop in trace.batch_means:
        axes.plot([start, stop], [mean, mean], color=BLUE, linewidth=1.5)
    for row_positions, values, minima, maxima in trace.alarm_series:
        axes.fill_between(row_positions, minima, maxima, color=RED, alpha=0.25, linewidth=0.5)
        axes.plot(row_positions, values, ".-", color=RED, linewidth=1, markersize=2)
        missing_positions = row_positions[np.isnan(values)]
        axes.plot(
            missing_positions,
            np.full(len(missing_positions), 0.03),
            "x",
            color=RED,
            markersize=3,
            transform=axes.get_xaxis_transform(),
        )
    axes.vlines(
        trace.onset_row, 0, 1, color=RED, linewidth=0.8, linestyle=":", transform=axes.get_xaxis_transform()
    )
    return figure


def _create_row_axes(y_label: str, axis: RowAxis, height: float = 3) -> tuple[NotebookFigure, Axes]:
    figure, axes = create_axes(5.5, height, (axis.name, y_label), "")
    if axis.time_labels:
        axes.set_xticks(list(axis.time_labels), list(axis.time_labels.values()))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_xlim(axis.start, axis.stop)
    return figure, axes
