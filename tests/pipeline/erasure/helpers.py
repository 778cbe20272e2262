"""A search of every decompressed file of a store."""

import io
import re
import zipfile

import numpy as np
from numcodecs import Zstd

from tests.pipeline.helpers import read_files


def read_decompressed_files(store_path):
    """Return the content of each file of a store by key. Each matrix is also included transposed."""
    files = read_files(store_path)
    for key, content in list(files.items()):
        if re.search(r"/c(/\d+)+$", key):
            files[key] = bytes(Zstd().decode(content[:-4]))
        elif zipfile.is_zipfile(io.BytesIO(content)):
            with np.load(io.BytesIO(files.pop(key))) as archive:
                for name, member in archive.items():
                    is_array = isinstance(member, np.ndarray)
                    files[f"{key}:{name}"] = member.tobytes() + member.T.tobytes() if is_array else member
    return files


def encode_vector(values):
    """Return the byte strings that show `values` in a file: as float32 and float64."""
    return [np.asarray(values, dtype).tobytes() for dtype in (np.float32, np.float64)]


def encode_number(value):
    """Return the byte strings that show `value` in a file: in binary, and as text of seven digits."""
    return [*encode_vector([value]), np.float64(np.float32(value)).tobytes(), f"{value:.7g}"[:-1].encode()]


def encode_text(text):
    return [text.encode(), text.encode("utf-32-le")]


def find_files_containing(store_path, patterns):
    """Return the keys of the decompressed files that contain any of the byte strings `patterns`."""
    files = read_decompressed_files(store_path)
    return sorted(key for key, content in files.items() if any(pattern in content for pattern in patterns))


def encode_scaled_rows(model, raw_rows):
    """Return the byte strings of `raw_rows` as `model` scales them, before and after its PCA step."""
    scaled_rows = [*model.scaling.apply(raw_rows).rows, *model.scaling.scale_and_impute(raw_rows)]
    return [pattern for row in scaled_rows for pattern in encode_vector(row)]
