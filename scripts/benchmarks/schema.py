"""The time of schema inference as a fraction of a default fit."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import patchfold as pf
from patchfold.landmark.fit import sample_rows
from patchfold.landmark.numerics.threads import use_threads
from patchfold.landmark.preprocessing.schema_inference import infer_schema
from patchfold.landmark.settings import Settings
from scripts.benchmarks.harness import Context, Result, measure_min_seconds


def generate_inputs(row_count: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield named inputs of five clusters, one for each expensive step of inference."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 5, row_count)
    table = (rng.normal(size=(5, 20))[labels] + rng.normal(size=(row_count, 20))) * 10.0 ** rng.integers(
        -1, 3, 20
    )
    yield "mixed units with codes", np.where(rng.random(table.shape) < 0.01, -9999, table)
    yield "dense vectors", rng.normal(size=(5, 256))[labels] + rng.normal(size=(row_count, 256))
    labels = labels[: row_count // 4]
    rates = rng.lognormal(-1, 1.5, 2000) * rng.lognormal(0, 0.5, (5, 2000))
    yield "counts", rng.poisson(rates[labels] * rng.lognormal(0, 0.5, (len(labels), 1))).astype(np.float32)
    dosages = rng.binomial(2, rng.uniform(0.3, 0.7, (5, 2000))[labels])
    yield "genotypes with codes", np.where(rng.random(dosages.shape) < 0.05, 9, dosages).astype(np.int8)


def benchmark_inference(context: Context) -> Iterator[Result]:
    """Time inference on the scanned sample, against the rest of a default fit."""
    settings = Settings()
    for name, rows in generate_inputs(8000 if context.quick else 40_000):
        fit_seconds = measure_min_seconds(partial(pf.LandmarkEmbedding().fit, rows), 2)
        with use_threads(1):
            seconds = measure_min_seconds(
                partial(infer_schema, sample_rows(rows, settings), settings.preprocessing)
            )
        detail = f"{seconds:.3f} s of {fit_seconds:.2f} s"
        yield Result(name, seconds / (fit_seconds - seconds), "× the fit", at_most=0.1, detail=detail)


PARTS = (benchmark_inference,)
