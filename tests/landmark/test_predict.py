"""Label prediction for new rows, against known classes and scikit-learn's k-NN classifier."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score
from sklearn.neighbors import KNeighborsClassifier

import patchfold as pf
from patchfold.landmark.model import Model

CLASS_NAMES = np.array(["ash", "birch", "cedar", "elm"])


def make_classes(n_rows, seed=0, n_classes=4):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, n_classes, n_rows)
    return 8 * np.eye(6)[labels] + rng.normal(size=(n_rows, 6)), labels


def fit_labeled_model(rows, labels, **settings):
    return pf.LandmarkEmbedding(**{"method": "pca", **settings}).fit(rows, labels).model_


@pytest.mark.parametrize(
    "settings", [{"method": "auto"}, {"method": "lle", "n_landmarks": 300}, {"method": "slle"}]
)
def test_accuracy_matches_knn_classifier_on_all_rows(settings):
    rows, labels = load_digits(return_X_y=True)
    reference_accuracy = KNeighborsClassifier(10).fit(rows[::2], labels[::2]).score(rows[1::2], labels[1::2])
    result = fit_labeled_model(rows[::2], labels[::2], **settings).transform_block(rows[1::2])
    is_correct = result.predicted_label == labels[1::2]
    assert is_correct.mean() > reference_accuracy - 0.02
    assert result.label_confidence[is_correct].mean() > result.label_confidence[~is_correct].mean() + 0.2


def test_store_predicts_labels_of_unlabeled_and_appended_rows(tmp_path):
    rows, labels = make_classes(900)
    table = pd.DataFrame(rows).add_prefix("x").assign(tree=CLASS_NAMES[labels])
    table.loc[40:, "tree"] = None
    store = pf.embed(table[:600], tmp_path / "map.zarr", y="tree")
    store.append(table[600:].drop(columns="tree"))
    assert np.array_equal(store["predicted_label"][:], CLASS_NAMES[labels])
    assert np.median(store["label_confidence"][:]) > 0.9
    assert np.array_equal(pf.open(tmp_path / "map.zarr").model.predict(table), CLASS_NAMES[labels])


def test_confidence_is_low_for_novel_rows_and_unlabeled_clusters():
    rows, labels = make_classes(1500, n_classes=5)
    model = fit_labeled_model(rows[labels < 4], np.where(labels < 3, labels, -1)[labels < 4])
    confidence = model.transform_block(rows).label_confidence
    assert np.median(confidence[labels < 3]) > 0.9 and confidence[labels >= 3].max() < 0.3
    assert model.classes.tolist() == [0, 1, 2]


def test_sparse_labels_are_all_used_when_input_exceeds_sample():
    rng = np.random.default_rng(0)
    true_labels = rng.integers(0, 25, 600_000)
    rows = (
        np.column_stack(np.divmod(true_labels, 5)) + 0.05 * rng.normal(size=(len(true_labels), 2))
    ).astype(np.float32)
    labels = np.full(len(true_labels), -1)
    labels[:150] = true_labels[:150]
    model = fit_labeled_model(rows, labels, n_landmarks=200)
    assert len(model.classes) == 25 and np.mean(model.predict(rows[:5000]) == true_labels[:5000]) > 0.99


@pytest.mark.parametrize(
    ("class_names", "missing_label"),
    [(CLASS_NAMES.astype(object), ""), (np.uint8([3, 5, 7, 9]), -1), (np.float32([0.5, 1, 2, 4]), np.nan)],
)
def test_predicted_labels_keep_dtype_and_are_missing_for_invalid_rows(class_names, missing_label):
    rows, labels = make_classes(200)
    model = Model.from_state(*fit_labeled_model(rows, class_names[labels]).to_state())
    result = model.transform_block(np.vstack([rows, np.full(6, np.nan)]))
    np.testing.assert_equal(result.predicted_label.tolist(), [*class_names[labels].tolist(), missing_label])
    assert np.isnan(result.label_confidence).tolist() == [False] * 200 + [True]


def test_single_class_is_predicted_for_every_row():
    rows = make_classes(100)[0]
    assert accuracy_score(["only"] * 100, fit_labeled_model(rows, ["only"] * 100).predict(rows)) == 1


@pytest.mark.parametrize("labels", [None, np.full(100, np.nan), np.full(100, -1), np.linspace(0, 1, 100)])
def test_predict_raises_after_fit_without_classes(labels):
    rows = make_classes(100)[0]
    model = fit_labeled_model(rows, labels)
    assert model.classes is None and model.transform_block(rows).predicted_label is None
    with pytest.raises(pf.PatchfoldError, match="no classes to predict"):
        model.predict(rows)


def test_predict_handles_ten_thousand_classes():
    rng = np.random.default_rng(0)
    centers, labels = rng.normal(size=(10_000, 8)), np.arange(10_000)
    model = fit_labeled_model(centers, labels, n_landmarks=10_000)
    assert np.mean(model.predict(centers + 0.01 * rng.normal(size=centers.shape)) == labels) > 0.99


def test_prediction_is_independent_of_batch():
    rng = np.random.default_rng(0)
    rows, labels = rng.normal(size=(600, 5)), rng.integers(0, 7, 600)
    model, new_rows = fit_labeled_model(rows, labels, n_landmarks=250), rng.normal(size=(70, 5))
    batch_result, row_results = (
        model.transform_block(new_rows),
        [model.transform_block(row[None]) for row in new_rows],
    )
    assert batch_result.predicted_label.tolist() == [result.predicted_label[0] for result in row_results]
    assert batch_result.label_confidence.tolist() == [result.label_confidence[0] for result in row_results]


@pytest.mark.parametrize("is_labeled", [True, False])
def test_partial_fit_predicts_new_cluster_only_if_labeled(is_labeled):
    rows, labels = make_classes(1200)
    is_initial = labels < 3
    estimator = pf.LandmarkEmbedding().fit(rows[is_initial], CLASS_NAMES[labels[is_initial]])
    sparse_labels = np.where(np.arange(np.sum(~is_initial)) % 10, "", "elm")
    result = estimator.partial_fit(
        rows[~is_initial], sparse_labels if is_labeled else None
    ).model_.transform_block(rows)
    assert np.array_equal(result.predicted_label[is_initial], CLASS_NAMES[labels[is_initial]])
    if is_labeled:
        assert np.mean(result.predicted_label[~is_initial] == "elm") > 0.99
    else:
        assert result.label_confidence[~is_initial].max() < 0.3
