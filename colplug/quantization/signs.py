"""The MaxSim kernel of `int1` storage, which looks dot products up in tables.

Half a byte of codes (a *nibble*) holds 4 signs, so a query token has just 16 possible dot products
with it. Those fit in the table of a byte shuffle, which looks up a whole register of nibbles at
once. So a tile of stored tokens is transposed, to give each token one lane, and each query token
then takes one lookup for every 4 dimensions. This is the "fast scan" of product quantization.

A table holds *penalties*: the sizes of the query's levels, summed where the signs disagree. A dot
product is the sum of all those sizes (the *ceiling*), less twice the penalties. The query is
rounded coarsely enough that the penalties of two code bytes fit in 8 bits, and so those of 4,096
dimensions in 16. All the sums are exact.

A query token's tables are one block that holds its ceiling as a float32, then a block a nibble.
"""

import numpy as np

from colplug.quantization.codes import SCALE_BYTES, widen
from colplug.simd.jit import helper, inline
from colplug.simd.vector import (
    BLOCK_BYTES,
    REGISTER_BYTES,
    Pointer,
    Vec,
    at,
    convert,
    interleave,
    join,
    largest,
    load,
    lookup,
    maximum,
    prefetch,
    retype,
    splat,
    store,
)

TILE_TOKENS = REGISTER_BYTES
SUMMED_BYTES = 2  # Code bytes whose penalties are added in 8 bits, before they are widened.
_HALF_TILE = TILE_TOKENS // 2
_NIBBLE_BITS = 4
_NIBBLE_MASK = (1 << _NIBBLE_BITS) - 1
_SUMMED_NIBBLES = 2 * SUMMED_BYTES
_MAX_PENALTY = 255 - 8 * SUMMED_BYTES / 2  # Rounding can add a half in each dimension.
_QUERY_TOKENS = 4  # Scored together, so that they share each load of nibbles.
# Row b is a mask of the 16 nibbles: those that have bit b.
_HAS_BIT = np.array(
    [[255 * (nibble >> bit & 1) for nibble in range(BLOCK_BYTES)] for bit in range(_NIBBLE_BITS)],
    np.uint8,
)


@inline
def table_bytes(code_bytes: int) -> int:
    """The size of one query token's tables."""
    return BLOCK_BYTES * (1 + 2 * code_bytes)


@helper
def least_step(values: Pointer, code_bytes: int) -> np.float32:
    """The smallest step for a rotated query token that keeps each sum of penalties in a byte."""
    worst = np.float32(0)
    for first in range(0, code_bytes, SUMMED_BYTES):
        summed = np.float32(0)
        for plane in range(8):
            for j in range(SUMMED_BYTES):
                summed += abs(values[plane * code_bytes + first + j])
        worst = max(worst, summed)
    return np.float32(worst / _MAX_PENALTY)


@helper
def write_tables(values: Pointer, code_bytes: int, step: np.float32, tables: Pointer) -> None:
    """Write the tables of a rotated query token, whose values are multiples of `step`."""
    inverse = np.float32(1) / step
    ceiling = np.int32(0)
    for nibble in range(2 * code_bytes):
        first_plane = _NIBBLE_BITS * (nibble % 2)
        penalties = splat(np.uint8(0), BLOCK_BYTES)
        for bit in range(_NIBBLE_BITS):
            value = values[(first_plane + bit) * code_bytes + nibble // 2]
            level = np.int32(np.rint(value * inverse))
            disagrees = load(_HAS_BIT, bit * BLOCK_BYTES, BLOCK_BYTES) ^ -np.int32(level < 0)
            penalties += disagrees & abs(level)
            ceiling += abs(level)
        store(tables, BLOCK_BYTES * (1 + nibble), penalties)
    retype(tables, np.float32)[0] = ceiling


@inline
def scratch_bytes(code_bytes: int) -> int:
    """The space that `best_of_signs` needs: for nibbles, a half-transposed block and scales."""
    return TILE_TOKENS * (2 * code_bytes + BLOCK_BYTES + SCALE_BYTES)


@helper
def best_of_signs(
    code: Pointer,
    row_bytes: int,
    count: int,
    ahead: Pointer,
    tables: Pointer,
    tokens: int,
    scratch: Pointer,
    best: Pointer,
) -> None:
    """Raise `best`, in each query token's steps, to its dot products with `count` residuals.

    `code` is (count, row_bytes) with a count of 1 to `TILE_TOKENS`, and `ahead` is the tile to
    prefetch. `tables` and `best` have a row for each of the query's `tokens`.
    """
    code_bytes = row_bytes - SCALE_BYTES
    nibbles = scratch
    halfway = at(nibbles, TILE_TOKENS * 2 * code_bytes)
    scales = retype(at(halfway, TILE_TOKENS * BLOCK_BYTES), np.uint16)
    last = (count - 1) * row_bytes  # Spare lanes repeat the last token, which changes no maximum.
    for pair in range(_HALF_TILE):
        for odd in range(2):
            start = min((2 * pair + odd) * row_bytes, last)
            scales[odd * _HALF_TILE + pair] = retype(at(code, start + code_bytes), np.uint16)[0]
            prefetch(ahead, (2 * pair + odd) * row_bytes)
    for start in range(0, code_bytes, BLOCK_BYTES):
        j = min(start, code_bytes - BLOCK_BYTES)  # The last block may overlap the one before.
        _transpose(at(code, j), row_bytes, last, halfway, at(nibbles, TILE_TOKENS * 2 * j))
    # The one magnitude of `int1` is a whole scale.
    wide_scales = widen(load(scales, 0, _HALF_TILE)), widen(load(scales, _HALF_TILE, _HALF_TILE))

    pitch = table_bytes(code_bytes)
    zero = splat(np.uint16(0), _HALF_TILE)
    grouped = tokens - tokens % _QUERY_TOKENS
    for first in range(0, grouped, _QUERY_TOKENS):
        own = at(tables, first * pitch)
        a = b = c = d = zero, zero
        for nibble in range(0, 2 * code_bytes, _SUMMED_NIBBLES):
            column = at(nibbles, TILE_TOKENS * nibble)
            table = at(own, BLOCK_BYTES * (1 + nibble))
            a = _add_penalties(a, table, column)
            b = _add_penalties(b, at(table, pitch), column)
            c = _add_penalties(c, at(table, 2 * pitch), column)
            d = _add_penalties(d, at(table, 3 * pitch), column)
        _raise_best(at(best, first), a, own, wide_scales)
        _raise_best(at(best, first + 1), b, at(own, pitch), wide_scales)
        _raise_best(at(best, first + 2), c, at(own, 2 * pitch), wide_scales)
        _raise_best(at(best, first + 3), d, at(own, 3 * pitch), wide_scales)
    for token in range(grouped, tokens):
        own = at(tables, token * pitch)
        sums = zero, zero
        for nibble in range(0, 2 * code_bytes, _SUMMED_NIBBLES):
            column = at(nibbles, TILE_TOKENS * nibble)
            sums = _add_penalties(sums, at(own, BLOCK_BYTES * (1 + nibble)), column)
        _raise_best(at(best, token), sums, own, wide_scales)


@inline
def _add_penalties(sums: tuple[Vec, Vec], tables: Pointer, nibbles: Pointer) -> tuple[Vec, Vec]:
    """Add the penalties of 4 nibbles of every token in a tile.

    Widening bytes is slow, so an even and an odd token's are added as one uint16. The odd token's
    is also added alone, which lets `_raise_best` part them.
    """
    penalties = splat(np.uint8(0), TILE_TOKENS)
    for i in range(_SUMMED_NIBBLES):
        table = load(tables, BLOCK_BYTES * i, BLOCK_BYTES)
        penalties += lookup(table, load(nibbles, TILE_TOKENS * i, TILE_TOKENS))
    pairs = retype(penalties, np.uint16)
    return sums[0] + pairs, sums[1] + (pairs >> 8)


@inline
def _raise_best(
    best: Pointer, sums: tuple[Vec, Vec], tables: Pointer, scales: tuple[Vec, Vec]
) -> None:
    """Turn a query token's penalties into dot products, and keep the highest in `best[0]`."""
    pairs, odd = sums
    even = pairs - (odd << 8)
    ceiling = retype(tables, np.float32)[0]
    even_dots = (convert(even, np.float32) * -2 + ceiling) * scales[0]
    odd_dots = (convert(odd, np.float32) * -2 + ceiling) * scales[1]
    best[0] = max(best[0], largest(maximum(even_dots, odd_dots)))


@inline
def _transpose(code: Pointer, row_bytes: int, last: int, halfway: Pointer, out: Pointer) -> None:
    """Write 16 code bytes of each token in a tile as (32 nibbles, TILE_TOKENS) bytes.

    Four rounds of interleaving transpose 16 by 16 bytes, in each block of a register.
    """
    quarter = BLOCK_BYTES // 4
    for i in range(quarter):
        mixed = _interleave_twice(
            _gather(code, row_bytes, last, i),
            _gather(code, row_bytes, last, i + quarter),
            _gather(code, row_bytes, last, i + 2 * quarter),
            _gather(code, row_bytes, last, i + 3 * quarter),
        )
        for j in range(4):
            store(halfway, TILE_TOKENS * (4 * i + j), mixed[j])
    for i in range(quarter):
        columns = _interleave_twice(
            load(halfway, TILE_TOKENS * i, TILE_TOKENS),
            load(halfway, TILE_TOKENS * (i + quarter), TILE_TOKENS),
            load(halfway, TILE_TOKENS * (i + 2 * quarter), TILE_TOKENS),
            load(halfway, TILE_TOKENS * (i + 3 * quarter), TILE_TOKENS),
        )
        for j in range(4):
            low = at(out, TILE_TOKENS * 2 * (4 * i + j))
            store(low, 0, columns[j] & _NIBBLE_MASK)
            store(low, TILE_TOKENS, columns[j] >> _NIBBLE_BITS)


@inline
def _interleave_twice(a: Vec, b: Vec, c: Vec, d: Vec) -> tuple[Vec, Vec, Vec, Vec]:
    """Four vectors' bytes in turn, a quarter of each block to a result."""
    low_ac, high_ac = interleave(a, c)
    low_bd, high_bd = interleave(b, d)
    first, second = interleave(low_ac, low_bd)
    third, fourth = interleave(high_ac, high_bd)
    return first, second, third, fourth


@inline
def _gather_one(code: Pointer, row_bytes: int, last: int, token: int) -> Vec:
    """A block of one token's codes, or of those that start at byte `last` if it lies past them."""
    return load(code, min(token * row_bytes, last), BLOCK_BYTES)


@inline
def _gather_two(code: Pointer, row_bytes: int, last: int, token: int) -> Vec:
    first = _gather_one(code, row_bytes, last, token)
    return join(first, _gather_one(code, row_bytes, last, token + BLOCK_BYTES))


@inline
def _gather_four(code: Pointer, row_bytes: int, last: int, token: int) -> Vec:
    first = _gather_two(code, row_bytes, last, token)
    return join(first, _gather_two(code, row_bytes, last, token + 2 * BLOCK_BYTES))


# Fills a register with a block from every 16th token.
_gather = {1: _gather_one, 2: _gather_two, 4: _gather_four}[REGISTER_BYTES // BLOCK_BYTES]
