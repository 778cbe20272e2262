import shutil

import pytest

import patchfold as pf
from tests.pipeline.conftest import bucket, s3_server, small_chunks
from tests.pipeline.streams.helpers import FAST_SETTINGS, INNER_ROWS

__all__ = ["bucket", "s3_server", "small_chunks"]


@pytest.fixture(scope="session")
def fitted_store_path(tmp_path_factory):
    """Return the path of a store of the Swiss roll's inner two thirds, in chunks of 256 rows."""
    path = tmp_path_factory.mktemp("fitted") / "store"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("patchfold.storage.store.array_layout._CHUNK_BYTES", 2048)
        pf.embed(INNER_ROWS[:1000], path, **FAST_SETTINGS)
    return path


@pytest.fixture
def store(fitted_store_path, tmp_path):
    return pf.open(shutil.copytree(fitted_store_path, tmp_path / "store"))
