"""NumPy's .npy and .npz files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy_format

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.location import Location
from patchfold.storage.sources.arrays.array_source import check_file_size
from patchfold.storage.sources.boxes import ArrayInfo, Box, Shape, read_box

_STREAM_BUFFER_BYTES = 4 << 20


def _read_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    """Return the array's shape, whether it is in Fortran order, and its dtype."""
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    return read_header(file)


class NpyArray:
    """An .npy file. It is reopened for each read, so this pickles and keeps no file descriptor."""

    def __init__(self, location: Location) -> None:
        self._location = location
        with location.open() as file:
            self.shape, self._is_fortran_order, self.dtype = _read_header(file)
            self._offset = file.tell()
            size = file.seek(0, 2)
        if self.dtype.hasobject:
            raise PatchfoldError(
                f"{location} holds pickled objects, which are never loaded. Save it with a numeric or text dtype."
            )
        check_file_size(location, size, self._offset + math.prod(self.shape) * self.dtype.itemsize)

    def __getitem__(self, box: Box) -> np.ndarray:
        with self._location.open() as file:
            if self._is_fortran_order:
                return read_box(file, self._offset, self.shape[::-1], self.dtype, box[::-1]).T
            return read_box(file, self._offset, self.shape, self.dtype, box)


class NpzArray:
    """A member of an .npz file. It can only be read sequentially, so it is treated as one compressed chunk."""

    def __init__(self, location: Location, member: str) -> None:
        self._location, self._member = location, member
        with self._open() as file:
            self.shape, is_fortran_order, self.dtype = _read_header(file)
        self.can_stream = not is_fortran_order

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with (
            self._location.open() as archive_file,
            ZipFile(archive_file) as archive,
            archive.open(self._member) as file,
        ):
            yield file

    def __getitem__(self, box: Box) -> np.ndarray:
        with self._open() as file:
            return npy_format.read_array(file, allow_pickle=False)[box]

    def stream(self, index: Shape) -> Iterator[np.ndarray]:
        with self._open() as file:
            _read_header(file)
            while buffer := file.read(_STREAM_BUFFER_BYTES):
                yield np.frombuffer(buffer, np.uint8)


def list_npz_arrays(location: Location) -> dict[str, ArrayInfo]:
    """Return the archive's arrays by name, except object arrays, which are never unpickled."""
    with location.open() as archive_file, ZipFile(archive_file) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    arrays = {name.removesuffix(".npy"): NpzArray(location, name) for name in members}
    return {
        name: ArrayInfo(array, chunks=array.shape, fingerprint=partial(location.fingerprint, name))
        for name, array in arrays.items()
        if not array.dtype.hasobject
    }


def describe_npy_array(location: Location) -> ArrayInfo:
    return ArrayInfo(NpyArray(location), fingerprint=location.fingerprint)
