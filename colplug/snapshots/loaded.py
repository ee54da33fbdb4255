"""Every passage's row, and its vectors laid end to end where the kernels can reach them."""

import logging
import marshal
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from colplug.errors import StorageError
from colplug.quantization.codec import Packed
from colplug.snapshots.mapped_array import MappedArray
from colplug.snapshots.read_size import READ_BYTES, ReadSize, memory_of
from colplug.snapshots.slots import PerSlot, Slots
from colplug.storage.rows import Row
from colplug.storage.table import packed_of, rows_of
from colplug.utils.arrays import Array, GrowableArray, Ints, Mask, scatter

logger = logging.getLogger(__name__)

READ_VECTORS = 1 << 19  # How many are read from the table at a time.
READ_ROWS = 16_384


def vector_bytes(slots: Slots) -> int:
    """What the live rows' stored vectors take."""
    return slots.vector_count * slots.table.codec.row_bytes if slots.vector_count else 0


class LoadedPassages[Store: GrowableArray](PerSlot):
    """A copy of the table, by slot, that takes at most about `budget` bytes."""

    def __init__(self, slots: Slots, budget: int, array: Callable[[Array, int], Store]) -> None:
        super().__init__()
        codec = slots.table.codec
        self._budget = budget
        self._codes = array(np.zeros((0, codec.row_bytes), np.uint8), slots.vector_count)
        self._means = array(np.zeros((0, codec.rotated_dimension), np.float16), slots.size)
        self._starts = GrowableArray(np.zeros(0, np.int64))
        self._row_bytes = 0
        self._read_size = ReadSize(READ_ROWS)

    @abstractmethod
    def rows(self, which: Ints) -> list[Row]:
        """The rows of some live slots."""

    @abstractmethod
    def fill(self, slots: Slots, *, wait: bool = False) -> bool:
        """Load what `slots` add, or begin to. Returns whether this copy is still of use."""

    @abstractmethod
    def _keep(self, rows: list[Row], live: Mask) -> int:
        """Append the rows of the `live` slots. Returns the bytes that they take."""

    def vectors(self, slots: Slots, which: Ints) -> Packed:
        """The vectors of some live slots. Their codes are not copied."""
        starts = self._starts.values[which]
        means = self._means.values.take(which, axis=0)
        return Packed(self._codes.values, starts, slots.lengths[which], means)

    def _fits(self, slots: Slots) -> bool:
        """Whether the budget holds all the vectors, and the rows that have been read so far."""
        codes = max(self._codes.values.nbytes, vector_bytes(slots))
        return codes + self._means.values.nbytes + self._row_bytes <= self._budget

    def _step_ends(self, slots: Slots) -> Iterator[int]:
        while self.size < slots.size:
            yield self.size + self._read_size.rows_within(slots.lengths[self.size :], READ_VECTORS)

    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        names = [*Row._fields, *slots.table.vector_columns]
        data = slots.read(which, names) if len(which) else slots.table.schema.empty_table()
        packed = packed_of(data, slots.table.codec)
        rows = rows_of(data)
        self._starts.extend(scatter(packed.starts + len(self._codes), live))
        self._means.extend(scatter(packed.means, live))
        self._codes.extend(packed.codes)
        size = self._keep(rows, live)
        self._row_bytes += size
        self._read_size.observe(len(rows), size)


class InMemory(LoadedPassages[GrowableArray]):
    """The copy in this process's own memory."""

    def __init__(self, slots: Slots, budget: int) -> None:
        super().__init__(slots, budget, GrowableArray)
        self._rows: list[Any] = []  # `None` for a slot that was dead when it was reached.

    def rows(self, which: Ints) -> list[Row]:
        return [self._rows[slot] for slot in which.tolist()]

    def fill(self, slots: Slots, *, wait: bool = False) -> bool:
        while self._fits(slots):
            if self.size >= slots.size:
                return True
            self.advance(slots)
        return False

    def _keep(self, rows: list[Row], live: Mask) -> int:
        found = iter(rows)
        self._rows += [next(found) if alive else None for alive in live.tolist()]
        return sum(map(memory_of, rows))


class OnDisk(LoadedPassages[MappedArray]):
    """The copy in scratch files, which fill while searches go on.

    LanceDB takes some thirty times as long to fetch a shortlist.
    """

    def __init__(self, slots: Slots, budget: int) -> None:
        super().__init__(slots, budget, MappedArray)
        self._rows = MappedArray(np.zeros(0, np.uint8), 0)
        self._row_offsets = GrowableArray(np.zeros(1, np.int64))
        self._filler: threading.Thread | None = None
        self._failed = False
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether a fork shares these files with its parent, and so must not append to them."""
        return self._process != os.getpid()

    def vectors(self, slots: Slots, which: Ints) -> Packed:
        self._means.expect(which, np.ones_like(which))
        packed = super().vectors(slots, which)  # This reads the means, but not yet the codes.
        self._codes.expect(packed.starts, packed.lengths)
        return packed

    def rows(self, which: Ints) -> list[Row]:
        starts, stops = self._row_offsets.values[[which, which + 1]]
        self._rows.expect(starts, stops - starts)
        data = self._rows.values.data
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        return [Row._make(marshal.loads(data[start:stop])) for start, stop in spans]

    def _keep(self, rows: list[Row], live: Mask) -> int:
        parts = [marshal.dumps(tuple(row)) for row in rows]
        sizes = scatter(np.array(list(map(len, parts)), np.int64), live)
        self._row_offsets.extend(len(self._rows) + np.cumsum(sizes))
        self._rows.extend(np.frombuffer(b"".join(parts), np.uint8))
        return int(sizes.sum())

    def fill(self, slots: Slots, *, wait: bool = False) -> bool:
        """A little is added at once, and more in the background."""
        if wait:
            self._load(slots)
        elif self._filler is None or not self._filler.is_alive():
            if slots.lengths[self.size :].sum() <= READ_VECTORS:
                self._load_quietly(slots, row_bytes=self._row_bytes + READ_BYTES)
            if self.size < slots.size and not self._failed:
                # A plain thread, so that a fork or an exit waits for one step and not for all.
                self._filler = threading.Thread(
                    target=self._load_quietly, args=[slots], name="colplug", daemon=True
                )
                self._filler.start()
        return not self._failed

    def _load(self, slots: Slots, row_bytes: float = np.inf) -> None:
        """Take steps until `slots` are covered, or the rows take `row_bytes`."""
        while self.size < slots.size and self._row_bytes < row_bytes:
            if self._failed or not self._fits(slots):
                self._failed = True
                return
            try:
                self.advance(slots)
            except StorageError:
                raise
            except OSError as error:
                self._failed = True
                logger.warning(
                    "Vectors cannot be cached on disk, so searches are slower: %s", error
                )

    def _load_quietly(self, slots: Slots, row_bytes: float = np.inf) -> None:
        try:
            self._load(slots, row_bytes)
        except StorageError as error:
            logger.debug("The next search goes on filling the cache. %s", error)
