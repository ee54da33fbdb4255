"""Reading stored tokens inside kernels.

A quantized token is `code_bytes` bytes of codes and then a little-endian float16 scale. Byte j
holds dimension j in its lowest bits, then dimension j + code_bytes, and so on. So one shift and one
mask give a *plane* of consecutive dimensions.
"""

import numpy as np

from colplug.quantization.factors import is_factored, write_patches
from colplug.quantization.specs import FLOAT16_BITS, StorageSpec
from colplug.simd.jit import inline, kernel
from colplug.simd.panels import ROW_ZERO
from colplug.simd.vector import (
    BLOCK_BYTES,
    Pointer,
    Vec,
    at,
    convert,
    load,
    lookup,
    retype,
    splat,
    store,
)
from colplug.utils.arrays import Bytes, Floats, Ints

MIN_CODE_BYTES = BLOCK_BYTES  # Codes are read a block at a time.
SCALE_BYTES = 2
STEPS_IN_SCALE = 16  # A level counts sixteenths of its token's scale.

# A float16's bits are moved to their positions in a float32, and its exponent is then corrected.
_HALF_SIGN = 0x8000
_HALF_MAGNITUDE = 0x7FFF
_SIGN_SHIFT = 31 - 15
_MAGNITUDE_SHIFT = 23 - 10
_EXPONENT_CORRECTION = 2.0 ** (127 - 15)
_SCALE_TO_STEP = np.float32(_EXPONENT_CORRECTION / STEPS_IN_SCALE)
_WIDENED = 8  # Values that are widened at a time.


def level_table(spec: StorageSpec) -> Bytes:
    """Each code's level as a byte of a row for `int8_tile`, in a table for `lookup`."""
    levels = [*spec.magnitudes, *(-magnitude for magnitude in spec.magnitudes)]
    table = np.full(BLOCK_BYTES, ROW_ZERO, np.uint8)
    table[: len(levels)] = [ROW_ZERO + level for level in levels]
    return table


@inline
def widen(halves: Vec) -> Vec:
    """Finite float16 values, given as uint16, as float32."""
    bits = convert(halves, np.uint32)
    moved = (bits & _HALF_MAGNITUDE) << _MAGNITUDE_SHIFT | (bits & _HALF_SIGN) << _SIGN_SHIFT
    return retype(moved, np.float32) * _EXPONENT_CORRECTION


@inline
def widen_all(halves: Pointer, count: int, out: Pointer) -> None:
    """Write `count` float16 values, given as uint16, as float32."""
    whole = count - count % _WIDENED
    for i in range(0, whole, _WIDENED):
        store(out, i, widen(load(halves, i, _WIDENED)))
    for i in range(whole, count):
        store(out, i, widen(splat(halves[i], 1)))


@inline
def _unpack_planes(packed: Vec, bits: int, levels: Vec, row: Pointer, code_bytes: int) -> None:
    """Write the levels in one block of codes. `bits` is a constant, so that the loop unrolls."""
    for plane in range(8 // bits):
        codes = (packed >> bits * plane) & ((1 << bits) - 1)
        store(row, plane * code_bytes, lookup(levels, codes))


@inline
def unpack_row(code: Pointer, code_bytes: int, bits: int, levels: Vec, row: Pointer) -> None:
    """Write one token's levels as a row for `int8_tile`."""
    for start in range(0, code_bytes, BLOCK_BYTES):
        j = min(start, code_bytes - BLOCK_BYTES)  # The last block may overlap the one before.
        packed = load(code, j, BLOCK_BYTES)
        if bits == 4:
            _unpack_planes(packed, 4, levels, at(row, j), code_bytes)
        elif bits == 2:
            _unpack_planes(packed, 2, levels, at(row, j), code_bytes)
        else:
            _unpack_planes(packed, 1, levels, at(row, j), code_bytes)


@inline
def row_step(code: Pointer, code_bytes: int) -> np.float32:
    """What one level is worth in this token. Its scale is never negative."""
    scale = np.uint32(code[code_bytes] | np.uint32(code[code_bytes + 1]) << 8)
    step: np.float32 = np.uint32(scale << _MAGNITUDE_SHIFT).view(np.float32) * _SCALE_TO_STEP
    return step


@kernel
def unpack_into(
    codes: Bytes,
    starts: Ints,
    lengths: Ints,
    means: Floats,
    bits: int,
    levels: Bytes,
    counts: Ints,
    row: Bytes,
    vectors: Floats,
) -> None:
    """Decode passages end to end into `vectors`: (the sum of `counts`, width).

    `codes` is (tokens, row bytes), `means` is (passages, rotated dimension), and `row` is (width,)
    of scratch space. `counts` are the `lengths`, but for a factored page they may be any number.
    """
    row_bytes = codes.shape[1]
    code_bytes = row_bytes - SCALE_BYTES
    done = 0
    for p in range(len(starts)):
        page = at(codes, starts[p] * row_bytes)
        decoded = vectors[done : done + counts[p]]
        done += counts[p]
        if bits != FLOAT16_BITS and is_factored(page, lengths[p], row_bytes, means.shape[1]):
            write_patches(page, row_bytes, means[p], decoded)
            continue
        for t in range(min(lengths[p], counts[p])):
            code = at(page, t * row_bytes)
            out = at(decoded, t * vectors.shape[1])
            if bits == FLOAT16_BITS:
                widen_all(retype(code, np.uint16), row_bytes // 2, out)
                continue
            unpack_row(code, code_bytes, bits, load(levels, 0, BLOCK_BYTES), at(row, 0))
            step = row_step(code, code_bytes)
            for i in range(means.shape[1]):
                out[i] = (np.float32(row[i]) - np.float32(ROW_ZERO)) * step + means[p, i]
