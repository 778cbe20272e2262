"""`Store.append` with records, Arrow readers and iterators."""

import json
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import patchfold as pf
from patchfold.errors import DataWarning, PatchfoldError, UsageError
from tests.pipeline.streaming.helpers import FEATURES, assert_appended, encode, make_readings, wait_until

FRAME = make_readings(300, 400)
TABLE = pa.Table.from_pandas(FRAME)
RECORDS = FRAME.to_dict("records")
MESSAGES = encode(FRAME, "jsonl").splitlines()


@pytest.mark.parametrize(
    ("make_input", "commit_count"),
    [
        (lambda: RECORDS, 1),
        (lambda: MESSAGES, 1),
        (lambda: iter(RECORDS), None),
        (lambda: TABLE.to_reader(10), None),
        (lambda: iter(TABLE.to_batches(25)), 4),
        (lambda: iter([RECORDS[:10], [], None, FRAME[:0], make_readings(310, 350), MESSAGES[50:]]), 3),
    ],
    ids=["records", "messages", "single records", "reader", "record batches", "mixed batches"],
)
def test_input_types_store_identical_rows(store, make_input, commit_count):
    result = store.append(make_input())
    assert (result.n_appended, result.start, result.malformed) == (100, 300, 0)
    assert commit_count in (None, result.commits)
    assert_appended(store, FRAME)
    np.testing.assert_array_equal(result.embedding, store.embedding[300:])


@pytest.mark.parametrize(
    "batch", [[], (), FRAME[:0], TABLE[:0], np.empty((0, 3)), iter([]), iter([[], None])]
)
def test_empty_batch_writes_nothing(store, batch):
    revision = store.group.attrs.revision
    result = store.append(batch)
    assert (result.n_appended, result.embedding.shape, store.group.attrs.revision) == (0, (0, 2), revision)


def test_batch_is_committed_before_the_next_is_requested(store):
    threads, stored_counts = set(), []

    class Consumer:
        def __iter__(self):
            for start in range(0, 100, 25):
                threads.add(threading.current_thread())
                yield RECORDS[start : start + 25]
                stored_counts.append(len(store))

    store.append(Consumer(), on_commit=lambda _: threads.add(threading.current_thread()))
    assert stored_counts == [325, 350, 375, 400] and threads == {threading.current_thread()}


@pytest.mark.parametrize("error_type", [ConnectionError, KeyboardInterrupt])
def test_failing_iterator_loses_no_buffered_row(store, error_type):
    def iter_records():
        yield from RECORDS
        raise error_type

    with pytest.raises(error_type):
        store.append(iter_records(), commit_seconds=1e6)
    assert_appended(store, FRAME)


@pytest.mark.parametrize("rows", [iter(TABLE.to_batches(7)), TABLE.to_batches(40), TABLE, RECORDS])
def test_commit_rows_sets_commit_size(store, rows):
    commits = []
    store.append(rows, commit_rows=30, commit_seconds=float("inf"), on_commit=commits.append)
    assert [commit.n_appended for commit in commits] == [30, 30, 30, 10]
    assert_appended(store, FRAME)


def test_rows_are_committed_while_the_iterator_blocks(store):
    def iter_batches():
        yield RECORDS[:40]
        wait_until(lambda: len(store) == 340)
        yield RECORDS[40:]

    assert store.append(iter_batches(), commit_seconds=0.01).commits == 2


def test_fast_producer_is_at_most_two_commits_ahead(store):
    committed_counts, lead_counts = [], []

    def iter_records():
        for index, record in enumerate(RECORDS):
            lead_counts.append(index - sum(committed_counts))
            yield record

    store.append(
        iter_records(), commit_rows=10, on_commit=lambda commit: committed_counts.append(commit.rows)
    )
    assert max(lead_counts) <= 20 and sum(committed_counts) == 100


@pytest.mark.filterwarnings("ignore:The new rows have no column")
def test_producer_may_reuse_its_array(store):
    values, buffer = FRAME[FEATURES].to_numpy(), np.empty((10, 3))

    def iter_batches():
        for block in np.split(values, 10):
            buffer[:] = block
            yield buffer

    result = store.append(iter_batches(), commit_seconds=1e6)
    np.testing.assert_allclose(result.embedding, store.model.transform(values), atol=1e-4)


def test_result_excludes_rows_of_concurrent_writer(store):
    def iter_batches():
        yield RECORDS[:50]
        store.append(make_readings(500, 520))
        yield RECORDS[50:]

    expected = store.model.transform(FRAME[FEATURES].to_numpy())
    np.testing.assert_allclose(store.append(iter_batches()).embedding, expected, atol=1e-4)


def test_total_keeps_the_verdict_of_a_novel_commit(store):
    shifted = FRAME.assign(flow=FRAME["flow"] + 50)
    result = store.append(iter([shifted, make_readings(400, 700)]))
    assert result.verdict == "drift" and "flow" in result.features
    assert 0.25 <= result.novel_fraction < 0.35


def test_malformed_records_hold_back_no_other(store):
    records = [*RECORDS]
    records[3] = RECORDS[3] | {"flow": "high"}
    records[10] = b'{"id": 310, "flow": '
    records[20] = RECORDS[20] | {"time": "yesterday"}
    records[30] = RECORDS[30] | {"id": "abc"}
    records[40] = 17
    with pytest.warns(DataWarning) as caught:
        result = store.append(records)
    assert result.malformed == 5
    assert sorted(warning.lineno for warning in caught) == [4, 11, 21, 31, 41]
    assert_appended(store, FRAME.drop([3, 10, 20, 30, 40]))


@pytest.mark.parametrize("convert", [pa.Table.from_pandas, pd.DataFrame], ids=["arrow", "pandas"])
def test_vector_of_wrong_length_holds_back_no_other_row(tmp_path, convert):
    vectors = np.random.default_rng(0).normal(size=(220, 6)).tolist()
    store = pf.embed(pa.table({"vector": vectors[:200]}), tmp_path / "store", method="pca")
    batch = pd.DataFrame({"vector": [[1.0, 2.0], *vectors[200:]]})
    with pytest.warns(DataWarning, match="Row 1 of the stream is left out"):
        result = store.append(iter([convert(batch)]))
    assert (result.n_appended, result.malformed) == (20, 1)
    np.testing.assert_allclose(result.embedding, store.model.transform(np.array(vectors[200:])), atol=1e-4)


@pytest.mark.parametrize("limits", [{}, {"commit_rows": 5}])
def test_batch_with_other_columns_raises(store, limits):
    with pytest.raises(PatchfoldError, match="flow"):
        store.append(iter([pa.table({"other": np.arange(50.0)})]), **limits)
    assert len(store) == 300


def test_record_list_takes_a_batch_id(store):
    records = [json.loads(message) for message in MESSAGES]
    assert [store.append(records, batch_id="a").n_appended for _ in range(2)] == [100, 0]


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        (iter([]), {"batch_id": "a"}, "`batch_id` names one commit"),
        (iter([]), {"y": [1, 2]}, "matched to rows by position"),
        (iter([]), {"commit_rows": 0}, "positive integer"),
        (iter([]), {"commit_seconds": float("nan")}, "0 or more"),
        (iter([]), {"follow": True}, "watches paths"),
        (["-", "a.csv"], {}, "read alone"),
        ("a.csv", {"commit_rows": 5}, "one atomic commit"),
        ("a.csv", {"follow": True, "commit_rows": 5}, "does not apply"),
    ],
)
def test_unsupported_combination_is_rejected(store, rows, keywords, message):
    with pytest.raises(UsageError, match=message):
        store.append(rows, **keywords)
