"""Alignment of two stores to one coordinate frame, as a new store with the first's rows, then the second's."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from patchfold.errors import PatchfoldError, check_choice, warn
from patchfold.landmark import embedding_alignment
from patchfold.landmark.numerics.threads import use_threads
from patchfold.landmark.out_of_sample.aligned import AlignmentTransform
from patchfold.pipeline.execution.engine import ThreadedEngine
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.execution.resources import Resources
from patchfold.pipeline.passes.transform import concatenate_columns
from patchfold.storage.exports.output_checks import reject_store_overlap
from patchfold.storage.exports.store_copy import make_source_record
from patchfold.storage.fs.location import Location
from patchfold.storage.pairs import read_pairs
from patchfold.storage.sources import Grid
from patchfold.storage.store.acquisition import acquire_output
from patchfold.storage.store.array_layout import EMBEDDED, ArrayLayout
from patchfold.storage.store.store import StoreGroup

logger = logging.getLogger("patchfold")

#: The metadata column that gives each row's input store: 0 for the first, 1 for the second.
DATASET_COLUMN = "dataset"
_MAX_ALIGNMENT_ERROR = 0.7  # relative to the embedding's standard deviation; unrelated rows score 1 or more
_MAX_PAIR_VALUES = 4 << 20  # coordinate values held per store; larger sets of pairs are subsampled


def align(
    stores: tuple[StoreGroup, StoreGroup],
    pairs: Any,
    on: str | Sequence[str] | None,
    output: Location,
    method: str,
    with_model: bool,
    seed: int,
    overwrite: bool,
) -> StoreGroup:
    """Fit `method` to the matched rows in `pairs`, and write both `stores` to `output` in the common frame."""
    first, second = stores
    check_choice("method", method, embedding_alignment.ALIGNMENT_METHODS)
    if first.n_components != second.n_components:
        raise PatchfoldError(
            f"{first.location} has {first.n_components} components and {second.location} has "
            f"{second.n_components}. Embed both with the same `n_components`."
        )
    for store in stores:
        reject_store_overlap(store, output)
    models = [store.load_model() for store in stores] if with_model or method == "joint" else []
    pair_coordinates = _read_pair_coordinates(stores, read_pairs(pairs, stores, on), seed)
    with use_threads(1):
        aligner = (
            embedding_alignment.JointAligner(*models)
            if method == "joint"
            else embedding_alignment.LINEAR_ALIGNERS[method]
        )
        transforms = aligner(*pair_coordinates)
        metrics = {
            "method": method,
            "pairs": len(pair_coordinates[0]),
            **embedding_alignment.cross_validate_alignment(aligner, *pair_coordinates, seed),
        }
    if (metrics["error"] or 0) > _MAX_ALIGNMENT_ERROR:
        warn(
            "Held-out pairs are far apart after alignment. Check that each pair lists the first store's row first, "
            "as a 0-based index or as an id in the column `on`; if so, the two embeddings differ in shape."
        )
    run_attributes = {
        "command": "align",
        "alignment": {"method": method, "seed": seed},
        "with_model": with_model,
        "sources": [make_source_record(store) for store in stores],
        "pairs_fingerprint": xxhash.xxh3_128_hexdigest(np.hstack(pair_coordinates).tobytes()),
        **second.attrs.select_recorded("settings", "n_features", "feature_names"),
    }
    with acquire_output(output, run_attributes, overwrite) as store:
        for version, model in enumerate(models if with_model else ()):
            store = store.save_model(version, embedding_alignment.transform_model(model, transforms[version]))
        store = store.with_attributes(
            summary={**second.attrs.summary, "alignment": metrics},
            no_data_rows=sum(input_store.attrs.no_data_rows for input_store in stores),
            deleted_rows=sum(input_store.attrs.deleted_rows for input_store in stores),
            label_column=DATASET_COLUMN,
        )
        store = store.initialize_arrays(_build_layout(stores), _get_common_output_dtypes(stores)).publish()
        if store.n_rows == first.n_rows + second.n_rows:  # otherwise it is finished and has appended rows
            _write_aligned_rows(store, stores, transforms)
        store.with_attributes(finished=True).publish()
    return StoreGroup.open(output)


def _read_pair_coordinates(
    stores: tuple[StoreGroup, StoreGroup], pairs: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each store's coordinates (n_pairs, n_components) for the `pairs` in which both rows have data."""
    if len(pairs) > (max_pairs := _MAX_PAIR_VALUES // stores[0].n_components):
        pairs = pairs[np.sort(np.random.default_rng(seed).choice(len(pairs), max_pairs, replace=False))]
    if not len(pairs):
        raise PatchfoldError("There are no pairs. Give a line for each: a row of each of the two stores.")
    coordinates = [
        store.take_rows("embedding", row_indices).astype(np.float64)
        for store, row_indices in zip(stores, pairs.T, strict=True)
    ]
    valid_mask = np.isfinite(np.hstack(coordinates)).all(axis=1)
    if not valid_mask.all():
        warn(f"Left out {np.count_nonzero(~valid_mask):,} pairs in which a row has no data.")
    return coordinates[0][valid_mask], coordinates[1][valid_mask]


def _build_layout(stores: tuple[StoreGroup, StoreGroup]) -> ArrayLayout:
    """Return a flat table layout, even for cubes, with the metadata columns of compatible dtype in both stores."""
    first, second = (
        {name: store.arrays[array].dtype for name, array in store.metadata_arrays.items()} for store in stores
    )
    metadata_dtypes = {
        name: np.promote_types(dtype, second[name])
        for name, dtype in first.items()
        if name in second
        and (dtype.kind == second[name].kind or {dtype.kind, second[name].kind} <= set("biuf"))
    }
    metadata_dtypes.pop(DATASET_COLUMN, None)
    if dropped_names := sorted({*first, *second} - set(metadata_dtypes)):
        logger.info(f"Not carried, as the two stores do not share them: {', '.join(dropped_names)}.")
    grid = Grid(("row",), (sum(store.n_rows for store in stores),))
    chunk_rows = max(store.chunk_rows for store in stores)
    return ArrayLayout(
        grid, (chunk_rows,), stores[0].n_components, {DATASET_COLUMN: np.dtype(np.uint8), **metadata_dtypes}
    )


def _get_common_output_dtypes(stores: tuple[StoreGroup, StoreGroup]) -> dict[str, np.dtype]:
    first, second = (
        {name: store.arrays[array].dtype for name, array in store.outputs.items()} for store in stores
    )
    return {name: dtype for name, dtype in first.items() if name in second and second[name] == dtype}


def _write_aligned_rows(
    store: StoreGroup,
    input_stores: tuple[StoreGroup, StoreGroup],
    transforms: tuple[AlignmentTransform, AlignmentTransform],
) -> None:
    """Write the rows of both `input_stores` to `store`, applying each one's entry in `transforms`."""
    output_names = [name for name in _get_common_output_dtypes(input_stores) if name in store.outputs]

    def read_aligned(dataset_index: int, start: int, stop: int) -> dict[str, np.ndarray]:
        input_store = input_stores[dataset_index]
        array_names = {store.outputs[name]: input_store.outputs[name] for name in output_names}
        array_names |= {
            array: input_store.metadata_arrays[name]
            for name, array in store.metadata_arrays.items()
            if name != DATASET_COLUMN
        }
        columns = {
            array: input_store.read(input_array, start, stop) for array, input_array in array_names.items()
        }
        embedding, is_embedded = columns["embedding"].copy(), columns["status"] == EMBEDDED
        embedding[is_embedded] = transforms[dataset_index](embedding[is_embedded])
        dataset_indices = np.full(stop - start, dataset_index)
        return columns | {
            "embedding": embedding,
            "model_version": dataset_indices,
            store.metadata_arrays[DATASET_COLUMN]: dataset_indices,
        }

    def write_chunk(span: Span) -> None:
        boundary = input_stores[0].n_rows
        ranges = (span.start, min(span.stop, boundary)), (max(span.start - boundary, 0), span.stop - boundary)
        blocks = [
            read_aligned(index, start, stop) for index, (start, stop) in enumerate(ranges) if start < stop
        ]
        store.write_chunk(span.start // store.chunk_rows, concatenate_columns(blocks))

    with use_threads(1):
        list(
            ThreadedEngine(Resources()).map_spans(
                write_chunk, store.n_rows, store.chunk_rows, "Aligning", name="align"
            )
        )
