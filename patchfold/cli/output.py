"""Results go to standard output, as lines or as one JSON object. Messages go to standard error."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import click

from patchfold.cli.messages import ARGUMENTS_KEY, print_messages, rewrite_parameters_as_flags
from patchfold.cli.options import compose_decorators

_MAX_LISTED_NAMES = 12
#: The keys of a result under which a string is a message: why a scaling was chosen or a tuning trial was skipped.
_MESSAGE_KEYS = ("scale_reason", "skipped")


def _install_message_handler(ctx: click.Context, param: click.Parameter, quiet: bool) -> None:
    ctx.find_root().with_resource(print_messages(ctx.command.name or "", quiet, ctx.meta[ARGUMENTS_KEY]))


def _store_json_flag(ctx: click.Context, param: click.Parameter, as_json: bool) -> None:
    ctx.meta["patchfold.json"] = as_json


#: The options of every command. Neither is passed to the command's function.
output_options = compose_decorators(
    click.option(
        "--json", is_flag=True, expose_value=False, callback=_store_json_flag, help="Print one JSON object."
    ),
    click.option(
        "-q",
        "--quiet",
        is_flag=True,
        expose_value=False,
        callback=_install_message_handler,
        help="Show no progress.",
    ),
)


def print_result(result: Mapping[str, Any], lines: Iterable[str], is_verbatim: bool = False) -> None:
    """Print `result` as JSON if --json was passed, and otherwise `lines` with parameters spelled as flags.

    Text that `lines` take from the arguments or from the data in `result` is printed unchanged, as is all
    text if `is_verbatim`.
    """
    context = click.get_current_context()
    if context.meta.get("patchfold.json"):
        from patchfold.storage.store.attributes import to_json_value

        click.echo(json.dumps(to_json_value(result)))
    else:
        verbatim = [
            *context.meta[ARGUMENTS_KEY],
            *(text for text in _iter_data_strings(result) if "`" in text),
        ]
        for line in lines:
            click.echo(
                line
                if is_verbatim
                else rewrite_parameters_as_flags(line, context.command.name or "", verbatim)
            )


def _iter_data_strings(value: Any) -> Iterator[str]:
    """Yield the strings nested in `value`, keys included, except for patchfold's own messages."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if not (key in _MESSAGE_KEYS and isinstance(item, str)):
                yield from _iter_data_strings([key, item])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_data_strings(item)


def _collapse_vector_names(names: Iterable[str]) -> list[str]:
    """Return the feature `names`, with the elements of each vector column collapsed to one name such as v[0:32]."""
    collapsed = []
    for stem, matches in groupby(names, lambda name: name.rpartition("[")[0]):
        elements = list(matches)
        collapsed += (
            [f"{stem}[0:{len(elements)}]"]
            if elements == [f"{stem}[{index}]" for index in range(len(elements))]
            else elements
        )
    return collapsed


def format_store_info(info: Mapping[str, Any], all_measures: bool = False) -> Iterable[str]:
    """Yield the result of `Store.info()` as human-readable lines."""
    from patchfold.landmark.preprocessing.input_validation import format_names
    from patchfold.visualization.model_summary import format_summary

    size_text = f"{info['rows']:,} rows × {info['features']:,} features"
    if not info["finished"]:
        yield f"{info['store']}: unfinished ({size_text}). Run the command that began it again to resume."
        return
    yield f"{info['store']}: {size_text} → {info['components']} component{'s' * (info['components'] > 1)}"
    if len(info["shape"]) > 1:
        yield "Grid: " + " × ".join(f"{size_text:,} {dim}" for dim, size_text in info["shape"].items())
    if info["no_data_rows"]:
        yield f"Rows with no data: {info['no_data_rows']:,} (status 2)"
    if info.get("deleted_rows"):
        yield f"Deleted rows: {info['deleted_rows']:,} (status 3)"
    if info["appended_rows"]:
        yield f"Appended rows: {info['appended_rows']:,}"
    if names := _collapse_vector_names(
        info["feature_names"] or ()
    ):  # list all of a table's, to show which were selected
        listed_count = len(names) if len(names) <= 5 * _MAX_LISTED_NAMES else _MAX_LISTED_NAMES // 2
        yield f"Features: {format_names(names, listed_count)}"
    if info["carried_columns"]:
        metadata_columns = info["carried_columns"].items()
        renamed_text = "".join(
            f"; {name!r} is stored as {array!r}" for name, array in metadata_columns if name != array
        )
        yield f"Carried: {format_names(info['carried_columns'], _MAX_LISTED_NAMES)}{renamed_text}"
    if not info["model_versions"]:
        yield "The model stays in the store that was fitted; `with_model=True` includes it."
    elif len(info["model_versions"]) > 1:
        yield f"Model versions: {', '.join(map(str, info['model_versions']))}"
    yield from format_summary(dict(info), all_measures)
