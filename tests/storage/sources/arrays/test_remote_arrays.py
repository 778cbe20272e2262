"""Every format from a real S3 server and a web server, both on loopback."""

import pickle

import anndata
import dask.array as da
import fsspec
import numpy as np
import pandas as pd
import pytest
import s3fs
import scipy.sparse
import xarray as xr
import zarr
from moto.server import ThreadedMotoServer

import patchfold as pf
from patchfold.storage.sources import open_source
from tests.raster_files import write_raster
from tests.single_cell_files import write_cellranger_directory

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = np.random.default_rng(0).random((30, 3))
FILE_NAMES = ["a.npy", "a.zarr", "group.zarr", "a.zarr.zip", "a.csv.gz", "a.parquet", "a.h5ad", "a.nc"]
FILE_NAMES += ["a.tif", "cells/matrix.mtx.gz"]


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    np.save(directory / "a.npy", ROWS)
    zarr.create_array(directory / "a.zarr", data=ROWS, chunks=(8, 3))
    with zarr.storage.ZipStore(directory / "a.zarr.zip", mode="w") as store:
        zarr.create_array(store, data=ROWS)
    pd.DataFrame(ROWS, columns=list("abc")).to_csv(directory / "a.csv.gz")
    pd.DataFrame(ROWS, columns=list("abc")).to_parquet(directory / "a.parquet")
    anndata.AnnData(scipy.sparse.csr_matrix(ROWS)).write_h5ad(directory / "a.h5ad")
    cube = xr.Dataset({"light": (("y", "x", "band"), ROWS.reshape(5, 6, 3))})
    cube.to_netcdf(directory / "a.nc", engine="h5netcdf")
    cube.to_zarr(directory / "group.zarr")
    for name in ("a.tif", "a.img"):
        write_raster(directory / name, ROWS.T.reshape(3, 5, 6))
    write_cellranger_directory(directory / "cells", ROWS)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(fsspec.config.conf, "s3", {"key": "test", "secret": "test", "endpoint_url": endpoint})
        filesystem = s3fs.S3FileSystem()
        filesystem.mkdir("inputs", acl="public-read")
        filesystem.put(f"{directory}/", "inputs/", recursive=True, ACL="public-read")
        yield filesystem, endpoint
    server.stop()


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_remote_file_rows_match_original(bucket, protocol, name):
    url = f"s3://inputs/{name}" if protocol == "s3" else f"{bucket[1]}/inputs/{name}"
    source = open_source(url)
    np.testing.assert_array_equal(source.read(3, 30), ROWS[3:])
    assert source.location == url and source.fingerprint() == open_source(url).fingerprint()


def test_remote_envi_is_rejected(bucket):
    with pytest.raises(pf.PatchfoldError, match="only from a disk"):
        open_source("s3://inputs/a.hdr")


def test_remote_glob_expands_and_fingerprint_tracks_chunks(bucket):
    filesystem, _ = bucket
    filesystem.copy("inputs/a.zarr/", "inputs/b.zarr/", recursive=True)
    assert open_source("s3://inputs/?.zarr").n_rows == open_source("s3://inputs/[ab].zarr").n_rows == 60
    original_fingerprint = open_source("s3://inputs/b.zarr").fingerprint()
    filesystem.copy("inputs/b.zarr/c/0/0", "inputs/b.zarr/c/1/0")
    assert open_source("s3://inputs/b.zarr").fingerprint() != original_fingerprint


@pytest.mark.parametrize("credentials", [{"key": "own", "secret": "s3cret"}, {"anon": True}])
def test_open_array_uses_its_storage_options(bucket, monkeypatch, tmp_path, credentials):
    options = {"endpoint_url": bucket[1], **credentials}
    expected_fingerprint = open_source("s3://inputs/a.zarr").fingerprint()
    stopped_server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    stopped_server.start()
    port = stopped_server.get_host_and_port()[1]
    stopped_server.stop()
    unreachable_options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
    monkeypatch.setitem(
        fsspec.config.conf,
        "s3",
        unreachable_options
        if "key" in credentials
        else {"endpoint_url": unreachable_options["endpoint_url"]},
    )
    array = zarr.open_array("s3://inputs/a.zarr", mode="r", storage_options=options)
    source = pickle.loads(pickle.dumps(open_source(array)))
    assert (source.location, source.fingerprint()) == ("s3://inputs/a.zarr", expected_fingerprint)
    expected_embedding = pf.embed(ROWS, tmp_path / "truth.zarr", method="pca").embedding[:]
    for input_array in (array, da.from_zarr(array)):
        store = pf.embed(input_array, tmp_path / "out.zarr", method="pca", overwrite=True)
        np.testing.assert_allclose(store.embedding[:], expected_embedding, atol=1e-5)
        assert "s3cret" not in (tmp_path / "out.zarr/zarr.json").read_text()
