"""The examples of docs/pipes.md and docs/windows.md, as written there."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import patchfold as pf
from patchfold.cli import main
from tests.pipeline.streaming.helpers import encode, make_readings


def list_examples(page, language):
    text = (Path(__file__).parents[3] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_command(command):
    """Run `patchfold ...` or `cat FILE | patchfold ...`."""
    producer, _, consumer = command.rpartition(" | ")
    data = Path(shlex.split(producer)[1]).read_bytes() if producer else None
    result = CliRunner().invoke(main, shlex.split(consumer)[1:], input=data)
    assert result.exit_code == 0, result.output


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_pipe_examples(capsys):
    store = pf.embed(make_readings(0, 300), "plant.zarr", method="pca")
    Path("new.jsonl").write_bytes(encode(make_readings(300, 320), "jsonl"))
    run_command(list_examples("pipes.md", "sh")[0])
    messages = [SimpleNamespace(value=line) for line in encode(make_readings(320, 330), "jsonl").splitlines()]
    acknowledged_counts = []
    consumer = SimpleNamespace(
        poll=iter([messages[:4], [], messages[4:], None]).__next__,
        acknowledge=lambda: acknowledged_counts.append(len(store)),
    )
    exec("".join(list_examples("pipes.md", "python")), {"consumer": consumer})
    assert acknowledged_counts == [325, 325, 331]
    assert capsys.readouterr().out.endswith("2 10 0\n")


def test_window_examples():
    frame = make_readings(0, 1200).assign(unit=["a", "b"] * 600)
    Path("readings").mkdir()
    frame[:1000].to_csv("readings/first.csv", index=False)
    Path("new.jsonl").write_bytes(encode(frame[1000:], "jsonl"))
    for command in list_examples("windows.md", "sh")[0].splitlines():
        run_command(command)
    assert len(pf.open("shapes.zarr")) == 2 * ((600 - 24) // 6 + 1)
    exec(list_examples("windows.md", "python")[0], {})
