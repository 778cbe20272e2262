from typing import Any

import click

from patchfold import parameters
from patchfold.cli import options
from patchfold.cli.output import format_store_info, output_options, print_result


@click.command()
@options.inputs_argument
@options.output_option
@options.make_options(
    "embed",
    *parameters.MODEL_PARAMETERS,
    *parameters.INPUT_PARAMETERS,
    *parameters.ROW_PARAMETERS,
    "workers",
    "memory",
    "client",
    "overwrite",
    "dry_run",
)
@output_options
def embed(inputs: tuple[str, ...], output: str, dry_run: bool, **keywords: Any) -> None:
    """Fit a model and write every row's coordinates.

    An INPUT is a path, glob or URL: Zarr, .npy, CSV, Parquet, AnnData, Cell Ranger, NetCDF, HDF5 or GeoTIFF. Run
    the same command again to resume an interrupted run, or to recompute damaged chunks.
    """
    from patchfold import api

    if dry_run:
        from patchfold.pipeline.estimate import format_estimate

        estimate = api.estimate(list(inputs), output, **options.drop_unset(keywords))
        print_result(estimate, format_estimate(estimate))
    else:
        info = api.embed(list(inputs), output, **options.drop_unset(keywords)).info()
        print_result(info, format_store_info(info))
