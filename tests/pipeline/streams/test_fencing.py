"""Fencing of tasks that outlive their run, and of concurrent writers when locking fails."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import count

import numpy as np
import pytest
from distributed import Client, LocalCluster

import patchfold as pf
from patchfold.pipeline.execution import cluster
from patchfold.storage.fs.local import LocalBackend
from tests.pipeline.helpers import assert_same_embedding, read_files
from tests.pipeline.streams.helpers import INNER_ROWS, OUTER_ROWS


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="module")
def client():
    loopback_options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **loopback_options) as local_cluster,
        Client(local_cluster, set_as_default=False) as client,
    ):
        yield client


def interrupt_with_stale_task(monkeypatch, command, next_command):
    """Interrupt `command` while a worker is about to rename a chunk, and resume that worker after `next_command`."""
    is_blocked, may_resume, has_finished, first_write_lock = (
        *(threading.Event() for _ in range(3)),
        threading.Lock(),
    )
    replace, next_batch = os.replace, cluster.distributed.as_completed.next_batch

    def blocking_replace(source_path, path):
        if "embedding/c/" not in str(path) or not first_write_lock.acquire(blocking=False):
            return replace(source_path, path)
        is_blocked.set()
        may_resume.wait(60)
        try:
            return replace(source_path, path)
        finally:
            has_finished.set()

    def interrupt_when_blocked(self):
        while not is_blocked.wait(0.01):
            if self.has_ready():
                return next_batch(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", blocking_replace)
        patch.setattr(cluster.distributed.as_completed, "next_batch", interrupt_when_blocked)
        with pytest.raises(KeyboardInterrupt):
            command()
        try:
            result = next_command()
        finally:
            may_resume.set()
        assert has_finished.wait(60)
    return result


def test_stale_append_task_leaves_store_unchanged(store, client, monkeypatch):
    def append_other_rows():
        store.append(OUTER_ROWS[:500])
        return read_files(store.path)

    monkeypatch.setattr("patchfold.pipeline.append._SMALL_BYTES", 100)
    committed_files = interrupt_with_stale_task(
        monkeypatch, lambda: store.append(INNER_ROWS[1000:1600], client=client), append_other_rows
    )
    assert read_files(store.path) == committed_files
    assert_same_embedding(store.embedding[1000:], store.model.transform(OUTER_ROWS[:500]))


@pytest.mark.parametrize("command", ["embed", "apply", "update"])
def test_stale_task_leaves_replacement_store_unchanged(command, client, tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", INNER_ROWS[:300])
    original_store, output_path = (
        pf.embed(tmp_path / "rows.npy", tmp_path / "first", method="lle"),
        tmp_path / "out",
    )
    commands = {
        "embed": lambda: pf.embed(INNER_ROWS[:300], output_path, method="pca", client=client),
        "apply": lambda: original_store.apply(INNER_ROWS[:300], output_path, client=client),
        "update": lambda: original_store.update(refit=True, output=output_path, client=client),
    }
    committed_files = interrupt_with_stale_task(
        monkeypatch,
        commands[command],
        lambda: read_files(pf.embed(OUTER_ROWS[:300], output_path, method="pca", overwrite=True)),
    )
    assert read_files(output_path) == committed_files


def test_preempted_append_is_atomic_without_lock(store, tmp_path, monkeypatch):
    """Run a complete second append before each of the first writer's renames in turn."""
    store.append(INNER_ROWS[1000:1010])
    monkeypatch.setattr(LocalBackend, "lock", lambda *_: nullcontext())
    replace, outcomes = os.replace, set()
    for preempted_rename in count(1):
        store_copy, rename_counter = (
            pf.open(shutil.copytree(store.path, tmp_path / str(preempted_rename))),
            count(1),
        )

        def replace_after_other_writer(
            source_path,
            path,
            store_copy=store_copy,
            rename_counter=rename_counter,
            preempted_rename=preempted_rename,
        ):
            if next(rename_counter) == preempted_rename:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(store_copy.append, OUTER_ROWS[:20]).result()
            replace(source_path, path)

        monkeypatch.setattr(os, "replace", replace_after_other_writer)
        acknowledged_rows = INNER_ROWS[:0]
        with suppress(pf.PatchfoldError):
            acknowledged_rows = INNER_ROWS[1010 : 1010 + store_copy.append(INNER_ROWS[1010:1040]).n_appended]
        if next(rename_counter) <= preempted_rename:
            break
        assert_same_embedding(
            store_copy.embedding[1010:],
            store_copy.model.transform(np.vstack([acknowledged_rows, OUTER_ROWS[:20]])),
        )
        assert store_copy.verify() == []
        outcomes.add(len(acknowledged_rows))
    assert outcomes == {0, 30}


def test_estimator_runs_inside_dask_task(client):
    def fit_transform(**keywords):
        return pf.LandmarkEmbedding(method="pca", **keywords).fit_transform(INNER_ROWS[:300])

    for keywords in ({}, {"client": client.scheduler.address}):
        with Client(client.scheduler.address):
            tasks = [client.submit(fit_transform, **keywords, pure=False) for _ in range(2)]
            for task in tasks:
                assert_same_embedding(task.result(timeout=60), tasks[0].result(timeout=60))
    assert_same_embedding(tasks[0].result(), fit_transform())
