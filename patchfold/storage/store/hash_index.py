"""A persistent multimap from 64-bit hashes to rows, kept as a log-structured merge tree.

An index is a list of sorted runs, oldest first. A run is partitioned by the leading bits of the hash into buckets,
and consecutive buckets form a shard, which is one immutable file. A shard starts with a directory that holds the
entry range and checksum of each bucket, so a lookup reads a few kilobytes of it. The root document lists the shards,
which commits them atomically with the rows.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from patchfold.storage.store.bundles import DamagedFileError, make_damaged_file_error
from patchfold.storage.store.store import StoreGroup

#: An entry is identified by (hash, row). Adding it again replaces its value.
ENTRY_DTYPE = np.dtype([("hash", "<u8"), ("row", "<i8"), ("value", "<u8")])
_BUCKET_DTYPE = np.dtype([("start", "<u8"), ("stop", "<u8"), ("checksum", "<u8")])

_KEY_PREFIX = "batches/hashes/"
#: The maximum of a run's mean entries per bucket, and the base-2 logarithm of the maximum buckets per shard.
_BUCKET_ENTRIES, _SHARD_BUCKET_BITS = 128, 12
#: A run is merged with its successors unless it has _MIN_RUN_ENTRIES and is _GROWTH_FACTOR times their size.
_MIN_RUN_ENTRIES, _GROWTH_FACTOR = 1024, 4
#: Sorting takes about 100 bytes per entry. The rest is left to the caller and to the shards of a merge.
_FLUSH_BYTES_PER_ENTRY = 256
_QUERY_BLOCK_SIZE = 1 << 21


class _Run(NamedTuple):
    entry_count: int
    bucket_bits: int
    shard_ids: list[int]

    @property
    def shard_bits(self) -> int:
        return max(self.bucket_bits - _SHARD_BUCKET_BITS, 0)

    @property
    def buckets_per_shard(self) -> int:
        return 1 << (self.bucket_bits - self.shard_bits)


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def make_entries(hashes: np.ndarray, rows: np.ndarray | int, values: np.ndarray | int) -> np.ndarray:
    """Return an array of ENTRY_DTYPE with one entry for each of `hashes`."""
    entries = np.empty(len(hashes), ENTRY_DTYPE)
    entries["hash"], entries["row"], entries["value"] = hashes, rows, values
    return entries


class HashIndex:
    """The index `name` of a store, with a buffer of added entries that `flush` writes. The caller holds the lock."""

    def __init__(self, store: StoreGroup, name: str) -> None:
        manifest = store.attrs.hash_indexes.get(name, {"next_shard": 0, "runs": []})
        self._store, self._name = store, name
        self._runs = [_Run(*run) for run in manifest["runs"]]
        self._next_shard_id = self._first_uncommitted_id = manifest["next_shard"]
        self._buffered_runs: list[np.ndarray] = []
        self._unsorted_blocks: list[np.ndarray] = []
        self._unsorted_count = 0

    def find_entries(self, hashes: np.ndarray) -> np.ndarray:
        """Return the entries that have one of `hashes`, sorted by hash and row."""
        starts = range(0, len(hashes), _QUERY_BLOCK_SIZE) if self._runs or self._buffered_runs else ()
        blocks = (np.unique(hashes[start : start + _QUERY_BLOCK_SIZE]) for start in starts)
        return _merge_entries([entries for block in blocks for entries in self._find_by_run(block)])

    def _find_by_run(self, hashes: np.ndarray) -> list[np.ndarray]:
        """Return the entries with one of the sorted, distinct `hashes`, by shard, oldest run first."""
        matches = [
            _select_entries(self._read_candidates(run, shard_id, shard_hashes), shard_hashes)
            for run in self._runs
            for shard_id, shard_hashes in zip(
                run.shard_ids, _split_by_prefix(hashes, hashes, run.shard_bits), strict=True
            )
            if len(shard_hashes)
        ]
        return [*matches, *(_select_entries(run, hashes) for run in self._buffered_runs)]

    def iter_entries(self) -> Iterator[np.ndarray]:
        """Yield the written entries by shard, oldest run first, including those that a later run replaces."""
        for run in self._runs:
            yield from (self._read_shard(run, shard_id) for shard_id in run.shard_ids)

    def add_entries(self, entries: np.ndarray) -> None:
        """Buffer `entries`, which `find_entries` returns from now on."""
        if not len(entries):
            return
        merged_runs = [entries]
        while self._buffered_runs and len(self._buffered_runs[-1]) <= 2 * sum(map(len, merged_runs)):
            merged_runs.insert(0, self._buffered_runs.pop())
        self._buffered_runs.append(_merge_entries(merged_runs))

    def load_entries(self, store: StoreGroup, entries: np.ndarray, memory_bytes: int) -> StoreGroup:
        """Buffer `entries`, hidden from lookups, and flush before sorting them would exceed `memory_bytes`."""
        self._unsorted_blocks.append(entries)
        self._unsorted_count += len(entries)
        return self.flush(store) if self._unsorted_count * _FLUSH_BYTES_PER_ENTRY >= memory_bytes else store

    def remove_entries(self, store: StoreGroup, hashes: np.ndarray, rows: np.ndarray) -> StoreGroup:
        """Flush, then rewrite the shards without the entries that have one of `hashes` and one of `rows`."""
        store, hashes = self.flush(store), np.unique(hashes)
        for run_index, run in enumerate(self._runs):
            entry_count, shard_ids = run.entry_count, list(run.shard_ids)
            for position, shard_hashes in enumerate(_split_by_prefix(hashes, hashes, run.shard_bits)):
                if len(shard_hashes):
                    entries = self._read_shard(run, shard_ids[position])
                    is_removed = np.isin(entries["hash"], shard_hashes) & np.isin(entries["row"], rows)
                    if is_removed.any():
                        self._delete_if_uncommitted([shard_ids[position]])
                        shard_ids[position] = self._write_shard(run, entries[~is_removed])
                        entry_count -= int(is_removed.sum())
            self._runs[run_index] = _Run(entry_count, run.bucket_bits, shard_ids)
        return self._record_manifest(store)

    def flush(self, store: StoreGroup) -> StoreGroup:
        """Write the buffered entries through the writable snapshot `store`, and return the one that lists them."""
        self._store = store
        entries = _merge_entries([*self._buffered_runs, *self._unsorted_blocks])
        self._buffered_runs, self._unsorted_blocks, self._unsorted_count = [], [], 0
        if not len(entries):
            return store
        merged_runs, entry_count = list[_Run](), len(entries)
        while self._runs and self._runs[-1].entry_count < max(_GROWTH_FACTOR * entry_count, _MIN_RUN_ENTRIES):
            merged_runs.insert(0, self._runs.pop())
            entry_count += merged_runs[0].entry_count
        bucket_bits = ((entry_count - 1) // _BUCKET_ENTRIES).bit_length()
        run = _Run(0, max([bucket_bits, *(old_run.bucket_bits for old_run in merged_runs)]), [])
        partitions = [self._iter_partitions(old_run, run.shard_bits) for old_run in merged_runs]
        for parts in zip(
            *partitions, _split_by_prefix(entries, entries["hash"], run.shard_bits), strict=True
        ):
            shard_entries = _merge_entries(parts) if merged_runs else parts[0]
            run.shard_ids.append(self._write_shard(run, shard_entries))
            run = run._replace(entry_count=run.entry_count + len(shard_entries))
            del shard_entries  # free it before the next shard is merged
        self._runs.append(run)
        self._delete_if_uncommitted([shard_id for old_run in merged_runs for shard_id in old_run.shard_ids])
        return self._record_manifest(store)

    def iter_faults(self) -> Iterator[str]:
        """Yield a message for each missing or damaged shard."""
        for run in self._runs:
            for shard_id in run.shard_ids:
                try:
                    self._read_shard(run, shard_id)
                except DamagedFileError:
                    yield self._describe_fault(shard_id)

    def _record_manifest(self, store: StoreGroup) -> StoreGroup:
        manifest = {"next_shard": self._next_shard_id, "runs": self._runs}
        indexes = store.attrs.hash_indexes | {self._name: manifest}
        return store.with_subgroups("batches").with_attributes(hash_indexes=indexes)

    def _iter_partitions(self, run: _Run, partition_bits: int) -> Iterator[np.ndarray]:
        """Yield the entries of `run` for each value of the leading `partition_bits` of the hash."""
        partition_count = 1 << (partition_bits - run.shard_bits)
        for position, shard_id in enumerate(run.shard_ids):
            entries = self._read_shard(run, shard_id)
            yield from _split_by_prefix(entries, entries["hash"], partition_bits)[
                position * partition_count :
            ][:partition_count]

    def _delete_if_uncommitted(self, shard_ids: Sequence[int]) -> None:
        """Delete those of `shard_ids` that this object wrote. The transaction deletes the others after its commit."""
        for shard_id in shard_ids:
            if shard_id >= self._first_uncommitted_id:
                self._store.location.wait_for_writes(key := _get_shard_key(self._name, shard_id))
                self._store.location.delete(key)

    def _write_shard(self, run: _Run, entries: np.ndarray) -> int:
        """Write the sorted `entries` as a new shard of `run`, and return its id."""
        bucket_indices = _get_prefixes(entries["hash"], run.bucket_bits) % run.buckets_per_shard
        offsets = bucket_indices.searchsorted(np.arange(run.buckets_per_shard + 1)).tolist()
        content, size = entries.view(np.uint8).data, ENTRY_DTYPE.itemsize
        directory = [
            (start, stop, xxhash.xxh3_64_intdigest(content[start * size : stop * size], start))
            for start, stop in pairwise(offsets)
        ]
        shard_id, self._next_shard_id = self._next_shard_id, self._next_shard_id + 1
        self._store.location.write(
            _get_shard_key(self._name, shard_id), np.array(directory, _BUCKET_DTYPE).tobytes() + content, True
        )
        return shard_id

    def _read_shard(self, run: _Run, shard_id: int) -> np.ndarray:
        """Return all entries of a shard. Raise DamagedFileError if it is missing or corrupt."""
        content = memoryview(self._store.location.read(_get_shard_key(self._name, shard_id)) or b"")
        directory_size, size = run.buckets_per_shard * _BUCKET_DTYPE.itemsize, ENTRY_DTYPE.itemsize
        body = content[directory_size:]
        directory = self._parse_directory(shard_id, content[:directory_size], run.buckets_per_shard)
        if directory[-1][1] * size != len(body):
            raise self._make_fault_error(shard_id)
        self._check_buckets(
            shard_id, directory, [body[start * size : stop * size] for start, stop, _ in directory]
        )
        return np.frombuffer(body, ENTRY_DTYPE)

    def _read_candidates(self, run: _Run, shard_id: int, hashes: np.ndarray) -> np.ndarray:
        """Return sorted entries of a shard that include all those with one of the sorted `hashes`."""
        if 4 * len(hashes) >= run.buckets_per_shard:
            return self._read_shard(run, shard_id)
        bucket_mask, shift = run.buckets_per_shard - 1, 64 - run.bucket_bits
        bucket_indices = dict.fromkeys((hash_value >> shift) & bucket_mask for hash_value in hashes.tolist())
        record_size, size = _BUCKET_DTYPE.itemsize, ENTRY_DTYPE.itemsize
        records = self._read_ranges(
            shard_id, [(index * record_size, record_size) for index in bucket_indices]
        )
        directory = self._parse_directory(shard_id, b"".join(records), len(bucket_indices))
        if not all(start <= stop <= run.entry_count for start, stop, _ in directory):
            raise self._make_fault_error(shard_id)
        body_offset = run.buckets_per_shard * record_size
        buckets = self._read_ranges(
            shard_id, [(body_offset + start * size, (stop - start) * size) for start, stop, _ in directory]
        )
        self._check_buckets(shard_id, directory, buckets)
        return np.frombuffer(b"".join(buckets), ENTRY_DTYPE)

    def _read_ranges(self, shard_id: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Return the bytes of a shard in each (offset, length) of `ranges`."""
        location, key = self._store.location, _get_shard_key(self._name, shard_id)
        location.wait_for_writes(key)
        with location.translate_errors("read"):
            try:
                if location.is_local:
                    with open(f"{location.url}/{key}", "rb", buffering=0) as file:
                        return [os.pread(file.fileno(), length, offset) for offset, length in ranges]
                filesystem, path = (location / key).get_filesystem()
                starts = [offset for offset, length in ranges if length]
                stops = [offset + length for offset, length in ranges if length]
                contents = iter(filesystem.cat_ranges([path] * len(starts), starts, stops))
                results = [next(contents) if length else b"" for _, length in ranges]
                for result in results:
                    if isinstance(result, Exception):  # asynchronous file systems return their errors
                        raise result
                return results
            except FileNotFoundError:
                raise self._make_fault_error(shard_id) from None

    def _parse_directory(
        self, shard_id: int, content: bytes | memoryview, bucket_count: int
    ) -> list[tuple[int, int, int]]:
        if len(content) != bucket_count * _BUCKET_DTYPE.itemsize:
            raise self._make_fault_error(shard_id)
        return list(struct.iter_unpack("<3Q", content))

    def _check_buckets(
        self, shard_id: int, directory: Sequence[tuple[int, int, int]], buckets: Sequence[bytes | memoryview]
    ) -> None:
        for (start, _, checksum), bucket in zip(directory, buckets, strict=True):
            if xxhash.xxh3_64_intdigest(bucket, start) != checksum:
                raise self._make_fault_error(shard_id)

    def _describe_fault(self, shard_id: int) -> str:
        key = _get_shard_key(self._name, shard_id)
        return f"{key} is {'missing' if self._store.location.read(key) is None else 'damaged'}"

    def _make_fault_error(self, shard_id: int) -> DamagedFileError:
        return make_damaged_file_error(self._store.location, self._describe_fault(shard_id))


def find_index_faults(store: StoreGroup) -> Iterator[str]:
    """Yield a message for each missing or damaged shard of any index of `store`."""
    for name in store.attrs.hash_indexes:
        yield from HashIndex(store, name).iter_faults()


def list_shard_keys(store: StoreGroup) -> set[str]:
    """Return the key of every shard that `store` lists."""
    return {
        _get_shard_key(name, shard_id)
        for name, manifest in store.attrs.hash_indexes.items()
        for run in manifest["runs"]
        for shard_id in _Run(*run).shard_ids
    }


def list_unused_shards(store: StoreGroup, previous_store: StoreGroup | None = None) -> list[str]:
    """Return the keys of the shards dropped since `previous_store`, or of all unlisted shards if it is None.

    Remote deletions are not fenced, so there a shard whose id a later writer can use is excluded.
    """
    if previous_store is not None:
        return sorted(list_shard_keys(previous_store) - list_shard_keys(store))

    def is_deletable(key: str) -> bool:
        name, _, shard_id = key.removeprefix(_KEY_PREFIX).partition("/")
        next_shard_id = store.attrs.hash_indexes.get(name, {}).get("next_shard", 0)
        return shard_id.isdigit() and (store.location.is_local or int(shard_id) < next_shard_id)

    keys = {key for key in store.location.list_keys() if key.startswith(_KEY_PREFIX) and is_deletable(key)}
    return sorted(keys - list_shard_keys(store))


def _get_shard_key(name: str, shard_id: int) -> str:
    return f"{_KEY_PREFIX}{name}/{shard_id}"


def _get_prefixes(hashes: np.ndarray, bit_count: int) -> np.ndarray:
    """Return the leading `bit_count` bits of `hashes`. NumPy defines a shift by 64 as 0."""
    return (hashes >> np.uint64(64 - bit_count)).astype(np.int64)


@lru_cache
def _get_partition_bounds(bit_count: int) -> np.ndarray:
    return np.arange(1, 1 << bit_count, dtype=np.uint64) << np.uint64(64 - bit_count)


def _split_by_prefix(items: np.ndarray, sorted_hashes: np.ndarray, bit_count: int) -> list[np.ndarray]:
    """Split `items` into 2 ** `bit_count` parts by the leading bits of their `sorted_hashes`."""
    offsets = sorted_hashes.searchsorted(_get_partition_bounds(bit_count)).tolist()
    return [items[start:stop] for start, stop in pairwise([0, *offsets, len(items)])]


def _select_entries(sorted_entries: np.ndarray, distinct_hashes: np.ndarray) -> np.ndarray:
    """Return the elements of `sorted_entries` that have one of `distinct_hashes`."""
    starts = sorted_entries["hash"].searchsorted(distinct_hashes)
    stops = sorted_entries["hash"].searchsorted(distinct_hashes, "right")
    counts = stops - starts
    if not (match_count := counts.sum()):
        return sorted_entries[:0].copy()
    return sorted_entries.take(np.arange(match_count) + np.repeat(stops - counts.cumsum(), counts))


def _merge_entries(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return the entries of `parts` sorted by hash and row, keeping the last of those that share both."""
    if not (parts := [part for part in parts if len(part)]):
        return np.empty(0, ENTRY_DTYPE)
    entries = np.concatenate(parts) if parts[1:] else parts[0]
    order = np.argsort(entries["hash"])
    sorted_hashes = entries["hash"][order]
    equals_next = np.append(sorted_hashes[:-1] == sorted_hashes[1:], False)
    if equals_next.any():
        tied_positions = np.flatnonzero(equals_next | np.roll(equals_next, 1))
        tied_indices = order[tied_positions]
        order[tied_positions] = tied_indices[
            np.lexsort([tied_indices, entries["row"][tied_indices], sorted_hashes[tied_positions]])
        ]
        sorted_rows = entries["row"][order]
        order = order[~equals_next | (sorted_rows != np.roll(sorted_rows, -1))]
    return entries.take(order)
