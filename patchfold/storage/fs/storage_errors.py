"""Conversion of I/O and library errors to one-line messages without credentials."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from patchfold.errors import PatchfoldError

_URL_SECRETS = re.compile(r"(?<=://)[^\s?]*@|(?<=[^\s?])\?[^\s'\"]*=[^\s'\"]*")


class StorageError(PatchfoldError):
    """A failure of the disk or storage service, as opposed to invalid input."""


def redact_credentials(text: str) -> str:
    """Return `text` without the user, password and query of any URL in it."""
    return _URL_SECRETS.sub("", text) if "://" in text else text


def make_locked_error(url: str) -> PatchfoldError:
    return PatchfoldError(
        f"Another run is writing {redact_credentials(url)}. Wait for it to end, or choose another output."
    )


def make_revoked_error(url: str) -> StorageError:
    return StorageError(
        f"This run was writing {redact_credentials(url)} when another took over. Run it again."
    )


@contextmanager
def translate_read_errors(
    input_name: str, remedy: str = "Check that it is complete and readable."
) -> Iterator[None]:
    """Convert any exception from a format's library to a one-line PatchfoldError with `input_name` and `remedy`."""
    try:
        yield
    except PatchfoldError, MemoryError:
        raise
    except Exception as error:
        cause = redact_credentials(str(error).strip().partition("\n")[0])[:300] or type(error).__name__
        # The original exception may contain a URL with credentials.
        chained_error = None if "://" in input_name else error
        raise PatchfoldError(f"Cannot read {input_name}: {cause.rstrip('.')}. {remedy}") from chained_error


@contextmanager
def translate_storage_errors(action: str, url: str, errors: type[Exception] = OSError) -> Iterator[None]:
    """Convert `errors` to a StorageError that names `action` and `url`."""
    try:
        yield
    except PatchfoldError, MemoryError:
        raise
    except errors as error:
        cause = redact_credentials(getattr(error, "strerror", None) or str(error) or repr(error))
        raise StorageError(
            f"Cannot {action} {redact_credentials(url)}: {' '.join(cause.split()).rstrip('.')}. "
            "Fix the cause and run again; finished work is kept."
        ) from None
