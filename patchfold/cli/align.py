from typing import Any

import click

from patchfold.cli import options
from patchfold.cli.output import format_store_info, output_options, print_result


@click.command()
@click.argument("store1")
@click.argument("store2")
@options.make_option("pairs", "align", required=True)
@options.output_option
@options.make_options("align", "on", "method", "with_model", "random_state", "overwrite")
@output_options
def align(store1: str, store2: str, pairs: str, output: str, **keywords: Any) -> None:
    """Align two embeddings in one coordinate frame, from matching rows.

    The new store contains the rows of STORE1 and then those of STORE2. Its column `dataset` distinguishes them.
    """
    from patchfold import api

    info = api.align(store1, store2, pairs, output, **options.drop_unset(keywords)).info()
    print_result(info | info["alignment"], format_store_info(info))
