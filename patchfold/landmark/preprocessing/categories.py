"""One-hot encoding of categorical values, independent of the type that a file format gives them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

#: The text that R, pandas, SQL and spreadsheets write for a null. "None", "-" and "Na" can be categories.
NULL_TEXT = ("", "NA", "N/A", "n/a", "NaN", "nan", "NaT", "<NA>", "#N/A", "NULL", "null")


def format_category(value: object) -> str | None:
    """Return the canonical text of `value`, or None if it is missing. 3, 3.0 and "3" are one category."""
    text = str(value).strip()
    if value is None or text in NULL_TEXT:
        return None
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0$", r"\1", text)


def encode_categories(values: Iterable[object], categories: Sequence[str]) -> np.ndarray:
    """Return float32 indicators of shape (n_values, len(categories) + 1).

    The last indicator marks a value outside `categories`. All indicators of a missing value are NaN.
    """
    codes = {format_category(category): code for code, category in enumerate(categories)} | {None: -1}
    value_codes = np.array([codes.get(format_category(value), len(categories)) for value in values], int)
    indicators = (value_codes[:, None] == np.arange(len(categories) + 1)).astype(np.float32)
    indicators[value_codes < 0] = np.nan
    return indicators
