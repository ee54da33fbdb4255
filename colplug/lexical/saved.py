"""The saved segments: one file for each range of stamps, with all rows that were live in it.

A file's name gives its range and its number of rows, so a writer can tell what is unsaved and what
has been deleted without loading anything.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import xxhash

from colplug.lexical.segment import Segment
from colplug.snapshots.derived_files import DerivedFiles
from colplug.snapshots.snapshot import Snapshot
from colplug.storage.backends.base import Backend
from colplug.storage.table import Table
from colplug.text import terms
from colplug.text.stemming import STEMMER_VERSION
from colplug.utils.arrays import Mask

_LAYOUT = 1


class SegmentKey(NamedTuple):
    """What a saved segment's name says."""

    origin: int  # Stands for the table, and for the rules that made the terms.
    first_stamp: int
    last_stamp: int
    rows: int

    def slots(self, snapshot: Snapshot) -> slice:
        """The slots whose stamps are in the file's range."""
        first = np.searchsorted(snapshot.stamps, self.first_stamp, "left")
        stop = np.searchsorted(snapshot.stamps, self.last_stamp, "right")
        return slice(int(first), int(stop))

    def live_rows(self, snapshot: Snapshot) -> int:
        return int(np.count_nonzero(snapshot.live[self.slots(snapshot)]))

    def overlaps(self, other: SegmentKey) -> bool:
        return self.first_stamp <= other.last_stamp and other.first_stamp <= self.last_stamp

    def is_for(self, snapshot: Snapshot) -> bool:
        return self.origin == _origin(snapshot) and self.first_stamp <= self.last_stamp < 2**63


class SavedSegments:
    """One table's segment files. A failure to write or delete one is no error."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._files = DerivedFiles(backend, "bm25", _LAYOUT, len(SegmentKey._fields))

    def size(self) -> int:
        return sum(self._files.sizes().values())

    def listed(self) -> list[SegmentKey]:
        """All of them, the largest first."""
        return sorted(map(SegmentKey._make, self._files.keys()), key=lambda key: -key.rows)

    def load(self, key: SegmentKey, snapshot: Snapshot) -> Segment | None:
        """A file that is of no use is deleted, so that its rows count as unsaved."""
        arrays = self._files.read(key, snapshot)
        segment = Segment.from_arrays(arrays) if arrays else None
        if segment is None:
            self.delete(key)
        return segment

    def save(self, segment: Segment, snapshot: Snapshot) -> SegmentKey | None:
        """Save all the live rows in some range of stamps. `None` if that is not possible.

        Another process may just have deleted one of the rows, and erased the files that had it. So
        such a file is withdrawn, and saved again without the row while no one else can write.
        """
        if (key := self._write(segment, snapshot)) is None:
            return None
        is_intact = False
        try:
            is_intact = bool(self._still_live(segment, snapshot).all())
        finally:
            if not is_intact:
                self.delete(key)
        if is_intact:
            return key
        with self._backend.lock():
            live = self._still_live(segment, snapshot)
            return self._write(segment.only(live), snapshot) if live.any() else None

    def delete(self, key: SegmentKey) -> None:
        self._files.delete(key)

    def remove_all_but(self, keys: Collection[SegmentKey]) -> None:
        """Half-written files and those of other layouts go too."""
        self._files.remove(keep=keys)

    def _write(self, segment: Segment, snapshot: Snapshot) -> SegmentKey | None:
        stamps = segment.stamps
        key = SegmentKey(_origin(snapshot), int(stamps.min()), int(stamps.max()), len(stamps))
        return key if self._files.write(key, snapshot, segment._asdict()) else None

    def _still_live(self, segment: Segment, snapshot: Snapshot) -> Mask:
        """Which of a segment's rows the table's newest version has."""
        stamps = segment.stamps
        newest = Table.open(self._backend, snapshot.table)
        if newest is None or newest.settings.table_id != snapshot.table.settings.table_id:
            return np.zeros(len(stamps), bool)
        if newest.version == snapshot.table.version:
            return np.ones(len(stamps), bool)
        found = newest.scan(["stamp"], f"stamp BETWEEN {stamps.min()} AND {stamps.max()}")
        return np.isin(stamps, found["stamp"].to_numpy())


def _origin(snapshot: Snapshot) -> int:
    described = f"{snapshot.table.settings.table_id} {terms.VERSION} {STEMMER_VERSION}"
    return xxhash.xxh32_intdigest(described.encode())
