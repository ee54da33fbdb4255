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

_SCATTERED = 3_000  # More runs than this are a scan, which the system reads ahead by itself.
_FAULTS, _WARY_READS = 32, 500  # After so many waits for the disk, so many reads are announced.


class MappedArray(GrowableArray):
    """Written as a file, so that a full disk is an error and not a signal, and read as memory."""

    def __init__(self, initial: Array, expected: int) -> None:
        super().__init__(initial, expected)
        self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._mapped: mmap.mmap | None = None
        self._faults, self._wary = sys.maxsize, 0

    def extend(self, more: Array) -> None:
        end = len(self.values) + len(more)
        self._file.write(more.data)
        self._file.flush()
        if end > len(self._buffer):
            room = 2 * max(end, self._expected)
            self._file.truncate(size := max(1, room * more[0].nbytes))
            self._mapped = mmap.mmap(self._file.fileno(), size)
            self._buffer = np.ndarray((room, *more.shape[1:]), more.dtype, self._mapped)
        self.values = self._buffer[:end]
        # Reading each page now maps it, which spares searches the page faults.
        self.values[end - len(more) :].ravel()[:: mmap.PAGESIZE // more.itemsize].sum()

    def expect(self, starts: Ints, lengths: Ints) -> None:
        """While the process is waiting for the disk, ask for all these runs of rows at once.

        Left to itself, the system fetches them one by one, each with far more around it.
        """
        if sys.platform != "win32" and self._mapped is not None and len(starts) <= _SCATTERED:
            import resource

            faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
            self._wary = _WARY_READS if faults - self._faults > _FAULTS else self._wary - 1
            self._faults = faults
            if self._wary > 0:
                width = self._buffer[:1].nbytes
                firsts, stops = starts * width & -mmap.PAGESIZE, (starts + lengths) * width
                for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True):
                    if stop > first:
                        self._mapped.madvise(mmap.MADV_WILLNEED, first, stop - first)
