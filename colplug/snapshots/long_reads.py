"""Reads that may outlast their version, such as a `find` of everything, or a copy.

A writer can remove old versions at any time. Rows never change, so a read that loses its version
keeps what it has, and goes on in the newest with just the rows that it lacks. Its result is still
exactly one version: the last.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from colplug.filters.tree import Filter
from colplug.snapshots.snapshot import Snapshot
from colplug.snapshots.tracker import SnapshotTracker
from colplug.storage.table import Table
from colplug.utils.arrays import Ints

type Fetch[T] = Callable[[Snapshot, Ints], Iterable[T]]
"""Gives one value for each of some ascending slots, as it reads them."""

_FILTER_PARTS = 32


class _ByStamp[T]:
    """Remembers each value that `fetch` gives, under its row's stamp."""

    def __init__(self, fetch: Fetch[T]) -> None:
        self._fetch = fetch
        self.values: dict[int, T] = {}

    def of(self, snapshot: Snapshot, slots: Ints) -> list[T]:
        stamps = snapshot.stamps[slots].tolist()
        missing = [i for i, stamp in enumerate(stamps) if stamp not in self.values]
        for i, value in zip(missing, self._fetch(snapshot, slots[missing]), strict=True):
            self.values[stamps[i]] = value
        return [self.values[stamp] for stamp in stamps]


def read_one_version[T](
    tracker: SnapshotTracker, tree: Filter | None, fetch: Fetch[T], page: slice = slice(None)
) -> tuple[Table, list[T]]:
    """A version, and what `fetch` gives for a `page` of its matching rows, in order of writing."""

    def judge(snapshot: Snapshot, slots: Ints) -> Iterator[bool]:
        for part in np.array_split(slots, _FILTER_PARTS):
            among = np.zeros(snapshot.size, bool)
            among[part] = True
            yield from snapshot.mask(tree, among)[part].tolist()

    verdicts = _ByStamp(judge)
    fetched = _ByStamp(fetch)
    is_retry = False

    def matching(snapshot: Snapshot) -> Ints:
        """A filter can be slow too. From the second try on, its verdicts are remembered."""
        nonlocal is_retry
        if is_retry:
            live = np.flatnonzero(snapshot.live)
            return np.compress(verdicts.of(snapshot, live), live)
        is_retry = tree is not None
        return np.flatnonzero(snapshot.mask(tree))

    def work(snapshot: Snapshot) -> tuple[Table, list[T]]:
        return snapshot.table, fetched.of(snapshot, matching(snapshot)[page])

    return tracker.read(work, lambda: len(verdicts.values) + len(fetched.values))
