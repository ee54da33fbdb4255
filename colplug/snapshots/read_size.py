"""Keeps bulk reads small in bytes, though a row's size is known only once it has been read."""

import sys

import numpy as np

from colplug.storage.rows import Row
from colplug.utils.arrays import Ints

READ_BYTES = 16 << 20  # Of text and metadata in one read.
_FIRST_ROWS = 64
_GROWTH = 8  # A read has at most this many times the rows of the largest before it.


class ReadSize:
    """How many rows the next read should take, judged by the reads before it."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self.rows = min(_FIRST_ROWS, most_rows)

    def observe(self, rows: int, size: int) -> None:
        """Learn from a read of so many rows, which took `size` bytes."""
        if rows:
            fitting = READ_BYTES * rows // max(size, 1)
            tried = max(self.rows, _GROWTH * rows)
            self.rows = max(1, min(fitting, tried, self._most_rows))

    def rows_within(self, lengths: Ints, vectors: int) -> int:
        """How many of the rows with these lengths to read next, for about so many `vectors`."""
        totals = np.cumsum(lengths[: self.rows])
        return min(len(totals), int(np.searchsorted(totals, vectors)) + 1)


def memory_of(row: Row) -> int:
    """The bytes that a row takes in memory. A character can take four."""
    return sys.getsizeof(row) + sum(map(sys.getsizeof, filter(None, row)))
