"""Stores on file systems that have no server-side copy, or an asynchronous one."""

import errno
import os
import shutil
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_array_equal

import patchfold as pf
from patchfold.storage.fs import remote
from patchfold.storage.fs.location import Location, resolve_location

ROWS = np.random.default_rng(0).normal(size=(60, 4))


class RenamingFileSystem(LocalFileSystem):
    """Like SFTP and FTP: URLs have a host, directories must be created, and there is a rename but no copy."""

    protocol = "renaming"
    cp_file = fsspec.AbstractFileSystem.cp_file

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix(f"{cls.protocol}://host")

    def mv(self, source, destination):
        os.replace(source, destination)


class NonReplacingFileSystem(RenamingFileSystem):
    """Like SMB: a rename fails if the destination exists, and `copy` works without `cp_file`."""

    protocol = "nonreplacing"

    def mv(self, source, destination):
        if os.path.exists(destination):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        os.rename(source, destination)

    def copy(self, source, destination):
        shutil.copyfile(source, destination)


class AsynchronousCopyFileSystem(MemoryFileSystem):
    """Like Azure: the destination is empty while a copy is pending. A copy takes `poll_count` requests for its size."""

    protocol = "pending"
    poll_count = 2

    def __init__(self, **options):
        super().__init__(**options)
        self.pending_copies = {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("pending://"))

    def cp_file(self, source, destination):
        self.pipe_file(destination, b"")
        self.pending_copies[destination] = [source] * self.poll_count

    def size(self, path):
        if sources := self.pending_copies.get(path):
            source = sources.pop()
            if not sources:
                super().cp_file(source, path)
        return super().size(path)


for filesystem_class in (RenamingFileSystem, NonReplacingFileSystem, AsynchronousCopyFileSystem):
    fsspec.register_implementation(filesystem_class.protocol, filesystem_class, clobber=True)


@pytest.fixture(params=["renaming", "nonreplacing"])
def server_url(request, tmp_path):
    return f"{request.param}://host{tmp_path}"


def embed_and_append(output):
    pf.embed(ROWS[:30], output, method="pca")
    store = pf.embed(ROWS[:50], output, method="pca", overwrite=True)
    store.append(ROWS[50:])
    assert len(store) == 60 and store.verify() == []
    return store.embedding[:]


def test_store_on_file_server_equals_local_store(server_url, tmp_path, tmp_path_factory):
    expected = embed_and_append(tmp_path_factory.mktemp("local") / "map.zarr")
    assert_array_equal(embed_and_append(f"{server_url}/map.zarr"), expected)
    assert os.listdir(tmp_path) == ["map.zarr"]
    assert not list(Path(tmp_path, "map.zarr/status").glob(".*"))


def test_file_server_rejects_write_revoked_just_before_rename(server_url, monkeypatch):
    location, move_file = resolve_location(f"{server_url}/store"), remote.FileServer.move_file

    def take_over_then_move(*arguments):
        monkeypatch.undo()
        with location.acquire_fencing_token() as winner:
            winner.write("x/c/0", b"winner")
        move_file(*arguments)

    monkeypatch.setattr(remote.FileServer, "move_file", take_over_then_move)
    with (
        location.acquire_fencing_token() as stalled,
        pytest.raises(pf.PatchfoldError, match="another took over"),
    ):
        stalled.write("x/c/0", b"stalled")
    assert location.read("x/c/0") == b"winner"


def test_glob_matches_keep_host(server_url, tmp_path):
    (tmp_path / "a.csv").touch()
    assert Location(f"{server_url}/*.csv").glob() == [Location(f"{server_url}/a.csv")]


def test_staged_file_outlives_asynchronous_copy(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "_COPY_POLL_SECONDS", 0)
    expected = embed_and_append(tmp_path / "map.zarr")
    assert_array_equal(embed_and_append(f"pending://{uuid.uuid4().hex}/map.zarr"), expected)


def test_unfinished_copy_times_out(monkeypatch):
    monkeypatch.setattr(remote, "_COPY_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(AsynchronousCopyFileSystem, "poll_count", 1000)
    with pytest.raises(pf.PatchfoldError, match=r"copy to .* did not finish"):
        pf.embed(ROWS, f"pending://{uuid.uuid4().hex}/map.zarr", method="pca")
