"""Random histories of deliveries, replays, edits, deletes, updates and kills, compared with a dictionary."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import patchfold as pf
from patchfold.storage.store.array_layout import DELETED
from tests.pipeline.streams.fault_injection import UNINTERRUPTED_EXIT_CODE, run_with_fault
from tests.pipeline.streams.helpers import FAST_SETTINGS, INNER_ROWS

INITIAL_COUNT, KEY_COUNT = 200, 230
key_lists = st.lists(st.integers(INITIAL_COUNT - 15, KEY_COUNT - 1), min_size=2, max_size=12, unique=True)


def make_table(versions):
    """Return a row for each item of `versions`, which maps keys to the version of their values."""
    keys = np.array(list(versions))
    rows = INNER_ROWS[keys + KEY_COUNT * np.array(list(versions.values()))].round(4)
    tags = [f"{key}v{version}" for key, version in versions.items()]
    return pd.DataFrame(
        {"id": [f"key{key}" for key in keys], "tag": tags, **dict(zip("xyz", rows.T, strict=True))}
    )


class StoreMachine(RuleBasedStateMachine):
    """`versions` holds the expected version of each live key, and `row_numbers` its row."""

    def __init__(self, template, has_key):
        super().__init__()
        self.directory, self.has_key = Path(tempfile.mkdtemp(dir=template.parent)), has_key
        self.store = pf.open(shutil.copytree(template, self.directory / "store"))
        self.versions = dict.fromkeys(range(INITIAL_COUNT), 0)
        self.row_numbers, self.row_count = {key: key for key in self.versions}, INITIAL_COUNT
        self.files, self.past_rows = {}, set()

    def apply_rows(self, versions, is_file=True):
        """Apply `versions` to the dictionary, and return the numbers of inserted and updated rows."""
        inserted_count = updated_count = 0
        for key, version in versions.items():
            if key in self.versions:
                updated_count += self.versions[key] != version
                self.past_rows.add((key, self.versions[key]))
            elif is_file and (key, version) in self.past_rows:
                continue
            else:
                self.row_numbers[key], self.row_count = self.row_count, self.row_count + 1
                inserted_count += 1
            self.versions[key] = version
        return inserted_count, updated_count

    def write_file(self, versions, suffix=".csv", path=None):
        path = path or self.directory / f"{len(self.files)}{suffix}"
        table, self.files[path] = make_table(versions), versions
        table.to_csv(path, index=False) if path.suffix == ".csv" else table.to_parquet(path)
        return path

    def choose_versions(self, keys, version):
        return dict.fromkeys(keys, version if self.has_key else 0)

    @rule(keys=key_lists, version=st.integers(0, 2), suffix=st.sampled_from([".csv", ".parquet"]))
    def deliver_file(self, keys, version, suffix):
        result = self.store.append(self.write_file(versions := self.choose_versions(keys, version), suffix))
        assert (result.inserted, result.updated) == self.apply_rows(versions)
        assert result.inserted + result.updated + result.skipped_rows == len(keys)

    @precondition(lambda self: self.has_key)
    @rule(keys=key_lists, version=st.integers(0, 2))
    def deliver_frame(self, keys, version):
        result = self.store.append(make_table(versions := self.choose_versions(keys, version)))
        assert (result.inserted, result.updated) == self.apply_rows(versions, is_file=False)

    @precondition(lambda self: self.files)
    @rule(data=st.data())
    def replay_files(self, data):
        paths = data.draw(st.permutations(range(len(self.files))))
        result = self.store.append([list(self.files)[index] for index in paths])
        assert (result.inserted, result.updated) == (0, 0)

    @precondition(lambda self: self.files)
    @rule(keys=key_lists, version=st.integers(0, 2), dropped_count=st.integers(0, 1))
    def edit_last_file(self, keys, version, dropped_count):
        path, old_items = list(self.files)[-1], list(list(self.files.values())[-1].items())
        items = list((dict(old_items[dropped_count:]) | self.choose_versions(keys, version)).items())
        result = self.store.append(self.write_file(dict(items), path=path))
        replayed_count = len(old_items) if items[: len(old_items)] == old_items else 0
        assert (result.inserted, result.updated) == self.apply_rows(dict(items[replayed_count:]))

    @rule(keys=key_lists)
    def delete_rows(self, keys):
        if keys := [key for key in keys[:2] if key in self.versions]:
            if self.has_key:
                self.store.delete([f"key{key}" for key in keys])
            else:
                self.store.delete(rows=[self.row_numbers[key] for key in keys])
            self.past_rows |= {(key, self.versions.pop(key)) for key in keys}

    @rule()
    def update_model(self):
        self.store.update()

    @rule(keys=key_lists, version=st.integers(0, 2), failing_write=st.integers(1, 30))
    def kill_and_retry_delivery(self, keys, version, failing_write):
        path = self.write_file(versions := self.choose_versions(keys, version))
        if (child_pid := os.fork()) == 0:
            os._exit(run_with_fault("kill", self.directory, ["append", "store", path.name], failing_write))
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert exit_code in (-signal.SIGKILL, UNINTERRUPTED_EXIT_CODE)
        old_tags = self.list_expected_tags()
        self.apply_rows(versions)
        assert self.store["tag"][:].tolist() in (old_tags, self.list_expected_tags())
        self.store.append(path)

    def list_expected_tags(self):
        tags = {self.row_numbers[key]: f"{key}v{version}" for key, version in self.versions.items()}
        return [tags.get(row, "") for row in range(self.row_count)]

    @invariant()
    def check_rows(self):
        expected_tags = self.list_expected_tags()
        assert self.store["tag"][:].tolist() == expected_tags
        assert (self.store.status[:] == DELETED).tolist() == [not tag for tag in expected_tags]

    def teardown(self):
        assert self.store.verify() == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_key", [True, False])
def test_store_matches_dictionary(tmp_path, monkeypatch, has_key):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("patchfold.storage.store.hash_index._MIN_RUN_ENTRIES", 8)
    make_table(dict.fromkeys(range(INITIAL_COUNT), 0)).to_csv(tmp_path / "initial.csv", index=False)
    options = FAST_SETTINGS | {"primary_key": "id" if has_key else None}
    pf.embed(tmp_path / "initial.csv", tmp_path / "template", **options)
    run_state_machine_as_test(
        lambda: StoreMachine(tmp_path / "template", has_key),
        settings=settings(
            max_examples=6,
            stateful_step_count=15,
            deadline=None,
            derandomize=True,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
