"""Classification of a column of numbers as ids, times or measurements, from its name and its sorted values."""

import re

import numpy as np

from patchfold.schema import Role
from patchfold.storage.sources.base import FLOAT64_INTEGER_LIMIT

#: The fraction of a column that may contradict a pattern, so that no single value decides.
TOLERANCE = 0.1
#: Fewer distinct values than this are no evidence of a distribution.
MIN_DISTINCT_VALUES = 10

_KEY_NAME = re.compile(r"(.* )?(u?u?id|serial|row ?names?)|id .*|serial (number|no|nr)")
_LABEL_NAME = re.compile(r"(.* )?labels?|class|target")
#: The lookbehinds exclude `paid`, `bid`, `acid` and `grid`.
_NUMBERING_NAME = re.compile(r".* (number|no|nr|index|key|counter)|.*(?<![ab])(?<!ac|gr)id|unnamed 0")
_TIME_WORD = "time|timestamp|datetime|date|ts|elapsed|epoch|unix|seconds"
_CLOCK_NAME = re.compile(rf"(t|{_TIME_WORD})( ({_TIME_WORD}|[mun]?s(ec)?|min))*")
_TIME_NAME = re.compile(rf"(.* )?({_TIME_WORD}|minutes|hours|days)( .*)?|.* at|{_CLOCK_NAME.pattern}")


def is_typical(matches: np.ndarray | list[bool]) -> bool:
    """Return whether `matches` is not empty, and true for all but a fraction `TOLERANCE` of its elements."""
    return bool(np.count_nonzero(matches) >= (1 - TOLERANCE) * len(matches) > 0)


def classify_numbers(name: str, numbers: np.ndarray, has_integer_type: bool) -> tuple[Role, str]:
    """Return the role of the finite `numbers` in the column `name`, and the reason.

    A name alone is no evidence, since `Id` may be a motor current. Neither is row order, since a temperature may rise.
    """
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    words = words if words == "T" else words.lower()  # T is a temperature
    is_integer, has_time_name = is_typical(numbers == numbers.round()), _TIME_NAME.fullmatch(words)
    is_epoch = any(
        is_typical((numbers >= unit * 1e9) & (numbers < unit * 3e9)) for unit in (1, 1e3, 1e6, 1e9)
    )
    if is_integer and _KEY_NAME.fullmatch(words):
        return "id", "integers, named as an id"
    if is_integer and _LABEL_NAME.fullmatch(words):
        return "metadata", "integers, named as a label"
    if words == "timestamp" or (has_time_name and is_epoch):
        return "time", "named as a timestamp"
    if not (is_integer or has_time_name or is_epoch):
        return "numeric", "numbers"
    gaps = np.diff(numbers := np.sort(numbers))
    is_unique, steps = is_typical(gaps > 0), gaps[gaps > 0]
    is_diverse = len(steps) + 1 >= MIN_DISTINCT_VALUES
    is_sequence = is_diverse and is_unique and is_typical(np.isclose(steps, np.median(steps), TOLERANCE, 0))
    is_uniform = _is_uniform(numbers) if is_diverse else is_unique
    if (has_time_name and is_sequence) or (_CLOCK_NAME.fullmatch(words) and is_uniform):
        return "time", "named as a time, and distributed as a clock's values are"
    if is_epoch and is_diverse and is_unique and (is_sequence or is_uniform):
        return "time", "evenly distributed Unix times"
    if not is_integer:
        return "numeric", "numbers"
    has_numbering_name = _NUMBERING_NAME.fullmatch(words)
    if (has_integer_type or has_numbering_name) and is_typical(np.abs(numbers) >= FLOAT64_INTEGER_LIMIT):
        return "id", "integers beyond 2**53"
    if is_sequence or _has_too_few_ties(gaps) or (has_numbering_name and is_unique and is_diverse):
        return "id", "integers that do not repeat, unlike measurements"
    if len(numbers) >= MIN_DISTINCT_VALUES and is_typical(_match_dates(numbers)):
        return "time", "dates in the form YYYYMMDD"
    return "numeric", "numbers"


def _is_uniform(sorted_numbers: np.ndarray) -> bool:
    """Return whether the central 98% of `sorted_numbers` are close to uniform, in Kolmogorov distance."""
    tail_count = 1 + len(sorted_numbers) // 100
    center = sorted_numbers[tail_count:-tail_count]
    deviations = center - np.linspace(center[0], center[-1], len(center))
    return bool(
        np.abs(deviations).max() < max(TOLERANCE, 1.63 / len(center) ** 0.5) * np.ptp(center)
    )  # p = 0.01


def _has_too_few_ties(gaps: np.ndarray) -> bool:
    """Return whether sorted integers with these `gaps` were assigned, not measured (the birthday problem).

    Measurements have at least about one gap of 0 for every two gaps of 1.
    """
    return bool(np.count_nonzero(gaps == 1) >= 2 * MIN_DISTINCT_VALUES + np.sum(gaps == 0) / TOLERANCE)


def _match_dates(numbers: np.ndarray) -> np.ndarray:
    year, month, day = numbers // 10_000, numbers // 100 % 100, numbers % 100
    return (year >= 1900) & (year < 2100) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
