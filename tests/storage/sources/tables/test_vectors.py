"""Columns of vectors."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchfold as pf
from patchfold.storage.sources import ReadOptions, open_source

VECTORS = np.random.default_rng(0).integers(-50, 50, (60, 24)) / 4
NOTES = pd.DataFrame({"text": [f"note, {i}" for i in range(60)], "score": np.arange(60) % 7 / 2})


def test_long_vector_replaces_other_features(save_table):
    vectors = VECTORS.tolist()
    vectors[0], vectors[30] = None, []
    source = pickle.loads(pickle.dumps(open_source(save_table(NOTES.assign(vector=vectors)))))
    expected = VECTORS.copy()
    expected[[0, 30]] = np.nan
    np.testing.assert_array_equal(np.vstack(list(source.iter_blocks(0, 60, 2000))), expected)
    assert source.feature_names[:2] == ("vector[0]", "vector[1]")
    assert {
        name: values.tolist() for name, values in source.read_metadata_columns(0, 60).items()
    } == NOTES.to_dict("list")


def test_short_vector_joins_other_features(save_table):
    source = open_source(
        save_table(
            NOTES.assign(location=VECTORS[:, :2].tolist(), tags=[[1] * (2 + row % 3) for row in range(60)])
        )
    )
    assert source.feature_names == ("score", "location[0]", "location[1]")
    np.testing.assert_array_equal(source.read(0, 60), np.c_[NOTES["score"], VECTORS[:, :2]])


def test_column_of_numpy_arrays(save_table):
    source = open_source(save_table(NOTES.assign(vector=list(VECTORS.astype("f4")))))
    np.testing.assert_array_equal(source.read(5, 60), VECTORS[5:])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i8", "?"])
@pytest.mark.parametrize("form", ["list", "large list", "fixed", "tensor", "nested"])
def test_arrow_list_layouts(tmp_path, form, dtype):
    values = np.abs(VECTORS).astype(dtype)
    flat, offsets = pa.array(values.ravel()), np.arange(61) * 24
    fixed = pa.FixedSizeListArray.from_arrays(flat, 24)
    column = {
        "list": pa.ListArray.from_arrays(offsets, flat),
        "large list": pa.LargeListArray.from_arrays(offsets, flat),
        "fixed": fixed,
        "tensor": pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, (4, 6)), fixed),
        "nested": pa.ListArray.from_arrays(offsets // 6, pa.FixedSizeListArray.from_arrays(flat, 6)),
    }[form]
    pq.write_table(table := pa.table({"v": column, "n": np.arange(60) % 5}), tmp_path / "t.parquet")
    for data in (table, tmp_path / "t.parquet", table.to_pandas(types_mapper=pd.ArrowDtype)):
        source = open_source(data)
        np.testing.assert_array_equal(source.read(7, 50), values[7:50])
        assert source.dtype == (np.float64 if dtype[-1] == "8" else np.float32)


def test_ragged_list_is_refused_with_its_row_unless_kept(save_table):
    vectors = VECTORS.tolist()
    vectors[41] = vectors[41][1:]
    data = save_table(NOTES.assign(vector=vectors))
    with pytest.raises(pf.PatchfoldError, match=r"23 values in (row 42|line 43), where 24"):
        open_source(data).read(0, 60)
    assert open_source(data, ReadOptions(keep=("vector",))).feature_names == ("score",)


def test_metadata_list_keeps_its_values(save_table):
    source = open_source(
        save_table(NOTES[:3].assign(tags=[[2**60 + 1, 7], None, []])), ReadOptions(keep=("tags",))
    )
    assert source.read_metadata_columns(0, 3)["tags"].tolist() == [str([2**60 + 1, 7]), "", "[]"]


def test_python_lists_with_leading_integers_and_nulls():
    vectors = [[0] * 900] * 700 + [[0.5] * 899 + [None]]
    np.testing.assert_array_equal(
        open_source(pd.DataFrame({"v": vectors})).read(700, 701)[0, -2:], [0.5, np.nan]
    )


def test_columns_chooses_among_several(save_table):
    tags = [[1] * (2 + row % 3) for row in range(60)]
    assert open_source(save_table(NOTES.assign(tags=tags, a=VECTORS.tolist()))).n_features == 24
    data = save_table(NOTES.assign(a=VECTORS.tolist(), b=(-VECTORS[:, :20]).tolist()))
    with pytest.raises(pf.PatchfoldError, match=r"'a', 'b'.*`columns`"):
        open_source(data)
    source = open_source(data, ReadOptions(columns=("score", "B")))
    np.testing.assert_array_equal(source.read(0, 60), np.c_[NOTES["score"], -VECTORS[:, :20]])
    assert list(source.metadata_dtypes) == ["text"]


def test_append_matches_model_vector_column(save_table, tmp_path):
    frame = NOTES.assign(vector=VECTORS.tolist())
    store = pf.embed(save_table(frame), tmp_path / "map.zarr", method="pca", workers=1)
    store.append(save_table(frame[:5].assign(other=VECTORS[:5, :3].tolist(), text="again"), "more"))
    np.testing.assert_allclose(store.embedding[60:], store.embedding[:5], atol=1e-4)
    np.testing.assert_allclose(store.model.transform(frame), store.embedding[:60], atol=1e-4)
    with pytest.raises(pf.PatchfoldError, match=r"20 values .* where 24"):
        store.append(save_table(frame.assign(vector=VECTORS[:, :20].tolist()), "short"))


def test_elided_numpy_vectors_are_refused(tmp_path):
    pd.DataFrame({"n": [0.5, 1.5], "v": list(np.random.default_rng(0).random((2, 1536)))}).to_csv(
        tmp_path / "t.csv"
    )
    with pytest.raises(pf.PatchfoldError, match=r"'v' .* '\.\.\.' in line 2.*tolist"):
        open_source(tmp_path / "t.csv")
