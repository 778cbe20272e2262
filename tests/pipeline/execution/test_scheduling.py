"""Passes as Dask graphs on the threaded scheduler."""

import io
import threading
import time
import warnings
import weakref
from collections import Counter
from dataclasses import replace
from itertools import chain

import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from dask.diagnostics import ProgressBar
from dask.utils import key_split
from scipy import sparse

import patchfold as pf
from patchfold.errors import DataWarning, warn
from patchfold.pipeline.execution.engine import map_blocks, start_engine
from patchfold.pipeline.execution.inputs import open_input
from patchfold.pipeline.execution.resources import Resources
from tests.pipeline.helpers import FAST_SETTINGS, make_swiss_roll_rows

pytestmark = pytest.mark.usefixtures("small_chunks")

ROWS = make_swiss_roll_rows()


def count_tasks(command):
    """Return the number of Dask tasks that `command` runs, by the name that the dashboard would show."""
    counts = Counter()
    with Callback(pretask=lambda key, *_: counts.update([key_split(key)])):
        command()
    return counts


@pytest.mark.parametrize("wrap", [np.asarray, lambda rows: da.from_array(rows, chunks=256)])
def test_callback_sees_named_tasks_of_embed(tmp_path, wrap):
    counts = count_tasks(lambda: pf.embed(wrap(ROWS), tmp_path / "out", **FAST_SETTINGS))
    assert min(counts["patchfold-scan"], counts["patchfold-transform"]) >= len(ROWS) / 512
    assert counts["patchfold-scan-merge"] > 0


def test_callback_sees_named_tasks_of_other_commands(tmp_path, monkeypatch):
    monkeypatch.setattr("patchfold.pipeline.execution.engine_base._STORE_CHUNKS_PER_TASK", 2)
    store, pairs = pf.embed(ROWS, tmp_path / "out", **FAST_SETTINGS), np.column_stack([np.arange(50)] * 2)
    commands = {
        "verify": store.verify,
        "transform": lambda: store.apply(ROWS, tmp_path / "applied"),
        "partition": lambda: pf.graph(ROWS, tmp_path / "graph"),
        "align": lambda: pf.align(store, store, pairs, tmp_path / "aligned"),
        "scan": lambda: pf.LandmarkEmbedding(**FAST_SETTINGS).fit(da.from_array(ROWS)),
    }
    for name, command in commands.items():
        assert count_tasks(command)[f"patchfold-{name}"] > 1, name


def test_dask_progress_bar_completes_for_each_pass(tmp_path):
    output = io.StringIO()
    with ProgressBar(out=output, dt=0.01):
        pf.embed(ROWS, tmp_path / "out", **FAST_SETTINGS)
    bars = output.getvalue().split("\n")[:-1]
    assert len(bars) == 2 and all("100% Completed" in bar for bar in bars)


def test_single_task_pass_bypasses_dask(tmp_path):
    assert not count_tasks(lambda: pf.embed(ROWS[:20], tmp_path / "out", method="pca", workers=1))


@pytest.mark.parametrize(
    ("workers", "batch_size", "fan_in"), [(1, 100, 2), (3, 7, 3), (4, 1, 2), (2, 100, 16)]
)
def test_reduction_merges_every_span_once_in_row_order(workers, batch_size, fan_in):
    def list_rows(span, source):
        time.sleep(0.002 * (span.start % 3))  # so that tasks finish out of order
        return list(range(*span))

    def concatenate(results):
        assert 2 <= len(results) <= fan_in
        return list(chain(*results))

    source = open_input(ROWS)
    with start_engine(Resources(workers)) as engine:
        plan = replace(engine.plan_pass(source), task_rows=70, batch_size=batch_size)
        merged = engine.reduce_rows(list_rows, concatenate, source, plan, name="test", fan_in=fan_in)
    assert merged == list(range(len(ROWS)))


def test_reduction_holds_few_results_for_many_tasks():
    class Result:
        pass

    live_results, live_counts, source = weakref.WeakSet(), [], open_input(ROWS)

    def create_result(*_, **__):
        live_results.add(result := Result())
        live_counts.append(len(live_results))
        return result

    with start_engine(Resources(workers=2)) as engine:
        plan = replace(engine.plan_pass(source), task_rows=3)
        engine.reduce_rows(create_result, create_result, source, plan, name="test", fan_in=4)
    assert len(live_counts) > 1000 and max(live_counts) < 32


def test_failed_task_cancels_running_tasks():
    started, block_starts, source = threading.Event(), [], open_input(ROWS)

    def record_block(first_row, block):
        started.set()
        block_starts.append(first_row)
        time.sleep(0.02)

    def run_task(span, source):
        if span.start == 0:
            started.wait(60)
            raise ZeroDivisionError
        list(map_blocks(record_block, source, span, ROWS[0].nbytes))

    with start_engine(Resources(workers=2)) as engine, pytest.raises(ZeroDivisionError):
        list(engine.map_rows(run_task, source, replace(engine.plan_pass(source), task_rows=1000)))
    assert 0 < len(block_starts) < 1000


def test_task_warning_follows_caller_filters():
    def run_pass():
        with start_engine(Resources(workers=2)) as engine:
            list(engine.map_spans(lambda span: warn(f"from row {span.start}"), 20, 10, name="test"))

    with pytest.warns(DataWarning) as records:
        run_pass()
    assert sorted(str(record.message) for record in records) == ["from row 0", "from row 10"]
    with warnings.catch_warnings(action="error"), pytest.raises(DataWarning):
        run_pass()


@pytest.mark.parametrize(
    ("convert", "fill_value"), [(lambda chunk: np.ma.masked_equal(chunk, 0), np.nan), (sparse.csr_array, 0)]
)
def test_dask_chunks_are_converted_whatever_the_meta(convert, fill_value):
    rows = np.maximum(ROWS, 0)
    lazy = da.from_array(rows, chunks=(700, 2)).map_blocks(convert, meta=rows[:0])
    np.testing.assert_array_equal(open_input(lazy).read(0, len(rows)), np.where(rows == 0, fill_value, rows))
