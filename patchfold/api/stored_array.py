"""A lazy, read-only array over one column of a store."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from patchfold.storage.store.store import StoreGroup


class StoredArray(NDArrayOperatorsMixin):
    """A column that supports NumPy indexing and conversion. Values are verified against their checksums.

    Only the chunks that contain the selected rows are read, one at a time, and only the selection is retained.
    """

    def __init__(self, store: StoreGroup, name: str) -> None:
        self._store, self._name = store, name
        column = store.arrays[name]
        self.shape, self.dtype = (*column.shape, *column.row_shape), column.dtype
        self.ndim, self.size, self.itemsize = len(self.shape), math.prod(self.shape), self.dtype.itemsize
        self.nbytes = self.size * self.itemsize
        #: #: The number of rows under each index of the first axis; above 1 for an N-dimensional input.
        self._rows_per_entry = math.prod(store.shape[1:])
        self._chunk_length = max(1, store.chunk_rows // self._rows_per_entry)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self._name} of {self._store.location}: shape {self.shape}, {self.dtype}>"

    def __getitem__(self, index: Any) -> Any:
        first_index, *other_indices = self._expand_ellipsis(index)
        if first_index is None:
            return (
                self[:][index]
                if any(map(np.ndim, other_indices))
                else np.expand_dims(self[tuple(other_indices)], 0)
            )
        if isinstance(first_index, slice):
            return self._read_slice(range(len(self))[first_index], other_indices)
        if np.ndim(first_index) == 0:
            if isinstance(first_index, bool | np.bool_):
                return self[:][index]
            row_index = self._normalize_indices(first_index).item()
            return self._read_range(row_index, row_index + 1)[(0, *other_indices)]
        if (first_index := np.asarray(first_index)).dtype == bool:
            if first_index.shape != self.shape[: first_index.ndim]:
                raise IndexError(f"A mask of shape {first_index.shape} does not fit the shape {self.shape}.")
            return self[(*first_index.nonzero(), *other_indices)]
        row_indices, inverse = np.unique(self._normalize_indices(first_index), return_inverse=True)
        return self._gather_rows(row_indices)[(inverse.reshape(first_index.shape), *other_indices)]

    def _expand_ellipsis(self, index: Any) -> tuple[Any, ...]:
        """Return `index` as a tuple whose first item applies to the first axis, expanding a leading ellipsis."""
        items = index if isinstance(index, tuple) else (index,)
        if not items or items[0] is not Ellipsis:
            return items or (slice(None),)
        trailing_items = (np.asarray(item) for item in items[1:] if item is not None)
        indexed_axis_count = sum(item.ndim if item.dtype == bool else 1 for item in trailing_items)
        return (slice(None), *items) if indexed_axis_count < self.ndim else (*items[1:], ...)

    def _normalize_indices(self, index: Any) -> np.ndarray:
        row_indices = np.asarray(index)
        if row_indices.size and (
            row_indices.dtype.kind not in "iu"
            or row_indices.min() < -len(self)
            or row_indices.max() >= len(self)
        ):
            raise IndexError(
                f"Row indices must be integers from {-len(self)} to {len(self) - 1}, not {index!r:.60}."
            )
        return row_indices.astype(np.int64) % len(self)

    def _read_slice(self, rows: range, other_indices: list[Any]) -> np.ndarray:
        # Advanced indices may move the first axis of the result, so NumPy applies them to the gathered rows.
        if not rows or sum(np.ndim(item) > 0 for item in other_indices) * (len(other_indices) - 1) > 0:
            return self._gather_rows(np.sort(rows))[(slice(None, None, np.sign(rows.step)), *other_indices)]
        if rows.step < 0:
            return self._read_slice(rows[::-1], other_indices)[::-1]
        result, filled_count = None, 0
        while filled_count < len(rows):
            start = rows[filled_count]
            stop = min(start - start % self._chunk_length + self._chunk_length, rows.stop)
            block = self._read_range(start, stop)[(slice(None, None, rows.step), *other_indices)]
            result = np.empty((len(rows), *block.shape[1:]), self.dtype) if result is None else result
            result[filled_count : filled_count + len(block)] = block
            filled_count += len(block)
        return np.asarray(result)

    def _gather_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the entries of the first axis at the increasing `row_indices`."""
        result, filled_count = np.empty((len(row_indices), *self.shape[1:]), self.dtype), 0
        for chunk_indices in (
            np.split(row_indices, np.flatnonzero(np.diff(row_indices // self._chunk_length)) + 1)
            if len(row_indices)
            else ()
        ):
            result[filled_count : filled_count + len(chunk_indices)] = self._read_range(
                chunk_indices[0], chunk_indices[-1] + 1
            )[chunk_indices - chunk_indices[0]]
            filled_count += len(chunk_indices)
        return result

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), self._chunk_length):
            yield from self[start : start + self._chunk_length]

    def __getattr__(self, name: str) -> Any:
        """Return any other ndarray attribute, such as `mean` or `astype`, after reading all values."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(np.broadcast_to(self[:], self.shape), name)  # read-only, as stored rows never change

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(isinstance(out, StoredArray) for out in keywords.get("out", ())):
            return NotImplemented  # stored rows never change
        inputs = tuple(item[:] if isinstance(item, StoredArray) else item for item in inputs)
        return getattr(ufunc, method)(*inputs, **keywords)

    def _read_range(self, start: int, stop: int) -> np.ndarray:
        return self._store.read(
            self._name, start * self._rows_per_entry, stop * self._rows_per_entry
        ).reshape(-1, *self.shape[1:])
