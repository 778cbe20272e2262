"""A store that uses what format 3 adds: a primary key, a schema, an updated row and deleted rows.

`python -m tests.storage.store.test_format_3 PATH` writes it, as it wrote `tests/fixtures/format-3.zarr`.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import patchfold as pf
from tests.pipeline.erasure.helpers import encode_scaled_rows, find_files_containing
from tests.storage.store.test_released_formats import make_cluster_table

FIXTURE_PATH = Path(__file__).parents[2] / "fixtures" / "format-3.zarr"
FEATURES = list("abcdef")
TABLE = pd.concat([make_cluster_table(0, 0, 600), make_cluster_table(1, 600, 160)], ignore_index=True).assign(
    time=pd.date_range("2027-01-01", periods=760, freq="min", tz="Europe/Paris")
)
UPDATED_ROW, DELETED_ROWS = 11, [3, 650, 750]
UPDATED_TABLE = TABLE.assign(c=np.where(TABLE.index == UPDATED_ROW, 0.5, TABLE.c))


def build_store(path):
    """Write the store at `path`, from tables in memory, so that it records no file location."""
    store = pf.embed(TABLE[:600], path, primary_key="tag", y="kind")
    store.append(TABLE[600:720], batch_id="second")
    store.update()
    store.append(TABLE[720:], batch_id="third")
    store.append(UPDATED_TABLE.iloc[[UPDATED_ROW]])
    store.delete(TABLE.tag[DELETED_ROWS].tolist())
    return store


@pytest.fixture(params=["new", "fixture"])
def store(request, tmp_path):
    if request.param == "new":
        return build_store(tmp_path / "store")
    return pf.open(shutil.copytree(FIXTURE_PATH, tmp_path / "store"))


def test_format_3_store_is_readable_and_accepts_every_change(store):
    assert store.verify() == [] and store.model.schema.columns["a"].role == "numeric"
    dataset = xr.open_zarr(store.path)
    assert np.flatnonzero(dataset.status == 3).tolist() == DELETED_ROWS
    assert dataset.tag.values.tolist() == TABLE.tag.mask(TABLE.index.isin(DELETED_ROWS), "").tolist()
    assert dataset.time.attrs["timezone"] == "UTC"
    for version in (0, 1):
        is_selected = ((dataset.model_version == version) & (dataset.status == 1)).values
        errors = (
            store.load_model(version).transform(UPDATED_TABLE[is_selected]) - dataset.embedding[is_selected]
        )
        assert np.mean(np.abs(errors).max(axis=1) < 1e-2) > 0.9  # the others were next to an erased landmark

    assert store.append(UPDATED_TABLE[4:600]).n_appended == 0
    old_values = encode_scaled_rows(store.model, TABLE[FEATURES].to_numpy()[[UPDATED_ROW]])
    assert find_files_containing(store.path, old_values)
    assert store.delete([TABLE.tag[UPDATED_ROW]]).rows == [UPDATED_ROW]
    assert find_files_containing(store.path, old_values) == []
    new_rows = make_cluster_table(0, 760, 100).assign(c=lambda table: table.c - 6, time=TABLE.time[0])
    assert store.append(new_rows).novel_fraction > 0.5
    assert store.update().model_version == 2 and store.verify() == []


if __name__ == "__main__":
    build_store(sys.argv[1])
