"""Where a search finds vectors and rows: in memory, in a scratch file, or else in the table."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from typing import Any

import cachetools
import numpy as np

from colplug.quantization.codec import Packed
from colplug.snapshots.loaded import InMemory, LoadedPassages, OnDisk
from colplug.snapshots.slots import Slots
from colplug.storage.rows import Row
from colplug.storage.table import packed_of, rows_of
from colplug.utils.array_files import cache_folder
from colplug.utils.arrays import Ints, offsets_of

_ROWS_A_SEARCH = 5_000  # Loading this many rows costs about what an uncached search loses.
_SEARCHES = 20  # A process that has searched this often is serving, whatever the table's size.
_DISK_BUDGETS = 32  # The scratch file may be this many times the budget for memory.


class Cache:
    def __init__(self, budget: int) -> None:
        self._budget, self._searches = budget, 0
        self._resident: InMemory | OnDisk | None = None
        self._lock = threading.Lock()
        self._recent: cachetools.LRUCache[tuple[object, int], tuple[Any, int]]
        self._recent = cachetools.LRUCache(budget // 8, getsizeof=lambda entry: entry[1])

    def searched(self, slots: Slots) -> None:
        """Load everything once that pays. A process that searches once should not wait for it."""
        self._searches += 1
        if self._resident is None and self._searches >= min(
            _SEARCHES, slots.count / _ROWS_A_SEARCH
        ):
            with self._lock:
                if self._resident is None:
                    fits = _size(slots) <= self._budget
                    self._resident = InMemory(slots) if fits else self._on_disk(slots)
                    if fits:
                        self._recent.clear()

    def _on_disk(self, slots: Slots) -> OnDisk | None:
        with contextlib.suppress(OSError):
            if _size(slots) <= _DISK_BUDGETS * self._budget:
                cache_folder().mkdir(parents=True, exist_ok=True)
                if 2 * _size(slots) <= shutil.disk_usage(cache_folder()).free:
                    return OnDisk(slots)
        return None

    def resident(self, slots: Slots) -> LoadedPassages[Any] | None:
        """Every row and vector of `slots`, if they are all at hand."""
        resident = self._resident
        if resident is not None and resident.size < slots.size:
            if isinstance(resident, InMemory) and max(resident.bytes, _size(slots)) > self._budget:
                self._resident = resident = self._on_disk(slots)
            elif _size(slots) > _DISK_BUDGETS * self._budget:
                self._resident = resident = None
            elif isinstance(resident, OnDisk) and resident.process != os.getpid():
                # A fork shares its parent's files, so it must not append to them.
                self._resident = resident = self._on_disk(slots)
        if isinstance(resident, OnDisk):
            return resident if resident.is_ready(slots) else None
        if resident is not None:
            resident.catch_up(slots)
        return resident

    def vectors(self, slots: Slots, which: Ints, *, remember: bool = False) -> Packed:
        """The vectors of distinct live slots."""
        if resident := self.resident(slots):
            return resident.vectors(slots, which)
        if remember:
            parts = self._recall(slots, which, _split_vectors)
            lengths, codes = slots.lengths[which], np.concatenate([part[0] for part in parts])
            return Packed(codes, offsets_of(lengths)[:-1], lengths, np.array([p[1] for p in parts]))
        ascending = np.sort(which)
        return _read_vectors(slots, ascending).pick(np.searchsorted(ascending, which))

    def rows(self, slots: Slots, which: Ints) -> list[Row]:
        """The rows of distinct live slots."""
        if resident := self.resident(slots):
            return resident.rows(which)
        return self._recall(slots, which, _read_rows)

    def _recall(
        self, slots: Slots, which: Ints, read: Callable[[Slots, Ints], list[tuple[Any, int]]]
    ) -> list[Any]:
        wanted = which.tolist()
        with self._lock:
            found = {slot: entry for slot in wanted if (entry := self._recent.get((read, slot)))}
        if missing := sorted(set(wanted) - found.keys()):
            found.update(zip(missing, read(slots, np.array(missing)), strict=True))
            with self._lock:
                for slot in missing:
                    if found[slot][1] <= self._recent.maxsize:
                        self._recent[read, slot] = found[slot]
        return [found[slot][0] for slot in wanted]


def _read_vectors(slots: Slots, which: Ints) -> Packed:
    return packed_of(slots.read(which, slots.table.vector_columns), slots.table.codec)


def _split_vectors(slots: Slots, which: Ints) -> list[tuple[Any, int]]:
    packed = _read_vectors(slots, which)
    parts = zip(np.split(packed.codes, packed.starts[1:]), packed.means, strict=True)
    return [
        ((codes.copy(), mean.copy()), codes.nbytes + mean.nbytes + 500) for codes, mean in parts
    ]


def _read_rows(slots: Slots, which: Ints) -> list[tuple[Any, int]]:
    return [(row, row.size) for row in rows_of(slots.read(which, list(Row._fields)))]


def _size(slots: Slots) -> int:
    return slots.vector_count * slots.table.codec.row_bytes
