"""Throughput and latency of `patchfold append STORE -`."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa

import patchfold as pf
from scripts.benchmarks.harness import Context, Result
from scripts.benchmarks.inputs import generate_swiss_roll

_N_FEATURES, _INITIAL_ROW_COUNT = 32, 20_000


def _generate_readings(row_count: int) -> pd.DataFrame:
    """Return the initial rows and `row_count` more, with a time and 32 features."""
    values = generate_swiss_roll(_INITIAL_ROW_COUNT + row_count, _N_FEATURES)[0].astype(np.float64).round(5)
    frame = pd.DataFrame(values).add_prefix("sensor_")
    return frame.assign(time=pd.date_range("2027-01-01", periods=len(frame), freq="s"))


def _encode(frame: pd.DataFrame, stream_format: str) -> bytes:
    if stream_format == "JSON Lines":
        return frame.to_json(orient="records", lines=True, date_format="iso").encode()
    table, sink = pa.Table.from_pandas(frame, preserve_index=False), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=10_000)
    return sink.getvalue().to_pybytes()


@contextmanager
def _start_append(context: Context, frame: pd.DataFrame) -> Iterator[tuple[IO[bytes], IO[bytes], int]]:
    """Embed the initial rows of `frame`, and yield the stdin, stdout and pid of a process that appends to them."""
    path = context.scratch_directory / "pipes.zarr"
    shutil.rmtree(path, ignore_errors=True)
    pf.embed(frame[:_INITIAL_ROW_COUNT], path)
    command = [sys.executable, "-m", "patchfold", "append", str(path), "-", "--json", "--quiet"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        yield process.stdin, process.stdout, process.pid


def _send_rows(stdin: IO[bytes], stdout: IO[bytes], data: bytes, total_rows: int) -> float:
    """Write `data`, and return the seconds until a commit reports `total_rows`."""
    start = time.perf_counter()
    stdin.write(data)
    stdin.flush()
    while json.loads(stdout.readline())["total_rows"] < total_rows:
        pass
    return time.perf_counter() - start


def benchmark_throughput(context: Context) -> Iterator[Result]:
    """Time a running process, from the first byte to the last commit, with default settings."""
    for stream_format, target, row_count in (
        ("Arrow", 200_000, 3_000_000),
        ("JSON Lines", 50_000, 1_000_000),
    ):
        row_count //= 3 if context.quick else 1
        frame = _generate_readings(row_count + 1)
        with _start_append(context, frame) as (stdin, stdout, pid):
            first_row, other_rows = frame[_INITIAL_ROW_COUNT:][:1], frame[_INITIAL_ROW_COUNT + 1 :]
            _send_rows(stdin, stdout, _encode(first_row, stream_format), _INITIAL_ROW_COUNT + 1)
            seconds = _send_rows(stdin, stdout, _encode(other_rows, stream_format), len(frame))
            detail = f"{row_count:,} rows; {psutil.Process(pid).memory_info().rss / 1e6:.0f} MB resident"
        yield Result(
            f"{stream_format} pipe, 32 columns", row_count / seconds, "rows/s", target, detail=detail
        )


def benchmark_latency(context: Context) -> Iterator[Result]:
    """Time single rows from their write to their commit. The first, which includes start-up, is not counted."""
    frame = _generate_readings(10 if context.quick else 60)
    with _start_append(context, frame) as (stdin, stdout, _):
        durations = [
            _send_rows(stdin, stdout, _encode(frame[index : index + 1], "JSON Lines"), index + 1)
            for index in range(_INITIAL_ROW_COUNT, len(frame))
        ][1:]
    detail = f"median {np.median(durations):.2f} s"
    yield Result("a row is readable after, at worst", max(durations), "s", at_most=1, detail=detail)


PARTS = (benchmark_throughput, benchmark_latency)
