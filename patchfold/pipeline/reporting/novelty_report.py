"""The report's monitoring sections: novelty over time, batches, and traces of the features named by alarms."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from xml.etree.ElementTree import Element

import numpy as np

from patchfold.pipeline.reporting.feature_values import get_feature_names
from patchfold.pipeline.reporting.row_sampling import iter_chunk_ranges, sample_uniformly
from patchfold.storage.store.batch_log import BatchEntry, read_batches
from patchfold.storage.store.store import StoreGroup
from patchfold.visualization import report_html, store_summary
from patchfold.visualization.novelty_plots import (
    FeatureTrace,
    RowAxis,
    plot_feature_trace,
    plot_novel_fraction,
    plot_novelty_timeline,
)

_MAX_LISTED_BATCHES = 12  #: the report lists the latest batches only
_MAX_BINS = 100  #: row bins in a novelty plot
_MAX_TRACES = 6
_MAX_TRACED_BATCHES = 60  #: a feature trace covers the latest batches only


def build_novelty_panels(store: StoreGroup) -> Iterator[Element]:
    """Yield panels of novelty over time and of the novel fraction: per batch, or per row bin without appends."""
    batch_starts = [0]
    latest_batches = deque[BatchEntry](maxlen=_MAX_LISTED_BATCHES)
    onsets, previous_onset = [], None
    for batch in read_batches(store):
        batch_starts.append(batch["start"])
        latest_batches.append(batch)
        if batch["since"] and batch["since"] != previous_onset:
            onsets.append(batch["since"]["row"])
        previous_onset = batch["since"]
    if len(store.shape) == 1:
        yield _build_timeline_panel(store, batch_starts[1] if latest_batches else 0, onsets)
    if latest_batches:
        starts = np.array(batch_starts)
        edges = np.arange(len(batch_starts) + 1) - 0.5
        axis_name = "batch (0: the rows before any append)"
    else:
        starts = _compute_bin_starts(0, store.n_rows, _MAX_BINS, 500)
        edges, axis_name = np.append(starts, store.n_rows), "row"
    novel_counts, embedded_counts = count_novel_rows(store, starts)
    fractions = novel_counts / np.maximum(embedded_counts, 1)
    figure = plot_novel_fraction(edges, fractions, axis_name)
    yield report_html.build_panel(
        figure, f"Novel rows: {novel_counts.sum():,} of {embedded_counts.sum():,}. The dashed line marks 1%."
    )
    if latest_batches:
        # The fractions in the log include rows that were deleted since.
        latest_fractions = fractions[-len(latest_batches) :].tolist()
        batches = [
            batch | {"novel_fraction": fraction}
            for batch, fraction in zip(latest_batches, latest_fractions, strict=True)
        ]
        yield store_summary.build_batch_table(batches, len(batch_starts) - len(latest_batches))


def build_trace_section(store: StoreGroup) -> Iterator[Element]:
    """Yield a section with traces of the features that the latest alarms name, if there are any."""
    batches = deque(read_batches(store), maxlen=_MAX_TRACED_BATCHES)
    latest_batch_by_feature = {name: batch for batch in batches for name in batch["traces"]}
    names = dict.fromkeys(name for batch in reversed(batches) for name in batch["traces"])
    panels = []
    for name in list(names)[:_MAX_TRACES]:
        title = f"feature {name}" if name.isdigit() and not store.attrs.feature_names else name
        latest_batch = latest_batch_by_feature[name]
        trace = _build_feature_trace(store, name, batches, latest_batch)
        figure = plot_feature_trace(trace, title, _build_row_axis(store, batches[0]["start"]))
        panels.append(report_html.build_panel(figure, f"{title}: {_format_change(name, latest_batch)}."))
    if panels:
        note = (
            "The blue band holds the central 98% of the fitted values. Red: the mean and the range in the batches "
            "whose alarm named the feature. Blue lines: the means of the other batches, where they were recorded. "
            "A cross: no data. The dotted line: the start of the latest change."
        )
        yield report_html.build_section("Feature attribution", *panels, note=note)


def count_novel_rows(store: StoreGroup, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts of novel rows and of embedded rows in the bins that begin at `starts`."""
    counts = np.zeros((2, len(starts)), np.int64)
    edges = np.append(starts, store.n_rows)
    for start, stop in iter_chunk_ranges(store):
        novelty = store.read("novelty", start, stop)
        chunk_edges = np.clip(edges, start, stop) - start
        novel_indices = np.flatnonzero(read_novel_mask(store, start, stop))
        missing_indices = np.flatnonzero(np.isnan(novelty))
        counts[0] += np.diff(np.searchsorted(novel_indices, chunk_edges))
        counts[1] += np.diff(chunk_edges - np.searchsorted(missing_indices, chunk_edges))
    return counts[0], counts[1]


def read_novel_mask(store: StoreGroup, start: int, stop: int) -> np.ndarray:
    """Return whether each row in [start, stop) has a novelty above 1 or is flagged `in_new_group`."""
    novelty = store.read("novelty", start, stop)  # NaN in a deleted row
    is_novel = novelty > 1
    flag_array = store.outputs.get("in_new_group")
    if flag_array is None:
        return is_novel
    return is_novel | (store.read(flag_array, start, stop) & ~np.isnan(novelty))


def _compute_bin_starts(start: int, stop: int, max_bins: int, min_bin_rows: int) -> np.ndarray:
    """Return the first row of each equal-width bin of [start, stop)."""
    n_bins = min(max_bins, max((stop - start) // min_bin_rows, 1))
    return start + np.arange(n_bins) * (stop - start) // n_bins


def _build_timeline_panel(store: StoreGroup, start: int, onsets: list[int]) -> Element:
    starts = _compute_bin_starts(start, store.n_rows, _MAX_BINS, 10)
    row_indices = start + sample_uniformly(store.n_rows - start)
    novelty_by_bin = np.split(
        store.take_rows("novelty", row_indices), np.searchsorted(row_indices, starts[1:])
    )
    figure = plot_novelty_timeline(
        novelty_by_bin, np.append(starts, store.n_rows), _build_row_axis(store, start), onsets
    )
    range_note = ", from the first append" if start else ""
    caption = f"Novelty over time{range_note}: the median, and bands for 50% and 90% of the rows."
    return report_html.build_panel(
        figure, caption + " A red line marks where a lasting change began." * bool(onsets)
    )


def _build_row_axis(store: StoreGroup, start: int) -> RowAxis:
    """Return an axis for the rows from `start`, labeled with times if a datetime metadata column is increasing."""
    tick_rows = _compute_bin_starts(start, store.n_rows, 5, 1)
    for array in store.metadata_arrays.values():
        if store.arrays[array].dtype.kind == "M" and len(tick_rows) > 1:
            times = store.take_rows(array, tick_rows)
            has_time = ~np.isnat(times)  # a deleted row has none
            times = times[has_time]
            if len(times) > 1 and (min_interval := np.diff(times).min()) > np.timedelta64(0, "s"):
                tick_labels = np.datetime_as_string(
                    times, "m" if min_interval > np.timedelta64(5, "m") else "s"
                )
                return RowAxis(
                    start,
                    store.n_rows,
                    dict(zip(tick_rows[has_time], np.strings.replace(tick_labels, "T", "\n"), strict=True)),
                    "UTC" if store.is_utc(array) else "",
                )
    return RowAxis(start, store.n_rows)


def _build_feature_trace(
    store: StoreGroup, name: str, batches: Iterable[BatchEntry], latest_batch: BatchEntry
) -> FeatureTrace:
    """Return the trace of the feature `name` over `batches`. `latest_batch` is the last whose alarm named it."""
    feature_names = get_feature_names(store)
    # A row total or a categorical column has no index.
    column_index = feature_names.index(name) if name in feature_names else None
    baseline_range = np.array(latest_batch["traces"][name]["band"], float)
    trace = FeatureTrace(tuple(baseline_range), [], [], latest_batch["changes"][name]["row"])
    for is_named, group in groupby(batches, lambda batch: name in batch["traces"]):
        if is_named:
            trace.alarm_series.append(np.hstack([_get_trace_series(batch, name) for batch in group]))
        elif column_index is not None:
            trace.batch_means.extend(
                (batch["means"][column_index], batch["start"], batch["start"] + batch["rows"])
                for batch in group
                if batch["means"] and batch["means"][column_index] is not None
            )
    return trace


def _get_trace_series(batch: BatchEntry, name: str) -> np.ndarray:
    """Return the (4, slice) central rows, means, minima and maxima of the feature `name` in `batch`."""
    statistics = np.array([batch["traces"][name][key] for key in ("values", "min", "max")], float)
    n_slices = statistics.shape[1]
    return np.vstack([batch["start"] + (np.arange(n_slices) + 0.5) * batch["rows"] / n_slices, statistics])


def _format_change(name: str, batch: BatchEntry) -> str:
    """Describe the change that `batch` attributes to the feature `name`."""
    change, shift = batch["changes"][name], batch["shifts"].get(name, 0)
    description = {
        "level": f"level {abs(shift):.3g} standard deviations {'below' if shift < 0 else 'above'} baseline",
        "variance": "variance changed",
        "missing": "missing (dead)",
        "stuck": "stuck (frozen)",
    }[change["kind"]]
    time_text = f" ({change['time']})" if change["time"] else ""
    end_text = "" if change["ongoing"] else ", and has ended"
    return f"{description}; the change began at row {change['row']:,}{time_text}{end_text}"
