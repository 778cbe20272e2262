"""Named arrays and JSON attributes in one .npz file, covered by the zip checksums. Pickles are never used."""

import json
import zipfile
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.location import Location

_ATTRIBUTES_MEMBER = "attributes.json"


class Bundle(NamedTuple):
    """Arrays by name, with JSON-serializable attributes."""

    arrays: Mapping[str, np.ndarray]
    attributes: Mapping[str, Any]


class DamagedFileError(PatchfoldError):
    """A file of the store is missing or fails its checksum."""


def make_damaged_file_error(location: Location, description: str) -> DamagedFileError:
    """Return the error for a file in `location`; `description` names the file and its fault."""
    return DamagedFileError(
        f"In {location}, {description}. Run the command that made the store again to recompute it, or restore a copy."
    )


def write_bundle(location: Location, key: str, bundle: Bundle, durable: bool = False) -> None:
    """Write `bundle` to `key` atomically, and flush it to disk if `durable`."""
    with location.open_writer(key, durable) as file:
        _write_archive(bundle, file)


def _write_archive(bundle: Bundle, file: IO[bytes]) -> None:
    """Write `bundle` as a reproducible zip file: an explicit ZipInfo has a fixed timestamp."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_ATTRIBUTES_MEMBER), dump_json(bundle.attributes))
        for name, array in bundle.arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, to_serializable_array(array), allow_pickle=False)


def dump_json(value: Any) -> str:
    """Serialize `value`, converting NumPy arrays and scalars to Python values."""
    return json.dumps(value, default=lambda array: array.tolist())


def to_serializable_array(array: np.ndarray) -> np.ndarray:
    """Convert a text array to a fixed-width dtype, because NumPy would pickle any other."""
    array = np.asarray(array)
    return np.array(array.tolist(), dtype=str) if array.dtype.kind in "OT" else array


def read_bundle(location: Location, key: str) -> Bundle:
    """Read the bundle at `key`, or raise DamagedFileError."""
    file = location.open_reader(key)
    if file is None:
        raise make_damaged_file_error(location, f"{key} is missing")
    try:
        with file, np.load(file, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
        return Bundle(arrays, json.loads(arrays.pop(_ATTRIBUTES_MEMBER)))
    except MemoryError:
        raise
    except Exception as error:  # zipfile and NumPy raise many exception types on corrupt input
        raise make_damaged_file_error(location, f"{key} is damaged") from error
