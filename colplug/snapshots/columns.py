"""The columns that filters and lookups by id run on. Each is built when it is first used."""

import collections
from collections.abc import Iterator
from typing import Any

from colplug.filters.column import Column
from colplug.filters.evaluate import values_of
from colplug.filters.keys import MISSING, Key
from colplug.snapshots.cache import Cache
from colplug.snapshots.read_size import ReadSize
from colplug.snapshots.slots import PerSlot, Slots
from colplug.utils.arrays import Ints, Mask
from colplug.utils.locks import Lock

_MOST_COLUMNS = 128
_BUDGET_DIVISOR = 4  # Long values in columns may take `cache_bytes` over this.
_LONG_VALUE = 256  # Characters. Shorter values are like an index: a bounded cost for each row.
_STEP_ROWS = 100_000
_FEW_ROWS = 32  # These are read whole, as a search is likely to want them next.
_JSON_FIELDS = ("metadata", "extras")


class _KeyColumn(PerSlot):
    """One metadata key, or one of the table's string columns."""

    def __init__(self, field: str, key: Key, cache: Cache) -> None:
        super().__init__()
        self.column = Column()
        self.long_bytes = 0  # Roughly, what its long metadata values take.
        self._field = field
        self._key = key
        self._cache = cache
        self._read_size = ReadSize(_STEP_ROWS) if field in _JSON_FIELDS else None

    def _step_ends(self, slots: Slots) -> Iterator[int]:
        while self.size < slots.size:
            rows = self._read_size.rows if self._read_size else _STEP_ROWS
            yield min(self.size + rows, slots.size)

    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        store = self._cache.loaded(slots)
        if len(which) <= _FEW_ROWS or (store and not store.segments):
            stored = [getattr(row, self._field) for row in self._cache.rows(slots, which)]
        else:
            stored = slots.read(which, [self._field])[self._field].to_pylist()
        values = values_of(stored, self._field, self._key)
        if self._read_size:
            self._read_size.observe(len(stored), sum(map(len, filter(None, stored))))
            self.long_bytes += _long_bytes(values)
        if len(values) < len(live):
            found = iter(values)
            values = [next(found) if alive else MISSING for alive in live.tolist()]
        self.column.extend(values)


def _long_bytes(values: list[Any]) -> int:
    """Roughly the size of the distinct long values among some."""
    texts = (
        value if type(value) is str else repr(value) for value in values if _may_be_long(value)
    )
    return sum(map(len, {text for text in texts if len(text) > _LONG_VALUE}))


def _may_be_long(value: Any) -> bool:
    return type(value) in (str, bytes, list, tuple, dict, set, frozenset)


class Columns:
    """The columns that were last used, as many as fit their share of `cache_bytes`."""

    def __init__(self, cache: Cache, cache_bytes: int) -> None:
        self._cache = cache
        self._budget = cache_bytes // _BUDGET_DIVISOR
        self._columns = collections.OrderedDict[tuple[str, Key], _KeyColumn]()  # Last used last.
        self._lock = Lock()

    def get(self, field: str, key: Key, slots: Slots) -> Column:
        """The column, covering all of `slots`."""
        name = field, key if field == "metadata" else ""
        with self._lock:
            if name not in self._columns:
                self._columns[name] = _KeyColumn(*name, self._cache)
            self._columns.move_to_end(name)
            kept = self._columns[name]
        covered = kept.size
        kept.catch_up(slots)
        if covered < slots.size:
            if not covered and field == "metadata":
                kept.column.sort()
            self._evict()
        return kept.column

    def _evict(self) -> None:
        with self._lock:
            while len(self._columns) > _MOST_COLUMNS:
                self._columns.popitem(last=False)
            excess = sum(kept.long_bytes for kept in self._columns.values()) - self._budget
            for name, kept in list(self._columns.items()):
                if excess > 0 and kept.long_bytes:
                    excess -= kept.long_bytes
                    del self._columns[name]
