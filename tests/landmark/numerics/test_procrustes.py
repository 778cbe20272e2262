"""The batched orthogonal Procrustes solver, against NumPy's SVD."""

import numpy as np
import pytest
from scipy import stats

from patchfold.landmark.numerics.procrustes import compute_nearest_rotations


def test_2d_rotations_match_svd():
    matrices = np.random.default_rng(0).normal(size=(50, 2, 2))
    left, _, right = np.linalg.svd(matrices)
    np.testing.assert_allclose(compute_nearest_rotations(matrices), left @ right, atol=1e-12)


@pytest.mark.parametrize(("d", "tolerance"), [(2, 1e-11), (3, 1e-4), (7, 1e-4), (24, 1e-4)])
def test_rotations_equal_orthogonal_factors_at_any_scale(d, tolerance):
    rng = np.random.default_rng(d)
    left, right = (stats.ortho_group.rvs(d, 70, rng) for _ in range(2))
    singular_values = 10 ** rng.uniform(-3, 0, (70, 1, d)) * 10 ** rng.uniform(-60, 60, (70, 1, 1))
    np.testing.assert_allclose(
        compute_nearest_rotations(left * singular_values @ right), left @ right, atol=tolerance
    )


def test_zero_singular_values_stay_zero():
    matrices = np.stack([np.zeros((3, 3)), np.diag([5.0, -0.1, 0])])
    np.testing.assert_allclose(compute_nearest_rotations(matrices), np.sign(matrices), atol=1e-6)
