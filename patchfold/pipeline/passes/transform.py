"""The transform pass. Exactly one task writes each chunk of the store, so retries are idempotent."""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from patchfold.landmark.model import Model, TransformResult
from patchfold.pipeline.execution.engine import Engine, map_blocks
from patchfold.pipeline.execution.inputs import fill_masked_values
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.ingest.coordinates import matches_embedding
from patchfold.storage.sources import Source
from patchfold.storage.store.array_layout import NO_DATA
from patchfold.storage.store.bundles import DamagedFileError
from patchfold.storage.store.chunked_array import get_storage_dtype
from patchfold.storage.store.store import StoreGroup


class SharedModel:
    """A stored model that is pickled as a reference to its store. Each worker process loads it once."""

    _load_lock = threading.Lock()

    def __init__(self, store: StoreGroup, version: int, model: Model | None = None) -> None:
        self.store, self.version, self._model = store, version, model

    def load_model(self) -> Model:
        """Return the model, reading it from the store on first use."""
        with self._load_lock:
            if self._model is None:
                self._model = self.store.load_model(self.version)
            return self._model

    def build_outputs(self, result: TransformResult) -> dict[str, np.ndarray]:
        """Return the output columns for the transform `result`, including `model_version`."""
        return result.to_dict() | {"model_version": np.full(len(result.status), self.version, np.uint32)}

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedModel, (self.store, self.version)


def infer_output_dtypes(model: Model) -> dict[str, np.dtype]:
    """Return the stored dtype of each output column of `model`."""
    result = model.transform_block(np.zeros((0, model.n_features), np.float32))
    return {name: get_storage_dtype(values.dtype) for name, values in result.to_dict().items()}


def write_embedding(
    store: StoreGroup,
    source: Source,
    model: SharedModel,
    engine: Engine,
    chunk_indices: Iterable[int] | None = None,
) -> int:
    """Write the store chunks in `chunk_indices` (ascending; default all). Return the count of rows with no data."""
    plan = engine.plan_pass(source, store.chunk_rows)
    spans = (
        None
        if chunk_indices is None
        else list(_group_chunks_into_spans(chunk_indices, store.chunk_rows, plan.task_rows, source.n_rows))
    )
    if engine.is_remote:  # populate Numba's cache once; otherwise every worker compiles
        model.load_model().transform_block(np.zeros((2, source.n_features), source.dtype))
    task = partial(_write_span, store, model, plan.block_bytes)
    return sum(engine.map_rows(task, source, plan, "Transforming", spans, name="transform"))


def _write_span(store: StoreGroup, model: SharedModel, block_bytes: int, span: Span, source: Source) -> int:
    outputs = map_blocks(
        lambda _, block: model.build_outputs(model.load_model().transform_block(block)),
        source,
        span,
        block_bytes,
    )
    source_metadata = source.read_metadata_columns(*span) if store.metadata_arrays else {}
    metadata = {array: source_metadata[name] for name, array in store.metadata_arrays.items()}
    offsets, n_no_data = range(0, span.stop - span.start, store.chunk_rows), 0
    for offset, chunk in zip(offsets, rechunk_columns(outputs, store.chunk_rows), strict=True):
        chunk = store.map_outputs_to_arrays(chunk)
        chunk |= {name: values[offset : offset + store.chunk_rows] for name, values in metadata.items()}
        store.write_chunk((span.start + offset) // store.chunk_rows, chunk)
        n_no_data += int(np.count_nonzero(chunk["status"] == NO_DATA))
    return n_no_data


def is_embedding_current(store: StoreGroup, source: Source, model: SharedModel, engine: Engine) -> bool:
    """Return whether transforming `source` reproduces the embedding in every readable chunk of `store`."""
    plan = engine.plan_pass(source, store.chunk_rows)
    task = partial(_is_span_current, store, model, plan.block_bytes)
    return all(list(engine.map_rows(task, source, plan, "Comparing", name="compare")))


def _is_span_current(
    store: StoreGroup, model: SharedModel, block_bytes: int, span: Span, source: Source
) -> bool:
    def is_block_current(first_row: int, block: np.ndarray) -> bool:
        with suppress(DamagedFileError):
            return bool(
                matches_embedding(
                    model.load_model(), block, store.read("embedding", first_row, first_row + len(block))
                ).all()
            )
        return True

    return all(map_blocks(is_block_current, source, span, block_bytes))


def _group_chunks_into_spans(
    chunk_indices: Iterable[int], chunk_rows: int, task_rows: int, n_rows: int
) -> Iterator[Span]:
    """Yield spans of consecutive `chunk_indices`, split at the task boundaries of a full pass."""
    start = stop = 0
    for index in chunk_indices:
        if index * chunk_rows != stop or stop % task_rows == 0:
            if stop > start:
                yield Span(start, stop)
            start = index * chunk_rows
        stop = (index + 1) * chunk_rows
    if stop > start:
        yield Span(start, min(stop, n_rows))


def rechunk_columns(
    blocks: Iterable[dict[str, np.ndarray]], chunk_rows: int
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the rows of `blocks` (arrays by column name) in chunks of `chunk_rows`; the last may be shorter."""
    buffer: list[dict[str, np.ndarray]] = []
    buffered_rows = 0
    for block in blocks:
        buffer.append(block)
        buffered_rows += len(next(iter(block.values())))
        if buffered_rows >= chunk_rows:
            columns, complete_rows = concatenate_columns(buffer), buffered_rows - buffered_rows % chunk_rows
            for start in range(0, complete_rows, chunk_rows):
                yield {name: values[start : start + chunk_rows] for name, values in columns.items()}
            buffer, buffered_rows = (
                [{name: values[complete_rows:] for name, values in columns.items()}],
                buffered_rows - complete_rows,
            )
    if buffered_rows:
        yield concatenate_columns(buffer)


def concatenate_columns(blocks: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenate `blocks`, each a dict of arrays by column name, along the rows."""
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _transform_span(model: Model, block_bytes: int, span: Span, source: Source) -> dict[str, np.ndarray]:
    return concatenate_columns(
        list(map_blocks(lambda _, block: model.transform_block(block).to_dict(), source, span, block_bytes))
    )


def transform_source(
    model: Model, source: Source, engine: Engine, label: str | None = None
) -> dict[str, np.ndarray]:
    """Transform all rows of `source`, and return each output column as an in-memory array."""
    plan = engine.plan_pass(source)
    task = partial(_transform_span, model, plan.block_bytes)
    return concatenate_columns(list(engine.map_rows(task, source, plan, label, name="transform")))


def map_dask_rows(function: Callable[[np.ndarray], np.ndarray], array: Any, example: np.ndarray) -> Any:
    """Lazily apply `function` to blocks of complete rows of the 2-D Dask `array`.

    `example` is the function's result for any rows; it gives the output's dtype and trailing shape.
    """
    import dask
    import dask.array as da

    return da.blockwise(
        operator.call,
        "ik"[: example.ndim],
        *(dask.delayed(function, traverse=False), None, fill_masked_values(array), "ij"),
        new_axes={"k": example.shape[1]} if example.ndim == 2 else None,
        token="patchfold-transform",
        concatenate=True,
        meta=example[:0],
    )
