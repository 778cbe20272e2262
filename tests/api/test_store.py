"""A store's columns support NumPy indexing, and read only the required chunks."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import patchfold as pf

ROWS = np.random.default_rng(0).normal(size=(1500, 3))


def embed_in_small_chunks(rows, directory, **keywords):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("patchfold.storage.store.array_layout._CHUNK_BYTES", 2048)
        return pf.embed(rows, directory / "store", **{"method": "pca", **keywords})


@pytest.fixture(scope="module")
def stored_columns(tmp_path_factory):
    table, cube = (
        embed_in_small_chunks(rows, tmp_path_factory.mktemp("store"))
        for rows in (ROWS, ROWS.reshape(50, 30, 3))
    )
    stored = table.embedding, table.novelty, cube.embedding
    return [(column, np.array(list(column))) for column in stored]


@settings(max_examples=300)
@given(st.data())
def test_indexing_matches_numpy(stored_columns, data):
    column, expected = data.draw(st.sampled_from(stored_columns))
    rows = st.lists(st.integers(-len(expected), len(expected) - 1), max_size=5)
    index = data.draw(
        arrays.basic_indices(expected.shape, allow_newaxis=True)
        | arrays.integer_array_indices(expected.shape)
        | rows
        | st.tuples(rows, st.just(...))
        | st.tuples(st.just(...), st.just([1, 0]))
        | st.tuples(st.slices(len(expected)), *[st.just([1, 0])] * (expected.ndim - 1))
        | st.integers(1, expected.ndim).map(lambda ndim: expected[(..., *[0] * (expected.ndim - ndim))] > 0.5)
    )
    np.testing.assert_array_equal(column[index], expected[index], strict=True)


@pytest.mark.parametrize("index", [1500, [0, -1501], [0.5], np.ones(3, bool), (0, 2), (..., 0, 0, 0)])
def test_invalid_index_raises_index_error(stored_columns, index):
    with pytest.raises(IndexError):
        stored_columns[0][0][index]


def test_indexing_reads_only_selected_chunks(tmp_path):
    store = embed_in_small_chunks(ROWS, tmp_path)
    expected = store.embedding[:]
    for chunk in (1, 2, 3, 4):
        Path(store.path, f"embedding/c/{chunk}/0").unlink()
    for index in ([3, 7, -1], np.arange(1500) < 9, slice(None, None, -1400), (slice(9), ..., 0)):
        np.testing.assert_array_equal(store.embedding[index], expected[index])
    assert store.embedding.nbytes == expected.nbytes


def test_selecting_one_component_bounds_memory(tmp_path):
    column = embed_in_small_chunks(
        np.random.default_rng(0).normal(size=(20_000, 16)), tmp_path, n_components=16
    ).embedding
    tracemalloc.start()
    column[..., 0]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < column.nbytes / 4


def test_store_supports_membership_and_iteration(tmp_path):
    store = embed_in_small_chunks(ROWS, tmp_path, y=np.arange(1500) % 2)
    assert [name in store for name in ("label", "novelty", "group", "tag", 3)] == [True] * 3 + [False] * 2
    assert {"embedding", "label"} < set(store)


def test_omitted_setting_defaults_to_recorded_value(tmp_path):
    recorded = embed_in_small_chunks(ROWS, tmp_path, scale="center", random_state=4).info()["settings"]
    assert embed_in_small_chunks(ROWS, tmp_path).info()["settings"] == recorded
    with pytest.raises(pf.PatchfoldError, match=r"run: random_state was 4 and is now 0\."):
        embed_in_small_chunks(ROWS, tmp_path, random_state=0)
    assert embed_in_small_chunks(ROWS, tmp_path, overwrite=True).info()["settings"]["random_state"] == 0
