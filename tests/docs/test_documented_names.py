"""Every command, option and Python name in the docs exists, and the reference omits none."""

import re
import shlex
from dataclasses import fields, is_dataclass
from pathlib import Path

import click
import pytest

import patchfold as pf
from patchfold.cli import COMMANDS, main
from patchfold.clustering.results import Group
from patchfold.landmark.model import Model
from patchfold.landmark.selection.tuning import Tuning
from patchfold.pipeline.append import AppendResult
from patchfold.pipeline.delete import DeleteResult
from patchfold.pipeline.export import Exported
from patchfold.pipeline.update import UpdateResult
from scripts.reference_docs import update_tables
from tests.pipeline.helpers import make_swiss_roll_rows, run_cli, save_zarr

ROOT = Path(__file__).parents[2]
PAGES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}
FLAGS = {
    name: {"-h", "--help"}
    | {
        flag
        for option in main.get_command(None, name).params
        if isinstance(option, click.Option)
        for flag in option.opts
    }
    for name in COMMANDS
}
#: The objects that the variable names in the docs refer to.
OBJECTS = {
    "pf": [pf],
    "store": [pf.Store],
    "model": [Model],
    "result": [AppendResult, UpdateResult, DeleteResult],
}
OBJECTS |= {"patchfold": [pf], "LandmarkEmbedding": [pf.LandmarkEmbedding]}
FILE_SUFFIXES = {"md", "py", "zarr", "npz", "json"}


def find_code_blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def find_code_spans(text):
    """Return the inline code spans of the Markdown `text`."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]


def find_flags(text):
    return set(re.findall(r"(?<![^\s(\[])(--?[a-z][a-z-]*)", text))


def list_members(owner_type):
    return {
        *dir(owner_type),
        *(field.name for field in (fields(owner_type) if is_dataclass(owner_type) else ())),
    }


@pytest.mark.parametrize("page", PAGES)
def test_documented_commands_accept_their_flags(page):
    lines = "".join(find_code_blocks("sh", PAGES[page])).replace("\\\n", " ").splitlines()
    for text in [*lines, *find_code_spans(PAGES[page])]:
        if match := re.search(r"(?:^|[ /])patchfold ([a-z]+)\b([^#|&;]*)", text):
            assert match[1] in COMMANDS, text
        elif not (match := re.match(rf"({'|'.join(COMMANDS)})( .*)", text)):
            continue
        assert find_flags(match[2]) <= FLAGS[match[1]], text


@pytest.mark.parametrize("page", PAGES)
def test_documented_flags_exist(page):
    scripts = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("scripts/**/*.py"))
    defined_flags = set().union(
        *FLAGS.values(), re.findall(r'add_argument\(\s*"(--[\w-]+)"', scripts), ["--version"]
    )
    assert {
        flag for span in find_code_spans(PAGES[page]) if span.startswith("--") for flag in find_flags(span)
    } <= defined_flags


@pytest.mark.parametrize("page", PAGES)
def test_python_names_and_keywords_exist(page):
    for text in [*find_code_blocks("python", PAGES[page]), *find_code_spans(PAGES[page])]:
        for owner, name, arguments in re.findall(
            rf"(?<![\w./-])({'|'.join(OBJECTS)})\.(\w+)(\([^()]*)?", text
        ):
            is_module = owner == "patchfold" and any((ROOT / "patchfold").glob(f"{name}*"))
            if name in FILE_SUFFIXES or is_module:
                continue
            owner_type = next(
                (owner_type for owner_type in OBJECTS[owner] if name in list_members(owner_type)), None
            )
            assert owner_type is not None, f"{owner}.{name}"
            for keyword in re.findall(r"[(,]\s*(\w+)=", arguments):
                assert f"\n{keyword} : " in re.sub(r"\n +", "\n", getattr(owner_type, name).__doc__), text


@pytest.mark.parametrize(
    ("prefix", "owner_type"),
    [
        ("append(", AppendResult),
        ("update(", UpdateResult),
        ("export(", Exported),
        ("groups(", Group),
        ("pf.tune(", Tuning),
    ],
)
def test_documented_record_fields_exist(prefix, owner_type):
    (description,) = re.findall(rf"^\| `{re.escape(prefix)}.*?` \| (.*)", PAGES["reference"], re.MULTILINE)
    assert {name for name in find_code_spans(description) if name.isidentifier()} < list_members(owner_type)


@pytest.mark.parametrize(
    ("heading", "owner_type"),
    [("`pf.Store`", pf.Store), ("A model", Model), ("`pf.LandmarkEmbedding`", pf.LandmarkEmbedding)],
)
def test_documented_class_members_exist(heading, owner_type):
    section = PAGES["reference"].partition(f"### {heading}\n")[2].partition("\n#")[0]
    cells = "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    documented = {re.match(r"\w+", span)[0] for span in find_code_spans(cells)} - {"store"}
    assert documented <= list_members(owner_type) | {"embedding_", "model_"}  # fit sets these two
    if owner_type is not Model:
        assert {name for name in vars(owner_type) if not name.startswith(("_", "set_"))} <= documented


def test_reference_lists_every_command_option_and_function():
    documented = {
        word.removeprefix("pf.")
        for span in find_code_spans(PAGES["reference"])
        for word in re.split(r"[ (]", span)
    }
    assert {*COMMANDS, *pf.__all__}.union(*FLAGS.values()) - {"-h"} <= documented


def test_reference_tables_are_current():
    assert update_tables(PAGES["reference"]) == PAGES["reference"], "Run: python -m scripts.reference_docs"


def test_store_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pf.embed(save_zarr("rows.zarr", make_swiss_roll_rows(500), (100, 3)), "out.zarr", method="pca")
    text = "".join(PAGES[name] for name in ("reference", "store", "dask"))
    commands = re.findall(r"^patchfold (.*)", "".join(find_code_blocks("sh", text)), re.MULTILINE)
    local_commands = [
        command for command in commands if "--scheduler" not in command
    ]  # test_cluster.py has those
    assert {run_cli(*shlex.split(command)).exit_code for command in local_commands} == {0}
    for code in find_code_blocks("python", text):
        exec(code, {})
