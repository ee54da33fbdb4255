"""Matrix products in float32, 4 rows by a panel of 16 columns at a time."""

import numpy as np

from colplug.simd.features import FEATURES
from colplug.simd.jit import helper, inline, kernel
from colplug.simd.panels import (
    LANES,
    padded,
)
from colplug.simd.tiles import TILE_ROWS
from colplug.simd.vector import (
    Pointer,
    Vec,
    at,
    load,
    splat,
    store,
)
from colplug.utils.arrays import Array, Floats, aligned

_CACHED_ROWS = 32  # Float rows that stay in the L1 cache while every panel passes by.
_PAIRED_PANELS = "+avx512f" in FEATURES  # One panel leaves half of such a CPU's multipliers idle.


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


def float_panels(matrix: Array) -> Floats:
    """A (depth, columns) matrix as panels, of shape (columns / 16, depth, 16)."""
    matrix = padded(matrix, 1, LANES)
    return aligned(matrix.reshape(len(matrix), -1, LANES).swapaxes(0, 1))


def multiply(rows: Array, panels: Floats) -> Floats:
    """`rows @ matrix`, on the calling thread: a BLAS would spin up threads beside the kernels'."""
    out = np.empty((len(rows), LANES * len(panels)), np.float32)
    multiply_into(np.require(rows, np.float32, ["C", "W"]), panels, out)
    return out
