"""A *segment*: a file of arrays that never changes, so that any number of processes can map it.

The arrays come first, then a JSON table of contents, its length, and a checksum of all that.
"""

import mmap
import os
import struct
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import orjson
import xxhash

from colplug.utils.arrays import Array, GrowableArray, Ints

_NUMBER = struct.Struct("<Q")
_ALIGNMENT = 64  # Each array starts on a line of the CPU's cache.
_ROOM_DIVISOR = 16  # An array that may grow is followed by room for its length over this.


def write_segment(
    file: IO[bytes], owner: str, arrays: Mapping[str, Array], growable: Collection[str] = ()
) -> None:
    """Write `arrays`, the first at the file's very start. Only `owner` passes the checksum."""
    checksum = xxhash.xxh3_64(owner.encode())

    def append(data: bytes | Array) -> None:
        checksum.update(data)
        file.write(data)

    contents = {}
    for name, array in arrays.items():
        room = len(array) // _ROOM_DIVISOR if name in growable else 0
        contents[name] = file.tell(), array.dtype.str, array.shape, room
        append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        append(bytes(room * array[:1].nbytes))
        append(bytes(-file.tell() % _ALIGNMENT))
    described = orjson.dumps(contents)
    append(described + _NUMBER.pack(len(described)))
    file.write(_NUMBER.pack(checksum.intdigest()))


class MappedSegment:
    """A segment, mapped into this process. It stays readable when its file is removed.

    Args:
        path: The file.
        owner: As it was written. With `None` nothing is checked, and the arrays may be anything.
        growable: Whether arrays will be appended to. The pages that this changes become private.

    Raises:
        ValueError: The file is damaged, or another owner's.
    """

    def __init__(self, path: Path, owner: str | None, *, growable: bool = False) -> None:
        self.path = path
        access = mmap.ACCESS_COPY if growable else mmap.ACCESS_READ
        options = {} if os.name == "nt" else {"trackfd": False}  # It then holds no descriptor.
        with path.open("rb") as file:
            self.status = os.fstat(file.fileno())
            self.mapping = mmap.mmap(file.fileno(), 0, access=access, **options)
        self.arrays: dict[str, Array] = {}
        self._with_room: dict[str, Array] = {}
        try:
            self._read(owner)
            self.stamps: Ints = self.arrays["stamps"]
            """The rows that it holds. Every segment has this array."""
            self.first_stamp = int(self.stamps.min())
            self.last_stamp = int(self.stamps.max())
        except (struct.error, AttributeError, KeyError, TypeError) as error:
            raise ValueError("it has no table of contents") from error

    def _read(self, owner: str | None) -> None:
        body = memoryview(self.mapping)[: -_NUMBER.size]
        if owner is not None:
            checksum = xxhash.xxh3_64(owner.encode())
            checksum.update(body)  # This also pages the file in, which spares searches the faults.
            if _NUMBER.pack(checksum.intdigest()) != self.mapping[-_NUMBER.size :]:
                raise ValueError("its checksum is wrong")
        [length] = _NUMBER.unpack(body[-_NUMBER.size :])
        contents = orjson.loads(body[-_NUMBER.size - length : -_NUMBER.size])
        for name, (offset, dtype, (rows, *rest), room) in contents.items():
            self._with_room[name] = np.ndarray((rows + room, *rest), dtype, self.mapping, offset)
            self.arrays[name] = self._with_room[name][:rows]

    def growable(self, name: str) -> GrowableArray:
        """One of the arrays, to append to. What is appended is this process's alone."""
        array = GrowableArray(self._with_room[name])
        array.truncate(len(self.arrays[name]))
        return array

    def was_altered(self) -> bool:
        """Whether something else has written to the file since it was checked."""
        try:
            now = self.path.stat()
        except OSError:
            return False
        return (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)
