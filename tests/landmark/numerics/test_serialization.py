"""Pickles of stored records hold no cached attributes, and so load on any CPU."""

import io
import os
import pickle
import subprocess
import sys
from functools import cached_property

import numpy as np
import pytest

from patchfold import LandmarkEmbedding
from patchfold.landmark.numerics import jit, simd

# LLVM splits vectors that are wider than the CPU's registers, so any CPU can run the AVX-512 lane count.
LOAD_SCRIPT = f"""
import importlib, pickle, sys
import numpy as np
importlib.import_module("{jit.__name__}").CPU_FEATURES += sys.argv[1]
assert importlib.import_module("{simd.__name__}").LANES == int(sys.argv[2])
estimator, rows = pickle.load(sys.stdin.buffer)
pickle.dump((estimator.transform(rows), estimator.novelty(rows)), sys.stdout.buffer)
"""


class CacheDetectingPickler(pickle.Pickler):
    """Record the names of the cached attributes in the state of each pickled object."""

    def __init__(self):
        super().__init__(io.BytesIO())
        self.cached_names = []

    def reducer_override(self, value):
        if type(value).__module__.startswith("patchfold.") and isinstance(
            state := value.__getstate__(), dict
        ):
            self.cached_names += [
                name for name in state if isinstance(getattr(type(value), name, None), cached_property)
            ]
        return NotImplemented


def make_collinear_rows(n_rows, seed):
    """Return rows with a low-variance direction, whose cached matrix is padded to the SIMD width."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n_rows, 8))
    rows[:, 7] = rows[:, 0] + rows[:, 1] + 0.01 * rng.normal(size=n_rows)
    return rows


@pytest.fixture(scope="module")
def estimator():
    return LandmarkEmbedding(method="lle", n_landmarks=300, random_state=0).fit(make_collinear_rows(2000, 0))


def test_pickle_excludes_cached_attributes(estimator):
    rows = make_collinear_rows(50, 1)
    estimator.novelty(rows)
    estimator.inverse_transform(estimator.transform(rows))
    pickler = CacheDetectingPickler()
    pickler.dump(estimator)
    assert pickler.cached_names == []


@pytest.mark.parametrize(("extra_features", "n_lanes"), [("", 16), (",+avx512f", 32)])
def test_pickle_gives_same_results_on_another_cpu_and_lane_count(estimator, extra_features, n_lanes):
    rows = make_collinear_rows(50, 1)
    expected_embedding, expected_novelty = estimator.transform(rows), estimator.novelty(rows)
    process = subprocess.run(
        [sys.executable, "-c", LOAD_SCRIPT, extra_features, str(n_lanes)],
        input=pickle.dumps((estimator, rows)),
        env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
        capture_output=True,
    )
    assert process.returncode == 0, process.stderr.decode()
    embedding, novelty = pickle.loads(process.stdout)
    np.testing.assert_allclose(embedding, expected_embedding, atol=1e-3 * expected_embedding.std())
    np.testing.assert_allclose(novelty, expected_novelty, rtol=1e-3)
