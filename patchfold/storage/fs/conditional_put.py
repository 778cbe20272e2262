"""Conditional puts: by ETag on S3, and elsewhere by compare-and-write, which is atomic only within one process."""

import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import xxhash

_CONDITION_FAILED_CODES = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_UNSUPPORTED_CODES = ("NotImplemented", "InvalidArgument", "InvalidRequest")
_MAX_ATTEMPTS, _FIRST_PAUSE_SECONDS = 8, 0.02

_process_lock = threading.Lock()
_support_by_bucket: dict[tuple[Any, str], bool] = {}


def get_etag(filesystem: Any, path: str) -> str | None:
    """Return the ETag of `path` on S3 and a hash of its content elsewhere, or None if it does not exist."""
    with suppress(FileNotFoundError):
        if _is_s3(filesystem):
            return filesystem.call_s3("head_object", **_split_s3_path(filesystem, path))["ETag"]
        return xxhash.xxh3_128_hexdigest(filesystem.cat_file(path))
    return None


def has_conditional_put(filesystem: Any, path: str) -> bool:
    """Return True if the service rejects a put whose condition is false.

    Some services ignore conditions, so each bucket is probed once.
    """
    if not _is_s3(filesystem):
        return False
    cache_key = (filesystem, filesystem.split_path(path)[0])
    probe_path = f"{path}.{uuid.uuid4().hex}.partial"
    if cache_key not in _support_by_bucket:
        try:
            _put_object(filesystem, probe_path, b"", IfMatch=f'"{uuid.uuid4().hex}"')
        except OSError as error:
            if _get_error_code(error) not in _CONDITION_FAILED_CODES + _UNSUPPORTED_CODES:
                raise
            _support_by_bucket[cache_key] = _get_error_code(error) in _CONDITION_FAILED_CODES
        else:
            filesystem.rm_file(probe_path)
            _support_by_bucket[cache_key] = False
    return _support_by_bucket[cache_key]


def put_if_match(filesystem: Any, path: str, content: bytes, expected_etag: str | None) -> bool:
    """Write `content` to `path` if its ETag is `expected_etag`, or if it is absent and `expected_etag` is None.

    Return True if the file now holds `content`.
    """
    if not has_conditional_put(filesystem, path):
        with _process_lock:
            if is_unchanged := get_etag(filesystem, path) == expected_etag:
                filesystem.pipe_file(path, content)
        return is_unchanged
    # Ceph RGW matches only an unquoted ETag, and AWS responds with 409 to request a retry.
    conditions = (
        [{"IfNoneMatch": "*"}]
        if expected_etag is None
        else [{"IfMatch": expected_etag.strip('"')}, {"IfMatch": expected_etag}]
    )
    for attempt in range(_MAX_ATTEMPTS):
        try:
            _put_object(filesystem, path, content, **conditions[attempt % len(conditions)])
            return True
        except OSError as error:
            if _get_error_code(error) not in _CONDITION_FAILED_CODES:
                raise
        if get_etag(filesystem, path) != expected_etag:
            with suppress(FileNotFoundError):  # the put may have succeeded and its response been lost
                return filesystem.cat_file(path) == content
            return False
        time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt)
    raise OSError("the service refuses a conditional put although the file has not changed")


def _put_object(filesystem: Any, path: str, content: bytes, **condition: str) -> None:
    filesystem.call_s3("put_object", Body=content, **_split_s3_path(filesystem, path), **condition)


def _get_error_code(error: OSError) -> str | None:
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")


def _is_s3(filesystem: Any) -> bool:
    return hasattr(filesystem, "call_s3")


def _split_s3_path(filesystem: Any, path: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), filesystem.split_path(path), strict=False))
