"""Matrix products, 4 rows by 16 columns at a time, in 8-bit integers and in float32.

The integer tile multiplies *rows* (unsigned bytes, 128 standing for zero) by a *panel* (16 columns
of signed bytes). It adds products up in 16-bit lanes, which is about twice as fast as widening
each one. A lane collects 32 products before it is widened: from one group of 64 dimensions, those
with `dimension % 4` in {0, 1}, or those in {2, 3}. Quantization bounds the length of every such
set of 32, by `ROW_NORM` for rows and `PANEL_NORM` for columns, so by Cauchy-Schwarz no lane can
overflow, whatever the data. The rows' offset of 128 does wrap around, and is cancelled by the value
that each lane starts from. A CPU with VNNI adds in 32 bits instead, to the very same result.
"""

import numpy as np

from colplug.simd.jit import helper, inline, kernel
from colplug.simd.vector import (
    FEATURES,
    Pointer,
    Vec,
    add_quads,
    at,
    convert,
    largest,
    load,
    maximum,
    pair_products,
    pair_sums,
    retype,
    splat,
    store,
    total,
)
from colplug.utils.arrays import Array, Floats, aligned_zeros

GROUP = 64
GROUP_BYTES = 64 + 16 * GROUP  # In a panel: the int16 sum of each set of 32, then the weights.
# Rounding can add sqrt(32) / 2 to each norm: (252 + 2.83) * (125 + 2.83) < 2 ** 15.
ROW_NORM, ROW_MAX = 252.0, 127.0
PANEL_NORM, PANEL_MAX = 125.0, 64.0  # Two products must also fit: 2 * 255 * 64 < 2 ** 15.
_ROUND = np.float32(1.5 * 2**23)  # Adding this leaves the nearest integer in a float's low bits.


@inline
def _step_size(values: Pointer, width: int, norm: float, peak: float) -> np.float32:
    """The smallest quantization step that keeps `values` within a norm and a peak."""
    worst_pair = worst_square = np.float32(0)
    squares = splat(np.float32(0), 16)
    for group in range(0, width, GROUP):
        sums = splat(np.float32(0), 4)
        for i in range(group, group + GROUP, 16):
            a, b = load(values, i, 4), load(values, i + 4, 4)
            c, d = load(values, i + 8, 4), load(values, i + 12, 4)
            sums += (a * a + b * b) + (c * c + d * d)
            wide = load(values, i, 16)
            squares = maximum(squares, wide * wide)
        # Clearing the upper or the lower 64 bits separates the two sets of dimensions.
        low = total(retype(retype(sums, np.int64) & load(_LOW_HALF, 0, 2), np.float32))
        worst_pair = max(worst_pair, low, total(sums) - low)
    worst_square = largest(squares)
    return np.float32(max(np.sqrt(worst_pair) / norm, np.sqrt(worst_square) / peak, 1e-30))


_LOW_HALF = np.array([-1, 0], np.int64)


@helper
def quantize_row(values: Pointer, width: int, row: Pointer) -> np.float32:
    """Write `width` floats (a multiple of 64) as a row of bytes, and return the step."""
    step = _step_size(values, width, ROW_NORM, ROW_MAX)
    inverse = np.float32(1) / step
    for i in range(0, width, 16):
        rounded = retype(load(values, i, 16) * inverse + (_ROUND + np.float32(128)), np.int32)
        store(row, i, convert(rounded, np.uint8))
    return step


@helper
def quantize_column(values: Pointer, width: int, panel: Pointer, column: int) -> np.float32:
    """Write `width` floats as one column of a panel, round them in place, and return the step."""
    step = _step_size(values, width, PANEL_NORM, PANEL_MAX)
    inverse = np.float32(1) / step
    for group in range(width // GROUP):
        block = at(panel, group * GROUP_BYTES)
        for half in range(2):
            added = np.int64(0)
            for quad in range(GROUP // 4):
                for i in range(2 * half, 2 * half + 2):
                    level = np.rint(values[group * GROUP + 4 * quad + i] * inverse)
                    values[group * GROUP + 4 * quad + i] = level * step
                    block[64 + 64 * quad + 4 * column + i] = np.int8(level)
                    added += np.int64(level)
            retype(block, np.int16)[2 * column + half] = np.int16(added)
    return step


@inline
def _four_bytes(row: Pointer, index: int) -> Vec:
    return retype(splat(retype(row, np.int32)[index], 8), np.uint8)


@inline
def _tile_by_pairs(rows: Pointer, width: int, panel: Pointer) -> tuple[Vec, Vec, Vec, Vec]:
    sum0 = sum1 = sum2 = sum3 = splat(np.int32(0), 16)
    for group in range(width >> 6):
        block, row = at(panel, group * GROUP_BYTES), at(rows, group * GROUP)
        a0 = b0 = c0 = d0 = retype(load(block, 0, 32), np.int16) * -128
        a1 = b1 = c1 = d1 = retype(load(block, 32, 32), np.int16) * -128
        for quad in range(min(GROUP, width) >> 2):
            left, right = load(block, 64 + 64 * quad, 32), load(block, 96 + 64 * quad, 32)
            x = _four_bytes(row, quad)
            a0, a1 = a0 + pair_products(x, left), a1 + pair_products(x, right)
            x = _four_bytes(at(row, width), quad)
            b0, b1 = b0 + pair_products(x, left), b1 + pair_products(x, right)
            x = _four_bytes(at(row, 2 * width), quad)
            c0, c1 = c0 + pair_products(x, left), c1 + pair_products(x, right)
            x = _four_bytes(at(row, 3 * width), quad)
            d0, d1 = d0 + pair_products(x, left), d1 + pair_products(x, right)
        sum0, sum1 = sum0 + pair_sums(a0, a1), sum1 + pair_sums(b0, b1)
        sum2, sum3 = sum2 + pair_sums(c0, c1), sum3 + pair_sums(d0, d1)
    return sum0, sum1, sum2, sum3


@inline
def _tile_by_quads(rows: Pointer, width: int, panel: Pointer) -> tuple[Vec, Vec, Vec, Vec]:
    """Two sums a row keep enough additions in flight."""
    a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = offset = splat(np.int32(0), 16)
    for group in range(width >> 6):
        block, a = at(panel, group * GROUP_BYTES), retype(at(rows, group * GROUP), np.int32)
        b, c, d = at(a, width >> 2), at(a, width >> 1), at(a, 3 * width >> 2)
        pairs = retype(load(block, 0, 64), np.int32)
        offset += (pairs >> 16) + (pairs << 16 >> 16)
        for i in range(0, 16, 2):
            x, y = load(block, 64 + 64 * i, 64), load(block, 128 + 64 * i, 64)
            a0, a1 = add_quads(a0, splat(a[i], 16), x), add_quads(a1, splat(a[i + 1], 16), y)
            b0, b1 = add_quads(b0, splat(b[i], 16), x), add_quads(b1, splat(b[i + 1], 16), y)
            c0, c1 = add_quads(c0, splat(c[i], 16), x), add_quads(c1, splat(c[i + 1], 16), y)
            d0, d1 = add_quads(d0, splat(d[i], 16), x), add_quads(d1, splat(d[i + 1], 16), y)
    offset = offset << 7
    return a0 + a1 - offset, b0 + b1 - offset, c0 + c1 - offset, d0 + d1 - offset


_tile = _tile_by_quads if "+avx512vnni" in FEATURES else _tile_by_pairs


@inline
def int8_tile(rows: Pointer, width: int, panel: Pointer) -> tuple[Vec, Vec, Vec, Vec]:
    """The dot products of 4 consecutive rows with a panel's 16 columns, in steps, as floats."""
    a, b, c, d = _tile(rows, width, panel)
    floats = np.float32
    return convert(a, floats), convert(b, floats), convert(c, floats), convert(d, floats)


@inline
def centred(row: Pointer) -> Vec:
    """16 of a row's values, in steps."""
    return convert(load(row, 0, 16), np.float32) - 128.0


@helper
def matmul(
    rows: Pointer, stride: int, count: int, depth: int, panel: Pointer, out: Pointer, pitch: int
) -> None:
    """`count` float rows, `stride` apart, times a (depth, 16) panel, into rows `pitch` apart."""
    for first in range(0, count, 4):
        # Past the end, the last row is computed again.
        i0, i1 = first, min(first + 1, count - 1)
        i2, i3 = min(first + 2, count - 1), min(first + 3, count - 1)
        r0, r1 = at(rows, i0 * stride), at(rows, i1 * stride)
        r2, r3 = at(rows, i2 * stride), at(rows, i3 * stride)
        a = b = c = d = splat(np.float32(0), 16)
        for k in range(depth):
            line = load(panel, 16 * k, 16)
            a, b, c, d = a + line * r0[k], b + line * r1[k], c + line * r2[k], d + line * r3[k]
        store(out, i0 * pitch, a)
        store(out, i1 * pitch, b)
        store(out, i2 * pitch, c)
        store(out, i3 * pitch, d)


@kernel
def multiply_into(rows: Floats, panels: Floats, out: Floats) -> None:
    count, depth = rows.shape
    for first in range(0, count, 32):
        for p in range(len(panels)):
            panel, corner = at(panels, p * depth * 16), at(out, first * out.shape[1] + 16 * p)
            some = min(32, count - first)
            matmul(at(rows, first * depth), depth, some, depth, panel, corner, out.shape[1])


@kernel
def _quantize_columns(columns: Floats, panels: Array, steps: Floats) -> None:
    count, width = columns.shape
    for c in range(count):
        panel = at(panels, (c >> 4) * panels.shape[1])
        steps[c] = quantize_column(at(columns, c * width), width, panel, c & 15)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(matrix: Array, rows: int, columns: int) -> Floats:
    """A float32 copy, with zeros added up to multiples of `rows` and `columns`."""
    shape = round_up(matrix.shape[0], rows), round_up(matrix.shape[1], columns)
    copy = np.zeros(shape, np.float32)
    copy[: matrix.shape[0], : matrix.shape[1]] = matrix
    return copy


def int8_panels(columns: Array) -> tuple[Array, Floats]:
    """Quantize (count, depth) vectors, 16 to a panel. Returns the panels and each vector's step."""
    columns = padded(columns, 16, GROUP)
    shape = len(columns) // 16, columns.shape[1] // GROUP * GROUP_BYTES
    panels, steps = aligned_zeros(shape, np.int8), np.empty(len(columns), np.float32)
    _quantize_columns(columns, panels, steps)
    return panels, steps


def float_panels(matrix: Array) -> Floats:
    """A (depth, columns) matrix as panels, of shape (columns / 16, depth, 16)."""
    matrix = padded(matrix, 1, 16)
    return np.ascontiguousarray(matrix.reshape(len(matrix), -1, 16).swapaxes(0, 1))


def multiply(rows: Array, panels: Floats) -> Floats:
    """`rows @ matrix`, on the calling thread: a BLAS would spin up threads beside the kernels'."""
    out = np.empty((len(rows), 16 * len(panels)), np.float32)
    multiply_into(np.require(rows, np.float32, ["C", "W"]), panels, out)
    return out
