"""One head's self-attention within one window, in float32, a block of queries at a time."""

from colplug.encoding.int8.activations import softmax
from colplug.encoding.int8.arrays import QUERY_BLOCK, Scratch, Weights
from colplug.simd.float_tiles import matmul, matmul_pair
from colplug.simd.jit import helper, inline
from colplug.simd.panels import LANES
from colplug.simd.vector import Pointer, at, load, store

_HALF_LANES = LANES // 2  # Half a head's size need only be a multiple of this.


@helper
def attend(
    qkv: Pointer,
    count: int,
    attended: int,
    weights: Weights,
    layer: int,
    context: Pointer,
    scratch: Scratch,
) -> None:
    """From (count, 3 * head size) rows, to this head's columns of the (count, hidden) `context`.

    Only the first `attended` tokens are attended to. The others are query expansion.
    """
    hidden = weights.norms.shape[2]
    head_size = hidden // weights.heads
    stride = 3 * head_size
    pitch = scratch.scores.shape[1]
    window = weights.attention_windows[layer]
    keys = at(scratch.keys, 0)
    values = at(scratch.values, 0)
    scores = at(scratch.scores, 0)
    if weights.modern:
        _rotate_queries_and_keys(qkv, count, weights, layer)
    _pack_panels(qkv, attended, head_size, keys, values)

    for token in range(0, count, QUERY_BLOCK):
        block = min(QUERY_BLOCK, count - token)
        # Some query of this block attends to each key from `low`, a panel's start, to `high`.
        high = min(attended, token + block + window)
        low = max(0, min(token - window, high)) & -LANES
        width = (high - low + LANES - 1) & -LANES

        queries = at(qkv, token * stride)
        key_panels = at(keys, low * head_size)
        _multiply(queries, stride, block, head_size, key_panels, head_size, width, scores, pitch)
        for row in range(block):
            start = token + row - window - low
            stop = min(high, token + row + window + 1) - low
            softmax(at(scores, row * pitch), width, start, stop, head_size**-0.5)
        value_panels = at(values, low * LANES)
        out = at(context, token * hidden)
        _multiply(scores, pitch, block, high - low, value_panels, attended, head_size, out, hidden)


@inline
def _multiply(
    rows: Pointer,
    stride: int,
    count: int,
    depth: int,
    panels: Pointer,
    panel_depth: int,
    columns: int,
    out: Pointer,
    pitch: int,
) -> None:
    """(count, depth) rows times the first `depth` lines of (columns / 16, panel_depth, 16) panels.

    The rows are `stride` apart, and those of the (count, columns) result are `pitch` apart.
    """
    for column in range(0, columns, 2 * LANES):
        left = at(panels, column * panel_depth)
        if column + LANES < columns:
            right = at(left, LANES * panel_depth)
            matmul_pair(rows, stride, count, depth, left, right, at(out, column), pitch)
        else:
            matmul(rows, stride, count, depth, left, at(out, column), pitch)


@inline
def _pack_panels(qkv: Pointer, count: int, head_size: int, keys: Pointer, values: Pointer) -> None:
    """Copy the keys and values out of (count, 3 * head_size) rows, into panels.

    `keys` becomes (count / 16, head_size, 16), and `values` (head_size / 16, count, 16).
    """
    for token in range(count):
        key = at(qkv, (3 * token + 1) * head_size)
        value = at(key, head_size)
        key_column = at(keys, (token & -LANES) * head_size + (token & (LANES - 1)))
        for i in range(head_size):
            key_column[LANES * i] = key[i]
        for i in range(0, head_size, LANES):
            store(values, i * count + LANES * token, load(value, i, LANES))


@helper
def _rotate_queries_and_keys(qkv: Pointer, count: int, weights: Weights, layer: int) -> None:
    """Apply rotary position embeddings to (count, 3 * head size) rows, in place."""
    _, positions, head_size = weights.rotary.shape
    half = head_size // 2
    for token in range(count):
        table = at(weights.rotary, (weights.rotary_kinds[layer] * positions + token) * head_size)
        query = at(qkv, 3 * token * head_size)
        for x in (query, at(query, head_size)):
            for i in range(0, half, _HALF_LANES):
                a = load(x, i, _HALF_LANES)
                b = load(x, half + i, _HALF_LANES)
                cos = load(table, i, _HALF_LANES)
                sin = load(table, half + i, _HALF_LANES)
                store(x, i, a * cos - b * sin)
                store(x, half + i, b * cos + a * sin)
