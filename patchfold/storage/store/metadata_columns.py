"""Matching and converting the metadata columns of a batch (ids, times, labels) to a store's arrays."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from patchfold.errors import PatchfoldError, warn
from patchfold.landmark.preprocessing.input_validation import format_names, match_names
from patchfold.storage.sources import Source
from patchfold.storage.sources.arrays.zarr_codecs import get_fill_value
from patchfold.storage.sources.base import TEXT_DTYPE
from patchfold.storage.sources.composite import cast_column
from patchfold.storage.store.store import StoreGroup


@dataclass(frozen=True)
class MetadataColumnMap:
    """The dtype of each metadata array of a store, and the source column that fills it (None if absent)."""

    arrays: dict[str, tuple[np.dtype, str | None]]
    key_arrays: frozenset[str]

    @classmethod
    def from_source(cls, store: StoreGroup, source: Source) -> MetadataColumnMap:
        """Match columns by name. The label column of `source` maps to the store's regardless of its name."""
        source_columns = list(source.metadata_dtypes)
        matches = zip(
            store.metadata_arrays, match_names(list(store.metadata_arrays), source_columns), strict=True
        )
        source_column_by_name = {
            name: source_columns[column_index] for name, column_index in matches if column_index >= 0
        }
        if source.label_column and store.attrs.label_column:
            source_column_by_name[store.attrs.label_column] = source.label_column
        return cls(
            {
                array: (store.arrays[array].dtype, source_column_by_name.get(name))
                for name, array in store.metadata_arrays.items()
            },
            frozenset(store.metadata_arrays[name] for name in store.primary_key),
        )

    def warn_of_unmatched_columns(self, source: Source) -> None:
        """Warn of columns that exist only in the store or only in `source`."""
        if missing_columns := [array for array, (_, name) in self.arrays.items() if name is None]:
            warn(
                f"The new rows have no column {format_names(missing_columns)}, so missing values are stored there."
            )
        matched_columns = {name for _, name in self.arrays.values()}
        # A filtered or shuffled DataFrame has an `index` column, which its user did not ask to store.
        if extra_columns := [
            name for name in source.metadata_dtypes if name not in {*matched_columns, "index"}
        ]:
            warn(
                f"The store has no column for {format_names(extra_columns)}, so those values are not stored."
            )

    def read_columns(self, source: Source, start: int, stop: int) -> dict[str, np.ndarray]:
        """Return rows `start` to `stop` of `source` by store array, in the store's dtypes."""
        source_values = source.read_metadata_columns(start, stop) if self.arrays else {}
        return {
            array: np.full(stop - start, get_missing_value(dtype), dtype)
            if name is None
            else cast_losslessly(source_values[name], dtype, name, is_key=array in self.key_arrays)
            for array, (dtype, name) in self.arrays.items()
        }


def get_missing_value(dtype: np.dtype) -> np.ndarray:
    """Return the missing value of `dtype`: -1 for signed integers, the maximum for unsigned, else the fill value."""
    return np.array(-1).astype(dtype) if dtype.kind in "iu" else get_fill_value(dtype)


def find_missing_values(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are NaN, NaT or empty text."""
    return values == "" if values.dtype == TEXT_DTYPE else values != values


def cast_losslessly(values: np.ndarray, dtype: np.dtype, name: str, is_key: bool = False) -> np.ndarray:
    """Cast `values` of column `name` to `dtype`, and raise if a value changes.

    Finer datetimes are truncated, unless the column `is_key`, where that would merge distinct keys.
    """
    if values.dtype == dtype or dtype == TEXT_DTYPE:
        return cast_column(values, dtype)
    if values.dtype == TEXT_DTYPE and (is_text := values != "").any():
        parsed = _parse_text(values[is_text], dtype)
        if parsed is not None:
            converted = np.full(len(values), get_missing_value(dtype), dtype)
            converted[is_text] = cast_losslessly(parsed, dtype, name, is_key)
            return converted
    if values.dtype.kind == dtype.kind == "M" and np.can_cast(dtype, values.dtype) and not is_key:
        return values.astype(dtype)
    is_present = ~find_missing_values(values)
    converted, present_values = np.full(len(values), get_missing_value(dtype), dtype), values[is_present]
    is_preserved = np.zeros(len(present_values), bool)
    if {values.dtype.kind, dtype.kind} <= set("biuf") or values.dtype.kind == dtype.kind:
        with np.errstate(invalid="ignore", over="ignore"):
            converted[is_present] = present_values.astype(dtype)
            is_preserved = (converted[is_present].astype(values.dtype) == present_values) & (
                converted[is_present] == present_values
            )
    if not is_preserved.all():
        raise PatchfoldError(
            f"The store holds the column {name!r} as {dtype}, which cannot hold the new value "
            f"{str(present_values[~is_preserved][0])!r:.60}. Convert the column to that type."
        )
    return converted


def _parse_text(text: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Parse `text` as a CSV column of the kind of `dtype`. Return None if that would change or lose a value."""
    import pyarrow as pa

    from patchfold.storage.sources.tables import value_parsing

    arrow_types = {"M": [pa.timestamp("us"), pa.timestamp("ns")], "f": [pa.float64()]}
    for arrow_type in arrow_types.get(dtype.kind, [pa.int64(), pa.float64()]):
        with suppress(pa.ArrowInvalid):
            parsed = value_parsing.parse_as(pa.array(text.tolist()), arrow_type, value_parsing.POINT)
            return None if parsed.null_count else parsed.to_numpy()
    return None
