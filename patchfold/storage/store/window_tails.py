"""The last samples of each series in a store of sliding windows, committed with the windows that precede them."""

from dataclasses import fields

from patchfold.errors import PatchfoldError
from patchfold.storage.sources import ReadOptions, Source
from patchfold.storage.sources.base import TEXT_DTYPE
from patchfold.storage.sources.windows import WindowedSource, WindowTails
from patchfold.storage.store.bundles import Bundle
from patchfold.storage.store.state_files import read_state_file, write_state_file
from patchfold.storage.store.store import StoreGroup

_STATE_NAME = "window_tails"


def get_window_options(store: StoreGroup) -> ReadOptions:
    """Return the recorded `window`, `stride` and `series` of `store`, which are None if it has no windows."""
    return ReadOptions(
        **{name: store.attrs.read_options.get(name) for name in ("window", "stride", "series")}
    )


def open_appended_windows(store: StoreGroup, samples: Source) -> Source:
    """Return the windows, possibly none, that `samples` complete; or `samples` if `store` has no windows."""
    options = get_window_options(store)
    if options.window is None:
        return samples
    bundle = read_state_file(store, _STATE_NAME)
    if bundle is None:
        raise PatchfoldError(
            f"{store.location} is an export, which lacks the last samples that new windows continue. "
            "Append to the original store, or use `patchfold apply`."
        )
    arrays = bundle.arrays
    tails = WindowTails(arrays["series_ids"].astype(TEXT_DTYPE), arrays["sample_counts"], arrays["samples"])
    return WindowedSource(samples, options, tails)


def save_window_tails(store: StoreGroup, source: Source) -> StoreGroup:
    """Write the tails that follow a windowed `source`, and return the snapshot that lists them.

    For the initial input, `store` also records the number of windows.
    """
    if not isinstance(source, WindowedSource):
        return store
    if source.is_initial:
        if store.attrs.revision:  # the run that created the store is repeated after an append
            return store
        store = store.with_attributes(rows=source.n_rows)
    tails = source.compute_tails()
    arrays = {field.name: getattr(tails, field.name) for field in fields(tails)}
    return write_state_file(store, _STATE_NAME, Bundle(arrays, {}))
