"""Text formatting of a model's summary."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_PRIMARY_METRICS = ("keep_ratio", "trustworthiness")


def format_summary(summary: Mapping[str, Any], all_metrics: bool = False) -> list[str]:
    """Return the lines that describe a model's `summary`. `all_metrics` adds the secondary quality metrics."""
    method = summary["method"] + " with neighbor refinement" * (
        summary.get("refined", False) and summary["method"] != "multilevel"
    )
    if "candidates" in summary:
        method += f", chosen by auto from {len(summary['candidates'])} candidates"
    lines = [
        *(line for _, line in format_preprocessing(summary)),
        f"method: {method}",
        f"landmarks: {summary['n_landmarks']:,}, with {summary['n_neighbors']} neighbors each",
        f"connected components: {summary['connected_components']}",
    ]
    if "intrinsic_dimension" in summary:
        lines.append(f"intrinsic dimension: about {summary['intrinsic_dimension']:.1f}")
    if "explained_variance_ratio" in summary:
        lines.append(f"explained variance: {sum(summary['explained_variance_ratio']):.1%}")
    if summary.get("median_novelty") is not None:
        lines.append(
            f"novel rows: {summary['novel_fraction']:.1%} (about 1% is expected); "
            f"median novelty: {summary['median_novelty']:.2f}"
        )
    if "quality" in summary:
        lines += _format_quality(summary, all_metrics)
    return lines + (format_alignment(summary["alignment"]) if "alignment" in summary else [])


def format_preprocessing(summary: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    """Yield (log level, line) for each preprocessing decision. The level is WARNING if values were discarded."""
    if dropped_columns := summary.get("dead_columns"):
        yield logging.WARNING, f"dropped as mostly missing: {_format_columns(dropped_columns)}"
    for sentinel in summary.get("sentinels", ()):
        yield (
            logging.WARNING,
            f"treated as missing: the value {sentinel['value']:g} in {_format_columns(sentinel['columns'])}",
        )
    if clipped := summary.get("clipped_columns"):
        yield logging.INFO, f"outliers clipped in: {_format_columns(clipped)}"
    if constant := summary.get("constant_columns"):
        yield logging.INFO, f"constant: {_format_columns(constant)}"
    if incomplete_fraction := summary.get("rows_with_gaps"):
        yield (
            logging.INFO,
            f"rows with missing values: {incomplete_fraction:.1%}, embedded from their other features if enough remain",
        )
    if total := summary.get("normalized_total"):
        yield logging.INFO, f"counts: each row scaled to a total of {total:,.0f}"
    if "scale" in summary:
        reason = summary.get("scale_reason")
        yield logging.INFO, f"scale: {summary['scale']}" + (f" ({reason})" if reason else "")
    if rescaled := summary.get("rescaled_columns"):
        yield logging.INFO, f"rescaled to the range of the other features: {_format_columns(rescaled)}"
    if count := summary.get("pca_components"):
        yield logging.INFO, f"reduced to {count:,} principal components first"
    if count := summary.get("n_classes"):
        yield logging.INFO, f"classes that the model predicts: {count:,}"


def log_fit_summary(summary: Mapping[str, Any]) -> None:
    """Log the preprocessing decisions and the method. The command line drops these records and prints its own."""
    lines = [*format_preprocessing(summary), (logging.INFO, f"method: {summary['method']}")]
    if summary.get("carried_columns"):
        lines.insert(
            0,
            (logging.INFO, f"carried, and not embedded: {_format_columns(list(summary['carried_columns']))}"),
        )
    for level, line in lines:
        logging.getLogger("patchfold").log(level, f"{line[0].upper()}{line[1:]}.", extra={"in_summary": True})


def _format_columns(columns: Sequence[str | int]) -> str:
    """Join up to 8 `columns`, which are names or, for unnamed columns, indices."""
    prefix = "" if isinstance(columns[0], str) else "columns " if columns[1:] else "column "
    return (
        prefix + ", ".join(map(str, columns[:8])) + (f" and {len(columns) - 8:,} more" if columns[8:] else "")
    )


def _format_quality(summary: Mapping[str, Any], all_metrics: bool) -> Iterator[str]:
    quality = summary["quality"]
    sample_description = f"{quality['rows']:,} {'held-out' if summary['held_out'] else 'fitted'} rows"
    yield f"quality, over {quality['neighbors']} neighbors among {sample_description}:"
    for name in _PRIMARY_METRICS:
        yield f"  {format_metric_name(name)}: {quality[name]:.3f} (PCA: {quality[f'pca_{name}']:.3f})"
    if "fine_keep_ratio" in quality:
        yield f"  keep ratio among all {quality['fine_rows']:,} sampled rows: {quality['fine_keep_ratio']:.3f}"
    if all_metrics:
        reported_keys = {
            "rows",
            "fine_rows",
            "fine_keep_ratio",
            "neighbors",
            *_PRIMARY_METRICS,
            *(f"pca_{name}" for name in _PRIMARY_METRICS),
        }
        yield from (
            f"  {format_metric_name(name)}: {value:.4g}"
            for name, value in quality.items()
            if name not in reported_keys
        )


def format_alignment(metrics: Mapping[str, Any]) -> list[str]:
    """Return the lines for the alignment `metrics` of a store. Its other summary lines describe the second set."""
    lines = [f"aligned onto another set: {metrics['method']}, from {metrics['pairs']:,} pairs"]
    if metrics["cross_nnc"] is None:
        return [*lines, "  too few pairs to hold any out, so the alignment is not evaluated"]
    return [
        *lines,
        f"  NNC, over {metrics['neighbors']} neighbors: {metrics['nnc']:.3f}",
        f"  cross NNC on held-out pairs: {metrics['cross_nnc']:.3f} (before: {metrics['cross_nnc_before']:.3f})",
        f"  RMS pair distance, relative to the embedding's RMS radius: {metrics['error']:.3f}",
    ]


def format_metric_name(name: str) -> str:
    return name.replace("_", " ")
