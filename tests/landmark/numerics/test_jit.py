"""Invalidation of the on-disk kernel cache, in a copy of the package with extra kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import patchfold
from patchfold.landmark.numerics import jit, simd

THIRD_PARTY_SCRIPT = """
import numba
namespace = {}
exec("def double(x): return 2 * x", namespace)
assert namespace["double"].__module__ is None and numba.njit(namespace["double"])(2) == 4
"""
KERNEL_SCRIPT = """
from patchfold.example_kernel import count_lanes
print(count_lanes(), bool(count_lanes.stats.cache_hits))
"""
EXAMPLE_MODULES = {
    "example_constants.py": "import numpy as np\nFACTOR = 1\nOFFSETS = np.array([0])\nBOUNDS = (0, 999)\n",
    "example_helper.py": f"""
from {jit.__name__} import helper
from patchfold.example_constants import FACTOR

@helper
def scale(value):
    return FACTOR * value
""",
    "example_kernel.py": f"""
from {jit.__name__} import kernel
from {simd.__package__} import {simd.__name__.rpartition(".")[2]} as simd
from .example_constants import BOUNDS, OFFSETS
from .example_helper import scale

@kernel
def count_lanes():
    return min(scale(simd.LANES) + OFFSETS[0], BOUNDS[1])
""",
}


@pytest.fixture
def run_script(tmp_path):
    """A function that runs a script on the copy, and returns the kernel's result and whether it was cached."""
    shutil.copytree(
        Path(patchfold.__file__).parent, tmp_path / "patchfold", ignore=lambda *_: ["__pycache__"]
    )
    for name, source in EXAMPLE_MODULES.items():
        (tmp_path / "patchfold" / name).write_text(source)

    def run_in_copy(script):
        # Bytecode caches miss an edit that keeps the file's size within the same second.
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        process = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
        )
        assert process.returncode == 0, process.stderr.decode()
        result, was_cached = process.stdout.split()
        return float(result), was_cached == b"True"

    return run_in_copy


def replace_in_file(path, old, new):
    source = path.read_text()
    assert old in source
    path.write_text(source.replace(old, new))


def test_cache_survives_unrelated_edits_imports_and_third_party_kernels(run_script, tmp_path):
    assert run_script("import patchfold.example_kernel" + THIRD_PARTY_SCRIPT + KERNEL_SCRIPT) == (
        simd.LANES,
        False,
    )
    replace_in_file(
        tmp_path / "patchfold/errors.py", "class PatchfoldError", "# edited\nclass PatchfoldError"
    )
    assert run_script("import patchfold.errors" + KERNEL_SCRIPT + THIRD_PARTY_SCRIPT) == (simd.LANES, True)


def test_kernel_is_recompiled_when_any_dependency_changes(run_script, tmp_path):
    n_lanes, _ = run_script(KERNEL_SCRIPT)
    lanes_path = Path(simd.__file__).relative_to(Path(patchfold.__file__).parent)
    for path, old, new, expected in [
        (lanes_path, "LANES = 2 * ", "LANES = ", n_lanes / 2),
        ("example_constants.py", "FACTOR = 1", "FACTOR = 2", n_lanes),
        ("example_helper.py", "FACTOR * value", "FACTOR * value * 3", 3 * n_lanes),
        ("example_constants.py", "[0]", "[5]", 3 * n_lanes + 5),
        ("example_constants.py", "999", "7", 7),
    ]:
        replace_in_file(tmp_path / "patchfold" / path, old, new)
        assert run_script(KERNEL_SCRIPT) == (expected, False), new
