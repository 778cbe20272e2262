"""Exception and warning types.

A message names a public parameter in backticks, as Python spells it: `memory`, `overwrite=True`, `scale="none"`.
The command line rewrites each to its flag.
"""

import os
import warnings
from collections.abc import Collection
from importlib import import_module
from types import ModuleType


class PatchfoldError(ValueError):
    """Bad data or a failed run. The message is one line: the cause, then the remedy."""


class UsageError(PatchfoldError):
    """A setting that is wrong whatever the data."""


class NoRowsError(PatchfoldError):
    """An input that has no rows yet, such as a log that was just opened."""


class PatchfoldWarning(UserWarning):
    """Base class of the warnings that patchfold issues."""


class DataWarning(PatchfoldWarning):
    """Part of the input was skipped, filled in or interpreted in a way that the caller should check."""


class StoreWarning(PatchfoldWarning):
    """An operation on a store succeeded, but a secondary read or write failed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise PatchfoldError(
            f"This operation requires {module}, which cannot be imported ({error}). "
            f"In patchfold's source directory, run: pip install '.[{extra}]'"
        ) from error


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise UsageError unless `value` of parameter `name` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")


def warn(message: str, category: type[PatchfoldWarning] = DataWarning) -> None:
    """Issue a warning that is attributed to the first caller outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))
