"""Erasure of deleted rows from the monitoring fields of the batch log."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from patchfold.landmark.erasure.order_statistics import round_to_step
from patchfold.storage.store.batch_log import BatchEntry

#: A baseline band is rounded to at most this fraction of its width.
_BAND_RESOLUTION = 1 / 256


def erase_from_entry(entry: BatchEntry, row_indices: np.ndarray, is_baseline_affected: bool) -> BatchEntry:
    """Return `entry` without the values and times of the rows at the sorted `row_indices`.

    If `is_baseline_affected`, a model was fitted to some of those rows, so its quantiles in `entry` are rounded.
    """

    def contains_deleted_row(start: int, stop: int) -> bool:
        return bool(np.searchsorted(row_indices, start) < np.searchsorted(row_indices, stop))

    def erase_time(onset: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**onset, "time": None} if contains_deleted_row(onset["row"], onset["row"] + 1) else onset

    entry = entry | {
        "since": entry["since"] and erase_time(entry["since"]),
        "changes": {name: erase_time(change) for name, change in entry["changes"].items()},
    }
    if contains_deleted_row(entry["start"], entry["start"] + entry["rows"]):
        return entry | {"traces": {}, "means": None}
    if is_baseline_affected:
        entry["traces"] = {name: _round_band(trace) for name, trace in entry["traces"].items()}
    return entry


def _round_band(trace: dict[str, Any]) -> dict[str, Any]:
    if None in trace["band"]:
        return trace
    band = np.array(trace["band"])
    return trace | {"band": round_to_step(band, _BAND_RESOLUTION * np.diff(band)).tolist()}
