"""Incremental parsing of piped text."""

import json

import numpy as np
import pytest

from patchfold.errors import PatchfoldError
from patchfold.storage.sources import ReadOptions
from patchfold.storage.sources.tables import record_parser
from patchfold.storage.sources.tables.record_parser import RecordParser

FEATURES = ("x", "y")
ROWS = [{"id": index, "note": f'é "{index}",\nb', "x": index / 4, "y": -index - 0.5} for index in range(12)]
JSON_LINES = [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in ROWS]
CSV_LINES = [
    b"id,note,x,y\r\n",
    *(f'{row["id"]},"{row["note"].replace('"', '""')}",{row["x"]},{row["y"]}\r\n'.encode() for row in ROWS),
]


def parse_stream(data, block_bytes=1 << 20, features=FEATURES, **options):
    """Return the rows and the errors of `data`, fed in blocks of `block_bytes`."""
    parser = RecordParser("standard input", ReadOptions(**options), features)
    results = [parser.feed(data[start : start + block_bytes]) for start in range(0, len(data), block_bytes)]
    results.append(parser.feed(b"", is_final=True))
    rows = [row for result in results for row in result.table.to_pylist()]
    return rows, [error for result in results for error in result.errors]


@pytest.mark.parametrize("block_bytes", [1, 7, 50, 1 << 20])
@pytest.mark.parametrize("lines", [JSON_LINES, CSV_LINES], ids=["JSON", "CSV"])
def test_rows_do_not_depend_on_block_size(lines, block_bytes):
    assert parse_stream(b"".join(lines).strip(), block_bytes) == (ROWS, [])


@pytest.mark.parametrize("block_bytes", [5, 1 << 20])
@pytest.mark.parametrize("line_index", [0, 5, 12])
@pytest.mark.parametrize(
    "line", [b'{"x": 1,', b"[1]", b'{"x": "ERR"}', b'{"x": [1]}', b'{"a": 1}', b'{"x": "\xff"}', b"oops"]
)
def test_malformed_json_record_is_reported_by_line(line, line_index, block_bytes):
    rows, errors = parse_stream(
        b"".join([*JSON_LINES[:line_index], line + b"\n", *JSON_LINES[line_index:]]), block_bytes
    )
    assert [(row["id"], row["x"]) for row in rows] == [(row["id"], row["x"]) for row in ROWS]
    assert [error.line_number for error in errors] == [line_index + 1]
    assert f"Line {line_index + 1} " in errors[0].message


@pytest.mark.parametrize("block_bytes", [5, 1 << 20])
@pytest.mark.parametrize("row_index", [1, 6])
@pytest.mark.parametrize("line", [b"a,1,2,3", b"a,1", b"a,ERR,2", b'"a,1,2', b"\xff,1,2", b"\0,1,2"])
def test_malformed_csv_record_is_reported_by_line(line, row_index, block_bytes):
    lines = [b"a,%d.5,2" % index for index in range(6)]
    data = b"\n".join([b"site,x,y", *lines[:row_index], line, *lines[row_index:]])
    rows, errors = parse_stream(data, block_bytes)
    assert [row["x"] for row in rows] == [index + 0.5 for index in range(6)]
    assert [error.line_number for error in errors] == [row_index + 2]


def test_rows_after_unclosed_quote_are_not_held_back():
    parser = RecordParser("standard input", ReadOptions(), FEATURES)
    assert len(parser.feed(b'site,x,y\na,1,2\n"b,3,4\n').table) == 1
    assert parser.feed(b"c,5,6\n").table["x"].to_pylist() == [5]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (b"1.5,2\n", {}),
        (b"Pump 7\nx;y\nm;kg\n1,5;2\n", {}),
        ("x\ty\n1.5\t2\n".encode("utf-16"), {"encoding": "utf-16"}),
        (b"\xef\xbb\xbfx y\n  1.5   2\n", {}),
    ],
)
@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
def test_dialects(data, options, block_bytes):
    assert parse_stream(data, block_bytes, **options) == ([{"x": 1.5, "y": 2}], [])


def test_absent_features_are_missing_and_vector_lengths_are_checked():
    data = b'{"v": [1, 2]}\n{"v": [1]}\n{"v": null, "x": NaN}\n{"x": 3}\n'
    rows, errors = parse_stream(data, 1, ("v[0]", "v[1]", "x"))
    np.testing.assert_array_equal(
        [[*row["v"], row["x"]] for row in rows], [[1, 2, np.nan], [np.nan] * 3, [np.nan, np.nan, 3]]
    )
    assert [error.line_number for error in errors] == [2]


def test_oversized_line_is_discarded(monkeypatch):
    monkeypatch.setattr(record_parser, "MAX_RECORD_BYTES", 200)
    rows, errors = parse_stream(JSON_LINES[0] + b"x" * 1000 + b"\n" + JSON_LINES[1] + b"?\n", 50)
    assert (rows, [error.line_number for error in errors]) == (ROWS[:2], [2, 4])


def test_header_without_features_is_refused():
    with pytest.raises(PatchfoldError, match="none of the features"):
        parse_stream(b"a,b\n1,2\n")
