"""Keys and deletions in the outputs of `apply`, `align`, `export` and a refit, and in cubes."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import patchfold as pf
from tests.pipeline.erasure.helpers import encode_scaled_rows, encode_text, find_files_containing
from tests.pipeline.streams.helpers import INNER_ROWS, OUTER_ROWS

pytestmark = pytest.mark.filterwarnings("error::patchfold.errors.StoreWarning")

ROWS = np.concatenate([INNER_ROWS[:500], OUTER_ROWS[:200]]).astype(np.float64)
TABLE = pd.DataFrame(ROWS, columns=["x", "y", "z"]).assign(user=[f"user-{index:04}" for index in range(700)])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Write the input file. As in a large fit, most landmarks are not validation rows."""
    monkeypatch.chdir(tmp_path)
    for module in ("landmark.training.training_set", "incremental.partial_fit"):
        monkeypatch.setattr(f"patchfold.{module}.MAX_VALIDATION_ROWS", 100)
    TABLE[:500].to_csv("first.csv", index=False)


@pytest.mark.parametrize("command", ["apply", "export"])
def test_derived_store_keeps_primary_key(command):
    original = pf.embed("first.csv", "original", method="lle", primary_key="user")
    if command == "apply":
        original.apply("first.csv", "derived.zarr", with_model=True)
    else:
        original.export("derived.zarr", with_model=True)
    store = pf.open("derived.zarr")
    assert store.delete(["user-0007"]).rows == [7]
    patterns = [*encode_text("user-0007"), *encode_scaled_rows(original.model, ROWS[7:8])]
    assert find_files_containing(store.path, patterns) == []
    assert store.append(TABLE[400:600]).inserted == 100
    assert store.verify() == []


def test_delete_removes_every_applied_row_with_the_key():
    original = pf.embed("first.csv", "original", method="pca", primary_key="user")
    TABLE.iloc[[1, 2, 1]].to_csv("query.csv", index=False)
    assert original.apply("query.csv", "applied").delete(["user-0001"]).rows == [0, 2]


def test_applied_rows_without_key_column_are_deleted_by_number():
    original = pf.embed("first.csv", "original", method="pca", primary_key="user")
    assert original.apply(ROWS, "applied").delete(rows=[3]).n_deleted == 1


@pytest.mark.parametrize("method", ["multilevel", "lle"])
def test_rows_with_replaced_coordinates_are_erased_from_refit_output(method):
    """The refit interpolates the rows from memory, and embeds the updated rows from their new values."""
    store = pf.embed("first.csv", "original", method=method, primary_key="user")
    store.append(TABLE[500:])
    store.update()
    store.append(TABLE[:20].assign(x=TABLE.x + 3))
    with pytest.warns(pf.DataWarning, match="interpolated"):
        store.update(refit=True, output="refitted")
    refitted, row_indices = pf.open("refitted"), [*range(20), *range(500, 700, 5)]
    patterns = encode_scaled_rows(refitted.model, ROWS[row_indices])
    assert find_files_containing(refitted.path, patterns)
    refitted.delete(rows=row_indices)
    assert find_files_containing(refitted.path, patterns) == []


@pytest.mark.parametrize("with_model", [False, True])
def test_rows_are_erased_from_both_aligned_models(with_model):
    inputs = ROWS[:500], np.column_stack([ROWS[:400], ROWS[:400, 0] * ROWS[:400, 1] / 50])
    stores = [pf.embed(rows, f"store{index}", method="lle") for index, rows in enumerate(inputs)]
    pairs = np.column_stack([np.arange(100)] * 2)
    aligned = pf.align(*stores, pairs=pairs, output="aligned", with_model=with_model)
    first_model, second_model = (store.model for store in stores)
    patterns = [
        *encode_scaled_rows(first_model, inputs[0][:9]),
        *encode_scaled_rows(second_model, inputs[1][20:29]),
    ]
    assert aligned.delete(rows=[*range(9), *range(520, 529)]).n_deleted == 18
    assert find_files_containing(aligned.path, patterns) == [] and aligned.verify() == []
    if with_model:
        assert [len(aligned.load_model(version).coordinates) for version in (0, 1)] == [491, 391]


def test_pixels_are_erased_from_cube():
    cube = xr.DataArray(ROWS[:600].reshape(20, 30, 3), dims=("y", "x", "band"))
    store = pf.embed(cube, "cube", method="lle")
    patterns = encode_scaled_rows(store.model, ROWS[[35]])
    assert store.delete(rows=[35]).n_deleted == 1
    assert np.argwhere(store.status[:] == 3).tolist() == [[1, 5]]
    assert find_files_containing(store.path, patterns) == [] and store.verify() == []
    assert pf.embed(cube, "cube", method="lle").status[1, 5] == 3
