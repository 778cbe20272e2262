"""A store's metadata and quality metrics, formatted as table rows. `info` is the result of `Store.info()`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from patchfold.visualization.markup import build_table, truncate_text
from patchfold.visualization.model_summary import format_metric_name, format_summary

_MAX_LISTED_NAMES = 12


def get_store_name(info: Mapping[str, Any]) -> str:
    """Return the store's base name. Its directory is omitted, because the page may be shared."""
    return info["store"].replace(os.sep, "/").rpartition("/")[2]


def format_store_shape(info: Mapping[str, Any]) -> str:
    return f"{info['rows']:,} rows × {info['features']:,} features → {info['components']} components"


def format_store_metadata(info: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield (name, value) for the store's size, columns and model versions."""
    yield "size", format_store_shape(info)
    if len(info["shape"]) > 1:
        yield "grid", " × ".join(f"{size:,} {dim}" for dim, size in info["shape"].items())
    yield "rows with no data", f"{info['no_data_rows']:,}"
    if info.get("deleted_rows"):
        yield "deleted rows", f"{info['deleted_rows']:,}"
    yield "appended rows", f"{info['appended_rows']:,}"
    if info["feature_names"]:
        yield "features", _format_names(info["feature_names"])
    if info["carried_columns"]:
        yield "metadata columns", _format_names(list(info["carried_columns"]))
    yield "model versions", _format_names(info["model_versions"]) or "none"


def format_model_metadata(info: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield (name, value) for each line of the model's summary."""
    for line in format_summary(info) if "quality" in info else ():
        name, _, value = line.strip().partition(": ")
        if value:
            yield name, value


def build_quality_tables(info: Mapping[str, Any]) -> Iterator[Element]:
    """Yield a table of the metrics that have a PCA baseline, then one of the other metrics."""
    quality = {
        name: value for name, value in info.get("quality", {}).items() if name not in ("rows", "neighbors")
    }
    compared_metrics = [name for name in quality if f"pca_{name}" in quality]
    other_metrics = [name for name in quality if name.removeprefix("pca_") not in compared_metrics]
    if compared_metrics:
        rows = [
            (format_metric_name(name), _format_metric(quality[name]), _format_metric(quality[f"pca_{name}"]))
            for name in compared_metrics
        ]
        yield build_table(rows, ("1 is best", "this embedding", "PCA"))
    if other_metrics:
        yield build_table(
            [(format_metric_name(name), _format_metric(quality[name])) for name in other_metrics],
            ("other metrics", ""),
        )


def format_quality_note(info: Mapping[str, Any]) -> str:
    if "quality" not in info:
        return "This store has no quality metrics."
    quality = info["quality"]
    return (
        f"Measured over {quality['neighbors']} neighbors among {quality['rows']:,} "
        f"{'held-out' if info['held_out'] else 'fitted'} rows, at fit time. The keep ratio (k-NN recall) is the "
        "fraction of a row's neighbors that remain its neighbors in the embedding. Trustworthiness falls when "
        "distant rows become neighbors, and continuity when neighbors are separated."
    )


def build_batch_table(batches: Iterable[Mapping[str, Any]], first_batch_number: int) -> Element:
    rows = [
        (
            f"{batch_number:,}",
            truncate_text(batch["id"] or "", 24),
            f"{batch['rows']:,}",
            f"{batch['novel_fraction'] or 0:.1%}",
            batch["verdict"],
            ", ".join(list(batch["outage"] | batch["features"])[:3]),
        )
        for batch_number, batch in enumerate(batches, first_batch_number)
    ]
    return build_table(rows, ("batch", "id", "rows", "novel", "verdict", "attributed to"))


def _format_names(names: Sequence[Any]) -> str:
    suffix = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(map(str, names[:_MAX_LISTED_NAMES])) + suffix


def _format_metric(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4g}"
