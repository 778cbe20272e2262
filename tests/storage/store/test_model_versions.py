import numpy as np
import pytest

from patchfold.storage.fs.location import Location, resolve_location
from patchfold.storage.store.bundles import Bundle, DamagedFileError
from patchfold.storage.store.model_versions import get_model_key, read_model, write_model


@pytest.fixture
def location(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    return resolve_location(tmp_path)


def write_versions(location, states):
    for version, state in enumerate(states):
        write_model(location, version, state, range(version))


def edit_randomly(rng, array):
    """Return `array` with rows added, replaced, deleted or reordered, or with other values or another dtype."""
    new_rows = rng.normal(size=(rng.integers(0, 5), *array.shape[1:])).astype(array.dtype)
    row_indices = rng.integers(0, len(array), len(new_rows))
    replaced = array.copy()
    replaced[row_indices] = np.nan
    variants = [
        np.concatenate([array, new_rows]),
        replaced,
        np.delete(array, row_indices, 0),
        np.insert(array, row_indices, new_rows, 0),
    ]
    return [*variants, array, array[::-1], array + 1, array.astype(rng.choice(["f4", "f8"]))][rng.integers(8)]


@pytest.mark.parametrize("seed", range(3))
def test_model_versions_round_trip_exactly(location, seed):
    rng, states = np.random.default_rng(seed), []
    arrays = {"wide": rng.normal(size=(300, 4, 5)), "narrow": rng.normal(size=300)}
    for version in range(40):
        arrays = {name: edit_randomly(rng, array) for name, array in arrays.items()}
        edge_cases = {
            "same": np.ones((500, 9)),
            "scalar": np.array(version // 3),
            "empty": np.zeros((version % 2, 0)),
        }
        edge_cases |= {"text": np.array(["a" * (version // 9)] * (version + 1))} if version % 7 else {}
        states.append(
            Bundle(
                arrays | edge_cases,
                {"kind": "model", "n": version // 2, **dict.fromkeys("ab"[: version % 3])},
            )
        )
    write_versions(location, states)
    for version, state in enumerate(states):
        assert read_model(location, version).attributes == state.attributes
        np.testing.assert_equal(dict(read_model(location, version).arrays), state.arrays)


def test_deltas_bound_storage_size_and_files_read(location, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(1000 + 100 * 20, 64))
    write_versions(location, [Bundle({"rows": rows[: 1000 + 20 * version]}, {}) for version in range(100)])
    assert sum(len(location.read(key)) for key in location.list_keys()) < 2 * rows.nbytes
    keys, open_reader = [], Location.open_reader
    monkeypatch.setattr(Location, "open_reader", lambda self, key: keys.append(key) or open_reader(self, key))
    read_model(location, 99)
    assert len(keys) == 10


def test_delta_of_extended_permutation_is_small(location):
    order = np.random.default_rng(0).permutation(20_000)
    extended_order = np.insert(order, [5, 700, 15_000], [20_000, 20_001, 20_002])
    write_versions(location, [Bundle({"order": order}, {}), Bundle({"order": extended_order}, {})])
    np.testing.assert_array_equal(read_model(location, 1).arrays["order"], extended_order)
    assert len(location.read(get_model_key(1))) < 2000


def test_missing_or_changed_delta_base_raises(location):
    rows = np.random.default_rng(0).normal(size=(100, 8))
    write_versions(location, [Bundle({"rows": rows[:90]}, {}), Bundle({"rows": rows}, {})])
    for different_rows in (rows[10:], rows[:5]):
        write_versions(location, [Bundle({"rows": different_rows}, {})])
        with pytest.raises(DamagedFileError, match="builds on"):
            read_model(location, 1)
    location.delete(get_model_key(0))
    with pytest.raises(DamagedFileError, match=r"models/0/model\.npz is missing"):
        read_model(location, 1)
