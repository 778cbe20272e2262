import click

from patchfold.cli.output import format_store_info, output_options, print_result


@click.command()
@click.argument("store")
@output_options
def info(store: str) -> None:
    """Show a store's size, model and quality metrics."""
    from patchfold.storage.store.info import get_store_info
    from patchfold.storage.store.store import StoreGroup

    result = get_store_info(StoreGroup.open(store, unfinished=True))
    print_result(result, format_store_info(result, all_measures=True))
