"""The `lll` method over all rows: two extra passes that use a neighbor graph from `patchfold graph`."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.landmark.graph.landmark_graph import LandmarkGraph
from patchfold.landmark.graph.layout import Layout
from patchfold.landmark.methods.lle import lll
from patchfold.landmark.numerics.threads import parallel_map
from patchfold.landmark.settings import Settings
from patchfold.pipeline.execution.engine import Engine, ThreadedEngine
from patchfold.pipeline.execution.plan import Span
from patchfold.pipeline.passes.scaled_blocks import map_scaled_blocks
from patchfold.storage.fs.spill import RecordFile, make_records
from patchfold.storage.fs.storage_errors import translate_storage_errors
from patchfold.storage.sources import Source
from patchfold.storage.store.neighbor_graph import open_graph
from patchfold.storage.store.store import StoreGroup


def validate_graph(source: Source, settings: Settings) -> None:
    """Raise if the graph in `settings.options` was built from other rows or with other distance settings."""
    if settings.options.get("graph") is None:
        return
    graph = open_graph(settings.options["graph"])
    graph_settings, remedy = dict(graph.attrs.settings), "Run `patchfold graph` again"
    graph_sources = [(part["rows"], part["fingerprint"]) for part in graph.attrs.sources]
    feature_names = None if source.feature_names is None else list(source.feature_names)
    if graph_sources != [(part.n_rows, part.fingerprint()) for part in source.parts] or (
        graph.attrs.n_features,
        graph.attrs.feature_names,
    ) != (source.n_features, feature_names):
        raise PatchfoldError(f"The graph {graph.location} was made from other rows. {remedy} on this input.")
    if settings.scale != "auto" and "counts" not in (graph_settings["normalize"], settings.normalize):
        graph_settings["normalize"] = (
            settings.normalize
        )  # with an explicit scale, normalize="auto" does nothing
    for name in ("scale", "normalize", "metric", "pca"):
        if graph_settings[name] != getattr(settings, name):
            raise PatchfoldError(
                f"The graph {graph.location} has {name} {graph_settings[name]}, "
                f"and this run has {getattr(settings, name)}. "
                f"{remedy} with the same `{name}`, or pass the graph's value here."
            )
    if isinstance(settings.n_neighbors, int) and settings.n_neighbors > graph_settings["n_neighbors"]:
        raise PatchfoldError(
            f"The graph {graph.location} lists {graph_settings['n_neighbors']} neighbors, "
            f"not {settings.n_neighbors}. Lower `n_neighbors`, or rebuild the graph with more."
        )


def create_solver(
    source: Source, settings: Settings, engine: Engine
) -> Callable[[LandmarkGraph], Layout] | None:
    """Return the solver for `fit` if `settings.options` names a graph, else None."""
    path = settings.options.get("graph")
    return None if path is None else partial(_solve_over_graph, source, open_graph(path), engine)


def _solve_over_graph(
    source: Source, graph: StoreGroup, engine: Engine, landmark_graph: LandmarkGraph
) -> Layout:
    """Stage every row's reconstruction weights on disk, sum the reduced eigenproblem over `graph`, and solve it."""
    n_features, weights_shape = landmark_graph.landmarks.shape[1], (landmark_graph.n_components + 1,)
    dtype = np.dtype(
        [
            ("values", np.float32, (n_features,)),
            ("landmarks", np.int32, weights_shape),
            ("weights", float, weights_shape),
            ("valid", bool),
        ]
    )
    k = min(landmark_graph.n_neighbors, graph.attrs.settings["n_neighbors"])
    # The batch size is independent of `memory`, so that the summation order and the model are too.
    patches_per_batch = max(1, (24 << 20) // ((k + 1) * (2 * dtype.itemsize + 24 * k)))
    with translate_storage_errors("write to", tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        record_file = RecordFile(file, dtype, engine.resources.memory_bytes // 8 // engine.total_threads)
        blend_block = partial(_blend_block, landmark_graph, dtype)
        for block in map_scaled_blocks(
            blend_block, source, landmark_graph.training_set.scaling, engine, "Blending", "blend"
        ):
            record_file.append(block)

        def reduce_patches(patches: np.ndarray) -> lll.ReducedEigenproblem:
            row_indices, positions = np.unique(patches, return_inverse=True)
            patch_records = record_file.take(row_indices)
            blends = lll.LandmarkWeights(patch_records["landmarks"], patch_records["weights"])
            positions = positions.reshape(patches.shape)
            # The graph's scaling may have imputed a row that this scaling treats as invalid.
            positions = positions[patch_records["valid"][positions].all(axis=1)]
            return lll.ReducedEigenproblem.from_patches(
                landmark_graph, patch_records["values"], positions, blends
            )

        def reduce_chunk(span: Span) -> lll.ReducedEigenproblem | None:
            neighbors = graph.read_chunk("indices", span.start // graph.chunk_rows)[:, :k]
            patches = np.column_stack([np.arange(*span), neighbors])[neighbors[:, 0] >= 0]
            batches = (
                patches[start : start + patches_per_batch]
                for start in range(0, len(patches), patches_per_batch)
            )
            return reduce(add, parallel_map(reduce_patches, batches)) if len(patches) else None

        # The staged rows are on this machine's disk. Summing in row order makes the result independent of `workers`.
        local_engine = ThreadedEngine(engine.resources)
        terms = local_engine.map_spans(
            reduce_chunk,
            graph.n_rows,
            graph.chunk_rows,
            "Aligning",
            name="lll",
            max_batch_size=4 * local_engine.total_threads,
        )
        total = reduce(add, (term for term in terms if term is not None))
    return lll.solve_reduced_eigenproblem(replace(landmark_graph, n_neighbors=k), total)


def _blend_block(
    landmark_graph: LandmarkGraph, dtype: np.dtype, first_row: int, rows: np.ndarray, valid_mask: np.ndarray
) -> np.ndarray:
    """Return a `dtype` record for each scaled row, with its landmark indices and reconstruction weights."""
    rows[~valid_mask] = 0
    return make_records(dtype, rows, *lll.LandmarkWeights.from_rows(landmark_graph, rows), valid_mask)
