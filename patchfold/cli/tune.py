from collections.abc import Iterator, Mapping
from typing import Any

import click

from patchfold import parameters
from patchfold.cli import options
from patchfold.cli.output import output_options, print_result


@click.command()
@options.inputs_argument
@options.make_options(
    "tune", "by", "d_by", "candidates", "n_components", "plot", "method", "options", "n_landmarks"
)
@options.make_options(
    "tune", "scale", "normalize", "metric", "search", "pca", "random_state", *parameters.INPUT_PARAMETERS
)
@options.make_options("tune", "workers", "memory", "client", "overwrite")
@output_options
def tune(inputs: tuple[str, ...], candidates: tuple[str, ...] | None, **keywords: Any) -> None:
    """Choose the number of neighbors and of components."""
    from patchfold import api

    keywords["candidates"] = candidates and [options.parse_literal(text) for text in candidates]
    result = api.tune(list(inputs), **options.drop_unset(keywords)).to_json()
    print_result(result, _format_result(result))


def _format_result(result: Mapping[str, Any]) -> Iterator[str]:
    criteria = ("residual-variance", "procrustes", "preservation")
    n_neighbors, n_components = result["n_neighbors"], result["n_components"]
    yield f"{result['method']} on {result['n_landmarks']:,} landmarks, in {n_components} components. Lower is better."
    yield "    k" + "".join(f"{name:>19}" for name in criteria)
    for trial in result["trials"]:
        scores_text = (
            f"  skipped: {trial['skipped']}"
            if trial["skipped"]
            else "".join(f"{trial[name]:19.5f}" for name in criteria)
        )
        yield f"{'*' if trial['k'] == n_neighbors else ' '}{trial['k']:4}{scores_text}"
    nearest_trial = min(result["trials"], key=lambda trial: abs(trial["k"] - n_neighbors))
    yield f"    d{'explained variance':>19}{'tangent error, k = ' + str(nearest_trial['k']):>24}"
    tangent_errors = dict(enumerate(nearest_trial["tangent_error"], 1))
    for component_count, variance_ratio in enumerate(result["explained_variance"], 1):
        error_text = f"{tangent_errors[component_count]:24.2%}" if component_count in tangent_errors else ""
        yield f"{'*' if component_count == n_components else ' '}{component_count:4}{variance_ratio:19.2%}{error_text}"
    yield f"Chosen: -k {n_neighbors} ({result['by']}) -d {n_components} ({result['d_by']})"
