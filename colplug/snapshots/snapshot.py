"""One version of a table, with the caches that it shares with other versions."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import cachetools
import numpy as np

from colplug.filters.column import MISSING, Column
from colplug.filters.evaluate import evaluate, values_of
from colplug.filters.tree import Condition, Filter
from colplug.passages import Source
from colplug.quantization.codec import Packed
from colplug.snapshots.cache import Cache
from colplug.snapshots.loaded import InMemory
from colplug.snapshots.slots import Numbering, PerSlot, Slots
from colplug.storage.rows import Row
from colplug.storage.table import Table
from colplug.utils.arrays import Ints, Mask

_KEYS = 128  # Keys whose columns are kept.
_BATCH_ROWS = 1_000
_COLUMN_ROWS = 100_000


class _KeyColumn(PerSlot):
    """One metadata key, or one of the table's string columns."""

    def __init__(self, field: str, key: str, cache: Cache) -> None:
        super().__init__()
        self.column, self._field, self._key, self._cache = Column(), field, key, cache

    def _stops(self, slots: Slots) -> Iterator[int]:
        for start in range(self.size, slots.size, _COLUMN_ROWS):
            yield min(start + _COLUMN_ROWS, slots.size)

    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        if len(which) <= 32 or isinstance(self._cache.resident(slots), InMemory):
            stored = [getattr(row, self._field) for row in self._cache.rows(slots, which)]
        else:
            stored = slots.read(which, [self._field])[self._field].to_pylist()
        values = values_of(stored, self._field, self._key)
        if len(values) < len(live):
            found = iter(values)
            values = [next(found) if alive else MISSING for alive in live.tolist()]
        first = self.size == 0
        self.column.extend(values)
        if first and self._field == "metadata":
            self.column.sort()


class SnapshotCaches(Numbering):
    """All that is kept by slot. It is replaced as a whole when the slots are numbered afresh."""

    def __init__(self, cache_bytes: int) -> None:
        super().__init__()
        self.cache = Cache(cache_bytes)
        self.index: Any = None  # `search.indexer` keeps its index here.
        self._columns: cachetools.LRUCache[tuple[str, str], _KeyColumn] = cachetools.LRUCache(_KEYS)
        self._lock = threading.Lock()

    def column(self, field: str, key: str) -> _KeyColumn:
        with self._lock:
            if (field, key) not in self._columns:
                self._columns[field, key] = _KeyColumn(field, key, self.cache)
            return self._columns[field, key]


class Snapshot(Slots):
    def __init__(self, table: Table, caches: SnapshotCaches, live: Mask) -> None:
        super().__init__(table, caches, live)
        self.caches, self.cache = caches, caches.cache

    def column(self, field: str, key: str = "") -> Column:
        kept = self.caches.column(field, key if field == "metadata" else "")
        kept.catch_up(self)
        return kept.column

    def note_search(self) -> None:
        """Count a search. Every row and vector is loaded once that pays."""
        self.cache.searched(self)

    def is_loaded(self) -> bool:
        """Whether vectors and rows come from memory or a mapped file, with no read of the table."""
        return self.cache.resident(self) is not None

    def vectors(self, slots: Ints, *, remember: bool = False) -> Packed:
        """The stored vectors of distinct live slots. With `remember`, keep those that were read."""
        return self.cache.vectors(self, slots, remember=remember)

    def rows(self, slots: Ints) -> list[Row]:
        return self.cache.rows(self, slots)

    def batches(self, slots: Ints) -> Iterator[list[Row]]:
        for start in range(0, len(slots), _BATCH_ROWS):
            yield self.rows(slots[start : start + _BATCH_ROWS])

    def mask(self, tree: Filter | None, among: Mask | None = None) -> Mask:
        """The live rows, or those of `among`, that match. The result must not be changed."""
        among = self.live if among is None else among
        return among if tree is None else evaluate(tree, self, among)

    def having(self, field: str, values: Sequence[str]) -> Mask:
        """The live rows whose string column `field` holds one of `values`."""
        return self.live & self.column(field).select(Condition("", "in", values), self.size)

    def find(self, field: str, values: Sequence[str], tree: Filter | None = None) -> dict[str, int]:
        """For each of `values` that a matching row holds in `field`, one such row's slot."""
        slots = np.flatnonzero(self.mask(tree, self.having(field, values)))
        return dict(zip(self.column(field).values(slots), slots.tolist(), strict=True))

    def sources(self, names: Sequence[str] | None, tree: Filter | None) -> dict[str, Source]:
        among = None if names is None else self.having("source", names)
        slots = np.flatnonzero(self.mask(tree, among))
        columns = (self.column(field).values(slots) for field in ("source", "source_hash", "id"))
        found: dict[str, Source] = {}
        for name, version, key in zip(*columns, strict=True):
            if name is not MISSING:
                source = found.setdefault(name, Source(None if version is MISSING else version, []))
                source.ids.append(key)
                if source.hash != version:
                    found[name] = source._replace(hash=None)
        return found
