"""Rewriting committed rows and committing state files."""

import numpy as np
import pytest

import patchfold
from patchfold.storage.store.array_layout import NO_DATA
from patchfold.storage.store.bundles import Bundle
from patchfold.storage.store.row_rewrites import (
    MAX_REWRITTEN_RANGES,
    add_rewritten_chunks,
    list_rewritten_chunks,
    rewrite_rows,
)
from patchfold.storage.store.state_files import (
    get_state_file_key,
    read_state_file,
    without_state_files,
    write_state_file,
)
from patchfold.storage.store.store import JOURNAL_PREFIX, StoreGroup
from patchfold.storage.store.transaction import open_transaction
from patchfold.storage.store.verify import find_auxiliary_faults


@pytest.fixture
def store(tmp_path):
    rows = np.random.default_rng(0).normal(size=(300, 4))
    patchfold.embed(rows, tmp_path / "store.zarr", method="pca")
    return StoreGroup.open(tmp_path / "store.zarr")


@pytest.mark.parametrize("is_small", [False, True])
def test_rewritten_rows_are_visible_only_after_commit(store, is_small):
    expected = store.read("novelty")
    with open_transaction(store.location) as transaction:
        values = {"novelty": np.float32([7, 8]), "status": np.uint8([NO_DATA, 1])}
        new_store = rewrite_rows(transaction.begin(is_small), np.array([200, 3]), values)
        new_store = rewrite_rows(new_store, np.array([4]), {"novelty": np.float32([9])})
        np.testing.assert_array_equal(store.reopen().read("novelty"), expected)
        transaction.commit(new_store)
    expected[[200, 3, 4]] = 7, 8, 9
    store = store.reopen()
    np.testing.assert_array_equal(store.read("novelty"), expected)
    assert store.attrs.no_data_rows == 1
    assert (list_rewritten_chunks(store, 0), list_rewritten_chunks(store, 1)) == ([0], [])
    assert not any(key.startswith(JOURNAL_PREFIX) for key in store.location.list_keys())


def test_state_file_is_replaced_verified_and_removed(store):
    for value in (1, 2):
        with open_transaction(store.location) as transaction:
            store = transaction.commit(
                write_state_file(transaction.begin(), "tail", Bundle({}, {"a": value}))
            )
    with pytest.raises(KeyError), open_transaction(store.location) as transaction:
        raise KeyError(write_state_file(transaction.begin(), "tail", Bundle({}, {"a": 3})))
    key = get_state_file_key(store, "tail")
    assert read_state_file(store.reopen(), "tail").attributes == {"a": 2}
    assert [name for name in store.location.list_keys() if "tail" in name] == [key]
    store.location.delete(key)
    assert list(find_auxiliary_faults(store)) == [f"{key} is missing"]
    with open_transaction(store.location) as transaction:
        store = transaction.commit(without_state_files(transaction.begin(), ["tail"]))
    assert read_state_file(store, "tail") is None


def test_rewritten_ranges_are_bounded_and_cover_every_rewrite():
    rng, ranges, last_revisions = np.random.default_rng(0), [], np.zeros(2000, int)
    for revision in range(1, 60):
        chunk_indices = np.unique(rng.integers(2000, size=rng.integers(1, 12)))
        ranges = add_rewritten_chunks(ranges, chunk_indices, revision)
        last_revisions[chunk_indices] = revision
        recorded_revisions = np.zeros_like(last_revisions)
        for start, stop, range_revision in ranges:
            recorded_revisions[start:stop] = range_revision
        assert len(ranges) <= MAX_REWRITTEN_RANGES
        assert (recorded_revisions >= last_revisions).all()
        np.testing.assert_array_equal(np.flatnonzero(recorded_revisions == revision), chunk_indices)
