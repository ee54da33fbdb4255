"""The arrays that the int8 kernels work on: a model's weights, and their scratch space."""

from typing import NamedTuple

import numpy as np

from colplug.simd.panels import GROUP, LANES, round_up
from colplug.simd.tiles import TILE_ROWS
from colplug.utils.arrays import Array, Bytes, Floats, Ints, aligned_zeros

BLOCK = 96  # Tokens that pass through a linear layer together: their bytes stay in the L2 cache.
QUERY_BLOCK = 16  # Tokens that attend together.
LINEAR_MAPS = ("qkv", "attention_output", "up", "down")
_STAGGER = LANES  # Spare columns, which keep rows from all falling into the same sets of a cache.


class Linear(NamedTuple):
    """One linear map of every layer: `quantize((x - shift) * smooth) @ panels * steps + bias`."""

    shift: Floats  # (layers, inputs)
    smooth: Floats  # (layers, inputs)
    panels: Array  # (layers, outputs / 16, bytes)
    steps: Floats  # (layers, outputs)
    bias: Floats  # (layers, outputs)


class Weights(NamedTuple):
    """A transformer's layers. The first four fields are its `LINEAR_MAPS`."""

    qkv: Linear  # To each head's queries, then to their keys, then to their values.
    attention_output: Linear
    up: Linear  # Into the feed-forward layer.
    down: Linear  # Out of it.
    norms: Floats  # (2 * layers + 1, 2, hidden): each norm's gain and bias, in order of use
    rotary: Floats  # (kinds, positions, head size): cosines, then sines; empty for BERT
    rotary_kinds: Ints  # (layers,): which rotary table a layer uses
    attention_windows: Ints  # (layers,): how far a token attends, to each side
    heads: int
    epsilon: float
    modern: bool  # ModernBERT normalizes before each block, and gates its feed-forward layer.


class Workspace(NamedTuple):
    """What one step of `forward` leaves for the next. What it holds beforehand does not matter."""

    context: Floats  # (tokens, hidden): what attention gives
    wide: Floats  # (BLOCK, outputs of `up`)
    rows: Bytes  # Quantized activations: all tokens' states, or a block's widest input
    row_steps: Floats  # (tokens,)


class Scratch(NamedTuple):
    """What one thread needs within a task."""

    line: Floats  # (widest input,): one token's activations, about to be quantized
    qkv: Floats  # (tokens, 3 * head size): one head's queries, keys and values
    keys: Floats  # (longest window / 16, head size, 16): as panels
    values: Floats  # (head size / 16, longest window, 16): as panels
    scores: Floats  # (QUERY_BLOCK, longest window + 16)


def new_workspace(weights: Weights, tokens: int) -> Workspace:
    hidden = weights.norms.shape[2]
    tokens = round_up(tokens, TILE_ROWS)
    row_bytes = max(tokens * round_up(hidden, GROUP), BLOCK * _widest_input(weights))
    return Workspace(
        context=aligned_zeros((tokens, hidden), np.float32),
        wide=aligned_zeros((BLOCK, weights.up.bias.shape[1] + _STAGGER), np.float32),
        rows=aligned_zeros((row_bytes,), np.uint8),
        row_steps=aligned_zeros((tokens,), np.float32),
    )


def new_scratch(weights: Weights, tokens: int, longest_window: int) -> Scratch:
    """Room for so many tokens in all, in windows of at most `longest_window`."""
    head_size = weights.norms.shape[2] // weights.heads
    longest = round_up(longest_window, LANES)
    return Scratch(
        line=aligned_zeros((_widest_input(weights),), np.float32),
        qkv=aligned_zeros((tokens, 3 * head_size), np.float32),
        keys=aligned_zeros((longest // LANES, head_size, LANES), np.float32),
        values=aligned_zeros((head_size // LANES, longest, LANES), np.float32),
        scores=aligned_zeros((QUERY_BLOCK, longest + _STAGGER), np.float32),
    )


def _widest_input(weights: Weights) -> int:
    return round_up(max(weights.norms.shape[2], weights.down.shift.shape[1]), GROUP)
