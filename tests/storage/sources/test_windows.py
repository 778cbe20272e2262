"""Sliding windows against a plain per-series implementation."""

import pickle
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from patchfold.errors import PatchfoldError, UsageError
from patchfold.storage.sources import ReadOptions, open_source, windows
from patchfold.storage.sources.windows import (
    WindowedSource,
    WindowTails,
    get_sample_features,
    get_sample_options,
    open_windows,
)


def build_reference_windows(values, series_ids, window, stride):
    """Return the windows of `values`, and the index of each window's last row."""
    history, rows, last_indices = defaultdict(list), [], []
    for index, series_id in enumerate(series_ids):
        history[series_id].append(values[index])
        offset = len(history[series_id]) - window
        if offset >= 0 and offset % stride == 0:
            rows.append(np.array(history[series_id][-window:]).T.ravel())
            last_indices.append(index)
    return np.reshape(rows, (-1, values.shape[1] * window)), last_indices


def open_samples(values, series_ids, start, stop):
    table = pa.table({"a": values[:, 0], "b": values[:, 1], "unit": series_ids, "step": range(len(values))})
    return open_source(table[start:stop], ReadOptions(columns=("a", "b")))


@pytest.mark.parametrize("seed", range(40))
def test_any_split_and_read_range_matches_reference(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(windows, "_MAX_BLOCK_ROWS", int(rng.choice([7, 1000])))
    row_count, window, stride = (int(rng.integers(1, limit)) for limit in (300, 9, 12))
    series_count = int(rng.choice([1, 3, 20]))
    values, series_ids = rng.normal(size=(row_count, 2)), rng.integers(series_count, size=row_count)
    options = ReadOptions(window=window, stride=stride, series="unit" if series_count > 1 else None)
    expected, last_indices = build_reference_windows(values, series_ids, window, stride)
    tails, blocks, steps = None, [], []
    for start, stop in pairwise(sorted({0, row_count, *rng.integers(row_count, size=seed % 8).tolist()})):
        samples = open_samples(values, series_ids, start, stop)
        source = WindowedSource(samples, options, tails or WindowTails.create_empty(samples))
        source = pickle.loads(pickle.dumps(source))
        for bounds in pairwise(sorted([0, source.n_rows, *rng.integers(source.n_rows + 1, size=3)])):
            blocks.append(source.read(*bounds))
            steps += source.read_metadata_columns(*bounds)["step"].tolist()
        tails = source.compute_tails()
    np.testing.assert_array_equal(np.vstack(blocks), expected)
    assert steps == last_indices
    assert tails.sample_counts.sum() == row_count


def test_feature_names_round_trip():
    samples = open_samples(np.ones((5, 2)), [0] * 5, 0, 5)
    source = open_windows(samples, ReadOptions(window=2))
    assert source.feature_names == ("a@-1", "a@0", "b@-1", "b@0")
    assert get_sample_features(source.feature_names, source.n_features, 2) == (("a", "b"), 2)


def test_windows_of_a_long_signal_are_not_materialized():
    signal = np.broadcast_to(np.float32(1), (10**9, 1))
    source = open_windows(open_source(signal), ReadOptions(window=1000, stride=3))
    assert source.n_rows == (10**9 - 1000) // 3 + 1
    assert source.read(source.n_rows - 2, source.n_rows).shape == (2, 1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "`window` must be a positive integer"),
        ({"window": 4, "stride": 1.5}, "`stride` must be a positive integer"),
        ({"stride": 2}, "Pass `window` too"),
        ({"series": "unit"}, "Pass `window` too"),
        ({"window": 4, "primary_key": ("id",)}, "`primary_key` cannot be combined"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        get_sample_options(ReadOptions(**options))


def test_cube_and_short_input_are_rejected():
    with pytest.raises(UsageError, match="is a cube"):
        open_windows(open_source(np.ones((4, 5, 3))), ReadOptions(window=2))
    with pytest.raises(PatchfoldError, match="longest series of the input has 4"):
        open_windows(open_source(np.ones((4, 3))), ReadOptions(window=5))
