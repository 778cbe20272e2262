"""The data that the interactive page includes and omits. test_browser.py tests its interaction."""

import base64
import gzip
import json
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import patchfold as pf
from patchfold import PatchfoldError
from patchfold.cli import main
from patchfold.errors import DataWarning
from patchfold.pipeline.reporting.row_sampling import Strata, sample_stratified


def extract_page_content(html):
    """Return `html` followed by its decompressed payload."""
    return html + gzip.decompress(base64.b64decode(re.search('id="data">([^<]*)', html)[1])).decode("latin-1")


def test_explore_warns_about_included_columns(topic_store, tmp_path):
    result = CliRunner().invoke(
        main, ["explore", topic_store.path, "-o", str(tmp_path / "map.html"), "--json"]
    )
    assert "'title'" in result.stderr and "--columns" in result.stderr
    assert json.loads(result.stdout)["shown"] == 1000
    content = extract_page_content((tmp_path / "map.html").read_text(encoding="utf-8"))
    assert "a short report on birds no7x" in content and str(tmp_path.parent) not in content
    with pytest.warns(DataWarning, match="'title'.*`columns`"):
        topic_store.explore(tmp_path / "map.html")


@pytest.mark.parametrize("columns", ["", "when"])
def test_excluded_columns_are_absent_from_payload_and_cluster_names(embed, topic_rows, tmp_path, columns):
    store = embed(
        topic_rows.rename(columns=lambda name: name.replace("is_", "")[:5]), tmp_path / "s.zarr", y="kind"
    )
    result = CliRunner().invoke(
        main, ["explore", store.path, "-o", str(tmp_path / "map.html"), "--columns", columns]
    )
    content = extract_page_content((tmp_path / "map.html").read_text(encoding="utf-8"))
    assert (
        "cheeses" not in content and "no7x" not in content and "chees ↑".encode().decode("latin-1") in content
    )
    assert ("'when'" in result.stderr) == bool(columns)


def test_rows_are_subsampled_to_fit_size_limit(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(8000, 2))).assign(
        text=[rng.bytes(1 + n // 40).hex() for n in range(8000)]
    )
    store = pf.embed(rows, tmp_path / "store.zarr", method="pca")
    monkeypatch.setattr("patchfold.pipeline.reporting.explore._MAX_COMPRESSED_BYTES", 500_000)
    page = store.explore()
    size = len(base64.b64decode(re.search('id="data">([^<]*)', page.html)[1]))
    assert 400_000 < size <= 500_000 and 1000 < page.shown < 8000


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(100, 1200), st.integers(1, 10))
def test_stratified_sample_is_distinct_and_retains_rare_stratum(table, size, n_rare):
    strata = Strata.from_reader(table.group, lambda start, stop: np.arange(start, stop) // (1000 - n_rare), 2)
    row_indices = sample_stratified(table.group, [strata], size)
    embedded_indices = np.flatnonzero(table.status[:] == 1)
    assert len(set(row_indices)) == len(row_indices) == min(size, len(embedded_indices)) and set(
        row_indices
    ) <= set(embedded_indices)
    assert set(range(1000 - n_rare, 1000)) <= set(row_indices)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_message"),
    [
        ("--columns nothing", 1, "'title'"),
        ("--columns title --color kind", 2, "does not contain"),
        ("--color is_bird", 1, "'is_birds'"),
        ("--axes 0,2", 1, "0 to 1"),
        ("-o map.png", 2, ".html"),
        ("-o mine.html", 1, "--overwrite"),
    ],
)
def test_invalid_explore_options_give_one_line_error(
    topic_store, tmp_path, monkeypatch, arguments, exit_code, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.html").write_text("a user's page")
    result = CliRunner().invoke(main, ["explore", topic_store.path, *arguments.split()])
    assert (result.exit_code, result.stderr.count("\n")) == (
        exit_code,
        1,
    ) and expected_message in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a user's page"]


def test_explore_rejects_store_without_embedded_rows(topic_store, topic_rows, tmp_path):
    missing_rows = topic_rows[:5].assign(**dict.fromkeys(topic_rows.columns[:4], np.nan))
    with pytest.raises(PatchfoldError, match="no embedding to show"):
        topic_store.apply(missing_rows, tmp_path / "blank.zarr").explore()
