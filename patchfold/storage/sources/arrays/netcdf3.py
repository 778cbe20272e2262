"""Classic NetCDF files. NetCDF 4 is read as HDF5."""

from functools import partial
from typing import Any

import numpy as np
from scipy.io import netcdf_file

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.location import Location
from patchfold.storage.sources.arrays.cf_metadata import GEOREFERENCE_KEYS
from patchfold.storage.sources.boxes import ArrayInfo, Box
from patchfold.storage.sources.cf_decoding import get_default_fill_attrs, to_python_value


class Netcdf3Array:
    """A classic NetCDF variable. The file is memory-mapped for each read, so that no pages stay resident."""

    def __init__(self, location: Location, name: str, variable: Any) -> None:
        self._location, self._name = location, name
        self.shape, self.dtype = variable.data.shape, variable.data.dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        with netcdf_file(self._location.url) as file:
            return np.array(file.variables[self._name].data[box])


def _read_variable_attrs(variable: Any) -> dict[str, Any]:
    """Return the attributes that SciPy sets on `variable`: its bytes and NumPy members, other than `data`."""
    members = {key: value for key, value in vars(variable).items() if key != "data"}
    attrs = {
        key: value for key, value in members.items() if isinstance(value, bytes | np.generic | np.ndarray)
    }
    return {key: to_python_value(value) for key, value in attrs.items()} | get_default_fill_attrs(
        variable.data.dtype
    )


def list_netcdf3_arrays(location: Location) -> dict[str, ArrayInfo]:
    """Return every variable of the local file at `location`, by name."""
    if not location.is_local:
        raise PatchfoldError(
            f"{location} is classic NetCDF, which is read only from a disk. Download it first."
        )
    with netcdf_file(location.url) as file:
        global_attrs = {
            key: to_python_value(getattr(file, key)) for key in GEOREFERENCE_KEYS if hasattr(file, key)
        }
        return {
            name: ArrayInfo(
                Netcdf3Array(location, name, variable),
                variable.dimensions,
                _read_variable_attrs(variable),
                fingerprint=partial(location.fingerprint, name),
                group_attrs=global_attrs,
            )
            for name, variable in file.variables.items()
        }
