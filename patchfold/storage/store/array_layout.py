"""The arrays of a new store: names, chunk shapes and Zarr metadata."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patchfold.storage.sources.arrays.zarr_codecs import ZSTD_LEVEL, get_fill_value
from patchfold.storage.sources.base import Grid, Source, Variable
from patchfold.storage.store.attributes import CORE_OUTPUTS, to_json_value
from patchfold.storage.store.chunked_array import ROW_DIMENSIONS, get_storage_dtype

PENDING, EMBEDDED, NO_DATA, DELETED = 0, 1, 2, 3
STATUS_ATTRIBUTES = {
    "flag_values": [PENDING, EMBEDDED, NO_DATA, DELETED],
    "flag_meanings": "pending embedded no_data deleted",
}

_OUTPUT_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "embedding": {"long_name": "coordinates"},
    "novelty": {"long_name": "distance from what the model knows; 1% of held-out rows exceed 1"},
    "status": STATUS_ATTRIBUTES,
    "model_version": {"long_name": "the model that placed the row"},
    "missing": {"long_name": "the number of features that the row lacks"},
    "predicted_label": {"long_name": "the label that the nearest labelled rows vote for"},
    "label_confidence": {"long_name": "confidence in predicted_label, from 0 to 1"},
    "in_new_group": {"long_name": "whether an appended row belongs to a group that the model had not seen"},
}
_CORE_DTYPES = dict(zip(CORE_OUTPUTS, map(np.dtype, ("float32", "float32", "uint8", "uint32")), strict=True))
_RESERVED_NAMES = (*CORE_OUTPUTS, *ROW_DIMENSIONS, "models", "batches", "zarr.json")

#: Target size of an embedding chunk. It is small because an append rewrites the last chunk.
_CHUNK_BYTES = 512 * 1024
#: Limit on the input bytes per output chunk, because a task writes complete chunks.
_INPUT_BYTES_PER_CHUNK = 32 * 1024**2


@dataclass(frozen=True)
class ArrayLayout:
    """The metadata columns, coordinates and core outputs of a new store. A table has the single dimension `row`."""

    grid: Grid
    chunk_shape: tuple[int, ...]
    n_components: int
    metadata_dtypes: Mapping[str, np.dtype] = field(default_factory=dict)
    #: The metadata columns whose times had a zone in the input, and are stored as UTC.
    utc_columns: frozenset[str] = frozenset()

    @classmethod
    def from_source(cls, source: Source, n_components: int) -> ArrayLayout:
        """Return the layout of an embedding of `source` with `n_components` components."""
        grid = source.grid or Grid(("row",), (source.n_rows,))
        target_rows = min(
            _CHUNK_BYTES // (4 * max(n_components, 2)), _INPUT_BYTES_PER_CHUNK // (4 * source.n_features)
        )
        chunk_shape = _choose_chunk_shape(grid.shape, max(target_rows, 256), source.chunk_rows)
        # Integers are widened to 64 bits for later appends, which costs little after compression.
        metadata_dtypes = {
            name: np.dtype(np.int64) if dtype.kind in "iu" and dtype.itemsize < 8 else dtype
            for name, dtype in source.metadata_dtypes.items()
        }
        return cls(grid, chunk_shape, n_components, metadata_dtypes, source.utc_columns)

    @property
    def chunk_rows(self) -> int:
        return math.prod(self.chunk_shape)

    @property
    def columns(self) -> dict[str, str]:
        """The array name of each metadata column."""
        return assign_array_names(self.metadata_dtypes, [*_RESERVED_NAMES, *self._grid_array_names.values()])

    @property
    def variables(self) -> dict[str, Variable]:
        """The coordinates and the grid mapping by array name. Each is stored as one chunk."""
        return {self._grid_array_names[name]: variable for name, variable in self.grid.variables.items()}

    @property
    def _grid_array_names(self) -> dict[str, str]:
        return assign_array_names([*self.grid.dims, *self.grid.variables], _RESERVED_NAMES)

    def build_array_documents(self) -> dict[str, dict[str, Any]]:
        """Return the Zarr document of every array, by name."""
        grid, names = self.grid, self._grid_array_names
        dims = [names[dim] for dim in grid.dims]
        shared_attributes = {}
        if auxiliary_coordinates := [names[name] for name in grid.variables if name not in grid.dims]:
            shared_attributes["coordinates"] = " ".join(auxiliary_coordinates)
        if grid.grid_mapping:
            shared_attributes["grid_mapping"] = names.get(grid.grid_mapping, grid.grid_mapping)
        columns = {name: (dtype, _OUTPUT_ATTRIBUTES[name]) for name, dtype in _CORE_DTYPES.items()}
        for name, array in self.columns.items():
            timezone = {"timezone": "UTC"} if name in self.utc_columns else {}
            columns[array] = self.metadata_dtypes[name], {"long_name": name} | timezone
        documents = {}
        for name, (dtype, attributes) in columns.items():
            row_dims = {"component": self.n_components} if name == "embedding" else {}
            shape, chunk_shape = (*grid.shape, *row_dims.values()), (*self.chunk_shape, *row_dims.values())
            documents[name] = build_array_document(
                shape, chunk_shape, dtype, [*dims, *row_dims], attributes | shared_attributes
            )
        for name, variable in self.variables.items():
            values, variable_dims = variable.values, [names.get(dim, dim) for dim in variable.dims]
            documents[name] = build_array_document(
                values.shape, values.shape, values.dtype, variable_dims, variable.attrs
            )
        return documents


def build_output_document(name: str, dtype: np.dtype, template: Mapping[str, Any]) -> dict[str, Any]:
    """Return the Zarr document of output `name`, with the shape and coordinates of the array document `template`."""
    shared_attributes = {
        key: value for key, value in template["attributes"].items() if key in ("coordinates", "grid_mapping")
    }
    chunk_shape, output_attributes = (
        template["chunk_grid"]["configuration"]["chunk_shape"],
        _OUTPUT_ATTRIBUTES.get(name, {}),
    )
    return build_array_document(
        template["shape"],
        chunk_shape,
        dtype,
        template["dimension_names"],
        output_attributes | shared_attributes,
    )


def choose_output_array_name(name: str, existing_names: Iterable[str]) -> str:
    """Return `name`, prefixed with "patchfold_" until it differs from all `existing_names`, ignoring case."""
    folded_names = {existing_name.casefold() for existing_name in existing_names}
    while name in folded_names:
        name = f"patchfold_{name}"
    return name


def assign_array_names(requested_names: Iterable[str], reserved_names: Iterable[str]) -> dict[str, str]:
    """Map `requested_names` to valid directory names that are unique and not reserved, ignoring case."""
    used_names, names = {name.casefold() for name in reserved_names}, {}
    sanitized_names = {
        name: re.sub(r'[/\\:*?"<>|\[\]\x00-\x1f]|^\.|[. ]$|^$', "_", name[:60]) for name in requested_names
    }
    sanitized_names = {
        name: re.sub("^__+", "_", array_name) for name, array_name in sanitized_names.items()
    }  # Zarr reserves that prefix
    for name in sorted(
        sanitized_names, key=lambda name: sanitized_names[name] != name or name.casefold() in used_names
    ):
        array_name, suffix_number = sanitized_names[name], 1
        if array_name.casefold() in used_names:
            array_name = stem = f"input_{array_name}"
            while array_name.casefold() in used_names:
                suffix_number += 1
                array_name = f"{stem}_{suffix_number}"
        used_names.add(array_name.casefold())
        names[name] = array_name
    return {name: names[name] for name in sanitized_names}


def _choose_chunk_shape(shape: tuple[int, ...], target_rows: int, source_chunk_rows: int) -> tuple[int, ...]:
    """Return a chunk shape of about `target_rows` C-contiguous rows, aligned with `source_chunk_rows` if possible."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= target_rows)
    inner_size = math.prod(shape[axis + 1 :])
    target_step, source_step = (
        target_rows // inner_size,
        source_chunk_rows // math.gcd(source_chunk_rows, inner_size),
    )
    if axis > 0:  # only the first dimension may end in a partial chunk
        step = _find_nearest_divisor(shape[axis], target_step)
    elif source_step <= target_step:
        step = target_step - target_step % source_step
    else:
        step = _find_nearest_divisor(source_step, target_step)
        step = step if target_step / 4 <= step <= target_step * 3 else target_step
    return (*[1] * axis, min(step, shape[axis]) if len(shape) > 1 else step, *shape[axis + 1 :])


def _find_nearest_divisor(number: int, target: int) -> int:
    """Return the divisor of `number` that is closest to `target` on a logarithmic scale."""
    small_divisors = np.arange(1, math.isqrt(number) + 1)
    small_divisors = small_divisors[number % small_divisors == 0]
    divisors = np.concatenate([small_divisors, number // small_divisors])
    return int(divisors[np.abs(np.log(divisors / target)).argmin()])


def build_array_document(
    shape: tuple[int, ...],
    chunk_shape: tuple[int, ...],
    dtype: np.dtype,
    dims: list[str],
    attributes: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the Zarr v3 document of an array that is compressed with Zstandard and has CRC-32C checksums."""
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    memory_store: dict[str, Any] = {}
    zarr.create_array(
        memory_store,
        shape=shape,
        chunks=chunk_shape,
        dtype=get_storage_dtype(dtype),
        fill_value=get_fill_value(get_storage_dtype(dtype)),
        compressors=[ZstdCodec(level=ZSTD_LEVEL), Crc32cCodec()],
        dimension_names=dims,
        zarr_format=3,
    )
    # xarray requires its own encoding of _FillValue, and masks missing_value in the same way.
    json_attributes = {
        name.replace("_FillValue", "missing_value"): to_json_value(value)
        for name, value in attributes.items()
    }
    json_attributes = {name: value for name, value in json_attributes.items() if value is not None}
    return json.loads(memory_store["zarr.json"].to_bytes()) | {"attributes": json_attributes}
