"""The JSON Lines reader."""

import json
import pickle
import re
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from patchfold.errors import DataWarning, NoRowsError, PatchfoldError
from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.tables import text_chunks

VALUES = np.random.default_rng(0).normal(size=(60, 3)).round(3)
TIMES = np.datetime64("2027-03-01T00:00:00") + np.arange(60) * np.timedelta64(7, "h")
RECORDS = [
    {"time": str(time), "site": f"é{index % 3}", "x": x, "y": y, "z": z}
    for index, (time, (x, y, z)) in enumerate(zip(TIMES, VALUES.tolist(), strict=True))
]
LINES = [json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS]


@pytest.fixture(params=[400, 1 << 20], ids=["many chunks", "one chunk"])
def open_lines(request, tmp_path, monkeypatch):
    monkeypatch.setattr(text_chunks, "CHUNK_BYTES", request.param)

    def open_lines(lines, options=None, **keywords):
        if not isinstance(lines, bytes):
            lines = "".join(
                line if isinstance(line, str) else json.dumps(line) + "\n" for line in lines
            ).encode()
        (tmp_path / "t.jsonl").write_bytes(lines)
        return open_source(tmp_path / "t.jsonl", ReadOptions(**options or {}), **keywords)

    return open_lines


@pytest.mark.parametrize(
    "lines",
    [
        LINES,
        ["\ufeff", *(line.replace("\n", "\r\n") for line in LINES)],
        ["\n", *(line + " \n" for line in LINES)],
        [*LINES[:-1], LINES[-1].strip()],
        [RECORDS[0], *(dict(reversed(record.items())) for record in RECORDS[1:])],
    ],
    ids=["plain", "Windows", "blank lines", "no last newline", "reordered keys"],
)
def test_values_and_metadata_match_records(open_lines, lines):
    original = open_lines(lines)
    for source in (original, pickle.loads(pickle.dumps(original))):
        assert (source.n_rows, source.feature_names) == (60, ("x", "y", "z"))
        np.testing.assert_array_equal(source.read(7, 60), VALUES[7:])
        metadata = source.read_metadata_columns(2, 60)
        np.testing.assert_array_equal(metadata["time"], TIMES[2:])
        assert metadata["site"][:2].tolist() == ["é2", "é0"]


@pytest.mark.parametrize(
    "name", ["t.ndjson", "t.jsonl.gz", "t.jsonl.xz", "t.jsonl.zst", "t.jsonl.1", "t.log", "t.log.1.gz"]
)
def test_file_names_and_compression(tmp_path, name):
    if name.endswith("zst"):
        (tmp_path / name).write_bytes(zstd.compress("".join(LINES).encode()))
    else:
        pd.DataFrame(RECORDS).to_json(tmp_path / name, orient="records", lines=True)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(open_source(tmp_path / name))).read(9, 60), VALUES[9:]
    )


@pytest.mark.parametrize("seed", range(4))
def test_absent_keys_nulls_and_nan_are_missing(open_lines, seed):
    rng = np.random.default_rng(seed)
    is_missing = rng.random((60, 3)) < 0.3
    is_missing[:45, 2] = True
    records = [dict(record) for record in RECORDS]
    for row_index, column_index in np.argwhere(is_missing):
        records[row_index]["xyz"[column_index]] = [None, np.nan, "NA", None][seed]
        if seed == 3:
            del records[row_index]["xyz"[column_index]]
    source = open_lines(records)
    order = [source.feature_names.index(name) for name in "xyz"]
    np.testing.assert_array_equal(source.read(0, 60)[:, order], np.where(is_missing, np.nan, VALUES))


def test_lists_are_vectors(open_lines):
    vectors = np.random.default_rng(0).integers(-9, 9, (60, 24)) / 2
    vectors[:20] = vectors[:20].round()
    rows = [vector.astype(int if index < 20 else float).tolist() for index, vector in enumerate(vectors)]
    rows[3], rows[30], vectors[[3, 30]] = None, [], np.nan
    np.testing.assert_array_equal(open_lines([{"v": row} for row in rows]).read(0, 60), vectors)
    with pytest.raises(PatchfoldError, match="23 values in line 62"):
        open_lines(["\n", *({"v": row} for row in [*rows, rows[0][1:]])]).read(0, 61)


def test_metadata_values_are_preserved(open_lines):
    extras = [{"hash": 2**64 - 1 - index, "zip": "01234", "tag": {"a": "2027-01-01"}} for index in range(60)]
    extras[59]["tag"] = {"b": 1}
    records = [record | extra for record, extra in zip(RECORDS, extras, strict=True)]
    metadata = open_lines(records, features=("x",)).read_metadata_columns(58, 60)
    assert list(map(int, metadata["hash"])) == [2**64 - 59, 2**64 - 60]
    assert metadata["zip"].tolist() == ["01234"] * 2
    assert list(map(json.loads, metadata["tag"])) == [{"a": "2027-01-01"}, {"b": 1}]


@pytest.mark.parametrize(
    "line",
    ['{"x": 1,\n', "[1, 2]\n", "{'x': 1}\n", '{"x": 1}{"x": 2}\n', '{"x": "ERR"}\n', '{"site": "\\ud800"}\n'],
)
def test_malformed_line_is_named_or_skipped(open_lines, line):
    lines = [*LINES[:50], "\n", line, *LINES[50:]]
    with pytest.raises(PatchfoldError, match=r"ine 52\b"):
        open_lines(lines).read(0, 61)
    with pytest.warns(DataWarning, match="Line 52 .* is skipped"):
        original = open_lines(lines, {"skip_malformed": True}, features=("x", "y", "z"))
    for source in (original, pickle.loads(pickle.dumps(original))):
        np.testing.assert_array_equal(source.read(0, source.n_rows), VALUES)


@pytest.mark.filterwarnings("ignore::patchfold.errors.DataWarning")
def test_log_cut_at_any_byte_yields_complete_rows(open_lines):
    data = "".join(LINES[:2]).encode()
    for size in range(1, len(data) + 1):
        if row_count := data[:size].count(b"}"):
            source = open_lines(data[:size], features=("x", "y", "z"))
            np.testing.assert_array_equal(source.read(0, source.n_rows), VALUES[:row_count])
        else:
            with pytest.raises(NoRowsError):
                open_lines(data[:size], features=("x", "y", "z"))


def test_growing_file_is_appended_once(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text("".join(LINES[:40]) + LINES[40][:30])
    with pytest.warns(DataWarning, match="Line 41 .* unfinished"):
        store = pf.embed(path, tmp_path / "store.zarr", method="pca", workers=1)
    path.write_text("".join(LINES))
    store.append(path)
    np.testing.assert_array_equal(store["time"][:], TIMES)


def test_metadata_and_label_files(tmp_path):
    pd.DataFrame(RECORDS)[["site"]].to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    expected = [record["site"] for record in RECORDS]
    for source in (
        open_source(VALUES, ReadOptions(metadata=tmp_path / "t.jsonl"), labels="site"),
        open_source(VALUES, labels=tmp_path / "t.jsonl"),
    ):
        assert source.read_metadata_columns(0, 60)[source.label_column].tolist() == expected


def test_documented_examples(tmp_path):
    page = (Path(__file__).parents[4] / "docs/text-files.md").read_text(encoding="utf-8")
    examples = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    (tmp_path / "t.jsonl").write_text(examples["json"])
    (tmp_path / "t.csv").write_text(examples["csv"])
    np.testing.assert_array_equal(
        open_source(tmp_path / "t.jsonl").read(0, 3), [[1.5, 20], [2.25, 35], [np.nan, 28]]
    )
    source = open_source(tmp_path / "t.csv", ReadOptions(feature_dim=0))
    assert (source.feature_names, source.read(0, 3).tolist()) == (("CD3E", "MS4A1"), [[4, 0], [0, 9], [7, 1]])


def test_digit_strings_beside_numbers_are_metadata_with_warning(open_lines):
    records = [record | {"count": str(index % 7)} for index, record in enumerate(RECORDS)]
    with pytest.warns(DataWarning, match="'count' .digits stored as text.*`columns`"):
        assert open_lines(records).feature_names == ("x", "y", "z")
    source = open_lines(records, {"columns": ("x", "count")})
    np.testing.assert_array_equal(source.read(0, 60)[:, 1], np.arange(60) % 7)


def test_digit_strings_are_numbers_if_every_value_is_a_string(open_lines):
    source = open_lines([{"x": str(x), "count": str(index % 7)} for index, x in enumerate(VALUES[:, 0])])
    np.testing.assert_array_equal(source.read(0, 60), np.c_[VALUES[:, 0], np.arange(60) % 7])
