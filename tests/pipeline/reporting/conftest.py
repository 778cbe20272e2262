"""Store fixtures: those of the export tests, and one with known clusters."""

import shutil

import pytest

import patchfold as pf
from tests.pipeline.reporting.topics import INJECTION_STRINGS, TOPIC_SIZES, make_topic_rows
from tests.storage.exports.conftest import (
    cube,
    embed,
    embed_with_small_chunks,
    frame,
    mutable_table,
    scene,
    table,
)

__all__ = ["cube", "embed", "frame", "mutable_table", "scene", "table"]


@pytest.fixture(scope="session")
def topic_rows():
    rows = make_topic_rows(TOPIC_SIZES)
    rows["remark"] = [*INJECTION_STRINGS, *[""] * (len(rows) - len(INJECTION_STRINGS))]
    return rows


@pytest.fixture(scope="session")
def topic_store(topic_rows, tmp_path_factory):
    """A read-only store whose two principal components separate the clusters."""
    path = tmp_path_factory.mktemp("topics") / "topics.zarr"
    return embed_with_small_chunks(topic_rows, path, y="kind", keep=["title", "when", "serial", "remark"])


@pytest.fixture
def writable_topic_store(topic_store, tmp_path):
    return pf.open(shutil.copytree(topic_store.path, tmp_path / "own.zarr"))
