"""`patchfold append STORE -` and `--follow`, with real processes, pipes and signals."""

import gzip
import json
import signal

import numpy as np
import pytest
from click.testing import CliRunner

import patchfold as pf
from patchfold.cli import main
from tests.pipeline.streaming.helpers import (
    FEATURES,
    TIMEOUT_SECONDS,
    assert_appended,
    encode,
    make_readings,
    read_commit,
    start_append,
)

FRAME = make_readings(300, 400)
FORMATS = ["jsonl", "csv", "arrow"]


def run_append(store, data, *arguments):
    return CliRunner().invoke(main, ["append", store.path, "-", "--json", *arguments], input=data)


@pytest.mark.parametrize("stream_format", FORMATS)
def test_json_output_has_one_line_per_commit(store, stream_format):
    data = encode(FRAME, stream_format)
    result = run_append(store, data, "--commit-rows", "40", "--commit-seconds", "1e6")
    assert (result.exit_code, result.stderr) == (0, "")
    commits = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(commit["n_appended"], commit["total_rows"]) for commit in commits] == [
        (40, 340),
        (40, 380),
        (20, 400),
    ]
    assert_appended(store, FRAME)


@pytest.mark.parametrize("stream_format", FORMATS)
def test_replay_into_a_keyed_store_adds_only_new_rows(tmp_path, stream_format):
    store = pf.embed(make_readings(0, 300), tmp_path / "keyed", method="pca", primary_key="id")
    store.append(FRAME[:60])
    frame = make_readings(290, 401).astype({"id": "Int64"})
    frame.loc[110, "id"] = None
    commit = json.loads(run_append(store, encode(frame, stream_format), "--commit-seconds", "1e6").stdout)
    assert [commit[key] for key in ("n_appended", "updated", "skipped_rows", "malformed")] == [40, 0, 70, 1]
    assert_appended(store, FRAME)


@pytest.mark.parametrize("stream_format", FORMATS)
def test_sigterm_commits_every_complete_record(store, stream_format):
    data = encode(make_readings(300, 412), stream_format)
    cut_length = 20 if stream_format == "arrow" else 3  # within the last batch of 16 rows, or the last number
    with start_append(store, "-", "--commit-rows", 70, "--commit-seconds", 1e6) as process:
        process.stdin.write(data[:-cut_length])
        assert read_commit(process)["n_appended"] == 70
        process.send_signal(signal.SIGTERM)
        assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
        assert b"reading stopped" in process.stderr.read()
    assert_appended(store, make_readings(300, 396 if stream_format == "arrow" else 411))


def test_rows_are_committed_while_the_pipe_stays_open(store):
    lines = encode(FRAME[:3], "csv").splitlines(keepends=True)
    with start_append(store, "-", "--commit-seconds", 0.05) as process:
        process.stdin.write(lines[0])
        for index, line in enumerate(lines[1:]):
            process.stdin.write(line)
            assert read_commit(process)["total_rows"] == len(store) == 301 + index
        process.stdin.close()
        assert (process.wait(TIMEOUT_SECONDS), process.stdout.read(), process.stderr.read()) == (0, b"", b"")
    assert_appended(store, FRAME[:3])


@pytest.mark.parametrize(("stream_format", "header_count"), [("jsonl", 0), ("csv", 1)])
def test_malformed_lines_are_reported_and_hold_back_no_other(store, stream_format, header_count):
    frame = FRAME.astype({"heat": object, "id": object})
    frame.loc[30, "heat"], frame.loc[60, "id"] = "hot", "abc"
    lines = encode(frame, stream_format).splitlines(keepends=True)
    lines[header_count + 10] = b"\xff{,,,,,,,,x\n"
    result = run_append(store, b"".join(lines))
    assert result.exit_code == 0, result.output
    assert sum(json.loads(line)["malformed"] for line in result.stdout.splitlines()) == 3
    assert all(f"line {header_count + index + 1} " in result.stderr.lower() for index in (10, 30, 60))
    assert_appended(store, FRAME.drop([10, 30, 60]))


def test_store_without_feature_names_takes_numeric_columns_in_order(tmp_path):
    values = make_readings(0, 310)[FEATURES].to_numpy()
    store = pf.embed(values[:300], tmp_path / "unnamed", method="pca")
    lines = [",".join(map(str, row)) for row in values[300:]]
    assert run_append(store, "1.5,2.5\n3.5,0.5\n").exit_code == 1
    assert run_append(store, "\n".join([*lines[:5], "0.5,word,0.5", *lines[5:]])).exit_code == 0
    np.testing.assert_allclose(store.embedding[:], store.model.transform(values), atol=1e-4)


def test_concatenated_arrow_streams_are_all_read(store):
    assert run_append(store, encode(FRAME[:50], "arrow") + encode(FRAME[50:], "arrow")).exit_code == 0
    assert_appended(store, FRAME)


def test_truncated_arrow_stream_keeps_its_complete_batches(store):
    result = run_append(store, encode(FRAME, "arrow")[:-20])
    assert result.exit_code == 1 and "truncated or damaged after row 96" in result.stderr
    assert_appended(store, FRAME[:96])


@pytest.mark.parametrize(
    ("data", "arguments", "exit_code", "message"),
    [
        (b"", [], 0, ""),
        (b"id,time,flow,heat,load\n", [], 0, ""),
        (gzip.compress(b"{}"), [], 1, "compressed with gzip"),
        (b'{"other": 1}\n{\n', [], 1, "All 2 records are malformed"),
        (b"", ["--batch-id", "a"], 2, "--batch-id names one commit"),
        (b"", ["--follow", "--fail-if-novel", "5%"], 2, "--follow has no end"),
    ],
)
def test_input_without_valid_rows_changes_nothing(store, data, arguments, exit_code, message):
    result = run_append(store, data, *arguments)
    assert (result.exit_code, result.stdout, len(store)) == (exit_code, "", 300)
    assert message in result.stderr


@pytest.mark.parametrize(("limit", "exit_code"), [("10%", 3), ("50%", 0)])
def test_fail_if_novel_applies_to_all_rows_of_the_stream(store, limit, exit_code):
    frame = FRAME.assign(flow=FRAME["flow"] + 50 * (FRAME.index < 25))
    result = run_append(store, encode(frame, "arrow"), "--commit-rows", "25", "--fail-if-novel", limit)
    assert (result.exit_code, len(store)) == (exit_code, 400)


@pytest.mark.parametrize("stream_format", ["csv", "jsonl"])
def test_follow_appends_new_and_growing_files_once(store, tmp_path, stream_format):
    first_path, second_path, invalid_path = (tmp_path / f"{name}.log.{stream_format}" for name in "abc")
    data = encode(FRAME[:60], stream_format)
    cut_index = len(encode(FRAME[:31], stream_format)) - 3
    with start_append(
        store, tmp_path / f"*.log.{stream_format}", "--follow", "--commit-seconds", 0.05
    ) as process:
        first_path.write_bytes(data[:cut_index])
        assert read_commit(process)["n_appended"] == 30
        invalid_path.write_bytes(encode(FRAME[["id"]].assign(other=0.5), stream_format))
        first_warning = next(line for line in process.stderr if not line.startswith(b"Compiling kernels"))
        assert invalid_path.name.encode() in first_warning
        with first_path.open("ab") as file:
            file.write(data[cut_index:])
        assert read_commit(process)["n_appended"] == 30
        first_path.rename(tmp_path / f"rotated.log.{stream_format}")
        second_path.write_bytes(encode(FRAME[60:], stream_format))
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGINT
    assert_appended(store, FRAME)


def test_follow_leaves_out_row_without_key_and_refit_reads_the_others(tmp_path):
    make_readings(0, 300).to_csv(tmp_path / "first.csv", index=False)
    store = pf.embed(tmp_path / "first.csv", tmp_path / "keyed", method="pca", primary_key="id")
    frame = FRAME.astype({"id": "Int64", "flow": object})
    frame.iloc[5, frame.columns.get_loc("id")], frame.iloc[9, frame.columns.get_loc("flow")] = None, "word"
    frame.to_csv(tmp_path / "log.csv", index=False)
    with start_append(store, tmp_path / "log.csv", "--follow") as process:
        assert read_commit(process)["n_appended"] == 98
        process.send_signal(signal.SIGINT)
        assert b"missing value in the primary key" in process.stderr.read()
    with pytest.warns(pf.DataWarning) as recorded_warnings:
        store.update(refit=True, output=tmp_path / "refitted")
    assert not any("interpolated" in str(warning.message) for warning in recorded_warnings)
