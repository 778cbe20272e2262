"""Column roles: default settings on public tables, and the cost of inference."""

import shutil
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import patchfold as pf
from patchfold.storage.sources import open_source
from scripts.benchmarks.harness import Context, Result, measure_min_seconds

QUICK_TABLE_COUNT = 8


class RowLoss(NamedTuple):
    """The rows of one table that have no coordinates."""

    complete_count: int
    #: Among the rows that have at least half of their features.
    half_complete_fraction: float


def measure_row_loss(path: Path, output: Path) -> RowLoss:
    """Embed the CSV file at `path` with no options. pandas decides which values are missing."""
    shutil.rmtree(output, ignore_errors=True)
    with warnings.catch_warnings(action="ignore"):
        store = pf.embed(path, output)
    is_lost = np.isnan(np.asarray(store.embedding)).any(axis=1)
    present_fractions = pd.read_csv(path)[list(store.info()["feature_names"])].notna().mean(axis=1).to_numpy()
    half_complete_losses = is_lost[present_fractions >= 0.5]
    return RowLoss(
        int(is_lost[present_fractions == 1].sum()),
        half_complete_losses.sum() / max(len(half_complete_losses), 1),
    )


def evaluate_tables(context: Context, half: str, paths: list[Path]) -> Iterator[Result]:
    """Yield the refusal rate and the two row losses of the tables at `paths`."""
    refused_names, losses = [], {}
    for path in paths:
        try:
            losses[path.stem] = measure_row_loss(path, context.scratch_directory / "roles-output.zarr")
        except pf.PatchfoldError:
            refused_names.append(path.stem)
    complete_counts = {name: loss.complete_count for name, loss in losses.items() if loss.complete_count}
    lossy_names = [name for name, loss in losses.items() if loss.half_complete_fraction > 0.01]
    case = f"{len(paths)} {half} tables"
    yield Result(
        f"{case}: refused",
        100 * len(refused_names) / len(paths),
        "%",
        at_most=2,
        detail=", ".join(refused_names),
    )
    yield Result(
        f"{case}: complete rows without coordinates",
        sum(complete_counts.values()),
        "rows",
        at_most=0,
        detail=", ".join(complete_counts),
    )
    yield Result(
        f"{case}: losing over 1% of their half-complete rows",
        100 * len(lossy_names) / len(paths),
        "%",
        at_most=2,
        detail=", ".join(lossy_names),
    )


def benchmark_public_tables(context: Context) -> Iterator[Result]:
    """Evaluate R's example data sets. The rules were developed on those at even positions in sorted order."""
    if (
        context.data_directory is None
        or not (archive_path := context.data_directory / "r_tables.zip").exists()
    ):
        return
    directory = context.scratch_directory / "r_tables"
    with zipfile.ZipFile(archive_path) as archive:
        archive.extractall(directory)
        paths = [directory / name for name in sorted(archive.namelist()) if name != "index.csv"]
    table_count = QUICK_TABLE_COUNT if context.quick else None
    yield from evaluate_tables(context, "development", paths[::2][:table_count])
    yield from evaluate_tables(context, "held-out", paths[1::2][:table_count])


def benchmark_inference(context: Context) -> Iterator[Result]:
    """Compare opening a data frame, which infers its roles, with embedding it."""
    rng, row_count = np.random.default_rng(0), 10_000 if context.quick else 100_000
    frame = pd.DataFrame(rng.normal(size=(row_count, 24))).add_prefix("sensor_")
    frame = frame.join(pd.DataFrame(rng.integers(0, 100, (row_count, 8))).add_prefix("level_"))
    frame = frame.assign(state=rng.choice(["idle", "busy"], row_count), serial=rng.permutation(row_count))
    output = context.scratch_directory / "roles-output.zarr"
    embed_seconds = measure_min_seconds(lambda: pf.embed(frame, output, overwrite=True), 2)
    open_seconds = measure_min_seconds(lambda: open_source(frame))
    yield Result(
        f"role inference on {row_count:,} × 34",
        100 * open_seconds / embed_seconds,
        "% of embed",
        at_most=10,
        detail=f"{open_seconds:.3f} s of {embed_seconds:.2f} s",
    )


PARTS = (benchmark_public_tables, benchmark_inference)
