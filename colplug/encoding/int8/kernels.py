"""A transformer's forward pass as one kernel: 8-bit linear layers, and the rest in float32.

Activations are quantized a token at a time and attention stays inside each window, so a window's
vectors do not depend on what else is in the call.
"""

from typing import NamedTuple

import numpy as np

from colplug.simd.jit import helper, inline, kernel
from colplug.simd.tiles import int8_tile, matmul, quantize_row
from colplug.simd.vector import (
    Pointer,
    Vec,
    at,
    largest,
    load,
    maximum,
    minimum,
    prefetch,
    retype,
    splat,
    store,
    total,
)
from colplug.utils.arrays import Array, Bytes, Floats, Ints

BLOCK = 96  # Tokens that pass through a linear layer together: their bytes stay in the L2 cache.
QUERIES = 16  # Tokens that attend together.
_HIDDEN = np.float32(-1e30)


class Linear(NamedTuple):
    """One linear map of every layer: `quantize((x - shift) * smooth) @ panels * steps + bias`."""

    shift: Floats  # (layers, inputs)
    smooth: Floats  # (layers, inputs)
    panels: Array  # (layers, outputs / 16, bytes)
    steps: Floats  # (layers, outputs)
    bias: Floats  # (layers, outputs)


class Weights(NamedTuple):
    qkv: Linear
    mix: Linear
    up: Linear
    down: Linear
    norms: Floats  # (2 * layers + 1, 2, hidden): each norm's gain and bias, in order of use
    rotary: Floats  # (kinds, positions, head size): cosines, then sines; empty for BERT
    kinds: Ints  # (layers,): which rotary table a layer uses
    reach: Ints  # (layers,): how far a token attends
    heads: int
    epsilon: float
    modern: bool  # ModernBERT normalizes before each block, and gates its feed-forward layer.


class Workspace(NamedTuple):
    qkv: Floats  # (tokens, 3 * hidden)
    context: Floats  # (tokens, hidden)
    wide: Floats  # (BLOCK, outputs of `up`)
    rows: Bytes  # (BLOCK, widest input)
    row_steps: Floats  # (BLOCK,)
    line: Floats  # (widest input,)
    keys: Floats  # (longest window / 16, head size, 16)
    values: Floats  # (head size / 16, longest window, 16)
    scores: Floats  # (QUERIES, longest window + 16)


@inline
def _exp(x: Vec) -> Vec:
    """To a relative error of about 4e-6."""
    x = maximum(minimum(x * 1.442695041, 120.0), -60.0)
    shifted = x + 12582912.0  # The nearest integer is now in the low bits.
    f = x - (shifted - 12582912.0)
    power = (((f * 0.009570102 + 0.05591786) * f + 0.2402474) * f + 0.6931218) * f + 0.9999993
    return retype(retype(power, np.int32) + (retype(shifted, np.int32) << 23), np.float32)


@helper
def _activate(wide: Pointer, width: int, gated: bool) -> None:
    """GELU in its tanh form, which is within 0.0005 of the exact one."""
    for i in range(0, width, 16):
        x = load(wide, i, 16)
        y = x / (_exp((x * x * -0.0713548163 - 1.5957691216) * x) + 1.0)
        store(wide, i, y * load(wide, width + i, 16) if gated else y)


@helper
def _normalize(x: Pointer, count: int, w: Weights, which: int, out: Pointer) -> None:
    width = w.norms.shape[2]
    gain, bias = at(w.norms, 2 * which * width), at(w.norms, (2 * which + 1) * width)
    for start in range(0, count * width, width):
        sums = squares = splat(np.float32(0), 16)
        for i in range(start, start + width, 16):
            sums += load(x, i, 16)
        mean = total(sums) / width
        for i in range(start, start + width, 16):
            centred = load(x, i, 16) - mean
            squares += centred * centred
        scale = 1 / np.sqrt(total(squares) / width + w.epsilon)
        for i in range(0, width, 16):
            unit = (load(x, start + i, 16) - mean) * scale
            store(out, start + i, unit * load(gain, i, 16) + load(bias, i, 16))


@helper
def _linear(
    x: Pointer,
    stride: int,
    count: int,
    linear: Linear,
    layer: int,
    out: Pointer,
    residual: bool,
    work: Workspace,
) -> None:
    """Apply a linear map to at most `BLOCK` tokens. With `residual`, add the result to `out`."""
    inputs, outputs, size = linear.shift.shape[1], linear.bias.shape[1], linear.panels.shape[2]
    width = (inputs + 63) & -64
    shift, smooth = at(linear.shift, layer * inputs), at(linear.smooth, layer * inputs)
    line, rows, row_steps = at(work.line, 0), at(work.rows, 0), at(work.row_steps, 0)
    for i in range(inputs, width):
        line[i] = 0
    for t in range(count):
        for i in range(0, inputs, 16):
            store(line, i, (load(x, t * stride + i, 16) - load(shift, i, 16)) * load(smooth, i, 16))
        row_steps[t] = quantize_row(line, width, at(rows, t * width))
    share = (size // ((count + 3) >> 2) + 63) & -64
    for column in range(0, outputs, 16):
        panel = at(linear.panels, (layer * outputs + column) // 16 * size)
        steps = load(linear.steps, layer * outputs + column, 16)
        bias = load(linear.bias, layer * outputs + column, 16)
        for t in range(0, count, 4):
            # The weights come from main memory: each tile fetches its share of the next panel.
            for i in range(size + (t >> 2) * share, size + ((t >> 2) + 1) * share, 64):
                prefetch(panel, i)
            dots = int8_tile(at(rows, t * width), width, panel)
            for r in range(4):
                if t + r < count:
                    place = (t + r) * outputs + column
                    y = dots[r] * row_steps[t + r] * steps + bias
                    store(out, place, y + load(out, place, 16) if residual else y)


@helper
def _rotate(x: Pointer, table: Pointer, half: int) -> None:
    for i in range(0, half, 8):
        a, b = load(x, i, 8), load(x, half + i, 8)
        cos, sin = load(table, i, 8), load(table, half + i, 8)
        store(x, i, a * cos - b * sin)
        store(x, half + i, b * cos + a * sin)


@helper
def _softmax(scores: Pointer, width: int, start: int, stop: int, scale: float) -> None:
    """In place, over `scores[start:stop]`. The rest of the `width` entries get no weight."""
    for i in range(min(start, width)):
        scores[i] = _HIDDEN
    for i in range(max(stop, 0), width):
        scores[i] = _HIDDEN
    peaks = splat(_HIDDEN, 16)
    for i in range(0, width, 16):
        peaks = maximum(peaks, load(scores, i, 16))
    peak, sums = largest(peaks), splat(np.float32(0), 16)
    for i in range(0, width, 16):
        weights = _exp((load(scores, i, 16) - peak) * scale)
        store(scores, i, weights)
        sums += weights
    share = 1 / total(sums) if start < stop else 0.0
    for i in range(0, width, 16):
        store(scores, i, load(scores, i, 16) * share)


@helper
def _attend(first: int, count: int, seen: int, w: Weights, layer: int, work: Workspace) -> None:
    """Self-attention in one window of `count` tokens, of which the first `seen` can be seen."""
    hidden, reach = work.context.shape[1], w.reach[layer]
    size, stride, pitch = hidden // w.heads, 3 * hidden, work.scores.shape[1]
    qkv, out = at(work.qkv, first * stride), at(work.context, first * hidden)
    keys, values, scores = at(work.keys, 0), at(work.values, 0), at(work.scores, 0)
    if w.modern:
        for t in range(count):
            table = at(w.rotary, (w.kinds[layer] * w.rotary.shape[1] + t) * size)
            for head in range(0, 2 * hidden, size):
                _rotate(at(qkv, t * stride + head), table, size >> 1)
    for head in range(0, hidden, size):
        for t in range(seen):
            key, packed = at(qkv, t * stride + hidden + head), at(keys, (t & -16) * size + (t & 15))
            for i in range(size):
                packed[16 * i] = key[i]
            for i in range(0, size, 16):
                store(values, i * seen + 16 * t, load(key, hidden + i, 16))
        for t in range(0, count, QUERIES):
            some = min(QUERIES, count - t)
            high = min(seen, t + some + reach)
            low = max(0, min(t - reach, high)) & -16
            for j in range(low, high, 16):
                queries, corner = at(qkv, t * stride + head), at(scores, j - low)
                matmul(queries, stride, some, size, at(keys, j * size), corner, pitch)
            for r in range(some):
                start, stop = t + r - reach - low, min(high, t + r + reach + 1) - low
                _softmax(at(scores, r * pitch), (high - low + 15) & -16, start, stop, size**-0.5)
            for i in range(0, size, 16):
                panel, corner = at(values, i * seen + 16 * low), at(out, t * hidden + head + i)
                matmul(scores, pitch, some, high - low, panel, corner, hidden)


@kernel
def forward(states: Floats, offsets: Ints, seen: Ints, w: Weights, work: Workspace) -> None:
    """Turn the (tokens, hidden) embeddings of windows laid end to end into states, in place."""
    tokens, hidden = states.shape
    layers, inner = w.down.shift.shape
    wide, wide_width = at(work.wide, 0), work.wide.shape[1]
    add, replace = layers > 0, layers < 0  # Not literals: `_linear` is compiled once.
    _normalize(at(states, 0), tokens, w, 0 * layers, at(states, 0))
    for layer in range(layers):
        for t in range(0, tokens, BLOCK):
            x, count = at(states, t * hidden), min(BLOCK, tokens - t)
            if w.modern and layer > 0:
                _normalize(x, count, w, 2 * layer, at(work.context, 0))
                x = at(work.context, 0)
            _linear(x, hidden, count, w.qkv, layer, at(work.qkv, 3 * t * hidden), replace, work)
        for i in range(len(seen)):
            _attend(offsets[i], offsets[i + 1] - offsets[i], seen[i], w, layer, work)
        for t in range(0, tokens, BLOCK):
            x, context = at(states, t * hidden), at(work.context, t * hidden)
            count = min(BLOCK, tokens - t)
            _linear(context, hidden, count, w.mix, layer, x, add, work)
            normed = context if w.modern else x
            _normalize(x, count, w, 2 * layer + 1, normed)
            _linear(normed, hidden, count, w.up, layer, wide, replace, work)
            for r in range(count):
                _activate(at(wide, r * wide_width), inner, w.modern)
            _linear(wide, wide_width, count, w.down, layer, x, add, work)
            if not w.modern or layer == layers - 1:
                _normalize(x, count, w, 2 * layer + 2, x)
