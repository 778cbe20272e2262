"""The drift report of a batch: new clusters, outages, feature attribution and change points."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from sklearn.datasets import load_digits

from patchfold.monitoring import batch_report
from patchfold.monitoring.batch_monitor import compute_block_statistics, find_new_clusters
from patchfold.monitoring.batch_statistics import BatchStatistics
from tests.landmark.novelty.test_novelty import (
    add_spikes,
    draw_normal,
    fit_pca_model,
    make_correlated_sensors,
    make_sensor_rows,
)


def monitor_batch(model, rows, split_indices=(), **report_options):
    """Return the new-cluster mask and the report of `rows`, processed in blocks split at `split_indices`."""
    novelty, read_rows = model.novelty(rows), lambda start, stop: rows[start:stop]
    clusters = find_new_clusters(model, read_rows, len(rows)) if split_indices else None
    is_member, parts = zip(
        *(
            compute_block_statistics(model, rows[start:stop], novelty[start:stop], start, len(rows), clusters)
            for start, stop in pairwise([0, *split_indices, len(rows)])
        ),
        strict=True,
    )
    return np.concatenate(is_member), batch_report.build_batch_report(
        BatchStatistics.merge(parts), model, read_rows, **report_options
    )


def build_batch_report(model, rows, **report_options):
    return monitor_batch(model, rows, **report_options)[1]


@pytest.fixture(scope="module")
def sensor_model():
    return fit_pca_model(make_sensor_rows(4000, 0, n_features=8))


@pytest.mark.parametrize("options", [{}, {"pca": 4}])
def test_report_distinguishes_drift_from_outliers_and_names_feature(options):
    model, batch = (
        fit_pca_model(np.c_[draw_normal(2000, 8), np.full(2000, 14.62)], **options),
        draw_normal(1000, 9, seed=1),
    )
    batch[:, 8] = 14.62
    baseline_report = build_batch_report(model, batch)
    assert (baseline_report["verdict"], baseline_report["features"], baseline_report["since"]) == (
        "usual",
        {},
        None,
    )
    assert baseline_report["median_novelty"] == pytest.approx(np.median(model.novelty(batch)), abs=1e-4)
    for row_count, column, change, verdict in [
        (3, 5, 30, "outliers"),
        (1000, 2, -6, "drift"),
        (1000, 8, 1, "drift"),
    ]:
        changed = batch.copy()
        changed[:row_count, column] += change
        result = build_batch_report(model, changed)
        assert (result["verdict"], next(iter(result["features"]))) == (verdict, str(column))
        assert result["shifts"][str(column)] == pytest.approx(4 if column == 8 else change, rel=0.15)


def test_attribution_ignores_rare_values_in_constant_columns():
    model, batch = (
        fit_pca_model(np.c_[draw_normal(2000, 8), np.zeros((2000, 30))]),
        draw_normal(1000, 38, seed=1),
    )
    batch[:, 8:] = batch[:, 8:] > 2.2
    batch[:, [1, 6]] += [3, -5]
    assert list(build_batch_report(model, batch)["features"]) == ["6", "1"]


def test_attribution_finds_broken_correlation_without_shift():
    faulty = make_correlated_sensors(1000, 2)
    faulty[:, 1] = faulty[::-1, 1]
    assert set(build_batch_report(fit_pca_model(make_correlated_sensors(1000, 0)), faulty)["features"]) == {
        "0",
        "1",
    }


def test_baseline_spikes_neither_alarm_nor_mask_shift():
    model = fit_pca_model(add_spikes(make_sensor_rows(4000, 0, n_features=12), 100))
    assert (
        build_batch_report(model, add_spikes(make_sensor_rows(2000, 1, n_features=12), 100))["verdict"]
        == "usual"
    )
    assert list(
        build_batch_report(model, add_spikes(make_sensor_rows(2000, 1, n_features=12, shift=2), 100))[
            "features"
        ]
    ) == ["2"]


@pytest.mark.parametrize(("n_rows", "change_index"), [(300, 0), (300, 211), (2000, 1900), (60_000, 41_237)])
def test_persistent_change_reports_exact_change_point(sensor_model, n_rows, change_index):
    batch = make_sensor_rows(n_rows, 1, n_features=8)
    batch[change_index:, 2] -= 3 * batch[:, 2].std()
    result = build_batch_report(sensor_model, batch, start=5000, time_at=lambda row: f"t{row}")
    assert result["since"] == {"row": 5000 + change_index, "time": f"t{change_index}"}
    assert list(result["shifts"]) == ["2"] and result["shifts"]["2"] < -2
    trace = result["traces"]["2"]
    assert trace["values"][-1] < trace["band"][0] and (
        not change_index or trace["band"][0] < trace["values"][0]
    )
    next_report = build_batch_report(sensor_model, batch[change_index:], start=5000 + n_rows, previous=result)
    assert next_report["since"] == result["since"]


def test_transient_change_has_no_change_point(sensor_model):
    batch = make_sensor_rows(1000, 1, n_features=8)
    batch[300:900, 2] += 3 * batch[:, 2].std()
    result = build_batch_report(sensor_model, batch)
    assert (result["verdict"], result["since"], list(result["features"])) == ("drift", None, ["2"])


@pytest.mark.parametrize("kind", ["dead", "frozen"])
@pytest.mark.parametrize("shift", [0, 2])
def test_outage_is_reported_with_shifts_of_other_features(sensor_model, kind, shift):
    batch = make_sensor_rows(1000, 1, n_features=8)
    batch[400:, 5] = np.nan if kind == "dead" else batch[400, 5]
    batch[400:, 2] += shift * batch[:, 2].std()
    result = build_batch_report(sensor_model, batch)
    assert (result["verdict"], result["outage"], result["since"]["row"]) == ("outage", {"5": kind}, 400)
    assert list(result["features"]) == ["2"] * bool(shift)
    assert result["alarm_fraction"] == pytest.approx(0.6, abs=0.02)


def test_all_missing_batch_is_outage(sensor_model):
    result = build_batch_report(sensor_model, np.full((50, 8), np.nan))
    assert (result["verdict"], result["alarm_fraction"], len(result["outage"])) == ("outage", 1, 8)


def test_few_missing_sparse_columns_are_not_outage():
    counts = np.random.default_rng(0).poisson(0.3, (600, 400)).astype(float)
    counts[400:, :8] = np.nan
    assert build_batch_report(fit_pca_model(counts[:400]), counts[400:])["outage"] == {}


def test_expected_constant_runs_are_not_outage():
    def make_readings(n_rows, seed):
        rows = draw_normal(n_rows, 6, seed=seed)
        rows[:, 0] = np.repeat(rows[::60, 0], 60)  # read once an hour
        rows[:, 1] = np.round(rows[:, 1])  # categorical
        rows[:, 2] = np.maximum(rows[:, 2], 0)  # a pump, at times off
        rows[draw_normal(n_rows, seed=seed + 9) > 2, 3] = np.nan
        return rows

    model, batch = fit_pca_model(make_readings(6000, 0)), make_readings(600, 1)
    batch[:, 1:3] = 1, 0
    assert build_batch_report(model, batch)["outage"] == {}
    batch[:, 0] = batch[0, 0]
    assert build_batch_report(model, batch)["outage"] == {"0": "frozen"}


@pytest.fixture(scope="module")
def topic_model_and_sampler():
    """A model of 20 topics with similar within-topic and between-topic distances, and a sampler of rows."""
    centroids = 0.75 * draw_normal(21, 60, seed=7)

    def draw_rows(topic_indices, seed):
        return (
            centroids[topic_indices]
            + draw_normal(len(topic_indices), 60, seed=seed) * np.where(topic_indices == 20, 0.75, 1)[:, None]
        )

    return fit_pca_model(draw_rows(np.arange(8000) % 20, 0)), draw_rows


@pytest.mark.parametrize("n_rows", [200, 1500, 20_000])
def test_new_cluster_is_detected_at_low_novelty(topic_model_and_sampler, n_rows):
    model, draw_rows = topic_model_and_sampler
    topic_indices = np.minimum(np.random.default_rng(0).integers(24, size=n_rows), 20)
    rows, is_new = draw_rows(topic_indices, 1), topic_indices == 20
    is_member, result = monitor_batch(model, rows)
    assert np.mean(model.novelty(rows[is_new]) > 1) < 0.1
    assert is_member[is_new].mean() > 0.9 and is_member[~is_new].mean() < 0.03
    assert result["new_group_rows"] == is_member.sum() and result["novel_fraction"] >= is_member.mean()


def test_autocorrelated_fit_detects_cluster_in_shuffled_batch(topic_model_and_sampler):
    draw_rows, topic_indices = (
        topic_model_and_sampler[1],
        np.minimum(np.random.default_rng(0).integers(24, size=1500), 20),
    )
    model = fit_pca_model(draw_rows(np.arange(8000) // 40 % 20, 0))
    assert (
        model.novelty_scale.theiler_window
        and monitor_batch(model, draw_rows(topic_indices, 1))[0][topic_indices == 20].mean() > 0.9
    )


def test_new_cluster_is_detected_in_round_robin_rows(topic_model_and_sampler):
    model, draw_rows = topic_model_and_sampler
    for n_rows in (200, 4264):
        topic_indices = np.array([0, 1, 2, 20])[np.arange(n_rows) % 4]
        assert monitor_batch(model, draw_rows(topic_indices, 1))[0][topic_indices == 20].mean() > 0.9


def test_known_classes_are_not_new_clusters(topic_model_and_sampler):
    model, draw_rows = topic_model_and_sampler
    for topic_indices in (np.arange(1500) % 20, np.full(1000, 3), np.arange(100) % 2, np.arange(5) % 20):
        assert not monitor_batch(model, draw_rows(topic_indices, 1))[0].any()
    assert not monitor_batch(model, np.repeat(draw_rows(np.arange(10), 1), 50, axis=0))[0].any()


@pytest.mark.parametrize("digit", [3, 8, 9])
def test_unseen_digit_raises_alarm(digit):
    rows, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(rows))
    training_indices, batch_indices = order[:1200], order[1200:]
    model = fit_pca_model(rows[training_indices[digits[training_indices] != digit]])
    is_member, result = monitor_batch(model, rows[batch_indices])
    assert (
        is_member[digits[batch_indices] == digit].mean() > 0.5
        and is_member[digits[batch_indices] != digit].mean() < 0.02
    )
    assert (result["verdict"], build_batch_report(model, rows[digits == digit])["verdict"]) == (
        "outliers",
        "drift",
    )


@pytest.mark.parametrize("noise", [0, 3])
def test_autocorrelated_batch_is_not_new_cluster(noise):
    series = lfilter([1], [1, -0.98], draw_normal(14000, 10), axis=0) + noise * draw_normal(14000, 10, seed=1)
    model = fit_pca_model(series[:8000])
    assert not any(monitor_batch(model, day)[0].any() for day in np.split(series[8000:], 4))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sets(st.integers(1, 11_999), min_size=1, max_size=4))
def test_report_is_independent_of_block_boundaries(sensor_model, split_indices):
    batch = add_spikes(make_sensor_rows(12_000, 1, n_features=8), 50)
    batch[7000:, 2] += 1
    (is_member, result), (blockwise_is_member, blockwise_result) = (
        monitor_batch(sensor_model, batch),
        monitor_batch(sensor_model, batch, sorted(split_indices)),
    )
    assert result == blockwise_result and np.array_equal(is_member, blockwise_is_member)


def test_variance_change_has_no_shift_and_a_wide_trace():
    batch = draw_normal(1440, 4, seed=1)
    batch[500:, 2] *= 10
    result = build_batch_report(fit_pca_model(draw_normal(3000, 4)), batch)
    change, trace = result["changes"]["2"], result["traces"]["2"]
    assert (list(result["features"]), change["kind"], change["ongoing"]) == (["2"], "variance", True)
    assert abs(result["shifts"]["2"]) < 1 and change["row"] == pytest.approx(500, abs=5)
    assert trace["min"][-1] < -10 and trace["max"][-1] > 10 and trace["max"][0] < 4
    assert max(trace["max"]) == pytest.approx(batch[:, 2].max())


@pytest.mark.parametrize("n_rows", [1000, 50_000])
@pytest.mark.parametrize("seed", range(3))
def test_changes_report_onset_and_kind_per_feature(sensor_model, n_rows, seed):
    batch = make_sensor_rows(n_rows, seed + 1, n_features=8)
    onsets = np.random.default_rng(seed).integers(n_rows // 10, 6 * n_rows // 10, 3).tolist()
    batch[onsets[0] :, 2] += 8 * batch[:, 2].std()
    batch[onsets[1] :, 5] = np.nan
    batch[onsets[2] :, 6] = np.median(batch[:, 6])
    result = build_batch_report(sensor_model, batch, start=100, time_at=lambda row: f"t{row}")
    expected = {
        name: {"kind": kind, "row": 100 + row, "time": f"t{row}", "ongoing": True}
        for name, kind, row in zip("256", ("level", "missing", "stuck"), onsets, strict=True)
    }
    assert result["changes"] == expected and result["shifts"]["2"] == pytest.approx(8, rel=0.2)
    next_report = build_batch_report(sensor_model, batch[-300:], start=100 + n_rows, previous=result)
    assert next_report["changes"] == expected


def test_transient_change_has_onset_and_is_not_ongoing(sensor_model):
    batch = make_sensor_rows(1000, 1, n_features=8)
    batch[300:700, 2] += 8 * batch[:, 2].std()
    expected = {"2": {"kind": "level", "row": 300, "time": None, "ongoing": False}}
    assert build_batch_report(sensor_model, batch)["changes"] == expected


def test_onset_persists_across_small_batches(sensor_model):
    rows, report = make_sensor_rows(100, 1, n_features=8), None
    rows[23:, 2] += 8 * rows[:, 2].std()
    for start in range(0, 100, 5):
        report = build_batch_report(sensor_model, rows[start : start + 5], start=start, previous=report)
    assert report["changes"]["2"] == {"kind": "level", "row": 23, "time": None, "ongoing": True}


@pytest.mark.parametrize("missing_value", [np.nan, -999])
@pytest.mark.parametrize("missing_rate", [0.05, 0.35, 0.6])
def test_outage_is_tested_against_fitted_missing_rate(missing_rate, missing_value):
    def make_readings(n_rows, seed):
        rows = draw_normal(n_rows, 4, seed=seed)
        rows[np.random.default_rng(seed + 1000).random(n_rows) < missing_rate, 3] = missing_value
        return rows

    model = fit_pca_model(make_readings(3000, 0))
    for seed, n_rows in enumerate([1, 2, 3, 5, 10, 30, 500, 20_000] * 3, 1):
        assert build_batch_report(model, make_readings(n_rows, seed))["outage"] == {}
    batch = make_readings(1000, 99)
    batch[850:, 3] = missing_value
    result = build_batch_report(model, batch)
    assert result["outage"] == {"3": "dead"} and result["changes"]["3"]["row"] == pytest.approx(850, abs=10)


@pytest.mark.parametrize("batch_rows", [1, 4])
@pytest.mark.parametrize(("kind", "value"), [("dead", np.nan), ("frozen", 0.25)])
def test_outage_is_detected_across_small_batches(batch_rows, kind, value):
    rows = draw_normal(2200, 4)
    rows[np.random.default_rng(0).random(2200) < 0.2, 3] = np.nan
    rows[2100:, 3] = value
    model, reports = fit_pca_model(rows[:2000]), [None]
    for start in range(2000, 2200, batch_rows):
        reports.append(
            build_batch_report(model, rows[start : start + batch_rows], start=start, previous=reports[-1])
        )
    assert not any(report["outage"] for report in reports[1 : 1 + 100 // batch_rows])
    assert reports[-1]["outage"] == {"3": kind} and 2100 <= reports[-1]["changes"]["3"]["row"] < 2125


def test_new_missing_value_code_is_outage(sensor_model):
    batch = make_sensor_rows(900, 1, n_features=8)
    batch[::3, 2] = -999
    result = build_batch_report(sensor_model, batch)
    assert (result["outage"], result["changes"]["2"]["kind"]) == ({"2": "dead"}, "missing")
    batch[:, 2] = np.random.default_rng(0).integers(-1010, -990, 900)
    assert build_batch_report(sensor_model, batch)["verdict"] == "drift"


def test_new_code_shared_by_unlike_columns_is_outage():
    scales = 10.0 ** np.arange(4)
    model, batch = (
        fit_pca_model(scales * (20 + draw_normal(2000, 4))),
        scales * (20 + draw_normal(300, 4, seed=1)),
    )
    batch[200:, 1:] = -1
    assert build_batch_report(model, batch)["outage"] == dict.fromkeys("123", "dead")


def test_spike_in_mostly_missing_column_is_novel():
    rows = draw_normal(4000, 6)
    rows[np.arange(4000) % 20 > 0, 5] = np.nan
    model, batch = fit_pca_model(rows[:3000]), rows[3000:]
    assert build_batch_report(model, batch)["verdict"] == "usual"
    batch[:100, 5] += 50
    assert model.novelty(batch[:100:20]).min() > 2
    assert next(iter(build_batch_report(model, batch)["features"])) == "5"


def draw_counts(n_rows, seed, volume=1):
    """Return Poisson counts in 48 columns, whose rows have log-normal sizes around `volume`."""
    rates, rng = np.random.default_rng(0).gamma(0.8, 20, 48), np.random.default_rng(seed)
    return rng.poisson(volume * rng.lognormal(0, 0.3, (n_rows, 1)) * rates).astype(float)


def test_row_total_of_normalized_counts_is_monitored():
    model = fit_pca_model(draw_counts(3000, 1), normalize="counts")
    assert build_batch_report(model, draw_counts(500, 2))["verdict"] == "usual"
    for volume in (100, 0.05):
        result = build_batch_report(model, np.vstack([draw_counts(200, 3), draw_counts(300, 4, volume)]))
        assert (result["verdict"], list(result["features"])) == ("drift", ["(row total)"])
        assert result["changes"]["(row total)"] == {
            "kind": "level",
            "row": 200,
            "time": None,
            "ongoing": True,
        }
    batch = draw_counts(500, 5)
    batch[:, 7] += 50_000
    assert next(iter(build_batch_report(model, batch)["features"])) == "7"
