"""The product of 4 rows and a panel of 16 columns in 8-bit integers, for each kind of CPU.

The portable tile adds a set's products up in a 16-bit lane, which is about twice as fast as
widening each one. The rows' offset of 128 does wrap around there, and is cancelled by the value
that each lane starts from. A CPU with VNNI, or Arm's `sdot` or i8mm, adds in 32 bits instead, to
the very same result. `panels` describes the operands.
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
from colplug.simd.jit import inline
from colplug.simd.panels import (
    GROUP,
    GROUP_BYTES,
    LANES,
    QUAD,
    QUAD_BYTES,
    QUADS,
    ROW_ZERO,
    SUMS_BYTES,
)
from colplug.simd.vector import (
    Pointer,
    Vec,
    at,
    convert,
    join,
    load,
    prefetch,
    retype,
    splat,
)
from colplug.utils.arrays import CACHE_LINE

type Tile = tuple[Vec, Vec, Vec, Vec]
TILE_ROWS = 4
_HALF_LANES = LANES // 2  # Without VNNI, a tile is computed as a left and a right half.
_HALF_BYTES = QUAD_BYTES // 2
_RUN = 4  # A row's quads that fill one of Arm's registers.
_RUN_BYTES = _RUN * QUAD
_TWO_QUADS = 2 * QUAD
PREFETCHED_BYTES = 3 * CACHE_LINE  # By a tile, of each block of the next panel.
LOWEST = np.float32(-3e38)  # Where a running maximum starts.


@inline
def _fetch_ahead(ahead: Pointer | None, group: int) -> None:
    """Start reading a few lines for later. Many at once would stall the multiplications."""
    if ahead is not None:
        for i in range(0, PREFETCHED_BYTES, CACHE_LINE):
            prefetch(ahead, group * GROUP_BYTES + i)


@inline
def _column_sums(block: Pointer) -> Vec:
    """The sum of each column's levels in one block."""
    set_sums = retype(load(block, 0, SUMS_BYTES), np.int32)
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
        for quad in range(min(GROUP, width) // QUAD):
            left = load(block, SUMS_BYTES + QUAD_BYTES * quad, _HALF_BYTES)
            right = load(block, SUMS_BYTES + QUAD_BYTES * quad + _HALF_BYTES, _HALF_BYTES)
            row = at(rows, group * GROUP + QUAD * quad)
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
        for quad in range(0, QUADS, 2):
            even = load(block, SUMS_BYTES + QUAD_BYTES * quad, QUAD_BYTES)
            odd = load(block, SUMS_BYTES + QUAD_BYTES * (quad + 1), QUAD_BYTES)
            row = at(rows, group * GROUP + QUAD * quad)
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
    columns = load(quads, QUAD_BYTES * which, QUAD_BYTES)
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
        for first in range(0, min(GROUP, width) // QUAD, _RUN):
            row = at(rows, group * GROUP + QUAD * first)
            runs = (
                _signed_run(row),
                _signed_run(at(row, width)),
                _signed_run(at(row, 2 * width)),
                _signed_run(at(row, 3 * width)),
            )
            quads = at(block, SUMS_BYTES + QUAD_BYTES * first)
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
        for quad in range(0, min(GROUP, width) // QUAD, 2):
            even = load(block, SUMS_BYTES + QUAD_BYTES * quad, QUAD_BYTES)
            odd = load(block, SUMS_BYTES + QUAD_BYTES * (quad + 1), QUAD_BYTES)
            row = at(rows, group * GROUP + QUAD * quad)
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
