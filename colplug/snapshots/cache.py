"""Where a search finds vectors and rows: in memory, in a scratch file, or else in the table."""

import contextlib
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

import cachetools
import numpy as np

from colplug.quantization.codec import Packed
from colplug.snapshots.loaded import InMemory, OnDisk, vector_bytes
from colplug.snapshots.read_size import memory_of
from colplug.snapshots.slots import Slots
from colplug.storage.rows import Row
from colplug.storage.table import packed_of, rows_of
from colplug.utils.array_files import cache_folder
from colplug.utils.arrays import Ints, offsets_of
from colplug.utils.locks import Lock

# A table is loaded after one search for each 5,000 rows, as loading those costs about what an
# uncached search loses. After 20 searches the process is serving, whatever the table's size.
_ROWS_PER_SEARCH = 5_000
_MOST_SEARCHES = 20
_DISK_BUDGETS = 32  # The scratch file may be this many times the budget for memory.
_RECENT_DIVISOR = 8  # While the table is not loaded, recent reads get the budget over this.
_ENTRY_BYTES = 500  # What keeping a recent read costs, besides its data.


class _Entry(NamedTuple):
    """One slot's row or vectors, as read from the table."""

    value: Any
    size: int


_Reader = Callable[[Slots, Ints], list[_Entry]]


class Cache:
    """A table's vectors, text and metadata, in at most about `budget` bytes of memory.

    All are loaded into memory if they fit, and otherwise into scratch files. Until then, or if they
    are too large for those too, only what was recently read is kept.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._searches = 0
        self._lock = Lock()
        self._loading_began = False
        self.store: InMemory | OnDisk | None = None
        """Where everything is loaded, or is being loaded."""
        self._recent: cachetools.LRUCache[tuple[_Reader, int], _Entry] = cachetools.LRUCache(
            budget // _RECENT_DIVISOR, getsizeof=lambda entry: entry.size + _ENTRY_BYTES
        )

    def searched(self, slots: Slots) -> None:
        """Load everything once that pays. A process that searches once should not wait for it."""
        self._searches += 1
        enough = min(_MOST_SEARCHES, slots.count / _ROWS_PER_SEARCH)
        if not self._loading_began and self._searches >= enough:
            self._begin_loading(slots)

    def load(self, slots: Slots) -> None:
        """Load everything now, as far as the budget allows."""
        self._begin_loading(slots)
        self.loaded(slots, wait=True)

    def _begin_loading(self, slots: Slots) -> None:
        with self._lock:
            if not self._loading_began and slots.count:
                self._recent.clear()
                self.store = InMemory(slots, self._budget)
                self._loading_began = True

    def loaded(self, slots: Slots, *, wait: bool = False) -> InMemory | OnDisk | None:
        """Every row and vector of `slots`, if they are all at hand."""
        store = self.store
        while store is not None and store.size < slots.size:
            inherited = isinstance(store, OnDisk) and store.is_inherited
            if not inherited and store.fill(slots, wait=wait):
                break
            with self._lock:
                if self.store is store:
                    may_use_disk = inherited or isinstance(store, InMemory)
                    self.store = self._on_disk(slots) if may_use_disk else None
            store = self.store
        if store is None or store.size < slots.size:
            return None
        store.catch_up(slots)  # There is nothing to add, but this checks that no row was skipped.
        return store

    def _on_disk(self, slots: Slots) -> OnDisk | None:
        budget = _DISK_BUDGETS * self._budget
        with contextlib.suppress(OSError):
            if vector_bytes(slots) <= budget:
                cache_folder().mkdir(parents=True, exist_ok=True)
                room = shutil.disk_usage(cache_folder()).free // 2
                if vector_bytes(slots) <= room:
                    return OnDisk(slots, min(budget, room))
        return None

    def vectors(self, slots: Slots, which: Ints, *, remember: bool = False) -> Packed:
        """The vectors of distinct live slots. With `remember`, those that were read are kept."""
        if store := self.loaded(slots):
            return store.vectors(slots, which)
        if not remember:
            ascending = np.sort(which)
            return _read_vectors(slots, ascending).pick(np.searchsorted(ascending, which))
        passages = self._recall(slots, which, _vector_entries)
        lengths = slots.lengths[which]
        codes = np.concatenate([codes for codes, _ in passages])
        means = np.array([mean for _, mean in passages])
        return Packed(codes, offsets_of(lengths)[:-1], lengths, means)

    def rows(self, slots: Slots, which: Ints) -> list[Row]:
        """The rows of distinct live slots."""
        if store := self.loaded(slots):
            return store.rows(which)
        return self._recall(slots, which, _row_entries)

    def _recall(self, slots: Slots, which: Ints, read: _Reader) -> list[Any]:
        """What `read` gives for each slot. Only those that were not recently read are read."""
        wanted = which.tolist()
        with self._lock:
            found = {slot: entry for slot in wanted if (entry := self._recent.get((read, slot)))}
        if missing := sorted(set(wanted) - found.keys()):
            found.update(zip(missing, read(slots, np.array(missing)), strict=True))
            with self._lock:
                for slot in missing:
                    if found[slot].size + _ENTRY_BYTES <= self._recent.maxsize:
                        self._recent[read, slot] = found[slot]
        return [found[slot].value for slot in wanted]


def _read_vectors(slots: Slots, which: Ints) -> Packed:
    return packed_of(slots.read(which, slots.table.vector_columns), slots.table.codec)


def _vector_entries(slots: Slots, which: Ints) -> list[_Entry]:
    packed = _read_vectors(slots, which)
    passages = zip(np.split(packed.codes, packed.starts[1:]), packed.means, strict=True)
    return [
        _Entry((codes.copy(), mean.copy()), codes.nbytes + mean.nbytes) for codes, mean in passages
    ]


def _row_entries(slots: Slots, which: Ints) -> list[_Entry]:
    return [_Entry(row, memory_of(row)) for row in rows_of(slots.read(which, list(Row._fields)))]
