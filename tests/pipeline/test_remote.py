"""Inputs and outputs on remote file systems."""

import socket
import threading
import uuid

import fsspec
import pytest
import s3fs
import xarray as xr

import patchfold as pf
from patchfold.storage.fs.location import resolve_location
from patchfold.storage.fs.remote import RemoteBackend
from patchfold.storage.store.store import StoreGroup
from tests.pipeline.helpers import (
    FAST_FLAGS,
    FAST_SETTINGS,
    assert_same_embedding,
    make_swiss_roll_rows,
    read_files,
    run_cli,
    save_zarr,
)

pytestmark = pytest.mark.usefixtures("small_chunks")

ROWS = make_swiss_roll_rows(600)


def read_all_files(url):
    location = resolve_location(url)
    return {key: location.read(key) for key in location.list_keys()}


def test_s3_embed_matches_local_and_repairs_missing_chunk(bucket, tmp_path):
    source, output = save_zarr(f"{bucket}/in.zarr", ROWS, (256, 3)), f"{bucket}/out.zarr"
    assert run_cli("embed", source, "-o", output, *FAST_FLAGS).exit_code == 0
    assert_same_embedding(
        xr.open_zarr(output).embedding, pf.embed(ROWS, tmp_path / "local", **FAST_SETTINGS).embedding
    )
    original_files = read_all_files(output)
    assert not any(b"test-secret" in content or b"test-key" in content for content in original_files.values())
    s3fs.S3FileSystem().rm(f"{output}/novelty/c/1")
    assert "novelty/c/1" in run_cli("verify", output).stdout
    assert "Recomputing 1 " in run_cli("embed", source, "-o", output, *FAST_FLAGS).stderr
    assert read_all_files(output) == original_files


def test_interrupted_overwrite_resumes_from_every_step(monkeypatch, tmp_path):
    def overwrite_store(output):
        return pf.embed(ROWS[:200], output, method="pca", n_components=1, overwrite=True, workers=1)

    expected = read_files(overwrite_store(tmp_path / "local"))
    expected.pop("status/.lock", None)
    memory, root, snapshots = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}", []
    pf.embed(ROWS, f"{root}/out", method="pca")

    snapshot_lock = threading.RLock()

    def snapshot_before(method):
        def wrapper(*arguments):
            with snapshot_lock:
                snapshots.append(f"{root}-{len(snapshots)}")
                for key, content in read_all_files(root).items():
                    if not key.endswith(".lock"):
                        memory.pipe_file(f"{snapshots[-1]}/{key}", content)
                return method(*arguments)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("write", "delete"):
            patch.setattr(RemoteBackend, name, snapshot_before(getattr(RemoteBackend, name)))
        overwrite_store(f"{root}/out")
    for snapshot in [root, *snapshots]:
        if (group := StoreGroup.open(f"{snapshot}/out", unfinished=True)).finished:
            assert pf.Store(group).verify() == []
        overwrite_store(f"{snapshot}/out")
        assert read_all_files(snapshot) == {f"out/{key}": content for key, content in expected.items()}


def test_missing_bucket_error_omits_credentials(bucket):
    result = run_cli("demo", "--rows", 100, "-o", f"{bucket}-absent/out.zarr?token=hush")
    assert (
        result.exit_code == 1 and f"{bucket}-absent/out.zarr" in result.stderr and "hush" not in result.stderr
    )


def test_unreachable_service_error_names_output(bucket, monkeypatch):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        s3fs.S3FileSystem.clear_instance_cache()
        with pytest.raises(pf.PatchfoldError, match=f"Cannot read {bucket}/out: Could not connect"):
            pf.embed(ROWS, f"{bucket}/out", **FAST_SETTINGS)
