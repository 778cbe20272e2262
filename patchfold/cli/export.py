from typing import Any

import click

from patchfold.cli import options
from patchfold.cli.output import output_options, print_result


@click.command()
@click.argument("store")
@click.argument("out")
@options.make_options(
    "export",
    "columns",
    "rows",
    "dtype",
    "zarr_format",
    "chunks",
    "shards",
    "incremental",
    "key",
    "with_model",
)
@options.make_options("export", "workers", "memory", "overwrite")
@output_options
def export(store: str, out: str, **keywords: Any) -> None:
    """Write a store's rows in another format, or into an AnnData.

    OUT ends in .zarr, .zarr.zip, .parquet, .csv, .npy, .tif or .nc, or it is an AnnData (.h5ad or .zarr)
    of the same cells.
    """
    from patchfold import api

    result = api.open(store).export(out, **options.drop_unset(keywords))
    print_result(result._asdict(), [f"{result.output}: {result.rows:,} rows of {', '.join(result.columns)}"])
