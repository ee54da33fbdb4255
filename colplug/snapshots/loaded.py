"""Every passage's row and vectors where a search can reach them: in segments, and then a tail."""

from collections.abc import Iterator, Sequence

import numpy as np

from colplug.quantization.codec import Packed
from colplug.snapshots.derived_files import match_saved
from colplug.snapshots.joined import Joined, TailOnly, join
from colplug.snapshots.read_size import ReadSize, memory_of
from colplug.snapshots.records import RecordLayout, load_row, read_passages
from colplug.snapshots.segment_file import MappedSegment
from colplug.snapshots.slots import PerSlot, Slots
from colplug.storage.rows import Row
from colplug.utils.arrays import GrowableArray, Ints, Mask, offsets_of, scatter

READ_VECTORS = 1 << 19  # How many are read from the table at a time.
READ_ROWS = 16_384
_LARGEST_TAIL = 1 << 38  # Addresses are set aside for the tail, and there are only so many.


def record_bytes(slots: Slots, span: slice = slice(None)) -> int:
    """What the vectors and the means of some slots' live rows take."""
    if not (rows := int(np.count_nonzero(slots.live[span]))):
        return 0
    layout = RecordLayout(slots.table.codec)
    vectors = int(slots.lengths[span].sum(where=slots.live[span]))
    return (vectors + rows * layout.mean_units) * layout.unit_bytes


class LoadedPassages(PerSlot):
    """A copy of the table, by slot. The first slots are in `segments`, which ascend.

    The rest are the tail, in at most about `budget` bytes of this process's own memory.
    """

    def __init__(self, slots: Slots, segments: Sequence[MappedSegment], budget: int) -> None:
        super().__init__()
        self.segments = segments
        self.tail_bytes = 0
        self._budget = min(budget, _LARGEST_TAIL)
        self._layout = RecordLayout(slots.table.codec)
        self._read_size = ReadSize(READ_ROWS)
        self._starts = GrowableArray(np.zeros(0, np.int64))  # Of each slot's record.
        self._row_sizes = np.zeros(0, np.int64)  # Of the slots in segments.
        self._tail_rows: dict[int, Row] = {}
        unit = self._layout.unit_bytes
        self._records: Joined
        if segments:
            self._records = join(segments, unit, self._budget)
            self._place(slots)
        else:
            self._records = TailOnly(np.zeros((0, unit), np.uint8), record_bytes(slots) // unit)

    def _place(self, slots: Slots) -> None:
        """Find the first slots' records in the segments."""
        pairs = zip(self.segments, self._records.firsts, strict=True)
        starts = np.concatenate([segment.arrays["starts"] + first for segment, first in pairs])
        row_sizes = np.concatenate([segment.arrays["row_sizes"] for segment in self.segments])
        saved = match_saved(np.concatenate([segment.stamps for segment in self.segments]), slots)
        self._starts.extend(scatter(starts[saved.rows], saved.slots))
        self._row_sizes = scatter(row_sizes[saved.rows], saved.slots)
        self._restored(slots, saved.slots)

    def vectors(self, slots: Slots, which: Ints) -> Packed:
        """The vectors of some live slots."""
        lengths = slots.lengths[which]
        found = self._records.runs(self._starts.values[which], self._layout.mean_units + lengths)
        return self._layout.vectors(*found, lengths)

    def rows(self, slots: Slots, which: Ints) -> list[Row]:
        """The rows of some live slots."""
        shared = self._shared_rows(slots, which) if self.segments else iter(())
        return [self._tail_rows.get(slot) or next(shared) for slot in which.tolist()]

    def _shared_rows(self, slots: Slots, which: Ints) -> Iterator[Row]:
        """The rows of those of the slots that are in segments."""
        layout = self._layout
        which = which[which < len(self._row_sizes)]
        sizes = self._row_sizes[which]
        starts = self._starts.values[which] + layout.mean_units + slots.lengths[which]
        records, starts = self._records.runs(starts, layout.units(sizes))
        data = records.reshape(-1).data
        for start, size in zip((starts * layout.unit_bytes).tolist(), sizes.tolist(), strict=True):
            yield load_row(data[start : start + size])

    def fill(self, slots: Slots, limit: int) -> bool:
        """Load what `slots` add, unless the tail would outgrow `limit`. Returns whether it did."""
        while self._fits(slots, min(limit, self._budget)):
            if self.size >= slots.size:
                return True
            self.advance(slots)
        return False

    def _fits(self, slots: Slots, limit: int) -> bool:
        """Whether the limit holds all the tail's vectors, and the rows that have been read."""
        with self._lock:
            return self.tail_bytes + record_bytes(slots, slice(self.size, None)) <= limit

    def _step_ends(self, slots: Slots) -> Iterator[int]:
        while self.size < slots.size:
            yield self.size + self._read_size.rows_within(slots.lengths[self.size :], READ_VECTORS)

    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        rows, packed = read_passages(slots, which)
        records = self._layout.pack(packed, [b""] * len(rows))  # Rows are quicker left as they are.
        starts = len(self._records) + offsets_of(self._layout.mean_units + packed.lengths)[:-1]
        self._starts.extend(scatter(starts, live))
        self._records.extend(records)
        self._tail_rows.update(zip(which.tolist(), rows, strict=True))
        row_bytes = sum(map(memory_of, rows))
        self._read_size.observe(len(rows), row_bytes)
        self.tail_bytes += records.nbytes + row_bytes
