"""The method table in docs/methods.md is up to date, and the page's examples run as written."""

import re
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import patchfold as pf
from patchfold.cli import main
from patchfold.landmark.methods.options import OPTION_CONSTRAINTS
from patchfold.landmark.out_of_sample import MAPPER_BUILDERS
from scripts.method_docs import PAGE_PATH, update_method_table
from tests.datasets import compute_r2, make_swiss_roll

PAGE_TEXT = PAGE_PATH.read_text(encoding="utf-8")
ROWS, TRUE_COORDINATES = make_swiss_roll(6000, height=21)


@pytest.fixture
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)
    np.save("labels.npy", TRUE_COORDINATES[:, 0] // 30)


def test_page_tables_match_registries():
    assert update_method_table(PAGE_TEXT) == PAGE_TEXT, "Run: python -m scripts.method_docs"
    assert [name for name in (*MAPPER_BUILDERS, *OPTION_CONSTRAINTS) if f"`{name}`" not in PAGE_TEXT] == []


def test_shell_examples_produce_expected_embeddings(input_files):
    for command in "".join(re.findall(r"```sh\n(.*?)```", PAGE_TEXT, re.DOTALL)).splitlines():
        result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, f"{command}\n{result.output}"
    assert compute_r2(pf.open("flat.zarr").model.transform(ROWS), TRUE_COORDINATES).min() > 0.99
    assert compute_r2(pf.open("classes.zarr").model.transform(ROWS), TRUE_COORDINATES[:, 0] // 30) > 0.8


def test_python_example_unrolls_and_inverts(input_files):
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", PAGE_TEXT, re.DOTALL)[1], namespace)
    assert compute_r2(namespace["coordinates"], TRUE_COORDINATES)[0] > 0.99
    assert compute_r2(namespace["back"], ROWS).min() > 0.95
