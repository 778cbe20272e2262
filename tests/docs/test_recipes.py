"""The commands of docs/recipes.md, as written there."""

import re
import shlex
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import rasterio
import scipy.sparse
import xarray as xr
import zarr
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_mutual_info_score, silhouette_score

import patchfold as pf
from tests.pipeline.helpers import run_cli
from tests.raster_files import CRS, TRANSFORM, write_raster
from tests.single_cell_files import write_cellranger_h5

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])


def make_curved_surface(n_rows, feature_count):
    """Return rows on a slightly curved 2-D manifold."""
    u, v = np.random.default_rng(0).uniform(-1, 1, (2, n_rows))
    return np.column_stack([u, v, 0.4 * u**2]) @ np.random.default_rng(1).normal(size=(3, feature_count))


@pytest.fixture
def run_recipe(tmp_path, monkeypatch):
    """Return a function that runs a recipe's commands and returns their standard output."""
    monkeypatch.chdir(tmp_path)

    def follow(title):
        stdout = ""
        for command in "".join(re.findall(r"```sh\n(.*?)```", SECTIONS[title], re.DOTALL)).splitlines():
            program, *arguments = shlex.split(command)
            result = run_cli(*arguments)
            assert (program, result.exit_code) == ("patchfold", 0), f"{command}\n{result.output}"
            stdout += result.stdout
        return stdout

    return follow


def test_recipe_sections_match_tests():
    assert list(SECTIONS) == ["Texts", "Single cells", "Sensor tables", "Scenes", "A large array"]


def test_text_recipe_recovers_topics(run_recipe):
    rng, subjects = np.random.default_rng(0), np.array(["violin", "harbour", "compiler", "glacier"])
    subject = np.r_[np.arange(600) % 3, rng.integers(0, 4, 200)]
    vectors = (rng.normal(size=(4, 32))[subject] + 0.5 * rng.normal(size=(800, 32))).astype(np.float32)
    texts = pd.DataFrame({"id": [f"t{n}" for n in range(800)], "topic": np.array(list("abcd"))[subject]})
    texts["text"] = [f"note {n} on the {word} and others" for n, word in enumerate(subjects[subject])]
    texts[:600].to_csv("titles.csv", index=False)
    np.save("vectors.npy", vectors[:600])
    texts["vector"] = list(vectors)
    texts[:600].to_parquet("texts.parquet", index=False)
    texts[600:].drop(columns="topic").to_parquet("week2.parquet", index=False)
    stdout = run_recipe("Texts")
    result = pd.read_csv("texts.csv")
    assert all(word in stdout for word in subjects[:3]) and Path("texts.html").stat().st_size > 10**5
    assert "Features: 'vector[0:32]'" in stdout
    assert result["id"].tolist() == texts["id"].tolist()
    assert adjusted_mutual_info_score(subject[:600], result["group"][:600]) > 0.9
    is_known = subject[600:] < 3
    assert (result["predicted_label"] == texts["topic"])[600:][is_known].all()
    assert np.mean(result["in_new_group"][600:] != is_known) > 0.95
    assert pf.open("vectors.zarr")["text"][:].tolist() == texts["text"][:600].tolist()


def test_single_cell_recipe_recovers_cell_types(run_recipe):
    rng, type_indices = np.random.default_rng(0), np.arange(800) % 3
    rates = np.tile(rng.gamma(0.4, 1, 300), (3, 1))
    rates[[0, 1, 2], [7, 8, 9]] = 30
    rates[:, 20:80] *= rng.gamma(1, 2, (3, 60))
    counts = rng.poisson(rates[type_indices] * rng.lognormal(0, 0.6, (800, 1)))
    genes, types = [f"G{n}" for n in range(300)], np.array(["B", "NK", "T"])[type_indices]
    write_cellranger_h5("filtered_feature_bc_matrix.h5", counts[400:], genes)
    obs = pd.DataFrame({"cell_type": types[:400]}, [f"c{n}" for n in range(400)])
    atlas = anndata.AnnData(scipy.sparse.csr_matrix(counts[:400], dtype="f4"), obs, pd.DataFrame(index=genes))
    atlas[:, ::-1].copy().write_h5ad("atlas.h5ad")
    stdout = run_recipe("Single cells")
    sample = pd.read_csv("sample.csv")
    assert "normalization counts" in stdout and all(f"G{n} " in stdout for n in (7, 8, 9))
    assert (
        sample["obs_names"][0] == "CELL0-1"
        and adjusted_mutual_info_score(type_indices[400:], sample["group"]) > 0.9
    )
    assert np.mean(pf.open("labelled.zarr")["predicted_label"][:] == types[400:]) > 0.98
    assert silhouette_score(anndata.read_h5ad("atlas.h5ad").obsm["X_patchfold"], type_indices[:400]) > 0.5
    assert Path("labelled.png").read_bytes().startswith(b"\x89PNG")


def test_sensor_recipe_preserves_metadata_and_neighbors(run_recipe):
    sensors, values = ["flow", "pressure", "level", "heat", "speed", "load"], make_curved_surface(700, 6)
    frame = pd.DataFrame(values * [1, 1000, 0.01, 10, 100, 1], columns=sensors).round(5)
    frame = frame.assign(timestamp=pd.date_range("2027-01-01", periods=700, freq="5min"), machine_id=7)
    frame["state"] = np.where(frame["flow"] > 0, "busy", "idle")
    frame.loc[::40, "heat"], frame.loc[5::50, "load"] = -999, np.nan
    Path("readings").mkdir()
    for day in (0, 1):
        header, rows = frame[300 * day : 300 * day + 300].to_csv(index=False).split("\n", 1)
        Path(f"readings/2027-01-0{day + 1}.csv").write_text(f"{header}\nl/s,Pa,m,degC,rpm,kW,,,\n{rows}")
    frame.iloc[600:, ::-1].to_csv("today.csv", index=False)
    assert "-999 in heat" in run_recipe("Sensor tables")
    result = pd.read_parquet("plant.parquet")
    for column in ("timestamp", "machine_id", "state"):
        assert result[column].tolist() == frame[column].tolist()
    assert trustworthiness(values / values.std(axis=0), pf.open("plant.zarr").embedding[:]) > 0.95
    assert "busy" in Path("plant.html").read_text(encoding="utf-8")
    assert pf.open("hydraulics.zarr").info()["feature_names"] == sensors[:3]


@pytest.mark.filterwarnings("ignore:.*size changed")
def test_raster_recipe_preserves_georeference(run_recipe):
    values = make_curved_surface(600, 8).T.reshape(8, 20, 30)
    values[:, 4, 5] = np.nan
    write_raster(Path("scene.tif"), np.nan_to_num(5000 + 1000 * values).astype(np.uint16), nodata=0)
    variables = {
        "reflectance": (("band", "y", "x"), values, {"grid_mapping": "crs"}),
        "crs": ((), 0, {"crs_wkt": rasterio.CRS.from_string(CRS).to_wkt()}),
    }
    cube = xr.Dataset(variables, {"y": np.arange(20) * -30.0, "x": np.arange(30) * 30.0})
    cube.to_netcdf(
        "cube.nc", encoding={"reflectance": {"dtype": "i2", "scale_factor": 1e-3, "_FillValue": -32768}}
    )
    run_recipe("Scenes")
    has_data = np.isfinite(values[0])
    for name, transform in (("map.tif", TRANSFORM), ("map.nc", rasterio.Affine(30, 0, -15, 0, -30, 15))):
        with rasterio.open(name) as exported:
            assert (exported.crs, exported.transform, exported.count) == (CRS, transform, 3)
            np.testing.assert_array_equal(exported.read_masks(1) > 0, has_data)
            assert trustworthiness(values[:, has_data].T, exported.read()[:, has_data].T) > 0.95
    result = xr.open_zarr("cube.zarr")
    assert dict(result.embedding.sizes) == {"y": 20, "x": 30, "component": 3}
    assert result.y.variable.equals(cube.y.variable)


def test_large_array_recipe_preserves_neighbors(run_recipe):
    rows = make_curved_surface(1500, 10)
    zarr.create_array("features.zarr", data=rows, chunks=(400, 10))
    run_recipe("A large array")
    assert trustworthiness(rows, np.load("map.npy")) > 0.9
    assert trustworthiness(rows, pf.open("nystrom.zarr").embedding[:]) > 0.9
