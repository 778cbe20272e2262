"""The README's examples run as written, and the links in the docs resolve."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import zarr
from click.testing import CliRunner

from patchfold.cli import main
from tests.datasets import make_swiss_roll

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def test_readme_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("readings").mkdir()
    for seed, name in enumerate(("readings/1.csv", "readings/2.csv", "today.csv")):
        pd.DataFrame(make_swiss_roll(seed=seed)[0], columns=["flow", "level", "pressure"]).to_csv(
            name, index=False
        )
    for line in re.findall(
        r"^patchfold (?:embed|explore|groups|append|export|report) .*", README, re.MULTILINE
    ):
        result = CliRunner().invoke(main, shlex.split(line, comments=True)[1:])
        assert result.exit_code == 0, result.output
    assert len(pd.read_parquet("plant.parquet")) == 1800
    assert "<html" in Path("plant.html").read_text()


def test_readme_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.save_array("features.zarr", make_swiss_roll()[0])
    namespace = {"rows": make_swiss_roll(seed=2)[0]}
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], namespace)
    np.testing.assert_array_equal(namespace["store"].embedding[600:], namespace["result"].embedding)
    assert namespace["coordinates"].shape == (600, 2)


def test_ci_runs_the_readme_test_command():
    assert re.search(r"^python3 .*pytest.*", README, re.MULTILINE)[0] in (ROOT / ".ci/run").read_text()


def test_links_and_anchors_resolve():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name} links to {name}#{anchor}"
