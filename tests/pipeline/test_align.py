import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.linalg import orthogonal_procrustes

import patchfold as pf
from patchfold.cli import main
from patchfold.errors import DataWarning
from patchfold.storage.pairs import read_pairs
from patchfold.storage.store.store import StoreGroup
from tests.datasets import make_swiss_roll

ROWS, TRUTH = make_swiss_roll()
ORDER = np.random.default_rng(0).permutation(600)
#: The same manifold with another curvature, and with its rows permuted.
ARCH = np.column_stack([20 * np.sin(TRUTH[:, 0] / 20), 20 * np.cos(TRUTH[:, 0] / 20), TRUTH[:, 1]])[ORDER]
PAIRS = np.column_stack([ORDER, np.arange(600)])


def add_metadata_columns(frame, name):
    row_indices = np.arange(len(frame))
    return frame.assign(
        site=name, unit_id=row_indices + 1, barcode=[f"{name}-{index}" for index in row_indices]
    )


@pytest.fixture(scope="module")
def store_groups(stores):
    return [StoreGroup.open(store.path) for store in stores]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sets")
    frames = [
        pd.DataFrame(rows, columns=list("xyz")) for rows in (ROWS, np.vstack([ARCH, np.full(3, np.nan)]))
    ]
    return [
        pf.embed(
            add_metadata_columns(frame, name), directory / name, method="ltsa", scale="none", n_neighbors=10
        )
        for name, frame in zip("ab", frames, strict=True)
    ]


@pytest.mark.parametrize("method", ["procrustes", "rigid", "affine", "joint"])
def test_held_out_pairs_are_aligned(stores, tmp_path, method):
    store = pf.align(*stores, PAIRS[:60], tmp_path / "out.zarr", method=method, with_model=True)
    first, second = store.embedding[:600], store.embedding[600:1200]
    assert np.std(first[ORDER] - second) < 0.03 * first.std()
    metrics = store.info()["alignment"]
    assert metrics["pairs"] == 60 and metrics["cross_nnc"] > 0.9 and metrics["error"] < 0.05
    for version, (rows, embedded) in enumerate([(ROWS, first), (ARCH, second)]):
        np.testing.assert_allclose(store.load_model(version).transform(rows), embedded, atol=1e-3)


def test_output_holds_both_datasets_and_no_model(stores, tmp_path):
    with pytest.warns(DataWarning, match="1 pairs in which a row has no data"):
        store = pf.align(*stores, np.vstack([PAIRS, [0, 600]]), tmp_path / "out.zarr", method="rigid")
    first, second = stores[0].embedding[:][ORDER], stores[1].embedding[:600]
    rotation = orthogonal_procrustes(second - second.mean(axis=0), first - first.mean(axis=0))[0]
    np.testing.assert_allclose(
        store.embedding[600:1200], (second - second.mean(axis=0)) @ rotation + first.mean(axis=0), atol=1e-4
    )
    assert np.array_equal(store.embedding[:600], stores[0].embedding[:])
    assert store["dataset"][:].tolist() == [0] * 600 + [1] * 601
    assert store["site"][:].tolist() == ["a"] * 600 + ["b"] * 601
    assert store.status[1200] == 2 and np.isnan(store.embedding[1200]).all()
    assert store.verify() == [] and not list((tmp_path / "out.zarr").rglob("*.npz"))


def test_cross_nnc_detects_misalignment_that_nnc_misses(stores, tmp_path):
    from patchfold.landmark import embedding_alignment

    rotated = TRUTH @ [[0, 1], [-1, 0]] + 30
    metrics = embedding_alignment.cross_validate_alignment(
        embedding_alignment.LINEAR_ALIGNERS["rigid"], TRUTH, rotated, 0
    )
    assert metrics["nnc"] > 0.99 and metrics["cross_nnc"] > 0.99 and metrics["cross_nnc_before"] < 0.1
    with pytest.warns(DataWarning, match="far apart"):
        misaligned = pf.align(*stores, np.column_stack([np.arange(600)] * 2), tmp_path / "out.zarr")
    assert misaligned.info()["alignment"]["cross_nnc"] < 0.1


def test_minimum_pair_count_aligns_without_metrics(stores, tmp_path):
    assert pf.align(*stores, PAIRS[:3], tmp_path / "out.zarr").info()["alignment"]["cross_nnc"] is None


@pytest.mark.parametrize(
    "text",
    [
        "3,1\n10,2\n25,3\n",
        "left,right,remark\n3,1,sure\n10,2,\n25,3,less so\n",
        "\ufeffid;row\r\n3;1\r\n\r\n10;2\r\n25;3\r\n",
        ",a,b\n0,3,1\n1,10,2\n2,25,3\n",
        "3.0e+00 1.0e+00\n1.0e+01 2.0e+00\n2.5e+01 3.0e+00\n",
        "a\tb\t\n3\t1\t\n10\t2\t\n25\t3\t\n3\t1\t\n",
    ],
)
def test_read_pairs_accepts_common_text_formats(store_groups, tmp_path, text):
    (tmp_path / "pairs.csv").write_bytes(text.encode())
    assert read_pairs(tmp_path / "pairs.csv", store_groups).tolist() == [[3, 1], [10, 2], [25, 3]]


@pytest.mark.parametrize(
    ("text", "on"),
    [
        ("unit_id_x,Unit ID 2\n4,2\n11,3\n26,4\n", None),
        ("4,2\n11,3\n26,4\n", "unit_id"),
        ("before,after\na-3,b-1\na-10,b-2\na-25,b-3\n", None),
        ("a-3\tb-1\na-10\tb-2\na-25\tb-3\n", None),
        ("left,right\na-3,1\na-10,2\na-25,3\n", None),
        ("left,right\n4,b-1\n11,b-2\n26,b-3\n", ("unit_id", "barcode")),
        ("site_a,site_b\n3,1\n10,2\n25,3\n", "row"),
    ],
)
def test_read_pairs_resolves_id_columns(store_groups, tmp_path, text, on):
    (tmp_path / "pairs.csv").write_text(text)
    assert read_pairs(tmp_path / "pairs.csv", store_groups, on).tolist() == [[3, 1], [10, 2], [25, 3]]


def test_read_pairs_accepts_in_memory_ids_and_rejects_unknown_or_ambiguous_ids(store_groups):
    id_pairs = [("a-3", "b-1"), ("a-10", "b-2")]
    for pairs in (id_pairs, np.array(id_pairs), pd.DataFrame(id_pairs)):
        assert read_pairs(pairs, store_groups).tolist() == [[3, 1], [10, 2]]
    with pytest.raises(pf.PatchfoldError, match=r"Pair 3 .* 'a-x', and no row .* 'barcode'"):
        read_pairs([*id_pairs, ("a-x", "b-3")], store_groups)
    with pytest.raises(pf.PatchfoldError, match=r"several rows .* 'site'"):
        read_pairs([("a", "b")], store_groups)
    with pytest.raises(pf.PatchfoldError, match="Missing column 'serial'"):
        read_pairs(id_pairs, store_groups, "serial")


def test_generated_column_names_are_not_matched_as_ids(tmp_path):
    (tmp_path / "rows.csv").write_text("".join(f"{n + 1},{x},{y}\n" for n, (x, y, _) in enumerate(ROWS)))
    (tmp_path / "pairs.csv").write_text("3,1\n10,2\n25,3\n")
    store = StoreGroup.open(pf.embed(tmp_path / "rows.csv", tmp_path / "out.zarr", method="pca").path)
    assert list(store.metadata_arrays) == ["column_1"]
    assert read_pairs(tmp_path / "pairs.csv", [store, store]).tolist() == [[3, 1], [10, 2], [25, 3]]


def test_malformed_first_pair_is_not_parsed_as_header(store_groups, tmp_path):
    (tmp_path / "pairs.csv").write_text("about 3,1\n10,2\n25,3\n")
    with pytest.raises(pf.PatchfoldError, match="about 3"):
        read_pairs(tmp_path / "pairs.csv", store_groups)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (PAIRS[:2], "needs 3 pairs"),
        ([[0, 1], [600, 2], [5, 5]], "Pair 2 of the pairs has 600, which is no row of .*a"),
        ([[0, 1], [1, -1], [5, 5]], "from 0 to 600"),
        ([[0, 1.5], [1, 2], [5, 5]], "has 1.5"),
        (np.zeros((5, 3)), "two columns"),
        ("absent.csv", "does not exist"),
    ],
)
def test_invalid_pairs_raise(stores, tmp_path, pairs, message):
    with pytest.raises(pf.PatchfoldError, match=message):
        pf.align(*stores, pairs, tmp_path / "out.zarr")
    assert not list(tmp_path.iterdir())


def test_align_command_protects_inputs_and_existing_output(stores, tmp_path):
    np.save(tmp_path / "pairs.npy", PAIRS[:50])

    def run_align(output_path, *flags):
        paths = [store.path for store in stores]
        return CliRunner().invoke(
            main, ["align", *paths, "--pairs", str(tmp_path / "pairs.npy"), "-o", str(output_path), *flags]
        )

    assert json.loads(run_align(tmp_path / "out.zarr", "--json").stdout)["cross_nnc"] > 0.9
    assert "cross NNC" in run_align(tmp_path / "out.zarr").stdout
    assert "another run" in run_align(tmp_path / "out.zarr", "--method", "affine").stderr
    assert run_align(tmp_path / "out.zarr", "--method", "affine", "--overwrite").exit_code == 0
    assert run_align(stores[0].path, "--overwrite").exit_code == 1 and len(stores[0]) == 600
