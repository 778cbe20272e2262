from typing import Any

import click

from patchfold.cli import options
from patchfold.cli.output import output_options, print_result


@click.command()
@options.inputs_argument
@options.make_option("output", "graph", required=True)
@options.make_options("graph", "n_neighbors", "scale", "normalize", "metric", "search", "pca", "random_state")
@options.read_options
@options.schema_options
@options.make_options("graph", "workers", "memory", "overwrite")
@output_options
def graph(inputs: tuple[str, ...], output: str, **keywords: Any) -> None:
    """Find the nearest neighbors of every row, out of core."""
    from patchfold import api

    info = api.graph(list(inputs), output, **options.drop_unset(keywords))
    lines = [
        f"{info['graph']}: {info['rows']:,} rows × {info['n_neighbors']} neighbors, {info['metric']}",
        f"search: {info['search']}; parts: {info['parts']:,}, with {info['copies']:.2f} copies of a row",
        f"recall: {info['recall']:.3f}, on {info['recall_rows']:,} sampled rows",
    ]
    if info["no_data_rows"]:
        lines.append(f"Rows with no data: {info['no_data_rows']:,} (status 2)")
    print_result(info, lines)
