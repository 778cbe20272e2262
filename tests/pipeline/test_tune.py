import json

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.image import imread

import patchfold as pf
from patchfold.cli import main
from patchfold.landmark.fit import fit_rows
from patchfold.landmark.model import Model
from patchfold.landmark.neighbors import compute_euclidean_knn_graph
from patchfold.landmark.selection import criteria
from patchfold.landmark.settings import Settings
from tests.datasets import compute_r2, make_s_curve, make_swiss_roll


def make_curved_cube(d, n=1500):
    """Return `n` noisy points of a `d`-dimensional cube, mapped nonlinearly to 30 features."""
    rng = np.random.default_rng(d)
    return np.sin(rng.random((n, d)) @ rng.standard_normal((d, 30)) + rng.random(30)) + rng.normal(
        0, 0.01, (n, 30)
    )


@pytest.mark.parametrize(
    ("by", "k"), [("residual-variance", 8), ("procrustes", 20), ("preservation", 8), ("local", 12)]
)
def test_each_criterion_selects_expected_k_on_swiss_roll(by, k):
    result = pf.tune(make_swiss_roll()[0], by=by, scale="none")
    assert (result.n_neighbors, result.n_components) == (k, 2)
    assert (result.local_neighbors.min(), result.local_neighbors.max()) == (5, 30)


def test_rotated_and_scaled_copy_scores_zero():
    points = make_swiss_roll(200)[1]
    copy, neighbor_indices = (
        3 * points @ [[0.6, 0.8], [-0.8, 0.6]] + 7,
        compute_euclidean_knn_graph(points, 10)[0],
    )
    for score in (criteria.compute_procrustes_statistic, criteria.compute_preservation_error):
        assert (
            score(points, copy, neighbor_indices) < 1e-9 < 1e-4 < score(points, copy[::-1], neighbor_indices)
        )


@pytest.mark.parametrize("d", [1, 2, 3, 4])
def test_elbow_finds_intrinsic_dimension(d):
    assert (
        fit_rows(make_curved_cube(d), Settings(method="lpp", n_components="auto", scale="none")).n_components
        == d
    )


def test_explained_variance_selects_fewest_components_reaching_95_percent():
    rows = np.random.default_rng(0).standard_normal((500, 5)) * [10, 8, 6, 1, 1]
    assert fit_rows(rows, Settings(method="pca", n_components="auto", scale="none")).n_components == 3
    result = pf.tune(rows, d_by="variance", scale="none", candidates=[8])
    variances = np.linalg.eigvalsh(np.cov(rows.T))[::-1]
    np.testing.assert_allclose(result.explained_variance, np.cumsum(variances) / variances.sum(), rtol=1e-4)
    assert result.n_components == 3


@pytest.mark.parametrize("method", ["lle", "auto"])
def test_fit_selects_n_components_and_n_neighbors(method):
    rows, truth = make_swiss_roll()
    model = fit_rows(rows, Settings(method=method, n_components="auto", n_neighbors="auto", scale="none"))
    assert model.n_components == 2 and compute_r2(model.transform(rows), truth)[0] > 0.99
    assert method == "auto" or model.fit_metadata["n_neighbors"] == 8


def test_local_k_transform_uses_k_of_nearest_landmark():
    (rows, truth), new_rows = make_swiss_roll(), make_swiss_roll(20, seed=7)[0]
    model = fit_rows(rows, Settings(method="lle", n_neighbors="local", scale="none"))
    assert (
        model.fit_metadata["local_neighbors"] == [5, 30]
        and compute_r2(model.transform(rows), truth)[0] > 0.95
    )
    for row, coordinates in zip(
        new_rows, Model.from_state(*model.to_state()).transform(new_rows), strict=True
    ):
        order = np.argsort(np.linalg.norm(rows - row, axis=1))
        neighbor_indices = order[: model.mapper.neighbor_counts[order[0]]]
        gram = (rows[neighbor_indices] - row) @ (rows[neighbor_indices] - row).T
        weights = np.linalg.solve(
            gram + 1e-3 * np.trace(gram) * np.eye(len(neighbor_indices)), np.ones(len(neighbor_indices))
        )
        np.testing.assert_allclose(
            coordinates, weights @ model.coordinates[neighbor_indices] / weights.sum(), atol=1e-3
        )
    with pytest.raises(pf.PatchfoldError, match='`method="lle"`'):
        Settings(n_neighbors="local")


def test_invalid_candidates_are_skipped_with_reason():
    result = pf.tune(make_swiss_roll(200)[0], scale="none", n_components=2, candidates=[2, 8, 200])
    assert [trial.skipped for trial in result.trials] == [
        "too few for 2 components",
        None,
        "too few landmarks",
    ]
    assert (
        pf.tune(make_swiss_roll()[0], scale="none", candidates=[3, 8]).trials[0].skipped
        == "the graph falls apart"
    )
    with pytest.raises(pf.PatchfoldError, match="No candidate"):
        pf.tune(make_swiss_roll(200)[0], n_components=2, candidates=[2])


def test_tune_handles_disconnected_clusters_and_few_rows():
    rows = make_s_curve(300)[0]
    assert pf.tune(np.vstack([rows, rows + 100]), scale="none").n_components == 2
    assert pf.tune(rows[:8], n_components=2).n_neighbors in (5, 6)


def test_tune_command_prints_table_or_json_and_saves_figure(tmp_path):
    np.save(tmp_path / "roll.npy", make_swiss_roll()[0])

    def run_tune(*flags):
        return CliRunner().invoke(main, ["tune", str(tmp_path / "roll.npy"), "--scale", "none", *flags])

    assert (
        "Chosen: -k 8 (residual-variance) -d 2 (elbow)"
        in run_tune("-k", "8,30", "-o", str(tmp_path / "t.png")).stdout
    )
    assert imread(tmp_path / "t.png").std() > 0.05
    result = json.loads(run_tune("-k", "8,30", "--json").stdout)
    assert [trial["k"] for trial in result["trials"]] == [8, 30] and result["n_neighbors"] == 8
    (tmp_path / "mine.png").write_text("keep")
    assert (
        run_tune("-o", str(tmp_path / "mine.png")).exit_code == 1
        and (tmp_path / "mine.png").read_text() == "keep"
    )
    assert run_tune("--by", "luck").exit_code == run_tune("-k", "8,many").exit_code == 2
