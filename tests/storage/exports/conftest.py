"""Read-only stores with small chunks, so that every export spans several."""

import shutil
import uuid

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import patchfold as pf
from patchfold.storage.store import array_layout as layout

NOTE_STRINGS = [
    "plain",
    "=1+1",
    "-x",
    "@a",
    "+b",
    " =2",
    'say "hi", twice',
    "two\nlines",
    "größe",
    "",
    "<b>&$\\x$",
]


def embed_with_small_chunks(source, path, **keywords):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_CHUNK_BYTES", 2048)
        return pf.embed(source, path, **{"method": "pca"} | keywords)


@pytest.fixture(scope="session")
def embed():
    return embed_with_small_chunks


@pytest.fixture(scope="session")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1000, 4)) * [5, 3, 1, 0.1], columns=list("abcd"))
    frame.loc[[3, 700], list("abcd")] = np.nan
    frame["=note"] = np.resize(NOTE_STRINGS, len(frame))
    frame["status"] = np.where(frame["a"] > 0, "high", "low")
    frame["when"] = pd.date_range("2026-01-01", periods=len(frame), freq="min")
    return frame


@pytest.fixture(scope="session")
def table(frame, tmp_path_factory):
    return embed_with_small_chunks(frame, tmp_path_factory.mktemp("table") / "table.zarr", y="status")


@pytest.fixture
def mutable_table(table, tmp_path):
    """Return a copy of the `table` store that a test may modify."""
    return pf.open(shutil.copytree(table.path, tmp_path / "own.zarr"))


@pytest.fixture(scope="session")
def scene():
    values = np.random.default_rng(1).normal(size=(3, 20, 30, 5))
    values[:, :4, :6] = np.nan
    coordinates = {
        "time": pd.date_range("2026-03-01", periods=3),
        "y": np.linspace(50, 40, 20),
        "x": np.linspace(0, 15, 30),
        "area": (("y", "x"), np.arange(600.0).reshape(20, 30)),
        "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
    }
    return xr.DataArray(values, coordinates, ("time", "y", "x", "band"), attrs={"grid_mapping": "crs"})


@pytest.fixture(scope="session")
def cube(scene, tmp_path_factory):
    return embed_with_small_chunks(scene, tmp_path_factory.mktemp("cube") / "cube.zarr", n_components=3)


@pytest.fixture
def bucket():
    name = f"memory://{uuid.uuid4().hex}"
    yield name
    fsspec.filesystem("memory").rm(name, recursive=True)
