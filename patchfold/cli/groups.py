from typing import Any

import click

from patchfold.cli import options
from patchfold.cli.output import output_options, print_result


@click.command()
@click.argument("store")
@options.make_options("groups", "min_size", "text")
@output_options
def groups(store: str, **keywords: Any) -> None:
    """List the clusters in a store's embedding, and what distinguishes each."""
    from patchfold import api

    clusters = api.open(store).groups(**keywords)
    print_result(clusters.to_json(), [repr(clusters)])
