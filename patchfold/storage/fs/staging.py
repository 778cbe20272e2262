"""Atomic outputs: each is written in a local workspace, then renamed or uploaded to its target."""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.backend import PARTIAL_SUFFIX
from patchfold.storage.fs.local import fsync_path
from patchfold.storage.fs.location import Location, resolve_location
from patchfold.storage.fs.remote import run_concurrently
from patchfold.storage.fs.storage_errors import make_locked_error

#: Marks a remote directory until its upload is complete, so that the next run may replace an interrupted upload.
UPLOADING_KEY = f".upload{PARTIAL_SUFFIX}"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's fcntl.h and fs.h
_ZARR_METADATA_NAMES = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")


def output_exists(target: Location) -> bool:
    """Return True if `target` is a file, or a non-empty directory other than an interrupted upload."""
    return next(target.list_keys(), None) is not None and target.read(UPLOADING_KEY) is None


def reject_existing_output(target: Location) -> None:
    if output_exists(target):
        raise PatchfoldError(f"{target} exists. Choose another output, or pass `overwrite=True`.")


def reject_directory(target: Location) -> None:
    if any(target.list_keys()) or (target.is_local and target.is_directory()):
        raise PatchfoldError(f"{target} is a directory, so it is left alone. Choose another output.")


@contextmanager
def open_workspace(target: Location) -> Iterator[Path]:
    """Yield an empty local directory.

    For a local `target` it is a locked sibling, from which the files of a killed run are removed first.
    """
    if not target.is_local:
        with (
            target.translate_errors("write to"),
            tempfile.TemporaryDirectory(prefix="patchfold-") as temporary_directory,
        ):
            yield Path(temporary_directory)
        return
    import filelock

    directory = target.path().with_name(f".{target.path().name[:200]}{PARTIAL_SUFFIX}")
    lock = filelock.FileLock(directory / "lock", blocking=False, fallback_to_soft=False)
    with target.translate_errors("write to"):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise make_locked_error(target.url) from None
        try:
            work_directory = directory / "work"
            restore_replaced(work_directory / "new", target)
            shutil.rmtree(work_directory, ignore_errors=True)
            work_directory.mkdir(0o700)  # the copy of a private file stays private
            yield work_directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            lock.release()


def install_output(source: Path | Location, target: Location, keep: Collection[str] = ()) -> None:
    """Replace `target` with the file or directory `source`. Call `discard_replaced` to delete a replaced directory.

    An object store cannot rename, so its old files are deleted first, except the keys in `keep`, which are overwritten.
    """
    source = resolve_location(source)
    with target.translate_errors("write to", OSError if target.is_local else Exception):
        if target.is_local:
            _replace_path(source.path(), target.path())
        else:
            _upload_output(source, target, keep)


def restore_replaced(source: Path | Location, target: Location) -> None:
    """Roll back an `install_output` that was killed between its two directory renames."""
    if (
        target.is_local
        and (old_path := _get_backup_path(resolve_location(source).path())).exists()
        and not target.exists()
    ):
        with target.translate_errors("write to"):
            os.rename(old_path, target.path())


def discard_replaced(source: Location) -> None:
    """Delete the directory that `install_output` replaced with `source`, if there is one."""
    if source.is_local and (old_path := _get_backup_path(source.path())).exists():
        shutil.rmtree(old_path, ignore_errors=True)


def _get_backup_path(new_path: Path) -> Path:
    return new_path.with_name(f".{new_path.name[:200]}.replaced")


def _replace_path(new_path: Path, target_path: Path) -> None:
    if target_path.exists():
        # The new data must be on disk before the old data is unlinked.
        for entry in (*new_path.rglob("*"), new_path):
            fsync_path(entry)
        _copy_permissions(target_path, new_path)
    if not (target_path.is_dir() and new_path.is_dir()):
        os.replace(new_path, target_path)
        return
    if _exchange_directories(new_path, target_path):
        os.rename(new_path, _get_backup_path(new_path))
    else:
        os.rename(target_path, _get_backup_path(new_path))
        try:
            os.rename(new_path, target_path)
        finally:
            restore_replaced(new_path, Location(str(target_path)))
    fsync_path(target_path.parent)


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically. Return False where that is unsupported: it needs Linux and a local disk."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return (
        rename is not None
        and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
    )


def _copy_permissions(old_path: Path, new_path: Path) -> None:
    """Copy the mode of `old_path` to `new_path`, and its owner and group where this process may."""
    if os.name == "posix":
        for owner, group in ((-1, old_path.stat().st_gid), (old_path.stat().st_uid, -1)):
            with suppress(OSError):
                os.chown(new_path, owner, group)
    shutil.copymode(old_path, new_path)


def _upload_output(source: Location, target: Location, keep: Collection[str]) -> None:
    """Upload `source` to `target`. Zarr metadata is deleted before chunks, and uploaded after them."""
    keys = list(source.list_keys())
    if keys == [""]:
        filesystem, path = target.get_filesystem()
        filesystem.put_file(source.url, path)
        return
    old_keys = [key for key in target.list_keys() if key not in (UPLOADING_KEY, *keep)]
    target.write(UPLOADING_KEY, b"")
    for stage_keys in reversed(_group_by_upload_order(old_keys)):
        target.delete(*stage_keys)
    write_in_upload_order(source, target)
    target.delete(UPLOADING_KEY)


def write_in_upload_order(source: Location, target: Location) -> None:
    """Durably copy the files of the Zarr group `source` over those of `target`, with the root attributes last."""

    def copy_file(key: str) -> None:
        target.write(key, source.read(key) or b"", durable=True)

    chunk_keys, array_keys, root_keys = _group_by_upload_order(list(source.list_keys()))
    run_concurrently(copy_file, chunk_keys)
    run_concurrently(copy_file, array_keys)
    for key in sorted(root_keys, reverse=True):
        copy_file(key)


def _group_by_upload_order(keys: list[str]) -> list[list[str]]:
    """Partition `keys` into chunks, array metadata and root metadata."""
    stages: list[list[str]] = [[], [], []]
    for key in keys:
        stages[(key.rpartition("/")[2] in _ZARR_METADATA_NAMES) + (key in _ZARR_METADATA_NAMES)].append(key)
    return stages
