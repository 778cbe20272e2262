"""Deleted rows are erased from every model version, for every method, mapper and index."""

import numpy as np
import pytest

import patchfold as pf
from patchfold.incremental.partial_fit import has_linear_mapper
from patchfold.landmark.erasure.indexes import select_index_points
from patchfold.landmark.erasure.mappers import select_landmarks
from patchfold.landmark.graph.layout import OutOfSampleMapper
from patchfold.landmark.neighbors import NeighborSearch, build_exact_index, find_exact_neighbors
from patchfold.landmark.neighbors.inverted_file import InvertedFile
from patchfold.landmark.neighbors.projected_index import ProjectedIndex, project_rows
from patchfold.landmark.out_of_sample import MAPPER_BUILDERS
from patchfold.landmark.out_of_sample.regression import RegressorMapper
from patchfold.landmark.out_of_sample.reranking import CandidateScorer
from patchfold.landmark.record_types import MODEL_RECORD_TYPES
from patchfold.landmark.settings import METHODS
from tests.pipeline.erasure.helpers import (
    encode_number,
    encode_scaled_rows,
    encode_vector,
    find_files_containing,
)
from tests.pipeline.helpers import run_cli
from tests.pipeline.streams.helpers import INNER_ROWS, INNER_TRUTH, OUTER_ROWS

N_INITIAL_ROWS = 400
SETTINGS = [
    *({"method": name} for name in METHODS if name != "umap"),
    *({"method": "lle", "out_of_sample": name} for name in MAPPER_BUILDERS),
    {"method": "lle", "n_neighbors": "local"},
    {"method": "lle", "metric": "manhattan"},
    {"method": "lle", "metric": "cosine"},
    {"method": "lle", "n_landmarks": 300},
]


def assert_erased(store, model, raw_rows):
    patterns = [
        *encode_scaled_rows(model, raw_rows),
        *(pattern for row in raw_rows for pattern in encode_vector(row)),
        *(pattern for value in raw_rows.ravel() for pattern in encode_number(value)[1:2]),
    ]
    assert find_files_containing(store.path, patterns) == []


@pytest.mark.filterwarnings("ignore:The new rows have no column")
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "-".join(map(str, settings.values())))
def test_deleted_rows_are_erased_from_every_model_version(settings, tmp_path, monkeypatch):
    # As in a large fit, most landmarks are then not validation rows.
    monkeypatch.setattr("patchfold.landmark.training.training_set.MAX_VALIDATION_ROWS", 100)
    rows = np.concatenate([INNER_ROWS[:N_INITIAL_ROWS], OUTER_ROWS[:150]])
    if METHODS[settings["method"]].is_supervised:
        settings = settings | {"y": INNER_TRUTH[:N_INITIAL_ROWS, 0] > np.median(INNER_TRUTH[:, 0])}
    store = pf.embed(rows[:N_INITIAL_ROWS], tmp_path / "store", **settings)
    first_model = store.model
    store.append(rows[N_INITIAL_ROWS:])
    store.update(refit=has_linear_mapper(first_model))
    old_model, expected_embedding = store.model, store.embedding[:]
    assert find_files_containing(store.path, encode_scaled_rows(first_model, rows[:1]))

    # One at a time, and each next to the last: every deletion changes the transform of the next row.
    neighbor_indices = np.argsort(np.linalg.norm(rows[:N_INITIAL_ROWS] - rows[0], axis=1))[:3]
    other_indices = [rows[:N_INITIAL_ROWS, 0].argmax(), *range(N_INITIAL_ROWS, len(rows), 25)]
    for row_indices in (*neighbor_indices[:, None], other_indices):
        assert store.delete(rows=row_indices).n_deleted == len(row_indices)
    deleted_indices = [*neighbor_indices, *other_indices]
    assert_erased(store, first_model, rows[deleted_indices])

    expected_embedding[deleted_indices] = np.nan
    np.testing.assert_array_equal(store.embedding[:], expected_embedding)
    assert len(first_model.coordinates) - len(store.load_model(0).coordinates) <= 4
    new_rows = INNER_ROWS[1000:1300]
    expected = old_model.transform(new_rows)
    errors = np.linalg.norm(store.append(new_rows).embedding - expected, axis=1) / expected.std()
    assert np.quantile(errors, 0.9) < 0.05
    store.update(refit=True)
    assert run_cli("verify", store.path).exit_code == 0
    assert_erased(store, first_model, rows[deleted_indices])


def test_select_landmarks_supports_all_stored_mapper_types():
    record_types = {cls for cls in MODEL_RECORD_TYPES if issubclass(cls, OutOfSampleMapper | CandidateScorer)}
    unsupported_types = {
        cls for cls in record_types if select_landmarks.dispatch(cls) is select_landmarks.dispatch(object)
    }
    assert unsupported_types == {RegressorMapper}  # a store cannot hold it


@pytest.fixture(scope="module")
def wide_points():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(6000, 3)) @ rng.normal(size=(3, 96)) + 0.01 * rng.normal(size=(6000, 96))
    return points.astype(np.float32)


@pytest.mark.parametrize("kind", ["single-cell", "exact", "metric", "projected", "inverted"])
def test_index_without_removed_points_finds_the_remaining_ones(kind, wide_points):
    points, metric = wide_points[: 100 if kind == "single-cell" else 1500], "euclidean"
    if kind == "projected":
        index = NeighborSearch().build_index(points, wide_points, 5)
        assert isinstance(index, ProjectedIndex)
    elif kind == "inverted":
        index = InvertedFile.build(points, 5, 0.99)
        index = index.with_graph(*index.query_self(8))
    else:
        index = build_exact_index(points, metric := "manhattan" if kind == "metric" else metric)
    keep_mask = np.random.default_rng(0).random(len(points)) < 0.7
    keep_mask[0] = False
    keep_mask[points[:, 0] > np.quantile(points[:, 0], 0.9)] = False  # empties some cells
    index = select_index_points(index, keep_mask)

    queries = np.concatenate([points, wide_points[-200:]])
    expected = find_exact_neighbors(metric, queries, points[keep_mask], 5)[0]
    is_found = (index.query(queries, 5)[0][:, :, None] == expected[:, None]).any(axis=1)
    assert is_found.mean() > 0.9 and is_found[: len(points)][keep_mask, 0].all()
    axes = getattr(index, "axes", None)
    removed_points = points[~keep_mask] if axes is None else project_rows(points[~keep_mask], axes)
    assert find_exact_neighbors("euclidean", removed_points, index.centroids, 1)[1].min() > 0


@pytest.mark.parametrize("has_missing_values", [False, True])
def test_rows_of_large_fit_are_erased_one_after_another(has_missing_values, tmp_path):
    """Most rows are not validation rows here, so only their coordinates identify their points."""
    rng = np.random.default_rng(0)
    rows = np.tanh(INNER_ROWS[:6000] / 10) @ rng.normal(size=(3, 12)) + rng.normal(size=(6000, 12)) / 100
    rows[:, 0] = np.where(has_missing_values & (rng.random(len(rows)) < 0.99), np.nan, rows[:, 0])
    rows[rng.random(rows.shape) < 0.02 * has_missing_values] = np.nan
    store = pf.embed(rows, tmp_path / "store", method="multilevel", pca=8)
    model = store.model
    deleted_indices = np.argsort(np.linalg.norm(store.embedding[:] - store.embedding[0], axis=1))[:30]
    for row_indices in np.split(deleted_indices, 5):
        store.delete(rows=row_indices)
    assert find_files_containing(store.path, encode_scaled_rows(model, rows[deleted_indices])) == []
    assert 20 <= len(model.coordinates) - len(store.model.coordinates) <= 31


def test_reference_of_incomplete_row_is_erased(tmp_path):
    rows = np.hstack([INNER_ROWS[:200], INNER_ROWS[:200] ** 2 / 10])
    rows[np.arange(120), np.arange(120) % 6] = np.nan
    store = pf.embed(rows, tmp_path / "store", method="pca")
    scaled_rows = store.model.scaling.scale_features(rows)[0]

    def count_references(row_index):
        return np.sum(scaled_rows[row_index] == store.model.scaling.imputer.references.T, axis=1).max()

    assert count_references(0) == 5
    store.delete(rows=[0])
    assert (count_references(0), count_references(150)) == (0, 6)


def test_centroid_is_erased_with_its_rows_and_survives_the_loss_of_one(tmp_path):
    store = pf.embed(INNER_ROWS[:4000], tmp_path / "store", method="ltsa", n_landmarks=200)
    model = store.model
    store.delete(rows=[0])
    assert len(store.model.coordinates) == len(model.coordinates)
    distances = np.linalg.norm(INNER_ROWS[:4000] - model.landmarks[0], axis=1)
    store.delete(rows=np.flatnonzero(distances < 3))
    assert np.linalg.norm(store.model.landmarks - model.landmarks[0], axis=1).min() > 1


def test_deletion_that_would_empty_the_model_changes_nothing(tmp_path):
    store = pf.embed(INNER_ROWS[:50], tmp_path / "store", method="lle")
    with pytest.raises(pf.PatchfoldError, match="Nothing was deleted"):
        store.delete(rows=range(48))
    assert (store.status[:] == 1).all()
    store.delete(rows=range(44))
    assert np.isfinite(store.append(INNER_ROWS[50:80]).embedding).all()
