"""The explorer page for ten million rows: file size, load time and response time in headless Chromium."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import patchfold as pf
from scripts.benchmarks.harness import Context, Result, measure_min_seconds, run_patchfold

_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
_VOCABULARY_SIZE = 5000


def create_large_store(context: Context) -> Path:
    """Return a cached store of 300 clusters of unequal size, with a label, an id and a text for each row."""
    import pyarrow as pa
    from pyarrow import compute, parquet

    n_rows = 1_000_000 if context.quick else 10_000_000
    path, table_path = (
        context.scratch_directory / f"explore-{n_rows}.{suffix}" for suffix in ("zarr", "parquet")
    )
    if not path.exists():
        rng, cluster_weights = np.random.default_rng(0), 1 / np.arange(1, 301)
        words = pa.array(
            ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(3, 9))) for _ in range(_VOCABULARY_SIZE)]
        )
        labels = rng.choice(300, n_rows, p=cluster_weights / cluster_weights.sum())
        rows = (
            rng.uniform(0, 60, (300, 2))[labels]
            + rng.normal(size=(n_rows, 2)) * 2 * cluster_weights[labels, None] ** 0.35
        )
        token_columns = [
            words.take(labels),
            *(words.take(rng.zipf(1.3, n_rows) % _VOCABULARY_SIZE) for _ in range(5)),
        ]
        columns = {
            "a": rows[:, 0],
            "b": rows[:, 1],
            "kind": words.take(labels),
            "id": rng.permutation(n_rows),
        }
        parquet.write_table(
            pa.table(columns | {"text": compute.binary_join_element_wise(*token_columns, " ")}), table_path
        )
        pf.embed(table_path, path, y="kind", keep=["id", "text"], method="pca")
    return path


@contextmanager
def _open_browser_page() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_CHROMIUM_FLAGS)
        yield browser.new_page(viewport={"width": 1440, "height": 900})


def _wait_until_rendered(browser_page: Any) -> None:
    browser_page.wait_for_selector("#map[aria-busy=false]")
    browser_page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def benchmark_writing(context: Context) -> Iterator[Result]:
    store, html_path = create_large_store(context), context.scratch_directory / "explore.html"
    seconds, peak_bytes = run_patchfold("explore", store, "-o", html_path)
    detail = f"written in {seconds:.1f} s, with {peak_bytes / 1e6:.0f} MB of memory"
    yield Result(
        f"page of {len(pf.open(store)):,} rows",
        html_path.stat().st_size / 1e6,
        "MB",
        at_most=25,
        detail=detail,
    )


def benchmark_interaction(context: Context) -> Iterator[Result]:
    if not (html_path := context.scratch_directory / "explore.html").exists():
        pf.open(create_large_store(context)).explore(html_path)
    with _open_browser_page() as browser_page:
        load_seconds = measure_min_seconds(
            lambda: (browser_page.goto(html_path.as_uri()), _wait_until_rendered(browser_page))
        )
        yield Result(
            "that page, until it is drawn",
            load_seconds,
            "s",
            at_most=3,
            detail=browser_page.inner_text("#note"),
        )
        start = time.perf_counter()
        browser_page.fill("#search", "the")
        browser_page.wait_for_selector("#rows")
        _wait_until_rendered(browser_page)
        yield Result(
            "a search, until it is drawn",
            time.perf_counter() - start,
            "s",
            detail=browser_page.inner_text("#row-count"),
        )
        browser_page.click("#clear")
        _wait_until_rendered(browser_page)

        def toggle_theme() -> None:
            browser_page.evaluate("document.querySelector('#theme').click()")
            _wait_until_rendered(browser_page)

        raster_seconds = measure_min_seconds(toggle_theme)
        browser_page.evaluate("EmbeddingView.maxMarkers = Infinity")
        marker_seconds = measure_min_seconds(toggle_theme, repeats=1)
        detail = f"{raster_seconds:.2f} s against {marker_seconds:.2f} s"
        yield Result(
            "adding rows up into an image, over Bokeh's dots",
            marker_seconds / raster_seconds,
            "× faster",
            1.5,
            detail=detail,
        )


PARTS = (benchmark_writing, benchmark_interaction)
