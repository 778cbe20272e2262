"""Watching paths and patterns, and appending the rows of each file that appears or grows."""

import glob
import time
from collections.abc import Sequence
from os import PathLike

from patchfold.errors import NoRowsError, PatchfoldError, UsageError, warn
from patchfold.pipeline.append import RejectedFilesError
from patchfold.pipeline.execution.signals import defer_stop_signal
from patchfold.pipeline.streaming.committer import Committer
from patchfold.storage.fs.location import Location
from patchfold.storage.fs.storage_errors import translate_read_errors

_STOP_POLL_SECONDS = 0.1
_MIN_INTERVAL_SECONDS = 0.01


def follow_files(
    committer: Committer, patterns: Sequence[str | PathLike[str]], interval_seconds: float
) -> None:
    """Append the changed matches of `patterns` every `interval_seconds`, and once more after SIGINT or SIGTERM."""
    signatures: dict[str, int] = {}
    with defer_stop_signal() as is_signaled:
        committer.warm_up()
        while True:
            is_last_poll = is_signaled()
            next_poll_time = time.monotonic() + max(interval_seconds, _MIN_INTERVAL_SECONDS)
            previous_signatures, signatures = signatures, _read_signatures(patterns)
            if changed_urls := [url for url in signatures if signatures[url] != previous_signatures.get(url)]:
                _append_files(committer, changed_urls)
            if is_last_poll:
                return
            while not is_signaled() and (remaining_seconds := next_poll_time - time.monotonic()) > 0:
                time.sleep(min(remaining_seconds, _STOP_POLL_SECONDS))


def _read_signatures(patterns: Sequence[str | PathLike[str]]) -> dict[str, int]:
    """Return a hash of the file system's metadata for each existing match of `patterns`, by URL."""
    signatures = {}
    for pattern in map(Location.from_path, patterns):
        with translate_read_errors(str(pattern), "Check the path or URL and your access to it."):
            pattern.get_filesystem()[0].invalidate_cache()
            is_pattern = not pattern.exists() and glob.has_magic(str(pattern))
            for location in pattern.glob() if is_pattern else [pattern]:
                filesystem, path = location.get_filesystem()
                try:
                    info = filesystem.info(path)
                    details = filesystem.find(path, detail=True) if info["type"] == "directory" else info
                except FileNotFoundError:  # not created yet, or rotated away since the listing
                    continue
                signatures[location.url] = hash(repr(details))
    return signatures


def _append_files(committer: Committer, urls: list[str]) -> None:
    """Append the new rows of `urls`. An invalid file is reported, and read again when it next changes."""
    try:
        result = committer.append_rows(urls, is_growing=True)
    except NoRowsError:
        return
    except RejectedFilesError as error:
        result = error.result
    except UsageError:
        raise
    except PatchfoldError as error:
        if len(urls) > 1:  # one may have been rotated away since the listing
            for url in urls:
                _append_files(committer, [url])
        elif committer.find_content_error(urls) is None:
            raise
        else:
            warn(str(error))
        return
    for message in result.refused.values():
        warn(message)
    if result.n_appended or result.updated:
        committer.record_commit(result)
