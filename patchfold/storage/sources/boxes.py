"""N-D arrays and boxes (tuples of slices): conversions between flat ranges, chunks and file offsets."""

import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, Protocol, cast

import numpy as np

Shape = tuple[int, ...]
Box = tuple[slice, ...]


class Sliceable(Protocol):
    """An array in any storage that can be indexed with a box."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, box: Box, /) -> Any: ...


@dataclass(frozen=True)
class ArrayInfo:
    """An array with its format's metadata."""

    array: Sliceable
    dims: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    #: The shape of the unit of decoding; None if any box can be read without decoding more.
    chunks: Shape | None = None
    #: Returns a digest that changes with the stored values; None if they must be read to hash them.
    fingerprint: Callable[[], str] | None = None
    #: Coordinates that the format stores as metadata, not as sibling arrays.
    coordinates: Mapping[str, ArrayInfo] = field(default_factory=dict)
    #: The attributes of the ancestor groups; the nearest takes precedence.
    group_attrs: Mapping[str, Any] = field(default_factory=dict)
    #: Whether the format declares this array to be the file's main data.
    is_primary: bool = False

    def read_values(self) -> np.ndarray:
        """Read the entire array, without decoding."""
        return np.asarray(self.array[get_full_box(self.array.shape)])


def get_full_box(shape: Shape) -> Box:
    """Return the box that covers an array of `shape`."""
    return tuple(slice(0, size) for size in shape)


def get_box_shape(box: Box) -> Shape:
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in box)


def iter_tiles(shape: Sequence[int], tile_shape: Sequence[int]) -> Iterator[Box]:
    """Iterate in C order over the boxes of `tile_shape` that cover an array of `shape`."""
    axis_slices = [
        [slice(start, min(start + tile_size, size)) for start in range(0, size, tile_size)]
        for size, tile_size in zip(shape, tile_shape, strict=True)
    ]
    return itertools.product(*axis_slices)


def iter_range_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield boxes that cover the flat C-order indices [start, stop) of an array of `shape`."""
    inner_size = math.prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, inner_size)
        if offset == 0 and stop - start >= inner_size:
            yield (slice(index, stop // inner_size), *get_full_box(shape[1:]))
            start = stop - stop % inner_size
        else:
            end = min(inner_size, stop - index * inner_size)
            for inner_box in iter_range_boxes(shape[1:], offset, end):
                yield (slice(index, index + 1), *inner_box)
            start = index * inner_size + end


def iter_chunk_overlaps(box: Box, chunk_shape: Shape) -> Iterator[tuple[Shape, Box, Box]]:
    """Yield, for each chunk that `box` overlaps, its grid index and the overlap relative to the chunk and to `box`."""

    def iter_axis_overlaps(axis_slice: slice, size: int) -> Iterator[tuple[int, slice, slice]]:
        for index in range(axis_slice.start // size, -(-axis_slice.stop // size)):
            chunk_start = index * size
            start, stop = max(axis_slice.start, chunk_start), min(axis_slice.stop, chunk_start + size)
            yield (
                index,
                slice(start - chunk_start, stop - chunk_start),
                slice(start - axis_slice.start, stop - axis_slice.start),
            )

    for axis_overlaps in itertools.product(*map(iter_axis_overlaps, box, chunk_shape, strict=True)):
        index, box_in_chunk, box_in_output = zip(*axis_overlaps, strict=True)
        yield index, box_in_chunk, box_in_output


def read_box(file: IO[bytes], offset: int, shape: Shape, dtype: np.dtype, box: Box) -> np.ndarray:
    """Read `box` of an uncompressed C-order array at `offset` in `file`. Unlike mmap, this leaves no pages resident."""
    values = np.empty(get_box_shape(box), dtype)
    last_partial_axis = max(
        (axis for axis, size in enumerate(shape) if values.shape[axis] != size), default=0
    )
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    offset += box[last_partial_axis].start * strides[last_partial_axis]
    outer_indices = itertools.product(
        *(range(axis_slice.start, axis_slice.stop) for axis_slice in box[:last_partial_axis])
    )
    segments = values.reshape(math.prod(values.shape[:last_partial_axis]), -1).view(np.uint8)
    for outer_index, segment in zip(outer_indices, segments, strict=True):
        file.seek(offset + sum(index * stride for index, stride in zip(outer_index, strides, strict=False)))
        if cast(io.BufferedIOBase, file).readinto(segment.data) != len(segment):
            raise EOFError("the file ends early")
    return values
