"""The command line spells parameters as flags, and prints each warning once."""

import logging
import warnings

import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from patchfold.cli.messages import print_messages, rewrite_parameters_as_flags
from patchfold.errors import DataWarning, StoreWarning, warn
from tests.pipeline.helpers import run_cli
from tests.single_cell_files import write_cellranger_h5


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("embed", "Raise `memory`, or pass `overwrite=True`.", "Raise --memory, or pass --overwrite."),
        ("embed", "`y` and `n_components=3`", "--labels and --components 3"),
        ("embed", '(`scale="none"`)', "(--scale none)"),
        ("embed", '`delimiter=";"`', "--delimiter ';'"),
        ("embed", '`keep=["site", "flow rate"]`', "--keep 'site,flow rate'"),
        ("embed", '`options={"reg": 0.1, "alpha": 1}`', "--option reg=0.1 --option alpha=1"),
        ("embed", "`pca=0`, `workers=1`, `n_landmarks=N`", "--pca 0, --workers 1, --landmarks N"),
        ("update", "with `refit=False`", "with no --refit"),
        ("export", "`rows`", "--rows"),
        ("append", "`rows`", "`rows`"),
        ("tune", "`candidates`", "--neighbors"),
        ("info", "`refit=True`", "--refit"),
        ("embed", "`auto`, `patchfold update --refit`", "`auto`, `patchfold update --refit`"),
        ("embed", "No column '`memory`'. Pass `columns`.", "No column '`memory`'. Pass --columns."),
    ],
)
def test_parameter_references_become_flags(command, message, expected):
    assert rewrite_parameters_as_flags(message, command) == expected


def test_verbatim_text_is_unchanged():
    message = "Cannot read my `memory`.csv. Raise `memory`."
    expected = "Cannot read my `memory`.csv. Raise --memory."
    assert rewrite_parameters_as_flags(message, "embed", ["my `memory`.csv", "memory"]) == expected


@pytest.mark.parametrize("quiet", [False, True])
def test_duplicate_warning_is_printed_once(capsys, quiet):
    for _ in range(2):
        with print_messages("embed", quiet):
            logging.getLogger("patchfold").info("Limited by `workers`.")
            for category in (DataWarning, DataWarning, StoreWarning):
                warn("Pass `keep`." if category is DataWarning else "Cache not saved.", category)
        progress = [] if quiet else ["Limited by --workers."]
        expected = [*progress, "Warning: Pass --keep.", "Warning: Cache not saved."]
        assert capsys.readouterr().err.splitlines() == expected


def test_other_warnings_are_passed_on_and_handlers_are_restored(capsys):
    logger = logging.getLogger("patchfold")
    expected = (warnings.showwarning, logger.level, list(logger.handlers))
    with pytest.warns(RuntimeWarning, match="`memory`"), print_messages("embed", quiet=False):
        warnings.warn("`memory`", RuntimeWarning, stacklevel=1)
    assert (warnings.showwarning, logger.level, logger.handlers) == expected
    assert capsys.readouterr().err == ""


def test_error_names_parameter_in_python_and_flag_in_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", np.eye(5))
    with pytest.raises(pf.PatchfoldError, match="`n_neighbors` must be an integer"):
        pf.graph("rows.npy", "graph.zarr", "auto")
    assert "a `memory`.npy" in run_cli("embed", "a `memory`.npy", "-o", "out.zarr").stderr
    cells = write_cellranger_h5("cells.h5", np.eye(5), feature_types=list("aabbb"))
    with pytest.raises(pf.PatchfoldError, match="Choose with `layer`"):
        pf.embed(cells, "out.zarr")
    assert "Choose with --layer" in run_cli("embed", cells, "-o", "out.zarr").stderr


def test_result_lines_rewrite_advice_but_not_user_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "free `memory`"])
    store = pf.embed(table, "the `pca`.zarr", method="pca")
    assert "--with-model includes it" in run_cli("info", store.apply(table, "applied.zarr").path).stdout
    stdout = run_cli("info", "the `pca`.zarr").stdout
    assert "the `pca`.zarr" in stdout and "free `memory`" in stdout
