"""Constraints on the values of method options. An option has the same constraint in every method."""

from collections.abc import Callable
from math import inf
from numbers import Integral, Real
from typing import Any, NamedTuple

from patchfold.errors import UsageError


class Constraint(NamedTuple):
    description: str
    is_satisfied_by: Callable[[Any], bool]


def _make_number_constraint(
    description: str, is_in_range: Callable[[Any], bool], number_type: type = Real
) -> Constraint:
    return Constraint(
        description,
        lambda value: isinstance(value, number_type) and not isinstance(value, bool) and is_in_range(value),
    )


def _make_choice_constraint(*choices: str) -> Constraint:
    return Constraint(" or ".join(choices), lambda value: isinstance(value, str) and value in choices)


_POSITIVE = _make_number_constraint("a number above 0", lambda value: 0 < value < inf)
_NON_NEGATIVE = _make_number_constraint("a number of at least 0", lambda value: 0 <= value < inf)
_FRACTION = _make_number_constraint("a number from 0 to 1", lambda value: 0 <= value <= 1)
_POSITIVE_INTEGER = _make_number_constraint("an integer above 0", lambda value: value > 0, Integral)
_BOOLEAN = Constraint("true or false", lambda value: isinstance(value, Integral) and value in (0, 1))
_KERNEL_NAME = _make_choice_constraint("rbf", "polynomial", "linear")

OPTION_CONSTRAINTS: dict[str, Constraint] = {
    "alpha": _FRACTION,
    "center": _BOOLEAN,
    "coef0": _NON_NEGATIVE,
    "degree": _make_number_constraint("an integer from 1 to 8", lambda value: 1 <= value <= 8, Integral),
    "denoise": _BOOLEAN,
    "gamma": _POSITIVE,
    "graph": Constraint("the path of a graph", lambda value: isinstance(value, str)),
    "graph_neighbors": _POSITIVE_INTEGER,
    "include_self": _BOOLEAN,
    "iterations": _POSITIVE_INTEGER,
    "kernel": Constraint(
        f"{_KERNEL_NAME.description}, or a function",
        lambda value: callable(value) or _KERNEL_NAME.is_satisfied_by(value),
    ),
    "min_dist": _FRACTION,
    "mu": _POSITIVE,
    "perplexity": _POSITIVE,
    "pivots": _POSITIVE_INTEGER,
    "prune": _BOOLEAN,
    "reg": _NON_NEGATIVE,
    "rho": _FRACTION,
    "rows": _POSITIVE_INTEGER,
    "sigma": _POSITIVE,
    "start": _make_choice_constraint("isomap", "pca"),
    "threshold": _FRACTION,
    "unit_directions": _BOOLEAN,
    "weights": _make_choice_constraint("heat", "binary"),
}


def check_option(name: str, value: Any, default: Any) -> None:
    """Raise UsageError if `value` violates the constraint of option `name`. None is valid if `default` is None."""
    if not (value is None and default is None) and not OPTION_CONSTRAINTS[name].is_satisfied_by(value):
        raise UsageError(f"The option {name} must be {OPTION_CONSTRAINTS[name].description}, not {value!r}.")
