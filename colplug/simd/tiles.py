"""Matrix products, 4 rows by 16 columns at a time, in 8-bit integers and in float32.

The integer tile multiplies *rows* (unsigned bytes, 128 standing for zero) by a *panel* (16 columns
of signed bytes). It adds products up in 16-bit lanes, which is about twice as fast as widening
each one. A lane collects 32 products before it is widened: from one group of 64 dimensions, those
with `dimension % 4` in {0, 1}, or those in {2, 3}. Quantization bounds the length of every such
set of 32, by `ROW_NORM` for rows and `PANEL_NORM` for columns, so by Cauchy-Schwarz no lane can
overflow, whatever the data. The rows' offset of 128 does wrap around, and is cancelled by the value
that each lane starts from. A CPU with VNNI, or Arm's `sdot` or i8mm, adds in 32 bits instead, to
the very same result.

A panel holds one block for each group. A block starts with the int16 sum of each set of 32, two to
a column. Then come 16 *quads*: 4 consecutive dimensions of each column in turn.
"""

import numpy as np

from colplug.simd.byte_products import (
    add_quads,
    add_signed_quads,
    add_squares,
    pair_products,
    pair_sums,
    rows_of_squares,
)
from colplug.simd.features import FEATURES
from colplug.simd.jit import helper, inline, kernel
from colplug.simd.vector import (
    Pointer,
    Vec,
    at,
    convert,
    join,
    largest,
    load,
    maximum,
    prefetch,
    retype,
    splat,
    store,
    total,
)
from colplug.utils.arrays import Array, Floats, aligned, aligned_zeros

type Tile = tuple[Vec, Vec, Vec, Vec]

LANES = 16  # Floats in a vector, and so columns in a panel.
TILE_ROWS = 4
GROUP = 64  # Dimensions.
_QUAD = 4  # Dimensions.
_QUADS = GROUP // _QUAD
_QUAD_BYTES = _QUAD * LANES
_SUMS_BYTES = 2 * 2 * LANES
GROUP_BYTES = _SUMS_BYTES + _QUADS * _QUAD_BYTES
_HALF_LANES = LANES // 2  # Without VNNI, a tile is computed as a left and a right half.
_HALF_BYTES = _QUAD_BYTES // 2
_RUN = 4  # A row's quads that fill one of Arm's registers.
_RUN_BYTES = _RUN * _QUAD
_TWO_QUADS = 2 * _QUAD
_CACHE_LINE = 64  # Bytes.
PREFETCHED_BYTES = 3 * _CACHE_LINE  # By a tile, of each block of the next panel.

ROW_ZERO = 128
# Rounding can add sqrt(32) / 2 to each norm: (252 + 2.83) * (125 + 2.83) < 2 ** 15.
ROW_NORM = 252.0
PANEL_NORM = 125.0
ROW_MAX = 127.0
PANEL_MAX = 64.0  # Two products must also fit: 2 * 255 * 64 < 2 ** 15.

TINY = 1e-30  # Stands in for a zero that would be divided by.
LOWEST = np.float32(-3e38)  # Where a running maximum starts.
_ROUND = np.float32(1.5 * 2**23)  # Adding this leaves the nearest integer in a float's low bits.
_FIRST_PAIR = np.array([-1, -1, 0, 0], np.int32)  # A mask for lanes 0 and 1 of a quad.
_CACHED_ROWS = 32  # Float rows that stay in the L1 cache while every panel passes by.
_PAIRED_PANELS = "+avx512f" in FEATURES  # One panel leaves half of such a CPU's multipliers idle.


@inline
def _step_size(values: Pointer, width: int, norm: float, peak: float) -> np.float32:
    """The smallest step that keeps each set of 32 within `norm`, and each value within `peak`."""
    worst_set = np.float32(0)
    squares = splat(np.float32(0), LANES)
    for group in range(0, width, GROUP):
        sums = splat(np.float32(0), _QUAD)
        for i in range(group, group + GROUP, LANES):
            a = load(values, i, _QUAD)
            b = load(values, i + _QUAD, _QUAD)
            c = load(values, i + 2 * _QUAD, _QUAD)
            d = load(values, i + 3 * _QUAD, _QUAD)
            sums += (a * a + b * b) + (c * c + d * d)
            wide = load(values, i, LANES)
            squares = maximum(squares, wide * wide)
        first_set = total(retype(retype(sums, np.int32) & load(_FIRST_PAIR, 0, _QUAD), np.float32))
        worst_set = max(worst_set, first_set, total(sums) - first_set)
    return np.float32(max(np.sqrt(worst_set) / norm, np.sqrt(largest(squares)) / peak, TINY))


@helper
def quantize_row(values: Pointer, width: int, row: Pointer) -> np.float32:
    """Write `width` floats (a multiple of 64) as a row of bytes, and return the step."""
    step = _step_size(values, width, ROW_NORM, ROW_MAX)
    inverse = np.float32(1) / step
    for i in range(0, width, LANES):
        rounded = load(values, i, LANES) * inverse + (_ROUND + np.float32(ROW_ZERO))
        store(row, i, convert(retype(rounded, np.int32), np.uint8))
    return step


@helper
def quantize_column(
    values: Pointer, width: int, least_step: np.float32, panel: Pointer, column: int
) -> np.float32:
    """Write `width` floats as one column of a panel, round them in place, and return the step."""
    step = np.float32(max(least_step, _step_size(values, width, PANEL_NORM, PANEL_MAX)))
    inverse = np.float32(1) / step
    for group in range(width // GROUP):
        block = at(panel, group * GROUP_BYTES)
        for half in range(2):
            set_sum = np.int64(0)
            for quad in range(_QUADS):
                given = at(values, group * GROUP + _QUAD * quad)
                levels = at(block, _SUMS_BYTES + _QUAD_BYTES * quad + _QUAD * column)
                for i in range(2 * half, 2 * half + 2):
                    level = np.rint(given[i] * inverse)
                    given[i] = level * step
                    levels[i] = np.int8(level)
                    set_sum += np.int64(level)
            retype(block, np.int16)[2 * column + half] = np.int16(set_sum)
    return step


@inline
def _fetch_ahead(ahead: Pointer | None, group: int) -> None:
    """Start reading a few lines for later. Many at once would stall the multiplications."""
    if ahead is not None:
        for i in range(0, PREFETCHED_BYTES, _CACHE_LINE):
            prefetch(ahead, group * GROUP_BYTES + i)


@inline
def _column_sums(block: Pointer) -> Vec:
    """The sum of each column's levels in one block."""
    set_sums = retype(load(block, 0, _SUMS_BYTES), np.int32)
    return (set_sums >> 16) + (set_sums << 16 >> 16)  # Each lane holds two int16.


@inline
def _add_by_pairs(sums: tuple[Vec, Vec], row: Pointer, left: Vec, right: Vec) -> tuple[Vec, Vec]:
    """A row's int16 sums, plus its next 4 bytes times the two halves of a panel's quad."""
    copies = retype(splat(retype(row, np.int32)[0], _HALF_LANES), np.uint8)
    return sums[0] + pair_products(copies, left), sums[1] + pair_products(copies, right)


@inline
def _tile_by_pairs(rows: Pointer, width: int, panel: Pointer, ahead: Pointer | None) -> Tile:
    """The integer tile in 16-bit lanes, which are widened after each group."""
    sum0 = sum1 = sum2 = sum3 = splat(np.int32(0), LANES)
    for group in range(width // GROUP):
        _fetch_ahead(ahead, group)
        block = at(panel, group * GROUP_BYTES)
        left_offset = retype(load(block, 0, _HALF_BYTES), np.int16) * -ROW_ZERO
        right_offset = retype(load(block, _HALF_BYTES, _HALF_BYTES), np.int16) * -ROW_ZERO
        a = b = c = d = left_offset, right_offset
        # With a constant bound, LLVM would unroll this loop and run out of registers.
        for quad in range(min(GROUP, width) // _QUAD):
            left = load(block, _SUMS_BYTES + _QUAD_BYTES * quad, _HALF_BYTES)
            right = load(block, _SUMS_BYTES + _QUAD_BYTES * quad + _HALF_BYTES, _HALF_BYTES)
            row = at(rows, group * GROUP + _QUAD * quad)
            a = _add_by_pairs(a, row, left, right)
            b = _add_by_pairs(b, at(row, width), left, right)
            c = _add_by_pairs(c, at(row, 2 * width), left, right)
            d = _add_by_pairs(d, at(row, 3 * width), left, right)
        sum0 += pair_sums(a[0], a[1])
        sum1 += pair_sums(b[0], b[1])
        sum2 += pair_sums(c[0], c[1])
        sum3 += pair_sums(d[0], d[1])
    return sum0, sum1, sum2, sum3


@inline
def _add_by_quads(sums: tuple[Vec, Vec], row: Pointer, even: Vec, odd: Vec) -> tuple[Vec, Vec]:
    """A row's int32 sums, plus its next 8 bytes times two of a panel's quads."""
    quads = retype(row, np.int32)
    even_sums = add_quads(sums[0], splat(quads[0], LANES), even)
    odd_sums = add_quads(sums[1], splat(quads[1], LANES), odd)
    return even_sums, odd_sums


@inline
def _tile_by_quads(rows: Pointer, width: int, panel: Pointer, ahead: Pointer | None) -> Tile:
    """The integer tile by VNNI. Two sums a row keep enough additions in flight."""
    column_sums = splat(np.int32(0), LANES)
    a = b = c = d = column_sums, column_sums
    for group in range(width // GROUP):
        _fetch_ahead(ahead, group)
        block = at(panel, group * GROUP_BYTES)
        column_sums += _column_sums(block)
        for quad in range(0, _QUADS, 2):
            even = load(block, _SUMS_BYTES + _QUAD_BYTES * quad, _QUAD_BYTES)
            odd = load(block, _SUMS_BYTES + _QUAD_BYTES * (quad + 1), _QUAD_BYTES)
            row = at(rows, group * GROUP + _QUAD * quad)
            a = _add_by_quads(a, row, even, odd)
            b = _add_by_quads(b, at(row, width), even, odd)
            c = _add_by_quads(c, at(row, 2 * width), even, odd)
            d = _add_by_quads(d, at(row, 3 * width), even, odd)
    offset = column_sums * ROW_ZERO
    return a[0] + a[1] - offset, b[0] + b[1] - offset, c[0] + c[1] - offset, d[0] + d[1] - offset


@inline
def _signed_run(row: Pointer) -> Vec:
    """A row's next 4 quads, as signed bytes in int32 lanes."""
    return retype(load(row, 0, _RUN_BYTES) ^ ROW_ZERO, np.int32)


@inline
def _add_by_runs(sums: Tile, runs: Tile, quads: Pointer, which: int) -> Tile:
    """Four rows' sums, each plus one quad of its run times the same one of a panel's `quads`."""
    columns = load(quads, _QUAD_BYTES * which, _QUAD_BYTES)
    return (
        add_signed_quads(sums[0], runs[0], which, columns),
        add_signed_quads(sums[1], runs[1], which, columns),
        add_signed_quads(sums[2], runs[2], which, columns),
        add_signed_quads(sums[3], runs[3], which, columns),
    )


@inline
def _tile_by_runs(rows: Pointer, width: int, panel: Pointer, ahead: Pointer | None) -> Tile:
    """The integer tile by Arm's `sdot`, which takes signed rows and so leaves no offset."""
    zero = splat(np.int32(0), LANES)
    sums = zero, zero, zero, zero
    for group in range(width // GROUP):
        _fetch_ahead(ahead, group)
        block = at(panel, group * GROUP_BYTES)
        # With a constant bound, LLVM would unroll this loop and run out of registers.
        for first in range(0, min(GROUP, width) // _QUAD, _RUN):
            row = at(rows, group * GROUP + _QUAD * first)
            runs = (
                _signed_run(row),
                _signed_run(at(row, width)),
                _signed_run(at(row, 2 * width)),
                _signed_run(at(row, 3 * width)),
            )
            quads = at(block, _SUMS_BYTES + _QUAD_BYTES * first)
            # Written out, as `sdot` needs to know which quad it takes when it is compiled.
            sums = _add_by_runs(sums, runs, quads, 0)
            sums = _add_by_runs(sums, runs, quads, 1)
            sums = _add_by_runs(sums, runs, quads, 2)
            sums = _add_by_runs(sums, runs, quads, 3)
    return sums


@inline
def _two_rows(row: Pointer, width: int) -> Vec:
    """The next 8 bytes of a row, and of the one below it."""
    return join(load(row, 0, _TWO_QUADS), load(row, width, _TWO_QUADS))


@inline
def _tile_by_squares(rows: Pointer, width: int, panel: Pointer, ahead: Pointer | None) -> Tile:
    """The integer tile by Arm's i8mm, which multiplies two rows by two columns at once."""
    column_sums = splat(np.int32(0), LANES)
    upper = lower = join(column_sums, column_sums)
    for group in range(width // GROUP):
        _fetch_ahead(ahead, group)
        block = at(panel, group * GROUP_BYTES)
        column_sums += _column_sums(block)
        for quad in range(0, min(GROUP, width) // _QUAD, 2):
            even = load(block, _SUMS_BYTES + _QUAD_BYTES * quad, _QUAD_BYTES)
            odd = load(block, _SUMS_BYTES + _QUAD_BYTES * (quad + 1), _QUAD_BYTES)
            row = at(rows, group * GROUP + _QUAD * quad)
            upper = add_squares(upper, _two_rows(row, width), even, odd)
            lower = add_squares(lower, _two_rows(at(row, 2 * width), width), even, odd)
    offset = column_sums * ROW_ZERO
    a, b = rows_of_squares(upper)
    c, d = rows_of_squares(lower)
    return a - offset, b - offset, c - offset, d - offset


TILES = {
    "+avx512vnni": _tile_by_quads,
    "+i8mm": _tile_by_squares,
    "+dotprod": _tile_by_runs,
    None: _tile_by_pairs,
}
"""The integer tile for each feature of a CPU, the best first. The last needs none."""

_tile = next(tile for feature, tile in TILES.items() if feature is None or feature in FEATURES)


@inline
def int8_tile(rows: Pointer, width: int, panel: Pointer) -> Tile:
    """The dot products of 4 consecutive rows with a panel's 16 columns, in steps, as floats."""
    return prefetching_tile(rows, width, panel, None)


@inline
def prefetching_tile(rows: Pointer, width: int, panel: Pointer, ahead: Pointer | None) -> Tile:
    """`int8_tile`, which also prefetches from `ahead` and from the same place in later blocks."""
    a, b, c, d = _tile(rows, width, panel, ahead)
    floats = np.float32
    return convert(a, floats), convert(b, floats), convert(c, floats), convert(d, floats)


@inline
def centred(row: Pointer) -> Vec:
    """16 of a row's values, in steps."""
    return convert(load(row, 0, LANES), np.float32) - ROW_ZERO


@inline
def _tile_rows(rows: Pointer, stride: int, first: int, count: int) -> tuple[Pointer, ...]:
    """Four rows from `first` on. Past the end of `count` rows, the last one is repeated."""
    last = count - 1
    return (
        at(rows, first * stride),
        at(rows, min(first + 1, last) * stride),
        at(rows, min(first + 2, last) * stride),
        at(rows, min(first + 3, last) * stride),
    )


@inline
def _add_line(sums: tuple[Vec, ...], rows: tuple[Pointer, ...], k: int, line: Vec) -> Vec:
    """Four rows' sums, each plus the row's value `k` times a line of a float panel."""
    a, b, c, d = sums
    return (
        a + line * rows[0][k],
        b + line * rows[1][k],
        c + line * rows[2][k],
        d + line * rows[3][k],
    )


@helper
def matmul(
    rows: Pointer, stride: int, count: int, depth: int, panel: Pointer, out: Pointer, pitch: int
) -> None:
    """`count` float rows, `stride` apart, times a (depth, 16) panel, into rows `pitch` apart."""
    zero = splat(np.float32(0), LANES)
    for first in range(0, count, TILE_ROWS):
        inputs = _tile_rows(rows, stride, first, count)
        sums = zero, zero, zero, zero
        for k in range(depth):
            sums = _add_line(sums, inputs, k, load(panel, LANES * k, LANES))
        outputs = _tile_rows(out, pitch, first, count)
        for r in range(TILE_ROWS):
            store(outputs[r], 0, sums[r])


@helper
def matmul_pair(
    rows: Pointer,
    stride: int,
    count: int,
    depth: int,
    left_panel: Pointer,
    right_panel: Pointer,
    out: Pointer,
    pitch: int,
) -> None:
    """`matmul` by two panels, into 32 columns. It is quicker where the registers hold both."""
    if not _PAIRED_PANELS:
        matmul(rows, stride, count, depth, left_panel, out, pitch)
        matmul(rows, stride, count, depth, right_panel, at(out, LANES), pitch)
        return
    zero = splat(np.float32(0), LANES)
    for first in range(0, count, TILE_ROWS):
        inputs = _tile_rows(rows, stride, first, count)
        left = right = zero, zero, zero, zero
        for k in range(depth):
            left = _add_line(left, inputs, k, load(left_panel, LANES * k, LANES))
            right = _add_line(right, inputs, k, load(right_panel, LANES * k, LANES))
        outputs = _tile_rows(out, pitch, first, count)
        for r in range(TILE_ROWS):
            store(outputs[r], 0, left[r])
            store(outputs[r], LANES, right[r])


@kernel
def multiply_into(rows: Floats, panels: Floats, out: Floats) -> None:
    """(count, depth) rows times (panels, depth, 16) float panels, into (count, 16 * panels)."""
    count, depth = rows.shape
    pitch = out.shape[1]
    for first in range(0, count, _CACHED_ROWS):
        inputs = at(rows, first * depth)
        taken = min(_CACHED_ROWS, count - first)
        for p in range(0, len(panels), 2):
            panel = at(panels, p * depth * LANES)
            corner = at(out, first * pitch + p * LANES)
            if p + 1 < len(panels):
                following = at(panel, depth * LANES)
                matmul_pair(inputs, depth, taken, depth, panel, following, corner, pitch)
            else:
                matmul(inputs, depth, taken, depth, panel, corner, pitch)


@kernel
def _quantize_columns(columns: Floats, panels: Array, steps: Floats) -> None:
    """Fill (count / 16, panel bytes) panels and (count,) steps from (count, width) columns."""
    count, width = columns.shape
    for c in range(count):
        panel = at(panels, c // LANES * panels.shape[1])
        steps[c] = quantize_column(at(columns, c * width), width, np.float32(0), panel, c % LANES)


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
    columns = padded(columns, LANES, GROUP)
    count, width = columns.shape
    panels = aligned_zeros((count // LANES, width // GROUP * GROUP_BYTES), np.int8)
    steps = np.empty(count, np.float32)
    _quantize_columns(columns, panels, steps)
    return panels, steps


def float_panels(matrix: Array) -> Floats:
    """A (depth, columns) matrix as panels, of shape (columns / 16, depth, 16)."""
    matrix = padded(matrix, 1, LANES)
    return aligned(matrix.reshape(len(matrix), -1, LANES).swapaxes(0, 1))


def multiply(rows: Array, panels: Floats) -> Floats:
    """`rows @ matrix`, on the calling thread: a BLAS would spin up threads beside the kernels'."""
    out = np.empty((len(rows), LANES * len(panels)), np.float32)
    multiply_into(np.require(rows, np.float32, ["C", "W"]), panels, out)
    return out
