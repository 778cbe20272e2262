"""The examples in docs/explore.md and docs/pictures.md run as written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from patchfold.cli import main


@pytest.mark.parametrize(
    ("doc_name", "expected_files"),
    [
        ("explore.md", {"map.html", "shared.html", "groups.csv", "groups.png"}),
        ("pictures.md", {"report.html", "map.png", "named.png"}),
    ],
)
def test_doc_examples_run_and_write_expected_files(
    topic_store, tmp_path, monkeypatch, doc_name, expected_files
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(topic_store.path, "map.zarr")
    markdown, namespace = (Path(__file__).parents[3] / "docs" / doc_name).read_text("utf-8"), {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", markdown, re.DOTALL):
        if language == "python":
            exec(code, namespace)
        for line in code.splitlines() if language == "sh" else ():
            result = CliRunner().invoke(main, shlex.split(line)[1:])
            assert result.exit_code == 0, result.output
    assert {path.name for path in tmp_path.iterdir()} == {"map.zarr", *expected_files}
