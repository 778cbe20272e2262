"""Single-cell formats and sparse matrices."""

from typing import Any

#: The metadata column that holds the cell names.
CELL_NAMES = "obs_names"


def is_anndata_group(root: Any) -> bool:
    """Return True if the HDF5 or Zarr group `root` stores an AnnData.

    The root declares this since AnnData 0.8. In older files, `obs` and `var` are groups with an `_index` attribute,
    or record arrays. NetCDF dimensions with those names are neither.
    """
    return root.attrs.get("encoding-type") == "anndata" or all(
        name in root and ("_index" in root[name].attrs or is_record_array(root[name]))
        for name in ("obs", "var")
    )


def is_record_array(node: Any) -> bool:
    """Return True if `node` has a structured dtype, which is how AnnData stored data frames before 0.7."""
    return hasattr(node, "dtype") and node.dtype.names is not None
