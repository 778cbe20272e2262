"""Sparse matrices, in memory or in files, densified one block at a time."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import xxhash

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.storage_errors import translate_read_errors
from patchfold.storage.sources.arrays.array_source import check_shape
from patchfold.storage.sources.base import Source
from patchfold.storage.sources.boxes import ArrayInfo, Shape, Sliceable
from patchfold.storage.sources.cf_decoding import get_working_dtype
from patchfold.storage.sources.chunk_cache import ChunkCache, SpillFile

#: #: The approximate number of nonzero values that are read, or converted from CSC to CSR, at a time.
SLAB_VALUES = 2_000_000
_MAX_BLOCKS_PER_READ = 64
#: #: The names of the stored arrays of a CSR or CSC matrix.
CSR_COMPONENTS = ("data", "indices", "indptr")


class CsrArrays(NamedTuple):
    """The three arrays of a CSR matrix, or of a CSC matrix's transpose, in memory or in a file."""

    data: Sliceable
    indices: Sliceable
    indptr: Sliceable
    column_count: int

    def read_rows(self, start: int, stop: int, dtype: np.dtype) -> scipy.sparse.csr_array:
        indptr = np.asarray(self.indptr[(slice(start, stop + 1),)])
        value_range = (slice(int(indptr[0]), int(indptr[-1])),)
        indices = np.asarray(self.indices[value_range])
        # With a 64-bit indptr, SciPy would widen every index.
        fits_int32 = len(indices) < 2**31 and indices.dtype == np.int32
        arrays = (
            np.asarray(self.data[value_range], dtype),
            indices,
            (indptr - indptr[0]).astype(np.int32 if fits_int32 else np.int64),
        )
        matrix = scipy.sparse.csr_array(arrays, shape=(stop - start, self.column_count))
        matrix.check_format()  # a damaged index would be written outside the block
        return matrix

    def iter_transposed_chunks(self) -> Iterator[scipy.sparse.coo_array]:
        """Yield the transpose as COO arrays of its full shape, each with a range of adjacent columns."""
        indptr = np.asarray(self.indptr[(slice(0, self.indptr.shape[0]),)], np.int64)
        start, dtype = 0, get_working_dtype(self.data.dtype, "the input")
        while start < len(indptr) - 1:
            stop = max(start + 1, int(np.searchsorted(indptr, indptr[start] + SLAB_VALUES, "right")) - 1)
            chunk = self.read_rows(start, stop, dtype).T.tocoo(copy=False)
            yield scipy.sparse.coo_array(
                (chunk.data, (chunk.row, chunk.col + start)), (self.column_count, len(indptr) - 1)
            )
            start = stop


class RowSortedMatrix:
    """A matrix whose entries are stored in any order. Each process sorts every chunk by row into a temporary copy."""

    def __init__(self, read_chunks: Callable[[], Iterator[Any]], shape: Shape, dtype: np.dtype) -> None:
        """Wrap `read_chunks`, which yields COO arrays of shape `shape` whose sum is the matrix."""
        self._read_chunks, self._shape, self._dtype = read_chunks, shape, dtype
        self._lock = threading.Lock()
        self._sorted_copy: tuple[Sliceable, list[tuple[range, CsrArrays]]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSortedMatrix, (self._read_chunks, self._shape, self._dtype)

    @property
    def indptr(self) -> Sliceable:
        return self._get_sorted_copy()[0]

    def read_rows(self, start: int, stop: int, dtype: np.dtype) -> scipy.sparse.csr_array:
        indptr, slabs = self._get_sorted_copy()
        shape = (stop - start, self._shape[1])
        parts, row_indices = [], []
        for row_range, slab in slabs:
            if (overlap_start := max(start, row_range.start)) < (overlap_stop := min(stop, row_range.stop)):
                parts.append(
                    slab.read_rows(overlap_start - row_range.start, overlap_stop - row_range.start, dtype)
                )
                row_indices.append(np.arange(overlap_start, overlap_stop))
        if not parts:
            return scipy.sparse.csr_array(shape, dtype=dtype)
        # After sorting, the parts of each row are adjacent, so the merged indptr delimits them as one row.
        joined = scipy.sparse.vstack(parts, format="csr")[
            np.argsort(np.concatenate(row_indices), kind="stable")
        ]
        row_offsets = indptr[(slice(start, stop + 1),)]
        return scipy.sparse.csr_array(
            (joined.data, joined.indices, (row_offsets - row_offsets[0]).astype(joined.indptr.dtype)), shape
        )

    def _get_sorted_copy(self) -> tuple[Sliceable, list[tuple[range, CsrArrays]]]:
        """Return the indptr of the complete matrix, and each sorted chunk with its row range."""
        with self._lock:
            if self._sorted_copy is None:
                scratch, slabs, row_nnz = SpillFile(), [], np.zeros(self._shape[0] + 1, np.int64)
                for chunk in (chunk for chunk in self._read_chunks() if chunk.nnz):
                    row_range = range(int(chunk.row.min()), int(chunk.row.max()) + 1)
                    entries = (
                        chunk.data.astype(self._dtype, copy=False),
                        (chunk.row - row_range.start, chunk.col),
                    )
                    slab = scipy.sparse.csr_array(entries, (len(row_range), self._shape[1]))
                    row_nnz[row_range.start + 1 : row_range.stop + 1] += np.diff(slab.indptr)
                    data, indices, indptr = map(scratch.write_array, (slab.data, slab.indices, slab.indptr))
                    slabs.append((row_range, CsrArrays(data, indices, indptr, self._shape[1])))
                self._sorted_copy = scratch.write_array(np.cumsum(row_nnz)), slabs
            return self._sorted_copy


class SparseSource(Source):
    """A sparse matrix. Without file `fingerprints`, it is identified by a hash of its three arrays."""

    def __init__(
        self,
        storage: CsrArrays | RowSortedMatrix,
        shape: Shape,
        dtype: np.dtype,
        location: str | None = None,
        fingerprints: Sequence[Callable[[], str]] = (),
        is_csc: bool = False,
    ) -> None:
        self.location = location
        check_shape(shape, self.name)
        self.n_rows, self.n_features = shape
        self.dtype = get_working_dtype(dtype, self.name)
        self._arrays = storage[:3] if isinstance(storage, CsrArrays) else ()
        if is_csc and isinstance(storage, CsrArrays):
            storage = RowSortedMatrix(storage.iter_transposed_chunks, shape, self.dtype)
        n_values = min([SLAB_VALUES, *(data.shape[0] for data in self._arrays[:1])])
        self.read_bytes = (32 if isinstance(storage, RowSortedMatrix) else 16) * n_values
        self._storage, self._is_csc, self._fingerprints = storage, is_csc, fingerprints
        self._column_indices: list[int] | None = None

    def select_features(self, column_indices: list[int], names: Sequence[str]) -> None:
        """Restrict the features to `column_indices`, and name them `names`."""
        self._column_indices = None if len(column_indices) == self.n_features else column_indices
        self.feature_names, self.n_features = tuple(names), len(column_indices)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._read_sparse(start, stop).toarray()

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        """Yield dense blocks. Several are read at once while sparse, so that a stored chunk is not decoded for each."""
        block_row_count = max(1, max_bytes // (self.n_features * self.dtype.itemsize))
        while start < stop:
            indptr_range = (slice(start, min(stop, start + _MAX_BLOCKS_PER_READ * block_row_count) + 1),)
            with translate_read_errors(self.name):
                indptr = np.asarray(self._storage.indptr[indptr_range], np.int64)
            slab_row_count = int(np.searchsorted(indptr, indptr[0] + SLAB_VALUES, "right")) - 1
            rows = self._read_sparse(
                start,
                min(stop, start + max(block_row_count, slab_row_count - slab_row_count % block_row_count)),
            )
            for offset in range(0, rows.shape[0], block_row_count):
                yield (
                    rows if rows.shape[0] <= block_row_count else rows[offset : offset + block_row_count]
                ).toarray()
            start += rows.shape[0]

    def _read_sparse(self, start: int, stop: int) -> scipy.sparse.csr_array:
        with translate_read_errors(f"rows {start} to {stop} of {self.name}"):
            rows = self._storage.read_rows(start, stop, self.dtype)
        return rows if self._column_indices is None else rows[:, self._column_indices]

    def fingerprint(self) -> str:
        fingerprints = [get_fingerprint() for get_fingerprint in self._fingerprints]
        digest = xxhash.xxh3_128(repr((self.n_features, self._is_csc, fingerprints)).encode())
        for array in () if fingerprints else self._arrays:
            for start in range(0, array.shape[0], SLAB_VALUES):
                chunk = array[(slice(start, min(start + SLAB_VALUES, array.shape[0])),)]
                digest.update(np.ascontiguousarray(chunk).data)
        return digest.hexdigest()


def open_sparse_fields(fields: Sequence[ArrayInfo], shape: Any, is_csc: bool, location: str | None) -> Source:
    """Open a CSR or CSC matrix whose `fields` are its stored data, indices and indptr."""
    shape = tuple(map(int, shape))
    data, indices, indptr = (field.array for field in fields)
    fingerprints = [field.fingerprint for field in fields if field.fingerprint]
    storage = CsrArrays(data, indices, indptr, shape[0 if is_csc else 1])
    return SparseSource(storage, shape, data.dtype, location, fingerprints, is_csc)


def open_sparse_npz(fields: Mapping[str, ArrayInfo], location: str) -> Source:
    """Open the output of `scipy.sparse.save_npz`. Its arrays are read in ranges, so each gets a temporary copy."""
    layout = np.asarray(fields["format"].array[()]).astype(str).item()
    if layout not in ("csr", "csc"):
        raise PatchfoldError(f"{location} holds a sparse matrix in the {layout} layout. Save its .tocsr().")
    components = [
        replace(field, array=ChunkCache(field.array, field.array.shape, streamed=True))
        for field in map(fields.__getitem__, CSR_COMPONENTS)
    ]
    return open_sparse_fields(components, fields["shape"].array[()], layout == "csc", location)


def open_sparse(matrix: Any) -> Source:
    """Open a SciPy sparse matrix or array of any format."""
    check_shape(matrix.shape, "the input")
    rows = matrix.tocsr()
    return SparseSource(
        CsrArrays(rows.data, rows.indices, rows.indptr, rows.shape[1]), rows.shape, rows.dtype
    )
