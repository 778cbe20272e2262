"""Decoding of stored values: dtypes that the kernels accept, and CF's missing data and packing (CF 2.5.1, 8.1)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from patchfold.errors import require
from patchfold.landmark.preprocessing.input_validation import check_real_dtype

#: The attribute under which a reader reports NetCDF's fill value for a variable that declares none.
DEFAULT_FILL_KEY = "_DefaultFillValue"
VALID_RANGE_KEYS = ("valid_range", "valid_min", "valid_max")
#: The attributes that define how values are encoded.
ENCODING_KEYS = (
    DEFAULT_FILL_KEY,
    *VALID_RANGE_KEYS,
    "_FillValue",
    "missing_value",
    "scale_factor",
    "add_offset",
    "_Unsigned",
)
#: NetCDF's default fill values, by dtype kind and item size. Byte types have none.
_NETCDF_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -(2**31) + 1,
    "u4": 2**32 - 1,
    "i8": -(2**63) + 2,
    "u8": 2**64 - 2,
    **dict.fromkeys(("f4", "f8"), 1.875 * 2.0**122),
}


@cache
def _get_native_dtype(stored_dtype: np.dtype) -> np.dtype:
    if stored_dtype.kind == "f":
        return np.dtype(np.float32 if stored_dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if stored_dtype.kind == "b" else stored_dtype.newbyteorder("=")


def get_working_dtype(stored_dtype: np.dtype, name: str) -> np.dtype:
    """Return the native-endian integer or float dtype for `stored_dtype`. `name` identifies the input in errors."""
    check_real_dtype(stored_dtype, name)
    return _get_native_dtype(stored_dtype)


def to_c_contiguous(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Act like `np.ascontiguousarray`, which is several times slower if the column stride is a power of two."""
    if rows.ndim != 2 or rows.shape[1] < 32 or not rows.strides[1] or rows.strides[1] % 2048:
        return np.ascontiguousarray(rows, dtype)
    output = np.empty(rows.shape, dtype)
    for row_start in range(0, len(rows), 2048):
        for column_start in range(0, rows.shape[1], 16):  # 16 columns do not evict each other from the cache
            output[row_start : row_start + 2048, column_start : column_start + 16] = rows[
                row_start : row_start + 2048, column_start : column_start + 16
            ]
    return output


def get_default_fill_attrs(stored_dtype: np.dtype) -> dict[str, Any]:
    """Return the attribute that records NetCDF's default fill value for `stored_dtype`, if it has one."""
    return (
        {DEFAULT_FILL_KEY: _NETCDF_FILL_VALUES[stored_dtype.str[1:]]}
        if stored_dtype.str[1:] in _NETCDF_FILL_VALUES
        else {}
    )


@dataclass(frozen=True)
class CfDecoder:
    """A callable that applies an array's CF masking and packing attributes to its stored values."""

    dtype: np.dtype
    #: The dtype as which the stored bytes are interpreted: `_Unsigned` may change the signedness.
    packed_dtype: np.dtype
    #: Pairs of a comparison and a packed value. An element that satisfies any is missing.
    mask_rules: tuple[tuple[np.ufunc, Any], ...] = ()
    scale: float = 1.0
    offset: float = 0.0

    @classmethod
    def from_attrs(cls, stored_dtype: np.dtype, attrs: Mapping[str, Any], name: str) -> CfDecoder:
        """Build the decoder for an array of `stored_dtype` with CF `attrs`. `name` identifies the input in errors."""
        get_working_dtype(stored_dtype, name)
        stored_dtype = packed_dtype = stored_dtype.newbyteorder("=")
        if (stored_dtype.kind, str(attrs.get("_Unsigned")).lower()) in (("i", "true"), ("u", "false")):
            packed_dtype = _toggle_signedness(stored_dtype)
        fill_attributes = attrs.get("_FillValue", attrs.get(DEFAULT_FILL_KEY)), attrs.get("missing_value")
        valid_min, valid_max = attrs.get("valid_min"), attrs.get("valid_max")
        if np.size(attrs.get("valid_range", ())) == 2:
            valid_min, valid_max = attrs["valid_range"]
        fill_rules = [
            (np.equal, fill_value)
            for fill_attribute in fill_attributes
            for fill_value in np.ravel(np.array(fill_attribute, object))
        ]
        cast_rules = [
            (compare, _cast_attribute(value, stored_dtype, packed_dtype, allow_rounding=compare is np.equal))
            for compare, value in (*fill_rules, (np.less, valid_min), (np.greater, valid_max))
        ]
        mask_rules = tuple((compare, value) for compare, value in cast_rules if value is not None)
        scale = float(np.ravel(attrs.get("scale_factor", 1))[0])
        offset = float(np.ravel(attrs.get("add_offset", 0))[0])
        dtype = np.dtype(np.float64) if offset else _get_native_dtype(packed_dtype)
        if mask_rules or scale != 1:
            dtype = np.promote_types(dtype, np.float32)
        return cls(dtype, packed_dtype, mask_rules, scale, offset)

    def __call__(self, stored_values: np.ndarray) -> np.ndarray:
        """Return C-contiguous decoded values, with NaN where missing. `stored_values` is not modified."""
        if {stored_values.dtype.kind, self.packed_dtype.kind} == {"i", "u"}:
            stored_values = stored_values.view(_toggle_signedness(stored_values.dtype))
        if not (self.mask_rules or self.scale != 1 or self.offset):
            return to_c_contiguous(stored_values, self.dtype)
        packed_values = to_c_contiguous(stored_values, self.packed_dtype)
        values = packed_values.astype(self.dtype)
        for compare, value in self.mask_rules:
            np.copyto(values, np.nan, where=compare(packed_values, value))
        if self.scale != 1:
            values *= self.scale
        if self.offset:
            values += self.offset
        return values


def _toggle_signedness(dtype: np.dtype) -> np.dtype:
    return np.dtype(dtype.str.translate(str.maketrans("iu", "ui")))


def _cast_attribute(value: Any, stored_dtype: np.dtype, packed_dtype: np.dtype, allow_rounding: bool) -> Any:
    """Cast `value` to `packed_dtype`. Return None if it is not representable, in which case netCDF4 also ignores it.

    With `allow_rounding`, a float is rounded as the array's values were: float32 cannot represent a fill value of 1e20.
    """
    try:
        number = np.array(float(value) if isinstance(value, str) else value).item()
        with np.errstate(over="ignore", invalid="ignore"):
            for dtype in (stored_dtype, packed_dtype):
                cast_value = np.array(number).astype(dtype)
                if cast_value.item() == number or (
                    allow_rounding and dtype.kind == "f" and not np.isnan(cast_value)
                ):
                    return cast_value.view(packed_dtype)[()]
    except TypeError, ValueError, OverflowError:
        pass
    return None


def decode_coordinate(stored_values: np.ndarray, attrs: Mapping[str, Any]) -> np.ndarray:
    """Unpack a coordinate's values, and decode them as times if its units are like `hours since 2027-01-01`."""
    if " since " not in str(attrs.get("units")):
        return (
            CfDecoder.from_attrs(stored_values.dtype, attrs, "a coordinate")(stored_values)
            if stored_values.dtype.kind in "iuf"
            else stored_values
        )
    xarray = require("xarray", "cubes")
    encoded = xarray.Dataset({"times": ("row", stored_values.ravel(), attrs)})
    try:
        decoded = xarray.decode_cf(encoded, decode_times=xarray.coders.CFDatetimeCoder(time_unit="us"))
        values = decoded["times"].to_numpy().reshape(stored_values.shape)
    except ValueError, OverflowError:  # units such as "months since" have no fixed length
        return stored_values
    # datetime64 cannot represent the dates of a non-standard calendar.
    if values.dtype == object:
        return values.astype(str)
    # Integer offsets may be exact to the nanosecond. Float offsets are rounding error below a microsecond.
    return values.astype("datetime64[us]") if stored_values.dtype.kind == "f" else values


def to_python_value(value: Any) -> Any:
    """Convert an attribute to built-in types: NetCDF stores a scalar as an array of size 1, and text as bytes."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else value
