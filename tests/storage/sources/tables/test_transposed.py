"""Features-by-samples tables."""

import pickle

import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from patchfold.storage.sources import ReadOptions, open_source
from patchfold.storage.sources.tables import transposed

COUNTS = np.random.default_rng(0).poisson(3, (40, 25))
GENES, CELLS = [f"gene_{index}" for index in range(25)], [f"cell_{index}" for index in range(40)]
FRAME = pd.DataFrame(COUNTS.T, index=GENES, columns=CELLS)
OPTIONS = ReadOptions(feature_dim=0)


@pytest.mark.parametrize("table_format", ["csv", "parquet", "jsonl", "frame"])
def test_columns_become_rows(tmp_path, monkeypatch, table_format):
    monkeypatch.setattr(transposed, "_BLOCK_BYTES", 2000)
    path = tmp_path / f"t.{table_format}"
    match table_format:
        case "csv":
            FRAME.to_csv(path)
        case "parquet":
            FRAME.to_parquet(path)
        case "jsonl":
            FRAME.reset_index(names="gene").to_json(path, orient="records", lines=True)
    original = open_source(FRAME if table_format == "frame" else path, OPTIONS)
    for source in (original, pickle.loads(pickle.dumps(original))):
        assert source.feature_names == tuple(GENES)
        np.testing.assert_array_equal(source.read(3, 40), COUNTS[3:])
        assert source.read_metadata_columns(3, 40)["index"].tolist() == CELLS[3:]


@pytest.mark.parametrize(
    ("annotations", "options", "first_names"),
    [
        ({"symbol": ["A", "A", *GENES[2:]], "chromosome": "X"}, {}, ("A", "A-1")),
        ({"GeneID": np.arange(25) * 7 % 25, "symbol": GENES}, {}, ("gene_0", "gene_1")),
        ({"wavelength": 400 + 2.5 * np.arange(25)}, {}, ("400.0", "402.5")),
        ({"gene": GENES, "Length": 900}, {"keep": ("Length",), "delimiter": "tab"}, ("gene_0", "gene_1")),
        ({}, {}, ()),
    ],
)
def test_annotation_columns_are_not_samples(tmp_path, annotations, options, first_names):
    frame = pd.concat([pd.DataFrame(annotations), FRAME.reset_index(drop=True)], axis=1)
    frame.to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    source = open_source(tmp_path / "t.tsv", ReadOptions(feature_dim=0, **options))
    assert (source.feature_names or ())[:2] == first_names
    np.testing.assert_array_equal(source.read(0, source.n_rows), COUNTS)


def test_append_matches_features_by_name(tmp_path):
    FRAME.to_csv(tmp_path / "first.csv")
    (FRAME.iloc[::-1, :5] + 1).add_prefix("new_").to_csv(tmp_path / "second.csv")
    store = pf.embed(tmp_path / "first.csv", tmp_path / "store.zarr", feature_dim=0, method="pca", workers=1)
    store.append(tmp_path / "second.csv")
    np.testing.assert_allclose(store.embedding[40:], store.model.transform(FRAME.T[:5] + 1), atol=1e-4)
    assert store["index"][39:41].tolist() == ["cell_39", "new_cell_0"]


def test_other_feature_dim_is_refused():
    with pytest.raises(pf.PatchfoldError, match="`feature_dim` of a table must be 0"):
        open_source(FRAME, ReadOptions(feature_dim="band"))


def test_last_sample_with_generated_name_is_read():
    frame = FRAME.set_axis([f"column_{number}" for number in range(1, 41)], axis=1).reset_index(drop=True)
    source = open_source(frame, OPTIONS)
    np.testing.assert_array_equal(source.read(0, source.n_rows), COUNTS)
