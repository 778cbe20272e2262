"""Chunk and shard encoding, with Zarr as the oracle."""

import numpy as np
import pytest
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from patchfold.storage.sources import open_source
from patchfold.storage.sources.arrays.zarr_codecs import (
    ShardCodec,
    decode_chunk,
    encode_chunk,
    get_fill_value,
)

VALUES = np.arange(35).reshape(7, 5)
COMPRESSORS = [ZstdCodec(), Crc32cCodec()]


@pytest.mark.parametrize("dtype", ["f4", "i2", "M8[s]", "T"])
def test_padded_chunk_is_decoded_by_zarr_and_by_decode_chunk(tmp_path, dtype):
    values = VALUES.astype(dtype)
    array = zarr.create_array(
        tmp_path, shape=(8, 6), chunks=(8, 6), dtype=values.dtype, compressors=COMPRESSORS
    )
    content = encode_chunk(values, (8, 6))
    (tmp_path / "c/0").mkdir(parents=True)
    (tmp_path / "c/0/0").write_bytes(content)
    expected = np.full((8, 6), get_fill_value(values.dtype), values.dtype)
    expected[:7, :5] = values
    np.testing.assert_array_equal(array[:], expected)
    np.testing.assert_array_equal(decode_chunk(content, values.dtype).astype(dtype), expected.ravel())


@pytest.mark.parametrize("index_location", ["start", "end"])
def test_shard_is_decoded_by_zarr_and_by_the_reader(tmp_path, index_location):
    shards = {"shape": (12, 6), "index_location": index_location}
    array = zarr.create_array(
        tmp_path,
        shape=VALUES.shape,
        dtype=VALUES.dtype,
        chunks=(4, 3),
        shards=shards,
        compressors=COMPRESSORS,
    )
    (tmp_path / "c/0").mkdir(parents=True)
    (tmp_path / "c/0/0").write_bytes(ShardCodec.from_array(array).encode_shard(VALUES))
    np.testing.assert_array_equal(array[:], VALUES)
    np.testing.assert_array_equal(open_source(array).read(0, 7), VALUES)
