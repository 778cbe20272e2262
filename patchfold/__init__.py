"""Out-of-core dimensionality reduction with landmark methods."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from patchfold.errors import DataWarning, PatchfoldError, PatchfoldWarning, StoreWarning
from patchfold.version import __version__ as __version__

if TYPE_CHECKING:
    from patchfold.api import Store, align, embed, estimate, graph, infer_schema, open, tune
    from patchfold.estimator import LandmarkEmbedding
    from patchfold.schema import Schema

__all__ = [
    "DataWarning",
    "LandmarkEmbedding",
    "PatchfoldError",
    "PatchfoldWarning",
    "Schema",
    "Store",
    "StoreWarning",
    "align",
    "embed",
    "estimate",
    "graph",
    "infer_schema",
    "open",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import patchfold` and `--help` load no numerical library."""
    if name not in __all__:
        raise AttributeError(f"module 'patchfold' has no attribute {name!r}")
    module_name = {"LandmarkEmbedding": "estimator", "Schema": "schema"}.get(name, "api")
    return getattr(import_module(f"patchfold.{module_name}"), name)


def __dir__() -> list[str]:
    return __all__
