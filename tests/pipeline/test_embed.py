import subprocess
import sys
import warnings

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import patchfold as pf
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.settings import Settings
from patchfold.pipeline.ingest.digest import digest_rows
from patchfold.pipeline.passes.transform import map_dask_rows
from tests.datasets import compute_r2, make_swiss_roll
from tests.pipeline.helpers import (
    FAST_SETTINGS,
    assert_same_embedding,
    make_swiss_roll_rows,
    read_files,
    save_zarr,
)

pytestmark = pytest.mark.usefixtures("small_chunks")

ROWS = make_swiss_roll_rows()


@pytest.fixture(scope="module")
def expected():
    """Return the embedding from an in-memory fit, without the pipeline."""
    return fit_rows(ROWS, Settings(**FAST_SETTINGS)).transform(ROWS)


def test_swiss_roll_store_opens_in_xarray_and_zarr(tmp_path):
    rows, truth = make_swiss_roll(6000, noise=0.02)
    rows[[5, 700], 1] = np.nan, np.inf
    store = pf.embed(save_zarr(tmp_path / "in", rows, (1000, 3)), tmp_path / "out", method="ltsa")
    valid = np.isfinite(rows).all(axis=1)
    assert compute_r2(store.embedding[:][valid], truth[valid]).min() > 0.95
    assert store.info()["no_data_rows"] == (store.status == 2).sum() == np.isnan(store.novelty).sum() == 2
    for consolidated in (True, False):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            data = xr.open_zarr(tmp_path / "out", consolidated=consolidated).load()
        assert data.embedding.dims == ("row", "component")
        assert (data.embedding.dtype, data.novelty.dtype, data.status.dtype) == ("f4", "f4", "u1")
        np.testing.assert_array_equal(data.embedding, store.embedding)
        np.testing.assert_array_equal(data.status, np.where(valid, 1, 2))
        np.testing.assert_array_equal(data.model_version, 0)
        assert np.isnan(data.embedding.values[~valid]).all()
    assert list(zarr.open(tmp_path / "out")["models"].group_keys()) == ["0"]


def _make_array_with_unknown_chunks():
    padded = da.from_array(np.insert(ROWS, [0] * 500, -999, axis=0), chunks=(500, 3))
    return padded[padded[:, 0] > -999]


INPUT_FACTORIES = {
    "array": lambda path: ROWS,
    "fortran": lambda path: np.asfortranarray(ROWS),
    "zarr by rows": lambda path: save_zarr(path, ROWS, (700, 3)),
    "zarr of prime chunks": lambda path: save_zarr(path, ROWS, (1009, 3)),
    "zarr v2 by columns": lambda path: save_zarr(path, ROWS, (3000, 1), zarr_format=2),
    "dask": lambda path: da.from_array(ROWS, chunks=(450, 3)),
    "dask by columns": lambda path: da.from_array(ROWS, chunks=(-1, 1)),
    "dask with empty chunks": lambda path: da.from_array(ROWS, chunks=((0, 1000, 0, 2000), 3)),
    "dask with unknown chunks": lambda path: _make_array_with_unknown_chunks(),
    "several": lambda path: [
        ROWS[:10],
        da.from_array(ROWS[10:900]),
        save_zarr(path, ROWS[900:], (64, 3)),
    ],
}


@pytest.mark.parametrize("input_type", INPUT_FACTORIES)
def test_embedding_is_independent_of_chunking(tmp_path, expected, input_type):
    assert_same_embedding(
        pf.embed(INPUT_FACTORIES[input_type](tmp_path / "in"), tmp_path / "out", **FAST_SETTINGS).embedding,
        expected,
    )


@pytest.mark.parametrize("resources", [{"workers": 1}, {"workers": 5}, {"memory": "1MB"}])
def test_embedding_is_independent_of_resources(tmp_path, expected, resources):
    assert_same_embedding(pf.embed(ROWS, tmp_path / "out", **FAST_SETTINGS, **resources).embedding, expected)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("shape", [(50, 60), (3, 1000), (5, 2, 300), (2, 30, 50)])
def test_cube_keeps_its_dimensions(tmp_path, expected, shape, lazy):
    cube = ROWS.reshape(*shape, 3)
    store = pf.embed(da.from_array(cube, chunks=20) if lazy else cube, tmp_path / "out", **FAST_SETTINGS)
    assert_same_embedding(zarr.open(tmp_path / "out")["embedding"][:], expected.reshape(*shape, 2))
    assert_same_embedding(store.embedding[1], expected.reshape(*shape, 2)[1])


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_labels_are_stored_as_metadata(tmp_path, wrap):
    labels = np.array(["left", "rïght"])[(ROWS[:, 0] > 0).astype(int)]
    store = pf.embed(wrap(ROWS), tmp_path / "out", y=labels, **FAST_SETTINGS)
    assert store["label"][:].tolist() == labels.tolist()
    assert xr.open_zarr(tmp_path / "out").label.values.tolist() == labels.tolist()


def test_each_input_is_recorded_with_row_digest(tmp_path):
    parts = np.split(ROWS, [1234])
    paths = [save_zarr(tmp_path / f"{index}.zarr", part, (100, 3)) for index, part in enumerate(parts)]
    recorded = pf.embed(paths, tmp_path / "out", **FAST_SETTINGS).info()["sources"]
    assert [(part["location"], part["rows"]) for part in recorded] == [(paths[0], 1234), (paths[1], 1766)]
    assert [int(part["digest"], 16) for part in recorded] == [digest_rows(part, 0) for part in parts]


def test_apply_transforms_new_rows_and_omits_model(tmp_path):
    store, new_rows = pf.embed(ROWS, tmp_path / "fitted", **FAST_SETTINGS), make_swiss_roll_rows(900, seed=5)
    applied = store.apply(new_rows, tmp_path / "applied")
    assert_same_embedding(applied.embedding, store.model.transform(new_rows))
    assert not any(name.startswith("models") for name in read_files(tmp_path / "applied"))
    with pytest.raises(pf.PatchfoldError, match="holds no model"):
        applied.apply(new_rows, tmp_path / "again")
    with_model = store.apply(new_rows, tmp_path / "with", with_model=True)
    assert_same_embedding(with_model.model.transform(new_rows), applied.embedding)
    assert with_model.verify() == applied.verify() == []


def test_apply_rejects_wrong_feature_count_and_own_store(tmp_path):
    store = pf.embed(ROWS, tmp_path / "fitted", **FAST_SETTINGS)
    with pytest.raises(pf.PatchfoldError, match=r"3 features, but .* has 2"):
        store.apply(ROWS[:, :2], tmp_path / "applied")
    with pytest.raises(pf.PatchfoldError, match="holds the model"):
        store.apply(ROWS, store, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["fitted"]


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        ("nowhere.zarr", {}, "does not exist"),
        (np.empty((0, 3)), {}, "empty"),
        (np.arange(9.0), {}, "1-D"),
        (da.ones(9), {}, "1-D"),
        (np.full((9, 3), "a"), {}, "numer|number"),
        (ROWS[:3], {}, "Too few rows"),
        (ROWS, {"n_components": 4}, "4 components"),
        (ROWS, {"n_neighbors": 0}, "n_neighbors"),
        (ROWS, {"n_component": 2}, "Unknown keyword 'n_component'.*n_components"),
        (ROWS, {"memory": "plenty"}, "500MB"),
        (ROWS, {"workers": 0}, "workers"),
        (ROWS * np.nan, {}, "NaN|no data"),
    ],
)
def test_invalid_input_raises_one_line_and_writes_nothing(tmp_path, rows, keywords, message):
    with pytest.raises(pf.PatchfoldError, match=message) as raised:
        pf.embed(rows, tmp_path / "out", **keywords)
    assert "\n" not in str(raised.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("index", [7, -1, np.s_[250:520], np.s_[::7, 1], np.s_[::-1], [3, 1], np.s_[..., 0]])
def test_stored_array_indexing_matches_numpy(tmp_path, index):
    embedding = pf.embed(ROWS[:600], tmp_path / "out", method="pca").embedding
    np.testing.assert_array_equal(embedding[index], zarr.open(tmp_path / "out")["embedding"][:][index])


def test_map_dask_rows_accepts_any_chunking():
    lazy = map_dask_rows(
        lambda rows: rows[:, :2] + rows[:, 2:], _make_array_with_unknown_chunks().rechunk({1: 1}), ROWS[:, :2]
    )
    np.testing.assert_array_equal(lazy.compute(), ROWS[:, :2] + ROWS[:, 2:])
    maxima = map_dask_rows(lambda rows: rows.max(axis=1), da.from_array(ROWS, (100, 2)), ROWS[:, 0])
    np.testing.assert_array_equal(maxima.compute(), ROWS.max(axis=1))


def test_small_input_imports_no_heavy_library(tmp_path):
    np.save(tmp_path / "in.npy", ROWS)
    script = "import sys, patchfold; patchfold.embed('in.npy', 'out', method='lle'); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "patchfold.pipeline.embed" in process.stdout.split(), process.stderr
    assert not {"dask", "distributed", "sklearn", "pandas", "xarray"} & set(process.stdout.split())
