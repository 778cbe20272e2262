"""A Swiss roll in two parts, and tables of sensor readings."""

import numpy as np
import pandas as pd

from tests.datasets import make_swiss_roll

FAST_SETTINGS = {"method": "rigid", "n_landmarks": 150}

_ROWS, _TRUTH = make_swiss_roll(12000, noise=0.02)
_IS_INNER = _TRUTH[:, 0] < np.quantile(_TRUTH[:, 0], 2 / 3)
INNER_ROWS, INNER_TRUTH = _ROWS[_IS_INNER], _TRUTH[_IS_INNER]
OUTER_ROWS, OUTER_TRUTH = _ROWS[~_IS_INNER], _TRUTH[~_IS_INNER]


def make_sensor_table(start, stop, rows=INNER_ROWS):
    """Return `rows[start:stop]` as a DataFrame with time, tag and machine_id metadata columns."""
    row_indices = np.arange(start, stop)
    frame = pd.DataFrame(rows[start:stop], columns=["flow", "level", "heat"])
    return frame.assign(
        time=pd.Timestamp("2027-01-01") + pd.to_timedelta(row_indices, "min"),
        tag=[f"r{index}" for index in row_indices],
        machine_id=row_indices % 3,
    )


def compute_novel_fraction(model, rows):
    return np.mean(model.novelty(rows) > 1)
