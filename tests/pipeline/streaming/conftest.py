import shutil

import pytest

import patchfold as pf
from tests.pipeline.streaming.helpers import INITIAL_ROW_COUNT, make_readings


@pytest.fixture(scope="session")
def readings_store_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("readings") / "store"
    pf.embed(make_readings(0, INITIAL_ROW_COUNT), path, method="pca")
    return path


@pytest.fixture
def store(readings_store_path, tmp_path):
    return pf.open(shutil.copytree(readings_store_path, tmp_path / "store"))
