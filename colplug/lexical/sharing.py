"""BM25's larger saved segments, copied to this machine as files that every process maps."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from colplug.lexical.saved import SavedSegments, SegmentKey
from colplug.lexical.segment import Segment
from colplug.snapshots.segment_file import MappedSegment
from colplug.snapshots.segments import check_newest, is_worn, numbers_of
from colplug.snapshots.snapshot import Snapshot

SHARED_ROWS = 4_000  # A segment with fewer is not worth a file.
_KIND = "bm25"


def open_shared(snapshot: Snapshot) -> Iterator[MappedSegment]:
    """The copies that there are, if their terms were made by today's rules."""
    segments = snapshot.caches.segments
    for path in segments.listed(_KIND):
        key = _key_of(path)
        if key and key.is_for(snapshot) and (found := segments.open(path)):
            yield found


def have_changed(used: Sequence[MappedSegment], snapshot: Snapshot) -> bool:
    """Whether any of these copies has been removed, or should be."""
    listed = snapshot.caches.segments.listed(_KIND) if used else []
    return any(copy.path not in listed or is_worn(copy, snapshot) for copy in used)


def share(saved: SavedSegments, snapshot: Snapshot) -> list[MappedSegment]:
    """A copy of each larger saved segment, as far as they can be written. Others are removed."""
    segments = snapshot.caches.segments
    keys = [key for key in saved.listed() if key.is_for(snapshot) and key.rows >= SHARED_ROWS]
    if any(key.last_stamp > snapshot.last_stamp for key in keys):
        check_newest(snapshot)  # Or a copy would lack rows that are new, and not deleted.
    copies: list[MappedSegment] = []
    if not (keys or segments.listed(_KIND)):
        return copies
    with segments.building() as has_turn:
        sound = (copy for copy in open_shared(snapshot) if not is_worn(copy, snapshot))
        found = {_key_of(copy.path): copy for copy in sound}
        copies += [found[key] for key in keys if key in found]
        if has_turn:
            for key in (key for key in keys if key not in found):
                if segment := _live_part(saved, key, snapshot):
                    copies.append(segments.write(_KIND, key, snapshot, segment._asdict()))
            segments.remove_others(_KIND, copies)
    return copies


def _key_of(path: Path) -> SegmentKey | None:
    numbers = numbers_of(path)[1:]
    return SegmentKey(*numbers) if len(numbers) == len(SegmentKey._fields) else None


def _live_part(saved: SavedSegments, key: SegmentKey, snapshot: Snapshot) -> Segment | None:
    span = key.slots(snapshot)
    if (segment := saved.load(key, snapshot)) is None:
        return None
    live = np.isin(segment.stamps, snapshot.stamps[span][snapshot.live[span]])
    return segment.only(live) if live.any() else None
