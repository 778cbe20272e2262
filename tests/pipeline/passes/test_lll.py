import numpy as np
import pytest
from scipy import linalg
from scipy.spatial import KDTree

import patchfold as pf
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.settings import Settings
from tests.datasets import compute_r2, make_s_curve, make_swiss_roll

REFERENCE_SETTINGS = {
    "method": "lll",
    "scale": "none",
    "n_neighbors": 10,
    "sampling": "farthest",
    "n_landmarks": 150,
}


def compute_weight_matrix(rows, points, neighbor_indices):
    matrix = np.zeros((len(rows), len(points)))
    for i, indices in enumerate(neighbor_indices):
        gram = (points[indices] - rows[i]) @ (points[indices] - rows[i]).T
        weights = np.linalg.solve(gram + 1e-3 * np.trace(gram) * np.eye(len(indices)), np.ones(len(indices)))
        matrix[i, indices] = np.eye(len(indices))[0] if gram[0, 0] < 1e-9 else weights / weights.sum()
    return matrix


def test_lll_matches_dense_reference_eigenproblem():
    rows, truth = make_swiss_roll()
    model = fit_rows(rows, Settings(**REFERENCE_SETTINGS))
    landmark_weights = compute_weight_matrix(rows, model.landmarks, KDTree(model.landmarks).query(rows, 3)[1])
    residuals = (
        np.eye(600) - compute_weight_matrix(rows, rows, KDTree(rows).query(rows, 11)[1][:, 1:])
    ) @ landmark_weights
    values, vectors = linalg.eigh(
        residuals.T @ residuals, landmark_weights.T @ landmark_weights, subset_by_index=(1, 2)
    )
    embedded = model.transform(rows)
    np.testing.assert_allclose(model.fit_metadata["eigenvalues"], values, rtol=1e-3)
    assert linalg.subspace_angles(embedded, landmark_weights @ vectors).max() < 1e-3
    np.testing.assert_allclose(embedded.T @ embedded / 600, np.eye(2), atol=1e-3)
    assert compute_r2(embedded, truth)[0] > 0.999


@pytest.mark.parametrize("n", [400, 900])
def test_lll_equals_lle_when_all_rows_are_landmarks(n):
    rows = make_swiss_roll(n)[0]
    lll, lle = (
        fit_rows(rows, Settings(**REFERENCE_SETTINGS | {"n_landmarks": n, "method": name}))
        for name in ("lll", "lle")
    )
    assert linalg.subspace_angles(lll.transform(rows), lle.transform(rows)).max() < 1e-2


def test_rows_option_limits_alignment_matrix():
    rows, truth = make_swiss_roll(8000, noise=0.05)
    model = fit_rows(rows, Settings(method="lll", scale="none", options={"rows": 3000}))
    assert model.fit_metadata["aligned_rows"] == 3000 + model.fit_metadata["n_landmarks"]
    assert compute_r2(model.transform(rows), truth)[0] > 0.98


def test_disconnected_components_keep_their_shapes():
    rows, truth = make_s_curve(1000)
    model = fit_rows(np.vstack([rows, rows + 100]), Settings(method="lll", scale="none"))
    assert model.fit_metadata["connected_components"] == 2
    assert all(compute_r2(model.transform(group), truth)[0] > 0.95 for group in (rows, rows + 100))


def test_graph_option_aligns_all_rows_and_rejects_mismatched_graph(tmp_path):
    rows = make_swiss_roll(1500)[0]
    rows[7] = np.nan
    pf.graph(rows, tmp_path / "g.zarr", scale="none")
    keywords = REFERENCE_SETTINGS | {"options": {"graph": tmp_path / "g.zarr"}}
    store = pf.embed(rows, tmp_path / "out.zarr", memory="1MB", **keywords)
    assert store.info()["aligned_rows"] == 1499
    np.testing.assert_allclose(
        store.embedding[:], fit_rows(rows, Settings(**REFERENCE_SETTINGS)).transform(rows), atol=1e-3
    )

    for source, changes, message in [
        (rows[::-1], {}, "other rows"),
        (rows, {"scale": "standard"}, "same `scale`"),
        (rows, {"n_neighbors": 20}, "lists 15 neighbors"),
        (rows, {"options": {"graph": tmp_path / "out.zarr"}}, r"There is no \w+ graph"),
    ]:
        with pytest.raises(pf.PatchfoldError, match=message):
            pf.embed(source, tmp_path / "other.zarr", **keywords | changes)
    assert not (tmp_path / "other.zarr").exists()
    with pytest.raises(pf.PatchfoldError, match="Use `embed`"):
        fit_rows(rows, Settings(**keywords))
