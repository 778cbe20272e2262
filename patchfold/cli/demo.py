from pathlib import Path
from typing import Any

import click

from patchfold import parameters
from patchfold.cli import options
from patchfold.cli.output import format_store_info, output_options, print_result


@click.command()
@options.make_option("output", "demo", default=parameters.get_default("output", "demo"))
@options.make_option(
    "rows", "demo", type=click.IntRange(min=100), default=parameters.get_default("rows", "demo")
)
@options.make_options("demo", "method", "workers")
@output_options
def demo(output: str, rows: int, **keywords: Any) -> None:
    """Embed a million generated rows, and plot the embedding.

    The rows are a noisy Swiss roll. The image is written next to the store, with the suffix .png.
    """
    from patchfold import api
    from patchfold.pipeline.demo import SwissRoll, is_demo_store

    store = api.embed(
        SwissRoll(rows), output, overwrite=is_demo_store(output), **options.drop_unset(keywords)
    )
    image_path = Path(output).with_suffix(".png").absolute()
    store.report(image_path, color="angle", overwrite=True)
    info = store.info()
    print_result(info | {"picture": str(image_path)}, [*format_store_info(info), f"Picture: {image_path}"])
