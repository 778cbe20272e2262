"""Format detection, and conversion instructions for unsupported formats."""

import os
import re

from patchfold.errors import NoRowsError, PatchfoldError
from patchfold.storage.fs.location import Location

_FORMAT_BY_SIGNATURE = {
    b"\x93NUMPY": "npy",
    b"\x89HDF": "hdf5",
    b"CDF\x01": "netcdf3",
    b"CDF\x02": "netcdf3",
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "geotiff"),
    b"%%MatrixMarket": "mtx",
}
_FORMAT_BY_SUFFIX = {
    **dict.fromkeys(("h5", "hdf5", "h5ad", "nc", "nc4"), "hdf5"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("tif", "tiff"), "geotiff"),
    "hdr": "envi",
    "jp2": "jpeg2000",
    "vrt": "vrt",
    "npy": "npy",
    "npz": "npz",
    "zip": "zarr",
}
#: A rotated log has a number or a date after its suffix.
_TEXT_SUFFIX_PATTERN = re.compile(
    r"\.(?:(jsonl|ndjson)|csv|tsv|tab|txt|dat|psv|log)([._-][\d._-]+)?(\.(gz|bz2|xz|zst|zip))?$",
    re.IGNORECASE,
)
_MATRIX_NAMES = ("matrix.mtx.gz", "matrix.mtx")

_PANDAS_REMEDY = "Convert it in Python: pandas.{}.to_parquet('rows.parquet')"
#: How to convert each unsupported format. IN is a placeholder for the input file.
_REMEDY_BY_SUFFIX = {
    suffix: remedy
    for suffixes, remedy in {
        "xlsx xlsm xls ods numbers": "Save the sheet as CSV.",
        "json": f"If it has one object on each line, name it *.jsonl. {_PANDAS_REMEDY.format('read_json(IN)')}",
        "orc": _PANDAS_REMEDY.format("read_orc(IN)"),
        "dta": _PANDAS_REMEDY.format("read_stata(IN)"),
        "sas7bdat xpt": _PANDAS_REMEDY.format("read_sas(IN)"),
        "db sqlite sqlite3": _PANDAS_REMEDY.format("read_sql('select * from my_table', sqlite3.connect(IN))"),
        "pkl pickle joblib": "Load it in Python, if you trust it, and give the object to patchfold.embed.",
        "pt pth safetensors": "Save the tensor in Python: numpy.save('rows.npy', tensor.detach().cpu().float())",
        "mat": "Save the matrix in MATLAB: writematrix(X, 'rows.csv')",
        "rds rda rdata h5seurat": "Save a table in R with write.csv(x, 'rows.csv'), or cells with "
        "DropletUtils::write10xCounts('cells', counts).",
        "loom": "Convert it in Python, with loompy installed: anndata.io.read_loom(IN).write_h5ad('cells.h5ad')",
        "h5mu": "Save one modality in Python: mudata.read_h5ad(IN, 'rna').write_h5ad('cells.h5ad')",
        "grib grib2 grb grb2 png jpg jpeg": "Convert it with: rio convert IN scene.tif",
        "hdf he4 h4": "If it is HDF4, convert it with The HDF Group's tool: h4toh5 IN cube.h5",
        "gz bz2 xz zst tar tgz 7z": "Unpack it first.",
    }.items()
    for suffix in suffixes.split()
}
#: HDF5 files, whose matrices would be misread as plain arrays.
_UNSUPPORTED_HDF5_SUFFIXES = ("loom", "h5seurat", "h5mu")
_DEFAULT_REMEDY = "Save it as Zarr, .npy, .csv, .jsonl, .parquet, .h5ad, GeoTIFF, NetCDF or HDF5."


def detect_format(location: Location) -> str:
    """Return the format of `location` from its magic number, or else from its suffix."""
    if location.is_zarr():
        return "zarr"
    if location.is_directory():
        if find_cellranger_matrix(location):
            return "mtx"
        raise PatchfoldError(
            f"{location} is a directory, and not a Zarr store or a Cell Ranger matrix. Name a file in it, "
            f"or several by a pattern such as '{location}/*.csv'."
        )
    if location.is_local and not os.path.isfile(location.url):
        raise PatchfoldError(
            f"{location} is a pipe or device, which cannot be read twice. Save it to a file."
        )
    with location.open() as file:
        leading_bytes = file.read(16)
    if not leading_bytes:
        raise NoRowsError(f"Nothing to read: {location} is empty. Copy or save it again.")
    if leading_bytes.startswith(b"CDF\x05"):
        raise PatchfoldError(f"{location} is NetCDF in the CDF-5 form. Convert it with: nccopy -k nc4 IN OUT")
    *_, suffix = "", *location.suffixes
    file_format = next(
        (
            file_format
            for signature, file_format in _FORMAT_BY_SIGNATURE.items()
            if leading_bytes.startswith(signature)
        ),
        None,
    )
    if file_format and suffix not in _UNSUPPORTED_HDF5_SUFFIXES:
        return file_format
    if location.suffixes[-2:] == ["mtx", "gz"]:
        return "mtx"
    if text_match := _TEXT_SUFFIX_PATTERN.search(str(location)):
        if text_match[1] or _starts_with_json_object(location):
            return "jsonl"
        return "envi" if suffix == "dat" and _has_envi_header(location) else "text"
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    if suffix not in _REMEDY_BY_SUFFIX and _has_envi_header(location):
        return "envi"
    raise PatchfoldError(
        f"The format of {location} is not one that patchfold reads. {_REMEDY_BY_SUFFIX.get(suffix, _DEFAULT_REMEDY)}"
    )


def find_cellranger_matrix(directory: Location) -> Location | None:
    """Return the matrix file in Cell Ranger's output `directory`, or None if there is none."""
    return next((directory / name for name in _MATRIX_NAMES if (directory / name).exists()), None)


def _starts_with_json_object(location: Location) -> bool:
    with location.open(decompress=True) as file:
        return bool(re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', file.read(16)))


def _has_envi_header(location: Location) -> bool:
    stems = location.url, os.path.splitext(location.url)[0]
    return any(Location(stem + suffix).exists() for stem in stems for suffix in (".hdr", ".HDR"))
