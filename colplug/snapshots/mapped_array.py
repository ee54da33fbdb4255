"""Arrays in files that the system pages in and out.

The files have no names, so they go when the process does, and nothing stale is ever found in them.
"""

import mmap
import sys
import tempfile
import weakref

import numpy as np

from colplug.utils.array_files import cache_folder
from colplug.utils.arrays import Array, GrowableArray, Ints

_SCATTERED_RUNS = 3_000  # More runs than this are a scan, which the system reads ahead by itself.
# After this many major page faults between two reads, so many reads are prefetched with madvise.
_FAULTS = 32
_PREFETCHED_READS = 500


class MappedArray(GrowableArray):
    """Written as a file, so that a full disk is an error and not a signal, and read as memory."""

    def __init__(self, initial: Array, expected: int) -> None:
        super().__init__(initial, expected)
        self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False  # A thread may yet be writing.
        self._mapped: mmap.mmap | None = None
        self._faults = sys.maxsize  # The process's count at the last read.
        self._reads_to_prefetch = 0

    def extend(self, more: Array) -> None:
        end = len(self.values) + len(more)
        self._file.seek(self.values.nbytes)  # On Windows, mapping a file rewinds it.
        self._file.write(more.data)
        self._file.flush()
        if end > len(self._buffer):
            room = 2 * max(end, self._expected)
            size = max(1, room * more[0].nbytes)
            self._file.truncate(size)
            self._mapped = mmap.mmap(self._file.fileno(), size)
            self._buffer = np.ndarray((room, *more.shape[1:]), more.dtype, self._mapped)
        self.values = self._buffer[:end]
        # Reading each page now maps it, which spares searches the page faults.
        added = self.values[end - len(more) :].ravel()
        added[:: mmap.PAGESIZE // more.itemsize].sum()

    def expect(self, starts: Ints, lengths: Ints) -> None:
        """Prefetch these runs of rows, if the process has lately been waiting for the disk.

        Left to itself, the system fetches them one by one, each with far more around it.
        """
        if sys.platform == "win32" or self._mapped is None or len(starts) > _SCATTERED_RUNS:
            return
        import resource

        faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
        if faults - self._faults > _FAULTS:
            self._reads_to_prefetch = _PREFETCHED_READS
        self._faults = faults
        if self._reads_to_prefetch <= 0:
            return
        self._reads_to_prefetch -= 1
        width = self._buffer[:1].nbytes
        firsts = starts * width // mmap.PAGESIZE * mmap.PAGESIZE
        stops = (starts + lengths) * width
        for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True):
            if stop > first:
                self._mapped.madvise(mmap.MADV_WILLNEED, first, stop - first)
