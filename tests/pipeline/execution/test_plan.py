import json
import logging
import tracemalloc
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
from dask.utils import parse_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

import patchfold as pf
from patchfold.pipeline.execution.engine import start_engine
from patchfold.pipeline.execution.inputs import open_input
from patchfold.pipeline.execution.plan import build_plan
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.passes.transform import _group_chunks_into_spans, rechunk_columns
from tests.pipeline.helpers import (
    FAST_FLAGS,
    FAST_SETTINGS,
    make_swiss_roll_rows,
    read_files,
    run_cli,
    save_zarr,
)

property_settings = settings(max_examples=200, derandomize=True, deadline=None)


def make_source_stub(n_rows, n_features, chunk_rows):
    chunk_bytes = chunk_rows * n_features * 4
    sizes = {"n_rows": n_rows, "n_features": n_features, "chunk_rows": chunk_rows}
    return SimpleNamespace(
        **sizes, dtype=np.dtype("f4"), read_bytes=2 * chunk_bytes, name="in.zarr", parts=()
    )


@property_settings
@given(*(st.integers(1, maximum) for maximum in (10**10, 20_000, 5000, 70_000, 64)))
def test_plan_aligns_tasks_to_output_chunks_within_memory(n_rows, n_features, chunk_rows, unit_rows, threads):
    plan = build_plan(
        make_source_stub(n_rows, n_features, chunk_rows), Resources(memory="2GB"), threads, threads, unit_rows
    )
    assert plan.task_rows % unit_rows == 0
    assert 1 <= plan.thread_count <= threads and plan.working_bytes <= 2e9
    assert plan.block_bytes >= 4 * n_features


def test_plan_aligns_tasks_to_source_chunks():
    assert build_plan(make_source_stub(10**7, 128, 62_500), Resources(), 2, 2, 31_250).task_rows % 62_500 == 0


def test_chunk_larger_than_memory_raises():
    with pytest.raises(pf.PatchfoldError, match=r"in.zarr takes 800 MB.*`memory`"):
        build_plan(make_source_stub(10**7, 100, 10**6), Resources(memory="100MB"), 2, 2)


@pytest.mark.parametrize(
    ("text", "size"), [("2GB", 2e9), ("1.5 gib", 1.5 * 2**30), ("500M", 5e8), (3e9, 3e9)]
)
def test_memory_parsing_matches_dask(text, size):
    assert Resources(memory=text).memory_bytes == size == parse_bytes(text)


@property_settings
@given(st.sets(st.integers(0, 20)), st.integers(1, 5))
def test_spans_cover_exactly_the_missing_chunks(chunks, chunks_per_task):
    spans = list(_group_chunks_into_spans(sorted(chunks), 10, 10 * chunks_per_task, 205))
    assert [row for span in spans for row in range(*span)] == [
        row for row in range(205) if row // 10 in chunks
    ]
    assert all(stop - start <= 10 * chunks_per_task for start, stop in spans)


@property_settings
@given(st.lists(st.integers(0, 30)), st.integers(1, 12))
def test_rechunk_columns_preserves_rows(split_indices, size):
    chunks = [
        chunk["a"].tolist()
        for chunk in rechunk_columns(({"a": a} for a in np.split(np.arange(30), sorted(split_indices))), size)
    ]
    assert chunks == [list(range(start, min(start + size, 30))) for start in range(0, 30, size)]


def test_tasks_start_in_row_order(small_chunks):
    started, source = [], open_input(make_swiss_roll_rows(20_000))
    with start_engine(Resources(workers=1)) as engine:
        plan = engine.plan_pass(source)
        list(engine.map_rows(lambda span, source: started.append(span), source, plan))
    assert started == list(plan.iter_spans()) and len(started) > 20


def test_apply_on_wide_rows_stays_within_memory(tmp_path):
    rows = np.tile(make_swiss_roll_rows(300), (1, 700))
    store = pf.embed(rows, tmp_path / "fitted", **FAST_SETTINGS)
    source = save_zarr(tmp_path / "wide", np.tile(rows, (25, 1)), (200, 2100))
    tracemalloc.start()
    store.apply(source, tmp_path / "out", memory="20MB", workers=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 < 25 * rows.nbytes / 3


def test_ten_billion_lazy_rows_start_without_full_graph(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise InterruptedError

    monkeypatch.setattr("patchfold.pipeline.passes.scan._ScanTask.scan_block", raise_interrupt)
    rows = da.ones((10**10, 8), chunks=(100_000, 8), dtype="f4")
    with pytest.raises(InterruptedError):
        pf.embed(rows, tmp_path / "out")


def test_dry_run_estimates_and_writes_nothing(tmp_path):
    source = save_zarr(tmp_path / "in", make_swiss_roll_rows(50_000), (10_000, 3))
    command = ("embed", source, "-o", tmp_path / "out", *FAST_FLAGS)
    assert all(word in run_cli(*command, "--dry-run").stdout for word in ("memory", "output size", "time"))
    estimate = json.loads(run_cli(*command, "--dry-run", "--json").stdout)
    assert not (tmp_path / "out").exists()
    run_cli(*command)
    assert 0.5 < estimate["output_bytes"] / sum(map(len, read_files(tmp_path / "out").values())) < 2
    assert run_cli(*command, "--dry-run", "-d", 1).exit_code == 1


def test_dry_run_handles_neighbor_embedding_and_all_missing_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("patchfold.pipeline.estimate._PILOT_ROWS", 1000)
    rng = np.random.default_rng(0)
    rows = np.tile(rng.normal(size=(10, 60)) * 3, (600, 1)) + rng.normal(size=(6000, 60))
    estimate = pf.estimate(rows, tmp_path / "out")
    assert (
        0.4
        < estimate["output_bytes"] / sum(map(len, read_files(pf.embed(rows, tmp_path / "out")).values()))
        < 2
    )
    assert pf.estimate(rows * np.nan, tmp_path / "none")["seconds"] > 0


def test_progress_uses_bar_on_terminal_and_log_lines_otherwise(
    tmp_path, monkeypatch, caplog, capsys, small_chunks
):
    monkeypatch.setattr("patchfold.pipeline.execution.progress.LOG_INTERVAL_SECONDS", 0)
    caplog.set_level(logging.INFO, "patchfold")
    pf.embed(make_swiss_roll_rows(), tmp_path / "a", **FAST_SETTINGS)
    assert sum(line.startswith("Transforming") and line.endswith("left") for line in caplog.messages) > 3
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    pf.embed(make_swiss_roll_rows(), tmp_path / "b", **FAST_SETTINGS)
    assert "\rTransforming: 100%" in capsys.readouterr().err
