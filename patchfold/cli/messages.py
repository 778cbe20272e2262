"""Progress messages, warnings and errors on standard error, with parameters spelled as flags."""

import ast
import logging
import re
import shlex
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from patchfold import parameters
from patchfold.errors import PatchfoldWarning

#: The key of the raw command-line arguments in click's `Context.meta`.
ARGUMENTS_KEY = "patchfold.arguments"
#: Messages quote a value from the data, such as a column name, so a reference never follows a quote or a word.
_PARAMETER_REFERENCE = r"""(?<![\w'"])`(?P<name>\w+)(?:=(?P<value>[^`]*))?`"""


def rewrite_parameters_as_flags(message: str, command: str, verbatim: Iterable[str] = ()) -> str:
    """Replace each `name` or `name=value` in `message` with the flag that `command` has for that parameter.

    The strings in `verbatim`, such as the user's paths and column names, are left unchanged wherever they occur.
    """

    def replace_reference(match: re.Match[str]) -> str:
        flag = match["name"] and _find_flag(match["name"], command)
        return _format_option(flag, match["value"]) if flag else match[0]

    protected = sorted({text for text in verbatim if "`" in text}, key=len, reverse=True)
    return re.sub("|".join([*map(re.escape, protected), _PARAMETER_REFERENCE]), replace_reference, message)


def _format_option(flag: str, source: str | None) -> str:
    """Return the shell spelling of `flag` with the value whose Python source text is `source`."""
    if source is None:
        return flag
    try:
        value = ast.literal_eval(source)
    except ValueError, SyntaxError:  # a placeholder such as N
        return f"{flag} {source}"
    match value:
        case True:
            return flag
        case False | None:
            return f"no {flag}"
        case dict():
            return " ".join(f"{flag} {shlex.quote(f'{key}={item}')}" for key, item in value.items())
        case list() | tuple():
            return f"{flag} {shlex.quote(','.join(map(str, value)))}"
    return f"{flag} {shlex.quote(str(value))}"


def _find_flag(name: str, command: str) -> str | None:
    """Return the long flag of parameter `name`, preferring the one of `command` to another command's."""
    for candidate_command in (command, "", *parameters.COMMAND_PARAMETERS):
        try:
            flags = parameters.get_parameter(name, candidate_command).flags.split()
        except KeyError:
            continue
        return next((flag for flag in flags if flag.startswith("--")), None)
    return None


class _StderrHandler(logging.Handler):
    """Print log records, and each distinct warning once although an input may be opened repeatedly."""

    def __init__(self, command: str, arguments: Sequence[str]) -> None:
        super().__init__()
        self._command, self._arguments = command, arguments
        self._printed_warnings: deque[str] = deque(maxlen=1000)  # bounded, for runs that last days

    def emit(self, record: logging.LogRecord) -> None:
        message = rewrite_parameters_as_flags(record.getMessage(), self._command, self._arguments)
        if hasattr(record, "in_summary") or message in self._printed_warnings:
            return
        if record.levelno >= logging.WARNING:
            self._printed_warnings.append(message)
            message = f"Warning: {message}"
        click.echo(message, err=True)


@contextmanager
def print_messages(command: str, quiet: bool, arguments: Sequence[str] = ()) -> Iterator[None]:
    """Print patchfold's warnings, and its progress messages unless `quiet`, while `command` runs with `arguments`."""
    logger, handler = logging.getLogger("patchfold"), _StderrHandler(command, arguments)
    previous_level, show_other_warning = logger.level, warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *location: Any) -> None:
        if issubclass(category, PatchfoldWarning):
            logger.warning(str(message))
        else:
            show_other_warning(message, category, *location)

    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(action="always", category=PatchfoldWarning):
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
