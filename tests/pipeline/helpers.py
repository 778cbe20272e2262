"""Inputs and assertions shared by the end-to-end tests."""

import os
import time
from pathlib import Path

import numpy as np
import zarr
from click.testing import CliRunner

from patchfold.cli import main
from tests.datasets import make_swiss_roll

#: Settings that fit in a few hundredths of a second.
FAST_SETTINGS = {"method": "lle", "n_landmarks": 200}
FAST_FLAGS = ("--method", "lle", "--landmarks", "200")


def make_swiss_roll_rows(n=3000, seed=1):
    return make_swiss_roll(n, seed, noise=0.02)[0].astype(np.float32)


def save_zarr(path, rows, chunks, **keywords):
    zarr.create_array(str(path), data=rows, chunks=chunks, overwrite=True, **keywords)
    return str(path)


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def read_files(directory):
    """Return the content of each file under `directory`, except the lock file, which filelock may delete."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def flip_bit(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


def assert_same_embedding(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.nanstd(expected))


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.01)


def count_written_chunks(store):
    return len(list(Path(store).glob("status/c/*")))


def save_many_chunk_input(path):
    """Write a Zarr input of many short tasks, so that a test can interrupt the transform pass."""
    rows = np.tile(make_swiss_roll_rows(4096), (1, 16))
    array = zarr.create_array(str(path), shape=(400 * len(rows), 48), chunks=rows.shape, dtype=rows.dtype)
    array[: len(rows)] = rows
    for index in range(1, 400):
        (path / f"c/{index}").mkdir()
        os.link(path / "c/0/0", path / f"c/{index}/0")
    return str(path)


def build_s3_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test-key-id",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
