"""The rows and columns of a store to export, read in checksum-verified blocks of bounded size."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.preprocessing.input_validation import format_names
from patchfold.storage.exports.column_reader import read_rows
from patchfold.storage.sources.base import Grid
from patchfold.storage.sources.boxes import Box, Shape, get_box_shape, iter_tiles
from patchfold.storage.sources.cf_decoding import decode_coordinate
from patchfold.storage.store.array_layout import DELETED, choose_output_array_name
from patchfold.storage.store.batch_log import get_file_name, read_batches
from patchfold.storage.store.store import StoreGroup

_BLOCK_BYTES = 4 << 20
#: The peak memory of a block, including its copies and its encoded form, as a multiple of its `nbytes`.
MEMORY_OVERHEAD_FACTOR = 8
_ESTIMATED_STRING_BYTES = 64
_MAX_THREADS = 4


@dataclass(frozen=True)
class Selection:
    store: StoreGroup
    rows: range
    #: Arrays of the store, or dimensions: a dimension without an array gives each row's index along it.
    names: tuple[str, ...]
    dtype: np.dtype  #: of the embedding
    memory: int
    threads: int
    #: Those of `names` whose values for existing rows can change with any commit.
    recomputed_names: frozenset[str] = frozenset()

    @property
    def is_full_store(self) -> bool:
        has_all_values = len(self.rows) == self.store.n_rows and self.dtype == np.float32
        return has_all_values and set(self.names) == set(self.store.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        """The store's shape, with the first dimension restricted to `rows`."""
        trailing_shape = self.store.shape[1:]
        slice_rows = math.prod(trailing_shape)
        if self.rows.start % slice_rows or self.rows.stop % slice_rows:
            raise PatchfoldError(
                f"A cube keeps its shape in this format, and each {self.store.dims[0]} holds {slice_rows:,} rows. "
                f"Give `rows` in multiples of {slice_rows}, or export a table."
            )
        return len(self.rows) // slice_rows, *trailing_shape

    @property
    def first_index(self) -> int:
        """The index of the first selected row along the first dimension."""
        return self.rows.start // math.prod(self.store.shape[1:])

    @cached_property
    def grid(self) -> Grid:
        """The store's grid, with the first dimension and its coordinates restricted to `rows`."""
        grid, leading_slice = (
            self.store.array_layout.grid,
            slice(self.first_index, self.first_index + self.shape[0]),
        )
        variables = {
            name: replace(
                variable,
                values=variable.values[
                    *(leading_slice if dim == grid.dims[0] else slice(None) for dim in variable.dims), ...
                ],
            )
            for name, variable in grid.variables.items()
        }
        return replace(grid, shape=self.shape, variables=variables)

    def get_provenance(self) -> dict[str, Any]:
        """Return the attributes in which an export records its origin."""
        attributes = {
            name: getattr(self.store.attrs, name) for name in ("settings", "feature_names", "summary")
        }
        return {"rows": [self.rows.start, self.rows.stop], **strip_directories(attributes)}

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """Return rows `start` to `stop` of column `name`. The indices are the store's."""
        if name == get_batch_column_name(self.store):
            return np.searchsorted(self._batch_starts, np.arange(start, stop), "right")
        if name not in self.store.columns:
            return self._read_coordinate(name, start, stop)
        values = read_rows(self.store, name, start, stop)
        return self.cast_embedding(values) if name == "embedding" else values

    def cast_embedding(self, embedding: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(over="raise", under="ignore"):
                return embedding.astype(self.dtype, copy=False)
        except FloatingPointError:
            raise PatchfoldError(f"The coordinates are too large for {self.dtype}. Choose float32.") from None

    def read_empty(self, name: str) -> np.ndarray:
        """Return zero rows of column `name`, which give its dtype and row shape."""
        return self.read(name, 0, 0)

    def get_row_bytes(self, name: str) -> int:
        empty_column = self.read_empty(name)
        return (
            _ESTIMATED_STRING_BYTES
            if empty_column.dtype.kind in "TO"
            else empty_column.itemsize * math.prod(empty_column.shape[1:])
        )

    @property
    def block_bytes(self) -> int:
        return min(_BLOCK_BYTES, self.memory // (MEMORY_OVERHEAD_FACTOR * (_MAX_THREADS + 2)))

    def map_blocks[Product](
        self, convert: Callable[[dict[str, np.ndarray]], Product], drop_deleted: bool = False
    ) -> Iterator[Product]:
        """Yield `convert(columns)` for each block of rows in order, without the deleted rows if `drop_deleted`."""
        chunk_bytes = self.store.chunk_rows * sum(map(self.get_row_bytes, self.names))
        block_rows = self.store.chunk_rows * max(self.block_bytes // chunk_bytes, 1)
        start, stop = self.rows.start, self.rows.stop

        def convert_block(block_start: int) -> Product:
            bounds = max(block_start, start), min(block_start + block_rows, stop)
            columns = {name: self.read(name, *bounds) for name in self.names}
            if drop_deleted and self.store.attrs.deleted_rows:
                keep_mask = self.store.read("status", *bounds) != DELETED
                columns = {name: values[keep_mask] for name, values in columns.items()}
            return convert(columns)

        return self.map_in_threads(
            convert_block, range(start - start % block_rows, stop, block_rows), chunk_bytes
        )

    def map_boxes(
        self,
        name: str,
        tile: Shape,
        convert: Callable[[Box, np.ndarray], Any] = lambda box, values: (box, values),
        max_tiles: float = math.inf,
        is_required: Callable[[int, int], bool] = lambda start, stop: True,
    ) -> Iterator[Any]:
        """Yield `convert(box, values)` for each box of column `name`, of at most `max_tiles` times `tile`.

        A box is skipped unless `is_required(start, stop)` for the store's rows that it spans.
        """
        tile_bytes = math.prod(tile) * self.get_row_bytes(name)
        # A cube is read in complete lines, so wider boxes reread each line fewer times.
        box_bytes = max(
            self.block_bytes if len(tile) == 1 else self.memory // (4 * MEMORY_OVERHEAD_FACTOR), tile_bytes
        )
        remaining_tiles, box_shape = int(min(box_bytes // tile_bytes, max_tiles)), list(tile)
        for axis in reversed(range(len(tile))):
            tile_count = min(remaining_tiles, -(-self.shape[axis] // tile[axis]))
            box_shape[axis], remaining_tiles = tile[axis] * tile_count, remaining_tiles // tile_count
        boxes = (
            box for box in iter_tiles(self.shape, box_shape) if is_required(*self.get_row_bounds(box[0]))
        )
        return self.map_in_threads(lambda box: convert(box, self._read_box(name, box)), boxes, box_bytes)

    def get_row_bounds(self, leading_slice: slice) -> tuple[int, int]:
        """Return the store's start and stop row for a slice of the selection's first dimension."""
        slice_rows = math.prod(self.store.shape[1:])
        return (
            self.rows.start + leading_slice.start * slice_rows,
            self.rows.start + leading_slice.stop * slice_rows,
        )

    def _read_box(self, name: str, box: Box) -> np.ndarray:
        """Read `box` of column `name`. For a cube, gather it from runs of complete lines, each at most one block."""
        empty_column, shape, row_offset = self.read_empty(name), self.shape, self.rows.start
        if len(box) == 1:
            return self.read(name, row_offset + box[0].start, row_offset + box[0].stop)
        values = np.empty((*get_box_shape(box), *empty_column.shape[1:]), empty_column.dtype)
        max_rows = max(self.block_bytes // self.get_row_bytes(name), 1)
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= max_rows)
        line_rows = math.prod(shape[axis + 1 :])
        for run in iter_tiles(values.shape[: axis + 1], [*[1] * axis, max_rows // line_rows]):
            corner = [
                run_slice.start + box_slice.start for run_slice, box_slice in zip(run, box, strict=False)
            ]
            start = row_offset + int(np.ravel_multi_index(corner, shape[: axis + 1])) * line_rows
            lines = self.read(name, start, start + (run[-1].stop - run[-1].start) * line_rows)
            values[run] = lines.reshape(-1, *shape[axis + 1 :], *empty_column.shape[1:])[:, *box[axis + 1 :]]
        return values

    def map_in_threads[Item, Product](
        self, function: Callable[[Item], Product], items: Iterable[Item], item_bytes: int
    ) -> Iterator[Product]:
        """Yield `function(item)` for each of `items` in order, with threads and read-ahead bounded by `memory`."""
        thread_count = max(
            min(self.threads, _MAX_THREADS, self.memory // (MEMORY_OVERHEAD_FACTOR * item_bytes) - 2), 1
        )
        with ThreadPoolExecutor(thread_count) as pool:
            yield from pool.map(function, items, buffersize=thread_count)

    def count_deleted_rows(self) -> int:
        if not self.store.attrs.deleted_rows:
            return 0
        blocks = self.store.iter_blocks(["status"], self.rows.start, self.rows.stop)
        return sum(int(np.count_nonzero(block["status"] == DELETED)) for block in blocks)

    @property
    def chunk_indices(self) -> range:
        """The store's chunks that hold the selected rows."""
        return range(self.rows.start // self.store.chunk_rows, -(-self.rows.stop // self.store.chunk_rows))

    def verify_unselected_columns(self, chunk_indices: Iterable[int]) -> None:
        """Verify the checksums of the unselected columns in those chunks. Selected columns are verified when read."""
        for index, name in product(
            chunk_indices, [name for name in self.store.columns if name not in self.names]
        ):
            self.store.read_chunk_bytes(name, index)

    @cached_property
    def _batch_starts(self) -> np.ndarray:
        return np.array([entry["start"] for entry in read_batches(self.store)], np.int64)

    def _read_coordinate(self, name: str, start: int, stop: int) -> np.ndarray:
        grid_indices = np.unravel_index(np.arange(start, stop), self.store.shape)
        indices = dict(zip(self.store.dims, grid_indices, strict=True))
        if name not in self.store.arrays:
            return indices[name]
        dims = self.store.nodes[name]["dimension_names"]
        return self._coordinates[name][tuple(indices[dim] for dim in dims)]

    @cached_property
    def _coordinates(self) -> dict[str, np.ndarray]:
        """The selected coordinates, CF-decoded: a table has no attributes for packing or time units."""
        variables = self.store.array_layout.grid.variables
        return {
            name: decode_coordinate(variable.values, variable.attrs)
            for name, variable in variables.items()
            if name in self.names
        }


def get_batch_column_name(store: StoreGroup) -> str:
    """Return the name of the computed column of batch numbers, where 0 is the initial rows."""
    return choose_output_array_name("batch", [*store.nodes, *store.metadata_arrays, *store.dims])


def strip_directories(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return `attributes` with each path or URL among the options of a method reduced to its last component."""

    def strip_value(value: Any, is_option: bool) -> Any:
        if isinstance(value, dict):
            return {key: strip_value(item, is_option or key == "options") for key, item in value.items()}
        is_location = is_option and isinstance(value, str) and (os.path.isabs(value) or "://" in value)
        return get_file_name(value) if is_location else value

    return strip_value(attributes, False)


def list_coordinate_names(store: StoreGroup) -> list[str]:
    """Return the dimensions of `store`, then the other coordinates that vary along them."""
    dims = {
        name: store.nodes[name].get("dimension_names") for name in store.arrays if name not in store.columns
    }
    varying_names = [
        name for name, array_dims in dims.items() if array_dims and set(array_dims) <= set(store.dims)
    ]
    return list(dict.fromkeys([*store.dims, *varying_names]))


def find_columns(store: StoreGroup, requested_names: Iterable[str]) -> tuple[str, ...]:
    """Resolve `requested_names` to the names of arrays or dimensions in `store`."""
    array_by_name = {name: name for name in list_coordinate_names(store)} | dict(store.metadata_arrays)
    array_by_name |= dict(store.outputs) | {name: name for name in store.columns}
    if len(store.dims) == 1:
        array_by_name[get_batch_column_name(store)] = get_batch_column_name(store)
    if unknown_names := [name for name in requested_names if name not in array_by_name]:
        raise PatchfoldError(
            f"{store.location} has no column {format_names(unknown_names)}. It has {format_names(array_by_name, 20)}."
        )
    return tuple(dict.fromkeys(array_by_name[name] for name in requested_names))
