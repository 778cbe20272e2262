"""The examples in docs/outputs.md run as they are written."""

import re
import shlex
from pathlib import Path

from click.testing import CliRunner

from patchfold.cli import main

MANUAL = Path(__file__).parents[3] / "docs/outputs.md"


def test_documented_examples_write_expected_files(table, embed, scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.export("map.zarr", with_model=True)
    embed(scene[0], "scene.zarr")
    namespace = {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(code, namespace)
        for line in code.splitlines() if language == "sh" else ():
            result = CliRunner().invoke(main, shlex.split(line)[1:])
            assert result.exit_code == 0, result.output
    expected_names = {
        "map.parquet",
        "latest.csv",
        "shared.zarr",
        "old.zarr.zip",
        "map.npy",
        "map.tif",
        "map.nc",
    }
    assert {path.name for path in tmp_path.iterdir()} == {"map.zarr", "scene.zarr", *expected_names}
