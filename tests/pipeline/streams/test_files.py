"""Files that are still being written, rewritten, rotated or moved: every row is stored once."""

import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from patchfold.errors import DataWarning, StoreWarning
from patchfold.pipeline.ingest import batch_input
from tests.pipeline.helpers import assert_same_embedding, read_files, run_cli
from tests.pipeline.streams.helpers import FAST_SETTINGS, OUTER_ROWS, make_sensor_table
from tests.storage.store import test_released_formats as released

FEATURES = ["flow", "level", "heat"]
COLUMNS = {"timed": ["time", "machine_id", *FEATURES], "tagged": [*FEATURES, "tag"], "bare": FEATURES}
TABLE = make_sensor_table(0, 2000).round(dict.fromkeys(FEATURES, 4))


def write_csv(rows, name, kind="timed"):
    rows[COLUMNS[kind]].to_csv(name, index=False)


def encode_csv(rows, kind="timed"):
    return rows[COLUMNS[kind]].to_csv(index=False).encode()


def assert_stored_rows(store, rows):
    """Assert that `store` holds exactly `rows`, in order."""
    assert len(store) == len(rows)
    expected = store.model.transform(rows[FEATURES])
    np.testing.assert_allclose(store.embedding, expected, atol=1e-5)
    for name in {"time", "tag"} & set(store):
        assert pd.Series(store[name][:]).tolist() == rows[name].tolist()


@pytest.fixture
def create_store(tmp_path, monkeypatch):
    """Return a function that embeds `rows` from logs/first.csv in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()

    def create_store(kind="timed", rows=TABLE[:100]):
        write_csv(rows, "logs/first.csv", kind)
        return pf.embed("logs/*.csv", "store", method="pca")

    return create_store


@pytest.mark.parametrize("kind", COLUMNS)
def test_log_read_at_any_offset_is_stored_once(create_store, kind):
    store, text = create_store(kind), encode_csv(TABLE[100:115], kind)
    lines = text.splitlines(keepends=True)
    second = len(lines[0] + lines[1])
    for offset in [
        0,
        5,
        *range(len(lines[0]) - 1, second - 9, 4),
        *range(second - 9, second + 2),
        *range(-10, 0),
        None,
    ]:
        Path("logs/today.csv").write_bytes(text[:offset])
        store.append("logs/*.csv")
    assert_stored_rows(store, TABLE[:115])
    assert (store.verify(), store.info()["no_data_rows"]) == ([], 0)


@pytest.mark.parametrize("kind", COLUMNS)
def test_partial_copy_of_stored_file_adds_no_rows(create_store, kind):
    store, text = create_store(kind), encode_csv(TABLE[:105], kind)
    for offset in [*range(0, 130, 7), *range(len(text) - 400, len(text) + 1, 50)]:
        Path("logs/first.csv").write_bytes(text[:offset])
        with suppress(*[pf.PatchfoldError] * (kind == "bare")):
            store.append("logs/*.csv")
    assert_stored_rows(store, TABLE[:105])


def test_truncated_last_field_is_deferred(create_store):
    store, text = create_store(), encode_csv(TABLE[100:200])
    Path("logs/today.csv").write_bytes(text[: text.rindex(b",") + 3])
    assert [store.append("logs/*.csv").n_appended for _ in range(2)] == [99, 0]
    os.utime("logs/today.csv", (1, 1))  # its writer stopped long ago
    assert store.append("logs/*.csv").n_appended == 1


def test_unterminated_last_line_is_stored(create_store):
    store = create_store()
    for stop in (150, 180):
        Path("logs/today.csv").write_bytes(encode_csv(TABLE[100:stop]).rstrip())
        assert store.append("logs/*.csv").corrected == 0
        assert_stored_rows(store, TABLE[:stop])


def test_partial_line_is_corrected_within_batch(create_store):
    store, text = create_store(), encode_csv(TABLE[100:105])
    Path("logs/a.csv").write_bytes(text[:-3])
    Path("logs/b.csv").write_bytes(text)
    assert store.append("logs/*.csv").corrected == 1
    assert_stored_rows(store, TABLE[:105])


def test_partial_line_of_initial_input_is_corrected(tmp_path):
    log, text = tmp_path / "log.csv", encode_csv(TABLE[:100])
    log.write_bytes(text[: text.rindex(b".")])
    store = pf.embed(log, tmp_path / "store", method="pca")
    write_csv(TABLE[:130], log)
    result = store.append(log)
    assert (result.corrected, result.n_appended) == (1, 30)
    assert_stored_rows(store, TABLE[:130])
    store.update(refit=True, output=tmp_path / "refitted")
    assert_stored_rows(pf.open(tmp_path / "refitted"), TABLE[:130])


@pytest.mark.parametrize("kind", COLUMNS)
def test_replaced_single_line_is_not_a_correction(create_store, kind):
    store = create_store(kind)
    for row in range(100, 104):
        Path("latest.csv").write_bytes(encode_csv(TABLE[row : row + 1], kind).rstrip())
        store.append("latest.csv")
    assert_stored_rows(store, TABLE[:104])


#: A file of TABLE[100:400] as it was stored, as it is found later, and the rows that are then new.
CHANGES = {
    "grown": (TABLE[100:400], TABLE[100:450], TABLE[400:450]),
    "cut short": (TABLE[100:400], TABLE[100:300], TABLE[:0]),
    "its middle": (TABLE[100:400], TABLE[230:270], TABLE[:0]),
    "a row deleted": (TABLE[100:400], TABLE[100:450].drop(200), TABLE[400:450]),
    "rolling window": (TABLE[100:400], TABLE[150:450], TABLE[400:450]),
    "one row in common": (TABLE[100:400], TABLE[399:450], TABLE[400:450]),
    "newest first": (TABLE[100:400][::-1], TABLE[100:450][::-1], TABLE[400:450][::-1]),
    "newest first, rolling": (TABLE[100:400][::-1], TABLE[150:450][::-1], TABLE[400:450][::-1]),
    "reversed": (TABLE[100:400], TABLE[100:450][::-1], TABLE[400:450][::-1]),
    "every tenth row": (TABLE[100:400], TABLE[100:450:10], TABLE[400:450:10]),
    "backfilled": (
        TABLE[100:400].drop(range(150, 160)),
        TABLE[100:400].drop(range(170, 190)),
        TABLE[150:160],
    ),
    "joined to another": (TABLE[100:400], TABLE[:450], TABLE[400:450]),
    "other rows": (TABLE[100:400], TABLE[400:700], TABLE[400:700]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_only_new_rows_of_changed_file_are_stored(create_store, change):
    before, after, new = CHANGES[change]
    store = create_store()
    for name, rows in (("export.csv", before), ("renamed.csv", after), ("export.csv", after)):
        write_csv(rows, name)
        store.append(name)
    assert_stored_rows(store, pd.concat([TABLE[:100], before, new]))


@pytest.mark.parametrize("change", ["grown", "newest first", "joined to another", "other rows"])
def test_contained_stored_file_is_skipped_without_ids(create_store, change):
    before, after, new = CHANGES[change]
    store = create_store("bare")
    for name, rows in (("export.csv", before), ("renamed.csv", after), ("export.csv", after)):
        write_csv(rows, name, "bare")
        store.append(name)
    assert_stored_rows(store, pd.concat([TABLE[:100], before, new]))


@pytest.mark.parametrize("change", ["cut short", "a row deleted", "rolling window", "reversed", "backfilled"])
def test_partial_overlap_without_ids_is_refused(create_store, change):
    before, after, _ = CHANGES[change]
    store = create_store("bare", before)
    write_csv(after, "logs/first.csv", "bare")
    with pytest.raises(pf.PatchfoldError, match="no id or time"):
        store.append("logs/first.csv")
    assert len(store) == len(before)


def test_replaced_file_without_ids_is_stored_with_warning(create_store):
    store = create_store("bare")
    write_csv(TABLE[100:150], "logs/first.csv", "bare")
    with pytest.warns(DataWarning, match="stored as new"):
        assert store.append("logs/first.csv").n_appended == 50


def test_merge_of_many_overlapping_files_adds_only_new_rows(create_store):
    store = create_store()
    for day in range(40):
        write_csv(TABLE[90 + 10 * day : 110 + 10 * day], f"logs/day{day:02}.csv")
    assert store.append("logs/*.csv").n_appended == 400
    write_csv(TABLE[:520].sample(frac=1, random_state=0), "merged.csv")
    result = store.append("merged.csv")
    assert (result.inserted, result.skipped_rows) == (20, 500)
    assert sorted(store["time"][:]) == TABLE[:520].time.tolist()


def test_idle_rows_of_two_machines_are_stored_once_each(create_store):
    """Both machines log zeros at the same times, in files that grow, roll and are copied."""
    store, is_idle = create_store(), np.arange(300) % 100 >= 40
    for stop, first in ((150, 0), (200, 0), (300, 120)):
        for machine in (1, 2):
            rows = TABLE[100:400].copy()
            rows[FEATURES] = np.where(is_idle[:, None], 0, TABLE[400 * machine :][:300][FEATURES])
            write_csv(rows[first:stop], f"logs/machine{machine}.csv")
            store.append("logs/*.csv")
        assert len(store) == 100 + 2 * stop
    write_csv(rows[50:250], "extract.csv")
    assert store.append("extract.csv").n_appended == 0


def test_equal_idle_file_is_stored_unless_it_is_renamed(create_store):
    store, rows = create_store(), TABLE[100:200].assign(**dict.fromkeys(FEATURES, 0.0))
    for name in ("a.csv", "b.csv"):
        write_csv(rows, name)
    store.append("a.csv")
    with pytest.warns(DataWarning, match="idle machine"):
        assert store.append("b.csv").n_appended == 100
    os.rename("a.csv", "a.1.csv")
    assert store.append("a.1.csv").n_appended == 0


def test_refit_interpolates_rows_that_are_in_no_file(tmp_path):
    log = tmp_path / "log.csv"
    write_csv(TABLE[:900], log)
    store = pf.embed(log, tmp_path / "store", **FAST_SETTINGS)
    outer_rows = make_sensor_table(900, 1300, OUTER_ROWS)
    write_csv(pd.concat([TABLE[200:900].drop(500), outer_rows[:390]]), log)
    store.append(log)
    store.append(outer_rows[390:][COLUMNS["timed"]])
    with pytest.warns(DataWarning, match="211 rows are in none"):
        store.update(refit=True, output=tmp_path / "refitted")
    refitted, rows = pf.open(tmp_path / "refitted"), pd.concat([TABLE[:900], outer_rows])
    expected = store.model.transform(rows[FEATURES])
    np.testing.assert_allclose(refitted.embedding[501:1290], expected[501:1290], atol=1e-4)
    errors = np.linalg.norm(refitted.embedding[:200] - expected[:200], axis=1)
    assert errors.mean() < 0.5 * np.linalg.norm(store.embedding[:200] - expected[:200], axis=1).mean()
    assert (refitted.verify(), refitted.append(log).n_appended) == ([], 0)


def edit_row(rows, row):
    return rows.assign(flow=rows.flow + (rows.index == row))


@pytest.mark.parametrize("kind", ["timed", "bare"])
@pytest.mark.parametrize(
    "after",
    [
        edit_row(TABLE[:150], 0),
        edit_row(TABLE[:150], 41),
        edit_row(TABLE[:150], 99),
    ],
)
def test_edited_file_is_refused_without_batch_id(create_store, after, kind):
    store = create_store(kind)
    state = read_files("store")
    write_csv(after, "logs/first.csv", kind)
    with pytest.raises(pf.PatchfoldError, match=r"first\.csv was edited"):
        store.append("logs/first.csv")
    assert read_files("store") == state
    assert store.append("logs/first.csv", batch_id="corrected").n_appended == len(after)


@pytest.mark.parametrize("levels", [2, 5, 20])
def test_repeated_readings_without_ids_are_stored(create_store, levels):
    """Coarse sensors with no clock, idle for a while at both ends of each day."""
    days = np.random.default_rng(0).integers(0, levels, (12, 200, 3)) / 2
    days[:, :20] = days[:, -20:] = 0
    store = create_store("bare", pd.DataFrame(days[0], columns=FEATURES))
    for number, day in enumerate(days[1:]):
        write_csv(pd.DataFrame(day, columns=FEATURES), name := f"day{number // 2}.csv", "bare")
        assert store.append(name).n_appended == 200


def test_file_saved_with_fewer_digits_is_refused(create_store):
    store = create_store()
    write_csv(TABLE[:150].round(dict.fromkeys(FEATURES, 2)), "logs/first.csv")
    with pytest.raises(pf.PatchfoldError, match="stored ids and times with other values"):
        store.append("logs/first.csv")


def test_rewritten_metadata_is_refused(create_store):
    store = create_store("tagged")
    for rows in (
        TABLE[:100].assign(tag="checked"),
        TABLE[20:100].assign(tag="checked"),
        TABLE[:100].drop(columns="tag"),
    ):
        rows.filter(COLUMNS["tagged"]).to_csv("logs/first.csv", index=False)
        with pytest.raises(pf.PatchfoldError, match="was edited"):
            store.append("logs/first.csv")


def test_repeated_readings_at_new_times_are_stored(create_store):
    coarse = TABLE[:900].assign(
        **dict(zip(FEATURES, np.random.default_rng(0).integers(0, 6, (3, 900)) / 2, strict=True))
    )
    store = create_store(rows=coarse[:300])
    for first in (300, 600):
        write_csv(coarse[first : first + 300], "logs/first.csv")
        assert store.append("logs/first.csv").n_appended == 300


def test_text_column_is_read_verbatim(create_store):
    store, rows = create_store("tagged"), TABLE[100:200].assign(tag=["1.10"] * 50 + ["v2"] * 50)
    for stop in (5, 100):
        write_csv(rows[:stop], "logs/today.csv", "tagged")
        store.append("logs/*.csv")
    assert_stored_rows(store, pd.concat([TABLE[:100], rows]))


def test_equal_readings_with_other_ids_are_stored(create_store):
    store = create_store()
    for machine in (7, 8):
        write_csv(TABLE[100:200].assign(machine_id=machine), f"logs/machine{machine}.csv")
    assert store.append("logs/*.csv").n_appended == 200


def test_equal_names_and_times_in_other_directories_are_stored(create_store):
    store = create_store()
    for machine in (1, 2):
        Path(f"logs/{machine}").mkdir()
        readings = TABLE[100 * machine : 100 * machine + 100].set_axis(range(100))
        write_csv(TABLE[:100].assign(**readings[FEATURES]), f"logs/{machine}/first.csv")
        assert store.append("logs/**/*.csv").n_appended == 100


@pytest.mark.parametrize("seed", range(2))
def test_random_log_history_is_stored_once(create_store, seed):
    """It grows, is read in mid-line, drops its oldest rows, is rotated and is backed up, in a random order."""
    kind, rng = list(COLUMNS)[seed], np.random.default_rng(seed)
    store, first, stop = create_store(kind), 0, 100
    for step in range(16):
        event = rng.choice(["grow", "cut", "trim", "rotate", "copy"])
        if event in ("rotate", "copy"):
            write_csv(TABLE[first:stop], f"logs/old{step:02}.csv", kind)
        first = {"rotate": stop, "trim": int(rng.integers(first, stop - 1))}.get(event, first)
        stop += int(rng.integers(2, 30))
        text = encode_csv(TABLE[first:stop], kind)
        Path("logs/first.csv").write_bytes(text[: -rng.integers(1, 12)] if event == "cut" else text)
        store.append(["logs/old*.csv", "logs/first.csv"] if any(Path("logs").glob("old*")) else "logs/*.csv")
    write_csv(TABLE[first:stop], "logs/first.csv", kind)
    store.append("logs/*.csv")
    assert_stored_rows(store, TABLE[:stop])


def test_moved_directory_is_recognized(create_store):
    store = create_store()
    for day in range(1, 40):
        write_csv(TABLE[100 + 20 * (day - 1) : 100 + 20 * day], f"logs/day{day}.csv")
    store.append([f"logs/day{day}.csv" for day in range(1, 40)])
    Path("moved").mkdir()
    for name in ("logs", "store"):
        shutil.move(name, "moved")
    moved = pf.open("moved/store")
    pf.open(shutil.copytree(moved, "moved/copy")).update(refit=True, output="refitted")
    assert_stored_rows(pf.open("refitted"), TABLE[:880])
    write_csv(pd.concat([TABLE[100:120], TABLE[880:890]]), "moved/logs/day1.csv")
    moved.append("moved/logs/*.csv")
    assert_stored_rows(moved, TABLE[:890])


@pytest.mark.parametrize("rotated", ["logs/first.{}.csv", "logs/first.csv.{}"])
def test_refit_reads_rotated_logs(create_store, rotated):
    store = create_store()
    for day in (1, 2):
        os.rename("logs/first.csv", rotated.format(day))
        write_csv(TABLE[100 * day : 100 * day + 100], "logs/first.csv")
        store.append("logs/*.csv")
    store.update(refit=True, output="refitted")
    assert_stored_rows(pf.open("refitted"), TABLE[:300])
    assert pf.open("refitted").append("logs/*").n_appended == 0


def test_invalid_and_empty_files_do_not_block_valid_files(create_store):
    store = create_store()
    Path("logs/a-empty.csv").touch()
    Path("logs/b-other.csv").write_text("x,y\n1,2\n")
    write_csv(TABLE[300:310].assign(machine_id="B7"), "logs/c-text.csv")
    write_csv(TABLE[100:200], "logs/d.csv")
    result = run_cli("append", "store", "logs/*.csv", "--json")
    assert result.exit_code == 1 and "b-other.csv" in result.stderr
    assert [Path(name).name for name in json.loads(result.stdout)["refused"]] == ["b-other.csv", "c-text.csv"]
    assert_stored_rows(store, TABLE[:200])
    os.remove("logs/b-other.csv")
    write_csv(TABLE[200:210], "logs/c-text.csv")
    assert run_cli("append", "store", "logs/*.csv").exit_code == 0
    assert_stored_rows(store, TABLE[:210])


def test_batch_id_covers_timestamps(create_store):
    store, rows = create_store(), TABLE[100:110][COLUMNS["timed"]]
    assert [store.append(rows, batch_id="daily").n_appended for _ in range(2)] == [10, 0]
    with pytest.raises(pf.PatchfoldError, match="different rows"):
        store.append(rows.assign(time=rows.time + pd.Timedelta(days=1)), batch_id="daily")


def test_unchanged_files_are_not_opened(create_store, monkeypatch):
    for day in (1, 2):
        write_csv(TABLE[100 * day : 100 * day + 100], f"logs/day{day}.csv")
    time.sleep(0.05)  # a signature counts only after the timestamp resolution has passed
    store, opened, open_as_recorded = create_store(), [], batch_input.open_as_recorded
    monkeypatch.setattr(
        batch_input,
        "open_as_recorded",
        lambda *arguments: opened.extend(arguments[0]) or open_as_recorded(*arguments),
    )
    time.sleep(0.05)
    store.append("logs/*.csv")
    before = os.stat("logs/day1.csv")
    opened.clear()
    write_csv(TABLE[300:400], "logs/day1.csv")
    os.utime("logs/day1.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    result = store.append("logs/*.csv")
    assert (result.n_appended, len(result.skipped)) == (100, 2)
    assert [Path(str(file)).name for file in opened] == ["day1.csv"]


def test_index_built_in_several_runs_finds_all_rows(tmp_path):
    rows = make_sensor_table(0, 7000)[COLUMNS["timed"]]
    rows[:6000].to_parquet(tmp_path / "first.parquet")
    rows[::-1].to_parquet(tmp_path / "all.parquet", index=False)
    store = pf.embed(tmp_path / "first.parquet", tmp_path / "store", method="pca", memory="1MB")
    assert store.append(tmp_path / "all.parquet").n_appended == 1000
    assert store.verify() == []


def test_format_1_store_skips_grown_file(tmp_path):
    store = pf.open(shutil.copytree(released.FORMAT_1_PATH, tmp_path / "old.zarr"))
    name = Path(store.info()["sources"][0]["location"]).name
    first, later = (
        released.make_sensor_table(*released.SENSOR_BATCHES[0]),
        released.make_sensor_table(0, 400, 30),
    )
    pd.concat([first[50:], later]).to_csv(tmp_path / name, index=False)
    with (
        pytest.warns(StoreWarning, match="older format"),
        pytest.raises(pf.PatchfoldError, match="was edited"),
    ):
        store.append(tmp_path / name)
    pd.concat([first, later]).to_csv(tmp_path / name, index=False)
    assert_same_embedding(store.append(tmp_path / name).embedding, store.model.transform(later))


@pytest.mark.parametrize("idle_values, first_idle_count", [([1.0, 2.0, 3.0], 30), (0.0, 1), (np.nan, 1)])
def test_single_idle_row_of_second_machine_is_stored(create_store, idle_values, first_idle_count):
    store, first = create_store(), TABLE[100:200].copy()
    second = first.assign(**{name: first[name] + 1 for name in FEATURES})
    first.loc[first.index[:first_idle_count], FEATURES] = idle_values
    second.loc[second.index[0], FEATURES] = idle_values
    write_csv(first, "logs/a.csv")
    write_csv(second, "logs/b.csv")
    with pytest.warns(DataWarning, match="as an idle machine does"):
        assert store.append("logs/*.csv").n_appended == 200


def test_files_that_share_one_row_store_it_once(create_store):
    store = create_store()
    write_csv(TABLE[99:200], "logs/second.csv")
    store.append("logs/*.csv")
    assert_stored_rows(store, TABLE[:200])


@pytest.mark.parametrize("kind", ["timed", "tagged"])
def test_file_skips_rows_that_came_from_memory(tmp_path, kind):
    rows = TABLE[COLUMNS[kind]]
    store = pf.embed(rows[:100], tmp_path / "store", method="pca")
    store.append(rows[100:150])
    store.append(iter(rows[150:160].to_dict("records")), commit_rows=1)
    write_csv(rows[50:200], tmp_path / "backfill.csv", kind)
    assert store.append(tmp_path / "backfill.csv").n_appended == 40
    assert_stored_rows(store, TABLE[:200])


def test_rolling_log_continues_in_store_without_index(create_store):
    """As in formats 1 and 2, the store has only the digest of the whole file."""
    store = create_store()
    store.group.with_attributes(checkpoints=None, hash_indexes={}).publish()
    write_csv(TABLE[40:150], "logs/first.csv")
    with pytest.warns(StoreWarning, match="40 of its rows"):
        store.append("logs/first.csv")
    assert_stored_rows(store, TABLE[:150])
