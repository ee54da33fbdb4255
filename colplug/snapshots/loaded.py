"""Every passage's row, and its vectors laid end to end where the kernels can reach them."""

import logging
import marshal
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from colplug.errors import StorageError
from colplug.quantization.codec import Packed, even_parts
from colplug.snapshots.mapped_array import MappedArray
from colplug.snapshots.slots import PerSlot, Slots
from colplug.storage.rows import Row
from colplug.storage.table import packed_of, rows_of
from colplug.utils.arrays import Array, GrowableArray, Ints, Mask, scatter

logger = logging.getLogger(__name__)

READ_VECTORS = 1 << 19  # How much is read from the table at a time.
Store = TypeVar("Store", bound=GrowableArray)


class LoadedPassages(PerSlot, Generic[Store]):
    def __init__(self, slots: Slots, array: Callable[[Array, int], Store]) -> None:
        super().__init__()
        codec = slots.table.codec
        self._codes = array(np.zeros((0, codec.row_bytes), np.uint8), slots.vector_count)
        self._means = array(np.zeros((0, codec.rotated), np.float16), slots.size)
        self._starts = GrowableArray(np.zeros(0, np.int64))

    @abstractmethod
    def rows(self, which: Ints) -> list[Row]: ...

    @abstractmethod
    def _keep(self, rows: list[Row], live: Mask) -> None: ...

    def vectors(self, slots: Slots, which: Ints) -> Packed:
        starts, means = self._starts.values[which], self._means.values.take(which, axis=0)
        return Packed(self._codes.values, starts, slots.lengths[which], means)

    def _stops(self, slots: Slots) -> Iterator[int]:
        first = self.size
        return (first + part.stop for part in even_parts(slots.lengths[first:], READ_VECTORS))

    def _extend(self, slots: Slots, which: Ints, live: Mask) -> None:
        names = [*Row._fields, *slots.table.vector_columns]
        data = slots.read(which, names) if len(which) else slots.table.schema.empty_table()
        packed, rows = packed_of(data, slots.table.codec), rows_of(data)
        self._starts.extend(scatter(packed.starts + len(self._codes), live))
        self._means.extend(scatter(packed.means, live))
        self._codes.extend(packed.codes)
        self._keep(rows, live)


class InMemory(LoadedPassages[GrowableArray]):
    def __init__(self, slots: Slots) -> None:
        super().__init__(slots, GrowableArray)
        self._rows: list[Any] = []
        self._row_bytes = 0

    @property
    def bytes(self) -> int:
        return self._codes.values.nbytes + self._means.values.nbytes + self._row_bytes

    def rows(self, which: Ints) -> list[Row]:
        return [self._rows[slot] for slot in which.tolist()]

    def _keep(self, rows: list[Row], live: Mask) -> None:
        found = iter(rows)
        self._row_bytes += sum(row.size for row in rows)
        self._rows += [next(found) if alive else None for alive in live.tolist()]


class OnDisk(LoadedPassages[MappedArray]):
    """In scratch files, which fill while searches go on.

    LanceDB takes some thirty times as long to fetch a shortlist.
    """

    def __init__(self, slots: Slots) -> None:
        super().__init__(slots, MappedArray)
        self._rows = MappedArray(np.zeros(0, np.uint8), 0)
        self._row_offsets = GrowableArray(np.zeros(1, np.int64))
        self._stopping = threading.Event()
        self.filling: threading.Thread | None = None
        self.failed, self.process = False, os.getpid()

    def vectors(self, slots: Slots, which: Ints) -> Packed:
        self._means.expect(which, np.ones_like(which))
        packed = super().vectors(slots, which)  # This reads the means, but not yet the codes.
        self._codes.expect(packed.starts, packed.lengths)
        return packed

    def rows(self, which: Ints) -> list[Row]:
        starts, stops = self._row_offsets.values[[which, which + 1]]
        self._rows.expect(starts, stops - starts)
        data, spans = self._rows.values.data, zip(starts.tolist(), stops.tolist(), strict=True)
        return [Row._make(marshal.loads(data[start:stop])) for start, stop in spans]

    def _keep(self, rows: list[Row], live: Mask) -> None:
        parts = [marshal.dumps(tuple(row)) for row in rows]
        sizes = scatter(np.array(list(map(len, parts)), np.int64), live)
        self._row_offsets.extend(len(self._rows) + np.cumsum(sizes))
        self._rows.extend(np.frombuffer(b"".join(parts), np.uint8))

    def is_ready(self, slots: Slots) -> bool:
        """Whether `slots` are covered. A little is added at once, and more in the background."""
        if self.failed or (self.filling and self.filling.is_alive()):
            return False
        if slots.lengths[self.size :].sum() <= READ_VECTORS:
            return self._fill(slots)
        thread = threading.Thread(target=self._fill, args=[slots], name="colplug", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._stopping, thread)  # At exit, it must leave LanceDB.
        self.filling = thread
        return False

    def _fill(self, slots: Slots) -> bool:
        try:
            self.catch_up(slots)
        except StorageError:  # This version is gone. The next search brings a newer one.
            return False
        except OSError as error:
            logger.warning("Vectors cannot be cached on disk, so searches are slower: %s", error)
            self.failed = True
        return not self.failed

    def _stops(self, slots: Slots) -> Iterator[int]:
        return (stop for stop in super()._stops(slots) if not self._stopping.is_set())


def _stop(stopping: threading.Event, thread: threading.Thread) -> None:
    stopping.set()
    if thread is not threading.current_thread():
        thread.join(60)
