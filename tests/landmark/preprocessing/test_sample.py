"""Scan statistics: column moments and the row sample."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchfold.landmark.preprocessing.fit_scaling import Preprocessing, fit_scaling
from patchfold.landmark.preprocessing.sample import Sample, ScanOptions, draw_sample

SCATTER_OPTIONS = ScanOptions(needs_scatter=True)


@given(st.integers(0, 2**16), st.lists(st.integers(0, 500), max_size=6), st.sampled_from([0, 1e8]))
def test_scaling_and_sample_are_independent_of_split(seed, split_indices, offset):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(500, 4)) * [1, 10, 0.01, 3] + offset
    rows[rng.random(500) < 0.1] = np.nan
    if seed % 2:
        rows[rng.random(500) < 0.1, 1], rows[:20, 2] = np.nan, np.inf
    offsets = [0, *sorted(split_indices), 500]
    unsplit = Sample.from_block(rows, 0, 0.3, SCATTER_OPTIONS)
    merged = Sample.merge(
        [Sample.from_block(rows[a:b], a, 0.3, SCATTER_OPTIONS) for a, b in pairwise(offsets)]
    )
    valid = np.ma.masked_invalid(rows[np.isfinite(rows).any(axis=1)] - offset)
    assert (merged.n_rows, merged.n_valid) == (500, len(valid))
    np.testing.assert_array_equal(merged.rows, rows[unsplit.row_numbers])
    np.testing.assert_array_equal(merged.extremes - offset, [valid.min(axis=0), valid.max(axis=0)])
    np.testing.assert_array_equal(merged.repeats, [np.sum(rows == end, axis=0) for end in merged.extremes])
    if seed % 2:
        assert merged.scatter is None
    else:
        np.testing.assert_allclose(merged.scatter / (len(valid) - 1), np.cov(valid.T), rtol=1e-7, atol=1e-12)
    expected, actual = (fit_scaling(sample, Preprocessing("standard")) for sample in (unsplit, merged))
    np.testing.assert_array_equal(expected.shift, actual.shift)
    np.testing.assert_array_equal(expected.factor, actual.factor)
    np.testing.assert_allclose(1 / expected.factor, valid.std(axis=0), rtol=1e-6)
    np.testing.assert_allclose(expected.shift - offset, valid.mean(axis=0), atol=1e-6)


def test_sample_is_uniform_and_depends_on_seed():
    rows = np.zeros((200_000, 1), np.float32)
    first, second = (Sample.from_block(rows, 0, 0.1, ScanOptions(seed)).row_numbers for seed in (0, 1))
    assert np.bincount(first // 20_000) == pytest.approx([2000] * 10, rel=0.08)
    assert np.bincount(first % 8) == pytest.approx([2500] * 8, rel=0.08)
    assert len(np.intersect1d(first, second)) == pytest.approx(2000, rel=0.1)


def test_rare_valid_rows_are_all_sampled():
    options = ScanOptions()
    rows = np.full((20 * options.compute_sample_size(2), 2), np.nan, np.float32)
    rows[:300] = 1
    assert (
        len(
            draw_sample(
                lambda fraction: Sample.from_block(rows, 0, fraction, options), *rows.shape, options
            ).rows
        )
        == 300
    )
