"""Mappings from a column's values to colors: categorical, continuous, or by density alone."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from colorsys import hls_to_rgb
from dataclasses import dataclass, field
from itertools import compress, pairwise, repeat
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, LinearSegmentedColormap, ListedColormap, to_hex, to_rgb
from matplotlib.ticker import MaxNLocator

from patchfold.visualization.markup import truncate_text

#: Medium lightness, for contrast on white and on black. Grays are reserved for other and missing values.
_PALETTE = (
    *("#3f7cf0", "#f58a1f", "#25ad74", "#e8485a", "#9a67ee", "#1cb5d6", "#f06fbb", "#cdb00e", "#a8714f"),
    *("#84c42c", "#1f8794", "#bd3a96", "#86abff", "#f3b36c", "#5853cf", "#c4512a", "#5cd3b4", "#c9a0f5"),
    *("#668c2c", "#f59393"),
)
OTHER_COLOR, MISSING_COLOR = "#8b909a", "#c3c7cf"
#: Limits on colored categories: in a figure's legend, and where the page or the plot labels them.
MAX_LEGEND_CATEGORIES, MAX_LABELED_CATEGORIES = len(_PALETTE), 500
_DENSITY_COLORMAP = LinearSegmentedColormap.from_list("density", ["#8fb8de", "#2a6aad", "#0a1740"])
_CONTINUOUS_COLORMAP = ListedColormap(colormaps["viridis"](np.linspace(0.12, 0.96, 256)))
_NOVELTY_COLORMAP = LinearSegmentedColormap.from_list(
    "novelty", [(0, "#8db1d9"), (0.49, "#3f74b5"), (0.5, "#f2b134"), (0.75, "#ec4d31"), (1, "#c4105c")]
)
#: Above this many distinct values, a ValueCounter evicts the least frequent.
_MAX_DISTINCT_VALUES = 20_000


class Coloring(ABC):
    """Encodes values as channels, and converts a pixel's channel means to its color."""

    name: str
    n_channels: int

    @abstractmethod
    def encode_channels(self, values: np.ndarray) -> np.ndarray:
        """Return the channels of `values`, of shape (n_channels, n_values)."""

    @abstractmethod
    def compute_rgb(self, means: np.ndarray, density: np.ndarray | None = None) -> np.ndarray:
        """Return RGB in [0, 1], of shape (n_pixels, 3), from channel `means` and `density` in [0, 1]."""


class DensityColoring(Coloring):
    """Colors each pixel by its point count alone."""

    name, n_channels = "density", 0

    def encode_channels(self, values: np.ndarray) -> np.ndarray:
        return np.empty((0, len(values)))

    def compute_rgb(self, means: np.ndarray, density: np.ndarray | None = None) -> np.ndarray:
        return _DENSITY_COLORMAP(np.ones(means.shape[1]) if density is None else density)[:, :3]


@dataclass
class CategoricalColoring(Coloring):
    """One color for each of the most frequent values. A pixel has the mean color of its points."""

    name: str
    categories: list[Any]
    has_other_category: bool
    has_missing: bool
    #: Overrides the labels of these categories.
    display_names: Mapping[Any, str] = field(default_factory=dict)
    missing_value: Any = ""  #: treated as missing, in addition to NaN
    n_channels = 3

    @property
    def code_labels(self) -> list[str]:
        """The label of each code."""
        return [
            *(self.display_names.get(key) or _format_category(key) for key in self.categories),
            "(others)",
            "(none)",
        ]

    @property
    def colors(self) -> list[str]:
        """The color of each code."""
        return [*map(_get_category_color, range(len(self.categories))), OTHER_COLOR, MISSING_COLOR]

    @property
    def legend(self) -> list[tuple[str, str]]:
        """The label and color of each legend entry."""
        is_listed = [*[True] * len(self.categories), self.has_other_category, self.has_missing]
        return list(compress(zip(map(truncate_text, self.code_labels), self.colors, strict=True), is_listed))

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return each value's index in `categories`. The next two codes denote other and missing values."""
        other_code = len(self.categories)
        missing_code = len(self.categories) + 1
        code_by_category = {key: code for code, key in enumerate(self.categories)}
        code_by_category[self.missing_value] = missing_code
        unique_values, inverse = (
            (values, slice(None)) if is_text(values) else np.unique(values, return_inverse=True)
        )
        codes = np.fromiter(
            map(code_by_category.get, unique_values.tolist(), repeat(other_code)),
            np.int16,
            len(unique_values),
        )
        if values.dtype.kind == "f":
            codes[np.isnan(unique_values)] = missing_code
        return codes[inverse]

    def encode_channels(self, values: np.ndarray) -> np.ndarray:
        return np.array([to_rgb(color) for color in self.colors]).T.take(self.encode_values(values), axis=1)

    def compute_rgb(self, means: np.ndarray, density: np.ndarray | None = None) -> np.ndarray:
        return means.T.clip(0, 1)


@dataclass
class ContinuousColoring(Coloring):
    """A colormap from `low` to `high`. A pixel shows the mean value of its points."""

    name: str
    low: float
    high: float
    colormap: Colormap
    #: The dtype of a datetime or timedelta column; `low` and `high` are then in its units.
    time_dtype: np.dtype | None = None
    n_channels = 2

    @classmethod
    def from_sample(cls, name: str, sample: np.ndarray) -> ContinuousColoring:
        """Create a coloring that spans the 1st to the 99th percentile of `sample`."""
        values = to_float64(sample)
        values = values[np.isfinite(values)]
        low, high = np.quantile(values, [0.01, 0.99]) if len(values) else (0, 1)
        if low == high:
            low, high = values.min(), max(values.max(), low + max(1, abs(low) * 1e-9))
        return cls(name, low, high, _CONTINUOUS_COLORMAP, sample.dtype if sample.dtype.kind in "Mm" else None)

    def format_tick(self, value: float) -> str:
        if self.time_dtype is None:
            return f"{value:,.10g}"
        time = np.int64(value).astype(self.time_dtype)
        return str(time.astype(f"{self.time_dtype.kind}8[s]")).replace("T", "\n")

    def encode_channels(self, values: np.ndarray) -> np.ndarray:
        float_values = to_float64(values)
        is_valid = ~np.isnan(float_values)
        normalized = ((float_values - self.low) / (self.high - self.low)).clip(0, 1)
        return np.stack([np.where(is_valid, normalized, 0), is_valid])

    def compute_rgb(self, means: np.ndarray, density: np.ndarray | None = None) -> np.ndarray:
        total, valid_fraction = means
        colors = self.colormap(total / np.maximum(valid_fraction, 1e-30))[:, :3]
        colors[valid_fraction == 0] = to_rgb(MISSING_COLOR)
        return colors


class ColorBins:
    """A continuous coloring discretized at round numbers into legend bins, each with several shades."""

    SHADES_PER_BIN = 6

    def __init__(self, coloring: ContinuousColoring) -> None:
        self.coloring = coloring
        if coloring.time_dtype is None:
            self.edges = np.asarray(
                MaxNLocator(9, steps=[1, 2, 2.5, 5, 10]).tick_values(coloring.low, coloring.high)
            )
        else:
            self.edges = np.linspace(coloring.low, coloring.high, 9)
        self._n_shades = self.SHADES_PER_BIN * (len(self.edges) - 1)

    @property
    def bin_labels(self) -> list[str]:
        """The label of each bin. The first and the last bin are unbounded."""
        edge_labels = [self.coloring.format_tick(edge).replace("\n", " ") for edge in self.edges[1:-1]]
        inner_labels = (f"{low} to {high}" for low, high in pairwise(edge_labels))
        if edge_labels:
            return [f"up to {edge_labels[0]}", *inner_labels, f"above {edge_labels[-1]}"]
        return ["any"]

    @property
    def shade_midpoints(self) -> np.ndarray:
        """The value at the midpoint of each shade."""
        return np.linspace(self.edges[0], self.edges[-1], 2 * self._n_shades + 1)[1::2]

    @property
    def colors(self) -> list[str]:
        """The color of each code. The last code denotes missing values."""
        return [
            *map(to_hex, self.coloring.compute_rgb(self.coloring.encode_channels(self.shade_midpoints))),
            MISSING_COLOR,
        ]

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return the shade index of each of `values`."""
        float_values = to_float64(values)
        shades = (
            np.ceil((float_values - self.edges[0]) / (self.edges[-1] - self.edges[0]) * self._n_shades) - 1
        )
        return np.nan_to_num(shades.clip(0, self._n_shades - 1), nan=self._n_shades).astype(np.int16)


#: Blue up to novelty 1, which 1% of in-distribution rows exceed; yellow to red above.
NOVELTY_COLORING = ContinuousColoring("novelty", 0, 2, _NOVELTY_COLORMAP)


class ValueCounter:
    """Counts a column's values block by block, in bounded memory, to choose its coloring."""

    def __init__(self, name: str, is_label_column: bool = False, missing_value: Any = "") -> None:
        """With `is_label_column`, integers are categorical regardless of their cardinality."""
        self.name, self.is_label_column, self.missing_value = name, is_label_column, missing_value
        self.counts: Counter[Any] = Counter()
        self.is_continuous = self.has_missing = False

    def add_values(self, values: np.ndarray) -> None:
        if is_text(values):
            self.counts.update(values.tolist())
        elif values.dtype.kind in "Mm":
            self.is_continuous = True
        else:
            unique_values, counts = np.unique(values[values == values], return_counts=True)
            self.has_missing |= bool(counts.sum() < len(values))
            self.counts.update(dict(zip(unique_values.tolist(), counts.tolist(), strict=True)))
            is_integer = (
                bool(np.all(unique_values == np.floor(unique_values))) if values.dtype.kind == "f" else True
            )
            self.is_continuous = len(self.counts) > MAX_LEGEND_CATEGORIES and not (
                self.is_label_column and is_integer
            )
        self.has_missing |= bool(self.counts.pop(self.missing_value, 0))
        if len(self.counts) > _MAX_DISTINCT_VALUES:
            self.counts = Counter(dict(self.counts.most_common(_MAX_DISTINCT_VALUES // 10)))

    def build_coloring(
        self, max_categories: int = MAX_LEGEND_CATEGORIES, display_names: Mapping[Any, str] | None = None
    ) -> CategoricalColoring:
        """Return a coloring of the `max_categories` most frequent values. The top 20 colors do not depend on it."""
        most_frequent = [key for key, _ in self.counts.most_common(max_categories)]
        categories = [*sorted(most_frequent[:MAX_LEGEND_CATEGORIES]), *most_frequent[MAX_LEGEND_CATEGORIES:]]
        return CategoricalColoring(
            self.name,
            categories,
            len(self.counts) > max_categories,
            self.has_missing,
            display_names or {},
            self.missing_value,
        )


def _get_category_color(code: int) -> str:
    """Return the color of `code`. Beyond the palette, hues advance by the golden angle to stay distinct."""
    if code < len(_PALETTE):
        return _PALETTE[code]
    return to_hex(hls_to_rgb(code * 0.381966 % 1, (0.45, 0.55, 0.64)[code % 3], 0.6))


def _format_category(category: Any) -> str:
    return f"{category:.7g}" if isinstance(category, float) else str(category)


def is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OTU"


def to_float64(values: np.ndarray) -> np.ndarray:
    """Convert `values` to float64. Times become counts of their unit, and NaT becomes NaN."""
    if values.dtype.kind in "Mm":
        return np.where(np.isnat(values), np.nan, values.view(np.int64))
    return values.astype(np.float64)
