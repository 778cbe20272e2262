"""Bring a Zarr export of a store up to date, and write today's snapshot and report. Concurrent appends are safe.

    15 2 * * *  python nightly_export.py /data/plant.zarr s3://bucket/exports

Only new or changed chunks are written. A failed run needs no cleanup and can be repeated.
"""

import argparse
import sys
from datetime import date

import fsspec

import patchfold as pf


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Update latest.zarr from a store, and write today's report.")
    parser.add_argument("store")
    parser.add_argument("output_directory", help="a local directory or a URL")
    parser.add_argument(
        "--format",
        default="parquet",
        choices=("parquet", "csv", "npy", "zarr.zip", "none"),
        help="of the dated snapshot",
    )
    parser.add_argument("--day", type=date.fromisoformat, default=date.today(), help="default: today")
    options = parser.parse_args(arguments)
    directory = options.output_directory.rstrip("/")
    stem = f"{directory}/{options.day}"
    snapshot = f"{stem}.{options.format}"
    try:
        store = pf.open(options.store)
        result = store.export(f"{directory}/latest.zarr", incremental=True)
        print(f"{result.output}: {result.rows:,} rows")
        filesystem, path = fsspec.url_to_fs(snapshot)
        if options.format != "none" and not filesystem.exists(path):
            result = store.export(snapshot)
            print(f"{result.output}: {result.rows:,} rows")
        print(store.report(f"{stem}.html"))
    except pf.PatchfoldError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
