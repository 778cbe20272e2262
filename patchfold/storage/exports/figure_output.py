"""Validation of the output location of a figure or an HTML page."""

import os

from patchfold.storage.exports.output_checks import reject_store_overlap
from patchfold.storage.fs.location import Location, resolve_location
from patchfold.storage.fs.staging import output_exists, reject_directory, reject_existing_output
from patchfold.storage.store.store import StoreGroup
from patchfold.visualization.markup import GENERATOR_SIGNATURE

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
PAGE_SUFFIXES = (".html", ".htm")


def resolve_figure_output(store: StoreGroup, out: str | os.PathLike[str], overwrite: bool) -> Location:
    """Return the location `out` for a figure of `store`, or raise PatchfoldError if it must not be written."""
    reject_store_overlap(store, target := resolve_location(out))
    reject_foreign_figure(target, overwrite)
    return target


def reject_foreign_figure(target: Location, overwrite: bool) -> None:
    """Raise if `target` exists and lacks patchfold's signature, unless `overwrite`. A signed figure can be redrawn."""
    reject_directory(target)
    if (
        not overwrite
        and output_exists(target)
        and GENERATOR_SIGNATURE.encode() not in (target.read("") or b"")
    ):
        reject_existing_output(target)
