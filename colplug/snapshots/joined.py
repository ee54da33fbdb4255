"""Several segments' records and a private tail, numbered as if they were one array.

Kernels take one array. So the files are mapped side by side into one range of addresses, and
nothing is copied. Windows cannot do that, so there each search copies the records that it wants.
"""

import contextlib
import ctypes
import math
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from colplug.simd.panels import round_up
from colplug.snapshots.segment_file import MappedSegment
from colplug.utils.arrays import Bytes, GrowableArray, Ints, offsets_of
from colplug.utils.parallel import spread

RECORDS = "records"  # A segment's first array: (rows, the bytes of a stored token).
_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10  # The same on Linux, macOS and the BSDs.
_SCATTERED_RUNS = 3_000  # More runs than this are a scan, which the system reads ahead by itself.
# After this many major page faults between two reads, so many reads are prefetched with madvise.
_FAULTS = 32
_PREFETCHED_READS = 500


class Joined(Protocol):
    """Rows of bytes. Each segment's are consecutive, and the tail's follow them all."""

    firsts: Sequence[int]
    """The number of each segment's first row."""

    def __len__(self) -> int: ...

    def extend(self, more: Bytes) -> None:
        """Append to the tail."""

    def runs(self, starts: Ints, lengths: Ints) -> tuple[Bytes, Ints]:
        """An array that has these runs of rows, and where each starts in it."""


def join(segments: Sequence[MappedSegment], row_bytes: int, tail_bytes: int) -> Joined:
    """The segments' records, with a tail of at most `tail_bytes`."""
    with contextlib.suppress(OSError):
        if sys.platform != "win32":
            return _SideBySide(segments, row_bytes, tail_bytes)
    return _Apart(segments, row_bytes)


class TailOnly(GrowableArray):
    """What `join` gives, for a table that has no segments."""

    firsts: Sequence[int] = ()

    def runs(self, starts: Ints, lengths: Ints) -> tuple[Bytes, Ints]:
        return self.values, starts


class _Apart:
    """Each segment where it was mapped."""

    def __init__(self, segments: Sequence[MappedSegment], row_bytes: int) -> None:
        self._parts = [segment.arrays[RECORDS] for segment in segments]
        self._bounds = offsets_of(list(map(len, self._parts)))
        self._tail = GrowableArray(np.zeros((0, row_bytes), np.uint8))
        self.firsts: Sequence[int] = self._bounds[:-1].tolist()

    def __len__(self) -> int:
        return int(self._bounds[-1]) + len(self._tail)

    def extend(self, more: Bytes) -> None:
        self._tail.extend(more)

    def runs(self, starts: Ints, lengths: Ints) -> tuple[Bytes, Ints]:
        parts = [*self._parts, self._tail.values]
        owners = np.searchsorted(self._bounds, starts, "right") - 1
        firsts = starts - self._bounds[owners]
        spans = zip(owners.tolist(), firsts.tolist(), (firsts + lengths).tolist(), strict=True)
        copied = [parts[-1][:0], *(parts[owner][first:stop] for owner, first, stop in spans)]
        return np.concatenate(copied), offsets_of(lengths)[:-1]


if sys.platform != "win32":
    import resource

    class _SideBySide(GrowableArray):
        """A range of addresses that costs no memory, with the files mapped over parts of it."""

        def __init__(
            self, segments: Sequence[MappedSegment], row_bytes: int, tail_bytes: int
        ) -> None:
            # A file starts at a whole row, and where the system can give it huge pages.
            step = math.lcm(row_bytes, _HUGE_PAGE)
            headers = [segment.offsets[RECORDS] for segment in segments]
            sizes = [each.offsets[RECORDS] + each.arrays[RECORDS].nbytes for each in segments]
            places = offsets_of([round_up(size, step) for size in [*sizes, tail_bytes]])
            *offsets, tail, end = places.tolist()
            flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
            self._addresses = mmap.mmap(-1, end, flags)
            everything = np.frombuffer(self._addresses, np.uint8)
            parts = [
                everything[offset:][:size] for offset, size in zip(offsets, sizes, strict=True)
            ]
            spread(lambda i: _map_over(parts[i], segments[i]), range(len(segments)))
            super().__init__(everything.reshape(-1, row_bytes))
            self.truncate(tail // row_bytes)
            self.firsts: Sequence[int] = (np.add(offsets, headers) // row_bytes).tolist()
            self._faults = sys.maxsize  # The process's count at the last read.
            self._reads_to_prefetch = 0

        def runs(self, starts: Ints, lengths: Ints) -> tuple[Bytes, Ints]:
            if len(starts) <= _SCATTERED_RUNS and self._is_paging():
                # Left to itself, the system fetches them one by one, each with far more around it.
                width = self.values.shape[1]
                firsts = starts * width // mmap.PAGESIZE * mmap.PAGESIZE
                sizes = (starts + lengths) * width - firsts
                for first, size in zip(firsts.tolist(), sizes.tolist(), strict=True):
                    self._addresses.madvise(mmap.MADV_WILLNEED, first, size)
            return self.values, starts

        def _is_paging(self) -> bool:
            """Whether the process has lately been waiting for the disk."""
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
            if faults - self._faults > _FAULTS:
                self._reads_to_prefetch = _PREFETCHED_READS
            self._faults = faults
            self._reads_to_prefetch -= 1
            return self._reads_to_prefetch >= 0

    def _map_over(place: Bytes, segment: MappedSegment) -> None:
        """Make `place` show the start of a segment's file. Python's `mmap` takes no address."""
        libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
        libc_mmap.restype = ctypes.c_void_p
        address = place.ctypes.data
        where = ctypes.c_void_p(address), ctypes.c_size_t(len(place))
        how = mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED
        with segment.path.open("rb") as file:
            if libc_mmap(*where, *how, file.fileno(), ctypes.c_int64(0)) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        place[:: mmap.PAGESIZE].sum()  # Reading each page now spares searches the faults.
        segment.mapping.madvise(mmap.MADV_DONTNEED)  # Or its pages would count twice as resident.
