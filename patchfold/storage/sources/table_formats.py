"""Detection of Delta, Iceberg and Hudi tables, whose Parquet files also hold deleted and superseded rows."""

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress

from patchfold.errors import PatchfoldError
from patchfold.storage.fs.location import Location

#: `v2.metadata.json` from a file system catalog, or `00002-<uuid>.metadata.json` from a metastore.
_ICEBERG_METADATA_NAME = re.compile(r"(?:v(\d+)|(\d+)-[\da-f-]{36})(?:\.gz)?\.metadata\.json(?:\.gz)?")


def reject_table_formats(directories: Iterable[Location]) -> None:
    """Raise PatchfoldError if one of `directories` is the root of a Delta, Iceberg or Hudi table, or lies in one."""
    visited: set[Location] = set()
    for start in directories:
        directory: Location | None = start.resolve_symlinks()
        while directory is not None and directory not in visited:
            visited.add(directory)
            with suppress(PermissionError):  # access may be limited to a prefix
                _reject_table_root(directory)
            directory = directory.parent


def _reject_table_root(root: Location) -> None:
    """Raise with a statement that exports the current snapshot, if `root` holds a table format's metadata."""
    if (root / "_delta_log").is_directory():
        format_name, module = "a Delta", "deltalake"
        rows = f"pyarrow.RecordBatchReader.from_stream(deltalake.DeltaTable({str(root)!r}).scan())"
    elif (root / ".hoodie").is_directory():
        format_name, module = "a Hudi", "hudi"
        rows = f"hudi.HudiTable({str(root)!r}).read()"
    elif metadata_file := _find_iceberg_metadata(root / "metadata"):
        format_name, module = "an Iceberg", "pyiceberg.table"
        rows = f"{module}.StaticTable.from_metadata({str(metadata_file)!r}).scan().to_arrow_batch_reader()"
    else:
        return
    raise PatchfoldError(
        f"{root} is {format_name} table, whose Parquet files also hold deleted rows. Export its current rows to a "
        f"directory outside it, and use that as the input. In Python: import {module}, pyarrow.dataset; "
        f"pyarrow.dataset.write_dataset({rows}, 'rows', format='parquet', preserve_order=True)"
    )


def _find_iceberg_metadata(directory: Location) -> Location | None:
    """Return the Iceberg metadata file in `directory` that has the highest version, or None if there is none."""
    if not directory.is_directory():
        return None
    filesystem, path = directory.get_filesystem()
    names = map(posixpath.basename, filesystem.ls(path, detail=False))
    matches = filter(None, map(_ICEBERG_METADATA_NAME.fullmatch, names))
    latest = max(matches, key=lambda match: int(match[1] or match[2]), default=None)
    return None if latest is None else directory / latest[0]
