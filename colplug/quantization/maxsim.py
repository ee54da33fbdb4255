"""MaxSim straight from stored codes."""

from typing import NamedTuple

import numpy as np

from colplug.quantization.codec import Codec, Packed, row_step, unpack_row, widen_all
from colplug.simd.jit import brief_kernel, helper, kernel
from colplug.simd.tiles import GROUP, GROUP_BYTES, int8_tile, matmul, multiply_into, quantize_column
from colplug.simd.vector import (
    Pointer,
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

CHUNK = 32  # Tokens that are unpacked at a time.
_LOWEST = np.float32(-3e38)
_NOT_KEPT = np.empty((0, 0), np.float32)
_LOGISTIC = 0.65  # 0.55 would match a normal distribution, but large errors are commoner.


class Goal(NamedTuple):
    k: int
    least: int  # Candidates that are scored in any case.
    misses: float  # How many of the best k may be expected among the unscored.


class Query(NamedTuple):
    """A query in the kernels' space, padded with zero vectors to a multiple of 32."""

    tokens: int
    vectors: Floats  # (padded tokens, width); rounded as in `panels`, unless storage is float16
    lanes: Floats  # The same as float panels: (padded tokens / 16, width, 16)
    panels: Array  # The same as int8 panels
    steps: Floats


def prepare(vectors: TokenVectors, codec: Codec) -> Query:
    if codec.bits == 16:
        return prepare_rotated(codec.rotate(vectors), codec)
    plain = np.require(vectors, np.float32, ["C", "W"])
    return Query(len(vectors), *_rotate_and_prepare(plain, codec.rotation))


def prepare_rotated(vectors: Floats, codec: Codec) -> Query:
    return Query(len(vectors), *_prepare(vectors, codec.bits < 16))


@brief_kernel
def _rotate_and_prepare(vectors: Floats, rotation: Floats) -> tuple[Floats, Floats, Array, Floats]:
    rotated = np.empty((len(vectors), 16 * len(rotation)), np.float32)
    multiply_into(vectors, rotation, rotated)
    return _prepare(rotated, len(rotation) > 0)


@brief_kernel
def _prepare(rotated: Floats, rounded: bool) -> tuple[Floats, Floats, Array, Floats]:
    tokens, width = rotated.shape
    count = (tokens + 31) & -32
    vectors, steps = np.zeros((count, width), np.float32), np.zeros(count, np.float32)
    lanes = np.zeros((count >> 4, width, 16), np.float32)
    panels = np.zeros((count >> 4, width // GROUP * GROUP_BYTES), np.int8)
    for t in range(tokens):
        for i in range(width):
            vectors[t, i] = rotated[t, i]
        panel = at(panels, (t >> 4) * panels.shape[1])
        steps[t] = quantize_column(at(vectors, t * width), width, panel, t & 15)
        for i in range(width):
            if not rounded:
                vectors[t, i] = rotated[t, i]
            lanes[t >> 4, i, t & 15] = vectors[t, i]
    return vectors, lanes, panels, steps


def score(query: Query, packed: Packed, codec: Codec) -> Floats:
    """Each passage's MaxSim divided by the number of query vectors; -inf if it has no vectors."""
    scores = np.empty(len(packed.starts), np.float32)
    _match_range(operands(query, packed, codec), 0, len(scores), scores, _NOT_KEPT)
    return scores


def best_per_token(query: Query, packed: Packed, codec: Codec) -> Floats:
    """Each query token's best similarity in each passage: (passages, query.tokens).

    A row's mean is the passage's `score`. A passage with no vectors has -inf throughout.
    """
    scores = np.empty(len(packed.starts), np.float32)
    best = np.empty((len(scores), len(query.steps)), np.float32)
    _match_range(operands(query, packed, codec), 0, len(scores), scores, best)
    best[packed.lengths == 0] = -np.inf
    return best[:, : query.tokens]


def score_until_sure(
    query: Query,
    packed: Packed,
    codec: Codec,
    guesses: Floats,
    scores: Floats,
    done: int,
    goal: Goal,
) -> tuple[int, int]:
    """Score candidates from `done` on, in order, until the rest are unlikely to be among the best.

    `packed` holds some of the candidates from `done` on. Returns how many candidates are now
    scored, and how many should be: more than that only if `packed` ran out.
    """
    given = operands(query, packed, codec)
    return _score_until_sure(given, len(packed.starts), guesses, scores, done, *goal)


Operands = tuple[int, Floats, Array, Floats, Bytes, Ints, Ints, Array, int, Bytes]


def operands(query: Query, packed: Packed, codec: Codec) -> Operands:
    """A plain tuple, which Numba takes far more quickly than a named one."""
    stored = *packed[:3], packed.means.view(np.uint16), codec.bits, codec.levels
    return query.tokens, query.lanes, query.panels, query.steps, *stored


@kernel
def _score_until_sure(
    operands: Operands,
    available: int,
    guesses: Floats,
    scores: Floats,
    done: int,
    k: int,
    least: int,
    misses: float,
) -> tuple[int, int]:
    first, wanted = done, max(least, done + 1)
    while done < min(wanted, first + available):
        # In small steps: each may raise the score to beat, and so lower what is wanted.
        stop = min(wanted, first + available, max(least, done + 8 + done // 3))
        score_range(operands, done - first, stop - first, scores[first:])
        done = stop
        allowed = misses * min(max(done / max(least, 5 * k), 1), 3)  # This bounds a hard query.
        wanted = least if done < least else _wanted(guesses, scores[:done], k, allowed)
    return done, wanted


@helper
def _wanted(guesses: Floats, scores: Floats, k: int, misses: float) -> int:
    """How many candidates to score, so that `misses` of the best k are expected among the rest.

    The guesses' errors so far give the chance that each of the rest beats the k-th best score.
    """
    done, mean, square = len(scores), 0.0, 0.0
    bar = top = scores[0]
    for i in range(done):
        error = np.float64(scores[i]) - guesses[i]
        mean, square = mean + error / done, square + error * error / done
        bar, top = min(bar, scores[i]), max(top, scores[i])
    for _ in range(14):  # Bisect for the k-th best score.
        middle, above = np.float32((bar + top) / 2), 0
        for i in range(done):
            above += scores[i] >= middle
        bar, top = (middle, top) if above >= k else (bar, middle)
    spread = _LOGISTIC * np.sqrt(max(square - mean * mean, 1e-30))
    for i in range(len(guesses) - 1, done - 1, -1):
        gap = (bar - mean - guesses[i]) / spread
        if gap < 11:
            misses -= 1 / (1 + np.exp(gap))
            if misses < 0:
                return i + 1
    return done


@kernel
def score_range(operands: Operands, first: int, stop: int, scores: Floats) -> None:
    """Write the `score` of passages `first` up to `stop` into `scores[first:stop]`."""
    _match_range(operands, first, stop, scores, scores[:0].reshape(0, 0))


@kernel
def _match_range(operands: Operands, first: int, stop: int, scores: Floats, kept: Floats) -> None:
    tokens, lanes, panels, steps, codes, starts, lengths, means, bits, levels = operands
    width, row_bytes, size = lanes.shape[1], codes.shape[1], means.shape[1]
    floats = np.zeros(CHUNK * (16 + width) + width + len(steps), np.float32)
    wide, scratch = at(floats, 0), at(floats, CHUNK * width)
    mean, best = at(scratch, CHUNK * 16), at(scratch, CHUNK * 16 + width)
    blocks, rows = (tokens + 15) >> 4, retype(wide, np.uint8)
    for p in range(first, stop):
        for b in range(blocks):
            store(best, 16 * b, splat(_LOWEST, 16))
        for t in range(0, lengths[p], CHUNK):
            code, count = at(codes, (starts[p] + t) * row_bytes), min(CHUNK, lengths[p] - t)
            last = t + CHUNK >= lengths[p] and p + 1 < len(starts)
            ahead = at(codes, starts[p + 1] * row_bytes) if last else at(code, CHUNK * row_bytes)
            if bits == 16:
                _best_of_floats(code, row_bytes, count, lanes, blocks, wide, scratch, best)
                continue
            for r in range((count + 3) & -4):
                token = at(code, min(r, count - 1) * row_bytes)
                unpack_row(token, row_bytes - 2, bits, load(levels, 0, 16), at(rows, r * width))
                scratch[r] = row_step(token, row_bytes - 2)
                prefetch(ahead, r * row_bytes)
            for b in range(blocks):
                panel, peak = at(panels, b * panels.shape[1]), load(best, 16 * b, 16)
                for r in range(0, count, 4):
                    w, x, y, z = int8_tile(at(rows, r * width), width, panel)
                    peak = maximum(peak, maximum(w * scratch[r], x * scratch[r + 1]))
                    peak = maximum(peak, maximum(y * scratch[r + 2], z * scratch[r + 3]))
                store(best, 16 * b, peak)
        widen_all(at(means, p * size), size, mean)
        sums = splat(np.float32(0), 16)
        for b in range(blocks):
            peak = load(best, 16 * b, 16)
            peak = peak if bits == 16 else peak * load(steps, 16 * b, 16)
            for i in range(0, size, 2):
                line = at(lanes, 16 * (b * width + i))
                peak += load(line, 0, 16) * mean[i] + load(line, 16, 16) * mean[i + 1]
            sums += peak
            if len(kept):
                store(kept, p * kept.shape[1] + 16 * b, peak)
        scores[p] = total(sums) / tokens if lengths[p] else -np.inf
    keep(floats)


@helper
def _best_of_floats(
    code: Pointer,
    row_bytes: int,
    count: int,
    lanes: Floats,
    blocks: int,
    wide: Pointer,
    dots: Pointer,
    best: Pointer,
) -> None:
    dimension = row_bytes >> 1
    widen_all(retype(code, np.uint16), count * dimension, wide)
    for b in range(blocks):
        panel = at(lanes, 16 * b * lanes.shape[1])
        matmul(wide, dimension, count, dimension, panel, dots, 16)
        peak = load(best, 16 * b, 16)
        for r in range(count):
            peak = maximum(peak, load(dots, 16 * r, 16))
        store(best, 16 * b, peak)
