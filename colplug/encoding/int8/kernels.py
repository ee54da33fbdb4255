"""A transformer's forward pass as one kernel: 8-bit linear layers, and the rest in float32.

Activations are quantized a token at a time and attention stays inside each window, so a window's
vectors do not depend on what else is in the call. Nor do they depend on how many threads take
part: each step is a set of tasks for a `team`, cut by tokens, by heads or by columns.
"""

import numpy as np

from colplug.encoding.int8.activations import gelu, layer_norm
from colplug.encoding.int8.arrays import BLOCK, Linear, Scratch, Weights, Workspace
from colplug.encoding.int8.attention import attend
from colplug.encoding.int8.linear import apply_linear, quantize_input
from colplug.simd.jit import helper, kernel
from colplug.simd.panels import LANES
from colplug.simd.team import Member, claim_task, claimed
from colplug.simd.vector import Pointer, at
from colplug.utils.arrays import Floats, Ints

# Numba compiles a helper again for each literal that it is given, but not for NumPy's scalars.
_ADD = np.bool_(True)
_REPLACE = np.bool_(False)


@kernel
def forward(
    states: Floats,
    offsets: Ints,
    attended: Ints,
    weights: Weights,
    work: Workspace,
    scratch: Scratch,
    member: Member,
) -> None:
    """Turn the embeddings of windows laid end to end into the last layer's states, in place.

    Args:
        states: (tokens, hidden).
        offsets: (windows + 1,), where each window starts and then where the last one ends.
        attended: (windows,), how many of each window's first tokens are attended to.
    """
    tokens, hidden = states.shape
    layers = len(weights.attention_windows)
    line = at(scratch.line, 0)
    for layer in range(layers):
        _normalize(at(states, 0), tokens, weights, 2 * layer, weights.qkv, work, line, member)
        _attention(offsets, attended, weights, layer, work, scratch, member)
        for first in range(0, tokens, BLOCK):
            count = min(BLOCK, tokens - first)
            block = at(states, first * hidden)
            context = at(work.context, first * hidden)
            _after_attention(block, context, count, weights, layer, work, line, member)
    while claim_task(member, tokens):
        token = claimed(member)
        layer_norm(at(states, token * hidden), weights, 2 * layers, at(states, token * hidden))


@helper
def _normalize(
    states: Pointer,
    count: int,
    weights: Weights,
    norm: int,
    linear: Linear,
    work: Workspace,
    line: Pointer,
    member: Member,
) -> None:
    """Apply norm number `norm` to (count, hidden) states, and quantize that as `linear`'s input."""
    hidden = weights.norms.shape[2]
    # BERT normalizes the states themselves. After the embeddings, ModernBERT normalizes a copy.
    in_place = norm == 0 or not weights.modern
    while claim_task(member, count):
        token = claimed(member)
        state = at(states, token * hidden)
        normalized = state if in_place else line
        layer_norm(state, weights, norm, normalized)
        quantize_input(normalized, linear, norm // 2, token, work, line)


@helper
def _attention(
    offsets: Ints,
    attended: Ints,
    weights: Weights,
    layer: int,
    work: Workspace,
    scratch: Scratch,
    member: Member,
) -> None:
    """From all tokens' quantized states to `work.context`. A task is one head."""
    tokens = offsets[-1]
    hidden = weights.norms.shape[2]
    head_size = hidden // weights.heads
    stride = 3 * head_size
    while claim_task(member, weights.heads):
        head = claimed(member) * head_size
        for first in range(0, tokens, BLOCK):
            rows = first, min(first + BLOCK, tokens)
            for third in range(3):  # Queries, keys and values.
                columns = third * hidden + head, third * hidden + head + head_size
                out = at(scratch.qkv, first * stride + third * head_size)
                apply_linear(weights.qkv, layer, work, rows, columns, out, stride, _REPLACE)
        for i in range(len(attended)):
            qkv = at(scratch.qkv, offsets[i] * stride)
            context = at(work.context, offsets[i] * hidden + head)
            count = offsets[i + 1] - offsets[i]
            attend(qkv, count, attended[i], weights, layer, context, scratch)


@helper
def _after_attention(
    states: Pointer,
    context: Pointer,
    count: int,
    weights: Weights,
    layer: int,
    work: Workspace,
    line: Pointer,
    member: Member,
) -> None:
    """Add attention's output and then the feed-forward layer's to (count, hidden) states."""
    hidden = weights.norms.shape[2]
    inner = weights.down.shift.shape[1]
    wide = at(work.wide, 0)
    wide_pitch = work.wide.shape[1]

    while claim_task(member, count):
        token = claimed(member)
        heads = at(context, token * hidden)
        quantize_input(heads, weights.attention_output, layer, token, work, line)
    _multiply(count, weights.attention_output, layer, work, states, hidden, _ADD, member)

    _normalize(states, count, weights, 2 * layer + 1, weights.up, work, line, member)
    _multiply(count, weights.up, layer, work, wide, wide_pitch, _REPLACE, member)

    while claim_task(member, count):
        token = claimed(member)
        gelu(at(wide, token * wide_pitch), inner, weights.modern, line)
        quantize_input(line, weights.down, layer, token, work, line)
    _multiply(count, weights.down, layer, work, states, hidden, _ADD, member)


@helper
def _multiply(
    count: int,
    linear: Linear,
    layer: int,
    work: Workspace,
    out: Pointer,
    pitch: int,
    add: np.bool_,
    member: Member,
) -> None:
    """Map the first `count` quantized rows to rows `pitch` apart. A task is one panel's columns."""
    while claim_task(member, linear.panels.shape[1]):
        panel = claimed(member)
        columns = panel * LANES, (panel + 1) * LANES
        apply_linear(linear, layer, work, (0, count), columns, at(out, columns[0]), pitch, add)
