"""The orthogonal matrix nearest to a given one. For B'A, it rotates B onto A (orthogonal Procrustes)."""

import numpy as np

from patchfold.landmark.numerics import simd as simd
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.simd import LANES

#: The first steps multiply small singular values by 2.4 each, and the rest converge to 1.
_NEWTON_SCHULZ_GAINS = np.array([1.6] * 12 + [1.43, 1.13, 1.013, 1], np.float32)


def compute_nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def compute_nearest_rotations(matrices: np.ndarray) -> np.ndarray:
    """Return the orthogonal factor of each of the small `matrices` (..., d, d), far faster than by SVD.

    For d > 2 it works in float32, and a singular value under 2e-5 of a matrix's norm does not converge to 1.
    """
    d = matrices.shape[-1]
    if d == 2:
        return _compute_rotations_2d(matrices)
    entries = matrices.reshape(-1, d * d)
    n_matrices = len(entries)
    norms = np.sqrt(np.einsum("ij,ij->i", entries, entries))
    padded = np.zeros((n_matrices + -n_matrices % LANES, d * d), np.float32)
    padded[:n_matrices] = entries / np.maximum(norms, 1e-300)[:, None]
    tiles = np.ascontiguousarray(padded.reshape(-1, LANES, d * d).swapaxes(1, 2))
    _orthogonalize(tiles, d, _NEWTON_SCHULZ_GAINS)
    return tiles.swapaxes(1, 2).astype(np.float64, "C").reshape(-1, d, d)[:n_matrices].reshape(matrices.shape)


def _compute_rotations_2d(matrices: np.ndarray) -> np.ndarray:
    """Use the closed form: the matrix plus its cofactor matrix, signed by the determinant and normalized."""
    cofactors = matrices[..., ::-1, ::-1] * np.array([[1, -1], [-1, 1]])
    determinant = np.sum(matrices[..., :1, :] * cofactors[..., :1, :], axis=-1, keepdims=True)
    rotations = matrices + np.where(determinant < 0, -cofactors, cofactors)
    norms = np.hypot(rotations[..., :1, :1], rotations[..., :1, 1:])
    return np.where(norms > 0, rotations / np.where(norms > 0, norms, 1), np.eye(2))


@kernel
def _orthogonalize(tiles: np.ndarray, d: int, gains: np.ndarray) -> None:
    """Apply X ← aX (3 − a²X'X)/2 in place for each gain a. `tiles` is (n_tiles, d * d, LANES), one matrix per lane."""
    factor = np.empty(d * d * LANES, np.float32)
    row = np.empty(d * LANES, np.float32)
    zero, stride = simd.splat(np.float32(0)), d * LANES
    for tile_offset in range(0, tiles.size, d * stride):
        for gain in gains:
            cubic_coefficient = simd.splat(np.float32(-0.5 * gain**3))
            for i in range(d):
                for j in range(i + 1):
                    inner_product = zero
                    for row_offset in range(tile_offset, tile_offset + d * stride, stride):
                        left = simd.load(tiles, row_offset + i * LANES)
                        right = simd.load(tiles, row_offset + j * LANES)
                        inner_product = simd.multiply_add(left, right, inner_product)
                    entry = simd.multiply_add(
                        cubic_coefficient, inner_product, simd.splat(np.float32(1.5 * gain * (i == j)))
                    )
                    simd.store(factor, i * stride + j * LANES, entry)
                    simd.store(factor, j * stride + i * LANES, entry)
            for row_offset in range(tile_offset, tile_offset + d * stride, stride):
                for column_offset in range(0, stride, LANES):
                    simd.store(row, column_offset, simd.load(tiles, row_offset + column_offset))
                for j in range(d):
                    entry = zero
                    for column_offset in range(0, stride, LANES):
                        entry = simd.multiply_add(
                            simd.load(row, column_offset),
                            simd.load(factor, j * stride + column_offset),
                            entry,
                        )
                    simd.store(tiles, row_offset + j * LANES, entry)
