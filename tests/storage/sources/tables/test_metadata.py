"""A table of metadata beside an array."""

import pickle

import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from patchfold.errors import PatchfoldError
from patchfold.storage.sources import ReadOptions, open_source

ROWS = np.random.default_rng(0).random((6, 3))
METADATA = pd.DataFrame(
    {"title": [*"abc", None, "e, f", "g"], "price": [0.5, 1, 2, None, 4, 5], "kind": [*"xyx", None, *"yx"]}
)


def test_metadata_table_provides_columns_and_labels(save_table):
    source = open_source([ROWS[:2], ROWS[2:]], ReadOptions(metadata=save_table(METADATA)), labels="Kind")
    observed = pickle.loads(pickle.dumps(source)).read_metadata_columns(1, 6)
    assert (source.n_features, source.label_column) == (3, "Kind")
    assert (observed["title"].tolist(), observed["Kind"].tolist()) == (
        ["b", "c", "", "e, f", "g"],
        ["y", "x", "", "y", "x"],
    )
    np.testing.assert_array_equal(observed["price"], METADATA["price"][1:])


@pytest.mark.parametrize("columns", [["title"], ["title", "kind"]])
@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
def test_text_without_any_number(tmp_path, columns, delimiter):
    METADATA[columns].to_csv(tmp_path / "metadata.csv", index=False, sep=delimiter if columns[1:] else ",")
    observed = open_source(ROWS, ReadOptions(metadata=tmp_path / "metadata.csv")).read_metadata_columns(0, 6)
    assert {name: values.tolist() for name, values in observed.items()} == METADATA[columns].fillna(
        ""
    ).to_dict("list")


def test_metadata_changes_fingerprint():
    tables = [None, METADATA, METADATA.assign(price=1)]
    assert len({open_source(ROWS, ReadOptions(metadata=table)).fingerprint() for table in tables}) == 3


def test_metadata_must_be_table_with_matching_row_count(save_table):
    with pytest.raises(PatchfoldError, match="has 5 rows, and the input 6"):
        open_source(ROWS, ReadOptions(metadata=save_table(METADATA[1:])))
    with pytest.raises(PatchfoldError, match="not a table"):
        open_source(ROWS, ReadOptions(metadata=ROWS))


def test_multi_column_label_file_works_as_metadata(tmp_path):
    METADATA.to_csv(path := tmp_path / "metadata.csv", index=False)
    with pytest.raises(PatchfoldError, match="as `metadata`"):
        open_source(ROWS, labels=path)
    assert open_source(ROWS, ReadOptions(metadata=path), labels="kind").label_column == "kind"


def test_embed_append_and_apply_accept_metadata(tmp_path):
    rows, metadata = np.random.default_rng(1).random((60, 3)), pd.concat([METADATA] * 10, ignore_index=True)
    store = pf.embed(rows, tmp_path / "a.zarr", metadata=metadata, y="kind", method="pca", workers=1)
    other = METADATA.assign(title=[*"uvwxyz"])
    assert store.apply(ROWS, tmp_path / "b.zarr", metadata=other)["title"][:].tolist() == [*"uvwxyz"]
    store.append(ROWS, metadata=other)
    assert store["title"][59:].tolist() == [*"guvwxyz"]


def test_series_of_an_array_requires_metadata():
    with pytest.raises(PatchfoldError, match=r"`series` names the column 'kind'.*`metadata`"):
        open_source(ROWS, ReadOptions(window=2, series="kind"))
    source = open_source(ROWS, ReadOptions(window=2, series="kind", metadata=METADATA))
    assert "kind" in source.metadata_dtypes
