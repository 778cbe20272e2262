"""The examples of docs/counts.md and docs/missing-values.md, as written there."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["counts", "missing-values"])
def test_example_passes_its_assertion(page):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert "\nassert " in example
    exec(example, {})
