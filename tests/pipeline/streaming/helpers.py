"""Sensor readings, and a `patchfold append` subprocess."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa

FEATURES = ["flow", "heat", "load"]
INITIAL_ROW_COUNT = 300
TIMEOUT_SECONDS = 300


def make_readings(start, stop):
    """Return readings `start` to `stop`, with an id, a time and three features."""
    values = np.random.default_rng(0).normal(size=(stop, 3))[start:].round(4)
    frame = pd.DataFrame(values, columns=FEATURES)
    frame.insert(0, "id", np.arange(start, stop))
    frame.insert(1, "time", pd.Timestamp("2027-01-01") + pd.to_timedelta(frame["id"], unit="s"))
    return frame


def encode(frame, stream_format):
    """Return `frame` as the bytes of JSON Lines, CSV or an Arrow stream."""
    if stream_format == "jsonl":
        return frame.to_json(orient="records", lines=True, date_format="iso").encode()
    if stream_format == "csv":
        return frame.to_csv(index=False).encode()
    table, sink = pa.Table.from_pandas(frame, preserve_index=False), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=16)
    return sink.getvalue().to_pybytes()


def assert_appended(store, frame):
    """Assert that the rows after the initial ones are exactly those of `frame`."""
    np.testing.assert_array_equal(store["id"][INITIAL_ROW_COUNT:], frame["id"])
    np.testing.assert_array_equal(store["time"][INITIAL_ROW_COUNT:], frame["time"])
    expected = store.model.transform(frame[FEATURES].to_numpy())
    np.testing.assert_allclose(store.embedding[INITIAL_ROW_COUNT:], expected, atol=1e-4)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timeout"
        time.sleep(0.02)


@contextmanager
def start_append(store, *arguments):
    """Yield a `patchfold append --json` process with unbuffered pipes, and kill it afterwards."""
    command = [sys.executable, "-m", "patchfold", "append", store.path, "--json", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def read_commit(process):
    """Block until `process` prints a commit, and return it."""
    line = process.stdout.readline()
    assert line, process.stderr.read().decode()
    return json.loads(line)
