"""A *segment*: a file of arrays that never changes, so that any number of processes can map it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from colplug.utils.arrays import Array, GrowableArray
from colplug.utils.mapped_files import MappedFile, write_mappable

_ROOM_DIVISOR = 16  # An array that may grow is followed by room for its length over this.
_LENGTH = " length"  # Ends the name under which such an array's own length is kept.


def write_segment(
    file: IO[bytes], owner: str, arrays: Mapping[str, Array], growable: Collection[str]
) -> None:
    """Write `arrays`, which include "stamps". The first starts at a multiple of its row's size."""
    stored = dict(arrays)
    for name in growable:
        array = arrays[name]
        stored[name] = np.concatenate([array, np.zeros_like(array[: len(array) // _ROOM_DIVISOR])])
        stored[name + _LENGTH] = np.array([len(array)])
    first_row = next(iter(arrays.values()))[:1]
    write_mappable(file, stored, owner=owner, first_at=first_row.nbytes)


class MappedSegment(MappedFile):
    """A segment, mapped into this process."""

    def __init__(self, path: Path, owner: str | None, *, private: bool = False) -> None:
        super().__init__(path, owner, private=private)
        self.stamps = self.arrays["stamps"]
        """The rows that it holds."""
        self.first_stamp = int(self.stamps.min())
        self.last_stamp = int(self.stamps.max())

    def growable(self, name: str) -> GrowableArray:
        """One of the arrays, to append to. What is appended is this process's alone."""
        array = GrowableArray(self.arrays[name])
        array.truncate(int(self.arrays[name + _LENGTH][0]))
        return array

    def was_altered(self) -> bool:
        """Whether something else has written to the file since it was checked."""
        try:
            now = self.path.stat()
        except OSError:
            return False
        return (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)
