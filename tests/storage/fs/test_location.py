"""Fencing, background writes and crash recovery of `Location`."""

import errno
import os
import pickle
import stat
import uuid

import fsspec
import numpy as np
import pytest

import patchfold as pf
from patchfold.storage.fs import staging
from patchfold.storage.fs.location import Location, resolve_location

ROWS = np.random.default_rng(0).random((50, 3))


@pytest.fixture(params=["disk", "memory"])
def location(request, tmp_path):
    return resolve_location(
        tmp_path / "a[1]" if request.param == "disk" else f"memory://{uuid.uuid4().hex}/a[1]"
    )


def test_only_latest_fencing_token_can_write(location):
    with location.acquire_fencing_token() as first:
        first.write("x/c/0", b"first")
        with location.acquire_fencing_token() as second:
            for change in (
                lambda: first.write("x/c/0", b"late"),
                lambda: first.delete("x/c/0"),
                first.remove,
            ):
                with pytest.raises(pf.PatchfoldError, match="another took over"):
                    change()
            pickle.loads(pickle.dumps(second)).write("y", b"second")
    with pytest.raises(pf.PatchfoldError, match="another took over"):
        second.write("y", b"late")
    assert {key: location.read(key) for key in location.list_keys()} == {"x/c/0": b"first", "y": b"second"}


def test_background_writes_are_ordered_and_readable(location):
    with location.write_in_background() as background:
        for index in range(20):
            background.write("x", b"%d" % index)
        assert background.read("x") == b"19"


def test_location_uses_explicit_filesystem():
    filesystem = fsspec.filesystem("reference", fo={"folder/file": b"content"})
    with (Location("reference://folder", filesystem) / "file").open() as file:
        assert file.read() == b"content"


def test_local_protocol_resolves_to_path(tmp_path):
    assert pf.embed(ROWS, f"local://{tmp_path}/out", method="pca").path == str(tmp_path / "out")


@pytest.mark.parametrize("error_code", [errno.EINVAL, errno.EIO])
def test_directory_fsync_ignores_einval_and_raises_eio(tmp_path, monkeypatch, error_code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(os, "fsync", fsync)
    if error_code == errno.EINVAL:
        assert pf.embed(ROWS, tmp_path / "out", method="pca").append(ROWS[:5]).n_appended == 5
    else:
        with pytest.raises(pf.PatchfoldError, match=os.strerror(error_code)):
            pf.embed(ROWS, tmp_path / "out", method="pca")


def test_store_is_restored_after_failure_between_renames(tmp_path, monkeypatch):
    output, rename = tmp_path / "out", os.rename
    pf.embed(ROWS, output, method="pca")

    def fail_rename_to_output(source, target):
        if str(target) == str(output):
            raise OSError(errno.EIO, "gone")
        rename(source, target)

    monkeypatch.setattr(staging, "_exchange_directories", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(pf.PatchfoldError, match="gone"):
        patch.setattr(os, "rename", fail_rename_to_output)
        pf.embed(ROWS[:40], output, method="pca", overwrite=True)
    assert not output.exists()
    assert len(pf.embed(ROWS, output, method="pca")) == 50
    assert len(pf.embed(ROWS[:40], output, method="pca", overwrite=True)) == 40
    assert os.listdir(tmp_path) == ["out"]
