from typing import Any

import click

from patchfold import parameters
from patchfold.cli import options
from patchfold.cli.output import output_options, print_result


@click.command()
@options.inputs_argument
@options.make_options(
    "infer_schema", "scale", "normalize", "metric", "random_state", *parameters.INPUT_PARAMETERS
)
@options.make_options("infer_schema", *parameters.ROW_PARAMETERS, "workers", "memory", "client")
@output_options
def schema(inputs: tuple[str, ...], **keywords: Any) -> None:
    """Print how an input is read and scaled, and why.

    The output is TOML: edit it, and pass it to `embed --schema`. For a store, print the schema of its model.
    """
    from patchfold import api

    result = api.infer_schema(list(inputs), **options.drop_unset(keywords))
    print_result(result.to_json(), [str(result)], is_verbatim=True)
