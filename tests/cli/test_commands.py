import json
import subprocess
import sys

import click
import numpy as np
import pytest

import patchfold as pf
from patchfold import parameters
from patchfold.cli import COMMANDS, main
from tests.pipeline.helpers import FAST_FLAGS, assert_same_embedding, flip_bit, make_swiss_roll_rows, run_cli

ROWS = make_swiss_roll_rows(1000)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", np.vstack([ROWS, np.full((1, 3), np.nan, np.float32)]))


def run_embed(*flags):
    return run_cli("embed", "in.npy", "-o", "out.zarr", *FAST_FLAGS, *flags)


def test_results_use_stdout_and_progress_uses_stderr():
    result = run_embed()
    assert result.exit_code == 0
    assert "1,001 rows × 3 features → 2 components" in result.stdout and "no data: 1 " in result.stdout
    assert "rows/s" in result.stderr and "rows/s" not in result.stdout
    assert "already finished" in run_embed().stderr
    assert run_embed("--quiet", "--overwrite").stderr == ""


def test_options_set_model_settings():
    flags = "-d 1 -k 9 --option reg=0.01 --scale center --search exact --seed 4 --workers 1 --memory 50MB"
    info = json.loads(run_embed(*flags.split(), "--json").stdout)
    expected = {
        "n_components": 1,
        "n_neighbors": 9,
        "options": {"reg": 0.01},
        "scale": "center",
        "random_state": 4,
    }
    assert info["settings"].items() >= expected.items()
    assert json.loads(run_cli("info", "out.zarr", "--json").stdout) == info == pf.open("out.zarr").info()


def test_apply_reproduces_embedding():
    run_embed()
    assert run_cli("apply", "out.zarr", "in.npy", "-o", "other.zarr").exit_code == 0
    assert_same_embedding(pf.open("other.zarr").embedding, pf.open("out.zarr").embedding)
    assert "--with-model" in run_cli("info", "other.zarr").stdout


def test_verify_names_damage_and_exits_with_1():
    run_embed()
    assert run_cli("verify", "out.zarr").exit_code == 0
    flip_bit("out.zarr/embedding/c/0/0")
    result = run_cli("verify", "out.zarr", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["faults"] == ["chunk embedding/c/0/0 (rows 0 to 1000) is damaged"]


def test_unfinished_store_is_reported():
    run_embed()
    pf.open("out.zarr").group.with_attributes(finished=False).publish()
    assert "unfinished" in run_cli("info", "out.zarr").stdout
    for result in (run_cli("verify", "out.zarr"), run_cli("apply", "out.zarr", "in.npy", "-o", "other.zarr")):
        assert result.exit_code == 1 and "unfinished" in result.stderr


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("embed absent.npy -o out", 1, "does not exist"),
        ("embed in.npy -o in.npy --overwrite", 1, "not a patchfold store"),
        ("embed in.npy -o in.npy/out", 1, "Cannot write to"),
        ("embed in.npy -o out --scheduler absent.json", 1, "scheduler file"),
        ("info in.npy", 1, "no patchfold store"),
        ("embed in.npy", 2, "--output"),
        ("embed in.npy -o out -d 0", 2, "--components"),
        ("embed in.npy -o out -k many", 2, "--neighbors"),
        ("embed in.npy -o out --method llee", 2, "ltsa"),
        ("embed in.npy -o out --option reg", 2, "NAME=VALUE"),
        ("embed in.npy -o out --memory 2", 2, "2GB"),
        ("embeds", 2, "No such command"),
    ],
)
def test_error_prints_one_line(command, exit_code, message):
    result = run_cli(*command.split())
    assert (result.exit_code, result.stdout) == (exit_code, "")
    assert message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_every_option(command):
    help_text = "".join(run_cli(command, "--help").stdout.split())
    for option in main.get_command(None, command).params:
        if isinstance(option, click.Option) and option.expose_value:
            assert (
                "".join(parameters.get_parameter(option.name, command).help_text.replace("`", "").split())
                in help_text
            )


def test_help_imports_no_numerical_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "patchfold", "--help"], capture_output=True
    )
    assert all(f"\n  {name} " in result.stdout.decode() for name in COMMANDS)
    assert not any(name in result.stderr for name in (b"numpy", b"scipy", b"numba", b"dask", b"pandas"))


def test_demo_writes_image_and_can_be_rerun(tmp_path):
    for rows in (3000, 2000):
        assert (
            json.loads(run_cli("demo", "--rows", rows, "--method", "ltsa", "--json").stdout)["rows"] == rows
        )
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    store = pf.open("demo.zarr")
    assert abs(np.corrcoef(store["angle"], store.embedding[:].T)[0, 1:]).max() > 0.95


def test_demo_does_not_overwrite_other_store():
    run_embed()
    assert run_cli("demo", "-o", "out.zarr", "--rows", 1000).exit_code == 1
    assert len(pf.open("out.zarr")) == 1001
