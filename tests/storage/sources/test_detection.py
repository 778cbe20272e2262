"""Format detection, and the conversion instructions for unsupported formats."""

import contextlib
import gzip
import lzma
import sqlite3

import h5py
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from rasterio.rio.main import main_group as rio

from patchfold.errors import NoRowsError, PatchfoldError
from patchfold.storage.fs.location import Location
from patchfold.storage.sources import open_source
from patchfold.storage.sources.detection import detect_format

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)).round(3), columns=list("abc"))


def get_unsupported_format_message(path):
    with pytest.raises(PatchfoldError, match="not one that patchfold reads") as caught:
        open_source(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def write_sqlite(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        FRAME.to_sql("my_table", database, index=False)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.json", FRAME.to_json),
        ("a.orc", FRAME.to_orc),
        ("a.dta", lambda path: FRAME.to_stata(path, write_index=False)),
        ("a.sqlite", write_sqlite),
    ],
)
def test_suggested_table_conversion_preserves_values(tmp_path, monkeypatch, name, write):
    monkeypatch.chdir(tmp_path)
    write(name)
    exec(
        get_unsupported_format_message(name).partition("in Python: ")[2],
        {"pandas": pd, "sqlite3": sqlite3, "IN": name},
    )
    np.testing.assert_allclose(open_source("rows.parquet").read(0, 20), FRAME)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_suggested_image_conversion_preserves_pixels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
    Image.fromarray(pixels).save("a.png")
    arguments = get_unsupported_format_message("a.png").partition(": rio ")[2].replace("IN", "a.png").split()
    assert CliRunner().invoke(rio, arguments).exit_code == 0
    np.testing.assert_array_equal(open_source("scene.tif").read(0, 30), pixels.reshape(30, 3))


def test_loom_file_is_rejected(tmp_path):
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["matrix"] = FRAME.to_numpy()
    assert "read_loom" in get_unsupported_format_message(tmp_path / "a.loom")


@pytest.mark.parametrize(
    "name", ["a.CSV", "a.csv.1", "a.csv.2.gz", "a.log-20270101", "a.dat", "a.tsv.2027-01-01.xz"]
)
def test_rotated_log_is_detected_as_text(tmp_path, name):
    compress = {".gz": gzip.compress, ".xz": lzma.compress}.get((tmp_path / name).suffix, bytes)
    (tmp_path / name).write_bytes(compress(b"ENVIRONMENT,b\n1,2\n"))
    assert detect_format(Location.from_path(tmp_path / name)) == "text"


def test_empty_file_and_non_zarr_zip_are_rejected(tmp_path):
    (tmp_path / "a.csv").touch()
    with pytest.raises(NoRowsError):
        detect_format(Location.from_path(tmp_path / "a.csv"))
    FRAME.to_csv(tmp_path / "tables.zip")
    with pytest.raises(PatchfoldError, match="no Zarr store"):
        open_source(tmp_path / "tables.zip")
