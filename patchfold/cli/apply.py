from typing import Any

import click

from patchfold.cli import options
from patchfold.cli.output import format_store_info, output_options, print_result


@click.command()
@click.argument("store")
@options.inputs_argument
@options.output_option
@options.make_options("apply", "version", "with_model")
@options.label_options
@options.read_options
@options.make_options("apply", "workers", "memory", "client", "overwrite")
@output_options
def apply(store: str, inputs: tuple[str, ...], output: str, **keywords: Any) -> None:
    """Embed other rows with a store's model, into a new store."""
    from patchfold import api

    info = api.open(store).apply(list(inputs), output, **options.drop_unset(keywords)).info()
    print_result(info, format_store_info(info))
