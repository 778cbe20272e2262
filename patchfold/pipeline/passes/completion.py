"""Completing a store by writing every missing or damaged chunk."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from patchfold.pipeline.execution.engine import Engine
from patchfold.pipeline.passes.transform import SharedModel, is_embedding_current, write_embedding
from patchfold.pipeline.passes.verify import inspect_store
from patchfold.storage.sources import Source
from patchfold.storage.store.acquisition import make_run_mismatch_error
from patchfold.storage.store.bundles import DamagedFileError
from patchfold.storage.store.row_rewrites import list_rewritten_chunks
from patchfold.storage.store.store import StoreGroup

logger = logging.getLogger("patchfold")


def complete_store(
    store: StoreGroup,
    source: Source,
    model: SharedModel,
    engine: Engine,
    resumed: bool,
    get_extra_attributes: Callable[[], Mapping[str, Any]] = dict,
) -> None:
    """Transform the rows of every missing or damaged chunk, and publish `store` as finished.

    `get_extra_attributes` is called once all rows are written, and its result is published too.
    """
    chunk_indices, n_no_data = None, 0
    if resumed:
        # The data under a lazy array can change without changing its fingerprint.
        needs_comparison = (
            store.finished
            and not store.attrs.rewritten_chunks
            and any(part.location is None for part in source.parts)
        )
        if needs_comparison and not is_embedding_current(store, source, model, engine):
            raise make_run_mismatch_error(store.location, "its input has changed")
        faults, n_no_data = inspect_store(store, source.n_rows, engine)
        chunk_indices = sorted({fault.chunk for fault in faults})
        # A chunk with appended, updated or deleted rows cannot be recomputed from the input.
        protected_chunks = set(list_rewritten_chunks(store, 0))
        if store.n_rows > source.n_rows:
            protected_chunks.add(source.n_rows // store.chunk_rows)
        chunk_indices = [chunk for chunk in chunk_indices if chunk not in protected_chunks]
        _log_remaining_chunks(store, len(chunk_indices))
    if chunk_indices != []:
        n_no_data += write_embedding(store, source, model, engine, chunk_indices)
    if not store.finished:
        store.with_attributes(finished=True, no_data_rows=n_no_data, **get_extra_attributes()).publish()
    elif unrecoverable := [
        store.describe_chunk_fault(*fault) for fault in faults if fault.chunk in protected_chunks
    ]:
        raise DamagedFileError(
            f"In {store.location}, {unrecoverable[0]} and holds appended rows or rows that were changed later. "
            "Restore it from a copy."
        )


def _log_remaining_chunks(store: StoreGroup, n_chunks: int) -> None:
    if not store.finished:
        logger.info(f"Resuming: {n_chunks:,} of {store.arrays['status'].n_chunks:,} chunks are left.")
    elif n_chunks:
        logger.info(f"Recomputing {n_chunks:,} missing or damaged chunks.")
    else:
        logger.info(f"{store.location} is already finished: nothing to do.")
