"""Rows numbered in the order in which they were written, and things kept for each of them.

A row's number is its *slot*. Rows never change: an update is a new row, with a higher stamp. So
everything here is only appended to, and a version of the table is just a mask of live slots.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from colplug.errors import StorageError
from colplug.storage.table import Table
from colplug.utils.arrays import GrowableArray, Ints, Mask
from colplug.utils.locks import Lock

_SCAN_ROWS = 2_000  # From here on, reading a range of a column beats picking its rows.


class StaleError(StorageError):
    """A version can no longer be read. The reader starts again on the newest."""


class Numbering:
    """Each slot's stamp, LanceDB row id and number of vectors, which all versions share."""

    def __init__(self) -> None:
        self.numbers = tuple(GrowableArray(np.zeros(0, np.int64)) for _ in range(3))
        self.spoiled = False  # Something kept by slot is out of step, so all must start afresh.


class Slots:
    """The slots as of one version. It never changes, so a search needs no lock."""

    def __init__(self, table: Table, numbering: Numbering, live: Mask) -> None:
        self.table, self.live, self.size = table, live, len(live)
        self.numbering = numbering
        self.stamps, self.row_ids, self.lengths = (c.values[: self.size] for c in numbering.numbers)
        self.count = int(np.count_nonzero(live))

    @functools.cached_property
    def vector_count(self) -> int:
        return int(self.lengths.sum(where=self.live))

    @functools.cached_property
    def scorable(self) -> Mask:
        """The live rows that have vectors."""
        return self.live & (self.lengths > 0)

    @property
    def last_stamp(self) -> int:
        return int(self.stamps[-1]) if self.size else 0

    @functools.cached_property
    def _by_row_id(self) -> tuple[Ints, Ints]:
        slots = np.flatnonzero(self.live)
        slots = slots[np.argsort(self.row_ids[slots], kind="stable")]
        return self.row_ids[slots], slots

    def slots_of(self, row_ids: Ints) -> Ints:
        """The slots of live rows, given LanceDB's ids for them."""
        known, slots = self._by_row_id
        places = np.searchsorted(known, row_ids)
        if (places == len(known)).any() or (known[places] != row_ids).any():
            raise StaleError(f"The text index of {self.table.backend} named a row that is gone.")
        return slots[places]

    def read(self, slots: Ints, columns: list[str]) -> pa.Table:
        """Some live rows, in the order of `slots`, which must ascend."""
        stamps, columns = self.stamps[slots], [*columns, "stamp"]
        if len(slots) >= _SCAN_ROWS and slots[-1] - slots[0] < 2 * len(slots):
            data = self.table.scan(columns, f"stamp BETWEEN {stamps[0]} AND {stamps[-1]}")
        else:
            data = self.table.take(self.row_ids[slots], columns)
        if np.array_equal(found := data["stamp"].to_numpy(), stamps):
            return data
        order = np.argsort(found)
        places = np.searchsorted(found, stamps, sorter=order)
        if not len(found) or not np.array_equal(found[order.take(places, mode="clip")], stamps):
            raise StaleError(f"Rows of {self.table.backend} vanished while they were being read.")
        return data.take(order[places])


class PerSlot(ABC):
    """Something computed for each slot, and extended when a reader first needs more of it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._known = GrowableArray(np.ones(0, bool))  # False for a row that was gone when reached.
        self._version = 0
        self._half_done = False

    @property
    def size(self) -> int:
        return len(self._known)

    def catch_up(self, slots: Slots) -> None:
        if self.size < slots.size:
            with self._lock:
                self._version = max(self._version, slots.table.version)
                for stop in self._stops(slots):
                    self._step(slots, slots.live[self.size : stop])
        outrun = self._version > slots.table.version
        if outrun and (slots.live > self._known.values[: slots.size]).any():
            raise StaleError("A newer version was read first.")

    def _restored(self, slots: Slots, known: Mask) -> None:
        """Note that the first slots were loaded from a file, which had those that are `known`."""
        self._known.extend(known.copy())
        self._version = slots.table.version

    def _step(self, slots: Slots, live: Mask) -> None:
        """Ctrl-C can stop a step between two arrays, and appending to those would mix up rows."""
        if self._half_done:
            slots.numbering.spoiled = True
            raise StaleError(f"An earlier read of {slots.table.backend} was interrupted.")
        self._half_done = True
        try:
            self._extend(slots, self.size + np.flatnonzero(live), live)
        except StorageError:
            self._half_done = False
            raise
        self._known.extend(live.copy())
        self._half_done = False

    def _stops(self, slots: Slots) -> Iterator[int]:
        """Where each step ends. Work is kept step by step, so a restart loses little."""
        if self.size < slots.size:
            yield slots.size

    @abstractmethod
    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        """Append `len(live)` slots, of which `which` are live. Read the table before any append."""
