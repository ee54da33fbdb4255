"""A transformer's forward pass as one kernel: 8-bit linear layers, and the rest in float32.

Activations are quantized a token at a time and attention stays inside each window, so a window's
vectors do not depend on what else is in the call.
"""

from typing import cast

import numpy as np

from colplug.encoding.int8.activations import gelu, layer_norm
from colplug.encoding.int8.arrays import BLOCK, Linear, Weights, Workspace
from colplug.encoding.int8.attention import attend
from colplug.simd.jit import helper, inline, kernel
from colplug.simd.tiles import GROUP, LANES, TILE_ROWS, int8_tile, quantize_row
from colplug.simd.vector import Pointer, at, load, prefetch, store
from colplug.utils.arrays import Floats, Ints

_CACHE_LINE = 64  # Bytes.
# Numba compiles a helper again for each literal that it is given, but not for NumPy's scalars.
_ADD = np.bool_(True)
_REPLACE = np.bool_(False)
_EMBEDDING_NORM = cast("int", np.int64(0))


@kernel
def forward(
    states: Floats, offsets: Ints, attended: Ints, weights: Weights, work: Workspace
) -> None:
    """Turn the embeddings of windows laid end to end into the last layer's states, in place.

    Args:
        states: (tokens, hidden).
        offsets: (windows + 1,), where each window starts and then where the last one ends.
        attended: (windows,), how many of each window's first tokens are attended to.
    """
    tokens, hidden = states.shape
    layer_norm(at(states, 0), tokens, weights, _EMBEDDING_NORM, at(states, 0))
    for layer in range(len(weights.attention_windows)):
        for first in range(0, tokens, BLOCK):
            block = at(states, first * hidden)
            _before_attention(block, first, min(BLOCK, tokens - first), weights, layer, work)
        for i in range(len(attended)):
            attend(offsets[i], offsets[i + 1] - offsets[i], attended[i], weights, layer, work)
        for first in range(0, tokens, BLOCK):
            block = at(states, first * hidden)
            _after_attention(block, first, min(BLOCK, tokens - first), weights, layer, work)


@helper
def _before_attention(
    states: Pointer, first: int, count: int, weights: Weights, layer: int, work: Workspace
) -> None:
    """From the (count, hidden) states of the tokens from `first` on, to their `work.qkv`."""
    hidden = work.context.shape[1]
    inputs = states
    if weights.modern and layer > 0:
        inputs = at(work.context, 0)  # It is free until attention fills it.
        layer_norm(states, count, weights, 2 * layer, inputs)
    qkv = at(work.qkv, first * 3 * hidden)
    _linear(inputs, hidden, count, weights.qkv, layer, qkv, _REPLACE, work)


@helper
def _after_attention(
    states: Pointer, first: int, count: int, weights: Weights, layer: int, work: Workspace
) -> None:
    """Add attention's output and then the feed-forward layer's to (count, hidden) states."""
    hidden = work.context.shape[1]
    layers, inner = weights.down.shift.shape
    context = at(work.context, first * hidden)
    wide = at(work.wide, 0)
    wide_stride = work.wide.shape[1]

    _linear(context, hidden, count, weights.attention_output, layer, states, _ADD, work)
    # BERT normalizes the states themselves, and ModernBERT a copy of them.
    normalized = context if weights.modern else states
    layer_norm(states, count, weights, 2 * layer + 1, normalized)

    _linear(normalized, hidden, count, weights.up, layer, wide, _REPLACE, work)
    for token in range(count):
        gelu(at(wide, token * wide_stride), inner, weights.modern)
    _linear(wide, wide_stride, count, weights.down, layer, states, _ADD, work)
    if not weights.modern or layer == layers - 1:
        layer_norm(states, count, weights, 2 * layer + 2, states)


@helper
def _linear(
    x: Pointer,
    stride: int,
    count: int,
    linear: Linear,
    layer: int,
    out: Pointer,
    add: np.bool_,
    work: Workspace,
) -> None:
    """Map at most `BLOCK` rows, `stride` apart, to (count, outputs), and store or `add` that."""
    outputs = linear.bias.shape[1]
    panel_bytes = linear.panels.shape[2]
    width = _quantize_inputs(x, stride, count, linear, layer, work)
    rows = at(work.rows, 0)
    row_steps = at(work.row_steps, 0)

    # The weights come from main memory, so each tile prefetches its share of the next panel.
    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    share = (panel_bytes // tiles + _CACHE_LINE - 1) & -_CACHE_LINE
    for column in range(0, outputs, LANES):
        panel = at(linear.panels, (layer * outputs + column) // LANES * panel_bytes)
        next_panel = at(panel, panel_bytes)
        steps = load(linear.steps, layer * outputs + column, LANES)
        bias = load(linear.bias, layer * outputs + column, LANES)
        for tile in range(tiles):
            for i in range(tile * share, (tile + 1) * share, _CACHE_LINE):
                prefetch(next_panel, i)
            first = tile * TILE_ROWS
            dots = int8_tile(at(rows, first * width), width, panel)
            for row in range(TILE_ROWS):
                if first + row < count:
                    target = at(out, (first + row) * outputs + column)
                    y = dots[row] * row_steps[first + row] * steps + bias
                    store(target, 0, y + load(target, 0, LANES) if add else y)


@inline
def _quantize_inputs(
    x: Pointer, stride: int, count: int, linear: Linear, layer: int, work: Workspace
) -> int:
    """Centre, smooth and quantize `count` rows into `work.rows`. Returns their padded width."""
    inputs = linear.shift.shape[1]
    width: int = (inputs + GROUP - 1) & -GROUP
    shift = at(linear.shift, layer * inputs)
    smooth = at(linear.smooth, layer * inputs)
    line = at(work.line, 0)
    for i in range(inputs, width):
        line[i] = 0
    for token in range(count):
        for i in range(0, inputs, LANES):
            centred = load(x, token * stride + i, LANES) - load(shift, i, LANES)
            store(line, i, centred * load(smooth, i, LANES))
        work.row_steps[token] = quantize_row(line, width, at(work.rows, token * width))
    return width
