"""The delimited text reader: dialects, malformed files and growing logs."""

import csv
import gzip
import io
import pickle
import re
import threading

import numpy as np
import pytest

from patchfold.errors import DataWarning, NoRowsError, PatchfoldError
from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.tables import delimited, text_chunks
from patchfold.storage.sources.tables.csv_records import Dialect, parse_records

VALUES = (np.random.default_rng(1).normal(size=(40, 3)) * [1, 30, 900] + [0, 0, 2000]).round(2)
TIMES = np.datetime64("2027-03-01T00:00:00") + np.arange(40) * np.timedelta64(13, "h")
HEADER = "time,site,flow,heat,load\n"
BODY = "".join(
    f"{t},s{i % 3},{a},{b},{c}\n" for i, (t, (a, b, c)) in enumerate(zip(TIMES, VALUES, strict=True))
)
CLEAN = HEADER + BODY
LINES = CLEAN.splitlines(keepends=True)
LOGGER = (
    '"TOA5","Hall","CR1000","1","OS","CPU:a","2","Table"\n' + HEADER + 'TS,,l/s,C,kW\n"","",Avg,Avg,Max\n'
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def open_text(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES_PER_COLUMN", 0)

    def open_text(text, options=None, **keywords):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_source(tmp_path / "t.csv", ReadOptions(**options or {}), **keywords)

    return open_text


def replace_line(number, line):
    return "".join([*LINES[: number - 1], line, *LINES[number:]])


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": GERMAN,
    "thousands points": re.sub(r";(\d)(\d{3},\d+)\n", r";\1.\2\n", GERMAN),
    "thousands commas": re.sub(r",(\d)(\d{3}\.\d+)\n", r',"\1,\2"\n', CLEAN),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "title": "Pump 7, hall B\n\nExported today\n" + CLEAN,
    "padded title": "Pump 7,,,,\n,,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + GERMAN,
    "remarks": "# logger 2\n" + replace_line(9, "# restarted\n" + LINES[8]),
    "empty rows": replace_line(9, "\n,,,,\n" + LINES[8]) + ",,,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + BODY.replace("\n", ",\n"),
    "repeated header": replace_line(20, HEADER + LINES[19]),
    "dashes for units": HEADER + "-,-,-,-,-\n" + BODY,
    "a rule under the header": HEADER + "----,----,----,----,----\n" + BODY,
    "units": HEADER + "UTC,name,l/s,C,kW\n" + BODY,
    "some units": HEADER + ",,l/s,,\n" + BODY,
    "a logger's four lines": LOGGER + BODY,
    "a logger that restarts": LOGGER + "".join(LINES[1:9]) + LOGGER + "".join(LINES[9:]),
    "a title as wide as the table": "TOA5,Hall,CR1000,4417,Table\n" + CLEAN,
    "one decimal comma": re.sub(r",s1,(-?\d+)\.(\d+)", r',s1,"\1,\2"', CLEAN, count=1),
    "padded and quoted": re.sub(r"[^,\n]+", r' "\g<0>" ', CLEAN),
    "dotted dates": re.sub(r"(\d{4})-(\d\d)-(\d\d)T", r"\3.\2.\1 ", CLEAN),
    "month names": re.sub(r"(\d{4})-03-(\d\d)T", r"\2 Mar \1 ", CLEAN),
    "zoned times": CLEAN.replace(":00,s", ":00Z,s"),
    "unicode minus": CLEAN.replace(",-", ",\u2212"),
}


@pytest.mark.parametrize("chunk_bytes", [700, 1 << 20])
@pytest.mark.parametrize("text", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_dialect_variant_reads_as_clean_file(open_text, monkeypatch, text, chunk_bytes):
    monkeypatch.setattr(text_chunks, "CHUNK_BYTES", chunk_bytes)
    original = open_text(text)
    for source in (original, pickle.loads(pickle.dumps(original))):
        assert (source.n_rows, source.feature_names) == (40, ("flow", "heat", "load"))
        np.testing.assert_array_equal(source.read(3, 40), VALUES[3:])
        metadata = source.read_metadata_columns(0, 38)
        assert list(metadata) == ["time", "site"] and metadata["site"][:4].tolist() == [
            "s0",
            "s1",
            "s2",
            "s0",
        ]
        np.testing.assert_array_equal(metadata["time"], TIMES[:38])


MALFORMED_FILES = {
    "stray word": (replace_line(7, "2027-03-03,s1,1.5,ERR,3\n"), "'heat' .* 'ERR' in line 7"),
    "stray word in the first row": (
        replace_line(2, "2027-03-03,s1,1.5,ERR,3\n"),
        "'heat' .* 'ERR' in line 2",
    ),
    "stray word below a short header": ("a,b\n1.5,ERR\n2,3\n4,5\n", "'b' .* 'ERR' in line 2"),
    "word in the only number of the first row": ("site,x\nhall,ERR\nhall,2.5\nyard,1\n", "'ERR' in line 2"),
    "nul": (replace_line(7, "\0\0" + LINES[6]), "Line 7 .* NUL"),
    "units in cells": (HEADER + BODY.replace("\n", " kW\n"), "'load' .* kW' in line 2"),
    "long row": (replace_line(7, "2027-03-03,s1,1,5,2,3\n"), "Line 7 .* 6 cells"),
    "bare decimal commas": (CLEAN.replace(".", ","), "names 5 columns, but the rows have 8"),
    "one bare decimal comma": ("a,b\n1,5,2\n", "names 2 columns, but the rows have 3"),
    "a name too few": ("a\tb\n7\t1.5\t2\n3\t2.5\t4\n", "names 2 columns, but the rows have 3"),
    "ambiguous comma": ('a,b\n"1,234",2\n"5,678",3\n', "'a' .* decimals or thousands"),
    "ambiguous point": ("a;b\n1.234;2\n999;3\n", "'a' .* decimals or thousands"),
    "late ambiguous comma": ("a\tb\n" + "1\t2\n" * 3000 + "1,234\t3\n", "'a' .* '1,234' in line 3002"),
    "open quote": (replace_line(7, '2027-03-03,"s1,1,2,3\n'), "quote .* line 7"),
    "total": (CLEAN + "Total,,1,2,3\n", "summary"),
    "same name twice": (CLEAN.replace("heat", "flow"), "called 'flow'"),
    "latin-1": (CLEAN.replace("s1", "sé").encode("latin-1"), "Line 3 .* UTF-8"),
    "utf-16": (CLEAN.encode("utf-16"), "UTF-8"),
    "only a header": (HEADER, "empty"),
    "only blanks": ("\n\n", "empty"),
    "only words": ("a,b\nx,y\n", "no numeric column"),
    "sensor that is off at first": (
        "a,b\n" + "1.5,off\n" * 3000 + "".join(f"2.5,{n * n % 17}.5\n" for n in range(40)),
        "'b' .* 'off' in line 2",
    ),
    "late stray word": ("a,b\n" + "1.5,2\n" * 9000 + "2.5,off\n", "'b' .* 'off' in line 9002"),
}


@pytest.mark.parametrize(("text", "message"), MALFORMED_FILES.values(), ids=MALFORMED_FILES)
def test_malformed_file_is_refused_with_cause(open_text, text, message):
    with pytest.raises(PatchfoldError, match=message):
        open_text(text)


@pytest.mark.parametrize("row", ["1,,3", "1,NA,3", "1, n/a ,3", "1,#N/A,3", "1,-,3", "1,NULL,3", "1"])
@pytest.mark.parametrize("number", [2, 7, 41])
def test_incomplete_row_has_missing_values(open_text, row, number):
    rows = open_text(replace_line(number, f"2027-03-03,s1,{row}\n")).read(0, 40)
    assert np.isnan(rows).any(axis=1).nonzero()[0].tolist() == [number - 2]
    np.testing.assert_array_equal(np.delete(rows, number - 2, 0), np.delete(VALUES, number - 2, 0))


def test_truncation_is_reported(open_text, tmp_path):
    with pytest.warns(DataWarning, match="Line 41 .*truncated"):
        assert open_text(CLEAN[:-12]).n_rows == 39
    compressed = gzip.compress(CLEAN.encode())
    (tmp_path / "t.csv.gz").write_bytes(compressed)
    np.testing.assert_array_equal(open_source(tmp_path / "t.csv.gz").read(0, 40), VALUES)
    (tmp_path / "t.csv.gz").write_bytes(compressed[:-30])
    with pytest.raises(PatchfoldError, match="truncated"):
        open_source(tmp_path / "t.csv.gz")


def test_words_are_missing_in_named_features(open_text):
    source = open_text(replace_line(7, "2027-03-03,s1,1.5,ERR,3\n"), {"columns": ("heat", "flow")})
    np.testing.assert_array_equal(source.read(5, 6), [[np.nan, 1.5]])
    assert list(source.metadata_dtypes) == ["time", "site", "load"]


def test_headerless_file_is_matched_by_position(open_text):
    np.testing.assert_array_equal(open_text(BODY).read(0, 40), VALUES)
    assert open_text(BODY).feature_names == ("column_3", "column_4", "column_5")
    np.testing.assert_array_equal(open_text(BODY, features=("flow", "heat", "load")).read(0, 40), VALUES)


@pytest.mark.parametrize(
    ("text", "names", "first_row"),
    [
        ("0,1\n1.5,2.5\n3.5,0.5\n", ("0", "1"), [1.5, 2.5]),
        (",0,1\n0,5,2\n1,3,4\n", ("0", "1"), [5, 2]),
        ("# x y\n1.5 2.5\n3 4\n", ("x", "y"), [1.5, 2.5]),
        ("1,5;2,5\n3,5;4,5\n", ("column_1", "column_2"), [1.5, 2.5]),
        ("site,2027-01-01,2027-01-02\nx,1.5,2\ny,2,3\n", ("2027-01-01", "2027-01-02"), [1.5, 2]),
        ("x\n1.5\n2.5\n", ("x",), [1.5]),
        ("name,400,410\nleaf,0.5,0.25\nsoil,0.1,0.2\n", ("400", "410"), [0.5, 0.25]),
    ],
)
def test_unusual_headers(open_text, text, names, first_row):
    source = open_text(text)
    assert (source.feature_names, source.n_rows, source.read(0, 1)[0].tolist()) == (names, 2, first_row)


@pytest.mark.parametrize("names", [("1", "2"), ("leaf", "soil")])
@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
def test_r_row_names_become_index(open_text, names, delimiter):
    source = open_text('"x" "y"\n"{}" 1.5 2\n"{}" 3.5 7\n'.format(*names).replace(" ", delimiter))
    assert (source.feature_names, source.read(0, 2).tolist()) == (("x", "y"), [[1.5, 2], [3.5, 7]])
    assert tuple(map(str, source.read_metadata_columns(0, 2)["index"])) == names


def test_metadata_values_are_preserved(open_text, monkeypatch):
    monkeypatch.setattr(text_chunks, "CHUNK_BYTES", 300)
    source = open_text(
        "id,zip,day,note,x\n" + '9007199254740993,01234,01/02/2027,"two\nlines, ""so""",1.5\n' * 30
    )
    values_by_name = {
        name: set(values.tolist()) for name, values in source.read_metadata_columns(0, 30).items()
    }
    assert values_by_name == {
        "id": {9007199254740993},
        "zip": {"01234"},
        "day": {"01/02/2027"},
        "note": {'two\nlines, "so"'},
    }


def test_missing_words_are_blanked_only_in_labels(open_text):
    metadata = open_text(
        "x,kind,region\n1.5,NA,NA\n2.5,-,EU\n0.5,Na,EU\n", labels="kind"
    ).read_metadata_columns(0, 3)
    assert (metadata["kind"].tolist(), metadata["region"][0]) == (["", "-", "Na"], "NA")


def test_text_is_parsed_once(open_text, tmp_path):
    source = open_text(CLEAN)
    (tmp_path / "t.csv").unlink()
    np.testing.assert_array_equal(source.read(0, 40), VALUES)


def test_late_decimal_commas_are_parsed(open_text):
    assert open_text("a;b\n" + "7;2\n" * 3000 + "1,5;3\n").read(3000, 3001).tolist() == [[1.5, 3]]


def test_empty_rows_and_ambiguous_dates_warn(open_text):
    with (
        pytest.warns(DataWarning, match="Line 3 .* only empty cells"),
        pytest.warns(DataWarning, match="day or month"),
    ):
        assert open_text("day,a\n01/02/2027,1.5\n,\n02/02/2027,2.5\n").n_rows == 2


@pytest.mark.parametrize("filler", ["", "NA"])
def test_late_numbers_are_features_and_late_text_is_metadata(open_text, filler):
    late = np.random.default_rng(0).integers(0, 60, 50)
    source = open_text("a,b,note\n" + f"1.5,{filler},\n" * 3000 + "".join(f"2.5,{n},seen\n" for n in late))
    assert (source.feature_names, list(source.metadata_dtypes)) == (("a", "b"), ["note"])
    np.testing.assert_array_equal(source.read(2999, 3050)[:, 1], [np.nan, *late])


def test_columns_and_keep_resolve_leading_words(open_text):
    text = "a,b\n" + "1.5,off\n" * 3000 + "".join(f"2.5,{7.25 + n * n % 41}\n" for n in range(40))
    np.testing.assert_array_equal(
        open_text(text, {"columns": ("a", "b")}).read(2999, 3001)[:, 1], [np.nan, 7.25]
    )
    assert open_text(text, {"keep": ("b",)}).feature_names == ("a",)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig"])
def test_named_encoding(open_text, monkeypatch, encoding):
    monkeypatch.setattr(text_chunks, "CHUNK_BYTES", 500)
    original = open_text(CLEAN.replace("s1", "sé").encode(encoding), {"encoding": encoding})
    for source in (original, pickle.loads(pickle.dumps(original))):
        np.testing.assert_array_equal(source.read(25, 40), VALUES[25:])
        assert source.read_metadata_columns(37, 38)["site"].tolist() == ["sé"]


@pytest.mark.parametrize(
    ("text", "options", "names", "rows"),
    [
        ("0,1\n1.5,2.5\n", {"header": 0}, ("column_1", "column_2"), [[0, 1], [1.5, 2.5]]),
        ("7,3\n1,2\n", {"header": 1}, ("7", "3"), [[1, 2]]),
        ("serial,17\n\nx,y\nm,kg\n1,2\n", {"header": 3}, ("x", "y"), [[1, 2]]),
        ("Site,Hall\nx,y\n1,2\n", {"header": 2}, ("x", "y"), [[1, 2]]),
        ("x:y\n1,5:2\n", {"delimiter": ":"}, ("x", "y"), [[1.5, 2]]),
        ("x,a\ty,b\n1,5\t2,5\n", {"delimiter": "tab"}, ("x,a", "y,b"), [[1.5, 2.5]]),
    ],
)
def test_options_resolve_ambiguous_dialect(open_text, text, options, names, rows):
    source = open_text(text, options)
    assert (source.feature_names, source.read(0, source.n_rows).tolist()) == (names, rows)


@pytest.mark.parametrize(
    "options", [{"delimiter": "ab"}, {"header": -1}, {"header": True}, {"encoding": "rot13"}]
)
def test_invalid_option_is_named(options):
    with pytest.raises(PatchfoldError, match=f"`{next(iter(options))}`"):
        ReadOptions(**options)


def test_text_option_is_refused_for_array():
    with pytest.raises(PatchfoldError, match="`header` is for delimited text"):
        open_source(VALUES, ReadOptions(header=1))


@pytest.mark.parametrize("seed", range(12))
def test_fields_match_csv_module(seed):
    rng, delimiter = np.random.default_rng(seed), ",;\t"[seed % 3]
    letters = [*'ab1é,;\t"\n', ' "', '""', ", "]
    rows = [
        ["x" + "".join(rng.choice(letters, rng.integers(5))) + "x" for _ in range(rng.integers(1, 6))]
        for _ in range(40)
    ]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(rows)
    records = parse_records(file.getvalue().encode(), Dialect(delimiter, 5), 1, "t")
    assert [list(filter(None, row.values())) for row in records.batch.to_pylist()] == rows
    assert np.diff(records.line_numbers).tolist() == [1 + "".join(row).count("\n") for row in rows[:-1]]


def test_quote_closed_by_next_row_is_refused(open_text):
    with pytest.raises(PatchfoldError, match="quote in line 3"):
        open_text('site,x\n"a",1.5\n"b,2.5\n"c",3.5\n"d",0.5\n')


def test_long_field(open_text):
    source = open_text(replace_line(5, f"2027-03-03,{'x' * 200_000},1,2,3\n"))
    assert (source.n_rows, len(source.read_metadata_columns(3, 4)["site"][0])) == (40, 200_000)


@pytest.mark.parametrize(
    ("header", "line"),
    [("n,é,x,y\n", '{n},"é, so",{x},{y}\n'), ("x;y;at\r\nm;kg;UTC\r\n", "{x};{y};2027-03-0{n} 10:00:00\r\n")],
)
def test_log_cut_at_any_byte_yields_complete_rows(open_text, header, line):
    rows = [[1.25, -2.5e-7], [3.5, 40.125], [-0.75, 6.5]]
    lines = [line.format(n=n, x=x, y=y) for n, (x, y) in enumerate(rows, 1)]
    data = (header + "".join(lines)).encode()
    for size in range(1, len(data) + 1):
        complete_count = max(0, len(re.findall(b"\r\n?|\n", data[:size])) - header.count("\n"))
        try:
            source = open_text(data[:size], features=("x", "y"))
        except NoRowsError:
            assert complete_count == 0
        else:
            assert source.n_rows == complete_count + source.last_line_unterminated
            assert source.read(0, complete_count).tolist() == rows[:complete_count]
    assert open_text(data.strip(), features=("x", "y")).read(0, 3).tolist() == rows


def test_leading_missing_rows_are_kept(open_text):
    assert open_text("site,x,y\n" + "hall,NA,NA\n" * 3, features=("x", "y")).n_rows == 3
    text = "x,y\n" + "off,off\n" * 30 + "1.5,2\n"
    assert open_text(text, {"columns": ("x", "y")}, features=("x", "y")).n_rows == 31


def test_keep_is_not_suggested_for_model_feature(open_text):
    text = replace_line(7, "2027-03-03,s1,1.5,ERR,3\n")
    with pytest.raises(PatchfoldError, match=r"with `columns` to take words as no data\.$"):
        open_text(text, features=("flow", "heat"))
    assert np.isnan(
        open_text(text, {"columns": ("flow", "heat")}, features=("flow", "heat")).read(5, 6)[0, 1]
    )


def test_as_text_preserves_field_text(open_text):
    source = open_text("Version,x\n1.10,0.5\n1.20,1.5\n", {"as_text": ("version", "site")}, features=("x",))
    assert source.read_metadata_columns(0, 2)["Version"].tolist() == ["1.10", "1.20"]


def test_single_unterminated_row(open_text):
    assert open_text("x,y\n1.5,2").read(0, 1).tolist() == open_text("1.5,2").read(0, 1).tolist() == [[1.5, 2]]
    with pytest.raises(PatchfoldError, match="Missing feature 'z'"):
        open_text("x,y\n1.5,2", features=("x", "z"))


def test_file_growth_after_opening_changes_no_row(open_text, tmp_path):
    source = open_text(CLEAN[:-5])
    assert (
        source.last_line_unterminated,
        source.last_field_truncated,
        open_text(CLEAN[:-1]).last_field_truncated,
    ) == (True, True, False)
    grown = open_text(CLEAN + BODY)
    assert source.fingerprint() != grown.fingerprint()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(source)).read(0, 40), source.read(0, 40))


def test_files_without_rows_are_skipped(tmp_path):
    for name, text in {"a": "", "b": HEADER, "c": CLEAN, "d": HEADER[:8], "e": HEADER + "2027-0"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    np.testing.assert_array_equal(open_source(tmp_path / "*.csv").read(0, 40), VALUES)
    with pytest.raises(NoRowsError, match=r"a\.csv is empty"):
        open_source(tmp_path / "[ab].csv")


def test_thread_limit_is_respected(open_text, monkeypatch):
    thread_ids = set()

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        return parse_records(*arguments)

    monkeypatch.setattr(text_chunks, "CHUNK_BYTES", 100)
    monkeypatch.setattr(delimited, "parse_records", record_thread)
    open_text(CLEAN, {"threads": 1})
    assert thread_ids == {threading.get_ident()}
    source = open_text(CLEAN, {"threads": 2})
    assert 1 <= len(thread_ids - {threading.get_ident()}) <= 2
    np.testing.assert_array_equal(source.read(0, 40), VALUES)


SPECTRA = np.random.default_rng(2).random((12, 20)).round(4)
WAVELENGTHS, CHANNELS, BANDWIDTHS = 400 + 12.5 * np.arange(20), np.arange(1, 21), 9 + np.arange(20) % 3


def format_spectra(*header_lines, spectra=SPECTRA):
    rows = [*header_lines, *([f"leaf_{index}", *row] for index, row in enumerate(spectra))]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


BAND_NAMES = ["sample", *(f"band_{channel}" for channel in CHANNELS)]


@pytest.mark.parametrize(
    "header_lines",
    [
        [BAND_NAMES, ["", *WAVELENGTHS], ["", *CHANNELS]],
        [BAND_NAMES, ["Wavelength", *WAVELENGTHS], ["Channel", *CHANNELS]],
        [BAND_NAMES, ["Wavenumber", *(1e7 / WAVELENGTHS)], ["FWHM (nm)", *BANDWIDTHS]],
        [BAND_NAMES, ["", *WAVELENGTHS], ["", *["nm"] * 20]],
        [["Wavelength", *WAVELENGTHS], ["Channel", *CHANNELS]],
    ],
)
def test_numeric_header_lines_are_skipped_with_warning(open_text, header_lines):
    with pytest.warns(DataWarning, match=f"lines up to {len(header_lines)} as header lines of numbers"):
        source = open_text(format_spectra(*header_lines))
    np.testing.assert_array_equal(source.read(0, source.n_rows), SPECTRA)


def test_explicit_header_keeps_numeric_lines_as_rows(open_text):
    with pytest.warns(DataWarning, match="Line 2 .* read as a row"):
        assert open_text(format_spectra(BAND_NAMES, ["", *WAVELENGTHS]), {"header": 1}).n_rows == 13


@pytest.mark.parametrize(
    "spectra",
    [
        SPECTRA.cumsum(axis=1),
        np.r_[1000 * SPECTRA[:1], SPECTRA[1:]],
        np.r_[np.zeros((1, 20)), SPECTRA[1:] + 50],
    ],
    ids=["cumulative", "outlier", "blank measurement"],
)
def test_unusual_first_row_is_data(open_text, spectra):
    assert open_text(format_spectra(BAND_NAMES, spectra=spectra)).n_rows == 12


@pytest.mark.parametrize(
    "format_vector",
    [
        lambda vector: str(tuple(vector.tolist())),
        lambda vector: str(list(vector)),
        lambda vector: str(tuple(vector)),
        lambda vector: str(vector[None]),
        lambda vector: f"tensor({vector.tolist()}, device='cuda:0')",
        repr,
        str,
    ],
    ids=["tuple", "NumPy scalars", "tuple of NumPy scalars", "nested", "tensor", "repr", "str"],
)
def test_vector_reprs_are_features(open_text, format_vector):
    vectors = np.random.default_rng(0).integers(-999, 999, (30, 32)).astype("f4") / 8
    source = open_text("name,v\n" + "".join(f'a,"{format_vector(vector)}"\n' for vector in vectors))
    np.testing.assert_array_equal(source.read(0, 30), vectors)


@pytest.mark.parametrize("format_vector", [str, repr])
def test_elided_vectors_are_refused(open_text, format_vector):
    vectors = np.random.default_rng(0).random((30, 1536))
    with pytest.raises(PatchfoldError, match=r"'v' .* '\.\.\.' in line 2.*tolist"):
        open_text("x,v\n" + "".join(f'{vector[0]},"{format_vector(vector)}"\n' for vector in vectors))


def test_none_is_text_in_labels_and_metadata_and_missing_among_numbers(open_text):
    source = open_text("x,fault,note\n1.5,None,None\nNone,Leak,None\n0.5,None,None\n", labels="fault")
    metadata = source.read_metadata_columns(0, 3)
    assert (metadata["fault"].tolist(), set(metadata["note"])) == (["None", "Leak", "None"], {"None"})
    np.testing.assert_array_equal(source.read(0, 3)[:, 0], [1.5, np.nan, 0.5])


def test_id_in_scientific_notation_is_metadata(open_text):
    ids = np.random.default_rng(0).integers(3 * 10**17, 9 * 10**18, 40)
    source = open_text(
        "u,specobjid\n" + "".join(f"{u},{id_:.14E}\n" for u, id_ in zip(VALUES[:, 0], ids, strict=True))
    )
    assert source.feature_names == ("u",)


@pytest.mark.parametrize(
    "line", ["2027-03-03,s1,1,5,2,3\n", '2027-03-03,"s1,1,2,3\n', "2027-03-03,s1,1,ERR,3\n"]
)
def test_skip_malformed_drops_only_that_line(open_text, line):
    with pytest.warns(DataWarning, match="ine 7 .* is skipped"):
        original = open_text(
            replace_line(7, line), {"skip_malformed": True}, features=("flow", "heat", "load")
        )
    for source in (original, pickle.loads(pickle.dumps(original))):
        np.testing.assert_array_equal(source.read(0, source.n_rows), np.delete(VALUES, 5, 0))
        np.testing.assert_array_equal(source.read_metadata_columns(0, 39)["time"], np.delete(TIMES, 5))


@pytest.mark.parametrize("ending", ["\n", ""])
@pytest.mark.parametrize(
    "footer",
    [
        "Source: plant survey 2027",
        "(40 rows)",
        "\nNotes\n1) estimated, not measured",
        '"Source: survey, 2027",,,,',
        "==========",
    ],
)
def test_footnotes_are_skipped_with_warning(open_text, footer, ending):
    with pytest.warns(DataWarning, match="Line 4[23] .* footnote"):
        original = open_text(CLEAN + footer + ending)
    for source in (original, pickle.loads(pickle.dumps(original))):
        np.testing.assert_array_equal(source.read(0, source.n_rows), VALUES)
        np.testing.assert_array_equal(source.read_metadata_columns(0, 40)["time"], TIMES)


def test_footnote_below_numeric_first_column_is_skipped(open_text):
    with pytest.warns(DataWarning, match="Line 4 .* footnote"):
        source = open_text("x;y\n1,5;2\n2,5;3\nEnde der Messung\n")
    assert source.read(0, source.n_rows).tolist() == [[1.5, 2], [2.5, 3]]


def test_named_row_without_values_is_not_a_footnote(open_text):
    source = open_text("country,x,y\nChad,1.5,2\nPeru,2.5,3\nTogo,,\n")
    assert source.read_metadata_columns(0, source.n_rows)["country"].tolist() == ["Chad", "Peru", "Togo"]


@pytest.mark.parametrize(
    "text", [CLEAN + "Total,,1,2,3\nSource: survey\n", "note,x,y\n,1.5,2\n,2.5,3\nTotal,4,5\n"]
)
def test_summary_row_is_refused_above_footnote_and_below_empty_fields(open_text, text):
    with pytest.raises(PatchfoldError, match="summary"):
        open_text(text)


def test_integer_row_equal_to_numeric_header_is_kept(open_text):
    source = open_text("0,1,2\n5,0,3\n0,1,2\n4,4,1\n", {"header": 1})
    assert source.read(0, source.n_rows).tolist() == [[5, 0, 3], [0, 1, 2], [4, 4, 1]]


@pytest.mark.parametrize(("last_field", "kind"), [("7", "i"), ("", "f"), ("7.5", "f"), ("A7", "T")])
def test_metadata_type_depends_on_every_row(open_text, monkeypatch, last_field, kind):
    monkeypatch.setattr(text_chunks, "CHUNK_BYTES", 4000)
    source = open_text("lot,x\n" + "3,1.5\n" * 3000 + f"{last_field},2.5\n", features=("x",))
    assert source.read_metadata_columns(0, 3001)["lot"].dtype.kind == kind
