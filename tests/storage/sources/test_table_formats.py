"""Delta, Iceberg and Hudi tables are rejected, however their Parquet files are named in the input."""

import uuid

import fsspec
import numpy as np
import pandas as pd
import pytest

from patchfold.errors import PatchfoldError
from patchfold.storage.sources import open_source

FRAME = pd.DataFrame(np.random.default_rng(0).random((20, 2)), columns=["a", "b"])
METADATA_FILES = [
    ("Delta", "_delta_log/00000000000000000000.json"),
    ("Hudi", ".hoodie/hoodie.properties"),
    ("Iceberg", "metadata/v2.metadata.json"),
    ("Iceberg", f"metadata/00001-{uuid.UUID(int=1)}.gz.metadata.json"),
]


@pytest.fixture(params=["disk", "memory"])
def warehouse(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


def write_table(root, *metadata_keys):
    files = {f"data/day={day}/part-0.parquet": FRAME.to_parquet() for day in (1, 2)}
    for key, content in (files | dict.fromkeys(metadata_keys, b"{}")).items():
        with fsspec.open(f"{root}/{key}", "wb") as file:
            file.write(content)


@pytest.mark.parametrize(("format_name", "metadata_key"), METADATA_FILES)
@pytest.mark.parametrize(
    "suffix",
    ["", "/t", "/t/*", "/t/data/day=1", "/t/data/day=*", "/t/data/day=1/part-0.parquet", "/**/*.parquet"],
)
def test_any_part_of_table_is_rejected(warehouse, format_name, metadata_key, suffix):
    write_table(f"{warehouse}/t", metadata_key)
    with pytest.raises(PatchfoldError, match=f"/t is an? {format_name} table"):
        open_source(warehouse + suffix)


def test_symlink_into_table_is_rejected(tmp_path):
    write_table(tmp_path / "t", METADATA_FILES[0][1])
    (tmp_path / "latest").symlink_to(tmp_path / "t/data/day=2")
    with pytest.raises(PatchfoldError, match="Delta"):
        open_source(tmp_path / "latest")


def test_iceberg_remedy_names_latest_metadata_file(warehouse):
    write_table(warehouse, "metadata/v9.metadata.json", "metadata/v10.metadata.json")
    with pytest.raises(PatchfoldError, match=r"metadata/v10\.metadata\.json"):
        open_source(warehouse)


def test_parquet_next_to_table_or_unrelated_metadata_is_read(warehouse):
    write_table(f"{warehouse}/t", METADATA_FILES[0][1])
    write_table(warehouse, "metadata/samples.metadata.json")
    assert open_source(f"{warehouse}/data").n_rows == 40
