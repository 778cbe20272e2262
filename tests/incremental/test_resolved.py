"""Resolved anomalies are distinguished from continuing ones, in rows that are in time order."""

from dataclasses import replace

import numpy as np
import pytest

from patchfold.incremental.priority_sample import PrioritySample
from patchfold.incremental.resolved import find_resolved_rows, keep_rows_novel
from tests.landmark.novelty.test_novelty import add_spikes, draw_normal, fit_pca_model


def draw_readings(n_rows, seed, n_features=8):
    noise = draw_normal(n_rows, n_features, seed=seed + 100)
    return draw_normal(n_rows, 3, seed=seed) @ draw_normal(3, n_features, seed=50) + 0.3 * noise


@pytest.fixture(scope="module")
def model():
    return fit_pca_model(draw_readings(3000, 0))


def find_resolved(model, rows):
    sample = PrioritySample.from_block(rows, model.novelty(rows), 0)
    return find_resolved_rows(model, sample, len(rows), lambda: sample.numbers)


@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("offset", [4, 15])
@pytest.mark.parametrize(("fault_rows", "gap_rows"), [(30, 500), (1000, 0), (5000, 1000)])
def test_ended_fault_is_resolved_and_current_mode_is_not(model, seed, offset, fault_rows, gap_rows):
    rows = draw_readings(fault_rows + gap_rows + 1000, seed)
    rows[:fault_rows, 1] += offset
    rows[-1000:, 5] -= offset
    observed_rows = add_spikes(rows.copy(), 100) if seed == 3 else rows
    is_resolved = find_resolved(model, observed_rows)
    is_fault = (np.arange(len(rows)) < fault_rows) & (model.novelty(rows) > 1)
    assert is_resolved[is_fault & (observed_rows == rows).all(axis=1)].mean() > 0.95
    assert is_resolved[-1000:].mean() < 0.01


def test_ended_oscillation_is_resolved_although_it_touches_the_current_drift(model):
    rows = draw_readings(3000, 1)
    rows[:1000, [1, 5]] += 3 * draw_normal(1000, 2, seed=7)
    rows[2000:, 5] += np.linspace(0, 60, 1000)
    is_resolved, is_novel = find_resolved(model, rows), model.novelty(rows) > 1
    assert is_resolved[:1000][is_novel[:1000]].mean() > 0.9 and not is_resolved[2000:].any()


def test_resolved_rows_stay_novel_next_to_a_landmark_with_a_large_threshold(model):
    thresholds = model.novelty_scale.thresholds.copy()
    thresholds[1:] *= 20
    widened_model = replace(model, novelty_scale=replace(model.novelty_scale, thresholds=thresholds))
    rows = model.landmarks[1] + 2 * np.eye(8)[1] + 0.01 * draw_normal(50, 8)
    assert model.novelty(rows).min() > 1 > widened_model.novelty(rows).max()
    assert np.mean(keep_rows_novel(widened_model, rows, draw_readings(100, 1)).novelty(rows) > 1) > 0.9


def test_fault_in_many_features_is_resolved():
    rows = draw_readings(3000, 1, 100)
    rows[:1000, :10] += 10
    rows[2000:, 50:60] += 10
    is_resolved = find_resolved(fit_pca_model(draw_readings(2000, 0, 100)), rows)
    assert is_resolved[:1000].all() and not is_resolved[2000:].any()


@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("distance", [20, 300])
def test_trail_of_continuing_drift_is_not_resolved(model, seed, distance):
    rows = draw_readings(6000, seed)
    rows[:, 1] += np.linspace(0, distance, 6000)
    assert find_resolved(model, rows).mean() < 0.01


def test_recurring_mode_is_resolved_only_after_its_period(model):
    rows = draw_readings(6000, 1)
    is_night = (np.arange(6000) % 1000 < 300) & (np.arange(6000) < 3000)
    rows[is_night, 1] += 15
    assert not find_resolved(model, rows[:3000]).any()
    assert find_resolved(model, rows)[is_night].all()


def test_rare_continuing_class_is_not_resolved(model):
    rows = draw_readings(6000, 1)
    rows[np.random.default_rng(0).random(6000) < 0.02, 1] += 15
    assert not find_resolved(model, rows).any()
