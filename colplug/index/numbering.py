"""From a process's slots to the rows of a shared index, and back.

The two differ once rows are deleted: a process keeps a slot for a row that a later segment lacks,
and a segment keeps a row that a later process never saw. Both are in the order of writing.
"""

import numpy as np

from colplug.simd.jit import kernel
from colplug.snapshots.derived_files import SavedRows
from colplug.utils.arrays import Array, Ints, Mask

_ENDLESS = 1 << 62


class Numbering:
    """The first slots have the `saved` rows. Each later slot has the next row after all those."""

    def __init__(self, saved: SavedRows) -> None:
        self.is_same = bool(saved.slots.all() and saved.rows.all())
        """Whether each slot is its own row, so that nothing need be moved."""
        self._saved_rows = len(saved.rows)
        self._shift = len(saved.rows) - len(saved.slots)
        slots = np.flatnonzero(saved.slots)
        rows = np.flatnonzero(saved.rows)
        breaks = (np.diff(slots, prepend=-2) != 1) | (np.diff(rows, prepend=-2) != 1)
        firsts = np.flatnonzero(breaks)
        # Runs in which slots and rows both count up by one. The last is that of the later slots.
        self._first_slots = np.append(slots[firsts], len(saved.slots))
        self._first_rows = np.append(rows[firsts], len(saved.rows))
        self._lengths = np.append(np.diff(firsts, append=len(slots)), _ENDLESS)
        self._last_mask: tuple[Mask, Mask] | None = None

    def by_row(self, values: Array) -> Array:
        """Values of the first slots, moved to their rows. A row that has no slot gets zero."""
        moved = np.zeros(max(self._saved_rows, len(values) + self._shift), values.dtype)
        runs = self._first_slots, self._first_rows, self._lengths
        _copy_runs(values.view(np.uint8), *runs, values.itemsize, moved.view(np.uint8))
        return moved

    def mask_by_row(self, mask: Mask) -> Mask:
        """`by_row`, at no cost for the mask of the last call. Neither may be changed."""
        last = self._last_mask
        if last is None or last[0] is not mask:
            last = self._last_mask = mask, self.by_row(mask)
        return last[1]

    def slots_of(self, rows: Ints) -> Ints:
        """The slots of some rows that have one."""
        runs = np.searchsorted(self._first_rows, rows, "right") - 1
        slots: Ints = rows - self._first_rows[runs] + self._first_slots[runs]
        return slots


@kernel
def _copy_runs(
    source: Array, starts: Ints, targets: Ints, lengths: Ints, item_bytes: int, out: Array
) -> None:
    """Copy (runs,) runs of items between two arrays of bytes, as far as the source reaches."""
    items = len(source) // item_bytes
    for run in range(len(starts)):
        size = min(lengths[run], items - starts[run]) * item_bytes
        read = source[starts[run] * item_bytes :]
        written = out[targets[run] * item_bytes :]
        for i in range(size):
            written[i] = read[i]
