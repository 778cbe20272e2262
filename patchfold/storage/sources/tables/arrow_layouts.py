"""Conversion of Arrow's view and run-end-encoded layouts, for which many compute kernels are missing."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_CONVERTED_TYPE_IDS = frozenset(
    data_type.id
    for data_type in (
        pa.string_view(),
        pa.binary_view(),
        pa.list_view(pa.null()),
        pa.large_list_view(pa.null()),
        pa.run_end_encoded(pa.int32(), pa.null()),
    )
)


def normalize_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Apply `normalize_array` to each column of `batch`."""
    if not any(map(_needs_conversion, batch.schema.types)):
        return batch
    return pa.record_batch(list(map(normalize_array, batch.columns)), names=batch.schema.names)


def normalize_array(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the same values without view or run-end-encoded layouts, at any depth of lists and dictionaries.

    Structs and maps are left as they are: they are only converted to Python objects, which works for every layout.
    """
    data_type = values.type
    if not _needs_conversion(data_type):
        return values
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array(map(normalize_array, values.chunks or [values.combine_chunks()]))
    if pa.types.is_string_view(data_type):
        return values.cast(pa.large_string())
    if pa.types.is_binary_view(data_type):
        return values.cast(pa.large_binary())
    if isinstance(data_type, pa.BaseExtensionType):
        return normalize_array(values.storage)
    if pa.types.is_dictionary(data_type):
        return pa.DictionaryArray.from_arrays(values.indices, normalize_array(values.dictionary))
    if pa.types.is_run_end_encoded(data_type):
        # `run_end_decode` has no kernel for views or dictionaries, so decode the run indices instead.
        first_run, run_count = values.find_physical_offset(), values.find_physical_length()
        run_ends = values.run_ends[first_run : first_run + run_count].to_numpy()
        run_indices = run_ends.searchsorted(np.arange(len(values)) + values.offset, side="right")
        return normalize_array(values.values[first_run : first_run + run_count]).take(run_indices)
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    offsets = np.r_[0, lengths.cumsum(dtype=np.int64)]
    return pa.LargeListArray.from_arrays(offsets, normalize_array(values.flatten()), mask=values.is_null())


def _needs_conversion(data_type: pa.DataType) -> bool:
    data_type = getattr(data_type, "storage_type", data_type)
    return data_type.id in _CONVERTED_TYPE_IDS or (
        hasattr(data_type, "value_type") and _needs_conversion(data_type.value_type)
    )
