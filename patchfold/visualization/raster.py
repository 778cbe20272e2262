"""Blockwise rasterization of any number of points into a fixed pixel grid."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from patchfold.visualization.colors import Coloring

DEFAULT_RESOLUTION = 800  #: pixels along the longer side
_MARGIN = 8  #: pixels around the viewport, so that markers on its edge are not clipped
_MAX_ASPECT_RATIO = 4  #: a more elongated embedding is stretched to this ratio
_LABEL_BANDWIDTH = 0.06  #: mean-shift bandwidth for label positions, as a fraction of the viewport


def compute_max_resolution(memory_bytes: int, n_rasters: int) -> int:
    """Return the longer side, in pixels, at which `n_rasters` rasters and one rendering fit in `memory_bytes`."""
    return int(np.clip(np.sqrt(memory_bytes / (32 * n_rasters + 300)), 100, DEFAULT_RESOLUTION))


@dataclass(frozen=True)
class Viewport:
    """The rectangle of the embedding that a figure shows."""

    low: np.ndarray  #: (x, y)
    high: np.ndarray
    size: tuple[int, int]  #: (width, height) in pixels

    @classmethod
    def from_points(
        cls,
        points: np.ndarray,
        equal_aspect: bool = True,
        resolution: int = DEFAULT_RESOLUTION,
        extremes: np.ndarray | None = None,
    ) -> Self:
        """Create the viewport that contains `points` (n_points, 2), except for far outliers.

        If `points` is a sample, `extremes` has the outermost coordinates of the full data.
        """
        points = points[np.isfinite(points).all(axis=1)].astype(np.float64)
        extra_points = points[:0] if extremes is None else extremes
        limits = [_compute_axis_limits(points[:, axis], extra_points[:, axis]) for axis in (0, 1)]
        low, high = np.array(limits).T
        spans = high - low
        relative_size = (
            np.maximum(spans / spans.max(), 1 / _MAX_ASPECT_RATIO) if equal_aspect else np.array([1, 0.6])
        )
        width, height = np.rint(resolution * relative_size).astype(int)
        return cls(low, high, (width, height))

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """Left, right, bottom and top of the image, its margin included."""
        margin = _MARGIN * (self.high - self.low) / self.size
        (left, bottom), (right, top) = self.low - margin, self.high + margin
        return left, right, bottom, top


def find_category_centers(points: np.ndarray, codes: np.ndarray, viewport: Viewport) -> dict[int, np.ndarray]:
    """Return a mode of the `points` of each of `codes`, found by mean shift from the densest grid cell."""
    normalized, centers = (points - viewport.low) / (viewport.high - viewport.low), {}
    valid_rows = np.flatnonzero(np.isfinite(normalized).all(axis=1))
    order = valid_rows[np.argsort(codes[valid_rows], kind="stable")]
    unique_codes, starts = np.unique(codes[order], return_index=True)
    for code, members in zip(unique_codes.tolist(), np.split(order, starts[1:]), strict=False):
        sample = normalized[members[:: -(-len(members) // 2000)]].clip(0, 1)
        cells = np.rint(sample / _LABEL_BANDWIDTH) @ [1, 1000]
        unique_cells, counts = np.unique(cells, return_counts=True)
        center = sample[cells == unique_cells[counts.argmax()]].mean(axis=0)
        for _ in range(5):
            center = sample[np.linalg.norm(sample - center, axis=1) < 2 * _LABEL_BANDWIDTH].mean(axis=0)
        centers[code] = viewport.low + center * (viewport.high - viewport.low)
    return centers


def _compute_axis_limits(values: np.ndarray, extremes: np.ndarray) -> tuple[float, float]:
    """Return the range of `values` and `extremes`, ignoring those over one central 99% range outside that range."""
    if not len(values):
        return -1, 1
    tail_count = -(-len(values) // 200) if len(values) > 20 else 0
    lower, upper = np.sort(values)[[tail_count, -1 - tail_count]]
    values = np.append(values, extremes[np.isfinite(extremes)])
    if central_range := upper - lower:
        values = values[(values >= lower - central_range) & (values <= upper + central_range)]
    low, high = values.min(), values.max()
    return (low, high) if high > low else (low - max(abs(low), 1), high + max(abs(low), 1))


class Raster:
    """Per-pixel point counts and sums of a coloring's channels."""

    def __init__(self, viewport: Viewport, coloring: Coloring) -> None:
        self.viewport, self.coloring = viewport, coloring
        self.width, self.height = (side + 2 * _MARGIN for side in viewport.size)
        self.sums = np.zeros((1 + coloring.n_channels, self.height * self.width))
        self.n_points = 0
        #: Count of points outside the viewport, which are clamped to its edge.
        self.n_outside = 0

    def add_points(self, x: np.ndarray, y: np.ndarray, values: np.ndarray | None = None) -> None:
        """Accumulate the points whose `x` and `y` are finite, with the channels of their `values`."""
        if not (is_valid := np.isfinite(x) & np.isfinite(y)).all():
            x, y, values = x[is_valid], y[is_valid], None if values is None else values[is_valid]
        pixel_x, outside_x = self._compute_pixel_indices(x, 0)
        pixel_y, outside_y = self._compute_pixel_indices(y, 1)
        pixel_indices = pixel_y * self.width + pixel_x
        self.n_points += len(pixel_indices)
        self.n_outside += int(np.count_nonzero(outside_x | outside_y))
        np.add.at(self.sums[0], pixel_indices, 1.0)
        if values is not None:
            for total, channel in zip(self.sums[1:], self.coloring.encode_channels(values), strict=True):
                np.add.at(total, pixel_indices, channel)

    def render_image(self) -> np.ndarray:
        """Return uint8 RGBA of shape (height, width, 4), bottom line first. Opacity rises with log density."""
        sums = self._dilate_sums()
        nonempty_pixels = np.flatnonzero(sums[0])
        image = np.zeros((self.height * self.width, 4), np.uint8)
        if len(nonempty_pixels):
            counts = sums[0, nonempty_pixels]
            density = np.minimum(np.log(counts) / np.log(max(np.quantile(counts, 0.995), 2)), 1)
            image[nonempty_pixels, :3] = 255 * self.coloring.compute_rgb(
                sums[1:, nonempty_pixels] / counts, density
            )
            image[nonempty_pixels, 3] = 255 * (0.65 + 0.35 * density)
        return image.reshape(self.height, self.width, 4)

    def _compute_pixel_indices(self, values: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixel index of each of `values` along `axis`, and whether it is outside the viewport."""
        low, high, size = self.viewport.low[axis], self.viewport.high[axis], self.viewport.size[axis]
        position = (values - low) * (size / (high - low))
        is_outside = (position < -1) | (position > size + 1)
        return np.clip(position, 0, size - 1).astype(np.intp) + _MARGIN, is_outside

    def _dilate_sums(self) -> np.ndarray:
        """Return `sums` convolved with a disk, whose radius rises as the fraction of non-empty pixels falls."""
        nonempty_pixels = np.flatnonzero(self.sums[0])
        coverage = max(len(nonempty_pixels), 1) / self.sums.shape[1]
        radius = max(min(int(np.sqrt(0.05 / coverage)), 4) + 0.5, float(coverage < 0.3))
        dilated, sums = np.zeros_like(self.sums), self.sums[:, nonempty_pixels]
        offsets = range(-int(radius), int(radius) + 1)
        for dy in offsets:
            for dx in offsets:
                if dy**2 + dx**2 <= radius**2:
                    dilated[:, nonempty_pixels + dy * self.width + dx] += sums
        return dilated
