from typing import Any

import click

from patchfold import parameters
from patchfold.cli import options
from patchfold.cli.output import output_options, print_result


def _parse_columns(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...] | None:
    """Parse --columns. An empty value selects no column, whereas omitting the option selects all."""
    return (options.parse_names(ctx, param, values) or ()) if values else None


@click.command()
@click.argument("store")
@options.make_option("output", "explore", default=parameters.get_default("output", "explore"))
@options.make_option("columns", "explore", callback=_parse_columns)
@options.make_options("explore", "color", "components", "title", "overwrite")
@output_options
def explore(store: str, output: str, columns: tuple[str, ...] | None, **keywords: Any) -> None:
    """Write an interactive plot of a store's embedding, as one offline HTML file."""
    from patchfold import api

    page = api.open(store).explore(output, columns=columns, **options.drop_unset(keywords))
    rows_text = f"{page.rows:,} rows" + (
        f", as density under a sample of {page.shown:,}" * (page.shown < page.rows)
    )
    result = {"output": page.output, "rows": page.rows, "shown": page.shown, "columns": page.columns}
    print_result(result, [f"Wrote {page.output}: {rows_text}"])
