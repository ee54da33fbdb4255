"""The two forms in which vectors are multiplied as 8-bit integers: rows and panels.

A *row* is one vector as unsigned bytes, 128 standing for zero. A *panel* is 16 vectors, its
columns, as signed bytes. It holds one block for each group of 64 dimensions. A block starts with
the int16 sum of each of the group's two *sets* of 32, two to a column. Then come 16 *quads*: 4
consecutive dimensions of each column in turn.

A set is the dimensions of a group with `dimension % 4` in {0, 1}, or those in {2, 3}. Quantization
bounds the length of every set, by `ROW_NORM` for rows and `PANEL_NORM` for columns. So by
Cauchy-Schwarz a set's products add up to less than 2 ** 15, whatever the data.
"""

import numpy as np

from colplug.simd.jit import helper, inline, kernel
from colplug.simd.vector import (
    Pointer,
    Vec,
    at,
    convert,
    largest,
    load,
    maximum,
    retype,
    splat,
    store,
    total,
)
from colplug.utils.arrays import Array, Floats, aligned_zeros

LANES = 16  # Floats in a vector, and so columns in a panel.
GROUP = 64  # Dimensions.
QUAD = 4  # Dimensions.
QUADS = GROUP // QUAD
QUAD_BYTES = QUAD * LANES
SUMS_BYTES = 2 * 2 * LANES
GROUP_BYTES = SUMS_BYTES + QUADS * QUAD_BYTES

ROW_ZERO = 128
# Rounding can add sqrt(32) / 2 to each norm: (252 + 2.83) * (125 + 2.83) < 2 ** 15.
ROW_NORM = 252.0
PANEL_NORM = 125.0
ROW_MAX = 127.0
PANEL_MAX = 64.0  # Two products must also fit: 2 * 255 * 64 < 2 ** 15.

TINY = 1e-30  # Stands in for a zero that would be divided by.
_ROUND = np.float32(1.5 * 2**23)  # Adding this leaves the nearest integer in a float's low bits.
_FIRST_PAIR = np.array([-1, -1, 0, 0], np.int32)  # A mask for lanes 0 and 1 of a quad.


@inline
def _step_size(values: Pointer, width: int, norm: float, peak: float) -> np.float32:
    """The smallest step that keeps each set of 32 within `norm`, and each value within `peak`."""
    worst_set = np.float32(0)
    squares = splat(np.float32(0), LANES)
    for group in range(0, width, GROUP):
        sums = splat(np.float32(0), QUAD)
        for i in range(group, group + GROUP, LANES):
            a = load(values, i, QUAD)
            b = load(values, i + QUAD, QUAD)
            c = load(values, i + 2 * QUAD, QUAD)
            d = load(values, i + 3 * QUAD, QUAD)
            sums += (a * a + b * b) + (c * c + d * d)
            wide = load(values, i, LANES)
            squares = maximum(squares, wide * wide)
        first_set = total(retype(retype(sums, np.int32) & load(_FIRST_PAIR, 0, QUAD), np.float32))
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
            for quad in range(QUADS):
                given = at(values, group * GROUP + QUAD * quad)
                levels = at(block, SUMS_BYTES + QUAD_BYTES * quad + QUAD * column)
                for i in range(2 * half, 2 * half + 2):
                    level = np.rint(given[i] * inverse)
                    given[i] = level * step
                    levels[i] = np.int8(level)
                    set_sum += np.int64(level)
            retype(block, np.int16)[2 * column + half] = np.int16(set_sum)
    return step


@inline
def centred(row: Pointer) -> Vec:
    """16 of a row's values, in steps."""
    return convert(load(row, 0, LANES), np.float32) - ROW_ZERO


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
