"""The `append` command."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from patchfold.cli import options
from patchfold.cli.output import output_options, print_result
from patchfold.errors import PatchfoldError, UsageError

if TYPE_CHECKING:
    from patchfold.pipeline.append import AppendResult

_MAX_LISTED_NAMES = 10
_VERDICT_DESCRIPTIONS = {
    "usual": "as usual",
    "outliers": "some rows are outliers",
    "drift": "the batch has drifted",
    "outage": "an outage",
}


def _parse_fraction(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    number = options.parse_literal(text.strip().removesuffix("%"))
    is_percentage = text.strip().endswith("%")
    if type(number) not in (int, float) or not (0 <= number <= 100 if is_percentage else 0 <= number < 1):
        raise click.BadParameter(f"expected a fraction such as 5% or 0.05, not {text!r}.")
    return number / 100 if is_percentage else number


@click.command()
@click.argument("store")
@options.inputs_argument
@options.make_options("append", "batch_id", "follow", "commit_rows", "commit_seconds")
@options.make_option("fail_if_novel", "append", callback=_parse_fraction)
@options.label_options
@options.read_options
@options.resource_options
@output_options
def append(store: str, inputs: tuple[str, ...], fail_if_novel: float | None, **keywords: Any) -> None:
    """Add rows to a store, and report how novel they are.

    An INPUT of - reads JSON Lines, CSV or an Arrow stream from standard input.
    """
    from patchfold import api
    from patchfold.pipeline.append import RejectedFilesError

    if keywords["follow"] and fail_if_novel is not None:
        raise UsageError(
            "`fail_if_novel` sets the exit status at the end of the input, and `follow` has no end. Leave it out, "
            "and read alarm_fraction in each commit's JSON line."
        )
    context, rejection_error = click.get_current_context(), None

    def print_commit(commit: AppendResult) -> None:
        result = commit.to_json()
        with context.scope(cleanup=False):  # the context is thread-local, and commits have their own thread
            print_result(result, _format_result(result))

    try:
        total = api.open(store).append(list(inputs), on_commit=print_commit, **options.drop_unset(keywords))
    except RejectedFilesError as error:
        total, rejection_error = error.result, error
        print_commit(total)
    result = total.to_json()
    if result.get("malformed") and not result["commits"]:
        raise PatchfoldError(
            f"All {result['malformed']:,} records are malformed, so nothing was appended. Correct them as reported."
        )
    if fail_if_novel is not None and total.n_appended and total.alarm_fraction > fail_if_novel:
        click.echo(
            _format_alarm(result, total.alarm_fraction, fail_if_novel)
            + (f"\nError: {rejection_error}" if rejection_error else ""),
            err=True,
        )
        sys.exit(3)
    if rejection_error:
        raise rejection_error


def _format_alarm(result: Mapping[str, Any], alarm_fraction: float, limit: float) -> str:
    limit_text = f"over the limit of {100 * limit:g}%. They are stored"
    if result["verdict"] == "outage" or result["no_data"]:
        remedy = "check the sensors and the export"
        return f"{alarm_fraction:.1%} of the rows are novel or lack data, {limit_text}; {remedy}."
    return f"{alarm_fraction:.1%} of the rows are novel, {limit_text}; `patchfold update` learns them."


def _format_result(result: Mapping[str, Any]) -> Iterator[str]:
    if len(result["skipped"]) > _MAX_LISTED_NAMES:
        yield f"Skipped {len(result['skipped']):,} files that the store already holds."
    else:
        yield from (f"Skipped {name}: the store already holds it." for name in result["skipped"])
    if result["corrected"]:
        yield f"Corrected {result['corrected']:,} half-written last lines."
    if result["skipped_rows"]:
        yield f"Skipped {result['skipped_rows']:,} rows that the store already holds."
    if result["updated"]:
        yield f"Updated {result['updated']:,} rows."
    if result.get("malformed"):
        yield f"Left out {result['malformed']:,} malformed records."
    yield f"Appended {result['n_appended']:,} rows to {result['store']}, which has {result['total_rows']:,}."
    if not result["n_appended"]:
        return
    if result["no_data"]:
        yield f"Rows with no data: {result['no_data']:,} (status 2)"
    yield f"Novel: {result['novel_fraction']:.1%} ({_VERDICT_DESCRIPTIONS[result['verdict']]})"
    for kind in ("dead", "frozen"):
        if names := [name for name, outage_kind in result["outage"].items() if outage_kind == kind]:
            remainder_text = (
                f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
            )
            yield f"{kind.capitalize()}: {', '.join(names[:_MAX_LISTED_NAMES])}{remainder_text}"
    if result["new_group_rows"]:
        yield f"In a new group: {result['new_group_rows']:,} rows"
    if result["features"]:
        yield "Most responsible: " + ", ".join(
            f"{name} ({attribution:.0%}, {_format_change(result, name)})"
            for name, attribution in result["features"].items()
        )
    if onset := result["since"]:
        yield f"Since: row {onset['row']:,}" + (f", {onset['time']}" if onset["time"] else "")
    for name, change in list(result["changes"].items())[:_MAX_LISTED_NAMES]:
        time_text = f", {change['time']}" if change["time"] else ""
        ended_text = "" if change["ongoing"] else " (ended)"
        yield f"  {name}: {change['kind']} from row {change['row']:,}{time_text}{ended_text}"


def _format_change(result: Mapping[str, Any], feature: str) -> str:
    if result["changes"].get(feature, {}).get("kind") == "variance":
        return "variance"
    shift = result["shifts"].get(feature, 0)
    return f"{'down' if shift < 0 else 'up'} {abs(shift):,.1f} sd"
