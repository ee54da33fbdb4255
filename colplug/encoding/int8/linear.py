"""A linear map in 8-bit integers: its inputs are quantized a token at a time, then multiplied."""

import numpy as np

from colplug.encoding.int8.arrays import Linear, Workspace
from colplug.simd.jit import helper, inline
from colplug.simd.panels import GROUP, LANES, quantize_row
from colplug.simd.tiles import PREFETCHED_BYTES, TILE_ROWS, prefetching_tile
from colplug.simd.vector import Pointer, at, load, store


@inline
def _row_width(linear: Linear) -> int:
    width: int = (linear.shift.shape[1] + GROUP - 1) & -GROUP
    return width


@helper
def quantize_input(
    x: Pointer, linear: Linear, layer: int, row: int, work: Workspace, line: Pointer
) -> None:
    """Centre, smooth and quantize one token's activations into a row of `work`.

    `line` is scratch space, and may be `x`.
    """
    inputs = linear.shift.shape[1]
    width = _row_width(linear)
    shift = at(linear.shift, layer * inputs)
    smooth = at(linear.smooth, layer * inputs)
    for i in range(0, inputs, LANES):
        store(line, i, (load(x, i, LANES) - load(shift, i, LANES)) * load(smooth, i, LANES))
    for i in range(inputs, width):
        line[i] = 0
    work.row_steps[row] = quantize_row(line, width, at(work.rows, row * width))


@helper
def apply_linear(
    linear: Linear,
    layer: int,
    work: Workspace,
    rows: tuple[int, int],
    columns: tuple[int, int],
    out: Pointer,
    pitch: int,
    add: np.bool_,
) -> None:
    """Compute a rectangle of the map's outputs, and store it at `out`, or `add` it there.

    `rows` and `columns` are each a start and a stop. The rows of `out` are `pitch` apart.
    """
    outputs = linear.bias.shape[1]
    panel_bytes = linear.panels.shape[2]
    width = _row_width(linear)
    count = rows[1] - rows[0]
    inputs = at(work.rows, rows[0] * width)
    row_steps = at(work.row_steps, rows[0])

    for column in range(columns[0], columns[1], LANES):
        panel = at(linear.panels, (layer * outputs + column) // LANES * panel_bytes)
        steps = load(linear.steps, layer * outputs + column, LANES)
        bias = load(linear.bias, layer * outputs + column, LANES)
        for first in range(0, count, TILE_ROWS):
            # The weights come from main memory, so each tile fetches a share of the next panel.
            ahead = at(panel, panel_bytes + first // TILE_ROWS * PREFETCHED_BYTES)
            dots = prefetching_tile(at(inputs, first * width), width, panel, ahead)
            for row in range(TILE_ROWS):
                if first + row < count:
                    target = at(out, (first + row) * pitch + column - columns[0])
                    y = dots[row] * row_steps[first + row] * steps + bias
                    store(target, 0, y + load(target, 0, LANES) if add else y)
