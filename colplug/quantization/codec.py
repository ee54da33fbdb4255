"""The residual codec: token vectors to stored bytes and back.

Nothing is trained, so any process can append. `int4`, `int2` and `int1` rotate every vector, keep
each passage's mean, and quantize each token's residual: its difference from that mean. The rotation
makes residuals close to Gaussian in every dimension, so fixed (Lloyd-Max) levels and one scale a
token are enough. `levels` chooses the codes, and `codes` reads them.
"""

import functools
import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colplug.quantization.codes import MIN_CODE_BYTES, SCALE_BYTES, level_table, unpack_into
from colplug.quantization.factors import MARK, vector_count
from colplug.quantization.levels import quantize_residuals
from colplug.quantization.signs import SUMMED_BYTES
from colplug.quantization.specs import STORAGE_SPECS
from colplug.settings import WIDE_DIMENSION, Storage
from colplug.simd.float_tiles import float_panels, multiply
from colplug.simd.jit import kernel
from colplug.simd.panels import GROUP, padded, round_up
from colplug.utils.arrays import Array, Bytes, Floats, Ints, TokenVectors, offsets_of, ranges
from colplug.utils.parallel import spread

_JOB_VECTORS = 16_384
_PACKED_VALUES = 2**20  # Floats that one job packs, so that its copies of them stay in the cache.
_ROTATION_ROUNDS = 3
_MIN_SIGNS = 64
_BYTE_MAX = 127
_SMALLEST_FLOAT16 = 2.0**-24


class Packed(NamedTuple):
    """Some passages' vectors as stored. Passage i has `lengths[i]` rows from `starts[i]` on."""

    codes: Bytes  # (tokens, bytes a vector): the codes and then a float16 scale, or float16 values
    starts: Ints
    lengths: Ints
    means: Array  # (passages, rotated dimension) float16; no columns in `float16` storage

    def pick(self, which: Array | slice) -> Packed:
        """Some of the passages, sharing this one's codes."""
        return Packed(self.codes, self.starts[which], self.lengths[which], self.means[which])

    def passage(self, index: int) -> Packed:
        """One of the passages, sharing this one's codes."""
        return self.pick(slice(index, index + 1))

    def compact(self) -> Packed:
        """A copy whose codes are just these passages', in order."""
        codes = np.take(self.codes, ranges(self.starts, self.lengths), axis=0)
        return Packed(codes, offsets_of(self.lengths)[:-1], self.lengths, self.means)

    @staticmethod
    def join(parts: Sequence[Packed]) -> Packed:
        """Compact parts, end to end."""
        codes = np.concatenate([part.codes for part in parts])
        lengths = np.concatenate([part.lengths for part in parts])
        means = np.concatenate([part.means for part in parts])
        return Packed(codes, offsets_of(lengths)[:-1], lengths, means)


def new_rotation(dimension: int) -> list[str]:
    """The signs that define a rotation, as a string of + and - a round. The table stores them."""
    rng = random.Random(dimension)
    count = max(_MIN_SIGNS, round_up(dimension, 4))
    return ["".join(rng.choices("+-", k=count)) for _ in range(_ROTATION_ROUNDS)]


class Codec:
    """The storage format of one table. Kernels work in its rotated space, padded to `width`.

    Attributes:
        code_bytes: The bytes of one token's codes. 0 in `float16` storage.
        row_bytes: The bytes of one stored token.
        rotated_dimension: The dimension that fills the codes. 0 in `float16` storage.
        mean_size, mean_type: The length and the type of a passage's mean in the table.
        levels: Each code's level, as a byte of a row for `int8_tile`.
        factors_pages: Whether a page may be stored as `factors`, in the stead of pooled vectors.
    """

    def __init__(self, storage: Storage, dimension: int, rotation: Sequence[str]) -> None:
        self.spec = STORAGE_SPECS[storage]
        self.bits = self.spec.bits
        self.dimension = dimension
        self.signs = list(rotation)
        self.levels = level_table(self.spec)
        if self.spec.quantized:
            needed = round_up(dimension * self.bits, 8) // 8
            multiple = SUMMED_BYTES if self.bits == 1 else 1
            self.code_bytes = max(MIN_CODE_BYTES, round_up(needed, multiple))
            self.row_bytes = self.code_bytes + SCALE_BYTES
        else:
            self.code_bytes = 0
            self.row_bytes = dimension * self.bits // 8
        self.rotated_dimension = self.code_bytes * 8 // self.bits
        self.width = round_up(max(self.rotated_dimension, dimension), GROUP)
        self.mean_size = (
            self.rotated_dimension + 1 if self.spec.byte_means else self.rotated_dimension
        )
        self.mean_type = np.dtype(np.int8 if self.spec.byte_means else np.float16)
        self.factors_pages = self.spec.quantized and dimension >= WIDE_DIMENSION

    @functools.cached_property
    def rotation(self) -> Floats:
        """Rounds of sign flips and the orthonormal DCT-II, as panels. Signs repeat if too few."""
        size = self.rotated_dimension
        steps = np.arange(size)
        dct = np.cos(np.pi / size * np.outer(steps + 0.5, steps)) * np.sqrt(2 / size)
        dct[:, 0] /= np.sqrt(2)
        dct_panels = float_panels(dct)
        matrix: Array = np.eye(self.dimension, size)
        for signs in self.signs:
            flips = np.resize([1 if sign == "+" else -1 for sign in signs], size)
            matrix = multiply(matrix * flips, dct_panels)[:, :size]
        return float_panels(padded(matrix, 1, GROUP))

    def rotate(self, vectors: Array) -> Floats:
        """(tokens, dimension) vectors in the kernels' space: (tokens, width)."""
        if not self.spec.quantized:
            return padded(vectors, 1, GROUP)
        return multiply(vectors, self.rotation)

    def unrotate(self, vectors: Floats) -> TokenVectors:
        """(tokens, width) vectors back in the model's space: (tokens, dimension)."""
        if not self.spec.quantized:
            return vectors[:, : self.dimension]
        matrix = self.rotation.swapaxes(0, 1).reshape(self.dimension, -1)
        return vectors @ matrix.T

    def pack(self, passages: Sequence[Array]) -> Packed:
        """Each passage's (tokens, dimension) vectors, as they are stored."""
        lengths = np.array([len(vectors) for vectors in passages], np.int64)
        parts = even_parts(lengths, _PACKED_VALUES // self.width)
        return Packed.join(spread(lambda part: self._pack(passages[part], lengths[part]), parts))

    def _pack(self, passages: Sequence[Array], lengths: Ints) -> Packed:
        offsets = offsets_of(lengths)
        dtype = np.float32 if self.spec.quantized else np.float16
        flat = np.concatenate([np.zeros((0, self.dimension)), *passages], dtype=dtype)
        flat = np.ascontiguousarray(flat)
        exact_means = np.zeros((len(passages), self.rotated_dimension), np.float32)
        if not self.spec.quantized:
            return Packed(flat.view(np.uint8), offsets[:-1], lengths, exact_means.astype(dtype))
        flat = self.rotate(flat)
        _average(flat, offsets, exact_means)
        means = self.load_means(self.store_means(exact_means))
        codes = quantize_residuals(flat, offsets, means, self.spec)
        return Packed(codes, offsets[:-1], lengths, means)

    def store_means(self, means: Array) -> Array:
        """(passages, rotated) means as the table holds them: (passages, mean_size).

        In bytes, a mean is whole numbers and then the power of two that they are multiplied by.
        """
        if not self.spec.byte_means:
            return means.astype(np.float16)
        peaks = np.abs(means).max(axis=1, keepdims=True).astype(np.float64)
        exponents = np.ceil(np.log2(np.maximum(peaks / _BYTE_MAX, _SMALLEST_FLOAT16)))
        return np.hstack([np.rint(means / 2**exponents), exponents]).astype(np.int8)

    def load_means(self, stored: Array) -> Array:
        """The float16 means that `store_means` stored. Storing them again loses nothing."""
        if not self.spec.byte_means:
            return stored.copy()
        means: Array = np.ldexp(stored[:, :-1].astype(np.float32), stored[:, -1:])
        return means.astype(np.float16)

    def unpack(self, packed: Packed) -> Floats:
        """A vector for each row, end to end, in the kernels' space: (rows, width).

        A factored page has more patches than rows. It gives its first ones, which span the page.
        """
        return self._unpack(packed, packed.lengths)

    def vectors_of(self, packed: Packed, index: int) -> Floats:
        """All the vectors that one passage is scored by, in the kernels' space."""
        rows = packed.codes[packed.starts[index] :][: packed.lengths[index]]
        count = vector_count(rows) if self.factors_pages else len(rows)
        return self._unpack(packed.passage(index), np.array([count], np.int64))

    def has_factored_page(self, packed: Packed) -> bool:
        return self.factors_pages and MARK in packed.codes[packed.starts[packed.lengths > 0], -1]

    def _unpack(self, packed: Packed, counts: Ints) -> Floats:
        vectors = np.zeros((int(counts.sum()), self.width), np.float32)
        stored = packed.codes, packed.starts, packed.lengths, packed.means.astype(np.float32)
        row = np.zeros(self.width, np.uint8)
        unpack_into(*stored, self.bits, self.levels, counts, row, vectors)
        return vectors


def centre(vectors: Floats, offsets: Ints) -> Floats:
    """Subtract each passage's mean from its vectors, in place, and return the means."""
    means = np.zeros((len(offsets) - 1, vectors.shape[1]), np.float32)
    _average(vectors, offsets, means)
    _subtract(vectors, offsets, means)
    return means


def even_parts(lengths: Ints, size: int = _JOB_VECTORS) -> list[slice]:
    """Cut a list of passages into runs of about `size` vectors. There is always one at least."""
    run_of_passage = offsets_of(lengths)[:-1] // size
    cuts = np.flatnonzero(np.diff(run_of_passage)) + 1
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *cuts, len(lengths)])]


@kernel
def _average(flat: Floats, offsets: Ints, means: Floats) -> None:
    """Add each passage's mean to `means`: (passages, at most width), from (tokens, width)."""
    for p in range(len(means)):
        share = np.float32(1 / max(1, offsets[p + 1] - offsets[p]))
        for t in range(offsets[p], offsets[p + 1]):
            for i in range(means.shape[1]):
                means[p, i] += flat[t, i] * share


@kernel
def _subtract(flat: Floats, offsets: Ints, means: Floats) -> None:
    """Subtract (passages, width) means from their passages' (tokens, width) vectors."""
    for p in range(len(means)):
        for t in range(offsets[p], offsets[p + 1]):
            for i in range(means.shape[1]):
                flat[t, i] -= means[p, i]
