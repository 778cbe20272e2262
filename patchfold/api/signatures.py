"""Default markers and decorators for the signatures of the public functions."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any

from patchfold import parameters
from patchfold.errors import UsageError

PathOrUrl = str | os.PathLike[str]


class KeywordError(UsageError, TypeError):
    """An unknown keyword argument."""


@dataclass(frozen=True, eq=False)
class _Default:
    """A default that prints as its value, but is distinguishable from the same value passed explicitly."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


def mark_default(name: str, command: str = "") -> Any:
    """Return the default of parameter `name` of `command`, marked as not set by the caller."""
    return _Default(parameters.get_default(name, command))


def select_explicit_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that the caller set. None counts as not set."""
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and not isinstance(value, _Default)
    }


def resolve_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with each default marker replaced by its value, and without those that are None."""
    return select_explicit_arguments(
        {name: value.value if isinstance(value, _Default) else value for name, value in arguments.items()}
    )


def validate_keywords[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Make `function` reject an unknown keyword with an error that lists the valid ones."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]

    @wraps(function)
    def call_validated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if unknown_names := [name for name in kwargs if name not in names]:
            raise KeywordError(f"Unknown keyword {unknown_names[0]!r}. The keywords are {', '.join(names)}.")
        return function(*args, **kwargs)

    return call_validated


def copy_parameters[**Arguments, Result](
    template: Callable[Arguments, Any], return_type: type[Result]
) -> Callable[[Callable[..., Result]], Callable[Arguments, Result]]:
    """Give a function that takes `**kwargs` the parameters of `template`, for type checkers and for `help()`."""

    def set_signature(function: Any) -> Any:
        function.__signature__ = inspect.signature(template).replace(return_annotation=return_type)
        return function

    return set_signature
