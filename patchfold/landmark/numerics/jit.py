"""Numba compilation of the kernels: cached on disk, without the GIL, and logged when it happens."""

import hashlib
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import codegen, event

#: The instruction sets that kernels are compiled for.
CPU_FEATURES = (
    codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)

_PACKAGE_PREFIX = __name__.partition(".")[0] + "."


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use. Kernels are serial: the caller's threads supply the parallelism."""
    # Numba invalidates its cache by the kernel's own file only, but names the entry after the qualified name.
    function.__qualname__ += f".{_hash_module(function.__module__)}"
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    # From a read-only install Numba caches in the user's cache directory. Without one, each process compiles.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher


def helper(function: Callable[..., Any], allocates: bool = False) -> Callable[..., Any]:
    """Compile a `function` that only kernels call. It is inlined, and cached as a part of them.

    Unless it `allocates`, reference counting is off: that would cost two atomic operations per array per call.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": allocates}
    return numba.njit(function, error_model="numpy", forceinline=True, **options)


@cache
def _hash_module(module_name: str) -> str:
    """Return a digest of everything that a module's kernels can be compiled from: its source and its globals.

    The globals lead to this module, and so to CPU_FEATURES.
    """
    module = sys.modules[module_name]
    digest = hashlib.sha256(Path(str(module.__file__)).read_bytes())
    for name, value in list(vars(module).items()):
        # A package gains an attribute for each submodule that is loaded, so those depend on the import order.
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{module_name}.{name}"
        if not name.startswith("__") and not is_submodule:
            digest.update(_fingerprint_global(value, module_name).encode())
    return digest.hexdigest()[:12]


def _fingerprint_global(value: object, module_name: str) -> str:
    """Identify a global of `module_name`: code by the digest of the module that defines it, a constant by value."""
    origin = value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", None))
    if origin.startswith(_PACKAGE_PREFIX) and origin != module_name and not isinstance(value, tuple):
        return _hash_module(origin)
    match value:
        case tuple():
            return repr([_fingerprint_global(item, module_name) for item in (type(value), *value)])
        case np.ndarray():
            return repr((value.dtype, value.tolist()))
        case int() | float() | complex() | str() | bytes() | np.generic() | np.dtype() | type():
            return repr(value)
    return ""


class _CompilationLogger(event.Listener):
    has_logged = False

    def on_start(self, compilation: event.Event) -> None:
        # Numba reports every library's compilations, and a generated function's module is None.
        module = compilation.data["dispatcher"].py_func.__module__
        if not self.has_logged and str(module).startswith(_PACKAGE_PREFIX):
            self.has_logged = True
            logging.getLogger("patchfold").info(
                "Compiling kernels for this processor. Later runs reuse them."
            )

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationLogger())
