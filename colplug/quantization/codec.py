"""Token vectors to stored bytes and back. Nothing is trained, so any process can append.

`int4` and `int2` rotate every vector, keep each passage's mean, and quantize each token's
difference from it. The rotation makes those differences close to Gaussian in every dimension, so
fixed levels (Lloyd-Max, in sixteenths of a standard deviation) and one scale a token are enough.
"""

import functools
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colplug.settings import Storage
from colplug.simd.jit import helper, inline, kernel
from colplug.simd.tiles import GROUP, float_panels, multiply, padded, round_up
from colplug.simd.vector import Pointer, Vec, at, convert, load, lookup, retype, splat, store
from colplug.utils.arrays import Array, Bytes, Floats, Ints, TokenVectors, offsets_of, ranges
from colplug.utils.parallel import spread

_BITS = {"int4": 4, "int2": 2, "float16": 16}
_MAGNITUDES = {4: (2, 6, 10, 15, 20, 26, 33, 44), 2: (12, 40)}  # 44 * sqrt(32) < tiles.ROW_NORM
_SIGMAS = {4: 16.0, 2: 26.5}
_JOB_VECTORS = 16_384


class Packed(NamedTuple):
    """Some passages' vectors as stored. Passage i has `lengths[i]` rows from `starts[i]` on."""

    codes: Bytes  # (tokens, bytes a vector): the codes and then a float16 scale, or float16 values
    starts: Ints
    lengths: Ints
    means: Array  # (passages, rotated dimension) float16; no columns in `float16` storage

    def pick(self, which: Array | slice) -> "Packed":
        """Some of the passages, sharing this one's codes."""
        return Packed(self.codes, self.starts[which], self.lengths[which], self.means[which])

    def passage(self, index: int) -> "Packed":
        """One of the passages, sharing this one's codes."""
        return self.pick(slice(index, index + 1))

    def compact(self) -> "Packed":
        """A copy whose codes are just these passages', in order."""
        codes = np.take(self.codes, ranges(self.starts, self.lengths), axis=0)
        return Packed(codes, offsets_of(self.lengths)[:-1], self.lengths, self.means)

    @staticmethod
    def join(parts: Sequence["Packed"]) -> "Packed":
        """Compact parts, end to end."""
        codes, _, lengths, means = map(np.concatenate, zip(*parts, strict=True))
        return Packed(codes, offsets_of(lengths)[:-1], lengths, means)


def new_rotation(dimension: int) -> list[str]:
    """The signs that define a rotation. The table stores them."""
    rng = random.Random(dimension)
    return ["".join(rng.choices("+-", k=max(64, round_up(dimension, 4)))) for _ in range(3)]


class Codec:
    """The storage format of one table. Kernels work in its rotated space, padded to `width`."""

    def __init__(self, storage: Storage, dimension: int, rotation: Sequence[str]) -> None:
        self.dimension, self.bits, self.signs = dimension, _BITS[storage], list(rotation)
        self.levels = np.full(16, 128, np.uint8)  # Each code's level, as a row of `int8_tile`.
        if self.bits == 16:
            self.rotated, self.row_bytes = 0, 2 * dimension
        else:
            code_bytes = max(16, round_up(dimension * self.bits, 8) // 8)
            self.rotated, self.row_bytes = code_bytes * 8 // self.bits, code_bytes + 2
            magnitudes = np.array(_MAGNITUDES[self.bits])
            self.levels[: 2**self.bits] = 128 + np.concatenate([magnitudes, -magnitudes])
        self.width = round_up(max(self.rotated, dimension), GROUP)

    @functools.cached_property
    def rotation(self) -> Floats:
        """Three rounds of sign flips and the orthonormal DCT-II, as panels."""
        size = self.rotated
        steps = np.arange(size)
        dct = np.cos(np.pi / size * np.outer(steps + 0.5, steps)) * np.sqrt(2 / size)
        dct[:, 0] /= np.sqrt(2)
        matrix: Array = np.eye(self.dimension, size)
        for signs in self.signs:
            flips = np.array([1 if sign == "+" else -1 for sign in signs[:size]])
            matrix = multiply(matrix * flips, float_panels(dct))[:, :size]
        return float_panels(padded(matrix, 1, GROUP))

    def rotate(self, vectors: Array) -> Floats:
        """(tokens, dimension) vectors in the kernels' space: (tokens, width)."""
        return padded(vectors, 1, GROUP) if self.bits == 16 else multiply(vectors, self.rotation)

    def unrotate(self, vectors: Floats) -> TokenVectors:
        if self.bits == 16:
            return vectors[:, : self.dimension]
        return vectors @ self.rotation.swapaxes(0, 1).reshape(self.dimension, -1).T

    def pack(self, passages: Sequence[Array]) -> Packed:
        lengths = np.array([len(vectors) for vectors in passages], np.int64)
        return Packed.join(spread(lambda part: self._pack(passages[part]), even_parts(lengths)))

    def _pack(self, passages: Sequence[Array]) -> Packed:
        lengths = np.array([len(vectors) for vectors in passages], np.int64)
        offsets = offsets_of(lengths)
        dtype = np.float16 if self.bits == 16 else np.float32
        flat = np.concatenate([np.zeros((0, self.dimension)), *passages], dtype=dtype)
        flat = np.ascontiguousarray(flat)
        if self.bits == 16:
            means = np.zeros((len(passages), 0), np.float16)
            return Packed(flat.view(np.uint8), offsets[:-1], lengths, means)
        flat = self.rotate(flat)
        centres = np.zeros((len(passages), self.rotated), np.float32)
        _average(flat, offsets, centres)
        means = centres.astype(np.float16)
        codes = np.zeros((len(flat), self.row_bytes), np.uint8)
        scales = np.zeros(len(flat), np.float32)
        magnitudes = np.array(_MAGNITUDES[self.bits], np.float32)
        magnitudes = np.pad(magnitudes, (0, 8 - len(magnitudes)), constant_values=1e9)
        layout = self.bits, _SIGMAS[self.bits], magnitudes
        _quantize(flat, offsets, means.astype(np.float32), *layout, codes, scales)
        codes[:, -2:] = scales.astype("<f2")[:, None].view(np.uint8)
        return Packed(codes, offsets[:-1], lengths, means)

    def unpack(self, packed: Packed) -> Floats:
        """The vectors, end to end, in the kernels' space: (tokens, width)."""
        vectors = np.zeros((int(packed.lengths.sum()), self.width), np.float32)
        means, row = packed.means.astype(np.float32), np.zeros(self.width, np.uint8)
        _unpack(*packed[:3], means, self.bits, self.levels, row, vectors)
        return vectors


def centre(vectors: Floats, offsets: Ints) -> Floats:
    """Subtract each passage's mean from its vectors, in place, and return the means."""
    means = np.zeros((len(offsets) - 1, vectors.shape[1]), np.float32)
    _average(vectors, offsets, means)
    _subtract(vectors, offsets, means)
    return means


def even_parts(lengths: Ints, size: int = _JOB_VECTORS) -> list[slice]:
    """Cut a list of passages into runs of about `size` vectors. There is always one at least."""
    cuts = np.flatnonzero(np.diff(offsets_of(lengths)[:-1] // size)) + 1
    return [slice(a, b) for a, b in zip([0, *cuts], [*cuts, len(lengths)], strict=True)]


@kernel
def _average(flat: Floats, offsets: Ints, means: Floats) -> None:
    for p in range(len(means)):
        share = np.float32(1 / max(1, offsets[p + 1] - offsets[p]))
        for t in range(offsets[p], offsets[p + 1]):
            for i in range(means.shape[1]):
                means[p, i] += flat[t, i] * share


@kernel
def _subtract(flat: Floats, offsets: Ints, means: Floats) -> None:
    for p in range(len(means)):
        for t in range(offsets[p], offsets[p + 1]):
            for i in range(means.shape[1]):
                flat[t, i] -= means[p, i]


@helper
def _fit(
    residual: Floats, axis: Floats, nudge: float, gain: float, m: Floats, chosen: Bytes
) -> tuple[float, float, float]:
    """Choose the level nearest to `(residual - nudge * axis) * gain` in each dimension.

    A choice is a magnitude's index, plus 8 if it is negative. Returns the levels' dot products
    with the residual, the axis and themselves.
    """
    m0, m1, m2, m3, m4, m5, m6, m7 = m[0], m[1], m[2], m[3], m[4], m[5], m[6], m[7]
    dot = along = square = np.float32(0)
    for i in range(len(residual)):
        aim = residual[i] - np.float32(nudge) * axis[i]
        twice, level, index = abs(aim) * np.float32(2 * gain), m0, np.float32(8 if aim < 0 else 0)
        for low, high in ((m0, m1), (m1, m2), (m2, m3), (m3, m4), (m4, m5), (m5, m6), (m6, m7)):
            above = np.float32(twice > low + high)
            level += above * (high - low)
            index += above
        chosen[i] = np.int32(index)
        level = -level if aim < 0 else level
        dot += level * residual[i]
        along += level * axis[i]
        square += level * level
    return float(dot), float(along), float(square)


@helper
def _choose(residual: Floats, axis: Floats, sigma: float, m: Floats, chosen: Bytes) -> float:
    """Choose a token's levels, and return what one level is worth.

    The error is kept at right angles to the residual and to the passage's mean (`axis`), as a query
    token that matters is close to both. In a narrow cone, every query token lies along the mean.
    """
    energy = height = np.float32(0)
    for i in range(len(residual)):
        energy += residual[i] * residual[i]
        height += residual[i] * axis[i]
    if energy < 1e-30:
        chosen[:] = 0
        return 0.0
    gain = best = nudge = best_nudge = 0.0
    for stretch in (0.88, 0.96, 1.04, 1.12):  # The gain whose levels point most nearly right.
        tried = stretch * sigma * np.sqrt(len(residual) / energy)
        dot, along, square = _fit(residual, axis, 0.0, tried, m, chosen)
        if dot * dot / square > best:
            gain, best, nudge = (
                tried,
                dot * dot / square,
                along * float(energy) / dot - float(height),
            )
    least = abs(nudge)
    for damping in (0.9, 0.7, 0.5):  # A nudge tips the roundings that were nearly even.
        dot, along, _ = _fit(residual, axis, nudge, gain, m, chosen)
        error = along * float(energy) / dot - float(height)
        if abs(error) < least:
            least, best_nudge = abs(error), nudge
        nudge += damping * error
    return float(energy) / _fit(residual, axis, best_nudge, gain, m, chosen)[0]


@kernel
def _quantize(
    flat: Floats,
    offsets: Ints,
    means: Floats,
    bits: int,
    sigma: float,
    magnitudes: Floats,
    codes: Bytes,
    scales: Floats,
) -> None:
    size, code_bytes = means.shape[1], codes.shape[1] - 2
    residual, axis = np.empty(size, np.float32), np.empty(size, np.float32)
    chosen = np.empty(size, np.uint8)
    for p in range(len(means)):
        square = 1e-30
        for i in range(size):
            square += means[p, i] * means[p, i]
        for i in range(size):
            axis[i] = means[p, i] / np.sqrt(square)
        for t in range(offsets[p], offsets[p + 1]):
            for i in range(size):
                residual[i] = flat[t, i] - means[p, i]
            scales[t] = 16 * _choose(residual, axis, sigma, magnitudes, chosen)
            for plane in range(8 // bits):
                row, choices = codes[t], chosen[plane * code_bytes :]
                for j in range(code_bytes):
                    row[j] |= (choices[j] & 7 | choices[j] >> 3 << (bits - 1)) << (plane * bits)


@inline
def widen(halves: Vec) -> Vec:
    """Finite float16 values, given as uint16, as float32."""
    bits = convert(halves, np.uint32)
    return retype((bits & 0x7FFF) << 13 | (bits & 0x8000) << 16, np.float32) * 2.0**112


@inline
def widen_all(halves: Pointer, count: int, out: Pointer) -> None:
    for i in range(0, count & -8, 8):
        store(out, i, widen(load(halves, i, 8)))
    for i in range(count & -8, count):
        store(out, i, widen(splat(halves[i], 1)))


@inline
def unpack_row(code: Pointer, code_bytes: int, bits: int, levels: Vec, row: Pointer) -> None:
    """One token's levels. Byte j holds dimension j in its lowest bits, then j + code_bytes, ..."""
    for start in range(0, code_bytes, 16):
        j = min(start, code_bytes - 16)
        packed = load(code, j, 16)
        if bits == 4:
            store(row, j, lookup(levels, packed & 15))
            store(row, code_bytes + j, lookup(levels, packed >> 4))
        else:
            for plane in range(4):
                store(row, plane * code_bytes + j, lookup(levels, packed >> 2 * plane & 3))


@inline
def row_step(code: Pointer, code_bytes: int) -> np.float32:
    """What one level is worth in this token."""
    bits = np.uint32(code[code_bytes] | np.uint32(code[code_bytes + 1]) << 8) << 13
    step: np.float32 = np.uint32(bits).view(np.float32) * np.float32(2.0**108)
    return step


@kernel
def _unpack(
    codes: Bytes,
    starts: Ints,
    lengths: Ints,
    means: Floats,
    bits: int,
    levels: Bytes,
    row: Bytes,
    vectors: Floats,
) -> None:
    row_bytes, done = codes.shape[1], 0
    for p in range(len(starts)):
        for t in range(starts[p], starts[p] + lengths[p]):
            code, out = at(codes, t * row_bytes), at(vectors, done * vectors.shape[1])
            done += 1
            if bits == 16:
                widen_all(retype(code, np.uint16), row_bytes >> 1, out)
                continue
            unpack_row(code, row_bytes - 2, bits, load(levels, 0, 16), at(row, 0))
            step = row_step(code, row_bytes - 2)
            for i in range(means.shape[1]):
                out[i] = (np.float32(row[i]) - np.float32(128)) * step + means[p, i]
