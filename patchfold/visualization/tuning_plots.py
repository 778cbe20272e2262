"""The figure of a tuning run: scores by k, the k-by-d heat map, and the embedding for each k."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from patchfold.landmark.selection.tuning import Trial, Tuning
from patchfold.visualization.plots import NotebookFigure

_HIGHLIGHT_COLOR = "#dd3c28"
_MAX_POINTS = 3000


def plot_tuning(tuning: Tuning) -> NotebookFigure:
    figure = NotebookFigure(figsize=(13, 6.5), facecolor="white", layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(2.2, 1))[:, 0]
    score_axes, heat_map_axes, histogram_axes = top.subplots(1, 3, width_ratios=(3, 4, 2))
    scored_trials = [trial for trial in tuning.trials if trial.scores]
    _plot_scores(score_axes, tuning, scored_trials)
    _plot_heat_map(heat_map_axes, tuning)
    histogram_axes.bar(*np.unique(tuning.local_neighbors, return_counts=True), width=1)
    histogram_axes.set(title="Best k per landmark", xlabel="neighbors, k", ylabel="landmarks")
    if scored_trials:
        _plot_trial_embeddings(bottom, tuning, scored_trials)
    return figure


def _plot_scores(axes: Axes, tuning: Tuning, scored_trials: list[Trial]) -> None:
    for name in scored_trials[0].scores if scored_trials else ():
        values = np.array([trial.scores[name] for trial in scored_trials])
        line_width = 2.5 if name == tuning.by else 1
        axes.plot(
            [trial.k for trial in scored_trials],
            values / (values.max() or 1),
            "o-",
            label=name,
            lw=line_width,
            ms=4,
        )
    axes.axvline(
        tuning.n_neighbors,
        color=_HIGHLIGHT_COLOR,
        linestyle="--",
        linewidth=1,
        label=f"k = {tuning.n_neighbors}",
    )
    axes.set(
        title="Scores (lower is better)", xlabel="neighbors, k", ylabel="score / maximum", ylim=(0, 1.05)
    )
    axes.legend(frameon=False, fontsize=8)


def _plot_heat_map(axes: Axes, tuning: Tuning) -> None:
    errors, neighbor_counts = tuning.tangent_errors, [trial.k for trial in tuning.trials]
    image = axes.imshow(errors, aspect="auto", origin="lower", cmap="YlGnBu", vmin=0)
    for (row, column), error in np.ndenumerate(errors):
        if error >= 0:
            text_color = "white" if error > 0.6 * np.nanmax(errors) else "black"
            axes.text(
                column, row, f"{100 * error:.1f}", color=text_color, ha="center", va="center", fontsize=7
            )
    if tuning.n_neighbors in neighbor_counts:
        corner = (tuning.n_components - 1.5, neighbor_counts.index(tuning.n_neighbors) - 0.5)
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor=_HIGHLIGHT_COLOR, linewidth=2))
    axes.set_xticks(range(errors.shape[1]), map(str, range(1, errors.shape[1] + 1)))
    axes.set_yticks(range(len(neighbor_counts)), map(str, neighbor_counts))
    axes.set(title="Variance off the tangent plane, %", xlabel="components, d", ylabel="neighbors, k")
    axes.figure.colorbar(image, ax=axes, format=PercentFormatter(1, 0))


def _plot_trial_embeddings(figure: SubFigure, tuning: Tuning, scored_trials: list[Trial]) -> None:
    """Plot each trial's landmarks, all colored by component 0 of the trial nearest to the selected k."""
    step = -(-tuning.n_landmarks // _MAX_POINTS)
    embeddings = {
        trial.k: trial.coordinates[::step] for trial in scored_trials if trial.coordinates is not None
    }
    colors = embeddings[min(embeddings, key=lambda k: abs(k - tuning.n_neighbors))][:, 0]
    for axes, (k, points) in zip(
        figure.subplots(1, len(embeddings), squeeze=False)[0], embeddings.items(), strict=True
    ):
        y = points[:, 1] if points.shape[1] > 1 else colors
        axes.scatter(points[:, 0], y, c=colors, s=3, linewidths=0, cmap="viridis", rasterized=True)
        axes.set_title(
            f"k = {k}", color=_HIGHLIGHT_COLOR if k == tuning.n_neighbors else "black", fontsize=10
        )
        axes.set(xticks=[], yticks=[], box_aspect=1)
