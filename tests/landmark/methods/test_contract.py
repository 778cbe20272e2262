"""The contract that every registered method and out-of-sample mapper satisfies."""

import json
from functools import cache

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

import patchfold as pf
from patchfold import PatchfoldError
from patchfold.errors import UsageError
from patchfold.landmark.fit import build_landmark_graph, fit_rows, sample_rows
from patchfold.landmark.model import Model
from patchfold.landmark.out_of_sample import MAPPER_BUILDERS
from patchfold.landmark.selection.candidate_graphs import get_max_landmark_count
from patchfold.landmark.settings import METHODS, Settings
from tests.datasets import compute_r2, make_s_curve, make_swiss_roll
from tests.landmark.methods.reference import fit_exact

# umap compiles for many seconds in every process, so it is tested separately. It uses the same mapper as tsne.
METHOD_NAMES = [name for name in METHODS if name != "umap"]
GRAPH_METHOD_NAMES = [
    name for name in METHOD_NAMES if METHODS[name].embeds_per_component and name != "multilevel"
]
CASES = [
    *((name, None, "") for name in METHOD_NAMES),
    *(("lle", name, "") for name in MAPPER_BUILDERS),
    *((name, None, "polynomial") for name in ("kernel-lle", "kernel-pca")),
]
ROWS, TRUE_COORDINATES = make_swiss_roll(8000, noise=0.05)
NEW_ROWS = make_swiss_roll(300, seed=7, noise=0.05)[0]


def make_cyclic_labels(n_rows):
    return np.arange(n_rows) % 3


@cache
def fit_cached_model(method, out_of_sample=None, kernel=""):
    options = {"kernel": kernel} if kernel else {}
    settings = Settings(
        method=method, out_of_sample=out_of_sample, n_landmarks=400, scale="none", options=options
    )
    return fit_rows(ROWS, settings, (TRUE_COORDINATES[:, 0] // 40).astype(int))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_transform_is_independent_of_batch(case):
    model = fit_cached_model(*case)
    rows = np.vstack([NEW_ROWS, np.round(NEW_ROWS), 10 * NEW_ROWS[:5], np.full((1, 3), 1e9)])
    batch_embedding = model.transform(rows)
    assert np.isfinite(batch_embedding[:-1]).all()
    tolerances = {"atol": 1e-5 * batch_embedding[:300].std(), "rtol": 1e-5}
    np.testing.assert_allclose(model.transform(rows[::-1])[::-1], batch_embedding, **tolerances)
    np.testing.assert_allclose(
        np.vstack([model.transform(row[None]) for row in rows[::37]]), batch_embedding[::37], **tolerances
    )
    assert np.isnan(model.transform(np.full((2, 3), np.nan))).all()
    assert model.transform(rows[:0]).shape == (0, 2)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_model_round_trips_through_arrays_and_json(case):
    model = fit_cached_model(*case)
    arrays, attributes = model.to_state()
    assert all(array.dtype.kind in "biufU" for array in arrays.values())
    loaded = Model.from_state(arrays, json.loads(json.dumps(attributes, allow_nan=False)))
    np.testing.assert_array_equal(loaded.transform(NEW_ROWS), model.transform(NEW_ROWS))


@pytest.mark.parametrize("method", GRAPH_METHOD_NAMES)
def test_graph_method_unrolls_swiss_roll_from_few_landmarks(method):
    assert compute_r2(fit_cached_model(method).transform(ROWS), TRUE_COORDINATES)[0] > 0.97


@pytest.mark.parametrize("method", [name for name in METHOD_NAMES if name not in ("tsne", "multilevel")])
def test_embedded_distances_are_invariant_to_rigid_motion(method):
    rows, rotation = make_s_curve(200)[0], np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    labels = (rows[:, 1] > np.median(rows[:, 1])).astype(int)
    original_distances, moved_distances = (
        pdist(pf.LandmarkEmbedding(method=method, scale="center").fit_transform(values, labels))
        for values in (rows, rows @ rotation + 7)
    )
    assert np.linalg.norm(moved_distances - original_distances) < 0.03 * np.linalg.norm(original_distances)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_transform_reproduces_coordinates_of_deduplicated_landmarks(method):
    rows = make_s_curve(120)[0]
    model = fit_exact(np.repeat(rows, 3, axis=0), method, np.repeat(make_cyclic_labels(120), 3), k=8)
    assert len(model.coordinates) == 120
    assert model.coordinates.std(axis=0).min() > 0
    np.testing.assert_allclose(model.transform(rows), model.coordinates, atol=1e-4 * model.coordinates.std())


@pytest.mark.parametrize("method", GRAPH_METHOD_NAMES)
def test_disconnected_components_are_unfolded_and_separated(method):
    true_coordinates = np.random.default_rng(0).uniform(0, [2, 1.5], (2, 150, 2))
    components = [
        np.column_stack([coordinates, np.sin(coordinates[:, 0]) / 4 + 100 * i])
        for i, coordinates in enumerate(true_coordinates)
    ]
    model = fit_exact(np.vstack(components), method)
    first, second = (model.transform(component + 1e-3) for component in components)
    assert model.fit_metadata["connected_components"] == 2
    assert (
        min(compute_r2(first, true_coordinates[0]).max(), compute_r2(second, true_coordinates[1]).max()) > 0.8
    )
    assert np.linalg.norm(first.mean(axis=0) - second.mean(axis=0)) > 4 * max(
        first.std(0).max(), second.std(0).max()
    )


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_components"), [(14, 4, 2), (40, 1, 1), (40, 70, 3), (60, 2, 2)]
)
def test_small_input_gives_finite_embedding(method, n_rows, n_features, n_components):
    rows = np.random.default_rng(n_rows).integers(0, 200, (n_rows, n_features))
    embedding = fit_rows(
        rows, Settings(method=method, n_components=n_components), make_cyclic_labels(n_rows)
    ).transform(rows + 0.25)
    assert embedding.shape == (n_rows, n_components)
    assert np.isfinite(embedding).all()


@pytest.mark.parametrize("method", [name for name in METHOD_NAMES if METHODS[name].options])
def test_options_accept_defaults_and_reject_invalid_values(method):
    rows, defaults = make_s_curve(60)[0], dict(METHODS[method].options)
    implicit_embedding, explicit_embedding = (
        pf.LandmarkEmbedding(method=method, options=options).fit_transform(rows, make_cyclic_labels(60))
        for options in (None, defaults)
    )
    assert np.array_equal(implicit_embedding, explicit_embedding)
    for name in defaults:
        with pytest.raises(UsageError, match=f"{name} must be"):
            pf.LandmarkEmbedding(method=method, options={name: -3}).fit(rows, make_cyclic_labels(60))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "lel"}, "Unknown method 'lel'.*hessian-lle"),
        ({"method": PCA}, "Unknown method"),
        ({"out_of_sample": "spline"}, "Unknown map 'spline'.*regressor"),
        ({"method": "lpp", "options": {"sgima": 1}}, "Unknown option 'sgima'.*sigma"),
        ({"method": "pca", "options": {"reg": 1}}, "takes none"),
        ({"method": "lle", "options": {"reg": "much"}}, "reg must be a number"),
        ({"method": "lle", "options": {"reg": np.nan}}, "reg must be a number"),
        ({"method": "slle", "options": {"alpha": 2}}, "from 0 to 1"),
        ({"method": "lpp", "options": {"center": "no"}}, "true or false"),
        ({"method": "eigenmaps", "options": {"weights": "cold"}}, "heat or binary"),
        ({"method": "hessian-lle", "n_neighbors": 5}, "at least 6 neighbors"),
        ({"method": "hessian-lle", "n_components": 30}, "neighbors"),
        ({"method": "ltsa", "n_neighbors": 3, "options": {"include_self": False}}, "at least 4 neighbors"),
        ({"method": "tsne", "n_components": 4}, "1 to 3 components"),
        ({"method": "isomap", "out_of_sample": "eigenfunctions"}, "no eigenfunctions"),
    ],
)
def test_invalid_settings_raise_without_data(settings, message):
    with pytest.raises(UsageError, match=message):
        Settings(**settings).validate_input(10_000, 50, has_labels=True)


@pytest.mark.parametrize(
    ("settings", "required_memory"),
    [({"method": "kernel-pca"}, "20.00 GB"), ({"out_of_sample": "kernel"}, "60.00 GB")],
)
def test_dense_matrices_above_memory_limit_raise(settings, required_memory):
    with pytest.raises(PatchfoldError, match=f"needs {required_memory}.*Lower `n_landmarks`"):
        Settings(n_landmarks=50_000, **settings).validate_input(10**6, 3, has_labels=False)
    Settings(n_landmarks=50_000, **settings).validate_input(1000, 3, has_labels=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": PCA()},
        {"out_of_sample": Ridge()},
        {"method": "kernel-pca", "options": {"kernel": np.inner}},
    ],
)
def test_to_json_rejects_python_objects(settings):
    with pytest.raises(UsageError, match="arrays and JSON only"):
        Settings(**settings).to_json()


@pytest.mark.parametrize("method", ["ltsa", "hessian-lle"])
@pytest.mark.parametrize(
    ("n_rows", "height", "noise"),
    [(4000, 5, 0), (6000, 5, 0), (3000, 10, 0.1), (3000, 21, 0.3), (40_000, 21, 0.5)],
)
def test_selected_landmark_count_recovers_both_coordinates(method, n_rows, height, noise):
    rows, true_coordinates = make_swiss_roll(n_rows, n_rows, height, noise)
    assert (
        compute_r2(
            fit_rows(rows, Settings(method=method, scale="none")).transform(rows), true_coordinates
        ).min()
        > 0.98
    )


def test_explicit_n_landmarks_is_not_exceeded():
    rows = make_swiss_roll(4000, 4000, 5)[0]
    assert len(fit_rows(rows, Settings(method="ltsa", n_landmarks=266, scale="none")).coordinates) <= 266


def test_kernel_mapper_limits_landmarks_to_validated_count():
    rows, settings = make_swiss_roll(9000)[0], Settings(out_of_sample="kernel")
    assert (
        get_max_landmark_count(build_landmark_graph(sample_rows(rows, settings), settings))
        == settings.method_spec.default_n_landmarks
    )
