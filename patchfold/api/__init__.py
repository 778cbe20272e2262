"""The public functions. Each imports the pipeline when it is called, so that opening a store stays fast."""

from patchfold.api.auxiliary import align, graph, tune
from patchfold.api.embedding import embed, estimate, open
from patchfold.api.inference import infer_schema
from patchfold.api.store import Store

__all__ = ["Store", "align", "embed", "estimate", "graph", "infer_schema", "open", "tune"]
