"""Verification of a store against its checksums."""

from functools import partial

from patchfold.pipeline.execution.engine import Engine, start_engine
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.execution.resources import Resources
from patchfold.storage.store.store import StoreGroup
from patchfold.storage.store.verify import ChunkInspection, find_auxiliary_faults, inspect_chunks


def inspect_store(store: StoreGroup, n_rows: int, engine: Engine) -> ChunkInspection:
    """Verify the chunks that hold the first `n_rows` rows of `store`."""
    task = partial(_inspect_span, store)
    inspections = list(engine.map_store_chunks(task, n_rows, store.chunk_rows, "Checking", name="verify"))
    return ChunkInspection(
        [fault for inspection in inspections for fault in inspection.faults],
        sum(inspection.n_no_data for inspection in inspections),
    )


def _inspect_span(store: StoreGroup, span: Span) -> ChunkInspection:
    return inspect_chunks(store, range(span.start // store.chunk_rows, -(-span.stop // store.chunk_rows)))


def verify_store(store: StoreGroup, resources: Resources) -> list[str]:
    """Return one message for each missing or damaged file of `store`."""
    faults = [] if store.finished else ["the store is unfinished"]
    faults += find_auxiliary_faults(store)
    if store.nodes:
        with start_engine(resources) as engine:
            engine.require_store_access(store)
            faults += [
                store.describe_chunk_fault(*fault)
                for fault in inspect_store(store, store.n_rows, engine).faults
            ]
    return faults
