"""Keeps a snapshot of the table's newest version, whoever wrote it.

A newer version usually continues the one last seen, and then only its changes are read. But a
folder can also be swapped, relinked or restored from a backup, and version numbers then repeat with
other contents. So wherever it is not certain that history went on, every row's stamp is compared.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from colplug.errors import CollectionNotFoundError, StorageError
from colplug.settings import Settings
from colplug.snapshots.slots import RowNumbers, StaleError, positions_in
from colplug.snapshots.snapshot import Snapshot, SnapshotCaches
from colplug.storage.backends.base import Backend, VersionToken
from colplug.storage.table import Table
from colplug.utils.arrays import Ints, Mask
from colplug.utils.locks import Busy, Lock, threading_epoch

_ATTEMPTS = 50
_LEAST_LIVE_SHARE = 2 / 3  # With fewer of the slots live, they are numbered afresh.
_NO_ROWS = RowNumbers(*np.zeros((3, 0), np.int64))


class _Seen(NamedTuple):
    """A snapshot, and what tells whether it is still the newest."""

    snapshot: Snapshot
    token: VersionToken | None
    fingerprint: object  # Of the snapshot's version.
    epoch: object  # A forked child must open the table for itself.


class SnapshotTracker:
    """Gives the newest version of the table that a backend holds.

    `check_compatible` gets the settings of each table that appears there, and may refuse them.
    """

    def __init__(
        self, backend: Backend, cache_bytes: int, check_compatible: Callable[[Settings], None]
    ) -> None:
        self.backend = backend
        self.cache_bytes = cache_bytes
        self._check_compatible = check_compatible
        self._seen: _Seen | None = None
        self._own_commit: tuple[int, int] | None = None
        self._lock = Lock()

    def current(self) -> Snapshot:
        """A snapshot that holds every write acknowledged before this call."""
        if snapshot := self._if_newest():
            return snapshot
        with self._lock:
            token = None
            for attempt in range(_ATTEMPTS):
                try:
                    return self._if_newest() or self._refresh()
                except StorageError:  # Another process can clean up the version just opened.
                    token_before = token
                    token = self.backend.version_token()
                    if attempt > 1 and token == token_before:
                        raise
            return self._refresh()

    def read[T](self, work: Callable[[Snapshot], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Run `work` on the newest version, and again if that is cleaned up under it.

        Work that keeps its results from one try to the next counts them in `progress`. It is not
        given up on while that rises.
        """
        with Busy():
            snapshot = self.current()
            failures = 0
            while True:
                done = progress()
                try:
                    return work(snapshot)
                except StorageError as error:
                    failures = 0 if progress() > done else failures + 1
                    failed = snapshot
                    snapshot = self.current()
                    if snapshot is failed and isinstance(error, StaleError) and failures <= 1:
                        failed.spoiled = True  # What is kept of the newest version is wrong.
                        snapshot = self.current()
                    if snapshot is failed or failures > _ATTEMPTS:
                        raise

    def committed(self, before: int, after: int) -> None:
        """Note that this handle took the table from one version to another, which saves checks."""
        self._own_commit = before, after

    def forget(self) -> None:
        """Let go of the snapshot and its caches."""
        self._seen = None

    def _if_newest(self) -> Snapshot | None:
        seen = self._seen
        if seen is not None and seen.snapshot.caches.segments.was_altered():
            seen.snapshot.spoiled = True
        if seen is None or seen.snapshot.spoiled or seen.epoch != threading_epoch():
            return None
        unchanged = self.backend.unchanged(seen.token, seen.snapshot.table.version)
        return seen.snapshot if unchanged else None

    def _refresh(self) -> Snapshot:
        seen = None if self._seen is None or self._seen.snapshot.spoiled else self._seen
        token = self.backend.version_token()
        snapshot = None
        if seen is not None:
            with contextlib.suppress(StorageError):
                snapshot = self._follow(seen)
        if snapshot is None:
            snapshot = self._reopen(seen.snapshot if seen else None)
        version = snapshot.table.version
        if token is not None and token.version == version:
            fingerprint = token.fingerprint
        else:
            fingerprint = self.backend.fingerprint(version)
        self._seen = _Seen(snapshot, token, fingerprint, threading_epoch())
        self._own_commit = None
        return snapshot

    def _follow(self, seen: _Seen) -> Snapshot | None:
        """The next snapshot, made by reading what changed. `None` unless history surely went on."""
        old = seen.snapshot
        version = old.table.version
        if seen.fingerprint is None or self.backend.fingerprint(version) != seen.fingerprint:
            return None
        table = Table.open(self.backend, old.table)
        if table is None or table.records != old.table.records or table.version < version:
            return None
        if table.version == version:
            forked = seen.epoch != threading_epoch()
            return Snapshot(table, old.caches, old.live, _NO_ROWS) if forked else old
        # A backup that is copied over the folder leaves our manifest there, beside its own.
        ours = self._own_commit == (version, table.version)
        skips = not ours and table.version > version + 1
        if skips and self.backend.fingerprint(version + 1) is None:
            return None
        added = _row_numbers(table, f"_row_last_updated_at_version > {version}")
        if len(added.stamps) and added.stamps[0] <= old.last_stamp:
            return None
        kept = table.count() - len(added.stamps)
        if kept == old.count:
            live = old.live if ours or _has_newest_row(table, old) else None
        else:
            stamps = table.scan(["stamp"])["stamp"].to_numpy()
            stamps = stamps[stamps <= old.last_stamp]
            live = _still_live(old, stamps) if len(stamps) == kept else None
        return None if live is None else Snapshot(table, old.caches, live, added)

    def _reopen(self, old: Snapshot | None) -> Snapshot:
        """A snapshot that takes nothing on trust. It keeps `old`'s caches if its rows agree."""
        table = Table.open(self.backend, old.table if old else None, fresh=True)
        if table is None:
            raise CollectionNotFoundError(f"There is no collection {self.backend}.")
        if old is None or table.records != old.table.records:
            self._check_compatible(table.settings)
            old = None
        rows = _row_numbers(table, None)
        if old is not None and table.version >= old.table.version:
            is_old = rows.stamps <= old.last_stamp
            kept = rows.pick(is_old)
            live = _still_live(old, kept.stamps)
            if live is not None and np.array_equal(old.row_ids[live], kept.row_ids):
                return Snapshot(table, old.caches, live, rows.pick(~is_old))
        return Snapshot(table, SnapshotCaches(table, self.cache_bytes), np.zeros(0, bool), rows)


def _row_numbers(table: Table, where: str | None) -> RowNumbers:
    """The numbers of the rows that match an SQL condition, or of all."""
    names = ["stamp", "_rowid", "length"]
    data = table.scan(names, where)
    rows = RowNumbers(*(data[name].to_numpy().astype(np.int64) for name in names))
    return rows.pick(np.argsort(rows.stamps, kind="stable"))


def _has_newest_row(table: Table, old: Snapshot) -> bool:
    """Whether the table has `old`'s newest row. One with another history would not."""
    if not old.count:
        return True
    slot = old.size - 1 - int(old.live[::-1].argmax())
    found = table.take(old.row_ids[[slot]], ["stamp"])["stamp"].to_pylist()
    return bool(found == [old.stamps[slot]])


def _still_live(old: Snapshot, stamps: Ints) -> Mask | None:
    """The mask of the slots with these stamps, or `None` if the slots must be numbered afresh.

    They must if `old` lacks one of those rows, or if too few would be live.
    """
    slots = positions_in(old.stamps, stamps)
    if slots is None or not old.live[slots].all() or len(slots) < _LEAST_LIVE_SHARE * old.size:
        return None
    live = np.zeros(old.size, bool)
    live[slots] = True
    return live
