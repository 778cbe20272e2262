"""Copy patchfold/parameters.py into docs/reference.md and the public docstrings: python -m scripts.reference_docs

Editors read docstrings without running the code, so the Parameters sections must be in the source text.
"""

import ast
import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import patchfold
from patchfold import parameters
from patchfold.parameters import Parameter

REFERENCE_PATH = Path(__file__).parents[1] / "docs/reference.md"
_LINE_LENGTH = 110
_TABLE_PATTERN = re.compile(r"\| (?:command \| )?option \| Python \| default .*?\n\n", re.DOTALL)
#: #: The options whose Python spelling differs from their name in the tables.
_PYTHON_NAMES = {
    ("embed", "dry_run"): "`pf.estimate`",
    ("append", "fail_if_novel"): "",
    ("report", "output"): "`out`",
    ("explore", "output"): "`out`",
    ("demo", "output"): "",
    ("demo", "rows"): "",
}


def _format_row(name: str, parameter: Parameter, command: str = "") -> str:
    flags = ", ".join(f"`{word}`" for word in parameter.flags.split() if word.startswith("-"))
    python_name = _PYTHON_NAMES.get((command, name), f"`{name}`")
    return f"| {flags} | {python_name} | {parameter.default_text} | {parameter.description} |\n"


def update_tables(page: str) -> str:
    """Return the text `page` with its option tables regenerated."""
    header = "| option | Python | default | meaning |\n|---|---|---|---|\n"
    shared_tables = (
        parameters.MODEL_PARAMETERS,
        parameters.INPUT_PARAMETERS,
        parameters.ROW_PARAMETERS,
        parameters.RUN_PARAMETERS,
    )
    tables = [header + "".join(_format_row(*item) for item in table.items()) for table in shared_tables]
    command_table = "| command " + header.replace("|\n|", "|\n|---|", 1)
    for command, table in parameters.COMMAND_PARAMETERS.items():
        rows = [
            _format_row(name, parameter, command)
            for name, parameter in table.items()
            if parameter.flags and command != "plot"
        ]
        command_table += "".join(
            f"| {'' if index else f'`{command}` '}{row}" for index, row in enumerate(rows)
        )
    remaining = iter([*tables, command_table])
    return _TABLE_PATTERN.sub(lambda _: next(remaining) + "\n", page)


def find_documented_objects() -> dict[Path, list[Any]]:
    """Return, by source file, the public functions and classes whose Parameters sections are generated."""
    functions = [getattr(patchfold, name) for name in patchfold.__all__] + list(
        vars(patchfold.Store).values()
    )
    # The decorator in api/signatures.py wraps each public function that has parameters.
    wrapped = [item for item in functions if inspect.isfunction(item) and hasattr(item, "__wrapped__")]
    objects_by_path = defaultdict(list)
    for target in (*wrapped, patchfold.LandmarkEmbedding):
        objects_by_path[Path(inspect.getfile(inspect.unwrap(target)))].append(target)
    return objects_by_path


def format_parameters_section(target: Any, width: int) -> str:
    """Return numpydoc's Parameters section for the function or class `target`, wrapped at `width` columns."""
    lines = ["Parameters", "----------"]
    for name, parameter in inspect.signature(target).parameters.items():
        if name != "self":
            type_name = inspect.formatannotation(parameter.annotation)
            type_name = re.sub(r"\b(?:\w+\.)+(?=[A-Z])", "", type_name)  # remove module prefixes
            type_name = type_name.replace("Any", "object").removesuffix(" | None")
            lines.append(
                f"{name} : {type_name}{'' if parameter.default is parameter.empty else ', optional'}"
            )
            description = parameters.get_parameter(name, target.__name__).help_text
            lines += [f"    {line}" for line in textwrap.wrap(description, width - 4, break_on_hyphens=False)]
    return "\n".join(lines)


def update_docstrings(source: str, targets: list[Any]) -> str:
    """Return the module text `source` with a current Parameters section in the docstring of each of `targets`."""
    for target in targets:
        node: Any = ast.parse(source)
        for name in target.__qualname__.split("."):
            node = next(child for child in node.body if getattr(child, "name", None) == name)
        docstring, lines = node.body[0], source.splitlines(keepends=True)
        line_range = slice(docstring.lineno - 1, docstring.end_lineno)
        text = textwrap.dedent("".join(lines[line_range]))
        paragraphs = [part for part in text.split("\n\n") if not part.startswith("Parameters\n---")]
        first_section = next(index for index, part in enumerate(paragraphs) if "\n---" in part)
        paragraphs.insert(
            first_section, format_parameters_section(target, _LINE_LENGTH - docstring.col_offset)
        )
        lines[line_range] = [textwrap.indent("\n\n".join(paragraphs), " " * docstring.col_offset)]
        source = "".join(lines)
    return source


def main() -> None:
    REFERENCE_PATH.write_text(update_tables(REFERENCE_PATH.read_text(encoding="utf-8")), encoding="utf-8")
    for path, targets in find_documented_objects().items():
        path.write_text(update_docstrings(path.read_text(encoding="utf-8"), targets), encoding="utf-8")


if __name__ == "__main__":
    main()
