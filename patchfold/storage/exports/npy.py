"""Export of one column to a .npy file."""

from pathlib import Path

import numpy as np

from patchfold.errors import UsageError
from patchfold.storage.exports.selection import Selection


def write_npy(selection: Selection, path: Path) -> None:
    """Write the only column of `selection` to `path`, in the store's shape."""
    name, *other_names = selection.names
    empty_column = selection.read_empty(name)
    if other_names or empty_column.dtype.kind in "TU":
        raise UsageError(
            "A .npy file holds one column, of numbers or times. Name one, or export to .parquet."
        )
    header = np.lib.format.header_data_from_array_1_0(empty_column) | {
        "shape": (*selection.shape, *empty_column.shape[1:])
    }
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(selection.map_blocks(lambda block: block[name].view(np.uint8).data))
