"""The `delete` command."""

import csv
from collections.abc import Iterator, Mapping
from typing import Any

import click

from patchfold.cli import options
from patchfold.cli.output import output_options, print_result

_MAX_LISTED_KEYS = 20


@click.command()
@click.argument("store")
@click.argument("keys", nargs=-1, metavar="[KEY]...")
@options.make_options("delete", "keys_file", "rows")
@output_options
def delete(store: str, keys: tuple[str, ...], keys_file: str | None, rows: tuple[str, ...] | None) -> None:
    """Delete rows by primary key, and erase their values from the store and its models.

    Separate the values of a composite KEY with commas, as in a line of a CSV file.
    """
    from patchfold import api

    if sum(map(bool, (keys, keys_file, rows))) != 1:
        raise click.UsageError("Name the rows to delete in one way: by KEY, with --from, or with --rows.")
    opened_store = api.open(store)
    is_composite = len(opened_store.group.primary_key) > 1
    parsed_keys = [next(csv.reader([key])) if is_composite else key for key in keys]
    result = opened_store.delete(parsed_keys or keys_file, rows=rows).to_json()
    print_result(result, _format_result(result))


def _format_result(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"Deleted {result['n_deleted']:,} {'row' if result['n_deleted'] == 1 else 'rows'} from {result['store']}."
    if unknown_keys := result["unknown"]:
        listed_keys = ", ".join(map(repr, unknown_keys[:_MAX_LISTED_KEYS]))
        ellipsis = ", …" if len(unknown_keys) > _MAX_LISTED_KEYS else ""
        yield f"Unknown or already deleted keys ({len(unknown_keys):,}): {listed_keys}{ellipsis}"
