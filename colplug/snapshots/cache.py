"""Where a search finds vectors and rows: in segments, in memory, or else in the table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cachetools
import numpy as np

from colplug.quantization.codec import Packed
from colplug.snapshots import loaded, passage_segments
from colplug.snapshots.loaded import LoadedPassages, record_bytes
from colplug.snapshots.passage_segments import PassageSegments
from colplug.snapshots.read_size import memory_of
from colplug.snapshots.segments import RETRY_SECONDS, Segments
from colplug.snapshots.slots import Slots
from colplug.snapshots.upkeep import Upkeep
from colplug.storage.rows import Row
from colplug.storage.table import packed_of, rows_of
from colplug.utils.arrays import Ints, offsets_of
from colplug.utils.locks import Lock

# After its first search, a table is loaded after one more for each 5,000 rows, as loading those
# costs about what an uncached search loses. After 20 searches, any table is loaded.
_ROWS_PER_SEARCH = 5_000
_MOST_SEARCHES = 20
TAIL_BYTES = 32 << 20  # What a process keeps to itself. A smaller table has no segments.
_DISK_BUDGETS = 32  # The segments may take this many times the budget for memory.
_RECENT_DIVISOR = 8  # While the table is not loaded, recent reads get the budget over this.
_ENTRY_BYTES = 500  # What keeping a recent read costs, besides its data.


class _Entry(NamedTuple):
    """One slot's row or vectors, as read from the table."""

    value: Any
    size: int


_Reader = Callable[[Slots, Ints], list[_Entry]]


class Cache:
    """A table's vectors, text and metadata, in at most about `budget` bytes of private memory.

    All are loaded: in shared segments, with a short tail. Where no segment can be written, the tail
    may take the whole budget. Until they are loaded, or if they cannot be, only what was recently
    read is kept.
    """

    def __init__(self, segments: Segments, budget: int) -> None:
        self._segments = segments
        self._shared = PassageSegments(segments, _DISK_BUDGETS * budget)
        self._budget = budget
        self._tail_bytes = min(TAIL_BYTES, budget)
        self._searches = 0
        self._upkeep = Upkeep()
        self._lock = Lock()
        self.store: LoadedPassages | None = None
        """Where everything is loaded, though it may be behind the table."""
        self._recent: cachetools.LRUCache[tuple[_Reader, int], _Entry] = cachetools.LRUCache(
            budget // _RECENT_DIVISOR, getsizeof=lambda entry: entry.size + _ENTRY_BYTES
        )

    def searched(self, slots: Slots) -> None:
        """Load everything once that pays. A process that searches once should not wait for it."""
        self._searches += 1
        enough = min(_MOST_SEARCHES, 1 + slots.count / _ROWS_PER_SEARCH)
        if (self.store is None and self._searches < enough) or not self._upkeep.is_time():
            return
        store = self.loaded(slots)
        if store is None and record_bytes(slots) <= passage_segments.SEGMENT_BYTES:
            self.load(slots)
        elif store is None or self._is_due(store, slots):
            self._upkeep.start(lambda: self.load(slots))

    def _is_due(self, store: LoadedPassages, slots: Slots) -> bool:
        """Whether the segments have changed, or should."""
        is_tail_long = store.tail_bytes > self._tail_bytes
        is_current = not store.segments or self._shared.are_current(store.segments, slots)
        return self._segments.can_write and (is_tail_long or not is_current)

    def load(self, slots: Slots) -> None:
        """Load everything now, as far as the budget allows."""
        if not slots.count:
            self.store = None
            return
        # A row's size is known only once it is read. If the tail proves long, all of it is shared.
        for unshared, limit in ((self._tail_bytes, self._tail_bytes), (0, self._budget)):
            segments = self._shared.update(slots, unshared)
            store = self.store
            if store is None or store.segments != segments or store.tail_bytes > limit:
                store = LoadedPassages(slots, segments, self._budget)
            if store.fill(slots, limit):
                with self._lock:
                    self.store = store
                    self._recent.clear()
                return
        if (store := self.store) and not store.fill(slots, self._budget):
            self.store = None
        if self.store is None:
            self._upkeep.rest(RETRY_SECONDS)

    def loaded(self, slots: Slots) -> LoadedPassages | None:
        """Every row and vector of `slots`, if they are all at hand. A few new ones are added."""
        store = self.store
        if store is None:
            return None
        if store.size < slots.size:
            is_near = slots.lengths[store.size :].sum() <= loaded.READ_VECTORS
            if not (is_near and store.fill(slots, self._budget)):
                return None
        store.catch_up(slots)  # There is nothing to add, but this checks that no row was skipped.
        return store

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
            return store.rows(slots, which)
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
