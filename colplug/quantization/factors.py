"""Reading *factored* pages, whose patches are weighted sums of a few directions of their own.

A patch is `gain * (mean + weights @ basis)`. So a query is multiplied by the basis once, and each
patch then costs as many products as there are directions. `factoring` writes such pages.

A factored page fills as many rows as its pooled vectors would, so all that only moves rows about
treats the two alike. Its first row has the number of patches and the rank, as uint16, and ends
in `MARK`. The other rows are one run of bytes:

1. each direction's step, as float32;
2. each direction's bits in the basis, and then its bits in the weights;
3. each patch's gain, as a byte;
4. the basis, and then the weights, a direction at a time and in runs of 128 values. A run has one
   block of 16 bytes for each bit, from the highest. Byte j holds value j in its lowest bit, then
   j + 16, and so on.
"""

import numpy as np

from colplug.simd.float_tiles import matmul
from colplug.simd.jit import helper, inline
from colplug.simd.panels import LANES
from colplug.simd.tiles import LOWEST, TILE_ROWS
from colplug.simd.vector import Pointer, Vec, at, convert, keep, load, maximum, retype, splat, store
from colplug.utils.arrays import Bytes, Floats

MARK = 0xFF  # As the last byte of a row, it would make a token's scale NaN.
RUN = 8 * LANES
DIRECTION_BYTES = 6  # Its step, and its two numbers of bits.
GAIN_ZERO = 128  # The byte that stands for a gain of 1.
GAIN_STEP = 2.0**-10
_STEP_BYTES = 4

type _Factors = tuple[Floats, Floats, Floats]
"""The basis (rank, padded size), the weights (rank, patches and a spare line), and the gains."""


def vector_count(rows: Bytes) -> int:
    """How many vectors a passage's quantized (rows, row bytes) stand for."""
    is_marked = len(rows) and rows[0, -1] == MARK
    return int(rows[0, :2].view("<u2")[0]) if is_marked else len(rows)


@inline
def is_factored(page: Pointer, rows: int, row_bytes: int, size: int) -> bool:
    """Whether a passage of `rows` quantized rows is a factored page, of `size` dimensions."""
    if rows < 2 or page[row_bytes - 1] != MARK:
        return False
    return _fits(page, rows, row_bytes, size)


@helper
def _fits(page: Pointer, rows: int, row_bytes: int, size: int) -> bool:
    """Whether all that the header names lies within the page, so that damage reads no further."""
    patches, rank = _shape(page)
    room = (rows - 1) * row_bytes - DIRECTION_BYTES * rank - patches
    if room < 0 or patches == 0 or patches % RUN:
        return False
    bits = at(page, row_bytes + _STEP_BYTES * rank)
    for k in range(rank):
        room -= (bits[k] * _padded(size) + bits[rank + k] * patches) // 8
    return room >= 0


@inline
def _shape(page: Pointer) -> tuple[int, int]:
    """The number of patches, and the rank."""
    header = retype(page, np.uint16)
    return int(np.int64(header[0])), int(np.int64(header[1]))


@inline
def _padded(size: int) -> int:
    return (size + RUN - 1) // RUN * RUN


@helper
def _read_levels(stored: Pointer, bits: int, count: int, step: np.float32, out: Pointer) -> Pointer:
    """Write `count` values of one direction, and return where the next one starts."""
    middle = np.float32(((1 << bits) - 1) / 2)
    for first in range(0, count, RUN):
        for shift in range(8):
            codes = splat(np.uint8(0), LANES)
            for bit in range(bits):
                codes += codes + (load(stored, bit * LANES, LANES) >> shift & 1)
            store(out, first + shift * LANES, (convert(codes, np.float32) - middle) * step)
        stored = at(stored, bits * LANES)
    return stored


@helper
def _read(page: Pointer, row_bytes: int, size: int) -> _Factors:
    patches, rank = _shape(page)
    steps = retype(at(page, row_bytes), np.float32)
    bits = at(page, row_bytes + _STEP_BYTES * rank)
    stored = at(page, row_bytes + DIRECTION_BYTES * rank)
    gains = np.empty(patches, np.float32)
    for t in range(patches):
        gains[t] = 1 + (np.float32(stored[t]) - GAIN_ZERO) * GAIN_STEP
    stored = at(stored, patches)

    basis = np.empty((rank, _padded(size)), np.float32)
    # The spare line keeps a column's values from all falling in one set of the CPU's cache.
    weights = np.empty((rank, patches + LANES), np.float32)
    for k in range(rank):
        out = at(basis, k * basis.shape[1])
        stored = _read_levels(stored, bits[k], basis.shape[1], steps[k], out)
    for k in range(rank):
        out = at(weights, k * weights.shape[1])
        stored = _read_levels(stored, bits[rank + k], patches, np.float32(1), out)
    return basis, weights, gains


@helper
def write_patches(page: Pointer, row_bytes: int, mean: Floats, out: Floats) -> None:
    """Fill (count, at least size) `out` with the page's first patches. Too few are repeated."""
    basis, weights, gains = _read(page, row_bytes, len(mean))
    for t in range(len(out)):
        patch = t % len(gains)
        vector = out[t]
        for i in range(len(mean)):
            vector[i] = gains[patch] * mean[i]
        for k in range(len(basis)):
            weight = gains[patch] * weights[k, patch]
            direction = basis[k]
            for i in range(len(mean)):
                vector[i] += weight * direction[i]


@helper
def best_of_factors(
    page: Pointer, row_bytes: int, size: int, lanes: Floats, blocks: int, best: Pointer
) -> None:
    """Turn a query's dot products with the page's mean into its best ones with any patch.

    `best` is (blocks * 16,), and `lanes` is the query as (at least blocks, width, 16) panels.
    """
    basis, weights, gains = _read(page, row_bytes, size)
    rank, pitch = weights.shape
    projected = np.empty((rank, LANES), np.float32)
    for b in range(blocks):
        panel = at(lanes, b * lanes.shape[1] * LANES)
        matmul(at(basis, 0), basis.shape[1], rank, size, panel, at(projected, 0), LANES)
        on_mean = load(best, LANES * b, LANES)
        peak = splat(LOWEST, LANES)
        for t in range(0, len(gains), TILE_ROWS):
            w, x, y, z = _weighted_sums(on_mean, at(projected, 0), rank, at(weights, t), pitch)
            peak = maximum(peak, maximum(w * gains[t], x * gains[t + 1]))
            peak = maximum(peak, maximum(y * gains[t + 2], z * gains[t + 3]))
        store(best, LANES * b, peak)
    keep(basis)
    keep(weights)
    keep(projected)


@inline
def _weighted_sums(
    start: Vec, projected: Pointer, rank: int, weights: Pointer, pitch: int
) -> tuple[Vec, Vec, Vec, Vec]:
    """For 4 consecutive patches: `start`, plus their weights times a (rank, 16) panel."""
    w = x = y = z = start
    for k in range(rank):
        line = load(projected, LANES * k, LANES)
        w += line * weights[k * pitch]
        x += line * weights[k * pitch + 1]
        y += line * weights[k * pitch + 2]
        z += line * weights[k * pitch + 3]
    return w, x, y, z
