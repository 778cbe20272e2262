from typing import Any

import click

from patchfold import parameters
from patchfold.cli import options
from patchfold.cli.output import output_options, print_result


@click.command()
@click.argument("store")
@options.make_option("output", "report", default=parameters.get_default("output", "report"))
@options.make_options("report", "color", "components", "names", "title", "overwrite", "memory")
@output_options
def report(store: str, output: str, **keywords: Any) -> None:
    """Plot a store's embedding, or write a self-contained HTML report on it."""
    from patchfold import api

    output_path = api.open(store).report(output, **options.drop_unset(keywords))
    print_result({"output": output_path}, [f"Wrote {output_path}"])
