"""Row hashes, for detecting equal rows."""

from functools import lru_cache

import numpy as np

from patchfold.landmark.numerics.jit import kernel


def hash_rows(rows: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each float32 row's bits. Stored models hold these hashes, so they must not change."""
    bits = np.ascontiguousarray(rows).view(np.uint32)
    hashes = np.empty(len(rows), np.uint64)
    bits.flags.writeable = False  # so that Numba compiles one signature
    _multiply_add(bits, _generate_multipliers(rows.shape[1]), hashes)
    return hashes


@lru_cache(4)
def _generate_multipliers(n_features: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**63, size=n_features, dtype=np.uint64) * np.uint64(2) + 1


@kernel
def _multiply_add(bits: np.ndarray, multipliers: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(len(bits)):
        total = np.uint64(0)
        for j in range(bits.shape[1]):
            total += np.uint64(bits[i, j]) * multipliers[j]
        hashes[i] = total
