"""The commands of docs/tools.md, run as written on an S-curve whose true coordinates are known."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy.linalg import orthogonal_procrustes
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import scale

import patchfold as pf
from patchfold.landmark.neighbors.metrics import METRICS
from tests.datasets import compute_r2, make_s_curve
from tests.pipeline.helpers import run_cli

PAGE = (Path(__file__).parents[2] / "docs/tools.md").read_text(encoding="utf-8")
COMMANDS = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()
ROWS, TRUTH = make_s_curve(700)


@pytest.fixture(scope="module")
def command_results(tmp_path_factory):
    """Return the working directory, and each command's JSON output by the name of its output file."""
    directory, outputs = tmp_path_factory.mktemp("tools"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        np.save("rows.npy", ROWS)
        np.save("other.npy", ROWS[:, ::-1])
        np.savetxt("pairs.csv", np.repeat(np.arange(0, 700, 20), 2).reshape(-1, 2), "%d", ",")
        # test_recipes.py runs the one with pynndescent: a second process that did would compile it too.
        for arguments in (shlex.split(command)[1:] for command in COMMANDS if "nndescent" not in command):
            result = run_cli(*arguments, "--json")
            assert result.exit_code == 0, f"{arguments}\n{result.output}"
            outputs[arguments[arguments.index("-o") + 1]] = json.loads(result.stdout)
    return directory, outputs


def test_tune_selects_two_components_and_best_k(command_results):
    directory, outputs = command_results
    tuned = outputs["tuning.png"]
    scores = {trial["k"]: trial["residual-variance"] for trial in tuned["trials"] if not trial["skipped"]}
    assert (tuned["n_components"], tuned["n_neighbors"]) == (2, min(scores, key=scores.get))
    assert (directory / "tuning.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["tuned", "sampled", "whole"])
def test_s_curve_is_unrolled(command_results, name):
    embedding = pf.open(command_results[0] / f"{name}.zarr").embedding[:]
    assert embedding.shape == (700, 2) and compute_r2(embedding, TRUTH)[0] > 0.9


def test_graph_matches_sklearn_neighbors(command_results):
    graph = zarr.open_group(command_results[0] / "graph.zarr")
    distances, indices = NearestNeighbors(n_neighbors=15).fit(scale(ROWS, with_std=False)).kneighbors()
    assert np.mean(graph["indices"][:] == indices) > 0.999
    np.testing.assert_allclose(graph["distances"][:], distances, atol=1e-4)


def test_align_matches_scipy_procrustes(command_results):
    first, second, aligned = (
        pf.open(command_results[0] / f"{name}.zarr") for name in ("tuned", "other", "both")
    )
    fixed, moving = (store.embedding[:] - store.embedding[::20].mean(axis=0) for store in (first, second))
    rotation, trace = orthogonal_procrustes(moving[::20], fixed[::20])
    expected = moving @ rotation * trace / np.sum(moving[::20] ** 2) + first.embedding[::20].mean(axis=0)
    assert aligned["dataset"][:].tolist() == [0] * 700 + [1] * 700
    np.testing.assert_allclose(aligned.embedding, np.vstack([first.embedding, expected]), atol=1e-3)


def test_page_lists_all_metrics():
    table = PAGE.partition("| `--metric` | notes |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))) == set(
        METRICS
    )
