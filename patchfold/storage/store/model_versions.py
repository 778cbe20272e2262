"""Model versions. The first is stored in full, and each later one as a delta against an earlier version.

As in Subversion's skip-deltas, a version's base is its predecessor, but every 16th goes back 16 versions, every 256th
goes back 256, and so on. Loading then reads at most 15 files per level regardless of the number of versions, and
a row is written once per level.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import xxhash

from patchfold.storage.fs.location import Location
from patchfold.storage.store.bundles import (
    Bundle,
    DamagedFileError,
    dump_json,
    make_damaged_file_error,
    read_bundle,
    to_serializable_array,
    write_bundle,
)

_SKIP_FACTOR = 16
#: Suffix of an array's run-length encoding: (first row in the base or -1 for new rows, row count) per run.
_RUNS_SUFFIX = ":runs"
#: A narrower row is cheaper to write again than to look up by hash at another index.
_MIN_HASHED_ROW_BYTES = 32


def get_model_key(version: int) -> str:
    return f"models/{version}/model.npz"


def write_model(location: Location, version: int, state: Bundle, earlier_versions: Sequence[int]) -> None:
    """Write `state` as `version`, as a delta against one of the sorted `earlier_versions` if that saves over 10%."""
    if earlier_versions:
        base_offset = 1
        while len(earlier_versions) % (base_offset * _SKIP_FACTOR) == 0:
            base_offset *= _SKIP_FACTOR
        with suppress(DamagedFileError):
            delta = _compute_delta(
                state, read_model(location, earlier_versions[-base_offset]), earlier_versions[-base_offset]
            )
            state = delta if _count_bytes(delta) < 0.9 * _count_bytes(state) else state
    write_bundle(location, get_model_key(version), state, durable=True)


def read_model(location: Location, version: int) -> Bundle:
    """Return the state of `version` in its stored format, with its delta chain resolved and verified."""
    chain = [read_bundle(location, get_model_key(version))]
    while "delta" in chain[-1].attributes:
        chain.append(read_bundle(location, get_model_key(chain[-1].attributes["delta"]["base"])))
    if (delta := chain[0].attributes.get("delta")) is None:
        return chain[0]
    with suppress(LookupError, ValueError):  # a refitted base may differ from the original
        arrays = {name: _reconstruct_array(chain, name) for name in delta["arrays"]}
        if _hash_arrays(arrays) == delta["digest"]:
            attributes = {
                name: next(bundle.attributes[name] for bundle in chain if name in bundle.attributes)
                for name in delta["attributes"]
            }
            return Bundle(arrays, attributes)
    raise make_damaged_file_error(
        location, f"a model that {get_model_key(version)} builds on is not the one that it was saved with"
    )


def _compute_delta(state: Bundle, base: Bundle, base_version: int) -> Bundle:
    """Return what differs from `base`: changed attributes, and arrays either in full or as new rows with runs."""
    serializable_arrays = {name: to_serializable_array(array) for name, array in state.arrays.items()}
    arrays = {}
    for name, array in serializable_arrays.items():
        base_array = base.arrays.get(name)
        if (
            base_array is None
            or (base_array.dtype, base_array.ndim, base_array.shape[1:])
            != (array.dtype, array.ndim, array.shape[1:])
            or not (array.ndim and array.size and base_array.size)
        ):
            arrays[name] = array
        elif not np.array_equal(
            base_indices := _match_base_rows(array, base_array), np.arange(len(base_array))
        ):
            new_rows, runs = array[base_indices < 0], _encode_runs(base_indices)
            is_smaller = new_rows.nbytes + runs.nbytes < array.nbytes
            arrays |= {name: new_rows, name + _RUNS_SUFFIX: runs} if is_smaller else {name: array}
    changed_attributes = {
        name: value
        for name, value in state.attributes.items()
        if name not in base.attributes or dump_json(value) != dump_json(base.attributes[name])
    }
    manifest = {
        "arrays": list(serializable_arrays),
        "attributes": list(state.attributes),
        "digest": _hash_arrays(serializable_arrays),
    }
    return Bundle(arrays, changed_attributes | {"delta": {"base": base_version, **manifest}})


def _match_base_rows(array: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Return for each row of `array` the index of a byte-identical row of `base`, preferably its own, or -1."""
    row_bytes, base_bytes = (
        np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8) for values in (array, base)
    )
    common_row_count, base_indices = min(len(row_bytes), len(base_bytes)), np.full(len(row_bytes), -1)
    row_dtype = f"V{row_bytes.shape[1]}"
    unchanged_indices = np.flatnonzero(
        row_bytes[:common_row_count].view(row_dtype) == base_bytes[:common_row_count].view(row_dtype)
    )
    base_indices[unchanged_indices] = unchanged_indices
    if (
        array.ndim == 1 and array.dtype.kind in "iu"
    ):  # such as a permutation, whose values an insertion shifts
        order = np.argsort(base, kind="stable")
        candidate_indices = order[np.searchsorted(base, array, sorter=order).clip(max=len(base) - 1)]
        base_indices = np.where(
            (base_indices < 0) & (base[candidate_indices] == array), candidate_indices, base_indices
        )
    elif row_bytes.shape[1] >= _MIN_HASHED_ROW_BYTES:
        unmatched_indices = np.setdiff1d(
            np.arange(len(base_bytes)), unchanged_indices, assume_unique=True
        ).tolist()
        index_by_hash = {
            xxhash.xxh3_128_digest(base_bytes[row_index]): row_index for row_index in unmatched_indices
        }
        for row_index in np.flatnonzero(base_indices < 0).tolist() if index_by_hash else ():
            base_indices[row_index] = index_by_hash.get(xxhash.xxh3_128_digest(row_bytes[row_index]), -1)
    return base_indices


def _encode_runs(base_indices: np.ndarray) -> np.ndarray:
    """Run-length encode `base_indices` as (first index or -1, row count) pairs of shape (n_runs, 2)."""
    continues_run = np.where(base_indices[:-1] < 0, -1, base_indices[:-1] + 1) == base_indices[1:]
    starts = np.flatnonzero(np.append(True, ~continues_run))
    return np.column_stack([base_indices[starts], np.diff(starts, append=len(base_indices))]).astype(np.int32)


def _reconstruct_array(chain: Sequence[Bundle], name: str) -> np.ndarray:
    """Return array `name` of `chain[0]`. Row indices are resolved along the chain, so each row is copied once."""
    versions = [version.arrays for version in chain if name in version.arrays]
    if name + _RUNS_SUFFIX not in versions[0]:
        return versions[0][name]
    output_indices = source_indices = np.arange(versions[0][name + _RUNS_SUFFIX][:, 1].sum())
    array = np.empty((len(output_indices), *versions[0][name].shape[1:]), versions[0][name].dtype)
    for version in versions:
        if name + _RUNS_SUFFIX not in version:
            block_rows = max(
                1, (1 << 18) // math.prod(array.shape[1:])
            )  # keeps the temporary block in the CPU cache
            for start in range(0, len(output_indices), block_rows):
                array[output_indices[start : start + block_rows]] = version[name][
                    source_indices[start : start + block_rows]
                ]
            break
        run_starts, run_lengths = version[name + _RUNS_SUFFIX].T
        new_row_counts = np.where(run_starts < 0, run_lengths, 0)
        run_indices = np.repeat(np.arange(len(run_lengths)), run_lengths)[source_indices]
        source_indices = (
            source_indices
            + (
                np.where(run_starts < 0, new_row_counts.cumsum() - new_row_counts, run_starts)
                - run_lengths.cumsum()
                + run_lengths
            )[run_indices]
        )
        is_new_row = run_starts[run_indices] < 0
        array[output_indices[is_new_row]] = version[name][source_indices[is_new_row]]
        output_indices, source_indices = output_indices[~is_new_row], source_indices[~is_new_row]
    return array


def _hash_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_64()
    for array in arrays.values():
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _count_bytes(bundle: Bundle) -> int:
    return sum(array.nbytes for array in bundle.arrays.values())
