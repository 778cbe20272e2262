"""Click options built from the parameter tables. A command receives each under its Python keyword."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from patchfold import parameters

Decorator = Callable[[Any], Any]


def parse_literal(text: str) -> Any:
    """Parse `text` as an int, a float, true, false or none, or else return it unchanged."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def parse_names(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...] | None:
    """Parse the `values` of a repeatable option as comma-separated names."""
    return tuple(name.strip() for text in values for name in text.split(",") if name.strip()) or None


def parse_integers(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(int(part) for part in text.split(","))
    except ValueError:
        raise click.BadParameter(f"expected comma-separated integers, not {text!r}.") from None


def _parse_numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[float] | None:
    if text is None:
        return None
    numbers = [parse_literal(part) for part in text.strip("[] ").split(",") if part]
    if any(isinstance(number, str | bool) for number in numbers):
        raise click.BadParameter(f"expected comma-separated numbers, or none, not {text!r}.")
    return [number for number in numbers if number is not None]


def _parse_assignments(
    ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any] | None:
    if invalid_pairs := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"expected NAME=VALUE, not {invalid_pairs[0]!r}.")
    return {name: parse_literal(value) for name, value in (pair.split("=", 1) for pair in pairs)} or None


def _parse_slice(ctx: click.Context, param: click.Parameter, text: str | None) -> slice | None:
    if text is None:
        return None
    if not re.fullmatch(r"(-?\d+)?:(-?\d+)?", text):
        raise click.BadParameter(f"expected START:STOP, such as 1000:2000 or -500:, not {text!r}.")
    return slice(*(int(part) if part else None for part in text.split(":")))


#: How an option's value is parsed. With any other metavar it remains a string.
_CLICK_SETTINGS_BY_METAVAR: dict[str, dict[str, Any]] = {
    "": {"is_flag": True},
    "N": {"type": int},
    "SECONDS": {"type": float},
    "N|auto": {"type": parse_literal},
    "N[,N]": {"callback": parse_integers},
    "I,J": {"callback": parse_integers},
    "X,Y": {"callback": _parse_numbers},
    "A,B": {"multiple": True, "callback": parse_names},
    "A[,B]": {"multiple": True, "callback": parse_names},
    "NAME=VALUE": {"multiple": True, "callback": _parse_assignments},
    "START:STOP": {"callback": _parse_slice},
}


def make_option(name: str, command: str = "", **click_settings: Any) -> Decorator:
    """Return the click option for parameter `name` of `command`. If omitted it is None, or False for a flag."""
    parameter = parameters.get_parameter(name, command)
    flags = [word for word in parameter.flags.split() if word.startswith("-")]
    metavar = parameter.flags.rpartition(flags[-1])[2].strip()
    click_settings = _CLICK_SETTINGS_BY_METAVAR.get(metavar, {}) | click_settings
    return click.option(
        *flags, name, metavar=metavar or None, help=parameter.help_text.replace("`", ""), **click_settings
    )


def make_options(command: str, *parameter_names: str) -> Decorator:
    """Return one decorator that adds the options for `parameter_names` of `command`."""
    return compose_decorators(*(make_option(name, command) for name in parameter_names))


def compose_decorators(*decorators: Decorator) -> Decorator:
    def apply_decorators(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def drop_unset(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the `keywords` that are not None, so that the library's defaults apply to the others."""
    return {name: value for name, value in keywords.items() if value is not None}


inputs_argument = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
output_option = make_option("output", required=True)
_LABEL_PARAMETERS, _SCHEMA_PARAMETERS = ("y", "metadata"), ("schema", "missing_values")
read_options = make_options(
    "", *(name for name in parameters.INPUT_PARAMETERS if name not in _LABEL_PARAMETERS + _SCHEMA_PARAMETERS)
)
label_options = make_options("", *_LABEL_PARAMETERS)
schema_options = make_options("", *_SCHEMA_PARAMETERS)
resource_options = make_options("", "workers", "memory", "client")
