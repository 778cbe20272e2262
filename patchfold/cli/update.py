from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import click

from patchfold.cli import options
from patchfold.cli.output import output_options, print_result

_MAX_LISTED_RANGES = 10


@click.command()
@click.argument("store")
@options.make_options(
    "update", "refit", "output", "include_resolved", "workers", "memory", "client", "overwrite"
)
@output_options
def update(store: str, **keywords: Any) -> None:
    """Extend the model incrementally to the regions of the appended rows."""
    from patchfold import api

    result = api.open(store).update(**options.drop_unset(keywords)).to_json()
    print_result(result, _format_result(result))


def _format_result(result: Mapping[str, Any]) -> Iterator[str]:
    if not result["changed"] and result["resolved_batches"]:
        yield f"Nothing to learn: the latest rows show no new region since model {result['model_version']}."
    elif not result["changed"]:
        yield f"Nothing to learn: no row reached a new region since model {result['model_version']}."
    else:
        yield f"Model {result['model_version']}: {result['landmarks']:,} landmarks, {result['added']:,} of them new."
        if result["refit"]:
            yield f"Shift: the old landmarks moved by {result['shift']:.2%} of the embedding's spread."
        if result["keep_ratio"] is not None:
            new_recall, baseline_recall = result["keep_ratio"], result["usual_keep_ratio"]
            yield f"Keep ratio: {new_recall:.2f} in the new region, {baseline_recall:.2f} in the fitted one."
        yield "Stored rows keep their coordinates; later rows are embedded by this model."
    if result["resolved_batches"]:
        yield from _format_resolved_batches(result["resolved_batches"])
    if result["refit_due"]:
        yield "A refit is due: a learned region keeps far fewer neighbors. Run `patchfold update --refit`."
    if result["output"]:
        yield f"{result['output']} holds every row, embedded by model {result['model_version']}."


def _format_resolved_batches(batches: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield a line for each range of consecutive `batches`, up to the latest `_MAX_LISTED_RANGES`."""
    yield "Left out, because the latest rows no longer show their anomalies:"
    ranges = [
        [batch for _, batch in group]
        for _, group in groupby(enumerate(batches), lambda item: item[1]["batch"] - item[0])
    ]
    if len(ranges) > _MAX_LISTED_RANGES:
        yield f"  {sum(map(len, ranges[:-_MAX_LISTED_RANGES])):,} earlier batches, which --json lists"
    for batch_range in ranges[-_MAX_LISTED_RANGES:]:
        first, last = batch_range[0], batch_range[-1]
        name = (
            f"batch {_format_batch(first)}"
            if first is last
            else f"batches {_format_batch(first)} to {_format_batch(last)}"
        )
        feature_counts = Counter(feature for batch in batch_range for feature in batch["features"])
        features = ", ".join(feature for feature, _ in feature_counts.most_common(3))
        yield f"  {name}, rows {first['start']:,} to {last['start'] + last['rows'] - 1:,}" + (
            features and f": {features}"
        )
    yield "Pass --include-resolved to learn them."


def _format_batch(batch: Mapping[str, Any]) -> str:
    return f"{batch['batch']:,}" + (f" ({batch['id']})" if batch["id"] else "")
