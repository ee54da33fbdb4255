"""Rows numbered in the order in which they were written, and things kept for each of them.

A row's number is its *slot*. Rows never change: an update is a new row, with a higher stamp. So
everything here is only appended to, and a version of the table is just a mask of live slots.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from colplug.errors import StorageError
from colplug.storage.table import Table
from colplug.utils.arrays import GrowableArray, Ints, Mask
from colplug.utils.locks import Lock

_SCAN_ROWS = 2_000  # From here on, reading a range of a column beats picking its rows.
_NEWER_VERSIONS = 10  # How many a read tries in turn, when each is cleaned up under it.


class StaleError(StorageError):
    """A version can no longer be read. The reader starts again on the newest."""


class RowNumbers(NamedTuple):
    """What is known of some rows without reading them, in the order of their stamps."""

    stamps: Ints
    row_ids: Ints  # LanceDB's, which outlast compaction.
    lengths: Ints  # The number of vectors.

    def pick(self, which: Mask | Ints) -> RowNumbers:
        return RowNumbers(*(numbers[which] for numbers in self))


class Slots:
    """One version of a table, as its slots. They never change, so a search needs no lock."""

    def __init__(self, table: Table, numbers: RowNumbers, live: Mask) -> None:
        self.table = table
        self.stamps, self.row_ids, self.lengths = numbers
        self.live = live
        self.size = len(live)
        """The number of slots, those of deleted rows included."""
        self.count = int(np.count_nonzero(live))
        """The number of live rows."""
        self.spoiled = False
        """Set when something kept by slot is out of step, so that all must start afresh."""
        self._readable = table  # A newer version, once this one has been cleaned up.

    @functools.cached_property
    def vector_count(self) -> int:
        return int(self.lengths.sum(where=self.live))

    @functools.cached_property
    def scorable(self) -> Mask:
        """The live rows that have vectors."""
        return self.live & (self.lengths > 0)

    @functools.cached_property
    def some_lack_vectors(self) -> bool:
        return int(np.count_nonzero(self.scorable)) < self.count

    @property
    def last_stamp(self) -> int:
        return int(self.stamps[-1]) if self.size else 0

    def vectors_after(self, stamp: int) -> int:
        """How many live vectors were written after a stamp."""
        first = np.searchsorted(self.stamps, min(stamp, self.last_stamp), "right")
        return int(self.lengths[first:].sum(where=self.live[first:]))

    def read(self, slots: Ints, columns: list[str]) -> pa.Table:
        """Some live rows, in the order of `slots`, which must ascend.

        If this version has been cleaned up, a newer one serves as well while it has those rows.
        """
        for _ in range(_NEWER_VERSIONS):
            table = self._readable
            try:
                return self._read(table, slots, columns)
            except StaleError:
                raise
            except StorageError:
                newer = Table.open(table.backend, table)
                if not newer or newer.version <= table.version or newer.records != table.records:
                    raise
                self._readable = newer
        return self._read(self._readable, slots, columns)

    def _read(self, table: Table, slots: Ints, columns: list[str]) -> pa.Table:
        stamps = self.stamps[slots]
        columns = [*columns, "stamp"]
        dense = len(slots) >= _SCAN_ROWS and slots[-1] - slots[0] < 2 * len(slots)
        if dense:
            data = table.scan(columns, f"stamp BETWEEN {stamps[0]} AND {stamps[-1]}")
        else:
            data = table.take(self.row_ids[slots], columns)
        found = data["stamp"].to_numpy()
        if np.array_equal(found, stamps):
            return data
        order = np.argsort(found)
        positions = positions_in(found[order], stamps)
        if positions is None:
            raise StaleError(f"Rows of {table.backend} vanished while they were being read.")
        return data.take(order[positions])


def positions_in(ascending: Ints, wanted: Ints) -> Ints | None:
    """Where each wanted number stands, or `None` if any is missing."""
    positions = np.searchsorted(ascending, wanted)
    if (positions == len(ascending)).any() or (ascending[positions] != wanted).any():
        return None
    return positions


class PerSlot(ABC):
    """Something computed for each slot, and extended when a reader first needs more of it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._known = GrowableArray(np.ones(0, bool))  # False for a row that was gone when reached.
        self._version = 0  # The newest that it was extended from.
        self._half_done = False
        self.size = 0
        """How many slots it covers."""

    def catch_up(self, slots: Slots) -> None:
        """Cover all of `slots`. Raises `StaleError` if one of its live rows was skipped as gone."""
        if self.size < slots.size:
            with self._lock:
                for stop in self._step_ends(slots):
                    self._step(slots, stop)
        outrun = self._version > slots.table.version
        if outrun and (slots.live & ~self._known.values[: slots.size]).any():
            raise StaleError("A newer version was read first.")

    def advance(self, slots: Slots) -> None:
        """Take one step of `catch_up`, if any is left."""
        with self._lock:
            if self.size < slots.size:
                self._step(slots, next(self._step_ends(slots)))

    def _restored(self, slots: Slots, known: Mask) -> None:
        """Note that the first slots were loaded from a file, which had those that are `known`."""
        self._known.extend(known.copy())
        self.size = len(self._known)
        self._version = slots.table.version

    def _step(self, slots: Slots, stop: int) -> None:
        """Cover the slots up to `stop`.

        Ctrl-C can end a step between two arrays, and appending to those would mix up rows.
        """
        if self._half_done:
            slots.spoiled = True
            raise StaleError(f"An earlier read of {slots.table.backend} was interrupted.")
        live = slots.live[self.size : stop]
        self._version = max(self._version, slots.table.version)
        self._half_done = True
        try:
            self._extend(slots, self.size + np.flatnonzero(live), live)
        except StorageError:
            self._half_done = False
            raise
        self._known.extend(live.copy())
        self.size = len(self._known)
        self._half_done = False

    def _step_ends(self, slots: Slots) -> Iterator[int]:
        """Where each step ends. Work is kept step by step, so a restart loses little."""
        if self.size < slots.size:
            yield slots.size

    @abstractmethod
    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        """Append `len(live)` slots, of which `which` are live. Read the table before any append."""
