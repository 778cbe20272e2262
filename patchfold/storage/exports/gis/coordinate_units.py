"""Conversion of a CF coordinate's `units` to the unit of a CRS."""

import math
import re
from functools import cache
from typing import Any

from patchfold.errors import require

#: UDUNITS spellings that PROJ's database lacks, with their sizes in meters and in radians.
_EXTRA_UNITS = {
    "linear": {"mile": 1609.344, "international foot": 0.3048, "nmi": 1852.0},
    "angular": {"rad": 1.0, "mrad": 1e-3, "urad": 1e-6, "deg": math.pi / 180, "arcdegree": math.pi / 180},
}


def compute_unit_factor(units: str, crs: Any) -> float | None:
    """Return the factor that converts a coordinate in `units` to the unit of the pyproj `crs`, or None if unknown.

    `units` may start with a multiplier ("100 km"). A geostationary projection also accepts scanning angles.
    """
    parts = re.fullmatch(r"\s*(?:(\d+\.?\d*(?:e[+-]?\d+)?)[\s*]*)?(.*)", units, re.I | re.S)
    assert parts is not None
    multiplier, name, axis = float(parts[1] or 1), _normalize_unit_name(parts[2]), crs.axis_info[0]
    if name in ("", "unknown", _normalize_unit_name(axis.unit_name)):
        return multiplier
    size = _load_unit_sizes("angular" if crs.is_geographic else "linear").get(name)
    if size is None and name in (angle_sizes := _load_unit_sizes("angular")):
        satellite_height = crs.to_cf().get("perspective_point_height")
        size = satellite_height and satellite_height * angle_sizes[name]
    if size is None:
        return None
    factor = multiplier * size / axis.unit_conversion_factor
    return 1.0 if math.isclose(factor, 1, rel_tol=1e-12) else factor  # WKT rounds a unit's size


@cache
def _load_unit_sizes(category: str) -> dict[str, float]:
    """Return the size of each "linear" unit in meters, or of each "angular" unit in radians, by normalized name."""
    sizes = dict(_EXTRA_UNITS[category])
    for unit in require("pyproj", "scenes").get_units_map(category=category).values():
        if unit.conv_factor:  # sexagesimal notations have none
            sizes |= dict.fromkeys(filter(None, (unit.name, unit.proj_short_name)), unit.conv_factor)
    return {_normalize_unit_name(name): size for name, size in sizes.items()}


def _normalize_unit_name(name: str) -> str:
    """Remove differences of case, separators, plural and spelling, and a degree's direction."""
    name = re.sub(r"[\s_-]", "", name.lower()).replace("metre", "meter").replace("feet", "foot")
    return re.sub(r"^degrees?(e|east|n|north)$", "degree", name).removesuffix("s")
