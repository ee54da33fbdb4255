"""Keeps a snapshot of the table's newest version, whoever wrote it."""

import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from colplug.errors import CollectionNotFoundError, StorageError
from colplug.settings import Settings
from colplug.snapshots.snapshot import Snapshot, SnapshotCaches
from colplug.storage.backends.base import Backend
from colplug.storage.table import Table
from colplug.utils.arrays import Ints, Mask

T = TypeVar("T")
_ATTEMPTS = 50
_NUMBERS = ["stamp", "_rowid", "length"]


class SnapshotTracker:
    """`accept` gets the settings of each table that appears at the place, and may refuse them."""

    def __init__(
        self, place: Backend, cache_bytes: int, accept: Callable[[Settings], None]
    ) -> None:
        self.backend, self._cache_bytes, self._accept = place, cache_bytes, accept
        self._seen: tuple[object, Snapshot] | None = None
        self._lock = threading.Lock()

    def current(self) -> Snapshot:
        """A snapshot that holds every write acknowledged before this call."""
        if snapshot := self._if_newest():
            return snapshot
        with self._lock:
            state = None
            for attempt in range(_ATTEMPTS):
                try:
                    return self._if_newest() or self._refresh()
                except StorageError:  # Another process can clean up the version just opened.
                    failed, state = state, self.backend.version_token()
                    if attempt > 1 and state == failed:
                        raise
            return self._refresh()

    def read(self, work: Callable[[Snapshot], T]) -> T:
        """Run `work` on the newest version, and again if that is cleaned up under it."""
        snapshot = self.current()
        for _ in range(_ATTEMPTS):
            try:
                return work(snapshot)
            except StorageError:
                failed, snapshot = snapshot, self.current()
                if snapshot is failed:
                    raise
        return work(snapshot)

    def forget(self) -> None:
        self._seen = None

    def _if_newest(self) -> Snapshot | None:
        if (seen := self._usable()) and self.backend.unchanged(seen[0], seen[1].table.version):
            return seen[1]
        return None

    def _usable(self) -> tuple[object, Snapshot] | None:
        seen = self._seen
        return None if seen is None or seen[1].caches.spoiled else seen

    def _refresh(self) -> Snapshot:
        old = seen[1] if (seen := self._usable()) else None
        state = self.backend.version_token()
        if (table := Table.open(self.backend, old.table if old else None)) is None:
            raise CollectionNotFoundError(f"There is no collection {self.backend}.")
        if old is None or table.settings is not old.table.settings:
            self._accept(table.settings)
            old = None
        if old is None:
            snapshot = self._start(table)
        else:
            same = table.version == old.table.version
            snapshot = old if same else self._advance(old, table) or self._start(table)
        self._seen = state, snapshot
        return snapshot

    def _start(self, table: Table) -> Snapshot:
        caches = SnapshotCaches(self._cache_bytes)
        return _appended(table, caches, np.zeros(0, bool), _numbers(table, None))

    def _advance(self, old: Snapshot, table: Table) -> Snapshot | None:
        """The next snapshot, or `None` where the slots must be numbered afresh."""
        new = _numbers(table, f"_row_last_updated_at_version > {old.table.version}")
        if new.shape[1] and new[0, 0] <= old.last_stamp:
            return None
        live, kept = old.live, table.count() - new.shape[1]
        if kept != old.count:
            stamps = table.scan(["stamp"])["stamp"].to_numpy()
            places = np.searchsorted(old.stamps, stamps[stamps <= old.last_stamp])
            live = np.zeros(old.size, bool)
            live[places] = True
            mostly_dead = 3 * kept < 2 * old.size
            if mostly_dead or np.count_nonzero(live & old.live) != kept:
                return None
        return _appended(table, old.caches, live, new)


def _numbers(table: Table, where: str | None) -> Ints:
    """The stamps, row ids and lengths of some rows, in the order of their stamps."""
    data = table.scan(_NUMBERS, where)
    numbers = np.array([data[name].to_numpy().astype(np.int64) for name in _NUMBERS])
    return numbers[:, np.argsort(numbers[0], kind="stable")]


def _appended(table: Table, caches: SnapshotCaches, live: Mask, numbers: Ints) -> Snapshot:
    for column, more in zip(caches.numbers, numbers, strict=True):
        column.truncate(len(live))  # An interrupted refresh may have left more.
        column.extend(more)
    return Snapshot(table, caches, np.concatenate([live, np.ones(numbers.shape[1], bool)]))
