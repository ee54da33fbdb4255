"""Named array types, and allocation on cache-line boundaries."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]
Array = NDArray[Any]

TokenVectors = NDArray[np.float32]
"""One row a token: shape (tokens, dimension)."""

CACHE_LINE = 64  # Bytes.


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros that start on a 64-byte boundary, so that no vector load straddles two cache lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned(array: Array) -> Array:
    """A copy of `array` on a 64-byte boundary. One that is read-only and on one is not copied."""
    if (
        not array.flags.writeable
        and array.flags.c_contiguous
        and not array.ctypes.data % CACHE_LINE
    ):
        return array
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def offsets_of(lengths: Array | list[int]) -> Ints:
    """Where each of some runs starts when they are laid end to end, then where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Array, lengths: Array) -> Ints:
    """`arange(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    positions: Ints = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return positions


def scatter(values: Array, where: Mask) -> Array:
    """`values` at the true positions of `where`, and zeros between them."""
    if len(values) == len(where):
        return values
    spread = np.zeros((len(where), *values.shape[1:]), values.dtype)
    spread[where] = values
    return spread


class GrowableArray:
    """An array that is appended to in amortized constant time. Old views stay valid.

    It may keep an array that it is given, which the caller must then leave alone.
    """

    def __init__(self, initial: Array, expected: int = 0) -> None:
        self._buffer = self.values = initial
        self._expected = expected

    def __len__(self) -> int:
        return len(self.values)

    def extend(self, more: Array) -> None:
        start = len(self.values)
        end = start + len(more)
        if not (start or self._expected) and more.dtype == self.values.dtype and more.flags.carray:
            self._buffer = self.values = more  # A large first part is not copied.
            return
        if end > len(self._buffer):
            room = max(end, self._expected) * 5 // 4
            buffer = aligned_zeros((room, *self._buffer.shape[1:]), self._buffer.dtype)
            buffer[:start] = self.values
            self._buffer = buffer
        self._buffer[start:end] = more
        self.values = self._buffer[:end]

    def truncate(self, size: int) -> None:
        self.values = self.values[:size]
