"""The centroid index as a segment. A table has one at a time, which every process moves on to.

It has all that the file beside the table leaves out to stay small, so nothing is computed on
opening. Its key is the index's, as `lifecycle` makes them.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from colplug.index.centroid_index import GROWING_ARRAYS, CentroidIndex
from colplug.snapshots.segments import is_worn, lacks_rows, numbers_of
from colplug.snapshots.snapshot import Snapshot

UNSHARED_VECTORS = 500_000  # What a process indexes on its own. A smaller table has no segment.
_KIND = "centroids"


class IndexKey(NamedTuple):
    """What the name of a saved index says, or of a shared one."""

    trained: int  # The last stamp at training.
    covered: int  # The last stamp at saving.
    vector_count: int  # At training.


@dataclass(frozen=True)
class KeyedIndex:
    """An index in this process, and its key when it was trained or loaded."""

    key: IndexKey
    index: CentroidIndex


def open_shared(snapshot: Snapshot, trained_since: int) -> KeyedIndex | None:
    """The shared index, if there is a sound one whose centroids are not older than that stamp."""
    segments = snapshot.caches.segments
    for path in segments.listed(_KIND):
        key = _key_of(path)
        if key and key.trained >= trained_since and (found := segments.open(path, growable=True)):
            if not lacks_rows(found, snapshot, from_start=True):
                return KeyedIndex(key, CentroidIndex.from_segment(found, snapshot, snapshot.cache))
            segments.discard(path, snapshot)
    return None


def is_due(own: KeyedIndex, snapshot: Snapshot) -> bool:
    """Whether `share` has anything to do."""
    if own.index.segment is None and snapshot.vector_count <= UNSHARED_VECTORS:
        return False
    is_current = _is_listed(own, snapshot) and not _needs_writing(own, snapshot)
    return snapshot.caches.segments.can_write and not is_current


def share(own: KeyedIndex, snapshot: Snapshot) -> KeyedIndex:
    """The index to use from now on: another process's segment, or one that is written now."""
    segments = snapshot.caches.segments
    with segments.building() as has_turn:
        if not has_turn:
            return own
        if not _is_listed(own, snapshot):
            own = open_shared(snapshot, own.key.trained) or own
        own.index.catch_up(snapshot)
        if _needs_writing(own, snapshot):
            key = own.key._replace(covered=snapshot.last_stamp)
            arrays = own.index.to_segment(snapshot)
            written = segments.write(_KIND, key, snapshot, arrays, GROWING_ARRAYS)
            own = KeyedIndex(key, CentroidIndex.from_segment(written, snapshot, snapshot.cache))
        segments.remove_others(_KIND, [own.index.segment] if own.index.segment else [])
    return own


def _key_of(path: Path) -> IndexKey | None:
    numbers = numbers_of(path)[1:]
    return IndexKey(*numbers) if len(numbers) == len(IndexKey._fields) else None


def _is_listed(own: KeyedIndex, snapshot: Snapshot) -> bool:
    segment = own.index.segment
    return segment is not None and segment.path in snapshot.caches.segments.listed(_KIND)


def _needs_writing(own: KeyedIndex, snapshot: Snapshot) -> bool:
    segment = own.index.segment
    if segment is None or not _is_listed(own, snapshot) or is_worn(segment, snapshot):
        return True
    return snapshot.vectors_after(own.key.covered) > UNSHARED_VECTORS
