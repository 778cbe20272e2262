"""Folders of Parquet files."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from patchfold.storage.sources import open_source

FRAME = pd.DataFrame(np.random.default_rng(0).random((48, 2)), columns=["a", "b"])


@pytest.mark.parametrize(
    ("directory", "part"), [("d.parquet", "part.{}.parquet"), ("d", "{}_0"), ("d", "p{}.parq")]
)
def test_parts_are_in_natural_order_without_marker_files(tmp_path, directory, part):
    (root := tmp_path / directory).joinpath("_temporary").mkdir(parents=True)
    for number in range(12):
        FRAME[4 * number : 4 * number + 4].to_parquet(root / part.format(number))
    for name in ("_temporary/part.0.parquet", ".part.0.parquet", "_metadata"):
        FRAME.to_parquet(root / name)
    (root / "_SUCCESS").touch()
    (root / "README.md").write_text("make_readings")
    source = open_source(root)
    np.testing.assert_array_equal(source.read(0, source.n_rows), FRAME)
    earlier = sorted(part.location for part in source.parts)
    assert [part.location for part in open_source(root, order=earlier).parts] == earlier


def test_partition_keys_match_dask(tmp_path):
    frame = FRAME.assign(year=np.arange(48) % 3 * 4 + 2, site=["north/1", "south"] * 24)
    frame.to_parquet(tmp_path / "d", partition_cols=["year", "site"], index=False)
    expected, source = dd.read_parquet(tmp_path / "d").compute(), open_source(tmp_path / "d", labels="site")
    np.testing.assert_array_equal(source.read(0, 48), expected[["a", "b"]])
    observed = {name: values.tolist() for name, values in source.read_metadata_columns(0, 48).items()}
    assert (source.label_column, observed) == ("site", expected[["year", "site"]].to_dict("list"))


def test_directory_url(tmp_path):
    root = f"memory://{tmp_path.name}/d"
    for number in (10, 2):
        FRAME[number:].to_parquet(f"{root}/day={number}/part", index=False)
    source = open_source(root)
    np.testing.assert_array_equal(source.read(0, 84), pd.concat([FRAME[2:], FRAME[10:]]))
    assert source.read_metadata_columns(45, 47)["day"].tolist() == [2, 10]
