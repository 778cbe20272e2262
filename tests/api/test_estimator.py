import pickle

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import patchfold as pf
from patchfold.landmark.numerics import threads
from tests.datasets import compute_r2, make_overlapping_classes, make_swiss_roll

ROWS, TRUTH = make_swiss_roll(4000, noise=0.05)
FRAME = pd.DataFrame(ROWS, columns=["x", "y", "z"])


def make_estimator(**settings):
    return pf.LandmarkEmbedding(**{"method": "rigid", "n_landmarks": 400, "scale": "none", **settings})


@pytest.fixture(scope="module")
def fitted_estimator():
    return make_estimator().fit(ROWS)


@estimator_checks.parametrize_with_checks([pf.LandmarkEmbedding(), pf.LandmarkEmbedding(method="lle")])
def test_sklearn_estimator_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
    ],
)
def test_sklearn_feature_name_checks_pass(check):
    check("LandmarkEmbedding", pf.LandmarkEmbedding(method="lle"))


def test_swiss_roll_is_unrolled_and_inverted(fitted_estimator):
    assert compute_r2(fitted_estimator.embedding_, TRUTH).min() > 0.99
    np.testing.assert_array_equal(fitted_estimator.transform(ROWS.tolist()), fitted_estimator.embedding_)
    assert (
        np.median(
            np.linalg.norm(fitted_estimator.inverse_transform(fitted_estimator.embedding_) - ROWS, axis=1)
        )
        < 0.2
    )
    assert fitted_estimator.novelty(10 * ROWS[:5]).min() > 5 > 1 > np.median(fitted_estimator.novelty(ROWS))


def test_summary_is_computed_lazily():
    transformer = make_estimator().fit(ROWS)
    assert "summary" not in vars(transformer.model_)
    assert transformer.summary_["quality"]["keep_ratio"] > transformer.summary_["quality"]["pca_keep_ratio"]


@pytest.mark.parametrize("input_type", ["dask", "sparse", "frame", "path", "list", "masked"])
def test_input_types_give_equal_embeddings(fitted_estimator, input_type, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    X = {
        "dask": da.from_array(ROWS, (700, 2)),
        "sparse": sparse.csr_matrix(ROWS),
        "frame": FRAME,
        "path": tmp_path / "rows.npy",
        "list": ROWS.tolist(),
        "masked": np.ma.masked_array(ROWS),
    }[input_type]
    np.testing.assert_allclose(make_estimator().fit_transform(X), fitted_estimator.embedding_, atol=1e-5)
    np.testing.assert_allclose(fitted_estimator.transform(X), fitted_estimator.embedding_, atol=1e-5)


def test_dask_input_gives_lazy_output(fitted_estimator):
    def fail_on_compute(*_, **__):
        raise AssertionError("computed")

    dask_rows = da.from_array(ROWS, (700, 2))
    with dask.config.set(scheduler=fail_on_compute):
        embedding, novelty = (
            fitted_estimator.transform(dask_rows[dask_rows[:, 1] > 2]),
            fitted_estimator.novelty(dask_rows),
        )
        reconstructed = fitted_estimator.inverse_transform(embedding)
    expected = fitted_estimator.embedding_[ROWS[:, 1] > 2]
    np.testing.assert_array_equal(embedding.compute(), expected)
    np.testing.assert_array_equal(novelty.compute(), fitted_estimator.novelty(ROWS))
    np.testing.assert_allclose(reconstructed.compute(), fitted_estimator.inverse_transform(expected))
    assert isinstance(make_estimator().fit(dask_rows).embedding_, da.Array)


def test_transform_is_independent_of_workers(fitted_estimator):
    tiled_rows = np.tile(ROWS, (20, 1))
    np.testing.assert_array_equal(
        make_estimator(workers=3).fit(ROWS).transform(tiled_rows),
        np.tile(fitted_estimator.embedding_, (20, 1)),
    )


def test_rows_with_no_data_get_nan():
    rows = ROWS.copy()
    rows[::50, 1], rows[1, 0] = np.nan, np.inf
    embedding, valid_mask = make_estimator().fit_transform(rows), np.isfinite(rows).all(axis=1)
    assert np.isnan(embedding[~valid_mask]).all()
    assert compute_r2(embedding[valid_mask], TRUTH[valid_mask]).min() > 0.99


def test_columns_are_matched_by_name():
    transformer = make_estimator().set_output(transform="pandas").fit(FRAME)
    shuffled = FRAME[["z", "x", "y"]].assign(note="text").set_axis(np.arange(4000) + 7)
    actual = transformer.transform(shuffled)
    np.testing.assert_array_equal(actual, transformer.embedding_)
    assert list(transformer.feature_names_in_) == ["x", "y", "z"]
    assert (list(actual.columns), actual.index[0]) == (["landmarkembedding0", "landmarkembedding1"], 7)
    with pytest.raises(pf.PatchfoldError, match="Missing feature 'y'"):
        transformer.transform(FRAME[["x", "z"]])


def test_pickle_keeps_and_clone_drops_fitted_state(fitted_estimator):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted_estimator)).transform(ROWS), fitted_estimator.embedding_
    )
    with pytest.raises(NotFittedError):
        clone(fitted_estimator).transform(ROWS)


def test_grid_search_passes_labels_through_pipeline():
    rows, labels = make_overlapping_classes()
    pipeline = make_pipeline(pf.LandmarkEmbedding(), KNeighborsClassifier())
    search = GridSearchCV(pipeline, {"landmarkembedding__method": ["lle", "slle-projection"]}, cv=3)
    assert search.fit(rows, np.array(["a", "b", "c"])[labels]).best_score_ > 0.55
    with pytest.raises(pf.PatchfoldError, match="do not line up"):
        make_estimator(method="slle").fit(rows, labels[1:])


def test_partial_fit_covers_new_region_and_keeps_old_coordinates():
    is_old = TRUTH[:, 0] < 70
    transformer = make_estimator().partial_fit(ROWS[is_old])
    interior_rows = ROWS[TRUTH[:, 0] < 60]
    expected = transformer.transform(interior_rows)
    assert np.mean(transformer.novelty(ROWS[~is_old]) > 1) > 0.8
    transformer.partial_fit(ROWS[~is_old])
    assert np.mean(transformer.novelty(ROWS[~is_old]) > 1) < 0.1
    assert np.median(np.abs(transformer.transform(interior_rows) - expected)) < 1e-5
    assert compute_r2(transformer.transform(ROWS), TRUTH)[0] > 0.98


@pytest.mark.parametrize("rows", [ROWS[0], ROWS[:, :2], [["a", "b", "c"]], ROWS + 1j, [[1, 2, 3], [4]]])
def test_invalid_input_raises_one_line_error(fitted_estimator, rows):
    with pytest.raises(pf.PatchfoldError) as error_info:
        fitted_estimator.transform(rows)
    assert "\n" not in str(error_info.value)


def test_partial_fit_adds_new_labels():
    rows, labels = make_overlapping_classes()
    fitted = pf.LandmarkEmbedding(method="guided-lle").fit(rows, labels)
    fitted.partial_fit(rows[:60] + 12, np.full(60, 7), refit=True)
    assert set(fitted.model_.labels) == {"0", "1", "2", "7"}


def test_fit_uses_numeric_and_text_columns():
    table = FRAME[:300].assign(
        id=np.arange(300), time=1.8e9 + 60 * np.arange(300), is_on=ROWS[:300, 0] > 0, note="text"
    )
    assert list(make_estimator(method="pca").fit(table).feature_names_in_) == [
        "x",
        "y",
        "z",
        "id",
        "time",
        "is_on",
        "note",
    ]


@pytest.mark.parametrize(
    "input_type", ["array", "masked", "masked dask", "nullable frame", "lacking frame", "path"]
)
def test_missing_values_transform_equally_for_all_input_types(input_type, tmp_path):
    complete_rows = ROWS[:1000] @ np.random.default_rng(0).normal(size=(3, 12))
    names = list("abcdefghijkl")
    fitted = pf.LandmarkEmbedding(method="pca").fit(pd.DataFrame(complete_rows, columns=names))
    missing_mask = np.arange(12) == np.full((1000, 1), 4)
    incomplete_rows, masked = (
        np.where(missing_mask, np.nan, complete_rows),
        np.ma.masked_array(np.where(missing_mask, 1e6, complete_rows), missing_mask),
    )
    np.save(tmp_path / "rows.npy", incomplete_rows)
    X = {
        "array": incomplete_rows,
        "masked": masked,
        "masked dask": da.from_array(masked, (300, 5)),
        "nullable frame": pd.DataFrame(incomplete_rows, columns=names).astype("Float64"),
        "lacking frame": pd.DataFrame(complete_rows, columns=names).drop(columns="e"),
        "path": tmp_path / "rows.npy",
    }[input_type]
    np.testing.assert_allclose(fitted.transform(X), fitted.embedding_, atol=0.05 * fitted.embedding_.std())


def test_predict_matches_knn_classifier_accuracy():
    rows, labels = load_digits(n_class=3, return_X_y=True)
    class_names = np.array(["a", "b", "c"])[labels]
    fitted = pf.LandmarkEmbedding(method="pca").fit(rows[::2], class_names[::2])
    knn_accuracy = (
        KNeighborsClassifier(10).fit(rows[::2], class_names[::2]).score(rows[1::2], class_names[1::2])
    )
    assert fitted.classes_.tolist() == ["a", "b", "c"]
    for X in (rows[1::2], da.from_array(rows[1::2], 100), sparse.csr_matrix(rows[1::2])):
        assert np.mean(np.asarray(fitted.predict(X)) == class_names[1::2]) > knn_accuracy - 0.02
    for target in (
        None,
        np.linspace(0, 1, len(rows)),
        rows[:, :2],
    ):  # targets that a Pipeline ending in a regressor passes
        with pytest.raises(pf.PatchfoldError, match="no classes"):
            fitted.fit(rows, target).predict(rows)


@pytest.mark.parametrize("workers", [1, 3])
def test_partial_fit_respects_workers(workers):
    class ThreadCountRecorder(KNeighborsRegressor):
        """An out-of-sample regressor, which is fitted again during each update."""

        def fit(self, X, y):
            thread_counts.append(threads.get_thread_count())
            return super().fit(X, y)

    thread_counts = []
    fitted = make_estimator(workers=workers, out_of_sample=ThreadCountRecorder()).fit(ROWS[TRUTH[:, 0] < 70])
    thread_counts.clear()
    fitted.partial_fit(ROWS, refit=True)
    assert set(thread_counts) == {workers}


def test_fit_reports_preprocessing_decisions(caplog, tmp_path):
    table = FRAME[:500].assign(z=np.where(np.arange(500) % 10, ROWS[:500, 2], -999), dead=np.nan)
    with caplog.at_level("INFO", "patchfold"):
        pf.LandmarkEmbedding(method="pca").fit(table)
        pf.embed(table, tmp_path / "store", method="pca", columns=list(table))
    for line in ("mostly missing: dead.", "the value -999 in z.", "Scale: center", "Method: pca."):
        assert caplog.text.count(line) == 2


TABLES = {
    "text column": FRAME[:200].assign(site="north"),
    "time column": FRAME[:200].assign(time=pd.date_range("2027-01-01", periods=200)),
    "vector column": pd.DataFrame({"vector": list(ROWS[:200])}),
    "integer labels": pd.DataFrame(ROWS[:200]),
}


@pytest.mark.parametrize("table_name", TABLES)
@pytest.mark.parametrize("container", ["columns", "pipeline", "union"])
@pytest.mark.parametrize("output", ["default", "pandas"])
def test_meta_estimator_names_outputs_of_any_table(table_name, container, output):
    table, step = TABLES[table_name], pf.LandmarkEmbedding(method="pca")
    identity = FunctionTransformer(feature_names_out="one-to-one")
    transformer = {
        "columns": make_column_transformer((step, list(table.columns))),
        "pipeline": make_pipeline(identity, step),
        "union": make_pipeline(identity, make_union(step)),
    }[container].set_output(transform=output)
    embedding, names = transformer.fit_transform(table), list(transformer.get_feature_names_out())
    assert [name.rpartition("__")[2] for name in names] == ["landmarkembedding0", "landmarkembedding1"]
    np.testing.assert_allclose(embedding, clone(step).fit_transform(ROWS[:200]), atol=1e-4)
    assert output == "default" or list(embedding.columns) == names


def test_feature_names_out_rejects_other_columns():
    fitted = pf.LandmarkEmbedding(method="pca").fit(TABLES["text column"])
    assert len(fitted.get_feature_names_out(fitted.feature_names_in_)) == 2
    with pytest.raises(pf.PatchfoldError, match="input_features"):
        fitted.get_feature_names_out(["x", "y", "z", "other"])
