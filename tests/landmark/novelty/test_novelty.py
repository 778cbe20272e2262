"""Calibration of the novelty score under sorted, autocorrelated and contaminated training rows."""

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

from patchfold.landmark.fit import fit_rows
from patchfold.landmark.model import Model
from patchfold.landmark.settings import Settings
from tests.pipeline.streams.helpers import INNER_ROWS, INNER_TRUTH, OUTER_ROWS, compute_novel_fraction


def fit_pca_model(rows, **settings):
    return fit_rows(rows, Settings(method="pca", **settings))


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.mark.parametrize(
    ("n_rows", "settings"),
    [(1500, {}), (1500, {"n_landmarks": 100}), (1500, {"pca": 5}), (8000, {}), (8000, {"pca": 5})],
)
def test_false_alarm_rate_is_about_one_percent(n_rows, settings):
    assert (
        0.003
        < compute_novel_fraction(
            fit_pca_model(draw_normal(n_rows, 40), **settings), draw_normal(8000, 40, seed=1)
        )
        < 0.025
    )


@pytest.mark.parametrize("n_rows", [1200, 5000])
@pytest.mark.parametrize("column", [0, 1])
def test_sorted_input_preserves_threshold(n_rows, column):
    model = fit_pca_model(INNER_ROWS[np.argsort(INNER_TRUTH[:n_rows, column])])
    assert 0.002 < compute_novel_fraction(model, INNER_ROWS[5000:]) < 0.03
    assert compute_novel_fraction(model, OUTER_ROWS) > 0.95


def test_small_contiguous_class_does_not_inflate_threshold():
    rows = np.vstack([draw_normal(1500, 4), draw_normal(60, 4, seed=1) + 40])
    assert compute_novel_fraction(fit_pca_model(rows, scale="none"), draw_normal(500, 4, seed=2) + 5) > 0.95


@pytest.mark.parametrize(("n_rows", "correlation_time"), [(2000, 20), (12000, 60)])
def test_autocorrelated_rows_have_low_false_alarm_rate(n_rows, correlation_time):
    series = lfilter([1], [1, -np.exp(-1 / correlation_time)], draw_normal(n_rows + 20000, 10), axis=0)
    past, future = series[:n_rows], series[n_rows:]
    assert compute_novel_fraction(fit_pca_model(past), future) < 0.04
    shuffled = np.random.default_rng(0).permutation(past)  # which hides the order, as a random hold-out does
    assert compute_novel_fraction(fit_pca_model(shuffled), future) > 0.25


def test_random_walk_with_noise_columns_is_not_classified_as_sorted():
    series = np.c_[draw_normal(2000, 2), draw_normal(2000, 6, seed=1).cumsum(axis=0)]
    assert (
        fit_pca_model(series).novelty_scale.thresholds[0]
        > 2 * fit_pca_model(series[np.argsort(draw_normal(2000))]).novelty_scale.thresholds[0]
    )


def test_novelty_is_zero_for_training_rows_and_high_for_scaled_rows():
    model = fit_pca_model(INNER_ROWS[:600])
    assert model.novelty(INNER_ROWS[:600]).max() == 0
    assert model.novelty(10 * INNER_ROWS[:600]).min() > 10


def make_correlated_sensors(n_rows, seed):
    rows = draw_normal(n_rows, 20, seed=seed)
    rows[:, 1] = rows[:, 0] + 0.02 * rows[:, 1]
    return rows


def test_broken_correlation_is_novel_regardless_of_batching():
    model, healthy, faulty = (
        fit_pca_model(make_correlated_sensors(1000, 0)),
        make_correlated_sensors(1000, 1),
        make_correlated_sensors(1000, 2),
    )
    faulty[:, 1] += 0.8  # well within that sensor's own range
    scores = model.novelty(np.vstack([healthy, faulty]))
    assert compute_novel_fraction(model, healthy) < 0.03
    assert roc_auc_score(np.repeat([0, 1], 1000), scores) > 0.99
    restored = Model.from_state(*model.to_state())
    np.testing.assert_array_equal(restored.novelty(faulty[6::-1]), scores[1000:1007][::-1])


def make_sensor_rows(n_rows, seed, n_features=5, shift=0.0):
    """Return readings with two degrees of freedom, with column 2 shifted by `shift` standard deviations."""
    state = np.random.default_rng(seed).random((n_rows, 2))
    rows = np.c_[state, state.prod(axis=1)] @ draw_normal(3, n_features, seed=9) + 0.01 * draw_normal(
        n_rows, n_features, seed=seed
    )
    rows[:, 2] += shift * rows[:, 2].std()
    return rows


def add_spikes(rows, magnitude):
    is_spike = np.random.default_rng(5).random(rows.shape) < 0.003
    return rows + is_spike * magnitude * rows.std(axis=0) * np.sign(draw_normal(*rows.shape, seed=6))


@pytest.mark.parametrize(
    ("n_rows", "n_features", "magnitude"),
    [(6000, 5, 100), (6000, 5, 2), (1500, 5, 100), (6000, 50, 100), (1500, 50, 10)],
)
def test_training_spikes_do_not_reduce_sensitivity(n_rows, n_features, magnitude):
    rows = make_sensor_rows(n_rows, 0, n_features)
    clean, contaminated = fit_pca_model(rows), fit_pca_model(add_spikes(rows, magnitude))
    for shift in (1, 10):
        shifted_rows = make_sensor_rows(1000, 1, n_features, shift)
        assert (
            compute_novel_fraction(contaminated, shifted_rows)
            >= 0.9 * compute_novel_fraction(clean, shifted_rows)
            > 0.4
        )
    assert compute_novel_fraction(contaminated, make_sensor_rows(3000, 2, n_features)) < 0.03


def test_rare_training_flags_do_not_reduce_sensitivity():
    def add_flag_columns(rows):
        return np.c_[rows, np.random.default_rng(len(rows)).random((len(rows), 40)) < 0.001]

    assert (
        compute_novel_fraction(
            fit_pca_model(add_flag_columns(make_sensor_rows(6000, 0))),
            add_flag_columns(make_sensor_rows(1000, 1, shift=1)),
        )
        > 0.9
    )


@pytest.mark.parametrize(
    "draw_rows",
    [
        lambda rng: rng.lognormal(size=(6000, 20)),
        lambda rng: rng.standard_t(3, size=(6000, 6)),
        lambda rng: rng.normal(size=(6000, 30)) * rng.choice([1, 5], (6000, 1), p=[0.9, 0.1]),
        lambda rng: rng.normal(size=(6000, 3)) * rng.choice([1, 5], (6000, 1), p=[0.9, 0.1]),
    ],
)
def test_heavy_tails_have_low_false_alarm_rate(draw_rows):
    rows = draw_rows(np.random.default_rng(0))
    assert compute_novel_fraction(fit_pca_model(rows[:3000]), rows[3000:]) < 0.03


@pytest.mark.parametrize("scale", ["auto", "standard"])
def test_held_out_sparse_counts_have_low_false_alarm_rate(scale):
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-4, 2, 1200) * rng.lognormal(0, 0.5, (4, 1200))
    counts = rng.poisson(rates[rng.integers(4, size=1200)] * rng.lognormal(0, 0.3, (1200, 1)))
    assert (
        np.mean(counts[600:, counts[:600].max(axis=0) == 0].any(axis=1)) > 0.05
    )  # genes that are absent from the training rows
    assert compute_novel_fraction(fit_pca_model(counts[:600], scale=scale), counts[600:]) < 0.03


def test_multilevel_flags_training_outliers_but_not_repeated_rows():
    rows = np.vstack(
        [
            draw_normal(1000, 10) + 6 * np.eye(10)[np.arange(1000) % 4],
            np.full((1, 10), 9),
            np.tile(draw_normal(10) - 8, (50, 1)),
        ]
    )
    model = fit_rows(rows, Settings(method="multilevel"))
    novelty = model.novelty(rows)
    assert novelty[1000] > 3 and novelty[1001:].max() == 0 and 0 < np.mean(novelty[:1000] > 1) < 0.02


@pytest.mark.parametrize("correlation_time", [1, 20])
def test_multilevel_has_low_false_alarm_rate_on_time_series(correlation_time):
    series = lfilter([1], [1, -np.exp(-1 / correlation_time)], draw_normal(16000, 10), axis=0)
    assert (
        0.001
        < compute_novel_fraction(fit_rows(series[:6000], Settings(method="multilevel")), series[6000:])
        < 0.04
    )


def test_rows_sorted_by_class_preserve_threshold():
    rows, digits = load_digits(return_X_y=True)
    training_indices = np.random.default_rng(0).permutation(np.flatnonzero(digits > 0))
    sorted_model, shuffled_model = (
        fit_pca_model(rows[training_indices[np.argsort(digits[training_indices], kind="stable")]]),
        fit_pca_model(rows[training_indices]),
    )
    assert (
        compute_novel_fraction(sorted_model, rows[digits == 0])
        > 0.9 * compute_novel_fraction(shuffled_model, rows[digits == 0])
        > 0.4
    )
