"""Export of a store: validate the options, select the writer, and publish its output atomically."""

import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError, UsageError
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.reporting.cluster_column import add_cluster_column
from patchfold.storage.exports import anndata_export, zarr_group
from patchfold.storage.exports.incremental import ExportDelta, ExportState, hash_store_origin
from patchfold.storage.exports.npy import write_npy
from patchfold.storage.exports.output_checks import match_suffix, reject_input_overlap, reject_store_overlap
from patchfold.storage.exports.selection import Selection, find_columns, list_coordinate_names
from patchfold.storage.fs.location import Location, resolve_location
from patchfold.storage.fs.staging import (
    open_workspace,
    output_exists,
    reject_directory,
    reject_existing_output,
)
from patchfold.storage.store.attributes import to_json_value
from patchfold.storage.store.row_rewrites import list_rewritten_chunks
from patchfold.storage.store.store import StoreGroup

_ZARR_OPTIONS = ("zarr_format", "chunks", "shards", "with_model")
#: The options that each format takes, besides `columns`, `rows` and `dtype`.
_OPTIONS_BY_SUFFIX = {
    ".zarr": (*_ZARR_OPTIONS, "incremental"),
    ".zarr.zip": _ZARR_OPTIONS,
    **dict.fromkeys((".parquet", ".csv", ".npy", ".tif", ".tiff", ".nc"), ()),
    ".h5ad": ("key",),
}
_DEFAULTS: dict[str, Any] = {"dtype": "float32", "zarr_format": 3}
_REPLACEMENT_CHECKS = {
    ".zarr": zarr_group.check_group_replaceable,
    ".zarr.zip": zarr_group.check_zip_replaceable,
}
_SUFFIXES_WITH_EMPTY_OUTPUT = (".zarr", ".zarr.zip", ".parquet", ".csv")
_TABLE_SUFFIXES = (".parquet", ".csv")
_IMAGE_SUFFIXES = (".tif", ".tiff")
_DTYPES = ("float16", "float32", "float64")


class Exported(NamedTuple):
    output: str
    rows: int
    columns: list[str]


class _RowsRewrittenError(PatchfoldError):
    """A delete or an upsert changed selected rows while they were read."""


def export(
    store: StoreGroup,
    out: str | os.PathLike[str],
    *,
    incremental: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    memory: int | str | None = None,
    **options: Any,
) -> Exported:
    """Write the rows of `store` in the format that the suffix of `out` implies. docs/outputs.md lists the `options`."""
    suffix, target = match_suffix(out, _OPTIONS_BY_SUFFIX), resolve_location(out)
    reject_store_overlap(store, target)
    is_anndata = suffix == ".h5ad" or (suffix == ".zarr" and anndata_export.is_anndata_zarr(target))
    options = _normalize_options(options)
    supported_names = ("columns", "rows", "dtype", *_OPTIONS_BY_SUFFIX[".h5ad" if is_anndata else suffix])
    for name in (*options, *["incremental"] * incremental):
        if name not in supported_names:
            output_description = "an AnnData" if is_anndata else f"a new {suffix} output"
            raise UsageError(f"`{name}` does not apply to {output_description}. Leave it out.")
    if suffix in (".nc", *_IMAGE_SUFFIXES) and options.get("dtype") == "float16":
        raise UsageError(f"A {suffix} file cannot hold float16. Set `dtype` to float32 or float64.")
    job = _ExportJob(target, suffix, options, Resources(workers, memory), incremental, overwrite)
    write = job.write_into_anndata if is_anndata else job.write_output
    try:
        return write(store)
    except _RowsRewrittenError:
        with store.location.lock(wait=True):  # a busy stream would otherwise defeat every attempt
            return write(store.reopen())


@dataclass(frozen=True)
class _ExportJob:
    target: Location
    suffix: str
    #: The explicit options that decide the content, as JSON.
    options: Mapping[str, Any]
    resources: Resources
    incremental: bool
    overwrite: bool

    def write_into_anndata(self, store: StoreGroup) -> Exported:
        selection = self._select(store, ".npy", self.options)
        paths = anndata_export.get_column_paths(selection, _validate_key(self.options.get("key")))
        write = anndata_export.write_h5ad if self.suffix == ".h5ad" else anndata_export.write_zarr
        verify = partial(_verify_store_unchanged, selection, selection.chunk_indices)
        write(selection, self.target, paths, self.overwrite, verify)
        return Exported(str(self.target), len(selection.rows), list(paths.values()))

    def write_output(self, store: StoreGroup) -> Exported:
        """Write a new output, or the outdated part of an earlier Zarr export, and publish it atomically."""
        selection = self._select(store, self.suffix, self.options)
        check_replaceable = _REPLACEMENT_CHECKS.get(self.suffix, reject_directory)
        check_replaceable(self.target)
        with open_workspace(self.target) as workspace:
            previous_state = self._read_previous_state(store)
            if previous_state is None:
                self._check_overwrite(store)
            else:
                selection = self._select(store, self.suffix, previous_state.options)
            options = previous_state.options if previous_state else self.options
            delta = ExportDelta(store, ExportState.from_selection(selection, options), previous_state)
            if delta.state != previous_state:
                _select_writer(self.suffix, options, delta)(selection, workspace / "new")
                _verify_store_unchanged(selection, delta.filter_outdated_chunks(selection.chunk_indices))
                check_replaceable(self.target)
                if previous_state is None:
                    self._check_overwrite(store)
                delta.publish(workspace / "new", self.target)
        is_table = self.suffix in _TABLE_SUFFIXES
        row_count = len(selection.rows) - (selection.count_deleted_rows() if is_table else 0)
        return Exported(str(self.target), row_count, list(selection.names))

    def _check_overwrite(self, store: StoreGroup) -> None:
        if not self.overwrite:
            reject_existing_output(self.target)
        elif output_exists(self.target):
            reject_input_overlap(store, self.target)

    def _read_previous_state(self, store: StoreGroup) -> ExportState | None:
        """Return the state of the export to bring up to date, or None if all of it is to be written."""
        if not (self.incremental and output_exists(self.target)):
            return None
        state = zarr_group.read_export_state(self.target)
        if state is None or not state.is_from(store):
            problem = f"is not an export of {store.location} that can be brought up to date"
        elif names := [
            name for name, value in self.options.items() if value != {**_DEFAULTS, **state.options}.get(name)
        ]:
            problem = f"was written with another value of `{names[0]}`"
        else:
            return state
        if self.overwrite:
            return None
        raise PatchfoldError(f"{self.target} {problem}. Choose another output, or pass `overwrite=True`.")

    def _select(self, store: StoreGroup, suffix: str, options: Mapping[str, Any]) -> Selection:
        if options.get("with_model"):
            store.resolve_model_version()
        view = add_cluster_column(store, options.get("columns", ()))
        rows = _resolve_row_range(store, options.get("rows"), suffix in _SUFFIXES_WITH_EMPTY_OUTPUT)
        return Selection(
            view,
            rows,
            _resolve_column_names(view, suffix, options),
            np.dtype({**_DEFAULTS, **options}["dtype"]),
            self.resources.memory_bytes,
            self.resources.thread_count,
            frozenset(view.columns.keys() - store.columns.keys()),
        )


def _normalize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that are set, validated and converted to JSON."""
    converters: dict[str, Callable[[Any], Any]] = {
        "columns": lambda columns: [columns] if isinstance(columns, str) else list(columns),
        "rows": _validate_rows,
        "dtype": _validate_dtype,
        "chunks": partial(_validate_sizes, "chunks"),
        "shards": partial(_validate_sizes, "shards"),
    }
    return {
        name: converters[name](value) if name in converters else to_json_value(value)
        for name, value in options.items()
        if value is not None and value is not False
    }


def _select_writer(
    suffix: str, options: Mapping[str, Any], delta: ExportDelta
) -> Callable[[Selection, Path], None]:
    if suffix in _TABLE_SUFFIXES:
        from patchfold.storage.exports import tables

        return tables.write_csv if suffix == ".csv" else tables.write_parquet
    if suffix in _IMAGE_SUFFIXES:
        from patchfold.storage.exports.gis.geotiff import write_geotiff

        return write_geotiff
    if suffix == ".nc":
        from patchfold.storage.exports.gis.netcdf import write_netcdf

        return write_netcdf
    if suffix == ".npy":
        return write_npy
    zarr_options = zarr_group.ZarrOptions(
        **{name: options[name] for name in _ZARR_OPTIONS if name in options}
    )
    write = zarr_group.write_zarr_group if suffix == ".zarr" else zarr_group.write_zarr_zip
    return partial(write, options=zarr_options, delta=delta)


def _verify_store_unchanged(selection: Selection, chunk_indices: Sequence[int]) -> None:
    """Raise if `chunk_indices` are damaged in an unselected column, or the selected rows have changed."""
    selection.verify_unselected_columns(chunk_indices)
    original, current = selection.store, selection.store.reopen()
    if hash_store_origin(original) != hash_store_origin(current):
        raise PatchfoldError(f"{original.location} was replaced during the export. Run it again.")
    if not set(selection.chunk_indices).isdisjoint(list_rewritten_chunks(current, original.attrs.revision)):
        raise _RowsRewrittenError(f"Rows of {original.location} changed during the export. Run it again.")


def _resolve_column_names(store: StoreGroup, suffix: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the arrays to write. Where positions differ from row numbers, a table's columns include `row`."""
    is_table_store = store.dims == ("row",)
    is_partial = options.get("rows", [None, None]) not in (
        [None, None],
        [0, None],
        [0, store.n_rows],
        [None, store.n_rows],
    )
    if (columns := options.get("columns")) is not None:
        if not columns:
            raise UsageError(
                "`columns` is empty. Name at least one column, or omit it for the default columns."
            )
        needs_row_coordinate = is_table_store and is_partial and suffix.startswith(".zarr")
        return find_columns(store, [*["row"] * needs_row_coordinate, *columns])
    # GDAL opens a NetCDF file with several variables as subdatasets, with no grid of its own.
    if suffix in (".npy", *_IMAGE_SUFFIXES) or (suffix == ".nc" and len(store.dims) > 1):
        return ("embedding",)
    if is_table_store:
        has_coordinates = is_partial or (suffix in _TABLE_SUFFIXES and store.attrs.deleted_rows > 0)
    else:
        has_coordinates = suffix in _TABLE_SUFFIXES
    return (*(list_coordinate_names(store) if has_coordinates else ()), *store.columns)


def _validate_rows(rows: Any) -> list[int | None]:
    """Return the start and stop of `rows`, a slice, range or tuple."""
    with suppress(TypeError, ValueError):
        bounds = slice(*((rows.start, rows.stop, rows.step) if isinstance(rows, slice | range) else rows))
        if bounds.step in (None, 1):
            return [None if bound is None else operator.index(bound) for bound in (bounds.start, bounds.stop)]
    raise UsageError(f"`rows` must be a range without a step, such as slice(1000, 2000), not {rows!r:.60}.")


def _resolve_row_range(store: StoreGroup, bounds: list[int | None] | None, allows_empty: bool) -> range:
    """Return the rows within `bounds`. They may be none only as the rows after the last, if `allows_empty`."""
    row_range = range(store.n_rows)[slice(*bounds or [None])]
    if not row_range and not (allows_empty and bounds and bounds[0] == store.n_rows == row_range.stop):
        raise PatchfoldError(
            f"`rows` selects none of the store's {store.n_rows:,} rows. Choose a range within them."
        )
    return row_range


def _validate_dtype(dtype: Any) -> str:
    for name in _DTYPES:
        with suppress(TypeError):
            if np.dtype(name) == dtype:
                return name
    raise UsageError(f"`dtype` must be one of {', '.join(_DTYPES)}, not {dtype!r:.60}.")


def _validate_sizes(name: str, sizes: Any) -> list[int]:
    values = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    if not values or not all(isinstance(size, Integral) and int(size) > 0 for size in values):
        raise UsageError(f"`{name}` must be integers above 0, not {sizes!r:.60}.")
    return list(map(int, values))


def _validate_key(key: str | None) -> str:
    if key is None:
        return anndata_export.DEFAULT_KEY
    if not isinstance(key, str) or not re.fullmatch(r"(?!__|zarr\.json$)\w[\w .+-]*", key):
        raise UsageError(f"`key` must be a plain name, such as X_patchfold, not {key!r:.60}.")
    return key
