"""Concurrent writers on a loopback S3 server that delays requests or emulates the quirks of real services."""

import logging
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import patchfold as pf
from patchfold.storage.fs import conditional_put, lease
from patchfold.storage.fs.backend import LOCK_KEY
from patchfold.storage.fs.location import resolve_location
from tests.pipeline.conftest import S3_HOOKS
from tests.pipeline.helpers import assert_same_embedding
from tests.pipeline.streams.helpers import FAST_SETTINGS, INNER_ROWS, OUTER_ROWS

REVOKED_ROWS, COMMITTED_ROWS = INNER_ROWS[300:320], INNER_ROWS[400:410]
CONDITION_HEADERS = ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH")


@pytest.fixture(scope="module")
def store_files(tmp_path_factory):
    location = resolve_location(
        pf.embed(INNER_ROWS[:200], tmp_path_factory.mktemp("s3") / "s", y=np.ones(200, int), **FAST_SETTINGS)
    )
    return {key: location.read(key) for key in location.list_keys()}


@pytest.fixture
def remote_store(bucket, store_files):
    resolve_location(f"{bucket}/store").write_all(store_files)
    return pf.open(f"{bucket}/store")


def ignore_conditions(request):
    for name in CONDITION_HEADERS:
        request.pop(name, None)


def reject_conditions(request):
    return any(name in request for name in CONDITION_HEADERS) and ("501 Not Implemented", "NotImplemented")


def reject_quoted_etag(request):
    return '"' in request.get("HTTP_IF_MATCH", "") and ("412 Precondition Failed", "PreconditionFailed")


def require_quoted_etag(request):
    return '"' not in request.get("HTTP_IF_MATCH", '"') and ("412 Precondition Failed", "PreconditionFailed")


def make_conflict_hook():
    conflicted_paths = set()

    def hook(request):
        if any(name in request for name in CONDITION_HEADERS) and "partial" not in (
            path := request["PATH_INFO"]
        ):
            conflicted_paths.symmetric_difference_update([path])
            return path in conflicted_paths and ("409 Conflict", "ConditionalRequestConflict")
        return None

    return hook


def delay_put(suffix, action):
    """Run `action` once, after a PUT to a path that ends in `suffix` is received and before it is served."""
    once_lock = threading.Lock()

    def hook(request):
        if (
            request["REQUEST_METHOD"] == "PUT"
            and request["PATH_INFO"].endswith(suffix)
            and once_lock.acquire(False)
        ):
            action()

    S3_HOOKS.append(hook)


def assert_appended_rows(store, rows, labels):
    assert_same_embedding(store.embedding[200:], store.model.transform(rows))
    assert store["label"][200:].tolist() == labels
    assert store.verify() == []


@pytest.mark.parametrize(
    ("stalled_key", "quirks"),
    [
        ("embedding/c/0/0", []),
        ("store/zarr.json", []),
        ("label/c/0", [ignore_conditions]),
        ("store/zarr.json", [ignore_conditions]),
    ],
)
def test_stalled_append_cannot_overwrite_committed_rows(remote_store, stalled_key, quirks):
    def take_over():
        resolve_location(remote_store.path).delete(LOCK_KEY)  # as if the lease had expired
        remote_store.append(
            COMMITTED_ROWS, batch_id="winner", y=[0] * 10
        )  # zeros leave their chunk's bytes as they were

    S3_HOOKS.extend(quirks)
    delay_put(stalled_key, take_over)
    with pytest.raises(pf.PatchfoldError, match="another took over"):
        remote_store.append(REVOKED_ROWS, batch_id="loser", y=[7] * 20)
    assert_appended_rows(remote_store, COMMITTED_ROWS, [0] * 10)
    assert remote_store.append(COMMITTED_ROWS, batch_id="winner", y=[0] * 10).skipped


def test_late_commit_cannot_publish_other_writers_rows(remote_store):
    has_written, may_commit, winner = threading.Event(), threading.Event(), []
    with ThreadPoolExecutor(1) as pool:

        def take_over():
            resolve_location(remote_store.path).delete(LOCK_KEY)
            delay_put("batches/log/0.npz", lambda: has_written.set() or may_commit.wait(60))
            winner.append(pool.submit(remote_store.append, COMMITTED_ROWS, y=[0] * 10))
            has_written.wait(60)

        delay_put("store/zarr.json", take_over)
        try:
            with pytest.raises(pf.PatchfoldError, match="another took over"):
                remote_store.append(REVOKED_ROWS, y=[7] * 20)
        finally:
            may_commit.set()
        assert winner[0].result().start == 200
    assert_appended_rows(remote_store, COMMITTED_ROWS, [0] * 10)


def test_concurrent_appends_are_serialized_and_updatable(remote_store):
    def append(label):
        return remote_store.append(OUTER_ROWS[40 * label : 40 * label + 40], y=[label] * 40).start

    with ThreadPoolExecutor(3) as pool:
        order = np.argsort(list(pool.map(append, range(3))))
    assert_appended_rows(
        remote_store, OUTER_ROWS[:120].reshape(3, 40, 3)[order].reshape(-1, 3), np.repeat(order, 40).tolist()
    )
    assert remote_store.update().added > 0
    assert np.mean(pf.open(remote_store.path).model.novelty(OUTER_ROWS[120:400]) > 1) < 0.1
    assert not [
        key
        for key in resolve_location(remote_store.path).get_filesystem()[0].find(remote_store.path)
        if "/status/." in key
    ]


@pytest.mark.parametrize(
    "quirk", [reject_quoted_etag, require_quoted_etag, reject_conditions, make_conflict_hook()]
)
def test_expired_lease_takeover_and_commit_tolerate_service_quirks(bucket, quirk, monkeypatch, caplog):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    location = resolve_location(f"{bucket}/store")
    location.write_all({LOCK_KEY: b"left by a killed run", "zarr.json": b"old"})
    S3_HOOKS.append(quirk)
    with caplog.at_level(logging.INFO, "patchfold"), location.lock(wait=False) as fenced:
        fenced.write("zarr.json", b"new")
    assert location.read("zarr.json") == b"new" and location.read(LOCK_KEY) is None
    assert "Waiting" in caplog.text


def test_lease_raises_if_conditional_put_always_fails(bucket, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    monkeypatch.setattr(conditional_put, "_FIRST_PAUSE_SECONDS", 0)
    resolve_location(f"{bucket}/store").write(LOCK_KEY, b"left by a killed run")
    S3_HOOKS.extend([reject_quoted_etag, require_quoted_etag])
    with pytest.raises(pf.PatchfoldError, match="refuses a conditional put"):
        resolve_location(f"{bucket}/store").lock(wait=True).__enter__()


@pytest.mark.parametrize("protocol", ["s3", "memory"])
def test_renewed_lease_excludes_second_writer(protocol, request, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    root = request.getfixturevalue("bucket") if protocol == "s3" else f"memory://{uuid.uuid4().hex}"
    location = resolve_location(f"{root}/store")
    with location.lock(wait=False), pytest.raises(pf.PatchfoldError, match="Another run"):
        location.lock(wait=False).__enter__()
    assert location.read(LOCK_KEY) is None


def test_store_path_is_not_expanded_as_glob(bucket, store_files):
    for name in ("run1", "run[1]"):
        resolve_location(f"{bucket}/{name}/map.zarr").write_all(store_files)
    replaced = pf.embed(INNER_ROWS[:50], f"{bucket}/run[1]/map.zarr", method="pca", overwrite=True)
    assert len(replaced) == 50 and replaced.verify() == []
    assert set(resolve_location(f"{bucket}/run1/map.zarr").list_keys()) == store_files.keys()
    assert {key.partition("/")[0] for key in resolve_location(f"{bucket}/run[1]").list_keys()} == {"map.zarr"}
