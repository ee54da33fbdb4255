"""The float32 steps between a transformer's matrix products: GELU, softmax and layer norm."""

import numpy as np

from colplug.encoding.int8.arrays import Weights
from colplug.simd.jit import helper, inline
from colplug.simd.panels import LANES
from colplug.simd.vector import (
    Pointer,
    Vec,
    at,
    largest,
    load,
    maximum,
    minimum,
    retype,
    splat,
    store,
    total,
)

_LOG2_E = 1.442695041
_LOWEST_POWER = -60.0  # Far enough from float32's limits that no later step meets a denormal.
_HIGHEST_POWER = 120.0
_ROUND = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.
_MANTISSA_BITS = 23
# A polynomial for 2 ** f, where f is within a half of zero.
_C0, _C1, _C2, _C3, _C4 = 0.9999993, 0.6931218, 0.2402474, 0.05591786, 0.009570102

# GELU's tanh form is x * sigmoid(_GELU_LINEAR * x + _GELU_CUBIC * x ** 3).
_GELU_LINEAR = 1.5957691216
_GELU_CUBIC = 0.0713548163

_MASKED = np.float32(-1e30)  # The score of a token that is not attended to.


@inline
def _exp(x: Vec) -> Vec:
    """e ** x as 2 ** whole * 2 ** fraction, to a relative error of about 4e-6."""
    power = maximum(minimum(x * _LOG2_E, _HIGHEST_POWER), _LOWEST_POWER)
    rounded = power + _ROUND
    f = power - (rounded - _ROUND)
    of_fraction = (((f * _C4 + _C3) * f + _C2) * f + _C1) * f + _C0
    exponent = retype(rounded, np.int32) << _MANTISSA_BITS
    return retype(retype(of_fraction, np.int32) + exponent, np.float32)


@helper
def gelu(row: Pointer, width: int, gated: bool, out: Pointer) -> None:
    """GELU of `row[:width]`, within 0.0005. If `gated`, times `row[width : 2 * width]`."""
    for i in range(0, width, LANES):
        x = load(row, i, LANES)
        y = x / (_exp((x * x * -_GELU_CUBIC - _GELU_LINEAR) * x) + 1.0)
        store(out, i, y * load(row, width + i, LANES) if gated else y)


@helper
def softmax(scores: Pointer, width: int, start: int, stop: int, scale: float) -> None:
    """Softmax of `scale * scores[start:stop]`, in place. The rest of `width` gets no weight."""
    for i in range(min(start, width)):
        scores[i] = _MASKED
    for i in range(max(stop, 0), width):
        scores[i] = _MASKED

    peaks = splat(_MASKED, LANES)
    for i in range(0, width, LANES):
        peaks = maximum(peaks, load(scores, i, LANES))
    peak = largest(peaks)

    sums = splat(np.float32(0), LANES)
    for i in range(0, width, LANES):
        weights = _exp((load(scores, i, LANES) - peak) * scale)
        store(scores, i, weights)
        sums += weights

    share = 1 / total(sums) if start < stop else 0.0
    for i in range(0, width, LANES):
        store(scores, i, load(scores, i, LANES) * share)


@helper
def layer_norm(x: Pointer, weights: Weights, norm: int, out: Pointer) -> None:
    """Apply the model's norm number `norm` to one token's state. `out` may be `x`."""
    hidden = weights.norms.shape[2]
    gain = at(weights.norms, 2 * norm * hidden)
    bias = at(weights.norms, (2 * norm + 1) * hidden)
    sums = splat(np.float32(0), LANES)
    for i in range(0, hidden, LANES):
        sums += load(x, i, LANES)
    mean = total(sums) / hidden

    squares = splat(np.float32(0), LANES)
    for i in range(0, hidden, LANES):
        centred = load(x, i, LANES) - mean
        squares += centred * centred
    scale = 1 / np.sqrt(total(squares) / hidden + weights.epsilon)

    for i in range(0, hidden, LANES):
        unit = (load(x, i, LANES) - mean) * scale
        store(out, i, unit * load(gain, i, LANES) + load(bias, i, LANES))
