"""When BM25's segments are built, merged, saved and loaded. Users never have to think of it.

A search indexes the few rows that are new to its process, and loads saved segments for more. A
writer saves once enough is unsaved, and so does a search that had to index much itself, as in a
table that has no saved segments yet. A small table has no files. Larger saved segments are then
swapped for copies that every process maps.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from colplug.errors import StorageError
from colplug.lexical import sharing
from colplug.lexical.bm25 import Bm25Index, PlacedSegment, padded
from colplug.lexical.building import read_segments
from colplug.lexical.saved import SavedSegments, SegmentKey
from colplug.lexical.segment import MOST_ROWS, Segment, merged
from colplug.quantization.codec import even_parts
from colplug.snapshots.segment_file import MappedSegment
from colplug.snapshots.snapshot import Snapshot, SnapshotCaches
from colplug.snapshots.upkeep import Upkeep
from colplug.storage.backends.base import Backend
from colplug.utils.arrays import Ints, Mask
from colplug.utils.locks import Busy, Lock

# The work of indexing a row is judged by its number of vectors, which is known without reading it.
_ROW_WORK = 32  # What is added for the row itself.
UNSAVED_WORK = 200_000  # What a process may have to index on opening.
_READ_WORK = 1 << 20  # What is read from the table at a time.
SEGMENT_WORK = 256 * MOST_ROWS  # The most for one segment, which bounds the memory of a merge.
_MERGE_RATIO = 3  # A segment is merged with all that follow it, unless it is this much larger.


class Bm25Indexer:
    """Keeps one table's BM25 index in step with its snapshots, in memory and in saved files."""

    def __init__(self, backend: Backend) -> None:
        self._saved = SavedSegments(backend)
        self._indexes: weakref.WeakKeyDictionary[SnapshotCaches, Bm25Index]
        self._indexes = weakref.WeakKeyDictionary()
        self._last_listed: list[SegmentKey] | None = None
        self._indexing = Lock()
        self._saving = Lock()
        self._upkeep = Upkeep()
        self._unshared_rows = 0  # What was left after the last try at sharing.

    def index(self, snapshot: Snapshot) -> Bm25Index:
        """An index that has every live row of the snapshot."""
        index = self._covering(snapshot)
        if self._upkeep.is_time() and self._is_sharing_due(index, snapshot):
            self._upkeep.start(lambda: self._share(snapshot))
        return index

    def warm(self, snapshot: Snapshot) -> None:
        """Load or build the index now."""
        if self._is_sharing_due(self._covering(snapshot), snapshot):
            self._share(snapshot)

    def _covering(self, snapshot: Snapshot) -> Bm25Index:
        index = self._indexes.get(snapshot.caches)
        if index is not None and index.covers(snapshot):
            return index
        with self._indexing:
            index = self._indexes.get(snapshot.caches) or Bm25Index([], np.zeros(0, bool))
            missing = index.missing(snapshot)
            if _is_much(snapshot, missing):
                index = _with_shared(index, sharing.open_shared(snapshot), snapshot)
                self._indexes[snapshot.caches] = index
                missing = index.missing(snapshot)
            is_much = _is_much(snapshot, missing)
            for placed in self._gather(snapshot, missing, self._saved.listed() if is_much else []):
                # Each step is kept, in case the version is cleaned up and the search starts again.
                index = self._indexes[snapshot.caches] = _extended(index, placed)
        if is_much:
            with contextlib.suppress(StorageError):  # The search itself has what it needs.
                self._last_listed = None
                self.after_write(snapshot)
        return index

    def _is_sharing_due(self, index: Bm25Index, snapshot: Snapshot) -> bool:
        has_grown = _unshared_rows(index) - self._unshared_rows >= sharing.SHARED_ROWS
        files = [placed.file for placed in index.segments if placed.file]
        is_due = has_grown or sharing.have_changed(files, snapshot)
        return is_due and snapshot.caches.segments.can_write

    def _share(self, snapshot: Snapshot) -> None:
        """Make the index again, from shared copies as far as there are any."""
        copies = sharing.share(self._saved, snapshot)
        with Busy():
            index = _with_shared(Bm25Index([], np.zeros(0, bool)), copies, snapshot)
            for placed in self._gather(snapshot, index.missing(snapshot), []):
                index = _extended(index, placed)
        with self._indexing:
            self._indexes[snapshot.caches] = index
        if snapshot.caches.segments.can_write:
            self._unshared_rows = _unshared_rows(index)

    def after_write(self, snapshot: Snapshot, *, thorough: bool = False) -> None:
        """Save segments if that is due. With `thorough`, the files then hold just the live rows."""
        known = self._last_listed
        if not thorough and known is not None and not _is_due(snapshot, known):
            return
        with self._saving:
            self._last_listed = None
            listed = self._saved.listed()
            if thorough or _is_due(snapshot, listed):
                self._save(snapshot, listed, thorough=thorough)
                listed = self._saved.listed()
            self._last_listed = listed

    def saved_bytes(self) -> int:
        return self._saved.size()

    def _save(self, snapshot: Snapshot, listed: list[SegmentKey], *, thorough: bool) -> None:
        """Keep the files that are still good, write the other rows, and delete the other files."""
        kept = _worth_keeping(snapshot, listed, thorough=thorough)
        if thorough:
            kept = [key for key in kept if self._holds_only_live_rows(key, snapshot)]
        kept = _without_small_tail(snapshot, kept)
        written: list[SegmentKey] = []
        for slots in _unsaved_ranges(snapshot, kept):
            wanted = np.zeros(snapshot.size, bool)
            wanted[slots] = True
            parts = [part.segment for part in self._gather(snapshot, wanted, listed)]
            if key := self._saved.save(merged(parts), snapshot):
                written.append(key)
            elif thorough:
                break
            else:
                return  # The old files are better than none.
        if thorough:
            self._saved.remove_all_but([*kept, *written])
        for key in set(listed) - {*kept, *written}:
            self._saved.delete(key)

    def _holds_only_live_rows(self, key: SegmentKey, snapshot: Snapshot) -> bool:
        segment = self._saved.load(key, snapshot)
        own = key.slots(snapshot)
        live_stamps = snapshot.stamps[own][snapshot.live[own]]
        return segment is not None and np.array_equal(np.sort(segment.stamps), live_stamps)

    def _gather(
        self, snapshot: Snapshot, wanted: Mask, listed: Sequence[SegmentKey]
    ) -> Iterator[PlacedSegment]:
        """Segments with each `wanted` slot once: from memory, else from files, else the table."""
        wanted = wanted.copy()
        index = self._indexes.get(snapshot.caches)
        for placed in index.segments if index else []:
            if wanted[placed.extent].any():
                yield from _take(snapshot, placed.segment, wanted)
        waiting = list(listed)
        for key in waiting:
            if not (key.is_for(snapshot) and wanted[key.slots(snapshot)].any()):
                continue
            if segment := self._saved.load(key, snapshot):
                yield from _take(snapshot, segment, wanted)
            else:  # Another process may have just replaced the file, so its successor is tried.
                waiting += [new for new in self._saved.listed() if new not in waiting]
        for slots in _split(snapshot, np.flatnonzero(wanted), _READ_WORK):
            for segment in read_segments(snapshot, slots):
                yield from _take(snapshot, segment, wanted)


def _take(
    snapshot: Snapshot, segment: Segment, wanted: Mask, file: MappedSegment | None = None
) -> Iterator[PlacedSegment]:
    """The part of a segment that is `wanted`, if any. Its slots are then wanted no more.

    A segment that is mapped from a `file` stays whole, as a part would be a private copy.
    """
    slots = np.searchsorted(snapshot.stamps, segment.stamps).clip(max=snapshot.size - 1)
    useful = wanted[slots] & (snapshot.stamps[slots] == segment.stamps)
    if useful.any():
        wanted[slots[useful]] = False
        if file:
            yield PlacedSegment(segment, slots, useful, file)
        else:
            yield PlacedSegment(segment.only(useful), slots[useful], useful[useful])


def _with_shared(index: Bm25Index, files: Iterable[MappedSegment], snapshot: Snapshot) -> Bm25Index:
    """With the rows that it lacks and these files have."""
    wanted = index.missing(snapshot)
    for file in files:
        for placed in _take(snapshot, Segment(**file.arrays), wanted, file):
            index = _extended(index, placed)
    return index


def _unshared_rows(index: Bm25Index) -> int:
    return sum(len(placed.places) for placed in index.segments if not placed.file)


def _extended(index: Bm25Index, new: PlacedSegment) -> Bm25Index:
    """With one more segment. Small ones are merged, so there are few and a row is seldom moved."""
    shared = [placed for placed in (*index.segments, new) if placed.file]
    own = [placed for placed in (*index.segments, new) if not placed.file]
    first = _merge_from([(len(placed.places), placed.total_length) for placed in own]) if own else 0
    if len(tail := own[first:]) > 1:
        slots = np.concatenate([placed.slots for placed in tail])
        segment = merged([placed.segment for placed in tail])
        own[first:] = [PlacedSegment(segment, slots, np.ones(len(slots), bool))]
    covered = padded(index.covered, new.extent.stop).copy()
    covered[new.slots] = True
    return Bm25Index([*shared, *own], covered)


def _merge_from(sizes: Sequence[tuple[int, int]]) -> int:
    """Given segments' rows and work, the first of those at the end that should become one."""
    first = len(sizes) - 1
    rows, work = sizes[first]
    for earlier_rows, earlier_work in reversed(sizes[:-1]):
        too_large = rows + earlier_rows > MOST_ROWS or work + earlier_work > SEGMENT_WORK
        if too_large or earlier_work > _MERGE_RATIO * work:
            break
        rows += earlier_rows
        work += earlier_work
        first -= 1
    return first


def _work(snapshot: Snapshot, slots: Ints) -> Ints:
    return snapshot.lengths[slots] + _ROW_WORK


def _is_much(snapshot: Snapshot, mask: Mask) -> bool:
    """Whether these rows would take a noticeable time to index."""
    if np.count_nonzero(mask) * _ROW_WORK > UNSAVED_WORK:
        return True
    return int(_work(snapshot, np.flatnonzero(mask)).sum()) > UNSAVED_WORK


def _split(snapshot: Snapshot, slots: Ints, work: int) -> list[Ints]:
    """Runs of the slots with about so much work each, and at most `MOST_ROWS` rows."""
    if not len(slots):
        return []
    each = np.maximum(_work(snapshot, slots), work // MOST_ROWS)
    return [slots[part] for part in even_parts(each, work)]


def _is_due(snapshot: Snapshot, listed: Sequence[SegmentKey]) -> bool:
    kept = _worth_keeping(snapshot, listed, thorough=False)
    return len(kept) < len(listed) or _is_much(snapshot, _unsaved(snapshot, kept))


def _worth_keeping(
    snapshot: Snapshot, listed: Sequence[SegmentKey], *, thorough: bool
) -> list[SegmentKey]:
    """The table's own files that overlap no larger one and are mostly live, in order of stamps."""
    if thorough and not _is_much(snapshot, snapshot.live):
        return []
    kept: list[SegmentKey] = []
    for key in listed:
        if not key.is_for(snapshot) or any(key.overlaps(other) for other in kept):
            continue
        may_be_newer = key.last_stamp > snapshot.last_stamp  # Another writer has just saved it.
        if (may_be_newer and not thorough) or 2 * key.live_rows(snapshot) > key.rows:
            kept.append(key)
    return sorted(kept)


def _without_small_tail(snapshot: Snapshot, kept: list[SegmentKey]) -> list[SegmentKey]:
    """Without the last files, where they are better written again with the rows after them."""
    ranges = [key.slots(snapshot) for key in kept]
    ranges.append(slice(ranges[-1].stop if ranges else 0, snapshot.size))
    live_slots = (own.start + np.flatnonzero(snapshot.live[own]) for own in ranges)
    sizes = [(len(slots), int(_work(snapshot, slots).sum())) for slots in live_slots]
    return kept[: _merge_from(sizes)] if sizes[-1][0] else kept


def _unsaved(snapshot: Snapshot, kept: Sequence[SegmentKey]) -> Mask:
    unsaved = snapshot.live.copy()
    for key in kept:
        unsaved[key.slots(snapshot)] = False
    return unsaved


def _unsaved_ranges(snapshot: Snapshot, kept: Sequence[SegmentKey]) -> Iterator[Ints]:
    """The live slots of each file that is to be written around those that are `kept`."""
    if not kept and not _is_much(snapshot, snapshot.live):
        return
    edges = [slice(0, 0), *(key.slots(snapshot) for key in kept), slice(snapshot.size, None)]
    for before, after in itertools.pairwise(edges):
        slots = before.stop + np.flatnonzero(snapshot.live[before.stop : after.start])
        yield from _split(snapshot, slots, SEGMENT_WORK)
