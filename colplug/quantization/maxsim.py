"""MaxSim straight from stored codes.

A stored token is its passage's mean plus a residual. So a query token's best similarity is its dot
product with the mean, taken once in floats, plus its best dot product with a residual, in integers.
"""

from typing import NamedTuple

import numpy as np

from colplug.quantization import signs
from colplug.quantization.codec import Codec, Packed
from colplug.quantization.codes import SCALE_BYTES, row_step, unpack_row, widen_all
from colplug.quantization.factors import best_of_factors, is_factored
from colplug.quantization.specs import FLOAT16_BITS
from colplug.simd.float_tiles import matmul, multiply_into
from colplug.simd.jit import brief_kernel, helper, inline, kernel
from colplug.simd.panels import GROUP, GROUP_BYTES, LANES, quantize_column
from colplug.simd.team import Member, claim_task, claimed
from colplug.simd.tiles import LOWEST, TILE_ROWS, int8_tile
from colplug.simd.vector import (
    BLOCK_BYTES,
    Pointer,
    Vec,
    at,
    keep,
    load,
    maximum,
    prefetch,
    retype,
    splat,
    store,
    total,
)
from colplug.utils.arrays import Array, Bytes, Floats, Ints, TokenVectors

QUERY_BLOCK = 32  # Candidate generation reads this many query tokens at a time.
_TASK_PASSAGES = 2  # What a member of a team scores at a time.
_CHUNK = 32  # Stored tokens that are unpacked at a time.
_BYTE_BITS = 8
_LINE_BYTES = 64  # Of the CPU's cache.
_NOT_KEPT = np.empty((0, 0), np.float32)


class PreparedQuery(NamedTuple):
    """A query in each form that a kernel reads, padded with zero vectors to a multiple of 32.

    A *panel* holds 16 vectors side by side, one to a SIMD lane: see `colplug.simd.tiles`.
    """

    tokens: int
    vectors: Floats  # (padded tokens, width); rounded to int8, unless storage is float16
    float_panels: Floats  # (padded tokens / 16, width, 16)
    int8_panels: Array  # (padded tokens / 16, panel bytes)
    steps: Floats  # (padded tokens,): the quantization step, which one integer level is worth
    sign_lookups: Bytes  # (padded tokens, bytes) for `int1` storage; otherwise it has no columns


_QueryArrays = tuple[Floats, Floats, Array, Floats, Bytes]
type Operands = tuple[int, Floats, Array, Floats, Bytes, Bytes, Ints, Ints, Array, int, Bytes]
"""A `PreparedQuery` without its `vectors`, then a `Packed`, then the codec's bits and levels."""


def prepare(vectors: TokenVectors, codec: Codec) -> PreparedQuery:
    """A query of (tokens, dimension) vectors, ready to be scored. Their norms need not be 1."""
    if not codec.spec.quantized:
        return prepare_rotated(codec.rotate(vectors), codec)
    plain = np.array(vectors, np.float32, order="C")
    arrays = _rotate_and_prepare(plain, codec.rotation, codec.bits, codec.code_bytes)
    return PreparedQuery(len(vectors), *arrays)


def prepare_rotated(vectors: Floats, codec: Codec) -> PreparedQuery:
    """As `prepare`, for (tokens, width) vectors that are in the kernels' space already."""
    return PreparedQuery(len(vectors), *_prepare(vectors, codec.bits, codec.code_bytes))


def prepare_for_estimates(vectors: Floats) -> PreparedQuery:
    """As `prepare_rotated`, for a query that is compared only with centroids, which are bytes."""
    return PreparedQuery(len(vectors), *_prepare(vectors, _BYTE_BITS, vectors.shape[1]))


def score(query: PreparedQuery, packed: Packed, codec: Codec) -> Floats:
    """Each passage's MaxSim divided by the number of query vectors; -inf if it has no vectors."""
    scores = np.empty(len(packed.starts), np.float32)
    _match_range(operands(query, packed, codec), 0, len(scores), scores, _NOT_KEPT)
    return scores


def best_per_token(query: PreparedQuery, packed: Packed, codec: Codec) -> Floats:
    """Each query token's best similarity in each passage: (passages, query.tokens).

    A row's mean is the passage's `score`. A passage with no vectors has -inf throughout.
    """
    scores = np.empty(len(packed.starts), np.float32)
    best = np.empty((len(scores), len(query.steps)), np.float32)
    _match_range(operands(query, packed, codec), 0, len(scores), scores, best)
    return best[:, : query.tokens]


def operands(query: PreparedQuery, packed: Packed, codec: Codec) -> Operands:
    """What `score_range` reads. Numba takes a plain tuple far more quickly than a named one."""
    asked = query.tokens, query.float_panels, query.int8_panels, query.steps, query.sign_lookups
    stored = packed.codes, packed.starts, packed.lengths, packed.means.view(np.uint16)
    return *asked, *stored, codec.bits, codec.levels


@kernel
def score_range(operands: Operands, first: int, stop: int, scores: Floats) -> None:
    """Write the `score` of passages `first` up to `stop` into `scores[first:stop]`."""
    _match_range(operands, first, stop, scores, scores[:0].reshape(0, 0))


@helper
def score_together(member: Member, operands: Operands, scores: Floats) -> None:
    """Write every passage's `score` into `scores`, as one step of a team."""
    while claim_task(member, (len(scores) + _TASK_PASSAGES - 1) // _TASK_PASSAGES):
        first = claimed(member) * _TASK_PASSAGES
        score_range(operands, first, min(first + _TASK_PASSAGES, len(scores)), scores)


@helper
def with_query(operands: Operands, rotated: Floats) -> Operands:
    """The same passages, for a query of these (tokens, width) vectors in the kernels' space."""
    _, _, _, _, _, codes, starts, lengths, means, bits, levels = operands
    _, lanes, panels, steps, tables = _prepare(rotated, bits, codes.shape[1] - SCALE_BYTES)
    return len(rotated), lanes, panels, steps, tables, codes, starts, lengths, means, bits, levels


@brief_kernel
def _rotate_and_prepare(
    vectors: Floats, rotation: Floats, bits: int, code_bytes: int
) -> _QueryArrays:
    """`_prepare` for (tokens, dimension) vectors and a (width / 16, dimension, 16) rotation."""
    rotated = np.empty((len(vectors), LANES * len(rotation)), np.float32)
    multiply_into(vectors, rotation, rotated)
    return _prepare(rotated, bits, code_bytes)


@brief_kernel
def _prepare(rotated: Floats, bits: int, code_bytes: int) -> _QueryArrays:
    """The arrays of a `PreparedQuery`, from (tokens, width) vectors."""
    tokens, width = rotated.shape
    count = (tokens + QUERY_BLOCK - 1) // QUERY_BLOCK * QUERY_BLOCK
    vectors = np.zeros((count, width), np.float32)
    lanes = np.zeros((count // LANES, width, LANES), np.float32)
    panels = np.zeros((count // LANES, width // GROUP * GROUP_BYTES), np.int8)
    steps = np.zeros(count, np.float32)
    tables = np.zeros((count, signs.table_bytes(code_bytes) if bits == 1 else 0), np.uint8)
    for t in range(tokens):
        block, lane = divmod(t, LANES)
        vector = at(vectors, t * width)
        for i in range(width):
            vector[i] = rotated[t, i]
        least_step = signs.least_step(vector, code_bytes) if bits == 1 else np.float32(0)
        panel = at(panels, block * panels.shape[1])
        steps[t] = quantize_column(vector, width, least_step, panel, lane)
        if bits == 1:
            signs.write_tables(vector, code_bytes, steps[t], at(tables, t * tables.shape[1]))
        if bits == FLOAT16_BITS:  # Its kernel works in floats, so the rounding is undone.
            for i in range(width):
                vector[i] = rotated[t, i]
        column = at(lanes, block * width * LANES + lane)
        for i in range(width):
            column[i * LANES] = vector[i]
    return vectors, lanes, panels, steps, tables


@kernel
def _match_range(operands: Operands, first: int, stop: int, scores: Floats, kept: Floats) -> None:
    """Score passages `first` up to `stop` into `scores`: (passages,).

    Each query token's best similarity goes in `kept`, if that has rows: (passages, padded tokens).
    """
    tokens, lanes, panels, steps, tables, codes, starts, lengths, means, bits, levels = operands
    width = lanes.shape[1]
    row_bytes = codes.shape[1]
    rotated = means.shape[1]
    blocks = (tokens + LANES - 1) // LANES
    chunk = signs.TILE_TOKENS if bits == 1 else _CHUNK

    space = np.zeros(_LINE_BYTES + _scratch_bytes(bits, width, row_bytes), np.uint8)
    scratch = at(space, -np.int64(space.ctypes.data) % _LINE_BYTES)
    floats = np.zeros(width + len(steps), np.float32)
    mean = at(floats, 0)
    best = at(floats, width)

    for p in range(first, stop):
        for b in range(blocks):
            store(best, LANES * b, splat(LOWEST, LANES))
        page = at(codes, starts[p] * row_bytes)
        factored = bits != FLOAT16_BITS and is_factored(page, lengths[p], row_bytes, rotated)
        for t in range(0, 0 if factored else lengths[p], chunk):
            code = at(codes, (starts[p] + t) * row_bytes)
            count = min(chunk, lengths[p] - t)
            ahead = at(code, chunk * row_bytes)
            if t + chunk >= lengths[p] and p + 1 < len(starts):
                ahead = at(codes, starts[p + 1] * row_bytes)
            if bits == FLOAT16_BITS:
                _best_of_floats(code, row_bytes, count, at(lanes, 0), width, blocks, scratch, best)
            elif bits == 1:
                signs.best_of_signs(
                    code, row_bytes, count, ahead, at(tables, 0), tokens, scratch, best
                )
            else:
                table = load(levels, 0, BLOCK_BYTES)
                _unpack_chunk(code, row_bytes, count, ahead, bits, table, width, scratch)
                _best_of_rows(scratch, count, at(panels, 0), width, blocks, best)

        widen_all(at(means, p * rotated), rotated, mean)
        if factored:
            for b in range(blocks):
                store(best, LANES * b, _dots_with(mean, width, at(lanes, LANES * b * width)))
            best_of_factors(page, row_bytes, rotated, lanes, blocks, best)
        sums = splat(np.float32(0), LANES)
        for b in range(blocks):
            similarities = load(best, LANES * b, LANES)
            if bits != FLOAT16_BITS and not factored:
                on_mean = _dots_with(mean, width, at(lanes, LANES * b * width))
                similarities = similarities * load(steps, LANES * b, LANES) + on_mean
            if not lengths[p]:
                similarities = splat(np.float32(-np.inf), LANES)
            if len(kept):
                store(kept, p * kept.shape[1] + LANES * b, similarities)
            sums += similarities  # A padding token's vector and step are zero.
        scores[p] = total(sums) / tokens
    keep(space)
    keep(floats)


@inline
def _scratch_bytes(bits: int, width: int, row_bytes: int) -> int:
    """The space for one chunk of tokens, in the form that its storage's kernel reads."""
    if bits == 1:
        return signs.scratch_bytes(row_bytes - SCALE_BYTES)
    float_bytes = 4
    if bits == FLOAT16_BITS:
        return _CHUNK * (width + LANES) * float_bytes
    return _CHUNK * (width + float_bytes)


@inline
def _dots_with(vector: Pointer, width: int, panel: Pointer) -> Vec:
    """The dot products of a (width, 16) float panel's columns with a (width,) vector."""
    a = b = c = d = splat(np.float32(0), LANES)  # Four sums keep enough additions in flight.
    for i in range(0, width, 4):
        a += load(panel, LANES * i, LANES) * vector[i]
        b += load(panel, LANES * (i + 1), LANES) * vector[i + 1]
        c += load(panel, LANES * (i + 2), LANES) * vector[i + 2]
        d += load(panel, LANES * (i + 3), LANES) * vector[i + 3]
    return (a + b) + (c + d)


@inline
def _row_steps(rows: Pointer, width: int) -> Pointer:
    """Where the steps of a chunk of rows lie: straight after the rows."""
    return retype(at(rows, _CHUNK * width), np.float32)


@inline
def _unpack_chunk(
    code: Pointer,
    row_bytes: int,
    count: int,
    ahead: Pointer,
    bits: int,
    levels: Vec,
    width: int,
    rows: Pointer,
) -> None:
    """Write `count` tokens as (32, width) rows and their steps, and prefetch those `ahead`.

    The last token is repeated to fill a tile, which changes no maximum.
    """
    code_bytes = row_bytes - SCALE_BYTES
    row_steps = _row_steps(rows, width)
    for r in range((count + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS):
        token = at(code, min(r, count - 1) * row_bytes)
        unpack_row(token, code_bytes, bits, levels, at(rows, r * width))
        row_steps[r] = row_step(token, code_bytes)
        prefetch(ahead, r * row_bytes)


@inline
def _best_of_rows(
    rows: Pointer, count: int, panels: Pointer, width: int, blocks: int, best: Pointer
) -> None:
    """Raise `best`, (blocks * 16,) in the query's steps, to its dot products with `count` rows."""
    row_steps = _row_steps(rows, width)
    for b in range(blocks):
        panel = at(panels, b * (width // GROUP * GROUP_BYTES))
        peak = load(best, LANES * b, LANES)
        for r in range(0, count, TILE_ROWS):
            w, x, y, z = int8_tile(at(rows, r * width), width, panel)
            peak = maximum(peak, maximum(w * row_steps[r], x * row_steps[r + 1]))
            peak = maximum(peak, maximum(y * row_steps[r + 2], z * row_steps[r + 3]))
        store(best, LANES * b, peak)


@helper
def _best_of_floats(
    code: Pointer,
    row_bytes: int,
    count: int,
    lanes: Pointer,
    width: int,
    blocks: int,
    scratch: Pointer,
    best: Pointer,
) -> None:
    """Raise `best`, (blocks * 16,), to the query's dot products with `count` float16 tokens."""
    dimension = row_bytes // 2
    vectors = retype(scratch, np.float32)
    dots = at(vectors, _CHUNK * width)
    widen_all(retype(code, np.uint16), count * dimension, vectors)
    for b in range(blocks):
        matmul(vectors, dimension, count, dimension, at(lanes, LANES * b * width), dots, LANES)
        peak = load(best, LANES * b, LANES)
        for r in range(count):
            peak = maximum(peak, load(dots, LANES * r, LANES))
        store(best, LANES * b, peak)
