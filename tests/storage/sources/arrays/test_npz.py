"""NumPy's and SciPy's .npz files."""

import pickle

import numpy as np
import pytest
import scipy.sparse

from patchfold.errors import PatchfoldError
from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.arrays import array_source as arrays

CUBE = np.random.default_rng(0).poisson(0.5, (6, 7, 5))
ROWS = CUBE.reshape(-1, 5)


@pytest.mark.parametrize("max_slab_bytes", [100, 1 << 20])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_array_and_labels_are_read(tmp_path, monkeypatch, save, order, max_slab_bytes):
    monkeypatch.setattr(arrays, "MAX_IN_MEMORY_SLAB_BYTES", max_slab_bytes)
    save(tmp_path / "a.npz", cube=CUBE.copy(order), truth=CUBE[..., 0], notes=np.array([[{}]]))
    original = open_source(tmp_path / "a.npz", labels="truth")
    for source in (original, pickle.loads(pickle.dumps(original))):
        np.testing.assert_array_equal(np.vstack(list(source.iter_blocks(3, 42, 200))), ROWS[3:])
        np.testing.assert_array_equal(source.read_metadata_columns(3, 40)["truth"], ROWS[3:40, 0])
        assert source.grid.shape == (6, 7)


def test_npz_with_several_arrays_requires_var(tmp_path):
    np.savez(tmp_path / "a.npz", train=ROWS, test=2 * ROWS, run=ROWS[:, 0])
    np.testing.assert_array_equal(
        open_source(tmp_path / "a.npz", ReadOptions(var="test")).read(0, 42), 2 * ROWS
    )
    with pytest.raises(PatchfoldError, match="`var` among 'test', 'train'"):
        open_source(tmp_path / "a.npz")


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_sparse_npz_is_read(tmp_path, layout):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(ROWS).asformat(layout))
    original = open_source(tmp_path / "a.npz")
    np.testing.assert_array_equal(original.read(5, 30), ROWS[5:30])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(original)).read(0, 42), ROWS)


def test_coo_or_truncated_npz_is_rejected(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_array(ROWS))
    with pytest.raises(PatchfoldError, match="tocsr"):
        open_source(tmp_path / "a.npz")
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-40])
    with pytest.raises(PatchfoldError, match="truncated"):
        open_source(tmp_path / "a.npz")
