"""Labels from files and arrays."""

import numpy as np
import pandas as pd
import pytest
import zarr

from patchfold.errors import PatchfoldError
from patchfold.storage.sources import open_source

ROWS = np.arange(8.0).reshape(4, 2)


def read_labels(data, rows=ROWS):
    source = open_source(rows, labels=data)
    return source.read_metadata_columns(0, source.n_rows)[source.label_column]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ([1, 2, 1, -1], [1, 2, 1, -1]),
        ([1, None, 1, 2], [1, np.nan, 1, 2]),
        (["a", np.nan, None, "b"], ["a", "", "", "b"]),
        (np.array([b"a", b"b", b"", b"a"]), ["a", "b", "", "a"]),
        (pd.Series(["a", None, "b", "a"], dtype="category"), ["a", "", "b", "a"]),
        (pd.Series([1, None, 3, 4], dtype="Int64"), [1, np.nan, 3, 4]),
        (np.arange(4).reshape(4, 1), [0, 1, 2, 3]),
    ],
)
def test_arrays_may_be_partly_labeled(data, expected):
    np.testing.assert_equal(read_labels(data).tolist(), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\nb\n\na\n", ["a", "b", "", "a"]),
        ("\ufeffkind\r\na\r\nb\r\nb\r\na\r\n", ["a", "b", "b", "a"]),
        ('"";"x"\n"1";"a, b"\n"2";"c"\n"3";""\n"4";"c"\n', ["a, b", "c", "", "c"]),
        ("a\nNA\nb\na\n", ["a", "", "b", "a"]),
        ("1\n2\nNA\n1\n\n", [1, 2, np.nan, 1]),
        (",kind\n0,7\n1,8\n2,8\n3,7\n", [7, 8, 8, 7]),
    ],
)
def test_text_files(tmp_path, text, expected):
    (tmp_path / "y.csv").write_bytes(text.encode())
    np.testing.assert_equal(read_labels(tmp_path / "y.csv").tolist(), expected)


def test_binary_files_follow_the_rows_across_inputs(tmp_path):
    words = np.array(["a", "b", "c", "é"])
    np.save(tmp_path / "y.npy", words)
    zarr.create_array(tmp_path / "y.zarr", shape=4, dtype=str)[:] = words
    pd.DataFrame({"kind": words}).to_parquet(tmp_path / "y.parquet")
    for name in ("y.npy", "y.zarr", "y.parquet"):
        source = open_source([ROWS[:1], ROWS[1:]], labels=str(tmp_path / name))
        assert source.read_metadata_columns(0, 4)["label"].tolist() == words.tolist()
        assert source.parts[1].read_metadata_columns(1, 3)["label"].tolist() == ["c", "é"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Categorical(["a", None, "b", "a"]), ["a", "", "b", "a"]),
        (["a", None, "b", "a"], ["a", "", "b", "a"]),
        (pd.array([1, None, 3, 1], "Int64"), [1, np.nan, 3, 1]),
    ],
)
def test_null_labels_in_parquet(tmp_path, column, expected):
    pd.DataFrame({"kind": column}).to_parquet(tmp_path / "y.parquet")
    np.testing.assert_equal(read_labels(tmp_path / "y.parquet").tolist(), expected)


def test_label_column_name_is_case_insensitive():
    frame = pd.DataFrame({"x": [0.5, 1.5], "kind": ["a", "b"]})
    assert read_labels("Kind", frame).tolist() == ["a", "b"]


@pytest.mark.parametrize("text", ["1\n2\n3\n", "kind\n1\n2\n3\n", "a\nb\na\nb\nb\n", "1\n2\n3\n4\n5\n"])
def test_label_file_of_wrong_length_is_refused(tmp_path, text):
    (tmp_path / "y.txt").write_text(text)
    with pytest.raises(PatchfoldError, match="do not line up"):
        read_labels(tmp_path / "y.txt")


def test_cube_labels_must_match_grid_shape():
    cube, image = np.zeros((2, 3, 5)), np.arange(6).reshape(2, 3)
    assert read_labels(image, cube).tolist() == list(range(6))
    with pytest.raises(PatchfoldError, match=r"\(3, 2\), and the input needs \(2, 3\)"):
        read_labels(image.T, cube)


def test_labels_change_the_fingerprint_and_unknown_ones_are_refused():
    assert len({open_source(ROWS, labels=y).fingerprint() for y in (None, [1, 1, 2, 2], [1, 2, 2, 2])}) == 3
    with pytest.raises(PatchfoldError, match="'kind' are neither a file nor a column"):
        read_labels("kind")
