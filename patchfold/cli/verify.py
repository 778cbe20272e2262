from typing import Any

import click

from patchfold.cli import options
from patchfold.cli.output import output_options, print_result
from patchfold.errors import PatchfoldError


@click.command()
@click.argument("store")
@options.resource_options
@output_options
def verify(store: str, **resources: Any) -> None:
    """Check every chunk and model against its checksum.

    Lists each missing or damaged file, and then exits with status 1.
    """
    from patchfold.pipeline.execution.resources import Resources
    from patchfold.pipeline.passes.verify import verify_store as find_faults
    from patchfold.storage.store.store import StoreGroup

    group = StoreGroup.open(store, unfinished=True)
    faults = find_faults(group, Resources(**resources))
    result = {"store": str(group.location), "ok": not faults, "faults": faults}
    print_result(
        result, faults or [f"{group.location} is intact: all {group.n_rows:,} rows match their checksums."]
    )
    if faults:
        remainder_text = f", and {len(faults) - 1:,} more" if len(faults) > 1 else ""
        raise PatchfoldError(
            f"In {group.location}, {faults[0]}{remainder_text}. "
            "Run the command that made it again to recompute its rows."
        )
