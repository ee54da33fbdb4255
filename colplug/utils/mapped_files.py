"""Named arrays in one file, which processes map into memory and so share.

The file holds a checksum of the rest, the length of a JSON header, that header, and the arrays.
"""

import json
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from colplug.utils.arrays import CACHE_LINE, Array

_NUMBER_BYTES = 8
_HEADER_START = 2 * _NUMBER_BYTES


def write_mappable(
    file: IO[bytes], arrays: Mapping[str, Array], *, owner: str = "", first_at: int = CACHE_LINE
) -> None:
    """Write arrays of numbers, each on a cache line's boundary.

    The file passes its checksum only for this `owner`. The first array starts at a multiple of
    `first_at` bytes.
    """
    layouts = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    header = json.dumps(layouts).encode()
    header += b" " * (-(_HEADER_START + len(header)) % math.lcm(first_at, CACHE_LINE))
    checksum = xxhash.xxh3_64(owner.encode())
    file.write(bytes(_NUMBER_BYTES))

    def append(data: bytes | memoryview) -> None:
        for part in (data, bytes(-(file.tell() + len(data)) % CACHE_LINE)):
            checksum.update(part)
            file.write(part)

    append(len(header).to_bytes(_NUMBER_BYTES) + header)
    for array in arrays.values():
        append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    file.seek(0)
    file.write(checksum.digest())


class MappedFile:
    """A file's arrays, read-only. They stay readable when the file is removed.

    Args:
        path: The file.
        owner: As it was written. With `None` nothing is checked, and the arrays may be anything.
        private: Whether the arrays can be changed. The changed pages are then this process's own.

    Raises:
        ValueError: The file is damaged, or another owner's.
    """

    def __init__(self, path: Path, owner: str | None = "", *, private: bool = False) -> None:
        self.path = path
        access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
        options = {} if os.name == "nt" else {"trackfd": False}  # It then holds no descriptor.
        with path.open("rb") as file:
            self.status = os.fstat(file.fileno())
            self.mapping = mmap.mmap(file.fileno(), 0, access=access, **options)
        contents = memoryview(self.mapping)
        if owner is not None:
            checksum = xxhash.xxh3_64(owner.encode())
            checksum.update(contents[_NUMBER_BYTES:])  # This also pages the file in.
            if contents[:_NUMBER_BYTES] != checksum.digest():
                raise ValueError(f"{path} fails its checksum")
        end = _HEADER_START + int.from_bytes(contents[_NUMBER_BYTES:_HEADER_START])
        self.arrays: dict[str, Array] = {}
        self.offsets: dict[str, int] = {}
        for name, (dtype, shape) in json.loads(bytes(contents[_HEADER_START:end])).items():
            start = self.offsets[name] = end + -end % CACHE_LINE
            array = np.frombuffer(contents, dtype, math.prod(shape), start)
            self.arrays[name] = array.reshape(shape)
            end = start + array.nbytes


def map_arrays(path: Path) -> dict[str, Array]:
    """The file's arrays, read-only. Raises `ValueError` if it is damaged."""
    return MappedFile(path).arrays
