"""In-memory migration of data that was written in an older store format. docs/store.md lists the formats.

Readers pass the root attributes, models, batch entries and sample pages through this module, so other code sees
the current format only. Files are not rewritten for migration: a store whose root has the current format can
still hold files of every earlier one, and those files record no version. Each step is therefore applied to
everything that is read, and must leave data of its own or a later format unchanged.

To add a format, append a `Migration` to `MIGRATIONS`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from patchfold.storage.fs.backend import PARTIAL_SUFFIX
from patchfold.storage.store.bundles import Bundle

type Document = Mapping[str, Any]

OLDEST_FORMAT = 1
#: Format 2 kept the extra record fields of the initial input files here.
INITIAL_RECORDS_KEY = "batches/first.npz"
#: Approximate limit on the number of validation values from which a column profile is estimated.
_MAX_PROFILE_VALUES = 1 << 18


def _return_unchanged[T](value: T) -> T:
    return value


@dataclass(frozen=True)
class Migration:
    """The conversions from one format to the next, one per kind of stored data. None may mutate its argument."""

    attributes: Callable[[Document], Document] = _return_unchanged
    model: Callable[[Bundle], Bundle] = _return_unchanged
    batch_entry: Callable[[Document], Document] = _return_unchanged
    sample_page: Callable[[Bundle], Bundle] = _return_unchanged
    #: Key suffixes of the temporary files of an interrupted writer that the next format cannot use.
    obsolete_suffixes: tuple[str, ...] = ()


# Format 1 to format 2


def _add_normalize_setting(settings: Document) -> Document:
    """Return `settings` with an explicit `normalize`. Format 1 never normalized counts."""
    return {**settings, "normalize": settings.get("normalize", "none")}


def _migrate_attributes_to_2(attributes: Document) -> Document:
    migrated = dict(attributes)
    if "scale" in attributes.get("settings", ()):  # the settings of a fit or a graph
        migrated["settings"] = _add_normalize_setting(attributes["settings"])
    if attributes.get("patchfold_format") == 1 and attributes.get("grid_fingerprint"):
        migrated["default_feature_dim"] = -1  # format 1 did not infer a cube's feature dimension
    return migrated


def _migrate_model_to_2(state: Bundle) -> Bundle:
    """Infer the scale's name, and estimate the column profile and the Theiler window from the validation rows.

    A model that format 2 updated from a format 1 model can hold null in these fields.
    """
    from patchfold.landmark.novelty.column_profile import ColumnProfile
    from patchfold.landmark.novelty.holdout import estimate_theiler_window
    from patchfold.landmark.preprocessing.scaling import Scaling

    arrays, attributes = dict(state.arrays), dict(state.attributes)
    attributes["chosen"] = _add_normalize_setting(attributes["chosen"])
    if attributes["scaling"].get("scale") is None and not np.isin(arrays["scaling.factor"], (0, 1)).all():
        attributes["scaling"] = {**attributes["scaling"], "scale": "standard"}
    if attributes["yardstick"].get("columns") is None:
        order = np.argsort(arrays["judge_numbers"])
        rows, row_indices = arrays["judges"][order], arrays["judge_numbers"][order]
        shift, factor, mean = (arrays[f"scaling.{name}"] for name in ("shift", "factor", "mean"))
        scaling = Scaling(shift, factor, mean, arrays.get("scaling.axes"))
        step = 1 + rows.size // _MAX_PROFILE_VALUES
        profile = ColumnProfile.from_rows(scaling.invert(rows[::step]), row_indices[::step])
        profile_arrays, profile_attributes = profile.to_state("yardstick.columns.")
        arrays |= profile_arrays
        estimates = {"columns": profile_attributes, "memory": estimate_theiler_window(rows, row_indices)}
        attributes["yardstick"] = {**attributes["yardstick"], **estimates}
    return Bundle(arrays, attributes)


def _migrate_batch_entry_to_2(entry: Document) -> Document:
    if "alarm_fraction" in entry:
        return entry
    return {
        "carried_digest": None,
        "alarm_fraction": entry.get("novel_fraction", 0.0),
        "new_group_rows": 0,
        "outage": {},
        "shifts": {},
        "since": None,
        "traces": {},
        "means": None,
        **entry,
    }


def _migrate_sample_page_to_2(page: Bundle) -> Bundle:
    return Bundle({"in_new_group": np.zeros(len(page.arrays["rows"]), bool), **page.arrays}, page.attributes)


# Format 2 to format 3


def _migrate_batch_entry_to_3(entry: Document) -> Document:
    """Give each attributed feature the onset of its batch, and each trace its means as its range."""
    if "changes" in entry:
        return entry
    kinds = dict.fromkeys(entry.get("features", ()), "level") | {
        name: "missing" if kind == "dead" else "stuck" for name, kind in entry["outage"].items()
    }
    onset = entry["since"] or {"row": entry["start"], "time": None}
    return {
        **entry,
        "changes": {
            name: {"kind": kind, **onset, "ongoing": bool(entry["since"])} for name, kind in kinds.items()
        },
        "traces": {
            name: trace | {"min": trace["values"], "max": trace["values"]}
            for name, trace in entry["traces"].items()
        },
    }


#: Element i converts format `OLDEST_FORMAT + i` to the next.
MIGRATIONS = (
    Migration(
        attributes=_migrate_attributes_to_2,
        model=_migrate_model_to_2,
        batch_entry=_migrate_batch_entry_to_2,
        sample_page=_migrate_sample_page_to_2,
        # Format 1 staged each file beside its destination, and its scan gathered other statistics.
        obsolete_suffixes=(PARTIAL_SUFFIX, "models/scan.npz"),
    ),
    Migration(batch_entry=_migrate_batch_entry_to_3),
)
FORMAT_VERSION = OLDEST_FORMAT + len(MIGRATIONS)
READABLE_FORMATS = range(OLDEST_FORMAT, FORMAT_VERSION + 1)


def migrate_attributes(attributes: Document) -> Document:
    """Return the root attributes in the current format. `patchfold_format` keeps its stored value."""
    return reduce(lambda value, step: step.attributes(value), MIGRATIONS, attributes)


def migrate_model(state: Bundle) -> Bundle:
    """Return the state of a model, with its deltas already resolved, in the current format."""
    return reduce(lambda value, step: step.model(value), MIGRATIONS, state)


def migrate_batch_entry(entry: Document) -> Document:
    """Return an entry of the batch log in the current format."""
    return reduce(lambda value, step: step.batch_entry(value), MIGRATIONS, entry)


def migrate_sample_page(page: Bundle) -> Bundle:
    """Return a page of the update sample in the current format."""
    return reduce(lambda value, step: step.sample_page(value), MIGRATIONS, page)


def is_obsolete_file(key: str, writer_format: int = OLDEST_FORMAT) -> bool:
    """Return True if `key` is a temporary file of `writer_format` or later that the current format cannot use."""
    return any(key.endswith(step.obsolete_suffixes) for step in MIGRATIONS[writer_format - OLDEST_FORMAT :])
