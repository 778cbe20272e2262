"""Spill files: structured records that are written to a local disk because they do not fit in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from patchfold.storage.fs.backend import FENCING_TOKENS_KEY
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import translate_storage_errors


@contextmanager
def create_scratch_directory(output: Location) -> Iterator[Path]:
    """Yield an empty temporary directory.

    For a local `output` it is in the fencing token's directory, so the next writer removes it after a crash.
    """
    parent = (
        output.path(f"{FENCING_TOKENS_KEY}/{output.fencing_token}")
        if output.is_local
        else tempfile.gettempdir()
    )
    with (
        translate_storage_errors("write to", str(parent)),
        tempfile.TemporaryDirectory(dir=parent) as directory,
    ):
        yield Path(directory)


def make_records(dtype: np.dtype, *fields: np.ndarray) -> np.ndarray:
    """Return a structured array of `dtype` with one of `fields` per field."""
    return np.asarray(np.rec.fromarrays(fields, dtype))


class BucketFiles:
    """Records partitioned into numbered files, in insertion order within each."""

    def __init__(self, stem: Path, dtype: np.dtype, bucket_count: int) -> None:
        self._stem = stem
        self.dtype = dtype
        self.sizes = np.zeros(bucket_count, np.int64)

    def add(self, buckets: np.ndarray, records: np.ndarray) -> None:
        """Append each of `records` to its `buckets`, of shape (n_records, max_copies) and padded with -1."""
        order = np.argsort(buckets, axis=None, kind="stable")
        bucket_indices, starts = np.unique(buckets.ravel()[order], return_index=True)
        for bucket, flat_indices in zip(bucket_indices, np.split(order, starts[1:]), strict=False):
            if bucket < 0:
                continue
            bucket_records = records.take(flat_indices // buckets.shape[1])
            with self._get_path(bucket).open("ab") as file:
                file.write(bucket_records.data)
            self.sizes[bucket] += len(bucket_records)

    def drain(self, bucket: int, max_records: int) -> Iterator[np.ndarray]:
        """Yield the records of `bucket` in equal chunks of at most `max_records`, then delete its file."""
        record_count = int(self.sizes[bucket])
        chunk_count = -(-record_count // max_records)
        for chunk_index in range(chunk_count):
            start = record_count * chunk_index // chunk_count
            stop = record_count * (chunk_index + 1) // chunk_count
            yield np.fromfile(
                self._get_path(bucket), self.dtype, stop - start, offset=start * self.dtype.itemsize
            )
        self._get_path(bucket).unlink(missing_ok=True)

    def _get_path(self, bucket: int) -> Path:
        return self._stem.with_suffix(f".{bucket}")


class RecordFile:
    """An append-only file of fixed-size records with access by index."""

    def __init__(self, file: IO[bytes], dtype: np.dtype, window_bytes: int) -> None:
        self._file = file
        self.dtype = dtype
        self._window_records = max(1, window_bytes // dtype.itemsize)

    def append(self, records: np.ndarray) -> None:
        self._file.write(records.data)
        self._file.flush()

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return the records at the ascending `indices`, memory-mapping one window of the file at a time."""
        records, read_count = np.empty(len(indices), self.dtype), 0
        while read_count < len(indices):
            first_index = int(indices[read_count])
            stop = int(np.searchsorted(indices, first_index + self._window_records))
            window_length = int(indices[stop - 1]) + 1 - first_index
            window = np.memmap(self._file, self.dtype, "r", first_index * self.dtype.itemsize, window_length)
            window.take(indices[read_count:stop] - first_index, out=records[read_count:stop], mode="clip")
            read_count = stop
        return records
