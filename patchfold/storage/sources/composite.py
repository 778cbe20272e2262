"""Composite sources: the concatenation of several, or a selection of one's features."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import xxhash

from patchfold.errors import PatchfoldError, warn
from patchfold.landmark.preprocessing.input_validation import (
    ImputabilityCheck,
    format_names,
    match_features,
    take_features,
)
from patchfold.storage.sources.base import FLOAT64_INTEGER_LIMIT, TEXT_DTYPE, Grid, Source, Variable

_SCAN_BLOCK_ROWS = 1 << 16


class SourceWrapper(Source):
    """A source that delegates to `inner` whatever a subclass does not override."""

    def __init__(self, inner: Source) -> None:
        self._inner = inner
        for attribute in Source.__annotations__:
            setattr(self, attribute, getattr(inner, attribute))

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._inner.read(start, stop)

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        return self._inner.iter_blocks(start, stop, max_bytes)

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        return self._inner.read_metadata_columns(start, stop)

    def fingerprint(self) -> str:
        return self._inner.fingerprint()


class FeatureSelection(SourceWrapper):
    """The features of `inner` at `positions`, under `names`. A position of -1 is a missing feature, read as NaN."""

    def __init__(self, inner: Source, names: tuple[str, ...], positions: list[int]) -> None:
        super().__init__(inner)
        self.feature_names, self.n_features, self._positions = names, len(names), np.array(positions)
        self.missing_features = tuple(
            name for name, position in zip(names, positions, strict=True) if position < 0
        )
        self.dtype = take_features(np.empty((0, inner.n_features), inner.dtype), self._positions).dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return take_features(self._inner.read(start, stop), self._positions)

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        blocks = self._inner.iter_blocks(
            start, stop, max_bytes * self._inner.dtype.itemsize // self.dtype.itemsize
        )
        return (take_features(block, self._positions) for block in blocks)


def select_features(
    source: Source, names: Sequence[str], can_impute: ImputabilityCheck | None = None
) -> Source:
    """Return `source` with exactly the features `names`, matched by name, or by position if it has no names."""
    names = tuple(names)
    if source.feature_names is None:
        if source.n_features != len(names):
            raise PatchfoldError(
                f"Expected {len(names)} features ({format_names(names, 4)}), but {source.name} has "
                f"{source.n_features}. Give the same features, in that order."
            )
        return source
    if source.feature_names == names:
        return source
    return FeatureSelection(
        source, names, match_features(names, source.feature_names, source.name, can_impute)
    )


def cast_column(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast a metadata column to a wider `dtype`. As text, a missing value is empty and an integer has no decimals."""
    if dtype == TEXT_DTYPE and values.dtype.kind in "fMm":
        text = np.where(np.isnan(values), "", values.astype(str)).astype(TEXT_DTYPE)
        if values.dtype.kind == "f":
            is_integer = (np.abs(values) < FLOAT64_INTEGER_LIMIT) & (values == values.round())
            text[is_integer] = values[is_integer].astype(np.int64).astype(TEXT_DTYPE)
        return text
    return values.astype(dtype, copy=False)


def _find_common_dtype(parts: Sequence[Source], column: str) -> np.dtype:
    """Return a dtype that represents `column` of all `parts` exactly, and a missing value for parts that lack it."""
    dtypes = {part.metadata_dtypes[column] for part in parts if column in part.metadata_dtypes}
    kinds = {dtype.kind for dtype in dtypes}
    if not (kinds <= set("biuf") or kinds in ({"M"}, {"m"})):
        return TEXT_DTYPE
    common_dtype = np.result_type(*dtypes)
    if common_dtype.kind in "biu":
        return common_dtype if all(column in part.metadata_dtypes for part in parts) else TEXT_DTYPE
    integer_blocks = (
        part.read_metadata_columns(start, min(start + _SCAN_BLOCK_ROWS, part.n_rows))[column]
        for part in parts
        if column in part.metadata_dtypes and part.metadata_dtypes[column].kind in "iu"
        for start in range(0, part.n_rows, _SCAN_BLOCK_ROWS)
    )
    return (
        TEXT_DTYPE
        if any(np.abs(values).max() >= FLOAT64_INTEGER_LIMIT for values in integer_blocks)
        else common_dtype
    )


def concatenate_sources(parts: Sequence[Source]) -> Source:
    return parts[0] if len(parts) == 1 else ConcatenatedSource(parts)


class ConcatenatedSource(Source):
    """The rows of several sources, in order."""

    def __init__(self, parts: Sequence[Source]) -> None:
        first = parts[0]
        for part in parts:
            if part.n_features != first.n_features:
                unshared_names = sorted(set(part.feature_names or ()) ^ set(first.feature_names or ()))
                detail = f" (only one has {format_names(unshared_names, 4)})" if unshared_names else ""
                raise PatchfoldError(
                    f"The inputs differ in their number of features: {first.name} has {first.n_features} features "
                    f"and {part.name} has {part.n_features}{detail}. Give inputs with the same features."
                )
        self.feature_names = next((part.feature_names for part in parts if part.feature_names), None)
        self._parts = [
            select_features(part, self.feature_names) if self.feature_names else part for part in parts
        ]
        self._row_offsets = [0, *accumulate(part.n_rows for part in parts)]
        self.n_rows, self.n_features = self._row_offsets[-1], first.n_features
        self.dtype = np.result_type(*{part.dtype for part in parts})
        self.chunk_rows = max(part.chunk_rows for part in parts)
        self.read_bytes = max(part.read_bytes for part in parts)
        self.label_column = next((part.label_column for part in parts if part.label_column), None)
        self.schema = next((part.schema for part in parts if part.schema), None)
        self.utc_columns = frozenset().union(*(part.utc_columns for part in parts))
        self.grid = _concatenate_grids([part.grid for part in parts])
        self.missing_features = tuple(dict.fromkeys(name for part in parts for name in part.missing_features))
        columns = dict.fromkeys(column for part in parts for column in part.metadata_dtypes)
        self.metadata_dtypes = {column: _find_common_dtype(parts, column) for column in columns}

    @property
    def parts(self) -> Sequence[Source]:
        return self._parts

    def _iter_part_ranges(self, start: int, stop: int) -> Iterator[tuple[Source, int, int]]:
        """Yield each part that overlaps rows `start` to `stop`, with the overlap in the part's own row indices."""
        index = min(bisect_right(self._row_offsets, start), len(self._parts)) - 1
        while True:
            part, row_offset = self._parts[index], self._row_offsets[index]
            yield part, max(start - row_offset, 0), min(stop - row_offset, part.n_rows)
            index += 1
            if self._row_offsets[index] >= stop:
                return

    def read(self, start: int, stop: int) -> np.ndarray:
        blocks = [
            part.read(part_start, part_stop)
            for part, part_start, part_stop in self._iter_part_ranges(start, stop)
        ]
        if len(blocks) == 1:
            return blocks[0].astype(self.dtype, copy=False)
        return np.vstack(blocks, dtype=self.dtype)

    def iter_blocks(self, start: int, stop: int, max_bytes: int) -> Iterator[np.ndarray]:
        for part, part_start, part_stop in self._iter_part_ranges(start, stop):
            for block in part.iter_blocks(
                part_start, part_stop, max_bytes * part.dtype.itemsize // self.dtype.itemsize
            ):
                yield block.astype(self.dtype, copy=False)
                del block  # free it before the next block is read

    def read_metadata_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        blocks: dict[str, list[np.ndarray]] = {column: [] for column in self.metadata_dtypes}
        for part, part_start, part_stop in self._iter_part_ranges(start, stop):
            part_columns = part.read_metadata_columns(part_start, part_stop)
            for column, dtype in self.metadata_dtypes.items():
                fill_value = {"T": "", "M": "NaT", "m": "NaT"}.get(dtype.kind, np.nan)
                values = (
                    cast_column(part_columns[column], dtype)
                    if column in part_columns
                    else np.full(part_stop - part_start, fill_value, dtype)
                )
                blocks[column].append(values)
        return {column: np.concatenate(values) for column, values in blocks.items()}

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(" ".join(part.fingerprint() for part in self._parts).encode())


def _concatenate_grids(part_grids: Sequence[Grid | None]) -> Grid | None:
    """Concatenate `part_grids` along their first dimension, or return None if they differ in anything else."""
    grids = [grid for grid in part_grids if grid]
    if not grids:
        return None
    first = grids[0]
    leading_dim = first.dims[0]

    def is_compatible(grid: Grid) -> bool:
        has_same_shape = grid.dims == first.dims and grid.shape[1:] == first.shape[1:]
        if not has_same_shape or set(grid.variables) != set(first.variables):
            return False
        pairs = [(grid.variables[key], variable) for key, variable in first.variables.items()]
        return all(
            repr(candidate.attrs) == repr(reference.attrs)
            and (leading_dim in candidate.dims or np.array_equal(candidate.values, reference.values))
            for candidate, reference in pairs
        )

    if len(grids) < len(part_grids) or not all(map(is_compatible, grids)):
        warn("The cubes have different grids, so their pixels are read as rows without a grid.")
        return None
    variables = dict(first.variables)
    for key, variable in first.variables.items():
        if leading_dim in variable.dims:
            values = np.concatenate(
                [grid.variables[key].values for grid in grids], variable.dims.index(leading_dim)
            )
            variables[key] = Variable(variable.dims, values, variable.attrs)
    shape = (sum(grid.shape[0] for grid in grids), *first.shape[1:])
    return Grid(first.dims, shape, variables, first.grid_mapping)
