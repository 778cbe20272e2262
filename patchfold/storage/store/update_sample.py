"""The priority sample of the rows appended since the last update, stored in pages so that an append writes little.

The root document lists each page as [id, row count]. A page is immutable, and its id is the index of the batch
that wrote it, or the negated revision of a transaction that replaced the whole sample.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from patchfold.errors import StoreWarning, warn
from patchfold.incremental.priority_sample import PrioritySample, get_sample_capacity
from patchfold.storage.store.batch_log import count_batches
from patchfold.storage.store.bundles import Bundle, DamagedFileError, read_bundle, write_bundle
from patchfold.storage.store.migration import migrate_sample_page
from patchfold.storage.store.store import StoreGroup

#: _MAX_SMALL_PAGES consecutive pages below _PAGE_BYTES are merged, which bounds the page list.
_PAGE_BYTES, _MAX_SMALL_PAGES = 256 << 10, 8
_KEY_PREFIX = "batches/sample/"
_ARRAY_NAMES = ("rows", "numbers", "priorities", "in_new_group")


def read_sample(store: StoreGroup) -> PrioritySample:
    """Return all readable pages as one sample."""
    return PrioritySample.merge([*_read_pages(store, store.attrs.sample_pages)], store.attrs.n_features)


def add_to_sample(store: StoreGroup, new_sample: PrioritySample) -> StoreGroup:
    """Write `new_sample` as a page, and return the snapshot that lists it. Call this before the batch is logged."""
    n_features, pages, page_id = store.attrs.n_features, store.attrs.sample_pages, count_batches(store)
    max_row_count, page_rows = (
        get_sample_capacity(n_features),
        _PAGE_BYTES / (n_features * new_sample.rows.itemsize),
    )
    if (
        new_sample.threshold < store.attrs.sample_threshold
        or sum(row_count for _, row_count in pages) + len(new_sample.rows) > max_row_count
    ):
        # Subsampling rewrites every page, so it frees half of the capacity for later batches.
        new_sample, pages = (
            PrioritySample.merge([*_read_pages(store, pages), new_sample], n_features, max_row_count // 2),
            [],
        )
    elif not len(new_sample.rows):
        return store
    elif sum(row_count < page_rows for _, row_count in pages[-_MAX_SMALL_PAGES:]) == _MAX_SMALL_PAGES:
        new_sample = PrioritySample.merge(
            [*_read_pages(store, pages[-_MAX_SMALL_PAGES:]), new_sample], n_features
        )
        pages = pages[:-_MAX_SMALL_PAGES]
    return _write_page(store, pages, page_id, new_sample)


def replace_sample(store: StoreGroup, sample: PrioritySample) -> StoreGroup:
    """Write `sample` as the only page, and return the snapshot that lists it. An empty `sample` clears the list."""
    if not len(sample.rows):
        return store.with_attributes(sample_pages=[], sample_threshold=1.0)
    return _write_page(store, [], -store.attrs.revision, sample)


def remove_from_sample(store: StoreGroup, row_indices: np.ndarray) -> StoreGroup:
    """Journal the pages that hold any of `row_indices` without those rows, and return the snapshot that lists them.

    A damaged page is dropped, since it may hold them too.
    """
    pages = []
    for page in store.attrs.sample_pages:
        for sample in _read_pages(store, [page]):
            keep_mask = ~np.isin(sample.numbers, row_indices)
            if keep_mask.all():
                pages.append(page)
            elif keep_mask.any():
                store = store.with_journaled_keys([_get_page_key(page[0])])
                pages = _write_page(store, pages, page[0], sample.take(keep_mask)).attrs.sample_pages
    return store if pages == store.attrs.sample_pages else store.with_attributes(sample_pages=pages)


def _write_page(
    store: StoreGroup, pages: list[list[int]], page_id: int, sample: PrioritySample
) -> StoreGroup:
    """Write `sample` as page `page_id`, and return the snapshot that lists it after `pages`."""
    bundle = Bundle({array_name: getattr(sample, array_name) for array_name in _ARRAY_NAMES}, {})
    write_bundle(store.location, _get_page_key(page_id), bundle, durable=True)
    return store.with_attributes(
        sample_pages=[*pages, [page_id, len(sample.rows)]], sample_threshold=sample.threshold
    )


def list_unused_pages(store: StoreGroup, previous_store: StoreGroup | None = None) -> list[str]:
    """Return the keys of pages dropped since `previous_store`, or at any time if it is None. Ids are never reused."""
    if previous_store is not None:
        page_ids = {page_id for page_id, _ in previous_store.attrs.sample_pages}
    else:
        stems = (key.removeprefix(_KEY_PREFIX).removesuffix(".npz") for key in store.location.list_keys())
        page_ids = {int(stem) for stem in stems if stem.removeprefix("-").isdigit()}
        if (
            not store.location.is_local
        ):  # a deletion is not fenced there, and the next writer may use the other ids
            page_ids = {
                page_id for page_id in page_ids if -store.attrs.revision <= page_id < count_batches(store)
            }
    return [
        _get_page_key(page_id)
        for page_id in sorted(page_ids - {page_id for page_id, _ in store.attrs.sample_pages})
    ]


def _read_pages(store: StoreGroup, pages: Sequence[Sequence[int]]) -> Iterator[PrioritySample]:
    """Yield `pages`, skipping a damaged one with a warning: its loss only makes the sample smaller."""
    for page_id, row_count in pages:
        try:
            arrays = migrate_sample_page(read_bundle(store.location, _get_page_key(page_id))).arrays
        except DamagedFileError:
            warn(
                f"In {store.location}, {_get_page_key(page_id)} is damaged: "
                f"an update will not see its {row_count} rows.",
                StoreWarning,
            )
        else:
            yield PrioritySample(**arrays, threshold=store.attrs.sample_threshold)


def _get_page_key(page_id: int) -> str:
    return f"{_KEY_PREFIX}{page_id}.npz"
