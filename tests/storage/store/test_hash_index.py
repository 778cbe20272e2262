"""The hash index agrees with a dictionary through merges and removals, and detects damage."""

import numpy as np
import pytest

from patchfold.storage.fs.location import Location
from patchfold.storage.store import hash_index
from patchfold.storage.store.bundles import DamagedFileError
from patchfold.storage.store.hash_index import HashIndex, make_entries
from patchfold.storage.store.store import StoreGroup


@pytest.fixture(params=["local", "memory"])
def store(request, tmp_path, monkeypatch):
    """Return an empty store whose index has many small buckets, shards and runs."""
    for name, value in {"_BUCKET_ENTRIES": 2, "_SHARD_BUCKET_BITS": 6, "_MIN_RUN_ENTRIES": 4}.items():
        monkeypatch.setattr(hash_index, name, value)
    return StoreGroup.create_empty(
        Location(f"memory://{tmp_path}" if request.param == "memory" else str(tmp_path))
    )


def test_index_matches_dictionary(store):
    rng, expected = np.random.default_rng(0), {}
    universe = np.append(rng.integers(0, 2**64, 1500, np.uint64), np.array([0, 2**64 - 1], np.uint64))
    for step, entry_count in enumerate([900, *rng.integers(1, 40, 40)]):
        previous_store, index = store, HashIndex(store, "rows")
        for _ in range(2):
            entries = make_entries(rng.choice(universe, entry_count), rng.integers(0, 3, entry_count), step)
            index.add_entries(entries)
            expected |= {(hash_value, row): value for hash_value, row, value in entries.tolist()}
        if step % 7 == 3:
            removed_hashes = rng.choice(universe, 30)
            store = index.remove_entries(store, removed_hashes, np.array([1]))
            for hash_value in removed_hashes.tolist():
                expected.pop((hash_value, 1), None)
        for queries in (rng.choice(universe, 12), universe):
            query_set = set(queries.tolist())
            expected_entries = sorted((*key, value) for key, value in expected.items() if key[0] in query_set)
            assert index.find_entries(queries).tolist() == expected_entries
        store = index.flush(store)
        store.location.delete(*hash_index.list_unused_shards(store, previous_store))
        assert set(store.location.list_keys()) == hash_index.list_shard_keys(store)
        assert len(store.attrs.hash_indexes["rows"]["runs"]) <= 6
    assert list(hash_index.find_index_faults(store)) == []


@pytest.mark.parametrize("damage", ["delete", "truncate", "zero"])
def test_damaged_shard_fails_lookup_and_verification(store, damage):
    index, hashes = HashIndex(store, "rows"), np.random.default_rng(0).integers(0, 2**64, 100, np.uint64)
    index.add_entries(make_entries(hashes, np.arange(100), 0))
    store = index.flush(store)
    (key,) = hash_index.list_shard_keys(store)
    content = store.location.read(key)
    store.location.delete(key)
    if damage != "delete":
        store.location.write(key, content[:10] if damage == "truncate" else bytes(len(content)))
    assert list(hash_index.find_index_faults(store)) == [
        f"{key} is {'missing' if damage == 'delete' else 'damaged'}"
    ]
    with pytest.raises(DamagedFileError, match=key):
        HashIndex(store, "rows").find_entries(hashes[:1])
