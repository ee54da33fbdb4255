"""Which segments hold a table's vectors and rows. Each has the live rows of one range of stamps."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from colplug.snapshots import loaded
from colplug.snapshots.joined import RECORDS
from colplug.snapshots.loaded import record_bytes
from colplug.snapshots.read_size import ReadSize
from colplug.snapshots.records import RecordLayout, dump_row, read_passages
from colplug.snapshots.segment_file import MappedSegment
from colplug.snapshots.segments import Segments, is_worn, lacks_rows, span_of
from colplug.snapshots.slots import Slots
from colplug.utils.arrays import Array, Ints, offsets_of
from colplug.utils.parallel import spread

SEGMENT_BYTES = 256 << 20  # About a second's work, which is what a kill or a deletion can cost.
_KIND = "passages"
_FILES_A_STEP = 8  # Checked on all cores, while a fork or an exit waits.


class PassageSegments:
    """Finds a table's segments, and builds those that are missing, up to `most_bytes` in all."""

    def __init__(self, segments: Segments, most_bytes: int) -> None:
        self._segments = segments
        self._most_bytes = most_bytes
        self._checked: dict[Path, MappedSegment | None] = {}

    def are_current(self, used: Sequence[MappedSegment], slots: Slots) -> bool:
        """Whether these are the very segments that the folder has, and none is worn."""
        are_listed = {segment.path for segment in used} == set(self._segments.listed(_KIND))
        return are_listed and not any(is_worn(segment, slots) for segment in used)

    def update(self, slots: Slots, tail_bytes: int) -> list[MappedSegment]:
        """Segments, ascending, that leave at most `tail_bytes` of vectors, if that can be done."""
        while True:
            kept = self._usable(slots)
            is_whole = not _first_gap(kept, slots, tail_bytes)
            is_allowed = self._segments.can_write and record_bytes(slots) <= self._most_bytes
            if is_whole or not is_allowed:
                return kept
            with self._segments.building() as has_turn:
                kept = self._usable(slots)  # Another process may have built it meanwhile.
                if has_turn and (gap := _first_gap(kept, slots, tail_bytes)):
                    self._build(slots, gap, kept)
                    tail_bytes = 0  # Once begun, all is shared, so the next process reads nothing.

    def _usable(self, slots: Slots) -> list[MappedSegment]:
        """The folder's sound segments that suit this version, ascending. The others are removed."""
        known = self._checked
        checked = {path: known.get(path) for path in self._segments.listed(_KIND)}
        new = [path for path, segment in checked.items() if segment is None]
        for paths in itertools.batched(new, _FILES_A_STEP, strict=False):
            checked.update(zip(paths, spread(self._segments.open, paths), strict=True))
        self._checked = checked
        kept: list[MappedSegment] = []
        for segment in sorted(filter(None, checked.values()), key=_widest_first):
            overlaps = bool(kept) and segment.first_stamp <= kept[-1].last_stamp
            if overlaps or is_worn(segment, slots) or lacks_rows(segment, slots):
                self._segments.discard(segment.path, slots)
            else:
                kept.append(segment)
        return kept

    def _build(self, slots: Slots, gap: slice, kept: list[MappedSegment]) -> None:
        """Write one segment, from the gap's start. A small one just before that is taken in."""
        used = sum(segment.status.st_size for segment in kept)
        self._segments.check_room(record_bytes(slots) - used)
        before = [segment for segment in kept if span_of(segment, slots).stop <= gap.start]
        if before and before[-1].status.st_size + record_bytes(slots, gap) <= SEGMENT_BYTES:
            gap = slice(span_of(before[-1], slots).start, gap.stop)
            used -= before[-1].status.st_size
        arrays = _read_segment(slots, gap.start + np.flatnonzero(slots.live[gap]))
        if used + arrays[RECORDS].nbytes > self._most_bytes:
            raise OSError(f"They would take over {self._most_bytes:,} bytes. Raise cache_bytes.")
        written = self._segments.write(_KIND, (), slots, arrays)
        self._checked[written.path] = written


def _widest_first(segment: MappedSegment) -> tuple[int, int, Path]:
    """An order in which a segment comes before those that it has taken in."""
    return segment.first_stamp, -segment.last_stamp, segment.path


def _first_gap(kept: list[MappedSegment], slots: Slots, tail_bytes: int) -> slice | None:
    """The first slots that no segment has, unless they are the last and take little."""
    start = 0
    for segment in kept:
        span = span_of(segment, slots)
        if slots.live[start : span.start].any():
            return slice(start, span.start)
        start = span.stop
    tail = slice(start, slots.size)
    return tail if record_bytes(slots, tail) > tail_bytes else None


def _read_segment(slots: Slots, wanted: Ints) -> dict[str, Array]:
    """The arrays of a segment with as many of the `wanted` slots as fill it."""
    layout = RecordLayout(slots.table.codec)
    read_size = ReadSize(loaded.READ_ROWS)
    lengths = slots.lengths[wanted]
    records = bytearray()
    row_sizes: list[int] = []
    while (done := len(row_sizes)) < len(wanted) and len(records) < SEGMENT_BYTES:
        count = read_size.rows_within(lengths[done:], loaded.READ_VECTORS)
        rows, packed = read_passages(slots, wanted[done : done + count])
        dumped = list(map(dump_row, rows))
        records += layout.pack(packed, dumped).data
        row_sizes += map(len, dumped)
        read_size.observe(count, sum(row_sizes[done:]))
    sizes = np.array(row_sizes, np.int64)
    return {
        RECORDS: np.frombuffer(records, np.uint8).reshape(-1, layout.unit_bytes),
        "stamps": slots.stamps[wanted[:done]],
        "starts": offsets_of(layout.mean_units + lengths[:done] + layout.units(sizes))[:-1],
        "row_sizes": sizes,
    }
