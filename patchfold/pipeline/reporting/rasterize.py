"""Out-of-core passes over a store for plotting. Each holds one chunk in memory at a time."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError, UsageError
from patchfold.pipeline.reporting.color_mapping import ColorMapping
from patchfold.pipeline.reporting.row_sampling import SAMPLE_ROWS, iter_chunk_ranges, sample_stratified
from patchfold.storage.store.model_versions import read_model
from patchfold.storage.store.store import StoreGroup
from patchfold.visualization.raster import DEFAULT_RESOLUTION, Raster, Viewport, find_category_centers

#: Pseudo-component for the row index: the y axis of a one-dimensional embedding.
ROW_INDEX_AXIS = -1


def resolve_components(store: StoreGroup, components: Sequence[int] | None) -> tuple[int, int]:
    """Validate `components` and return the pair to plot."""
    if components is None:
        return 0, 1 if store.n_components > 1 else ROW_INDEX_AXIS
    component_pair = tuple(components) if np.ndim(components) == 1 else ()
    if len(component_pair) != 2 or not all(
        isinstance(axis, Integral) and axis >= 0 for axis in component_pair
    ):
        raise UsageError(f"`components` must be two non-negative indices, such as 0,2, not {components!r}.")
    if max(component_pair) >= store.n_components:
        raise PatchfoldError(
            f"{store.location} has components 0 to {store.n_components - 1}. Set `components` within that range."
        )
    return component_pair[0], component_pair[1]


def read_coordinates(store: StoreGroup, component_pair: Sequence[int], row_indices: np.ndarray) -> np.ndarray:
    """Return the plot coordinates of `row_indices`, of shape (n_rows, 2)."""
    return np.column_stack(
        [
            row_indices if axis == ROW_INDEX_AXIS else store.take_rows("embedding", row_indices, axis)
            for axis in component_pair
        ]
    )


def compute_label_positions(
    color_mapping: ColorMapping, component_pair: Sequence[int], viewport: Viewport
) -> dict[int, np.ndarray]:
    """Return the label position of each category by its code, most frequent first."""
    store, coloring = color_mapping.store, color_mapping.categorical_coloring
    strata = color_mapping.build_strata(coloring)
    row_indices = np.sort(sample_stratified(store, [strata], SAMPLE_ROWS))
    centers = find_category_centers(
        read_coordinates(store, component_pair, row_indices),
        coloring.encode_values(color_mapping.take_values(row_indices)),
        viewport,
    )
    codes = sorted(centers.keys() & range(len(coloring.categories)), key=lambda code: -strata.counts[code])
    return {code: centers[code] for code in codes}


def rasterize_store(
    store: StoreGroup,
    views: Sequence[tuple[Sequence[int], ColorMapping]],
    resolution: int = DEFAULT_RESOLUTION,
) -> list[Raster]:
    """Return a raster of all rows for each (component pair, color mapping) in `views`."""
    viewports = _compute_viewports(store, {tuple(component_pair) for component_pair, _ in views}, resolution)
    rasters = [
        Raster(viewports[tuple(component_pair)], color_mapping.coloring)
        for component_pair, color_mapping in views
    ]
    color_mappings = {
        id(color_mapping): color_mapping for _, color_mapping in views if not color_mapping.is_density
    }
    for row_range, axes in _iter_chunk_axes(store):
        values = {key: color_mapping.read(*row_range) for key, color_mapping in color_mappings.items()}
        for raster, ((x, y), color_mapping) in zip(rasters, views, strict=True):
            raster.add_points(axes[x], axes[y], values.get(id(color_mapping)))
    return rasters


def _iter_chunk_axes(store: StoreGroup) -> Iterator[tuple[tuple[int, int], list[np.ndarray]]]:
    """Yield each chunk's row range and its axes: one array per component, then the row indices."""
    for index, row_range in enumerate(iter_chunk_ranges(store)):
        yield row_range, [*store.read_chunk("embedding", index).T.copy(), np.arange(*row_range)]


def _compute_viewports(
    store: StoreGroup, component_pairs: set[tuple[int, ...]], resolution: int
) -> dict[tuple[int, ...], Viewport]:
    """Return a viewport for each pair, from a sample of the rows and each chunk's extreme coordinates."""
    plotted_axes = sorted({axis for component_pair in component_pairs for axis in component_pair})
    rng = np.random.default_rng(0)
    sample_fraction = SAMPLE_ROWS / max(store.n_embedded_rows, 1)
    samples, extremes = [], []
    for _, axes in _iter_chunk_axes(store):
        size = len(axes[ROW_INDEX_AXIS])
        rows = (
            np.arange(size)
            if sample_fraction >= 1
            else rng.integers(size, size=rng.binomial(size, sample_fraction))
        )
        rows = rows[np.isfinite(axes[0][rows])]
        samples.append(np.column_stack([axes[axis][rows] for axis in plotted_axes]))
        extremes += [[reducer.reduce(axes[axis]) for axis in plotted_axes] for reducer in (np.fmin, np.fmax)]
    sample, outermost = np.concatenate(samples), np.array(extremes)
    columns_by_pair = {
        component_pair: [plotted_axes.index(axis) for axis in component_pair]
        for component_pair in component_pairs
    }
    return {
        component_pair: Viewport.from_points(
            sample[:, columns], ROW_INDEX_AXIS not in component_pair, resolution, outermost[:, columns]
        )
        for component_pair, columns in columns_by_pair.items()
    }


class ValidationRows(NamedTuple):
    """The rows on which the quality of a store's first model was measured."""

    row_indices: np.ndarray
    embedding: np.ndarray
    pca_embedding: np.ndarray
    #: Whether `row_indices` refer to this store. False if the model was fitted for another store.
    is_in_store: bool


def load_validation_rows(store: StoreGroup) -> ValidationRows:
    version = min(store.attrs.models)
    arrays = read_model(store.location, version).arrays
    row_indices, pca_embedding = arrays["judge_numbers"], arrays["judges_by_pca"]
    in_range = row_indices[0] >= 0 and row_indices[-1] < store.n_rows and np.all(np.diff(row_indices) > 0)
    stored_embedding = store.take_rows("embedding", row_indices) if in_range else None
    if stored_embedding is not None and store.attrs.command == "embed":
        # This avoids loading the model's Numba kernels.
        return ValidationRows(row_indices, stored_embedding, pca_embedding, True)
    model = store.load_model(version)
    embedding = model.transform_scaled_rows(model.validation_rows)
    if stored_embedding is None or stored_embedding.shape != embedding.shape:
        return ValidationRows(row_indices, embedding, pca_embedding, False)
    is_close = np.abs(stored_embedding - embedding).max(axis=1) <= 1e-3 * embedding.std()
    return ValidationRows(row_indices, embedding, pca_embedding, bool(is_close.mean() > 0.9))
