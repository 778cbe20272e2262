import re

from hypothesis import settings

# Seeded, and with no deadline: a first call compiles kernels.
settings.register_profile("patchfold", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("patchfold")

#: These compile pynndescent or umap for minutes in each process that runs one.
_COMPILING = re.compile(r"test_pynndescent.*|.*\[nndescent\]$|test_large_array_recipe|.*\[umap\]$")


def pytest_collection_modifyitems(items):
    """They go first, and so to one worker, which compiles once while the other runs the rest."""
    items.sort(key=lambda item: not _COMPILING.match(item.name))
