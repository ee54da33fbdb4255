"""Named arrays in one file, which processes map into memory and so share.

The file holds a checksum of the rest, the length of a JSON header, that header, and the arrays.
"""

import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from colplug.utils.arrays import CACHE_LINE, Array

_NUMBER_BYTES = 8
_HEADER_START = 2 * _NUMBER_BYTES


def write_mappable(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Write arrays of numbers, each on a cache line's boundary."""
    layouts = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    header = json.dumps(layouts).encode()
    checksum = xxhash.xxh3_64()
    file.write(bytes(_NUMBER_BYTES))

    def append(data: bytes) -> None:
        padded = data + bytes(-(file.tell() + len(data)) % CACHE_LINE)
        checksum.update(padded)
        file.write(padded)

    append(len(header).to_bytes(_NUMBER_BYTES) + header)
    for array in arrays.values():
        append(array.tobytes())
    file.seek(0)
    file.write(checksum.digest())


def map_arrays(path: Path) -> dict[str, Array]:
    """The file's arrays, read-only. Raises `ValueError` if it is damaged."""
    with path.open("rb") as file:
        contents = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if contents[:_NUMBER_BYTES] != xxhash.xxh3_64_digest(contents[_NUMBER_BYTES:]):
        raise ValueError(f"{path} fails its checksum")
    end = _HEADER_START + int.from_bytes(contents[_NUMBER_BYTES:_HEADER_START])
    arrays = {}
    for name, (dtype, shape) in json.loads(bytes(contents[_HEADER_START:end])).items():
        start = end + -end % CACHE_LINE
        arrays[name] = np.frombuffer(contents, dtype, math.prod(shape), start).reshape(shape)
        end = start + arrays[name].nbytes
    return arrays
