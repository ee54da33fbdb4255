"""Choosing the codes and the scale of each token's residual.

Rounding each dimension to its nearest level is only the start. A query token that matters is close
to the residual or to the passage's mean, and in a narrow cone every query token lies along the
mean. So the error is kept at right angles to both:

- The scale makes the decoded residual's projection on the true one exact. A dot product with it is
  then an unbiased estimate, even from signs alone.
- The residual is *nudged* along the mean's direction (the *axis*) before it is rounded. That tips
  the roundings that were nearly even, until the error along the axis is gone.
"""

import numpy as np

from colplug.quantization.codes import SCALE_BYTES, STEPS_IN_SCALE
from colplug.quantization.specs import StorageSpec
from colplug.simd.jit import helper, inline, kernel
from colplug.simd.panels import TINY
from colplug.simd.vector import Pointer, at, keep
from colplug.utils.arrays import Array, Bytes, Floats, Ints

# A choice is a magnitude's index in its lowest bits, and above them a bit that means negative.
_INDEX_BITS = 3
_NEGATIVE = _MAGNITUDES = 1 << _INDEX_BITS
_UNREACHABLE = 1e9  # Pads a shorter list of magnitudes.
_GAIN_FACTORS = (0.88, 0.96, 1.04, 1.12)  # Tried around the gain that suits a Gaussian.
_NUDGE_DAMPINGS = (0.9, 0.7, 0.5)  # The share of the remaining error that each round corrects.

_Token = tuple[int, Pointer, Pointer, Pointer]  # A size, and that long: residual, axis and choices.
_Dots = tuple[float, float, float]  # Of the levels: with the residual, the axis and themselves.


def quantize_residuals(vectors: Floats, offsets: Ints, means: Array, spec: StorageSpec) -> Bytes:
    """The stored rows of rotated (tokens, width) vectors, given (passages, rotated) means."""
    code_bytes = means.shape[1] * spec.bits // 8
    codes = np.zeros((len(vectors), code_bytes + SCALE_BYTES), np.uint8)
    scales = np.zeros(len(vectors), np.float32)
    magnitudes = np.full(_MAGNITUDES, _UNREACHABLE, np.float32)
    magnitudes[: len(spec.magnitudes)] = spec.magnitudes
    wide_means = means.astype(np.float32)
    _quantize(vectors, offsets, wide_means, spec.bits, spec.deviation, magnitudes, codes, scales)
    codes[:, code_bytes:] = scales.astype("<f2")[:, None].view(np.uint8)
    return codes


@kernel
def _quantize(
    vectors: Floats,
    offsets: Ints,
    means: Floats,
    bits: int,
    deviation: float,
    magnitudes: Floats,
    codes: Bytes,
    scales: Floats,
) -> None:
    """Fill zeroed (tokens, row bytes) codes, but for their last two bytes, and (tokens,) scales."""
    size = means.shape[1]
    code_bytes = codes.shape[1] - SCALE_BYTES
    residual = np.empty(size, np.float32)
    axis = np.empty(size, np.float32)
    chosen = np.empty(size, np.uint8)
    token = size, at(residual, 0), at(axis, 0), at(chosen, 0)
    for p in range(len(means)):
        square = TINY
        for i in range(size):
            square += means[p, i] * means[p, i]
        for i in range(size):
            axis[i] = means[p, i] / np.sqrt(square)
        for t in range(offsets[p], offsets[p + 1]):
            for i in range(size):
                residual[i] = vectors[t, i] - means[p, i]
            step = _choose(token, bits, deviation, at(magnitudes, 0))
            scales[t] = STEPS_IN_SCALE * step
            row = at(codes, t * codes.shape[1])
            for plane in range(8 // bits):
                choices = at(chosen, plane * code_bytes)
                for j in range(code_bytes):
                    index = choices[j] & (_NEGATIVE - 1)
                    sign = choices[j] >> _INDEX_BITS
                    row[j] |= (index | sign << (bits - 1)) << (plane * bits)
    keep(residual)
    keep(axis)
    keep(chosen)


@helper
def _choose(token: _Token, bits: int, deviation: float, magnitudes: Pointer) -> float:
    """Choose a token's levels, and return what one level is worth."""
    size, residual, axis, chosen = token
    energy = height = np.float32(0)  # The residual's dot products with itself and with the axis.
    for i in range(size):
        energy += residual[i] * residual[i]
        height += residual[i] * axis[i]
    if energy < TINY:
        for i in range(size):
            chosen[i] = 0
        return 0.0

    gain = best_alignment = nudge = 0.0
    for factor in _GAIN_FACTORS:
        tried = factor * deviation * np.sqrt(size / energy)
        dot, along, square = _fit(token, 0.0, tried, bits, magnitudes)
        alignment = dot * dot / square
        if alignment > best_alignment:
            gain = tried
            best_alignment = alignment
            nudge = along * float(energy) / dot - float(height)
        if bits == 1:  # Signs are the same at any gain.
            break

    least_error = abs(nudge)
    best_nudge = 0.0
    for damping in _NUDGE_DAMPINGS:
        dot, along, _ = _fit(token, nudge, gain, bits, magnitudes)
        error = along * float(energy) / dot - float(height)
        if abs(error) < least_error:
            least_error = abs(error)
            best_nudge = nudge
        nudge += damping * error
    dot, _, _ = _fit(token, best_nudge, gain, bits, magnitudes)
    return float(energy) / dot


@inline
def _fit(token: _Token, nudge: float, gain: float, bits: int, magnitudes: Pointer) -> _Dots:
    """Choose the level nearest to `(residual - nudge * axis) * gain` in each dimension."""
    if bits == 1:
        return _fit_signs(token, nudge, magnitudes[0])
    return _fit_levels(token, nudge, gain, magnitudes)


@helper
def _fit_levels(token: _Token, nudge: float, gain: float, m: Pointer) -> _Dots:
    """`_fit` for 8 magnitudes `m`. It has no branches, so that LLVM makes it a vector loop."""
    size, residual, axis, chosen = token
    m0, m1, m2, m3, m4, m5, m6, m7 = m[0], m[1], m[2], m[3], m[4], m[5], m[6], m[7]
    dot = along = square = np.float32(0)
    for i in range(size):
        aim = residual[i] - np.float32(nudge) * axis[i]
        twice = abs(aim) * np.float32(2 * gain)
        level = m0
        choice = np.float32(_NEGATIVE if aim < 0 else 0)
        for low, high in ((m0, m1), (m1, m2), (m2, m3), (m3, m4), (m4, m5), (m5, m6), (m6, m7)):
            above = np.float32(twice > low + high)
            level += above * (high - low)
            choice += above
        chosen[i] = np.int32(choice)
        level = -level if aim < 0 else level
        dot += level * residual[i]
        along += level * axis[i]
        square += level * level
    return float(dot), float(along), float(square)


@helper
def _fit_signs(token: _Token, nudge: float, magnitude: np.float32) -> _Dots:
    """`_fit` for one magnitude."""
    size, residual, axis, chosen = token
    dot = along = np.float32(0)
    for i in range(size):
        negative = residual[i] < np.float32(nudge) * axis[i]
        chosen[i] = _NEGATIVE if negative else 0
        level = -magnitude if negative else magnitude
        dot += level * residual[i]
        along += level * axis[i]
    return float(dot), float(along), float(magnitude * magnitude) * size
