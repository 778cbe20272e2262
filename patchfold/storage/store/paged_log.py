"""An append-only list of JSON entries, stored in pages. The root document holds the count of committed entries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from patchfold.storage.store.bundles import Bundle, read_bundle, write_bundle
from patchfold.storage.store.store import StoreGroup

ENTRIES_PER_PAGE = 32

type Entry = dict[str, Any]


@dataclass(frozen=True)
class PagedLog:
    """The log in `directory`. `name` is the root attribute that counts its entries, and their key in a page."""

    directory: str
    name: str

    def count_entries(self, store: StoreGroup) -> int:
        return getattr(store.attrs, self.name) or 0

    def list_page_keys(self, store: StoreGroup) -> list[str]:
        return [
            self._get_page_key(index) for index in range(-(-self.count_entries(store) // ENTRIES_PER_PAGE))
        ]

    def read_page(self, store: StoreGroup, page_index: int) -> list[Entry]:
        """Return the committed entries of a page. Callers must not modify them."""
        entries = _read_entries(store, self._get_page_key(page_index), self.name)
        return entries[: self.count_entries(store) - page_index * ENTRIES_PER_PAGE]

    def read_entry(self, store: StoreGroup, index: int) -> Entry:
        return self.read_page(store, index // ENTRIES_PER_PAGE)[index % ENTRIES_PER_PAGE]

    def iter_entries(self, store: StoreGroup) -> Iterator[Entry]:
        for page_index in range(len(self.list_page_keys(store))):
            yield from self.read_page(store, page_index)

    def write_page(self, store: StoreGroup, page_index: int, entries: Sequence[Entry]) -> None:
        bundle = Bundle({}, {self.name: entries})
        write_bundle(store.location, self._get_page_key(page_index), bundle, durable=True)

    def append_entries(self, store: StoreGroup, new_entries: Sequence[Entry]) -> StoreGroup:
        """Write `new_entries` after the committed ones, and return the snapshot that counts them."""
        entry_count = self.count_entries(store)
        first_page, offset = divmod(entry_count, ENTRIES_PER_PAGE)
        if new_entries:
            entries = [*(self.read_page(store, first_page) if offset else ()), *new_entries]
            for page_index, start in enumerate(range(0, len(entries), ENTRIES_PER_PAGE), first_page):
                self.write_page(store, page_index, entries[start : start + ENTRIES_PER_PAGE])
            store = store.with_subgroups("batches")
        return store.with_attributes(**{self.name: entry_count + len(new_entries)})

    def _get_page_key(self, page_index: int) -> str:
        return f"{self.directory}/{page_index}.npz"


BATCH_LOG, CHECKPOINT_LOG = PagedLog("batches/log", "batches"), PagedLog("batches/files", "checkpoints")


@lru_cache(maxsize=4)  # keyed by snapshot identity; the entries that a snapshot counts are immutable
def _read_entries(store: StoreGroup, key: str, name: str) -> list[Entry]:
    return read_bundle(store.location, key).attributes[name]
