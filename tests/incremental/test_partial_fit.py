"""Pinned updates and refits of a model, and the priority sample of appended rows."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import subspace_angles
from scipy.spatial import KDTree
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

from patchfold import PatchfoldError
from patchfold.incremental.partial_fit import has_linear_mapper, partial_fit_rows
from patchfold.incremental.priority_sample import PrioritySample
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.model import Model
from patchfold.landmark.selection.quality import compute_knn_recall
from patchfold.landmark.settings import METHODS, Settings
from tests.datasets import compute_r2, make_swiss_roll
from tests.landmark.novelty.test_novelty import add_spikes, draw_normal, make_sensor_rows
from tests.monitoring.test_batch_monitor import draw_counts, monitor_batch
from tests.pipeline.streams.helpers import (
    INNER_ROWS,
    INNER_TRUTH,
    OUTER_ROWS,
    OUTER_TRUTH,
    compute_novel_fraction,
)


@pytest.fixture(scope="module")
def model():
    return fit_rows(INNER_ROWS[:5000], Settings())


def compute_combined_r2(old, new):
    embedding = np.vstack([old.transform(INNER_ROWS[:1000]), new.transform(OUTER_ROWS[-1000:])])
    return compute_r2(embedding, np.vstack([INNER_TRUTH[:1000], OUTER_TRUTH[-1000:]])).min()


@pytest.mark.parametrize("n_new", [200, 3000])
@pytest.mark.parametrize("settings", [{}, {"method": "ltsa"}, {"method": "ltsa", "out_of_sample": "kernel"}])
def test_pinned_update_recovers_swiss_roll_parameters(settings, n_new):
    old = fit_rows(INNER_ROWS[:4000], Settings(**settings))
    new, n_added, shift = partial_fit_rows(old, OUTER_ROWS[:n_new])
    assert compute_novel_fraction(old, OUTER_ROWS) > 0.9
    assert compute_novel_fraction(new, OUTER_ROWS[-1000:]) < 0.03
    assert compute_combined_r2(old, new) > 0.99
    assert (len(new.coordinates), shift) == (len(old.coordinates) + n_added, 0)
    np.testing.assert_array_equal(new.coordinates[: len(old.coordinates)], old.coordinates)
    interior_rows = INNER_ROWS[INNER_TRUTH[:, 0] < 50]
    np.testing.assert_allclose(new.transform(interior_rows), old.transform(interior_rows), atol=0.02)


def test_repeated_updates_do_not_distort_embedding(model):
    updated_model = model
    for batch_indices in np.array_split(np.argsort(OUTER_TRUTH[:3000, 0]), 6):
        updated_model = partial_fit_rows(updated_model, OUTER_ROWS[np.sort(batch_indices)]).model
    assert compute_combined_r2(model, updated_model) > 0.99


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("tsne", "umap")])
def test_updated_model_round_trips_for_method(name):
    labels = (INNER_TRUTH[:300, 1] > 5) if METHODS[name].is_supervised else None
    old = fit_rows(INNER_ROWS[:300], Settings(method=name), labels)
    for refit in (False, True):
        if has_linear_mapper(old) and not refit:
            with pytest.raises(PatchfoldError, match="`refit=True`"):
                partial_fit_rows(old, OUTER_ROWS[:150], refit)
            continue
        new = partial_fit_rows(old, OUTER_ROWS[:150], refit).model
        assert compute_novel_fraction(new, OUTER_ROWS[150:500]) < 0.05
        np.testing.assert_allclose(
            new.transform(new.landmarks), new.coordinates, atol=0.3 * new.coordinates.std()
        )
        restored = Model.from_state(*new.to_state())
        np.testing.assert_array_equal(restored.transform(OUTER_ROWS[:50]), new.transform(OUTER_ROWS[:50]))


def test_false_alarms_and_outliers_leave_model_unchanged(model):
    outliers = np.random.default_rng(0).uniform(-40, 40, (10, 3))
    assert (
        partial_fit_rows(model, np.vstack([INNER_ROWS[5000:], outliers, np.full((5, 3), np.nan)])).model
        is model
    )


def test_update_learns_rare_cluster_among_baseline_rows(model):
    cluster_rows = 40 + 0.2 * np.random.default_rng(0).standard_normal((60, 3))
    updated_model = partial_fit_rows(model, np.vstack([INNER_ROWS[5000:], cluster_rows[:20]])).model
    assert compute_novel_fraction(updated_model, cluster_rows[20:]) < 0.1


def test_repeated_row_adds_one_landmark(model):
    idle = np.zeros((50, 3))
    updated_model, n_added, _ = partial_fit_rows(model, idle)
    assert (n_added, compute_novel_fraction(model, idle), compute_novel_fraction(updated_model, idle)) == (
        1,
        1,
        0,
    )


def test_disconnected_component_preserves_shape_and_separation(model):
    updated_model = partial_fit_rows(model, INNER_ROWS[:1500] + 100).model
    component_embedding = updated_model.transform(INNER_ROWS[1500:2500] + 100)
    assert compute_r2(component_embedding, INNER_TRUTH[1500:2500]).min() > 0.99
    assert KDTree(model.coordinates).query(component_embedding)[0].min() > 0.5 * model.coordinates.std()
    assert updated_model.summary["connected_components"] == 2


def test_new_cluster_is_separable_in_refined_embedding():
    rows, digits = load_digits(return_X_y=True)
    old, zeros = fit_rows(rows[digits > 0], Settings(scale="center")), rows[digits == 0]
    assert old.fit_metadata["refined"]
    for refit in (False, True):
        new = partial_fit_rows(old, zeros[::2], refit).model
        training_embedding = np.vstack(
            [(new if refit else old).transform(rows[digits > 0]), new.transform(zeros[::2])]
        )
        classifier = KNeighborsClassifier().fit(
            training_embedding, np.append(digits[digits > 0], digits[digits == 0][::2])
        )
        assert np.mean(classifier.predict(new.transform(zeros[1::2])) == 0) > 0.95


def make_drifting_surface(cycle, n_rows):
    rng, axes = np.random.default_rng(cycle), np.linalg.qr(np.random.default_rng(0).normal(size=(8, 3)))[0].T
    u, v = rng.random(n_rows) + cycle / 4, rng.random(n_rows)
    return np.c_[u, v, 0.2 * np.sin(2 * u)] @ axes + 0.01 * rng.normal(size=(n_rows, 8)), np.c_[u, v]


def test_long_drift_preserves_recall_model_size_and_sensitivity():
    updated_model = first = fit_rows(
        make_drifting_surface(0, 4000)[0], Settings(method="rigid", scale="center")
    )
    for cycle in range(1, 41):
        updated_model = partial_fit_rows(updated_model, make_drifting_surface(cycle, 600)[0]).model
    (old, old_truth), (new, truth) = make_drifting_surface(0, 600), make_drifting_surface(40, 1000)
    assert compute_knn_recall(truth[:600], updated_model.transform(new[:600])) > 0.9 * compute_knn_recall(
        old_truth, first.transform(old)
    )
    assert len(updated_model.coordinates) < 3 * len(first.coordinates)
    np.testing.assert_array_equal(updated_model.coordinates[: len(first.coordinates)], first.coordinates)
    assert (
        compute_novel_fraction(updated_model, new) < 0.05
        and compute_novel_fraction(updated_model, new + 0.15 * np.eye(8)[3]) > 0.9
    )
    assert not updated_model.fit_metadata["update_quality"]["refit_due"]


@pytest.fixture(scope="module")
def class_model_and_sampler():
    """A multilevel model of 4 of 16 classes, and a sampler of rows."""
    centroids, rng = 2.5 * np.random.default_rng(0).normal(size=(16, 10)), np.random.default_rng(1)

    def draw_rows(labels):
        return centroids[labels] + rng.normal(size=(len(labels), 10))

    model = fit_rows(draw_rows(np.arange(3000) % 4), Settings())
    assert model.fit_metadata["method"] == "multilevel"
    return model, draw_rows


def test_new_classes_are_separable_after_update_and_refit(class_model_and_sampler):
    updated_model, draw_rows = class_model_and_sampler
    for pair in np.arange(4, 16).reshape(-1, 2):
        updated_model = partial_fit_rows(
            updated_model, draw_rows(np.append(np.repeat(pair, 200), np.arange(200) % 4))
        ).model
    rows = draw_rows(labels := np.arange(3200) // 200)
    np.testing.assert_array_equal(updated_model.coordinates[:3000], class_model_and_sampler[0].coordinates)
    assert compute_novel_fraction(updated_model, rows) < 0.03
    refitted, _, shift = partial_fit_rows(updated_model, rows[:0], refit=True)
    assert shift < 0.1
    for embedding in (updated_model.transform(rows), Model.from_state(*refitted.to_state()).transform(rows)):
        assert (
            KNeighborsClassifier().fit(embedding[::2], labels[::2]).score(embedding[1::2], labels[1::2])
            > 0.97
        )


def test_refit_without_novel_rows_returns_same_model(model, class_model_and_sampler):
    assert partial_fit_rows(model, INNER_ROWS[5000:], refit=True).model is model
    assert (
        partial_fit_rows(
            class_model_and_sampler[0], class_model_and_sampler[1](np.arange(1000) % 4), refit=True
        ).model
        is class_model_and_sampler[0]
    )


def test_refit_is_due_when_new_region_has_low_recall(model):
    ball = 60 + 5 * draw_normal(1000, 3)
    surface_model, collapsed_model = (
        partial_fit_rows(model, OUTER_ROWS[:1000]).model,
        partial_fit_rows(model, ball).model,
    )
    assert (
        surface_model.fit_metadata["update_quality"]["keep_ratio"] > 0.9
        and not surface_model.fit_metadata["update_quality"]["refit_due"]
    )
    assert collapsed_model.fit_metadata["update_quality"]["refit_due"]
    assert "update_quality" not in partial_fit_rows(collapsed_model, ball[:0], refit=True).model.fit_metadata


def test_spikes_and_outages_leave_model_unchanged():
    model, rows = (
        fit_rows(make_sensor_rows(4000, 0, n_features=8), Settings(method="rigid")),
        make_sensor_rows(20_000, 1, n_features=8),
    )
    rows = add_spikes(rows, 100)
    rows[5000:7000, 3], rows[9000:11_000, 5] = np.median(rows[:, 3]), np.nan
    assert compute_novel_fraction(model, rows) > 0.08
    assert partial_fit_rows(model, rows).model is model


@pytest.mark.parametrize("code", [-999, 9999, -9999.9, 1e30])
@pytest.mark.parametrize("cells", [np.s_[::3, 1], np.s_[300:, 1], np.s_[:, 1], np.s_[300:]])
def test_new_missing_value_code_leaves_model_unchanged(model, code, cells):
    rows = INNER_ROWS[5000:6000].copy()
    rows[cells] = code
    assert partial_fit_rows(model, rows).model is model


def test_update_learns_new_row_totals():
    old = fit_rows(draw_counts(1000, 1), Settings(method="rigid", normalize="counts"))
    new, rows = partial_fit_rows(old, draw_counts(500, 2, 100)).model, draw_counts(500, 3, 100)
    assert (compute_novel_fraction(old, rows), compute_novel_fraction(new, 100 * rows)) == (1, 1)
    assert compute_novel_fraction(Model.from_state(*new.to_state()), rows) < 0.03


def test_update_learns_cluster_with_low_novelty():
    centroids = 0.75 * draw_normal(11, 60, seed=7)
    cluster_indices = np.arange(6000) % np.where(np.arange(6000) < 4000, 10, 11)
    rows = (
        centroids[cluster_indices] + draw_normal(6000, 60) * np.where(cluster_indices == 10, 0.75, 1)[:, None]
    )
    old = fit_rows(rows[:4000], Settings())
    new = partial_fit_rows(old, rows[4000:5000]).model
    assert monitor_batch(old, rows[5000:])[0].mean() > 0.08 and not monitor_batch(new, rows[5000:])[0].any()
    embedding = new.transform(rows)
    assert (
        np.mean(
            KNeighborsClassifier()
            .fit(embedding[:5000], cluster_indices[:5000])
            .predict(embedding[5000:][cluster_indices[5000:] == 10])
            == 10
        )
        > 0.9
    )


def test_update_learns_formerly_constant_column():
    old = fit_rows(np.c_[INNER_ROWS[:800], np.zeros(800)], Settings())
    new_rows = np.c_[INNER_ROWS[800:2400], np.full(1600, 7.0)]
    new = partial_fit_rows(old, new_rows[:800]).model
    assert compute_novel_fraction(old, new_rows) == 1
    assert compute_novel_fraction(new, new_rows[800:]) < 0.03


def test_incremental_lle_matches_batch_solution():
    first, new_rows = make_swiss_roll()[0], make_swiss_roll(200, seed=7)[0][:50]
    settings = Settings(method="lle", n_neighbors=10, scale="none")
    old, batch = fit_rows(first, settings), fit_rows(np.vstack([first, new_rows]), settings)
    new, n_added, shift = partial_fit_rows(old, new_rows, refit=True)
    assert n_added == 50
    assert new.fit_metadata["embedding_cost"] == pytest.approx(2.525e-7, rel=0.01)
    assert subspace_angles(new.coordinates, batch.coordinates).max() < 0.01
    displacements = new.coordinates[:600] - old.coordinates
    assert (
        shift == pytest.approx(np.linalg.norm(displacements) / np.linalg.norm(old.coordinates)) and shift > 0
    )
    np.testing.assert_allclose(displacements.mean(axis=0), 0, atol=1e-9)


def test_default_refit_stays_aligned_with_old_embedding(model):
    new, _, shift = partial_fit_rows(model, OUTER_ROWS[:2000], refit=True)
    assert shift < 0.02
    assert compute_combined_r2(model, new) > 0.99


def test_pca_refit_matches_pca_of_all_rows():
    old = fit_rows(INNER_ROWS[:900], Settings(method="pca", scale="center"))
    new, all_rows = (
        partial_fit_rows(old, OUTER_ROWS[:600], refit=True).model,
        np.vstack([INNER_ROWS[:900], OUTER_ROWS[:600]]),
    )
    assert compute_r2(new.transform(all_rows), PCA(2).fit_transform(all_rows)).min() > 0.99999


@given(st.lists(st.integers(0, 500), max_size=5), st.integers(1, 600))
def test_priority_sample_is_bounded_and_independent_of_batching(split_indices, max_rows):
    rows, novelty = INNER_ROWS[:500], np.where(np.arange(500) % 10, 0.5, 2.0)
    novelty[::7] = np.nan
    edges, blockwise_sample = [0, *sorted(split_indices), 500], PrioritySample.merge([], 3)
    for start, stop in pairwise(edges):
        part = PrioritySample.from_block(
            rows[start:stop], novelty[start:stop], start, blockwise_sample.threshold
        )
        blockwise_sample = PrioritySample.merge([blockwise_sample, part], 3, max_rows)
    single_block_sample = PrioritySample.merge([PrioritySample.from_block(rows, novelty, 0)], 3, max_rows)
    assert len(single_block_sample.rows) == min(max_rows, np.isfinite(novelty).sum())
    np.testing.assert_array_equal(blockwise_sample.rows, rows[single_block_sample.numbers])


def test_priority_sample_oversamples_novel_rows_with_unbiased_weights():
    novelty = np.where(np.arange(200_000) % 100, 0.5, 2.0)
    sample = PrioritySample.merge([PrioritySample.from_block(novelty[:, None], novelty, 0)], 1, 4000)
    is_novel = sample.rows[:, 0] > 1
    assert is_novel.mean() > 0.2
    assert np.average(is_novel, weights=sample.compute_row_weights(sample.rows[:, 0])) == pytest.approx(
        0.01, rel=0.1
    )
