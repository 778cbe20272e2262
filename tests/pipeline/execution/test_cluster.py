"""Passes on a LocalCluster of worker processes."""

import json
import os
import platform
import signal
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from dask.utils import key_split
from distributed import Client, LocalCluster, get_task_stream

import patchfold as pf
from patchfold.errors import DataWarning, warn
from patchfold.pipeline import embed as run
from patchfold.pipeline.execution.engine import start_engine
from patchfold.pipeline.execution.inputs import open_input
from patchfold.pipeline.execution.resources import Resources
from patchfold.storage.sources.arrays.array_source import ArraySource
from tests.pipeline.helpers import (
    FAST_FLAGS,
    FAST_SETTINGS,
    assert_same_embedding,
    build_s3_environment,
    count_written_chunks,
    make_swiss_roll_rows,
    read_files,
    run_cli,
    save_many_chunk_input,
    save_zarr,
    wait_until,
)

ROWS = make_swiss_roll_rows()
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def source(tmp_path, small_chunks):
    return save_zarr(tmp_path / "in.zarr", ROWS, (256, 3))


@pytest.fixture
def expected(tmp_path, source):
    return pf.embed(source, tmp_path / "local.zarr", **FAST_SETTINGS).embedding[:]


def test_passes_read_rows_on_workers_only(client, tmp_path, source, expected, monkeypatch):
    blocks_read, read_rows = [], ArraySource._read_stored_rows
    monkeypatch.setattr(
        ArraySource,
        "_read_stored_rows",
        lambda *arguments: blocks_read.append(block := read_rows(*arguments)) or block,
    )
    store = pf.embed(source, tmp_path / "out", **FAST_SETTINGS, client=client)
    assert_same_embedding(store.embedding, expected)
    assert_same_embedding(store.apply(source, tmp_path / "applied", client=client).embedding, expected)
    assert store.verify(client=client) == []
    assert sum(map(len, blocks_read)) < 1100  # both ends of the file, for its checkpoint


@pytest.mark.parametrize("wrap", [np.asarray, lambda rows: da.from_array(rows, chunks=(700, 2))])
def test_active_client_embeds_numpy_and_dask_arrays(client, tmp_path, expected, wrap):
    def count_executed_tasks():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    initial_count, labels = count_executed_tasks(), np.arange(len(ROWS))
    with Client(client.scheduler.address):
        store = pf.embed(wrap(ROWS), tmp_path / "out", **FAST_SETTINGS, y=labels)
    assert count_executed_tasks() > initial_count + 10
    assert_same_embedding(store.embedding, expected)
    np.testing.assert_array_equal(store["label"], labels)


def test_cli_accepts_scheduler_address_or_file(client, tmp_path, source, expected):
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    for name, scheduler in {"a": client.scheduler.address, "b": tmp_path / "scheduler.json"}.items():
        assert (
            run_cli("embed", source, "-o", tmp_path / name, *FAST_FLAGS, "--scheduler", scheduler).exit_code
            == 0
        )
        assert_same_embedding(pf.open(tmp_path / name).embedding, expected)


def test_workers_read_and_write_s3(client, s3_server, bucket, expected):
    client.run(lambda settings: __import__("os").environ.update(settings), build_s3_environment(s3_server))
    source = save_zarr(f"{bucket}/in.zarr", ROWS, (1000, 3))
    assert_same_embedding(
        pf.embed(source, f"{bucket}/out.zarr", **FAST_SETTINGS, client=client).embedding, expected
    )


def test_worker_loads_model_once(client, tmp_path, source):
    def count_loads():
        from patchfold.storage.store.store import _load_model

        return sum(_load_model.cache_info()[:2])

    initial_counts = client.run(count_loads)
    pf.embed(source, tmp_path / "out", **FAST_SETTINGS, client=client)
    assert max(count - initial_counts[worker] for worker, count in client.run(count_loads).items()) == 1


def test_scheduler_records_named_tasks_and_releases_results(client, tmp_path, source):
    with get_task_stream(client) as stream:
        pf.embed(source, tmp_path / "out", **FAST_SETTINGS, client=client)
    names = {key_split(record["key"]) for record in stream.data}
    assert names >= {"patchfold-scan", "patchfold-scan-merge", "patchfold-transform"}
    wait_until(lambda: not any(client.has_what().values()))


@pytest.mark.parametrize("payload_bytes", [0, 100_000])
def test_reduction_keeps_row_order_and_reissues_warnings(client, source, payload_bytes):
    padding, opened = bytes(payload_bytes), open_input(source)

    def list_rows(span, source):
        warn(f"from every task, {len(padding)}")
        if span.start == 700:
            warnings.warn(f"from one task, {payload_bytes}", UserWarning, stacklevel=1)
        return list(range(*span))

    def concatenate(results):
        return [row for result in results for row in result]

    with start_engine(Resources(client=client)) as engine, pytest.warns() as records:
        plan = replace(engine.plan_pass(opened), task_rows=70, batch_size=10)
        merged = engine.reduce_rows(list_rows, concatenate, opened, plan, name="test", fan_in=3)
    assert merged == list(range(len(ROWS)))
    messages = [(record.category, str(record.message)) for record in records]
    assert messages.count((DataWarning, f"from every task, {payload_bytes}")) == 1
    assert (UserWarning, f"from one task, {payload_bytes}") in messages


def test_lll_with_graph_matches_local_run(client, tmp_path, source):
    pf.graph(source, tmp_path / "graph")
    settings = {"method": "lll", "n_landmarks": 150, "options": {"graph": tmp_path / "graph"}}
    store = pf.embed(source, tmp_path / "out", **settings, client=client)
    assert_same_embedding(store.embedding, pf.embed(source, tmp_path / "local", **settings).embedding)


def test_version_mismatch_error_names_worker(client, tmp_path, source):
    def set_version(version):
        import patchfold

        patchfold.__version__ = version

    worker = min(client.nthreads())
    client.run(set_version, "0.0.1", workers=[worker])
    try:
        with pytest.raises(pf.PatchfoldError, match=f"{worker} is 0.0.1"):
            pf.embed(source, tmp_path / "out", **FAST_SETTINGS, client=client)
    finally:
        client.run(set_version, pf.__version__)
    assert not (tmp_path / "out").exists()


def test_output_inaccessible_to_workers_raises(client, source):
    with pytest.raises(pf.PatchfoldError, match="worker cannot see memory://private"):
        pf.embed(source, "memory://private", **FAST_SETTINGS, client=client)


def test_worker_error_propagates_unchanged(client, tmp_path, source):
    os.truncate(f"{source}/c/2/0", 40)
    with pytest.raises(pf.PatchfoldError, match=r"Cannot read .*in.zarr"):
        pf.embed(source, tmp_path / "out", **FAST_SETTINGS, client=client)


def test_unreachable_scheduler_raises(tmp_path, source, monkeypatch):
    monkeypatch.setattr("patchfold.pipeline.execution.cluster.CONNECT_TIMEOUT_SECONDS", 0.3)
    with (
        socket.socket() as bound_socket,
        pytest.raises(pf.PatchfoldError, match="Cannot reach the Dask scheduler"),
    ):
        bound_socket.bind(("127.0.0.1", 0))
        pf.embed(
            source,
            tmp_path / "out",
            **FAST_SETTINGS,
            client=f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}",
        )


def test_lost_scheduler_raises_and_run_resumes(tmp_path, source, expected, monkeypatch):
    monkeypatch.setattr("patchfold.pipeline.execution.cluster.CONNECT_TIMEOUT_SECONDS", 2)
    cluster = LocalCluster(n_workers=1, processes=False, protocol="tcp://", **LOOPBACK)
    fit = run.fit_model
    monkeypatch.setattr(run, "fit_model", lambda *arguments: (cluster.close(), fit(*arguments))[1])
    with cluster, pytest.raises(pf.PatchfoldError, match="Lost the connection"):
        pf.embed(source, tmp_path / "out", **FAST_SETTINGS, client=cluster.scheduler_address)
    monkeypatch.setattr(run, "fit_model", None)
    assert_same_embedding(pf.embed(source, tmp_path / "out", **FAST_SETTINGS).embedding, expected)


def test_killed_worker_does_not_change_output(client, tmp_path):
    source, worker_pid = save_many_chunk_input(tmp_path / "in.zarr"), min(client.run(os.getpid).values())
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(pf.embed, source, tmp_path / "out", **FAST_SETTINGS, client=client)
        wait_until(lambda: count_written_chunks(tmp_path / "out") or future.done())
        os.kill(worker_pid, signal.SIGKILL)
        assert not future.done()
        store = future.result()
    expected_store = pf.embed(source, tmp_path / "undisturbed", **FAST_SETTINGS)
    assert read_files(store).keys() == read_files(expected_store).keys()
    assert_same_embedding(store.embedding, expected_store.embedding)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires mallinfo2")
def test_worker_allocator_settings_are_restored_after_run(client, tmp_path, source):
    def measure_retained_bytes():
        import ctypes

        class HeapUsage(ctypes.Structure):
            _fields_ = (("arena_bytes", ctypes.c_size_t), ("other_fields", ctypes.c_size_t * 9))

        libc = ctypes.CDLL(None)
        libc.mallinfo2.restype = HeapUsage
        libc.malloc_trim(0)
        initial_bytes = libc.mallinfo2().arena_bytes
        blocks = [bytearray(20 << 20) for _ in range(3)]
        del blocks
        return libc.mallinfo2().arena_bytes - initial_bytes

    pf.embed(source, tmp_path / "out", method="pca", client=client)
    assert max(client.run(measure_retained_bytes).values()) < 10 << 20
