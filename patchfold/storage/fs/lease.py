"""A lock for remote file systems: a small file that its holder rewrites every few seconds.

No clocks are compared. A waiter takes over a lease that is unchanged for EXPIRY_SECONDS, so a stalled holder can lose
it. Writes therefore rely on fencing tokens and not on the lease: see `StorageBackend`.
"""

import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from patchfold.storage.fs.conditional_put import get_etag, put_if_match
from patchfold.storage.fs.storage_errors import (
    make_locked_error,
    redact_credentials,
    translate_storage_errors,
)

logger = logging.getLogger("patchfold")

RENEWAL_SECONDS, EXPIRY_SECONDS = 2.0, 12.0


@contextmanager
def hold_lease(filesystem: Any, path: str, store_url: str, wait: bool) -> Iterator[None]:
    """Hold the lease file at `path`. Unless `wait`, raise PatchfoldError as soon as another holder renews it."""
    holder_id, released = uuid.uuid4().hex, threading.Event()

    def write_lease(heartbeat_count: int, etag: str | None) -> bool:
        return put_if_match(
            filesystem, path, json.dumps({"holder": holder_id, "beat": heartbeat_count}).encode(), etag
        )

    def is_held() -> bool:
        return holder_id.encode() in filesystem.cat_file(path)

    def renew_lease() -> None:
        for heartbeat_count in count(1):
            if released.wait(RENEWAL_SECONDS):
                return
            with suppress(Exception):  # one lost request need not end the lease
                etag = get_etag(filesystem, path)
                if etag is None or not is_held():
                    return
                write_lease(heartbeat_count, etag)

    with translate_storage_errors("write to", store_url, Exception):
        while not write_lease(0, _wait_for_release(filesystem, path, store_url, wait)):
            pass
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        released.set()
        renewal_thread.join()
        with suppress(Exception):  # it will expire
            if is_held():
                filesystem.rm_file(path)


def _wait_for_release(filesystem: Any, path: str, store_url: str, wait: bool) -> str | None:
    """Wait until the lease at `path` is deleted and return None, or until it expires and return its ETag."""
    previous_etag, last_change_time, poll_seconds = None, 0.0, 0.02
    while (etag := get_etag(filesystem, path)) is not None:
        if previous_etag is None:
            logger.info(
                f"Waiting for another run's lease on {redact_credentials(store_url)} to end or expire."
            )
        elif etag != previous_etag and not wait:
            raise make_locked_error(store_url)
        if etag != previous_etag:
            previous_etag, last_change_time = etag, time.monotonic()
        elif time.monotonic() - last_change_time > EXPIRY_SECONDS:
            logger.info("That lease has expired: taking over.")
            break
        poll_seconds = min(1.5 * poll_seconds, RENEWAL_SECONDS / 4)
        time.sleep(poll_seconds * (0.5 + os.urandom(1)[0] / 255))  # jitter
    return etag
